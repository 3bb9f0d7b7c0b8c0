/* Which heads, columns and tokens each rank takes. plan/shard.c builds a shard from these. */
#ifndef PS_PLAN_SHARES_H
#define PS_PLAN_SHARES_H

#include "plan/plan.h"

typedef struct {
    int32_t index, count;
} ps_rank;

typedef struct {
    int32_t first, size;
} ps_range;

/* `n_runs` ranges of one size, `period` apart. */
typedef struct {
    int32_t first, size, n_runs, period;
} ps_strip;

enum { PS_SHARE_MAX_STRIPS = 6 };

/* The elements of a row that a rank keeps, in rising order. All zero keeps the whole row. */
typedef struct {
    ps_strip strips[PS_SHARE_MAX_STRIPS];
    int32_t n_strips;
} ps_share;

ps_share ps_share_of_range(ps_range range);
/* Its ranges one by one, and after the last an empty one. */
ps_range ps_share_range(const ps_share *share, int32_t index);
/* How many of the elements before `end` it keeps: that element's new place, or the new width. */
int32_t ps_share_below(const ps_share *share, int32_t end);

/* Of attention of either kind or a mixer, for a number of ranks that ps_plan_check_ranks allows.
 * Groups are key-value heads, or a mixer's B and C. With fewer than ranks, several ranks hold one.
 */
typedef struct {
    ps_strip heads, groups;
} ps_head_share;

ps_head_share ps_share_heads(const ps_op *op, ps_rank rank);
/* The same op's share of its output, which is one strip. */
ps_share ps_share_output(const ps_op *op, ps_rank rank);
/* Of a mixer's [x | B | C]. */
ps_share ps_share_convolved(const ps_op *op, ps_rank rank);

/* Of the output buffer of a product with a whole input: what the op that reads it needs. */
ps_share ps_share_results(const ps_plan *plan, const ps_op *product, ps_rank rank);

/* Tokens for each rank but the last, which may have fewer. 0 if it would have none. */
int32_t ps_share_vocabulary(int32_t vocab_size, int32_t n_ranks);

#endif
