/* Python's two ways to format a string: `format % values` and `format.format(values)`. */
#include <ctype.h>
#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

/* How to write one value. Characters that weren't given are 0. */
typedef struct {
    jinja_value fill;
    char align; /* one of < > ^, or = to fill between the sign and the digits */
    char sign;  /* what a positive number gets */
    char grouping;
    char type;
    bool is_alternate;
    int64_t width, precision; /* the precision is -1 when not given */
} field_style;

typedef struct {
    jinja_context *c;
    jinja_value text;
    size_t at;
} reader;

/* Takes the next byte if it is one of `choices`; otherwise gives 0. */
static char accept(reader *r, const char *choices)
{
    const char next = r->at < r->text.size ? r->text.text[r->at] : 0;
    if (!next || !strchr(choices, next))
        return 0;
    r->at++;
    return next;
}

static jinja_value read_until(reader *r, const char *ends)
{
    const size_t start = r->at;
    while (r->at < r->text.size && (!r->text.text[r->at] || !strchr(ends, r->text.text[r->at])))
        r->at++;
    spend(r->c, r->at - start);
    return j_string(r->text.text + start, r->at - start);
}

static int64_t read_count(reader *r)
{
    int64_t count = 0;
    for (char digit; (digit = accept(r, "0123456789")); spend(r->c, 1))
        count = PS_MIN(count * 10 + (digit - '0'), INT32_MAX);
    return count;
}

static bool is_one_of(char type, const char *types)
{
    return type && strchr(types, type);
}

/* ---- Writing a field ---- */

static void put_padded(jinja_context *c, const field_style *style, const char *prefix,
                       jinja_value body)
{
    const int64_t margin = style->width - (int64_t)(strlen(prefix) + ps_jinja_length(c, body));
    const int64_t before = style->align == '>' ? margin : style->align == '^' ? margin / 2 : 0;
    const int64_t inside = style->align == '=' ? margin : 0;
    ps_jinja_print_repeated(c, style->fill, before);
    ps_jinja_put_text(c, prefix);
    ps_jinja_print_repeated(c, style->fill, inside);
    ps_jinja_print(c, body);
    ps_jinja_print_repeated(c, style->fill, margin - before - inside);
}

static void put_string(jinja_context *c, const field_style *style, jinja_value string)
{
    if (style->precision >= 0)
        string = ps_jinja_slice(c, string, j_none(), j_int(style->precision), j_none());
    put_padded(c, style, "", string);
}

/* Puts separators into the whole part of `digits`, which is zero-terminated. */
static jinja_value group_digits(jinja_context *c, const field_style *style, jinja_value digits)
{
    const bool is_decimal = !is_one_of(style->type, "boxX");
    const size_t n_whole = is_decimal ? strspn(digits.text, "0123456789") : digits.size;
    if (style->align == '=' && is_text(style->fill, "0"))
        ps_jinja_refuse(c, "padding grouped digits with zeros");
    const size_t mark = c->text.size;
    for (size_t i = 0; i < digits.size; i++) {
        if (i && i < n_whole && (n_whole - i) % (is_decimal ? 3 : 4) == 0)
            ps_jinja_put(c, &style->grouping, 1);
        ps_jinja_put(c, digits.text + i, 1);
    }
    return ps_jinja_take(c, mark);
}

static void put_number(jinja_context *c, const field_style *style, bool is_negative,
                       jinja_value digits)
{
    char prefix[4] = {is_negative ? '-' : style->sign == '-' ? 0 : style->sign};
    if (style->is_alternate && is_one_of(style->type, "boxX"))
        memcpy(prefix + strlen(prefix), (char[]){'0', style->type}, 2);
    if (style->grouping)
        digits = group_digits(c, style, digits);
    if (isupper(style->type))
        digits = ps_jinja_change_case(c, digits, CASE_UPPER);
    put_padded(c, style, prefix, digits);
}

