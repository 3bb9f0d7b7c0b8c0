#include "backends/gpu/forward.h"

/* The rows of one kind. Each kind has its own arithmetic, and so its own walk over the layers. */
typedef struct {
    ps_gpu_device *device;
    const ps_plan *plan;
    const ps_gpu_memory *memory;
    const ps_gpu_step_shape *shape;
    ps_row_kind kind;
    int32_t first_row, n_rows;
} pass;

static const float *vector_of(const pass *rows, int32_t vector)
{
    return vector == PS_NONE ? NULL : rows->memory->vectors[vector];
}

static ps_gpu_norm norm_of(const pass *rows, const ps_norm *norm)
{
    if (norm->kind == PS_NORM_NONE)
        return (ps_gpu_norm){.kind = PS_NORM_NONE};
    return (ps_gpu_norm){norm->kind, norm->epsilon, vector_of(rows, norm->weight),
                         vector_of(rows, norm->bias)};
}

/* The buffer from the pass's first row on. */
static ps_gpu_buffer buffer_of(const pass *rows, int32_t index)
{
    ps_gpu_buffer buffer = rows->memory->buffers[index];
    const size_t element_bytes = buffer.is_half ? sizeof(uint16_t) : sizeof(float);
    buffer.data = (char *)buffer.data + element_bytes * rows->first_row * buffer.pitch;
    return buffer;
}

static void embed(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    ps_gpu_embed_args args = {.table = memory->matrices[op->embed.table],
                              .rows = memory->description.rows + rows->first_row,
                              .last_tokens = memory->last_tokens,
                              .output = buffer_of(rows, op->output)};
    ps_gpu_embed(rows->device, &args, rows->n_rows);
    if (op->embed.position_table != PS_NONE) {
        args.table = memory->matrices[op->embed.position_table];
        args.add_position = true;
        ps_gpu_embed(rows->device, &args, rows->n_rows);
    }
}

static void multiply(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    const bool is_logits = op->kind == PS_OP_LOGITS;
    const ps_gpu_product_args args = {
        .matrix = memory->matrices[op->product.weight],
        .kind = rows->kind,
        .n_rows = rows->n_rows,
        .input = buffer_of(rows, op->input),
        .input_rows = is_logits ? memory->description.output_rows : NULL,
        .norm = norm_of(rows, &op->product.norm),
        .bias = vector_of(rows, op->product.bias),
        .activation = op->product.activation,
        .accumulate = op->product.accumulate,
        .output = is_logits ? memory->logits : buffer_of(rows, op->output),
        .output_column = op->product.output_column,
        .normed = memory->normed,
        .partials = memory->partials,
    };
    ps_gpu_product(rows->device, &args);
}

static void attend(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_attention_op *attention = &op->attention;
    const ps_gpu_attention_args args = {
        .n_heads = attention->n_heads,
        .n_kv_heads = attention->n_kv_heads,
        .head_size = attention->head_size,
        .window = attention->window,
        .scale = attention->scale,
        .query_norm = norm_of(rows, &attention->query_norm),
        .key_norm = norm_of(rows, &attention->key_norm),
        .frequencies = vector_of(rows, attention->rope),
        .n_frequencies = attention->rope == PS_NONE ? 0 : rows->plan->vectors[attention->rope].size,
        .rope_gain = attention->rope_gain,
        .rows = memory->description.rows + rows->first_row,
        .n_rows = rows->n_rows,
        .input = buffer_of(rows, op->input),
        .output = buffer_of(rows, op->output),
        .output_for_narrow = ps_gpu_is_narrow(rows->kind, rows->n_rows),
        .cache = memory->caches[op - rows->plan->ops],
        .page_table = memory->page_table,
        .page_table_pitch = memory->page_table_pitch,
        .max_splits = memory->max_splits,
        .split_results = memory->split_results,
        .arrivals = memory->arrivals,
        .spans = memory->description.spans,
        .n_spans = rows->shape->n_prompt_spans,
        .longest_span = rows->shape->longest_prompt_span,
        .queries = memory->queries,
    };
    if (rows->kind == PS_ROWS_GENERATED)
        ps_gpu_attend_generated(rows->device, &args);
    else
        ps_gpu_attend_prompt(rows->device, &args);
}

