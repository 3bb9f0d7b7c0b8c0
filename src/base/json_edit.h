/* Building and printing json-c's values so that a lack of memory shows, and nothing leaks. */
#ifndef PS_BASE_JSON_EDIT_H
#define PS_BASE_JSON_EDIT_H

#include "base/json.h"
#include "base/memory.h"

/* Adds `value`, taken over, to an object or, without a key, to an array. False if either is NULL
 * or memory is short. */
bool ps_json_add(json_object *container, const char *key, json_object *value);
/* The same, but a NULL value is JSON's null. */
bool ps_json_add_or_null(json_object *container, const char *key, json_object *value);
/* A deep copy, since a new reference to the caller's value would race with other threads. NULL
 * for null, and without memory. */
json_object *ps_json_copy(json_object *value);
/* What `build` makes of `source`, or NULL if memory ran out meanwhile. It may thus use
 * ps_json_set_*, which leave out what they find no room for. It may be called twice. */
json_object *ps_json_build(json_object *(*build)(const void *source), const void *source);
/* As ps_json_text, with JSON_C_TO_STRING_ flags. Both give "" without memory. */
const char *ps_json_format(json_object *value, int flags);
/* Appends the value on one line. NULL stands for one that found no memory, and fails the text. */
void ps_json_append(ps_buffer *text, json_object *value);

#endif
