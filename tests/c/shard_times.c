/* Times the steps of the first rank of --tp N on one GPU, for bench/project_parallel.py.
 *
 *   shard_times NAME VALUE ...    settings of `penstock bench`, without their dashes
 *
 * The rank runs its own shard in a world of one. So each exchange is a copy of its own part, and
 * its tokens mean nothing. Prints a JSON list, with a row for the prompt and for each batch. */
#include <stdio.h>

#include "engine/engine.h"
#include "gpu_shard.h"
#include "measure/statistics.h"
#include "measure/trial.h"
#include "plan/shard.h"

enum { N_REPEATS = 3 };

static int32_t n_ranks;

static ps_status gather_alone(ps_collectives *collectives, const void *own, size_t bytes, void *all,
                              ps_error *error)
{
    (void)collectives;
    (void)error;
    memcpy(all, own, bytes);
    return PS_OK;
}

static ps_status cut_first_shard(const ps_plan *plan, ps_plan **shard, ps_error *error)
{
    PS_TRY(ps_plan_shard(plan, 0, n_ranks, shard, error));
    (*shard)->n_ranks = 1;
    return PS_OK;
}

/* The first run only warms up. */
static ps_status print_time(ps_engine *engine, ps_bench_test test, double bandwidth,
                            ps_error *error)
{
    double seconds[1 + N_REPEATS];
    for (int i = 0; i <= N_REPEATS; i++) {
        ps_trial trial;
        PS_TRY(ps_trial_run(engine, &test, i, &trial, error));
        seconds[i] = trial.seconds / (test.kind == PS_BENCH_DECODE ? trial.n_steps : 1);
    }
    const ps_backend *backend = engine->backend;
    printf("{\"test\": \"%s\", \"batch\": %d, \"tokens\": %d, \"depth\": %d, \"ms\": %.4f, "
           "\"weights_bytes\": %zu, \"bandwidth\": %.4g, \"device\": \"%s\"}",
           ps_bench_kind_name(test.kind), test.batch, test.n_tokens, test.depth,
           1e3 * ps_quantile(seconds + 1, N_REPEATS, 0.5),
           backend->ops->footprint(backend, engine->plan, &engine->limits).weights, bandwidth,
           backend->description);
    return PS_OK;
}

static ps_status print_times(ps_engine *engine, ps_settings *settings, ps_error *error)
{
    ps_backend *backend = engine->backend;
    const ps_integer_list *batches = &settings->bench_batch;
    const ps_bench_test prompt = {PS_BENCH_PREFILL, 1,
                                  .n_tokens = (int32_t)settings->bench_prompt_tokens};
    ps_bench_test decode = {PS_BENCH_DECODE, .n_tokens = (int32_t)settings->bench_decode_tokens,
                            .depth = (int32_t)settings->bench_depth, .is_synthetic = true};
    for (int32_t i = 0; i < batches->count; i++)
        decode.batch = PS_MAX(decode.batch, batches->values[i]);
    settings->parallel = decode.batch;
    settings->ctx_size =
        PS_MAX(prompt.n_tokens + 1, ps_trial_context(&decode, backend->step_rows, backend, 0));
    settings->cache_tokens = decode.batch * PS_ROUND_UP(settings->ctx_size, PS_PAGE_TOKENS);

    double bandwidth = 0;
    PS_TRY(backend->ops->measure_bandwidth(backend, &bandwidth, error));
    PS_TRY(ps_engine_load(engine, settings, error));
    PS_TRY(backend->ops->fill_cache(backend, error));
    printf("[");
    PS_TRY(print_time(engine, prompt, bandwidth, error));
    for (int32_t i = 0; i < batches->count; i++) {
        decode.batch = batches->values[i];
        printf(",\n");
        PS_TRY(print_time(engine, decode, bandwidth, error));
    }
    printf("]\n");
    return PS_OK;
}

static ps_status run(char **words, ps_settings *settings, ps_engine **engine, ps_error *error)
{
    static ps_collectives alone = {0, 1, .all_gather = gather_alone};
    for (; words[0] && words[1]; words += 2)
        PS_TRY(ps_settings_set(settings, words[0], words[1], error));
    if (words[0] || settings->n_ranks < 2)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "expected names and values, with a tp above 1");
    n_ranks = (int32_t)settings->n_ranks;
    settings->n_ranks = 1;
    settings->speculate = PS_SPECULATE_OFF;
    settings->gpu_layers = INT32_MAX;
    ps_backend *backend;
    PS_TRY(open_gpu_shard(settings, &alone, cut_first_shard, &backend, error));
    backend->is_gpu = true;
    PS_TRY(ps_engine_open(settings, backend, engine, error));
    return print_times(*engine, settings, error);
}

int main(int argc, char **argv)
{
    (void)argc;
    ps_settings *settings = ps_settings_create();
    ps_engine *engine = NULL;
    ps_error error;
    const ps_status status =
        settings ? run(argv + 1, settings, &engine, &error) : PS_FAIL_MEMORY(&error);
    if (status != PS_OK)
        fprintf(stderr, "shard_times: %s\n", error.message);
    ps_engine_destroy(engine);
    ps_settings_destroy(settings);
    return status != PS_OK;
}
