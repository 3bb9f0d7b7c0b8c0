/* The arithmetic of a draw, shared by every sampler on the host and on a GPU. It uses only
 * operations that IEEE 754 defines exactly, so that the same logits give the same token anywhere.
 *
 * Sums over tokens are in integers, so their order doesn't matter either.
 *
 * Tokens are ordered by the ps_sample_key of their ps_sample_adjusted logit, largest first. `max`
 * is the largest adjusted logit, and a token's mass is ps_sample_mass of its ps_sample_gap.
 *  1. If ps_sample_takes_first, the first token is the result. Else those from -PS_LOGIT_LIMIT up
 *     are kept, and each stage that is on cuts down what the one before it kept.
 *  2. Top-n-sigma keeps logits from ps_sample_sigma_floor up.
 *  3. Top-k keeps the first k.
 *  4. Typical goes by ps_sample_typical_key, largest first, and keeps a token while the mass before
 *     it is below ps_sample_typical_limit.
 *  5. Top-p keeps a token while the mass before it is below ps_sample_mass_limit.
 *  6. Min-p keeps logits from ps_sample_floor of the first kept token's up.
 *  7. If ps_sample_xtc_strikes, XTC finds the last token with at least ps_sample_mass_limit of its
 *     threshold, and removes those before that one, except the spared.
 *  8. The result is the first kept token when ps_sample_is_greedy, and else the one with the
 *     largest ps_sample_key of its ps_sample_score. */
#ifndef PS_BACKENDS_SAMPLING_H
#define PS_BACKENDS_SAMPLING_H

#include <math.h>

#include "penstock.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define PS_SAMPLE_FN static inline __host__ __device__
#else
#define PS_SAMPLE_FN static inline
#endif

typedef union {
    float real;
    uint32_t bits;
} ps_sample_word;

/* Orders by value, and equal values by the lower id first. No key is 0. */
PS_SAMPLE_FN uint64_t ps_sample_key(float value, int32_t token)
{
    ps_sample_word word;
    word.real = value == 0 ? 0 : value; /* -0 ties with 0 */
    const uint32_t rank = word.bits >> 31 ? ~word.bits : word.bits | 0x80000000u;
    return (uint64_t)rank << 32 | ~(uint32_t)token;
}

PS_SAMPLE_FN int32_t ps_sample_key_token(uint64_t key)
{
    return (int32_t) ~(uint32_t)key;
}

PS_SAMPLE_FN float ps_sample_key_value(uint64_t key)
{
    const uint32_t rank = (uint32_t)(key >> 32);
    ps_sample_word word;
    word.bits = rank >> 31 ? rank & 0x7fffffffu : ~rank;
    return word.real;
}

/* ln(x) for a positive, normal x, to about 2e-7 of the result. */
PS_SAMPLE_FN float ps_sample_log(float x)
{
    ps_sample_word word;
    word.real = x;
    /* x = 2^exponent * m with m from sqrt(1/2) to sqrt(2), and ln(m) = 2 atanh(s). */
    const int32_t exponent = (int32_t)((word.bits + (0x3f800000u - 0x3f3504f3u)) >> 23) - 127;
    word.bits -= (uint32_t)exponent << 23;
    const float s = (word.real - 1) / (word.real + 1), z = s * s;
    const float series = fmaf(fmaf(fmaf(fmaf(2.f / 9, z, 2.f / 7), z, 2.f / 5), z, 2.f / 3), z, 2);
    return fmaf((float)exponent, 0.693147181f, s * series);
}

/* ---- Adjusting a logit ---- */

/* Adjusted logits stay within the limit. Below it, a banned token still beats a masked one, so
 * that a mask is obeyed even when every token in it is banned. */
#define PS_LOGIT_LIMIT 1e30f
#define PS_LOGIT_BANNED (-2e30f)
#define PS_LOGIT_MASKED (-3e30f)

/* A longer repetition counts as this long. At DRY's default base the penalty is at its limit from
 * 130 tokens on. */
enum { PS_DRY_MAX_LENGTH = 1024 };

PS_SAMPLE_FN bool ps_sample_in_set(const uint32_t *set, int32_t token)
{
    return set && set[token / 32] >> token % 32 & 1;
}

PS_SAMPLE_FN bool ps_sample_has_penalties(const ps_sampling *sampling)
{
    return sampling->repeat_last_n != 0 &&
           (sampling->repeat_penalty != 1 || sampling->frequency_penalty != 0 ||
            sampling->presence_penalty != 0);
}

PS_SAMPLE_FN bool ps_sample_has_dry(const ps_sampling *sampling)
{
    return sampling->dry_multiplier != 0 && sampling->dry_base >= 1 &&
           sampling->dry_penalty_last_n != 0;
}

