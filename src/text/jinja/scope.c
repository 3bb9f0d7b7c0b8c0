/* Variables. Closed scopes are reused, so that loops and calls take no memory as they repeat. */
#include "text/jinja/interpreter.h"

jinja_scope *ps_jinja_open_scope(jinja_context *c, jinja_scope *parent)
{
    jinja_scope *scope = c->spare_scopes;
    if (scope)
        c->spare_scopes = scope->parent;
    else
        scope = ps_jinja_alloc(c, 1, sizeof *scope);
    scope->parent = parent;
    scope->size = 0;
    return scope;
}

void ps_jinja_close_scope(jinja_context *c, jinja_scope *scope)
{
    if (scope->is_kept)
        return;
    scope->parent = c->spare_scopes;
    c->spare_scopes = scope;
}

void ps_jinja_keep_scope(jinja_scope *scope)
{
    for (; scope && !scope->is_kept; scope = scope->parent)
        scope->is_kept = true;
}

static jinja_binding *find_binding(jinja_context *c, const jinja_scope *scope, const char *name)
{
    spend(c, scope->size / 16);
    for (size_t i = 0; i < scope->size; i++)
        if (scope->bindings[i].name == name)
            return &scope->bindings[i];
    return NULL;
}

void ps_jinja_define(jinja_context *c, jinja_scope *scope, const char *name, jinja_value value)
{
    jinja_binding *binding = find_binding(c, scope, name);
    if (!binding && scope->size == scope->capacity) {
        scope->capacity = PS_MAX(2 * scope->capacity, 4);
        jinja_binding *bindings = ps_jinja_alloc(c, scope->capacity, sizeof *bindings);
        if (scope->size)
            memcpy(bindings, scope->bindings, scope->size * sizeof *bindings);
        scope->bindings = bindings;
    }
    *(binding ? binding : &scope->bindings[scope->size++]) = (jinja_binding){name, value};
}

jinja_value ps_jinja_look_up(jinja_context *c, const jinja_scope *scope, jinja_value name)
{
    for (; scope; scope = scope->parent) {
        const jinja_binding *binding = find_binding(c, scope, name.text);
        if (binding)
            return binding->value;
        spend(c, 1);
    }
    const jinja_value *variable = ps_jinja_find(c, c->variables, name);
    if (variable)
        return *variable;
    const jinja_builtin *global = ps_jinja_find_global(name);
    return global ? ps_jinja_bind(c, global, j_none()) : j_undefined(J_MISSING, name);
}

static void unpack(jinja_context *c, jinja_scope *scope, const jinja_node *targets,
                   jinja_value value)
{
    const jinja_value items = ps_jinja_iterate(c, value);
    size_t n_targets = 0;
    descend(c);
    for (const jinja_node *target = targets; target; target = target->next, n_targets++)
        if (n_targets < items.size)
            ps_jinja_assign(c, scope, target, j_at(items, n_targets));
    ascend(c);
    if (n_targets != items.size)
        ps_jinja_fail(c, "expected %zu values to unpack, found %u", n_targets, items.size);
}

void ps_jinja_assign(jinja_context *c, jinja_scope *scope, const jinja_node *target,
                     jinja_value value)
{
    spend(c, 1);
    if (target->kind == NODE_NAME) {
        ps_jinja_define(c, scope, target->value.text, value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(c, scope, target->list, value);
    } else {
        const jinja_value object = ps_jinja_look_up(c, scope, target->left->value);
        if (object.type != J_NAMESPACE)
            ps_jinja_fail_type(c, object, "a namespace to assign to");
        ps_jinja_set(c, object.dict, target->value, value);
    }
}
