/* Latent attention's stages as jobs. A head's absorbed query, and then its mean, lie in the
 * memory's `absorbed`. */
#include "backends/cpu/step.h"

static float *absorbed_head(const ps_cpu_step *state, int32_t row, int32_t head)
{
    const int32_t width = ps_cpu_entry_width(&state->op->latent, state->cpu->kernels->lanes);
    return state->cpu->memory.latent.absorbed[row] + head * width;
}

static void store_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    state->cpu->kernels->store_latent(
        &state->attention, row, ps_cpu_buffer_row(state->cpu, state->op->latent.latents, row));
}

/* A task multiplies one head's key or value weight with one batch of rows. */
static void multiply_head(const ps_cpu_step *state, bool absorbs, int32_t task, int32_t thread)
{
    static const ps_product_op plain = {.bias = PS_NONE, .gain = 1};
    const ps_cpu *cpu = state->cpu;
    const ps_latent_op *op = &state->op->latent;
    const int32_t n_batches = PS_CEIL_DIV(state->n_rows, PS_CPU_BATCH_ROWS);
    const int32_t head = task / n_batches, first = task % n_batches * PS_CPU_BATCH_ROWS;
    const int32_t weight = (absorbs ? op->keys : op->values) + head;
    float *inputs[PS_CPU_BATCH_ROWS], *outputs[PS_CPU_BATCH_ROWS];
    float scratch[PS_MAX_LATENT_SIZE];
    const ps_cpu_product product = {
        .plan = cpu->plan,
        .op = &plain,
        .matrix = &cpu->memory.matrices[weight],
        .input_type = ps_cpu_input_type_of(&cpu->plan->weights[weight], true),
        .n_rows = PS_MIN(PS_CPU_BATCH_ROWS, state->n_rows - first),
        .inputs = inputs,
        .outputs = outputs,
        .prepared = ps_cpu_thread_scratch(cpu, thread),
    };
    for (int32_t i = 0; i < product.n_rows; i++) {
        float *own = absorbed_head(state, first + i, head);
        inputs[i] =
            absorbs ? cpu->memory.inputs[first + i] + head * (op->key_size + op->rope_size) : own;
        outputs[i] = absorbs ? own : cpu->memory.outputs[first + i] + head * op->value_size;
        cpu->kernels->prepare(&product, i, scratch);
    }
    for (int32_t tile = 0; tile < product.matrix->n_tiles; tile++)
        cpu->kernels->multiply(&product, tile, 0, product.n_rows);
}

static void absorb_task(void *context, int32_t task, int32_t thread)
{
    multiply_head(context, true, task, thread);
}

static void expand_task(void *context, int32_t task, int32_t thread)
{
    multiply_head(context, false, task, thread);
}

static void attend_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_latent_op *op = &state->op->latent;
    const int32_t n_groups = PS_CEIL_DIV(op->n_heads, state->heads_per_task);
    ps_cpu_latent_heads heads = {.row = task / n_groups,
                                 .first = task % n_groups * state->heads_per_task};
    heads.count = PS_MIN(state->heads_per_task, op->n_heads - heads.first);
    heads.absorbed = absorbed_head(state, heads.row, heads.first);
    if (op->top_k)
        heads.choice = state->step->reuses_choices
                           ? ps_cpu_slot_choice(cpu, cpu->memory.rows[heads.row].span->slot)
                           : ps_cpu_row_choice(cpu, heads.row);
    cpu->kernels->attend_latents(&state->attention, &heads);
}

void ps_cpu_run_latent(ps_cpu_step *state, unsigned stages)
{
    ps_pool *pool = state->cpu->pool;
    const ps_latent_op *op = &state->op->latent;
    const int32_t n_products = op->n_heads * PS_CEIL_DIV(state->n_rows, PS_CPU_BATCH_ROWS);
    state->heads_per_task = ps_cpu_queries_per_task(state, op->n_heads);
    ps_cpu_update_turns(state, op->rope);
    if (stages & PS_STAGE_TURN)
        ps_pool_run(pool, store_task, state, state->n_rows);
    if (stages & PS_STAGE_ABSORB)
        ps_pool_run(pool, absorb_task, state, n_products);
    if (stages & PS_STAGE_ATTEND)
        ps_pool_run(pool, attend_task, state,
                    state->n_rows * PS_CEIL_DIV(op->n_heads, state->heads_per_task));
    if (stages & PS_STAGE_EXPAND)
        ps_pool_run(pool, expand_task, state, n_products);
}
