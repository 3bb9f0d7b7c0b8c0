/* Finds what a template can do by rendering small conversations. */
#include <stdlib.h>

#include "text/dialect/internal.h"

#define MESSAGE(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define SYSTEM MESSAGE("system", "probe_system")
#define USER MESSAGE("user", "probe_question")
#define ASSISTANT MESSAGE("assistant", "probe_answer")
#define CALL(id, value)                                                                            \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" PS_PROBE_FUNCTION   \
    "\", \"arguments\": {\"" PS_PROBE_KEY "\": \"" value "\"}}}"
#define CALLS(calls) "{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [" calls "]}"
#define RESULT(id)                                                                                 \
    "{\"role\": \"tool\", \"tool_call_id\": \"" id "\", \"name\": \"" PS_PROBE_FUNCTION "\", "     \
    "\"content\": \"probe_result\"}"
#define EXCHANGE(id) USER "," CALLS(CALL(id, "probe_value")) "," RESULT(id)
#define TOOLS(members)                                                                             \
    "[{\"type\": \"function\", \"function\": {\"name\": \"" PS_PROBE_FUNCTION "\"" members "}}]"
#define WHOLE_TOOLS                                                                                \
    TOOLS(", \"description\": \"probe_purpose\", \"parameters\": {\"type\": \"object\", "          \
          "\"properties\": {\"" PS_PROBE_KEY                                                       \
          "\": {\"type\": \"string\", \"description\": \"\"}}}")

typedef struct {
    const ps_chat_template *chat;
    ps_buffer prompt;
    bool lacks_memory;
} prober;

/* The prompt, which lasts until the next one, or "" if the template refuses. */
static const char *render(prober *probe, const char *messages, const char *tools)
{
    ps_buffer_truncate(&probe->prompt, 0);
    char *text = ps_format("{\"messages\": [%s], \"tools\": %s}", messages, tools ? tools : "null");
    json_object *variables = NULL;
    ps_error error;
    if (!text || ps_json_parse(text, strlen(text), &variables, &error) != PS_OK ||
        ps_chat_template_render(probe->chat, variables, &probe->prompt, &error) == PS_ERROR_MEMORY)
        probe->lacks_memory = true;
    json_object_put(variables);
    free(text);
    return ps_or_empty(probe->prompt.data);
}

static void probe_roles(prober *probe, ps_dialect *dialect)
{
    /* A template that is made for tools may not render without any. */
    const char *tools = *render(probe, USER, NULL) ? NULL : WHOLE_TOOLS;
    /* Some templates show the system message only with a last user message, so it would move in
     * every turn and vanish after a tool's result. */
    dialect->has_system_role =
        strstr(render(probe, SYSTEM "," USER "," ASSISTANT, tools), "probe_system");
    const char *answer =
        strstr(render(probe, USER "," ASSISTANT "," SYSTEM "," USER, tools), "probe_answer");
    dialect->has_later_system = answer && strstr(answer, "probe_system");
    dialect->needs_alternation = !*render(probe, USER "," USER, tools);
}

static const ps_call_form *find_call_form(const char *prompt)
{
    for (const ps_call_form *form = ps_call_forms; form->name; form++)
        if (strstr(prompt, form->sign))
            return form;
    return NULL;
}

static void probe_tools(prober *probe, ps_dialect *dialect)
{
    const char *prompt = render(probe, EXCHANGE("probe0001"), WHOLE_TOOLS);
    const ps_call_form *form = find_call_form(prompt);
    const bool shows_calls = strstr(prompt, "probe_value");
    dialect->calls = ps_hermes_form;
    /* Calls can be written into the text only in a form whose arguments are JSON. */
    if (!form || (!shows_calls && form->pairs))
        return;
    dialect->calls = form;
    dialect->lists_tools = strstr(prompt, "probe_purpose");
    dialect->shows_calls = shows_calls;
    dialect->shows_results = strstr(prompt, "probe_result");
    dialect->needs_short_ids = !*render(probe, EXCHANGE("probe_longer_id"), WHOLE_TOOLS);
    dialect->needs_whole_tools = !*render(probe, USER, TOOLS(""));
    prompt =
        render(probe,
               USER "," CALLS(CALL("probe0001", "probe_value") "," CALL(
                   "probe0002", "probe_second")) "," RESULT("probe0001") "," RESULT("probe0002"),
               WHOLE_TOOLS);
    dialect->shows_parallel_calls = strstr(prompt, "probe_second");
}

static const ps_reasoning_form *find_reasoning_form(const ps_chat_template *chat)
{
    for (const ps_reasoning_form *form = ps_reasoning_forms; form->sign; form++)
        if (strstr(ps_chat_template_source(chat), form->sign) ||
            strstr(ps_chat_template_tool_source(chat), form->sign))
            return form;
    return NULL;
}

ps_status ps_dialect_create(const ps_chat_template *chat, const ps_tokenizer *tokenizer,
                            ps_dialect **dialect, ps_error *error)
{
    static const char tojson[] = "{{ value | tojson }}";
    *dialect = calloc(1, sizeof **dialect);
    if (!*dialect)
        return PS_FAIL_MEMORY(error);
    **dialect =
        (ps_dialect){.chat = chat, .tokenizer = tokenizer, .reasoning = find_reasoning_form(chat)};
    prober probe = {.chat = chat};
    probe_roles(&probe, *dialect);
    probe_tools(&probe, *dialect);
    ps_buffer_free(&probe.prompt);
    const ps_status status =
        probe.lacks_memory ? PS_FAIL_MEMORY(error)
                           : ps_jinja_create(tojson, strlen(tojson), &(*dialect)->tojson, error);
    if (status != PS_OK) {
        ps_dialect_destroy(*dialect);
        *dialect = NULL;
    }
    return status;
}

void ps_dialect_destroy(ps_dialect *dialect)
{
    if (dialect)
        ps_jinja_destroy(dialect->tojson);
    free(dialect);
}

ps_dialect_traits ps_dialect_describe(const ps_dialect *dialect)
{
    const bool is_native = dialect->lists_tools || dialect->shows_calls;
    const ps_edge *opening = dialect->calls->edges;
    const bool is_marked = !dialect->calls->is_unmarked && opening->from & PS_IN_TEXT;
    return (ps_dialect_traits){
        .name = is_native ? dialect->calls->name : "Hermes, added to the prompt",
        .has_tools = true,
        .has_parallel_calls = !dialect->calls->is_single,
        .has_system_role = dialect->has_system_role,
        .has_reasoning = dialect->reasoning,
        .has_channels = ps_has_headers(dialect),
        .reasoning_end = dialect->reasoning ? dialect->reasoning->forced_end : NULL,
        .call_token = is_marked ? ps_tokenizer_find(dialect->tokenizer, opening->marker) : -1,
    };
}
