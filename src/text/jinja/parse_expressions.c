/* Expressions, by recursive descent, from the tightest binding to the loosest. */
#include "text/jinja/syntax.h"

jinja_node *ps_jinja_node(jinja_parser *p, jinja_node_kind kind, jinja_node *left)
{
    jinja_node *node = ps_jinja_alloc(p->c, 1, sizeof *node);
    node->kind = kind;
    node->line = p->c->line;
    node->left = left;
    return node;
}

static jinja_value advance(jinja_parser *p)
{
    const jinja_token *token = p->token;
    p->c->line = token->line;
    p->token = token->next;
    return token->value;
}

static bool token_is(const jinja_token *token, const char *word)
{
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) &&
           is_text(token->value, word);
}

bool ps_jinja_peek(const jinja_parser *p, const char *word)
{
    return token_is(p->token, word);
}

bool ps_jinja_accept(jinja_parser *p, const char *word)
{
    const bool found = ps_jinja_peek(p, word);
    if (found)
        advance(p);
    return found;
}

static _Noreturn void fail_expected(jinja_parser *p, const char *quote, const char *expected)
{
    const jinja_value found = ps_jinja_to_string(p->c, advance(p));
    ps_jinja_fail(p->c, "expected %s%s%s, found '%.*s'", quote, expected, quote, J_TEXT(found));
}

void ps_jinja_expect(jinja_parser *p, const char *word)
{
    if (!ps_jinja_accept(p, word))
        fail_expected(p, "'", word);
}

jinja_value ps_jinja_expect_token(jinja_parser *p, jinja_token_kind kind, const char *description)
{
    if (p->token->kind != kind)
        fail_expected(p, "", description);
    return advance(p);
}

