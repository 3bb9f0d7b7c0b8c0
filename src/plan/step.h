/* One step of work: a ragged batch of spans, as the scheduler hands it to a back end. */
#ifndef PS_PLAN_STEP_H
#define PS_PLAN_STEP_H

#include "penstock.h"
#include "plan/drafting.h"

enum { PS_PAGE_TOKENS = 32 };
/* In place of a token id, in a span or its history: the one that was last drawn for this slot at
 * this position, which the host has yet to see. A span's last output makes such a draw. */
enum { PS_TOKEN_DRAWN = -1 };

/* A row's bits may depend on its kind, and on nothing else about the step that holds it. */
typedef enum { PS_ROWS_GENERATED, PS_ROWS_PROMPT } ps_row_kind;

/* The sampler's two ways to the same token. */
typedef enum { PS_ROUTE_SELECT, PS_ROUTE_REJECTION } ps_route;

/* What a span's outputs need besides their ps_sampling. All zero asks for none of it. */
typedef struct {
    /* While a slot's spans name the same request, `bias`, `breakers` and `spared` don't change, nor
     * does a token but a draft once it has been given, so a back end may keep copies. */
    ps_request_id request;
    const int32_t *history; /* [first_position] earlier tokens; needed for penalties and DRY */
    const float *bias;      /* [vocab_size] added to the logits, -INFINITY bans; or NULL */
    const ps_token_set *breakers; /* of DRY's repetitions; or NULL */
    const ps_token_set *spared;   /* by XTC; or NULL */
    const ps_token_set *mask;     /* the tokens allowed in this step, at least one; or NULL */
    const int32_t
        *targets;    /* [n_outputs] tokens to score, or -1 to draw one; NULL draws them all */
    int32_t n_top;   /* alternatives wanted; at most PS_MAX_TOP_LOGPROBS and the vocabulary */
    ps_route route;  /* rejection only where ps_sample_can_reject allows it */
    uint8_t skipped; /* bit i: output i gets no draw and no result. Only in a generated span */
} ps_draw;

/* A span may be planned while the slot's drafts are still being verified, as though all of them
 * stood. Only a back end with two steps in flight meets that. If it has rejected r of them: */
typedef enum {
    PS_PLACE_EXACT,
    PS_PLACE_MOVES_BACK, /* the span starts r positions earlier, and accepts r fewer rows */
    PS_PLACE_ENDS_EARLY, /* it has r fewer rows; its output, if it has one, is still its last */
} ps_place;

/* What a span has to do with speculation. All zero is nothing. */
typedef struct {
    /* Of the target: its last rows are drafts, and all of its rows have outputs. A draft stands if
     * it and those before it are what the target draws there. Unless some outputs are skipped, the
     * draws up to the first that differs become PS_TOKEN_DRAWN's. */
    int32_t n_drafts;
    bool is_imposed; /* for a benchmark: the first `n_imposed` stand, whatever is drawn */
    int32_t n_imposed;
    ps_place place;
    /* Of an MTP layer: its hidden states are those kept by row, from `first_kept_row` on. */
    bool recalls_rows;
    int32_t first_kept_row;
} ps_span_drafts;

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
    ps_span_drafts drafts;
    /* Like `pages`, for the ops that ps_op_has_window_pages. Any entry may change from step to
     * step. One that lies before the windows of all the span's rows names some page, of any
     * content. */
    const int32_t *window_pages;
    int32_t second_segment; /* above 0, the position where an encoder's second text starts */
} ps_span;

/* Generated spans come first. Rows and outputs are numbered through the spans in order. */
typedef struct {
    const ps_span *spans;
    int32_t n_spans;
    bool sample_only; /* runs no layer, and draws from the logits that are already there */
    /* Some mask depends on a token that is still in flight. The step stops at its logits, and its
     * spans' masks aren't read: the back end's `draw` brings them. */
    bool masks_follow;
    /* It runs the drafter, and isn't collected. Without outputs it only fills the drafter's cache,
     * and leaves the logits alone. */
    bool drafts;
    bool reuses_choices; /* its rows attend to their slots' positions, and no indexer runs */
    bool scores_only;    /* for a benchmark: the indexers score the last step's queries again */
} ps_step;

typedef struct {
    int32_t token;  /* -1 when the row's logits aren't all finite */
    float logprob;  /* of that token under the model's own logits */
    bool confirms;  /* the span's next row is a draft of this token */
    int32_t rounds; /* candidates that the rejection route tried; 0 on the select route */
    ps_token_logprob top[PS_MAX_TOP_LOGPROBS]; /* [n_top], likewise; by ps_sample_key, best first */
} ps_sampled;

static inline bool ps_span_skips(const ps_span *span, int32_t output)
{
    return output < PS_KEPT_POSITIONS && span->draw.skipped >> output & 1;
}

/* The most that a back end must hold. All memory is sized from these at load. */
typedef struct {
    int32_t max_rows;      /* in a step */
    int32_t max_outputs;   /* in a step; also the most generated rows */
    int32_t max_sequences; /* slots */
    int32_t max_positions; /* of one sequence */
    int32_t n_pages;
    int32_t n_snapshots;    /* of the mixers' state */
    int32_t max_drafts;     /* of one span; 0 without speculation */
    size_t copy_bytes;      /* on a GPU, of dequantised matrices for prompts */
    int32_t n_window_pages; /* 0: attention with a window has the same pages as any other */
} ps_limits;

/* Whether its cache is n_window_pages of a pool of their own, and no part of the n_pages. */
static inline bool ps_op_has_window_pages(const ps_op *op, const ps_limits *limits)
{
    return limits->n_window_pages > 0 && op->kind == PS_OP_ATTENTION && op->attention.window > 0;
}

#endif
