/* Strings as Python sees them: sequences of code points, here held in UTF-8. A character is one
 * byte and the continuation bytes after it, so malformed text passes through unharmed. */
#ifndef PS_TEXT_JINJA_UNICODE_H
#define PS_TEXT_JINJA_UNICODE_H

#include "text/jinja/value.h"

static inline bool is_continuation(char byte)
{
    return (byte & 0xC0) == 0x80;
}

/* The character after, or before, byte `*at`, which moves over it. Malformed ones are U+FFFD. */
int32_t ps_jinja_next_character(jinja_value string, size_t *at);
int32_t ps_jinja_previous_character(jinja_value string, size_t *at);
void ps_jinja_put_character(jinja_context *c, int32_t code);
size_t ps_jinja_count_characters(jinja_context *c, jinja_value string);
/* The byte at which character `index` of the string's `length` begins. */
size_t ps_jinja_character_offset(jinja_context *c, jinja_value string, size_t length, size_t index);

bool ps_jinja_is_space(int32_t code);
bool ps_jinja_is_letter(int32_t code);
bool ps_jinja_is_decimal(int32_t code);
bool ps_jinja_is_alphanumeric(int32_t code);
bool ps_jinja_is_printable(int32_t code);

typedef enum {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE,
    CASE_SWAP,
    CASE_FOLD
} jinja_case;

jinja_value ps_jinja_change_case(jinja_context *c, jinja_value string, jinja_case change);
/* str.islower(), isupper() or istitle(). */
bool ps_jinja_has_case(jinja_context *c, jinja_value string, jinja_case wanted);

typedef enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } jinja_side;

/* Removes `characters`, or white space when they aren't given. */
jinja_value ps_jinja_strip(jinja_context *c, jinja_value string, jinja_value characters,
                           jinja_side sides);
/* The byte at which `part` first occurs, or last occurs for SIDE_RIGHT, or -1. */
int64_t ps_jinja_search(jinja_context *c, jinja_value string, jinja_value part, jinja_side from);

#endif
