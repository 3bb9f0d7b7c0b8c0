/* Filters on lists, dicts and whatever else a loop can visit. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

/* Follows an `attribute` argument such as "function.name" or "0". Without one, gives the item. */
static jinja_value follow(jinja_context *c, jinja_value item, jinja_value path,
                          jinja_value fallback)
{
    for (bool has_more = is_given(path); has_more;) {
        jinja_value key = path;
        const int64_t dot =
            path.type == J_STRING ? ps_jinja_search(c, path, j_text("."), SIDE_LEFT) : -1;
        has_more = dot >= 0;
        if (has_more) {
            key = j_substring(path, 0, dot);
            path = j_substring(path, dot + 1, path.size);
        }
        if (key.type == J_STRING && key.size && *key.text >= '0' && *key.text <= '9') {
            const jinja_value index = ps_jinja_read_int(c, key, 10);
            key = index.type == J_INT ? index : key;
        }
        item = ps_jinja_item(c, item, key);
        if (item.type == J_UNDEFINED && is_given(fallback))
            item = fallback;
    }
    return item;
}

static jinja_value fold_case(jinja_context *c, jinja_value key, jinja_value case_sensitive)
{
    const bool is_folded = key.type == J_STRING && !ps_jinja_truth(case_sensitive);
    return is_folded ? ps_jinja_change_case(c, key, CASE_LOWER) : key;
}

static jinja_value key_of(jinja_context *c, jinja_value item, jinja_value path,
                          jinja_value case_sensitive)
{
    return fold_case(c, follow(c, item, path, j_none()), case_sensitive);
}

static jinja_value no_item(const char *which)
{
    return j_undefined(J_LIST, j_text(which));
}

static jinja_value filter_length(jinja_context *c, const jinja_call *call)
{
    return j_int(ps_jinja_length(c, call->self));
}

static jinja_value filter_list(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    return items.type == J_LIST ? items : j_sequence(J_LIST, ps_jinja_collect(c, items));
}

static jinja_value filter_items(jinja_context *c, const jinja_call *call)
{
    if (call->self.type == J_UNDEFINED)
        return ps_jinja_cursor(c, J_GENERATOR, (jinja_list){0});
    if (call->self.type != J_DICT)
        ps_jinja_fail_type(c, call->self, "a dict for 'items'");
    const jinja_value pairs = ps_jinja_view(c, call->self.dict, J_ITEMS);
    return ps_jinja_cursor(c, J_GENERATOR, ps_jinja_collect(c, pairs));
}

static jinja_value filter_first(jinja_context *c, const jinja_call *call)
{
    jinja_value source = call->self;
    if (source.type == J_STRING)
        source = ps_jinja_slice(c, source, j_none(), j_int(1), j_none());
    const jinja_value items = ps_jinja_iterate(c, source);
    if (!items.size)
        return no_item("first");
    if (source.type == J_GENERATOR)
        source.cursor->position -= items.size - 1;
    return j_at(items, 0);
}

static jinja_value filter_last(jinja_context *c, const jinja_call *call)
{
    if (call->self.type == J_GENERATOR)
        ps_jinja_fail_type(c, call->self, "a list for 'last'");
    if (call->self.type == J_STRING)
        return ps_jinja_item(c, call->self, j_int(-1));
    const jinja_value items = ps_jinja_iterate(c, call->self);
    return items.size ? j_at(items, items.size - 1) : no_item("last");
}

static jinja_value filter_reverse(jinja_context *c, const jinja_call *call)
{
    if (call->self.type == J_STRING)
        return ps_jinja_slice(c, call->self, j_none(), j_none(), j_int(-1));
    const jinja_value items = ps_jinja_iterate(c, call->self);
    jinja_list reversed = {0};
    for (size_t i = items.size; i > 0; i--)
        ps_jinja_push(c, &reversed, j_at(items, i - 1));
    return call->self.type == J_GENERATOR ? j_sequence(J_LIST, reversed)
                                          : ps_jinja_cursor(c, J_GENERATOR, reversed);
}

