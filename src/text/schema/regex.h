/* Regular expressions as trees. Where ECMAScript's and Python's meanings differ, a tree matches
 * only what both do. */
#ifndef PS_TEXT_SCHEMA_REGEX_H
#define PS_TEXT_SCHEMA_REGEX_H

#include "text/schema/context.h"

enum { PS_LAST_CODE_POINT = 0x10FFFF };

typedef struct {
    int32_t first, last;
} ps_char_range;

typedef PS_SCHEMA_LIST(ps_char_range) ps_char_set;

typedef enum {
    PS_REGEX_SET,
    PS_REGEX_BEGIN,
    PS_REGEX_END,
    PS_REGEX_SEQUENCE,
    PS_REGEX_EITHER,
    PS_REGEX_REPEAT,
} ps_regex_kind;

typedef struct ps_regex {
    ps_regex_kind kind;
    ps_char_set set; /* in any order, and may overlap */
    PS_SCHEMA_LIST(const struct ps_regex *) parts;
    int32_t min, max; /* repeats of the one part */
} ps_regex;

/* A fault is reported as that of `place`'s "pattern". */
const ps_regex *ps_regex_parse(ps_schema_context *context, ps_slice pattern,
                               const ps_schema_node *place);
/* Matches each of the words, whole, and nothing else. */
const ps_regex *ps_regex_of_words(ps_schema_context *context, const ps_slice *words, size_t count);

#endif
