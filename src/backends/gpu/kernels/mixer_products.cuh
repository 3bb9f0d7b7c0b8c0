/* Products of float32 values on NVIDIA's matrix units. A value is cut into its first 11 bits and
 * the rest. One TF32 product multiplies the first parts, and one in bfloat16 adds both cross terms,
 * which leaves an error of about 2^-21 and all of float32's range.
 *
 * A step multiplies 16 x 8 by 8 x 8. With portable.cuh's groups and quarters a lane holds:
 *   of A  rows group and group + 8 of column 2 * quarter, then of the next column
 *   of B  rows 2 * quarter + 0, 1 of column group
 *   of C  what portable.cuh says, which is A's with the middle two exchanged */
#ifndef PS_BACKENDS_GPU_MIXER_PRODUCTS_CUH
#define PS_BACKENDS_GPU_MIXER_PRODUCTS_CUH

#include "backends/gpu/kernels/portable.cuh"

DEVICE_FN uint32_t round_bfloat_pair(float first, float second)
{
#ifdef __CUDACC__
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return ps_float_to_bf16(first) | (uint32_t)ps_float_to_bf16(second) << 16;
#endif
}

DEVICE_FN float first_bits(float value)
{
    return __uint_as_float(__float_as_uint(value) & 0xffffe000);
}

/* From C's order to A's, or back. */
DEVICE_FN float4 exchange_middle(float4 values)
{
    return make_float4(values.x, values.z, values.y, values.w);
}

/* Both operands have their words in the instructions' order. */
struct alignas(16) LeftOperand {
    uint32_t first[4], cross[4];

    static DEVICE_FN LeftOperand of(float4 a)
    {
        const float values[4] = {a.x, a.y, a.z, a.w};
        LeftOperand operand;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float first = first_bits(values[i]);
            operand.first[i] = __float_as_uint(first);
            operand.cross[i] = round_bfloat_pair(values[i] - first, first);
        }
        return operand;
    }
};

struct RightOperand {
    uint32_t first[2], cross[2];

    static DEVICE_FN RightOperand of(float even, float odd)
    {
        const float values[2] = {even, odd};
        RightOperand operand;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float first = first_bits(values[i]);
            operand.first[i] = __float_as_uint(first);
            operand.cross[i] = round_bfloat_pair(values[i], values[i] - first);
        }
        return operand;
    }
};

/* C += A . B, by a team. */
DEVICE_FN void multiply_floats(float4 &c, const LeftOperand &a, const RightOperand &b)
{
#ifdef __CUDACC__
#define MULTIPLY(kind, left, right)                                                                \
    asm("mma.sync.aligned." kind ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                               \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    MULTIPLY("m16n8k16.row.col.f32.bf16.bf16", a.cross, b.cross);
    MULTIPLY("m16n8k8.row.col.f32.tf32.tf32", a.first, b.first);
#undef MULTIPLY
#else
    enum { A_FIRST = 0, A_CROSS = 4, B_FIRST = 8, B_CROSS = 10 };
    emulator::Offer *offers = emulator::next_offers(TEAM);
    memcpy(offers[team_lane()].words + A_FIRST, &a, sizeof a);
    memcpy(offers[team_lane()].words + B_FIRST, &b, sizeof b);
    emulator::meet(TEAM);
    float *const sums[4] = {&c.x, &c.y, &c.z, &c.w};
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) {
            const int row = team_lane() / 4, column = team_lane() % 4 * 2 + i % 2;
            const uint32_t *left = offers[row * 4 + k / 2].words + k % 2 * 2 + i / 2;
            const uint32_t *right = offers[column * 4 + k / 2].words + k % 2;
            *sums[i] +=
                ps_bits_float(left[A_FIRST]) * ps_bits_float(right[B_FIRST]) +
                ps_bits_float(left[A_CROSS] << 16) * ps_bits_float(right[B_CROSS] << 16) +
                ps_bits_float(left[A_CROSS] & ~0xffffu) * ps_bits_float(right[B_CROSS] & ~0xffffu);
        }
#endif
}

#endif
