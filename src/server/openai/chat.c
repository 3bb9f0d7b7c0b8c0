#include "server/openai/chat.h"

#include "server/openai/reply.h"
#include "server/options.h"

#define ID_PREFIX "chatcmpl-"
#define CHUNK "chat.completion.chunk"

/* ---- The request ---- */

static void read_switch(const ps_field *body, const char *key, ps_switch *value)
{
    bool is_on;
    if (ps_field_boolean(body, key, &is_on))
        *value = is_on ? PS_SWITCH_ON : PS_SWITCH_OFF;
}

static void read_tool_choice(const ps_field *choice, ps_conversation *conversation)
{
    static const char *const modes[] = {
        [PS_TOOLS_AUTO] = "auto", [PS_TOOLS_NONE] = "none", [PS_TOOLS_REQUIRED] = "required", NULL};
    static const char *const types[] = {"function", NULL};
    int index;
    if (!ps_field_is(choice, json_type_object)) {
        if (ps_field_choice(choice, NULL, modes, &index))
            conversation->tool_choice = (ps_tool_choice)index;
        return;
    }
    ps_field_choice(choice, "type", types, &index);
    const ps_field function = ps_field_member(choice, "function");
    const ps_field name = ps_field_member(&function, "name");
    if (ps_field_require(&name) && ps_field_string(&name, NULL, &conversation->tool_name))
        conversation->tool_choice = PS_TOOLS_NAMED;
}

static void read_conversation(const ps_field *body, ps_conversation *conversation)
{
    const ps_field messages = ps_field_member(body, "messages");
    ps_field_require(&messages);
    conversation->messages = messages.value;
    conversation->tools = ps_field_member(body, "tools").value;
    const ps_field tool_choice = ps_field_member(body, "tool_choice");
    read_tool_choice(&tool_choice, conversation);
    bool may_be_parallel;
    if (ps_field_boolean(body, "parallel_tool_calls", &may_be_parallel))
        conversation->one_call_at_most = !may_be_parallel;
    read_switch(body, "add_generation_prompt", &conversation->add_generation_prompt);
    read_switch(body, "continue_final_message", &conversation->continue_final_message);
}

static void read_reasoning(const ps_field *body, ps_task *task, ps_chat_state *state)
{
    static const char *const formats[] = {"none", "auto", "deepseek", NULL};
    const ps_field effort = ps_field_member(body, "reasoning_effort");
    ps_options_read_effort(&effort, task);
    int format;
    if (ps_field_choice(body, "reasoning_format", formats, &format))
        task->conversation.reasoning_stays_in_text = format == 0;
    bool is_included;
    if (ps_field_boolean(body, "include_reasoning", &is_included))
        state->hides_reasoning = !is_included;
}

static void read_logprobs(const ps_field *body, ps_task *task, ps_reply_extras *extras)
{
    ps_field_boolean(body, "logprobs", &extras->logprobs);
    const ps_field top = ps_field_member(body, "top_logprobs");
    if (ps_field_integer(&top, NULL, 0, PS_MAX_TOP_LOGPROBS, &task->request.n_top) &&
        task->request.n_top > 0 && !extras->logprobs)
        ps_field_fail(&top, "needs logprobs to be true");
}

ps_status ps_openai_chat_read(ps_exchange *exchange)
{
    static const ps_unsupported_field unsupported[] = {
        {"functions", "[]"}, {"modalities", "[\"text\"]"},    {"audio", NULL},
        {"documents", "[]"}, {"web_search_options", NULL},    {"add_special_tokens", "false"},
        {"echo", "false"},   {"skip_special_tokens", "true"}, {0},
    };
    ps_chat_state *state = exchange->state;
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    ps_field_refuse(&body, unsupported);
    read_conversation(&body, &exchange->task.conversation);
    read_reasoning(&body, &exchange->task, state);
    ps_completion_read_options(&body, exchange, &state->extras);
    read_logprobs(&body, &exchange->task, &state->extras);
    return body.error->code;
}

/* ---- Parts of both kinds of reply ---- */

/* Under llama-server's name and vLLM's. */
static void write_reasoning(ps_buffer *out, ps_text text)
{
    ps_write_text(out, "reasoning_content", text.text, text.size);
    ps_write_text(out, "reasoning", text.text, text.size);
}

/* Only a call's start has its id and name, since clients join all the strings of a stream. */
static void write_call(ps_buffer *out, const ps_block *call, bool is_start, ps_text arguments)
{
    if (is_start) {
        ps_write_raw(out, "id", "\"call_");
        ps_buffer_append_text(out, call->id);
        ps_buffer_append_text(out, "\"");
        ps_write_string(out, "type", "function");
    }
    ps_write_object(out, "function");
    if (is_start)
        ps_write_string(out, "name", call->name);
    ps_write_text(out, "arguments", arguments.text, arguments.size);
    ps_write_object_end(out);
}

static void write_token_details(ps_exchange *exchange, ps_token_run tokens)
{
    const ps_reply_extras *extras = &((const ps_chat_state *)exchange->state)->extras;
    ps_buffer *out = &exchange->out;
    if (extras->logprobs && (tokens.count > 0 || !exchange->task.stream)) {
        ps_write_object(out, "logprobs");
        ps_reply_write_scores(exchange, "content", tokens, extras);
        ps_write_object_end(out);
    } else {
        ps_write_raw(out, "logprobs", "null");
    }
    if (extras->token_ids)
        ps_reply_write_ids(out, "token_ids", tokens);
}

/* ---- A stream ---- */

