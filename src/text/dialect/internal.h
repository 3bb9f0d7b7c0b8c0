/* What the parts of a dialect share. */
#ifndef PS_TEXT_DIALECT_INTERNAL_H
#define PS_TEXT_DIALECT_INTERNAL_H

#include "base/json_edit.h"
#include "text/dialect.h"
#include "text/dialect/forms.h"
#include "text/jinja/jinja.h"
#include "text/tokenizer/unicode.h"

enum { PS_NAME_MAX_BYTES = 256, PS_SHORT_ID_SIZE = 9 };

struct ps_dialect {
    const ps_chat_template *chat;
    const ps_tokenizer *tokenizer;
    const ps_call_form *calls;
    const ps_reasoning_form *reasoning; /* or NULL */
    ps_jinja *tojson;                   /* prints `value` as templates do */

    /* What the template does itself. The rest is done to the messages. */
    bool lists_tools, shows_calls, shows_results, shows_parallel_calls;
    bool has_system_role, has_later_system;
    /* What it insists on. */
    bool needs_alternation, needs_short_ids, needs_whole_tools;
};

static inline bool ps_has_headers(const ps_dialect *dialect)
{
    return dialect->reasoning && dialect->reasoning->has_headers;
}

static inline bool ps_is_blank(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Whether a function's name may hold the byte: all but those that end a name in some form. */
static inline bool ps_is_name_byte(char byte)
{
    return (unsigned char)byte > ' ' && !strchr("<>[]{}()\"\\", byte);
}

/* ---- A checked conversation (messages.c) ---- */

typedef enum { PS_ROLE_SYSTEM, PS_ROLE_USER, PS_ROLE_ASSISTANT, PS_ROLE_TOOL } ps_role;

typedef struct {
    const char *id, *name;
    json_object *arguments; /* an object, which the history owns */
    bool is_answered;
} ps_past_call;

typedef struct {
    ps_role role;
    ps_slice text, reasoning;
    const char *name, *call_id; /* or NULL */
    ps_past_call *calls;        /* an assistant's, or the one that a result answers */
    size_t n_calls;
} ps_turn;

/* Starts as {0}, and borrows text from the conversation. */
typedef struct {
    ps_turn *turns;
    size_t n_turns;
    ps_arena arena;
} ps_history;

/* The caller frees the history, whatever the result. */
ps_status ps_history_read(json_object *messages, ps_history *history, ps_error *error);
void ps_history_free(ps_history *history);
/* Reads one message, without its calls. */
ps_status ps_turn_read(json_object *message, ps_arena *arena, ps_turn *turn, ps_error *error);

ps_status ps_tools_check(const ps_conversation *conversation, ps_error *error);
/* The "function" of the tool at `index`, or of the tool called `name`, or NULL. */
json_object *ps_tool_at(const ps_conversation *conversation, size_t index);
json_object *ps_tool_find(const ps_conversation *conversation, const char *name);

static inline bool ps_calls_are_allowed(const ps_conversation *conversation)
{
    return ps_json_length(conversation->tools) && conversation->tool_choice != PS_TOOLS_NONE;
}

static inline bool ps_calls_are_forced(const ps_conversation *conversation)
{
    return conversation->tool_choice == PS_TOOLS_REQUIRED ||
           conversation->tool_choice == PS_TOOLS_NAMED;
}

/* ---- The template's variables (arrange.c) ---- */

/* Sets "messages" and "tools". `suffix` is added to the text of the last turn. */
ps_status ps_history_arrange(const ps_dialect *dialect, const ps_conversation *conversation,
                             ps_history *history, const char *suffix, json_object *variables,
                             ps_error *error);

/* ---- Where a reply starts (render.c) ---- */

typedef enum {
    PS_START_OPEN,          /* at the start of a turn */
    PS_START_NEW_REASONING, /* after the marker that opens it */
    PS_START_IN_REASONING,
    PS_START_AFTER_REASONING,
    PS_START_IN_TEXT,
} ps_reply_start;

/* The switch that holds, from the template's variables, `thinking` and `effort`. */
ps_switch ps_thinking_of(const ps_conversation *conversation);
/* False without memory. */
bool ps_reply_find_start(const ps_dialect *dialect, const ps_conversation *conversation,
                         const ps_buffer *prompt, ps_reply_start *start);

#endif
