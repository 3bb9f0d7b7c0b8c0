/* Builds a task's conversation from the items of the Responses API or the blocks of the Messages
 * API. Errors are sticky, and go where the body's do: see server/fields.h. */
#ifndef PS_SERVER_TRANSCRIPT_H
#define PS_SERVER_TRANSCRIPT_H

#include "server/fields.h"
#include "server/route.h"

typedef struct {
    ps_exchange *exchange;
    ps_field body;
    json_object *tool_names;  /* a set */
    json_object *tool_fields; /* where each tool was in the body; it lasts as long as the task */

    /* The open message */
    const char *role; /* NULL when there is none */
    const char *call_id;
    ps_buffer text, reasoning;
    json_object *calls;

    /* What the model doesn't get to see, for one line of the log */
    ps_buffer omitted;
    size_t n_omitted;
} ps_transcript;

ps_transcript ps_transcript_open(ps_exchange *exchange);
/* Gives the task its messages, frees the rest, and returns the first error. `source` is the field
 * to blame if there is no message. */
ps_status ps_transcript_close(ps_transcript *transcript, const ps_field *source);

/* Opens a message, after ending the one that is open. */
void ps_transcript_start(ps_transcript *transcript, const char *role);
/* The same, unless the open message has that role. */
void ps_transcript_continue(ps_transcript *transcript, const char *role);
/* Opens the message that holds a call's result. */
void ps_transcript_start_result(ps_transcript *transcript, const char *call_id);

/* These add to the open message. Each text starts a line. */
void ps_transcript_add_text(ps_transcript *transcript, ps_text text);
void ps_transcript_add_reasoning(ps_transcript *transcript, ps_text text);
/* Stands for content that isn't text, and is logged. */
void ps_transcript_add_placeholder(ps_transcript *transcript, const char *kind);
/* Borrows the arguments, an object. */
void ps_transcript_add_call(ps_transcript *transcript, const char *id, const char *name,
                            json_object *arguments);

/* For the log: an item or a tool of this type is left out. */
void ps_transcript_omit(ps_transcript *transcript, const char *what, const char *type);

/* `source` is the tool as the client sent it. Borrows `parameters`, an object or NULL. */
void ps_transcript_add_tool(ps_transcript *transcript, const ps_field *source, const char *name,
                            ps_text description, json_object *parameters);
/* After the tools. `source` is the field that asks for this; `name` goes with PS_TOOLS_NAMED. */
void ps_transcript_choose_tools(ps_transcript *transcript, const ps_field *source,
                                ps_tool_choice choice, const char *name);

/* Reads the limit on the reply's tokens. One above the context is as good as the context. */
void ps_transcript_read_limit(ps_transcript *transcript, const char *key);

/* Takes `value`, which is NULL if it couldn't be allocated. */
void ps_transcript_put(ps_transcript *transcript, json_object *object, const char *key,
                       json_object *value);

/* To be released. NULL unless the text is a JSON object. */
json_object *ps_parse_object(const char *text, size_t size);

/* Turns a fault in "tools[0].function.parameters", say, into one in the client's own field. */
void ps_rename_tool_fault(ps_error *error, json_object *tool_fields, const char *schema_key);

/* Whether the reply was stopped within this block, or right after it. The parser closes such a
 * call's arguments, so an agent that got them all would take them for whole, and run the tool. */
bool ps_block_is_cut(const ps_choice *choice, size_t index);

#endif