/* Where a window starts in a history, which ends with the token of the row being sampled. */
PS_SAMPLE_FN int32_t ps_sample_window_start(int32_t history_size, int32_t last_n)
{
    return last_n < 0 || last_n > history_size ? 0 : history_size - last_n;
}

/* How many tokens before `index` equal the history's last ones, within the window from `start` and
 * without a breaker. A token's repetition is the longest of these over the places where it stands,
 * from start + 1 on. */
PS_SAMPLE_FN int32_t ps_sample_repetition(const int32_t *history, int32_t history_size,
                                          int32_t start, int32_t index, const uint32_t *breakers)
{
    int32_t length = 0;
    while (length < PS_DRY_MAX_LENGTH && index - length > start &&
           history[index - length - 1] == history[history_size - length - 1] &&
           !ps_sample_in_set(breakers, history[index - length - 1]))
        length++;
    return length;
}

PS_SAMPLE_FN float ps_sample_clamp(float logit)
{
    return fminf(fmaxf(logit, -PS_LOGIT_LIMIT), PS_LOGIT_LIMIT);
}

/* `count` is how often the token stands in the penalties' window, 0 when they are off.
 * `repetition` is -1 when DRY is off, the token is a breaker, or it has no place in the window. */
PS_SAMPLE_FN float ps_sample_adjusted(const ps_sampling *sampling, float logit, float bias,
                                      int32_t count, int32_t repetition, bool is_masked)
{
    if (is_masked || bias == -INFINITY)
        return is_masked ? PS_LOGIT_MASKED : PS_LOGIT_BANNED;
    logit = ps_sample_clamp(logit + bias);
    if (count > 0) {
        logit = ps_sample_clamp(logit > 0 ? logit / sampling->repeat_penalty
                                          : logit * sampling->repeat_penalty);
        logit = ps_sample_clamp(
            logit - fmaf((float)count, sampling->frequency_penalty, sampling->presence_penalty));
    }
    if (repetition >= 0 && repetition >= sampling->dry_allowed_length) {
        float penalty = sampling->dry_multiplier, power = sampling->dry_base;
        for (int32_t rest = repetition - sampling->dry_allowed_length; rest; rest >>= 1) {
            penalty = rest & 1 ? penalty * power : penalty;
            power *= power;
        }
        logit = ps_sample_clamp(logit - penalty);
    }
    return logit;
}

/* ---- Cuts ---- */

/* Below this, dividing by the temperature could overflow, and no noise changes the order. */
PS_SAMPLE_FN bool ps_sample_is_greedy(const ps_sampling *sampling)
{
    return sampling->temperature < 1e-6f;
}

PS_SAMPLE_FN bool ps_sample_has_xtc(const ps_sampling *sampling)
{
    return sampling->xtc_probability > 0 && sampling->xtc_threshold <= 0.5f;
}

/* Only these two stages can remove the first token. */
PS_SAMPLE_FN bool ps_sample_keeps_first(const ps_sampling *sampling)
{
    return sampling->typical_p >= 1 && !ps_sample_has_xtc(sampling);
}

PS_SAMPLE_FN bool ps_sample_takes_first(const ps_sampling *sampling, float max_logit)
{
    return max_logit < -PS_LOGIT_LIMIT ||
           (ps_sample_is_greedy(sampling) &&
            (sampling->temperature_first || ps_sample_keeps_first(sampling)));
}

/* The rejection route draws from more tokens than are kept. It accepts a candidate that it finds
 * to be kept; else it drops that one with all after it, and draws again with the same noise. After
 * PS_MAX_ROUNDS candidates it finds the cuts as the select route does. */
enum { PS_MAX_ROUNDS = 8 };

PS_SAMPLE_FN bool ps_sample_can_reject(const ps_sampling *sampling)
{
    return !ps_sample_is_greedy(sampling) && ps_sample_keeps_first(sampling);
}

/* The temperature that the cuts see. */
PS_SAMPLE_FN float ps_sample_cut_temperature(const ps_sampling *sampling)
{
    return sampling->temperature_first ? sampling->temperature : 1;
}

/* `coldness` is 1 / ps_sample_cut_temperature, a float32 division. */
PS_SAMPLE_FN float ps_sample_gap(float logit, float max_logit, float coldness)
{
    return (logit - max_logit) * coldness;
}

/* exp(gap) in units of 2^-40. Rounding can leave a later token's up to 2^-20 above an earlier's. */
PS_SAMPLE_FN uint64_t ps_sample_mass(float gap)
{
    const float power = gap * 1.44269504f;
    if (!(power > -40))
        return 0;
    const float whole = rintf(power), r = (power - whole) * 0.693147181f;
    float series = fmaf(fmaf(fmaf(1.f / 720, r, 1.f / 120), r, 1.f / 24), r, 1.f / 6);
    series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1), r, 1);
    ps_sample_word scale;
    scale.bits = (uint32_t)((int32_t)whole + 40 + 127) << 23;
    return (uint64_t)(series * scale.real);
}

