#include "server/transcript.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_edit.h"

enum { MAX_LOGGED_OMISSIONS = 8 };

static bool has_failed(const ps_transcript *transcript)
{
    return transcript->body.error->code != PS_OK;
}

static json_object *kept(ps_transcript *transcript, json_object *value)
{
    return ps_field_allocated(&transcript->body, ps_task_keep(&transcript->exchange->task, value));
}

void ps_transcript_put(ps_transcript *transcript, json_object *object, const char *key,
                       json_object *value)
{
    if (!ps_json_add(object, key, value))
        ps_field_allocated(&transcript->body, NULL);
}

/* Takes `value`. */
static void append(ps_transcript *transcript, json_object *array, json_object *value)
{
    ps_transcript_put(transcript, array, NULL, value);
}

static json_object *string_of(const ps_buffer *text)
{
    return text->failed ? NULL
                        : json_object_new_string_len(text->size ? text->data : "", (int)text->size);
}

ps_transcript ps_transcript_open(ps_exchange *exchange)
{
    ps_transcript transcript = {.exchange = exchange,
                                .body = ps_field_of_body(exchange->body, &exchange->fault.error)};
    exchange->task.conversation.messages = kept(&transcript, json_object_new_array());
    transcript.tool_names = kept(&transcript, json_object_new_object());
    transcript.tool_fields = kept(&transcript, json_object_new_array());
    return transcript;
}

static void end_message(ps_transcript *transcript)
{
    if (transcript->role && !has_failed(transcript)) {
        json_object *message = json_object_new_object();
        ps_transcript_put(transcript, message, "role", json_object_new_string(transcript->role));
        ps_transcript_put(transcript, message, "content", string_of(&transcript->text));
        if (transcript->reasoning.size || transcript->reasoning.failed)
            ps_transcript_put(transcript, message, "reasoning_content",
                              string_of(&transcript->reasoning));
        if (transcript->calls)
            ps_transcript_put(transcript, message, "tool_calls",
                              json_object_get(transcript->calls));
        if (transcript->call_id)
            ps_transcript_put(transcript, message, "tool_call_id",
                              json_object_new_string(transcript->call_id));
        append(transcript, transcript->exchange->task.conversation.messages, message);
    }
    json_object_put(transcript->calls);
    transcript->calls = NULL;
    transcript->role = transcript->call_id = NULL;
    ps_buffer_truncate(&transcript->text, 0);
    ps_buffer_truncate(&transcript->reasoning, 0);
}

static void log_omissions(const ps_transcript *transcript)
{
    ps_error line; /* which keeps a client's words to one line */
    ps_error_set(&line, PS_OK, "%s: left out of the prompt: %s%s", transcript->exchange->path,
                 transcript->omitted.size ? transcript->omitted.data : "",
                 transcript->n_omitted > MAX_LOGGED_OMISSIONS ? ", and more" : "");
    ps_log(transcript->exchange->service->settings, "%s", line.message);
}

ps_status ps_transcript_close(ps_transcript *transcript, const ps_field *source)
{
    end_message(transcript);
    if (!ps_json_length(transcript->exchange->task.conversation.messages))
        ps_field_fail(source, "must hold at least one message");
    if (transcript->n_omitted && !has_failed(transcript))
        log_omissions(transcript);
    ps_buffer_free(&transcript->text);
    ps_buffer_free(&transcript->reasoning);
    ps_buffer_free(&transcript->omitted);
    return transcript->body.error->code;
}

void ps_transcript_start(ps_transcript *transcript, const char *role)
{
    end_message(transcript);
    transcript->role = role;
}

void ps_transcript_continue(ps_transcript *transcript, const char *role)
{
    if (!transcript->role || strcmp(transcript->role, role) != 0)
        ps_transcript_start(transcript, role);
}

void ps_transcript_start_result(ps_transcript *transcript, const char *call_id)
{
    ps_transcript_start(transcript, "tool");
    transcript->call_id = call_id;
}

static void append_line(ps_buffer *lines, ps_text text)
{
    if (!text.size)
        return;
    if (lines->size)
        ps_buffer_append_text(lines, "\n");
    ps_buffer_append(lines, text.text, text.size);
}

void ps_transcript_add_text(ps_transcript *transcript, ps_text text)
{
    append_line(&transcript->text, text);
}

void ps_transcript_add_reasoning(ps_transcript *transcript, ps_text text)
{
    append_line(&transcript->reasoning, text);
}

void ps_transcript_omit(ps_transcript *transcript, const char *what, const char *type)
{
    if (++transcript->n_omitted <= MAX_LOGGED_OMISSIONS)
        ps_buffer_printf(&transcript->omitted, "%s%s %.48s", transcript->omitted.size ? ", " : "",
                         what, type);
}

void ps_transcript_add_placeholder(ps_transcript *transcript, const char *kind)
{
    ps_buffer_printf(&transcript->text, "%s[%s omitted: this model reads only text]",
                     transcript->text.size ? "\n" : "", kind);
    ps_transcript_omit(transcript, "content", kind);
}

