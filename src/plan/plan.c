#include "plan/plan.h"

#include <math.h>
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

bool ps_plan_needs_whole_prompts(const ps_plan *plan)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if ((op->kind == PS_OP_ATTENTION && op->attention.bidirectional) ||
            (op->kind == PS_OP_POOL && op->pool.pooling != PS_POOLING_LAST))
            return true;
    return false;
}

size_t ps_plan_weight_bytes(const ps_plan *plan)
{
    size_t bytes = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        bytes += ps_weight_bytes(&plan->weights[i]);
    return bytes;
}

size_t ps_op_weight_bytes(const ps_plan *plan, const ps_op *op, int32_t n_rows)
{
    if (op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS)
        return ps_weight_bytes(&plan->weights[op->product.weight]);
    if (op->kind == PS_OP_LATENT)
        return op->latent.n_heads * (ps_weight_bytes(&plan->weights[op->latent.keys]) +
                                     ps_weight_bytes(&plan->weights[op->latent.values]));
    if (op->kind != PS_OP_EXPERTS)
        return 0;
    const ps_expert_rule *rule = &op->experts.rule;
    const double unchosen = pow(1 - (double)rule->n_chosen / rule->n_experts, n_rows);
    const size_t expert_bytes = ps_weight_bytes(&plan->weights[op->experts.up]) +
                                ps_weight_bytes(&plan->weights[op->experts.down]);
    int32_t n_shared = 0;
    for (int32_t expert = rule->n_experts; expert < ps_rule_experts(rule); expert++)
        n_shared += ps_experts_place(&op->experts, expert) != PS_NONE;
    const int32_t n_routed = ps_experts_held(&op->experts) - n_shared;
    return llround((n_routed * (1 - unchosen) + n_shared) * (double)expert_bytes);
}

size_t ps_part_weight_bytes(const ps_plan *plan, ps_part part, int32_t n_rows)
{
    size_t bytes = 0;
    for (const ps_op *op = part.begin; op < part.end; op++)
        bytes += ps_op_weight_bytes(plan, op, n_rows);
    return bytes;
}

size_t ps_plan_step_weight_bytes(const ps_plan *plan, int32_t n_rows)
{
    return ps_part_weight_bytes(plan, ps_plan_part(plan, false), n_rows);
}

int32_t ps_part_count(ps_part part, ps_op_kind kind)
{
    int32_t count = 0;
    for (const ps_op *op = part.begin; op < part.end; op++)
        count += op->kind == kind;
    return count;
}

int32_t ps_plan_count(const ps_plan *plan, ps_op_kind kind)
{
    return ps_part_count((ps_part){plan->ops, plan->ops + plan->n_ops}, kind);
}

int32_t ps_plan_routed_experts(const ps_plan *plan)
{
    int32_t count = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        count += op->kind == PS_OP_EXPERTS ? op->experts.rule.n_experts : 0;
    return count;
}

size_t ps_op_cache_bytes(const ps_op *op, int32_t n_positions)
{
    if (op->kind == PS_OP_MIXER)
        return 2 * sizeof(float) * ps_mixer_inner_width(&op->mixer) * op->mixer.state_size;
    if (op->kind == PS_OP_INDEXER && n_positions > op->indexer.top_k)
        return n_positions * (op->indexer.head_size + sizeof(float));
    if (op->kind == PS_OP_LATENT) {
        const ps_latent_op *latent = &op->latent;
        const size_t seen = latent->top_k ? PS_MIN(latent->top_k, n_positions) : n_positions;
        return seen * (latent->latent_size + latent->rope_size) * sizeof(uint16_t);
    }
    if (op->kind != PS_OP_ATTENTION)
        return 0;
    const ps_attention_op *attention = &op->attention;
    const size_t seen = attention->window ? PS_MIN(attention->window, n_positions) : n_positions;
    return seen * attention->n_kv_heads *
           (ps_cache_head_bytes(attention->key_type, attention->head_size) +
            ps_cache_head_bytes(attention->value_type, attention->head_size));
}

size_t ps_plan_cache_read_bytes(const ps_plan *plan, int32_t n_positions)
{
    size_t bytes = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->target.n_ops; op++)
        bytes += ps_op_cache_bytes(op, n_positions);
    return bytes;
}

ps_status ps_plan_set_cache_types(ps_plan *plan, ps_cache_type keys, ps_cache_type values,
                                  ps_error *error)
{
    if ((keys != PS_CACHE_F16 || values != PS_CACHE_F16) && ps_plan_count(plan, PS_OP_LATENT) > 0)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "--cache-type-%c q8_0 is not for a model with latent attention, whose cache "
                       "is compressed already: use f16",
                       keys != PS_CACHE_F16 ? 'k' : 'v');
    for (ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind == PS_OP_ATTENTION) {
            op->attention.key_type = keys;
            op->attention.value_type = values;
        }
    }
    return PS_OK;
}
