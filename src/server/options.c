#include "server/options.h"

#include "server/sampler_options.h"

enum { MAX_STOP_IDS = 1024 };

static const ps_unsupported_field unsupported[] = {
    /* llama-server's */
    {"mirostat", "0"},
    {"dynatemp_range", "0"},
    {"adaptive_target", "-1"},
    {"tfs_z", "1"},
    {"n_indent", "0"},
    {"post_sampling_probs", "false"},
    {"grammar_lazy", "false"},
    {"lora", "[]"},
    /* vLLM's */
    {"use_beam_search", "false"},
    {"bad_words", "[]"},
    {"allowed_token_ids", NULL},
    {"logits_processors", "[]"},
    {"truncate_prompt_tokens", NULL},
    {"include_stop_str_in_output", "false"},
    {"prompt_logprobs", NULL},
    {"prompt_embeds", NULL},
    {"chat_template", NULL},
    {0},
};

/* Refuses a number above `most`. Those up to it all ask for nothing. */
static void refuse_above(const ps_field *body, const char *key, int32_t most)
{
    const ps_field field = ps_field_member(body, key);
    int32_t value;
    if (ps_field_saturated(&field, NULL, &value) && value > most)
        ps_field_fail(&field, "is not supported above %d", most);
}

static void read_stop_ids(const ps_field *list, const ps_service *service, ps_task *task)
{
    const size_t count = ps_field_length(list);
    if (count > MAX_STOP_IDS)
        ps_field_fail(list, "must have at most %d ids", MAX_STOP_IDS);
    if (count == 0 || count > MAX_STOP_IDS)
        return;
    task->stop_ids =
        ps_field_allocated(list, ps_arena_alloc(&task->memory, count, sizeof(int32_t)));
    for (size_t i = 0; task->stop_ids && i < count; i++) {
        const ps_field id = ps_field_item(list, i);
        if (ps_field_require(&id))
            task->n_stop_ids +=
                ps_field_integer(&id, NULL, 0, ps_engine_vocab_size(service->engine) - 1,
                                 &task->stop_ids[task->n_stop_ids]);
    }
}

static void read_thinking(const ps_field *body, ps_task *task)
{
    static const char *const budgets[] = {"reasoning_budget", "thinking_token_budget",
                                          "thinking_budget_tokens"};
    for (size_t i = 0; i < PS_COUNT(budgets); i++)
        ps_field_integer(body, budgets[i], -1, INT32_MAX, &task->thinking_budget);

    const ps_field variables = ps_field_member(body, "chat_template_kwargs");
    bool thinks;
    if (ps_field_boolean(&variables, "enable_thinking", &thinks))
        task->conversation.thinking = thinks ? PS_SWITCH_ON : PS_SWITCH_OFF;
    task->conversation.template_variables = variables.value;
}

void ps_options_read(const ps_field *body, const ps_service *service, ps_task *task)
{
    ps_field_refuse(body, unsupported);
    refuse_above(body, "min_keep", 1);
    refuse_above(body, "t_max_predict_ms", 0);

    ps_field_boolean(body, "stream", &task->stream);
    ps_sampler_options_read(body, service, task);
    ps_field_boolean(body, "ignore_eos", &task->request.ignore_eos);
    ps_field_integer(body, "min_tokens", 0, INT32_MAX, &task->min_tokens);
    const ps_field stop_ids = ps_field_member(body, "stop_token_ids");
    read_stop_ids(&stop_ids, service, task);
    read_thinking(body, task);
    ps_options_read_caching(body, task);
}

void ps_options_read_caching(const ps_field *body, ps_task *task)
{
    bool may_cache = true;
    ps_text salt = {0};
    ps_field_boolean(body, "cache_prompt", &may_cache);
    ps_field_text(body, "cache_salt", &salt);
    if (!may_cache || salt.text)
        task->request.use_prefix_cache = false;
}

void ps_options_read_stops(const ps_field *stops, ps_task *task)
{
    const bool is_one = ps_field_is(stops, json_type_string);
    if (stops->value && !is_one && !ps_field_is(stops, json_type_array))
        ps_field_fail(stops, "must be a string or a list of them");
    const size_t count = is_one ? 1 : ps_field_length(stops);
    if (count > PS_MAX_STOPS)
        ps_field_fail(stops, "must have at most %d strings", PS_MAX_STOPS);
    if (count == 0 || count > PS_MAX_STOPS)
        return;
    task->stops = ps_field_allocated(stops, ps_arena_alloc(&task->memory, count, sizeof(ps_text)));
    task->n_stops = 0;
    for (size_t i = 0; task->stops && i < count; i++) {
        const ps_field item = is_one ? *stops : ps_field_item(stops, i);
        ps_text text;
        if (!ps_field_require(&item) || !ps_field_text(&item, NULL, &text))
            return;
        if (text.size > PS_MAX_STOP_BYTES)
            ps_field_fail(&item, "must have at most %d bytes", PS_MAX_STOP_BYTES);
        else if (text.size > 0) /* a form's empty box stops nothing */
            task->stops[task->n_stops++] = text;
    }
}

void ps_options_read_effort(const ps_field *effort, ps_task *task)
{
    static const char *const names[] = {"none", "minimal", "low", "medium",
                                        "high", "xhigh",   "max", NULL};
    static const char *const nearest[] = {NULL, "low", "low", "medium", "high", "high", "high"};
    int index;
    if (!ps_field_choice(effort, NULL, names, &index))
        return;
    task->conversation.effort = nearest[index];
    if (!nearest[index])
        task->conversation.thinking = PS_SWITCH_OFF;
}
