/* Random weights, weights whose parts differ in format, and rectangles of a tensor. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

#include "base/memory.h"
#include "format/block_types.h"
#include "format/fp8_blocks.h"
#include "format/safetensors.h"

enum { PART_ROWS = 40, ROWS = 2 * PART_ROWS, COLUMNS = 512 };

static const ps_weight_format OF_SAFETENSORS[] = {
    {0, 0, .type = PS_F32},    {0, 0, .type = PS_F16},    {0, 0, .type = PS_BF16},
    {2, 32, .type = PS_F16},   {3, 64, .type = PS_BF16},  {4, 64, .type = PS_F16},
    {5, 128, .type = PS_BF16}, {6, 32, .type = PS_F32},   {8, 128, .type = PS_F16},
    {8, 32, .type = PS_E4M3},  {8, 128, .type = PS_E4M3},
};

static size_t count_formats(void)
{
    size_t count;
    ps_block_types(&count);
    return PS_COUNT(OF_SAFETENSORS) + count;
}

static ps_weight_format format_at(size_t index)
{
    size_t count;
    const ps_block_type *types = ps_block_types(&count);
    return index < count ? types[index].format : OF_SAFETENSORS[index - count];
}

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
    for (size_t i = 0; i < count_formats(); i++) {
        const ps_weight weight = random_weight(format_at(i), format_at(i));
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

static float e4m3_value(int code)
{
    const int exponent = code >> 3 & 15, mantissa = (code & 7) + (exponent ? 8 : 0);
    return ldexpf((float)(code & 128 ? -mantissa : mantissa), PS_MAX(exponent, 1) - 10);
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
    value = format.type == PS_E4M3 ? e4m3_value(code) : (float)ps_format_level(format, code);
    if (format.nested)
        return rows->scales[index / PS_WEIGHT_NEST] * (float)rows->factors[group].of_scale * value +
               rows->biases[index / PS_WEIGHT_NEST] * (float)rows->factors[group].of_bias;
    return rows->scales[group] * value + rows->biases[group];
}

static void test_any_rows_of_any_two_formats_keep_their_values(void **state)
{
    (void)state;
    enum { FIRST = PART_ROWS - 3, COUNT = 7 };
    static float expected[ROWS * COLUMNS], values[COUNT * COLUMNS];
    float scales[COUNT * COLUMNS / 32], biases[COUNT * COLUMNS / 32];
    ps_group_factors factors[COUNT * COLUMNS / 16];
    const ps_weight_rows rows = {values, scales, biases, factors};
    for (size_t i = 0; i < count_formats(); i++)
        for (size_t j = 0; j < count_formats(); j++) {
            const ps_weight weight = random_weight(format_at(i), format_at(j));
            read_floats(&weight, 0, ROWS, expected);
            ps_error error;
            assert_int_equal(ps_weight_read(&weight, FIRST, COUNT, &rows, &error), PS_OK);
            for (int32_t k = 0; k < COUNT * COLUMNS; k++)
                assert_true(element(weight.format, &rows, k) == expected[FIRST * COLUMNS + k]);
        }
}

/* The rows span both parts, and more than one batch of staging. */
static void test_some_columns_of_any_formats_keep_their_values(void **state)
{
    (void)state;
    enum { WHOLE = 8192, FIRST = PART_ROWS - 20, COUNT = 40 };
    static float expected[COUNT * WHOLE], found[COUNT * WHOLE], memory[COUNT * WHOLE];
    for (size_t i = 0; i < count_formats(); i++) {
        ps_weight weight = random_weight(format_at(i), format_at(i % 2 ? i : i / 2));
        weight.columns = weight.whole_columns = WHOLE;
        weight.n_sections = 1 << i % 3;
        weight.first_column = ps_weight_column_unit(&weight);
        const int32_t run = 3 * weight.first_column, section = WHOLE / weight.n_sections;
        ps_weight whole = weight;
        whole.whole_columns = 0;
        read_floats(&whole, FIRST, COUNT, expected);

        weight.columns = weight.n_sections * run;
        const int32_t count = COUNT * weight.columns;
        const ps_weight_rows rows = ps_rows_place(weight.format, count, memory);
        ps_error error;
        assert_int_equal(ps_weight_read(&weight, FIRST, COUNT, &rows, &error), PS_OK);
        read_floats(&weight, FIRST, COUNT, found);
        for (int32_t j = 0; j < count; j++) {
            const float value = expected[j / run * section + weight.first_column + j % run];
            assert_true(found[j] == value && element(weight.format, &rows, j) == value);
        }
    }
}

