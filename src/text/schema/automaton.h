/* Deterministic automata over code points. Patterns, formats and the names that a key must avoid
 * all become one, so that any mix of them gives a grammar with a single way to match. */
#ifndef PS_TEXT_SCHEMA_AUTOMATON_H
#define PS_TEXT_SCHEMA_AUTOMATON_H

#include "text/schema/regex.h"

enum { PS_STATE_DEAD, PS_STATE_START };

/* Taken by the code points after the previous edge's, up to `last`. */
typedef struct {
    int32_t last, target;
} ps_edge;

typedef struct {
    bool accepts;
    PS_SCHEMA_LIST(ps_edge) edges; /* cover every code point */
} ps_state;

typedef struct ps_automaton {
    PS_SCHEMA_LIST(ps_state) states;
} ps_automaton;

/* Accepts the texts that have a match anywhere in them. */
const ps_automaton *ps_automaton_search(ps_schema_context *context, const ps_regex *regex);
/* Accepts what `a` accepts and `b` does too, or with `subtract`, doesn't. */
const ps_automaton *ps_automaton_combine(ps_schema_context *context, const ps_automaton *a,
                                         const ps_automaton *b, bool subtract);

bool ps_automaton_accepts(ps_schema_context *context, const ps_automaton *automaton, ps_slice text);
/* True when no character leaves the state. */
bool ps_automaton_is_settled(const ps_automaton *automaton, int32_t state);

#endif
