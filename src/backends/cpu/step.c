/* Running a step: its rows, the walk over its actions, and the ops of a dense model. */
#include "backends/cpu/step.h"

#include <math.h>
#include <string.h>

#include "backends/sampler.h"

enum {
    /* A band of rows stays in the second-level cache while every tile passes over it. Each band
     * reads the weights from memory again, hence the minimum. */
    BAND_BYTES = 384 << 10,
    MIN_BAND_ROWS = 32,
    /* Cores with AMX have 2 MB there, and need more rows to make up for unpacking a tile. */
    AMX_BAND_BYTES = 1 << 20,
    MAX_AMX_BAND_ROWS = 128,
};

static int32_t *drawn_of(const ps_cpu_memory *memory, const ps_span *span)
{
    return memory->drawn + span->slot * PS_DRAWN_POSITIONS;
}

static bool pools_by(const ps_plan *plan, ps_pooling pooling)
{
    return ps_plan_pool(plan) && ps_plan_pool(plan)->pool.pooling == pooling;
}

static void list_rows(ps_cpu_step *state)
{
    const ps_cpu_memory *memory = &state->cpu->memory;
    const int32_t lag = ps_plan_row_lag(state->cpu->plan, state->step->drafts);
    const bool wants_first = pools_by(state->cpu->plan, PS_POOLING_FIRST);
    for (int32_t i = 0; i < state->step->n_spans; i++) {
        const ps_span *span = &state->step->spans[i];
        memory->span_rows[i] = state->n_rows;
        for (int32_t j = 0; j < span->n_rows; j++) {
            const int32_t position = span->first_position + j;
            const int32_t token =
                ps_sample_token(span->tokens[j], position, drawn_of(memory, span));
            if (j >= span->n_rows - span->n_outputs) {
                memory->output_spans[state->n_outputs] = i;
                memory->output_rows[state->n_outputs++] = state->n_rows - (wants_first ? j : 0);
            }
            memory->rows[state->n_rows++] = (ps_cpu_row){token, position - lag, j, span};
        }
    }
}

/* Points the memory's `inputs` and `outputs` at the op's rows. */
static void select_rows(ps_cpu_step *state, bool outputs_only)
{
    const ps_cpu *cpu = state->cpu;
    state->n_selected = outputs_only ? state->n_outputs : state->n_rows;
    for (int32_t i = 0; i < state->n_selected; i++) {
        const int32_t row = cpu->memory.selected[i] = outputs_only ? cpu->memory.output_rows[i] : i;
        cpu->memory.inputs[i] = ps_cpu_buffer_row(cpu, state->op->input, row);
        if (state->op->kind == PS_OP_LOGITS)
            cpu->memory.outputs[i] = cpu->memory.results + (size_t)i * cpu->plan->vocab_size;
        else if (state->op->output != PS_NONE)
            cpu->memory.outputs[i] = ps_cpu_buffer_row(cpu, state->op->output, row);
    }
}

/* A run's rows share their cache lines, so threads share out its columns rather than its rows. */
static void prepare_task(void *context, int32_t task, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu_product *product = &state->product;
    const int32_t columns = product->matrix->columns, n_units = PS_CEIL_DIV(columns, PS_CPU_SLICE);
    const int32_t slice = task % state->n_slices, run = task / state->n_slices * PS_CPU_MAX_RUN;
    const int32_t first = n_units * slice / state->n_slices * PS_CPU_SLICE;
    const int32_t end = PS_MIN(n_units * (slice + 1) / state->n_slices * PS_CPU_SLICE, columns);
    for (int32_t row = run; row < PS_MIN(run + PS_CPU_MAX_RUN, product->n_rows); row++)
        state->cpu->kernels->prepare_slice(product, row, first, end,
                                           ps_cpu_thread_scratch(state->cpu, thread));
}

static void prepare_inputs(ps_cpu_step *state)
{
    const int32_t n_threads = state->cpu->n_threads, n_rows = state->product.n_rows;
    const int32_t n_runs = PS_CEIL_DIV(n_rows, PS_CPU_MAX_RUN);
    const int32_t most = PS_CEIL_DIV(state->product.matrix->columns, PS_CPU_SLICE);
    state->n_slices = n_rows == 1 ? 1 : PS_MIN(PS_MAX(n_threads / n_runs, 1), most);
    ps_pool_run(state->cpu->pool, prepare_task, state, n_runs * state->n_slices);
}

