/* portable.cuh's products on AMD's matrix instructions. HIP and the emulation both compile this,
 * and supply matrix_unit, hardware_lane, swap_lanes, mfma, wmma and multiply_plainly.
 * host/matrix_units.h has the instructions' layouts.
 *
 * An instruction's first operand gets B and its second gets A, so a lane's results lie along a row
 * of C. Both get their k in the same order, which is all that a sum needs. Each element of C is one
 * chain of instructions over its own row and column, the same in multiply_tile and multiply_octets.
 */
#ifndef PS_BACKENDS_GPU_AMD_CUH
#define PS_BACKENDS_GPU_AMD_CUH

namespace amd
{

/* ---- CDNA ----
 * A fragment's registers are an operand as they are, with the two teams' groups by turns. So a
 * lane's four results are its two columns of the first team's B and of the second's, by turns. */

/* By value: a choice between two elements of an array would put the array in scratch memory. */
template <class T>
DEVICE_FN T of_own_team(T first, T second)
{
    return hardware_lane() % 2 ? second : first;
}

/* Calls multiply(results, half) for the upper and the lower 8 rows, and keeps the team's own. */
template <class Multiply>
DEVICE_FN void add_own_columns(float (&c)[4], Multiply multiply)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float both[4] = {c[2 * half], c[2 * half], c[2 * half + 1], c[2 * half + 1]};
        multiply(both, half);
        c[2 * half] = of_own_team(both[0], both[1]);
        c[2 * half + 1] = of_own_team(both[2], both[3]);
    }
}

/* ---- RDNA ----
 * A lane needs all 16 of a row's k, which it collects from the four quarters. An even quarter takes
 * its group's upper row and first octet, and an odd one the lower row and the second octet. */

constexpr int ODD_QUARTER = 8, LAST_QUARTERS = 16; /* bits of a lane's number */

/* Of two lanes DISTANCE apart, the lower gets both lanes' first N words, and the upper both lanes'
 * last N. Doing it again undoes it. */
template <int DISTANCE, int N>
DEVICE_FN void trade(uint32_t (&words)[2 * N])
{
    uint32_t others[2 * N];
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        others[i] = words[i];
    swap_lanes<DISTANCE>(others);
    const bool is_upper = hardware_lane() & DISTANCE;
#pragma unroll
    for (int i = 0; i < N; i++) {
        words[i] = is_upper ? others[N + i] : words[i];
        words[N + i] = is_upper ? words[N + i] : others[i];
    }
}

/* Between a C fragment and four columns of one row, which is how WMMA holds it. */
DEVICE_FN void trade_sums(float (&c)[4])
{
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        words[i] = __float_as_uint(c[i]);
    trade<ODD_QUARTER, 2>(words);
#pragma unroll
    for (int i = 0; i < 4; i++)
        c[i] = __uint_as_float(words[i]);
}

/* The sums are traded ones. */
DEVICE_FN void add_by_wmma(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                           const uint32_t (&b)[4])
{
    uint32_t two[8] = {a[0], a[2], b[0], b[1], a[1], a[3], b[2], b[3]}, four[16];
    trade<ODD_QUARTER, 4>(two);
#pragma unroll
    for (int i = 0; i < 16; i++)
        four[i] = two[i % 8];
    trade<LAST_QUARTERS, 8>(four);
    uint32_t row[8], column[8];
    float sums[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        row[i] = four[i / 2 * 4 + i % 2];
        column[i] = four[i / 2 * 4 + 2 + i % 2];
        sums[i] = i < 4 ? first[i % 4] : second[i % 4];
    }
    wmma(sums, column, row);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        first[i] = sums[i];
        second[i] = sums[4 + i];
    }
}

/* ---- portable.cuh's functions ---- */

DEVICE_FN void multiply_tile(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    if (matrix_unit() == MatrixUnit::OTHER) {
        multiply_plainly(c, a, b0, b1);
    } else if (matrix_unit() == MatrixUnit::RDNA3) {
        float unused[4] = {};
        trade_sums(c);
        add_by_wmma(c, unused, a, {b0, b1, b0, b1});
        trade_sums(c);
    } else {
        add_own_columns(c, [&](float(&both)[4], int half) {
            mfma<2>(both, {b0, b1}, {a[half], a[half + 2]});
        });
    }
}

DEVICE_FN void multiply_steps(float (&c)[4], const uint32_t (&first)[4],
                              const uint32_t (&second)[4], uint4 b)
{
    if (matrix_unit() == MatrixUnit::OTHER) {
        multiply_plainly(c, first, b.x, b.y);
        multiply_plainly(c, second, b.z, b.w);
    } else if (matrix_unit() == MatrixUnit::RDNA3) {
        float unused[4] = {};
        trade_sums(c);
        add_by_wmma(c, unused, first, {b.x, b.y, b.x, b.y});
        add_by_wmma(c, unused, second, {b.z, b.w, b.z, b.w});
        trade_sums(c);
    } else if (matrix_unit() == MatrixUnit::CDNA3) {
        add_own_columns(c, [&](float(&both)[4], int half) {
            mfma<2>(both, {b.x, b.y}, {first[half], first[half + 2]});
            mfma<2>(both, {b.z, b.w}, {second[half], second[half + 2]});
        });
    } else {
        add_own_columns(c, [&](float(&both)[4], int half) {
            mfma<4>(both, {b.x, b.y, b.z, b.w},
                    {first[half], first[half + 2], second[half], second[half + 2]});
        });
    }
}

/* Here no result is wasted. On CDNA each team supplies one of the two octets, and until they are
 * settled `first` has the upper rows of both and `second` the lower. */
DEVICE_FN void multiply_octets(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                               const uint32_t (&b)[4])
{
    if (matrix_unit() == MatrixUnit::OTHER) {
        multiply_plainly(first, a, b[0], b[1]);
        multiply_plainly(second, a, b[2], b[3]);
    } else if (matrix_unit() == MatrixUnit::RDNA3) {
        add_by_wmma(first, second, a, b);
    } else {
        const uint32_t octet[2] = {of_own_team(b[0], b[2]), of_own_team(b[1], b[3])};
        mfma<2>(first, octet, {a[0], a[2]});
        mfma<2>(second, octet, {a[1], a[3]});
    }
}

DEVICE_FN void settle_octets(float (&first)[4], float (&second)[4])
{
    if (matrix_unit() == MatrixUnit::RDNA3) {
        trade_sums(first);
        trade_sums(second);
    } else if (matrix_unit() != MatrixUnit::OTHER) {
        const float held[8] = {first[0],  first[1],  first[2],  first[3],
                               second[0], second[1], second[2], second[3]};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            first[i] = held[2 * i];
            second[i] = held[2 * i + 1];
        }
    }
}

} // namespace amd

#endif
