/* The kernels for any little-endian processor, in whatever 16-byte vectors it has. */
#define LANES 4
#define RUN 4
#define TARGET
#include "backends/cpu/simd/vector.h"
#include "base/half.h"

typedef int16_t vshorts __attribute__((vector_size(VECTOR_BYTES)));

static bool always(void)
{
    return true;
}

/* Rounds twice: where the processor has no fused instruction, fmaf is very slow. */
INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return a * b + c;
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return v_select(a > b, a, b);
}

INLINE vword v_max_words(vword a, vword b)
{
    return (vword)v_select(a > b, (vfloat)a, (vfloat)b);
}

INLINE vfloat v_load_f16(const void *halves)
{
    uint16_t from[LANES];
    memcpy(from, halves, sizeof from);
    const vword bits = {from[0], from[1], from[2], from[3]}, magnitude = bits & 0x7fff;
    const vword normal = (magnitude << 13) + ((127 - 15) << 23);
    const vword not_finite = (vword)((vint)magnitude >= 0x7c00) & 0x7f800000;
    const vfloat values = v_select((vint)magnitude < 0x400, v_from_int(magnitude) * 0x1p-24f,
                                   (vfloat)(normal | not_finite));
    return (vfloat)((vword)values | (bits & 0x8000) << 16);
}

INLINE void v_store_f16(uint16_t *halves, vfloat values)
{
    for (int i = 0; i < LANES; i++)
        halves[i] = ps_float_to_f16(values[i]);
}

/* Each lane keeps its own byte of the word, which an exact product then brings down. */
INLINE vfloat v_load_int8(const int8_t *codes)
{
    const vword bytes = v_splat_word(codes) & (vword){0xff, 0xff00, 0xff0000, 0xff000000};
    const vword signs = {0x80, 0x8000, 0x800000, 0x80000000};
    return v_from_int((bytes ^ signs) - signs) * (vfloat){1, 0x1p-8f, 0x1p-16f, 0x1p-24f};
}

INLINE void v_store_int8(void *to, vword values)
{
    const uint8_t bytes[LANES] = {values[0], values[1], values[2], values[3]};
    memcpy(to, bytes, sizeof bytes);
}

INLINE void v_store_int16(uint8_t *block, int first, vword values)
{
    const uint16_t halves[LANES] = {values[0], values[2], values[1], values[3]};
    memcpy(block + 2 * first, halves, sizeof halves);
}

INLINE vword v_dot4(vword partial, vword codes, vword inputs)
{
    const vhalves even = (vhalves)((vshorts)((vhalves)inputs << 8) >> 8);
    const vhalves odd = (vhalves)((vshorts)inputs >> 8);
    return (vword)((vhalves)partial + ((vhalves)codes & 0xff) * even + ((vhalves)codes >> 8) * odd);
}

INLINE vword low_int16(vword pairs)
{
    return (vword)((vint)(pairs << 16) >> 16);
}

INLINE vword high_int16(vword pairs)
{
    return (vword)((vint)pairs >> 16);
}

INLINE vword v_dot4_total(vword partial)
{
    return low_int16(partial) + high_int16(partial);
}

INLINE vword v_dot2(vword sums, vword codes, vword inputs)
{
    return sums + (codes & 0xffff) * low_int16(inputs) + (codes >> 16) * high_int16(inputs);
}

INLINE vword v_look_up(const uint8_t table[16], vword codes)
{
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &codes, sizeof bytes);
    for (int i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = table[bytes[i]];
    return v_load_words(bytes);
}

INLINE float v_sum(vfloat values)
{
    return (values[0] + values[2]) + (values[1] + values[3]);
}

INLINE float v_largest(vfloat values)
{
    return fmaxf(fmaxf(values[0], values[2]), fmaxf(values[1], values[3]));
}

INLINE uint32_t v_largest_word(vword words)
{
    return PS_MAX(PS_MAX(words[0], words[2]), PS_MAX(words[1], words[3]));
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_portable = KERNEL_TABLE("portable C", PS_KERNELS_PORTABLE, always);
