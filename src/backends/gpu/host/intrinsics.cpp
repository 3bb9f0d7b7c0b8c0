/* The float16 arithmetic of the emulated GPU. Most of a test's time is spent here, on the
 * emulator's own memory, so this file is built without the sanitizers. */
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

} // namespace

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
    /* The first lane to come back from the exchange multiplies for all. The next exchange can't
     * end before each of them has taken its share. */
    static float products[1024 / TEAM][16][8];
    static int n_to_wake[1024 / TEAM];
    const int team = team_index(), lane = team_lane();
    const emulator::Offer *offers = emulator::exchange({{a[0], a[1], a[2], a[3], b0, b1}}, TEAM);
    if (n_to_wake[team]-- == 0) {
        n_to_wake[team] = TEAM - 1;
        float rows[16][16], columns[16][8];
        for (int i = 0; i < TEAM; i++) {
            const uint32_t *words = offers[i].words;
            const int group = i / 4, k = i % 4 * 2;
            for (int f = 0; f < 4; f++) {
                rows[group + f % 2 * 8][k + f / 2 * 8] = first_of(words[f]);
                rows[group + f % 2 * 8][k + f / 2 * 8 + 1] = second_of(words[f]);
            }
            for (int f = 0; f < 2; f++) {
                columns[k + f * 8][group] = first_of(words[4 + f]);
                columns[k + f * 8 + 1][group] = second_of(words[4 + f]);
            }
        }
        for (int row = 0; row < 16; row++) {
            float sums[8] = {};
            for (int k = 0; k < 16; k++)
                for (int column = 0; column < 8; column++)
                    sums[column] += rows[row][k] * columns[k][column];
            memcpy(products[team][row], sums, sizeof sums);
        }
    }
    for (int i = 0; i < 4; i++)
        c[i] += products[team][lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}