static jinja_node *literal(jinja_parser *p, jinja_value value)
{
    jinja_node *node = ps_jinja_node(p, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

/* Items with commas between them, and perhaps after them, up to a closing bracket. */
static jinja_node *parse_items(jinja_parser *p, jinja_parse_fn *parse_item, const char *close)
{
    jinja_node *first = NULL, **end = &first;
    while (!ps_jinja_peek(p, close)) {
        *end = parse_item(p);
        while (*end)
            end = &(*end)->next;
        if (!ps_jinja_accept(p, ","))
            break;
    }
    ps_jinja_expect(p, close);
    return first;
}

static jinja_node *parse_entry(jinja_parser *p)
{
    jinja_node *key = ps_jinja_parse_expression(p);
    ps_jinja_expect(p, ":");
    key->next = ps_jinja_parse_expression(p);
    return key;
}

static jinja_node *parse_argument(jinja_parser *p)
{
    jinja_node *node;
    if (ps_jinja_peek(p, "*") || ps_jinja_peek(p, "**")) {
        node = ps_jinja_node(p, NODE_SPREAD, NULL);
        node->op = advance(p).size == 2 ? OP_POWER : OP_MULTIPLY;
    } else if (p->token->kind == TOKEN_NAME && token_is(p->token->next, "=")) {
        node = ps_jinja_node(p, NODE_KEYWORD, NULL);
        node->value = advance(p);
        advance(p);
    } else {
        return ps_jinja_parse_expression(p);
    }
    node->left = ps_jinja_parse_expression(p);
    return node;
}

static jinja_node *parse_name(jinja_parser *p)
{
    static const char *const specials[] = {"loop", "caller", "varargs", "kwargs"};
    if (ps_jinja_accept(p, "true") || ps_jinja_accept(p, "True"))
        return literal(p, j_bool(true));
    if (ps_jinja_accept(p, "false") || ps_jinja_accept(p, "False"))
        return literal(p, j_bool(false));
    if (ps_jinja_accept(p, "none") || ps_jinja_accept(p, "None"))
        return literal(p, j_none());
    const jinja_value name = ps_jinja_expect_token(p, TOKEN_NAME, "an expression");
    for (size_t i = 0; i < N_SPECIAL_NAMES; i++)
        if (is_text(name, specials[i]))
            p->specials[i] = name.text;
    jinja_node *node = ps_jinja_node(p, NODE_NAME, NULL);
    node->value = name;
    return node;
}

static jinja_node *parse_literal(jinja_parser *p)
{
    jinja_value value = advance(p);
    if (value.type == J_STRING) {
        const size_t mark = p->c->text.size;
        ps_jinja_print(p->c, value);
        while (p->token->kind == TOKEN_LITERAL && p->token->value.type == J_STRING)
            ps_jinja_print(p->c, advance(p));
        value = ps_jinja_take(p->c, mark);
    }
    return literal(p, value);
}

static jinja_node *parse_primary(jinja_parser *p)
{
    jinja_node *node;
    if (p->token->kind == TOKEN_LITERAL) {
        node = parse_literal(p);
    } else if (ps_jinja_accept(p, "(")) {
        node = ps_jinja_peek(p, ")") ? ps_jinja_node(p, NODE_TUPLE, NULL)
                                     : ps_jinja_parse_tuple(p, ps_jinja_parse_expression);
        ps_jinja_expect(p, ")");
    } else if (ps_jinja_accept(p, "[")) {
        node = ps_jinja_node(p, NODE_LIST, NULL);
        node->list = parse_items(p, ps_jinja_parse_expression, "]");
    } else if (ps_jinja_accept(p, "{")) {
        node = ps_jinja_node(p, NODE_DICT, NULL);
        node->list = parse_items(p, parse_entry, "}");
    } else {
        node = parse_name(p);
    }
    return node;
}

static jinja_node *parse_slice_bound(jinja_parser *p)
{
    const bool is_absent = ps_jinja_peek(p, ":") || ps_jinja_peek(p, "]");
    return is_absent ? literal(p, j_none()) : ps_jinja_parse_expression(p);
}

static jinja_node *parse_subscript(jinja_parser *p, jinja_node *object)
{
    jinja_node *node = ps_jinja_node(p, NODE_ITEM, object);
    jinja_node *first = ps_jinja_peek(p, ":") ? literal(p, j_none())
                                              : ps_jinja_parse_tuple(p, ps_jinja_parse_expression);
    if (ps_jinja_accept(p, ":")) {
        node->kind = NODE_SLICE;
        node->list = first;
        first->next = parse_slice_bound(p);
        first->next->next = ps_jinja_accept(p, ":") ? parse_slice_bound(p) : literal(p, j_none());
    } else {
        node->right = first;
    }
    ps_jinja_expect(p, "]");
    return node;
}

static jinja_node *parse_member(jinja_parser *p, jinja_node *object)
{
    jinja_node *node = ps_jinja_node(p, NODE_ATTRIBUTE, object);
    if (p->token->value.type == J_INT) {
        node->kind = NODE_ITEM;
        node->right = parse_literal(p);
    } else {
        node->value = ps_jinja_expect_token(p, TOKEN_NAME, "an attribute's name");
    }
    return node;
}

static jinja_node *parse_call(jinja_parser *p, jinja_node *callee)
{
    jinja_node *node = ps_jinja_node(p, NODE_CALL, callee);
    node->list = parse_items(p, parse_argument, ")");
    return node;
}

static jinja_node *parse_postfix(jinja_parser *p, jinja_node *node)
{
    for (;;) {
        if (ps_jinja_accept(p, "."))
            node = parse_member(p, node);
        else if (ps_jinja_accept(p, "["))
            node = parse_subscript(p, node);
        else if (ps_jinja_accept(p, "("))
            node = parse_call(p, node);
        else
            return node;
    }
}

jinja_node *ps_jinja_parse_filter(jinja_parser *p, jinja_node *input)
{
    jinja_node *node = ps_jinja_node(p, NODE_FILTER, input);
    node->value = ps_jinja_expect_token(p, TOKEN_NAME, "a filter's name");
    node->builtin = ps_jinja_find_filter(node->value);
    if (ps_jinja_accept(p, "("))
        node->list = parse_items(p, parse_argument, ")");
    return node;
}

/* A test may take one argument without parentheses, as in `x is divisibleby 3`. */
static bool at_bare_argument(const jinja_parser *p)
{
    if (p->token->kind == TOKEN_NAME)
        return !ps_jinja_peek(p, "else") && !ps_jinja_peek(p, "or") && !ps_jinja_peek(p, "and");
    return p->token->kind == TOKEN_LITERAL || ps_jinja_peek(p, "[") || ps_jinja_peek(p, "{");
}

static jinja_node *parse_test(jinja_parser *p, jinja_node *input)
{
    const bool is_negated = ps_jinja_accept(p, "not");
    jinja_node *node = ps_jinja_node(p, NODE_TEST, input);
    node->value = ps_jinja_expect_token(p, TOKEN_NAME, "a test's name");
    node->builtin = ps_jinja_find_test(node->value);
    if (ps_jinja_accept(p, "("))
        node->list = parse_items(p, parse_argument, ")");
    else if (at_bare_argument(p))
        node->list = parse_postfix(p, parse_primary(p));
    return is_negated ? ps_jinja_node(p, NODE_NOT, node) : node;
}

static bool accept_operator(jinja_parser *p, jinja_operator first, jinja_operator last,
                            jinja_operator *op)
{
    for (*op = first; *op <= last; ++*op)
        if (ps_jinja_accept(p, ps_jinja_operator_text(*op)))
            return true;
    return false;
}

static jinja_node *parse_signed(jinja_parser *p)
{
    jinja_operator op;
    if (!accept_operator(p, OP_ADD, OP_SUBTRACT, &op))
        return parse_postfix(p, parse_primary(p));
    jinja_node *node = ps_jinja_node(p, NODE_SIGN, NULL);
    node->op = op;
    descend(p->c);
    node->left = parse_signed(p);
    ascend(p->c);
    return node;
}

static jinja_node *parse_filtered(jinja_parser *p)
{
    jinja_node *node = parse_signed(p);
    for (;;) {
        if (ps_jinja_accept(p, "|"))
            node = ps_jinja_parse_filter(p, node);
        else if (ps_jinja_accept(p, "is"))
            node = parse_test(p, node);
        else if (ps_jinja_accept(p, "("))
            node = parse_call(p, node);
        else
            return node;
    }
}

/* Unlike Python's, Jinja's ** groups from the left like the others. */
static jinja_node *parse_arithmetic(jinja_parser *p, size_t level)
{
    static const jinja_operator levels[][2] = {{OP_ADD, OP_SUBTRACT},
                                               {OP_CONCATENATE, OP_CONCATENATE},
                                               {OP_MULTIPLY, OP_MODULO},
                                               {OP_POWER, OP_POWER}};
    if (level == PS_COUNT(levels))
        return parse_filtered(p);
    jinja_node *node = parse_arithmetic(p, level + 1);
    for (jinja_operator op; accept_operator(p, levels[level][0], levels[level][1], &op);) {
        node = ps_jinja_node(p, NODE_BINARY, node);
        node->op = op;
        node->right = parse_arithmetic(p, level + 1);
    }
    return node;
}

static bool accept_comparison(jinja_parser *p, jinja_operator *op)
{
    if (!ps_jinja_peek(p, "not") || !token_is(p->token->next, "in"))
        return accept_operator(p, OP_EQUAL, OP_IN, op);
    advance(p);
    advance(p);
    *op = OP_NOT_IN;
    return true;
}

static jinja_node *parse_comparison(jinja_parser *p)
{
    jinja_node *node = parse_arithmetic(p, 0), **end = NULL;
    for (jinja_operator op; accept_comparison(p, &op); end = &(*end)->next) {
        if (!end) {
            node = ps_jinja_node(p, NODE_COMPARE, node);
            end = &node->list;
        }
        *end = ps_jinja_node(p, NODE_BINARY, NULL);
        (*end)->op = op;
        (*end)->right = parse_arithmetic(p, 0);
    }
    return node;
}

static jinja_node *parse_not(jinja_parser *p)
{
    descend(p->c);
    jinja_node *node =
        ps_jinja_accept(p, "not") ? ps_jinja_node(p, NODE_NOT, parse_not(p)) : parse_comparison(p);
    ascend(p->c);
    return node;
}

static jinja_node *parse_and(jinja_parser *p)
{
    jinja_node *node = parse_not(p);
    while (ps_jinja_accept(p, "and")) {
        node = ps_jinja_node(p, NODE_AND, node);
        node->right = parse_not(p);
    }
    return node;
}

jinja_node *ps_jinja_parse_condition(jinja_parser *p)
{
    jinja_node *node = parse_and(p);
    while (ps_jinja_accept(p, "or")) {
        node = ps_jinja_node(p, NODE_OR, node);
        node->right = parse_and(p);
    }
    return node;
}

jinja_node *ps_jinja_parse_expression(jinja_parser *p)
{
    descend(p->c);
    jinja_node *node = ps_jinja_parse_condition(p);
    while (ps_jinja_accept(p, "if")) {
        node = ps_jinja_node(p, NODE_CHOICE, node);
        node->condition = ps_jinja_parse_condition(p);
        node->right = ps_jinja_accept(p, "else")
                          ? ps_jinja_parse_expression(p)
                          : literal(p, j_undefined(J_MISSING, j_text("if without else")));
    }
    ascend(p->c);
    return node;
}

jinja_node *ps_jinja_parse_tuple(jinja_parser *p, jinja_parse_fn *parse_item)
{
    jinja_node *last = parse_item(p);
    if (!ps_jinja_peek(p, ","))
        return last;
    jinja_node *tuple = ps_jinja_node(p, NODE_TUPLE, NULL);
    tuple->list = last;
    while (ps_jinja_accept(p, ",") && p->token->kind != TOKEN_CLOSE && !ps_jinja_peek(p, ")")) {
        last->next = parse_item(p);
        last = last->next;
    }
    return tuple;
}
