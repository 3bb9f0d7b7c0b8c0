/* test_gpu.c's tests of plans and limits that no test model has. */
#ifndef PS_TESTS_GPU_PLANS_H
#define PS_TESTS_GPU_PLANS_H

#include <math.h>

#include "backends/sampling.h"
#include "gpu_suite.h"

enum { PLAN_SLOTS = 3, PLAN_PROMPT = 5, PLAN_VOCAB = 32 };

static const ps_test_model SMALL_GEMMA = {"small-gemma",
                                          .format = {0, 0, .type = PS_BF16},
                                          "gemma3_text",
                                          32,
                                          32,
                                          PLAN_VOCAB,
                                          1,
                                          1,
                                          16,
                                          ", \"sliding_window\": 4, \"sliding_window_pattern\": 2"};

/* Each slot gets a prompt of its own, on a page of its own, and then a generated row. */
static void run_plan(backend_opener *open, const ps_plan *plan, int32_t max_positions,
                     float (*logits)[PLAN_VOCAB])
{
    static const int32_t tokens[] = {3, 30, 7, 11, 2, 19, 5, 23}, pages[] = {2, 3, 1, 2};
    const ps_limits limits = {PLAN_SLOTS * PLAN_PROMPT,
                              PLAN_SLOTS,
                              PLAN_SLOTS,
                              max_positions,
                              .n_pages = PLAN_SLOTS + 1,
                              .n_window_pages = PLAN_SLOTS + 1};
    ps_error error;
    ps_backend *backend;
    assert_ok(open(&settings, &backend, &error), &error);
    assert_ok(backend->ops->load(backend, plan, &limits, &error), &error);
    for (int32_t first = 0; first <= PLAN_PROMPT; first += PLAN_PROMPT) {
        ps_span spans[PLAN_SLOTS];
        for (int32_t i = 0; i < PLAN_SLOTS; i++)
            spans[i] = (ps_span){.slot = (i + 1) % PLAN_SLOTS,
                                 .kind = first ? PS_ROWS_GENERATED : PS_ROWS_PROMPT,
                                 .first_position = first,
                                 .n_rows = first ? 1 : PLAN_PROMPT,
                                 .n_outputs = 1,
                                 .tokens = tokens + i + first,
                                 .pages = pages + i,
                                 .sampling = ps_sampling_neutral(),
                                 .window_pages = pages + i + 1};
        ps_sampled sampled[PLAN_SLOTS];
        const ps_step step = {.spans = spans, .n_spans = PLAN_SLOTS};
        assert_ok(backend->ops->submit(backend, &step, &error), &error);
        assert_ok(backend->ops->collect(backend, sampled, &error), &error);
    }
    for (int32_t i = 0; i < PLAN_SLOTS; i++)
        assert_ok(backend->ops->read_logits(backend, i, logits[i], &error), &error);
    backend->ops->destroy(backend);
}

/* `change` may be NULL. */
static void check_plan(void (*change)(ps_plan *plan), int32_t max_positions)
{
    ps_error error;
    ps_test_plan opened;
    assert_ok(ps_test_plan_open(&SMALL_GEMMA, &opened, &error), &error);
    if (change)
        change(&opened.plan);
    float found[PLAN_SLOTS][PLAN_VOCAB], expected[PLAN_SLOTS][PLAN_VOCAB];
    run_plan(ps_gpu_open, &opened.plan, max_positions, found);
    run_plan(ps_ref_open, &opened.plan, max_positions, expected);
    ps_test_plan_close(&opened);
    for (int32_t i = 0; i < PLAN_SLOTS; i++)
        if (!(ps_conformance_error(found[i], expected[i], PLAN_VOCAB) < TOLERANCE))
            fail_msg("output %d is off by %g", i,
                     ps_conformance_error(found[i], expected[i], PLAN_VOCAB));
}

/* As in the released Gemma 3, the residual and each block's result lie far beyond float16. */
static void enlarge_residuals(ps_plan *plan)
{
    const float factor = 1e6f;
    plan->ops[0].embed.gain *= factor;
    for (ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_NORM)
            continue;
        op[-1].product.gain *= factor;
        const ps_vector *weight = &plan->vectors[op->norm.norm.weight];
        for (int32_t i = 0; i < weight->size; i++)
            weight->values[i] *= factor;
    }
}

static void test_residuals_beyond_float16(void **state)
{
    (void)state;
    skip_without_gpu();
    check_plan(enlarge_residuals, PS_PAGE_TOKENS);
}

/* The changes to neighbouring slots share an upload, and those to the next one don't. */
static void test_page_tables_of_long_contexts(void **state)
{
    (void)state;
    skip_without_gpu();
    check_plan(NULL, 3000 * PS_PAGE_TOKENS);
}

static void test_a_model_that_is_too_wide_is_refused(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_test_model model = {
        "too-wide", .format = {0, 0, .type = PS_F16}, "llama", 16385, 16, 16, 1, 1, 16};
    const ps_limits limits = {1, 1, 1, PS_PAGE_TOKENS, .n_pages = 1};
    ps_error error;
    ps_test_plan opened;
    ps_backend *backend;
    assert_ok(ps_test_plan_open(&model, &opened, &error), &error);
    assert_ok(ps_gpu_open(&settings, &backend, &error), &error);
    assert_int_equal(backend->ops->load(backend, &opened.plan, &limits, &error),
                     PS_ERROR_UNSUPPORTED);
    assert_string_equal(error.message,
                        "the model's width is 16385, and the GPU takes at most 16384");
    backend->ops->destroy(backend);
    ps_test_plan_close(&opened);
}

#endif
