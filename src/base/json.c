#include "base/json.h"

#include <math.h>

#include "base/file.h"
#include "base/json_edit.h"

ps_status ps_json_parse_object(const char *name, const char *text, size_t size,
                               json_object **object, ps_error *error)
{
    if (ps_json_parse(text, size, object, error) != PS_OK)
        return ps_error_prefix(error, "%s", name);
    if (json_object_is_type(*object, json_type_object))
        return PS_OK;
    json_object_put(*object);
    *object = NULL;
    return PS_FAIL(error, PS_ERROR_FORMAT, "%s: expected a JSON object", name);
}

ps_status ps_json_read_file(const char *path, json_object **object, ps_error *error)
{
    *object = NULL;
    ps_buffer text = {0};
    ps_status status = ps_file_read_text(path, &text, error);
    if (status == PS_OK)
        status = ps_json_parse_object(path, text.data, text.size, object, error);
    ps_buffer_free(&text);
    return status;
}

ps_status ps_json_read_optional(const char *folder, const char *name, json_object **object,
                                ps_error *error)
{
    const ps_path path = ps_path_join(folder, name);
    *object = NULL;
    return ps_path_exists(path.text) ? ps_json_read_file(path.text, object, error) : PS_OK;
}

json_object *ps_json_get(const json_object *object, const char *key)
{
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

const char *ps_json_get_string(const json_object *object, const char *key)
{
    json_object *member = ps_json_get(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : NULL;
}

size_t ps_json_length(const json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

const char *ps_json_text(json_object *value)
{
    return ps_json_format(value, JSON_C_TO_STRING_PLAIN);
}

double ps_json_get_real(const json_object *object, const char *key)
{
    json_object *member = ps_json_get(object, key);
    const json_type type = json_object_get_type(member);
    return type == json_type_double || type == json_type_int ? json_object_get_double(member) : NAN;
}

json_object *ps_json_new_real(double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.9g", value);
    return isfinite(value) ? json_object_new_double_s(value, text) : NULL;
}

void ps_json_set_real(json_object *object, const char *key, double value)
{
    ps_json_add_or_null(object, key, ps_json_new_real(value));
}

void ps_json_set_integer(json_object *object, const char *key, int64_t value)
{
    ps_json_add(object, key, json_object_new_int64(value));
}

void ps_json_set_string(json_object *object, const char *key, const char *text)
{
    ps_json_add_or_null(object, key, text ? json_object_new_string(text) : NULL);
}

json_object *ps_json_set_object(json_object *object, const char *key)
{
    json_object *member = json_object_new_object();
    return ps_json_add(object, key, member) ? member : NULL;
}
