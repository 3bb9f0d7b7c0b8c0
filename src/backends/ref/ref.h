/* The reference back end: plain loops, float32 throughout. Every tuned kernel is tested against
 * it, and it is tested against transformers. */
#ifndef PS_BACKENDS_REF_REF_H
#define PS_BACKENDS_REF_REF_H

#include <math.h>

#include "backends/backend.h"

/* One row of the step. */
typedef struct {
    const ps_span *span;
    int32_t position; /* in the cache and for rope; see ps_plan_row_lag */
    int32_t index;    /* in its span */
} ps_ref_row;

typedef struct {
    float score;
    int32_t position;
} ps_ref_candidate;

typedef struct {
    ps_backend base;
    const ps_plan *plan;
    ps_limits limits;
    ps_arena memory; /* owns all arrays below */

    float **weights; /* for each weight: [rows, columns], dequantised */
    float **buffers; /* for each buffer: [max_rows, width] */
    float **caches;  /* for each op with pages: [its pages, PS_PAGE_TOKENS, ps_ref_entry_floats] */
    float **states;  /* for each mixer op: [slots + snapshots, S | ring] */
    float *mixed;    /* [2, widest buffer]: one row's values between the stages of an op */
    uint32_t *expert_counts;
    float *normed;    /* [max_rows, widest buffer]: a product's input */
    float *scores;    /* [max_positions] */
    float *results;   /* for each output: its logits, or its pooled row */
    float *exchanged; /* a ps_exchange's memory */
    uint8_t *sampler_scratch;
    int32_t *drawn; /* [max_sequences, PS_DRAWN_POSITIONS] */

    ps_ref_candidate *candidates; /* [max_positions]: an indexer's, for one row */
    /* [max_rows or max_sequences, choice_size]: a count, then so many positions in rising order. */
    int32_t *row_choices, *slot_choices;
    size_t choice_size;
    bool indexes_floats; /* for tests: indexers don't round to FP8, as transformers' don't */
    float *row_hidden;   /* [max_rows, kept width] */
    float *slot_hidden;  /* [max_sequences, PS_KEPT_POSITIONS, kept width] */
    int32_t n_kept_rows;

    const ps_step *step; /* while it runs */
    int32_t n_rows, n_outputs;
    int32_t n_logits;     /* rows that read_logits may read */
    int32_t n_sampled;    /* of the target's last step */
    ps_ref_row *rows;     /* [max_rows] */
    int32_t *tokens;      /* [max_rows], with PS_TOKEN_DRAWN resolved */
    int32_t *output_rows; /* [max_outputs] */
    ps_sampled *sampled;  /* [max_outputs] */
    bool is_pending;      /* a step is submitted and not yet collected */
    /* Of the step's choices: of experts as ps_choose_experts has it, and of positions as the gap at
     * the cut over the root mean square of the row's scores. */
    float least_margin;
} ps_ref;

static inline float *ps_ref_buffer_row(const ps_ref *ref, int32_t buffer, int32_t row)
{
    return ref->buffers[buffer] + (size_t)row * ref->plan->buffers[buffer].width;
}

static inline int32_t *ps_ref_drawn(const ps_ref *ref, const ps_span *span)
{
    return ref->drawn + span->slot * PS_DRAWN_POSITIONS;
}

static inline int32_t *ps_ref_row_choice(const ps_ref *ref, int32_t row)
{
    return ref->row_choices + row * ref->choice_size;
}

static inline int32_t *ps_ref_slot_choice(const ps_ref *ref, const ps_span *span)
{
    return ref->slot_choices + span->slot * ref->choice_size;
}

static inline float ps_ref_sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* What an op caches of a position: [keys | values], [latent | rope part] or [codes | scale]. */
size_t ps_ref_entry_floats(const ps_op *op);
float *ps_ref_cache_entry(const ps_ref *ref, const ps_op *op, const ps_span *span,
                          int32_t position);

float ps_ref_dot(const float *a, const float *b, int32_t size);
void ps_ref_normalise(const ps_ref *ref, const ps_norm *norm, float *x, int32_t size);
void ps_ref_turn(const ps_ref *ref, ps_rope rope, int32_t position, float *x);
/* To the values that an 8-bit cache would hold. For PS_CACHE_F16 they stay float32. */
void ps_ref_round_head(ps_cache_type type, float *head, int32_t size);

/* Runs some stages of one op of the plan over the step's rows. Only latent attention and the
 * indexer may lack any, and only an exchange may fail. */
ps_status ps_ref_run(ps_ref *ref, const ps_op *op, unsigned stages, ps_error *error);
void ps_ref_attend(ps_ref *ref, const ps_op *op);
void ps_ref_attend_latents(ps_ref *ref, const ps_op *op, unsigned stages);
void ps_ref_index(ps_ref *ref, const ps_op *op, unsigned stages);
void ps_ref_mix(ps_ref *ref, const ps_op *op);
/* Floats in an op's part of one state. */
size_t ps_ref_state_floats(const ps_op *op);

#endif
