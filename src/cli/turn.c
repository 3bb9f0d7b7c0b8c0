#include "cli/turn.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "cli/channels.h"
#include "cli/cli.h"
#include "engine/pooled.h"
#include "text/tokenizer/unicode.h"

/* ---- The prompt ---- */

static void add_message(json_object *messages, const char *role, const char *content, size_t size)
{
    json_object *message = json_object_new_object();
    json_object_object_add(message, "role", json_object_new_string(role));
    json_object_object_add(message, "content", json_object_new_string_len(content, (int)size));
    json_object_array_add(messages, message);
}

void ps_messages_add(json_object *messages, const char *role, const ps_buffer *content)
{
    add_message(messages, role, content->size ? content->data : "", content->size);
}

ps_status ps_messages_start(const ps_engine *engine, const ps_settings *settings,
                            json_object **messages, ps_error *error)
{
    const char *system = settings->system_prompt;
    *messages = NULL;
    PS_TRY(ps_engine_check_use(engine, PS_USE_GENERATE, error));
    if (settings->raw || !ps_engine_has_chat_template(engine)) {
        if (system)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "--system needs a chat template, but %s",
                           settings->raw ? "--raw skips it" : "the model has none");
        if (!settings->raw)
            ps_log(settings, "the model has no chat template, so it continues the text as it is");
        return PS_OK;
    }
    *messages = json_object_new_array();
    if (!*messages)
        return PS_FAIL_MEMORY(error);
    if (system)
        add_message(*messages, "system", system, strlen(system));
    return PS_OK;
}

ps_status ps_turn_encode(const ps_engine *engine, json_object *messages, const ps_buffer *text,
                         ps_turn *turn, ps_error *error)
{
    /* The tokenizer checks too, but its offset would count the template's text. */
    const size_t n_valid = ps_utf8_valid_size(ps_slice_of_buffer(text));
    if (n_valid < text->size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the prompt is not valid UTF-8 at byte %zu",
                       n_valid);
    if (!messages)
        return ps_engine_encode(engine, text->data, text->size, &turn->prompt, &turn->n_prompt,
                                error);
    ps_messages_add(messages, "user", text);
    if (text->size == 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the prompt is empty");
    return ps_engine_encode_chat(engine, ps_json_text(messages), &turn->prompt, &turn->n_prompt,
                                 error);
}

/* ---- The reply ---- */

static ps_status add_token(ps_turn_tokens *list, int32_t token, float logprob,
                           const ps_token_logprob *top, int32_t n_top, ps_error *error)
{
    if (!ps_array_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items))
        return PS_FAIL_MEMORY(error);
    ps_turn_token *item = &list->items[list->count++];
    *item = (ps_turn_token){.token = token, .logprob = logprob, .n_top = n_top};
    memcpy(item->top, top, n_top * sizeof *top);
    return PS_OK;
}

/* Where a reply's text goes. */
typedef struct {
    ps_turn *turn;
    bool print;
    ps_channel_reader *channels; /* or NULL */
    bool is_reasoning;           /* the latest piece was */
} outlet;

static void end_reasoning(outlet *out)
{
    if (out->print && out->is_reasoning)
        fputs("\n\n", stderr);
    out->is_reasoning = false;
}

static void take_piece(void *user, ps_piece_kind kind, const char *text, size_t size)
{
    outlet *out = user;
    if (kind != PS_PIECE_REASONING)
        end_reasoning(out);
    out->is_reasoning = kind == PS_PIECE_REASONING;
    ps_buffer_append(out->is_reasoning ? &out->turn->reasoning : &out->turn->text, text, size);
    if (out->print)
        fwrite(text, 1, size, out->is_reasoning ? stderr : stdout);
}

static ps_status take_event(const ps_event *event, outlet *out, ps_error *error)
{
    ps_turn *turn = out->turn;
    turn->n_cached = event->n_cached;
    turn->n_drafted = event->n_drafted;
    turn->n_drafts_accepted = event->n_drafts_accepted;
    turn->finish = event->finish;
    if (event->finish == PS_FINISH_ERROR)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s", event->error);
    for (int32_t i = 0; i < event->n_prompt_logprobs; i++) {
        const ps_prompt_logprob *score = &event->prompt_logprobs[i];
        PS_TRY(add_token(&turn->prompt_scores, score->token, score->logprob, score->top,
                         score->n_top, error));
    }
    if (event->token >= 0)
        PS_TRY(add_token(&turn->tokens, event->token, event->logprob, event->top, event->n_top,
                         error));
    if (!out->channels)
        take_piece(out, PS_PIECE_TEXT, event->text, event->text_size);
    else if (event->token >= 0 && !ps_channel_reader_push(out->channels, event->token))
        return PS_FAIL_MEMORY(error);
    return out->print ? ps_cli_flush(error) : PS_OK;
}

