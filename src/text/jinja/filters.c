/* Filters on strings, numbers and single values. */
#include <math.h>
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

static jinja_value or_default(jinja_value argument, jinja_value otherwise)
{
    return argument.type == J_MISSING ? otherwise : argument;
}

static jinja_value filter_default(jinja_context *c, const jinja_call *call)
{
    (void)c;
    const bool is_absent = call->self.type == J_UNDEFINED ||
                           (ps_jinja_truth(call->at[1]) && !ps_jinja_truth(call->self));
    return is_absent ? or_default(call->at[0], j_text("")) : call->self;
}

static jinja_value filter_attr(jinja_context *c, const jinja_call *call)
{
    const jinja_value name = ps_jinja_need_string(c, call->at[0]);
    return or_default(ps_jinja_own_attribute(c, call->self, name),
                      j_undefined(call->self.type, name));
}

/* ---- Strings ---- */

/* The variant marks the string as safe. */
static jinja_value filter_string(jinja_context *c, const jinja_call *call)
{
    jinja_value string = ps_jinja_to_string(c, call->self);
    string.is_markup |= call->variant;
    return string;
}

/* The variant escapes markup too. */
static jinja_value filter_escape(jinja_context *c, const jinja_call *call)
{
    jinja_value value = call->self;
    value.is_markup &= !call->variant;
    return ps_jinja_escape(c, value);
}

static jinja_value filter_case(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_change_case(c, ps_jinja_to_string(c, call->self), call->variant);
}

/* Unlike str.title(), it starts a word only after white space, a hyphen or an opening bracket. */
static jinja_value filter_title(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = ps_jinja_to_string(c, call->self);
    const size_t mark = c->text.size;
    for (size_t at = 0; at < string.size;) {
        const size_t start = at;
        size_t second = at;
        ps_jinja_next_character(string, &second);
        while (at < string.size) {
            const int32_t code = ps_jinja_next_character(string, &at);
            if (ps_jinja_is_space(code) || (code && code < 0x80 && strchr("-({[<", code)))
                break;
        }
        ps_jinja_print(c, ps_jinja_change_case(c, j_substring(string, start, second), CASE_UPPER));
        ps_jinja_print(c, ps_jinja_change_case(c, j_substring(string, second, at), CASE_LOWER));
    }
    return ps_jinja_take(c, mark);
}

static jinja_value filter_trim(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_strip(c, ps_jinja_to_string(c, call->self), call->at[0], SIDE_BOTH);
}

static jinja_value filter_center(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_pad(c, &(jinja_call){.self = ps_jinja_to_string(c, call->self),
                                         .at = {or_default(call->at[0], j_int(80))},
                                         .variant = SIDE_BOTH});
}

static jinja_value filter_replace(jinja_context *c, const jinja_call *call)
{
    jinja_call method = {.self = ps_jinja_to_string(c, call->self),
                         .at = {ps_jinja_to_string(c, call->at[0]),
                                ps_jinja_to_string(c, call->at[1]),
                                is_given(call->at[2]) ? call->at[2] : j_int(-1)}};
    method.self.is_markup = false;
    return ps_jinja_replace(c, &method);
}

static jinja_value filter_format(jinja_context *c, const jinja_call *call)
{
    jinja_dict keywords = call->arguments->keywords;
    const jinja_list positional = call->arguments->positional;
    if (keywords.size && positional.size)
        ps_jinja_fail(c, "format takes positional or keyword arguments, not both");
    return ps_jinja_format_percent(c, ps_jinja_to_string(c, call->self),
                                   keywords.size ? (jinja_value){.type = J_DICT, .dict = &keywords}
                                                 : j_sequence(J_TUPLE, positional));
}

jinja_value ps_jinja_indentation(jinja_context *c, jinja_value width)
{
    return width.type == J_STRING ? width : ps_jinja_operate(c, OP_MULTIPLY, j_text(" "), width);
}

static jinja_value filter_indent(jinja_context *c, const jinja_call *call)
{
    const jinja_value indentation = ps_jinja_indentation(c, or_default(call->at[0], j_int(4)));
    const bool with_first = ps_jinja_truth(call->at[1]), with_blank = ps_jinja_truth(call->at[2]);
    const jinja_value string = ps_jinja_need_string(c, call->self);
    const jinja_list lines =
        ps_jinja_split_lines(c, ps_jinja_concatenate(c, string, j_text("\n")), false);
    const size_t mark = c->text.size;
    for (size_t i = 0; i < lines.size; i++) {
        ps_jinja_put_text(c, i ? "\n" : "");
        if (i ? lines.items[i].size || with_blank : with_first)
            ps_jinja_print(c, indentation);
        ps_jinja_print(c, lines.items[i]);
    }
    jinja_value indented = ps_jinja_take(c, mark);
    indented.is_markup = string.is_markup;
    return indented;
}

static jinja_value filter_truncate(jinja_context *c, const jinja_call *call)
{
    const int64_t length = ps_jinja_int_or(c, call->at[0], 255);
    const jinja_value end = or_default(call->at[2], j_text("..."));
    const int64_t leeway = is_given(call->at[3]) ? ps_jinja_need_int(c, call->at[3]) : 5;
    const int64_t n_kept = length - (int64_t)ps_jinja_length(c, end);
    if (n_kept < 0 || leeway < 0)
        ps_jinja_fail(c, "truncate's length or leeway is too small");
    if ((int64_t)ps_jinja_length(c, call->self) <= length + leeway)
        return call->self;
    jinja_value kept =
        ps_jinja_slice(c, ps_jinja_need_string(c, call->self), j_none(), j_int(n_kept), j_none());
    const int64_t space = ps_jinja_search(c, kept, j_text(" "), SIDE_RIGHT);
    if (space >= 0 && !ps_jinja_truth(call->at[1]))
        kept = j_substring(kept, 0, space);
    return ps_jinja_operate(c, OP_ADD, kept, end);
}

