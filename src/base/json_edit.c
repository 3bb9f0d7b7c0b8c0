#include "base/json_edit.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* json-c would leak its own copy of a new key if its table then failed to grow. So it borrows this
 * copy, and is made the owner afterwards. */
static bool add_member(json_object *object, const char *key, json_object *value)
{
    if (json_object_object_get_ex(object, key, NULL))
        return json_object_object_add(object, key, value) == 0;
    char *copy = strdup(key);
    const unsigned options = JSON_C_OBJECT_ADD_KEY_IS_NEW | JSON_C_OBJECT_KEY_IS_CONSTANT;
    if (!copy || json_object_object_add_ex(object, copy, value, options) != 0) {
        free(copy);
        return false;
    }
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc)
    json_object_get_object(object)->tail->k_is_constant = false;
    return true;
}

bool ps_json_add_or_null(json_object *container, const char *key, json_object *value)
{
    const bool is_added = container && (key ? add_member(container, key, value)
                                            : json_object_array_add(container, value) == 0);
    if (!is_added)
        json_object_put(value);
    return is_added;
}

bool ps_json_add(json_object *container, const char *key, json_object *value)
{
    return value && ps_json_add_or_null(container, key, value);
}

static bool add_copy(json_object *container, const char *key, json_object *value)
{
    return value ? ps_json_add(container, key, ps_json_copy(value))
                 : ps_json_add_or_null(container, key, NULL);
}

/* json_object_deep_copy has the same leak, and doesn't check its copy of a number's spelling. */
json_object *ps_json_copy(json_object *value)
{
    json_object *copy = NULL;
    bool is_whole = true;
    if (json_object_is_type(value, json_type_object)) {
        copy = json_object_new_object();
        json_object_object_foreach(value, key, member)
        {
            is_whole = is_whole && add_copy(copy, key, member);
        }
    } else if (json_object_is_type(value, json_type_array)) {
        copy = json_object_new_array();
        for (size_t i = 0; i < ps_json_length(value); i++)
            is_whole = is_whole && add_copy(copy, NULL, json_object_array_get_idx(value, i));
    } else if (json_object_is_type(value, json_type_double) && json_object_get_userdata(value)) {
        copy = json_object_new_double_s(json_object_get_double(value),
                                        json_object_get_userdata(value));
    } else if (value) {
        json_object_deep_copy(value, &copy, NULL);
    }
    if (is_whole)
        return copy;
    json_object_put(copy);
    return NULL;
}

/* json-c leaves out what it finds no room for, and only errno tells. An allocation that succeeds
 * may set that too, but a second try then needs none. */
const char *ps_json_format(json_object *value, int flags)
{
    for (int turn = 0; turn < 2; turn++) {
        errno = 0;
        const char *text =
            json_object_to_json_string_ext(value, flags | JSON_C_TO_STRING_NOSLASHESCAPE);
        if (text && errno != ENOMEM)
            return text;
    }
    return "";
}

/* Likewise by errno. A second try has the memory that the first gave back. */
json_object *ps_json_build(json_object *(*build)(const void *source), const void *source)
{
    for (int turn = 0; turn < 2; turn++) {
        errno = 0;
        json_object *value = build(source);
        if (errno != ENOMEM)
            return value;
        json_object_put(value);
    }
    return NULL;
}

void ps_json_append(ps_buffer *text, json_object *value)
{
    const char *written = value ? ps_json_text(value) : "";
    text->failed |= !*written;
    ps_buffer_append_text(text, written);
}
