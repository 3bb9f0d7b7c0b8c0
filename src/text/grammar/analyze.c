/* Checks a parsed network and fills in what matching needs, in time linear in its size. */
#include <stdlib.h>

#include "text/grammar/network.h"

typedef struct {
    uint32_t rule;         /* whose walk has reached the node, or PS_NO_ID */
    uint32_t next_pending; /* in the list of nodes to visit, or in a rule's list of waiting calls */
    uint32_t next_call;    /* in its own rule's list of calls */
} node_facts;

typedef struct {
    bool returns;
    uint32_t waiting; /* calls of it, to be passed once it is known to return */
    uint32_t calls;   /* those that its walk has reached */
    uint32_t n_callers;
    uint32_t cause; /* a rule that has the same fault and gives it to this one */
    uint32_t next_ready;
} rule_facts;

typedef struct {
    ps_network *network;
    node_facts *nodes;
    rule_facts *rules;
    uint32_t pending;
} analysis;

static void add_pending(analysis *a, uint32_t *list, uint32_t node)
{
    a->nodes[node].next_pending = *list;
    *list = node;
}

static void reach(analysis *a, uint32_t rule, uint32_t node)
{
    rule_facts *facts = &a->rules[rule];
    if (node == PS_RETURN_NODE) {
        facts->returns = true;
        while (facts->waiting != PS_NO_ID) {
            const uint32_t call = facts->waiting;
            facts->waiting = a->nodes[call].next_pending;
            add_pending(a, &a->pending, call);
        }
    } else if (a->nodes[node].rule == PS_NO_ID) {
        a->nodes[node].rule = rule;
        add_pending(a, &a->pending, node);
        const ps_node_kind kind = a->network->nodes[node].kind;
        if (kind == PS_NODE_CALL || kind == PS_NODE_REPEAT) {
            a->nodes[node].next_call = facts->calls;
            facts->calls = node;
        }
    }
}

/* Finds the rules that can return, and the calls on the way. */
static void walk_rules(analysis *a, bool may_read)
{
    const ps_network *network = a->network;
    a->pending = PS_NO_ID;
    for (size_t i = 0; i < network->n_nodes; i++)
        a->nodes[i].rule = PS_NO_ID;
    for (uint32_t rule = 0; rule < network->n_rules; rule++) {
        a->rules[rule] = (rule_facts){.waiting = PS_NO_ID, .calls = PS_NO_ID};
        reach(a, rule, network->rules[rule].start);
    }
    while (a->pending != PS_NO_ID) {
        const uint32_t index = a->pending, rule = a->nodes[index].rule;
        const ps_node *node = &network->nodes[index];
        a->pending = a->nodes[index].next_pending;
        const bool must_call =
            node->kind == PS_NODE_CALL || (node->kind == PS_NODE_REPEAT && node->min);
        if (must_call && !a->rules[node->argument].returns)
            add_pending(a, &a->rules[node->argument].waiting, index);
        else if (may_read || node->kind < PS_NODE_BYTE)
            reach(a, rule, node->next);
        if (node->kind == PS_NODE_FORK)
            reach(a, rule, node->argument);
    }
}

static ps_status refuse(const ps_network *network, uint32_t rule, const char *fault,
                        ps_error *error)
{
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "line %u: the rule '%.*s' %s",
                   network->rules[rule].line, PS_SLICE_SHOWN(ps_rule_name(network, rule)), fault);
}

/* Blames a rule on the circle of causes that `rule` leads to. */
static ps_status refuse_circle(const analysis *a, uint32_t rule, const char *fault, ps_error *error)
{
    for (size_t i = 0; i < a->network->n_rules; i++)
        rule = a->rules[rule].cause;
    return refuse(a->network, rule, fault, error);
}

static void count_callers(analysis *a, uint32_t rule)
{
    for (uint32_t call = a->rules[rule].calls; call != PS_NO_ID; call = a->nodes[call].next_call) {
        rule_facts *callee = &a->rules[a->network->nodes[call].argument];
        callee->n_callers++;
        callee->cause = rule;
    }
}

static void add_if_ready(analysis *a, uint32_t rule, uint32_t *ready)
{
    if (!a->rules[rule].n_callers) {
        a->rules[rule].next_ready = *ready;
        *ready = rule;
    }
}

/* A topological sort, by the calls that rules make before they read anything. The rules that it
 * leaves still have callers. */
