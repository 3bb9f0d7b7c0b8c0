/* penstock generate: one prompt in, one reply out. */
#include <unistd.h>

#include "base/file.h"
#include "cli/cli.h"
#include "cli/output.h"
#include "cli/turn.h"

/* So that a file gives the same tokens whichever system saved it. */
static void drop_returns_before_newlines(ps_buffer *text)
{
    size_t size = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n')
            text->data[size++] = text->data[i];
    ps_buffer_truncate(text, size);
}

static ps_status read_prompt(const ps_settings *settings, ps_buffer *text, ps_error *error)
{
    if (settings->prompt && settings->prompt_file)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "give the prompt with -p or with -f, not both");
    if (settings->prompt) {
        ps_buffer_append_text(text, settings->prompt);
        return text->failed ? PS_FAIL_MEMORY(error) : PS_OK;
    }
    if (!settings->prompt_file && isatty(STDIN_FILENO))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "no prompt given: use -p TEXT or -f FILE, or pipe it in");
    PS_TRY(settings->prompt_file ? ps_file_read_text(settings->prompt_file, text, error)
                                 : ps_stream_read_text(stdin, "standard input", text, error));
    drop_returns_before_newlines(text);
    return PS_OK;
}

/* One phase's fields, under llama-server's names. */
static void add_phase(json_object *timings, const char *phase, size_t n_tokens, double seconds,
                      double rate)
{
    const struct {
        const char *suffix;
        json_object *value;
    } fields[] = {
        {"n", json_object_new_uint64(n_tokens)},
        {"ms", ps_json_new_real(seconds * 1e3)},
        {"per_token_ms", ps_json_new_real(rate > 0 ? 1e3 / rate : 0)},
        {"per_second", ps_json_new_real(rate)},
    };
    for (size_t i = 0; i < PS_COUNT(fields); i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_%s", phase, fields[i].suffix);
        json_object_object_add(timings, key, fields[i].value);
    }
}

static json_object *timings_json(const ps_turn *turn)
{
    json_object *timings = json_object_new_object();
    ps_json_set_integer(timings, "cache_n", (int64_t)turn->n_cached);
    add_phase(timings, "prompt", turn->n_prompt - turn->n_cached, turn->prompt_seconds,
              ps_turn_prompt_rate(turn));
    add_phase(timings, "predicted", turn->tokens.count, turn->decode_seconds,
              ps_turn_decode_rate(turn));
    ps_json_set_integer(timings, "draft_n", turn->n_drafted);
    ps_json_set_integer(timings, "draft_n_accepted", turn->n_drafts_accepted);
    return timings;
}

static json_object *id_json(const ps_turn_token *token)
{
    return json_object_new_int(token->token);
}

static json_object *logprob_json(const ps_turn_token *token)
{
    return ps_json_new_real(token->logprob);
}

static json_object *alternatives_json(const ps_turn_token *token)
{
    json_object *list = json_object_new_array();
    for (int32_t i = 0; i < token->n_top; i++) {
        json_object *entry = json_object_new_object();
        ps_json_set_integer(entry, "id", token->top[i].token);
        ps_json_set_real(entry, "logprob", token->top[i].logprob);
        json_object_array_add(list, entry);
    }
    return list;
}

typedef json_object *token_json(const ps_turn_token *token);

static json_object *append_each(json_object *list, const ps_turn_tokens *tokens,
                                token_json *convert)
{
    for (size_t i = 0; i < tokens->count; i++)
        json_object_array_add(list, convert(&tokens->items[i]));
    return list;
}

static json_object *reply_list(const ps_turn *turn, token_json *convert)
{
    return append_each(json_object_new_array(), &turn->tokens, convert);
}

/* Nothing predicts the first token, so its entry is null. */
static json_object *prompt_list(const ps_turn *turn, token_json *convert)
{
    json_object *list = json_object_new_array();
    json_object_array_add(list, NULL);
    return append_each(list, &turn->prompt_scores, convert);
}

static json_object *reply_json(const ps_turn *turn, const ps_settings *settings)
{
    json_object *prompt_ids = json_object_new_array();
    for (size_t i = 0; i < turn->n_prompt; i++)
        json_object_array_add(prompt_ids, json_object_new_int(turn->prompt[i]));
    const char *finish = turn->finish == PS_FINISH_STOP ? "stop" : "length";
    const char *route = turn->sampler.route == PS_ROUTE_REJECTION ? "rejection" : "select";

    json_object *object = json_object_new_object();
    json_object_object_add(object, "text",
                           json_object_new_string_len(turn->text.data, (int)turn->text.size));
    if (turn->reasoning.size)
        json_object_object_add(
            object, "reasoning",
            json_object_new_string_len(turn->reasoning.data, (int)turn->reasoning.size));
    json_object_object_add(object, "prompt_ids", prompt_ids);
    if (settings->prompt_logprobs)
        json_object_object_add(object, "prompt_logprobs", prompt_list(turn, logprob_json));
    if (settings->prompt_logprobs && settings->top_logprobs)
        json_object_object_add(object, "prompt_top_logprobs", prompt_list(turn, alternatives_json));
    json_object_object_add(object, "ids", reply_list(turn, id_json));
    json_object_object_add(object, "logprobs", reply_list(turn, logprob_json));
    if (settings->top_logprobs)
        json_object_object_add(object, "top_logprobs", reply_list(turn, alternatives_json));
    ps_json_set_string(object, "finish_reason", finish);
    json_object_object_add(object, "seed", json_object_new_uint64(turn->seed));
    ps_json_set_string(object, "sampler_route", route);
    ps_json_set_string(object, "sampler_route_reason", turn->sampler.reason);
    json_object_object_add(object, "timings", timings_json(turn));
    return object;
}

static ps_status answer(ps_engine *engine, const ps_settings *settings, const ps_buffer *text,
                        ps_error *error)
{
    json_object *messages;
    PS_TRY(ps_messages_start(engine, settings, &messages, error));
    const ps_turn_options options = {.is_chat = messages != NULL, .print = !settings->json};
    ps_turn turn = {0};
    ps_status status = ps_turn_encode(engine, messages, text, &turn, error);
    if (status == PS_OK)
        status = ps_turn_generate(engine, &options, &turn, error);
    if (status == PS_OK && settings->json)
        ps_output_print(reply_json(&turn, settings));
    else if (status == PS_OK)
        ps_turn_log_summary(&turn, engine, settings);
    ps_turn_free(&turn);
    json_object_put(messages);
    return status;
}

ps_status ps_cli_generate(const ps_settings *settings, ps_error *error)
{
    if (!settings->json && (settings->top_logprobs || settings->prompt_logprobs))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--%s needs --json",
                       settings->top_logprobs ? "top-logprobs" : "prompt-logprobs");
    ps_buffer text = {0};
    ps_engine *engine = NULL;
    ps_status status = read_prompt(settings, &text, error);
    ps_settings sized = *settings; /* no second prompt comes, which snapshots could serve */
    sized.state_cache_mib = (ps_optional_integer){.is_set = true, .value = 0};
    if (status == PS_OK)
        status = ps_engine_create(&sized, &engine, error);
    if (status == PS_OK)
        status = answer(engine, settings, &text, error);
    ps_engine_destroy(engine);
    ps_buffer_free(&text);
    return status;
}
