/* A mixture of experts. The picks of all rows are sorted by expert, into entries, so that an
 * expert's weights are read once for a batch of its rows. An entry's arithmetic is that of any
 * product's row: it doesn't depend on the rest of its batch. */
#include <string.h>

#include "backends/cpu/step.h"

/* With this many batches for each thread, waiting for the last costs less than fusing gains. */
enum { ENOUGH_BATCHES = 8 };

static const ps_product_op PLAIN = {.bias = PS_NONE, .gain = 1};

static const ps_cpu_routing *routing_of(const ps_cpu_step *state)
{
    return &state->cpu->memory.routing;
}

static int32_t picks_in_row(const ps_cpu_step *state)
{
    return ps_rule_picks(&state->op->experts.rule);
}

static ps_cpu_product product_of(const ps_cpu *cpu, const ps_product_op *op, int32_t weight,
                                 int32_t n_rows)
{
    return (ps_cpu_product){
        .plan = cpu->plan,
        .op = op,
        .matrix = &cpu->memory.matrices[weight],
        .input_type = ps_cpu_weight_input_type(cpu->kernels, &cpu->plan->weights[weight], false),
        .n_rows = n_rows};
}

static uint8_t *prepared_alone(const ps_cpu_step *state, int32_t row)
{
    return state->cpu->memory.prepared + row * routing_of(state)->prepared_bytes;
}

/* ---- Choosing ---- */

/* Also norms and converts the row, once for all its picks. */
static void choose_task(void *context, int32_t row, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_cpu_routing *routing = routing_of(state);
    const ps_experts_op *op = &state->op->experts;
    ps_choose_experts(cpu->plan, op, ps_cpu_buffer_row(cpu, op->logits, cpu->memory.selected[row]),
                      routing->picks + row * picks_in_row(state));
    const ps_product_op normed = {.norm = op->norm};
    ps_cpu_product alone = product_of(cpu, &normed, op->up, 1);
    alone.inputs = cpu->memory.inputs + row;
    alone.prepared = prepared_alone(state, row);
    cpu->kernels->prepare(&alone, 0, ps_cpu_thread_scratch(cpu, thread));
}

/* Cuts an expert's entries into batches of about the same size, in whole runs. */
static void add_batches(ps_cpu_step *state, int32_t expert, int32_t first, int32_t count)
{
    const ps_cpu_input_type type =
        product_of(state->cpu, NULL, state->op->experts.up, 0).input_type;
    const int32_t n_batches = PS_CEIL_DIV(count, PS_CPU_BATCH_ROWS);
    const int32_t size = PS_ROUND_UP(PS_CEIL_DIV(count, n_batches), ps_cpu_longest_run(type));
    for (int32_t done = 0; done < count; done += size)
        routing_of(state)->batches[state->n_batches++] =
            (ps_cpu_batch){expert, first + done, PS_MIN(size, count - done)};
}

static void sort_picks(ps_cpu_step *state)
{
    const ps_cpu_routing *routing = routing_of(state);
    const ps_experts_op *op = &state->op->experts;
    const ps_expert_rule *rule = &op->rule;
    const int32_t n_picks = state->n_selected * picks_in_row(state);
    int32_t next[PS_MAX_EXPERTS + PS_MAX_PICKS]; /* each expert's count, then its next entry */
    memset(next, 0, ps_rule_experts(rule) * sizeof *next);
    for (int32_t i = 0; i < n_picks; i++)
        next[routing->picks[i].expert]++;
    state->n_batches = 0;
    for (int32_t expert = 0, first = 0; expert < ps_rule_experts(rule); expert++) {
        const int32_t count = next[expert], place = ps_experts_place(op, expert);
        if (expert < rule->n_experts)
            routing->counts[state->first_count + expert] += count;
        next[expert] = place == PS_NONE ? PS_NONE : first;
        if (place != PS_NONE && count > 0) {
            add_batches(state, place, first, count);
            first += count;
        }
    }
    for (int32_t i = 0; i < n_picks; i++) {
        int32_t *entry = &next[routing->picks[i].expert];
        routing->entries[i] = *entry;
        if (*entry != PS_NONE)
            routing->entry_rows[(*entry)++] = i / picks_in_row(state);
    }
    state->first_count += rule->n_experts;
}

/* ---- A batch's stages. It works in the rows of `prepared` and `hidden` from `place` on. ---- */

static ps_cpu_product expert_product(const ps_cpu *cpu, const ps_product_op *op, int32_t weights,
                                     int32_t biases, ps_cpu_batch batch)
{
    ps_cpu_product product = product_of(cpu, op, weights + batch.expert, batch.n_rows);
    if (biases != PS_NONE)
        product.expert_bias = cpu->plan->vectors[biases].values +
                              (size_t)batch.expert * cpu->plan->weights[weights].rows;
    return product;
}

static ps_cpu_product up_product(const ps_cpu_step *state, ps_cpu_batch batch, int32_t place)
{
    const ps_cpu_routing *routing = routing_of(state);
    const ps_experts_op *op = &state->op->experts;
    ps_cpu_product product = expert_product(state->cpu, &state->up, op->up, op->up_bias, batch);
    product.prepared = routing->prepared + place * routing->prepared_bytes;
    if (batch.n_rows == 1) /* it is a run already */
        product.prepared = prepared_alone(state, routing->entry_rows[batch.first_entry]);
    product.outputs = routing->hidden + place;
    return product;
}

