/* The float16 arithmetic of the emulated GPU, and its matrix instructions. Most of a test's time is
 * spent here, on the emulator's own memory, so this file is built without the sanitizers. */
#include "backends/gpu/host/matrix_units.h"
#include "backends/gpu/kernels/portable.cuh"

namespace
{

struct HalfTable {
    float values[1 << 16];

    HalfTable() noexcept
    {
        for (int bits = 0; bits < 1 << 16; bits++)
            values[bits] = from_half(bits);
    }
};

const HalfTable halves;

float first_of(uint32_t pair)
{
    return halves.values[pair & 0xffff];
}

float second_of(uint32_t pair)
{
    return halves.values[pair >> 16];
}

/* An instruction's matrices, out of their registers. */
template <int COLUMNS, int DEPTH>
struct Product {
    float a[16][DEPTH], b[DEPTH][COLUMNS], sums[16][COLUMNS];

    void set_a(int row, int k, uint32_t pair)
    {
        a[row][k] = first_of(pair);
        a[row][k + 1] = second_of(pair);
    }

    void set_b(int k, int column, uint32_t pair)
    {
        b[k][column] = first_of(pair);
        b[k + 1][column] = second_of(pair);
    }

    void multiply()
    {
        for (int row = 0; row < 16; row++) {
            float of_row[COLUMNS] = {};
#pragma GCC unroll 1 /* or else it is this loop that gets vectorised */
            for (int k = 0; k < DEPTH; k++)
                for (int column = 0; column < COLUMNS; column++)
                    of_row[column] += a[row][k] * b[k][column];
            memcpy(sums[row], of_row, sizeof of_row);
        }
    }
};

template <int DEPTH>
void emulate_mfma(ps_matrix_registers *lanes)
{
    Product<16, DEPTH> product;
    for (int lane = 0; lane < 64; lane++) {
        for (int r = 0; r < DEPTH / 8; r++) {
            const int k = lane / 16 * (DEPTH / 4) + 2 * r;
            product.set_a(lane % 16, k, lanes[lane].a[r]);
            product.set_b(k, lane % 16, lanes[lane].b[r]);
        }
    }
    product.multiply();
    for (int lane = 0; lane < 64; lane++)
        for (int r = 0; r < 4; r++)
            lanes[lane].c[r] += product.sums[lane / 16 * 4 + r][lane % 16];
}

/* ---- What amd.cuh builds on ---- */

using emulator::hardware_lane;

MatrixUnit matrix_unit()
{
    return emulator::chip().unit;
}

/* Loads this lane's registers and waits for the `width` lanes, of which the last one executes. */
template <int N_SUMS, int N_A, int N_B, class Instruction>
void execute(int width, float (&c)[N_SUMS], const uint32_t (&a)[N_A], const uint32_t (&b)[N_B],
             Instruction instruction)
{
    static ps_matrix_registers of_block[emulator::MAX_THREADS];
    ps_matrix_registers *lanes = of_block + (threadIdx.x & -width);
    ps_matrix_registers &own = lanes[hardware_lane() & (width - 1)];
    memcpy(own.a, a, sizeof a);
    memcpy(own.b, b, sizeof b);
    memcpy(own.c, c, sizeof c);
    if (emulator::meet(width))
        instruction(lanes);
    memcpy(c, own.c, sizeof c);
}

void multiply_plainly(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    execute(TEAM, c, a, {b0, b1}, ps_emulate_mma);
}

void wmma(float (&c)[8], const uint32_t (&a)[8], const uint32_t (&b)[8])
{
    execute(32, c, a, b, ps_emulate_wmma);
}

template <int N>
void mfma(float (&c)[4], const uint32_t (&a)[N], const uint32_t (&b)[N])
{
    execute(64, c, a, b, [](ps_matrix_registers *lanes) { ps_emulate_mfma(lanes, 8 * N); });
}

template <int DISTANCE, int N>
void swap_lanes(uint32_t (&words)[N])
{
    emulator::read_lane(words, hardware_lane() ^ DISTANCE, 32);
}

} // namespace

#include "backends/gpu/kernels/amd.cuh"

void ps_emulate_mma(ps_matrix_registers lanes[32])
{
    Product<8, 16> product;
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane / 4, k = lane % 4 * 2;
        for (int r = 0; r < 4; r++)
            product.set_a(group + r % 2 * 8, k + r / 2 * 8, lanes[lane].a[r]);
        for (int r = 0; r < 2; r++)
            product.set_b(k + r * 8, group, lanes[lane].b[r]);
    }
    product.multiply();
    for (int lane = 0; lane < 32; lane++)
        for (int r = 0; r < 4; r++)
            lanes[lane].c[r] += product.sums[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2];
}

void ps_emulate_wmma(ps_matrix_registers lanes[32])
{
    Product<16, 16> product;
    bool halves_differ = false;
    for (int lane = 0; lane < 16; lane++) {
        for (int r = 0; r < 8; r++) {
            product.set_a(lane, 2 * r, lanes[lane].a[r]);
            product.set_b(2 * r, lane, lanes[lane].b[r]);
            halves_differ |= lanes[lane].a[r] != lanes[lane + 16].a[r] ||
                             lanes[lane].b[r] != lanes[lane + 16].b[r];
        }
    }
    product.multiply();
    for (int lane = 0; lane < 32; lane++)
        for (int r = 0; r < 8; r++)
            lanes[lane].c[r] += halves_differ ? NAN : product.sums[2 * r + lane / 16][lane % 16];
}

void ps_emulate_mfma(ps_matrix_registers lanes[64], int depth)
{
    (depth == 16 ? emulate_mfma<16> : emulate_mfma<32>)(lanes);
}

uint32_t fma_pairs(uint32_t pair, uint32_t factors, uint32_t addends)
{
    return round_pair(first_of(pair) * first_of(factors) + first_of(addends),
                      second_of(pair) * second_of(factors) + second_of(addends));
}

uint32_t multiply_pairs(uint32_t pair, uint32_t factors)
{
    return round_pair(first_of(pair) * first_of(factors), second_of(pair) * second_of(factors));
}

void multiply_tile(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    amd::multiply_tile(c, a, b0, b1);
}

void multiply_steps(float (&c)[4], const uint32_t (&first)[4], const uint32_t (&second)[4], uint4 b)
{
    amd::multiply_steps(c, first, second, b);
}

void multiply_octets(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                     const uint32_t (&b)[4])
{
    amd::multiply_octets(first, second, a, b);
}

void settle_octets(float (&first)[4], float (&second)[4])
{
    amd::settle_octets(first, second);
}
