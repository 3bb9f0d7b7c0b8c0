/* OpenAI's Responses API, without stored responses. */
#ifndef PS_SERVER_RESPONSES_RESPONSES_H
#define PS_SERVER_RESPONSES_RESPONSES_H

#include "server/transcript.h"

/* To the model, a custom tool is a function with this one string argument. */
#define PS_CUSTOM_ARGUMENT "input"

typedef enum { PS_ITEM_MESSAGE, PS_ITEM_REASONING, PS_ITEM_FUNCTION, PS_ITEM_CUSTOM } ps_item_kind;

/* How a block of the outcome appears in the output. */
typedef struct {
    size_t index;
    ps_item_kind kind;
    char id[64];
    json_object *tool; /* of a call to a tool that was offered */
} ps_response_item;

typedef struct {
    /* For each name that the model sees, the client's {"type", "name", "namespace"} */
    json_object *tools;
    json_object *tool_fields;             /* see ps_transcript */
    json_object *allowed;                 /* a set of those names, or NULL for all */
    const char *tools_text, *choice_text; /* the request's JSON, which a response repeats */

    /* Of a stream */
    int64_t n_events;
    size_t n_opened; /* items; the last of them is still open */
    ps_response_item open;
} ps_responses_state;

/* Translates the body into the exchange's task. */
ps_status ps_responses_read(ps_exchange *exchange);

/* Before any tools: the list in `tool_choice`, if it has one, of the only tools to offer. */
void ps_responses_read_allowed_tools(ps_transcript *transcript, const ps_field *choice);
/* Offers the model the functions and custom tools of a list, with those in its namespaces. */
void ps_responses_read_tools(ps_transcript *transcript, const ps_field *tools);
/* After all tools. */
void ps_responses_read_tool_choice(ps_transcript *transcript, const ps_field *choice);
/* The model's name for the tool that a call or a choice gives by `name` and `namespace`. It lasts
 * as long as the task. */
const char *ps_responses_read_name(ps_transcript *transcript, const ps_field *call);

#endif
