/* Arguments that are written one by one as raw text, so that only the tool's schema says whether
 * `1` is a number or a string. */
#ifndef PS_TEXT_DIALECT_VALUES_H
#define PS_TEXT_DIALECT_VALUES_H

#include "text/dialect/mender.h"

typedef struct {
    unsigned types;       /* ps_json_type bits */
    bool is_free;         /* any value of these types is valid */
    json_object *choices; /* the list of all valid values if they are plain strings, or NULL */
} ps_value_rule;

/* `schema` may be NULL. */
ps_value_rule ps_value_rule_of(json_object *schema, json_object *document);
/* Whether a grammar can keep the value to its schema when it is written as a raw string. If not, a
 * forced call writes it as JSON. */
bool ps_value_may_be_raw(const ps_value_rule *rule);
/* What a schema that only refers to another one stands for. */
json_object *ps_schema_resolve(json_object *schema, json_object *document);
/* The schema of one member of the arguments that `document` describes, or NULL. */
json_object *ps_schema_of_argument(json_object *document, const char *key);
/* Whether a schema's keyword leaves all values valid. */
bool ps_is_annotation(const char *keyword);

/* Turns one value's text into JSON as it arrives. Starts as {.out = BUFFER, .types = ...}, and is
 * used until ps_value_close. */
typedef struct {
    ps_buffer *out;
    unsigned types;
    enum { PS_VALUE_HELD, PS_VALUE_HELD_WHOLE, PS_VALUE_STRING, PS_VALUE_JSON } state;
    ps_buffer held;
    size_t n_leading_blanks;
    bool is_spoiled; /* a byte was left out, and so are all later ones */
    ps_mender mender;
} ps_value_reader;

/* False when the byte is left out, since it follows JSON that has ended or gone wrong. */
bool ps_value_push(ps_value_reader *value, char byte);
void ps_value_close(ps_value_reader *value);

#endif