void ps_gpu_draw(ps_gpu_device *device, const ps_plan *plan, const ps_gpu_memory *memory,
                 const ps_gpu_output *outputs, int32_t n_outputs)
{
    const ps_gpu_sample_args args = {.logits = memory->logits,
                                     .vocab_size = plan->vocab_size,
                                     .outputs = outputs,
                                     .adjusted = memory->adjusted,
                                     .summaries = memory->summaries,
                                     .passes = memory->passes};
    ps_gpu_sample(device, &args, n_outputs);
}

static void run_ops(const pass *rows, const ps_op *begin, const ps_op *end)
{
    for (const ps_op *op = begin; op < end && rows->n_rows > 0; op++) {
        switch (op->kind) {
        case PS_OP_EMBED:
            embed(rows, op);
            break;
        case PS_OP_PRODUCT:
        case PS_OP_LOGITS:
            multiply(rows, op);
            break;
        case PS_OP_ATTENTION:
            attend(rows, op);
            break;
        case PS_OP_MIXER:
        case PS_OP_EXPERTS:
            break; /* refused at load */
        case PS_OP_SAMPLE:
            ps_gpu_draw(rows->device, rows->plan, rows->memory, rows->memory->description.outputs,
                        rows->n_rows);
            break;
        }
    }
}

void ps_gpu_forward(ps_gpu_device *device, const ps_plan *plan, const ps_gpu_memory *memory,
                    const ps_gpu_step_shape *shape)
{
    const ps_op *end = plan->ops + plan->n_ops, *logits = end - 2;
    const int32_t n_generated = shape->n_generated_rows;
    const pass generated = {device, plan, memory, shape, PS_ROWS_GENERATED, 0, n_generated};
    const pass prompt = {
        device, plan, memory, shape, PS_ROWS_PROMPT, n_generated, shape->n_prompt_rows};
    /* Outputs of both kinds share the head, which sums as it does for generated rows. */
    const pass outputs = {device, plan, memory, shape, PS_ROWS_GENERATED, 0, shape->n_outputs};
    if (!shape->sample_only) {
        run_ops(&generated, plan->ops, logits);
        run_ops(&prompt, plan->ops, logits);
    }
    run_ops(&outputs, shape->sample_only ? logits + 1 : logits, end);
}

static bool has_usable_types(const ps_op *op, const ps_gpu_memory *memory)
{
    const bool reads_half = op->input != PS_NONE && memory->buffers[op->input].is_half;
    const bool writes_half = op->output != PS_NONE && memory->buffers[op->output].is_half;
    if (op->kind == PS_OP_PRODUCT)
        return reads_half == (op->product.norm.kind == PS_NORM_NONE) &&
               !(writes_half && op->product.accumulate);
    return !reads_half && writes_half == (op->kind == PS_OP_ATTENTION);
}

ps_status ps_gpu_check_plan(const ps_plan *plan, const ps_gpu_memory *memory, ps_error *error)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (!has_usable_types(op, memory) || op->kind == PS_OP_MIXER || op->kind == PS_OP_EXPERTS)
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                           "the GPU has no %s op for this model's use of buffers", op->role);
        if ((op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS) &&
            op->product.norm.kind != PS_NORM_NONE &&
            plan->buffers[op->input].width > PS_GPU_MAX_NORM_WIDTH)
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                           "the model's width is %d, and the GPU takes at most %d",
                           plan->buffers[op->input].width, PS_GPU_MAX_NORM_WIDTH);
    }
    return PS_OK;
}
