/* A GPU back end that is given a whole plan, and runs its rank's shard of it. */
#ifndef PS_TESTS_GPU_SHARD_H
#define PS_TESTS_GPU_SHARD_H

#include <stdlib.h>
#include <string.h>

#include "backends/backend.h"

/* Makes a plan for ps_plan_destroy. */
typedef ps_status plan_cutter(const ps_plan *plan, ps_plan **shard, ps_error *error);

typedef struct {
    ps_backend_ops ops;
    const ps_backend_ops *inner;
    plan_cutter *cut;
    ps_plan *shard;
} cutting_ops;

static inline ps_footprint footprint_of_shard(const ps_backend *backend, const ps_plan *plan,
                                              const ps_limits *limits)
{
    const cutting_ops *own = (const cutting_ops *)backend->ops;
    ps_plan *shard = NULL;
    ps_error error; /* which the load will give */
    if (own->cut(plan, &shard, &error) != PS_OK)
        return (ps_footprint){0};
    const ps_footprint footprint = own->inner->footprint(backend, shard, limits);
    ps_plan_destroy(shard);
    return footprint;
}

static inline ps_status load_shard(ps_backend *backend, const ps_plan *plan,
                                   const ps_limits *limits, ps_error *error)
{
    cutting_ops *own = (cutting_ops *)backend->ops;
    PS_TRY(own->cut(plan, &own->shard, error));
    return own->inner->load(backend, own->shard, limits, error);
}

static inline void destroy_with_shard(ps_backend *backend)
{
    cutting_ops *own = (cutting_ops *)backend->ops;
    own->inner->destroy(backend);
    ps_plan_destroy(own->shard);
    free(own);
}

static inline ps_status open_gpu_shard(const ps_settings *settings, ps_collectives *collectives,
                                       plan_cutter *cut, ps_backend **backend, ps_error *error)
{
    PS_TRY(ps_gpu_open(settings, backend, error));
    cutting_ops *own = malloc(sizeof *own);
    if (!own)
        abort();
    *own = (cutting_ops){*(*backend)->ops, (*backend)->ops, cut, NULL};
    own->ops.footprint = footprint_of_shard;
    own->ops.load = load_shard;
    own->ops.destroy = destroy_with_shard;
    (*backend)->ops = &own->ops;
    (*backend)->collectives = collectives;
    return PS_OK;
}

#endif
