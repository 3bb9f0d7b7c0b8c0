/* The CPU back end's 8-bit cache, in each instruction set that this processor has. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cpu_sets.h"

/* Each has a side of 8 bits. */
static const struct {
    ps_cache_type keys, values;
} TYPES[] = {{PS_CACHE_Q8, PS_CACHE_Q8}, {PS_CACHE_Q8, PS_CACHE_F16}, {PS_CACHE_F16, PS_CACHE_Q8}};

/* Heads of less than a group, of groups and a part, and of the most; 1 to 16 queries at once. */
static void test_conforms(void **state)
{
    select_kernels(state);
    const ps_test_model models[] = {
        {"short", .family = "gpt2", 45, 16, 19, 3, 3, 15, NULL, false},
        {"ragged", .family = "llama", 40, 16, 19, 6, 2, 80, NULL, false},
        {"widest", .family = "qwen3", 32, 16, 19, 2, 1, 256, NULL, false},
        {"chunks", .family = "llama", 24, 16, 19, 2, 1, 40, NULL, false},
        {"window", .family = "mistral", 32, 16, 19, 2, 2, 32, ", \"sliding_window\": 21", false},
    };
    for (size_t i = 0; i < PS_COUNT(models) * PS_COUNT(TYPES); i++) {
        const size_t model = i / PS_COUNT(TYPES), types = i % PS_COUNT(TYPES);
        const ps_settings settings = {.threads = 1 + (int32_t)model % 2,
                                      .key_type = TYPES[types].keys,
                                      .value_type = TYPES[types].values};
        check_model_with(&models[model], &settings, model < 3 ? 41 : 300);
    }
}

enum { HEAD_SIZE = 64, N_ROWS = 2 };

/* Two rows of one head, of which the second has `odd` in its key (side 1) or its value (side 2). */
static void attend_to(int side, float odd, float outputs[N_ROWS][HEAD_SIZE])
{
    static _Alignas(64) ps_cpu_cache_block page[2 * HEAD_SIZE / PS_CACHE_GROUP];
    float inputs[N_ROWS][3 * HEAD_SIZE];
    for (int32_t i = 0; i < N_ROWS * 3 * HEAD_SIZE; i++)
        inputs[i % N_ROWS][i / N_ROWS] = i / N_ROWS % HEAD_SIZE < PS_CACHE_GROUP ? 0 : 127.f / 64;
    inputs[1][side * HEAD_SIZE + HEAD_SIZE - 1] = odd;
    const ps_op op = {PS_OP_ATTENTION, .attention = {1, 1, HEAD_SIZE, .scale = 1, .rope = PS_NONE,
                                                     .key_type = PS_CACHE_Q8,
                                                     .value_type = PS_CACHE_Q8, .sinks = PS_NONE}};
    const ps_span span = {.pages = (int32_t[]){0}};
    const ps_cpu_attention attention = {
        .op = &op,
        .rows = (ps_cpu_row[]){{.span = &span}, {.position = 1, .span = &span}},
        .inputs = (float *[]){inputs[0], inputs[1]},
        .outputs = (float *[]){outputs[0], outputs[1]},
        .cache = (uint16_t *)page};
    for (int32_t row = 0; row < N_ROWS; row++)
        tested->store(&attention, row, 0);
    tested->attend(&attention, (ps_cpu_queries){.count = N_ROWS});
}

static void test_what_is_not_finite_reaches_only_the_rows_that_see_it(void **state)
{
    select_kernels(state);
    const float odd[] = {NAN, INFINITY, -INFINITY, 1e30f};
    for (size_t i = 0; i < 2 * PS_COUNT(odd); i++) {
        float outputs[N_ROWS][HEAD_SIZE];
        attend_to(1 + (int)i % 2, odd[i / 2], outputs);
        assert_true(outputs[0][0] == 0 && outputs[0][HEAD_SIZE - 1] == 127.f / 64);
        /* As in float16, a score of minus infinity only hides its position. */
        if (i % 2 || !isinf(odd[i / 2]))
            assert_false(isfinite(outputs[1][HEAD_SIZE - 1]));
    }
}

/* llama.cpp's q8_0 takes 34 bytes for 32 elements. */
static void test_pages_shrink(void **state)
{
    (void)state;
    enum { N_LAYERS = 2, N_KV_HEADS = 2, N_GROUPS = 4, N_PAGES = 5 };
    const ps_test_model model = {"sizes", .family = "llama", 32,           16, 19,
                                 4,       N_KV_HEADS,        32 * N_GROUPS};
    const ps_limits limits = {1, 1, 1, 1, .n_pages = N_PAGES};
    const size_t group_bytes[] = {34 + 34, 34 + 64, 64 + 34};
    ps_test_plan opened;
    ps_backend *backend;
    ps_error error;
    assert_int_equal(ps_test_plan_open(&model, &opened, &error), PS_OK);
    assert_int_equal(ps_cpu_open(&(ps_settings){.threads = 1}, &backend, &error), PS_OK);
    for (size_t i = 0; i < PS_COUNT(TYPES); i++) {
        const size_t position_bytes = group_bytes[i] * N_LAYERS * N_KV_HEADS * N_GROUPS;
        assert_int_equal(
            ps_plan_set_cache_types(&opened.plan, TYPES[i].keys, TYPES[i].values, &error), PS_OK);
        assert_int_equal(ps_plan_cache_read_bytes(&opened.plan, 7), 7 * position_bytes);
        assert_int_equal(backend->ops->footprint(backend, &opened.plan, &limits).cache,
                         position_bytes * N_PAGES * PS_PAGE_TOKENS);
    }
    ps_backend_destroy(backend);
    ps_test_plan_close(&opened);
}

#define TESTS_IN(set)                                                                              \
    TEST_IN(set, test_conforms),                                                                   \
        TEST_IN(set, test_what_is_not_finite_reaches_only_the_rows_that_see_it)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_EVERY_SET(TESTS_IN),
        cmocka_unit_test(test_pages_shrink),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
