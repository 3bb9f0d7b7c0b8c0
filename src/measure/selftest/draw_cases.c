/* The generator of sampler cases. */
#include <math.h>

#include "backends/sampling.h"
#include "measure/selftest/draws.h"

/* A few tokens get the best logits, fill the history and are singled out by every set, so that
 * each stage changes the result even in a large vocabulary. */
enum { N_FAVOURITES = 6 };

typedef struct {
    ps_draw_source *source;
    uint32_t features;
    bool is_extreme;
    int32_t favourites[N_FAVOURITES];
} maker;

static uint64_t random_bits(ps_draw_source *source)
{
    return ps_sample_mix(source->state += 0x9e3779b97f4a7c15u);
}

int32_t ps_draw_source_below(ps_draw_source *source, int32_t limit)
{
    return (int32_t)((random_bits(source) >> 32) * (uint64_t)limit >> 32);
}

static int32_t below(maker *make, int32_t limit)
{
    return ps_draw_source_below(make->source, limit);
}

static bool one_in(maker *make, int32_t n)
{
    return below(make, n) == 0;
}

static float between(maker *make, float low, float high)
{
    return low + (high - low) * (float)below(make, 1 << 24) * 0x1p-24f;
}

/* Bell-shaped, with a deviation of about 1. */
static float bell(maker *make)
{
    const uint64_t bits = random_bits(make->source);
    const int32_t sum = (int32_t)((bits & 0xfffff) + (bits >> 20 & 0xfffff) + (bits >> 44));
    return (float)sum * 0x1p-19f - 3;
}

#define PICK(make, type, ...)                                                                      \
    ((const type[]){__VA_ARGS__}[below(make, PS_COUNT(((const type[]){__VA_ARGS__})))])
/* A value from the usual range or, in an extreme case, often one of those listed. */
#define SETTING(make, low, high, ...)                                                              \
    ((make)->is_extreme && one_in(make, 2) ? PICK(make, float, __VA_ARGS__)                        \
                                           : between(make, low, high))

static int32_t favourite(maker *make)
{
    return make->favourites[below(make, N_FAVOURITES)];
}

static void *allocate(maker *make, size_t count)
{
    void *words = ps_arena_alloc(&make->source->memory, count, sizeof(uint32_t));
    make->source->failed |= !words;
    return words;
}

/* ---- Logits ---- */

typedef enum { PLAIN, FLAT, PEAKED, TIED, EQUAL, RISING, FAR, TINY, HUGE_RANGE } logit_shape;

static float make_logit(maker *make, logit_shape shape, int32_t token)
{
    switch (shape) {
    case FLAT:
        return 0.05f * bell(make);
    case PEAKED:
        return -20 - 2 * ps_sample_log(between(make, 0x1p-24f, 1));
    case TIED:
        return rintf(bell(make)); /* with zeros of both signs */
    case EQUAL:
        return -7;
    case RISING:
        return 12 * (float)token / (float)make->source->vocab_size;
    case FAR:
        return 1e7f + 2 * bell(make);
    case TINY:
        return 1e-40f * bell(make);
    case HUGE_RANGE:
        return bell(make) * PICK(make, float, 1, 1e29f, 1e30f, 1e38f);
    default:
        return 2 * bell(make);
    }
}

static void make_logits(maker *make, float *logits)
{
    const int32_t size = make->source->vocab_size;
    const logit_shape shape = one_in(make, 4)
                                  ? PICK(make, logit_shape, EQUAL, RISING, FAR, TINY, HUGE_RANGE)
                                  : PICK(make, logit_shape, PLAIN, FLAT, PEAKED, TIED);
    float max = -INFINITY;
    for (int32_t token = 0; token < size; token++) {
        logits[token] = make_logit(make, shape, token);
        max = PS_MAX(max, logits[token]);
    }
    const bool stand_out = shape == PLAIN || shape == PEAKED;
    for (int32_t i = 0; i < N_FAVOURITES; i++)
        logits[make->favourites[i]] = max + (stand_out ? between(make, 0, 6) : 0);
    if (one_in(make, 32))
        logits[one_in(make, 2) ? size - 1 : below(make, size)] =
            PICK(make, float, NAN, -NAN, INFINITY, -INFINITY);
}

/* ---- Settings ---- */

static int32_t make_window(maker *make)
{
    return one_in(make, 2) ? -1 : PICK(make, int32_t, 0, 1, 2, 7, 64, 64, INT32_MAX);
}

