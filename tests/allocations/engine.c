/* Loading a model and using it, through the C API. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "scenario.h"

enum { N_TOKENS = 6, VECTOR_SIZE = 8 };

static const char TEXT[] = "ab ab Où 東京 12, ab ab";
static const char MESSAGES[] = "[{\"role\": \"system\", \"content\": \"Be brief.\"},"
                               " {\"role\": \"user\", \"content\": \"ab ab O\\u00f9 12, ab ab\"}]";

ps_status scenario_create_settings(const scenario *self, ps_settings **settings, ps_error *error)
{
    *settings = ps_settings_create();
    if (!*settings)
        return PS_FAIL_MEMORY(error);
    json_object_object_foreach(self->settings, name, value)
    {
        PS_TRY(ps_settings_set(*settings, name, json_object_get_string(value), error));
    }
    return PS_OK;
}

ps_status scenario_load(const scenario *self, ps_engine **engine, ps_error *error)
{
    ps_settings *settings;
    ps_status status = scenario_create_settings(self, &settings, error);
    if (status == PS_OK)
        status = ps_engine_create(settings, engine, error);
    ps_settings_destroy(settings);
    return status;
}

static void allow_first_tokens(void *user, int32_t previous_token, ps_token_set *allowed)
{
    (void)user, (void)previous_token;
    allowed[0] = UINT32_MAX;
}

static void write_event(const ps_event *event, answer *out)
{
    for (int32_t i = 0; i < event->n_prompt_logprobs; i++)
        answer_printf(out, "(%d %a) ", event->prompt_logprobs[i].token,
                      event->prompt_logprobs[i].logprob);
    for (int32_t i = 0; i < event->n_top; i++)
        answer_printf(out, "[%d %a] ", event->top[i].token, event->top[i].logprob);
    if (event->token >= 0)
        answer_printf(out, "%d %a '%.*s' %d\n", event->token, event->logprob, (int)event->text_size,
                      event->text, event->finish);
}

/* It runs to the end, so that the engine is left idle. */
static ps_status continue_prompt(ps_engine *engine, const ps_request *request, answer *out,
                                 ps_error *error)
{
    ps_request_id id;
    PS_TRY(ps_engine_submit(engine, request, &id, error));
    ps_status status = PS_OK;
    while (ps_engine_busy(engine)) {
        const ps_event *events;
        size_t n_events;
        PS_TRY(ps_engine_step(engine, &events, &n_events, error));
        for (size_t i = 0; i < n_events; i++) {
            write_event(&events[i], out);
            if (events[i].finish == PS_FINISH_ERROR)
                status = PS_FAIL(error, PS_ERROR_MEMORY, "%s", events[i].error);
        }
    }
    return status;
}

/* A request with log-probabilities, then one with a mask. */
static ps_status generate(ps_engine *engine, answer *out, ps_error *error)
{
    static const int32_t plain_ids[] = {1, 2, 3, 1, 2, 3, 1, 2};
    ps_request request = ps_engine_default_request(engine);
    request.prompt = plain_ids;
    request.n_prompt = PS_COUNT(plain_ids);
    request.max_tokens = N_TOKENS;
    request.n_top = request.n_prompt_top = 2;
    request.prompt_logprobs = true;
    PS_TRY(continue_prompt(engine, &request, out, error));

    int32_t *ids;
    PS_TRY(ps_engine_has_chat_template(engine)
               ? ps_engine_encode_chat(engine, MESSAGES, &ids, &request.n_prompt, error)
               : ps_engine_encode(engine, TEXT, strlen(TEXT), &ids, &request.n_prompt, error));
    for (size_t i = 0; i < request.n_prompt; i++)
        answer_printf(out, "%d ", ids[i]);
    request.prompt = ids;
    request.prompt_logprobs = false;
    request.mask = allow_first_tokens;
    const ps_status status = continue_prompt(engine, &request, out, error);
    free(ids);
    return status;
}

static ps_status embed_or_rerank(ps_engine *engine, answer *out, ps_error *error)
{
    const bool embeds = ps_engine_use(engine) == PS_USE_EMBED;
    const ps_input_options options = {.truncate = true};
    ps_input input = {0};
    float numbers[VECTOR_SIZE] = {0};
    ps_status status =
        embeds
            ? ps_engine_encode_input(engine, TEXT, strlen(TEXT), &options, &input, error)
            : ps_engine_encode_pair(engine, "ab", 2, TEXT, strlen(TEXT), &options, &input, error);
    if (status == PS_OK)
        status = embeds ? ps_engine_embed(engine, &input, 1, VECTOR_SIZE, true, numbers, error)
                        : ps_engine_rerank(engine, &input, 1, numbers, error);
    for (int i = 0; i < VECTOR_SIZE; i++)
        answer_printf(out, "%a ", numbers[i]);
    free(input.ids);
    return status;
}

static void use(ps_engine *engine, answer *out)
{
    ps_error error;
    answer_printf(out, "context %d\n", ps_engine_context_size(engine));
    if ((ps_engine_use(engine) == PS_USE_GENERATE ? generate(engine, out, &error)
                                                  : embed_or_rerank(engine, out, &error)) != PS_OK)
        answer_error(out, &error);
}

static void load_and_use(const scenario *self, allocator_judge *judge, answer *out)
{
    ps_engine *engine = NULL;
    ps_error error;
    allocator_set_judge(judge);
    const ps_status status = scenario_load(self, &engine, &error);
    allocator_set_judge(NULL);
    if (status == PS_OK)
        use(engine, out);
    else
        answer_error(out, &error);
    ps_engine_destroy(engine);
}

void scenario_use_c_api(scenario *self)
{
    if (!self->engine) {
        load_and_use(self, self->judge, self->first);
        return;
    }
    allocator_set_judge(self->judge);
    use(self->engine, self->first);
    allocator_set_judge(NULL);
    use(self->engine, self->second);
    ps_engine_destroy(self->engine);
}
