#include "server/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ps_field ps_field_of_body(json_object *body, ps_error *error)
{
    error->code = PS_OK;
    return (ps_field){.value = body, .error = error};
}

static void append_name(const ps_field *field, ps_buffer *name)
{
    if (!field->parent)
        return;
    append_name(field->parent, name);
    if (field->key)
        ps_buffer_printf(name, name->size ? ".%s" : "%s", field->key);
    else
        ps_buffer_printf(name, "[%zu]", field->index);
}

bool ps_field_fail(const ps_field *field, const char *format, ...)
{
    if (field->error->code != PS_OK)
        return false;
    char message[sizeof field->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    ps_buffer name = {0};
    append_name(field, &name);
    ps_error_set(field->error, PS_ERROR_ARGUMENT, "%s %s", name.size ? name.data : "the body",
                 message);
    ps_buffer_free(&name);
    return false;
}

bool ps_field_require(const ps_field *field)
{
    return field->value ? field->error->code == PS_OK : ps_field_fail(field, "is required");
}

void *ps_field_allocated(const ps_field *field, void *pointer)
{
    if (!pointer && field->error->code == PS_OK)
        ps_error_set(field->error, PS_ERROR_MEMORY, "out of memory");
    return pointer;
}

static bool is_readable(const ps_field *field)
{
    return field->value && field->error->code == PS_OK;
}

/* False without an error when it is absent. */
static bool has_type(const ps_field *field, json_type type, const char *words)
{
    return is_readable(field) &&
           (ps_field_is(field, type) || ps_field_fail(field, "must be %s", words));
}

ps_field ps_field_member(const ps_field *object, const char *key)
{
    const bool is_object = has_type(object, json_type_object, "an object");
    return (ps_field){.value = is_object ? ps_json_get(object->value, key) : NULL,
                      .parent = object,
                      .key = key,
                      .error = object->error};
}

size_t ps_field_length(const ps_field *array)
{
    return has_type(array, json_type_array, "a list") ? ps_json_length(array->value) : 0;
}

ps_field ps_field_item(const ps_field *array, size_t index)
{
    const bool exists = index < ps_json_length(array->value);
    return (ps_field){.value = exists ? json_object_array_get_idx(array->value, index) : NULL,
                      .parent = array,
                      .index = index,
                      .error = array->error};
}

static ps_field member_or_self(const ps_field *field, const char *key)
{
    return key ? ps_field_member(field, key) : *field;
}

bool ps_field_boolean(const ps_field *field, const char *key, bool *value)
{
    const ps_field found = member_or_self(field, key);
    if (!has_type(&found, json_type_boolean, "true or false"))
        return false;
    *value = json_object_get_boolean(found.value);
    return true;
}

/* NaN for a value of another type. */
static double number_of(const ps_field *field)
{
    const bool is_number =
        ps_field_is(field, json_type_int) || ps_field_is(field, json_type_double);
    return is_number ? json_object_get_double(field->value) : NAN;
}

bool ps_field_integer(const ps_field *field, const char *key, int32_t min, int32_t max,
                      int32_t *value)
{
    const ps_field found = member_or_self(field, key);
    if (!is_readable(&found))
        return false;
    const double number = number_of(&found);
    if (!(number >= min && number <= max && number == floor(number)))
        return ps_field_fail(&found, "must be a whole number from %d to %d", min, max);
    *value = (int32_t)number;
    return true;
}

bool ps_field_real(const ps_field *field, const char *key, double min, double max, float *value)
{
    const ps_field found = member_or_self(field, key);
    if (!is_readable(&found))
        return false;
    const double number = number_of(&found);
    if (!(number >= min && number <= max))
        return ps_field_fail(&found, "must be a number from %g to %g", min, max);
    *value = (float)number;
    return true;
}

bool ps_field_text(const ps_field *field, const char *key, ps_text *value)
{
    const ps_field found = member_or_self(field, key);
    if (!has_type(&found, json_type_string, "a string"))
        return false;
    *value = (ps_text){json_object_get_string(found.value),
                       (size_t)json_object_get_string_len(found.value)};
    return true;
}

bool ps_field_string(const ps_field *field, const char *key, const char **value)
{
    const ps_field found = member_or_self(field, key);
    ps_text text;
    if (!ps_field_text(&found, NULL, &text))
        return false;
    if (strlen(text.text) != text.size)
        return ps_field_fail(&found, "must not hold U+0000");
    *value = text.text;
    return true;
}

bool ps_field_choice(const ps_field *field, const char *key, const char *const *words, int *value)
{
    const ps_field found = member_or_self(field, key);
    const char *word = "";
    if (!ps_field_string(&found, NULL, &word))
        return false;
    for (int i = 0; words[i]; i++) {
        if (!strcmp(word, words[i])) {
            *value = i;
            return true;
        }
    }
    ps_buffer list = {0};
    for (int i = 0; words[i]; i++)
        ps_buffer_printf(&list, i ? ", %s" : "%s", words[i]);
    ps_field_fail(&found, "must be one of %s, not \"%.64s\"", list.size ? list.data : "", word);
    ps_buffer_free(&list);
    return false;
}

bool ps_field_saturated(const ps_field *field, const char *key, int32_t *value)
{
    const ps_field found = member_or_self(field, key);
    if (!is_readable(&found))
        return false;
    const double number = number_of(&found);
    if (number != floor(number))
        return ps_field_fail(&found, "must be a whole number");
    *value = (int32_t)fmax(fmin(number, INT32_MAX), INT32_MIN);
    return true;
}

ps_text ps_field_required_text(const ps_field *object, const char *key)
{
    const ps_field member = ps_field_member(object, key);
    ps_text text = {"", 0};
    if (ps_field_require(&member))
        ps_field_text(&member, NULL, &text);
    return text;
}

const char *ps_field_required_name(const ps_field *object, const char *key)
{
    const ps_field member = ps_field_member(object, key);
    const char *name = "";
    if (ps_field_require(&member) && ps_field_string(&member, NULL, &name) && !*name)
        ps_field_fail(&member, "must not be empty");
    return name;
}

json_object *ps_field_object(const ps_field *object, const char *key)
{
    const ps_field member = ps_field_member(object, key);
    if (ps_field_is(&member, json_type_object))
        return member.value;
    if (member.value)
        ps_field_fail(&member, "must be an object");
    return NULL;
}

void ps_field_encode(const ps_field *field, const ps_engine *engine, ps_text text, bool add_special,
                     ps_buffer *ids)
{
    if (!engine->tokenizer) {
        ps_field_fail(field, "can't be text, since the model has no tokenizer: send token ids");
        return;
    }
    int32_t *encoded;
    size_t count;
    ps_error error;
    const ps_status status = ps_tokenizer_encode(engine->tokenizer, text.text, text.size,
                                                 add_special, &encoded, &count, &error);
    ps_buffer_append(ids, encoded, count * sizeof *encoded);
    free(encoded);
    if (status == PS_ERROR_MEMORY || ids->failed)
        ps_field_allocated(field, NULL);
    else if (status != PS_OK)
        ps_field_fail(field, "can't be tokenised: %s", error.message);
}

static const char *plain_text(const ps_field *field)
{
    const char *text = ps_json_text(field->value);
    if (!*text)
        ps_field_allocated(field, NULL);
    return text;
}

static bool is_neutral(const ps_field *field, const char *neutral)
{
    char *end;
    const double number = strtod(neutral, &end);
    return *end ? !strcmp(plain_text(field), neutral) : number_of(field) == number;
}

void ps_field_refuse(const ps_field *object, const ps_unsupported_field *members)
{
    for (const ps_unsupported_field *member = members; member->key; member++) {
        const ps_field field = ps_field_member(object, member->key);
        if (field.value && !member->neutral)
            ps_field_fail(&field, "is not supported");
        else if (field.value && !is_neutral(&field, member->neutral))
            ps_field_fail(&field, "is not supported, except as %s", member->neutral);
    }
}
