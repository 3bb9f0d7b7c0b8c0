/* The arithmetic of a draw, shared by every sampler on the host and on a GPU. It uses only
 * operations that IEEE 754 defines exactly, so that the same logits give the same token anywhere.
 *
 * Tokens are ordered by ps_sample_key, largest first. Top-k keeps the first k. Top-p then keeps a
 * token while the mass before it is below ps_sample_mass_limit of the mass that top-k kept. Min-p
 * keeps logits from ps_sample_floor up. The first token always stays. The draw is the kept token
 * with the largest ps_sample_key of its ps_sample_score. */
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

/* exp(logit - max_logit) in units of 2^-40, so that sums are the same in any order. */
PS_SAMPLE_FN uint64_t ps_sample_mass(float logit, float max_logit)
{
    const float power = (logit - max_logit) * 1.44269504f;
    if (!(power > -40))
        return 0;
    const float whole = rintf(power), r = (power - whole) * 0.693147181f;
    float series = fmaf(fmaf(fmaf(1.f / 720, r, 1.f / 120), r, 1.f / 24), r, 1.f / 6);
    series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1), r, 1);
    ps_sample_word scale;
    scale.bits = (uint32_t)((int32_t)whole + 40 + 127) << 23;
    return (uint64_t)(series * scale.real);
}

/* At least 1, so that the first token stays. */
PS_SAMPLE_FN uint64_t ps_sample_mass_limit(uint64_t total_mass, float top_p)
{
    const uint64_t limit = (uint64_t)ceil((double)total_mass * top_p);
    return limit ? limit : 1;
}

PS_SAMPLE_FN float ps_sample_floor(float max_logit, float min_p)
{
    return min_p >= 0x1p-126f ? max_logit + ps_sample_log(min_p) : -INFINITY;
}

/* Below this, dividing by the temperature could overflow, and no noise changes the order. */
PS_SAMPLE_FN bool ps_sample_is_greedy(const ps_sampling *sampling)
{
    return sampling->temperature < 1e-6f;
}

PS_SAMPLE_FN uint64_t ps_sample_mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Keys the noise of one draw. `position` is that of the row whose logits these are. `choice`
 * tells apart several replies to one request, and is 0 for the first. */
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
