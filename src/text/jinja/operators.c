/* Arithmetic, comparison and sorting, by Python's rules. */
#include <math.h>

#include "text/jinja/unicode.h"

const char *ps_jinja_operator_text(jinja_operator op)
{
    static const char *const texts[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                        "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return texts[op];
}

static _Noreturn void fail_operands(jinja_context *c, jinja_operator op, jinja_value a,
                                    jinja_value b)
{
    if (a.type == J_UNDEFINED || b.type == J_UNDEFINED)
        ps_jinja_fail_type(c, a.type == J_UNDEFINED ? a : b, "");
    ps_jinja_fail(c, "'%s' doesn't work on %s and %s", ps_jinja_operator_text(op),
                  ps_jinja_type_name(a.type), ps_jinja_type_name(b.type));
}

/* ---- Arithmetic ---- */

static jinja_value operate_on_floats(jinja_context *c, jinja_operator op, double a, double b)
{
    if (op == OP_ADD || op == OP_SUBTRACT)
        return j_float(op == OP_ADD ? a + b : a - b);
    if (op == OP_MULTIPLY)
        return j_float(a * b);
    if (op == OP_POWER) {
        const double power = pow(a, b);
        if (isnan(power) && !isnan(a) && !isnan(b))
            ps_jinja_refuse(c, "a complex number");
        if (isinf(power) && isfinite(a) && isfinite(b))
            ps_jinja_fail(c, "%g ** %g is out of range", a, b);
        return j_float(power);
    }
    if (b == 0)
        ps_jinja_fail(c, "division by zero");
    if (op == OP_DIVIDE)
        return j_float(a / b);
    const double rest = fmod(a, b);
    const bool wraps = rest != 0 && (rest < 0) != (b < 0);
    if (op == OP_MODULO)
        return j_float(wraps ? rest + b : rest != 0 ? rest : copysign(0, b));
    const double quotient = (a - rest) / b - wraps;
    if (quotient == 0)
        return j_float(copysign(0, a / b));
    return j_float(floor(quotient) + (quotient - floor(quotient) > 0.5));
}

static bool power_overflows(jinja_int base, jinja_int exponent, jinja_int *power)
{
    for (*power = 1; exponent; exponent >>= 1) {
        if ((exponent & 1) && __builtin_mul_overflow(*power, base, power))
            return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base))
            return true;
    }
    return false;
}

static jinja_value operate_on_integers(jinja_context *c, jinja_operator op, jinja_int a,
                                       jinja_int b)
{
    jinja_int result = 0;
    bool overflows = false;
    if (op == OP_DIVIDE || (op == OP_POWER && b < 0))
        return operate_on_floats(c, op, (double)a, (double)b);
    if (op == OP_ADD)
        overflows = __builtin_add_overflow(a, b, &result);
    else if (op == OP_SUBTRACT)
        overflows = __builtin_sub_overflow(a, b, &result);
    else if (op == OP_MULTIPLY || (op == OP_FLOOR_DIVIDE && b == -1))
        overflows = __builtin_mul_overflow(a, b, &result);
    else if (op == OP_POWER)
        overflows = power_overflows(a, b, &result);
    else if (b == 0)
        ps_jinja_fail(c, "division by zero");
    else if (b != -1) {
        const bool wraps = a % b != 0 && (a < 0) != (b < 0);
        result = op == OP_MODULO ? a % b + (wraps ? b : 0) : a / b - wraps;
    }
    if (overflows)
        ps_jinja_refuse(c, "an integer of more than 128 bits");
    return j_int(result);
}

jinja_value ps_jinja_negate(jinja_context *c, jinja_value number)
{
    return is_integer(number) ? operate_on_integers(c, OP_SUBTRACT, 0, number.integer)
                              : j_float(-ps_jinja_need_float(c, number));
}

