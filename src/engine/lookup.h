/* Guesses a sequence's next tokens from what followed its last few at an earlier place. */
#ifndef PS_ENGINE_LOOKUP_H
#define PS_ENGINE_LOOKUP_H

#include "engine/depth.h"

/* All zero is one that isn't in use. */
typedef struct {
    int32_t *followers; /* by the hash of an n-gram: the position after its latest place, or 0 */
    uint32_t mask;
    int32_t n_read;
    /* The `length` tokens before `source` are also the last ones read. 0 without a match. */
    int32_t source, length;
} ps_lookup;

/* False without memory. */
bool ps_lookup_init(ps_lookup *lookup, int32_t max_length);
void ps_lookup_free(ps_lookup *lookup);

/* Catches up with a sequence that now has `n_tokens`. Each token after the first `n_prompt` also
 * tells both records whether the guess for it held, which costs no draft. */
void ps_lookup_read(ps_lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt,
                    ps_record *own, ps_record *shared);

/* The guess for the token `ahead` places after the next. There must be a match. */
int32_t ps_lookup_guess(const ps_lookup *lookup, const int32_t *tokens, int32_t ahead);
/* Its class in a record, if those before it hold: a longer match is a surer one. */
int32_t ps_lookup_class(const ps_lookup *lookup, int32_t ahead);

#endif