static jinja_value filter_join(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    const size_t mark = c->text.size;
    for (size_t i = 0; i < items.size; i++) {
        spend(c, 1);
        if (i)
            ps_jinja_print(c, call->at[0]);
        ps_jinja_print(c, follow(c, j_at(items, i), call->at[1], j_none()));
    }
    return ps_jinja_take(c, mark);
}

static jinja_value filter_sum(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    jinja_value sum = call->at[1].type == J_MISSING ? j_int(0) : call->at[1];
    if (sum.type == J_STRING)
        ps_jinja_fail(c, "sum doesn't add strings; join does");
    spend(c, items.size);
    for (size_t i = 0; i < items.size; i++)
        sum = ps_jinja_operate(c, OP_ADD, sum, follow(c, j_at(items, i), call->at[0], j_none()));
    return sum;
}

/* ---- Order ---- */

/* min and max. The variant is the comparison that a better item passes. */
static jinja_value filter_extreme(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    jinja_entry best = {.value = no_item(call->variant == OP_LESS ? "min" : "max")};
    spend(c, items.size);
    for (size_t i = 0; i < items.size; i++) {
        const jinja_value key = key_of(c, j_at(items, i), call->at[1], call->at[0]);
        if (!i || ps_jinja_compare(c, call->variant, key, best.key))
            best = (jinja_entry){key, j_at(items, i)};
    }
    return best.value;
}

static jinja_value filter_unique(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    jinja_dict seen = {0};
    jinja_list unique = {0};
    for (size_t i = 0; i < items.size; i++) {
        ps_jinja_set(c, &seen, key_of(c, j_at(items, i), call->at[1], call->at[0]), j_none());
        if (seen.size > unique.size)
            ps_jinja_push(c, &unique, j_at(items, i));
    }
    return ps_jinja_cursor(c, J_GENERATOR, unique);
}

/* A list with a key for each of the comma-separated paths. */
static jinja_value keys_of(jinja_context *c, jinja_value item, jinja_value paths,
                           jinja_value case_sensitive)
{
    jinja_list keys = {0};
    while (paths.type == J_STRING) {
        const int64_t comma = ps_jinja_search(c, paths, j_text(","), SIDE_LEFT);
        if (comma < 0)
            break;
        ps_jinja_push(c, &keys, key_of(c, item, j_substring(paths, 0, comma), case_sensitive));
        paths = j_substring(paths, comma + 1, paths.size);
    }
    ps_jinja_push(c, &keys, key_of(c, item, paths, case_sensitive));
    return j_sequence(J_LIST, keys);
}

static jinja_value sorted_values(jinja_context *c, jinja_entry *entries, size_t count,
                                 jinja_value reverse)
{
    ps_jinja_sort(c, entries, count, ps_jinja_truth(reverse));
    jinja_list sorted = {0};
    for (size_t i = 0; i < count; i++)
        ps_jinja_push(c, &sorted, entries[i].value);
    return j_sequence(J_LIST, sorted);
}

static jinja_value filter_sort(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    jinja_entry *entries = ps_jinja_alloc(c, items.size, sizeof *entries);
    for (size_t i = 0; i < items.size; i++) {
        const jinja_value item = j_at(items, i);
        entries[i] = (jinja_entry){keys_of(c, item, call->at[2], call->at[1]), item};
    }
    return sorted_values(c, entries, items.size, call->at[0]);
}

static jinja_value filter_dictsort(jinja_context *c, const jinja_call *call)
{
    if (call->self.type != J_DICT)
        ps_jinja_fail_type(c, call->self, "a dict for 'dictsort'");
    const jinja_value by =
        call->at[1].type == J_MISSING ? j_text("key") : ps_jinja_need_string(c, call->at[1]);
    if (!is_text(by, "key") && !is_text(by, "value"))
        ps_jinja_fail(c, "dictsort sorts by 'key' or by 'value'");
    const jinja_value pairs = ps_jinja_view(c, call->self.dict, J_ITEMS);
    jinja_entry *entries = ps_jinja_alloc(c, pairs.size, sizeof *entries);
    for (size_t i = 0; i < pairs.size; i++) {
        const jinja_value pair = pairs.items[i];
        entries[i] =
            (jinja_entry){fold_case(c, pair.items[is_text(by, "value")], call->at[0]), pair};
    }
    return sorted_values(c, entries, pairs.size, call->at[2]);
}

