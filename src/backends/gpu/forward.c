#include "backends/gpu/forward.h"

#include "backends/gpu/pass.h"

static void embed(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    ps_gpu_embed_args args = {.table = memory->matrices[op->embed.table],
                              .rows = rows->step.rows,
                              .histories = memory->histories,
                              .history_pitch = memory->history_pitch,
                              .row_lag = ps_plan_row_lag(rows->plan, rows->flags->drafts),
                              .first_token = op->embed.first_token,
                              .gain = op->embed.gain,
                              .segments = vector_of(rows, op->embed.segments),
                              .output = buffer_of(rows, op->output)};
    /* Kernels read the description before they wait, and ps_gpu_place_spans may be writing it. */
    const bool overlaps = rows->device->dependent_launch;
    rows->device->dependent_launch = false;
    ps_gpu_embed(rows->device, &args, rows->shape.n_rows);
    rows->device->dependent_launch = overlaps;
    if (op->embed.position_table != PS_NONE) {
        args.table = memory->matrices[op->embed.position_table];
        args.add_position = true;
        args.first_token = 0;
        args.segments = NULL; /* they are added once */
        ps_gpu_embed(rows->device, &args, rows->shape.n_rows);
    }
}

/* Whether it is a product that needs a float16 copy of its input. */
static bool reads_rounded(const ps_gpu_memory *memory, const ps_op *op)
{
    return op->kind == PS_OP_PRODUCT && op->product.norm.kind == PS_NORM_NONE &&
           !memory->buffers[op->input].is_half;
}

/* A norm op saves such a product a launch. It is never a plan's last op. */
static bool leaves_rounded(const ps_gpu_memory *memory, const ps_op *op)
{
    return op->kind == PS_OP_NORM && reads_rounded(memory, op + 1) && op[1].input == op->output;
}

/* For ps_gpu_norm_rows, as yet with nowhere to write. */
static ps_gpu_product_args norm_of_input(const pass *rows, const ps_op *op, const ps_norm *norm)
{
    return (ps_gpu_product_args){.matrix = {.n_inputs = rows->plan->buffers[op->input].width},
                                 .kind = rows->kind,
                                 .n_rows = rows->shape.n_rows,
                                 .input = buffer_of(rows, op->input),
                                 .norm = norm_of(rows, norm)};
}

static void normalise(const pass *rows, const ps_op *op)
{
    ps_gpu_product_args args = norm_of_input(rows, op, &op->norm.norm);
    args.accumulate = op->norm.accumulate;
    args.output = buffer_of(rows, op->output);
    args.normed = leaves_rounded(rows->memory, op) ? rows->memory->normed : NULL;
    ps_gpu_norm_rows(rows->device, &args);
}

static ps_gpu_buffer rounded_input(const pass *rows, const ps_op *op)
{
    ps_gpu_product_args args = norm_of_input(rows, op, &op->product.norm);
    args.normed = rows->memory->normed;
    if (rows->rounded != op->input)
        ps_gpu_norm_rows(rows->device, &args);
    return (ps_gpu_buffer){args.normed, args.input.pitch, true};
}

static void gate(const pass *rows, const ps_op *op)
{
    const ps_gpu_gate_args args = {op->gate, rows->plan->buffers[op->output].width,
                                   buffer_of(rows, op->input), buffer_of(rows, op->output),
                                   ps_gpu_is_narrow(rows->kind, rows->shape.n_rows)};
    ps_gpu_gate(rows->device, &args, rows->shape.n_rows);
}

/* Nothing reads its input after it, so that is normed in place. */
static void pool(const pass *rows, const ps_op *op)
{
    ps_gpu_product_args norm = norm_of_input(rows, op, &op->pool.norm);
    norm.output = norm.input;
    if (norm.norm.kind != PS_NORM_NONE)
        ps_gpu_norm_rows(rows->device, &norm);
    const ps_gpu_pool_args args = {op->pool.pooling, rows->step.spans, norm.matrix.n_inputs,
                                   norm.output, rows->memory->pooled};
    ps_gpu_pool(rows->device, &args, rows->shape.n_spans);
}

