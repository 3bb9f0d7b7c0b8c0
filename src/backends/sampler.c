#include "backends/sampler.h"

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
} logit_row;

/* NaN unless every logit is finite. */
static float finite_max(const float *logits, int32_t size)
{
    float max[LANES], zero[LANES] = {0}; /* 0 * x is 0 for a finite x only */
    for (int lane = 0; lane < LANES; lane++)
        max[lane] = -INFINITY;
    const float *end = logits + size;
    for (; end - logits >= LANES; logits += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            max[lane] = PS_MAX(max[lane], logits[lane]);
            zero[lane] += 0 * logits[lane];
        }
    float result = -INFINITY, fault = 0;
    for (; logits < end; logits++) {
        result = PS_MAX(result, *logits);
        fault += 0 * *logits;
    }
    for (int lane = 0; lane < LANES; lane++) {
        result = PS_MAX(result, max[lane]);
        fault += zero[lane];
    }
    return result + fault;
}

/* exp(-x) for x >= 0, to about 3e-7, in operations that vectorise. */
static inline float exp_negative(float x)
{
    const int32_t bits = (int32_t)(ps_float_bits(x) & 0x7fffffff);
    const int32_t limit = (int32_t)ps_float_bits(60);
    const float power = ps_bits_float((uint32_t)PS_MIN(bits, limit)) * -1.44269504f;
    const float shifted = power + 0x1.8p23f; /* rounds to an integer in the low bits */
    const float r = power - (shifted - 0x1.8p23f);
    const float high = (1.339086e-3f * r + 9.676032e-3f) * r + 5.550357e-2f;
    const float fraction = ((high * r + 0.2402211f) * r + 0.6931472f) * r + 1;
    return ps_bits_float(ps_float_bits(fraction) + (ps_float_bits(shifted) << 23));
}

/* ln of the sum of exp(logit - max). */
static float log_normaliser(logit_row row)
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
static int32_t next_at_least(logit_row row, int32_t token, float floor)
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

/* Moves the keys above a pivot before it and the others after it, and returns its index. */
static int32_t partition(uint64_t *keys, int32_t begin, int32_t end)
{
    const uint64_t random = ps_sample_mix((uint64_t)begin << 32 | (uint32_t)end);
    const int32_t chosen = begin + (int32_t)((random >> 32) * (uint32_t)(end - begin) >> 32);
    const uint64_t pivot = keys[chosen];
    keys[chosen] = keys[end - 1];
    int32_t middle = begin;
    for (int32_t i = begin; i < end - 1; i++) {
        const uint64_t key = keys[i];
        keys[i] = keys[middle];
        keys[middle] = key;
        middle += key > pivot;
    }
    keys[end - 1] = keys[middle];
    keys[middle] = pivot;
    return middle;
}

/* Moves the k largest keys to the front, with the smallest of them last. */
static void select_largest(uint64_t *keys, int32_t n_keys, int32_t k)
{
    for (int32_t begin = 0, end = n_keys; end - begin > 1;) {
        const int32_t middle = partition(keys, begin, end);
        if (middle == k - 1)
            return;
        if (middle < k)
            begin = middle + 1;
        else
            end = middle;
    }
}

/* Writes the keys of the best k tokens among those from `floor` up, and returns their number. */
static int32_t gather_keys(logit_row row, float floor, int32_t k, uint64_t *keys)
{
    const int64_t capacity = 2 * (int64_t)k + 64;
    int32_t n_keys = 0;
    for (int32_t token = 0; (token = next_at_least(row, token, floor)) < row.size; token++) {
        keys[n_keys++] = ps_sample_key(row.logits[token], token);
        if (n_keys == capacity) {
            select_largest(keys, n_keys, k);
            n_keys = k;
            floor = ps_sample_key_value(keys[k - 1]);
        }
    }
    if (n_keys > k)
        select_largest(keys, n_keys, k);
    return PS_MIN(n_keys, k);
}

static uint64_t mass_of_keys(const uint64_t *keys, int32_t begin, int32_t end, float max)
{
    uint64_t mass = 0;
    for (int32_t i = begin; i < end; i++)
        mass += ps_sample_mass(ps_sample_key_value(keys[i]), max);
    return mass;
}

