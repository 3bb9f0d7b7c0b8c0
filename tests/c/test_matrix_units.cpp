/* The emulated chips on their own: AMD's instructions against the formulas that AMD publishes,
 * portable.cuh's products against plain loops, and the faults that the emulator must find. */
#include <csetjmp>
#include <cstdarg>
#include <cstddef>
#include <cstdint>

#include "backends/gpu/host/matrix_units.h"
#include "backends/gpu/kernels/portable.cuh"

extern "C" {
#include <cmocka.h>
}

namespace
{

const char *const CHIPS[] = {"sm_86", "gfx1151", "gfx942", "gfx950"};

/* Small whole numbers, so that a sum is exact in any order. */
int noise(int matrix, int row, int column)
{
    const uint32_t mixed = ((matrix * 64 + row) * 64 + column + 1) * 2654435761u;
    return (int)((mixed ^ mixed >> 15) * 2246822519u >> 27) - 16;
}

/* Every element of A is a subnormal float16. */
constexpr float UNIT = 0x1p-24f;

float a_at(int problem, int i, int k)
{
    return UNIT * noise(3 * problem, i, k);
}

float b_at(int problem, int k, int j)
{
    return noise(3 * problem + 1, k, j);
}

float c_at(int problem, int i, int j)
{
    return UNIT * noise(3 * problem + 2, i, j);
}

float dot(int of_a, int of_b, int i, int j, int depth)
{
    float sum = 0;
    for (int k = 0; k < depth; k++)
        sum += a_at(of_a, i, k) * b_at(of_b, k, j);
    return sum;
}

/* ---- The instructions ----
 * The emulation goes from a register to its element. These are the formulas for the other way, from
 * the CDNA guides' general input and output layouts and from the Matrix Instruction Calculator. */

struct Place {
    int lane, item;
};

constexpr int M = 16, N = 16, BLOCKS = 1;

Place mfma_input(int i, int k, int depth)
{
    const int k_l = depth / (64 / (M * BLOCKS));
    return {i + M * BLOCKS * (k / k_l), k % k_l};
}

Place mfma_output(int i, int j)
{
    constexpr int H = 4, B_I = PS_CEIL_DIV(64, N * M / H), M_I = 64 / B_I / N;
    return {j + N * (i / H % M_I), i % H + H * (i / (H * M_I))};
}

Place wmma_output(int i, int j)
{
    return {16 * i % 32 + j, 16 * i / 32};
}

void put(uint32_t *registers, int item, float value)
{
    registers[item / 2] |= (uint32_t)ps_float_to_f16(value) << 16 * (item % 2);
}

template <class Execute>
void check_outputs(ps_matrix_registers *lanes, Place (*place)(int, int), int depth, Execute execute)
{
    const auto element = [&](int at) -> float & {
        return lanes[place(at / N, at % N).lane].c[place(at / N, at % N).item];
    };
    for (int at = 0; at < M * N; at++)
        element(at) = c_at(0, at / N, at % N);
    execute();
    for (int at = 0; at < M * N; at++)
        assert_true(element(at) == c_at(0, at / N, at % N) + dot(0, 0, at / N, at % N, depth));
}

void test_mfma_has_the_documented_layout(void **)
{
    for (const int depth : {16, 32}) {
        ps_matrix_registers lanes[64] = {};
        for (int i = 0; i < M; i++) {
            for (int k = 0; k < depth; k++) {
                const Place place = mfma_input(i, k, depth);
                put(lanes[place.lane].a, place.item, a_at(0, i, k));
                put(lanes[place.lane].b, place.item, b_at(0, k, i));
            }
        }
        check_outputs(lanes, mfma_output, depth, [&] { ps_emulate_mfma(lanes, depth); });
    }
}

void test_wmma_has_the_documented_layout(void **)
{
    ps_matrix_registers lanes[32] = {};
    for (int i = 0; i < M; i++) {
        for (int k = 0; k < 16; k++) {
            for (const int lane : {i, i + 16}) {
                put(lanes[lane].a, k, a_at(0, i, k));
                put(lanes[lane].b, k, b_at(0, k, i));
            }
        }
    }
    check_outputs(lanes, wmma_output, 16, [&] { ps_emulate_wmma(lanes); });
    lanes[21].b[3] ^= 1;
    ps_emulate_wmma(lanes);
    assert_true(std::isnan(lanes[0].c[0]));
}

/* ---- The products ---- */

/* The emulator's complaint about one block, or "". */
template <class Args>
const char *run_block(const char *chip, void (*kernel)(Args), int n_threads, size_t shared_bytes,
                      Args args)
{
    static ps_gpu_device device;
    ps_error error;
    assert_true(ps_gpu_emulate_chip(chip));
    assert_int_equal(ps_gpu_device_open(false, &device, &error), PS_OK);
    launch(&device, kernel, dim3(1), n_threads, shared_bytes, args);
    return device.failure.message;
}

/* The last but one has a NaN, which its neighbour in a wave of 64 must not see. */
constexpr int TEAMS = 4, SPOILT_TEAM = 2, COMMON = TEAMS;

struct Results {
    float by_tile[4], by_steps[4], by_octets[2][4];
};

void multiply_in_each_way(Results *results)
{
    const int team = team_index(), group = team_lane() / 4, column = team_lane() % 4 * 2;
    const auto b_pair = [&](int problem, int k, int j) {
        return round_pair(b_at(problem, k + column, j), b_at(problem, k + column + 1, j));
    };
    uint32_t a[2][4], own[4], common[4];
    for (int i = 0; i < 8; i++) {
        const int row = group + i % 2 * 8, k = i / 2 * 8 + column;
        a[i / 4][i % 4] =
            team == SPOILT_TEAM ? ~0u : round_pair(a_at(team, row, k), a_at(team, row, k + 1));
    }
    Results &c = results[threadIdx.x];
    for (int i = 0; i < 4; i++) {
        own[i] = team == SPOILT_TEAM ? ~0u : b_pair(team, i * 8, group);
        common[i] = b_pair(COMMON, i % 2 * 8, i / 2 * 8 + group);
        c.by_tile[i] = c.by_steps[i] = c_at(team, group + i / 2 * 8, column + i % 2);
    }
    multiply_tile(c.by_tile, a[0], own[0], own[1]);
    multiply_steps(c.by_steps, a[0], a[1], make_uint4(own[0], own[1], own[2], own[3]));
    for (int twice = 0; twice < 2; twice++)
        multiply_octets(c.by_octets[0], c.by_octets[1], a[0], common);
    settle_octets(c.by_octets[0], c.by_octets[1]);
}

void test_products_on_every_chip(void **)
{
    for (const char *chip : CHIPS) {
        Results results[TEAMS * TEAM] = {};
        assert_string_equal(run_block(chip, multiply_in_each_way, TEAMS * TEAM, 0, +results), "");
        for (int at = 0; at < TEAMS * TEAM * 4; at++) {
            const int team = at / 4 / TEAM, lane = at / 4 % TEAM, r = at % 4;
            const int i = lane / 4 + r / 2 * 8, j = lane % 4 * 2 + r % 2;
            const Results &c = results[at / 4];
            if (team == SPOILT_TEAM)
                continue;
            assert_true(c.by_tile[r] == c_at(team, i, j) + dot(team, team, i, j, 16));
            assert_true(c.by_steps[r] == c_at(team, i, j) + dot(team, team, i, j, 32));
            assert_true(c.by_octets[0][r] == 2 * dot(team, COMMON, i, j, 16));
            assert_true(c.by_octets[1][r] == 2 * dot(team, COMMON, i, j + 8, 16));
        }
    }
}

/* ---- Faults ---- */

void multiply_in_one_team(int team)
{
    float c[4] = {};
    if (team_index() == team)
        multiply_tile(c, {0, 0, 0, 0}, 0, 0);
}

void test_mfma_needs_the_whole_wave(void **)
{
    assert_string_equal(run_block("gfx1151", multiply_in_one_team, 64, 0, 1), "");
    assert_string_equal(run_block("gfx942", multiply_in_one_team, 64, 0, 1),
                        "a kernel has threads that are deadlocked");
    assert_string_equal(run_block("gfx950", multiply_in_one_team, 96, 0, -1),
                        "a kernel has blocks that are not whole waves");
}

void declare_a_kilobyte(int)
{
    SHARED(char[1000], most);
    SHARED(char[24], rest);
}

void test_shared_memory_is_limited(void **)
{
    const size_t kilobytes[] = {99, 64, 64, 160};
    for (size_t i = 0; i < PS_COUNT(CHIPS); i++) {
        const size_t spare = (kilobytes[i] - 1) << 10;
        assert_string_equal(run_block(CHIPS[i], declare_a_kilobyte, 64, spare, 0), "");
        assert_string_equal(run_block(CHIPS[i], declare_a_kilobyte, 64, spare + 1, 0),
                            "a kernel uses too much shared memory");
    }
    assert_false(ps_gpu_emulate_chip("gfx90a"));
}

} // namespace

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(test_mfma_has_the_documented_layout),
        cmocka_unit_test(test_wmma_has_the_documented_layout),
        cmocka_unit_test(test_products_on_every_chip),
        cmocka_unit_test(test_mfma_needs_the_whole_wave),
        cmocka_unit_test(test_shared_memory_is_limited),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
