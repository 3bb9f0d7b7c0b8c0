/* Numbers. One with bounds has no exponent, and is compared with them digit by digit. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/schema/translate.h"

/* Decimals of up to 15 digits are all different doubles, so a parser can't round one onto an
 * excluded bound. That is the limit for a bounded number that has a fraction. */
enum { MAX_WHOLE_DIGITS = 19, MAX_DIGITS_WITH_FRACTION = DBL_DIG };

/* A number times 10^15. */
typedef __int128 fixed;

/* Any double or 64-bit integer. On Apple's processors a long double is too short for that. */
typedef struct {
    double nearest;
    int rest; /* an integer's distance from it */
} exact;

typedef struct {
    exact value;
    bool is_exclusive;
} bound;

typedef struct {
    bound low, high;
} interval;

static exact from_integer(__int128 value)
{
    return (exact){(double)value, (int)(value - (__int128)(double)value)};
}

static exact negated(exact value)
{
    return (exact){-value.nearest, -value.rest};
}

/* Has the sign of a - b, and is NaN if either is. */
static double order(exact a, exact b)
{
    return a.nearest == b.nearest ? a.rest - b.rest : a.nearest - b.nearest;
}

static exact read_number(json_object *number)
{
    if (!json_object_is_type(number, json_type_int))
        return (exact){json_object_get_double(number), 0};
    const int64_t value = json_object_get_int64(number);
    return from_integer(value < 0 ? (__int128)value : json_object_get_uint64(number));
}

bool ps_schema_numbers_are_equal(json_object *a, json_object *b)
{
    return order(read_number(a), read_number(b)) == 0;
}

/* `sign` is 1 for a lower bound and -1 for an upper one. */
static void tighten(bound *current, bound other, int sign)
{
    const double gain = sign * order(other.value, current->value);
    if (gain > 0 || (gain == 0 && other.is_exclusive))
        *current = other;
}

/* json-c clamps an integer to 64 bits, so one at either end may have been any beyond it. */
static exact bound_value(json_object *number, int sign)
{
    const exact value = read_number(number);
    const exact end = from_integer(sign > 0 ? (__int128)UINT64_MAX : INT64_MIN);
    const bool may_be_clamped =
        json_object_is_type(number, json_type_int) && order(value, end) == 0;
    return may_be_clamped ? (exact){sign * HUGE_VAL, 0} : value;
}

static void read_bound(json_object *schema, const char *inclusive_keyword,
                       const char *exclusive_keyword, bound *current, int sign)
{
    json_object *inclusive = ps_json_get(schema, inclusive_keyword);
    json_object *exclusive = ps_json_get(schema, exclusive_keyword);
    const bool is_flag = json_object_is_type(exclusive, json_type_boolean); /* Draft 4 */
    const bool is_set = is_flag && json_object_get_boolean(exclusive);
    if (inclusive)
        tighten(current, (bound){bound_value(inclusive, sign), is_set}, sign);
    if (exclusive && !is_flag)
        tighten(current, (bound){bound_value(exclusive, sign), true}, sign);
}

/* "int32", "uint8" and the like. Any other format says nothing about a number. */
static void read_format(const char *format, interval *range)
{
    static const char *const names[] = {"int8", "int16", "int32", "int64"};
    const bool is_unsigned = format && *format == 'u';
    for (size_t i = 0; format && i < PS_COUNT(names); i++) {
        if (strcmp(format + is_unsigned, names[i]) != 0)
            continue;
        const __int128 end = (__int128)1 << ((8 << i) - !is_unsigned);
        tighten(&range->low, (bound){from_integer(is_unsigned ? 0 : -end), false}, 1);
        tighten(&range->high, (bound){from_integer(end - 1), false}, -1);
    }
}

static interval read_interval(const ps_schema_branch *branch)
{
    interval range = {{{-INFINITY, 0}, false}, {{INFINITY, 0}, false}};
    for (size_t i = 0; i < branch->parts.count; i++) {
        json_object *schema = branch->parts.items[i]->json;
        read_bound(schema, "minimum", "exclusiveMinimum", &range.low, 1);
        read_bound(schema, "maximum", "exclusiveMaximum", &range.high, -1);
        read_format(ps_json_get_string(schema, "format"), &range);
    }
    return range;
}

