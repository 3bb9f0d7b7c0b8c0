/* The launches of a mixture of experts, and of its router where the two are fused. */
#include "backends/gpu/pass.h"

static ps_gpu_product_args expert_product(const pass *rows, const ps_experts_op *experts,
                                          int32_t first_weight, int32_t bias)
{
    const ps_gpu_matrix *first = &rows->memory->matrices[first_weight];
    return (ps_gpu_product_args){
        .matrix = *first,
        .expert_stride = stride_of(first, ps_experts_held(experts)),
        .kind = rows->kind,
        .n_rows = rows->shape.n_rows,
        .bias = vector_of(rows, bias),
        .gain = 1,
    };
}

static ps_gpu_experts_args experts_of(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_experts_op *experts = &op->experts;
    ps_gpu_experts_args args = {
        .up = expert_product(rows, experts, experts->up, experts->up_bias),
        .down = expert_product(rows, experts, experts->down, experts->down_bias),
        .rule = experts->rule,
        .rank = experts->rank,
        .n_ranks = PS_MAX(experts->n_ranks, 1),
        .n_held = ps_experts_held(experts),
        .output = buffer_of(rows, op->output),
        .logits = buffer_of(rows, experts->logits),
        .score_bias = vector_of(rows, experts->score_bias),
        .rows = rows->step.rows,
        .times_chosen = memory->of_ops[op - rows->plan->ops].times_chosen,
        .picks = memory->picks,
        .gathered = memory->gathered,
        .expert_rows = memory->expert_rows,
        .groups = memory->groups,
    };
    args.up.input = buffer_of(rows, op->input);
    args.up.norm = norm_of(rows, &experts->norm);
    args.up.activation = experts->activation;
    args.up.limit = experts->limit;
    args.up.output = args.down.input = (ps_gpu_buffer){
        memory->expert_hidden, args.down.matrix.column_tiles * PS_GPU_TILE_COLUMNS, true};
    args.down.output = (ps_gpu_buffer){memory->expert_results, args.up.input.pitch, false};
    return args;
}

/* A router whose parts differ in format is several products, and a mailbox takes only one's. */
static bool has_whole_router(const ps_op *op)
{
    const ps_op *router = op - 1;
    while (router->output != op->experts.logits)
        router--;
    return router->product.output_column == 0;
}

static bool fuses_experts(const pass *rows, const ps_op *op, const ps_gpu_experts_args *args,
                          unsigned stages)
{
    return stages & PS_STAGE_CHOOSE && stages & PS_STAGE_COMBINE && has_whole_router(op) &&
           ps_gpu_can_fuse_experts(rows->device, args);
}

/* A shared MLP's first ops may lie between a router and its experts. */
bool ps_gpu_pass_route(const pass *rows, const ps_op *op, const ps_gpu_product_args *router,
                       unsigned stages)
{
    const ps_action *next = rows->action;
    const ps_action *end = rows->model->actions.actions + rows->model->actions.n_actions;
    while (next < end && next->op->kind != PS_OP_EXPERTS &&
           (next->op == op || next->op->output != op->output))
        next++;
    if (next == end || next->op->kind != PS_OP_EXPERTS || next->op->experts.logits != op->output)
        return false;
    const ps_gpu_experts_args args = experts_of(rows, next->op);
    if (!fuses_experts(rows, next->op, &args, next->stages))
        return false;
    if (stages & PS_STAGE_MULTIPLY)
        ps_gpu_route(rows->device, router, &args,
                     rows->memory->of_ops[next->op - rows->plan->ops].mailbox);
    return true;
}

void ps_gpu_pass_experts(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_experts_args args = experts_of(rows, op);
    if (fuses_experts(rows, op, &args, stages))
        ps_gpu_fused_experts(rows->device, &args,
                             rows->memory->of_ops[op - rows->plan->ops].mailbox,
                             op[-1].output == op->experts.logits);
    else
        ps_gpu_experts(rows->device, &args, stages);
}
