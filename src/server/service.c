#include "server/service.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

ps_status ps_service_template_variables(const ps_settings *settings, json_object **variables,
                                        ps_error *error)
{
    const char *text = settings->chat_template_kwargs ? settings->chat_template_kwargs : "{}";
    if (ps_json_parse(text, strlen(text), variables, error) != PS_OK) {
        if (error->code != PS_ERROR_MEMORY)
            error->code = PS_ERROR_ARGUMENT;
        return ps_error_prefix(error, "--chat-template-kwargs");
    }
    if (json_object_is_type(*variables, json_type_object))
        return PS_OK;
    json_object_put(*variables);
    *variables = NULL;
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "--chat-template-kwargs must be a JSON object");
}

/* A model that can't chat still continues prompts, so only a lack of memory fails. */
static ps_status open_dialect(ps_service *service, ps_error *error)
{
    const ps_engine *engine = service->engine;
    ps_error *why = &service->why_no_dialect;
    if (engine->chat) {
        if (ps_dialect_create(engine->chat, engine->tokenizer, &service->dialect, why) == PS_OK)
            return PS_OK;
        service->dialect = NULL;
    } else if (engine->chat_error.code != PS_OK) {
        *why = engine->chat_error;
    } else {
        ps_error_set(why, PS_ERROR_UNSUPPORTED,
                     "the model has no chat template, so it can only continue a prompt, "
                     "as at /v1/completions");
        return PS_OK;
    }
    if (why->code == PS_ERROR_MEMORY)
        return PS_FAIL_MEMORY(error);
    why->code = PS_ERROR_UNSUPPORTED;
    ps_error_prefix(why, "the model's chat template can't be used");
    ps_log(service->settings, "%s", why->message);
    return PS_OK;
}

static ps_status open_parts(ps_service *service, ps_error *error)
{
    const ps_engine *engine = service->engine;
    json_object *variables;
    PS_TRY(ps_service_template_variables(service->settings, &variables, error));
    json_object_put(variables);
    if (ps_engine_check_use(engine, PS_USE_GENERATE, &service->why_no_dialect) != PS_OK)
        return PS_OK;
    PS_TRY(open_dialect(service, error));
    if (!engine->tokenizer)
        return PS_OK;
    const ps_stop_ids *ends = &engine->defaults.stop_ids;
    return ps_grammars_create(engine->tokenizer, engine->plan->vocab_size, ends->ids, ends->count,
                              &service->grammars, error);
}

ps_status ps_service_create(const ps_settings *settings, ps_engine *engine, ps_service **service,
                            ps_error *error)
{
    *service = malloc(sizeof **service);
    if (!*service) {
        ps_engine_destroy(engine);
        return PS_FAIL_MEMORY(error);
    }
    const char *source = settings->model ? settings->model : settings->config;
    **service = (ps_service){.settings = settings,
                             .engine = engine,
                             .model_name = settings->alias ? settings->alias : source,
                             .created = time(NULL)};
    const ps_status status = open_parts(*service, error);
    if (status != PS_OK) {
        ps_service_destroy(*service);
        *service = NULL;
    }
    return status;
}

void ps_service_destroy(ps_service *service)
{
    if (!service)
        return;
    ps_grammars_destroy(service->grammars);
    ps_dialect_destroy(service->dialect);
    ps_engine_destroy(service->engine);
    free(service);
}
