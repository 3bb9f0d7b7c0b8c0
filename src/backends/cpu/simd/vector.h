/* Vectors of LANES 32-bit values, with the compiler's own operators.
 *
 * An instruction set's file defines LANES, RUN (the rows whose sums fit its registers: 4 or 8) and
 * TARGET (a function attribute), includes this header, defines the functions declared below, and
 * includes kernel_table.h. */
#ifndef PS_BACKENDS_CPU_SIMD_VECTOR_H
#define PS_BACKENDS_CPU_SIMD_VECTOR_H

#include <math.h>
#include <string.h>

#include "backends/cpu/kernels.h"

#define KERNEL static TARGET
/* Callers pass constants for the first arguments, and each gets a copy with no branches on them. */
#define INLINE static inline __attribute__((always_inline)) TARGET
/* Unrolling keeps arrays in registers. With the sanitizers' checks it takes minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum { VECTOR_BYTES = 4 * LANES, TILE = 2 * LANES, CACHE_LINE_BYTES = 64 };

typedef float vfloat __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vword __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vhalves __attribute__((vector_size(VECTOR_BYTES)));

/* a * b + c */
INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c);
/* `b` where either is NaN. */
INLINE vfloat v_max(vfloat a, vfloat b);
INLINE vword v_max_words(vword a, vword b);
INLINE vfloat v_load_f16(const void *halves);
INLINE void v_store_f16(uint16_t *halves, vfloat values);
INLINE vfloat v_load_int8(const int8_t *codes);
/* Both take signed values that fit. A block of int16s is in whatever order the set reads it. */
INLINE void v_store_int8(void *to, vword values);
INLINE void v_store_int16(uint8_t *block, int first, vword values);
#ifdef DOTS_BY_ROWS
/* For a set that can multiply by one lane of a vector, and so loads many inputs at once. */
typedef struct {
    vword quads[PS_CPU_QUADS]; /* of a block of one strip */
    int first_quad, end_quad;  /* those in use: all, or a half */
    bool are_wide;             /* a code may be 128 or more */
} strip_codes;
/* The sums of the codes' products with a row's block of integers. */
INLINE vword v_dot_row(ps_cpu_input_type type, const strip_codes *codes, const uint8_t *integers);
#ifdef LEAST_PAIRED_RUN
/* The same for that row and the next, which are paired. */
INLINE void v_dot_pair(ps_cpu_input_type type, const strip_codes *codes, const uint8_t *integers,
                       vword dots[2]);
#endif
#else
/* Adds to each lane the products of its four codes below 16 with four int8s. Starting from zero,
 * `partial` can take eight such steps before v_dot4_total turns it into int32s, or four with codes
 * below 32. */
INLINE vword v_dot4(vword partial, vword codes, vword inputs);
INLINE vword v_dot4_total(vword partial);
/* Adds to each int32 the products of its lane's two 16-bit codes with two int16s. Each four of
 * those are stored in the order 0, 2, 1, 3. */
INLINE vword v_dot2(vword sums, vword codes, vword inputs);
#endif
/* Replaces each byte, which is below 16, with that entry of the table. */
INLINE vword v_look_up(const uint8_t table[16], vword codes);
/* Across the lanes. */
INLINE float v_sum(vfloat values);
INLINE float v_largest(vfloat values);
INLINE uint32_t v_largest_word(vword words);

/* A set with matrix instructions defines LEAST_PAIRED_RUN. In runs of at least so many rows, each
 * two interleave their integers, eight bytes at a time. Of every 32 bytes, the first halves go
 * where the first row's were, and the second halves where the second row's were. The headers stay.
 */
INLINE bool pairs_rows(int32_t run)
{
#ifdef LEAST_PAIRED_RUN
    return run >= LEAST_PAIRED_RUN;
#else
    (void)run;
    return false;
#endif
}

enum { PAIRED_BYTES = 8 };

/* Where a byte of the first row's integers goes. The second row's is PAIRED_BYTES further on. */
INLINE size_t paired_offset(ps_cpu_input_type type, size_t byte)
{
    return byte / 32 * 32 + byte / 16 % 2 * ps_cpu_block_bytes(type) + byte % 16 * 2;
}

