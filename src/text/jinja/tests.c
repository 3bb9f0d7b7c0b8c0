/* The tests that follow `is`. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

#define TYPE(type) (1 << (type))

enum {
    NUMBERS = TYPE(J_BOOL) | TYPE(J_INT) | TYPE(J_FLOAT),
    /* Whatever has a length and items, as Jinja's undefined does. */
    SEQUENCES = TYPE(J_UNDEFINED) | TYPE(J_STRING) | TYPE(J_LIST) | TYPE(J_TUPLE) | TYPE(J_RANGE) |
                TYPE(J_DICT),
    ITERABLES = SEQUENCES | TYPE(J_KEYS) | TYPE(J_VALUES) | TYPE(J_ITEMS) | TYPE(J_GENERATOR) |
                TYPE(J_LOOP),
    CALLABLES = TYPE(J_UNDEFINED) | TYPE(J_LOOP) | TYPE(J_MACRO) | TYPE(J_FUNCTION),
};

static jinja_value test_type(jinja_context *c, const jinja_call *call)
{
    (void)c;
    return j_bool(call->variant & TYPE(call->self.type));
}

static jinja_value test_boolean(jinja_context *c, const jinja_call *call)
{
    (void)c;
    return j_bool(call->self.type == J_BOOL && call->self.integer == call->variant);
}

static jinja_value test_escaped(jinja_context *c, const jinja_call *call)
{
    (void)c;
    return j_bool(call->self.is_markup);
}

static jinja_value test_comparison(jinja_context *c, const jinja_call *call)
{
    return j_bool(ps_jinja_compare(c, call->variant, call->self, call->at[0]));
}

/* The variant is the remainder wanted. */
static jinja_value test_remainder(jinja_context *c, const jinja_call *call)
{
    const jinja_value divisor = call->at[0].type == J_MISSING ? j_int(2) : call->at[0];
    const jinja_value remainder = ps_jinja_operate(c, OP_MODULO, call->self, divisor);
    return j_bool(ps_jinja_equal(c, remainder, j_int(call->variant)));
}

static jinja_value test_case(jinja_context *c, const jinja_call *call)
{
    return j_bool(ps_jinja_has_case(c, ps_jinja_to_string(c, call->self), call->variant));
}

/* Numbers and strings have no identity here, so equal ones are the same. */
static jinja_value test_sameas(jinja_context *c, const jinja_call *call)
{
    const jinja_value a = call->self, b = call->at[0];
    if (a.type != b.type || a.type == J_UNDEFINED)
        return j_bool(false);
    if (a.type <= J_STRING)
        return j_bool(ps_jinja_equal(c, a, b));
    return j_bool(a.items == b.items && a.size == b.size);
}

static jinja_value test_exists(jinja_context *c, const jinja_call *call)
{
    (void)c;
    return j_bool(call->self.type == J_STRING &&
                  (call->variant ? ps_jinja_find_test : ps_jinja_find_filter)(call->self));
}

const jinja_builtin *ps_jinja_find_test(jinja_value name)
{
    static const jinja_builtin tests[] = {
        {"defined", test_type, "", ~TYPE(J_UNDEFINED)},
        {"undefined", test_type, "", TYPE(J_UNDEFINED)},
        {"none", test_type, "", TYPE(J_NONE)},
        {"boolean", test_type, "", TYPE(J_BOOL)},
        {"integer", test_type, "", TYPE(J_INT)},
        {"float", test_type, "", TYPE(J_FLOAT)},
        {"number", test_type, "", NUMBERS},
        {"string", test_type, "", TYPE(J_STRING)},
        {"mapping", test_type, "", TYPE(J_DICT)},
        {"sequence", test_type, "", SEQUENCES},
        {"iterable", test_type, "", ITERABLES},
        {"callable", test_type, "", CALLABLES},
        {"true", test_boolean, "", true},
        {"false", test_boolean, "", false},
        {"escaped", test_escaped, "", 0},
        {"==", test_comparison, "other", OP_EQUAL},
        {"eq", test_comparison, "other", OP_EQUAL},
        {"equalto", test_comparison, "other", OP_EQUAL},
        {"!=", test_comparison, "other", OP_NOT_EQUAL},
        {"ne", test_comparison, "other", OP_NOT_EQUAL},
        {"<", test_comparison, "other", OP_LESS},
        {"lt", test_comparison, "other", OP_LESS},
        {"lessthan", test_comparison, "other", OP_LESS},
        {"<=", test_comparison, "other", OP_LESS_EQUAL},
        {"le", test_comparison, "other", OP_LESS_EQUAL},
        {">", test_comparison, "other", OP_GREATER},
        {"gt", test_comparison, "other", OP_GREATER},
        {"greaterthan", test_comparison, "other", OP_GREATER},
        {">=", test_comparison, "other", OP_GREATER_EQUAL},
        {"ge", test_comparison, "other", OP_GREATER_EQUAL},
        {"in", test_comparison, "seq", OP_IN},
        {"even", test_remainder, "", 0},
        {"odd", test_remainder, "", 1},
        {"divisibleby", test_remainder, "num", 0},
        {"lower", test_case, "", CASE_LOWER},
        {"upper", test_case, "", CASE_UPPER},
        {"sameas", test_sameas, "other", 0},
        {"filter", test_exists, "", false},
        {"test", test_exists, "", true},
        {0},
    };
    return ps_jinja_find_builtin(tests, name);
}