/* For an integer, the precision is the least number of digits. */
static void put_integer(jinja_context *c, const field_style *style, jinja_int integer)
{
    const char type = style->type;
    const size_t mark = c->text.size;
    if (type == 'c') {
        ps_jinja_put_character(c, integer == (int32_t)integer ? (int32_t)integer : -1);
        put_padded(c, style, "", ps_jinja_take(c, mark));
        return;
    }
    ps_jinja_print_digits(c, integer,
                          type == 'b'             ? 2
                          : type == 'o'           ? 8
                          : is_one_of(type, "xX") ? 16
                                                  : 10);
    const jinja_value digits = ps_jinja_take(c, mark);
    ps_jinja_print_repeated(c, j_text("0"), style->precision - digits.size);
    ps_jinja_print(c, digits);
    put_number(c, style, integer < 0, ps_jinja_take(c, mark));
}

/* A precision without a type is 'g', but keeps a digit after the point. */
static void put_general_float(jinja_context *c, double size, int precision)
{
    const size_t mark = c->text.size;
    ps_jinja_printf(c, "%.*g", precision, size);
    const jinja_value text = ps_jinja_take(c, mark);
    const bool is_whole = strspn(text.text, "0123456789") == text.size;
    if (!is_whole || (int)text.size < precision) {
        ps_jinja_print(c, text);
        ps_jinja_put_text(c, is_whole ? ".0" : "");
        return;
    }
    int n_digits = (int)text.size;
    while (n_digits > 1 && text.text[n_digits - 1] == '0')
        n_digits--;
    ps_jinja_printf(c, "%.*e", n_digits - 1, size);
}

static void put_float(jinja_context *c, const field_style *style, double real)
{
    const int precision = style->precision < 0 ? 6 : (int)PS_MIN(style->precision, 1024);
    const double size = fabs(real) * (style->type == '%' ? 100 : 1);
    const bool is_alternate = style->is_alternate;
    const size_t mark = c->text.size;
    if (!style->type && style->precision < 0)
        ps_jinja_print(c, j_float(size));
    else if (!style->type)
        put_general_float(c, size, precision);
    else if (is_one_of(style->type, "eE"))
        ps_jinja_printf(c, is_alternate ? "%#.*e" : "%.*e", precision, size);
    else if (is_one_of(style->type, "gG"))
        ps_jinja_printf(c, is_alternate ? "%#.*g" : "%.*g", precision, size);
    else
        ps_jinja_printf(c, is_alternate ? "%#.*f" : "%.*f", precision, size);
    ps_jinja_put_text(c, style->type == '%' ? "%" : "");
    put_number(c, style, signbit(real) && !isnan(real), ps_jinja_take(c, mark));
}

/* str() for 's', repr() for 'r'. */
static jinja_value convert(jinja_context *c, jinja_value value, char conversion)
{
    if (conversion == 's')
        return ps_jinja_to_string(c, value);
    if (conversion != 'r')
        ps_jinja_refuse(c, "the conversion '%c'", conversion ? conversion : ' ');
    const size_t mark = c->text.size;
    ps_jinja_print_repr(c, value);
    return ps_jinja_take(c, mark);
}

/* ---- format % values ---- */

typedef struct {
    jinja_value all; /* a tuple, or a single value */
    size_t n_used;
} percent_values;

static size_t count_values(const percent_values *values)
{
    return values->all.type == J_TUPLE ? values->all.size : 1;
}

static jinja_value next_value(jinja_context *c, percent_values *values)
{
    if (values->n_used >= count_values(values))
        ps_jinja_fail(c, "too few values for the format");
    values->n_used++;
    return values->all.type == J_TUPLE ? values->all.items[values->n_used - 1] : values->all;
}

static int64_t read_percent_count(reader *r, percent_values *values)
{
    return accept(r, "*") ? ps_jinja_need_int(r->c, next_value(r->c, values)) : read_count(r);
}

static field_style read_percent_style(reader *r, percent_values *values)
{
    field_style style = {.fill = j_text(" "), .align = '>', .precision = -1};
    bool is_left = false, has_zeros = false;
    for (char flag; (flag = accept(r, "-0#+ ")); spend(r->c, 1)) {
        is_left |= flag == '-';
        has_zeros |= flag == '0';
        style.is_alternate |= flag == '#';
        if (flag == '+' || (flag == ' ' && !style.sign))
            style.sign = flag;
    }
    style.width = read_percent_count(r, values);
    if (accept(r, ".")) {
        const int64_t precision = read_percent_count(r, values);
        style.precision = PS_MAX(precision, 0);
    }
    accept(r, "hlL");
    style.type = accept(r, "sracdiuoxXeEfFgG");
    if (!style.type)
        ps_jinja_fail(r->c, "a %% in the format has no known type");
    if (is_left || style.width < 0) {
        style.align = '<';
        style.width = PS_MAX(style.width, -style.width);
    } else if (has_zeros && !is_one_of(style.type, "srac")) {
        style.align = '=';
        style.fill = j_text("0");
    }
    return style;
}