static jinja_value repeat(jinja_context *c, jinja_value sequence, int64_t count)
{
    count = sequence.size ? PS_MIN(PS_MAX(count, 0), INT32_MAX) : 0;
    if (sequence.type == J_STRING) {
        const size_t mark = c->text.size;
        ps_jinja_print_repeated(c, sequence, count);
        jinja_value repeated = ps_jinja_take(c, mark);
        repeated.is_markup = sequence.is_markup;
        return repeated;
    }
    const size_t size = (size_t)count * sequence.size;
    ps_jinja_check_size(c, size * sizeof sequence);
    jinja_list items = {0};
    for (size_t i = 0; i < size; i++)
        ps_jinja_push(c, &items, sequence.items[i % sequence.size]);
    return j_sequence(sequence.type, items);
}

jinja_value ps_jinja_operate(jinja_context *c, jinja_operator op, jinja_value a, jinja_value b)
{
    if (op == OP_CONCATENATE) {
        a = ps_jinja_to_string(c, a);
        b = ps_jinja_to_string(c, b);
        a.is_markup = b.is_markup = false;
        return ps_jinja_concatenate(c, a, b);
    }
    if (is_integer(a) && is_integer(b))
        return operate_on_integers(c, op, a.integer, b.integer);
    if (is_number(a) && is_number(b))
        return operate_on_floats(c, op, ps_jinja_need_float(c, a), ps_jinja_need_float(c, b));
    if (op == OP_MODULO && a.type == J_STRING)
        return ps_jinja_format_percent(c, a, b);
    if (op == OP_ADD && a.type == b.type && (a.type == J_STRING || is_list_or_tuple(a))) {
        if (a.is_markup || b.is_markup)
            return ps_jinja_concatenate(c, ps_jinja_escape(c, a), ps_jinja_escape(c, b));
        return ps_jinja_concatenate(c, a, b);
    }
    if (op == OP_MULTIPLY && (is_integer(a) || is_integer(b))) {
        const jinja_value sequence = is_integer(a) ? b : a;
        if (sequence.type == J_STRING || is_list_or_tuple(sequence))
            return repeat(c, sequence, ps_jinja_need_int(c, is_integer(a) ? a : b));
    }
    if (op == OP_SUBTRACT &&
        (a.type == J_KEYS || a.type == J_ITEMS || b.type == J_KEYS || b.type == J_ITEMS))
        ps_jinja_refuse(c, "a set difference");
    fail_operands(c, op, a, b);
}

/* ---- Comparison ---- */