static void rank_rules(analysis *a)
{
    ps_network *network = a->network;
    walk_rules(a, false);
    for (uint32_t rule = 0; rule < network->n_rules; rule++) {
        network->rules[rule].may_be_empty = a->rules[rule].returns;
        count_callers(a, rule);
    }
    uint32_t ready = PS_NO_ID;
    for (uint32_t rule = 0; rule < network->n_rules; rule++)
        add_if_ready(a, rule, &ready);
    for (uint32_t rank = 0; ready != PS_NO_ID; rank++) {
        const rule_facts *caller = &a->rules[ready];
        network->rules[ready].rank = rank;
        ready = caller->next_ready;
        for (uint32_t call = caller->calls; call != PS_NO_ID; call = a->nodes[call].next_call) {
            a->rules[network->nodes[call].argument].n_callers--;
            add_if_ready(a, network->nodes[call].argument, &ready);
        }
    }
}

static ps_status check_left_recursion(analysis *a, ps_error *error)
{
    rank_rules(a);
    uint32_t unranked = PS_NO_ID;
    for (uint32_t rule = 0; rule < a->network->n_rules; rule++) {
        if (a->rules[rule].n_callers) {
            unranked = rule;
            count_callers(a, rule); /* so that each cause is unranked too */
        }
    }
    if (unranked == PS_NO_ID)
        return PS_OK;
    return refuse_circle(a, unranked, "is left-recursive; write it with * or +", error);
}

static ps_status check_rules_return(analysis *a, ps_error *error)
{
    walk_rules(a, true);
    uint32_t endless = PS_NO_ID;
    for (uint32_t rule = 0; rule < a->network->n_rules; rule++) {
        if (!a->rules[rule].returns)
            endless = rule;
        for (uint32_t call = a->rules[rule].waiting; call != PS_NO_ID;
             call = a->nodes[call].next_pending)
            a->rules[a->nodes[call].rule].cause = rule;
    }
    if (endless == PS_NO_ID)
        return PS_OK;
    return refuse_circle(a, endless, "can match nothing, as it never ends", error);
}

static uint32_t past_empty_nodes(ps_node *nodes, uint32_t from)
{
    uint32_t to = from;
    while (nodes[to].kind == PS_NODE_EMPTY)
        to = nodes[to].next;
    while (from != to) { /* so that no chain is followed twice */
        const uint32_t next = nodes[from].next;
        nodes[from].next = to;
        from = next;
    }
    return to;
}

/* A call at a rule's end then leads straight to PS_RETURN_NODE. */
static void simplify_nodes(ps_network *network)
{
    for (ps_node *node = network->nodes; node < network->nodes + network->n_nodes; node++) {
        node->next = past_empty_nodes(network->nodes, node->next);
        if (node->kind == PS_NODE_FORK)
            node->argument = past_empty_nodes(network->nodes, node->argument);
        /* Empty matches make up any minimum, so only the others are counted. */
        if (node->kind == PS_NODE_REPEAT && network->rules[node->argument].may_be_empty)
            node->min = 0;
    }
}

static void find_byte_classes(ps_network *network)
{
    ps_byte_set starts = {{1}};
    for (uint32_t id = 0; id < network->byte_sets.count; id++) {
        ps_byte_set set;
        memcpy(&set, ps_interner_get(&network->byte_sets, id), sizeof set);
        for (int i = 0; i < 4; i++)
            starts.words[i] |=
                set.words[i] ^ (set.words[i] << 1 | (i ? set.words[i - 1] >> 63 : 0));
    }
    for (int byte = 0; byte < 256; byte++) {
        if (ps_byte_set_has(&starts, byte))
            network->first_of_class[network->n_classes++] = byte;
        network->class_of[byte] = network->n_classes - 1;
    }
}

ps_status ps_network_finish(ps_network *network, ps_error *error)
{
    analysis a = {network, calloc(network->n_nodes, sizeof *a.nodes),
                  calloc(network->n_rules, sizeof *a.rules), PS_NO_ID};
    ps_status status = a.nodes && a.rules ? PS_OK : PS_FAIL_MEMORY(error);
    for (uint32_t rule = 0; status == PS_OK && rule < network->n_rules; rule++)
        if (network->rules[rule].start == PS_NO_ID)
            status = refuse(network, rule, "is not defined", error);
    if (status == PS_OK)
        status = check_left_recursion(&a, error);
    if (status == PS_OK)
        status = check_rules_return(&a, error);
    free(a.nodes);
    free(a.rules);
    PS_TRY(status);
    simplify_nodes(network);
    find_byte_classes(network);
    return PS_OK;
}
