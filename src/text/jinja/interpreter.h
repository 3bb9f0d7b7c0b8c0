/* Running the syntax tree. */
#ifndef PS_TEXT_JINJA_INTERPRETER_H
#define PS_TEXT_JINJA_INTERPRETER_H

#include "text/jinja/syntax.h"

typedef struct {
    const char *name; /* from the lexer, so the pointer identifies it */
    jinja_value value;
} jinja_binding;

/* The variables that a template, an iteration, a macro call or a block has set. */
typedef struct jinja_scope {
    struct jinja_scope *parent;
    jinja_binding *bindings;
    size_t size, capacity;
    bool is_kept; /* something may use it after its statement has ended, so it isn't reused */
} jinja_scope;

typedef struct jinja_macro {
    const jinja_node *node;
    jinja_scope *scope; /* where it was defined */
} jinja_macro;

typedef struct jinja_loop jinja_loop;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

/* ---- scope.c ---- */

jinja_scope *ps_jinja_open_scope(jinja_context *c, jinja_scope *parent);
void ps_jinja_close_scope(jinja_context *c, jinja_scope *scope);
void ps_jinja_keep_scope(jinja_scope *scope);
void ps_jinja_define(jinja_context *c, jinja_scope *scope, const char *name, jinja_value value);
jinja_value ps_jinja_look_up(jinja_context *c, const jinja_scope *scope, jinja_value name);
void ps_jinja_assign(jinja_context *c, jinja_scope *scope, const jinja_node *target,
                     jinja_value value);

/* ---- evaluate.c ---- */

jinja_value ps_jinja_evaluate(jinja_context *c, jinja_scope *scope, const jinja_node *node);
/* `caller` is a call block's body, or NULL. */
jinja_value ps_jinja_evaluate_call(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                                   const jinja_value *caller);
/* Applies one filter or test. */
jinja_value ps_jinja_apply(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                           jinja_value input);

/* ---- execute.c ---- */

jinja_flow ps_jinja_execute(jinja_context *c, jinja_scope *scope, const jinja_node *statements);
jinja_value ps_jinja_call_macro(jinja_context *c, const jinja_macro *macro,
                                const jinja_arguments *arguments);

/* ---- loop.c ---- */

jinja_flow ps_jinja_run_loop(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                             jinja_value items, size_t depth);
/* loop(items), in a recursive loop. */
jinja_value ps_jinja_call_loop(jinja_context *c, const jinja_loop *loop,
                               const jinja_arguments *arguments);
/* J_MISSING for an unknown name. */
jinja_value ps_jinja_loop_attribute(jinja_context *c, jinja_loop *loop, jinja_value name);
jinja_builtin_fn ps_jinja_loop_cycle, ps_jinja_loop_changed;

#endif
