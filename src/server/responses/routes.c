/* The replies, events and errors of the Responses API. */
#include <stdio.h>
#include <string.h>

#include "server/json_writer.h"
#include "server/openai_error.h"
#include "server/responses/responses.h"

typedef enum { ITEM_ADDED, ITEM_OPEN, ITEM_COMPLETED, ITEM_INCOMPLETE } item_stage;
typedef enum { IN_PROGRESS, COMPLETED, INCOMPLETE, FAILED } response_status;

static const struct {
    const char *type, *id_prefix;
    const char *part; /* NULL for a call */
    const char *member, *delta_event, *done_event;
} names[] = {
    [PS_ITEM_MESSAGE] = {"message", "msg", "output_text", "text", "response.output_text.delta",
                         "response.output_text.done"},
    [PS_ITEM_REASONING] = {"reasoning", "rs", "reasoning_text", "text",
                           "response.reasoning_text.delta", "response.reasoning_text.done"},
    [PS_ITEM_FUNCTION] = {"function_call", "fc", NULL, "arguments",
                          "response.function_call_arguments.delta",
                          "response.function_call_arguments.done"},
    [PS_ITEM_CUSTOM] = {"custom_tool_call", "ctc", NULL, "input",
                        "response.custom_tool_call_input.delta",
                        "response.custom_tool_call_input.done"},
};

/* ---- An item ---- */

static const ps_block *block_at(const ps_exchange *exchange, size_t index)
{
    return &exchange->outcome->choices[0].blocks[index];
}

static ps_response_item item_at(const ps_exchange *exchange, size_t index)
{
    const ps_responses_state *state = exchange->state;
    const ps_block *block = block_at(exchange, index);
    ps_response_item item = {.index = index};
    if (block->kind == PS_PIECE_CALL) {
        item.tool = ps_json_get(state->tools, block->name);
        const char *type = ps_json_get_string(item.tool, "type");
        item.kind = type && !strcmp(type, "custom") ? PS_ITEM_CUSTOM : PS_ITEM_FUNCTION;
    } else {
        item.kind = block->kind == PS_PIECE_TEXT ? PS_ITEM_MESSAGE : PS_ITEM_REASONING;
    }
    snprintf(item.id, sizeof item.id, "%s_%s_%zu", names[item.kind].id_prefix, exchange->id, index);
    return item;
}

/* Of a block that will grow no more. */
static item_stage final_stage(const ps_exchange *exchange, size_t index)
{
    const ps_choice *choice = &exchange->outcome->choices[0];
    const bool has_failed = index + 1 == choice->n_blocks && choice->end == PS_END_NONE;
    return has_failed || ps_block_is_cut(choice, index) ? ITEM_INCOMPLETE : ITEM_COMPLETED;
}

static bool is_call(const ps_response_item *item)
{
    return item->kind == PS_ITEM_FUNCTION || item->kind == PS_ITEM_CUSTOM;
}

/* A model that ignores the one argument gives the tool its JSON, and so hears what is wrong. */
static void write_custom_input(ps_buffer *out, const char *key, const ps_buffer *text)
{
    json_object *arguments = ps_parse_object(text->data, text->size);
    out->failed |= !arguments;
    json_object *input = ps_json_get(arguments, PS_CUSTOM_ARGUMENT);
    if (json_object_is_type(input, json_type_string))
        ps_write_text(out, key, json_object_get_string(input),
                      (size_t)json_object_get_string_len(input));
    else
        ps_write_text(out, key, text->data, text->size);
    json_object_put(arguments);
}

static void write_body(ps_exchange *exchange, const char *key, const ps_response_item *item,
                       item_stage stage)
{
    const ps_buffer *text = &block_at(exchange, item->index)->text;
    if (stage == ITEM_ADDED || (stage == ITEM_INCOMPLETE && is_call(item)) ||
        (stage == ITEM_OPEN && item->kind == PS_ITEM_CUSTOM))
        ps_write_string(&exchange->out, key, "");
    else if (item->kind == PS_ITEM_CUSTOM)
        write_custom_input(&exchange->out, key, text);
    else
        ps_write_text(&exchange->out, key, text->data, text->size);
}

static void write_part(ps_exchange *exchange, const char *key, const ps_response_item *item,
                       item_stage stage)
{
    ps_buffer *out = &exchange->out;
    ps_write_object(out, key);
    ps_write_string(out, "type", names[item->kind].part);
    write_body(exchange, "text", item, stage);
    if (item->kind == PS_ITEM_MESSAGE)
        ps_write_raw(out, "annotations", "[]");
    ps_write_object_end(out);
}

