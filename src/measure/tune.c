#include "measure/tune.h"

#include <stdlib.h>
#include <string.h>

#include "backends/gpu_checks.h"
#include "backends/sampling.h"
#include "base/system.h"
#include "engine/engine.h"
#include "measure/compare.h"
#include "measure/trial.h"
#include "measure/tune_inputs.h"

const int32_t ps_tune_batches[] = {1, 4, PS_TUNE_MAX_BATCH};

enum { GPU_SECONDS = 20, CPU_SECONDS = 40, MAX_PAIRS = 1000 };

/* Shares of the whole time for one comparison. The 24 that decide the cap get the most. */
static const double JOINT_DECODE_SHARE = 0.45 / 24, OTHER_DECODE_SHARE = 0.2 / 72,
                    SAMPLER_SHARE = 0.25 / 192, END_TO_END_SHARE = 0.1 / 2;

typedef struct {
    ps_settings settings; /* with the device settled */
    double seconds;
    ps_guard guard;
} tuner;

/* One cell while it is measured. */
typedef struct {
    ps_engine *engine;
    const float *logits; /* [PS_TUNE_MAX_BATCH, vocab_size] */
    ps_sampling sampling;
    int32_t batch;
    int32_t steps_in_flight;
    int64_t n_rounds, n_draws; /* of the rejection route */
} workload;

/* ---- The sampler alone ---- */

static ps_status submit_draws(const workload *work, const ps_compare_run *run, int32_t step,
                              ps_error *error)
{
    static const int32_t zero = 0;
    ps_span spans[PS_TUNE_MAX_BATCH];
    for (int32_t row = 0; row < work->batch; row++) {
        spans[row] = (ps_span){.slot = row,
                               .kind = PS_ROWS_GENERATED,
                               .n_rows = 1,
                               .n_outputs = 1,
                               .tokens = &zero,
                               .pages = &zero,
                               .window_pages = &zero,
                               .sampling = work->sampling,
                               .draw = {.route = run->route}};
        spans[row].sampling.seed = ps_sample_stream(run->number, row, step);
    }
    ps_backend *backend = work->engine->backend;
    return backend->ops->submit(backend, &(ps_step){spans, work->batch, .sample_only = true},
                                error);
}

static ps_status collect_draws(workload *work, const ps_compare_run *run, ps_error *error)
{
    ps_sampled sampled[PS_TUNE_MAX_BATCH];
    PS_TRY(work->engine->backend->ops->collect(work->engine->backend, sampled, error));
    for (int32_t row = 0; row < work->batch && run->route == PS_ROUTE_REJECTION; row++) {
        work->n_rounds += sampled[row].rounds;
        work->n_draws++;
    }
    return PS_OK;
}

static ps_status time_sampler(void *user, const ps_compare_run *run, double *seconds,
                              ps_error *error)
{
    workload *work = user;
    ps_backend *backend = work->engine->backend;
    for (int32_t row = 0; row < work->batch; row++) {
        const size_t source = (run->number + row) % PS_TUNE_MAX_BATCH;
        PS_TRY(backend->ops->write_logits(
            backend, row, work->logits + source * work->engine->plan->vocab_size, error));
    }
    /* A GPU may still be copying them, which one untimed step waits out. */
    if (backend->is_gpu) {
        PS_TRY(submit_draws(work, run, run->n_steps, error));
        PS_TRY(collect_draws(work, run, error));
    }
    const double start = ps_system_seconds();
    for (int32_t n_submitted = 0, n_collected = 0; n_collected < run->n_steps; n_collected++) {
        while (n_submitted < PS_MIN(run->n_steps, n_collected + work->steps_in_flight))
            PS_TRY(submit_draws(work, run, n_submitted++, error));
        PS_TRY(collect_draws(work, run, error));
    }
    *seconds = ps_system_seconds() - start;
    return PS_OK;
}

/* ---- Whole steps ---- */

static ps_status time_decode(void *user, const ps_compare_run *run, double *seconds,
                             ps_error *error)
{
    const workload *work = user;
    work->engine->routing =
        (ps_routing){.rejection = run->route == PS_ROUTE_REJECTION, .cap = INT32_MAX};
    const ps_bench_test test = {.kind = PS_BENCH_DECODE,
                                .batch = work->batch,
                                .n_tokens = run->n_steps,
                                .sampling = &work->sampling};
    ps_trial trial;
    PS_TRY(ps_trial_run(work->engine, &test, run->number, &trial, error));
    *seconds = trial.seconds;
    return PS_OK;
}

/* ---- The grid ---- */

static ps_compare_budget budget_for(const tuner *tune, double share)
{
    const int32_t n_repeats = (int32_t)tune->settings.bench_repeats;
    return (ps_compare_budget){tune->seconds * share, n_repeats, PS_MAX(n_repeats, MAX_PAIRS)};
}

static ps_status measure_cell(const tuner *tune, workload work, ps_tune_filters filters,
                              ps_tune_cell *cell, ps_error *error)
{
    work.sampling = ps_tune_sampling(filters);
    const double share = filters == PS_TUNE_JOINT ? JOINT_DECODE_SHARE : OTHER_DECODE_SHARE;
    PS_TRY(ps_compare_routes(time_decode, &work, budget_for(tune, share), &cell->decode, error));

    /* A device that holds one step at a time has no queue to time. */
    const int32_t depth = work.engine->backend->steps_in_flight;
    const ps_compare_budget budget =
        budget_for(tune, depth > 1 ? SAMPLER_SHARE : 2 * SAMPLER_SHARE);
    work.steps_in_flight = 1;
    PS_TRY(ps_compare_routes(time_sampler, &work, budget, &cell->isolated, error));
    cell->queued = cell->isolated;
    work.steps_in_flight = depth;
    if (depth > 1)
        PS_TRY(ps_compare_routes(time_sampler, &work, budget, &cell->queued, error));
    cell->rounds = (float)((double)work.n_rounds / (double)work.n_draws);
    return PS_OK;
}

