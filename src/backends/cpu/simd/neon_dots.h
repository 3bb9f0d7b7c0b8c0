/* A row's integer sums with the instructions that add four products of bytes to each lane. A block
 * of int16s is stored as its 32 signed high bytes and then its 32 unsigned low ones. */
#ifndef PS_BACKENDS_CPU_SIMD_NEON_DOTS_H
#define PS_BACKENDS_CPU_SIMD_NEON_DOTS_H

#define RUN 8
#include "backends/cpu/simd/neon.h"
#include "base/system.h"

enum { VECTOR_QUADS = 4 };

INLINE void v_store_int16(uint8_t *block, int first, vword values)
{
    v_store_int8(block + first, values >> 8);
    v_store_int8(block + PS_CPU_BLOCK + first, values);
}

/* Codes are unsigned; SIGNED_INPUTS is for those below 128. */
typedef enum { SIGNED_INPUTS, UNSIGNED_INPUTS, SIGNED_INPUTS_WIDE_CODES } byte_kind;

/* The lane must be a literal. */
#define ADD_FOUR_QUADS(dot, sum_type, code_type, input_type)                                       \
    do {                                                                                           \
        sums = (vword)dot((sum_type)sums, (code_type)quads[0], (input_type)inputs, 0);             \
        sums = (vword)dot((sum_type)sums, (code_type)quads[1], (input_type)inputs, 1);             \
        sums = (vword)dot((sum_type)sums, (code_type)quads[2], (input_type)inputs, 2);             \
        sums = (vword)dot((sum_type)sums, (code_type)quads[3], (input_type)inputs, 3);             \
    } while (0)

INLINE vword add_four_quads(byte_kind kind, vword sums, const vword *quads, vword inputs)
{
    if (kind == SIGNED_INPUTS) {
        ADD_FOUR_QUADS(vdotq_laneq_s32, int32x4_t, int8x16_t, int8x16_t);
    } else if (kind == UNSIGNED_INPUTS) {
        ADD_FOUR_QUADS(vdotq_laneq_u32, uint32x4_t, uint8x16_t, uint8x16_t);
    } else {
#ifdef __ARM_FEATURE_MATMUL_INT8
        ADD_FOUR_QUADS(vusdotq_laneq_s32, int32x4_t, uint8x16_t, int8x16_t);
#else
        /* The inputs are raised by 128, which the caller's `excess` takes back. */
        inputs ^= 0x80808080;
        ADD_FOUR_QUADS(vdotq_laneq_u32, uint32x4_t, uint8x16_t, uint8x16_t);
#endif
    }
    return sums;
}

/* What add_four_quads adds too much. It is the same for every row, and so is computed once. */
INLINE vword excess(byte_kind kind, const strip_codes *codes)
{
    vword sums = {0};
#ifndef __ARM_FEATURE_MATMUL_INT8
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad++)
        if (kind == SIGNED_INPUTS_WIDE_CODES)
            sums = vdotq_u32(sums, (uint8x16_t)codes->quads[quad], vdupq_n_u8(128));
#endif
    (void)kind, (void)codes;
    return sums;
}

INLINE vword add_bytes(byte_kind kind, vword sums, const strip_codes *codes, const uint8_t *bytes)
{
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad += VECTOR_QUADS)
        sums = add_four_quads(kind, sums, codes->quads + quad, v_load_words(bytes + 4 * quad));
    return sums;
}

INLINE vword v_dot_row(ps_cpu_input_type type, const strip_codes *codes, const uint8_t *integers)
{
    const byte_kind kind = codes->are_wide ? SIGNED_INPUTS_WIDE_CODES : SIGNED_INPUTS;
    const vword sums = add_bytes(kind, -excess(kind, codes), codes, integers);
    if (type == PS_CPU_INT8)
        return sums;
    return add_bytes(UNSIGNED_INPUTS, sums << 8, codes, integers + PS_CPU_BLOCK);
}

#endif