INLINE vfloat v_splat(float value)
{
    return value - (vfloat){0};
}

INLINE vword v_splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vword){0};
}

INLINE vword v_load_words(const void *from)
{
    vword words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE vfloat v_load(const void *from)
{
    return (vfloat)v_load_words(from);
}

INLINE void v_store(float *to, vfloat values)
{
    memcpy(to, &values, sizeof values);
}

/* The first `count` lanes, or all if there are fewer. The rest are zero. */
INLINE vfloat v_load_some(const float *from, int32_t count)
{
    if (count >= LANES)
        return v_load(from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * sizeof(float));
    return v_load(padded);
}

INLINE void v_store_some(float *to, vfloat values, int32_t count)
{
    if (count >= LANES) {
        v_store(to, values);
        return;
    }
    float all[LANES];
    v_store(all, values);
    memcpy(to, all, count * sizeof(float));
}

/* `mask` is the result of a comparison. */
INLINE vfloat v_select(vint mask, vfloat if_set, vfloat if_clear)
{
    return (vfloat)((mask & (vint)if_set) | (~mask & (vint)if_clear));
}

INLINE vfloat v_abs(vfloat values)
{
    return (vfloat)((vword)values & 0x7fffffff);
}

INLINE vfloat v_from_int(vword integers)
{
    return __builtin_convertvector((vint)integers, vfloat);
}

/* The nearest int32s to values below 2^22: floats next to 1.5 * 2^23 are whole numbers. */
INLINE vword v_round(vfloat values)
{
    const vfloat shift = v_splat(0x1.8p23f);
    return (vword)(values + shift) - (vword)shift;
}

/* e^x for x <= 0, to about 2e-7 of the result. It is 0 below e^-60, which keeps slow subnormal
 * numbers out of what follows. */
INLINE vfloat v_exp(vfloat x)
{
    const vword power = v_round(x * 1.44269504f);
    const vfloat whole = v_from_int(power);
    const vfloat r = v_fma(whole, v_splat(2.12194440e-4f), v_fma(whole, v_splat(-0.693359375f), x));
    vfloat series = v_fma(v_splat(1.f / 720), r, v_splat(1.f / 120));
    series = v_fma(v_fma(series, r, v_splat(1.f / 24)), r, v_splat(1.f / 6));
    series = v_fma(v_fma(v_fma(series, r, v_splat(0.5f)), r, v_splat(1)), r, v_splat(1));
    return v_select(x < -60, v_splat(0), series * (vfloat)((power + 127) << 23));
}

/* What v_load_pair leaves to be multiplied into FP8. */
#define FP8_GAIN 256.f

/* Two floats for each row of a strip. An E4M3 code goes through float16, whose subnormals, unlike
 * those of float32, cost no time. */
INLINE void v_load_pair(ps_float_type type, const uint8_t *pair, vfloat values[2])
{
    if (type == PS_E4M3) {
        typedef uint16_t vpairs __attribute__((vector_size(VECTOR_BYTES / 2)));
        typedef int16_t vsigned __attribute__((vector_size(VECTOR_BYTES / 2)));
        vpairs both;
        memcpy(&both, pair, sizeof both);
        const vpairs first = (vpairs)((vsigned)(both << 8) >> 1) & 0xbf80;
        const vpairs second = (vpairs)((vsigned)both >> 1) & 0xbf80;
        values[0] = v_load_f16(&first);
        values[1] = v_load_f16(&second);
    } else if (type == PS_BF16) {
        const vword both = v_load_words(pair);
        values[0] = (vfloat)(both << 16);
        values[1] = (vfloat)(both & 0xffff0000);
    } else if (type == PS_F16) {
        values[0] = v_load_f16(pair);
        values[1] = v_load_f16(pair + VECTOR_BYTES / 2);
    } else {
        values[0] = v_load(pair);
        values[1] = v_load(pair + VECTOR_BYTES);
    }
}

#endif