/* A tool or a call. Takes `function`. */
static json_object *wrap_function(ps_transcript *transcript, json_object *function)
{
    json_object *wrapper = json_object_new_object();
    ps_transcript_put(transcript, wrapper, "type", json_object_new_string("function"));
    ps_transcript_put(transcript, wrapper, "function", function);
    return wrapper;
}

void ps_transcript_add_call(ps_transcript *transcript, const char *id, const char *name,
                            json_object *arguments)
{
    if (has_failed(transcript))
        return;
    json_object *function = json_object_new_object();
    ps_transcript_put(transcript, function, "name", json_object_new_string(name));
    ps_transcript_put(transcript, function, "arguments", json_object_get(arguments));
    json_object *call = wrap_function(transcript, function);
    ps_transcript_put(transcript, call, "id", json_object_new_string(id));
    if (!transcript->calls)
        transcript->calls = json_object_new_array();
    append(transcript, transcript->calls, call);
}

static json_object *name_of(const ps_field *field)
{
    ps_error named = {.code = PS_OK};
    ps_field copy = *field;
    copy.error = &named;
    ps_field_fail(&copy, "is named");
    return json_object_new_string_len(named.message, (int)strcspn(named.message, " "));
}

void ps_transcript_add_tool(ps_transcript *transcript, const ps_field *source, const char *name,
                            ps_text description, json_object *parameters)
{
    if (has_failed(transcript))
        return;
    if (ps_json_get(transcript->tool_names, name)) {
        ps_field_fail(source, "repeats the name of an earlier tool, \"%.64s\"", name);
        return;
    }
    ps_transcript_put(transcript, transcript->tool_names, name, json_object_new_boolean(true));
    append(transcript, transcript->tool_fields, name_of(source));

    json_object *function = json_object_new_object();
    ps_transcript_put(transcript, function, "name", json_object_new_string(name));
    if (description.size)
        ps_transcript_put(transcript, function, "description",
                          json_object_new_string_len(description.text, (int)description.size));
    if (parameters)
        ps_transcript_put(transcript, function, "parameters", json_object_get(parameters));
    ps_conversation *conversation = &transcript->exchange->task.conversation;
    if (!conversation->tools)
        conversation->tools = kept(transcript, json_object_new_array());
    append(transcript, conversation->tools, wrap_function(transcript, function));
}

void ps_transcript_choose_tools(ps_transcript *transcript, const ps_field *source,
                                ps_tool_choice choice, const char *name)
{
    if (has_failed(transcript))
        return;
    ps_conversation *conversation = &transcript->exchange->task.conversation;
    if (choice == PS_TOOLS_NAMED && !ps_json_get(transcript->tool_names, name))
        ps_field_fail(source, "names \"%.64s\", which is not a tool that the model can call", name);
    if (choice == PS_TOOLS_REQUIRED && !conversation->tools)
        ps_field_fail(source, "needs a tool that the model can call");
    conversation->tool_choice = choice;
    conversation->tool_name = name;
}

void ps_transcript_read_limit(ps_transcript *transcript, const char *key)
{
    int32_t *max_tokens = &transcript->exchange->task.request.max_tokens;
    const ps_field limit = ps_field_member(&transcript->body, key);
    if (ps_field_saturated(&limit, NULL, max_tokens) && *max_tokens < 0)
        ps_field_fail(&limit, "must not be negative");
    *max_tokens =
        PS_MIN(*max_tokens, ps_engine_context_size(transcript->exchange->service->engine));
}

json_object *ps_parse_object(const char *text, size_t size)
{
    json_object *value = NULL;
    ps_error error;
    if (!size || ps_json_parse(text, size, &value, &error) != PS_OK)
        return NULL;
    if (json_object_is_type(value, json_type_object))
        return value;
    json_object_put(value);
    return NULL;
}

/* Moves `text` past the prefix, if it has it. */
static bool skip(char **text, const char *prefix)
{
    const bool has_prefix = !strncmp(*text, prefix, strlen(prefix));
    *text += has_prefix ? strlen(prefix) : 0;
    return has_prefix;
}

void ps_rename_tool_fault(ps_error *error, json_object *tool_fields, const char *schema_key)
{
    ps_error original = *error;
    char *rest = original.message;
    if (!skip(&rest, "tools["))
        return;
    const size_t index = strtoul(rest, &rest, 10);
    if (index >= ps_json_length(tool_fields) || !skip(&rest, "].function."))
        return;
    const char *key = skip(&rest, "parameters") ? schema_key : "";
    ps_error_set(error, original.code, "%s.%s%s",
                 json_object_get_string(json_object_array_get_idx(tool_fields, index)), key, rest);
}

bool ps_block_is_cut(const ps_choice *choice, size_t index)
{
    return index + 1 == choice->n_blocks &&
           (choice->end == PS_END_LENGTH || choice->end == PS_END_STOP);
}
