/* Expressions. */
#include "text/jinja/interpreter.h"

/* Most calls have few arguments, which then lie on the stack and not in the arena. */
enum { N_STACK_ARGUMENTS = 3 };

/* Kept out of ps_jinja_evaluate, whose frame every level of nesting pays for. */
#define OWN_FRAME __attribute__((noinline))

static void add_keyword(jinja_context *c, jinja_arguments *arguments, jinja_value name,
                        jinja_value value)
{
    if (ps_jinja_find(c, &arguments->keywords, ps_jinja_need_string(c, name)))
        ps_jinja_fail(c, "the argument '%.*s' is given twice", J_TEXT(name));
    ps_jinja_set(c, &arguments->keywords, name, value);
}

static void spread(jinja_context *c, jinja_arguments *arguments, bool as_keywords,
                   jinja_value value)
{
    if (!as_keywords) {
        const jinja_value items = ps_jinja_iterate(c, value);
        for (size_t i = 0; i < items.size; i++)
            ps_jinja_push(c, &arguments->positional, j_at(items, i));
        return;
    }
    if (value.type != J_DICT)
        ps_jinja_fail_type(c, value, "a dict after **");
    for (size_t i = 0; i < value.dict->size; i++)
        add_keyword(c, arguments, value.dict->entries[i].key, value.dict->entries[i].value);
}

static void evaluate_arguments(jinja_context *c, jinja_scope *scope, const jinja_node *call,
                               jinja_arguments *arguments)
{
    descend(c);
    for (const jinja_node *node = call->list; node; node = node->next) {
        if (node->kind == NODE_KEYWORD)
            add_keyword(c, arguments, node->value, ps_jinja_evaluate(c, scope, node->left));
        else if (node->kind == NODE_SPREAD)
            spread(c, arguments, node->op == OP_POWER, ps_jinja_evaluate(c, scope, node->left));
        else
            ps_jinja_push(c, &arguments->positional, ps_jinja_evaluate(c, scope, node));
    }
    ascend(c);
    c->line = call->line;
}

/* What a call calls. A method is bound in `method`, which spares the arena an allocation. */
static jinja_value evaluate_callee(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                                   jinja_function *method)
{
    if (node->kind != NODE_ATTRIBUTE)
        return ps_jinja_evaluate(c, scope, node);
    method->self = ps_jinja_evaluate(c, scope, node->left);
    method->builtin = ps_jinja_find_method(method->self.type, node->value);
    return method->builtin ? (jinja_value){.type = J_FUNCTION, .function = method}
                           : ps_jinja_attribute(c, method->self, node->value);
}

OWN_FRAME jinja_value ps_jinja_evaluate_call(jinja_context *c, jinja_scope *scope,
                                             const jinja_node *node, const jinja_value *caller)
{
    jinja_function method;
    jinja_value storage[N_STACK_ARGUMENTS];
    jinja_arguments arguments = {.positional = {storage, 0, PS_COUNT(storage)}};
    const jinja_value callee = evaluate_callee(c, scope, node->left, &method);
    evaluate_arguments(c, scope, node, &arguments);
    if (caller)
        add_keyword(c, &arguments, j_text("caller"), *caller);
    if (callee.type == J_MACRO)
        return ps_jinja_call_macro(c, callee.macro, &arguments);
    if (callee.type == J_LOOP)
        return ps_jinja_call_loop(c, callee.loop, &arguments);
    if (callee.type != J_FUNCTION)
        ps_jinja_fail_type(c, callee, "something to call");
    return ps_jinja_call_builtin(c, callee.function->builtin, callee.function->self, &arguments);
}

OWN_FRAME jinja_value ps_jinja_apply(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                                     jinja_value input)
{
    jinja_value storage[N_STACK_ARGUMENTS];
    jinja_arguments arguments = {.positional = {storage, 0, PS_COUNT(storage)}};
    evaluate_arguments(c, scope, node, &arguments);
    /* Not refused earlier: published templates name unknown filters in branches seldom taken. */
    if (!node->builtin)
        ps_jinja_refuse(c, "the %s '%.*s'", node->kind == NODE_TEST ? "test" : "filter",
                        J_TEXT(node->value));
    return ps_jinja_call_builtin(c, node->builtin, input, &arguments);
}