static jinja_value filter_groupby(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    const jinja_value path = call->at[0], fallback = call->at[1];
    jinja_entry *entries = ps_jinja_alloc(c, items.size, sizeof *entries);
    for (size_t i = 0; i < items.size; i++) {
        const jinja_value key = follow(c, j_at(items, i), path, fallback);
        entries[i] = (jinja_entry){fold_case(c, key, call->at[2]), j_at(items, i)};
    }
    ps_jinja_sort(c, entries, items.size, false);
    jinja_list groups = {0};
    for (size_t i = 0; i < items.size;) {
        const jinja_entry first = entries[i];
        jinja_list members = {0};
        do
            ps_jinja_push(c, &members, entries[i++].value);
        while (i < items.size && ps_jinja_equal(c, entries[i].key, first.key));
        jinja_value group =
            ps_jinja_pair(c, follow(c, first.value, path, fallback), j_sequence(J_LIST, members));
        group.is_group = true;
        ps_jinja_push(c, &groups, group);
    }
    return j_sequence(J_LIST, groups);
}

/* ---- Parts ---- */

/* `n_taken` items from `start` on, filled up to `size` when a fill is given. */
static jinja_value filled_part(jinja_context *c, jinja_value items, size_t start, size_t n_taken,
                               size_t size, jinja_value fill)
{
    jinja_list part = {0};
    for (size_t i = 0; i < (is_given(fill) ? size : n_taken); i++)
        ps_jinja_push(c, &part, i < n_taken ? j_at(items, start + i) : fill);
    return j_sequence(J_LIST, part);
}

static size_t need_count(jinja_context *c, jinja_value count)
{
    if (ps_jinja_need_int(c, count) < 1)
        ps_jinja_refuse(c, "a count of less than 1");
    return ps_jinja_need_int(c, count);
}

static jinja_value filter_batch(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    const size_t size = need_count(c, call->at[0]);
    jinja_list parts = {0};
    for (size_t at = 0; at < items.size; at += size)
        ps_jinja_push(c, &parts,
                      filled_part(c, items, at, PS_MIN(size, items.size - at), size, call->at[1]));
    return ps_jinja_cursor(c, J_GENERATOR, parts);
}

static jinja_value filter_slice(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = ps_jinja_iterate(c, call->self);
    const size_t n_parts = need_count(c, call->at[0]), least = items.size / n_parts;
    jinja_list parts = {0};
    for (size_t at = 0; parts.size < n_parts;) {
        const size_t n_taken = least + (parts.size < items.size % n_parts);
        ps_jinja_push(c, &parts, filled_part(c, items, at, n_taken, least + 1, call->at[1]));
        at += n_taken;
    }
    return ps_jinja_cursor(c, J_GENERATOR, parts);
}

/* ---- Filters that apply another filter or a test ---- */

/* The filter or test that argument `number` names, with the arguments after it in `rest`. */
static const jinja_builtin *named_builtin(jinja_context *c, const jinja_call *call, size_t number,
                                          bool is_test, jinja_arguments *rest)
{
    *rest = *call->arguments;
    const jinja_value name = ps_jinja_need_string(c, rest->positional.items[number]);
    rest->positional.items += number + 1;
    rest->positional.size -= number + 1;
    const jinja_builtin *builtin = is_test ? ps_jinja_find_test(name) : ps_jinja_find_filter(name);
    if (!builtin)
        ps_jinja_refuse(c, "the %s '%.*s'", is_test ? "test" : "filter", J_TEXT(name));
    return builtin;
}

/* These filters take anything false, None included, as empty. */
static jinja_value iterate_if_true(jinja_context *c, jinja_value value)
{
    return ps_jinja_truth(value) ? ps_jinja_iterate(c, value) : j_sequence(J_LIST, (jinja_list){0});
}