/* A share of the kept mass; at least 1, so that top-p keeps the first token. */
PS_SAMPLE_FN uint64_t ps_sample_mass_limit(uint64_t total_mass, float share)
{
    const uint64_t limit = (uint64_t)ceil((double)total_mass * share);
    return limit ? limit : 1;
}

PS_SAMPLE_FN float ps_sample_floor(const ps_sampling *sampling, float first_logit)
{
    if (sampling->min_p < 0x1p-126f)
        return -INFINITY;
    return first_logit + ps_sample_cut_temperature(sampling) * ps_sample_log(sampling->min_p);
}

/* Top-n-sigma counts distances from the largest logit in whole steps, at most 2^20 of them to the
 * smallest kept logit, so that the sums of steps and of their squares are exact. */
PS_SAMPLE_FN float ps_sample_sigma_step(float max_logit, float min_logit)
{
    ps_sample_word range;
    range.real = fmaxf(max_logit - min_logit, 0x1p-60f);
    range.bits &= 0x7f800000u;
    return range.real * 0x1p-19f;
}

PS_SAMPLE_FN uint64_t ps_sample_sigma_steps(float logit, float max_logit, float step)
{
    return (uint32_t)rintf((max_logit - logit) * (1 / step));
}

PS_SAMPLE_FN float ps_sample_sigma_floor(float top_n_sigma, float max_logit, float step,
                                         uint64_t count, uint64_t sum, uint64_t sum_of_squares)
{
    const double mean = (double)sum / (double)count;
    const double variance = fmax((double)sum_of_squares / (double)count - mean * mean, 0.0);
    return max_logit - (float)fmin(top_n_sigma * (sqrt(variance) * step), 4.0 * PS_LOGIT_LIMIT);
}

/* A token's surprise less the entropy is the mean gap less its own gap. This is its term of that
 * mean, negated. */
PS_SAMPLE_FN uint64_t ps_sample_typical_term(float gap, uint64_t mass)
{
    return mass ? (uint64_t)((float)(int64_t)mass * -gap) : 0;
}

PS_SAMPLE_FN float ps_sample_mean_gap(uint64_t sum_of_terms, uint64_t total_mass)
{
    return (float)-((double)sum_of_terms / (double)total_mass);
}

PS_SAMPLE_FN uint64_t ps_sample_typical_key(float gap, float mean_gap, int32_t token)
{
    return ps_sample_key(-fabsf(gap - mean_gap), token);
}

/* Typical keeps tokens until their mass is strictly above its share, which is below 1. */
PS_SAMPLE_FN uint64_t ps_sample_typical_limit(uint64_t total_mass, float typical_p)
{
    return (uint64_t)((double)total_mass * typical_p) + 1;
}

/* ---- Noise ---- */

PS_SAMPLE_FN uint64_t ps_sample_mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Keys the noise of one draw. `position` is that of the row whose logits these are. */
PS_SAMPLE_FN uint64_t ps_sample_stream(uint64_t seed, int32_t choice, int32_t position)
{
    const uint64_t draw = (uint64_t)(uint32_t)choice << 32 | (uint32_t)position;
    return ps_sample_mix(ps_sample_mix(seed + 0x9e3779b97f4a7c15u) ^ draw);
}

/* A token's noise is below (n + 1) ln 2 when these bits start with n zeros. */
PS_SAMPLE_FN uint64_t ps_sample_random(uint64_t stream, int32_t token)
{
    return ps_sample_mix(stream + 0x9e3779b97f4a7c15u * (uint64_t)(token + 1));
}

/* XTC's coin is the noise of a token that doesn't exist. */
PS_SAMPLE_FN bool ps_sample_xtc_strikes(const ps_sampling *sampling, uint64_t stream)
{
    const float coin = (float)(int32_t)(ps_sample_random(stream, -1) >> 40) * 0x1p-24f;
    return ps_sample_has_xtc(sampling) && coin < sampling->xtc_probability;
}

/* The tempered logit plus Gumbel noise. */
PS_SAMPLE_FN float ps_sample_score(float logit, float max_logit, float temperature, uint64_t stream,
                                   int32_t token)
{
    const uint64_t random = ps_sample_random(stream, token);
    /* An unlikely token wins only when its exponential variate -ln(1 - u) is tiny, so u keeps 48
     * bits near 0, where a series stands in for the logarithm. */
    const float u = fminf((float)(int64_t)(random >> 16 | 1) * 0x1p-48f, 1 - 0x1p-24f);
    const float exponential = u < 0x1p-6f ? u * fmaf(fmaf(fmaf(0.25f, u, 1.f / 3), u, 0.5f), u, 1)
                                          : -ps_sample_log(1 - u);
    return (logit - max_logit) / temperature - ps_sample_log(exponential);
}

#endif
