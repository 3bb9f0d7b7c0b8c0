/* Reads JSON in place, one member or item at a time. As a json-c tree, a vocabulary and its merges
 * take over ten times the file's size, and keys are cut at \u0000. */
#ifndef PS_TEXT_TOKENIZER_JSON_CURSOR_H
#define PS_TEXT_TOKENIZER_JSON_CURSOR_H

#include "base/json.h"
#include "text/tokenizer/unicode.h"

typedef struct {
    ps_slice text; /* valid UTF-8, with a zero byte after its end */
    size_t at;
    ps_error *error;
} ps_json_cursor;

/* The next byte that isn't white space; 0 at the end. */
char ps_cursor_peek(ps_json_cursor *cursor);
/* Moves past `symbol`, which must be next. */
ps_status ps_cursor_expect(ps_json_cursor *cursor, char symbol);
/* The error "line N: expected WHAT". */
ps_status ps_cursor_fail(const ps_json_cursor *cursor, const char *what);

/* Calls `read` at each member or item. `brackets` is "{}" or "[]". */
ps_status ps_cursor_each(ps_json_cursor *cursor, const char *brackets, ps_status (*read)(void *),
                         void *context);
/* Appends a string's content. */
ps_status ps_cursor_string(ps_json_cursor *cursor, ps_buffer *string);
/* Replaces `key` by a member's name, and moves to its value. */
ps_status ps_cursor_key(ps_json_cursor *cursor, ps_buffer *key);
ps_status ps_cursor_number(ps_json_cursor *cursor, double *number);
/* Any value, as a tree. */
ps_status ps_cursor_value(ps_json_cursor *cursor, json_object **value);

#endif