static void multiply_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const int32_t n_tiles = state->product.matrix->n_tiles;
    const int32_t first_row = task / n_tiles * state->band_rows;
    state->cpu->kernels->multiply(&state->product, task % n_tiles, first_row,
                                  PS_MIN(first_row + state->band_rows, state->product.n_rows));
}

/* That which follows the running product, in this step or the next. */
static const ps_cpu_matrix *next_matrix(const ps_cpu_step *state)
{
    const ps_plan *plan = state->cpu->plan;
    const ps_op *op = state->op;
    do
        op = op + 1 < plan->ops + plan->n_ops ? op + 1 : plan->ops;
    while (!ps_cpu_is_product(op));
    return &state->cpu->memory.matrices[op->product.weight];
}

static int32_t band_rows(const ps_cpu_product *product)
{
    const ps_cpu_input_type type = product->input_type;
    const size_t row_bytes = ps_cpu_input_row_bytes(type, product->matrix->columns);
    const int32_t rows_that_fit = type == PS_CPU_BF16
                                      ? PS_MIN(AMX_BAND_BYTES / row_bytes, MAX_AMX_BAND_ROWS)
                                      : BAND_BYTES / row_bytes;
    const int32_t n_bands = PS_CEIL_DIV(product->n_rows, PS_MAX(rows_that_fit, MIN_BAND_ROWS));
    return PS_ROUND_UP(PS_CEIL_DIV(product->n_rows, n_bands), ps_cpu_longest_run(type));
}

static void run_product(ps_cpu_step *state, unsigned stages)
{
    const ps_cpu *cpu = state->cpu;
    const ps_cpu_matrix *matrix = &cpu->memory.matrices[state->op->product.weight];
    const ps_cpu_input_type type = ps_cpu_product_input_type(cpu->kernels, cpu->plan, state->op);
    const int32_t n_rows = state->n_selected;
    if (!n_rows)
        return;
    state->product = (ps_cpu_product){
        .plan = cpu->plan,
        .op = &state->op->product,
        .matrix = matrix,
        .input_type = type,
        .n_rows = n_rows,
        .inputs = cpu->memory.inputs,
        .outputs = cpu->memory.outputs,
        .prepared = cpu->memory.prepared,
    };
    state->band_rows = band_rows(&state->product);
    if (stages & PS_STAGE_NORM || state->op->product.norm.kind == PS_NORM_NONE)
        prepare_inputs(state);
    if (!(stages & PS_STAGE_MULTIPLY))
        return;
    ps_cpu_ahead_expect(cpu->ahead, next_matrix(state));
    ps_pool_run(cpu->pool, multiply_task, state,
                PS_CEIL_DIV(n_rows, state->band_rows) * matrix->n_tiles);
}

static void turns_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_vector *frequencies = &state->cpu->plan->vectors[state->turns.frequencies];
    const float position = (float)state->cpu->memory.rows[row].position;
    float *cosines = state->cpu->memory.turns + (size_t)row * 2 * frequencies->size;
    for (int32_t i = 0; i < frequencies->size; i++) {
        const float angle = position * frequencies->values[i];
        cosines[i] = cosf(angle) * state->turns.gain;
        cosines[frequencies->size + i] = sinf(angle) * state->turns.gain;
    }
}

void ps_cpu_update_turns(ps_cpu_step *state, ps_rope rope)
{
    const ps_rope held = state->turns;
    if (rope.frequencies == PS_NONE ||
        (held.frequencies == rope.frequencies && held.gain == rope.gain))
        return;
    state->turns = rope;
    ps_pool_run(state->cpu->pool, turns_task, state, state->n_rows);
}

/* Both jobs go head by head, so that a thread mostly reads what it stored itself. */
static void store_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    state->cpu->kernels->store(&state->attention, task % state->n_rows, task / state->n_rows);
}

static void attend_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    ps_cpu_queries queries = state->cpu->memory.queries[task % state->n_query_tasks];
    queries.kv_head = task / state->n_query_tasks;
    state->cpu->kernels->attend(&state->attention, queries);
}

int32_t ps_cpu_queries_per_task(const ps_cpu_step *state, int32_t n_heads)
{
    int32_t most = PS_CPU_MAX_QUERIES;
    while (most > 1 && state->n_rows * n_heads < most * state->cpu->n_threads)
        most /= 2;
    return most;
}