static jinja_value filter_map(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = iterate_if_true(c, call->self);
    const jinja_dict *keywords = &call->arguments->keywords;
    jinja_list mapped = {0};
    if (items.size && call->arguments->positional.size) {
        jinja_arguments rest;
        const jinja_builtin *filter = named_builtin(c, call, 0, false, &rest);
        for (size_t i = 0; i < items.size; i++)
            ps_jinja_push(c, &mapped, ps_jinja_call_builtin(c, filter, j_at(items, i), &rest));
    } else if (items.size) {
        const jinja_value *path = ps_jinja_find(c, keywords, j_text("attribute"));
        const jinja_value *fallback = ps_jinja_find(c, keywords, j_text("default"));
        if (!path || keywords->size != (fallback ? 2 : 1))
            ps_jinja_fail(c, "map needs a filter's name, or attribute= and perhaps default=");
        for (size_t i = 0; i < items.size; i++)
            ps_jinja_push(c, &mapped,
                          follow(c, j_at(items, i), *path, fallback ? *fallback : j_none()));
    }
    return ps_jinja_cursor(c, J_GENERATOR, mapped);
}

enum { SELECT = 0, REJECT = 1, BY_ATTRIBUTE = 2 };

static jinja_value filter_select(jinja_context *c, const jinja_call *call)
{
    const jinja_value items = iterate_if_true(c, call->self);
    const jinja_list positional = call->arguments->positional;
    const size_t n_paths = call->variant & BY_ATTRIBUTE ? 1 : 0;
    jinja_list selected = {0};
    if (!items.size)
        return ps_jinja_cursor(c, J_GENERATOR, selected);
    if (positional.size < n_paths)
        ps_jinja_fail(c, "selectattr and rejectattr need an attribute's name");
    jinja_arguments rest;
    const jinja_builtin *test =
        positional.size > n_paths ? named_builtin(c, call, n_paths, true, &rest) : NULL;
    spend(c, items.size);
    for (size_t i = 0; i < items.size; i++) {
        jinja_value verdict =
            follow(c, j_at(items, i), n_paths ? positional.items[0] : j_none(), j_none());
        if (test)
            verdict = ps_jinja_call_builtin(c, test, verdict, &rest);
        if (ps_jinja_truth(verdict) != (call->variant & REJECT))
            ps_jinja_push(c, &selected, j_at(items, i));
    }
    return ps_jinja_cursor(c, J_GENERATOR, selected);
}

const jinja_builtin *ps_jinja_find_sequence_filter(jinja_value name)
{
    static const jinja_builtin filters[] = {
        {"batch", filter_batch, "linecount fill_with?", 0},
        {"count", filter_length, "", 0},
        {"dictsort", filter_dictsort, "case_sensitive? by? reverse?", 0},
        {"first", filter_first, "", 0},
        {"groupby", filter_groupby, "attribute default? case_sensitive?", 0},
        {"items", filter_items, "", 0},
        {"join", filter_join, "d? attribute?", 0},
        {"last", filter_last, "", 0},
        {"length", filter_length, "", 0},
        {"list", filter_list, "", 0},
        {"map", filter_map, "*", 0},
        {"max", filter_extreme, "case_sensitive? attribute?", OP_GREATER},
        {"min", filter_extreme, "case_sensitive? attribute?", OP_LESS},
        {"reject", filter_select, "*", REJECT},
        {"rejectattr", filter_select, "*", REJECT | BY_ATTRIBUTE},
        {"reverse", filter_reverse, "", 0},
        {"select", filter_select, "*", SELECT},
        {"selectattr", filter_select, "*", SELECT | BY_ATTRIBUTE},
        {"slice", filter_slice, "slices fill_with?", 0},
        {"sort", filter_sort, "reverse? case_sensitive? attribute?", 0},
        {"sum", filter_sum, "attribute? start?", 0},
        {"unique", filter_unique, "case_sensitive? attribute?", 0},
        {0},
    };
    return ps_jinja_find_builtin(filters, name);
}