static void make_penalties(maker *make, ps_sampling *sampling)
{
    if (make->features & PS_CASE_PENALTIES) {
        const int32_t which = 1 + below(make, 7);
        if (which & 1)
            sampling->repeat_penalty = SETTING(make, 0.5f, 2, 1e-30f, 3e38f);
        if (which & 2)
            sampling->frequency_penalty = SETTING(make, -0.5f, 1, 1e-30f, 3e38f, -3e38f);
        if (which & 4)
            sampling->presence_penalty = SETTING(make, -2, 4, 1e-30f, 3e38f, -3e38f);
        sampling->repeat_last_n = make_window(make);
    }
    if (make->features & PS_CASE_DRY) {
        sampling->dry_multiplier = SETTING(make, 0.2f, 5, 1e-30f, 3e38f);
        sampling->dry_base = one_in(make, 4) ? 1.001f : SETTING(make, 1, 2, 0.5f, 1, 3e38f);
        sampling->dry_allowed_length = make->is_extreme
                                           ? PICK(make, int32_t, 0, PS_DRY_MAX_LENGTH, INT32_MAX)
                                           : below(make, 4);
        sampling->dry_penalty_last_n = make_window(make);
    }
}

static void make_cuts(maker *make, ps_sampling *sampling)
{
    const int32_t size = make->source->vocab_size;
    if (make->features & PS_CASE_SIGMA)
        sampling->top_n_sigma = SETTING(make, 0.2f, 4, -1, 1e-30f, 3e38f);
    if (make->features & PS_CASE_TOP_K) {
        const int32_t k = one_in(make, 4) ? below(make, size)
                                          : PICK(make, int32_t, 1, 2, 5, 40, 40, 300, size - 1);
        sampling->top_k = k < size ? k : size / 2;
    }
    if (make->features & PS_CASE_TYPICAL)
        sampling->typical_p = SETTING(make, 0.05f, 1, 0, 1e-30f, 0.5f, 1 - 0x1p-24f);
    if (make->features & PS_CASE_TOP_P)
        sampling->top_p =
            one_in(make, 4) ? 0.95f : SETTING(make, 0.05f, 1, 0, 1e-30f, 0.5f, 1 - 0x1p-24f);
    if (make->features & PS_CASE_MIN_P)
        sampling->min_p = SETTING(make, 0, 0.3f, 1e-40f, 1e-30f, 1 - 0x1p-24f, 1);
    if (make->features & PS_CASE_XTC) {
        sampling->xtc_probability = one_in(make, 4) ? SETTING(make, 0, 1, 1e-30f) : 1;
        sampling->xtc_threshold = SETTING(make, 0, 0.2f, 0, 1e-30f, 0.5f, 1);
    }
}

static ps_sampling make_sampling(maker *make)
{
    ps_sampling sampling = ps_sampling_neutral();
    make_penalties(make, &sampling);
    make_cuts(make, &sampling);
    sampling.temperature =
        one_in(make, 10) ? 0 : SETTING(make, 0.3f, 3, 1e-30f, 1e-6f, 1e-3f, 100, 3e38f);
    sampling.temperature_first = one_in(make, 2);
    sampling.seed = random_bits(make->source);
    sampling.choice = below(make, 3);
    return sampling;
}

/* ---- What else a draw needs ---- */

/* Favourites with a period, which a stray token breaks often, seldom or never. */
static const int32_t *make_history(maker *make, int32_t size)
{
    int32_t *tokens = allocate(make, size);
    const int32_t period = 1 + below(make, 9), run = PICK(make, int32_t, 2, 10, 100, INT32_MAX);
    for (int32_t i = 0; tokens && i < size; i++) {
        if (i >= period && !one_in(make, run))
            tokens[i] = tokens[i - period];
        else
            tokens[i] = one_in(make, 4) ? below(make, make->source->vocab_size) : favourite(make);
    }
    return tokens;
}

/* One favourite, alone or with a few, half or all of the other tokens. Bits past the vocabulary
 * may be set. */
static const ps_token_set *make_set(maker *make)
{
    const int32_t n_words = PS_CEIL_DIV(make->source->vocab_size, 32), density = below(make, 8);
    ps_token_set *set = allocate(make, n_words);
    if (!set)
        return NULL;
    for (int32_t i = 0; i < n_words && density >= 3; i++) {
        const uint32_t half = (uint32_t)random_bits(make->source);
        set[i] = density < 5 ? 1u << half % 32 : density < 7 ? half : ~0u;
    }
    const int32_t token = favourite(make);
    set[token / 32] |= 1u << token % 32;
    return set;
}