static jinja_value filter_wordcount(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = ps_jinja_to_string(c, call->self);
    size_t n_words = 0;
    bool in_word = false;
    spend(c, string.size);
    for (size_t at = 0; at < string.size;) {
        const int32_t code = ps_jinja_next_character(string, &at);
        const bool was_in_word = in_word;
        in_word = code == '_' || ps_jinja_is_alphanumeric(code);
        n_words += in_word && !was_in_word;
    }
    return j_int(n_words);
}

/* ---- Numbers ---- */

static jinja_value filter_abs(jinja_context *c, const jinja_call *call)
{
    const double real = ps_jinja_need_float(c, call->self);
    if (signbit(real))
        return ps_jinja_negate(c, call->self);
    return is_integer(call->self) ? j_int(call->self.integer) : call->self;
}

/* Python's float(), or J_MISSING. */
static jinja_value to_float(jinja_context *c, jinja_value value)
{
    if (value.type == J_STRING)
        return ps_jinja_read_float(c, value);
    if (is_number(value) || value.type == J_UNDEFINED)
        return j_float(ps_jinja_need_float(c, value));
    return (jinja_value){0};
}

static jinja_value filter_float(jinja_context *c, const jinja_call *call)
{
    return or_default(to_float(c, call->self), or_default(call->at[0], j_float(0)));
}

static jinja_value filter_int(jinja_context *c, const jinja_call *call)
{
    jinja_value number = call->self;
    if (number.type == J_STRING)
        number = ps_jinja_read_int(c, number, ps_jinja_int_or(c, call->at[1], 10));
    if (is_integer(number))
        return j_int(number.integer);
    number = to_float(c, call->self);
    if (number.type == J_MISSING || isnan(number.real) ||
        (isinf(number.real) && call->self.type == J_STRING))
        return or_default(call->at[0], j_int(0));
    return j_int(ps_jinja_float_to_int(c, number.real));
}

/* Python's round(): ties go to the even digit. */
static jinja_value round_to_nearest(jinja_context *c, jinja_value number, int64_t n_decimals)
{
    enum { MOST_DECIMALS = 340 }; /* no double has a digit that matters beyond these */
    const double real = ps_jinja_need_float(c, number);
    if (n_decimals < 0) {
        const double unit = pow(10, (double)PS_MIN(-n_decimals, 308));
        const double rounded = nearbyint(real / unit) * unit;
        return is_integer(number) ? j_int(ps_jinja_float_to_int(c, rounded)) : j_float(rounded);
    }
    if (is_integer(number))
        return j_int(number.integer);
    const size_t mark = c->text.size;
    ps_jinja_printf(c, "%.*f", (int)PS_MIN(n_decimals, MOST_DECIMALS), real);
    return j_float(strtod(ps_jinja_take(c, mark).text, NULL));
}

static jinja_value filter_round(jinja_context *c, const jinja_call *call)
{
    const int64_t n_decimals = ps_jinja_int_or(c, call->at[0], 0);
    const jinja_value method = ps_jinja_need_string(c, or_default(call->at[1], j_text("common")));
    if (is_text(method, "common"))
        return round_to_nearest(c, call->self, n_decimals);
    if (!is_text(method, "ceil") && !is_text(method, "floor"))
        ps_jinja_fail(c, "round's method must be common, ceil or floor");
    const double scale = pow(10, (double)n_decimals);
    const double scaled = ps_jinja_need_float(c, call->self) * scale;
    const double whole = is_text(method, "ceil") ? ceil(scaled) : floor(scaled);
    return ps_jinja_operate(c, OP_DIVIDE, j_int(ps_jinja_float_to_int(c, whole)), j_float(scale));
}

const jinja_builtin *ps_jinja_find_filter(jinja_value name)
{
    static const jinja_builtin filters[] = {
        {"abs", filter_abs, "", 0},
        {"attr", filter_attr, "name", 0},
        {"capitalize", filter_case, "", CASE_CAPITALIZE},
        {"center", filter_center, "width?", 0},
        {"d", filter_default, "default_value? boolean?", 0},
        {"default", filter_default, "default_value? boolean?", 0},
        {"e", filter_escape, "", false},
        {"escape", filter_escape, "", false},
        {"float", filter_float, "default?", 0},
        {"forceescape", filter_escape, "", true},
        {"format", filter_format, "*", 0},
        {"indent", filter_indent, "width? first? blank?", 0},
        {"int", filter_int, "default? base?", 0},
        {"lower", filter_case, "", CASE_LOWER},
        {"replace", filter_replace, "old new count?", 0},
        {"round", filter_round, "precision? method?", 0},
        {"safe", filter_string, "", true},
        {"string", filter_string, "", false},
        {"title", filter_title, "", 0},
        {"tojson", ps_jinja_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
        {"trim", filter_trim, "chars?", 0},
        {"truncate", filter_truncate, "length? killwords? end? leeway?", 0},
        {"upper", filter_case, "", CASE_UPPER},
        {"wordcount", filter_wordcount, "", 0},
        {0},
    };
    const jinja_builtin *filter = ps_jinja_find_builtin(filters, name);
    return filter ? filter : ps_jinja_find_sequence_filter(name);
}