static void test_turned_rows_of_any_format_keep_their_values(void **state)
{
    (void)state;
    enum { FIRST = 5, COUNT = 24, FIRST_TURNED = 100, N_TURNED = 70 };
    static float upright[ROWS * COLUMNS], turned[N_TURNED * COUNT];
    for (size_t i = 0; i < count_formats(); i++) {
        const ps_weight whole = random_weight(format_at(i), format_at(i));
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

/* A stack of two FP8 matrices, whose last blocks are partial both ways. */
enum { HEIGHT = 50, WIDTH = 160, BLOCK_ROWS = 16, DOWN = 4, MOST_ACROSS = 8 };

typedef struct {
    int32_t block_columns;
    uint8_t codes[2 * HEIGHT][WIDTH];
    float scales[2 * DOWN * MOST_ACROSS];
} block_file;

static void check_rectangle(const block_file *stored, ps_weight_part part, int32_t columns)
{
    static float floats[2 * HEIGHT * WIDTH];
    read_floats(&(ps_weight){part.rows, columns, part.format, 1, .parts = {part}}, 0, part.rows,
                floats);
    for (int32_t i = 0; i < part.rows * columns; i++) {
        const int32_t row = part.first_row + (part.turned ? i % columns : i / columns);
        const int32_t column = part.first_column + (part.turned ? i / columns : i % columns);
        const int32_t block_row = row / HEIGHT * DOWN + row % HEIGHT / BLOCK_ROWS;
        const float scale = stored->scales[block_row * PS_CEIL_DIV(WIDTH, stored->block_columns) +
                                           column / stored->block_columns];
        assert_true(floats[i] == scale * e4m3_value(stored->codes[row][column]));
    }
}

static void check_blocks(int32_t block_columns, int32_t expected_bits)
{
    static block_file stored;
    stored.block_columns = block_columns;
    for (int32_t i = 0; i < 2 * HEIGHT * WIDTH; i++)
        stored.codes[i / WIDTH][i % WIDTH] = (uint8_t)(i % 127 + i / 127 % 2 * 128);
    for (size_t i = 0; i < PS_COUNT(stored.scales); i++)
        stored.scales[i] = 0.37f * (float)(i + 1);
    FILE *file = tmpfile();
    assert_non_null(file);
    assert_int_equal(fwrite(&stored, sizeof stored, 1, file), 1);
    assert_int_equal(fflush(file), 0);
    const ps_tensor codes = {"codes",
                             "F8_E4M3",
                             3,
                             {2, HEIGHT, WIDTH},
                             "file",
                             fileno(file),
                             offsetof(block_file, codes),
                             .size = sizeof stored.codes};
    const ps_tensor scales = {"scales",
                              "F32",
                              3,
                              {2, DOWN, PS_CEIL_DIV(WIDTH, block_columns)},
                              "file",
                              fileno(file),
                              offsetof(block_file, scales),
                              .size = sizeof stored.scales};
    const ps_block_shape block = {BLOCK_ROWS, block_columns};
    ps_weight_part whole = {2 * HEIGHT, ps_fp8_blocks_format(block, WIDTH), &codes, &scales,
                            .block = block};
    assert_int_equal(whole.format.bits, expected_bits);

    check_rectangle(&stored, whole, WIDTH);
    check_rectangle(&stored, ps_weight_part_rows(whole, HEIGHT + 7, 30), WIDTH);
    check_rectangle(&stored, ps_weight_part_turned(ps_weight_part_rows(whole, 13, 24), WIDTH), 24);
    whole.first_column = 96;
    whole.stored_columns = WIDTH;
    check_rectangle(&stored, whole, 64);
    fclose(file);
}

static void test_rectangles_of_block_fp8_have_their_blocks_scales(void **state)
{
    (void)state;
    check_blocks(128, 8);
    check_blocks(24, 0);
}

/* Two stacked matrices of 12 rows, in which each element is 100 * its row + its column. */
static void check_walk(bool transposed, ps_row_walk walk, const int32_t *expected_rows)
{
    enum { STACKED = 2, MATRIX_ROWS = 12, N_COLUMNS = 5, FIRST = 2, COUNT = 4 };
    float stored[STACKED][MATRIX_ROWS * N_COLUMNS], floats[COUNT][N_COLUMNS];
    for (int32_t row = 0; row < STACKED * MATRIX_ROWS; row++)
        for (int32_t column = 0, own = row % MATRIX_ROWS; column < N_COLUMNS; column++)
            stored[row / MATRIX_ROWS]
                  [transposed ? column * MATRIX_ROWS + own : own * N_COLUMNS + column] =
                      (float)(100 * row + column);
    FILE *file = tmpfile();
    assert_non_null(file);
    assert_int_equal(fwrite(stored, sizeof stored, 1, file), 1);
    assert_int_equal(fflush(file), 0);
    const ps_tensor tensor = {"walked", "F32", .file = fileno(file), .size = sizeof stored};
    const ps_weight_part whole = {
        .values = &tensor, .transposed_rows = transposed ? MATRIX_ROWS : 0, .walk = walk};
    const ps_weight_part part = ps_weight_part_rows(whole, 6, 6);
    read_floats(&(ps_weight){6, N_COLUMNS, part.format, 1, .parts = {part}}, FIRST, COUNT,
                floats[0]);
    for (int32_t i = 0; i < COUNT * N_COLUMNS; i++)
        assert_int_equal(floats[i / N_COLUMNS][i % N_COLUMNS],
                         100 * expected_rows[i / N_COLUMNS] + i % N_COLUMNS);
    fclose(file);
}

/* Each reads rows 8 to 11 of its walk. */
static void test_walks_take_the_rows_that_they_name(void **state)
{
    (void)state;
    for (int transposed = 0; transposed < 2; transposed++) {
        check_walk(transposed, ps_walk_runs(1, 1, 2), (int32_t[]){17, 19, 21, 23});
        check_walk(transposed, ps_walk_runs(3, 3, 6), (int32_t[]){17, 21, 22, 23});
    }
    check_walk(false, (ps_row_walk){0, {3, 2}, {2, 1, 6}}, (int32_t[]){10, 7, 9, 11});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_weights_have_the_promised_spread),
        cmocka_unit_test(test_any_rows_of_any_two_formats_keep_their_values),
        cmocka_unit_test(test_some_columns_of_any_formats_keep_their_values),
        cmocka_unit_test(test_turned_rows_of_any_format_keep_their_values),
        cmocka_unit_test(test_rectangles_of_block_fp8_have_their_blocks_scales),
        cmocka_unit_test(test_walks_take_the_rows_that_they_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