/* The matrix of the product after the next. The next one's blocks load their own as they wait. */
static ps_gpu_region weights_ahead(const pass *rows, const ps_op *op)
{
    const ps_plan *plan = rows->plan;
    for (int32_t n_products = 0; n_products < 2;) {
        op = plan->ops + (op + 1 - plan->ops) % plan->n_ops;
        n_products += op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS;
    }
    const ps_gpu_matrix *matrix = &rows->memory->matrices[op->product.weight];
    const float *end = matrix->factors + matrix->row_tiles * PS_GPU_TILE_ROWS;
    return (ps_gpu_region){matrix->codes, (const char *)end - matrix->codes};
}

/* One of another format doesn't count, since it may have a different kernel. */
static bool follows_product(const pass *rows, const ps_op *op)
{
    if (op == rows->plan->ops || op[-1].kind != PS_OP_PRODUCT || reads_rounded(rows->memory, op))
        return false;
    const ps_gpu_matrix *own = &rows->memory->matrices[op->product.weight];
    const ps_gpu_matrix *last = &rows->memory->matrices[op[-1].product.weight];
    return own->bits == last->bits && own->levels == last->levels &&
           own->records == last->records && own->record_shift == last->record_shift;
}

static void multiply(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const bool is_logits = op->kind == PS_OP_LOGITS;
    ps_gpu_product_args args = {
        .matrix = memory->matrices[op->product.weight],
        .kind = rows->kind,
        .n_rows = rows->shape.n_rows,
        .input = reads_rounded(memory, op) ? rounded_input(rows, op) : buffer_of(rows, op->input),
        .input_rows = is_logits ? rows->step.output_rows : NULL,
        .norm = norm_of(rows, &op->product.norm),
        .bias = vector_of(rows, op->product.bias),
        .gain = op->product.gain,
        .activation = op->product.activation,
        .limit = op->product.limit,
        .accumulate = op->product.accumulate,
        .output = is_logits ? memory->logits : buffer_of(rows, op->output),
        .output_column = op->product.output_column,
        .normed = memory->normed,
        .partials = memory->partials,
        .ahead = weights_ahead(rows, op),
        .follows_product = follows_product(rows, op),
    };
    if (rows->kind == PS_ROWS_PROMPT)
        ps_gpu_copies_multiply(rows->device, &rows->model->copies, (int32_t)(op - rows->plan->ops),
                               &args, stages);
    else if (is_logits || !ps_gpu_pass_route(rows, op, &args, stages))
        ps_gpu_product(rows->device, &args, stages);
}

static void attend(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_attention_op *attention = &op->attention;
    const bool is_one_launch =
        rows->kind == PS_ROWS_GENERATED && stages == (PS_STAGE_TURN | PS_STAGE_ATTEND);
    const bool has_window_pages = ps_op_has_window_pages(op, &rows->model->limits);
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
        .key_type = attention->key_type,
        .value_type = attention->value_type,
        .sinks = vector_of(rows, attention->sinks),
        .bidirectional = attention->bidirectional,
        .rows = rows->step.rows,
        .n_rows = rows->shape.n_rows,
        .input = buffer_of(rows, op->input),
        .output = buffer_of(rows, op->output),
        .output_for_narrow = ps_gpu_is_narrow(rows->kind, rows->shape.n_rows),
        .cache = memory->of_ops[op - rows->plan->ops].cache,
        .page_table = has_window_pages ? memory->window_page_table : memory->page_table,
        .page_table_pitch = memory->page_table_pitch,
        .max_splits = memory->max_splits,
        .split_results = memory->split_results,
        .n_tasks_drawn = memory->n_tasks_drawn,
        .spans = rows->step.spans,
        .n_spans = rows->shape.n_spans,
        .longest_span = rows->shape.longest_span,
        .queries = is_one_launch ? NULL : memory->queries,
    };
    if (stages & PS_STAGE_TURN && !is_one_launch)
        (rows->kind == PS_ROWS_GENERATED ? ps_gpu_turn_heads
                                         : ps_gpu_turn_prompt_heads)(rows->device, &args);
    if (stages & PS_STAGE_ATTEND)
        (rows->kind == PS_ROWS_GENERATED ? ps_gpu_attend_generated
                                         : ps_gpu_attend_prompt)(rows->device, &args);
}

