/* Random weights, and the reading of a weight whose parts differ in format. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/memory.h"
#include "format/weight.h"

enum { PART_ROWS = 40, ROWS = 2 * PART_ROWS, COLUMNS = 384 };

static const ps_weight_format FORMATS[] = {
    {0, 0, PS_F32},  {0, 0, PS_F16},    {0, 0, PS_BF16}, {2, 32, PS_F16},  {3, 64, PS_BF16},
    {4, 64, PS_F16}, {5, 128, PS_BF16}, {6, 32, PS_F32}, {8, 128, PS_F16},
};

static ps_weight random_weight(ps_weight_format first, ps_weight_format second)
{
    return (ps_weight){ROWS, COLUMNS, ps_weight_common_format(first, second), 2,
                       .parts = {{PART_ROWS, first, .seed = 1}, {PART_ROWS, second, .seed = 2}}};
}

static void read_floats(const ps_weight *weight, int32_t first_row, int32_t n_rows, float *floats)
{
    ps_error error;
    assert_int_equal(ps_weight_read_floats(weight, first_row, n_rows, floats, &error), PS_OK);
}

static void test_random_weights_have_the_promised_spread(void **state)
{
    (void)state;
    static float floats[ROWS * COLUMNS];
    for (size_t i = 0; i < PS_COUNT(FORMATS); i++) {
        const ps_weight weight = random_weight(FORMATS[i], FORMATS[i]);
        read_floats(&weight, 0, ROWS, floats);
        double sum = 0, squares = 0;
        for (int j = 0; j < ROWS * COLUMNS; j++) {
            sum += floats[j];
            squares += (double)floats[j] * floats[j];
        }
        assert_true(fabs(sum / ROWS / sqrt(COLUMNS)) < 0.03);
        assert_true(fabs(sqrt(squares / ROWS) - 1) < 0.1);
        assert_memory_not_equal(floats, floats + COLUMNS, COLUMNS * sizeof *floats);
        assert_memory_not_equal(floats, floats + PART_ROWS * COLUMNS, COLUMNS * sizeof *floats);
    }
}

/* Decodes bit by bit, from the definition in weight.h. */
static float element(ps_weight_format format, const ps_weight_rows *rows, int32_t index)
{
    float value;
    if (!format.bits) {
        const char *bytes = rows->values;
        ps_floats_widen(format.type, bytes + index * ps_float_type_bytes(format.type), 1, &value);
        return value;
    }
    int code = 0;
    for (int32_t bit = 0, at = index * format.bits; bit < format.bits; bit++, at++)
        code |= (((const uint8_t *)rows->values)[at / 8] >> at % 8 & 1) << bit;
    const int32_t group = index / format.group_size;
    return rows->scales[group] * (float)code + rows->biases[group];
}

static void test_any_rows_of_any_two_formats_keep_their_values(void **state)
{
    (void)state;
    enum { FIRST = PART_ROWS - 3, COUNT = 7 };
    static float expected[ROWS * COLUMNS], values[COUNT * COLUMNS];
    float scales[COUNT * COLUMNS / 32], biases[COUNT * COLUMNS / 32];
    const ps_weight_rows rows = {values, scales, biases};
    for (size_t i = 0; i < PS_COUNT(FORMATS); i++)
        for (size_t j = 0; j < PS_COUNT(FORMATS); j++) {
            const ps_weight weight = random_weight(FORMATS[i], FORMATS[j]);
            read_floats(&weight, 0, ROWS, expected);
            ps_error error;
            assert_int_equal(ps_weight_read(&weight, FIRST, COUNT, &rows, &error), PS_OK);
            for (int32_t k = 0; k < COUNT * COLUMNS; k++)
                assert_true(element(weight.format, &rows, k) == expected[FIRST * COLUMNS + k]);
        }
}

static void test_turned_rows_of_any_format_keep_their_values(void **state)
{
    (void)state;
    enum { FIRST = 5, COUNT = 24, FIRST_TURNED = 100, N_TURNED = 70 };
    static float upright[ROWS * COLUMNS], turned[N_TURNED * COUNT];
    for (size_t i = 0; i < PS_COUNT(FORMATS); i++) {
        const ps_weight whole = random_weight(FORMATS[i], FORMATS[i]);
        read_floats(&whole, 0, ROWS, upright);
        const ps_weight_part part =
            ps_weight_part_turned(ps_weight_part_rows(whole.parts[0], FIRST, COUNT), COLUMNS);
        assert_int_equal(part.format.bits, 0);
        read_floats(&(ps_weight){part.rows, COUNT, part.format, 1, .parts = {part}}, FIRST_TURNED,
                    N_TURNED, turned);
        for (int32_t j = 0; j < N_TURNED * COUNT; j++)
            assert_true(turned[j] ==
                        upright[(FIRST + j % COUNT) * COLUMNS + FIRST_TURNED + j / COUNT]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_weights_have_the_promised_spread),
        cmocka_unit_test(test_any_rows_of_any_two_formats_keep_their_values),
        cmocka_unit_test(test_turned_rows_of_any_format_keep_their_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
