/* The replies, events and errors of the Messages API. */
#include <inttypes.h>
#include <stdio.h>

#include "server/anthropic/anthropic.h"
#include "server/json_writer.h"
#include "server/transcript.h"

/* Some clients drop a thinking block whose signature is empty. Nothing checks this one. */
#define SIGNATURE "unsigned"

enum { STATUS_OVERLOADED = 529 };

static const struct {
    const char *block, *delta, *member;
} names[] = {
    [PS_PIECE_TEXT] = {"text", "text_delta", "text"},
    [PS_PIECE_REASONING] = {"thinking", "thinking_delta", "thinking"},
    [PS_PIECE_CALL] = {"tool_use", "input_json_delta", "partial_json"},
};

static const ps_choice *choice_of(const ps_exchange *exchange)
{
    return &exchange->outcome->choices[0];
}

static bool is_cut_call(const ps_choice *choice, size_t index)
{
    return choice->blocks[index].kind == PS_PIECE_CALL && ps_block_is_cut(choice, index);
}

static void write_id(ps_buffer *out, const char *prefix, const char *id)
{
    char text[64];
    snprintf(text, sizeof text, "%s_%s", prefix, id);
    ps_write_string(out, "id", text);
}

/* ---- A message ---- */

static void write_block(ps_buffer *out, const char *key, const ps_block *block, bool is_whole)
{
    const size_t size = is_whole ? block->text.size : 0;
    ps_write_object(out, key);
    ps_write_string(out, "type", names[block->kind].block);
    if (block->kind == PS_PIECE_CALL) {
        write_id(out, "toolu", block->id);
        ps_write_string(out, "name", block->name);
        ps_write_raw(out, "input", size ? block->text.data : "{}");
    } else {
        ps_write_text(out, names[block->kind].member, block->text.data, size);
    }
    if (block->kind == PS_PIECE_REASONING)
        ps_write_string(out, "signature", is_whole ? SIGNATURE : "");
    ps_write_object_end(out);
}

static void write_usage(ps_buffer *out, const ps_outcome *outcome)
{
    ps_write_object(out, "usage");
    ps_write_integer(out, "input_tokens", outcome->n_prompt - outcome->n_cached);
    ps_write_integer(out, "cache_creation_input_tokens", 0);
    ps_write_integer(out, "cache_read_input_tokens", outcome->n_cached);
    ps_write_integer(out, "output_tokens", outcome->n_generated);
    ps_write_object(out, "output_tokens_details");
    ps_write_integer(out, "thinking_tokens", outcome->n_reasoning_tokens);
    ps_write_object_end(out);
    ps_write_object_end(out);
}

static const char *stop_reason(const ps_exchange *exchange)
{
    switch (choice_of(exchange)->end) {
    case PS_END_STOP:
        return "stop_sequence";
    case PS_END_CALLS:
        return "tool_use";
    case PS_END_LENGTH:
        return exchange->outcome->n_generated == exchange->task.request.max_tokens
                   ? "max_tokens"
                   : "model_context_window_exceeded";
    default:
        return "end_turn";
    }
}

static void write_stop(ps_exchange *exchange, bool has_ended)
{
    ps_buffer *out = &exchange->out;
    const ps_choice *choice = choice_of(exchange);
    ps_write_string(out, "stop_reason", has_ended ? stop_reason(exchange) : NULL);
    if (has_ended && choice->end == PS_END_STOP)
        ps_write_text(out, "stop_sequence", choice->stop.text, choice->stop.size);
    else
        ps_write_string(out, "stop_sequence", NULL);
}

static void write_message(ps_exchange *exchange, const char *key, bool is_whole)
{
    ps_buffer *out = &exchange->out;
    const ps_choice *choice = choice_of(exchange);
    ps_write_object(out, key);
    write_id(out, "msg", exchange->id);
    ps_write_string(out, "type", "message");
    ps_write_string(out, "role", "assistant");
    ps_write_string(out, "model", exchange->service->model_name);
    ps_write_array(out, "content");
    for (size_t i = 0; is_whole && i < choice->n_blocks; i++)
        write_block(out, NULL, &choice->blocks[i], !is_cut_call(choice, i));
    ps_write_array_end(out);
    write_stop(exchange, is_whole);
    write_usage(out, exchange->outcome);
    ps_write_object_end(out);
}

/* ---- A stream ---- */

/* It waits for the first token, if it can, because only then is the cached count known. */
static void start_once(ps_exchange *exchange)
{
    ps_anthropic_state *state = exchange->state;
    if (state->has_started)
        return;
    state->has_started = true;
    ps_write_frame(&exchange->out, "message_start");
    write_message(exchange, "message", false);
    ps_write_frame_end(&exchange->out);
}

static void start_block_frame(ps_exchange *exchange, const char *type)
{
    const ps_anthropic_state *state = exchange->state;
    ps_write_frame(&exchange->out, type);
    ps_write_integer(&exchange->out, "index", (int64_t)state->n_opened - 1);
}

static void write_delta(ps_exchange *exchange, const char *type, const char *member, ps_text text)
{
    ps_buffer *out = &exchange->out;
    start_block_frame(exchange, "content_block_delta");
    ps_write_object(out, "delta");
    ps_write_string(out, "type", type);
    ps_write_text(out, member, text.text, text.size);
    ps_write_object_end(out);
    ps_write_frame_end(out);
}