static ps_gpu_rope rope_of(const pass *rows, ps_rope rope)
{
    return (ps_gpu_rope){vector_of(rows, rope.frequencies),
                         rows->plan->vectors[rope.frequencies].size, rope.gain, rope.adjacent};
}

static int32_t *row_choices(const pass *rows)
{
    return rows->memory->row_choices + (size_t)rows->first_row * rows->memory->choice_pitch;
}

static void attend_latents(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_latent_op *latent = &op->latent;
    const bool reuses = rows->flags->reuses_choices;
    const int32_t *choices = reuses ? memory->slot_choices : row_choices(rows);
    const ps_gpu_latent_args args = {
        .op = *latent,
        .latent_norm = norm_of(rows, &latent->latent_norm),
        .rope = rope_of(rows, latent->rope),
        .keys = memory->matrices[latent->keys],
        .values = memory->matrices[latent->values],
        .key_stride = stride_of(&memory->matrices[latent->keys], latent->n_heads),
        .value_stride = stride_of(&memory->matrices[latent->values], latent->n_heads),
        .rows = rows->step.rows,
        .n_rows = rows->shape.n_rows,
        .kind = rows->kind,
        .input = buffer_of(rows, op->input),
        .latents = buffer_of(rows, latent->latents),
        .output = buffer_of(rows, op->output),
        .cache = memory->of_ops[op - rows->plan->ops].cache,
        .page_table = memory->page_table,
        .page_table_pitch = memory->page_table_pitch,
        .choices = latent->top_k ? choices : NULL,
        .choice_pitch = memory->choice_pitch,
        .choices_by_slot = reuses,
        .head_inputs = memory->head_inputs,
        .queries = memory->latent_queries,
        .max_splits = memory->max_latent_splits,
        .split_means = memory->split_means,
        .split_weights = memory->split_weights,
    };
    ps_gpu_attend_latents(rows->device, &args, stages);
}

static void choose_positions(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const int32_t native_rows = rows->model->indexer_native_rows;
    const bool may_flatten =
        rows->kind == PS_ROWS_GENERATED && native_rows > 0 && native_rows < PS_SHORT_SPAN_ROWS;
    const ps_gpu_indexer_args args = {
        .op = op->indexer,
        .key_norm = norm_of(rows, &op->indexer.key_norm),
        .rope = rope_of(rows, op->indexer.rope),
        .rows = rows->step.rows,
        .spans = rows->step.spans,
        .n_rows = rows->shape.n_rows,
        .longest_span = rows->shape.longest_span,
        .native_rows = may_flatten ? native_rows : INT32_MAX,
        .input = buffer_of(rows, op->input),
        .keys = buffer_of(rows, op->indexer.keys),
        .cache = (char *)memory->of_ops[op - rows->plan->ops].cache,
        .page_table = memory->page_table,
        .page_table_pitch = memory->page_table_pitch,
        .choices = row_choices(rows),
        .choice_pitch = memory->choice_pitch,
        .queries = memory->index_queries,
        .weights = memory->index_weights,
        .scores = memory->index_scores,
    };
    ps_gpu_index(rows->device, &args, stages);
}

static void keep_or_recall(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    ps_gpu_kept_args args = {.rows = rows->step.rows,
                             .spans = rows->step.spans,
                             .width = ps_plan_kept_width(rows->plan),
                             .of_drafter = rows->flags->drafts,
                             .by_row = memory->kept_by_row,
                             .by_slot = memory->kept_by_slot,
                             .slot_choices = memory->slot_choices,
                             .choice_pitch = memory->choice_pitch};
    if (op->kind == PS_OP_RECALL) {
        args.buffer = buffer_of(rows, op->output);
        args.column = op->recall.output_column;
        ps_gpu_recall(rows->device, &args, rows->shape.n_rows);
        return;
    }
    args.buffer = buffer_of(rows, op->input);
    args.norm = norm_of(rows, &op->keep.norm);
    args.by_row += (size_t)rows->first_row * args.width;
    if (rows->flags->drafts && !rows->flags->reuses_choices)
        args.row_choices = row_choices(rows);
    ps_gpu_keep(rows->device, &args, rows->shape.n_rows);
}

