#include "server/task.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_edit.h"

ps_task ps_task_default(const ps_service *service)
{
    const ps_settings *settings = service->settings;
    return (ps_task){
        .conversation = {.thinking = (ps_switch)settings->reasoning,
                         .reasoning_stays_in_text =
                             settings->reasoning_format == PS_REASONING_FORMAT_NONE},
        .n_replies = 1,
        .request = ps_engine_default_request(service->engine),
        .thinking_budget = (int32_t)settings->reasoning_budget,
    };
}

void ps_task_free(ps_task *task)
{
    ps_arena_free(&task->memory);
    json_object_put(task->kept);
    ps_buffer_free(&task->rendered);
    *task = (ps_task){0};
}

json_object *ps_task_keep(ps_task *task, json_object *value)
{
    if (!value)
        return NULL;
    if (!task->kept)
        task->kept = json_object_new_array();
    if (task->kept && json_object_array_add(task->kept, value) == 0)
        return value;
    json_object_put(value);
    return NULL;
}

/* Lays the request's template variables, and its switches for thinking, over the server's. */
static ps_status merge_variables(ps_task *task, const ps_settings *settings, ps_error *error)
{
    ps_conversation *conversation = &task->conversation;
    json_object *own = conversation->template_variables, *merged;
    if (!settings->chat_template_kwargs)
        return PS_OK;

    PS_TRY(ps_service_template_variables(settings, &merged, error));
    conversation->template_variables = ps_task_keep(task, merged);
    if (!conversation->template_variables)
        return PS_FAIL_MEMORY(error);
    if (conversation->thinking != PS_SWITCH_DEFAULT)
        json_object_object_del(merged, "enable_thinking");
    if (conversation->effort)
        json_object_object_del(merged, "reasoning_effort");
    if (!own)
        return PS_OK;
    json_object_object_foreach(own, name, value)
    {
        if (!ps_json_add_or_null(merged, name, json_object_get(value)))
            return PS_FAIL_MEMORY(error);
    }
    return PS_OK;
}

/* A template writes the special tokens that it wants itself. */
static ps_status encode_chat(ps_task *task, const ps_tokenizer *tokenizer, ps_error *error)
{
    int32_t *ids;
    size_t n_ids;
    PS_TRY(ps_tokenizer_encode(tokenizer, task->rendered.data, task->rendered.size,
                               /*add_special=*/false, &ids, &n_ids, error));
    const char *copy = ps_arena_copy(&task->memory, (const char *)ids, n_ids * sizeof *ids);
    free(ids);
    task->prompts = ps_arena_alloc(&task->memory, 1, sizeof *task->prompts);
    if (!copy || !task->prompts)
        return PS_FAIL_MEMORY(error);
    task->prompts[0] = (ps_prompt){(const int32_t *)copy, n_ids};
    task->n_prompts = 1;
    return PS_OK;
}

ps_status ps_task_prepare(ps_task *task, const ps_service *service, ps_error *error)
{
    if (!task->conversation.messages || task->n_prompts > 0)
        return PS_OK;
    if (!service->dialect) {
        *error = service->why_no_dialect;
        return error->code;
    }
    PS_TRY(merge_variables(task, service->settings, error));
    ps_buffer_truncate(&task->rendered, 0);
    if (ps_conversation_render(service->dialect, &task->conversation, &task->rendered, error)) {
        if (error->code == PS_ERROR_FORMAT) /* a broken template: no retry would help */
            error->code = PS_ERROR_UNSUPPORTED;
        return error->code;
    }
    ps_buffer_append(&task->rendered, "", 0);
    if (task->rendered.failed)
        return PS_FAIL_MEMORY(error);
    return encode_chat(task, service->engine->tokenizer, error);
}
