/* The ops that have no matrix to multiply and no cache: embedding, norms, gates, pooling and
 * exchanges. */
#include <string.h>

#include "backends/cpu/step.h"

static int32_t input_width(const ps_cpu_step *state)
{
    return state->cpu->plan->buffers[state->op->input].width;
}

static void embed_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_cpu_matrix *matrices = cpu->memory.matrices;
    const ps_cpu_row *at = &cpu->memory.rows[row];
    const ps_embed_op *op = &state->op->embed;
    const int32_t width = matrices[op->table].columns;
    float *output = ps_cpu_buffer_row(cpu, state->op->output, row);
    memset(output, 0, width * sizeof *output);
    const int32_t index = at->token - op->first_token;
    if (index >= 0 && index < matrices[op->table].n_outputs)
        ps_cpu_matrix_add_row(&matrices[op->table], index, output);
    if (op->position_table != PS_NONE)
        ps_cpu_matrix_add_row(&matrices[op->position_table], at->position, output);
    if (op->segments != PS_NONE) {
        const int32_t second = at->span->second_segment;
        const float *segments = cpu->plan->vectors[op->segments].values;
        cpu->kernels->add_scaled(segments + (second > 0 && at->position >= second ? width : 0), 1,
                                 width, output);
    }
    for (int32_t i = 0; i < width; i++)
        output[i] *= op->gain;
}

void ps_cpu_run_embed(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, embed_task, state, state->n_rows);
}

/* sums += norm(one of the op's rows) */
static void add_normed(const ps_cpu_step *state, const ps_norm *norm, int32_t row, int32_t thread,
                       float *sums)
{
    const ps_cpu *cpu = state->cpu;
    float *normed = ps_cpu_thread_scratch(cpu, thread);
    cpu->kernels->norm(cpu->plan, norm, cpu->memory.inputs[row], input_width(state), normed);
    cpu->kernels->add_scaled(normed, 1, input_width(state), sums);
}

static void norm_task(void *context, int32_t row, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_norm_op *op = &state->op->norm;
    float *output = cpu->memory.outputs[row];
    if (op->accumulate)
        add_normed(state, &op->norm, row, thread, output);
    else
        cpu->kernels->norm(cpu->plan, &op->norm, cpu->memory.inputs[row], input_width(state),
                           output);
}

void ps_cpu_run_norm(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, norm_task, state, state->n_selected);
}

static void gate_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_op *op = state->op;
    cpu->kernels->gate_runs(cpu->memory.inputs[row] + op->gate.input_column, op->gate.run,
                            cpu->plan->buffers[op->output].width, cpu->memory.outputs[row]);
}

void ps_cpu_run_gate(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, gate_task, state, state->n_selected);
}

/* For a mean the op has all rows of the step, and else just the one of each output. */
static void pool_task(void *context, int32_t output, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu_memory *memory = &state->cpu->memory;
    const ps_pool_op *op = &state->op->pool;
    const bool is_mean = op->pooling == PS_POOLING_MEAN;
    const int32_t span = memory->output_spans[output], width = input_width(state);
    const int32_t first = is_mean ? memory->span_rows[span] : output;
    const int32_t count = is_mean ? state->step->spans[span].n_rows : 1;
    float *pooled = memset(memory->results + (size_t)output * width, 0, width * sizeof *pooled);
    for (int32_t row = first; row < first + count; row++)
        add_normed(state, &op->norm, row, thread, pooled);
    for (int32_t i = 0; i < width; i++)
        pooled[i] /= (float)count;
}

void ps_cpu_run_pool(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, pool_task, state, state->n_outputs);
}

static void give_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    ps_exchange_give(&state->exchange, row, state->cpu->memory.inputs[row]);
}

static void take_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    ps_exchange_take(&state->exchange, row, state->cpu->memory.outputs[row]);
}

ps_status ps_cpu_run_exchange(ps_cpu_step *state, ps_error *error)
{
    const ps_cpu *cpu = state->cpu;
    const ps_exchange_op *op = &state->op->exchange;
    if (op->kind == PS_EXCHANGE_LOGITS) /* the head has just selected its rows */
        memcpy((void *)cpu->memory.inputs, (const void *)cpu->memory.outputs,
               state->n_selected * sizeof(float *));
    state->exchange = (ps_exchange){cpu->plan, op, state->n_selected, cpu->memory.exchanged};
    ps_pool_run(cpu->pool, give_task, state, state->n_selected);
    PS_TRY(ps_exchange_gather(&state->exchange, cpu->base.collectives, error));
    ps_pool_run(cpu->pool, take_task, state, state->n_selected);
    return PS_OK;
}
