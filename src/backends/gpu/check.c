/* Refuses at load what the kernels can't do. */
#include "backends/gpu/forward.h"

static bool has_usable_types(const ps_op *op, const ps_gpu_memory *memory)
{
    const bool reads_half = op->input != PS_NONE && memory->buffers[op->input].is_half;
    const bool writes_half = op->output != PS_NONE && memory->buffers[op->output].is_half;
    if (op->kind == PS_OP_PRODUCT)
        return !(reads_half && op->product.norm.kind != PS_NORM_NONE) &&
               !(writes_half && op->product.accumulate);
    if (op->kind == PS_OP_LOGITS && op->product.norm.kind == PS_NORM_NONE)
        return false;
    const bool is_delta = op->kind == PS_OP_MIXER && op->mixer.kind == PS_MIXER_DELTA;
    if (op->kind == PS_OP_GATE || is_delta)
        return !reads_half;
    return !reads_half && writes_half == (op->kind == PS_OP_ATTENTION || op->kind == PS_OP_LATENT);
}

/* Whether a block holds a whole row of its input, to norm or round it. */
static bool holds_rows(const ps_op *op, const ps_gpu_memory *memory)
{
    if (op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS)
        return !memory->buffers[op->input].is_half;
    return op->kind == PS_OP_NORM || op->kind == PS_OP_POOL;
}

ps_status ps_gpu_check_plan(const ps_plan *plan, const ps_gpu_memory *memory, ps_error *error)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (!has_usable_types(op, memory))
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                           "the GPU has no %s op for this model's use of buffers", op->role);
        if (holds_rows(op, memory) && plan->buffers[op->input].width > PS_GPU_MAX_NORM_WIDTH)
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                           "the model's width is %d, and the GPU takes at most %d",
                           plan->buffers[op->input].width, PS_GPU_MAX_NORM_WIDTH);
    }
    return PS_OK;
}
