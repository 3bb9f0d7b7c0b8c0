/* The forms in which models write calls and reasoning. Each is spelled once for writing (grammars
 * and past calls), and has a table of edges for reading. */
#ifndef PS_TEXT_DIALECT_FORMS_H
#define PS_TEXT_DIALECT_FORMS_H

#include "base/memory.h"

/* The names in the conversation that probes a template. */
#define PS_PROBE_FUNCTION "probe_function"
#define PS_PROBE_KEY "probe_key"

/* Places in a reply, as bits. In a gap only white space and markers are expected. */
typedef enum {
    PS_AT_OPENING = 1 << 0, /* nothing but white space so far */
    PS_AT_ANSWER = 1 << 1,  /* the same since a marker */
    PS_IN_TEXT = 1 << 2,
    PS_IN_REASONING = 1 << 3,
    PS_IN_NAME = 1 << 4,
    PS_IN_IGNORED = 1 << 5, /* a word that isn't passed on, such as the model's own id */
    PS_IN_JSON = 1 << 6,
    PS_IN_QUOTES = 1 << 7, /* a string in JSON that a marker quotes, without escapes */
    PS_IN_KEY = 1 << 8,
    PS_IN_VALUE = 1 << 9, /* typed by the tool's schema */
    PS_IN_STRING_VALUE = 1 << 10,
    PS_IN_JSON_VALUE = 1 << 11,
    PS_GAP_HEADER = 1 << 12,
    PS_GAP_CALLS = 1 << 13,
    PS_GAP_ENVELOPE = 1 << 14, /* among the members of {"name": ..., "arguments": ...} */
    PS_GAP_BEFORE_NAME = 1 << 15,
    PS_GAP_AFTER_NAME = 1 << 16,
    PS_GAP_BEFORE_IGNORED = 1 << 17,
    PS_GAP_BEFORE_JSON = 1 << 18,
    PS_GAP_PAIRS = 1 << 19,
    PS_GAP_AFTER_KEY = 1 << 20,
    PS_GAP_AFTER_CALL = 1 << 21,
    PS_IN_HEADER = 1 << 22, /* the channel and recipient of one of gpt-oss's messages */
} ps_place;

enum {
    PS_FRESH = PS_AT_OPENING | PS_AT_ANSWER,
    PS_PROSE = PS_FRESH | PS_IN_TEXT,
    PS_HEADERS = PS_GAP_HEADER | PS_IN_HEADER,
    PS_VALUES = PS_IN_VALUE | PS_IN_STRING_VALUE | PS_IN_JSON_VALUE,
    PS_MARKER_MAX_BYTES = 63,
};

/* In any of the places `from`, the marker leads to `to`. An empty marker stands for any other text
 * in a gap, and leaves it unread. A table ends with a zeroed edge. */
typedef struct {
    unsigned from;
    const char *marker;
    ps_place to;
} ps_edge;

/* Arguments that aren't one JSON text: OPEN K STRING_OPEN V STRING_CLOSE, or with VALUE_. */
typedef struct {
    const char *open, *between;
    const char *string_open, *string_close, *value_open, *value_close;
    const char *string_stop; /* the part of string_close that a string can't hold */
    bool is_typed_by_schema; /* nothing else tells a string from other values */
    bool has_newlines;       /* one at each end of a value */
    bool is_sorted;
} ps_pair_form;

/* CALLS_OPEN, then for each call OPEN F NAME_END ARGUMENTS CLOSE, then CALLS_CLOSE. */
typedef struct {
    const char *name;
    const char *sign; /* in the probe's prompt */
    const char *calls_open, *between, *calls_close;
    const char *open, *name_end, *close;
    const char *id_open, *id_close; /* around an id of 9 characters before name_end, or after */
    bool id_follows_arguments;      /* the arguments */
    const ps_pair_form *pairs;      /* NULL for JSON */
    const ps_edge *edges;
    ps_place after_json; /* PS_GAP_ENVELOPE brings in ps_envelope_edges */
    bool is_unmarked;    /* only the name of a tool tells a call from text */
    bool is_single;
} ps_call_form;

typedef enum { PS_PAST_REASONING_CONTENT, PS_PAST_THINKING, PS_PAST_BLOCK } ps_past_reasoning;

/* OPEN reasoning CLOSE NEXT, then ANSWER_OPEN answer ANSWER_CLOSE or calls. */
typedef struct {
    const char *sign; /* in the template's source */
    const char *open, *close, *next, *answer_open, *answer_close;
    const char *forced_end;
    bool has_headers; /* every part of a reply starts with one, so answer_open is required */
    ps_past_reasoning past;
    const ps_edge *edges;
} ps_reasoning_form;

/* In the order in which their signs are tried. Each ends with a zeroed row. */
extern const ps_call_form ps_call_forms[];
extern const ps_reasoning_form ps_reasoning_forms[];
extern const ps_edge ps_envelope_edges[];
/* For a template that has no form of its own. */
extern const ps_call_form *const ps_hermes_form;

static inline const char *ps_or_empty(const char *text)
{
    return text ? text : "";
}

#endif
