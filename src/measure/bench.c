#include "measure/bench.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "engine/engine.h"
#include "engine/refusal.h"
#include "engine/sizing.h"
#include "measure/statistics.h"
#include "measure/trial.h"

const char *ps_bench_kind_name(ps_bench_kind kind)
{
    static const char *const names[] = {"prefill", "decode", "verify", "indexer"};
    return names[kind];
}

static void add_tests(const ps_settings *settings, ps_bench_test test, ps_bench_report *report)
{
    for (int32_t i = 0; i < settings->bench_batch.count && test.n_tokens > 0; i++) {
        test.batch = settings->bench_batch.values[i];
        report->results[report->n_results++].test = test;
    }
}

static void list_tests(const ps_settings *settings, const ps_plan *plan, ps_bench_report *report)
{
    const int32_t depth = (int32_t)settings->bench_depth;
    add_tests(settings,
              (ps_bench_test){PS_BENCH_PREFILL, .n_tokens = (int32_t)settings->bench_prompt_tokens},
              report);
    if (ps_plan_pool(plan))
        return;
    add_tests(settings,
              (ps_bench_test){PS_BENCH_DECODE, .n_tokens = (int32_t)settings->bench_decode_tokens,
                              .depth = depth, .is_synthetic = settings->bench_synthetic},
              report);
    unsigned listed = 0;
    for (int32_t i = 0; i < settings->bench_next_n.count; i++)
        listed |= 1u << settings->bench_next_n.values[i];
    const ps_bench_kind last = ps_plan_top_k(plan) ? PS_BENCH_INDEXER : PS_BENCH_VERIFY;
    for (ps_bench_kind kind = PS_BENCH_VERIFY; kind <= last; kind++)
        for (int32_t n_rows = 1; n_rows <= PS_SHORT_SPAN_ROWS; n_rows++)
            if (listed >> n_rows & 1)
                add_tests(
                    settings,
                    (ps_bench_test){kind, .n_tokens = n_rows, .depth = depth, .is_synthetic = true},
                    report);
}

/* The settings of an engine that holds the largest test without pre-empting, and no more. */
static ps_settings sized_for_tests(const ps_settings *settings, const ps_engine *engine,
                                   const ps_bench_report *report)
{
    const ps_backend *backend = engine->backend;
    ps_settings sized = *settings;
    sized.parallel = sized.ctx_size = 1;
    for (int32_t i = 0; i < report->n_results; i++)
        sized.parallel = PS_MAX(sized.parallel, report->results[i].test.batch);
    const int32_t step_rows = ps_sizing_step_rows(&sized, backend);
    for (int32_t i = 0; i < report->n_results; i++) {
        const int64_t context = ps_trial_context(&report->results[i].test, step_rows, backend,
                                                 engine->speculation.max_drafts);
        sized.ctx_size = PS_MAX(sized.ctx_size, context);
    }
    if (ps_plan_pool(engine->plan))
        sized.ctx_size--; /* no token follows the prompt */
    sized.cache_tokens = sized.parallel * PS_ROUND_UP(sized.ctx_size, PS_PAGE_TOKENS);
    sized.state_cache_mib = (ps_optional_integer){.is_set = true, .value = 0};
    return sized;
}

/* A GPU captures a graph for each size of step that it meets, so it rehearses the whole test. A
 * CPU only has to wake its threads, and a whole test can take it minutes. */
static ps_status warm_up(ps_engine *engine, ps_bench_test test, ps_error *error)
{
    if (!engine->backend->is_gpu) {
        test.batch = 1;
        test.n_tokens = PS_MIN(test.n_tokens, test.kind == PS_BENCH_PREFILL ? 16 : 2);
        test.depth = 0;
    }
    ps_trial ignored;
    return ps_trial_run(engine, &test, 0, &ignored, error);
}

static ps_status read_counts(const ps_engine *engine, uint32_t *counts, ps_error *error)
{
    if (ps_plan_routed_experts(engine->plan) == 0)
        return PS_OK;
    return engine->backend->ops->read_expert_counts(engine->backend, counts, error);
}

static void describe_routing(const ps_plan *plan, const uint32_t *before, const uint32_t *after,
                             ps_bench_result *result)
{
    const int32_t n_layers = ps_plan_count(plan, PS_OP_EXPERTS);
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_EXPERTS)
            continue;
        const int32_t n_experts = op->experts.rule.n_experts;
        double n_picks = 0, weighted_logs = 0;
        for (int32_t i = 0; i < n_experts; i++) {
            const uint32_t count = *after++ - *before++;
            result->n_experts_touched += count > 0;
            n_picks += count;
            weighted_logs += count > 0 ? count * log(count) : 0;
        }
        if (n_picks > 0)
            result->expert_evenness +=
                n_picks / exp(weighted_logs / n_picks) / n_experts / n_layers;
    }
}

