/* Calling built-ins, and the global functions. */
#include "text/jinja/builtins.h"

#include <time.h>

const jinja_builtin *ps_jinja_find_builtin(const jinja_builtin *table, jinja_value name)
{
    for (; table->name; table++)
        if (is_text(name, table->name))
            return table;
    return NULL;
}

jinja_value ps_jinja_bind(jinja_context *c, const jinja_builtin *builtin, jinja_value self)
{
    jinja_function *function = ps_jinja_alloc(c, 1, sizeof *function);
    *function = (jinja_function){builtin, self};
    return (jinja_value){.type = J_FUNCTION, .function = function};
}

static void match_parameters(jinja_context *c, const jinja_builtin *builtin, jinja_call *call)
{
    const jinja_arguments *arguments = call->arguments;
    size_t n_matched = 0;
    const char *next = builtin->parameters;
    for (size_t i = 0; *next; i++) {
        const jinja_value name = j_string(next, strcspn(next, "? "));
        const jinja_value *argument = i < arguments->positional.size
                                          ? &arguments->positional.items[i]
                                          : ps_jinja_find(c, &arguments->keywords, name);
        if (argument)
            call->at[i] = *argument;
        else if (next[name.size] != '?')
            ps_jinja_fail(c, "%s needs the argument '%.*s'", builtin->name, J_TEXT(name));
        n_matched += argument != NULL;
        next += name.size;
        next += strspn(next, "? ");
    }
    if (n_matched != arguments->positional.size + arguments->keywords.size)
        ps_jinja_fail(c, "wrong arguments for %s(%s)", builtin->name, builtin->parameters);
}

jinja_value ps_jinja_call_builtin(jinja_context *c, const jinja_builtin *builtin, jinja_value self,
                                  const jinja_arguments *arguments)
{
    if (builtin->variant == METHOD_MUTATES)
        ps_jinja_fail(c, "'%s' would change a %s, which a template may not do", builtin->name,
                      ps_jinja_type_name(self.type));
    if (!builtin->function)
        ps_jinja_refuse(c, "'%s'", builtin->name);
    spend(c, 2);
    jinja_call call = {.self = self, .arguments = arguments, .variant = builtin->variant};
    if (*builtin->parameters != '*')
        match_parameters(c, builtin, &call);
    descend(c);
    const jinja_value result = builtin->function(c, &call);
    ascend(c);
    return result;
}

jinja_value ps_jinja_range(jinja_context *c, jinja_int start, jinja_int stop, jinja_int step)
{
    if (start != (int64_t)start || stop != (int64_t)stop || step != (int64_t)step)
        ps_jinja_refuse(c, "a range of integers of more than 64 bits");
    if (!step)
        ps_jinja_fail(c, "a range's step can't be zero");
    const jinja_int count =
        step > 0 ? PS_CEIL_DIV(stop - start, step) : PS_CEIL_DIV(start - stop, -step);
    if (count > PS_JINJA_MAX_RANGE)
        ps_jinja_fail(c, "past the limit of %d items in a range", PS_JINJA_MAX_RANGE);
    jinja_range *range = ps_jinja_alloc(c, 1, sizeof *range);
    *range = (jinja_range){start, stop, step};
    return (jinja_value){.type = J_RANGE, .size = PS_MAX(count, 0), .range = range};
}

static jinja_value global_range(jinja_context *c, const jinja_call *call)
{
    const jinja_value *at = call->at;
    for (size_t i = 0; i < 3; i++)
        ps_jinja_int_or(c, at[i], 0); /* checks the type */
    if (at[1].type == J_MISSING)
        return ps_jinja_range(c, 0, at[0].integer, 1);
    return ps_jinja_range(c, at[0].integer, at[1].integer, is_given(at[2]) ? at[2].integer : 1);
}

