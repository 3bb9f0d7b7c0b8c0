/* A model's way of chatting: what its template expects of messages, and how its replies mark
 * reasoning and tool calls. */
#ifndef PS_TEXT_DIALECT_H
#define PS_TEXT_DIALECT_H

#include "text/chat.h"
#include "text/tokenizer.h"

/* Immutable: any number of threads may share one. */
typedef struct ps_dialect ps_dialect;

/* Borrows both. */
ps_status ps_dialect_create(const ps_chat_template *chat, const ps_tokenizer *tokenizer,
                            ps_dialect **dialect, ps_error *error);
void ps_dialect_destroy(ps_dialect *dialect);

typedef struct {
    const char *name; /* of the tool calls' form, for the log */
    bool has_tools, has_parallel_calls, has_system_role, has_reasoning;
    bool has_channels; /* its replies' text makes no sense without their special tokens */
    /* What closes the reasoning and opens the answer, or NULL. */
    const char *reasoning_end;
    /* The token that starts calls, or -1. Banning it keeps a model to PS_TOOLS_NONE, where what
     * looks like a call would only be text. */
    int32_t call_token;
} ps_dialect_traits;

ps_dialect_traits ps_dialect_describe(const ps_dialect *dialect);

/* ---- Messages in ---- */

typedef enum { PS_SWITCH_DEFAULT, PS_SWITCH_OFF, PS_SWITCH_ON } ps_switch;
typedef enum { PS_TOOLS_AUTO, PS_TOOLS_NONE, PS_TOOLS_REQUIRED, PS_TOOLS_NAMED } ps_tool_choice;

/* All zero but for the messages is a plain chat. */
typedef struct {
    json_object *messages, *tools; /* in the shape of OpenAI's chat completions, unchecked */
    json_object *template_variables;
    ps_tool_choice tool_choice;
    const char *tool_name; /* with PS_TOOLS_NAMED */
    bool one_call_at_most;
    ps_switch thinking;
    const char *effort; /* "low", "medium", "high" or NULL */
    /* By default the assistant's turn is opened or, if the last message is its own, continued. */
    ps_switch add_generation_prompt, continue_final_message;
    bool reasoning_stays_in_text; /* with its markers */
} ps_conversation;

/* Checks the conversation, brings it to the form that the template expects, and appends the prompt.
 * A message names the field at fault: "messages[2].tool_calls[0].function.arguments ...". */
ps_status ps_conversation_render(const ps_dialect *dialect, const ps_conversation *conversation,
                                 ps_buffer *prompt, ps_error *error);

#define PS_REPLY_RULE "penstock-reply"

/* Whether tool_choice alone calls for a grammar. */
bool ps_conversation_needs_grammar(const ps_dialect *dialect, const ps_conversation *conversation);
/* Appends the rule PS_REPLY_RULE for a whole reply to `prompt`: free reasoning if the model may
 * reason there, then the calls that tool_choice forces, or else the rule `answer` (or calls, if
 * they are allowed). A NULL `answer` is any text. */
ps_status ps_conversation_grammar(const ps_dialect *dialect, const ps_conversation *conversation,
                                  const ps_buffer *prompt, const char *answer, ps_buffer *gbnf,
                                  ps_error *error);

/* ---- A reply out ---- */

typedef enum {
    PS_PIECE_TEXT,
    PS_PIECE_REASONING,
    PS_PIECE_CALL,      /* a call starts; the text is the function's whole name */
    PS_PIECE_ARGUMENTS, /* of the latest call: together one JSON object, and each prefix valid */
} ps_piece_kind;

/* Receives whole UTF-8 characters, at least one. The text lasts only for the call. */
typedef void ps_piece_fn(void *user, ps_piece_kind kind, const char *text, size_t size);

/* Splits a reply into pieces as it arrives. One thread at a time may use it. */
typedef struct ps_reply_parser ps_reply_parser;

/* Borrows the dialect, and only reads the conversation, which must outlast it. NULL without
 * memory. */
ps_reply_parser *ps_reply_parser_create(const ps_dialect *dialect,
                                        const ps_conversation *conversation,
                                        const ps_buffer *prompt, ps_piece_fn *emit, void *user);
void ps_reply_parser_destroy(ps_reply_parser *parser);

/* Takes whole characters, cut anywhere. `is_special` marks the whole spelling of a special token,
 * which is dropped unless it is a marker. Both calls return false without memory. */
bool ps_reply_parser_push(ps_reply_parser *parser, const char *text, size_t size, bool is_special);
/* Gives out what was held back. */
bool ps_reply_parser_finish(ps_reply_parser *parser);
/* Whether the next text would be reasoning. */
bool ps_reply_parser_is_reasoning(const ps_reply_parser *parser);

#endif
