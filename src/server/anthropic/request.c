#include <string.h>

#include "server/anthropic/anthropic.h"
#include "server/options.h"
#include "server/transcript.h"

typedef void block_reader(ps_transcript *transcript, const ps_field *block, const char *type);

/* Claude Code opens its system prompt with a line whose values change from one request to the next.
 * With it, no prompt would start like an earlier one. */
static ps_text without_billing_header(ps_text text)
{
    static const char header[] = "x-anthropic-billing-header:";
    if (text.size < strlen(header) || memcmp(text.text, header, strlen(header)) != 0)
        return text;
    const char *newline = memchr(text.text, '\n', text.size);
    const size_t line_size = newline ? (size_t)(newline + 1 - text.text) : text.size;
    return (ps_text){text.text + line_size, text.size - line_size};
}

static void add_text(ps_transcript *transcript, ps_text text)
{
    const bool is_system = transcript->role && !strcmp(transcript->role, "system");
    ps_transcript_add_text(transcript, is_system ? without_billing_header(text) : text);
}

static void read_blocks(ps_transcript *transcript, const ps_field *blocks, block_reader *read)
{
    const size_t n_blocks = ps_field_length(blocks);
    for (size_t i = 0; i < n_blocks; i++) {
        const ps_field block = ps_field_item(blocks, i);
        read(transcript, &block, ps_field_required_name(&block, "type"));
    }
}

/* Adds a string, or a list of blocks, to the open message. */
static void read_content(ps_transcript *transcript, const ps_field *content, block_reader *read)
{
    ps_text text;
    if (ps_field_is(content, json_type_array))
        read_blocks(transcript, content, read);
    else if (content->value && !ps_field_is(content, json_type_string))
        ps_field_fail(content, "must be a string or a list of blocks");
    else if (ps_field_text(content, NULL, &text))
        add_text(transcript, text);
}

static void add_optional_text(ps_transcript *transcript, const ps_field *block, const char *key)
{
    ps_text text;
    if (ps_field_text(block, key, &text))
        ps_transcript_add_text(transcript, text);
}

static block_reader read_plain_block;

static void read_document(ps_transcript *transcript, const ps_field *block)
{
    add_optional_text(transcript, block, "title");
    add_optional_text(transcript, block, "context");
    const ps_field source = ps_field_member(block, "source");
    ps_field_require(&source);
    const ps_field content = ps_field_member(&source, "content");
    const char *type = ps_field_required_name(&source, "type");
    if (!strcmp(type, "text"))
        ps_transcript_add_text(transcript, ps_field_required_text(&source, "data"));
    else if (!strcmp(type, "content"))
        read_content(transcript, &content, read_plain_block);
    else
        ps_transcript_add_placeholder(transcript, "document");
}

/* A block that means the same in any message, and in a tool's result. */
static void read_plain_block(ps_transcript *transcript, const ps_field *block, const char *type)
{
    if (!strcmp(type, "text")) {
        add_text(transcript, ps_field_required_text(block, "text"));
    } else if (!strcmp(type, "document")) {
        read_document(transcript, block);
    } else if (!strcmp(type, "search_result")) {
        const ps_field content = ps_field_member(block, "content");
        add_optional_text(transcript, block, "title");
        add_optional_text(transcript, block, "source");
        read_content(transcript, &content, read_plain_block);
    } else if (!strcmp(type, "tool_reference")) {
        ps_transcript_add_text(transcript, ps_field_required_text(block, "tool_name"));
    } else if (!strcmp(type, "tool_use") || !strcmp(type, "thinking")) {
        ps_field_fail(block, "is a %s block, which belongs in an assistant's message", type);
    } else if (!strcmp(type, "tool_result")) {
        ps_field_fail(block, "is a tool_result block, which belongs in a user's message");
    } else {
        ps_transcript_add_placeholder(transcript, type);
    }
}

static void read_assistant_block(ps_transcript *transcript, const ps_field *block, const char *type)
{
    if (!strcmp(type, "thinking")) {
        ps_transcript_add_reasoning(transcript, ps_field_required_text(block, "thinking"));
    } else if (!strcmp(type, "redacted_thinking")) {
        ps_transcript_omit(transcript, "content", type);
    } else if (!strcmp(type, "tool_use")) {
        const char *id = ps_field_required_name(block, "id");
        const char *name = ps_field_required_name(block, "name");
        const ps_field input = ps_field_member(block, "input");
        ps_field_require(&input);
        ps_transcript_add_call(transcript, id, name, ps_field_object(block, "input"));
    } else {
        read_plain_block(transcript, block, type);
    }
}

static void read_if_result(ps_transcript *transcript, const ps_field *block, const char *type)
{
    if (strcmp(type, "tool_result") != 0)
        return;
    ps_transcript_start_result(transcript, ps_field_required_name(block, "tool_use_id"));
    bool is_error = false;
    ps_field_boolean(block, "is_error", &is_error);
    if (is_error)
        ps_transcript_add_text(transcript, (ps_text){"Error:", strlen("Error:")});
    const ps_field content = ps_field_member(block, "content");
    read_content(transcript, &content, read_plain_block);
}