/* dict() and namespace(): a dict or pairs, then keywords. */
static jinja_value global_dict(jinja_context *c, const jinja_call *call)
{
    const jinja_list positional = call->arguments->positional;
    const jinja_dict *keywords = &call->arguments->keywords;
    const jinja_value result = ps_jinja_dict(c, call->variant);
    if (positional.size > 1)
        ps_jinja_fail(c, "%s takes one dict or list of pairs", ps_jinja_type_name(call->variant));
    if (positional.size) {
        const jinja_value source = positional.items[0];
        if (source.type == J_UNDEFINED)
            ps_jinja_fail_type(c, source, "");
        const jinja_value pairs = source.type == J_DICT ? ps_jinja_view(c, source.dict, J_ITEMS)
                                                        : ps_jinja_iterate(c, source);
        for (size_t i = 0; i < pairs.size; i++) {
            const jinja_value pair = ps_jinja_iterate(c, j_at(pairs, i));
            if (pair.size != 2)
                ps_jinja_fail(c, "expected a key and a value, found %u items", pair.size);
            ps_jinja_set(c, result.dict, j_at(pair, 0), j_at(pair, 1));
        }
    }
    for (size_t i = 0; i < keywords->size; i++)
        ps_jinja_set(c, result.dict, keywords->entries[i].key, keywords->entries[i].value);
    return result;
}

static jinja_value global_cycler(jinja_context *c, const jinja_call *call)
{
    if (!call->arguments->positional.size)
        ps_jinja_fail(c, "cycler needs an item");
    const jinja_value items = j_sequence(J_LIST, call->arguments->positional);
    return ps_jinja_cursor(c, J_CYCLER, ps_jinja_collect(c, items));
}

/* A joiner is a cursor that moves once: from the empty string to the separator. */
static jinja_value call_joiner(jinja_context *c, const jinja_call *call)
{
    (void)c;
    jinja_cursor *cursor = call->self.cursor;
    const jinja_value text = cursor->items.items[cursor->position];
    cursor->position = 1;
    return text;
}

static jinja_value global_joiner(jinja_context *c, const jinja_call *call)
{
    static const jinja_builtin joiner = {"joiner", call_joiner, "", 0};
    jinja_list texts = {0};
    ps_jinja_push(c, &texts, j_text(""));
    ps_jinja_push(c, &texts, call->at[0].type == J_MISSING ? j_text(", ") : call->at[0]);
    return ps_jinja_bind(c, &joiner, ps_jinja_cursor(c, J_CYCLER, texts));
}

static jinja_value global_raise_exception(jinja_context *c, const jinja_call *call)
{
    const jinja_value message = ps_jinja_to_string(c, call->at[0]);
    c->line = 0; /* the message is the template's own, and meant for the user */
    ps_jinja_fail(c, "%.*s", J_TEXT(message));
}

static jinja_value global_strftime_now(jinja_context *c, const jinja_call *call)
{
    const jinja_value format = ps_jinja_need_string(c, call->at[0]);
    struct timespec now;
    struct tm local;
    if (clock_gettime(CLOCK_REALTIME, &now) || !localtime_r(&now.tv_sec, &local))
        ps_jinja_fail(c, "the local time is not known");
    /* Python fills in microseconds itself, and datetime.now() has no time zone. */
    const size_t mark = c->text.size;
    for (size_t i = 0; i < format.size; i++) {
        const char code = format.text[i] == '%' && i + 1 < format.size ? format.text[++i] : 0;
        if (code == 'f')
            ps_jinja_printf(c, "%06ld", now.tv_nsec / 1000);
        else if (code != 'z' && code != 'Z')
            ps_jinja_put(c, format.text + i - (code != 0), 1 + (code != 0));
    }
    const jinja_value c_format = ps_jinja_take(c, mark);
    const size_t capacity = 256 + 16 * (size_t)c_format.size; /* "%c" is the longest, at 24 */
    char *text = ps_jinja_alloc(c, capacity, 1);
    return j_string(text, strftime(text, capacity, c_format.text, &local));
}

const jinja_builtin *ps_jinja_find_global(jinja_value name)
{
    static const jinja_builtin globals[] = {
        {"cycler", global_cycler, "*", 0},
        {"dict", global_dict, "*", J_DICT},
        {"joiner", global_joiner, "sep?", 0},
        {"lipsum", NULL, "", 0},
        {"namespace", global_dict, "*", J_NAMESPACE},
        {"raise_exception", global_raise_exception, "message", 0},
        {"range", global_range, "start stop? step?", 0},
        {"strftime_now", global_strftime_now, "format", 0},
        {0},
    };
    return ps_jinja_find_builtin(globals, name);
}
