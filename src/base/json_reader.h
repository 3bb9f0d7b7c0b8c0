/* Turns JSON text into json-c's values. json-c's own parser isn't used because, when an allocation
 * fails, its version 0.16 may crash, leak, or leave out a member or part of a string. */
#ifndef PS_BASE_JSON_READER_H
#define PS_BASE_JSON_READER_H

#include "base/json.h"

/* Reads the value at byte *at, with the white space around it, and moves *at past them. It also
 * takes NaN and Infinity, as Python writes them, and control characters in strings. A surrogate
 * that is alone becomes U+FFFD, a key ends at U+0000, and a whole number is clamped to 64 bits. */
ps_status ps_json_read_value(const char *text, size_t size, size_t *at, json_object **value,
                             ps_error *error);

#endif