static void read_unless_result(ps_transcript *transcript, const ps_field *block, const char *type)
{
    if (!strcmp(type, "tool_result"))
        return;
    ps_transcript_continue(transcript, "user");
    read_plain_block(transcript, block, type);
}

/* Neighbours with one role are one turn. */
static void read_message(ps_transcript *transcript, const ps_field *message)
{
    enum { USER, ASSISTANT, SYSTEM };
    static const char *const roles[] = {"user", "assistant", "system", NULL};
    int role = USER;
    ps_field_require(message);
    ps_field_required_name(message, "role");
    ps_field_choice(message, "role", roles, &role);
    const ps_field content = ps_field_member(message, "content");
    ps_field_require(&content);
    if (role == USER && ps_json_length(content.value)) {
        /* Templates want results straight after their calls. */
        read_blocks(transcript, &content, read_if_result);
        read_blocks(transcript, &content, read_unless_result);
        return;
    }
    ps_transcript_continue(transcript, roles[role]);
    read_content(transcript, &content, role == ASSISTANT ? read_assistant_block : read_plain_block);
}

static void read_tool(ps_transcript *transcript, const ps_field *tool)
{
    const char *type = "custom";
    ps_field_require(tool);
    ps_field_string(tool, "type", &type);
    if (strcmp(type, "custom") != 0) {
        ps_transcript_omit(transcript, "tool", type);
        return;
    }
    const char *name = ps_field_required_name(tool, "name");
    ps_text description = {0};
    ps_field_text(tool, "description", &description);
    ps_transcript_add_tool(transcript, tool, name, description,
                           ps_field_object(tool, "input_schema"));
}

static void read_tools(ps_transcript *transcript)
{
    const ps_field tools = ps_field_member(&transcript->body, "tools");
    const size_t n_tools = ps_field_length(&tools);
    for (size_t i = 0; i < n_tools; i++) {
        const ps_field tool = ps_field_item(&tools, i);
        read_tool(transcript, &tool);
    }

    static const char *const types[] = {[PS_TOOLS_AUTO] = "auto",
                                        [PS_TOOLS_NONE] = "none",
                                        [PS_TOOLS_REQUIRED] = "any",
                                        [PS_TOOLS_NAMED] = "tool",
                                        NULL};
    const ps_field choice = ps_field_member(&transcript->body, "tool_choice");
    if (!choice.value)
        return;
    int type = PS_TOOLS_AUTO;
    ps_field_required_name(&choice, "type");
    ps_field_choice(&choice, "type", types, &type);
    ps_field_boolean(&choice, "disable_parallel_tool_use",
                     &transcript->exchange->task.conversation.one_call_at_most);
    ps_transcript_choose_tools(transcript, &choice, (ps_tool_choice)type,
                               type == PS_TOOLS_NAMED ? ps_field_required_name(&choice, "name")
                                                      : NULL);
}

static void read_thinking(const ps_field *thinking, ps_task *task)
{
    enum { DISABLED };
    static const char *const types[] = {"disabled", "enabled", "adaptive", "between_tools", NULL};
    if (!thinking->value)
        return;
    int type = DISABLED;
    ps_field_required_name(thinking, "type");
    ps_field_choice(thinking, "type", types, &type);
    task->conversation.thinking = type == DISABLED ? PS_SWITCH_OFF : PS_SWITCH_ON;
    ps_field_integer(thinking, "budget_tokens", 0, INT32_MAX, &task->thinking_budget);
}

static void read_options(ps_transcript *transcript)
{
    const ps_field *body = &transcript->body;
    ps_task *task = &transcript->exchange->task;
    ps_options_read(body, transcript->exchange->service, task);
    ps_transcript_read_limit(transcript, "max_tokens");
    const ps_field stops = ps_field_member(body, "stop_sequences");
    ps_options_read_stops(&stops, task);

    const ps_field config = ps_field_member(body, "output_config");
    const ps_field effort = ps_field_member(&config, "effort");
    ps_options_read_effort(&effort, task);
    const ps_field format = ps_field_member(&config, "format");
    const ps_field older_format = ps_field_member(body, "output_format");
    ps_options_read_format(format.value ? &format : &older_format, task);

    const ps_field thinking = ps_field_member(body, "thinking");
    read_thinking(&thinking, task);
}

ps_status ps_anthropic_read(ps_exchange *exchange)
{
    ps_anthropic_state *state = exchange->state;
    ps_transcript transcript = ps_transcript_open(exchange);
    state->tool_fields = transcript.tool_fields;
    const ps_field system = ps_field_member(&transcript.body, "system");
    ps_transcript_start(&transcript, "system");
    read_content(&transcript, &system, read_plain_block);
    if (!transcript.text.size && !transcript.text.failed)
        transcript.role = NULL; /* so that the template's own system prompt applies */

    const ps_field messages = ps_field_member(&transcript.body, "messages");
    ps_field_require(&messages);
    const size_t n_messages = ps_field_length(&messages);
    if (!n_messages)
        ps_field_fail(&messages, "must hold at least one message");
    for (size_t i = 0; i < n_messages; i++) {
        const ps_field message = ps_field_item(&messages, i);
        read_message(&transcript, &message);
    }
    read_tools(&transcript);
    read_options(&transcript);
    return ps_transcript_close(&transcript, &messages);
}
