/* transformers' tojson filter, which is Python's json.dumps. */
#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

typedef struct {
    bool ensure_ascii, sort_keys;
    jinja_value indent; /* J_MISSING for one line */
    jinja_value comma, colon;
} json_style;

static void write_escape(jinja_context *c, int32_t code)
{
    static const char special[] = {'"', '\\', '\n', '\r', '\t', '\b', '\f'};
    const char *found = code < 0x80 ? memchr(special, code, sizeof special) : NULL;
    if (found)
        ps_jinja_put(c, (char[]){'\\', "\"\\nrtbf"[found - special]}, 2);
    else if (code < 0x10000)
        ps_jinja_printf(c, "\\u%04x", code);
    else
        ps_jinja_printf(c, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
}

static void write_string(jinja_context *c, const json_style *style, jinja_value string)
{
    ps_jinja_put_text(c, "\"");
    spend(c, string.size / 4);
    size_t written = 0;
    for (size_t at = 0; at < string.size;) {
        const unsigned char byte = string.text[at];
        if (byte >= ' ' && byte != '"' && byte != '\\' && (byte < 0x7F || !style->ensure_ascii)) {
            at++;
            continue;
        }
        ps_jinja_put(c, string.text + written, at - written);
        write_escape(c, ps_jinja_next_character(string, &at));
        written = at;
    }
    ps_jinja_put(c, string.text + written, string.size - written);
    ps_jinja_put_text(c, "\"");
}

static void write_scalar(jinja_context *c, jinja_value value)
{
    if (value.type == J_NONE)
        ps_jinja_put_text(c, "null");
    else if (value.type == J_BOOL)
        ps_jinja_put_text(c, value.integer ? "true" : "false");
    else if (value.type == J_FLOAT && !isfinite(value.real))
        ps_jinja_put_text(c, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (is_number(value))
        ps_jinja_print(c, value);
    else
        ps_jinja_fail_type(c, value, "something that JSON can hold");
}

static void write_key(jinja_context *c, const json_style *style, jinja_value key)
{
    if (key.type == J_STRING) {
        write_string(c, style, key);
    } else {
        ps_jinja_put_text(c, "\"");
        write_scalar(c, key);
        ps_jinja_put_text(c, "\"");
    }
    ps_jinja_print(c, style->colon);
}

static void start_line(jinja_context *c, const json_style *style, int level)
{
    if (style->indent.type == J_MISSING)
        return;
    ps_jinja_put_text(c, "\n");
    ps_jinja_print_repeated(c, style->indent, level);
}

static const jinja_entry *ordered_entries(jinja_context *c, const json_style *style,
                                          const jinja_dict *dict)
{
    if (!style->sort_keys || !dict->size)
        return dict->entries;
    jinja_entry *entries = ps_jinja_alloc(c, dict->size, sizeof *entries);
    memcpy(entries, dict->entries, dict->size * sizeof *entries);
    ps_jinja_sort(c, entries, dict->size, false);
    return entries;
}

static void write_value(jinja_context *c, const json_style *style, jinja_value value, int level)
{
    if (value.type == J_STRING) {
        write_string(c, style, value);
        return;
    }
    const bool is_dict = value.type == J_DICT;
    if (!is_dict && !is_list_or_tuple(value)) {
        write_scalar(c, value);
        return;
    }
    const jinja_entry *entries = is_dict ? ordered_entries(c, style, value.dict) : NULL;
    const size_t size = ps_jinja_length(c, value);
    descend(c);
    ps_jinja_put_text(c, is_dict ? "{" : "[");
    for (size_t i = 0; i < size; i++) {
        if (i)
            ps_jinja_print(c, style->comma);
        start_line(c, style, level + 1);
        if (entries)
            write_key(c, style, entries[i].key);
        write_value(c, style, entries ? entries[i].value : value.items[i], level + 1);
    }
    if (size)
        start_line(c, style, level);
    ps_jinja_put_text(c, is_dict ? "}" : "]");
    ascend(c);
}

jinja_value ps_jinja_tojson(jinja_context *c, const jinja_call *call)
{
    const jinja_value indent = call->at[1], separators = call->at[2];
    json_style style = {.ensure_ascii = ps_jinja_truth(call->at[0]),
                        .sort_keys = ps_jinja_truth(call->at[3]),
                        .comma = j_text(is_given(indent) ? "," : ", "),
                        .colon = j_text(": ")};
    if (is_given(indent))
        style.indent = ps_jinja_indentation(c, indent);
    if (is_given(separators)) {
        const jinja_value pair = ps_jinja_iterate(c, separators);
        if (pair.size != 2)
            ps_jinja_fail(c, "tojson expects two separators");
        style.comma = ps_jinja_need_string(c, j_at(pair, 0));
        style.colon = ps_jinja_need_string(c, j_at(pair, 1));
    }
    const size_t mark = c->text.size;
    write_value(c, &style, call->self, 0);
    return ps_jinja_take(c, mark);
}
