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

INLINE void dot_int16(const strip_codes *codes, int n_rows, const uint8_t *integers, vword *dots)
{
    UNROLL
    for (int r = 0; r < n_rows; r++)
        dots[r] = (vword){0};
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad++) {
        const int16x8_t front = widen_columns(codes->quads[quad], 0);
        const int16x8_t back = widen_columns(codes->quads[quad], 2);
        UNROLL
        for (int r = 0; r < n_rows; r++) {
            const uint8_t *row = integers + r * ps_cpu_block_bytes(PS_CPU_INT16);
            const int16x4_t inputs = vld1_s16((const int16_t *)row + 4 * quad);
            int32x4_t sums = vmlal_lane_s16((int32x4_t)dots[r], vget_low_s16(front), inputs, 0);
            sums = vmlal_high_lane_s16(sums, front, inputs, 1);
            sums = vmlal_lane_s16(sums, vget_low_s16(back), inputs, 2);
            dots[r] = (vword)vmlal_high_lane_s16(sums, back, inputs, 3);
        }
    }
}

INLINE int v_rows_at_once(ps_cpu_input_type type, int n_rows)
{
    return type == PS_CPU_INT8 ? 1 : n_rows;
}

INLINE void v_dot_rows(ps_cpu_input_type type, int n_rows, const strip_codes *codes,
                       const uint8_t *integers, vword *dots)
{
    if (type == PS_CPU_INT8)
        dots[0] = dot_int8(codes, integers);
    else
        dot_int16(codes, n_rows, integers, dots);
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_neon = KERNEL_TABLE("NEON", PS_KERNELS_NEON, always);
#endif
