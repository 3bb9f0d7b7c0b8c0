/* The for statement and its `loop` variable. */
#include "text/jinja/interpreter.h"

struct jinja_loop {
    const jinja_node *node;
    jinja_scope *scope; /* around the loop */
    jinja_value source;
    /* A loop's condition is tested as late as possible, because the body may change the answer. */
    jinja_list passed;
    size_t n_tested;
    size_t index, depth;
    jinja_value last_change;
};

/* Whether the loop has an item of this index. */
static bool reach(jinja_context *c, jinja_loop *loop, size_t index)
{
    const jinja_node *node = loop->node;
    if (!node->condition)
        return index < loop->source.size;
    while (loop->passed.size <= index && loop->n_tested < loop->source.size) {
        const jinja_value item = j_at(loop->source, loop->n_tested++);
        jinja_scope *scope = ps_jinja_open_scope(c, loop->scope);
        ps_jinja_assign(c, scope, node->left, item);
        if (ps_jinja_truth(ps_jinja_evaluate(c, scope, node->condition)))
            ps_jinja_push(c, &loop->passed, item);
        ps_jinja_close_scope(c, scope);
    }
    return index < loop->passed.size;
}

static jinja_value item_at(const jinja_loop *loop, size_t index)
{
    return j_at(loop->node->condition ? j_sequence(J_LIST, loop->passed) : loop->source, index);
}

static jinja_int length(jinja_context *c, jinja_loop *loop)
{
    reach(c, loop, SIZE_MAX);
    return loop->node->condition ? loop->passed.size : loop->source.size;
}

jinja_flow ps_jinja_run_loop(jinja_context *c, jinja_scope *scope, const jinja_node *node,
                             jinja_value items, size_t depth)
{
    jinja_loop *loop = ps_jinja_alloc(c, 1, sizeof *loop);
    *loop = (jinja_loop){
        .node = node, .scope = scope, .source = ps_jinja_iterate(c, items), .depth = depth};
    const char *loop_name = node->specials[NAME_LOOP];
    if (loop_name && (node->condition || node->is_recursive))
        ps_jinja_keep_scope(scope); /* `loop` may be stored in a namespace */
    /* As in Jinja, `else` runs unless some iteration reaches the end of the body. */
    bool has_completed = false;
    jinja_flow flow = FLOW_ON;
    for (size_t index = 0; flow != FLOW_BREAK && reach(c, loop, index); index++) {
        jinja_scope *inner = ps_jinja_open_scope(c, scope);
        loop->index = index;
        c->line = node->line;
        ps_jinja_assign(c, inner, node->left, item_at(loop, index));
        if (loop_name)
            ps_jinja_define(c, inner, loop_name, (jinja_value){.type = J_LOOP, .loop = loop});
        flow = ps_jinja_execute(c, inner, node->body);
        has_completed |= flow == FLOW_ON;
        ps_jinja_close_scope(c, inner);
    }
    if (has_completed)
        return FLOW_ON;
    jinja_scope *inner = ps_jinja_open_scope(c, scope);
    flow = ps_jinja_execute(c, inner, node->otherwise);
    ps_jinja_close_scope(c, inner);
    return flow;
}

jinja_value ps_jinja_call_loop(jinja_context *c, const jinja_loop *loop,
                               const jinja_arguments *arguments)
{
    if (!loop->node->is_recursive)
        ps_jinja_fail(c, "only a loop marked 'recursive' can be called");
    if (arguments->positional.size != 1 || arguments->keywords.size)
        ps_jinja_fail(c, "wrong arguments for loop(items)");
    const size_t mark = c->text.size;
    descend(c);
    ps_jinja_run_loop(c, loop->scope, loop->node, arguments->positional.items[0], loop->depth + 1);
    ascend(c);
    return ps_jinja_take(c, mark);
}

jinja_value ps_jinja_loop_attribute(jinja_context *c, jinja_loop *loop, jinja_value name)
{
    const size_t index = loop->index;
    if (is_text(name, "index0") || is_text(name, "index"))
        return j_int(index + is_text(name, "index"));
    if (is_text(name, "first"))
        return j_bool(index == 0);
    if (is_text(name, "last"))
        return j_bool(!reach(c, loop, index + 1));
    if (is_text(name, "length"))
        return j_int(length(c, loop));
    if (is_text(name, "revindex0") || is_text(name, "revindex"))
        return j_int(length(c, loop) - index - is_text(name, "revindex0"));
    if (is_text(name, "depth0") || is_text(name, "depth"))
        return j_int(loop->depth + is_text(name, "depth"));
    if (is_text(name, "previtem") && index > 0)
        return item_at(loop, index - 1);
    if (is_text(name, "nextitem") && reach(c, loop, index + 1))
        return item_at(loop, index + 1);
    return (jinja_value){0};
}

jinja_value ps_jinja_loop_cycle(jinja_context *c, const jinja_call *call)
{
    const jinja_list choices = call->arguments->positional;
    if (!choices.size)
        ps_jinja_fail(c, "loop.cycle needs an item");
    return choices.items[call->self.loop->index % choices.size];
}

jinja_value ps_jinja_loop_changed(jinja_context *c, const jinja_call *call)
{
    jinja_loop *loop = call->self.loop;
    const jinja_value values = j_sequence(J_LIST, call->arguments->positional);
    if (ps_jinja_equal(c, loop->last_change, values))
        return j_bool(false);
    loop->last_change = j_sequence(J_LIST, ps_jinja_collect(c, values));
    return j_bool(true);
}
