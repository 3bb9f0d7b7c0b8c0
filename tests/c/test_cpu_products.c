/* The CPU's instruction sets: the choice among them, and their products in every format. It is
 * quick enough for scripts/test-arm.sh to run under an emulator. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backends/sampling.h"
#include "cpu_sets.h"
#include "format/block_types.h"

enum { ROWS = 47, OUTPUTS = 37, COLUMNS = 512 };

typedef struct {
    ps_cpu_matrix matrix;
    float inputs[ROWS][COLUMNS], outputs[ROWS][OUTPUTS];
} product_case;

/* Experts prepare each row alone, and then place it in a run. Other products take slices. */
static void multiply_rows(const ps_cpu_kernels *kernels, product_case *test, ps_cpu_input_type type,
                          int32_t first, int32_t n_rows, bool places)
{
    static _Alignas(64) uint8_t prepared[2 * sizeof test->inputs],
        alone[2 * sizeof test->inputs[0]];
    type = ps_cpu_own_input_type(kernels, test->matrix.format, type);
    float scratch[COLUMNS], *inputs[ROWS], *outputs[ROWS];
    const ps_product_op op = {.bias = PS_NONE, .gain = 1};
    const ps_cpu_product product = {NULL,   &op,     &test->matrix, type, n_rows,
                                    inputs, outputs, prepared,      NULL};
    for (int32_t row = 0; row < n_rows; row++) {
        inputs[row] = test->inputs[first + row];
        outputs[row] = memset(test->outputs[first + row], 0, sizeof test->outputs[0]);
        if (places) {
            const ps_cpu_product single = {NULL,         &op,  &test->matrix, type, 1,
                                           inputs + row, NULL, alone,         NULL};
            kernels->prepare(&single, 0, scratch);
            kernels->place(&product, row, alone);
        } else {
            const int32_t columns = test->matrix.columns, cut = PS_MIN(PS_CPU_SLICE, columns);
            kernels->prepare_slice(&product, row, cut, columns, scratch);
            kernels->prepare_slice(&product, row, 0, cut, scratch);
        }
    }
    for (int32_t tile = 0; tile < test->matrix.n_tiles; tile++)
        kernels->multiply(&product, tile, 0, n_rows);
}

/* The rows make runs of 8, 4, 2 and 1, or with AMX of 16 and 15. */
static void multiply(product_case *test, ps_cpu_input_type type)
{
    multiply_rows(tested, test, type, 0, ROWS, false);
}

/* Rows in runs of other lengths, with other neighbours. On Arm, in another set too. */
static void check_same_bits(product_case *test, ps_cpu_input_type type)
{
    static float expected[ROWS][OUTPUTS];
    memcpy(expected, test->outputs, sizeof expected);
    multiply_rows(tested, test, type, 5, 5, true);
    multiply_rows(tested, test, type, 0, 2, true);
    multiply_rows(tested, test, type, 2, 1, false);
    multiply_rows(tested, test, type, 10, 19, true);
    multiply_rows(tested, test, type, 29, 4, false);
#ifdef __aarch64__
    if (tested != &ps_cpu_portable)
        multiply_rows(&ps_cpu_neon, test, type, 3, 1, false);
#endif
    assert_memory_equal(test->outputs, expected, sizeof expected);
}

/* Inputs that rounding leaves as they are, on a different scale in each block. */
static void fill_whole_inputs(product_case *test, int32_t limit)
{
    for (int32_t i = 0; i < ROWS * COLUMNS; i++) {
        const int32_t block = i / PS_CPU_BLOCK;
        const int32_t whole = i % PS_CPU_BLOCK == block % PS_CPU_BLOCK
                                  ? (block % 2 ? limit : -limit)
                                  : (int32_t)(ps_sample_mix(i) % (2 * limit + 1)) - limit;
        test->inputs[i / COLUMNS][i % COLUMNS] = ldexpf((float)whole, -(block % 5));
    }
}

/* Inputs that need rounding. Most are close to the largest and have its sign, so that sums come
 * near their limits, and the others are of any smaller size. */
static void fill_wide_inputs(product_case *test)
{
    for (int32_t i = 0; i < ROWS * COLUMNS; i++) {
        const uint32_t random = (uint32_t)ps_sample_mix(i);
        const float large = 2 - (float)(random >> 16) * 0x1p-20f;
        test->inputs[i / COLUMNS][i % COLUMNS] =
            random % 8 ? large : ldexpf(-large, -(int)(random / 8 % 20));
    }
}

