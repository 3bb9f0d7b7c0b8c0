#include "server/openai/request.h"

#include "server/options.h"

/* ---- Options ---- */

/* A later name wins. llama-server's -1 leaves the server's own limit. */
static void read_limit(const ps_field *body, ps_task *task)
{
    static const char *const names[] = {"n_predict", "max_tokens", "max_completion_tokens"};
    for (size_t i = 0; i < PS_COUNT(names); i++) {
        const ps_field field = ps_field_member(body, names[i]);
        int32_t limit;
        if (!ps_field_saturated(&field, NULL, &limit) || limit == -1)
            continue;
        if (limit < 0)
            ps_field_fail(&field, "must be 0 or more, or -1 for the server's limit");
        task->request.max_tokens = limit;
    }
}

static void read_reply_count(const ps_field *body, ps_task *task)
{
    ps_field_integer(body, "n_cmpl", 1, PS_MAX_CHOICES, &task->n_replies);
    ps_field_integer(body, "n", 1, PS_MAX_CHOICES, &task->n_replies);
    const ps_field best_of = ps_field_member(body, "best_of");
    int32_t n_candidates;
    if (ps_field_saturated(&best_of, NULL, &n_candidates) && n_candidates > task->n_replies)
        ps_field_fail(&best_of, "is not supported above n");
}

static void read_extras(const ps_field *body, ps_task *task, ps_reply_extras *extras)
{
    const ps_field stream_options = ps_field_member(body, "stream_options");
    ps_field_boolean(&stream_options, "include_usage", &extras->final_usage);
    ps_field_boolean(&stream_options, "continuous_usage_stats", &extras->usage_per_chunk);
    ps_field_boolean(body, "timings_per_token", &extras->timings_per_chunk);
    ps_field_boolean(body, "return_tokens", &extras->token_ids);
    ps_field_boolean(body, "return_token_ids", &extras->token_ids);
    ps_field_boolean(body, "return_tokens_as_token_ids", &extras->ids_as_tokens);
    if (ps_field_integer(body, "n_probs", 0, PS_MAX_TOP_LOGPROBS, &task->request.n_top))
        extras->logprobs = task->request.n_top > 0;
}

void ps_completion_read_options(const ps_field *body, ps_exchange *exchange,
                                ps_reply_extras *extras)
{
    ps_task *task = &exchange->task;
    ps_text any_model;
    ps_field_text(body, "model", &any_model);
    ps_options_read(body, exchange->service, task);
    read_limit(body, task);
    read_reply_count(body, task);
    read_extras(body, task, extras);

    const ps_field stops = ps_field_member(body, "stop");
    ps_options_read_stops(&stops, task);
    const ps_field format = ps_field_member(body, "response_format");
    ps_options_read_format(&format, task);
    ps_options_read_constraints(body, task);
}

/* ---- Prompts ---- */

static void append_encoded(const ps_field *string, const ps_engine *engine, bool add_special,
                           ps_buffer *ids)
{
    ps_text text;
    if (ps_field_text(string, NULL, &text))
        ps_field_encode(string, engine, text, add_special, ids);
}

void ps_completion_read_ids(const ps_field *field, const ps_engine *engine, bool add_special,
                            ps_buffer *ids)
{
    if (ps_field_is(field, json_type_string))
        append_encoded(field, engine, add_special, ids);
    else if (ps_field_require(field) && !ps_field_is(field, json_type_array))
        ps_field_fail(field, "must be a string or a list");
    for (size_t i = 0; i < ps_json_length(field->value) && field->error->code == PS_OK; i++) {
        const ps_field item = ps_field_item(field, i);
        int32_t id;
        if (ps_field_is(&item, json_type_string))
            append_encoded(&item, engine, add_special && i == 0, ids);
        else if (ps_field_require(&item) &&
                 ps_field_integer(&item, NULL, 0, ps_engine_vocab_size(engine) - 1, &id))
            ps_buffer_append(ids, &id, sizeof id);
    }
    if (ids->failed)
        ps_field_allocated(field, NULL);
}

bool ps_completion_is_list(const json_object *value)
{
    for (size_t i = 0; i < ps_json_length(value); i++) {
        const json_type type = json_object_get_type(json_object_array_get_idx(value, i));
        if (type == json_type_int || type == json_type_double)
            return false;
    }
    return ps_json_length(value) > 0;
}

static ps_prompt read_prompt(const ps_field *field, ps_exchange *exchange, bool add_special)
{
    ps_buffer ids = {0};
    ps_completion_read_ids(field, exchange->service->engine, add_special, &ids);
    if (ids.size == 0)
        ps_field_fail(field, "must have at least one token");
    ps_prompt prompt = {.n_ids = ids.size / sizeof *prompt.ids};
    if (field->error->code == PS_OK)
        prompt.ids =
            ps_field_allocated(field, ps_arena_copy(&exchange->task.memory, ids.data, ids.size));
    ps_buffer_free(&ids);
    return prompt;
}

void ps_completion_read_prompts(const ps_field *body, ps_exchange *exchange)
{
    ps_task *task = &exchange->task;
    bool add_special = true, skip_special = true;
    ps_field_boolean(body, "add_special_tokens", &add_special);
    ps_field_boolean(body, "skip_special_tokens", &skip_special);
    task->keeps_special_tokens = !skip_special;

    const ps_field field = ps_field_member(body, "prompt");
    const bool is_list = ps_completion_is_list(field.value);
    const size_t count = is_list ? ps_json_length(field.value) : 1;
    if (count * task->n_replies > PS_MAX_CHOICES)
        ps_field_fail(&field, "and n ask for more than %d replies", PS_MAX_CHOICES);
    if (!ps_field_require(&field))
        return;
    task->prompts =
        ps_field_allocated(body, ps_arena_alloc(&task->memory, count, sizeof *task->prompts));
    for (size_t i = 0; task->prompts && i < count; i++) {
        const ps_field prompt = is_list ? ps_field_item(&field, i) : field;
        task->prompts[task->n_prompts++] = read_prompt(&prompt, exchange, add_special);
    }
}

bool ps_completion_prompt_text(const ps_exchange *exchange, int32_t prompt, ps_text *text)
{
    json_object *value = ps_json_get(exchange->body, "prompt");
    if (ps_completion_is_list(value))
        value = json_object_array_get_idx(value, prompt);
    if (!json_object_is_type(value, json_type_string))
        return false;
    *text = (ps_text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
    return true;
}
