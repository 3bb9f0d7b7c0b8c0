/* A step, as kernels read it. */
#ifndef PS_BACKENDS_GPU_STEP_H
#define PS_BACKENDS_GPU_STEP_H

#include "plan/step.h"

typedef struct {
    int32_t token, slot;
    /* Its place in the cache, which in an MTP layer lies before its token's. -1 in a row that only
     * fills up a batch. */
    int32_t position;
    int32_t span_position; /* of the first row of its span */
    int32_t span;          /* among those of its kind */
    int32_t segment;       /* 1 from the span's second_segment on */
} ps_gpu_row;

typedef struct {
    int32_t first_row, n_rows; /* among the rows of its kind; none if it only fills up a batch */
    int32_t slot, first_position;
    /* As in ps_span_state, but `save_to` counts the slots' states too. */
    int32_t n_accepted, n_tentative, save_position, save_to;
    int32_t first_output, n_outputs;
    ps_place place;
    int32_t first_kept_row; /* or PS_NONE to recall by slot */
} ps_gpu_span;

/* The fields are those of ps_draw, with the device's copies. */
typedef struct {
    ps_sampling sampling;
    ps_route route;
    int32_t position, target, n_top;
    int32_t *history; /* the slot's tokens by position, which is where PS_TOKEN_DRAWN looks */
    const float *bias;
    const ps_token_set *breakers, *spared, *mask;
    ps_sampled *result; /* NULL in an output that is skipped, or only fills up a batch */
    bool joins_history; /* its token does */
    bool precedes_draft;
    bool may_move; /* with its span */
    /* In the first output of a span whose drafts the device accepts; n_imposed may be PS_NONE. */
    int8_t n_drafts, n_imposed;
    int32_t slot;
} ps_gpu_output;

/* A step's description. Its parts lie together, so that one copy uploads it. */
typedef struct {
    ps_gpu_output *outputs;
    int32_t *output_rows;
    ps_gpu_span *spans;
    ps_gpu_row *rows;
} ps_gpu_description;

#endif
