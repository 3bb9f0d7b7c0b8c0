/* Python's str() and repr(). */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/unicode.h"

/* What a round trip through printf and strtod costs, in steps. */
enum { ROUND_TRIP_STEPS = 200 };

void ps_jinja_print_repeated(jinja_context *c, jinja_value string, int64_t count)
{
    if (count <= 0 || !string.size)
        return;
    ps_jinja_check_size(c, PS_MIN(count, INT32_MAX) * string.size);
    for (int64_t i = 0; i < count; i++)
        ps_jinja_put(c, string.text, string.size);
}

void ps_jinja_print_code(jinja_context *c, int32_t code)
{
    ps_jinja_printf(c, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
}

void ps_jinja_print_digits(jinja_context *c, jinja_int integer, int base)
{
    char digits[128];
    size_t start = sizeof digits;
    do {
        digits[--start] = "0123456789abcdef"[abs((int)(integer % base))];
        integer /= base;
    } while (integer);
    spend(c, sizeof digits - start);
    ps_jinja_put(c, digits + start, sizeof digits - start);
}

typedef struct {
    uint64_t digits;
    int exponent; /* the value is digits * 10^exponent */
} decimal;

static bool reads_back(decimal number, double real)
{
    char text[48];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", number.digits, number.exponent);
    return strtod(text, NULL) == real;
}

/* The fewest digits that read back as the positive `real`, perhaps with zeros after them. */
static decimal shortest_decimal(jinja_context *c, double real)
{
    for (int n_digits = real < DBL_MIN ? 1 : DBL_DIG;; n_digits++) {
        spend(c, ROUND_TRIP_STEPS);
        char text[48], *end = text;
        snprintf(text, sizeof text, "%.*e", n_digits - 1, real);
        decimal number = {0};
        for (; *end != 'e'; end++)
            if (*end != '.')
                number.digits = number.digits * 10 + (uint64_t)(*end - '0');
        number.exponent = (int)strtol(end + 1, NULL, 10) - (n_digits - 1);
        if (n_digits == DBL_DECIMAL_DIG || reads_back(number, real))
            return number;
        /* Above a power of two the doubles lie wider apart, so a farther decimal may still fit. */
        number.digits++;
        if (reads_back(number, real))
            return number;
    }
}

static void print_float(jinja_context *c, double real)
{
    if (signbit(real) && !isnan(real))
        ps_jinja_put_text(c, "-");
    if (!isfinite(real) || real == 0) {
        ps_jinja_put_text(c, isnan(real) ? "nan" : real == 0 ? "0.0" : "inf");
        return;
    }
    decimal number = shortest_decimal(c, fabs(real));
    for (; number.digits % 10 == 0; number.exponent++)
        number.digits /= 10;
    char digits[24];
    const int n_digits = snprintf(digits, sizeof digits, "%" PRIu64, number.digits);
    const int point = n_digits + number.exponent; /* digits before the decimal point */
    const char *zeros = "0000000000000000";
    if (point > 16 || point < -3)
        ps_jinja_printf(c, "%c%s%se%+03d", *digits, n_digits > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        ps_jinja_printf(c, "0.%.*s%s", -point, zeros, digits);
    else if (point >= n_digits)
        ps_jinja_printf(c, "%s%.*s.0", digits, point - n_digits, zeros);
    else
        ps_jinja_printf(c, "%.*s.%s", point, digits, digits + point);
}

static void print_quoted(jinja_context *c, jinja_value string)
{
    const bool is_double =
        memchr(string.text, '\'', string.size) && !memchr(string.text, '"', string.size);
    const char quote = is_double ? '"' : '\'';
    ps_jinja_put(c, &quote, 1);
    for (size_t at = 0; at < string.size;) {
        const size_t start = at;
        const int32_t code = ps_jinja_next_character(string, &at);
        if (code == quote || code == '\\')
            ps_jinja_put_text(c, "\\");
        if (code == '\n' || code == '\r' || code == '\t')
            ps_jinja_put_text(c, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
        else if (ps_jinja_is_printable(code))
            ps_jinja_put(c, string.text + start, at - start);
        else
            ps_jinja_print_code(c, code);
    }
    ps_jinja_put(c, &quote, 1);
}

static void print_items(jinja_context *c, jinja_value sequence)
{
    const bool is_view = !is_list_or_tuple(sequence);
    if (is_view)
        ps_jinja_printf(c, "%s(", ps_jinja_type_name(sequence.type));
    ps_jinja_put_text(c, sequence.type == J_TUPLE ? "(" : "[");
    for (size_t i = 0; i < sequence.size; i++) {
        ps_jinja_put_text(c, i ? ", " : "");
        ps_jinja_print_repr(c, sequence.items[i]);
    }
    if (sequence.type == J_TUPLE)
        ps_jinja_put_text(c, sequence.size == 1 ? ",)" : ")");
    else
        ps_jinja_put_text(c, is_view ? "])" : "]");
}

static void print_dict(jinja_context *c, jinja_value dict)
{
    ps_jinja_put_text(c, dict.type == J_NAMESPACE ? "<Namespace {" : "{");
    for (size_t i = 0; i < dict.dict->size; i++) {
        ps_jinja_put_text(c, i ? ", " : "");
        ps_jinja_print_repr(c, dict.dict->entries[i].key);
        ps_jinja_put_text(c, ": ");
        ps_jinja_print_repr(c, dict.dict->entries[i].value);
    }
    ps_jinja_put_text(c, dict.type == J_NAMESPACE ? "}>" : "}");
}

static void print_range(jinja_context *c, const jinja_range *range)
{
    ps_jinja_printf(c, "range(%" PRId64 ", %" PRId64, range->start, range->stop);
    if (range->step != 1)
        ps_jinja_printf(c, ", %" PRId64, range->step);
    ps_jinja_put_text(c, ")");
}

void ps_jinja_print_repr(jinja_context *c, jinja_value value)
{
    descend(c);
    if (value.type == J_UNDEFINED || value.type == J_NONE) {
        ps_jinja_put_text(c, value.type == J_NONE ? "None" : "Undefined");
    } else if (value.type == J_BOOL) {
        ps_jinja_put_text(c, value.integer ? "True" : "False");
    } else if (value.type == J_INT) {
        ps_jinja_put_text(c, value.integer < 0 ? "-" : "");
        ps_jinja_print_digits(c, value.integer, 10);
    } else if (value.type == J_FLOAT) {
        print_float(c, value.real);
    } else if (value.type == J_STRING) {
        ps_jinja_put_text(c, value.is_markup ? "Markup(" : "");
        print_quoted(c, value);
        ps_jinja_put_text(c, value.is_markup ? ")" : "");
    } else if (value.type == J_RANGE) {
        print_range(c, value.range);
    } else if (has_items(value)) {
        print_items(c, value);
    } else if (value.type == J_DICT || value.type == J_NAMESPACE) {
        print_dict(c, value);
    } else {
        /* For most of these Python prints an address, which no template can have meant. */
        ps_jinja_refuse(c, "printing a %s", ps_jinja_type_name(value.type));
    }
    ascend(c);
}

void ps_jinja_print(jinja_context *c, jinja_value value)
{
    if (value.type == J_STRING)
        ps_jinja_put(c, value.text, value.size);
    else if (value.type > J_UNDEFINED)
        ps_jinja_print_repr(c, value);
}

jinja_value ps_jinja_to_string(jinja_context *c, jinja_value value)
{
    if (value.type == J_STRING)
        return value;
    const size_t mark = c->text.size;
    ps_jinja_print(c, value);
    return ps_jinja_take(c, mark);
}

jinja_value ps_jinja_escape(jinja_context *c, jinja_value value)
{
    static const char special[] = {'&', '<', '>', '"', '\''};
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    if (value.is_markup)
        return value;
    const jinja_value string = ps_jinja_to_string(c, value);
    const size_t mark = c->text.size;
    for (size_t i = 0; i < string.size; i++) {
        const char *found = memchr(special, string.text[i], sizeof special);
        if (found)
            ps_jinja_put_text(c, entities[found - special]);
        else
            ps_jinja_put(c, string.text + i, 1);
    }
    jinja_value escaped = ps_jinja_take(c, mark);
    escaped.is_markup = true;
    return escaped;
}