typedef struct {
    ps_engine *engine;
    int32_t n_repeats;
    double *rates;    /* [n_repeats] */
    uint32_t *counts; /* two for each routed expert */
    ps_bench_result *result;
} test_run;

static ps_status run_test(void *user, ps_error *error)
{
    const test_run *run = user;
    ps_engine *engine = run->engine;
    ps_bench_result *result = run->result;
    *result = (ps_bench_result){.test = result->test, .idle = result->idle};
    ps_trial trial = {0};
    PS_TRY(warm_up(engine, result->test, error));
    for (int32_t i = 0; i < run->n_repeats; i++) {
        PS_TRY(read_counts(engine, run->counts, error));
        PS_TRY(ps_trial_run(engine, &result->test, i + 1, &trial, error));
        run->rates[i] = trial.n_tokens / trial.seconds;
    }
    uint32_t *last_counts = run->counts + ps_plan_routed_experts(engine->plan);
    PS_TRY(read_counts(engine, last_counts, error));
    describe_routing(engine->plan, run->counts, last_counts, result);
    result->slowest = ps_quantile(run->rates, run->n_repeats, 0);
    result->median = ps_quantile(run->rates, run->n_repeats, 0.5);
    result->fastest = ps_quantile(run->rates, run->n_repeats, 1);
    result->bytes_per_second = result->median * trial.bytes / trial.n_tokens;
    result->flops_per_second = result->median * trial.flops / trial.n_tokens;
    result->step_seconds = trial.n_tokens / trial.n_steps / result->median;
    result->n_drafted = trial.n_drafted;
    result->n_accepted = trial.n_accepted;
    result->n_trailing_steps = trial.n_trailing_steps;
    return PS_OK;
}

static ps_status run_tests(ps_engine *engine, const ps_settings *settings, ps_bench_report *report,
                           ps_error *error)
{
    const ps_guard guard = ps_guard_for(settings, engine->backend);
    report->n_experts = ps_plan_routed_experts(engine->plan);
    test_run run = {engine, (int32_t)settings->bench_repeats,
                    calloc(settings->bench_repeats, sizeof *run.rates),
                    .counts = calloc(report->n_experts + 1, 2 * sizeof *run.counts)};
    ps_status status = run.rates && run.counts ? PS_OK : PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < report->n_results && status == PS_OK; i++) {
        run.result = &report->results[i];
        ps_log(settings, "timing %s, batch %d", ps_bench_kind_name(run.result->test.kind),
               run.result->test.batch);
        status = ps_guard_run(&guard, run_test, &run, &run.result->idle, error);
        ps_verdict_keep_worse(&run.result->idle, &report->bandwidth_idle);
    }
    free(run.rates);
    free(run.counts);
    return status;
}

typedef struct {
    ps_backend *backend;
    double *bytes_per_second;
} bandwidth_run;

static ps_status measure_bandwidth(void *user, ps_error *error)
{
    const bandwidth_run *run = user;
    return run->backend->ops->measure_bandwidth(run->backend, run->bytes_per_second, error);
}

/* Says so where the weights are not all in the format that --bits and --group-size name. Routers
 * are meant to stay in floats. */
static void note_weights(const ps_settings *settings, const ps_plan *plan)
{
    int32_t n_floats = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        n_floats += plan->weights[i].format.bits == 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_PRODUCT && op->product.precise)
            n_floats -= plan->weights[op->product.weight].format.bits == 0;
    if (settings->model)
        ps_log(settings,
               "timing the model's own weights: --bits and --group-size are for --config");
    else if (settings->bits != 16 && n_floats > 0)
        ps_log(settings, "%d of %d matrices stay in floats: groups of %d don't divide their width",
               n_floats, plan->n_weights, (int)settings->group_size);
}

/* How far `after` is above `before`, or 0. */
static size_t growth(size_t before, size_t after)
{
    return after - PS_MIN(before, after);
}

