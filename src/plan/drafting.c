#include "plan/drafting.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "plan/op_fields.h"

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

static void move_all(int32_t *const *fields, int32_t offset)
{
    for (; *fields; fields++)
        move(*fields, offset);
}

/* Makes an op of the other plan name what it did there, now that this lies after the target's. */
static void move_op(const ps_plan *plan, ps_op *op)
{
    const ps_op_fields fields = ps_op_fields_of(op);
    move(&op->input, plan->target.n_buffers);
    move(&op->output, plan->target.n_buffers);
    move_all(fields.buffers, plan->target.n_buffers);
    move_all(fields.weights, plan->target.n_weights);
    move_all(fields.vectors, plan->target.n_vectors);
}

/* Models of one family pad their vocabularies differently. Rows that are missing repeat the last
 * ones, which are padding or special tokens, and so are seldom drawn. */
static void fit_vocabulary(ps_weight *weight, int32_t vocab_size)
{
    const int32_t n_missing = vocab_size - weight->rows;
    if (n_missing > 0) {
        weight->parts[1] =
            ps_weight_part_rows(weight->parts[0], weight->rows - n_missing, n_missing);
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