typedef struct {
    int32_t choice;
    bool has_role;
    const ps_delta *delta; /* or NULL */
    ps_token_run tokens;
    ps_end end;
} chat_chunk;

static void write_delta(ps_buffer *out, const ps_block *block, const ps_delta *delta)
{
    if (block->kind == PS_PIECE_TEXT) {
        ps_write_text(out, "content", delta->text.text, delta->text.size);
    } else if (block->kind == PS_PIECE_REASONING) {
        write_reasoning(out, delta->text);
    } else {
        ps_write_array(out, "tool_calls");
        ps_write_object(out, NULL);
        ps_write_integer(out, "index", block->call_index);
        write_call(out, block, delta->opens, delta->text);
        ps_write_object_end(out);
        ps_write_array_end(out);
    }
}

static void write_chunk(ps_exchange *exchange, const chat_chunk *chunk)
{
    const ps_chat_state *state = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[chunk->choice];
    ps_buffer *out = &exchange->out;
    ps_write_frame(out, NULL);
    ps_reply_write_head(exchange, ID_PREFIX, CHUNK);
    ps_write_array(out, "choices");
    ps_write_object(out, NULL);
    ps_write_integer(out, "index", chunk->choice);
    ps_write_object(out, "delta");
    if (chunk->has_role)
        ps_write_string(out, "role", "assistant");
    if (chunk->delta)
        write_delta(out, &choice->blocks[chunk->delta->block], chunk->delta);
    ps_write_object_end(out);
    write_token_details(exchange, chunk->tokens);
    ps_reply_write_finish_reason(out, chunk->end);
    ps_write_object_end(out);
    ps_write_array_end(out);
    if (chunk->has_role && state->extras.token_ids)
        ps_reply_write_prompt_ids(out, "prompt_token_ids", exchange->task.prompts[0]);
    ps_reply_end_chunk(exchange, choice, chunk->end != PS_END_NONE, &state->extras);
}

/* The role shares the first token's chunk, since load generators time each chunk as a token. */
void ps_openai_chat_update(ps_exchange *exchange, const ps_update *update)
{
    const ps_chat_state *state = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[update->choice];
    const chat_chunk empty = {.choice = update->choice};
    chat_chunk next = {.choice = update->choice, .has_role = update->is_first};
    if (state->extras.logprobs || state->extras.token_ids) {
        /* OpenAI's SDK would count the tokens in a later choice's first chunk twice. */
        if (next.has_role)
            write_chunk(exchange, &next);
        next =
            (chat_chunk){.choice = update->choice, .tokens = ps_reply_new_tokens(choice, update)};
    }
    for (size_t i = 0; i < update->n_deltas; i++) {
        if (state->hides_reasoning &&
            choice->blocks[update->deltas[i].block].kind == PS_PIECE_REASONING)
            continue;
        next.delta = &update->deltas[i];
        write_chunk(exchange, &next);
        next = empty;
    }
    if (next.has_role || next.tokens.count > 0)
        write_chunk(exchange, &next);
    if (choice->end != PS_END_NONE)
        write_chunk(exchange, &(chat_chunk){.choice = update->choice, .end = choice->end});
}

/* ---- A whole reply ---- */

static void write_calls(ps_buffer *out, const ps_choice *choice)
{
    ps_write_array(out, "tool_calls");
    for (size_t i = 0; i < choice->n_blocks; i++) {
        const ps_block *block = &choice->blocks[i];
        if (block->kind != PS_PIECE_CALL)
            continue;
        ps_write_object(out, NULL);
        write_call(out, block, /*is_start=*/true, (ps_text){block->text.data, block->text.size});
        ps_write_object_end(out);
    }
    ps_write_array_end(out);
}

static void write_message(ps_buffer *out, const ps_choice *choice, const ps_chat_state *state)
{
    ps_buffer text = {0};
    ps_write_object(out, "message");
    ps_write_string(out, "role", "assistant");
    ps_reply_join_blocks(choice, PS_PIECE_TEXT, &text);
    if (text.size == 0 && choice->n_calls > 0)
        ps_write_raw(out, "content", "null");
    else
        ps_write_text(out, "content", text.data, text.size);

    ps_buffer_truncate(&text, 0);
    ps_reply_join_blocks(choice, PS_PIECE_REASONING, &text);
    if (text.size > 0 && !state->hides_reasoning)
        write_reasoning(out, (ps_text){text.data, text.size});
    if (choice->n_calls > 0)
        write_calls(out, choice);
    ps_write_object_end(out);
    ps_reply_free_scratch(out, &text);
}

void ps_openai_chat_end(ps_exchange *exchange)
{
    const ps_chat_state *state = exchange->state;
    if (exchange->task.stream) {
        ps_reply_end_stream(exchange, ID_PREFIX, CHUNK, &state->extras);
        return;
    }
    const ps_outcome *outcome = exchange->outcome;
    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_reply_write_head(exchange, ID_PREFIX, "chat.completion");
    ps_write_array(out, "choices");
    for (int32_t i = 0; i < outcome->n_choices; i++) {
        ps_write_object(out, NULL);
        ps_write_integer(out, "index", i);
        write_message(out, &outcome->choices[i], state);
        write_token_details(exchange, ps_reply_all_tokens(&outcome->choices[i]));
        ps_reply_write_finish_reason(out, outcome->choices[i].end);
        ps_write_object_end(out);
    }
    ps_write_array_end(out);
    if (state->extras.token_ids)
        ps_reply_write_prompt_ids(out, "prompt_token_ids", exchange->task.prompts[0]);
    ps_reply_write_usage(exchange);
    ps_reply_write_timings(out, &outcome->choices[0]);
    ps_write_object_end(out);
}