static void mix(const pass *rows, const ps_op *op, unsigned stages)
{
    const ps_gpu_memory *memory = rows->memory;
    const ps_mixer_op *mixer = &op->mixer;
    const bool is_delta = mixer->kind == PS_MIXER_DELTA;
    const ps_gpu_mixer_args args = {
        .shape = ps_gpu_mixer_shape_of(mixer),
        .taps = vector_of(rows, mixer->taps),
        .conv_bias = vector_of(rows, mixer->conv_bias),
        .step_bias = vector_of(rows, mixer->step_bias),
        .rate = vector_of(rows, mixer->rate),
        .skip = is_delta ? NULL : vector_of(rows, mixer->skip),
        .head_norm = norm_of(rows, &mixer->head_norm),
        .spans = rows->step.spans,
        .n_spans = rows->shape.n_spans,
        .longest_span = rows->shape.longest_span,
        .n_rows = rows->shape.n_rows,
        .input = buffer_of(rows, op->input),
        .output = buffer_of(rows, op->output),
        .output_for_narrow = ps_gpu_is_narrow(rows->kind, rows->shape.n_rows),
        .scanned = is_delta ? memory->scanned : buffer_of(rows, op->output),
        .states = memory->of_ops[op - rows->plan->ops].states,
        .state_stride = memory->state_floats,
        .convolved = memory->convolved,
    };
    (rows->kind == PS_ROWS_PROMPT ? ps_gpu_mix_prompt : ps_gpu_mix)(rows->device, &args, stages);
}

static bool gathers_logits(const ps_op *op)
{
    return op->kind == PS_OP_EXCHANGE && op->exchange.kind == PS_EXCHANGE_LOGITS;
}

static void exchange(const pass *rows, const ps_op *op)
{
    const ps_gpu_memory *memory = rows->memory;
    const bool is_norm = op->exchange.kind == PS_EXCHANGE_NORM;
    const ps_gpu_exchange_args args = {
        .op = op->exchange,
        .norm_weight = is_norm ? vector_of(rows, op->exchange.norm.weight) : NULL,
        .vocab_size = rows->plan->vocab_size,
        .n_rows = rows->shape.n_rows,
        .input = gathers_logits(op) ? memory->logits : buffer_of(rows, op->input),
        .output = gathers_logits(op) ? memory->logits : buffer_of(rows, op->output),
    };
    ps_gpu_exchange(&rows->model->links, &args);
}

void ps_gpu_draw(ps_gpu_model *model, ps_gpu_output *outputs, int32_t n_outputs, bool of_drafter)
{
    const ps_gpu_memory *memory = &model->memory;
    const ps_gpu_sample_args args = {.logits = memory->logits,
                                     .vocab_size = model->plan->vocab_size,
                                     .outputs = outputs,
                                     .adjusted = memory->adjusted,
                                     .summaries = memory->summaries,
                                     .passes = memory->passes,
                                     .drawn = memory->drawn};
    ps_gpu_sample(&model->device, &args, n_outputs);
    const ps_gpu_draft_args drafts = {
        {.outputs = outputs}, memory->drawn, memory->n_rejected, n_outputs};
    if (model->limits.max_drafts > 0 && !of_drafter && n_outputs > 1)
        ps_gpu_accept_drafts(&model->device, &drafts);
}

static void run_op(const pass *rows, const ps_op *op, unsigned stages)
{
    switch (op->kind) {
    case PS_OP_EMBED:
        embed(rows, op);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        multiply(rows, op, stages);
        break;
    case PS_OP_ATTENTION:
        attend(rows, op, stages);
        break;
    case PS_OP_LATENT:
        attend_latents(rows, op, stages);
        break;
    case PS_OP_INDEXER:
        choose_positions(rows, op, stages);
        break;
    case PS_OP_MIXER:
        mix(rows, op, stages);
        break;
    case PS_OP_EXPERTS:
        ps_gpu_pass_experts(rows, op, stages);
        break;
    case PS_OP_NORM:
        normalise(rows, op);
        break;
    case PS_OP_GATE:
        gate(rows, op);
        break;
    case PS_OP_POOL:
        pool(rows, op);
        break;
    case PS_OP_EXCHANGE:
        exchange(rows, op);
        break;
    case PS_OP_KEEP:
    case PS_OP_RECALL:
        keep_or_recall(rows, op);
        break;
    case PS_OP_SAMPLE:
        ps_gpu_draw(rows->model, rows->step.outputs, rows->shape.n_rows, rows->flags->drafts);
        break;
    }
}