/* What one attempt measures, on an engine that is loaded. */
typedef struct {
    const tuner *tune;
    workload work;
    ps_tune_shape shape;
    ps_tune_vocabulary *vocabulary;
} attempt;

static ps_status measure_cells(void *user, ps_error *error)
{
    attempt *own = user;
    for (int32_t batch = 0; batch < PS_TUNE_N_BATCHES; batch++) {
        own->work.batch = ps_tune_batches[batch];
        for (ps_tune_filters filters = 0; filters < PS_TUNE_N_FILTERS; filters++)
            PS_TRY(measure_cell(own->tune, own->work, filters,
                                &own->vocabulary->cells[batch][filters][own->shape], error));
    }
    return PS_OK;
}

static ps_status measure_shape(const tuner *tune, int32_t vocab_size, ps_tune_shape shape,
                               ps_tune_vocabulary *vocabulary, ps_verdict *idle, ps_error *error)
{
    float *logits = calloc(vocab_size, PS_TUNE_MAX_BATCH * sizeof *logits);
    if (!logits)
        return PS_FAIL_MEMORY(error);
    for (size_t row = 0; row < PS_TUNE_MAX_BATCH; row++)
        ps_tune_logits(shape, row, vocab_size, logits + row * vocab_size);
    workload work = {.logits = logits};
    ps_status status = ps_tune_engine(&tune->settings, PS_TUNE_SMALL_MODEL, vocab_size, shape,
                                      &work.engine, error);
    if (status == PS_OK)
        status = ps_guard_run(&tune->guard, measure_cells,
                              &(attempt){tune, work, shape, vocabulary}, idle, error);
    ps_engine_destroy(work.engine);
    free(logits);
    return status;
}

static ps_status compare_end_to_end(void *user, ps_error *error)
{
    attempt *own = user;
    ps_compare_budget budget = budget_for(own->tune, END_TO_END_SHARE);
    budget.max_pairs = budget.min_pairs;
    return ps_compare_routes(time_decode, &own->work, budget, &own->vocabulary->end_to_end, error);
}

static ps_status measure_end_to_end(const tuner *tune, int32_t vocab_size,
                                    ps_tune_vocabulary *vocabulary, ps_verdict *idle,
                                    ps_error *error)
{
    workload work = {.sampling = ps_tune_sampling(PS_TUNE_JOINT), .batch = 1};
    ps_status status = ps_tune_engine(&tune->settings, PS_TUNE_REALISTIC_MODEL, vocab_size,
                                      PS_TUNE_PEAKED, &work.engine, error);
    if (status == PS_OK)
        status = ps_guard_run(&tune->guard, compare_end_to_end,
                              &(attempt){tune, work, PS_TUNE_PEAKED, vocabulary}, idle, error);
    ps_engine_destroy(work.engine);
    return status;
}

/* Settles "auto" once, so that a GPU that fails later is an error and not a change of device. */
static ps_status choose_device(tuner *tune, ps_tune_report *report, ps_error *error)
{
    ps_settings *settings = &tune->settings;
    ps_backend *backend;
    PS_TRY(ps_backend_open(settings, &backend, error));
    memcpy(report->device, backend->identity, sizeof report->device);
    if (settings->device == PS_DEVICE_AUTO)
        settings->device = backend->is_gpu ? ps_backend_gpu_device() : PS_DEVICE_CPU;
    tune->seconds = backend->is_gpu ? GPU_SECONDS : CPU_SECONDS;
    if (settings->tune_seconds.is_set)
        tune->seconds = settings->tune_seconds.value;
    tune->guard = ps_guard_for(settings, backend);
    tune->guard.backend = NULL; /* the guard outlives it */
    ps_backend_destroy(backend);
    return PS_OK;
}

ps_status ps_tune_run(const ps_settings *settings, ps_tune_report *report, ps_error *error)
{
    *report = (ps_tune_report){0};
    tuner tune = {.settings = *settings};
    PS_TRY(choose_device(&tune, report, error));
    for (int32_t i = 0; i < PS_TUNING_N_VOCABULARIES; i++) {
        const int32_t size = ps_tuning_vocabularies[i];
        ps_tune_vocabulary *vocabulary = &report->vocabularies[i];
        ps_log(settings, "timing a vocabulary of %d", size);
        for (ps_tune_shape shape = 0; shape < PS_TUNE_N_SHAPES; shape++)
            PS_TRY(measure_shape(&tune, size, shape, vocabulary, &report->idle, error));
        const bool all_before_won = report->cap == (i ? ps_tuning_vocabularies[i - 1] : 0);
        if (size >= PS_TUNE_CONFIRM_FROM && all_before_won && ps_tune_cells_win(vocabulary))
            PS_TRY(measure_end_to_end(&tune, size, vocabulary, &report->idle, error));
        report->cap = ps_tune_cap(report->vocabularies);
    }
    return PS_OK;
}