static void check_product(ps_weight_format format, ps_cpu_input_type type)
{
    static product_case test;
    static float weights[OUTPUTS][COLUMNS], staging[4 * OUTPUTS * COLUMNS];
    const ps_weight weight = {OUTPUTS, COLUMNS, format, 1, .parts = {{OUTPUTS, format, .seed = 7}}};
    ps_error error;
    test.matrix = ps_cpu_matrix_shape(&weight, tested->lanes);
    test.matrix.strips = calloc(2, ps_cpu_half_bytes(&test.matrix));
    assert_int_equal(ps_weight_read_floats(&weight, 0, OUTPUTS, weights[0], &error), PS_OK);
    assert_int_equal(
        ps_cpu_matrix_pack(&test.matrix, &weight, 0, test.matrix.n_tiles, staging, &error), PS_OK);
    fill_whole_inputs(&test, type == PS_CPU_INT8 ? INT8_MAX : INT16_MAX);
    multiply(&test, type);

    for (int32_t output = 0; output < OUTPUTS; output++) {
        float looked_up[COLUMNS] = {0};
        ps_cpu_matrix_add_row(&test.matrix, output, looked_up);
        for (int32_t i = 0; i < COLUMNS; i++)
            assert_true(looked_up[i] == weights[output][i]);
        for (int32_t row = 0; row < ROWS; row++) {
            double expected = 0, magnitude = 0;
            for (int32_t i = 0; i < COLUMNS; i++) {
                expected += (double)weights[output][i] * test.inputs[row][i];
                magnitude += fabs((double)weights[output][i] * test.inputs[row][i]);
            }
            if (!(fabs(test.outputs[row][output] - expected) < 1e-6 * magnitude))
                fail_msg("%d bits, group %d, levels %d, inputs %d: %g for %g", format.bits,
                         format.group_size, format.levels, type, test.outputs[row][output],
                         expected);
        }
    }
    check_same_bits(&test, type);
    fill_wide_inputs(&test);
    multiply(&test, type);
    check_same_bits(&test, type);
    test.inputs[3][COLUMNS - 1] = NAN;
    multiply_rows(tested, &test, type, 0, 4, false);
    assert_true(isnan(test.outputs[3][0]) && !isnan(test.outputs[2][0]));
    free(test.matrix.strips);
}

static const int32_t WIDTHS[] = {2, 3, 4, 5, 6, 8};

static void test_products_are_exact(void **state)
{
    select_kernels(state);
    for (int32_t group_size = 32; group_size <= 128; group_size *= 2)
        check_product((ps_weight_format){8, group_size, .type = PS_E4M3}, PS_CPU_FLOAT);
    for (ps_float_type type = PS_F32; type <= PS_BF16; type++) {
        check_product((ps_weight_format){.type = type}, PS_CPU_FLOAT);
        for (size_t i = 0; i < PS_COUNT(WIDTHS); i++) {
            for (int32_t group_size = 32; group_size <= 128; group_size *= 2) {
                check_product((ps_weight_format){WIDTHS[i], group_size, .type = type},
                              PS_CPU_INT16);
                if (WIDTHS[i] <= 4)
                    check_product((ps_weight_format){WIDTHS[i], group_size, .type = type},
                                  PS_CPU_INT8);
            }
        }
    }
}

/* Each of GGUF's types, and what a gate of one and values of another become. */
static void test_products_of_block_types_are_exact(void **state)
{
    select_kernels(state);
    size_t count;
    const ps_block_type *types = ps_block_types(&count);
    for (size_t i = 0; i < count; i++) {
        for (size_t j = i; j < count; j++) {
            const ps_weight weight = {
                .format = ps_weight_common_format(types[i].format, types[j].format)};
            if (i != j && !weight.format.nested)
                continue;
            check_product(weight.format, ps_cpu_input_type_of(&weight, false));
            check_product(weight.format, ps_cpu_input_type_of(&weight, true));
        }
    }
}