static OWN_FRAME jinja_value evaluate_collection(jinja_context *c, jinja_scope *scope,
                                                 const jinja_node *node)
{
    jinja_list items = {0};
    for (const jinja_node *item = node->list; item; item = item->next)
        items.capacity++;
    items.items = ps_jinja_alloc(c, items.capacity, sizeof *items.items);
    for (const jinja_node *item = node->list; item; item = item->next)
        items.items[items.size++] = ps_jinja_evaluate(c, scope, item);
    if (node->kind != NODE_DICT)
        return j_sequence(node->kind == NODE_LIST ? J_LIST : J_TUPLE, items);
    const jinja_value dict = ps_jinja_dict(c, J_DICT);
    for (size_t i = 0; i < items.size; i += 2)
        ps_jinja_set(c, dict.dict, items.items[i], items.items[i + 1]);
    return dict;
}

static OWN_FRAME jinja_value evaluate_slice(jinja_context *c, jinja_scope *scope,
                                            const jinja_node *node, jinja_value object)
{
    const jinja_value start = ps_jinja_evaluate(c, scope, node->list);
    const jinja_value stop = ps_jinja_evaluate(c, scope, node->list->next);
    const jinja_value step = ps_jinja_evaluate(c, scope, node->list->next->next);
    return ps_jinja_slice(c, object, start, stop, step);
}

static bool evaluate_comparisons(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                                 jinja_value left)
{
    for (const jinja_node *link = node->list; link; link = link->next) {
        const jinja_value right = ps_jinja_evaluate(c, scope, link->right);
        if (!ps_jinja_compare(c, link->op, left, right))
            return false;
        left = right;
    }
    return true;
}

/* The kinds of node that begin by evaluating their left child. */
static jinja_value evaluate_operation(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    const jinja_value left = ps_jinja_evaluate(c, scope, node->left);
    c->line = node->line;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return ps_jinja_attribute(c, left, node->value);
    case NODE_ITEM:
        return ps_jinja_item(c, left, ps_jinja_evaluate(c, scope, node->right));
    case NODE_SLICE:
        return evaluate_slice(c, scope, node, left);
    case NODE_FILTER:
    case NODE_TEST:
        return ps_jinja_apply(c, scope, node, left);
    case NODE_NOT:
        return j_bool(!ps_jinja_truth(left));
    case NODE_SIGN:
        return node->op == OP_ADD ? ps_jinja_negate(c, ps_jinja_negate(c, left))
                                  : ps_jinja_negate(c, left);
    case NODE_COMPARE:
        return j_bool(evaluate_comparisons(c, scope, node, left));
    case NODE_AND:
    case NODE_OR:
        if (ps_jinja_truth(left) == (node->kind == NODE_OR))
            return left;
        return ps_jinja_evaluate(c, scope, node->right);
    default:
        return ps_jinja_operate(c, node->op, left, ps_jinja_evaluate(c, scope, node->right));
    }
}

static jinja_value evaluate_node(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    switch (node->kind) {
    case NODE_LITERAL:
        return node->value;
    case NODE_NAME:
        return ps_jinja_look_up(c, scope, node->value);
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        return evaluate_collection(c, scope, node);
    case NODE_CALL:
        return ps_jinja_evaluate_call(c, scope, node, NULL);
    case NODE_CHOICE:
        node =
            ps_jinja_truth(ps_jinja_evaluate(c, scope, node->condition)) ? node->left : node->right;
        return ps_jinja_evaluate(c, scope, node);
    default:
        return evaluate_operation(c, scope, node);
    }
}

jinja_value ps_jinja_evaluate(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    c->line = node->line;
    descend(c);
    const jinja_value value = evaluate_node(c, scope, node);
    ascend(c);
    c->line = node->line;
    return value;
}
