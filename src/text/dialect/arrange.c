/* Brings checked messages and tools to the form that a template expects. What a turn becomes never
 * depends on later replies, so a conversation's prompts share their prefix. */
#include "text/dialect/internal.h"

static const char *const role_names[] = {"system", "user", "assistant", "tool"};

/* The messages so far. The latest is a draft, so that the next turn can still join it. */
typedef struct {
    const ps_dialect *dialect;
    json_object *messages;
    ps_turn draft;
    ps_buffer text; /* the draft's */
    bool has_draft, draft_wants_company, user_has_spoken;
    bool failed;
} arranger;

/* The value once it is in the container, or NULL. */
static json_object *add(arranger *self, json_object *container, const char *key, json_object *value)
{
    if (ps_json_add(container, key, value))
        return value;
    self->failed = true;
    return NULL;
}

static void add_text(arranger *self, json_object *object, const char *key, ps_slice text)
{
    add(self, object, key, json_object_new_string_len(text.data, (int)text.size));
}

static void add_string(arranger *self, json_object *object, const char *key, const char *string)
{
    add_text(self, object, key, ps_slice_of(string));
}

/* Adds {"type": "function", "function": {"name": NAME}} to a list, and returns the outer object. */
static json_object *add_function(arranger *self, json_object *list, const char *name)
{
    json_object *item = add(self, list, NULL, json_object_new_object());
    add_string(self, item, "type", "function");
    add_string(self, add(self, item, "function", json_object_new_object()), "name", name);
    return item;
}

static void print_json(arranger *self, json_object *own_value, ps_buffer *text)
{
    json_object *variables = json_object_new_object();
    ps_error error;
    if (!ps_json_add(variables, "value", json_object_get(own_value)) ||
        ps_jinja_render(self->dialect->tojson, variables, variables, text, &error) != PS_OK)
        self->failed = true;
    json_object_put(variables);
}

/* ---- One message ---- */

static void add_id(arranger *self, json_object *object, const char *key, const char *id)
{
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    char short_id[PS_SHORT_ID_SIZE + 1] = {0};
    if (self->dialect->needs_short_ids &&
        (strlen(id) != PS_SHORT_ID_SIZE || strspn(id, digits) != PS_SHORT_ID_SIZE)) {
        uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
        for (; *id; id++)
            hash = (hash ^ (unsigned char)*id) * 0x100000001b3;
        for (size_t i = 0; i < PS_SHORT_ID_SIZE; i++, hash /= sizeof digits - 1)
            short_id[i] = digits[hash % (sizeof digits - 1)];
        id = short_id;
    }
    add_string(self, object, key, id);
}

static void add_block(arranger *self, json_object *blocks, const char *type, ps_slice text)
{
    json_object *block = add(self, blocks, NULL, json_object_new_object());
    add_string(self, block, "type", type);
    add_text(self, block, type, text);
}

static void add_reply_text(arranger *self, json_object *message, const ps_turn *turn)
{
    const ps_reasoning_form *form = self->dialect->reasoning;
    const ps_past_reasoning past = form ? form->past : PS_PAST_REASONING_CONTENT;
    if (past == PS_PAST_BLOCK && (turn->reasoning.size || !turn->text.size)) {
        json_object *blocks = add(self, message, "content", json_object_new_array());
        if (turn->reasoning.size)
            add_block(self, blocks, "thinking", turn->reasoning);
        add_block(self, blocks, "text", turn->text);
    } else if (past == PS_PAST_THINKING && turn->n_calls && turn->reasoning.size &&
               turn->text.size) {
        /* The template has one place for what comes before a call. */
        ps_buffer both = {0};
        ps_slice_append(&both, turn->reasoning);
        ps_buffer_append_text(&both, "\n\n");
        ps_slice_append(&both, turn->text);
        add_string(self, message, "content", "");
        add_text(self, message, "thinking", ps_slice_of_buffer(&both));
        self->failed |= both.failed;
        ps_buffer_free(&both);
    } else {
        add_text(self, message, "content", turn->text);
        if (turn->reasoning.size)
            add_text(self, message, past == PS_PAST_THINKING ? "thinking" : "reasoning_content",
                     turn->reasoning);
    }
}

/* A reply that kept its reasoning in its text comes back with its headers, and gpt-oss's template
 * refuses those. */
static ps_turn without_headers(const ps_reasoning_form *form, ps_turn turn)
{
    const ps_slice text = turn.text;
    const char *answer = memmem(text.data, text.size, form->answer_open, strlen(form->answer_open));
    const bool has_reasoning = ps_slice_starts_with(text, ps_slice_of(form->open));
    if (has_reasoning) {
        const char *end = memmem(text.data, text.size, form->close, strlen(form->close));
        turn.reasoning =
            ps_slice_cut(text, strlen(form->open), end ? (size_t)(end - text.data) : text.size);
        turn.text = ps_slice_of("");
    }
    if (answer)
        turn.text =
            ps_slice_cut(text, (size_t)(answer - text.data) + strlen(form->answer_open), text.size);
    return turn;
}

