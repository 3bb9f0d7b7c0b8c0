/* What a back end runs, in order: a rewrite of the plan's ops.
 *
 * Each op consists of stages, which start as an action each. Fusing joins the stages of an op into
 * one action, and a back end then takes them in as few passes as it can. The bits are the same. */
#ifndef PS_PLAN_FUSION_H
#define PS_PLAN_FUSION_H

#include "base/settings.h"
#include "plan/step.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    PS_STAGE_EMBED = 1 << 0,
    PS_STAGE_NORM = 1 << 1, /* of a product that has one, or an op of its own */
    PS_STAGE_MULTIPLY = 1 << 2,
    PS_STAGE_TURN = 1 << 3, /* the heads' norms, rope and the cache's write */
    PS_STAGE_ATTEND = 1 << 4,
    PS_STAGE_CONVOLVE = 1 << 5,
    PS_STAGE_SCAN = 1 << 6,
    PS_STAGE_GATE = 1 << 7,   /* of a mixer, or an op of its own */
    PS_STAGE_CHOOSE = 1 << 8, /* each row's experts and their weights */
    PS_STAGE_GATHER = 1 << 9, /* the normed rows of each expert */
    PS_STAGE_UP = 1 << 10,
    PS_STAGE_DOWN = 1 << 11,
    PS_STAGE_COMBINE = 1 << 12,
    PS_STAGE_SAMPLE = 1 << 13,
    PS_STAGE_SCORE = 1 << 14,
    PS_STAGE_SELECT = 1 << 15,
    PS_STAGE_ABSORB = 1 << 16,
    PS_STAGE_EXPAND = 1 << 17,
    PS_STAGE_KEEP = 1 << 18,
    PS_STAGE_RECALL = 1 << 19,
    PS_STAGE_POOL = 1 << 20,
    PS_STAGE_EXCHANGE = 1 << 21,
} ps_stage;

typedef struct {
    const ps_op *op;
    unsigned stages;  /* one of the op's, or all */
    const char *role; /* the op's, or that of a stage on its own */
} ps_action;

static inline bool ps_action_is_fused(const ps_action *action)
{
    return (action->stages & (action->stages - 1)) != 0;
}

typedef struct {
    ps_action *actions; /* to free() */
    int32_t n_actions;
} ps_actions;

/* One of an op's stages on its own. */
ps_action ps_stage_action(const ps_op *op, ps_stage stage);

/* Those of an op's `stages` that a step runs; 0 if it skips the op. Its spans aren't read. */
unsigned ps_step_stages(const ps_plan *plan, const ps_step *step, bool has_outputs, const ps_op *op,
                        unsigned stages);

/* Floats that a step leaves for each output: its logits, or its pooled row. */
static inline size_t ps_plan_result_width(const ps_plan *plan)
{
    const ps_op *pool = ps_plan_pool(plan);
    return pool ? plan->buffers[pool->input].width : plan->vocab_size;
}

/* Fuses all but the units in `unfused`, a set of ps_unfused. Latent attention and the indexer are
 * always one action each. Borrows the plan. */
ps_status ps_plan_fuse(const ps_plan *plan, unsigned unfused, ps_actions *fused, ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
