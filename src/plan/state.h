/* How the state of a sequence's mixers goes from step to step.
 *
 * A back end holds max_sequences + n_snapshots states: one for each slot, then the snapshots. For
 * each mixer a state has S, in float32, and a ring of the latest inputs, all but z, as the
 * product gave them. The ring serves the convolution, and also holds a span's tentative rows: those
 * get outputs, but S doesn't take them in. The slot's next span says how many of them stand, and
 * scans these again before its own rows. So a rejected draft costs no copy of S.
 *
 * A span that starts at position 0 starts from zeros, whatever its slot holds. */
#ifndef PS_PLAN_STATE_H
#define PS_PLAN_STATE_H

#include "plan/plan.h"

enum {
    PS_MAX_TENTATIVE_ROWS = 7,
    /* The rows that a span of up to this many writes to the ring are none of those that it reads.
     */
    PS_SHORT_SPAN_ROWS = PS_MAX_TENTATIVE_ROWS + 1,
    /* Position p is row p % PS_RING_ROWS. */
    PS_RING_ROWS = PS_CONV_TAPS - 1 + PS_MAX_TENTATIVE_ROWS + PS_SHORT_SPAN_ROWS,
};

/* What a span does with states. All zero goes on from the slot's own, and takes in every row. */
typedef struct {
    int32_t n_accepted;  /* of the last span's tentative rows, those before this span's first */
    int32_t n_tentative; /* of its own last rows */
    /* Snapshots are numbered from 0. No span of a step saves one that another restores or saves. */
    bool restores; /* the slot's state is first replaced with a copy of `restore_from` */
    int32_t restore_from;
    /* Unless it is 0, `save_to` gets the state of the positions before this one, which lies after
     * the span's first position and not after its first tentative one, or else its end. */
    int32_t save_position, save_to;
} ps_span_state;

/* The group whose B and C a head takes. */
static inline int32_t ps_mixer_group(const ps_mixer_op *op, int32_t head)
{
    return op->groups_cycle ? head % op->n_groups : head / (op->n_heads / op->n_groups);
}

/* Floats in a row of the ring: all of an input row but z. */
static inline int32_t ps_ring_width(const ps_mixer_op *op)
{
    return ps_mixer_conv_width(op) + (op->kind == PS_MIXER_DELTA ? 2 : 1) * op->n_heads;
}

#endif