static ps_status take_events(ps_engine *engine, const ps_turn_options *options, outlet *out,
                             ps_error *error)
{
    ps_turn *turn = out->turn;
    const double start = ps_system_seconds();
    while (ps_engine_busy(engine) && !(options->interrupted && *options->interrupted)) {
        const ps_event *events;
        size_t n_events;
        PS_TRY(ps_engine_step(engine, &events, &n_events, error));
        if (n_events == 0)
            continue;
        const double elapsed = ps_system_seconds() - start;
        if (turn->tokens.count == 0)
            turn->prompt_seconds = elapsed;
        turn->decode_seconds = elapsed - turn->prompt_seconds;
        for (size_t i = 0; i < n_events; i++)
            PS_TRY(take_event(&events[i], out, error));
    }
    ps_buffer_append(&turn->text, "", 0);
    const bool is_whole = !out->channels || ps_channel_reader_push(out->channels, -1);
    return !is_whole || turn->text.failed || turn->reasoning.failed ? PS_FAIL_MEMORY(error) : PS_OK;
}

ps_status ps_turn_generate(ps_engine *engine, const ps_turn_options *options, ps_turn *turn,
                           ps_error *error)
{
    ps_request request = ps_engine_default_request(engine);
    request.prompt = turn->prompt;
    request.n_prompt = turn->n_prompt;
    request.starts_text = options->is_chat;
    turn->seed = request.sampling.seed;
    turn->sampler = ps_engine_route(engine, &request.sampling);

    ps_request_id id;
    PS_TRY(ps_engine_submit(engine, &request, &id, error));
    outlet out = {.turn = turn, .print = options->print};
    ps_status status =
        options->is_chat ? ps_channel_reader_create(engine, take_piece, &out, &out.channels, error)
                         : PS_OK;
    if (status == PS_OK)
        status = take_events(engine, options, &out, error);
    end_reasoning(&out);
    ps_channel_reader_destroy(out.channels);
    ps_engine_cancel(engine, id);
    if (options->print)
        putchar('\n');
    return status == PS_OK ? ps_cli_flush(error) : status;
}

void ps_turn_free(ps_turn *turn)
{
    free(turn->prompt);
    free(turn->prompt_scores.items);
    free(turn->tokens.items);
    ps_buffer_free(&turn->text);
    ps_buffer_free(&turn->reasoning);
    *turn = (ps_turn){0};
}

/* ---- Speed ---- */

double ps_turn_prompt_rate(const ps_turn *turn)
{
    const size_t n_computed = turn->n_prompt - turn->n_cached;
    return turn->prompt_seconds > 0 ? (double)n_computed / turn->prompt_seconds : 0;
}

double ps_turn_decode_rate(const ps_turn *turn)
{
    return turn->decode_seconds > 0 ? (double)(turn->tokens.count - 1) / turn->decode_seconds : 0;
}

static const char *ending(const ps_turn *turn, const ps_engine *engine)
{
    if (turn->finish == PS_FINISH_NONE)
        return "; interrupted";
    if (turn->finish == PS_FINISH_STOP)
        return "";
    const bool is_full =
        turn->n_prompt + turn->tokens.count == (size_t)ps_engine_context_size(engine);
    return is_full ? "; the context is full" : "; at the token limit";
}

void ps_turn_log_summary(const ps_turn *turn, const ps_engine *engine, const ps_settings *settings)
{
    char drafts[64] = "";
    if (turn->n_drafted > 0)
        snprintf(drafts, sizeof drafts, ", %d of %d drafts accepted", turn->n_drafts_accepted,
                 turn->n_drafted);
    if (turn->finish == PS_FINISH_NONE && turn->tokens.count == 0)
        ps_log(settings, "[interrupted]");
    else
        ps_log(
            settings,
            "[prompt: %zu tokens, %zu cached, %.1f tokens/s; reply: %zu tokens, %.1f tokens/s%s%s]",
            turn->n_prompt, turn->n_cached, ps_turn_prompt_rate(turn), turn->tokens.count,
            ps_turn_decode_rate(turn), drafts, ending(turn, engine));
}