static ps_cpu_product down_product(const ps_cpu_step *state, ps_cpu_batch batch, int32_t place)
{
    const ps_cpu_routing *routing = routing_of(state);
    const ps_experts_op *op = &state->op->experts;
    ps_cpu_product product = expert_product(state->cpu, &PLAIN, op->down, op->down_bias, batch);
    product.inputs = routing->hidden + place;
    product.prepared = routing->prepared + place * routing->prepared_bytes;
    product.outputs = routing->results + batch.first_entry;
    return product;
}

static void gather(const ps_cpu_step *state, ps_cpu_batch batch, const ps_cpu_product *up)
{
    const int32_t *rows = routing_of(state)->entry_rows + batch.first_entry;
    for (int32_t i = 0; batch.n_rows > 1 && i < batch.n_rows; i++)
        state->cpu->kernels->place(up, i, prepared_alone(state, rows[i]));
}

static void prepare_rows(const ps_cpu *cpu, const ps_cpu_product *product, int32_t thread)
{
    for (int32_t row = 0; row < product->n_rows; row++)
        cpu->kernels->prepare(product, row, ps_cpu_thread_scratch(cpu, thread));
}

static void multiply_tiles(const ps_cpu *cpu, const ps_cpu_product *product)
{
    for (int32_t tile = 0; tile < product->matrix->n_tiles; tile++)
        cpu->kernels->multiply(product, tile, 0, product->n_rows);
}

/* A thread uses the same rows for each of its batches, so they stay in its cache. */
static void fused_task(void *context, int32_t task, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu_batch batch = routing_of(state)->batches[task];
    const int32_t place = thread * routing_of(state)->most_batch_rows;
    const ps_cpu_product up = up_product(state, batch, place),
                         down = down_product(state, batch, place);
    gather(state, batch, &up);
    multiply_tiles(state->cpu, &up);
    prepare_rows(state->cpu, &down, thread);
    multiply_tiles(state->cpu, &down);
}

static void gather_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu_batch batch = routing_of(state)->batches[task];
    const ps_cpu_product up = up_product(state, batch, batch.first_entry);
    gather(state, batch, &up);
}

static int32_t count_tiles(const ps_cpu_step *state, int32_t weight)
{
    return state->cpu->memory.matrices[weight].n_tiles;
}

static void up_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const int32_t n_tiles = count_tiles(state, state->op->experts.up);
    const ps_cpu_batch batch = routing_of(state)->batches[task / n_tiles];
    const ps_cpu_product up = up_product(state, batch, batch.first_entry);
    state->cpu->kernels->multiply(&up, task % n_tiles, 0, batch.n_rows);
}

static void prepare_down_task(void *context, int32_t task, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu_batch batch = routing_of(state)->batches[task];
    const ps_cpu_product down = down_product(state, batch, batch.first_entry);
    prepare_rows(state->cpu, &down, thread);
}

static void down_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const int32_t n_tiles = count_tiles(state, state->op->experts.down);
    const ps_cpu_batch batch = routing_of(state)->batches[task / n_tiles];
    const ps_cpu_product down = down_product(state, batch, batch.first_entry);
    state->cpu->kernels->multiply(&down, task % n_tiles, 0, batch.n_rows);
}

static void combine_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_cpu_routing *routing = routing_of(state);
    const int32_t width = cpu->plan->buffers[state->op->output].width;
    float *output = cpu->memory.outputs[row];
    if (state->op->experts.n_ranks)
        memset(output, 0, width * sizeof *output);
    for (int32_t i = row * picks_in_row(state); i < (row + 1) * picks_in_row(state); i++)
        if (routing->entries[i] != PS_NONE)
            cpu->kernels->add_scaled(routing->results[routing->entries[i]],
                                     routing->picks[i].weight, width, output);
}

/* Whether whole batches keep every thread busy. Otherwise the threads share out their tiles. */
static bool batches_suffice(const ps_cpu_step *state)
{
    const int32_t n_threads = state->cpu->n_threads;
    return state->n_batches >= ENOUGH_BATCHES * n_threads ||
           (state->n_selected == 1 && state->n_batches % n_threads == 0);
}

void ps_cpu_run_experts(ps_cpu_step *state, const ps_action *action)
{
    ps_pool *pool = state->cpu->pool;
    const ps_experts_op *op = &state->op->experts;
    unsigned stages = action->stages;
    state->up = PLAIN;
    state->up.activation = op->activation;
    state->up.limit = op->limit;
    state->up.gated = state->cpu->plan->weights[op->up].gated;
    if (stages & PS_STAGE_CHOOSE) {
        ps_pool_run(pool, choose_task, state, state->n_selected);
        sort_picks(state);
    }
    if (ps_action_is_fused(action) && batches_suffice(state)) {
        ps_pool_run(pool, fused_task, state, state->n_batches);
        stages = PS_STAGE_COMBINE;
    }
    if (stages & PS_STAGE_GATHER && state->n_selected > 1)
        ps_pool_run(pool, gather_task, state, state->n_batches);
    if (stages & PS_STAGE_UP)
        ps_pool_run(pool, up_task, state, state->n_batches * count_tiles(state, op->up));
    if (stages & PS_STAGE_DOWN) {
        ps_pool_run(pool, prepare_down_task, state, state->n_batches);
        ps_pool_run(pool, down_task, state, state->n_batches * count_tiles(state, op->down));
    }
    if (stages & PS_STAGE_COMBINE)
        ps_pool_run(pool, combine_task, state, state->n_selected);
}
