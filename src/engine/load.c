/* Loading an engine that is open, and destroying it. */
#include <stdlib.h>

#include "engine/engine.h"
#include "engine/sizing.h"

ps_status ps_engine_load(ps_engine *engine, const ps_settings *settings, ps_error *error)
{
    ps_backend *backend = engine->backend;
    PS_TRY(ps_sizing_choose(settings, backend, engine->plan, engine->speculation.max_drafts,
                            &engine->limits, error));

    engine->scheduler =
        ps_scheduler_create(&engine->limits, backend, engine->plan, &engine->speculation);
    engine->sampled = calloc(engine->limits.max_outputs, sizeof *engine->sampled);
    engine->advances = calloc(engine->limits.max_outputs, sizeof *engine->advances);
    engine->events = calloc(engine->limits.max_outputs, sizeof *engine->events);
    ps_buffer_append(&engine->text, "", 0); /* so that no event's text is NULL */
    if (!engine->scheduler || !engine->sampled || !engine->advances || !engine->events ||
        engine->text.failed)
        return PS_FAIL_MEMORY(error);
    return backend->ops->load(backend, engine->plan, &engine->limits, error);
}

ps_status ps_engine_create(const ps_settings *settings, ps_engine **engine, ps_error *error)
{
    PS_TRY(ps_engine_open(settings, NULL, engine, error));
    const ps_status status = ps_engine_load(*engine, settings, error);
    if (status != PS_OK) {
        ps_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

void ps_engine_destroy(ps_engine *engine)
{
    if (!engine)
        return;
    /* Each part goes before those that it borrows from. */
    ps_backend_destroy(engine->backend);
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

int32_t ps_engine_rejection_cap(const ps_engine *engine)
{
    return engine->routing.cap;
}

int32_t ps_engine_vocab_size(const ps_engine *engine)
{
    return engine->plan->vocab_size;
}
