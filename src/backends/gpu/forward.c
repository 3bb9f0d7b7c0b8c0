#include "backends/gpu/forward.h"

/* The rows of one kind. Each kind has its own arithmetic, and so its own walk over the layers. */
typedef struct {
    ps_gpu_device *device;
    const ps_plan *plan;
    const ps_gpu_memory *memory;
    ps_row_kind kind;
    ps_gpu_rows_shape shape;
    int32_t first_row, first_span;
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
                         vector_of(rows, norm->bias), norm->n_groups};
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
                              .gain = op->embed.gain,
                              .output = buffer_of(rows, op->output)};
    ps_gpu_embed(rows->device, &args, rows->shape.n_rows);
    if (op->embed.position_table != PS_NONE) {
        args.table = memory->matrices[op->embed.position_table];
        args.add_position = true;
        ps_gpu_embed(rows->device, &args, rows->shape.n_rows);
    }
}

static void multiply(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const bool is_logits = op->kind == PS_OP_LOGITS;
    const ps_gpu_product_args args = {
        .matrix = memory->matrices[op->product.weight],
        .kind = rows->kind,
        .n_rows = rows->shape.n_rows,
        .input = buffer_of(rows, op->input),
        .input_rows = is_logits ? memory->description.output_rows : NULL,
        .norm = norm_of(rows, &op->product.norm),
        .bias = vector_of(rows, op->product.bias),
        .gain = op->product.gain,
        .activation = op->product.activation,
        .accumulate = op->product.accumulate,
        .output = is_logits ? memory->logits : buffer_of(rows, op->output),
        .output_column = op->product.output_column,
        .normed = memory->normed,
        .partials = memory->partials,
    };
    ps_gpu_product(rows->device, &args, stages);
}

static void attend(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_attention_op *attention = &op->attention;
    const bool is_one_launch =
        rows->kind == PS_ROWS_GENERATED && stages == (PS_STAGE_TURN | PS_STAGE_ATTEND);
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
        .n_rows = rows->shape.n_rows,
        .input = buffer_of(rows, op->input),
        .output = buffer_of(rows, op->output),
        .output_for_narrow = ps_gpu_is_narrow(rows->kind, rows->shape.n_rows),
        .cache = memory->of_ops[op - rows->plan->ops].cache,
        .page_table = memory->page_table,
        .page_table_pitch = memory->page_table_pitch,
        .max_splits = memory->max_splits,
        .split_results = memory->split_results,
        .arrivals = memory->arrivals,
        .spans = memory->description.spans + rows->first_span,
        .n_spans = rows->shape.n_spans,
        .longest_span = rows->shape.longest_span,
        .queries = is_one_launch ? NULL : memory->queries,
    };
    if (stages & PS_STAGE_TURN && !is_one_launch)
        ps_gpu_turn_heads(rows->device, &args);
    if (stages & PS_STAGE_ATTEND)
        (rows->kind == PS_ROWS_GENERATED ? ps_gpu_attend_generated
                                         : ps_gpu_attend_prompt)(rows->device, &args);
}

static void mix(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_mixer_op *mixer = &op->mixer;
    const ps_gpu_mixer_args args = {
        .shape = ps_gpu_mixer_shape_of(mixer),
        .taps = vector_of(rows, mixer->taps),
        .conv_bias = vector_of(rows, mixer->conv_bias),
        .step_bias = vector_of(rows, mixer->step_bias),
        .rate = vector_of(rows, mixer->rate),
        .skip = vector_of(rows, mixer->skip),
        .spans = memory->description.spans + rows->first_span,
        .n_spans = rows->shape.n_spans,
        .longest_span = rows->shape.longest_span,
        .n_rows = rows->shape.n_rows,
        .input = buffer_of(rows, op->input),
        .output = buffer_of(rows, op->output),
        .states = memory->of_ops[op - rows->plan->ops].states,
        .state_stride = memory->state_floats,
        .convolved = memory->convolved,
    };
    ps_gpu_mix(rows->device, &args, stages);
}