/* Negative, zero or positive as `a` is below, at or above `b`; NaN when either is NaN. */
static double number_order(jinja_value a, jinja_value b)
{
    if (is_integer(a) && is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (is_integer(a))
        return -number_order(b, a);
    const double other = is_integer(b) ? (double)b.integer : b.real;
    if (a.real != other)
        return a.real - other;
    /* An integer may have been rounded on its way to a double. */
    return is_integer(b) && fabs(other) < 0x1p127 ? number_order(j_int((jinja_int)other), b) : 0;
}

static bool contains(jinja_context *c, jinja_value container, jinja_value item)
{
    if (container.type == J_STRING)
        return ps_jinja_search(c, container, ps_jinja_need_string(c, item), SIDE_LEFT) >= 0;
    if (container.type == J_DICT)
        return ps_jinja_find(c, container.dict, item) != NULL;
    if (container.type == J_KEYS)
        ps_jinja_find(c, &(jinja_dict){0}, item); /* refuses what can't be a key */
    const jinja_value items = ps_jinja_iterate(c, container);
    for (size_t i = 0; i < items.size; i++) {
        if (!ps_jinja_equal(c, j_at(items, i), item))
            continue;
        if (container.type == J_GENERATOR)
            container.cursor->position -= items.size - i - 1;
        return true;
    }
    return false;
}

/* The number of leading items that two sequences share. */
static size_t common_items(jinja_context *c, jinja_value a, jinja_value b)
{
    size_t count = 0;
    while (count < a.size && count < b.size && ps_jinja_equal(c, j_at(a, count), j_at(b, count)))
        count++;
    return count;
}

static bool containers_equal(jinja_context *c, jinja_value a, jinja_value b)
{
    const size_t size = ps_jinja_length(c, a);
    if (size != ps_jinja_length(c, b))
        return false;
    if (is_list_or_tuple(a) || a.type == J_RANGE)
        return common_items(c, a, b) == size;
    if (a.type == J_VALUES)
        return a.items == b.items && size;
    for (size_t i = 0; i < size; i++) {
        if (a.type == J_DICT) {
            const jinja_value *other = ps_jinja_find(c, b.dict, a.dict->entries[i].key);
            if (!other || !ps_jinja_equal(c, a.dict->entries[i].value, *other))
                return false;
        } else if (!contains(c, b, a.items[i])) {
            return false;
        }
    }
    return true;
}

bool ps_jinja_equal(jinja_context *c, jinja_value a, jinja_value b)
{
    spend(c, 1);
    if (is_number(a) && is_number(b))
        return number_order(a, b) == 0;
    if (a.type != b.type)
        return false;
    if (a.type == J_STRING) {
        if (a.size != b.size)
            return false;
        spend(c, a.size / 64);
        return !memcmp(a.text, b.text, a.size);
    }
    if (!has_items(a) && a.type != J_DICT)
        return a.type <= J_NONE || a.dict == b.dict; /* any other object equals only itself */
    descend(c);
    const bool equal = containers_equal(c, a, b);
    ascend(c);
    return equal;
}

/* As number_order, for any two values that have an order. */
static double order(jinja_context *c, jinja_operator op, jinja_value a, jinja_value b)
{
    if (is_number(a) && is_number(b))
        return number_order(a, b);
    if (a.type != b.type || (a.type != J_STRING && !is_list_or_tuple(a)))
        fail_operands(c, op, a, b);
    const size_t shorter = PS_MIN(a.size, b.size);
    const double by_size = (double)a.size - b.size;
    if (a.type == J_STRING) {
        spend_bytes(c, shorter);
        const int by_bytes = memcmp(a.text, b.text, shorter); /* UTF-8 sorts as code points do */
        return by_bytes ? by_bytes : by_size;
    }
    const size_t same = common_items(c, a, b);
    descend(c);
    const double result = same < shorter ? order(c, op, a.items[same], b.items[same]) : by_size;
    ascend(c);
    return result;
}

bool ps_jinja_compare(jinja_context *c, jinja_operator op, jinja_value a, jinja_value b)
{
    switch (op) {
    case OP_LESS:
        return order(c, op, a, b) < 0;
    case OP_LESS_EQUAL:
        return order(c, op, a, b) <= 0;
    case OP_GREATER:
        return order(c, op, a, b) > 0;
    case OP_GREATER_EQUAL:
        return order(c, op, a, b) >= 0;
    case OP_IN:
    case OP_NOT_IN:
        return contains(c, b, a) == (op == OP_IN);
    default:
        return ps_jinja_equal(c, a, b) == (op == OP_EQUAL);
    }
}

/* Not qsort, which isn't stable and would leak its buffer when a comparison fails. */
static void merge_sort(jinja_context *c, jinja_entry *entries, jinja_entry *spare, size_t count,
                       jinja_operator before)
{
    if (count < 2)
        return;
    const size_t half = count / 2;
    merge_sort(c, entries, spare, half, before);
    merge_sort(c, entries + half, spare, count - half, before);
    spend(c, 2 * count);
    memcpy(spare, entries, half * sizeof *entries);
    for (size_t left = 0, right = half; left < half; /* one of the two moves */) {
        jinja_entry *next = &entries[left + right - half];
        if (right < count && ps_jinja_compare(c, before, entries[right].key, spare[left].key))
            *next = entries[right++];
        else
            *next = spare[left++];
    }
}

void ps_jinja_sort(jinja_context *c, jinja_entry *entries, size_t count, bool descending)
{
    jinja_entry *spare = ps_jinja_alloc(c, count / 2, sizeof *spare);
    merge_sort(c, entries, spare, count, descending ? OP_GREATER : OP_LESS);
}
