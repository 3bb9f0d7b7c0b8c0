/* A compiled grammar: for each rule, a graph of nodes that read bytes or tokens, or call rules. */
#ifndef PS_TEXT_GRAMMAR_NETWORK_H
#define PS_TEXT_GRAMMAR_NETWORK_H

#include "text/grammar/intern.h"
#include "text/grammar/lexicon.h"

enum {
    PS_GRAMMAR_MAX_BYTES = 4 << 20,
    PS_GRAMMAR_MAX_NODES = 2000000,
    PS_GRAMMAR_MAX_DEPTH = 256, /* of parentheses */
    PS_GRAMMAR_MAX_COUNT = 1000000000,
};

#define PS_UNBOUNDED UINT32_MAX

/* The comments say what the node's argument is. */
typedef enum {
    PS_NODE_RETURN,
    PS_NODE_ACCEPT, /* where the start rule returns to */
    PS_NODE_EMPTY,
    PS_NODE_FORK,      /* another next node */
    PS_NODE_CALL,      /* a rule */
    PS_NODE_REPEAT,    /* a rule, to be matched from `min` to `max` times */
    PS_NODE_BYTE,      /* a set of bytes */
    PS_NODE_TOKEN,     /* an id */
    PS_NODE_NOT_TOKEN, /* an id */
} ps_node_kind;

/* The first two nodes, which are the only ones of their kinds. */
enum { PS_RETURN_NODE, PS_ACCEPT_NODE };

typedef struct {
    ps_node_kind kind;
    uint32_t next, argument;
    uint32_t min, max;
} ps_node;

typedef struct {
    uint64_t words[4];
} ps_byte_set;

/* What a count repeats is a rule too, under the name of the rule that holds it. */
typedef struct {
    uint32_t start; /* a node; PS_NO_ID until the rule is defined */
    uint32_t name, line;
    uint32_t rank; /* below that of each rule that it may call before it has read anything */
    bool may_be_empty;
} ps_rule;

/* Immutable once compiled. From every node, some text leads to PS_RETURN_NODE. */
typedef struct {
    ps_node *nodes;
    ps_rule *rules;
    size_t n_nodes, nodes_capacity, n_rules, rules_capacity;
    ps_interner names; /* the note is the rule */
    ps_interner byte_sets;
    uint32_t start_rule;

    /* A class is a range of bytes that no set tells apart. */
    unsigned char class_of[256], first_of_class[256];
    uint32_t n_classes;

    bool lacks_memory, is_too_large; /* while it is built */
} ps_network;

/* The caller frees the network, which starts as {0}, whatever the result. */
ps_status ps_network_parse(ps_network *network, const ps_lexicon *lexicon, ps_slice gbnf,
                           const char *start, ps_error *error);
size_t ps_network_bytes(const ps_network *network);
void ps_network_free(ps_network *network);

static inline void ps_byte_set_add(ps_byte_set *set, unsigned char byte)
{
    set->words[byte / 64] |= (uint64_t)1 << byte % 64;
}

static inline bool ps_byte_set_has(const ps_byte_set *set, unsigned char byte)
{
    return set->words[byte / 64] >> byte % 64 & 1;
}

static inline ps_slice ps_rule_name(const ps_network *network, uint32_t rule)
{
    const uint32_t name = network->rules[rule].name;
    return (ps_slice){ps_interner_get(&network->names, name), network->names.entries[name].size};
}

/* ---- For the parser. On a failure these set one of the network's flags and give node 0. ---- */

typedef struct {
    int32_t low, high;
} ps_code_range;

uint32_t ps_network_add(ps_network *network, ps_node_kind kind, uint32_t argument, uint32_t next);
uint32_t ps_network_add_bytes(ps_network *network, const ps_byte_set *bytes, uint32_t next);
/* Nodes that read one character in UTF-8 and go to `next`, or PS_NO_ID if the class has none.
 * Reorders and overwrites the ranges. */
uint32_t ps_network_add_class(ps_network *network, ps_code_range *ranges, size_t n_ranges,
                              bool negated, uint32_t next);
/* Refuses rules that are undefined, are left-recursive or match nothing, and fills in the rest. */
ps_status ps_network_finish(ps_network *network, ps_error *error);

#endif
