/* The keywords of one schema: which are enforced, refused or ignored, and what they may hold. */
#ifndef PS_TEXT_SCHEMA_KEYWORDS_H
#define PS_TEXT_SCHEMA_KEYWORDS_H

#include "text/schema/context.h"

enum {
    PS_TYPE_NULL = 1,
    PS_TYPE_BOOLEAN = 2,
    PS_TYPE_INTEGER = 4,
    PS_TYPE_FRACTION = 8, /* a number that is no integer */
    PS_TYPE_STRING = 16,
    PS_TYPE_ARRAY = 32,
    PS_TYPE_OBJECT = 64,
    PS_TYPE_NUMBER = PS_TYPE_INTEGER | PS_TYPE_FRACTION,
    PS_TYPE_ANY = 127,
};

typedef struct {
    unsigned allowed; /* no value of another type is valid */
    unsigned implied; /* what the keywords are about */
    bool is_stated;   /* by "type", "enum" or "const" */
} ps_schema_types;

/* Refuses a keyword that is malformed or wouldn't be enforced. Subschemas aren't read. */
ps_schema_types ps_schema_read_keywords(ps_schema_context *context, const ps_schema_node *schema);

unsigned ps_schema_type_of(json_object *value);
ps_slice ps_schema_string(json_object *string);
/* The value as JSON. */
const char *ps_schema_spelling(ps_schema_context *context, json_object *value);

#endif