/* Cuts each span's queries into tasks. */
static void list_queries(ps_cpu_step *state, const ps_attention_op *op)
{
    const int32_t group = op->n_heads / op->n_kv_heads;
    const int32_t most = ps_cpu_queries_per_task(state, op->n_heads);
    state->n_query_tasks = 0;
    for (int32_t i = 0, end = 0; i < state->step->n_spans; i++) {
        int32_t first = end;
        for (end += state->step->spans[i].n_rows * group; first < end; first += most)
            state->cpu->memory.queries[state->n_query_tasks++] =
                (ps_cpu_queries){.first = first, .count = PS_MIN(most, end - first)};
    }
}

static void run_attention(ps_cpu_step *state, unsigned stages)
{
    const ps_attention_op *op = &state->op->attention;
    if (stages & PS_STAGE_TURN) {
        ps_cpu_update_turns(state, (ps_rope){op->rope, op->rope_gain, false});
        ps_pool_run(state->cpu->pool, store_task, state, op->n_kv_heads * state->n_rows);
    }
    if (stages & PS_STAGE_ATTEND) {
        list_queries(state, op);
        ps_pool_run(state->cpu->pool, attend_task, state, op->n_kv_heads * state->n_query_tasks);
    }
}

static void sample_task(void *context, int32_t output, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu_memory *memory = &state->cpu->memory;
    const int32_t vocab_size = state->cpu->plan->vocab_size;
    const int32_t index = memory->output_spans[output];
    const ps_span *span = &state->step->spans[index];
    const int32_t row_in_span = memory->output_rows[output] - memory->span_rows[index];
    ps_sample_output(memory->results + (size_t)output * vocab_size, vocab_size, span,
                     row_in_span - (span->n_rows - span->n_outputs), drawn_of(memory, span),
                     ps_cpu_thread_scratch(state->cpu, thread), &memory->sampled[output]);
}

static void run_sample(ps_cpu_step *state)
{
    const ps_cpu_memory *memory = &state->cpu->memory;
    ps_pool_run(state->cpu->pool, sample_task, state, state->n_outputs);
    for (int32_t i = 0, end = 0; i < state->step->n_spans; i++) {
        const ps_span *span = &state->step->spans[i];
        end += span->n_outputs;
        if (span->n_outputs > 0)
            ps_sample_remember(span, &memory->sampled[end - 1], drawn_of(memory, span));
    }
}

/* After this op rows no longer meet, so those without an output are done. */
static const ps_op *last_op_for_all_rows(const ps_plan *plan, bool of_drafter)
{
    const ps_op *op = ps_plan_part(plan, of_drafter).end - 1;
    if (pools_by(plan, PS_POOLING_MEAN))
        return op;
    while (!ps_op_has_pages(op) && op->kind != PS_OP_MIXER && op->kind != PS_OP_EMBED &&
           (op->kind != PS_OP_KEEP || of_drafter))
        op--;
    return op;
}

/* An op's parts of states and of the experts' counts follow those of the ops before it. */
static void pass_over(ps_cpu_step *state, int32_t n_ops)
{
    const ps_op *ops = state->cpu->plan->ops;
    for (const ps_op *op = ops; op < ops + n_ops; op++) {
        if (op->kind == PS_OP_MIXER)
            state->state_offset += ps_cpu_part_floats(state->cpu, &op->mixer);
        else if (op->kind == PS_OP_EXPERTS)
            state->first_count += op->experts.rule.n_experts;
    }
}

static ps_status run_action(ps_cpu_step *state, const ps_action *action, ps_error *error)
{
    const ps_cpu *cpu = state->cpu;
    if (ps_op_has_pages(action->op)) {
        const ps_cpu_page_part *part = &cpu->memory.parts[action->op - cpu->plan->ops];
        state->attention.op = action->op;
        state->attention.cache = (uint16_t *)cpu->memory.cache.base + part->offset;
        state->attention.page_stride = part->page_stride;
        state->attention.has_window_pages = part->is_in_window_pages;
    }
    switch (action->op->kind) {
    case PS_OP_EMBED:
        ps_cpu_run_embed(state);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        run_product(state, action->stages);
        break;
    case PS_OP_ATTENTION:
        run_attention(state, action->stages);
        break;
    case PS_OP_MIXER:
        ps_cpu_run_mixer(state, action);
        break;
    case PS_OP_EXPERTS:
        ps_cpu_run_experts(state, action);
        break;
    case PS_OP_LATENT:
        ps_cpu_run_latent(state, action->stages);
        break;
    case PS_OP_INDEXER:
        ps_cpu_run_indexer(state, action->stages);
        break;
    case PS_OP_NORM:
        ps_cpu_run_norm(state);
        break;
    case PS_OP_GATE:
        ps_cpu_run_gate(state);
        break;
    case PS_OP_EXCHANGE:
        return ps_cpu_run_exchange(state, error);
    case PS_OP_POOL:
        ps_cpu_run_pool(state);
        break;
    case PS_OP_KEEP:
        ps_cpu_run_keep(state);
        break;
    case PS_OP_RECALL:
        ps_cpu_run_recall(state);
        break;
    case PS_OP_SAMPLE:
        run_sample(state);
        break;
    }
    return PS_OK;
}

