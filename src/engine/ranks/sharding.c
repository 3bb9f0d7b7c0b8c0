#include "engine/ranks/ranks.h"
#include "engine/ranks/world.h"

ps_status ps_ranks_shard(ps_engine *engine, const ps_settings *settings, ps_error *error)
{
    const bool leaves_layers =
        settings->gpu_layers > 0 && settings->gpu_layers < ps_plan_layers(engine->plan);
    if (engine->backend->is_gpu && (leaves_layers || settings->cpu_expert_layers > 0))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "with --tp every layer runs on the GPUs; leave out -ngl and --n-cpu-moe");
    /* Until the ranks have met: as if each had a GPU like this one, or all were on this CPU. */
    engine->rank_bytes = engine->backend->ops->free_bytes(engine->backend) /
                         (engine->backend->is_gpu ? 1 : settings->n_ranks);
    engine->inspected_ranks = (ps_collectives){.n_ranks = (int32_t)settings->n_ranks};
    ps_collectives *collectives = engine->backend->collectives =
        settings->world ? ps_world_collectives(settings->world) : &engine->inspected_ranks;
    return ps_plan_shard(engine->plan, collectives->rank, collectives->n_ranks, &engine->shard,
                         error);
}
