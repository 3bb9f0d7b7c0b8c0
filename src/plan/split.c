#include "plan/split.h"

#include <stdlib.h>

#include "base/memory.h"
#include "plan/op_fields.h"

int32_t ps_plan_layers(const ps_plan *plan)
{
    int32_t n_layers = 0;
    for (int32_t i = 0; i < plan->target.n_ops; i++)
        n_layers = PS_MAX(n_layers, plan->ops[i].layer + 1);
    return n_layers;
}

static ps_placement settle(const ps_plan *plan, ps_placement asked)
{
    ps_placement placement = {PS_MIN(asked.n_layers, ps_plan_layers(plan)), 0};
    const ps_part target = ps_plan_part(plan, false);
    int32_t indexer_layer = INT32_MAX;
    for (const ps_op *op = target.begin; op < target.end; op++) {
        if (op->kind == PS_OP_INDEXER)
            indexer_layer = op->layer;
        else if (op->kind == PS_OP_LATENT && op->latent.top_k && indexer_layer < placement.n_layers)
            placement.n_layers = PS_MAX(placement.n_layers, op->layer + 1);
        else if (op->kind == PS_OP_EXPERTS && op->layer < asked.n_expert_layers)
            placement.n_expert_layers = op->layer + 1;
    }
    return placement;
}

static bool is_on_host(const ps_plan *plan, ps_placement placement, int32_t index)
{
    const ps_op *op = &plan->ops[index];
    if (index >= plan->target.n_ops || op->layer == PS_NONE)
        return false;
    return op->layer < placement.n_layers ||
           (op->kind == PS_OP_EXPERTS && op->layer < placement.n_expert_layers);
}

typedef struct {
    const ps_plan *whole;
    int32_t *new_weights; /* for each of the whole's: 0, or 1 + its index in the part that has it */
} copier;

/* Gives the part `count` consecutive weights, and renumbers the op's name for the first. */
static void take_weights(const copier *copy, ps_plan *part, int32_t *first, int32_t count)
{
    if (*first == PS_NONE)
        return;
    for (int32_t i = *first; i < *first + count && !copy->new_weights[i]; i++) {
        part->weights[part->n_weights++] = copy->whole->weights[i];
        copy->new_weights[i] = part->n_weights;
    }
    *first = copy->new_weights[*first] - 1;
}

/* Buffers keep their numbers, and those that a part doesn't use have no width. */
static void take_buffer(const copier *copy, ps_plan *part, int32_t buffer)
{
    if (buffer != PS_NONE)
        part->buffers[buffer] = copy->whole->buffers[buffer];
}

static void take_op(const copier *copy, ps_plan *part, int32_t index)
{
    ps_op *op = &part->ops[part->n_ops++];
    *op = copy->whole->ops[index];
    const ps_op_fields fields = ps_op_fields_of(op);
    take_buffer(copy, part, op->input);
    take_buffer(copy, part, op->output);
    for (int32_t *const *field = fields.buffers; *field; field++)
        take_buffer(copy, part, **field);
    for (int32_t *const *field = fields.weights; *field; field++)
        take_weights(copy, part, *field, ps_op_weight_run(op));
    if (index < copy->whole->target.n_ops) {
        part->target.n_ops = part->n_ops;
        part->target.n_weights = part->n_weights;
    }
}

static void start_stretch(ps_split *split, const ps_op *op)
{
    ps_stretch *stretch = &split->stretches[split->n_stretches++];
    *stretch = (ps_stretch){.first_op = split->host.n_ops,
                            .next_device_op = split->device.n_ops,
                            .buffers = {op->input},
                            .n_buffers = 1};
    if (op->kind == PS_OP_EXPERTS)
        stretch->buffers[stretch->n_buffers++] = op->experts.logits;
}

static void deal_ops(const copier *copy, ps_split *split)
{
    const ps_plan *whole = copy->whole;
    for (int32_t i = 0; i < whole->n_ops; i++) {
        if (!is_on_host(whole, split->placement, i)) {
            take_op(copy, &split->device, i);
            continue;
        }
        if (!is_on_host(whole, split->placement, i - 1))
            start_stretch(split, &whole->ops[i]);
        take_op(copy, &split->host, i);
        split->stretches[split->n_stretches - 1].end_op = split->host.n_ops;
    }
}

/* An empty plan with room for all of the whole. */
static bool start_part(const ps_plan *whole, ps_plan *part)
{
    *part = *whole;
    part->n_ops = part->n_weights = 0;
    part->ops = calloc(whole->n_ops, sizeof *part->ops);
    part->weights = calloc(whole->n_weights, sizeof *part->weights);
    part->buffers = calloc(whole->n_buffers, sizeof *part->buffers);
    return part->ops && part->weights && part->buffers;
}

ps_status ps_split_create(const ps_plan *plan, ps_placement placement, ps_split **split,
                          ps_error *error)
{
    *split = NULL;
    placement = settle(plan, placement);
    if (placement.n_layers == 0 && placement.n_expert_layers == 0)
        return PS_OK;
    ps_split *parts = calloc(1, sizeof *parts);
    if (!parts)
        return PS_FAIL_MEMORY(error);
    const copier copy = {plan, calloc(plan->n_weights, sizeof *copy.new_weights)};
    parts->placement = placement;
    parts->stretches = calloc(plan->n_ops, sizeof *parts->stretches);
    if (copy.new_weights && parts->stretches && start_part(plan, &parts->device) &&
        start_part(plan, &parts->host)) {
        deal_ops(&copy, parts);
        parts->host.vocab_size = 0;
        parts->host.drafter = PS_DRAFTER_NONE;
        *split = parts;
    } else {
        ps_split_destroy(parts);
    }
    free(copy.new_weights);
    return *split ? PS_OK : PS_FAIL_MEMORY(error);
}

static void release_part(ps_plan *part)
{
    free(part->ops);
    free(part->weights);
    free(part->buffers);
}

void ps_split_destroy(ps_split *split)
{
    if (!split)
        return;
    release_part(&split->device);
    release_part(&split->host);
    free(split->stretches);
    free(split);
}
