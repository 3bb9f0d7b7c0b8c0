/* The select route: each stage cuts down a list of the kept tokens' keys, and returns how many
 * are left. */
#ifndef PS_BACKENDS_SAMPLER_SELECT_H
#define PS_BACKENDS_SAMPLER_SELECT_H

#include "backends/sampler/chain.h"
#include "plan/step.h"

/* Keeps the keys that have less than `limit` of mass before them. */
static inline int32_t cut_at_mass(const chain *at, int32_t n_keys, uint64_t limit)
{
    uint64_t kept_mass = 0; /* of the keys before `begin`, which all stay */
    int32_t begin = 0;
    for (int32_t end = n_keys; begin < end;) {
        const int32_t middle = partition(at->keys, begin, end);
        const uint64_t before = kept_mass + mass_of_keys(at, begin, middle);
        if (before < limit) {
            kept_mass = before + mass_of(at, at->keys[middle]);
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return begin;
}

static inline int32_t cut_typical(const chain *at, int32_t n_keys)
{
    uint64_t total_mass = 0, sum_of_terms = 0;
    for (int32_t i = 0; i < n_keys; i++) {
        const float gap = gap_of(at, ps_sample_key_token(at->keys[i]));
        const uint64_t mass = ps_sample_mass(gap);
        total_mass += mass;
        sum_of_terms += ps_sample_typical_term(gap, mass);
    }
    const float mean_gap = ps_sample_mean_gap(sum_of_terms, total_mass);
    for (int32_t i = 0; i < n_keys; i++) {
        const int32_t token = ps_sample_key_token(at->keys[i]);
        at->keys[i] = ps_sample_typical_key(gap_of(at, token), mean_gap, token);
    }
    n_keys = cut_at_mass(at, n_keys, ps_sample_typical_limit(total_mass, at->sampling->typical_p));
    for (int32_t i = 0; i < n_keys; i++) {
        const int32_t token = ps_sample_key_token(at->keys[i]);
        at->keys[i] = ps_sample_key(at->row.logits[token], token);
    }
    return n_keys;
}

static inline int32_t cut_top_p(const chain *at, int32_t n_keys, uint64_t total_mass)
{
    return cut_at_mass(at, n_keys, ps_sample_mass_limit(total_mass, at->sampling->top_p));
}

static inline int32_t cut_min_p(const chain *at, int32_t n_keys)
{
    const float first_logit = ps_sample_key_value(largest_key(at->keys, n_keys));
    return keep_above(at->keys, n_keys, key_under(ps_sample_floor(at->sampling, first_logit)));
}

static inline int32_t cut_xtc(const chain *at, int32_t n_keys, const ps_token_set *spared)
{
    const uint64_t limit =
        ps_sample_mass_limit(mass_of_keys(at, 0, n_keys), at->sampling->xtc_threshold);
    uint64_t last = UINT64_MAX;
    for (int32_t i = 0; i < n_keys; i++)
        if (at->keys[i] < last && mass_of(at, at->keys[i]) >= limit)
            last = at->keys[i];
    int32_t n_kept = 0;
    for (int32_t i = 0; i < n_keys; i++)
        if (at->keys[i] <= last || ps_sample_in_set(spared, ps_sample_key_token(at->keys[i])))
            at->keys[n_kept++] = at->keys[i];
    return n_kept;
}

/* Lists what the stages up to min-p keep. Tokens that no stage needs to weigh are never listed. */
static inline int32_t list_kept(const chain *at)
{
    const bool has_typical = at->sampling->typical_p < 1, has_top_p = at->sampling->top_p < 1;
    if (!has_typical && !(has_top_p && at->top_k < at->row.size)) {
        const int32_t n_keys = gather_keys(at->row, lowest_kept(at), at->top_k, at->keys);
        return has_top_p ? cut_top_p(at, n_keys, mass_of_row(at)) : n_keys;
    }
    int32_t n_keys = gather_keys(at->row, at->floor, at->top_k, at->keys);
    if (has_typical)
        n_keys = cut_typical(at, n_keys);
    if (has_top_p)
        n_keys = cut_top_p(at, n_keys, mass_of_keys(at, 0, n_keys));
    return cut_min_p(at, n_keys);
}

static inline int32_t draw_by_selection(const chain *at, const ps_token_set *spared)
{
    int32_t n_keys = list_kept(at);
    if (ps_sample_xtc_strikes(at->sampling, at->stream))
        n_keys = cut_xtc(at, n_keys, spared);
    if (ps_sample_is_greedy(at->sampling))
        return ps_sample_key_token(largest_key(at->keys, n_keys));
    return draw_from_keys(at, n_keys);
}

#endif
