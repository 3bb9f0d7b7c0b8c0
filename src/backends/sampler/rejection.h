/* The rejection route. The kept tokens are the first few, so the number and the mass of those
 * before a candidate say whether it is one of them. The best score among more tokens than are kept
 * is also the best among the kept, if its token is kept. */
#ifndef PS_BACKENDS_SAMPLER_REJECTION_H
#define PS_BACKENDS_SAMPLER_REJECTION_H

#include "backends/sampler/chain.h"

typedef struct {
    int32_t token; /* -1 when the rounds ran out */
    int32_t rounds;
    uint64_t total_mass; /* of what top-k keeps; 0 while bounds on it settle every candidate */
} rejection;

/* The list holds the `n_before` keys before the candidate, and does so again afterwards. */
static inline bool top_p_keeps(const chain *at, uint64_t candidate, int32_t n_before,
                               rejection *state)
{
    const float top_p = at->sampling->top_p;
    const uint64_t before = mass_of_keys(at, 0, n_before), own = mass_of(at, candidate);
    if (!state->total_mass) {
        /* Top-k keeps this token and some more, which only rounding can make heavier than it. */
        const uint64_t most = before + (uint64_t)(at->top_k - n_before) * (own + (own >> 19) + 1);
        if (before < ps_sample_mass_limit(before + own, top_p))
            return true;
        if (before >= ps_sample_mass_limit(most, top_p))
            return false;
        if (at->top_k < at->row.size) {
            const int32_t n_keys = gather_keys(at->row, at->floor, at->top_k, at->keys);
            state->total_mass = mass_of_keys(at, 0, n_keys);
            keep_above(at->keys, n_keys, candidate);
        } else {
            state->total_mass = mass_of_row(at);
        }
    }
    return before < ps_sample_mass_limit(state->total_mass, top_p);
}

static inline rejection draw_by_rejection(const chain *at)
{
    rejection state = {.token = -1};
    int32_t n_keys = gather_keys(at->row, lowest_kept(at), at->row.size, at->keys);
    while (state.token < 0 && state.rounds < PS_MAX_ROUNDS) {
        const int32_t token = draw_from_keys(at, n_keys);
        const uint64_t candidate = ps_sample_key(at->row.logits[token], token);
        state.rounds++;
        n_keys = keep_above(at->keys, n_keys, candidate);
        if (n_keys < at->top_k &&
            (at->sampling->top_p >= 1 || top_p_keeps(at, candidate, n_keys, &state)))
            state.token = token;
    }
    return state;
}

#endif
