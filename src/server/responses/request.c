#include <string.h>

#include "server/options.h"
#include "server/responses/responses.h"

static void read_part(ps_transcript *transcript, const ps_field *part)
{
    const char *type = ps_field_required_name(part, "type");
    if (!strcmp(type, "input_text") || !strcmp(type, "output_text") || !strcmp(type, "text"))
        ps_transcript_add_text(transcript, ps_field_required_text(part, "text"));
    else if (!strcmp(type, "refusal"))
        ps_transcript_add_text(transcript, ps_field_required_text(part, "refusal"));
    else if (!strncmp(type, "input_", strlen("input_")))
        ps_transcript_add_placeholder(transcript, type + strlen("input_"));
    else
        ps_transcript_add_placeholder(transcript, type);
}

/* Adds a string, or a list of parts, to the open message. */
static void read_content(ps_transcript *transcript, const ps_field *item, const char *key)
{
    const ps_field content = ps_field_member(item, key);
    ps_field_require(&content);
    if (ps_field_is(&content, json_type_string)) {
        ps_transcript_add_text(transcript, ps_field_required_text(item, key));
        return;
    }
    if (!ps_field_is(&content, json_type_array))
        ps_field_fail(&content, "must be a string or a list of parts");
    const size_t n_parts = ps_field_length(&content);
    for (size_t i = 0; i < n_parts; i++) {
        const ps_field part = ps_field_item(&content, i);
        read_part(transcript, &part);
    }
}

static void read_message(ps_transcript *transcript, const ps_field *item)
{
    enum { ASSISTANT };
    static const char *const roles[] = {"assistant", "user", "system", "developer", NULL};
    int role = ASSISTANT;
    ps_field_required_name(item, "role");
    ps_field_choice(item, "role", roles, &role);
    if (role == ASSISTANT)
        ps_transcript_continue(transcript, roles[role]);
    else
        ps_transcript_start(transcript, roles[role]);
    read_content(transcript, item, "content");
}

/* The reasoning itself, or else its summary. */
static void read_reasoning(ps_transcript *transcript, const ps_field *item)
{
    const ps_field content = ps_field_member(item, "content");
    const ps_field summary = ps_field_member(item, "summary");
    const ps_field *parts = ps_field_length(&content) ? &content : &summary;
    const size_t n_parts = ps_field_length(parts);
    for (size_t i = 0; i < n_parts; i++) {
        const ps_field part = ps_field_item(parts, i);
        ps_transcript_continue(transcript, "assistant");
        ps_transcript_add_reasoning(transcript, ps_field_required_text(&part, "text"));
    }
}

/* Takes the arguments. */
static void add_call(ps_transcript *transcript, const ps_field *item, json_object *arguments)
{
    const char *id = ps_field_required_name(item, "call_id");
    ps_transcript_continue(transcript, "assistant");
    ps_transcript_add_call(transcript, id, ps_responses_read_name(transcript, item), arguments);
    json_object_put(arguments);
}

static void read_function_call(ps_transcript *transcript, const ps_field *item)
{
    const ps_text text = ps_field_required_text(item, "arguments");
    const ps_field field = ps_field_member(item, "arguments");
    json_object *arguments = NULL;
    ps_error fault;
    if (!text.size)
        arguments = ps_field_allocated(item, json_object_new_object());
    else if (ps_json_parse(text.text, text.size, &arguments, &fault) == PS_ERROR_MEMORY)
        ps_field_allocated(item, NULL);
    if (!json_object_is_type(arguments, json_type_object))
        ps_field_fail(&field, "must hold a JSON object");
    add_call(transcript, item, arguments);
}

static void read_custom_call(ps_transcript *transcript, const ps_field *item)
{
    const ps_text input = ps_field_required_text(item, "input");
    json_object *arguments = json_object_new_object();
    ps_transcript_put(transcript, arguments, PS_CUSTOM_ARGUMENT,
                      json_object_new_string_len(input.text, (int)input.size));
    add_call(transcript, item, arguments);
}

static void read_output(ps_transcript *transcript, const ps_field *item)
{
    ps_transcript_start_result(transcript, ps_field_required_name(item, "call_id"));
    read_content(transcript, item, "output");
}

static void read_more_tools(ps_transcript *transcript, const ps_field *item)
{
    const ps_field tools = ps_field_member(item, "tools");
    ps_responses_read_tools(transcript, &tools);
}

static void refuse_reference(ps_transcript *transcript, const ps_field *item)
{
    (void)transcript;
    ps_field_fail(item, "refers to a stored item, but nothing is stored: send the item itself");
}

