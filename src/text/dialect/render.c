/* A conversation's prompt, and the place in a reply at which it ends. */
#include "text/dialect/internal.h"

/* Follows the text of a message that is to be continued. The space shows whether the template
 * trims it. */
#define CUT_MARK "PENSTOCK_CONTINUES_HERE"
static const char cut_mark[] = CUT_MARK " ";

static ps_slice trimmed(ps_slice text)
{
    while (text.size && ps_is_blank(text.data[text.size - 1]))
        text.size--;
    return text;
}

static bool ends_with(ps_slice text, const char *marker)
{
    text = trimmed(text);
    const size_t size = strlen(marker);
    return text.size >= size && !memcmp(text.data + text.size - size, marker, size);
}

static const char *find_last(ps_slice text, const char *word)
{
    const size_t size = strlen(word);
    for (size_t end = text.size; end >= size; end--)
        if (!memcmp(text.data + end - size, word, size))
            return text.data + end - size;
    return NULL;
}

/* ---- A last message that is continued ---- */

static json_object *last_message(const ps_conversation *conversation)
{
    const size_t n_messages = ps_json_length(conversation->messages);
    return n_messages ? json_object_array_get_idx(conversation->messages, n_messages - 1) : NULL;
}

static bool is_continued(const ps_conversation *conversation, const ps_turn *last)
{
    if (conversation->continue_final_message != PS_SWITCH_DEFAULT)
        return conversation->continue_final_message == PS_SWITCH_ON;
    return last->role == PS_ROLE_ASSISTANT &&
           conversation->add_generation_prompt == PS_SWITCH_DEFAULT &&
           !ps_json_length(ps_json_get(last_message(conversation), "tool_calls"));
}

/* The reasoning of a turn that ends in the middle of it. Its data is NULL for any other turn. */
static ps_slice open_reasoning(const ps_dialect *dialect, const ps_turn *turn)
{
    const ps_reasoning_form *form = dialect->reasoning;
    if (!form || turn->role != PS_ROLE_ASSISTANT)
        return (ps_slice){0};
    if (ps_slice_starts_with(turn->text, ps_slice_of(form->open)) &&
        !find_last(turn->text, form->close))
        return ps_slice_cut(turn->text, strlen(form->open), turn->text.size);
    return !turn->text.size && turn->reasoning.size ? turn->reasoning : (ps_slice){0};
}

bool ps_reply_find_start(const ps_dialect *dialect, const ps_conversation *conversation,
                         const ps_buffer *prompt, ps_reply_start *start)
{
    const ps_reasoning_form *form = dialect->reasoning;
    *start = PS_START_OPEN;
    if (form && ends_with(ps_slice_of_buffer(prompt), form->open))
        *start = PS_START_NEW_REASONING;
    else if (form && !form->has_headers && ends_with(ps_slice_of_buffer(prompt), form->close))
        *start = PS_START_AFTER_REASONING;
    if (*start != PS_START_OPEN)
        return true;
    ps_arena arena = {0};
    ps_turn last = {0};
    ps_error error;
    const ps_status status = ps_turn_read(last_message(conversation), &arena, &last, &error);
    if (status == PS_OK && is_continued(conversation, &last)) {
        if (open_reasoning(dialect, &last).data)
            *start = PS_START_IN_REASONING;
        else if (last.text.size)
            *start = PS_START_IN_TEXT;
    }
    ps_arena_free(&arena);
    return status != PS_ERROR_MEMORY;
}

static ps_status cut_at_mark(ps_buffer *prompt, ps_error *error)
{
    ps_slice text = ps_slice_of_buffer(prompt);
    const char *mark = find_last(text, CUT_MARK);
    if (!mark)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "continue_final_message: the chat template leaves the last message out");
    text.size = (size_t)(mark - text.data);
    ps_buffer_truncate(prompt, mark[strlen(CUT_MARK)] == ' ' ? text.size : trimmed(text).size);
    return PS_OK;
}

/* ---- Switches ---- */

/* Templates have one name or the other for the same switch. */
static const char *const thinking_switches[] = {"enable_thinking", "thinking"};

ps_switch ps_thinking_of(const ps_conversation *conversation)
{
    for (size_t i = 0; i < PS_COUNT(thinking_switches); i++) {
        const json_object *given =
            ps_json_get(conversation->template_variables, thinking_switches[i]);
        if (json_object_is_type(given, json_type_boolean))
            return json_object_get_boolean(given) ? PS_SWITCH_ON : PS_SWITCH_OFF;
    }
    if (conversation->thinking == PS_SWITCH_DEFAULT && conversation->effort)
        return PS_SWITCH_ON;
    return conversation->thinking;
}

