/* These stages touch few tokens as a rule, so they start from a copy and visit only those. */
#include "backends/sampler/adjust.h"

#include <string.h>

#include "backends/sampler/row.h"

static const ps_sample_tally UNSEEN = {.count = 0, .repetition = -1};

/* The history's last token has age 0. */
static int32_t token_of_age(const ps_sample_history *history, int32_t age)
{
    const int32_t position = history->size - 1 - age;
    const int32_t token = position < history->n_earlier
                              ? history->earlier[position]
                              : history->recent[position - history->n_earlier];
    return ps_sample_token(token, position, history->drawn);
}

static int32_t window_size(const ps_sample_history *history, bool is_on, int32_t last_n)
{
    return is_on ? history->size - ps_sample_window_start(history->size, last_n) : 0;
}

/* ps_sample_repetition for every place in the window, in linear time: the Z algorithm, by age. */
static void tally_repetitions(const ps_sample_adjustment *job, int32_t window)
{
    const ps_sample_history *history = &job->history;
    int32_t longest = 0;
    while (longest < PS_MIN(window, PS_DRY_MAX_LENGTH) &&
           !ps_sample_in_set(job->draw->breakers, token_of_age(history, longest)))
        longest++;
    int32_t lengths[PS_DRY_MAX_LENGTH] = {0}; /* of the match from each age */
    int32_t match_begin = 0, match_end = 0;   /* the ages of the match that reaches furthest back */
    for (int32_t age = 1; age < window; age++) {
        int32_t length = age < match_end ? PS_MIN(lengths[age - match_begin], match_end - age) : 0;
        while (length < longest && age + length < window &&
               token_of_age(history, age + length) == token_of_age(history, length))
            length++;
        if (age + length > match_end) {
            match_begin = age;
            match_end = age + length;
        }
        if (age < longest)
            lengths[age] = length;
        const int32_t next = token_of_age(history, age - 1);
        if (!ps_sample_in_set(job->draw->breakers, next))
            job->tallies[next].repetition = PS_MAX(job->tallies[next].repetition, length);
    }
}

static float adjusted_logit(const ps_sample_adjustment *job, int32_t token, ps_sample_tally tally)
{
    const float bias = job->draw->bias ? job->draw->bias[token] : 0;
    return ps_sample_adjusted(job->sampling, job->logits[token], bias, tally.count,
                              tally.repetition, false);
}

static void apply_bias(const ps_sample_adjustment *job, float *adjusted)
{
    const float *bias = job->draw->bias;
    for (int32_t first = 0; first < job->vocab_size; first += LANES) {
        const int32_t end = PS_MIN(first + LANES, job->vocab_size);
        int32_t any = job->exceeds_limit || end - first < LANES;
        if (!any && bias)
            for (int lane = 0; lane < LANES; lane++)
                any |= magnitude_bits((bias + first)[lane]);
        for (int32_t token = first; any && token < end; token++)
            adjusted[token] = adjusted_logit(job, token, UNSEEN);
    }
}

static void apply_history(const ps_sample_adjustment *job, int32_t penalty_window,
                          int32_t dry_window, float *adjusted)
{
    const ps_sample_history *history = &job->history;
    const int32_t window = PS_MAX(penalty_window, dry_window);
    for (int32_t age = 0; age < window; age++)
        job->tallies[token_of_age(history, age)] = UNSEEN;
    for (int32_t age = 0; age < penalty_window; age++)
        job->tallies[token_of_age(history, age)].count++;
    if (dry_window)
        tally_repetitions(job, dry_window);
    for (int32_t age = 0; age < window; age++) {
        const int32_t token = token_of_age(history, age);
        const ps_sample_tally tally = job->tallies[token];
        if (tally.count > 0 || tally.repetition >= 0)
            adjusted[token] = adjusted_logit(job, token, tally);
        job->tallies[token] = UNSEEN; /* its other places need no work */
    }
}

static void apply_mask(const ps_token_set *mask, int32_t vocab_size, float *adjusted)
{
    for (int32_t first = 0; first < vocab_size; first += 32)
        for (uint32_t barred = ~mask[first / 32]; barred; barred &= barred - 1) {
            const int32_t token = first + __builtin_ctz(barred);
            if (token < vocab_size)
                adjusted[token] = PS_LOGIT_MASKED;
        }
}

bool ps_sample_adjust(const ps_sample_adjustment *job, float *adjusted)
{
    const ps_sampling *sampling = job->sampling;
    const int32_t penalty_window =
        window_size(&job->history, ps_sample_has_penalties(sampling), sampling->repeat_last_n);
    const int32_t dry_window =
        window_size(&job->history, ps_sample_has_dry(sampling), sampling->dry_penalty_last_n);
    if (!job->draw->bias && !job->exceeds_limit && !penalty_window && !dry_window &&
        !job->draw->mask)
        return false;
    memcpy(adjusted, job->logits, job->vocab_size * sizeof *adjusted);
    if (job->draw->bias || job->exceeds_limit)
        apply_bias(job, adjusted);
    apply_history(job, penalty_window, dry_window, adjusted);
    if (job->draw->mask)
        apply_mask(job->draw->mask, job->vocab_size, adjusted);
    return true;
}