static jinja_value read_keyed_value(reader *r, percent_values *values)
{
    const jinja_value key = read_until(r, ")");
    if (!accept(r, ")") || values->all.type != J_DICT)
        ps_jinja_fail(r->c, "%%(name) needs a closing bracket and a dict");
    const jinja_value *found = ps_jinja_find(r->c, values->all.dict, key);
    if (!found)
        ps_jinja_fail_type(r->c, j_undefined(J_DICT, key), "");
    values->n_used = 1;
    return *found;
}

static void put_percent_field(reader *r, percent_values *values)
{
    jinja_context *c = r->c;
    jinja_value value = accept(r, "(") ? read_keyed_value(r, values) : (jinja_value){0};
    const field_style style = read_percent_style(r, values);
    if (value.type == J_MISSING)
        value = next_value(c, values);
    if (is_one_of(style.type, "sra")) {
        const jinja_value string = convert(c, value, style.type);
        put_string(c, &style, r->text.is_markup ? ps_jinja_escape(c, string) : string);
    } else if (is_one_of(style.type, "eEfFgG")) {
        put_float(c, &style, ps_jinja_need_float(c, value));
    } else if (style.type == 'c' && value.type == J_STRING && ps_jinja_length(c, value) == 1) {
        put_padded(c, &style, "", value);
    } else if (value.type == J_FLOAT && is_one_of(style.type, "diu")) {
        put_integer(c, &style, ps_jinja_float_to_int(c, value.real));
    } else {
        ps_jinja_need_int(c, value);
        put_integer(c, &style, value.integer);
    }
}

jinja_value ps_jinja_format_percent(jinja_context *c, jinja_value format, jinja_value values)
{
    reader r = {c, format, 0};
    percent_values source = {values, 0};
    const size_t mark = c->text.size;
    for (ps_jinja_print(c, read_until(&r, "%")); accept(&r, "%");
         ps_jinja_print(c, read_until(&r, "%"))) {
        if (accept(&r, "%"))
            ps_jinja_put_text(c, "%");
        else
            put_percent_field(&r, &source);
    }
    /* Python lets anything with items go unused, since it might have been meant for %(name). */
    const bool may_go_unused = values.type == J_DICT || values.type == J_LIST ||
                               values.type == J_RANGE || values.type == J_UNDEFINED;
    if (source.n_used < count_values(&source) && !may_go_unused)
        ps_jinja_fail(c, "too many values for the format");
    jinja_value result = ps_jinja_take(c, mark);
    result.is_markup = format.is_markup;
    return result;
}

/* ---- format.format(values) ---- */

static field_style read_brace_style(jinja_context *c, jinja_value text, bool is_numeric)
{
    field_style style = {.precision = -1};
    reader r = {c, text, 0};
    if (text.size)
        ps_jinja_next_character(text, &r.at);
    const jinja_value first = j_substring(text, 0, r.at);
    style.align = accept(&r, "<>^=");
    if (style.align) {
        style.fill = first;
    } else {
        r.at = 0;
        style.align = accept(&r, "<>^=");
    }
    style.sign = accept(&r, "+- ");
    style.is_alternate = accept(&r, "#");
    const bool has_zeros = accept(&r, "0");
    if (style.fill.type == J_MISSING)
        style.fill = j_text(has_zeros ? "0" : " ");
    if (!style.align)
        style.align = !is_numeric ? '<' : has_zeros ? '=' : '>';
    style.width = read_count(&r);
    style.grouping = accept(&r, ",_");
    if (accept(&r, "."))
        style.precision = read_count(&r);
    style.type = accept(&r, is_numeric ? "bcdoxXeEfFgG%" : "s");
    if (r.at < text.size ||
        (!is_numeric && (style.sign || style.is_alternate || style.grouping || style.align == '=')))
        ps_jinja_fail(c, "the format '%.*s' doesn't suit its value", J_TEXT(text));
    return style;
}

