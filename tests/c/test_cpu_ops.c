/* The CPU back end's norms, gates, pools, sinks and delta nets, in each instruction set. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cpu_sets.h"

static void check_pools(ps_model_list list, ps_settings settings, int32_t prompt_rows)
{
    const ps_conformance suite = {open_tested,
                                  &settings,
                                  .tolerance = PS_CPU_TOLERANCE,
                                  .prompt_rows = prompt_rows,
                                  .cuts = {2, {1, 23}},
                                  .batch_sizes = {2, {2, 15}}};
    ps_error error;
    if (ps_conformance_check_pooled_list(&suite, list, &error) != PS_OK)
        fail_msg("%s", error.message);
}

/* 270 rows are more than one chunk of the softmax. */
static void test_pools_conform(void **state)
{
    select_kernels(state);
    check_pools(PS_MODELS_BASIC, (ps_settings){.threads = 1}, 41);
    check_pools(PS_MODELS_SMOKE, (ps_settings){.threads = 2}, 270);
}

static void test_odd_sizes_conform(void **state)
{
    select_kernels(state);
    check_model(ps_test_model_named("gemma3-odd"), 2, 20);
    check_model(ps_test_model_named("gpt-oss-odd"), 1, 20);
    check_model(ps_test_model_named("qwen3-next-odd"), 1, 20);
    check_model(ps_test_model_named("qwen3.5-odd"), 3, 20);
}

static void test_sinks_and_windows_conform_with_an_8_bit_cache(void **state)
{
    select_kernels(state);
    const ps_settings settings = {.threads = 1, .key_type = PS_CACHE_Q8, .value_type = PS_CACHE_Q8};
    check_model_with(ps_test_model_named("gpt-oss-odd"), &settings, 41);
    check_pools(PS_MODELS_BASIC, settings, 41);
}

/* Heads of 256 under a window, and delta nets with heads and states of 128. */
static void test_released_shapes_conform(void **state)
{
    (void)state;
    select_best_kernels();
    check_model(ps_test_model_named("gemma3-real"), 2, 20);
    check_model(ps_test_model_named("qwen3.5-cycle"), 1, 20);
}

static size_t cache_bytes(const ps_test_model *model, int32_t n_pages, int32_t n_window_pages)
{
    const ps_limits limits = {1, 1, 1, 1, .n_pages = n_pages, .n_window_pages = n_window_pages};
    ps_test_plan opened;
    ps_backend *backend;
    ps_error error;
    assert_int_equal(ps_test_plan_open(model, &opened, &error), PS_OK);
    assert_int_equal(ps_cpu_open(&(ps_settings){.threads = 1}, &backend, &error), PS_OK);
    const size_t bytes = backend->ops->footprint(backend, &opened.plan, &limits).cache;
    ps_backend_destroy(backend);
    ps_test_plan_close(&opened);
    return bytes;
}

/* Of Gemma's two layers one has a window. The encoder's two share their part of a page. */
static void test_windows_and_encoders_take_less_cache(void **state)
{
    (void)state;
    enum { HEAD_SIZE = 32, LAYER_BYTES = sizeof(uint16_t) * 2 * HEAD_SIZE * PS_PAGE_TOKENS };
    const ps_test_model *gemma = ps_test_model_named("gemma3-q4");
    assert_int_equal(cache_bytes(gemma, 100, 0), 200 * LAYER_BYTES);
    assert_int_equal(cache_bytes(gemma, 100, 3), 103 * LAYER_BYTES);
    const ps_test_model bert = {"bert", .family = "bert", HEAD_SIZE, 16, 19, 1, 1, HEAD_SIZE};
    assert_int_equal(cache_bytes(&bert, 100, 0), 100 * LAYER_BYTES);
}

#define TESTS_IN(set)                                                                              \
    TEST_IN(set, test_pools_conform), TEST_IN(set, test_odd_sizes_conform),                        \
        TEST_IN(set, test_sinks_and_windows_conform_with_an_8_bit_cache)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_EVERY_SET(TESTS_IN),
        cmocka_unit_test(test_released_shapes_conform),
        cmocka_unit_test(test_windows_and_encoders_take_less_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
