/* The CPU back end, in each instruction set that this processor has. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "backends/sampling.h"
#include "cpu_sets.h"

static void test_conforms(void **state)
{
    select_kernels(state);
    const ps_test_model *model;
    for (int32_t i = 0; (model = ps_test_model_at(PS_MODELS_BASIC, i)); i++)
        check_model(model, 1 + i % 3, 41);
}

/* Every row of all-chosen takes every expert, which gives each more rows than one batch holds. */
static void test_odd_mixers_and_experts_conform(void **state)
{
    select_kernels(state);
    check_model(ps_test_model_named("granite-odd"), 5, 20);
    check_model(ps_test_model_named("granite-dense"), 1, 20);
    check_model(ps_test_model_named("nemotron-dense"), 2, 20);
    check_model(ps_test_model_named("nemotron-q5"), 3, 20);
    check_model(ps_test_model_named("all-chosen"), 2, PS_CPU_BATCH_ROWS + 6);
}

/* Finding tokens without near-ties takes ref seconds for these, so only the best set runs them. */
static void test_released_layer_shapes_conform(void **state)
{
    (void)state;
    select_best_kernels();
    check_model(ps_test_model_named("granite-real"), 2, 20);
    check_model(ps_test_model_named("nemotron-real"), 1, 20);
    check_model(ps_test_model_named("nemotron-q4"), 3, 20);
    check_model(ps_test_model_named("qwen3-moe-128"), 2, 20);
}

/* Past the 256 positions of one softmax chunk, and the rows of one band. */
static void test_long_prompts_conform(void **state)
{
    select_kernels(state);
    const ps_test_model models[] = {
        {"full", .family = "llama", 24, 1100, 19, 3, 1, 8, NULL, false},
        {"window", .family = "mistral", 64, 16, 19, 2, 2, 8, ", \"sliding_window\": 21", false},
        {"window-1", .family = "mistral", 16, 16, 19, 1, 1, 8, ", \"sliding_window\": 1", false},
    };
    for (size_t i = 0; i < PS_COUNT(models); i++)
        check_model(&models[i], 2, 300);
}

enum { PROMPT_ROWS = 45, VOCAB_SIZE = 320 };

typedef struct {
    ps_test_plan opened;
    ps_backend *backend;
    ps_sampled sampled;
    float logits[VOCAB_SIZE];
} prompt_run;

/* So many pages and snapshots that one huge page of memory is a small part of either. */
static const ps_limits LIMITS = {PROMPT_ROWS,        1, 1, PROMPT_ROWS, .n_pages = 16384,
                                 .n_snapshots = 4096};

static void open_model(prompt_run *run, const ps_test_model *model, int32_t n_threads)
{
    ps_error error;
    *run = (prompt_run){0};
    assert_in_range(model->vocab_size, 1, VOCAB_SIZE);
    assert_int_equal(ps_test_plan_open(model, &run->opened, &error), PS_OK);
    assert_int_equal(ps_cpu_open(&(ps_settings){.threads = n_threads}, &run->backend, &error),
                     PS_OK);
    assert_int_equal(run->backend->ops->load(run->backend, &run->opened.plan, &LIMITS, &error),
                     PS_OK);
}

static void open_run(prompt_run *run, int32_t bits, int32_t n_threads)
{
    const ps_test_model model = {"tied",
                                 PS_MODELS_SMOKE,
                                 {bits, 64, .type = PS_BF16},
                                 "qwen3",
                                 128,
                                 192,
                                 VOCAB_SIZE,
                                 6,
                                 2,
                                 32,
                                 ", \"tie_word_embeddings\": true",
                                 false};
    open_model(run, &model, n_threads);
}

/* All rows but the last, then the last alone, where a group of heads is shared among threads. */
static void run_prompt(prompt_run *run)
{
    int32_t tokens[PROMPT_ROWS];
    for (int32_t i = 0; i < PROMPT_ROWS; i++)
        tokens[i] = (int32_t)(ps_sample_mix(i) % run->opened.plan.vocab_size);
    const ps_backend_ops *ops = run->backend->ops;
    ps_span span = {.n_rows = PROMPT_ROWS - 1, .tokens = tokens, .pages = (int32_t[]){1, 0}};
    span.sampling = ps_sampling_neutral();
    span.sampling.temperature = 0;
    ps_error error;
    for (int step = 0; step < 2; step++) {
        assert_int_equal(
            ops->submit(run->backend, &(ps_step){.spans = &span, .n_spans = 1}, &error), PS_OK);
        assert_int_equal(ops->collect(run->backend, &run->sampled, &error), PS_OK);
        span.first_position = span.n_rows;
        span.n_rows = span.n_outputs = 1;
    }
    assert_int_equal(ops->read_logits(run->backend, 0, run->logits, &error), PS_OK);
}