bool ps_branch_accepts_number(const ps_schema_branch *branch, json_object *number)
{
    const interval range = read_interval(branch);
    const double above = order(read_number(number), range.low.value);
    const double below = order(range.high.value, read_number(number));
    return (range.low.is_exclusive ? above > 0 : above >= 0) &&
           (range.high.is_exclusive ? below > 0 : below >= 0);
}

static fixed power_of_ten(int exponent)
{
    fixed power = 1;
    while (exponent-- > 0)
        power *= 10;
    return power;
}

/* Rounds towards zero. A fraction is taken as the shortest decimal that gives the same double. */
static fixed to_fixed(exact size, bool *is_exact)
{
    const double magnitude = size.nearest;
    const fixed one = power_of_ten(MAX_DIGITS_WITH_FRACTION);
    *is_exact = true;
    if (magnitude == floor(magnitude)) {
        const fixed whole = (fixed)fmin(magnitude, 0x1p64) + size.rest;
        return PS_MIN(whole, power_of_ten(MAX_WHOLE_DIGITS) + 1) * one;
    }
    char text[40];
    int n_decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++n_decimals, magnitude);
    while (strtod(text, NULL) != magnitude);
    fixed digits = 0;
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            digits = digits * 10 + (*at - '0');
    const int shift = (int)strtol(at + 1, NULL, 10) - n_decimals + MAX_DIGITS_WITH_FRACTION;
    *is_exact = shift >= 0;
    return shift >= 0 ? digits * power_of_ten(shift) : digits / power_of_ten(PS_MIN(-shift, 20));
}

/* The least value that a lower bound allows. */
static fixed least_above(exact value, bool is_exclusive)
{
    bool is_exact;
    const fixed magnitude = to_fixed(value.nearest < 0 ? negated(value) : value, &is_exact);
    if (value.nearest < 0)
        return -magnitude + (is_exact && is_exclusive);
    return magnitude + (!is_exact || is_exclusive);
}

/* A magnitude's place between its bounds. It is also a rule's key, so it has no padding. */
typedef struct {
    char kind, has_fraction;
    char n_whole_of[2];
    /* The least and greatest magnitude: whole digits without leading zeros, then 15 decimals. */
    char digits_of[2][MAX_WHOLE_DIGITS + MAX_DIGITS_WITH_FRACTION + 1];
    char n_whole, n_decimals, is_past_point;
    signed char order[2]; /* of the digits so far against as many of each bound's: -1, 0 or 1 */
} cursor;

enum { LOW, HIGH };

static void set_bound(cursor *at, int side, fixed magnitude)
{
    int n_digits = MAX_DIGITS_WITH_FRACTION;
    while (magnitude >= power_of_ten(n_digits))
        n_digits++;
    at->n_whole_of[side] = (char)(n_digits - MAX_DIGITS_WITH_FRACTION);
    for (; n_digits-- > 0; magnitude /= 10)
        at->digits_of[side][n_digits] = (char)(magnitude % 10);
}

static cursor after_digit(cursor at, int digit)
{
    for (int side = LOW; side <= HIGH; side++) {
        const int other = (unsigned char)at.digits_of[side][at.n_whole + at.n_decimals];
        if (!at.is_past_point && at.n_whole >= at.n_whole_of[side])
            at.order[side] = 1;
        else if (!at.order[side])
            at.order[side] = (signed char)((digit > other) - (digit < other));
    }
    ++*(at.is_past_point ? &at.n_decimals : &at.n_whole);
    return at;
}

/* Once the whole part has ended, its length counts before its digits. */
static cursor after_whole(cursor at)
{
    for (int side = LOW; side <= HIGH; side++)
        if (at.n_whole < at.n_whole_of[side])
            at.order[side] = -1;
    at.is_past_point = true;
    return at;
}