static ps_cpu_step start_step(const ps_cpu *cpu, const ps_step *step)
{
    const ps_cpu_memory *memory = &cpu->memory;
    ps_cpu_step state = {
        .cpu = cpu,
        .step = step,
        .attention = {.plan = cpu->plan,
                      .rows = memory->rows,
                      .inputs = memory->inputs,
                      .outputs = memory->outputs,
                      .turns = memory->turns},
        .turns = {.frequencies = PS_NONE},
    };
    list_rows(&state);
    return state;
}

ps_status ps_cpu_run_step(ps_cpu *cpu, const ps_step *step, ps_error *error)
{
    const ps_op *last_for_all = last_op_for_all_rows(cpu->plan, step->drafts);
    ps_cpu_step state = start_step(cpu, step);
    if (step->drafts)
        pass_over(&state, cpu->plan->target.n_ops);
    for (int32_t i = 0; i < cpu->actions.n_actions; i++) {
        ps_action action = cpu->actions.actions[i];
        state.op = action.op;
        action.stages =
            ps_step_stages(cpu->plan, step, state.n_outputs > 0, action.op, action.stages);
        if (!action.stages)
            continue;
        if (state.op->input != PS_NONE)
            select_rows(&state, state.op > last_for_all);
        const int64_t start_ns = cpu->trace ? ps_system_nanoseconds() : 0;
        PS_TRY(run_action(&state, &action, error));
        if (cpu->trace)
            ps_trace_add(cpu->trace, start_ns, ps_system_nanoseconds(), action.role);
    }
    if (!step->drafts)
        cpu->n_outputs = state.n_outputs;
    if (!step->drafts || state.n_outputs > 0)
        cpu->n_logits = ps_plan_pool(cpu->plan) ? 0 : state.n_outputs;
    return PS_OK;
}

static void copy_rows(ps_host_rows to, ps_host_rows from, int32_t n_rows, int32_t width)
{
    for (int32_t row = 0; row < n_rows; row++)
        memcpy(to.values + row * to.pitch, from.values + row * from.pitch, width * sizeof(float));
}

static ps_host_rows own_rows(const ps_cpu *cpu, int32_t buffer)
{
    return (ps_host_rows){cpu->memory.buffers[buffer],
                          ps_cpu_row_stride(cpu->plan->buffers[buffer].width)};
}

void ps_cpu_run_stretch(ps_backend *backend, const ps_step *step, const ps_stretch *stretch,
                        const ps_host_rows *buffers)
{
    const ps_cpu *cpu = (ps_cpu *)backend;
    const ps_plan *plan = cpu->plan;
    ps_cpu_step state = start_step(cpu, step);
    ps_error unused; /* a stretch has no exchange */
    pass_over(&state, stretch->first_op);
    for (int32_t i = 0; i < stretch->n_buffers; i++)
        copy_rows(own_rows(cpu, stretch->buffers[i]), buffers[i], state.n_rows,
                  plan->buffers[stretch->buffers[i]].width);
    for (int32_t i = 0; i < cpu->actions.n_actions; i++) {
        const ps_action *action = &cpu->actions.actions[i];
        if (action->op < plan->ops + stretch->first_op || action->op >= plan->ops + stretch->end_op)
            continue;
        state.op = action->op;
        select_rows(&state, false);
        (void)run_action(&state, action, &unused);
    }
    copy_rows(buffers[0], own_rows(cpu, stretch->buffers[0]), state.n_rows,
              plan->buffers[stretch->buffers[0]].width);
}
