/* Attributes, items and slices, as Jinja's immutable sandbox gives them. */
#include "text/jinja/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/unicode.h"

static jinja_value member(jinja_context *c, const jinja_dict *dict, jinja_value key)
{
    const jinja_value *found = ps_jinja_find(c, dict, key);
    return found ? *found : (jinja_value){0};
}

static jinja_value data_attribute(jinja_context *c, jinja_value object, jinja_value name)
{
    if (object.type == J_NAMESPACE && name.size && name.text[0] != '_')
        return member(c, object.dict, name);
    if (object.type == J_LOOP)
        return ps_jinja_loop_attribute(c, object.loop, name);
    if (object.type == J_MACRO && is_text(name, "name"))
        return object.macro->node->value;
    if (object.type == J_CYCLER && is_text(name, "current"))
        return object.cursor->items.items[object.cursor->position];
    if (object.is_group && (is_text(name, "grouper") || is_text(name, "list")))
        return object.items[is_text(name, "list")];
    return (jinja_value){0};
}

jinja_value ps_jinja_own_attribute(jinja_context *c, jinja_value object, jinja_value name)
{
    if (object.type == J_UNDEFINED)
        ps_jinja_fail_type(c, object, "");
    const jinja_builtin *method = ps_jinja_find_method(object.type, name);
    if (!method)
        return data_attribute(c, object, name);
    return method->variant == METHOD_MUTATES ? j_undefined(object.type, name)
                                             : ps_jinja_bind(c, method, object);
}

jinja_value ps_jinja_attribute(jinja_context *c, jinja_value object, jinja_value name)
{
    jinja_value found = ps_jinja_own_attribute(c, object, name);
    if (found.type == J_MISSING && object.type == J_DICT)
        found = member(c, object.dict, name);
    return found.type == J_MISSING ? j_undefined(object.type, name) : found;
}

static bool is_indexable(jinja_value object)
{
    return object.type == J_STRING || is_list_or_tuple(object) || object.type == J_RANGE;
}

static jinja_value characters(jinja_context *c, jinja_value string, size_t length, size_t start,
                              size_t count)
{
    const size_t begin = ps_jinja_character_offset(c, string, length, start);
    const size_t end = ps_jinja_character_offset(c, string, length, start + count);
    jinja_value part = j_substring(string, begin, end);
    part.length = count;
    return part;
}

jinja_value ps_jinja_item(jinja_context *c, jinja_value object, jinja_value key)
{
    if (object.type == J_UNDEFINED)
        ps_jinja_fail_type(c, object, "");
    jinja_value found = {0};
    if (object.type == J_DICT && can_be_key(key)) {
        found = member(c, object.dict, key);
    } else if (is_indexable(object) && is_integer(key)) {
        const jinja_int length = ps_jinja_length(c, object);
        const jinja_int index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length)
            return object.type == J_STRING ? characters(c, object, length, index, 1)
                                           : j_at(object, index);
    }
    if (found.type == J_MISSING && key.type == J_STRING)
        found = ps_jinja_own_attribute(c, object, key);
    if (found.type != J_MISSING)
        return found;
    const bool is_printable = key.type == J_STRING || is_integer(key);
    return j_undefined(object.type, is_printable ? ps_jinja_to_string(c, key)
                                                 : j_text(ps_jinja_type_name(key.type)));
}

/* A slice's bound as an index. Going backwards, -1 stands for "before the first item". */
static int64_t slice_bound(jinja_context *c, jinja_value bound, int64_t length, bool backwards,
                           bool is_start)
{
    const int64_t lowest = backwards ? -1 : 0, highest = lowest + length;
    if (!is_given(bound))
        return is_start == backwards ? highest : lowest;
    int64_t index = ps_jinja_need_int(c, bound);
    if (index < 0)
        index += length;
    return PS_MAX(PS_MIN(index, highest), lowest);
}

static jinja_value slice_range(jinja_context *c, jinja_range whole, jinja_range part)
{
    return ps_jinja_range(c, whole.start + (jinja_int)part.start * whole.step,
                          whole.start + (jinja_int)part.stop * whole.step,
                          (jinja_int)part.step * whole.step);
}

jinja_value ps_jinja_slice(jinja_context *c, jinja_value object, jinja_value start,
                           jinja_value stop, jinja_value step)
{
    if (!is_indexable(object))
        ps_jinja_fail_type(c, object, "a string or list to slice");
    const int64_t length = ps_jinja_length(c, object);
    const int64_t stride = is_given(step) ? ps_jinja_need_int(c, step) : 1;
    if (!stride)
        ps_jinja_fail(c, "a slice's step can't be zero");
    const int64_t first = slice_bound(c, start, length, stride < 0, true);
    const int64_t end = slice_bound(c, stop, length, stride < 0, false);
    if (object.type == J_RANGE)
        return slice_range(c, *object.range, (jinja_range){first, end, stride});
    if (stride == 1 && object.type == J_STRING)
        return characters(c, object, length, first, PS_MAX(end - first, 0));
    if (stride == 1 && end > first)
        return (jinja_value){
            .type = object.type, .size = end - first, .items = object.items + first};

    const jinja_value items = ps_jinja_iterate(c, object);
    const size_t mark = c->text.size;
    jinja_list picked = {0};
    for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride) {
        if (object.type == J_STRING)
            ps_jinja_print(c, j_at(items, i));
        else
            ps_jinja_push(c, &picked, j_at(items, i));
    }
    jinja_value part =
        object.type == J_STRING ? ps_jinja_take(c, mark) : j_sequence(object.type, picked);
    part.is_markup = object.is_markup;
    return part;
}
