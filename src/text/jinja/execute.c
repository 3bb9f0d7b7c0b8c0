/* Statements and macros. */
#include "text/jinja/interpreter.h"

static jinja_value make_macro(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    jinja_macro *macro = ps_jinja_alloc(c, 1, sizeof *macro);
    *macro = (jinja_macro){node, scope};
    ps_jinja_keep_scope(scope);
    return (jinja_value){.type = J_MACRO, .macro = macro};
}

/* Whether the keyword fills one of the parameters from number `first` on. */
static bool takes_keyword(jinja_context *c, const jinja_node *macro, size_t first, jinja_value name)
{
    size_t number = 0;
    for (const jinja_node *parameter = macro->list; parameter; parameter = parameter->next) {
        if (ps_jinja_equal(c, parameter->value, name))
            return number >= first;
        number++;
    }
    return false;
}

/* Gives caller, kwargs and varargs what the parameters left, or fails if the macro lacks them. */
static void bind_extras(jinja_context *c, jinja_scope *scope, const jinja_node *macro,
                        const jinja_arguments *arguments, size_t n_parameters)
{
    const char *const *specials = macro->specials;
    const jinja_value kwargs = specials[NAME_KWARGS] ? ps_jinja_dict(c, J_DICT) : j_none();
    if (specials[NAME_KWARGS])
        ps_jinja_define(c, scope, specials[NAME_KWARGS], kwargs);
    if (specials[NAME_CALLER])
        ps_jinja_define(c, scope, specials[NAME_CALLER], j_undefined(J_MISSING, j_text("caller")));
    for (size_t i = 0; i < arguments->keywords.size; i++) {
        const jinja_entry *entry = &arguments->keywords.entries[i];
        if (takes_keyword(c, macro, arguments->positional.size, entry->key))
            continue;
        if (specials[NAME_CALLER] && is_text(entry->key, "caller"))
            ps_jinja_define(c, scope, specials[NAME_CALLER], entry->value);
        else if (kwargs.type == J_DICT)
            ps_jinja_set(c, kwargs.dict, entry->key, entry->value);
        else
            ps_jinja_fail(c, "the macro '%.*s' takes no argument '%.*s'", J_TEXT(macro->value),
                          J_TEXT(entry->key));
    }
    jinja_list varargs = {0};
    for (size_t i = n_parameters; i < arguments->positional.size; i++)
        ps_jinja_push(c, &varargs, arguments->positional.items[i]);
    if (specials[NAME_VARARGS])
        ps_jinja_define(c, scope, specials[NAME_VARARGS], j_sequence(J_TUPLE, varargs));
    else if (varargs.size)
        ps_jinja_fail(c, "the macro '%.*s' takes at most %zu arguments", J_TEXT(macro->value),
                      n_parameters);
}

/* J_MISSING when the call leaves the parameter out. */
static jinja_value find_argument(jinja_context *c, const jinja_arguments *arguments, size_t number,
                                 jinja_value name)
{
    spend(c, 1);
    if (number < arguments->positional.size)
        return arguments->positional.items[number];
    const jinja_value *keyword = ps_jinja_find(c, &arguments->keywords, name);
    return keyword ? *keyword : (jinja_value){0};
}

static void bind_parameters(jinja_context *c, jinja_scope *scope, const jinja_node *macro,
                            const jinja_arguments *arguments)
{
    size_t count = 0;
    for (const jinja_node *parameter = macro->list; parameter; parameter = parameter->next) {
        const jinja_value name = parameter->value;
        const jinja_value given = find_argument(c, arguments, count++, name);
        ps_jinja_define(c, scope, name.text,
                        given.type == J_MISSING ? j_undefined(J_MISSING, name) : given);
    }
    bind_extras(c, scope, macro, arguments, count);
    /* Defaults come last, because they see the other parameters. */
    count = 0;
    for (const jinja_node *parameter = macro->list; parameter; parameter = parameter->next)
        if (find_argument(c, arguments, count++, parameter->value).type == J_MISSING &&
            parameter->left)
            ps_jinja_define(c, scope, parameter->value.text,
                            ps_jinja_evaluate(c, scope, parameter->left));
}