/* NULL before the first. */
static const ps_block *open_block(const ps_exchange *exchange)
{
    const ps_anthropic_state *state = exchange->state;
    return state->n_opened ? &choice_of(exchange)->blocks[state->n_opened - 1] : NULL;
}

static void extend_block(ps_exchange *exchange, ps_text text)
{
    const ps_block *block = open_block(exchange);
    if (block)
        write_delta(exchange, names[block->kind].delta, names[block->kind].member, text);
}

static void close_block(ps_exchange *exchange)
{
    const ps_block *block = open_block(exchange);
    if (!block)
        return;
    if (block->kind == PS_PIECE_REASONING)
        write_delta(exchange, "signature_delta", "signature",
                    (ps_text){SIGNATURE, sizeof SIGNATURE - 1});
    start_block_frame(exchange, "content_block_stop");
    ps_write_frame_end(&exchange->out);
}

static void update(ps_exchange *exchange, const ps_update *update)
{
    ps_anthropic_state *state = exchange->state;
    start_once(exchange);
    for (size_t i = 0; i < update->n_deltas; i++) {
        const ps_delta *delta = &update->deltas[i];
        if (delta->opens) {
            close_block(exchange);
            state->n_opened++;
            start_block_frame(exchange, "content_block_start");
            write_block(&exchange->out, "content_block", &choice_of(exchange)->blocks[delta->block],
                        false);
            ps_write_frame_end(&exchange->out);
        }
        if (delta->text.size && !is_cut_call(choice_of(exchange), delta->block))
            extend_block(exchange, delta->text);
    }
}

/* The SDKs hide pings from their callers, whose own timers an empty delta resets. */
static void keep_alive(ps_exchange *exchange)
{
    start_once(exchange);
    ps_write_frame(&exchange->out, "ping");
    ps_write_frame_end(&exchange->out);
    extend_block(exchange, (ps_text){"", 0});
}

static void end(ps_exchange *exchange)
{
    ps_buffer *out = &exchange->out;
    if (!exchange->task.stream) {
        write_message(exchange, NULL, true);
        return;
    }
    start_once(exchange);
    close_block(exchange);
    ps_write_frame(out, "message_delta");
    ps_write_object(out, "delta");
    write_stop(exchange, true);
    ps_write_object_end(out);
    write_usage(out, exchange->outcome);
    ps_write_frame_end(out);
    ps_write_frame(out, "message_stop");
    ps_write_frame_end(out);
}

/* ---- Errors ---- */

static const char *error_type(int status)
{
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return "request_too_large";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return status < 500 ? "invalid_request_error" : "api_error";
    }
}

static void write_error(ps_buffer *out, const ps_fault *fault)
{
    ps_write_object(out, "error");
    ps_write_string(out, "type", error_type(ps_fault_status(fault)));
    if (fault->error.code == PS_ERROR_CONTEXT) {
        /* Claude Code compacts its history when it reads these words. A reply needs one token. */
        char message[96];
        snprintf(message, sizeof message,
                 "prompt is too long: %" PRId64 " tokens > %" PRId64 " maximum", fault->n_prompt,
                 PS_MIN(fault->n_context, fault->n_prompt - 1));
        ps_write_string(out, "message", message);
    } else {
        ps_write_string(out, "message", fault->error.message);
    }
    ps_write_object_end(out);
}

static int refuse(ps_exchange *exchange)
{
    const ps_anthropic_state *state = exchange->state;
    if (state)
        ps_rename_tool_fault(&exchange->fault.error, state->tool_fields, "input_schema");
    ps_write_object(&exchange->out, NULL);
    ps_write_string(&exchange->out, "type", "error");
    write_error(&exchange->out, &exchange->fault);
    ps_write_object_end(&exchange->out);
    const int status = ps_fault_status(&exchange->fault);
    return status == 503 ? STATUS_OVERLOADED : status;
}

static void abort_stream(ps_exchange *exchange)
{
    ps_write_frame(&exchange->out, "error");
    write_error(&exchange->out, &exchange->fault);
    ps_write_frame_end(&exchange->out);
}

static ps_status count_tokens(ps_exchange *exchange)
{
    PS_TRY(ps_anthropic_read(exchange));
    PS_TRY(ps_task_prepare(&exchange->task, exchange->service, &exchange->fault.error));
    ps_write_object(&exchange->out, NULL);
    ps_write_integer(&exchange->out, "input_tokens", (int64_t)exchange->task.prompts[0].n_ids);
    ps_write_object_end(&exchange->out);
    return PS_OK;
}

const ps_route_entry ps_anthropic_routes[] = {
    {.path = "/v1/messages",
     .is_post = true,
     .state_size = sizeof(ps_anthropic_state),
     .read = ps_anthropic_read,
     .update = update,
     .keep_alive = keep_alive,
     .end = end,
     .refuse = refuse,
     .abort = abort_stream},
    {.path = "/v1/messages/count_tokens",
     .is_post = true,
     .state_size = sizeof(ps_anthropic_state),
     .read = count_tokens,
     .refuse = refuse},
    {0},
};
