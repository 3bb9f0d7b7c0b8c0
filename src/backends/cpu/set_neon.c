/* The kernels for any 64-bit Arm, such as the Cortex-A53 and A72. */
#include "backends/cpu/kernels.h"

#ifdef __aarch64__
#define RUN 4
#include "backends/cpu/simd/neon.h"

static bool always(void)
{
    return true;
}

INLINE void v_store_int16(uint8_t *block, int first, vword values)
{
    vst1_u16((uint16_t *)block + first, vmovn_u32(values));
}

/* A 16-bit sum takes eight products of a code below 32. */
INLINE vword dot_int8(const strip_codes *codes, const uint8_t *integers)
{
    int16x8_t low = vdupq_n_s16(0), high = low; /* of lanes 0 and 1, and of lanes 2 and 3 */
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad++) {
        const int8x16_t inputs = (int8x16_t)v_splat_word(integers + 4 * quad);
        const int8x16_t bytes = (int8x16_t)codes->quads[quad];
        low = vmlal_s8(low, vget_low_s8(bytes), vget_low_s8(inputs));
        high = vmlal_high_s8(high, bytes, inputs);
    }
    return (vword)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}

/* Two of a quad's columns, one after the other, as int16s. */
INLINE int16x8_t widen_columns(vword quad, int first)
{
    const uint16x8_t places = {0xff00, 0xff04, 0xff08, 0xff0c, 0xff01, 0xff05, 0xff09, 0xff0d};
    return (int16x8_t)vqtbl1q_u8((uint8x16_t)quad, (uint8x16_t)(places + (uint16_t)first));
}

/* The widening is the same for every row, and so is computed once. */
INLINE vword dot_int16(const strip_codes *codes, const uint8_t *integers)
{
    int32x4_t sums = vdupq_n_s32(0);
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad++) {
        const int16x8_t front = widen_columns(codes->quads[quad], 0);
        const int16x8_t back = widen_columns(codes->quads[quad], 2);
        const int16x4_t inputs = vld1_s16((const int16_t *)integers + 4 * quad);
        sums = vmlal_lane_s16(sums, vget_low_s16(front), inputs, 0);
        sums = vmlal_high_lane_s16(sums, front, inputs, 1);
        sums = vmlal_lane_s16(sums, vget_low_s16(back), inputs, 2);
        sums = vmlal_high_lane_s16(sums, back, inputs, 3);
    }
    return (vword)sums;
}

INLINE vword v_dot_row(ps_cpu_input_type type, const strip_codes *codes, const uint8_t *integers)
{
    return type == PS_CPU_INT8 ? dot_int8(codes, integers) : dot_int16(codes, integers);
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_neon = KERNEL_TABLE("NEON", PS_KERNELS_NEON, always);
#endif