static float make_one_bias(maker *make)
{
    return one_in(make, 3) ? -INFINITY : SETTING(make, -5, 5, 1e-30f, 100, 3e38f, -3e38f);
}

/* On a few tokens, on all, or a ban on all or nearly all. */
static const float *make_bias(maker *make)
{
    const int32_t size = make->source->vocab_size, kind = below(make, 8);
    float *bias = allocate(make, size);
    if (!bias)
        return NULL;
    for (int32_t token = 0; token < size && kind < 3; token++)
        bias[token] = kind == 2 ? make_one_bias(make) : -INFINITY;
    for (int32_t i = 0; i < 4 && kind > 0; i++) {
        const int32_t token = i ? favourite(make) : below(make, size);
        bias[token] = make_one_bias(make);
    }
    return bias;
}

static const int32_t *make_targets(maker *make, int32_t n_outputs)
{
    int32_t *targets = allocate(make, n_outputs);
    for (int32_t i = 0; targets && i < n_outputs; i++)
        targets[i] = one_in(make, 2) ? -1 : below(make, make->source->vocab_size);
    return targets;
}

static void make_draw(maker *make, int32_t n_outputs, ps_draw *draw)
{
    if (make->features & PS_CASE_BIAS)
        draw->bias = make_bias(make);
    if (make->features & PS_CASE_DRY && one_in(make, 2))
        draw->breakers = make_set(make);
    if (make->features & PS_CASE_XTC && one_in(make, 2))
        draw->spared = make_set(make);
    if (make->features & PS_CASE_MASK)
        draw->mask = make_set(make);
    if (make->features & PS_CASE_TARGETS)
        draw->targets = make_targets(make, n_outputs);
    if (make->features & PS_CASE_N_TOP) {
        const int32_t n_top = PICK(make, int32_t, 1, 5, PS_MAX_TOP_LOGPROBS);
        draw->n_top = PS_MIN(n_top, make->source->vocab_size);
    }
}

static uint32_t choose_features(ps_draw_source *source)
{
    const uint64_t bits = random_bits(source);
    const uint32_t half = (uint32_t)bits & source->features;
    uint32_t one = 0;
    switch (ps_draw_source_below(source, 8)) {
    case 0:
        return source->features;
    case 1:
    case 2:
        while (source->features && !one)
            one = source->features & 1u << ps_draw_source_below(source, 32);
        return one;
    case 3:
    case 4:
        return half & (uint32_t)(bits >> 32);
    default:
        return half;
    }
}

ps_status ps_draw_source_next(ps_draw_source *source, ps_draw_case *made, ps_error *error)
{
    const int32_t size = source->vocab_size;
    maker make = {.source = source, .features = choose_features(source)};
    make.is_extreme = one_in(&make, 5);
    for (int32_t i = 0; i < N_FAVOURITES; i++)
        make.favourites[i] =
            one_in(&make, 8) ? PICK(&make, int32_t, 0, size - 1) : below(&make, size);

    ps_span *span = &made->span;
    *span = (ps_span){.sampling = make_sampling(&make)};
    span->n_rows = one_in(&make, 4) ? 1 + below(&make, PS_CASE_MAX_ROWS) : 1;
    span->n_outputs = 1 + below(&make, PS_MIN(span->n_rows, source->max_outputs));
    span->first_position =
        one_in(&make, 3) ? source->max_history
                         : below(&make, 1 + (one_in(&make, 2) ? source->max_history
                                                              : PS_MIN(source->max_history, 8)));
    make_draw(&make, span->n_outputs, &span->draw);
    const int32_t *history = make_history(&make, span->first_position + span->n_rows);
    float *logits = allocate(&make, (size_t)span->n_outputs * size);
    if (source->failed || !history || !logits)
        return PS_FAIL_MEMORY(error);
    span->tokens = history + span->first_position;
    span->draw.history = make.features & (PS_CASE_PENALTIES | PS_CASE_DRY) ? history : NULL;
    for (int32_t output = 0; output < span->n_outputs; output++)
        make_logits(&make, logits + (size_t)output * size);
    made->logits = logits;
    return PS_OK;
}