static ps_gpu_product_args expert_product(const pass *rows, const ps_expert_rule *rule,
                                          int32_t first_weight)
{
    const ps_gpu_matrix *first = &rows->memory->matrices[first_weight];
    return (ps_gpu_product_args){
        .matrix = *first,
        .expert_stride = ps_rule_experts(rule) > 1 ? first[1].codes - first[0].codes : 0,
        .kind = rows->kind,
        .n_rows = rows->shape.n_rows,
        .gain = 1,
    };
}

static void run_experts(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_experts_op *experts = &op->experts;
    ps_gpu_experts_args args = {
        .up = expert_product(rows, &experts->rule, experts->up),
        .down = expert_product(rows, &experts->rule, experts->down),
        .rule = experts->rule,
        .logits = buffer_of(rows, experts->logits),
        .score_bias = vector_of(rows, experts->score_bias),
        .rows = memory->description.rows + rows->first_row,
        .times_chosen = memory->of_ops[op - rows->plan->ops].times_chosen,
        .picks = memory->picks,
        .gathered = memory->gathered,
        .expert_rows = memory->expert_rows,
        .groups = memory->groups,
    };
    args.up.input = buffer_of(rows, op->input);
    args.up.norm = norm_of(rows, &experts->norm);
    args.up.activation = experts->activation;
    args.up.output = args.down.input = (ps_gpu_buffer){
        memory->expert_hidden, args.down.matrix.column_tiles * PS_GPU_TILE_COLUMNS, true};
    args.down.output = (ps_gpu_buffer){memory->expert_results, args.up.input.pitch, false};
    ps_gpu_experts(rows->device, &args, stages);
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

static void run_action(const pass *rows, const ps_action *action)
{
    const ps_op *op = action->op;
    if (rows->shape.n_rows == 0)
        return;
    if (rows->device->census)
        rows->device->census->current = *action;
    switch (op->kind) {
    case PS_OP_EMBED:
        embed(rows, op);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        multiply(rows, op, action->stages);
        break;
    case PS_OP_ATTENTION:
        attend(rows, op, action->stages);
        break;
    case PS_OP_MIXER:
        mix(rows, op, action->stages);
        break;
    case PS_OP_EXPERTS:
        run_experts(rows, op, action->stages);
        break;
    case PS_OP_LATENT:
    case PS_OP_INDEXER:
    case PS_OP_KEEP:
    case PS_OP_RECALL:
        break;
    case PS_OP_SAMPLE:
        ps_gpu_draw(rows->device, rows->plan, rows->memory, rows->memory->description.outputs,
                    rows->shape.n_rows);
        break;
    }
}

static void run_actions(const pass *rows, const ps_action *begin, const ps_action *end)
{
    for (const ps_action *action = begin; action < end; action++)
        run_action(rows, action);
}

void ps_gpu_forward(ps_gpu_device *device, const ps_plan *plan, const ps_actions *actions,
                    const ps_gpu_memory *memory, const ps_gpu_step_shape *shape)
{
    const ps_action *first = actions->actions, *end = first + actions->n_actions, *head = first;
    while (head->op->kind != PS_OP_LOGITS)
        head++;
    const pass generated = {device, plan, memory, PS_ROWS_GENERATED, shape->generated, 0, 0};
    const pass prompt = {device,
                         plan,
                         memory,
                         PS_ROWS_PROMPT,
                         shape->prompt,
                         shape->generated.n_rows,
                         shape->generated.n_spans};
    /* Outputs of both kinds share the head, which sums as it does for generated rows. */
    const pass outputs = {device, plan, memory, PS_ROWS_GENERATED,
                          .shape.n_rows = shape->n_outputs};
    if (!shape->sample_only) {
        run_actions(&generated, first, head);
        run_actions(&prompt, first, head);
    }
    run_actions(&outputs, shape->sample_only ? end - 1 : head, end);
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
        if (!has_usable_types(op, memory))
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