static bool set_switches(const ps_conversation *conversation, json_object *variables)
{
    const ps_switch thinking = ps_thinking_of(conversation);
    for (size_t i = 0; i < PS_COUNT(thinking_switches); i++)
        if (thinking != PS_SWITCH_DEFAULT && !ps_json_get(variables, thinking_switches[i]) &&
            !ps_json_add(variables, thinking_switches[i],
                         json_object_new_boolean(thinking == PS_SWITCH_ON)))
            return false;
    /* A model that has only an effort can't stop reasoning altogether. */
    const char *effort = thinking == PS_SWITCH_OFF ? "low" : conversation->effort;
    return !effort || ps_json_get(variables, "reasoning_effort") ||
           ps_json_add(variables, "reasoning_effort", json_object_new_string(effort));
}

/* ---- The prompt ---- */

static ps_status run_template(const ps_dialect *dialect, const ps_conversation *conversation,
                              ps_history *history, bool opens_turn, const char *suffix,
                              ps_buffer *prompt, ps_error *error)
{
    json_object *given = conversation->template_variables;
    if (given && !json_object_is_type(given, json_type_object))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "chat_template_kwargs must be an object");
    json_object *variables = given ? ps_json_copy(given) : json_object_new_object();
    ps_status status =
        ps_json_add(variables, "add_generation_prompt", json_object_new_boolean(opens_turn)) &&
                set_switches(conversation, variables)
            ? ps_history_arrange(dialect, conversation, history, suffix, variables, error)
            : PS_FAIL_MEMORY(error);
    if (status == PS_OK)
        status = ps_chat_template_render(dialect->chat, variables, prompt, error);
    json_object_put(variables);
    return status;
}

static ps_status render_continued(const ps_dialect *dialect, const ps_conversation *conversation,
                                  ps_history *history, ps_buffer *prompt, ps_error *error)
{
    const ps_turn *last = &history->turns[history->n_turns - 1];
    if (conversation->add_generation_prompt == PS_SWITCH_ON)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "continue_final_message and add_generation_prompt can't both be true");
    if (last->n_calls)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "continue_final_message: the last message has tool_calls");
    const ps_slice reasoning = open_reasoning(dialect, last);
    if (last->role != PS_ROLE_ASSISTANT || (last->text.size && !reasoning.data)) {
        PS_TRY(run_template(dialect, conversation, history, false, cut_mark, prompt, error));
        return cut_at_mark(prompt, error);
    }
    ps_history earlier = {.turns = history->turns, .n_turns = history->n_turns - 1};
    PS_TRY(run_template(dialect, conversation, &earlier, true, "", prompt, error));
    if (!reasoning.data)
        return PS_OK;
    const bool is_open = ends_with(ps_slice_of_buffer(prompt), dialect->reasoning->open);
    ps_buffer_append_text(prompt, is_open ? "" : dialect->reasoning->open);
    ps_slice_append(prompt, reasoning);
    return PS_OK;
}

static ps_status render_history(const ps_dialect *dialect, const ps_conversation *conversation,
                                ps_history *history, ps_buffer *prompt, ps_error *error)
{
    if (is_continued(conversation, &history->turns[history->n_turns - 1]))
        return render_continued(dialect, conversation, history, prompt, error);
    const bool opens_turn = conversation->add_generation_prompt != PS_SWITCH_OFF;
    PS_TRY(run_template(dialect, conversation, history, opens_turn, "", prompt, error));
    /* Some templates open the reasoning whatever they are told. */
    const ps_reasoning_form *form = dialect->reasoning;
    if (form && ps_thinking_of(conversation) == PS_SWITCH_OFF &&
        ends_with(ps_slice_of_buffer(prompt), form->open))
        ps_buffer_printf(prompt, "\n%s\n\n", form->close);
    return PS_OK;
}

ps_status ps_conversation_render(const ps_dialect *dialect, const ps_conversation *conversation,
                                 ps_buffer *prompt, ps_error *error)
{
    ps_history history = {0};
    ps_buffer text = {0};
    ps_status status = ps_history_read(conversation->messages, &history, error);
    if (status == PS_OK)
        status = ps_tools_check(conversation, error);
    if (status == PS_OK)
        status = render_history(dialect, conversation, &history, &text, error);
    if (status == PS_OK)
        ps_slice_append(prompt, ps_slice_of_buffer(&text));
    if (status == PS_OK && (text.failed || prompt->failed))
        status = PS_FAIL_MEMORY(error);
    ps_buffer_free(&text);
    ps_history_free(&history);
    return status;
}
