/* Text and chat messages to a prompt's ids. */
#include <string.h>

#include "base/json_edit.h"
#include "engine/engine.h"

static ps_status encode(const ps_engine *engine, const char *text, size_t size, bool add_special,
                        int32_t **ids, size_t *n_ids, ps_error *error)
{
    if (!engine->tokenizer)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no tokenizer");
    return ps_tokenizer_encode(engine->tokenizer, text, size, add_special, ids, n_ids, error);
}

ps_status ps_engine_encode(const ps_engine *engine, const char *text, size_t size, int32_t **ids,
                           size_t *n_ids, ps_error *error)
{
    *ids = NULL;
    *n_ids = 0;
    return encode(engine, text, size, /*add_special=*/true, ids, n_ids, error);
}

bool ps_engine_has_chat_template(const ps_engine *engine)
{
    return engine->chat || engine->chat_error.code != PS_OK;
}

static ps_status check_messages(json_object *messages, ps_error *error)
{
    if (ps_json_length(messages) == 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "messages must be a list of at least one message");
    for (size_t i = 0; i < ps_json_length(messages); i++)
        if (!ps_json_get_string(json_object_array_get_idx(messages, i), "role"))
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "messages[%zu] has no role", i);
    return PS_OK;
}

static ps_status render(const ps_engine *engine, json_object *messages, ps_buffer *prompt,
                        ps_error *error)
{
    PS_TRY(check_messages(messages, error));
    json_object *variables = json_object_new_object();
    const bool has_all =
        ps_json_add(variables, "messages", json_object_get(messages)) &&
        ps_json_add(variables, "add_generation_prompt", json_object_new_boolean(true));
    const ps_status status = has_all
                                 ? ps_chat_template_render(engine->chat, variables, prompt, error)
                                 : PS_FAIL_MEMORY(error);
    json_object_put(variables);
    return status;
}

ps_status ps_engine_encode_chat(const ps_engine *engine, const char *messages_json, int32_t **ids,
                                size_t *n_ids, ps_error *error)
{
    *ids = NULL;
    *n_ids = 0;
    if (!ps_engine_has_chat_template(engine))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no chat template");
    if (!engine->chat) {
        *error = engine->chat_error;
        return error->code;
    }
    json_object *messages;
    if (ps_json_parse(messages_json, strlen(messages_json), &messages, error) != PS_OK)
        return ps_error_prefix(error, "messages");

    ps_buffer prompt = {0};
    ps_status status = render(engine, messages, &prompt, error);
    /* A template writes the special tokens that it wants itself. */
    if (status == PS_OK)
        status = encode(engine, prompt.size ? prompt.data : "", prompt.size,
                        /*add_special=*/false, ids, n_ids, error);
    ps_buffer_free(&prompt);
    json_object_put(messages);
    return status;
}
