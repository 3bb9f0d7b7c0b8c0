#include "text/schema/dfa.h"

#include <stdlib.h>

/* A node of Thompson's non-deterministic automaton. An EITHER goes on to `next` and `other`. */
typedef struct {
    ps_regex_kind kind;
    const ps_char_set *set;
    int32_t next, other;
    size_t visit[2]; /* the last closure to reach it, without and with a $ on the way */
} node;

/* The first node takes any character and stays: once a search has matched, anything may follow. */
enum { MATCH };

typedef PS_SCHEMA_LIST(int32_t) numbers;

typedef struct {
    ps_schema_context *context;
    PS_SCHEMA_LIST(node) nodes;
    numbers stack; /* 2 * node + whether a $ was passed */
    numbers key;   /* a state: whether it accepts, then its SET nodes in order */
    ps_schema_table states;
    size_t n_closures;
} builder;

static int32_t add_node(builder *b, node added)
{
    PS_SCHEMA_PUSH(b->context, b->nodes, added);
    return (int32_t)b->nodes.count - 1;
}

static int32_t add_fork(builder *b, int32_t next, int32_t other)
{
    return add_node(b, (node){.kind = PS_REGEX_EITHER, .next = next, .other = other});
}

static int32_t build(builder *b, const ps_regex *regex, int32_t next);

static int32_t build_repeat(builder *b, const ps_regex *regex, int32_t next)
{
    const ps_regex *part = regex->parts.items[0];
    int32_t start = next;
    if (regex->max == PS_SCHEMA_UNBOUNDED) {
        start = add_fork(b, next, next);
        const int32_t body = build(b, part, start);
        b->nodes.items[start].other = body;
    } else {
        for (int32_t i = regex->min; i < regex->max; i++)
            start = add_fork(b, next, build(b, part, start));
    }
    for (int32_t i = 0; i < regex->min; i++)
        start = build(b, part, start);
    return start;
}

/* The node from which `regex` leads to `next`. */
static int32_t build(builder *b, const ps_regex *regex, int32_t next)
{
    static const ps_char_set nothing;
    ps_schema_spend(b->context, 1);
    if (regex->kind == PS_REGEX_REPEAT)
        return build_repeat(b, regex, next);
    if (regex->kind == PS_REGEX_SEQUENCE) {
        for (size_t i = regex->parts.count; i-- > 0;)
            next = build(b, regex->parts.items[i], next);
        return next;
    }
    if (regex->kind != PS_REGEX_EITHER)
        return add_node(b, (node){.kind = regex->kind, .set = &regex->set, .next = next});
    if (!regex->parts.count)
        return add_node(b, (node){.kind = PS_REGEX_SET, .set = &nothing});
    int32_t start = build(b, regex->parts.items[0], next);
    for (size_t i = 1; i < regex->parts.count; i++)
        start = add_fork(b, start, build(b, regex->parts.items[i], next));
    return start;
}

