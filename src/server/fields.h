/* Reads the members of a request's JSON by type and range.
 *
 * Errors are sticky: after the first, calls change nothing, and a reader checks once at the end.
 * A message starts with the field's whole name, as in "messages[2].role must be a string". A member
 * that is absent or null leaves `value` as it was. Each reader returns whether it read a value. */
#ifndef PS_SERVER_FIELDS_H
#define PS_SERVER_FIELDS_H

#include "server/task.h"

/* A value in a body, with the way to it. It borrows its parent. */
typedef struct ps_field {
    json_object *value; /* NULL when absent or null */
    const struct ps_field *parent;
    const char *key; /* NULL for an item of an array, and for the body */
    size_t index;
    ps_error *error; /* its code is PS_OK until something fails */
} ps_field;

ps_field ps_field_of_body(json_object *body, ps_error *error);
/* Fails if `object` is present and no object. */
ps_field ps_field_member(const ps_field *object, const char *key);
/* 0 when absent or after an error. Fails if it is no array. */
size_t ps_field_length(const ps_field *array);
ps_field ps_field_item(const ps_field *array, size_t index);

static inline bool ps_field_is(const ps_field *field, json_type type)
{
    return json_object_is_type(field->value, type);
}

/* Sets the error to the field's name, a space and the message. Returns false. */
bool ps_field_fail(const ps_field *field, const char *format, ...) PS_PRINTF(2);
/* Fails when the field is absent. */
bool ps_field_require(const ps_field *field);
/* Fails with PS_ERROR_MEMORY when `pointer` is NULL, and returns it. */
void *ps_field_allocated(const ps_field *field, void *pointer);

/* These read the member `key`, or with a NULL key the field itself. */
bool ps_field_boolean(const ps_field *field, const char *key, bool *value);
/* 5.0 is as good as 5. */
bool ps_field_integer(const ps_field *field, const char *key, int32_t min, int32_t max,
                      int32_t *value);
bool ps_field_real(const ps_field *field, const char *key, double min, double max, float *value);
bool ps_field_text(const ps_field *field, const char *key, ps_text *value);
/* For a name or an id: one that holds U+0000 is refused. */
bool ps_field_string(const ps_field *field, const char *key, const char **value);
/* Its place among `words`, which ends with NULL. */
bool ps_field_choice(const ps_field *field, const char *key, const char *const *words, int *value);
/* Any whole number. One beyond 32 bits becomes the nearest within them. */
bool ps_field_saturated(const ps_field *field, const char *key, int32_t *value);

/* These read a member that must be there. After a failure they give an empty text. */
ps_text ps_field_required_text(const ps_field *object, const char *key);
const char *ps_field_required_name(const ps_field *object, const char *key);
/* NULL when the member is absent. */
json_object *ps_field_object(const ps_field *object, const char *key);

/* Appends the ids of a text in this field to a buffer of int32_t. Fails for a model that has no
 * tokenizer. */
void ps_field_encode(const ps_field *field, const ps_engine *engine, ps_text text, bool add_special,
                     ps_buffer *ids);

/* A member that asks for something which Penstock lacks. */
typedef struct {
    const char *key;
    const char *neutral; /* the JSON that asks for nothing, or NULL if there is none */
} ps_unsupported_field;

/* Fails when one of these members is neither absent nor neutral. The list ends without a key. */
void ps_field_refuse(const ps_field *object, const ps_unsupported_field *members);

#endif
