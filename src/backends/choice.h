/* Choosing a row's experts, for the back ends that run on the host. */
#ifndef PS_BACKENDS_CHOICE_H
#define PS_BACKENDS_CHOICE_H

#include "plan/plan.h"

typedef struct {
    int32_t expert;
    float weight;
} ps_pick;

/* Writes the row's ps_rule_picks picks, which name valid experts whatever the logits. Returns the
 * margin: about how far a logit would have to move to change which experts they are. */
float ps_choose_experts(const ps_plan *plan, const ps_experts_op *op, const float *logits,
                        ps_pick *picks);

#endif