static void close_run(prompt_run *run)
{
    ps_backend_destroy(run->backend);
    ps_test_plan_close(&run->opened);
}

static void test_threads_change_no_bits(void **state)
{
    (void)state;
    const int32_t thread_counts[] = {1, 2, 5, 16};
    const char *const names[] = {NULL, "granite-odd", "nemotron-q4", "qwen3.5-odd"};
    prompt_run runs[PS_COUNT(thread_counts)];
    for (size_t name = 0; name < PS_COUNT(names); name++) {
        for (size_t i = 0; i < PS_COUNT(runs); i++) {
            if (names[name])
                open_model(&runs[i], ps_test_model_named(names[name]), thread_counts[i]);
            else
                open_run(&runs[i], 4, thread_counts[i]);
            run_prompt(&runs[i]);
            assert_in_range(runs[i].sampled.token, 0, VOCAB_SIZE - 1);
            assert_memory_equal(runs[i].logits, runs[0].logits, sizeof runs[0].logits);
            close_run(&runs[i]);
        }
    }
}

/* In the hybrids it also reaches the mixers' states and the routers. */
static void test_an_overflow_gives_no_token(void **state)
{
    (void)state;
    const char *const names[] = {"qwen3-q4", "granite-q4", "nemotron-q8", "gpt-oss-q4",
                                 "qwen3-next-q5"};
    for (size_t i = 0; i < PS_COUNT(names); i++) {
        prompt_run run;
        open_model(&run, ps_test_model_named(names[i]), 1);
        const ps_plan *plan = &run.opened.plan;
        plan->vectors[plan->ops[1].product.norm.weight].values[5] = INFINITY;
        run_prompt(&run);
        assert_int_equal(run.sampled.token, -1);
        close_run(&run);
    }
}

static void test_a_router_takes_int16_inputs(void **state)
{
    (void)state;
    ps_weight weight = {.format = {4, 64, .type = PS_F16}};
    const ps_plan plan = {.weights = &weight};
    ps_op op = {.kind = PS_OP_PRODUCT};
    assert_int_equal(ps_cpu_product_input_type(&ps_cpu_portable, &plan, &op), PS_CPU_INT8);
    op.product.precise = true;
    assert_int_equal(ps_cpu_product_input_type(&ps_cpu_portable, &plan, &op), PS_CPU_INT16);
}

static void test_weights_stay_packed(void **state)
{
    (void)state;
    const int32_t widths[] = {2, 3, 4, 5, 6, 8};
    for (size_t i = 0; i < PS_COUNT(widths); i++) {
        prompt_run run;
        open_run(&run, widths[i], 1);
        const size_t stored = ps_plan_weight_bytes(&run.opened.plan);
        const ps_footprint footprint =
            run.backend->ops->footprint(run.backend, &run.opened.plan, &LIMITS);
        assert_in_range(footprint.weights, stored, stored + stored / 50);
        close_run(&run);
    }
}

static void assert_mostly_unused(ps_cpu_region region)
{
    const size_t n_system_pages = PS_CEIL_DIV(region.size, (size_t)getpagesize());
    unsigned char *resident = test_malloc(n_system_pages);
    size_t n_resident = 0;
    assert_int_equal(mincore(region.base, region.size, resident), 0);
    for (size_t i = 0; i < n_system_pages; i++)
        n_resident += resident[i] & 1;
    assert_in_range(n_resident, 1, n_system_pages / 10);
    test_free(resident);
}

static void test_unused_pages_and_states_take_no_memory(void **state)
{
    (void)state;
    prompt_run run;
    open_model(&run, ps_test_model_named("granite-q4"), 2);
    run_prompt(&run);
    const ps_cpu_memory *memory = &((ps_cpu *)run.backend)->memory;
    assert_mostly_unused(memory->cache);
    assert_mostly_unused(memory->states);
    assert_int_equal(run.backend->ops->footprint(run.backend, &run.opened.plan, &LIMITS).cache,
                     memory->cache.size + memory->states.size);
    close_run(&run);
}

#define TESTS_IN(set)                                                                              \
    TEST_IN(set, test_conforms), TEST_IN(set, test_odd_mixers_and_experts_conform),                \
        TEST_IN(set, test_long_prompts_conform)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_EVERY_SET(TESTS_IN),
        cmocka_unit_test(test_released_layer_shapes_conform),
        cmocka_unit_test(test_threads_change_no_bits),
        cmocka_unit_test(test_an_overflow_gives_no_token),
        cmocka_unit_test(test_weights_stay_packed),
        cmocka_unit_test(test_unused_pages_and_states_take_no_memory),
        cmocka_unit_test(test_a_router_takes_int16_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
