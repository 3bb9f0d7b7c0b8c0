#include "measure/trial.h"

#include <stdlib.h>

#include "backends/sampling.h"
#include "base/system.h"
#include "engine/engine.h"
#include "measure/flops.h"
#include "measure/verify.h"

/* One of the batch's requests. Its events point here. */
typedef struct {
    ps_request_id id;
    int32_t length; /* of its prompt and reply so far */
} stream;

static int32_t prompt_length(const ps_bench_test *test)
{
    return test->kind == PS_BENCH_PREFILL ? test->n_tokens : PS_MAX(test->depth, 1);
}

int64_t ps_trial_context(const ps_bench_test *test, int32_t step_rows, const ps_backend *backend,
                         int32_t max_drafts)
{
    const int64_t after_prefill = (int64_t)prompt_length(test) + 1;
    if (test->kind == PS_BENCH_PREFILL)
        return after_prefill;
    if (test->kind != PS_BENCH_DECODE)
        return after_prefill + test->n_tokens;
    /* The first sequence is already decoding during the steps that compute the others' prompts. */
    const int64_t others = test->batch - 1, span_rows = max_drafts + 1;
    const int64_t prompt_rows =
        PS_MIN(PS_MAX(step_rows - others * span_rows, 1), ps_backend_prompt_rows(backend, true));
    const int64_t head_start =
        PS_CEIL_DIV(others * (test->is_synthetic ? 1 : prompt_length(test)), prompt_rows);
    /* Some are luckier with their drafts, and none should have to cut them short. */
    const int64_t spread = max_drafts ? test->n_tokens / 2 + 2 * span_rows : 0;
    return after_prefill + head_start * span_rows + test->n_tokens + spread;
}

static ps_status submit_batch(ps_engine *engine, const ps_bench_test *test, uint64_t seed,
                              stream *streams, ps_error *error)
{
    const int32_t n_prompt = prompt_length(test);
    int32_t *prompt = malloc(n_prompt * sizeof *prompt);
    if (!prompt)
        return PS_FAIL_MEMORY(error);
    ps_request request = ps_engine_default_request(engine);
    if (test->sampling)
        request.sampling = *test->sampling;
    request.prompt = prompt;
    request.n_prompt = n_prompt;
    request.max_tokens = test->kind == PS_BENCH_PREFILL ? 1 : -1;
    request.ignore_eos = true;
    request.use_prefix_cache = false;
    const ps_input input = {.ids = prompt, .n_ids = n_prompt};

    ps_status status = PS_OK;
    for (int32_t i = 0; i < test->batch && status == PS_OK; i++) {
        for (int32_t position = 0; position < n_prompt; position++)
            prompt[position] =
                (int32_t)(ps_sample_stream(seed, i, position) % engine->plan->vocab_size);
        request.sampling.seed = ps_sample_stream(seed, i, n_prompt);
        request.user = &streams[i];
        streams[i].length = n_prompt;
        status = ps_plan_pool(engine->plan)
                     ? ps_pooled_submit(engine, &input, request.use_prefix_cache, request.user,
                                        &streams[i].id, error)
                     : ps_engine_submit(engine, &request, &streams[i].id, error);
    }
    free(prompt);
    return status;
}

typedef struct {
    int32_t n_streams; /* that got a token */
    int32_t n_tokens;
    bool has_ended; /* some stream has */
} progress;

static ps_status step(ps_engine *engine, progress *made, ps_error *error)
{
    const ps_event *events;
    size_t n_events;
    PS_TRY(ps_engine_step(engine, &events, &n_events, error));
    *made = (progress){.n_tokens = (int32_t)n_events};
    for (size_t i = 0; i < n_events; i++) {
        if (events[i].finish == PS_FINISH_ERROR)
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s", events[i].error);
        ((stream *)events[i].user)->length++;
        made->n_streams += i == 0 || events[i].user != events[i - 1].user;
        made->has_ended |= events[i].finish != PS_FINISH_NONE;
    }
    return PS_OK;
}

