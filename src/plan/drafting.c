#include "plan/drafting.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

int32_t ps_plan_kept_width(const ps_plan *plan)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_RECALL)
            return op->recall.width;
    return 0;
}

int32_t ps_plan_top_k(const ps_plan *plan)
{
    int32_t top_k = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_INDEXER)
            top_k = PS_MAX(top_k, op->indexer.top_k);
    return top_k;
}

void ps_plan_drop_drafter(ps_plan *plan)
{
    while (plan->n_vectors > plan->target.n_vectors)
        free(plan->vectors[--plan->n_vectors].values);
    plan->n_weights = plan->target.n_weights;
    plan->n_buffers = plan->target.n_buffers;
    plan->n_ops = 0;
    for (int32_t i = 0; i < plan->target.n_ops; i++)
        if (plan->ops[i].kind != PS_OP_KEEP)
            plan->ops[plan->n_ops++] = plan->ops[i];
    plan->target.n_ops = plan->n_ops;
    plan->drafter = PS_DRAFTER_NONE;
    plan->drafts_reuse_choices = false;
}

/* ---- Adding a model ---- */

static void move(int32_t *index, int32_t offset)
{
    *index += *index == PS_NONE ? 0 : offset;
}

static void move_norm(ps_norm *norm, int32_t vectors)
{
    move(&norm->weight, vectors);
    move(&norm->bias, vectors);
}

/* Makes an op of the other plan name what it did there, now that this lies after the target's. */
static void move_op(const ps_plan *plan, ps_op *op)
{
    const int32_t buffers = plan->target.n_buffers, weights = plan->target.n_weights;
    const int32_t vectors = plan->target.n_vectors;
    move(&op->input, buffers);
    move(&op->output, buffers);
    switch (op->kind) {
    case PS_OP_EMBED:
        move(&op->embed.table, weights);
        move(&op->embed.position_table, weights);
        move(&op->embed.segments, vectors);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        move_norm(&op->product.norm, vectors);
        move(&op->product.weight, weights);
        move(&op->product.bias, vectors);
        break;
    case PS_OP_ATTENTION:
        move_norm(&op->attention.query_norm, vectors);
        move_norm(&op->attention.key_norm, vectors);
        move(&op->attention.rope, vectors);
        move(&op->attention.sinks, vectors);
        break;
    case PS_OP_LATENT:
        move(&op->latent.latents, buffers);
        move_norm(&op->latent.latent_norm, vectors);
        move(&op->latent.rope.frequencies, vectors);
        move(&op->latent.keys, weights);
        move(&op->latent.values, weights);
        break;
    case PS_OP_INDEXER:
        move(&op->indexer.keys, buffers);
        move_norm(&op->indexer.key_norm, vectors);
        move(&op->indexer.rope.frequencies, vectors);
        break;
    case PS_OP_MIXER:
        move(&op->mixer.taps, vectors);
        move(&op->mixer.conv_bias, vectors);
        move(&op->mixer.step_bias, vectors);
        move(&op->mixer.rate, vectors);
        move(&op->mixer.skip, vectors);
        move_norm(&op->mixer.head_norm, vectors);
        break;
    case PS_OP_EXPERTS:
        move_norm(&op->experts.norm, vectors);
        move(&op->experts.logits, buffers);
        move(&op->experts.score_bias, vectors);
        move(&op->experts.up, weights);
        move(&op->experts.down, weights);
        move(&op->experts.up_bias, vectors);
        move(&op->experts.down_bias, vectors);
        break;
    case PS_OP_NORM:
        move_norm(&op->norm.norm, vectors);
        break;
    case PS_OP_GATE:
    case PS_OP_POOL:
    case PS_OP_EXCHANGE:
    case PS_OP_KEEP:
    case PS_OP_RECALL:
    case PS_OP_SAMPLE:
        break;
    }
}

/* Models of one family pad their vocabularies differently. Rows that are missing repeat the last
 * ones, which are padding or special tokens, and so are seldom drawn. */
static void fit_vocabulary(ps_weight *weight, int32_t vocab_size)
{
    const int32_t n_missing = vocab_size - weight->rows;
    if (n_missing > 0) {
        weight->parts[1] = weight->parts[0];
        weight->parts[1].first_row += weight->rows - n_missing;
        weight->parts[1].rows = n_missing;
        weight->n_parts = 2;
    } else if (n_missing < 0) {
        weight->parts[0].rows = vocab_size;
    }
    weight->rows = vocab_size;
}

/* Puts copies after the `count` items at `*list`. */
static bool extend(void *list, int32_t count, const void *more, int32_t n_more, size_t item_size)
{
    size_t capacity = count;
    if (!ps_array_reserve(list, &capacity, (size_t)count + n_more, item_size))
        return false;
    char *items;
    memcpy((void *)&items, list, sizeof items);
    memcpy(items + count * item_size, more, n_more * item_size);
    return true;
}

static bool copy_lists(ps_plan *plan, const ps_plan *other)
{
    if (!extend(&plan->ops, plan->n_ops, other->ops, other->n_ops, sizeof(ps_op)) ||
        !extend(&plan->buffers, plan->n_buffers, other->buffers, other->n_buffers,
                sizeof(ps_activation_buffer)) ||
        !extend(&plan->weights, plan->n_weights, other->weights, other->n_weights,
                sizeof(ps_weight)) ||
        !extend(&plan->vectors, plan->n_vectors, other->vectors, other->n_vectors,
                sizeof(ps_vector)))
        return false;
    for (int32_t i = 0; i < other->n_vectors; i++) {
        const size_t size = other->vectors[i].size * sizeof(float);
        float *values = malloc(size);
        if (!values)
            return false;
        plan->vectors[plan->n_vectors++].values = memcpy(values, other->vectors[i].values, size);
    }
    return true;
}

ps_status ps_plan_add_drafter(ps_plan *plan, const ps_plan *other, ps_error *error)
{
    if (abs(plan->vocab_size - other->vocab_size) >
        PS_MIN(plan->vocab_size, other->vocab_size) / 32)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the draft model has a vocabulary of %d, and the model one of %d",
                       other->vocab_size, plan->vocab_size);
    if (!copy_lists(plan, other)) {
        ps_plan_drop_drafter(plan);
        return PS_FAIL_MEMORY(error);
    }
    plan->n_buffers += other->n_buffers;
    plan->n_weights += other->n_weights;
    for (int32_t i = 0; i < other->n_ops; i++)
        move_op(plan, &plan->ops[plan->n_ops++]);
    const ps_part added = ps_plan_part(plan, true);
    fit_vocabulary(&plan->weights[added.begin->embed.table], plan->vocab_size);
    fit_vocabulary(&plan->weights[added.end[-2].product.weight], plan->vocab_size);
    plan->drafter = PS_DRAFTER_MODEL;
    plan->drafter_positions = other->max_positions;
    return PS_OK;
}