static void run_on_host(const pass *rows, const ps_stretch *stretch)
{
    const ps_gpu_offload *offload = &rows->model->offload;
    const size_t n_rows = rows->shape.n_rows;
    ps_host_rows buffers[PS_STRETCH_BUFFERS] = {0};
    float *values = offload->rows;
    for (int32_t i = 0; i < stretch->n_buffers; i++) {
        const ps_gpu_buffer buffer = buffer_of(rows, stretch->buffers[i]);
        ps_gpu_download(rows->device, values, buffer.data, n_rows * buffer.pitch * sizeof(float));
        buffers[i] = (ps_host_rows){values, buffer.pitch};
        values += n_rows * buffer.pitch;
    }
    if (rows->device->failure.code != PS_OK)
        return;
    ps_step own = {.spans = offload->step->spans, .n_spans = rows->shape.n_spans};
    if (rows->kind == PS_ROWS_PROMPT)
        own.spans += offload->step->n_spans - own.n_spans;
    offload->host->ops->run_stretch(offload->host, &own, stretch, buffers);
    ps_gpu_upload(rows->device, buffer_of(rows, stretch->buffers[0]).data, buffers[0].values,
                  n_rows * buffers[0].pitch * sizeof(float));
}

static int32_t stretches_to_run(const pass *rows)
{
    const ps_split *split = rows->model->offload.split;
    const ps_step *flags = rows->flags;
    const bool runs_target = !flags->drafts && !flags->sample_only && !flags->scores_only;
    return split && runs_target && !rows->device->census ? split->n_stretches : 0;
}

/* Runs the layers, or else the head and the sampler. */
static void run_pass(pass *rows, bool has_outputs, bool of_outputs)
{
    const ps_actions *actions = &rows->model->actions;
    const ps_split *split = rows->model->offload.split;
    const int32_t n_stretches = of_outputs ? 0 : stretches_to_run(rows);
    rows->rounded = PS_NONE;
    for (int32_t i = 0, stretch = 0; i < actions->n_actions && rows->shape.n_rows > 0; i++) {
        const ps_action *action = &actions->actions[i];
        const ps_op *op = action->op;
        if (stretch < n_stretches &&
            op == rows->plan->ops + split->stretches[stretch].next_device_op) {
            run_on_host(rows, &split->stretches[stretch++]);
            rows->rounded = PS_NONE;
        }
        const unsigned stages =
            ps_step_stages(rows->plan, rows->flags, has_outputs, op, action->stages);
        const bool is_of_outputs =
            op->kind == PS_OP_LOGITS || gathers_logits(op) || op->kind == PS_OP_SAMPLE;
        if (!stages || of_outputs != is_of_outputs)
            continue;
        if (rows->device->census)
            rows->device->census->current = *action;
        rows->action = action;
        run_op(rows, op, stages);
        rows->rounded = leaves_rounded(rows->memory, op)  ? op->output
                        : reads_rounded(rows->memory, op) ? op->input
                                                          : PS_NONE;
    }
}

void ps_gpu_forward(ps_gpu_model *model, const ps_gpu_step_shape *shape)
{
    const bool has_outputs = shape->n_outputs > 0;
    pass generated = {
        .device = &model->device,
        .plan = model->plan,
        .memory = &model->memory,
        .model = model,
        .flags = &shape->flags,
        .step = ps_gpu_description_at(model->memory.description, ps_gpu_shape_counts(shape)),
        .kind = PS_ROWS_GENERATED,
        .shape = shape->generated,
    };
    run_pass(&generated, has_outputs, false);

    pass prompt = generated;
    prompt.kind = PS_ROWS_PROMPT;
    prompt.shape = shape->prompt;
    prompt.first_row = shape->generated.n_rows;
    prompt.step.rows += shape->generated.n_rows;
    prompt.step.spans += shape->generated.n_spans;
    run_pass(&prompt, has_outputs, false);

    /* Outputs of both kinds share the head, which sums as it does for generated rows. */
    pass outputs = generated;
    outputs.shape = (ps_gpu_rows_shape){.n_rows = shape->n_outputs};
    run_pass(&outputs, has_outputs, true);
}