/* Every code and every input is the largest there is. */
static void check_largest_sum(int32_t bits, ps_cpu_input_type type)
{
    static product_case test;
    static _Alignas(64) float tile[2048];
    const ps_weight weight = {tested->lanes, 128, {bits, 128, .type = PS_F32}, .n_parts = 0};
    test.matrix = ps_cpu_matrix_shape(&weight, tested->lanes);
    test.matrix.strips = memset(tile, 0xff, sizeof tile);
    for (int32_t i = 0; i < 2 * tested->lanes; i++)
        tile[i] = i < tested->lanes ? 1 : 0; /* the first strip's scales, then its biases */
    for (int32_t i = 0; i < ROWS * COLUMNS; i++)
        test.inputs[i / COLUMNS][i % COLUMNS] = i / COLUMNS % 2 ? 1 : -1;
    multiply(&test, type);
    for (int32_t row = 0; row < ROWS; row++) {
        const float expected = test.inputs[row][0] * 128 * (float)((1 << bits) - 1);
        assert_true(fabsf(test.outputs[row][0] / expected - 1) < 1e-6f);
    }
}

/* The largest level of E2M1 is 12, which the kernel takes as 24. */
static void check_largest_table_sum(void)
{
    static product_case test;
    static _Alignas(64) uint32_t tile[1024];
    const ps_weight_format format = {4, 32, PS_BF16, PS_LEVELS_E2M1, false};
    const ps_weight weight = {tested->lanes, PS_CPU_UNIT, format, .n_parts = 0};
    test.matrix = ps_cpu_matrix_shape(&weight, tested->lanes);
    test.matrix.strips = memset(tile, 0x77, sizeof tile);
    for (int32_t i = 0; i < tested->lanes; i++)
        tile[i] = 0x3f803f80; /* both scales are 1 */
    for (int32_t i = 0; i < ROWS * COLUMNS; i++)
        test.inputs[i / COLUMNS][i % COLUMNS] = 1;
    multiply(&test, PS_CPU_INT8);
    assert_true(fabsf(test.outputs[0][0] / (12 * PS_CPU_UNIT) - 1) < 1e-6f);
}

static void test_integer_sums_do_not_overflow(void **state)
{
    select_kernels(state);
    check_largest_sum(4, PS_CPU_INT8);
    check_largest_sum(6, PS_CPU_INT16);
    check_largest_sum(8, PS_CPU_INT16);
    check_largest_table_sum();
}

static void test_the_setting_caps_the_instruction_set(void **state)
{
    (void)state;
    for (const ps_cpu_kernels *const *set = ps_cpu_sets; *set; set++) {
        if ((*set)->level == PS_KERNELS_BEST && set != ps_cpu_sets)
            continue;
        const ps_cpu_kernels *const *expected = set;
        while (expected[1] && !(*expected)->is_supported())
            expected++;
        ps_backend *backend;
        ps_error error;
        const ps_settings settings = {.kernels = (*set)->level, .threads = 1};
        assert_int_equal(ps_cpu_open(&settings, &backend, &error), PS_OK);
        assert_ptr_equal(((ps_cpu *)backend)->kernels, *expected);
        ps_backend_destroy(backend);
    }
}

static void test_a_cap_for_another_architecture_is_refused(void **state)
{
    (void)state;
#ifdef __aarch64__
    const ps_settings settings = {.kernels = PS_KERNELS_AVX2};
    const char *const words = "avx2 is for an x86-64 processor";
#else
    const ps_settings settings = {.kernels = PS_KERNELS_NEON};
    const char *const words = "neon is for an Arm processor";
#endif
    ps_backend *backend;
    ps_error error;
    assert_int_equal(ps_cpu_open(&settings, &backend, &error), PS_ERROR_ARGUMENT);
    assert_non_null(strstr(error.message, words));
}

#define TESTS_IN(set)                                                                              \
    TEST_IN(set, test_products_of_block_types_are_exact), TEST_IN(set, test_products_are_exact),   \
        TEST_IN(set, test_integer_sums_do_not_overflow)

/* An argument is a pattern for the names of the tests to run. */
int main(int n_arguments, char **arguments)
{
    const struct CMUnitTest tests[] = {
        IN_EVERY_SET(TESTS_IN),
        cmocka_unit_test(test_the_setting_caps_the_instruction_set),
        cmocka_unit_test(test_a_cap_for_another_architecture_is_refused),
    };
    if (n_arguments > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