static ps_status measure(ps_engine *engine, const ps_settings *settings, size_t empty_process_bytes,
                         ps_bench_report *report, ps_error *error)
{
    ps_backend *backend = engine->backend;
    ps_settings sized = sized_for_tests(settings, engine, report);
    PS_TRY(ps_engine_place(engine, &sized, error));
    if (settings->bench_next_n.count > 0 && engine->split && ps_plan_top_k(&engine->split->host))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--next-n times the indexers of one device, and here some are on the CPU");
    sized = sized_for_tests(settings, engine, report); /* a placement may change the steps */
    const ps_housing housing = ps_engine_housing(engine, &sized);
    const ps_limits least = ps_sizing_least(&housing, 0);
    if (!settings->force) /* so that a refusal doesn't wait for the bandwidth test */
        PS_TRY(ps_refuse_unless_fits(&housing, &least, error));

    const size_t opening_peak = ps_system_peak_bytes();
    const ps_guard guard = ps_guard_for(settings, backend);
    backend->bandwidth_test_bytes = (size_t)settings->device_bytes / 2;
    PS_TRY(ps_guard_run(&guard, measure_bandwidth, &(bandwidth_run){backend, &report->bandwidth},
                        &report->bandwidth_idle, error));
    if (!ps_system_reset_peak() && !backend->is_gpu)
        ps_log(settings,
               "peak memory includes the bandwidth test, since the kernel can't reset it");
    const size_t empty_free_bytes = backend->ops->free_bytes(backend);

    PS_TRY(ps_engine_load(engine, &sized, error));
    note_weights(settings, engine->plan);
    if (settings->bench_synthetic || settings->bench_next_n.count > 0)
        PS_TRY(backend->ops->fill_cache
                   ? backend->ops->fill_cache(backend, error)
                   : PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                             "--synthetic and --next-n need the CPU or a GPU, not ref"));
    PS_TRY(run_tests(engine, settings, report, error));

    const size_t running_peak = ps_system_peak_bytes();
    report->peak_bytes = backend->is_gpu
                             ? growth(backend->ops->free_bytes(backend), empty_free_bytes)
                             : growth(empty_process_bytes, PS_MAX(opening_peak, running_peak));
    const ps_footprint footprint =
        backend->ops->footprint(backend, engine->device_plan, &engine->limits);
    report->weights_bytes = ps_plan_weight_bytes(engine->shard ? engine->shard : engine->plan);
    report->cache_bytes = footprint.cache;
    report->scratch_bytes = footprint.scratch;
    report->estimate_bytes = ps_estimate_share(&sized, &housing.device, &engine->limits).peak;
    report->n_copy_hits = backend->n_copy_hits;
    report->n_copy_misses = backend->n_copy_misses;
    report->n_ranks = (int32_t)settings->n_ranks;
    memcpy(report->device, backend->description, sizeof report->device);
    return PS_OK;
}

/* Steps that verify drafts need an engine with room for them, though nobody drafts. */
static ps_settings with_speculation_as_asked(const ps_settings *settings)
{
    ps_settings chosen = *settings;
    if (chosen.speculate == PS_SPECULATE_AUTO && !chosen.draft_model)
        chosen.speculate = PS_SPECULATE_OFF;
    if (chosen.speculate == PS_SPECULATE_OFF && chosen.bench_next_n.count > 0 &&
        !chosen.bench_decode_tokens) {
        chosen.speculate = PS_SPECULATE_LOOKUP;
        chosen.draft_model = NULL;
    }
    return chosen;
}

static ps_status check_rows(const ps_bench_report *report, const ps_engine *engine, ps_error *error)
{
    if (report->n_results == 0)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "this model embeds or reranks, so it has no decoding to measure; 'penstock "
                       "bench -p N' times its texts");
    const ps_bench_test *last = &report->results[report->n_results - 1].test;
    if (last->kind >= PS_BENCH_VERIFY && last->n_tokens > engine->speculation.max_drafts + 1)
        return PS_FAIL(
            error, PS_ERROR_ARGUMENT,
            "--next-n %d needs a --draft-max of %d, and either --speculate or no decode test",
            last->n_tokens, last->n_tokens - 1);
    return PS_OK;
}

ps_status ps_bench_run(const ps_settings *settings, ps_bench_sequel *sequel, void *user,
                       ps_bench_report *report, ps_error *error)
{
    *report = (ps_bench_report){.imposed_acceptance = settings->bench_acceptance};
    if (!settings->bench_prompt_tokens && !settings->bench_decode_tokens &&
        !settings->bench_next_n.count)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "nothing to measure: both lengths are 0");

    const size_t empty_process_bytes = ps_system_peak_bytes();
    const ps_settings chosen = with_speculation_as_asked(settings);
    ps_engine *engine;
    PS_TRY(ps_engine_open(&chosen, NULL, &engine, error));
    list_tests(settings, engine->plan, report);
    ps_status status = check_rows(report, engine, error);
    if (status == PS_OK)
        status = measure(engine, settings, empty_process_bytes, report, error);
    if (status == PS_OK && sequel)
        status = sequel(user, engine, report, error);
    ps_engine_destroy(engine);
    return status;
}