static void add_message(arranger *self, const ps_turn *turn)
{
    json_object *message = add(self, self->messages, NULL, json_object_new_object());
    add_string(self, message, "role", role_names[turn->role]);
    if (turn->role == PS_ROLE_ASSISTANT) {
        const ps_turn reply = ps_has_headers(self->dialect)
                                  ? without_headers(self->dialect->reasoning, *turn)
                                  : *turn;
        add_reply_text(self, message, &reply);
    } else {
        add_text(self, message, "content", turn->text);
    }
    if (turn->name)
        add_string(self, message, "name", turn->name);
    if (turn->role == PS_ROLE_TOOL)
        add_id(self, message, "tool_call_id", ps_or_empty(turn->call_id));
    json_object *calls =
        turn->n_calls ? add(self, message, "tool_calls", json_object_new_array()) : NULL;
    for (size_t i = 0; i < turn->n_calls; i++) {
        json_object *call = add_function(self, calls, turn->calls[i].name);
        add_id(self, call, "id", turn->calls[i].id);
        add(self, ps_json_get(call, "function"), "arguments",
            json_object_get(turn->calls[i].arguments));
    }
}

/* ---- The order of messages ---- */

static void finish_draft(arranger *self)
{
    if (!self->has_draft)
        return;
    ps_turn *turn = &self->draft;
    turn->text = ps_slice_of_buffer(&self->text);
    /* Templates that insist on alternating roles don't count calls and results. */
    const bool is_user = turn->role == PS_ROLE_USER;
    if (self->dialect->needs_alternation &&
        (is_user || (turn->role == PS_ROLE_ASSISTANT && !turn->n_calls))) {
        if (is_user == self->user_has_spoken)
            add_message(self, &(ps_turn){.role = is_user ? PS_ROLE_ASSISTANT : PS_ROLE_USER,
                                         .text = ps_slice_of(is_user ? "OK." : "")});
        self->user_has_spoken = is_user;
    }
    add_message(self, turn);
    ps_buffer_truncate(&self->text, 0);
    self->has_draft = false;
}

/* Makes the turn the draft. A guest, which has taken a role that isn't its own, shares a message
 * with its neighbours of that role, from which `gap` parts it. */
static void push_turn(arranger *self, const ps_turn *turn, bool is_guest, const char *gap)
{
    const bool joins = self->has_draft && self->draft.role == turn->role &&
                       turn->role != PS_ROLE_TOOL && !self->draft.n_calls &&
                       (is_guest || self->draft_wants_company || self->dialect->needs_alternation);
    if (!joins)
        finish_draft(self);
    else if (self->text.size)
        ps_buffer_append_text(&self->text, gap);
    const ps_slice reasoning =
        joins && !turn->reasoning.size ? self->draft.reasoning : turn->reasoning;
    self->draft = *turn;
    self->draft.reasoning = reasoning;
    self->has_draft = true;
    self->draft_wants_company = is_guest;
    ps_slice_append(&self->text, turn->text);
}

static void push_system(arranger *self, ps_slice text, bool is_leading)
{
    const bool has_role =
        is_leading ? self->dialect->has_system_role : self->dialect->has_later_system;
    const ps_turn turn = {.role = has_role ? PS_ROLE_SYSTEM : PS_ROLE_USER, .text = text};
    push_turn(self, &turn, is_leading || !has_role, "\n\n");
}

static void push_result(arranger *self, const ps_turn *turn)
{
    if (self->dialect->shows_results) {
        push_turn(self, turn, false, "");
        return;
    }
    const ps_turn opening = {.role = PS_ROLE_USER, .text = ps_slice_of("<tool_response>\n")};
    push_turn(self, &opening, true, "\n");
    ps_slice_append(&self->text, turn->text);
    ps_buffer_append_text(&self->text, "\n</tool_response>");
}

static void push_calls_as_text(arranger *self, const ps_turn *turn)
{
    const ps_call_form *form = self->dialect->calls;
    push_turn(self, turn, false, "\n\n");
    self->draft.n_calls = 0;
    ps_buffer_printf(&self->text, "%s%s", turn->text.size ? "\n" : "",
                     ps_or_empty(form->calls_open));
    for (size_t i = 0; i < turn->n_calls; i++) {
        ps_buffer_printf(&self->text, "%s%s%s%s", i ? ps_or_empty(form->between) : "", form->open,
                         turn->calls[i].name, form->name_end);
        print_json(self, turn->calls[i].arguments, &self->text);
        ps_buffer_append_text(&self->text, ps_or_empty(form->close));
    }
    ps_buffer_append_text(&self->text, ps_or_empty(form->calls_close));
}

