#include "engine/estimate.h"

#include <math.h>
#include <stdlib.h>

/* No product of factors may overflow, nor a sum of a few results. */
static size_t scaled(size_t bytes, ps_optional_real factor)
{
    return (size_t)fmin(round((double)bytes * factor.value), 0x1p60);
}

ps_estimate ps_estimate_share(const ps_settings *settings, const ps_device_share *share,
                              const ps_limits *limits)
{
    if (!share->plan)
        return (ps_estimate){0};
    const ps_footprint parts = share->backend->ops->footprint(share->backend, share->plan, limits);
    ps_estimate estimate = {.weights = parts.weights,
                            .cache = parts.cache,
                            .activations = scaled(parts.scratch, settings->activation_factor),
                            .peak = parts.weights + parts.cache + parts.scratch,
                            .free = share->free_bytes};
    estimate.needed = estimate.weights + estimate.cache + estimate.activations;
    estimate.total = PS_MAX(estimate.needed, scaled(estimate.needed, settings->headroom_factor));
    return estimate;
}

static size_t cache_bytes(const ps_device_share *share, const ps_plan *plan,
                          const ps_limits *limits)
{
    return share->backend->ops->footprint(share->backend, plan, limits).cache;
}

static bool is_in_group(const ps_op *op, const ps_limits *limits, ps_cache_group group)
{
    static const ps_op_kind kinds[] = {[PS_GROUP_KV] = PS_OP_ATTENTION,
                                       [PS_GROUP_WINDOWS] = PS_OP_ATTENTION,
                                       [PS_GROUP_LATENTS] = PS_OP_LATENT,
                                       [PS_GROUP_INDEX_KEYS] = PS_OP_INDEXER,
                                       [PS_GROUP_STATES] = PS_OP_MIXER};
    return op->kind == kinds[group] &&
           ps_op_has_window_pages(op, limits) == (group == PS_GROUP_WINDOWS);
}

/* A group takes what the cache would shrink by without its ops. */
ps_status ps_estimate_groups(const ps_device_share *share, const ps_limits *limits,
                             size_t bytes[PS_CACHE_GROUPS], ps_error *error)
{
    const ps_plan *plan = share->plan;
    ps_limits without_copies = *limits;
    without_copies.copy_bytes = 0;
    const size_t all = cache_bytes(share, plan, &without_copies);
    bytes[PS_GROUP_COPIES] = cache_bytes(share, plan, limits) - all;

    ps_plan others = *plan;
    others.ops = calloc(plan->n_ops, sizeof *others.ops);
    if (!others.ops)
        return PS_FAIL_MEMORY(error);
    for (ps_cache_group group = 0; group < PS_GROUP_COPIES; group++) {
        others.n_ops = 0;
        for (int32_t i = 0; i < plan->n_ops; i++) {
            if (!is_in_group(&plan->ops[i], limits, group))
                others.ops[others.n_ops++] = plan->ops[i];
            if (i < plan->target.n_ops)
                others.target.n_ops = others.n_ops;
        }
        bytes[group] = all - cache_bytes(share, &others, &without_copies);
    }
    free(others.ops);
    return PS_OK;
}