static void write_call(ps_exchange *exchange, const ps_response_item *item, item_stage stage)
{
    ps_buffer *out = &exchange->out;
    const ps_block *block = block_at(exchange, item->index);
    char call_id[sizeof "call_" + PS_CALL_ID_SIZE];
    snprintf(call_id, sizeof call_id, "call_%s", block->id);
    ps_write_string(out, "call_id", call_id);
    ps_write_string(out, "name", item->tool ? ps_json_get_string(item->tool, "name") : block->name);
    const char *space = ps_json_get_string(item->tool, "namespace");
    if (space)
        ps_write_string(out, "namespace", space);
    write_body(exchange, names[item->kind].member, item, stage);
}

static void write_item(ps_exchange *exchange, const char *key, const ps_response_item *item,
                       item_stage stage)
{
    static const char *const statuses[] = {"in_progress", "in_progress", "completed", "incomplete"};
    ps_buffer *out = &exchange->out;
    ps_write_object(out, key);
    ps_write_string(out, "type", names[item->kind].type);
    ps_write_string(out, "id", item->id);
    ps_write_string(out, "status", statuses[stage]);
    if (item->kind == PS_ITEM_MESSAGE)
        ps_write_string(out, "role", "assistant");
    if (item->kind == PS_ITEM_REASONING)
        ps_write_raw(out, "summary", "[]");
    if (!is_call(item)) {
        ps_write_array(out, "content");
        if (stage != ITEM_ADDED)
            write_part(exchange, NULL, item, stage);
        ps_write_array_end(out);
    } else {
        write_call(exchange, item, stage);
    }
    ps_write_object_end(out);
}

/* ---- A response ---- */

static void write_usage(ps_buffer *out, const ps_outcome *outcome)
{
    ps_write_object(out, "usage");
    ps_write_integer(out, "input_tokens", outcome->n_prompt);
    ps_write_object(out, "input_tokens_details");
    ps_write_integer(out, "cached_tokens", outcome->n_cached);
    ps_write_integer(out, "cache_write_tokens", 0);
    ps_write_object_end(out);
    ps_write_integer(out, "output_tokens", outcome->n_generated);
    ps_write_object(out, "output_tokens_details");
    ps_write_integer(out, "reasoning_tokens", outcome->n_reasoning_tokens);
    ps_write_object_end(out);
    ps_write_integer(out, "total_tokens", outcome->n_prompt + outcome->n_generated);
    ps_write_object_end(out);
}

/* Codex retries unless it knows the code. */
static void write_error(ps_buffer *out, const ps_fault *fault)
{
    const char *code = ps_fault_status(fault) < 500 ? "invalid_prompt" : "server_error";
    ps_write_object(out, "error");
    ps_write_string(out, "code",
                    fault->error.code == PS_ERROR_CONTEXT ? "context_length_exceeded" : code);
    ps_write_string(out, "message", fault->error.message);
    ps_write_object_end(out);
}

static void write_output(ps_exchange *exchange, response_status status)
{
    const ps_responses_state *state = exchange->state;
    const size_t n_items =
        exchange->task.stream ? state->n_opened : exchange->outcome->choices[0].n_blocks;
    ps_write_array(&exchange->out, "output");
    for (size_t i = 0; i < n_items; i++) {
        const ps_response_item item = item_at(exchange, i);
        const bool is_open = status == IN_PROGRESS && i + 1 == n_items;
        write_item(exchange, NULL, &item, is_open ? ITEM_OPEN : final_stage(exchange, i));
    }
    ps_write_array_end(&exchange->out);
}

