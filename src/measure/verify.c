#include "measure/verify.h"

#include "backends/sampling.h"
#include "base/system.h"
#include "engine/engine.h"
#include "measure/flops.h"

enum { MOST_STEPS = 256 };
static const double ENOUGH_SECONDS = 0.1;

/* Sequences take pages in turn, as those that grow side by side do. */
static ps_span *make_spans(const ps_engine *engine, const ps_bench_test *test, uint64_t seed,
                           ps_arena *memory)
{
    const int32_t n_rows = test->n_tokens;
    const int32_t n_pages = PS_CEIL_DIV(test->depth + n_rows, PS_PAGE_TOKENS);
    ps_span *spans = ps_arena_alloc(memory, test->batch, sizeof *spans);
    for (int32_t slot = 0; spans && slot < test->batch; slot++) {
        int32_t *tokens = ps_arena_alloc(memory, n_rows + 2 * n_pages, sizeof *tokens);
        if (!tokens)
            return NULL;
        int32_t *pages = tokens + n_rows, *window_pages = pages + n_pages;
        for (int32_t i = 0; i < n_rows; i++)
            tokens[i] = (int32_t)(ps_sample_stream(seed, slot, i) % engine->plan->vocab_size);
        for (int32_t i = 0; i < n_pages; i++) {
            pages[i] = i * test->batch + slot;
            window_pages[i] = pages[i] % PS_MAX(engine->limits.n_window_pages, 1);
        }
        spans[slot] = (ps_span){.slot = slot,
                                .first_position = test->depth,
                                .n_rows = n_rows,
                                .n_outputs = n_rows,
                                .tokens = tokens,
                                .pages = pages,
                                .window_pages = window_pages,
                                .sampling = ps_sampling_neutral(),
                                .state.n_tentative = n_rows - 1,
                                .drafts.n_drafts = n_rows - 1};
        spans[slot].sampling.temperature = 0;
    }
    return spans;
}

/* Keeps the device as busy as the engine would. */
static ps_status repeat(ps_engine *engine, const ps_step *step, int32_t most_steps, ps_trial *trial,
                        ps_error *error)
{
    ps_backend *backend = engine->backend;
    int32_t n_submitted = 0;
    *trial = (ps_trial){.start_seconds = ps_system_seconds()};
    do {
        for (; n_submitted < PS_MIN(most_steps, trial->n_steps + backend->steps_in_flight) &&
               trial->seconds < ENOUGH_SECONDS;
             n_submitted++)
            PS_TRY(backend->ops->submit(backend, step, error));
        PS_TRY(backend->ops->collect(backend, engine->sampled, error));
        trial->n_steps++;
        trial->seconds = ps_system_seconds() - trial->start_seconds;
    } while (trial->n_steps < n_submitted ||
             (n_submitted < most_steps && trial->seconds < ENOUGH_SECONDS));
    return PS_OK;
}

static double step_bytes(const ps_plan *plan, const ps_bench_test *test)
{
    const int32_t n_positions = test->depth + test->n_tokens;
    if (test->kind == PS_BENCH_VERIFY)
        return (double)ps_plan_step_weight_bytes(plan, test->batch * test->n_tokens) +
               (double)test->batch * ps_plan_cache_read_bytes(plan, n_positions);
    const ps_part target = ps_plan_part(plan, false);
    double bytes = 0;
    for (const ps_op *op = target.begin; op < target.end; op++)
        if (op->kind == PS_OP_INDEXER)
            bytes += (double)test->batch * ps_op_cache_bytes(op, n_positions);
    return bytes;
}

static ps_status time_spans(ps_engine *engine, const ps_bench_test *test, ps_span *spans,
                            ps_trial *trial, ps_error *error)
{
    ps_step step = {.spans = spans, .n_spans = test->batch};
    if (test->kind == PS_BENCH_INDEXER) {
        PS_TRY(repeat(engine, &step, 1, trial, error)); /* for its queries */
        step.scores_only = true;
        for (int32_t i = 0; i < test->batch; i++)
            spans[i].n_outputs = spans[i].drafts.n_drafts = 0;
    }
    PS_TRY(repeat(engine, &step, MOST_STEPS, trial, error));
    trial->n_tokens = (double)trial->n_steps * test->batch * test->n_tokens;
    trial->bytes = trial->n_steps * step_bytes(engine->plan, test);
    for (int32_t row = 1; test->kind == PS_BENCH_VERIFY && row <= test->n_tokens; row++)
        trial->flops +=
            ps_row_flops(engine->plan, test->depth + row, true) * trial->n_steps * test->batch;
    return PS_OK;
}

ps_status ps_verify_time(ps_engine *engine, const ps_bench_test *test, uint64_t seed,
                         ps_trial *trial, ps_error *error)
{
    ps_arena memory = {0};
    ps_span *spans = make_spans(engine, test, seed, &memory);
    const ps_status status =
        spans ? time_spans(engine, test, spans, trial, error) : PS_FAIL_MEMORY(error);
    ps_arena_free(&memory);
    return status;
}