static void put_styled(jinja_context *c, jinja_value value, jinja_value style_text)
{
    if (!style_text.size) {
        ps_jinja_print(c, value);
        return;
    }
    const field_style style = read_brace_style(c, style_text, is_number(value));
    const bool wants_integer =
        is_one_of(style.type, "bcdoxX") || (!style.type && is_integer(value));
    if (!is_number(value))
        put_string(c, &style, ps_jinja_need_string(c, value));
    else if (!wants_integer)
        put_float(c, &style, ps_jinja_need_float(c, value));
    else if (is_integer(value) && style.precision < 0)
        put_integer(c, &style, value.integer);
    else
        ps_jinja_fail(c, "the format '%.*s' doesn't suit its value", J_TEXT(style_text));
}

/* A part of a field's name is a number if it can be. */
static jinja_value read_key(reader *r, const char *ends)
{
    const jinja_value key = read_until(r, ends);
    const bool starts_with_digit = key.size && isdigit((unsigned char)*key.text);
    const jinja_value number = starts_with_digit ? ps_jinja_read_int(r->c, key, 10) : key;
    return number.type == J_INT ? number : key;
}

/* The value that a name such as "", "0", "user.name" or "0[key]" selects. */
static jinja_value read_field_value(reader *r, const jinja_arguments *arguments, size_t *n_unnamed)
{
    jinja_value key = read_key(r, ".[!:}");
    if (key.type == J_STRING && !key.size)
        key = j_int((*n_unnamed)++);
    const jinja_value *found = ps_jinja_find(r->c, &arguments->keywords, key);
    if (key.type == J_INT && key.integer < (jinja_int)arguments->positional.size)
        found = &arguments->positional.items[key.integer];
    if (!found) {
        key = ps_jinja_to_string(r->c, key);
        ps_jinja_fail(r->c, "no value for the field '%.*s' of the format", J_TEXT(key));
    }
    jinja_value value = *found;
    for (char step; (step = accept(r, ".["));) {
        if (step == '.') {
            value = ps_jinja_attribute(r->c, value, read_until(r, ".[!:}"));
        } else {
            value = ps_jinja_item(r->c, value, read_key(r, "]"));
            accept(r, "]");
        }
    }
    return value;
}

/* Starts after the opening brace. A field's style may hold fields, one level deep. */
static void put_brace_field(reader *r, const jinja_arguments *arguments, size_t *n_unnamed,
                            bool is_nested)
{
    jinja_context *c = r->c;
    jinja_value value = read_field_value(r, arguments, n_unnamed);
    if (accept(r, "!"))
        value = convert(c, value, accept(r, "sra"));
    const size_t mark = c->text.size;
    for (bool has_style = accept(r, ":"); has_style;) {
        ps_jinja_print(c, read_until(r, "{}"));
        has_style = !is_nested && accept(r, "{");
        if (has_style)
            put_brace_field(r, arguments, n_unnamed, true);
    }
    if (!accept(r, "}"))
        ps_jinja_fail(c, "a field of the format isn't closed");
    put_styled(c, value, ps_jinja_take(c, mark));
    if (r->text.is_markup && !value.is_markup)
        ps_jinja_print(c, ps_jinja_escape(c, ps_jinja_take(c, mark)));
}

jinja_value ps_jinja_format_method(jinja_context *c, const jinja_call *call)
{
    reader r = {c, call->self, 0};
    size_t n_unnamed = 0;
    const size_t mark = c->text.size;
    for (;;) {
        ps_jinja_print(c, read_until(&r, "{}"));
        const char brace[] = {accept(&r, "{}"), 0};
        if (!*brace)
            break;
        if (accept(&r, brace))
            ps_jinja_put_text(c, brace);
        else if (*brace == '{')
            put_brace_field(&r, call->arguments, &n_unnamed, false);
        else
            ps_jinja_fail(c, "a single '}' in the format");
    }
    jinja_value result = ps_jinja_take(c, mark);
    result.is_markup = call->self.is_markup;
    return result;
}
