/* The model knows only functions, in one flat list. */
#include <stdio.h>
#include <string.h>

#include "server/responses/responses.h"

/* A namespace's name is copied for each of its tools. */
enum { MAX_NAMESPACE_BYTES = 256 };

static const char custom_parameters[] =
    "{\"type\": \"object\", \"properties\": {\"" PS_CUSTOM_ARGUMENT "\": {\"type\": \"string\", "
    "\"description\": \"The tool's whole input, as free text\"}}, "
    "\"required\": [\"" PS_CUSTOM_ARGUMENT "\"]}";

typedef struct {
    const char *name;    /* "" outside any */
    ps_text description; /* until a tool's has taken it in */
} tool_namespace;

static const char *flat_name(ps_transcript *transcript, const char *space, const char *name)
{
    if (!*space)
        return name;
    const char *separator = space[strlen(space) - 1] == '_' ? "" : "__";
    const size_t size = strlen(space) + strlen(separator) + strlen(name) + 1;
    char *flat = ps_arena_alloc(&transcript->exchange->task.memory, size, 1);
    if (!ps_field_allocated(&transcript->body, flat))
        return "";
    snprintf(flat, size, "%s%s%s", space, separator, name);
    return flat;
}

const char *ps_responses_read_name(ps_transcript *transcript, const ps_field *call)
{
    const char *space = "";
    ps_field_string(call, "namespace", &space);
    return flat_name(transcript, space, ps_field_required_name(call, "name"));
}

static void append_paragraph(ps_buffer *description, ps_text text)
{
    if (description->size && text.size)
        ps_buffer_append_text(description, "\n\n");
    if (text.size)
        ps_buffer_append(description, text.text, text.size);
}

static void describe_format(const ps_field *tool, ps_buffer *description)
{
    const ps_field format = ps_field_member(tool, "format");
    if (!format.value || strcmp(ps_field_required_name(&format, "type"), "grammar") != 0)
        return;
    ps_buffer_printf(description,
                     "%sThe input must follow this %s grammar:", description->size ? "\n\n" : "",
                     ps_field_required_name(&format, "syntax"));
    append_paragraph(description, ps_field_required_text(&format, "definition"));
}

static void remember(ps_transcript *transcript, const char *flat, const char *type,
                     const char *space, const char *name)
{
    const ps_responses_state *state = transcript->exchange->state;
    json_object *origin = json_object_new_object();
    ps_transcript_put(transcript, origin, "type", json_object_new_string(type));
    ps_transcript_put(transcript, origin, "name", json_object_new_string(name));
    if (*space)
        ps_transcript_put(transcript, origin, "namespace", json_object_new_string(space));
    ps_transcript_put(transcript, state->tools, flat, origin);
}

/* Whether `tool_choice` has a list of allowed tools that lacks this one. */
static bool is_excluded(const ps_transcript *transcript, const char *flat)
{
    const ps_responses_state *state = transcript->exchange->state;
    return state->allowed && !ps_json_get(state->allowed, flat);
}

static void read_callable(ps_transcript *transcript, const ps_field *tool, const char *type,
                          tool_namespace *space)
{
    const char *name = ps_field_required_name(tool, "name");
    const char *flat = flat_name(transcript, space->name, name);
    if (is_excluded(transcript, flat))
        return;
    ps_buffer description = {0};
    ps_text own = {0};
    ps_field_text(tool, "description", &own);
    append_paragraph(&description, space->description);
    append_paragraph(&description, own);
    space->description.size = 0;

    json_object *parameters;
    if (!strcmp(type, "custom")) {
        describe_format(tool, &description);
        parameters = ps_parse_object(custom_parameters, strlen(custom_parameters));
        ps_field_allocated(tool, parameters);
    } else {
        parameters = json_object_get(ps_field_object(tool, "parameters"));
    }
    if (description.failed)
        ps_field_allocated(tool, NULL);
    ps_transcript_add_tool(transcript, tool, flat, (ps_text){description.data, description.size},
                           parameters);
    remember(transcript, flat, type, space->name, name);
    json_object_put(parameters);
    ps_buffer_free(&description);
}

static void read_list(ps_transcript *transcript, const ps_field *tools, tool_namespace *space);

static void read_namespace(ps_transcript *transcript, const ps_field *tool)
{
    tool_namespace space = {.name = ps_field_required_name(tool, "name")};
    if (strlen(space.name) > MAX_NAMESPACE_BYTES)
        ps_field_fail(tool, "must have a name of at most %d bytes", MAX_NAMESPACE_BYTES);
    ps_field_text(tool, "description", &space.description);
    const ps_field tools = ps_field_member(tool, "tools");
    ps_field_require(&tools);
    read_list(transcript, &tools, &space);
}

static void read_list(ps_transcript *transcript, const ps_field *tools, tool_namespace *space)
{
    const size_t n_tools = ps_field_length(tools);
    for (size_t i = 0; i < n_tools; i++) {
        const ps_field tool = ps_field_item(tools, i);
        const char *type = ps_field_required_name(&tool, "type");
        if (!strcmp(type, "function") || !strcmp(type, "custom"))
            read_callable(transcript, &tool, type, space);
        else if (strcmp(type, "namespace") != 0)
            ps_transcript_omit(transcript, "tool", type);
        else if (*space->name)
            ps_field_fail(&tool, "must not be a namespace within a namespace");
        else
            read_namespace(transcript, &tool);
    }
}

void ps_responses_read_tools(ps_transcript *transcript, const ps_field *tools)
{
    read_list(transcript, tools, &(tool_namespace){.name = ""});
}

void ps_responses_read_allowed_tools(ps_transcript *transcript, const ps_field *choice)
{
    const char *type = ps_json_get_string(choice->value, "type");
    if (!type || strcmp(type, "allowed_tools") != 0)
        return;
    ps_responses_state *state = transcript->exchange->state;
    state->allowed = ps_task_keep(&transcript->exchange->task, json_object_new_object());
    ps_field_allocated(choice, state->allowed);
    const ps_field tools = ps_field_member(choice, "tools");
    ps_field_require(&tools);
    const size_t n_tools = ps_field_length(&tools);
    for (size_t i = 0; i < n_tools; i++) {
        const ps_field tool = ps_field_item(&tools, i);
        if (ps_field_member(&tool, "name").value) /* hosted tools have none */
            ps_transcript_put(transcript, state->allowed, ps_responses_read_name(transcript, &tool),
                              json_object_new_boolean(true));
    }
}

void ps_responses_read_tool_choice(ps_transcript *transcript, const ps_field *choice)
{
    static const char *const modes[] = {
        [PS_TOOLS_AUTO] = "auto", [PS_TOOLS_NONE] = "none", [PS_TOOLS_REQUIRED] = "required", NULL};
    static const char *const types[] = {"allowed_tools", "function", "custom", NULL};
    enum { ALLOWED_TOOLS };
    int mode = PS_TOOLS_AUTO, type = ALLOWED_TOOLS;
    const char *name = NULL;
    if (ps_field_is(choice, json_type_object)) {
        ps_field_required_name(choice, "type");
        ps_field_choice(choice, "type", types, &type);
        if (type == ALLOWED_TOOLS)
            ps_field_choice(choice, "mode", modes, &mode);
        else
            name = ps_responses_read_name(transcript, choice);
    } else {
        ps_field_choice(choice, NULL, modes, &mode);
    }
    ps_transcript_choose_tools(transcript, choice, name ? PS_TOOLS_NAMED : (ps_tool_choice)mode,
                               name);
}
