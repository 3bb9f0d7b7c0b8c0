/* What both routes share: masses, the cuts that are a floor under the logits, and the draw. */
#ifndef PS_BACKENDS_SAMPLER_CHAIN_H
#define PS_BACKENDS_SAMPLER_CHAIN_H

#include "backends/sampler/keys.h"

/* One draw from adjusted logits for which ps_sample_takes_first is false. */
typedef struct {
    logit_row row;
    const ps_sampling *sampling;
    uint64_t stream;
    float coldness;
    float floor;    /* of the logits that top-n-sigma keeps */
    int32_t top_k;  /* the row's size when off */
    uint64_t *keys; /* [row.size] scratch */
} chain;

static inline float sigma_floor(logit_row row, float top_n_sigma)
{
    float min = row.max;
    for (int32_t token = 0; token < row.size; token++)
        if (row.logits[token] < min && row.logits[token] >= -PS_LOGIT_LIMIT)
            min = row.logits[token];
    const float step = ps_sample_sigma_step(row.max, min);
    uint64_t count = 0, sum = 0, sum_of_squares = 0;
    for (int32_t token = 0; token < row.size; token++) {
        if (row.logits[token] < min)
            continue;
        const uint64_t steps = ps_sample_sigma_steps(row.logits[token], row.max, step);
        count++;
        sum += steps;
        sum_of_squares += steps * steps;
    }
    return fmaxf(min,
                 ps_sample_sigma_floor(top_n_sigma, row.max, step, count, sum, sum_of_squares));
}

static inline chain start_chain(logit_row row, const ps_sampling *sampling, int32_t position,
                                uint64_t *keys)
{
    return (chain){
        .row = row,
        .sampling = sampling,
        .stream = ps_sample_stream(sampling->seed, sampling->choice, position),
        .coldness = 1 / ps_sample_cut_temperature(sampling),
        .floor =
            sampling->top_n_sigma > 0 ? sigma_floor(row, sampling->top_n_sigma) : -PS_LOGIT_LIMIT,
        .top_k = sampling->top_k ? sampling->top_k : row.size,
        .keys = keys,
    };
}

static inline float gap_of(const chain *at, int32_t token)
{
    return ps_sample_gap(at->row.logits[token], at->row.max, at->coldness);
}

static inline uint64_t mass_of(const chain *at, uint64_t key)
{
    return ps_sample_mass(gap_of(at, ps_sample_key_token(key)));
}

static inline uint64_t mass_of_keys(const chain *at, int32_t begin, int32_t end)
{
    uint64_t mass = 0;
    for (int32_t i = begin; i < end; i++)
        mass += mass_of(at, at->keys[i]);
    return mass;
}

/* Of all that top-n-sigma keeps. */
static inline uint64_t mass_of_row(const chain *at)
{
    uint64_t mass = 0;
    for (int32_t token = 0; token < at->row.size; token++)
        if (at->row.logits[token] >= at->floor)
            mass += ps_sample_mass(gap_of(at, token));
    return mass;
}

/* With typical off, no logit under this one is kept, and min-p keeps all from it up. */
static inline float lowest_kept(const chain *at)
{
    ps_sampling tail = *at->sampling;
    /* Tokens under this share of the first one's mass can't fill half of what top-p drops. */
    tail.min_p = (1 - tail.top_p) / 2 / (float)at->row.size;
    return fmaxf(at->floor, fmaxf(ps_sample_floor(at->sampling, at->row.max),
                                  ps_sample_floor(&tail, at->row.max)));
}

/* The listed token with the best score. */
static inline int32_t draw_from_keys(const chain *at, int32_t n_keys)
{
    const float temperature = at->sampling->temperature, max = at->row.max;
    uint64_t best = key_under(-INFINITY);
    for (int32_t i = 0; i < n_keys; i++) {
        const int32_t token = ps_sample_key_token(at->keys[i]);
        const float logit = at->row.logits[token];
        /* Most tokens lose even with this bound on their noise, which costs no logarithm. */
        const float bound =
            0.7f * (float)(__builtin_clzll(ps_sample_random(at->stream, token) | 1) + 1);
        if ((logit - max) / temperature + bound < ps_sample_key_value(best))
            continue;
        const float score = ps_sample_score(logit, max, temperature, at->stream, token);
        best = PS_MAX(best, ps_sample_key(score, token));
    }
    return ps_sample_key_token(best);
}

#endif
