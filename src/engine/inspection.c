#include "engine/inspection.h"

#include <string.h>

#include "base/setting.h"
#include "engine/engine.h"
#include "engine/sizing.h"

static ps_settings as_loaded(const ps_settings *settings)
{
    ps_settings sized = *settings;
    const ps_setting *parallel = ps_setting_find("parallel");
    sized.is_serving = settings->origins[parallel - ps_setting_table].source != PS_SOURCE_DEFAULT;
    if (!sized.is_serving)
        sized.parallel = 1;
    if (!sized.cache_tokens)
        sized.cache_tokens = sized.parallel * PS_ROUND_UP(sized.ctx_size, PS_PAGE_TOKENS);
    sized.force = true;
    sized.log = NULL;
    return sized;
}

/* Inspecting takes no more memory than the weights would, and little of RAM. */
static size_t bandwidth_test_bytes(const ps_backend *backend, const ps_estimate *estimate)
{
    enum { LEAST_BYTES = 1 << 20, MOST_RAM_BYTES = 256 << 20 };
    const size_t bytes = PS_MAX(estimate->weights, LEAST_BYTES);
    return backend->is_gpu ? bytes : PS_MIN(bytes, MOST_RAM_BYTES);
}

static double token_seconds(const ps_plan *plan, int32_t n_positions, double bandwidth)
{
    const size_t bytes =
        ps_plan_step_weight_bytes(plan, 1) + ps_plan_cache_read_bytes(plan, n_positions);
    return (double)bytes / bandwidth;
}

static ps_status inspect_shares(ps_engine *engine, const ps_housing *housing,
                                ps_inspection *inspection, ps_error *error)
{
    const ps_device_share *shares[] = {&housing->device, &housing->host};
    ps_backend *backends[] = {engine->backend, engine->host};
    const ps_limits *limits = &inspection->limits;
    double empty_seconds = 0, full_seconds = 0;
    for (size_t i = 0; i < PS_COUNT(shares) && shares[i]->plan; i++) {
        ps_inspected_share *share = &inspection->shares[inspection->n_shares++];
        share->estimate = ps_estimate_share(housing->settings, shares[i], limits);
        PS_TRY(ps_estimate_groups(shares[i], limits, share->groups, error));
        backends[i]->bandwidth_test_bytes = bandwidth_test_bytes(backends[i], &share->estimate);
        PS_TRY(backends[i]->ops->measure_bandwidth(backends[i], &share->bandwidth, error));
        if (!backends[i]->is_gpu)
            share->bandwidth /= inspection->n_ranks;
        empty_seconds += token_seconds(shares[i]->plan, 1, share->bandwidth);
        full_seconds += token_seconds(shares[i]->plan, limits->max_positions, share->bandwidth);
    }
    inspection->tokens_per_second = 1 / empty_seconds;
    inspection->tokens_per_second_when_full = 1 / full_seconds;
    return PS_OK;
}

static ps_status inspect_engine(ps_engine *engine, const ps_settings *settings,
                                ps_inspection *inspection, ps_error *error)
{
    const ps_settings sized = as_loaded(settings);
    ps_plan *plan = engine->shard ? engine->shard : ps_model_edit_plan(engine->model);
    *inspection = (ps_inspection){.n_ranks = PS_MAX(plan->n_ranks, 1),
                                  .model_context = plan->max_positions,
                                  .generates = !ps_plan_pool(plan)};
    memcpy(inspection->shares[0].device, engine->backend->description,
           sizeof engine->backend->description);
    plan->max_positions = (int32_t)PS_MAX(plan->max_positions, settings->ctx_size);
    ps_model_edit_plan(engine->model)->max_positions = plan->max_positions;
    PS_TRY(ps_engine_place(engine, &sized, error));
    const ps_housing housing = ps_engine_housing(engine, &sized);
    PS_TRY(ps_sizing_choose(&housing, &inspection->limits, error));
    plan->max_positions = inspection->model_context;
    inspection->n_contexts = (int32_t)PS_MAX(sized.parallel, 1);
    inspection->largest_context = ps_sizing_largest_context(&housing, inspection->n_contexts);
    if (engine->split) {
        inspection->placement = engine->split->placement;
        memcpy(inspection->shares[1].device, engine->host->description,
               sizeof engine->host->description);
    }
    return inspect_shares(engine, &housing, inspection, error);
}

ps_status ps_inspect(const ps_settings *settings, ps_inspection *inspection, ps_error *error)
{
    ps_engine *engine;
    PS_TRY(ps_engine_open_to_inspect(settings, &engine, error));
    const ps_status status = inspect_engine(engine, settings, inspection, error);
    ps_engine_destroy(engine);
    return status;
}
