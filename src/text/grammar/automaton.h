/* A deterministic automaton for a network, built as far as it is used.
 *
 * An item is a node and a context. A context is a set of items: those that go on when the node's
 * rule returns. A state is the set of items that wait for input. All calls of a rule at one place
 * in the text share a context, so an ambiguous grammar takes polynomial space. Equal sets share an
 * id, so a loop comes back to the same state and finds its moves and its mask. */
#ifndef PS_TEXT_GRAMMAR_AUTOMATON_H
#define PS_TEXT_GRAMMAR_AUTOMATON_H

#include "text/grammar/network.h"

enum {
    PS_AUTOMATON_FULL_BYTES = 32 << 20, /* from here on, matchers move to a new automaton */
    PS_AUTOMATON_MAX_BYTES = 96 << 20,
    PS_STATE_MAX_BYTES = 4 << 20, /* of what one matcher takes along */
};

enum { PS_DEAD_STATE = 0 };

typedef struct {
    uint32_t node, context;
    uint32_t count; /* of the matches so far, at a PS_NODE_REPEAT; else 0 */
} ps_item;

typedef struct {
    ps_item *items;
    size_t count, capacity;
} ps_items;

/* Each is PS_NO_ID until it is known. */
typedef struct {
    uint32_t masks[2];                  /* in the middle of a text, and at its start */
    uint32_t followers[PS_N_ALPHABETS]; /* see mask.c */
} ps_state_facts;

typedef enum { PS_FAULT_NONE, PS_FAULT_WORK, PS_FAULT_SIZE, PS_FAULT_MEMORY } ps_automaton_fault;

/* One thread at a time may use it. After a fault, calls give PS_DEAD_STATE and record nothing,
 * until the user clears the fault. */
typedef struct {
    const ps_network *network;
    const ps_lexicon *lexicon;
    int64_t work_left; /* steps, each of about the time that it takes to look at an item */
    ps_automaton_fault fault;
    size_t n_users; /* counted by its owner */

    uint32_t start;               /* PS_DEAD_STATE until known */
    ps_interner contexts, states; /* the note is the twin; see ps_automaton_twin */
    uint32_t *moves;              /* [states.count, n_classes], PS_NO_ID until known */
    ps_state_facts *facts;        /* [states.count] */
    size_t moves_capacity, facts_capacity;
    ps_interner masks, followers;

    /* Scratch */
    ps_items reached, calls, set;
    uint32_t *reached_slots; /* a hash table of indexes into `reached`, plus 1 */
    size_t n_reached_slots, reached_slots_capacity;
    uint32_t *rule_contexts; /* [n_rules], by rank */
    uint32_t *path;          /* [longest_bytes + 1] states */
    ps_token_set *tokens;    /* [2 * n_words] */
} ps_automaton;

/* Borrows both. NULL without memory. */
ps_automaton *ps_automaton_create(const ps_network *network, const ps_lexicon *lexicon);
void ps_automaton_destroy(ps_automaton *automaton);
size_t ps_automaton_bytes(const ps_automaton *automaton);
/* ps_intern within the limit of size. Gives 0 after a fault. */
uint32_t ps_automaton_intern(ps_automaton *automaton, ps_interner *interner, const void *bytes,
                             size_t size);

uint32_t ps_automaton_start(ps_automaton *automaton);
uint32_t ps_automaton_find_move(ps_automaton *automaton, uint32_t state, unsigned char byte);
uint32_t ps_automaton_read_token(ps_automaton *automaton, uint32_t state,
                                 const ps_spellings *spellings, int32_t token);
/* A state with the same mask: counts that no one token can bring to a bound are made equal. */
uint32_t ps_automaton_twin(ps_automaton *automaton, uint32_t state);
/* The state that is the same as one of another automaton for the same network. */
uint32_t ps_automaton_import(ps_automaton *automaton, const ps_automaton *from, uint32_t state);
/* Adds the tokens that the state can read. With NULL, only makes them ready. */
void ps_automaton_allow(ps_automaton *automaton, uint32_t state, const ps_spellings *spellings,
                        ps_token_set *allowed);

static inline uint32_t ps_automaton_read_byte(ps_automaton *automaton, uint32_t state,
                                              unsigned char byte)
{
    const ps_network *network = automaton->network;
    const uint32_t next = automaton->moves[state * network->n_classes + network->class_of[byte]];
    return next != PS_NO_ID ? next : ps_automaton_find_move(automaton, state, byte);
}

/* A state's or a context's items, valid until the next is made. */
static inline const ps_item *ps_items_of(const ps_interner *sets, uint32_t id, size_t *n_items)
{
    *n_items = sets->entries[id].size / sizeof(ps_item);
    return ps_interner_get(sets, id);
}

#endif
