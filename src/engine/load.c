/* Loading an engine that is open, and destroying it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/placing.h"
#include "engine/ranks/ranks.h"
#include "engine/sizing.h"

ps_housing ps_engine_housing(const ps_engine *engine, const ps_settings *settings)
{
    const ps_backend *device = engine->backend, *host = engine->host;
    ps_housing housing = {settings, engine->shard ? engine->shard : engine->plan,
                          engine->speculation.max_drafts,
                          .device = {device, .free_bytes = device->ops->free_bytes(device)},
                          .host = {host, .free_bytes = host ? host->ops->free_bytes(host) : 0}};
    if (engine->shard)
        housing.device.free_bytes = engine->rank_bytes;
    if (settings->device_bytes)
        housing.device.free_bytes =
            PS_MIN(housing.device.free_bytes, (size_t)settings->device_bytes);
    if (device->borrows_ram)
        housing.host.free_bytes -= PS_MIN(housing.host.free_bytes, housing.device.free_bytes);
    return ps_housing_with(housing, engine->split);
}

static void offload(ps_engine *engine, const ps_settings *settings)
{
    ps_backend *backend = engine->backend;
    const ps_placement placement = engine->split->placement;
    const ps_placement_words words = ps_placement_describe(placement);
    backend->ops->offload(backend, engine->split, engine->host);
    const size_t size = strlen(backend->description);
    snprintf(backend->description + size, sizeof backend->description - size, " with %s on %.60s",
             words.text, engine->host->description);
    /* -ngl 0 would leave the GPU out altogether. */
    const int32_t n_gpu_layers = ps_plan_layers(engine->plan) - placement.n_layers;
    char flags[64] = "";
    if (n_gpu_layers > 0)
        snprintf(flags, sizeof flags, ", as with -ngl %d --n-cpu-moe %d", n_gpu_layers,
                 placement.n_expert_layers);
    ps_log(settings, "placement: %s on %s%s", words.text, engine->host->description, flags);
}

ps_status ps_engine_place(ps_engine *engine, const ps_settings *settings, ps_error *error)
{
    if (engine->device_plan)
        return PS_OK;
    PS_TRY(ps_sizing_check(settings, engine->plan, error));
    ps_housing housing = ps_engine_housing(engine, settings);
    if (!engine->shard && ps_placing_needs_host(&housing)) {
        PS_TRY(ps_cpu_open(settings, &engine->host, error));
        housing = ps_engine_housing(engine, settings);
        PS_TRY(ps_placing_choose(&housing, &engine->split, error));
    }
    if (engine->split) {
        offload(engine, settings);
    } else {
        ps_backend_destroy(engine->host);
        engine->host = NULL;
    }
    engine->device_plan = ps_housing_with(housing, engine->split).device.plan;
    return PS_OK;
}

ps_status ps_engine_load(ps_engine *engine, const ps_settings *settings, ps_error *error)
{
    ps_backend *backend = engine->backend;
    PS_TRY(ps_engine_place(engine, settings, error));
    const ps_housing housing = ps_engine_housing(engine, settings);
    PS_TRY(ps_sizing_choose(&housing, &engine->limits, error));

    engine->scheduler =
        ps_scheduler_create(&engine->limits, backend, engine->plan, &engine->speculation);
    engine->sampled = calloc(engine->limits.max_outputs, sizeof *engine->sampled);
    engine->advances = calloc(engine->limits.max_outputs, sizeof *engine->advances);
    engine->events = calloc(engine->limits.max_outputs, sizeof *engine->events);
    ps_buffer_append(&engine->text, "", 0); /* so that no event's text is NULL */
    if (!engine->scheduler || !engine->sampled || !engine->advances || !engine->events ||
        engine->text.failed || !ps_pooled_allocate(engine))
        return PS_FAIL_MEMORY(error);
    PS_TRY(backend->ops->load(backend, engine->device_plan, &engine->limits, error));
    if (engine->host)
        PS_TRY(engine->host->ops->load(engine->host, housing.host.plan, &engine->limits, error));
    if (engine->shard)
        ps_ranks_log(engine, settings);
    return PS_OK;
}

void ps_engine_destroy(ps_engine *engine)
{
    if (!engine)
        return;
    /* Each part goes before those that it borrows from. */
    ps_backend_destroy(engine->backend);
    ps_backend_destroy(engine->host);
    ps_split_destroy(engine->split);
    ps_plan_destroy(engine->shard);
    ps_scheduler_destroy(engine->scheduler);
    ps_token_sets_free(&engine->token_sets);
    ps_defaults_free(&engine->defaults);
    ps_chat_template_destroy(engine->chat);
    ps_tokenizer_destroy(engine->tokenizer);
    ps_model_destroy(engine->model);
    ps_model_destroy(engine->draft_model);
    free(engine->sampled);
    free(engine->advances);
    free(engine->events);
    ps_buffer_free(&engine->text);
    ps_pooled_free(&engine->pooled);
    free(engine);
}

const char *ps_engine_device(const ps_engine *engine)
{
    return engine->backend->description;
}

int32_t ps_engine_context_size(const ps_engine *engine)
{
    return engine->limits.max_positions;
}

int32_t ps_engine_vocab_size(const ps_engine *engine)
{
    return engine->plan->vocab_size;
}
