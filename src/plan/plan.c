#include "plan/plan.h"

#include <stdlib.h>

#include "base/memory.h"

void ps_plan_destroy(ps_plan *plan)
{
    if (!plan)
        return;
    for (int32_t i = 0; i < plan->n_vectors; i++)
        free(plan->vectors[i].values);
    free(plan->vectors);
    free(plan->weights);
    free(plan->buffers);
    free(plan->ops);
    free(plan);
}

size_t ps_plan_weight_bytes(const ps_plan *plan)
{
    size_t bytes = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        bytes += ps_weight_bytes(&plan->weights[i]);
    return bytes;
}

size_t ps_plan_step_weight_bytes(const ps_plan *plan)
{
    size_t bytes = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS)
            bytes += ps_weight_bytes(&plan->weights[op->product.weight]);
    return bytes;
}

size_t ps_plan_cache_read_bytes(const ps_plan *plan, int32_t n_positions)
{
    size_t bytes = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_ATTENTION)
            continue;
        const ps_attention_op *attention = &op->attention;
        const size_t seen =
            attention->window ? PS_MIN(attention->window, n_positions) : n_positions;
        bytes += seen * 2 * attention->n_kv_heads * attention->head_size * sizeof(uint16_t);
    }
    return bytes;
}