static int compare_numbers(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* The state made of all that the stack's nodes reach without a character. Empties the stack. */
static int32_t close_stack(builder *b, bool at_start)
{
    b->n_closures++;
    b->key.count = 0;
    PS_SCHEMA_PUSH(b->context, b->key, false);
    while (b->stack.count) {
        const int32_t entry = b->stack.items[--b->stack.count], ended = entry % 2;
        node *at = &b->nodes.items[entry / 2];
        ps_schema_spend(b->context, 2);
        if (at->visit[ended] == b->n_closures)
            continue;
        at->visit[ended] = b->n_closures;
        b->key.items[0] |= entry / 2 == MATCH;
        if (at->kind == PS_REGEX_SET && !ended)
            PS_SCHEMA_PUSH(b->context, b->key, entry / 2);
        if (at->kind == PS_REGEX_END)
            PS_SCHEMA_PUSH(b->context, b->stack, 2 * at->next + 1);
        if (at->kind == PS_REGEX_EITHER || (at->kind == PS_REGEX_BEGIN && at_start))
            PS_SCHEMA_PUSH(b->context, b->stack, 2 * at->next + ended);
        if (at->kind == PS_REGEX_EITHER)
            PS_SCHEMA_PUSH(b->context, b->stack, 2 * at->other + ended);
    }
    qsort(b->key.items + 1, b->key.count - 1, sizeof(int32_t), compare_numbers);
    if (b->key.count > 1 && b->key.items[1] == MATCH)
        b->key.count = 2; /* the other ways no longer matter */
    return (int32_t)ps_schema_intern(b->context, &b->states, b->key.items,
                                     b->key.count * sizeof(int32_t));
}

static void add_edge(ps_schema_context *context, ps_dfa_state *state, int32_t last, int32_t target)
{
    if (state->edges.count && state->edges.items[state->edges.count - 1].target == target)
        state->edges.count--;
    PS_SCHEMA_PUSH(context, state->edges, {last, target});
}

/* Lowers `last` so that the answer holds for all from `code` to it. */
static bool contains(const ps_char_set *set, int32_t code, int32_t *last)
{
    bool found = false;
    for (size_t i = 0; i < set->count; i++) {
        const ps_char_range range = set->items[i];
        if (range.last >= code)
            *last = PS_MIN(*last, range.first > code ? range.first - 1 : range.last);
        found |= range.first <= code && code <= range.last;
    }
    return found;
}

static ps_dfa_state explore(builder *b, ps_slice key)
{
    const int32_t *members = (const int32_t *)key.data;
    ps_dfa_state state = {.accepts = members[0]};
    for (int32_t code = 0, last; code <= PS_LAST_CODE_POINT; code = last + 1) {
        last = PS_LAST_CODE_POINT;
        for (size_t i = 1; i < key.size / sizeof *members; i++) {
            const node *at = &b->nodes.items[members[i]];
            ps_schema_spend(b->context, 1 + at->set->count / 4);
            if (contains(at->set, code, &last))
                PS_SCHEMA_PUSH(b->context, b->stack, 2 * at->next);
        }
        add_edge(b->context, &state, last, close_stack(b, false));
    }
    return state;
}

bool ps_dfa_is_settled(const ps_dfa *automaton, int32_t state)
{
    const ps_dfa_state *at = &automaton->states.items[state];
    return at->edges.count == 1 && at->edges.items[0].target == state;
}

/* An anchored search that has failed goes on for ever. Edges to it become dead ends. */
static void cut_failures(ps_dfa *automaton)
{
    const ps_dfa_state *states = automaton->states.items;
    for (size_t i = 0; i < automaton->states.count; i++)
        for (size_t j = 0; j < states[i].edges.count; j++) {
            int32_t *target = &states[i].edges.items[j].target;
            if (*target != (int32_t)i && !states[*target].accepts &&
                ps_dfa_is_settled(automaton, *target))
                *target = PS_DFA_DEAD;
        }
}

const ps_dfa *ps_dfa_search(ps_schema_context *context, const ps_regex *regex)
{
    builder b = {.context = context};
    ps_char_range all = {0, PS_LAST_CODE_POINT};
    const ps_char_set anything = {&all, 1, 1};
    add_node(&b, (node){.kind = PS_REGEX_SET, .set = &anything, .next = MATCH});
    const int32_t skip = add_node(&b, (node){.kind = PS_REGEX_SET, .set = &anything});
    const int32_t start = add_fork(&b, skip, build(&b, regex, MATCH));
    b.nodes.items[skip].next = start;

    close_stack(&b, false); /* PS_DFA_DEAD */
    PS_SCHEMA_PUSH(context, b.stack, 2 * start);
    close_stack(&b, true); /* PS_DFA_START */
    ps_dfa *automaton = ps_schema_alloc(context, 1, sizeof *automaton);
    for (size_t i = 0; i < b.states.keys.count; i++)
        PS_SCHEMA_PUSH(context, automaton->states, explore(&b, b.states.keys.items[i]));
    cut_failures(automaton);
    return automaton;
}

static int32_t find_pair(ps_schema_context *context, ps_schema_table *pairs, int32_t a, int32_t b)
{
    const int32_t pair[] = {a, b};
    return (int32_t)ps_schema_intern(context, pairs, pair, sizeof pair);
}

const ps_dfa *ps_dfa_combine(ps_schema_context *context, const ps_dfa *a, const ps_dfa *b,
                             bool subtract)
{
    ps_dfa *both = ps_schema_alloc(context, 1, sizeof *both);
    ps_schema_table pairs = {0};
    find_pair(context, &pairs, PS_DFA_DEAD, PS_DFA_DEAD);
    find_pair(context, &pairs, PS_DFA_START, PS_DFA_START);
    for (size_t i = 0; i < pairs.keys.count; i++) {
        const int32_t *pair = (const int32_t *)pairs.keys.items[i].data;
        const ps_dfa_state *in_a = &a->states.items[pair[0]], *in_b = &b->states.items[pair[1]];
        const ps_dfa_edge *x = in_a->edges.items, *y = in_b->edges.items;
        ps_dfa_state state = {.accepts = in_a->accepts && in_b->accepts != subtract};
        for (int32_t last = -1; last < PS_LAST_CODE_POINT;) {
            x += x->last == last;
            y += y->last == last;
            last = PS_MIN(x->last, y->last);
            const bool dies = x->target == PS_DFA_DEAD || (y->target == PS_DFA_DEAD && !subtract);
            ps_schema_spend(context, 1);
            add_edge(context, &state, last,
                     dies ? PS_DFA_DEAD : find_pair(context, &pairs, x->target, y->target));
        }
        PS_SCHEMA_PUSH(context, both->states, state);
    }
    return both;
}

bool ps_dfa_accepts(ps_schema_context *context, const ps_dfa *automaton, ps_slice text)
{
    const ps_dfa_state *state = &automaton->states.items[PS_DFA_START];
    for (size_t at = 0; at < text.size;) {
        const int32_t code = ps_utf8_next(text, &at);
        const ps_dfa_edge *edge = state->edges.items;
        while (edge->last < code)
            edge++;
        ps_schema_spend(context, 1 + (size_t)(edge - state->edges.items) / 4);
        state = &automaton->states.items[edge->target];
    }
    return state->accepts;
}
