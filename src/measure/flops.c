#include "measure/flops.h"

#include "base/memory.h"

static double elements(const ps_plan *plan, int32_t weight)
{
    return (double)plan->weights[weight].rows * plan->weights[weight].columns;
}

/* A limit of 0 is none. */
static double seen(int32_t n_positions, int32_t limit)
{
    return limit ? PS_MIN(limit, n_positions) : n_positions;
}

static double multiply_adds(const ps_plan *plan, const ps_op *op, int32_t n_positions)
{
    switch (op->kind) {
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        return elements(plan, op->product.weight);
    case PS_OP_EXPERTS:
        return ps_rule_picks(&op->experts.rule) *
               (elements(plan, op->experts.up) + elements(plan, op->experts.down));
    case PS_OP_ATTENTION: /* scores, then values */
        return 2 * seen(n_positions, op->attention.window) * op->attention.n_heads *
               op->attention.head_size;
    case PS_OP_LATENT:
        return op->latent.n_heads *
               (elements(plan, op->latent.keys) + elements(plan, op->latent.values) +
                seen(n_positions, op->latent.top_k) *
                    (2 * op->latent.latent_size + op->latent.rope_size));
    case PS_OP_INDEXER:
        return n_positions > op->indexer.top_k
                   ? (double)n_positions * op->indexer.n_heads * op->indexer.head_size
                   : 0;
    case PS_OP_MIXER: /* the state is written and read, and a delta net's is read twice */
        return (op->mixer.kind == PS_MIXER_DELTA ? 3.0 : 2.0) * ps_mixer_inner_width(&op->mixer) *
               op->mixer.state_size;
    default:
        return 0;
    }
}

double ps_row_flops(const ps_plan *plan, int32_t n_positions, bool has_output)
{
    const ps_part target = ps_plan_part(plan, false);
    double so_far = 0, for_later_rows = 0;
    for (const ps_op *op = target.begin; op < target.end; op++) {
        so_far += multiply_adds(plan, op, n_positions);
        if (ps_op_cache_bytes(op, n_positions) > 0)
            for_later_rows = so_far;
    }
    return 2 * (has_output || ps_plan_pool(plan) ? so_far : for_later_rows);
}