static bool may_end(cursor at)
{
    for (size_t i = at.n_whole + at.n_decimals; !at.order[LOW] && i < sizeof at.digits_of[0]; i++)
        if (at.digits_of[LOW][i])
            return false;
    return at.order[LOW] >= 0 && at.order[HIGH] <= 0;
}

static int translate_rest(ps_schema_context *context, cursor at);

/* Adds an alternative for each run of digits that lead to the same place. */
static void add_digits(ps_schema_context *context, int rule, cursor at, int first)
{
    for (int last = first; last <= 9; last++) {
        const cursor next = after_digit(at, last), beyond = after_digit(at, last + 1);
        if (last < 9 && !memcmp(&next, &beyond, sizeof next))
            continue;
        PS_RULE_ADD(context, rule, "[%d-%d]" PS_RULE, first, last, translate_rest(context, next));
        first = last + 1;
    }
}

/* The end of the number, or its point and decimals. */
static void add_ending(ps_schema_context *context, int rule, cursor at)
{
    const cursor ended = after_whole(at);
    if (may_end(ended))
        ps_rules_add(context, rule, "\"\"");
    if (at.has_fraction && at.n_whole < MAX_DIGITS_WITH_FRACTION)
        PS_RULE_ADD(context, rule, "\".\"" PS_RULE, translate_rest(context, ended));
}

static int translate_rest(ps_schema_context *context, cursor at)
{
    int rule;
    if (!ps_rules_create_once(context, &at, sizeof at, &rule))
        return rule;
    const int n_decimals_left = MAX_DIGITS_WITH_FRACTION - at.n_whole - at.n_decimals;
    if (!at.is_past_point) {
        add_ending(context, rule, at);
        if (at.n_whole < at.n_whole_of[HIGH])
            add_digits(context, rule, at, 0);
    } else if (at.order[LOW] > 0 && at.order[HIGH] < 0) {
        PS_RULE_ADD(context, rule, "[0-9]{%d,%d}", !at.n_decimals, n_decimals_left);
    } else if (at.order[LOW] >= 0 && at.order[HIGH] <= 0) {
        if (at.n_decimals && may_end(at))
            ps_rules_add(context, rule, "\"\"");
        if (n_decimals_left)
            add_digits(context, rule, at, 0);
    }
    return rule;
}

static int translate_magnitudes(ps_schema_context *context, fixed low, fixed high,
                                bool has_fraction)
{
    const int rule = ps_rules_create(context), after_zero = ps_rules_create(context);
    high = PS_MIN(high, power_of_ten(MAX_WHOLE_DIGITS + MAX_DIGITS_WITH_FRACTION) - 1);
    if (low > high)
        return rule;
    cursor at = {.kind = '#', .has_fraction = (char)has_fraction};
    set_bound(&at, LOW, low);
    set_bound(&at, HIGH, high);
    add_ending(context, after_zero, at);
    PS_RULE_ADD(context, rule, "\"0\"" PS_RULE, after_zero);
    add_digits(context, rule, at, 1);
    return rule;
}

int ps_translate_number(ps_schema_context *context, const ps_schema_branch *branch,
                        bool has_fraction)
{
    const interval range = read_interval(branch);
    if (range.low.value.nearest == -INFINITY && range.high.value.nearest == INFINITY) {
        const int integer = ps_rules_shared(context, "\"-\"? (\"0\" | [1-9] [0-9]{0,18})");
        const char *number = ps_schema_format(
            context, PS_RULE "(\".\" [0-9]{1,20})? ([eE] [+\\x2D]? [0-9]{1,2})?", integer);
        return has_fraction ? ps_rules_shared(context, number) : integer;
    }
    ps_schema_spend(context, 1000); /* for printing the bounds */
    const fixed low = least_above(range.low.value, range.low.is_exclusive);
    const fixed high = -least_above(negated(range.high.value), range.high.is_exclusive);
    const int rule = ps_rules_create(context);
    PS_RULE_ADD(context, rule, PS_RULE,
                translate_magnitudes(context, PS_MAX(low, 0), high, has_fraction));
    PS_RULE_ADD(context, rule, "\"-\"" PS_RULE,
                translate_magnitudes(context, PS_MAX(-high, 1), -low, has_fraction));
    return rule;
}