static void read_item(ps_transcript *transcript, const ps_field *item)
{
    static const struct {
        const char *type;
        void (*read)(ps_transcript *transcript, const ps_field *item);
    } readers[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_function_call},
        {"function_call_output", read_output},
        {"custom_tool_call", read_custom_call},
        {"custom_tool_call_output", read_output},
        {"additional_tools", read_more_tools},
        {"item_reference", refuse_reference},
    };
    const char *type = "message";
    ps_field_require(item);
    ps_field_string(item, "type", &type);
    for (size_t i = 0; i < PS_COUNT(readers); i++) {
        if (!strcmp(type, readers[i].type)) {
            readers[i].read(transcript, item);
            return;
        }
    }
    ps_transcript_omit(transcript, "item", type);
}

static void read_input(ps_transcript *transcript, const ps_field *input)
{
    ps_text instructions = {0};
    ps_field_text(&transcript->body, "instructions", &instructions);
    if (instructions.size) {
        ps_transcript_start(transcript, "system");
        ps_transcript_add_text(transcript, instructions);
    }
    ps_field_require(input);
    if (ps_field_is(input, json_type_string)) {
        ps_transcript_start(transcript, "user");
        read_content(transcript, &transcript->body, input->key);
        return;
    }
    if (!ps_field_is(input, json_type_array))
        ps_field_fail(input, "must be a string or a list of items");
    const size_t n_items = ps_field_length(input);
    for (size_t i = 0; i < n_items; i++) {
        const ps_field item = ps_field_item(input, i);
        read_item(transcript, &item);
    }
}

/* Ignoring any of these would answer another question than the one asked. */
static void refuse_unsupported(const ps_field *body)
{
    static const char *const stored[] = {"previous_response_id", "conversation", "prompt"};
    for (size_t i = 0; i < PS_COUNT(stored); i++) {
        const ps_field field = ps_field_member(body, stored[i]);
        if (field.value)
            ps_field_fail(&field, "is not supported, since nothing is stored: send the whole "
                                  "history in input");
    }
    const ps_field background = ps_field_member(body, "background");
    bool is_background = false;
    if (ps_field_boolean(&background, NULL, &is_background) && is_background)
        ps_field_fail(&background, "is not supported, since nothing is stored");
    const ps_field top_logprobs = ps_field_member(body, "top_logprobs");
    int32_t n_top = 0;
    if (ps_field_integer(&top_logprobs, NULL, 0, INT32_MAX, &n_top) && n_top)
        ps_field_fail(&top_logprobs, "is not supported here: use /v1/chat/completions");
}

static void read_options(ps_transcript *transcript)
{
    const ps_field *body = &transcript->body;
    ps_task *task = &transcript->exchange->task;
    ps_options_read(body, transcript->exchange->service, task);
    ps_transcript_read_limit(transcript, "max_output_tokens");
    const ps_field reasoning = ps_field_member(body, "reasoning");
    const ps_field effort = ps_field_member(&reasoning, "effort");
    ps_options_read_effort(&effort, task);
    const ps_field text = ps_field_member(body, "text");
    const ps_field format = ps_field_member(&text, "format");
    ps_options_read_format(&format, task);

    bool is_parallel = true;
    ps_field_boolean(body, "parallel_tool_calls", &is_parallel);
    task->conversation.one_call_at_most = !is_parallel;
    /* In this API a last message of the assistant's is history, not the start of the reply. */
    task->conversation.add_generation_prompt = PS_SWITCH_ON;
    task->conversation.continue_final_message = PS_SWITCH_OFF;
}

ps_status ps_responses_read(ps_exchange *exchange)
{
    ps_responses_state *state = exchange->state;
    ps_transcript transcript = ps_transcript_open(exchange);
    const ps_field *body = &transcript.body;
    refuse_unsupported(body);
    state->tool_fields = transcript.tool_fields;
    state->tools =
        ps_field_allocated(body, ps_task_keep(&exchange->task, json_object_new_object()));

    const ps_field tools = ps_field_member(body, "tools");
    const ps_field choice = ps_field_member(body, "tool_choice");
    const ps_field input = ps_field_member(body, "input");
    ps_responses_read_allowed_tools(&transcript, &choice);
    ps_responses_read_tools(&transcript, &tools);
    read_input(&transcript, &input);
    ps_responses_read_tool_choice(&transcript, &choice);
    read_options(&transcript);
    state->tools_text = tools.value ? ps_json_text(tools.value) : "[]";
    state->choice_text = choice.value ? ps_json_text(choice.value) : "\"auto\"";
    if (!*state->tools_text || !*state->choice_text)
        ps_field_allocated(body, NULL);
    return ps_transcript_close(&transcript, &input);
}