/* The first of a turn's calls takes its text along. */
static void push_single_call(arranger *self, ps_turn *rest, ps_past_call *call)
{
    rest->calls = call;
    rest->n_calls = 1;
    push_turn(self, rest, false, "\n\n");
    rest->text = rest->reasoning = ps_slice_of("");
}

/* Gives each call a message of its own, followed by its result. Returns the last turn used. */
static const ps_turn *push_calls_singly(arranger *self, const ps_turn *turn, const ps_turn *end)
{
    ps_turn rest = *turn;
    for (size_t i = 0; i < turn->n_calls; i++)
        if (!turn->calls[i].is_answered)
            push_single_call(self, &rest, &turn->calls[i]);
    while (turn + 1 < end && turn[1].role == PS_ROLE_TOOL) {
        if ((++turn)->calls)
            push_single_call(self, &rest, turn->calls);
        push_result(self, turn);
    }
    return turn;
}

static void push_turns(arranger *self, const ps_turn *turn, const ps_turn *end)
{
    for (; turn < end; turn++)
        if (turn->role == PS_ROLE_SYSTEM)
            push_system(self, turn->text, false);
        else if (turn->role == PS_ROLE_TOOL)
            push_result(self, turn);
        else if (turn->n_calls && !self->dialect->shows_calls)
            push_calls_as_text(self, turn);
        else if (turn->n_calls > 1 && !self->dialect->shows_parallel_calls)
            turn = push_calls_singly(self, turn, end);
        else
            push_turn(self, turn, false, "\n\n");
}

/* ---- Tools ---- */

static void add_tool(arranger *self, json_object *tools, json_object *given)
{
    const bool is_whole = self->dialect->needs_whole_tools;
    json_object *function =
        ps_json_get(add_function(self, tools, ps_json_get_string(given, "name")), "function");
    json_object *description = ps_json_get(given, "description");
    json_object *parameters = ps_json_get(given, "parameters");
    if (description || is_whole)
        add(self, function, "description",
            description ? ps_json_copy(description) : json_object_new_string(""));
    if (parameters) {
        add(self, function, "parameters", ps_json_copy(parameters));
    } else if (is_whole) {
        json_object *none = add(self, function, "parameters", json_object_new_object());
        add_string(self, none, "type", "object");
        add(self, none, "properties", json_object_new_object());
    }
}

static void describe_tools(arranger *self, json_object *tools)
{
    const ps_call_form *form = self->dialect->calls;
    const ps_pair_form *pairs = form->pairs;
    ps_buffer *text = &self->text;
    push_system(self, ps_slice_of("You can call these functions:\n<tools>\n"), true);
    for (size_t i = 0; i < ps_json_length(tools); i++) {
        print_json(self, json_object_array_get_idx(tools, i), text);
        ps_buffer_append_text(text, "\n");
    }
    ps_buffer_printf(text, "</tools>\n\nTo call one, write its name and arguments like this:\n");
    ps_buffer_printf(text, "%s%sfunction_name%s", ps_or_empty(form->calls_open), form->open,
                     ps_or_empty(form->name_end));
    if (pairs)
        ps_buffer_printf(text, "%sargument_name%svalue%s", ps_or_empty(pairs->open),
                         pairs->string_open, pairs->string_close);
    else
        ps_buffer_append_text(text, "{\"argument_name\": \"value\"}");
    ps_buffer_printf(text, "%s%s\nThen wait for the result. If you need no function, just answer.",
                     ps_or_empty(form->close), ps_or_empty(form->calls_close));
}

ps_status ps_history_arrange(const ps_dialect *dialect, const ps_conversation *conversation,
                             ps_history *history, const char *suffix, json_object *variables,
                             ps_error *error)
{
    arranger self = {.dialect = dialect};
    self.messages = add(&self, variables, "messages", json_object_new_array());
    const ps_turn *turn = history->turns, *end = turn + history->n_turns;
    for (; turn < end && turn->role == PS_ROLE_SYSTEM; turn++)
        push_system(&self, turn->text, true);

    /* Also with tool_choice "none", which thus leaves the prompt's prefix as it was. */
    json_object_object_del(variables, "tools");
    if (ps_json_length(conversation->tools)) {
        json_object *tools = json_object_new_array();
        for (size_t i = 0; i < ps_json_length(conversation->tools); i++)
            add_tool(&self, tools, ps_tool_at(conversation, i));
        if (!dialect->lists_tools)
            describe_tools(&self, tools);
        if (dialect->lists_tools || dialect->shows_calls)
            add(&self, variables, "tools", tools);
        else
            json_object_put(tools);
    }

    push_turns(&self, turn, end);
    ps_buffer_append_text(&self.text, suffix);
    finish_draft(&self);
    self.failed |= self.text.failed;
    ps_buffer_free(&self.text);
    return self.failed ? PS_FAIL_MEMORY(error) : PS_OK;
}
