/* test_gpu.c's tests of drafting. */
#ifndef PS_TESTS_GPU_DRAFTS_H
#define PS_TESTS_GPU_DRAFTS_H

#include "gpu_suite.h"

enum { MOST_DRAFT_ROWS = 200 };

/* Wraps a back end, and keeps the logits of each draft. */
static struct {
    ps_backend_ops ops;
    const ps_backend_ops *inner;
    float (*logits)[VOCAB_SIZE];
    int32_t n_rows;
} recorder;

static ps_status record_drafts(ps_backend *backend, const ps_step *step, ps_error *error)
{
    PS_TRY(recorder.inner->submit(backend, step, error));
    int32_t n_outputs = 0;
    for (int32_t i = 0; step->drafts && i < step->n_spans; i++)
        n_outputs += step->spans[i].n_outputs;
    for (int32_t i = 0; i < n_outputs && recorder.n_rows < MOST_DRAFT_ROWS; i++)
        PS_TRY(recorder.inner->read_logits(backend, i, recorder.logits[recorder.n_rows++], error));
    return PS_OK;
}

/* Two requests run side by side. At their temperature some drafts stand and some fall. */
static void record_run(backend_opener *open, drafting_case pair, int32_t steps_in_flight,
                       int32_t n_rows, float (*logits)[VOCAB_SIZE])
{
    const tiny_config draft = write_tiny_config(pair.draft_model, MODEL_CONTEXT);
    ps_settings *own =
        SETTINGS("speculate", pair.drafter, "draft-min", "3", "draft-max", "3", "parallel", "2",
                 "ctx-size", "256", "step-tokens", "64", "bits", "16");
    own->draft_model = strcmp(pair.drafter, "draft") ? NULL : draft.path;
    ps_engine *engine = load_on(open, settings.kernels, pair.target, own);
    unlink(draft.path);
    recorder.inner = engine->backend->ops;
    recorder.ops = *recorder.inner;
    recorder.ops.submit = record_drafts;
    recorder.logits = logits;
    recorder.n_rows = 0;
    engine->backend->ops = &recorder.ops;
    engine->backend->steps_in_flight = steps_in_flight;

    int32_t prompt[MAX_PROMPT];
    reply *found = test_calloc(2, sizeof *found);
    for (int i = 0; i < 2; i++) {
        ps_request request = make_request(engine, prompt, 2 + 3 * i, -1, i);
        request.use_prefix_cache = false;
        request.sampling = ps_sampling_neutral();
        request.sampling.seed = i;
        request.sampling.temperature = 2;
        submit(engine, request, &found[i]);
    }
    while (recorder.n_rows < n_rows)
        step(engine);
    const ps_draft_counts counts = ps_scheduler_drafts(engine->scheduler);
    assert_both_verdicts(&counts, 1);
    ps_engine_destroy(engine);
    test_free(found);
}

/* A device that runs ahead of the host must draft from the same positions and hidden states. Up to
 * `n_near` drafts are also held to ref's, which is before any indexer has to choose. */
static void check_draft_logits(drafting_case pair, int32_t n_rows, int32_t n_near)
{
    float(*ahead)[VOCAB_SIZE] = test_calloc(3 * MOST_DRAFT_ROWS, sizeof *ahead);
    float(*in_turn)[VOCAB_SIZE] = ahead + MOST_DRAFT_ROWS,
    (*expected)[VOCAB_SIZE] = in_turn + MOST_DRAFT_ROWS;
    record_run(ps_gpu_open, pair, 2, n_rows, ahead);
    record_run(ps_gpu_open, pair, 1, n_rows, in_turn);
    record_run(ps_ref_open, pair, 1, n_rows, expected);
    assert_memory_equal(ahead, in_turn, n_rows * sizeof *ahead);
    for (int32_t row = 0; row < n_near; row++) {
        const float distance = ps_conformance_error(ahead[row], expected[row], VOCAB_SIZE);
        if (!(distance < TOLERANCE))
            fail_msg("draft %d is off by %g", row, distance);
    }
    test_free(ahead);
}

static const drafting_case DRAFTERS[] = {
    {TINY_SPARSE, "mtp", 0},    {TINY_DENSE, "draft", TINY_HYBRID},
    {TINY_HYBRID, "lookup", 0}, {TINY_HYBRID, "draft", TINY_DENSE},
    {TINY_DENSE, "lookup", 0},
};

static void test_drafts_are_those_of_ref(void **state)
{
    (void)state;
    skip_without_gpu();
    for (int i = 0; i < 2; i++)
        if (!IS_EMULATED || i == is_second_variant)
            check_draft_logits(DRAFTERS[i], IS_EMULATED ? 72 : MOST_DRAFT_ROWS, 30);
}

static void test_speculation_changes_no_bit(void **state)
{
    (void)state;
    skip_without_gpu();
    if (IS_EMULATED) {
        check_speculation(ps_gpu_open, settings.kernels, DRAFTERS[is_second_variant ? 2 : 0],
                          (depth_range){2, 2}, 12);
        return;
    }
    for (size_t i = 0; i < PS_COUNT(DRAFTERS); i++)
        check_speculation(ps_gpu_open, settings.kernels, DRAFTERS[i],
                          (depth_range){1, PS_MAX_DRAFTS}, 200);
    const drafting_case with_windows[] = {{TINY_WINDOWED, "lookup", 0},
                                          {TINY_DELTA, "draft", TINY_WINDOWED}};
    for (size_t i = 0; i < PS_COUNT(with_windows); i++)
        check_speculation(ps_gpu_open, settings.kernels, with_windows[i], (depth_range){3, 3}, 200);
    for (tiny_kind kind = TINY_DENSE; kind <= TINY_DELTA; kind++)
        check_self_drafting(ps_gpu_open, settings.kernels, kind);
}

#endif
