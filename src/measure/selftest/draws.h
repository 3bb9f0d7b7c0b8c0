/* Hard cases for a sampler, and checks that a back end draws from them what the host does. */
#ifndef PS_MEASURE_SELFTEST_DRAWS_H
#define PS_MEASURE_SELFTEST_DRAWS_H

#include "backends/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a case may turn on. */
enum {
    PS_CASE_TOP_K = 1 << 0,
    PS_CASE_TOP_P = 1 << 1,
    PS_CASE_MIN_P = 1 << 2,
    PS_CASE_SIGMA = 1 << 3,
    PS_CASE_TYPICAL = 1 << 4,
    PS_CASE_XTC = 1 << 5,
    PS_CASE_BIAS = 1 << 6,
    PS_CASE_PENALTIES = 1 << 7,
    PS_CASE_DRY = 1 << 8,
    PS_CASE_MASK = 1 << 9,
    PS_CASE_TARGETS = 1 << 10,
    PS_CASE_N_TOP = 1 << 11,
    PS_CASE_ALL = (1 << 12) - 1,
};

enum { PS_CASE_MAX_ROWS = 4 };

/* The same fields give the same cases. */
typedef struct {
    uint64_t state; /* any seed */
    int32_t vocab_size;
    int32_t max_history; /* tokens before a span */
    int32_t max_outputs; /* of a span */
    uint32_t features;   /* a case has one of these, some, or all */
    ps_arena memory;     /* of the cases so far; the caller frees it */
    bool failed;         /* to allocate */
} ps_draw_source;

/* The span is on the select route, and has yet to be given its slot, request and pages. */
typedef struct {
    ps_span span;
    const float *logits; /* [span.n_outputs, vocab_size] */
} ps_draw_case;

int32_t ps_draw_source_below(ps_draw_source *source, int32_t limit);
/* Flat, peaked, tied, huge or non-finite logits, with valid settings from mild to extreme. */
ps_status ps_draw_source_next(ps_draw_source *source, ps_draw_case *made, ps_error *error);

typedef struct {
    ps_status (*open)(const ps_settings *settings, ps_backend **backend, ps_error *error);
    const ps_settings *settings;
    int32_t vocab_size;
    int32_t n_rows;      /* outputs in all; each is drawn twice, on both routes where it can be */
    int32_t max_batch;   /* outputs in a step */
    int32_t max_history; /* above PS_DRY_MAX_LENGTH, some repetitions reach that limit */
    uint64_t seed;
} ps_draw_check;

/* The same token and alternatives, near log-probabilities, and rounds that the route allows. The
 * message has the span's settings. */
ps_status ps_draw_compare(const ps_span *span, const ps_sampled *found, const ps_sampled *expected,
                          ps_error *error);

/* Runs cases through write_logits and steps that only sample, against ps_sample_output. */
ps_status ps_draw_check_cases(const ps_draw_check *check, ps_error *error);

/* On 64 tokens, a top_k from 64 up that ps_request_normalise has seen draws what top_k 0 does, with
 * and without top-p and XTC, on both routes. Uses `open`, `settings` and `seed`, and makes `n_rows`
 * draws of each of these 40 combinations, in 2 * n_rows steps. */
ps_status ps_draw_check_large_top_k(const ps_draw_check *check, ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
