/* Making, checking and iterating over values. */
#include "text/jinja/value.h"

#include <math.h>

#include "text/jinja/unicode.h"

const char *ps_jinja_type_name(jinja_type type)
{
    static const char *const names[] = {
        [J_MISSING] = "nothing",  [J_UNDEFINED] = "undefined",
        [J_NONE] = "None",        [J_BOOL] = "bool",
        [J_INT] = "int",          [J_FLOAT] = "float",
        [J_STRING] = "str",       [J_LIST] = "list",
        [J_TUPLE] = "tuple",      [J_RANGE] = "range",
        [J_KEYS] = "dict_keys",   [J_VALUES] = "dict_values",
        [J_ITEMS] = "dict_items", [J_GENERATOR] = "generator",
        [J_DICT] = "dict",        [J_NAMESPACE] = "namespace",
        [J_CYCLER] = "cycler",    [J_LOOP] = "loop",
        [J_MACRO] = "macro",      [J_FUNCTION] = "function",
    };
    return names[type];
}

void ps_jinja_fail_type(jinja_context *c, jinja_value found, const char *expected)
{
    if (found.type != J_UNDEFINED)
        ps_jinja_fail(c, "expected %s, found %s", expected, ps_jinja_type_name(found.type));
    if (found.owner == J_MISSING)
        ps_jinja_fail(c, "'%.*s' is undefined", J_TEXT(found));
    ps_jinja_fail(c, "%s has no %s '%.*s'", ps_jinja_type_name(found.owner),
                  found.owner == J_DICT ? "key" : "attribute", J_TEXT(found));
}

jinja_value ps_jinja_need_string(jinja_context *c, jinja_value value)
{
    if (value.type != J_STRING)
        ps_jinja_fail_type(c, value, "a string");
    return value;
}

int64_t ps_jinja_need_int(jinja_context *c, jinja_value value)
{
    if (!is_integer(value))
        ps_jinja_fail_type(c, value, "an integer");
    return PS_MAX(PS_MIN(value.integer, INT64_MAX / 2), -(INT64_MAX / 2));
}

int64_t ps_jinja_int_or(jinja_context *c, jinja_value value, int64_t if_missing)
{
    return value.type == J_MISSING ? if_missing : ps_jinja_need_int(c, value);
}

double ps_jinja_need_float(jinja_context *c, jinja_value value)
{
    if (!is_number(value))
        ps_jinja_fail_type(c, value, "a number");
    return value.type == J_FLOAT ? value.real : (double)value.integer;
}

jinja_int ps_jinja_float_to_int(jinja_context *c, double real)
{
    if (!isfinite(real))
        ps_jinja_fail(c, "%f has no integer value", real);
    if (fabs(real) >= 0x1p127)
        ps_jinja_refuse(c, "an integer of more than 128 bits");
    return (jinja_int)real;
}

bool ps_jinja_truth(jinja_value value)
{
    if (is_integer(value))
        return value.integer != 0;
    if (value.type == J_FLOAT)
        return value.real != 0;
    if (value.type == J_STRING || has_items(value))
        return value.size != 0;
    if (value.type == J_DICT)
        return value.dict->size != 0;
    return value.type > J_NONE;
}

size_t ps_jinja_length(jinja_context *c, jinja_value value)
{
    if (value.type == J_STRING)
        return ps_jinja_count_characters(c, value);
    if (has_items(value))
        return value.size;
    if (value.type == J_DICT)
        return value.dict->size;
    if (value.type != J_UNDEFINED)
        ps_jinja_fail_type(c, value, "something with a length");
    return 0;
}

jinja_value ps_jinja_take(jinja_context *c, size_t mark)
{
    const size_t size = c->text.size - mark;
    if (!size)
        return j_text("");
    char *text = ps_jinja_alloc(c, size + 1, 1);
    memcpy(text, c->text.data + mark, size);
    ps_buffer_truncate(&c->text, mark);
    return j_string(text, size);
}

/* A block whose bytes from `begin` to `end` are in use. A value that touches either edge grows
 * into the free space there without a copy, and no other value sees a change. */
typedef struct jinja_room {
    char *block, *begin, *end, *block_end;
} jinja_room;

/* Below this size a copy costs less than the free space. */
enum { ROOM_MIN_BYTES = 256 };

/* Joins `a` and `b` in a new block. */
static jinja_value move_to_room(jinja_context *c, jinja_value a, size_t a_bytes, jinja_value b,
                                size_t b_bytes)
{
    const size_t size = a_bytes + b_bytes;
    const size_t margin = size < ROOM_MIN_BYTES ? 0 : PS_ROUND_UP(size / 2, sizeof(jinja_value));
    char *block = ps_jinja_alloc(c, size + 2 * margin, 1);
    char *begin = block + margin;
    spend_bytes(c, size);
    memcpy(begin, a.text, a_bytes);
    memcpy(begin + a_bytes, b.text, b_bytes);
    a.text = begin;
    a.room = margin ? ps_jinja_alloc(c, 1, sizeof *a.room) : NULL;
    if (a.room)
        *a.room = (jinja_room){block, begin, begin + size, begin + size + margin};
    return a;
}

