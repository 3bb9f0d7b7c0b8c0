/* Parsing JSON with json-c. Release a value with json_object_put. */
#ifndef PS_BASE_JSON_H
#define PS_BASE_JSON_H

#include <json-c/json.h>

#include "base/error.h"

enum { PS_JSON_MAX_DEPTH = 128 };

/* One value, after any byte-order mark and before only white space. JSON's null is NULL. */
ps_status ps_json_parse(const char *text, size_t size, json_object **value, ps_error *error);
/* The text of a file that holds one object. Messages give it this name. */
ps_status ps_json_parse_object(const char *name, const char *text, size_t size,
                               json_object **object, ps_error *error);
/* A file that holds one object. Messages name the file. */
ps_status ps_json_read_file(const char *path, json_object **object, ps_error *error);
/* The same for FOLDER/NAME, but a file that isn't there gives NULL. */
ps_status ps_json_read_optional(const char *folder, const char *name, json_object **object,
                                ps_error *error);

/* NULL when `object` is no object, or the key is absent or null. */
json_object *ps_json_get(const json_object *object, const char *key);
/* The same, and NULL when the member is no string. */
const char *ps_json_get_string(const json_object *object, const char *key);
/* 0 when `array` is no array, where json-c's own function would abort. */
size_t ps_json_length(const json_object *array);
/* The value on one line, valid until the value changes or is released. */
const char *ps_json_text(json_object *value);
/* NaN when the member is no number. */
double ps_json_get_real(const json_object *object, const char *key);

/* A number with nine digits: enough to give a float32 back exactly, without a double's tail. One
 * that isn't finite gives null. */
json_object *ps_json_new_real(double value);
void ps_json_set_real(json_object *object, const char *key, double value);
void ps_json_set_integer(json_object *object, const char *key, int64_t value);
/* NULL gives null. */
void ps_json_set_string(json_object *object, const char *key, const char *text);
/* Returns the new, empty member. */
json_object *ps_json_set_object(json_object *object, const char *key);

#endif
