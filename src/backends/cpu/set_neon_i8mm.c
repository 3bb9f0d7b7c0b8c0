/* The kernels for Arm with int8 matrix products: Graviton 3, Grace, Apple's M2 and later. One
 * instruction multiplies eight columns of two outputs with those of two rows. */
#include "backends/cpu/kernels.h"

#ifdef __aarch64__
/* Two rows don't repay the rearranging of the codes. */
#define LEAST_PAIRED_RUN 4
#include "backends/cpu/simd/neon_dots.h"

static bool has_i8mm(void)
{
    const ps_arm_features features = ps_system_arm_features();
    return features.has_dotprod && features.has_i8mm;
}

INLINE vword add_square(bool is_signed, vword sums, vword codes, vword inputs)
{
    if (is_signed)
        return (vword)vusmmlaq_s32((int32x4_t)sums, (uint8x16_t)codes, (int8x16_t)inputs);
    return vmmlaq_u32(sums, (uint8x16_t)codes, (uint8x16_t)inputs);
}

/* Each square is [output, row]: the first has lanes 0 and 1, the second lanes 2 and 3. The codes'
 * zips are the same for every pair, and so are computed once. */
INLINE void add_squares(ps_cpu_input_type type, bool is_signed, const strip_codes *codes,
                        const uint8_t *bytes, vword squares[2])
{
    UNROLL
    for (int quad = codes->first_quad; quad < codes->end_quad; quad += 2) {
        const vword inputs = v_load_words(bytes + paired_offset(type, 4 * quad));
        const vword left = codes->quads[quad], right = codes->quads[quad + 1];
        squares[0] = add_square(is_signed, squares[0], vzip1q_u32(left, right), inputs);
        squares[1] = add_square(is_signed, squares[1], vzip2q_u32(left, right), inputs);
    }
}

INLINE void v_dot_pair(ps_cpu_input_type type, const strip_codes *codes, const uint8_t *integers,
                       vword dots[2])
{
    vword squares[2] = {{0}, {0}};
    add_squares(type, true, codes, integers, squares);
    if (type == PS_CPU_INT16) {
        squares[0] <<= 8;
        squares[1] <<= 8;
        add_squares(type, false, codes, integers + PS_CPU_BLOCK, squares);
    }
    dots[0] = vuzp1q_u32(squares[0], squares[1]);
    dots[1] = vuzp2q_u32(squares[0], squares[1]);
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_neon_i8mm = KERNEL_TABLE("NEON i8mm", PS_KERNELS_BEST, has_i8mm);
#endif
