/* A drafter in the plan, and what a back end does for it.
 *
 * The drafter's ops follow the target's, and have their own parts of the same pages and states. Its
 * steps come between the target's. Their draws aren't collected: later spans name them as
 * PS_TOKEN_DRAWN. Whatever the drafter, a span's positions are those of its tokens, and a draw has
 * the noise that the target's will have there.
 *
 * An MTP layer's row joins the token at position p with the hidden state at p - 1, and it takes the
 * place p - 1 in the layer's cache and rope. So its spans start from 1. A back end keeps hidden
 * states in two places:
 *
 *   by row   every row of the target's last step
 *   by slot  position p at p % PS_KEPT_POSITIONS: the last so many rows of each of the target's
 *            spans, and the drafter's rows that have an output
 *
 * The drafter's keep op also copies such a row's choice of positions, if it has one, to its slot.
 */
#ifndef PS_PLAN_DRAFTING_H
#define PS_PLAN_DRAFTING_H

#include "plan/state.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    PS_MAX_DRAFTS = PS_MAX_TENTATIVE_ROWS,
    PS_KEPT_POSITIONS = PS_MAX_DRAFTS + 1,
    /* PS_TOKEN_DRAWN reaches no further back than this from a slot's latest draw. */
    PS_DRAWN_POSITIONS = 32,
    PS_MAX_DRAFTER_STEPS = PS_MAX_DRAFTS + 2,
};

/* How far a part's rows lie before their tokens. */
static inline int32_t ps_plan_row_lag(const ps_plan *plan, bool of_drafter)
{
    return of_drafter && plan->drafter == PS_DRAFTER_MTP;
}

/* Floats of a hidden state; 0 without an MTP layer. */
int32_t ps_plan_kept_width(const ps_plan *plan);
/* The most positions that any indexer chooses; 0 without one. */
int32_t ps_plan_top_k(const ps_plan *plan);

/* Leaves the target alone, as if its checkpoint had no MTP layer. */
void ps_plan_drop_drafter(ps_plan *plan);
/* Makes a copy of `other` the drafter. Neither has one. The copy borrows the other's tensors, and
 * its vocabulary is cut or filled up to the plan's. After a failure the plan is as it was. */
ps_status ps_plan_add_drafter(ps_plan *plan, const ps_plan *other, ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