/* Moves the keys that have less than `limit` of mass before them to the front, and counts them. */
static int32_t select_nucleus(uint64_t *keys, int32_t n_keys, float max, uint64_t limit)
{
    uint64_t kept_mass = 0; /* of the keys before `begin`, which all stay */
    int32_t begin = 0;
    for (int32_t end = n_keys; begin < end;) {
        const int32_t middle = partition(keys, begin, end);
        const uint64_t before = kept_mass + mass_of_keys(keys, begin, middle, max);
        if (before < limit) {
            kept_mass = before + mass_of_keys(keys, middle, middle + 1, max);
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return begin;
}

/* The keys that top-k and top-p keep, less some of those under min-p's `floor`. */
static int32_t filter(logit_row row, const ps_sampling *sampling, float floor, uint64_t *keys)
{
    const int32_t k = sampling->top_k > 0 ? PS_MIN(sampling->top_k, row.size) : row.size;
    if (sampling->top_p >= 1)
        return gather_keys(row, floor, k, keys);
    int32_t n_keys;
    uint64_t mass = 0;
    if (k < row.size) {
        n_keys = gather_keys(row, -INFINITY, k, keys);
        mass = mass_of_keys(keys, 0, n_keys, row.max);
    } else {
        for (int32_t token = 0; token < row.size; token++)
            mass += ps_sample_mass(row.logits[token], row.max);
        /* Tokens under this share of the best one's mass can't fill half of what top-p drops. */
        const float share = (1 - sampling->top_p) / 2 / (float)row.size;
        n_keys = gather_keys(row, fmaxf(floor, ps_sample_floor(row.max, share)), k, keys);
    }
    return select_nucleus(keys, n_keys, row.max, ps_sample_mass_limit(mass, sampling->top_p));
}

static int32_t draw(logit_row row, const ps_sampling *sampling, int32_t position, uint64_t *keys)
{
    const float floor = fminf(ps_sample_floor(row.max, sampling->min_p), row.max);
    const int32_t n_keys = filter(row, sampling, floor, keys);
    const uint64_t stream = ps_sample_stream(sampling->seed, 0, position);
    const float temperature = sampling->temperature;
    uint64_t best = ps_sample_key(-INFINITY, row.size);
    for (int32_t i = 0; i < n_keys; i++) {
        const int32_t token = ps_sample_key_token(keys[i]);
        const float logit = row.logits[token];
        /* Most tokens lose even with this bound on their noise, which costs no logarithm. */
        const float bound =
            0.7f * (float)(__builtin_clzll(ps_sample_random(stream, token) | 1) + 1);
        if (logit < floor || (logit - row.max) / temperature + bound < ps_sample_key_value(best))
            continue;
        const float score = ps_sample_score(logit, row.max, temperature, stream, token);
        best = PS_MAX(best, ps_sample_key(score, token));
    }
    return ps_sample_key_token(best);
}

static ps_sampled sample(const float *logits, int32_t vocab_size, const ps_sampling *sampling,
                         int32_t position, uint64_t *scratch)
{
    const logit_row row = {logits, vocab_size, finite_max(logits, vocab_size)};
    if (isnan(row.max))
        return (ps_sampled){.token = -1};
    const int32_t token = ps_sample_is_greedy(sampling) ? next_at_least(row, 0, row.max)
                                                        : draw(row, sampling, position, scratch);
    return (ps_sampled){token, logits[token] - row.max - log_normaliser(row)};
}

#ifdef __x86_64__
/* The same source in wider registers, where fmaf is an instruction rather than a call. */
__attribute__((target("avx2,fma"), flatten)) static ps_sampled
sample_avx2(const float *logits, int32_t vocab_size, const ps_sampling *sampling, int32_t position,
            uint64_t *scratch)
{
    return sample(logits, vocab_size, sampling, position, scratch);
}
#endif

ps_sampled ps_sample_row(const float *logits, int32_t vocab_size, const ps_sampling *sampling,
                         int32_t position, uint64_t *scratch)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return sample_avx2(logits, vocab_size, sampling, position, scratch);
#endif
    return sample(logits, vocab_size, sampling, position, scratch);
}
