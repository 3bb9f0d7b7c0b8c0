/* Where an op names buffers, weights and vectors, for passes that renumber them. */
#ifndef PS_PLAN_OP_FIELDS_H
#define PS_PLAN_OP_FIELDS_H

#include "plan/plan.h"

/* Each list ends with NULL. A field may hold PS_NONE, and a weight may be the first of several. */
typedef struct {
    int32_t *buffers[2]; /* besides the input and the output */
    int32_t *weights[3];
    int32_t *vectors[8];
} ps_op_fields;

ps_op_fields ps_op_fields_of(ps_op *op);
/* How many consecutive weights each of those fields names, in a plan that is no shard. */
int32_t ps_op_weight_run(const ps_op *op);

#endif
