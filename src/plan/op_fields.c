#include "plan/op_fields.h"

#define NORM(norm) &(norm).weight, &(norm).bias

ps_op_fields ps_op_fields_of(ps_op *op)
{
    switch (op->kind) {
    case PS_OP_EMBED:
        return (ps_op_fields){.weights = {&op->embed.table, &op->embed.position_table},
                              .vectors = {&op->embed.segments}};
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        return (ps_op_fields){.weights = {&op->product.weight},
                              .vectors = {NORM(op->product.norm), &op->product.bias}};
    case PS_OP_ATTENTION:
        return (ps_op_fields){.vectors = {NORM(op->attention.query_norm),
                                          NORM(op->attention.key_norm), &op->attention.rope,
                                          &op->attention.sinks}};
    case PS_OP_LATENT:
        return (ps_op_fields){{&op->latent.latents},
                              {&op->latent.keys, &op->latent.values},
                              {NORM(op->latent.latent_norm), &op->latent.rope.frequencies}};
    case PS_OP_INDEXER:
        return (ps_op_fields){
            .buffers = {&op->indexer.keys},
            .vectors = {NORM(op->indexer.key_norm), &op->indexer.rope.frequencies}};
    case PS_OP_MIXER:
        return (ps_op_fields){.vectors = {&op->mixer.taps, &op->mixer.conv_bias,
                                          &op->mixer.step_bias, &op->mixer.rate, &op->mixer.skip,
                                          NORM(op->mixer.head_norm)}};
    case PS_OP_EXPERTS:
        return (ps_op_fields){{&op->experts.logits},
                              {&op->experts.up, &op->experts.down},
                              {NORM(op->experts.norm), &op->experts.score_bias,
                               &op->experts.up_bias, &op->experts.down_bias}};
    case PS_OP_NORM:
        return (ps_op_fields){.vectors = {NORM(op->norm.norm)}};
    case PS_OP_KEEP:
        return (ps_op_fields){.vectors = {NORM(op->keep.norm)}};
    case PS_OP_POOL:
        return (ps_op_fields){.vectors = {NORM(op->pool.norm)}};
    case PS_OP_EXCHANGE:
        return (ps_op_fields){.vectors = {NORM(op->exchange.norm)}};
    case PS_OP_GATE:
    case PS_OP_RECALL:
    case PS_OP_SAMPLE:
        break;
    }
    return (ps_op_fields){0};
}

int32_t ps_op_weight_run(const ps_op *op)
{
    if (op->kind == PS_OP_LATENT)
        return op->latent.n_heads;
    return op->kind == PS_OP_EXPERTS ? ps_rule_experts(&op->experts.rule) : 1;
}
