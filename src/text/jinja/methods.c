/* Methods of everything but strings. */
#include "text/jinja/interpreter.h"

static jinja_value dict_get(jinja_context *c, const jinja_call *call)
{
    const jinja_value *found = ps_jinja_find(c, call->self.dict, call->at[0]);
    return found ? *found : call->at[1].type == J_MISSING ? j_none() : call->at[1];
}

static jinja_value dict_view(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_view(c, call->self.dict, call->variant);
}

/* Nothing can change a list or a dict, so it serves as its own copy. */
static jinja_value copy(jinja_context *c, const jinja_call *call)
{
    (void)c;
    return call->self;
}

static jinja_value sequence_count(jinja_context *c, const jinja_call *call)
{
    size_t count = 0;
    for (size_t i = 0; i < call->self.size; i++)
        count += ps_jinja_equal(c, j_at(call->self, i), call->at[0]);
    return j_int(count);
}

static jinja_value sequence_index(jinja_context *c, const jinja_call *call)
{
    const size_t start =
        call->self.size - ps_jinja_slice(c, call->self, call->at[1], j_none(), j_none()).size;
    const jinja_value part = ps_jinja_slice(c, call->self, call->at[1], call->at[2], j_none());
    for (size_t i = 0; i < part.size; i++)
        if (ps_jinja_equal(c, j_at(part, i), call->at[0]))
            return j_int(start + i);
    ps_jinja_fail(c, "index: the item isn't in the %s", ps_jinja_type_name(call->self.type));
}

static jinja_value cycler_next(jinja_context *c, const jinja_call *call)
{
    (void)c;
    jinja_cursor *cursor = call->self.cursor;
    const jinja_value item = cursor->items.items[cursor->position];
    cursor->position = (cursor->position + 1) % cursor->items.size;
    return item;
}

static jinja_value cycler_reset(jinja_context *c, const jinja_call *call)
{
    (void)c;
    call->self.cursor->position = 0;
    return j_none();
}

static const jinja_builtin dict_methods[] = {
    {"get", dict_get, "key default?", 0},
    {"items", dict_view, "", J_ITEMS},
    {"keys", dict_view, "", J_KEYS},
    {"values", dict_view, "", J_VALUES},
    {"copy", copy, "", 0},
    {"fromkeys", NULL, "", 0},
    {"clear", NULL, "", METHOD_MUTATES},
    {"pop", NULL, "", METHOD_MUTATES},
    {"popitem", NULL, "", METHOD_MUTATES},
    {"setdefault", NULL, "", METHOD_MUTATES},
    {"update", NULL, "", METHOD_MUTATES},
    {0},
};

static const jinja_builtin sequence_methods[] = {
    {"count", sequence_count, "value", 0},
    {"index", sequence_index, "value start? stop?", 0},
    {0},
};

static const jinja_builtin list_methods[] = {
    {"copy", copy, "", 0},
    {"append", NULL, "", METHOD_MUTATES},
    {"clear", NULL, "", METHOD_MUTATES},
    {"extend", NULL, "", METHOD_MUTATES},
    {"insert", NULL, "", METHOD_MUTATES},
    {"pop", NULL, "", METHOD_MUTATES},
    {"remove", NULL, "", METHOD_MUTATES},
    {"reverse", NULL, "", METHOD_MUTATES},
    {"sort", NULL, "", METHOD_MUTATES},
    {0},
};

static const jinja_builtin loop_methods[] = {
    {"changed", ps_jinja_loop_changed, "*", 0},
    {"cycle", ps_jinja_loop_cycle, "*", 0},
    {0},
};

static const jinja_builtin cycler_methods[] = {
    {"next", cycler_next, "", 0},
    {"reset", cycler_reset, "", 0},
    {0},
};

const jinja_builtin *ps_jinja_find_method(jinja_type type, jinja_value name)
{
    const jinja_builtin *method;
    switch (type) {
    case J_STRING:
        return ps_jinja_find_string_method(name);
    case J_DICT:
        return ps_jinja_find_builtin(dict_methods, name);
    case J_LIST:
        method = ps_jinja_find_builtin(list_methods, name);
        return method ? method : ps_jinja_find_builtin(sequence_methods, name);
    case J_TUPLE:
    case J_RANGE:
        return ps_jinja_find_builtin(sequence_methods, name);
    case J_LOOP:
        return ps_jinja_find_builtin(loop_methods, name);
    case J_CYCLER:
        return ps_jinja_find_builtin(cycler_methods, name);
    default:
        return NULL;
    }
}
