/* Checks messages and tools in the shape of OpenAI's chat completions. */
#include <stdio.h>

#include "text/dialect/internal.h"

#define REFUSE(error, ...) PS_FAIL(error, PS_ERROR_ARGUMENT, __VA_ARGS__)

/* Puts "FIELD[INDEX]" before a message that continues the path, as in ".role must be ...". */
static ps_status at_item(ps_error *error, const char *field, size_t index)
{
    const ps_error inner = *error;
    if (inner.code != PS_ERROR_MEMORY)
        ps_error_set(error, inner.code, "%s[%zu]%s", field, index, inner.message);
    return inner.code;
}

static ps_slice slice_of_string(json_object *string)
{
    if (!string)
        return ps_slice_of("");
    return (ps_slice){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

/* A member that is a string or absent. `path` leads to `object`. */
static ps_status check_string(json_object *object, const char *path, const char *key,
                              ps_error *error)
{
    if (ps_json_get(object, key) && !ps_json_get_string(object, key))
        return REFUSE(error, "%s.%s must be a string", path, key);
    return PS_OK;
}

/* A tool or a call: {"type": "function", "function": {"name": ...}}. */
static ps_status check_function(json_object *item, ps_error *error)
{
    if (!json_object_is_type(item, json_type_object))
        return REFUSE(error, " must be an object");
    if (ps_json_get(item, "type") &&
        strcmp(ps_or_empty(ps_json_get_string(item, "type")), "function") != 0)
        return REFUSE(error, ".type must be \"function\"");
    json_object *function = ps_json_get(item, "function");
    if (!json_object_is_type(function, json_type_object))
        return REFUSE(error, ".function must be an object");
    if (!*ps_or_empty(ps_json_get_string(function, "name")))
        return REFUSE(error, ".function.name must be a string that isn't empty");
    return PS_OK;
}

/* ---- Messages ---- */

static ps_status read_role(json_object *message, ps_role *role, ps_error *error)
{
    static const struct {
        const char *name;
        ps_role role;
    } roles[] = {{"system", PS_ROLE_SYSTEM}, {"developer", PS_ROLE_SYSTEM},
                 {"user", PS_ROLE_USER},     {"assistant", PS_ROLE_ASSISTANT},
                 {"tool", PS_ROLE_TOOL},     {"function", PS_ROLE_TOOL}};
    const char *name = ps_or_empty(ps_json_get_string(message, "role"));
    for (size_t i = 0; i < PS_COUNT(roles); i++)
        if (!strcmp(name, roles[i].name)) {
            *role = roles[i].role;
            return PS_OK;
        }
    return REFUSE(error, ".role must be system, developer, user, assistant or tool");
}

static ps_status append_part(json_object *part, ps_buffer *text, ps_error *error)
{
    if (!json_object_is_type(part, json_type_string)) {
        const char *type = ps_json_get_string(part, "type");
        if (!type)
            return REFUSE(error, " must be an object with a type");
        if (strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
            return REFUSE(error, " has the type '%.40s', and this model takes only text", type);
        if (!ps_json_get_string(part, type))
            return REFUSE(error, ".%s must be a string", type);
        part = ps_json_get(part, type);
    }
    ps_slice_append(text, slice_of_string(part));
    return PS_OK;
}

static ps_status read_content(json_object *content, ps_arena *arena, ps_slice *text,
                              ps_error *error)
{
    if (!content || json_object_is_type(content, json_type_string)) {
        *text = slice_of_string(content);
        return PS_OK;
    }
    if (!json_object_is_type(content, json_type_array))
        return REFUSE(error, ".content must be a string or a list of parts");
    ps_buffer joined = {0};
    ps_status status = PS_OK;
    for (size_t i = 0; status == PS_OK && i < ps_json_length(content); i++) {
        ps_buffer_append_text(&joined, i ? "\n" : "");
        if (append_part(json_object_array_get_idx(content, i), &joined, error) != PS_OK)
            status = at_item(error, ".content", i);
    }
    *text = (ps_slice){ps_arena_copy(arena, ps_or_empty(joined.data), joined.size), joined.size};
    if (status == PS_OK && (joined.failed || !text->data))
        status = PS_FAIL_MEMORY(error);
    ps_buffer_free(&joined);
    return status;
}

ps_status ps_turn_read(json_object *message, ps_arena *arena, ps_turn *turn, ps_error *error)
{
    static const char *const strings[] = {"name", "tool_call_id", "reasoning_content", "reasoning"};
    if (!json_object_is_type(message, json_type_object))
        return REFUSE(error, " must be an object");
    PS_TRY(read_role(message, &turn->role, error));
    for (size_t i = 0; i < PS_COUNT(strings); i++)
        PS_TRY(check_string(message, "", strings[i], error));
    turn->name = ps_json_get_string(message, "name");
    turn->call_id = ps_json_get_string(message, "tool_call_id");
    turn->reasoning = slice_of_string(ps_json_get(message, "reasoning_content"));
    if (!turn->reasoning.size)
        turn->reasoning = slice_of_string(ps_json_get(message, "reasoning"));
    return read_content(ps_json_get(message, "content"), arena, &turn->text, error);
}

static ps_status read_arguments(json_object *given, json_object **arguments, ps_error *error)
{
    const bool is_text = json_object_is_type(given, json_type_string);
    if (is_text && json_object_get_string_len(given)) {
        const ps_slice text = slice_of_string(given);
        ps_error fault;
        if (ps_json_parse(text.data, text.size, arguments, &fault) != PS_OK)
            return fault.code == PS_ERROR_MEMORY
                       ? PS_FAIL_MEMORY(error)
                       : REFUSE(error, ".function.arguments holds %s", fault.message);
    } else {
        *arguments = given && !is_text ? ps_json_copy(given) : json_object_new_object();
        if (!*arguments)
            return PS_FAIL_MEMORY(error);
    }
    if (!json_object_is_type(*arguments, json_type_object))
        return REFUSE(error, ".function.arguments must be a JSON object");
    return PS_OK;
}

static ps_status read_call(json_object *item, ps_past_call *call, ps_error *error)
{
    PS_TRY(check_function(item, error));
    PS_TRY(check_string(item, "", "id", error));
    json_object *function = ps_json_get(item, "function");
    call->id = ps_or_empty(ps_json_get_string(item, "id"));
    call->name = ps_json_get_string(function, "name");
    return read_arguments(ps_json_get(function, "arguments"), &call->arguments, error);
}

static ps_status read_calls(json_object *calls, ps_history *history, ps_turn *turn, ps_error *error)
{
    if (calls && !json_object_is_type(calls, json_type_array))
        return REFUSE(error, ".tool_calls must be a list");
    const size_t n_calls = ps_json_length(calls);
    if (!n_calls)
        return PS_OK;
    if (turn->role != PS_ROLE_ASSISTANT)
        return REFUSE(error, ".tool_calls is only for the assistant's messages");
    turn->calls = ps_arena_alloc(&history->arena, n_calls, sizeof *turn->calls);
    if (!turn->calls)
        return PS_FAIL_MEMORY(error);
    turn->n_calls = n_calls;
    for (size_t i = 0; i < n_calls; i++) {
        ps_past_call *call = &turn->calls[i];
        if (read_call(json_object_array_get_idx(calls, i), call, error) != PS_OK)
            return at_item(error, ".tool_calls", i);
        if (*call->id)
            continue;
        char id[64];
        const int size = snprintf(id, sizeof id, "call_%td_%zu", turn - history->turns, i);
        call->id = ps_arena_copy(&history->arena, id, (size_t)size);
        if (!call->id)
            return PS_FAIL_MEMORY(error);
    }
    return PS_OK;
}

/* Links the results that follow `caller` to its calls: by id, or else in order. */
static ps_status link_results(ps_turn *caller, const ps_turn *end, ps_error *error)
{
    json_object *places = json_object_new_object();
    for (size_t i = caller->n_calls; i-- > 0;)
        if (!ps_json_add(places, caller->calls[i].id, json_object_new_uint64(i))) {
            json_object_put(places);
            return PS_FAIL_MEMORY(error);
        }
    size_t next = 0;
    for (ps_turn *result = caller + 1; result < end && result->role == PS_ROLE_TOOL; result++) {
        while (next < caller->n_calls && caller->calls[next].is_answered)
            next++;
        const json_object *place = ps_json_get(places, ps_or_empty(result->call_id));
        size_t index = place ? json_object_get_uint64(place) : next;
        if (place && caller->calls[index].is_answered)
            index = next;
        if (index == caller->n_calls)
            continue;
        result->calls = &caller->calls[index];
        result->calls->is_answered = true;
        result->call_id = result->calls->id;
        result->name = result->calls->name;
    }
    json_object_put(places);
    return PS_OK;
}

ps_status ps_history_read(json_object *messages, ps_history *history, ps_error *error)
{
    const size_t n_turns = ps_json_length(messages);
    if (!n_turns)
        return REFUSE(error, "messages must be a list of at least one message");
    history->turns = ps_arena_alloc(&history->arena, n_turns, sizeof *history->turns);
    if (!history->turns)
        return PS_FAIL_MEMORY(error);
    history->n_turns = n_turns;
    for (size_t i = 0; i < n_turns; i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        ps_turn *turn = &history->turns[i];
        if (ps_turn_read(message, &history->arena, turn, error) != PS_OK ||
            read_calls(ps_json_get(message, "tool_calls"), history, turn, error) != PS_OK)
            return at_item(error, "messages", i);
    }
    for (size_t i = 0; i < n_turns; i++)
        if (history->turns[i].n_calls)
            PS_TRY(link_results(&history->turns[i], history->turns + n_turns, error));
    return PS_OK;
}

void ps_history_free(ps_history *history)
{
    for (size_t i = 0; i < history->n_turns; i++)
        for (size_t j = 0; j < history->turns[i].n_calls; j++)
            json_object_put(history->turns[i].calls[j].arguments);
    ps_arena_free(&history->arena);
}

/* ---- Tools ---- */

json_object *ps_tool_at(const ps_conversation *conversation, size_t index)
{
    return ps_json_get(json_object_array_get_idx(conversation->tools, index), "function");
}

json_object *ps_tool_find(const ps_conversation *conversation, const char *name)
{
    for (size_t i = 0; i < ps_json_length(conversation->tools); i++) {
        json_object *function = ps_tool_at(conversation, i);
        if (!strcmp(name, ps_or_empty(ps_json_get_string(function, "name"))))
            return function;
    }
    return NULL;
}

static ps_status check_tool(const ps_conversation *conversation, size_t index, ps_error *error)
{
    PS_TRY(check_function(json_object_array_get_idx(conversation->tools, index), error));
    json_object *function = ps_tool_at(conversation, index);
    PS_TRY(check_string(function, ".function", "description", error));
    const ps_slice name = slice_of_string(ps_json_get(function, "name"));
    for (size_t i = 0; i < name.size; i++)
        if (i == PS_NAME_MAX_BYTES || !ps_is_name_byte(name.data[i]))
            return REFUSE(error,
                          ".function.name must have at most %d bytes, and no white space, "
                          "brackets, double quotes or backslashes",
                          PS_NAME_MAX_BYTES);
    json_object *parameters = ps_json_get(function, "parameters");
    if (parameters && !json_object_is_type(parameters, json_type_object))
        return REFUSE(error, ".function.parameters must be an object");
    if (ps_tool_find(conversation, name.data) != function)
        return REFUSE(error, ".function.name '%s' is that of an earlier tool", name.data);
    return PS_OK;
}

ps_status ps_tools_check(const ps_conversation *conversation, ps_error *error)
{
    enum { MAX_TOOLS = 2048 };
    const size_t n_tools = ps_json_length(conversation->tools);
    if (n_tools > MAX_TOOLS ||
        (conversation->tools && !json_object_is_type(conversation->tools, json_type_array)))
        return REFUSE(error, "tools must be a list of at most %d tools", MAX_TOOLS);
    for (size_t i = 0; i < n_tools; i++)
        if (check_tool(conversation, i, error) != PS_OK)
            return at_item(error, "tools", i);
    const char *name = ps_or_empty(conversation->tool_name);
    if (conversation->tool_choice == PS_TOOLS_NAMED && !ps_tool_find(conversation, name))
        return REFUSE(error, "tool_choice names '%.100s', which is not in tools", name);
    if (conversation->tool_choice == PS_TOOLS_REQUIRED && !n_tools)
        return REFUSE(error, "tool_choice requires a call, but there are no tools");
    return PS_OK;
}