jinja_value ps_jinja_call_macro(jinja_context *c, const jinja_macro *macro,
                                const jinja_arguments *arguments)
{
    jinja_scope *scope = ps_jinja_open_scope(c, macro->scope);
    const size_t mark = c->text.size;
    descend(c);
    bind_parameters(c, scope, macro->node, arguments);
    ps_jinja_execute(c, scope, macro->node->body);
    ascend(c);
    ps_jinja_close_scope(c, scope);
    return ps_jinja_take(c, mark);
}

static jinja_value apply_filters(jinja_context *c, jinja_scope *scope, const jinja_node *last,
                                 jinja_value text)
{
    if (!last)
        return text;
    descend(c);
    text = apply_filters(c, scope, last->left, text);
    ascend(c);
    return ps_jinja_apply(c, scope, last, text);
}

static jinja_flow execute_capture(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    jinja_scope *inner = ps_jinja_open_scope(c, scope);
    const size_t mark = c->text.size;
    const jinja_flow flow = ps_jinja_execute(c, inner, node->body);
    const jinja_value text = ps_jinja_take(c, mark);
    if (flow == FLOW_ON) {
        const jinja_value value = apply_filters(c, inner, node->right, text);
        if (node->left)
            ps_jinja_assign(c, scope, node->left, value);
        else
            ps_jinja_print(c, ps_jinja_need_string(c, value));
    }
    ps_jinja_close_scope(c, inner);
    return flow;
}

static jinja_flow execute_with(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    jinja_scope *inner = ps_jinja_open_scope(c, scope);
    for (const jinja_node *set = node->list; set; set = set->next)
        ps_jinja_assign(c, inner, set->left, ps_jinja_evaluate(c, scope, set->right));
    const jinja_flow flow = ps_jinja_execute(c, inner, node->body);
    ps_jinja_close_scope(c, inner);
    return flow;
}

/* Walks a chain of elifs without recursion, so that it may be any length. */
static jinja_flow execute_if(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    do {
        if (ps_jinja_truth(ps_jinja_evaluate(c, scope, node->condition)))
            return ps_jinja_execute(c, scope, node->body);
        node = node->otherwise;
    } while (node && node->kind == NODE_IF && !node->next);
    return ps_jinja_execute(c, scope, node);
}

static void execute_call_block(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    const jinja_value caller = make_macro(c, scope, node->right);
    ps_jinja_print(c, ps_jinja_evaluate_call(c, scope, node->left, &caller));
}

static jinja_flow execute_statement(jinja_context *c, jinja_scope *scope, const jinja_node *node)
{
    switch (node->kind) {
    case NODE_IF:
        return execute_if(c, scope, node);
    case NODE_FOR:
        return ps_jinja_run_loop(c, scope, node, ps_jinja_evaluate(c, scope, node->right), 0);
    case NODE_CAPTURE:
        return execute_capture(c, scope, node);
    case NODE_WITH:
        return execute_with(c, scope, node);
    case NODE_BREAK:
        return FLOW_BREAK;
    case NODE_CONTINUE:
        return FLOW_CONTINUE;
    case NODE_SET:
        ps_jinja_assign(c, scope, node->left, ps_jinja_evaluate(c, scope, node->right));
        return FLOW_ON;
    case NODE_MACRO:
        ps_jinja_define(c, scope, node->value.text, make_macro(c, scope, node));
        return FLOW_ON;
    case NODE_CALL_BLOCK:
        execute_call_block(c, scope, node);
        return FLOW_ON;
    default:
        ps_jinja_print(c, ps_jinja_evaluate(c, scope, node->left));
        return FLOW_ON;
    }
}

jinja_flow ps_jinja_execute(jinja_context *c, jinja_scope *scope, const jinja_node *statements)
{
    jinja_flow flow = FLOW_ON;
    descend(c);
    for (const jinja_node *node = statements; node && flow == FLOW_ON; node = node->next) {
        c->line = node->line;
        spend(c, 1);
        flow = execute_statement(c, scope, node);
    }
    ascend(c);
    return flow;
}
