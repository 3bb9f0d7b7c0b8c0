/* Statements. Each parser starts after its keyword and stops before its last closing mark. */
#include "text/jinja/syntax.h"

static jinja_node *parse_statement(jinja_parser *p);

static void expect_close(jinja_parser *p)
{
    ps_jinja_expect_token(p, TOKEN_CLOSE, "the end of the tag");
}

/* Whether the next tag continues or ends an enclosing statement. */
static bool at_end_of_body(const jinja_parser *p)
{
    const jinja_token *word = p->token->next;
    if (p->token->kind != TOKEN_STATEMENT || word->kind != TOKEN_NAME)
        return p->token->kind == TOKEN_END_OF_FILE;
    return is_text(word->value, "else") || is_text(word->value, "elif") ||
           (word->value.size > 3 && !memcmp(word->value.text, "end", 3));
}

/* Stops at the end of the file, or before a keyword such as else or endif. */
static jinja_node *parse_nodes(jinja_parser *p)
{
    jinja_node *first = NULL;
    for (jinja_node **end = &first; !at_end_of_body(p); end = &(*end)->next) {
        const jinja_token_kind kind = p->token->kind;
        const jinja_value text = ps_jinja_expect_token(p, kind, "");
        if (kind == TOKEN_TEXT) {
            *end = ps_jinja_node(p, NODE_PRINT, ps_jinja_node(p, NODE_LITERAL, NULL));
            (*end)->left->value = text;
            continue;
        }
        *end =
            kind == TOKEN_STATEMENT
                ? parse_statement(p)
                : ps_jinja_node(p, NODE_PRINT, ps_jinja_parse_tuple(p, ps_jinja_parse_expression));
        expect_close(p);
    }
    p->token = p->token->next;
    return first;
}

static jinja_node *parse_body(jinja_parser *p)
{
    ps_jinja_accept(p, ":");
    expect_close(p);
    return parse_nodes(p);
}

/* Parses the body of a loop or macro and notes which special names it mentions. */
static void parse_own_body(jinja_parser *p, jinja_node *node)
{
    const jinja_parser outer = *p;
    memset(p->specials, 0, sizeof p->specials);
    p->in_loop = node->kind == NODE_FOR;
    node->body = parse_body(p);
    p->in_loop = outer.in_loop;
    for (size_t i = 0; i < N_SPECIAL_NAMES; i++) {
        node->specials[i] = p->specials[i];
        if (outer.specials[i])
            p->specials[i] = outer.specials[i];
    }
}

static jinja_value parse_variable(jinja_parser *p)
{
    static const char *const constants[] = {"true", "false", "none", "True", "False", "None"};
    for (size_t i = 0; i < PS_COUNT(constants); i++)
        if (ps_jinja_accept(p, constants[i]))
            ps_jinja_fail(p->c, "'%s' can't be assigned to", constants[i]);
    return ps_jinja_expect_token(p, TOKEN_NAME, "a name");
}

/* A name, a namespace's attribute, or a tuple of targets in parentheses. */
static jinja_node *parse_target(jinja_parser *p)
{
    jinja_node *node;
    if (ps_jinja_accept(p, "(")) {
        descend(p->c);
        node = ps_jinja_parse_tuple(p, parse_target);
        ascend(p->c);
        ps_jinja_expect(p, ")");
        return node;
    }
    node = ps_jinja_node(p, NODE_NAME, NULL);
    node->value = parse_variable(p);
    if (ps_jinja_accept(p, ".")) {
        node = ps_jinja_node(p, NODE_ATTRIBUTE, node);
        node->value = ps_jinja_expect_token(p, TOKEN_NAME, "an attribute's name");
    }
    return node;
}

static jinja_node *parse_if(jinja_parser *p)
{
    jinja_node *first = NULL, **end = &first;
    do {
        jinja_node *node = *end = ps_jinja_node(p, NODE_IF, NULL);
        node->condition = ps_jinja_parse_tuple(p, ps_jinja_parse_condition);
        node->body = parse_body(p);
        end = &node->otherwise;
    } while (ps_jinja_accept(p, "elif"));
    if (ps_jinja_accept(p, "else"))
        *end = parse_body(p);
    ps_jinja_expect(p, "endif");
    return first;
}

static jinja_node *parse_for(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_FOR, ps_jinja_parse_tuple(p, parse_target));
    ps_jinja_expect(p, "in");
    node->right = ps_jinja_parse_tuple(p, ps_jinja_parse_condition);
    if (ps_jinja_accept(p, "if"))
        node->condition = ps_jinja_parse_expression(p);
    node->is_recursive = ps_jinja_accept(p, "recursive");
    parse_own_body(p, node);
    if (ps_jinja_accept(p, "else"))
        node->otherwise = parse_body(p);
    ps_jinja_expect(p, "endfor");
    return node;
}

static jinja_node *parse_capture(jinja_parser *p, jinja_node *node, const char *end)
{
    while (ps_jinja_accept(p, "|"))
        node->right = ps_jinja_parse_filter(p, node->right);
    node->body = parse_body(p);
    ps_jinja_expect(p, end);
    return node;
}

