/* Vectorised passes over a whole row of logits. */
#ifndef PS_BACKENDS_SAMPLER_ROW_H
#define PS_BACKENDS_SAMPLER_ROW_H

#include "backends/sampling.h"
#include "base/half.h"
#include "base/memory.h"

/* Passes over the vocabulary keep this many independent results, which the compiler holds in
 * vector registers. The order of every sum is still the source's. */
enum { LANES = 16 };

typedef struct {
    const float *logits; /* [size] */
    int32_t size;
    float max;
    float magnitude; /* the largest; finite only if every logit is */
} logit_row;

static inline int32_t magnitude_bits(float x)
{
    return (int32_t)(ps_float_bits(x) & 0x7fffffff);
}

static inline logit_row scan_row(const float *logits, int32_t size)
{
    float max[LANES];
    int32_t magnitude[LANES] = {0}; /* as bits, a NaN is above every number */
    for (int lane = 0; lane < LANES; lane++)
        max[lane] = -INFINITY;
    const float *next = logits, *end = logits + size;
    for (; end - next >= LANES; next += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            max[lane] = PS_MAX(max[lane], next[lane]);
            magnitude[lane] = PS_MAX(magnitude[lane], magnitude_bits(next[lane]));
        }
    float row_max = -INFINITY;
    int32_t row_magnitude = 0;
    for (; next < end; next++) {
        row_max = PS_MAX(row_max, *next);
        row_magnitude = PS_MAX(row_magnitude, magnitude_bits(*next));
    }
    for (int lane = 0; lane < LANES; lane++) {
        row_max = PS_MAX(row_max, max[lane]);
        row_magnitude = PS_MAX(row_magnitude, magnitude[lane]);
    }
    return (logit_row){logits, size, row_max, ps_bits_float((uint32_t)row_magnitude)};
}

/* exp(-x) for x >= 0, to about 3e-7, in operations that vectorise. */
static inline float exp_negative(float x)
{
    const int32_t bits = magnitude_bits(x);
    const int32_t limit = (int32_t)ps_float_bits(60);
    const float power = ps_bits_float((uint32_t)PS_MIN(bits, limit)) * -1.44269504f;
    const float shifted = power + 0x1.8p23f; /* rounds to an integer in the low bits */
    const float r = power - (shifted - 0x1.8p23f);
    const float high = (1.339086e-3f * r + 9.676032e-3f) * r + 5.550357e-2f;
    const float fraction = ((high * r + 0.2402211f) * r + 0.6931472f) * r + 1;
    return ps_bits_float(ps_float_bits(fraction) + (ps_float_bits(shifted) << 23));
}

/* ln of the sum of exp(logit - max). */
static inline float log_normaliser(logit_row row)
{
    enum { RUN = 64 * LANES }; /* in a longer float32 sum, small terms would be lost */
    double total = 0;
    int32_t i = 0;
    while (i + LANES <= row.size) {
        float sums[LANES] = {0};
        for (const int32_t end = PS_MIN(i + RUN, row.size); i + LANES <= end; i += LANES)
            for (int lane = 0; lane < LANES; lane++)
                sums[lane] += exp_negative(row.max - (row.logits + i)[lane]);
        for (int lane = 0; lane < LANES; lane++)
            total += sums[lane];
    }
    for (; i < row.size; i++)
        total += exp_negative(row.max - row.logits[i]);
    return ps_sample_log((float)total);
}

/* The first token from `token` on whose logit is at least `floor`, or the row's size. */
static inline int32_t next_at_least(logit_row row, int32_t token, float floor)
{
    if (token < row.size && row.logits[token] >= floor)
        return token;
    for (; token + LANES <= row.size; token += LANES) {
        int32_t any = 0;
        for (int lane = 0; lane < LANES; lane++)
            any |= -((row.logits + token)[lane] >= floor);
        if (any)
            break;
    }
    while (token < row.size && row.logits[token] < floor)
        token++;
    return token;
}

#endif