jinja_value ps_jinja_concatenate(jinja_context *c, jinja_value left, jinja_value right)
{
    if (!left.size || !right.size)
        return left.size ? left : right;
    const size_t item_size = left.type == J_STRING ? 1 : sizeof(jinja_value);
    const size_t left_bytes = left.size * item_size, right_bytes = right.size * item_size;
    ps_jinja_check_size(c, left_bytes + right_bytes);
    jinja_value sum = left;
    if (left.room && left.room->end == left.text + left_bytes &&
        (size_t)(left.room->block_end - left.room->end) >= right_bytes) {
        memcpy(left.room->end, right.text, right_bytes);
        left.room->end += right_bytes;
    } else if (right.room && right.room->begin == right.text &&
               (size_t)(right.room->begin - right.room->block) >= left_bytes) {
        right.room->begin -= left_bytes;
        sum.text = memcpy(right.room->begin, left.text, left_bytes);
        sum.room = right.room;
    } else {
        sum = move_to_room(c, left, left_bytes, right, right_bytes);
    }
    sum.size = left.size + right.size;
    sum.is_group = false;
    /* Kept up to date, so that a loop can ask a growing string for its length or its last part. */
    const bool is_counted = sum.type == J_STRING && sum.room && !is_continuation(*right.text);
    sum.length = is_counted ? ps_jinja_length(c, left) + ps_jinja_length(c, right) : 0;
    return sum;
}

void ps_jinja_push(jinja_context *c, jinja_list *list, jinja_value item)
{
    spend(c, 1);
    if (list->size == list->capacity) {
        ps_jinja_check_size(c, (list->size + 1) * sizeof item);
        list->capacity = PS_MAX(2 * list->capacity, 2);
        jinja_value *items = ps_jinja_alloc(c, list->capacity, sizeof item);
        if (list->size)
            memcpy(items, list->items, list->size * sizeof item);
        list->items = items;
    }
    list->items[list->size++] = item;
}

jinja_value ps_jinja_pair(jinja_context *c, jinja_value first, jinja_value second)
{
    jinja_list pair = {0};
    ps_jinja_push(c, &pair, first);
    ps_jinja_push(c, &pair, second);
    return j_sequence(J_TUPLE, pair);
}

jinja_value ps_jinja_cursor(jinja_context *c, jinja_type type, jinja_list items)
{
    jinja_cursor *cursor = ps_jinja_alloc(c, 1, sizeof *cursor);
    cursor->items = j_sequence(J_LIST, items);
    return (jinja_value){.type = type, .cursor = cursor};
}

jinja_value ps_jinja_iterate(jinja_context *c, jinja_value value)
{
    if (has_items(value))
        return value;
    if (value.type == J_DICT)
        return ps_jinja_view(c, value.dict, J_KEYS);
    if (!is_iterable(value))
        ps_jinja_fail_type(c, value, "something to loop over");
    jinja_list items = {0};
    if (value.type == J_GENERATOR) {
        jinja_cursor *cursor = value.cursor;
        if (cursor->position < cursor->items.size)
            value = (jinja_value){.type = J_LIST,
                                  .size = cursor->items.size - cursor->position,
                                  .items = cursor->items.items + cursor->position};
        cursor->position = cursor->items.size;
        if (value.type == J_LIST)
            return value;
    }
    for (size_t at = 0; value.type == J_STRING && at < value.size;) {
        const size_t start = at;
        ps_jinja_next_character(value, &at);
        ps_jinja_push(c, &items, j_string(value.text + start, at - start));
    }
    return j_sequence(J_LIST, items);
}

jinja_list ps_jinja_collect(jinja_context *c, jinja_value value)
{
    const jinja_value items = ps_jinja_iterate(c, value);
    jinja_list list = {ps_jinja_alloc(c, items.size, sizeof items), items.size, items.size};
    spend(c, items.size);
    for (size_t i = 0; i < items.size; i++)
        list.items[i] = j_at(items, i);
    return list;
}

static jinja_value container_from_json(jinja_context *c, json_object *json)
{
    if (json_object_is_type(json, json_type_array)) {
        jinja_list items = {0};
        for (size_t i = 0; i < ps_json_length(json); i++)
            ps_jinja_push(c, &items, ps_jinja_from_json(c, json_object_array_get_idx(json, i)));
        return j_sequence(J_LIST, items);
    }
    const jinja_value dict = ps_jinja_dict(c, J_DICT);
    json_object_iter member;
    json_object_object_foreachC(json, member)
    {
        ps_jinja_set(c, dict.dict, j_text(member.key), ps_jinja_from_json(c, member.val));
    }
    return dict;
}

jinja_value ps_jinja_from_json(jinja_context *c, json_object *json)
{
    switch (json_object_get_type(json)) {
    case json_type_null:
        return j_none();
    case json_type_boolean:
        return j_bool(json_object_get_boolean(json));
    case json_type_double:
        return j_float(json_object_get_double(json));
    case json_type_int:
        return json_object_get_int64(json) < 0 ? j_int(json_object_get_int64(json))
                                               : j_int(json_object_get_uint64(json));
    case json_type_string:
        return j_string(json_object_get_string(json), (size_t)json_object_get_string_len(json));
    default:
        descend(c);
        const jinja_value container = container_from_json(c, json);
        ascend(c);
        return container;
    }
}
