/* Deterministic automata over code points. Patterns, formats and the names that a key must avoid
 * all become one, so that any mix of them gives a grammar with a single way to match. */
#ifndef PS_TEXT_SCHEMA_DFA_H
#define PS_TEXT_SCHEMA_DFA_H

#include "text/schema/regex.h"

enum { PS_DFA_DEAD, PS_DFA_START };

/* Taken by the code points after the previous edge's, up to `last`. */
typedef struct {
    int32_t last, target;
} ps_dfa_edge;

typedef struct {
    bool accepts;
    PS_SCHEMA_LIST(ps_dfa_edge) edges; /* cover every code point */
} ps_dfa_state;

typedef struct ps_dfa {
    PS_SCHEMA_LIST(ps_dfa_state) states;
} ps_dfa;

/* Accepts the texts that have a match anywhere in them. */
const ps_dfa *ps_dfa_search(ps_schema_context *context, const ps_regex *regex);
/* Accepts what `a` accepts and `b` does too, or with `subtract`, doesn't. */
const ps_dfa *ps_dfa_combine(ps_schema_context *context, const ps_dfa *a, const ps_dfa *b,
                             bool subtract);

bool ps_dfa_accepts(ps_schema_context *context, const ps_dfa *automaton, ps_slice text);
/* True when no character leaves the state. */
bool ps_dfa_is_settled(const ps_dfa *automaton, int32_t state);

#endif
