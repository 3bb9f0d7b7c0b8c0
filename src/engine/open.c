/* Opening an engine: its model, its text files and its device. */
#include <stdlib.h>
#include <string.h>

#include "engine/drafter.h"
#include "engine/engine.h"
#include "engine/ranks/ranks.h"
#include "engine/wanted_model.h"

/* Only an engine that is to run needs the model's text files. */
typedef enum { TO_RUN, TO_INSPECT, TO_FOLLOW } purpose;

static ps_status read_defaults(ps_engine *engine, const ps_settings *settings, const char *folder,
                               ps_error *error)
{
    const int32_t vocab_size = ps_model_plan(engine->model)->vocab_size;
    engine->token_sets = (ps_token_sets){
        .tokenizer = engine->tokenizer, .defaults = &engine->defaults, .vocab_size = vocab_size};
    return ps_defaults_read(settings, folder, engine->tokenizer, vocab_size, &engine->defaults,
                            error);
}

static ps_status load_given_template(ps_engine *engine, const ps_settings *settings,
                                     const char *folder, ps_error *error)
{
    if (settings->chat_template && settings->chat_template_file)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "give either --chat-template or --chat-template-file, not both");
    ps_buffer file = {0};
    const char *source = settings->chat_template;
    ps_status status =
        source ? PS_OK : ps_file_read_string(settings->chat_template_file, &file, error);
    if (!source)
        source = file.data ? file.data : "";
    /* Such as the name of one of llama.cpp's templates, which would become the whole prompt. */
    if (status == PS_OK && !strstr(source, "messages"))
        status = PS_FAIL(error, PS_ERROR_ARGUMENT,
                         "the chat template must be Jinja source that reads 'messages'");
    if (status == PS_OK)
        status = ps_chat_template_load_source(folder, source, strlen(source), &engine->chat, error);
    ps_buffer_free(&file);
    return status;
}

static ps_status load_text_files(ps_engine *engine, const ps_settings *settings, const char *folder,
                                 ps_error *error)
{
    if (ps_tokenizer_load(folder, &engine->tokenizer, error) != PS_OK)
        return ps_tokenizer_is_left_out(folder) ? PS_OK : error->code;
    if (settings->chat_template || settings->chat_template_file)
        return load_given_template(engine, settings, folder, error);
    const ps_status status = ps_chat_template_load(folder, &engine->chat, error);
    if (status == PS_OK || status == PS_ERROR_MEMORY)
        return status;
    engine->chat_error = *error; /* the model can still continue a text */
    return PS_OK;
}

static ps_status open_model(ps_engine *engine, const ps_settings *settings, purpose aim,
                            ps_error *error)
{
    if (settings->model && settings->config)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "give a model or a config, not both");
    if (!settings->model && !settings->config)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "no model given: name a folder, a GGUF file or a hub model with -m");
    const ps_wanted_model wanted = {.name = settings->model ? settings->model : settings->config,
                                    .only_plan = aim == TO_INSPECT};
    ps_path folder;
    PS_TRY(ps_wanted_model_open(settings, wanted, &engine->model, &folder, error));
    if (aim != TO_RUN)
        return PS_OK;
    /* Parsing a tokenizer briefly takes much memory, so it comes before the weights. */
    if (settings->model || ps_path_exists(ps_path_join(folder.text, "tokenizer.json").text))
        PS_TRY(load_text_files(engine, settings, folder.text, error));
    return read_defaults(engine, settings, settings->model ? folder.text : NULL, error);
}

static ps_status open_parts(ps_engine *engine, const ps_settings *settings, purpose aim,
                            ps_error *error)
{
    /* A model without files is the tuner's or a test's, for one device. */
    const bool is_shared = settings->n_ranks > 1 && !engine->model;
    if (is_shared && !settings->world && aim != TO_INSPECT)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "tp is %d (--tp or PENSTOCK_TP), but only the commands run, generate, "
                       "serve, embed, rerank and bench without --ab run on several ranks",
                       (int)settings->n_ranks);
    PS_TRY(engine->model ? read_defaults(engine, settings, NULL, error)
                         : open_model(engine, settings, aim, error));
    engine->plan = ps_model_plan(engine->model);
    PS_TRY(ps_drafter_open(engine, settings, aim == TO_INSPECT, error));
    PS_TRY(ps_plan_set_cache_types(ps_model_edit_plan(engine->model), settings->key_type,
                                   settings->value_type, error));
    if (!engine->backend)
        PS_TRY(ps_backend_open(settings, &engine->backend, error));
    engine->routing = ps_routing_load(settings, engine->backend->identity, ps_built_in_caps);
    if (!is_shared)
        return PS_OK;
    PS_TRY(ps_ranks_shard(engine, settings, error));
    return aim == TO_RUN ? ps_ranks_lead(engine, settings, error) : PS_OK;
}

/* Takes the model and the back end, and opens those that are NULL. */
static ps_status open_engine(const ps_settings *settings, ps_model *model, ps_backend *backend,
                             purpose aim, ps_engine **engine, ps_error *error)
{
    *engine = calloc(1, sizeof **engine);
    if (!*engine) {
        ps_backend_destroy(backend);
        ps_model_destroy(model);
        return PS_FAIL_MEMORY(error);
    }
    (*engine)->model = model;
    (*engine)->backend = backend;
    const ps_status status = open_parts(*engine, settings, aim, error);
    if (status != PS_OK) {
        ps_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

ps_status ps_engine_open(const ps_settings *settings, ps_backend *backend, ps_engine **engine,
                         ps_error *error)
{
    return open_engine(settings, NULL, backend, TO_RUN, engine, error);
}

ps_status ps_engine_open_model(const ps_settings *settings, ps_model *model, ps_engine **engine,
                               ps_error *error)
{
    return open_engine(settings, model, NULL, TO_RUN, engine, error);
}

ps_status ps_engine_open_to_inspect(const ps_settings *settings, ps_engine **engine,
                                    ps_error *error)
{
    return open_engine(settings, NULL, NULL, TO_INSPECT, engine, error);
}

ps_status ps_engine_open_to_follow(const ps_settings *settings, ps_engine **engine, ps_error *error)
{
    return open_engine(settings, NULL, NULL, TO_FOLLOW, engine, error);
}