static void write_response(ps_exchange *exchange, const char *key, response_status status)
{
    static const char *const statuses[] = {"in_progress", "completed", "incomplete", "failed"};
    const ps_responses_state *state = exchange->state;
    ps_buffer *out = &exchange->out;
    char id[sizeof "resp_" + sizeof exchange->id];
    snprintf(id, sizeof id, "resp_%s", exchange->id);
    ps_write_object(out, key);
    ps_write_string(out, "id", id);
    ps_write_string(out, "object", "response");
    ps_write_integer(out, "created_at", exchange->created);
    ps_write_string(out, "status", statuses[status]);
    ps_write_string(out, "model", exchange->service->model_name);
    write_output(exchange, status);
    ps_write_raw(out, "tools", state->tools_text);
    ps_write_raw(out, "tool_choice", state->choice_text);
    ps_write_boolean(out, "parallel_tool_calls", !exchange->task.conversation.one_call_at_most);
    ps_write_boolean(out, "store", false);
    ps_write_raw(out, "incomplete_details",
                 status == INCOMPLETE ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (status == FAILED)
        write_error(out, &exchange->fault);
    else
        ps_write_raw(out, "error", "null");
    if (status == COMPLETED || status == INCOMPLETE)
        write_usage(out, exchange->outcome);
    ps_write_object_end(out);
}

/* ---- A stream ---- */

static void start_event(ps_exchange *exchange, const char *type)
{
    ps_responses_state *state = exchange->state;
    ps_write_frame(&exchange->out, type);
    ps_write_integer(&exchange->out, "sequence_number", state->n_events++);
}

static void send_response(ps_exchange *exchange, const char *type, response_status status)
{
    start_event(exchange, type);
    write_response(exchange, "response", status);
    ps_write_frame_end(&exchange->out);
}

static void send_item(ps_exchange *exchange, const char *type, const ps_response_item *item,
                      item_stage stage)
{
    start_event(exchange, type);
    ps_write_integer(&exchange->out, "output_index", (int64_t)item->index);
    write_item(exchange, "item", item, stage);
    ps_write_frame_end(&exchange->out);
}

static void start_item_event(ps_exchange *exchange, const char *type, const ps_response_item *item)
{
    start_event(exchange, type);
    ps_write_string(&exchange->out, "item_id", item->id);
    ps_write_integer(&exchange->out, "output_index", (int64_t)item->index);
    if (!is_call(item))
        ps_write_raw(&exchange->out, "content_index", "0");
}

static void send_part(ps_exchange *exchange, const char *type, const ps_response_item *item,
                      item_stage stage)
{
    if (is_call(item))
        return;
    start_item_event(exchange, type, item);
    write_part(exchange, "part", item, stage);
    ps_write_frame_end(&exchange->out);
}

static void end_text_event(ps_buffer *out, const ps_response_item *item)
{
    if (item->kind == PS_ITEM_MESSAGE)
        ps_write_raw(out, "logprobs", "[]");
    ps_write_frame_end(out);
}

static void close_item(ps_exchange *exchange)
{
    const ps_responses_state *state = exchange->state;
    if (!state->n_opened)
        return;
    const ps_response_item *item = &state->open;
    const item_stage stage = final_stage(exchange, item->index);
    if (stage == ITEM_INCOMPLETE && is_call(item))
        return; /* Codex runs any call that is reported as done, whatever its status. */
    if (item->kind == PS_ITEM_CUSTOM) {
        start_item_event(exchange, names[item->kind].delta_event, item);
        write_body(exchange, "delta", item, stage);
        end_text_event(&exchange->out, item);
    }
    start_item_event(exchange, names[item->kind].done_event, item);
    write_body(exchange, names[item->kind].member, item, stage);
    end_text_event(&exchange->out, item);
    send_part(exchange, "response.content_part.done", item, stage);
    send_item(exchange, "response.output_item.done", item, stage);
}

static void update(ps_exchange *exchange, const ps_update *update)
{
    ps_responses_state *state = exchange->state;
    const ps_response_item *item = &state->open;
    for (size_t i = 0; i < update->n_deltas; i++) {
        const ps_delta *delta = &update->deltas[i];
        if (delta->opens) {
            close_item(exchange);
            state->open = item_at(exchange, state->n_opened++);
            send_item(exchange, "response.output_item.added", item, ITEM_ADDED);
            send_part(exchange, "response.content_part.added", item, ITEM_ADDED);
        }
        const bool is_cut_call =
            is_call(item) && ps_block_is_cut(&exchange->outcome->choices[0], item->index);
        if (!delta->text.size || item->kind == PS_ITEM_CUSTOM || is_cut_call)
            continue;
        start_item_event(exchange, names[item->kind].delta_event, item);
        ps_write_text(&exchange->out, "delta", delta->text.text, delta->text.size);
        end_text_event(&exchange->out, item);
    }
}

/* Codex's timer counts events, and not comments. */
static void keep_alive(ps_exchange *exchange)
{
    send_response(exchange, "response.in_progress", IN_PROGRESS);
}

static void begin(ps_exchange *exchange)
{
    send_response(exchange, "response.created", IN_PROGRESS);
    keep_alive(exchange);
}

static void end(ps_exchange *exchange)
{
    const bool is_cut = exchange->outcome->choices[0].end == PS_END_LENGTH;
    const response_status status = is_cut ? INCOMPLETE : COMPLETED;
    if (!exchange->task.stream) {
        write_response(exchange, NULL, status);
        return;
    }
    close_item(exchange);
    send_response(exchange, is_cut ? "response.incomplete" : "response.completed", status);
}

static void abort_stream(ps_exchange *exchange)
{
    send_response(exchange, "response.failed", FAILED);
}

/* Codex knows that it must compact its history only from an event, and not from a status. */
static int refuse(ps_exchange *exchange)
{
    const ps_responses_state *state = exchange->state;
    if (state)
        ps_rename_tool_fault(&exchange->fault.error, state->tool_fields, "parameters");
    if (!state || exchange->fault.error.code != PS_ERROR_CONTEXT || !exchange->task.stream)
        return ps_openai_refuse(exchange);
    send_response(exchange, "response.created", IN_PROGRESS);
    abort_stream(exchange);
    return 200;
}

const ps_route_entry ps_responses_routes[] = {
    {.path = "/v1/responses",
     .is_post = true,
     .state_size = sizeof(ps_responses_state),
     .read = ps_responses_read,
     .begin = begin,
     .update = update,
     .keep_alive = keep_alive,
     .end = end,
     .refuse = refuse,
     .abort = abort_stream},
    {0},
};
