/* One step of work: a ragged batch of spans, as the scheduler hands it to a back end. */
#ifndef PS_PLAN_STEP_H
#define PS_PLAN_STEP_H

#include "penstock.h"
#include "plan/state.h"

enum { PS_PAGE_TOKENS = 32 };
/* In place of a token id: the id last sampled for this slot, which the host has yet to see. */
enum { PS_TOKEN_LAST_SAMPLED = -1 };

/* A row's bits may depend on its kind, and on nothing else about the step that holds it. */
typedef enum { PS_ROWS_GENERATED, PS_ROWS_PROMPT } ps_row_kind;

/* What a span's outputs need besides their ps_sampling. All zero asks for none of it. */
typedef struct {
    /* While a slot's spans name the same request, `bias`, `breakers` and `spared` don't change, nor
     * does a token once it has been given, so a back end may keep copies. */
    ps_request_id request;
    const int32_t *history; /* [first_position] earlier tokens; needed for penalties and DRY */
    const float *bias;      /* [vocab_size] added to the logits, -INFINITY bans; or NULL */
    const ps_token_set *breakers; /* of DRY's repetitions; or NULL */
    const ps_token_set *spared;   /* by XTC; or NULL */
    const ps_token_set *mask;     /* the tokens allowed in this step, at least one; or NULL */
    const int32_t
        *targets;   /* [n_outputs] tokens to score, or -1 to draw one; NULL draws them all */
    int32_t n_top;  /* alternatives wanted; at most PS_MAX_TOP_LOGPROBS and the vocabulary */
    ps_route route; /* rejection only where ps_sample_can_reject allows it */
} ps_draw;

/* Consecutive positions of one sequence. */
typedef struct {
    int32_t slot; /* below ps_limits.max_sequences; a slot has at most one span in a step */
    ps_row_kind kind;
    int32_t first_position, n_rows;
    int32_t n_outputs;     /* how many of the last rows get logits and a sampled token */
    const int32_t *tokens; /* [n_rows] */
    const int32_t *pages;  /* the sequence's page for each PS_PAGE_TOKENS positions, from 0 */
    ps_sampling sampling;  /* valid; top_k is 0 when off and else below the vocabulary */
    ps_draw draw;
    ps_span_state state; /* ignored by a plan without mixers */
} ps_span;

/* Generated spans come first. Rows and outputs are numbered through the spans in order. */
typedef struct {
    const ps_span *spans;
    int32_t n_spans;
    bool sample_only; /* runs no layer, and draws from the logits that are already there */
    /* Some mask depends on a token that is still in flight. The step stops at its logits, and its
     * spans' masks aren't read: the back end's `draw` brings them. */
    bool masks_follow;
} ps_step;

typedef struct {
    int32_t token;  /* -1 when the row's logits aren't all finite */
    float logprob;  /* of that token under the model's own logits */
    int32_t rounds; /* candidates that the rejection route tried; 0 on the select route */
    ps_token_logprob top[PS_MAX_TOP_LOGPROBS]; /* [n_top], likewise; by ps_sample_key, best first */
} ps_sampled;

/* The most that a back end must hold. All memory is sized from these at load. */
typedef struct {
    int32_t max_rows;      /* in a step */
    int32_t max_outputs;   /* in a step; also the most generated rows */
    int32_t max_sequences; /* slots */
    int32_t max_positions; /* of one sequence */
    int32_t n_pages;
    int32_t n_snapshots; /* of the mixers' state */
} ps_limits;

#endif