/* Until every prompt has its first token, or its vector. */
static ps_status time_prefill(ps_engine *engine, const ps_bench_test *test, ps_trial *trial,
                              ps_error *error)
{
    int32_t n_steps = 0;
    progress made;
    const double start = ps_system_seconds();
    for (; ps_engine_busy(engine); n_steps++)
        PS_TRY(step(engine, &made, error));
    *trial = (ps_trial){start, ps_system_seconds() - start,
                        .n_tokens = (double)test->batch * test->n_tokens, .n_steps = n_steps,
                        .n_trailing_steps = ps_scheduler_steps_in_flight(engine->scheduler)};
    const int32_t step_rows = (int32_t)((int64_t)test->batch * test->n_tokens / PS_MAX(n_steps, 1));
    trial->bytes = (double)n_steps * ps_plan_step_weight_bytes(engine->plan, step_rows) +
                   (double)test->batch * ps_plan_cache_read_bytes(engine->plan, test->n_tokens);
    for (int32_t length = 1; length <= test->n_tokens; length++)
        trial->flops += test->batch * ps_row_flops(engine->plan, length, length == test->n_tokens);
    return PS_OK;
}

/* What the trial's steps read and computed. Each stream is taken to have grown evenly, and a
 * drafter's work is left out. */
static void count_decoding(const ps_plan *plan, const stream *streams, int32_t batch,
                           ps_trial *trial)
{
    const int32_t n_rows = batch + (int32_t)(trial->n_drafted / trial->n_steps);
    const double growth = trial->n_tokens / batch / trial->n_steps;
    trial->bytes = (double)trial->n_steps * ps_plan_step_weight_bytes(plan, n_rows);
    for (int32_t i = 0; i < batch; i++) {
        for (int32_t back = 1; back <= trial->n_steps; back++) {
            const int32_t length = PS_MAX(streams[i].length - (int32_t)(back * growth), 1);
            trial->bytes += ps_plan_cache_read_bytes(plan, length);
            trial->flops += ps_row_flops(plan, length, true) * n_rows / batch;
        }
    }
}

static void add_drafts(const ps_engine *engine, int sign, ps_trial *trial)
{
    const ps_draft_counts counts = ps_scheduler_drafts(engine->scheduler);
    for (int i = 0; i < PS_MAX_DRAFTS; i++) {
        trial->n_drafted += sign * counts.n_drafted[i];
        trial->n_accepted += sign * counts.n_accepted[i];
    }
}

/* From the end of the last prompt, so that only steps in which the whole batch decodes count. */
static ps_status time_decode(ps_engine *engine, const ps_bench_test *test, const stream *streams,
                             ps_trial *trial, ps_error *error)
{
    progress made = {0};
    while (made.n_streams < test->batch && ps_engine_busy(engine))
        PS_TRY(step(engine, &made, error));

    *trial = (ps_trial){0};
    add_drafts(engine, -1, trial);
    trial->start_seconds = ps_system_seconds();
    do {
        PS_TRY(step(engine, &made, error));
        if (made.n_streams != test->batch)
            return PS_FAIL(error, PS_ERROR_CONTEXT, "only %d of %d sequences decoded in a step",
                           made.n_streams, test->batch);
        trial->n_tokens += made.n_tokens;
        trial->n_steps++;
    } while (trial->n_tokens < (double)test->batch * test->n_tokens && !made.has_ended);
    trial->seconds = ps_system_seconds() - trial->start_seconds;
    trial->n_trailing_steps = ps_scheduler_steps_in_flight(engine->scheduler);
    add_drafts(engine, 1, trial);
    count_decoding(engine->plan, streams, test->batch, trial);
    return PS_OK;
}

/* A step that a GPU had started ahead must not run into the next trial's time. */
static ps_status drain(ps_engine *engine, ps_error *error)
{
    progress made;
    while (ps_scheduler_steps_in_flight(engine->scheduler) > 0)
        PS_TRY(step(engine, &made, error));
    return PS_OK;
}

ps_status ps_trial_run(ps_engine *engine, const ps_bench_test *test, uint64_t seed, ps_trial *trial,
                       ps_error *error)
{
    if (test->kind >= PS_BENCH_VERIFY)
        return ps_verify_time(engine, test, seed, trial, error);
    ps_scheduler_skip_prompts(engine->scheduler, test->is_synthetic);
    stream *streams = calloc(test->batch, sizeof *streams);
    if (!streams)
        return PS_FAIL_MEMORY(error);
    ps_status status = submit_batch(engine, test, seed, streams, error);
    if (status == PS_OK)
        status = test->kind == PS_BENCH_PREFILL ? time_prefill(engine, test, trial, error)
                                                : time_decode(engine, test, streams, trial, error);
    for (int32_t i = 0; i < test->batch; i++)
        ps_engine_cancel(engine, streams[i].id);
    free(streams);
    return status == PS_OK ? drain(engine, error) : status;
}