static jinja_node *parse_set(jinja_parser *p)
{
    jinja_node *target = ps_jinja_parse_tuple(p, parse_target);
    if (!ps_jinja_accept(p, "="))
        return parse_capture(p, ps_jinja_node(p, NODE_CAPTURE, target), "endset");
    jinja_node *node = ps_jinja_node(p, NODE_SET, target);
    node->right = ps_jinja_parse_tuple(p, ps_jinja_parse_expression);
    return node;
}

static jinja_node *parse_filter_block(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_CAPTURE, NULL);
    node->right = ps_jinja_parse_filter(p, NULL);
    return parse_capture(p, node, "endfilter");
}

static jinja_node *parse_with(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_WITH, NULL);
    for (jinja_node **end = &node->list; p->token->kind != TOKEN_CLOSE; end = &(*end)->next) {
        if (node->list)
            ps_jinja_expect(p, ",");
        *end = ps_jinja_node(p, NODE_SET, ps_jinja_parse_tuple(p, parse_target));
        ps_jinja_expect(p, "=");
        (*end)->right = ps_jinja_parse_expression(p);
    }
    node->body = parse_body(p);
    ps_jinja_expect(p, "endwith");
    return node;
}

/* Its body is a scope of its own. Which text the assistant wrote matters only in training. */
static jinja_node *parse_generation(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_WITH, NULL);
    parse_own_body(p, node);
    ps_jinja_expect(p, "endgeneration");
    return node;
}

static jinja_node *parse_parameters(jinja_parser *p)
{
    jinja_node *first = NULL;
    for (jinja_node **end = &first; !ps_jinja_accept(p, ")"); end = &(*end)->next) {
        if (first)
            ps_jinja_expect(p, ",");
        *end = ps_jinja_node(p, NODE_KEYWORD, NULL);
        (*end)->value = parse_variable(p);
        if (ps_jinja_accept(p, "="))
            (*end)->left = ps_jinja_parse_expression(p);
    }
    return first;
}

static void parse_macro_body(jinja_parser *p, jinja_node *macro, const char *end)
{
    parse_own_body(p, macro);
    ps_jinja_expect(p, end);
    /* A parameter that has a special name is an ordinary one. */
    for (const jinja_node *parameter = macro->list; parameter; parameter = parameter->next)
        for (size_t i = 0; i < N_SPECIAL_NAMES; i++)
            if (macro->specials[i] == parameter->value.text)
                macro->specials[i] = NULL;
}

static jinja_node *parse_macro(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_MACRO, NULL);
    node->value = parse_variable(p);
    ps_jinja_expect(p, "(");
    node->list = parse_parameters(p);
    parse_macro_body(p, node, "endmacro");
    return node;
}

static jinja_node *parse_call_block(jinja_parser *p)
{
    jinja_node *node = ps_jinja_node(p, NODE_CALL_BLOCK, NULL);
    node->right = ps_jinja_node(p, NODE_MACRO, NULL);
    node->right->value = j_text("caller");
    if (ps_jinja_accept(p, "("))
        node->right->list = parse_parameters(p);
    node->left = ps_jinja_parse_expression(p);
    if (node->left->kind != NODE_CALL)
        ps_jinja_fail(p->c, "'call' expects a call");
    parse_macro_body(p, node->right, "endcall");
    return node;
}

static jinja_node *parse_jump(jinja_parser *p, jinja_node_kind kind)
{
    if (!p->in_loop)
        ps_jinja_fail(p->c, "'%s' outside a loop", kind == NODE_BREAK ? "break" : "continue");
    return ps_jinja_node(p, kind, NULL);
}

static jinja_node *parse_statement(jinja_parser *p)
{
    static const struct {
        const char *keyword;
        jinja_parse_fn *parse;
    } statements[] = {
        {"if", parse_if},       {"for", parse_for},
        {"set", parse_set},     {"filter", parse_filter_block},
        {"with", parse_with},   {"generation", parse_generation},
        {"macro", parse_macro}, {"call", parse_call_block},
    };
    const jinja_value keyword = ps_jinja_expect_token(p, TOKEN_NAME, "a statement");
    if (is_text(keyword, "break") || is_text(keyword, "continue"))
        return parse_jump(p, is_text(keyword, "break") ? NODE_BREAK : NODE_CONTINUE);
    for (size_t i = 0; i < PS_COUNT(statements); i++) {
        if (!is_text(keyword, statements[i].keyword))
            continue;
        descend(p->c);
        jinja_node *node = statements[i].parse(p);
        ascend(p->c);
        return node;
    }
    ps_jinja_refuse(p->c, "the tag '%.*s'", J_TEXT(keyword));
}

const jinja_node *ps_jinja_parse(jinja_context *c, const jinja_token *tokens)
{
    jinja_parser parser = {.c = c, .token = tokens};
    const jinja_node *nodes = parse_nodes(&parser);
    ps_jinja_expect_token(&parser, TOKEN_END_OF_FILE, "the start of a statement");
    return nodes;
}
