#include "plan/fusion.h"

#include <stdlib.h>

enum { MOST_STAGES = 5 };

/* In the order in which they run. */
static const struct {
    ps_op_kind kind;
    ps_stage stage;
    const char *role; /* NULL: the op's */
} STAGES[] = {
    {PS_OP_EMBED, PS_STAGE_EMBED, NULL},
    {PS_OP_PRODUCT, PS_STAGE_NORM, "norm"},
    {PS_OP_PRODUCT, PS_STAGE_MULTIPLY, NULL},
    {PS_OP_ATTENTION, PS_STAGE_TURN, "rope"},
    {PS_OP_ATTENTION, PS_STAGE_ATTEND, NULL},
    {PS_OP_INDEXER, PS_STAGE_TURN, "rope"},
    {PS_OP_INDEXER, PS_STAGE_SCORE, "index_score"},
    {PS_OP_INDEXER, PS_STAGE_SELECT, "index_select"},
    {PS_OP_LATENT, PS_STAGE_TURN, "rope"},
    {PS_OP_LATENT, PS_STAGE_ABSORB, "latent_absorb"},
    {PS_OP_LATENT, PS_STAGE_ATTEND, NULL},
    {PS_OP_LATENT, PS_STAGE_EXPAND, "latent_expand"},
    {PS_OP_KEEP, PS_STAGE_KEEP, NULL},
    {PS_OP_RECALL, PS_STAGE_RECALL, NULL},
    {PS_OP_MIXER, PS_STAGE_CONVOLVE, "ssm_convolve"},
    {PS_OP_MIXER, PS_STAGE_SCAN, "ssm_scan"},
    {PS_OP_MIXER, PS_STAGE_GATE, "ssm_gate"},
    {PS_OP_EXPERTS, PS_STAGE_CHOOSE, "experts_choose"},
    {PS_OP_EXPERTS, PS_STAGE_GATHER, "experts_gather"},
    {PS_OP_EXPERTS, PS_STAGE_UP, "experts_up"},
    {PS_OP_EXPERTS, PS_STAGE_DOWN, "experts_down"},
    {PS_OP_EXPERTS, PS_STAGE_COMBINE, "experts_combine"},
    {PS_OP_LOGITS, PS_STAGE_NORM, "norm"},
    {PS_OP_LOGITS, PS_STAGE_MULTIPLY, NULL},
    {PS_OP_SAMPLE, PS_STAGE_SAMPLE, NULL},
    {PS_OP_NORM, PS_STAGE_NORM, NULL},
    {PS_OP_GATE, PS_STAGE_GATE, NULL},
    {PS_OP_POOL, PS_STAGE_POOL, NULL},
    {PS_OP_EXCHANGE, PS_STAGE_EXCHANGE, NULL},
};

ps_action ps_stage_action(const ps_op *op, ps_stage stage)
{
    const bool is_one_stage = op->kind == PS_OP_NORM || op->kind == PS_OP_GATE;
    for (size_t i = 0; i < PS_COUNT(STAGES) && !is_one_stage; i++)
        if (STAGES[i].stage == stage && STAGES[i].role)
            return (ps_action){op, stage, STAGES[i].role};
    return (ps_action){op, stage, op->role};
}

static void list_stages(const ps_op *op, ps_actions *list)
{
    for (size_t i = 0; i < PS_COUNT(STAGES); i++) {
        const bool is_products_norm = STAGES[i].stage == PS_STAGE_NORM && op->kind != PS_OP_NORM;
        if (STAGES[i].kind != op->kind ||
            (is_products_norm && op->product.norm.kind == PS_NORM_NONE))
            continue;
        list->actions[list->n_actions++] = ps_stage_action(op, STAGES[i].stage);
    }
}

/* The set of ps_unfused that keeps its stages apart. */
static unsigned unit_of(const ps_op *op)
{
    if (op->kind == PS_OP_LATENT || op->kind == PS_OP_INDEXER)
        return 0;
    if (op->kind == PS_OP_MIXER)
        return PS_UNFUSED_SSM;
    return op->kind == PS_OP_EXPERTS ? PS_UNFUSED_MOE : PS_UNFUSED_NORM_ROPE;
}

static void join_stages(ps_actions *list, unsigned unfused)
{
    ps_action *last = list->actions;
    for (const ps_action *next = last + 1; next < list->actions + list->n_actions; next++) {
        if (next->op == last->op && !(unfused & unit_of(next->op)))
            *last = (ps_action){next->op, last->stages | next->stages, next->op->role};
        else
            *++last = *next;
    }
    list->n_actions = (int32_t)(last + 1 - list->actions);
}

ps_status ps_plan_fuse(const ps_plan *plan, unsigned unfused, ps_actions *fused, ps_error *error)
{
    *fused = (ps_actions){calloc((size_t)plan->n_ops * MOST_STAGES, sizeof(ps_action)), 0};
    if (!fused->actions)
        return PS_FAIL_MEMORY(error);
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        list_stages(op, fused);
    join_stages(fused, unfused);
    return PS_OK;
}

/* An MTP layer's one attention is its last op with a cache, so nothing needs its result. */
static unsigned stages_to_fill_cache(ps_part layer, const ps_op *op, unsigned stages)
{
    const ps_op *last = layer.end - 1;
    while (!ps_op_has_pages(last))
        last--;
    return op > last ? 0 : ps_op_has_pages(op) ? stages & PS_STAGE_TURN : stages;
}

unsigned ps_step_stages(const ps_plan *plan, const ps_step *step, bool has_outputs, const ps_op *op,
                        unsigned stages)
{
    const ps_part part = ps_plan_part(plan, step->drafts);
    if (op < part.begin || op >= part.end || (step->reuses_choices && op->kind == PS_OP_INDEXER))
        return 0;
    if (step->sample_only)
        return op->kind == PS_OP_SAMPLE ? stages : 0;
    if (step->scores_only)
        return op->kind == PS_OP_INDEXER ? stages & PS_STAGE_SCORE : 0;
    if (step->drafts && plan->drafter == PS_DRAFTER_MTP && !has_outputs)
        return stages_to_fill_cache(part, op, stages);
    return stages;
}
