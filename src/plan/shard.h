/* Tensor parallelism: a pass that cuts a plan into one shard for each rank.
 *
 * A shard is a plan like any other, with fewer heads, narrower MLPs, fewer experts and a part of
 * the vocabulary's matrices, and with exchanges (ps_exchange_op) where the ranks' results join.
 * All ranks' shards have the same exchanges. After each block they hold the same residual, and
 * after a step the same logits of the whole vocabulary, so they draw the same tokens.
 *
 * Shares may be uneven, so shards differ a little in their weights and buffers. Their caches and
 * states have one size. */
#ifndef PS_PLAN_SHARD_H
#define PS_PLAN_SHARD_H

#include "plan/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PS_MAX_RANKS = 64 };

/* Refuses a number of ranks that the plan can't be cut for, with the reason and the numbers that it
 * can. One rank is always fine. */
ps_status ps_plan_check_ranks(const ps_plan *plan, int32_t n_ranks, ps_error *error);

/* Checks likewise, and makes one of at least two ranks' shard of the target and its drafter. It
 * reads no weight. The shard borrows the plan's tensors, and is for ps_plan_destroy. A drafter can
 * be dropped from it and its cache types set, but it takes no new drafter and no ps_split. */
ps_status ps_plan_shard(const ps_plan *plan, int32_t rank, int32_t n_ranks, ps_plan **shard,
                        ps_error *error);

/* The most floats that a rank gives to one exchange, in a step of so many rows and outputs. */
size_t ps_plan_exchange_floats(const ps_plan *shard, int32_t n_rows, int32_t n_outputs);

#ifdef __cplusplus
}
#endif

#endif
