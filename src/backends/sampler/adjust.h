/* The stages that change logits: bias, penalties, DRY and the mask. */
#ifndef PS_BACKENDS_SAMPLER_ADJUST_H
#define PS_BACKENDS_SAMPLER_ADJUST_H

#include "backends/sampler.h"

/* The tokens of a sequence, up to that of the row being sampled. */
typedef struct {
    const int32_t *earlier; /* [n_earlier] */
    const int32_t *recent;  /* [size - n_earlier] */
    const int32_t *drawn;   /* as for ps_sample_token */
    int32_t n_earlier, size;
} ps_sample_history;

/* The arguments of ps_sample_adjusted that come from the history. */
typedef struct {
    int32_t count, repetition;
} ps_sample_tally;

typedef struct {
    const float *logits; /* [vocab_size], finite */
    int32_t vocab_size;
    bool exceeds_limit; /* some logit is beyond PS_LOGIT_LIMIT */
    const ps_sampling *sampling;
    const ps_draw *draw;
    ps_sample_history history;
    ps_sample_tally *tallies; /* [vocab_size] scratch */
} ps_sample_adjustment;

/* Writes each token's ps_sample_adjusted logit, or returns false if no stage would change one. */
bool ps_sample_adjust(const ps_sample_adjustment *job, float *adjusted);

#endif
