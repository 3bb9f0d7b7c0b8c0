/* An indexer's stages as jobs. Rows are scored and then chosen for a batch at a time, so the scores
 * take memory for the context's length and not for its square. */
#include "backends/cpu/step.h"

enum {
    SHARING_ROWS = PS_MAX_DRAFTS + 1, /* the most that share a reading of the keys */
    TASK_POSITIONS = 8 * PS_PAGE_TOKENS,
};

/* Rows of one or more spans, in groups. Their ranks fill the memory's from the start. */
typedef struct {
    const ps_cpu_step *state;
    ps_cpu_index_rows groups[PS_CPU_BATCH_ROWS];
    int32_t rows[PS_CPU_BATCH_ROWS];
    int32_t n_groups, n_rows;
    int32_t tasks_per_group; /* enough for the longest */
} index_batch;

static float *queries_of(const ps_cpu_step *state, int32_t row)
{
    return state->cpu->memory.latent.index_queries + row * ps_cpu_index_floats(&state->op->indexer);
}

static int32_t count_seen(const ps_cpu_step *state, int32_t row)
{
    return state->cpu->memory.rows[row].position + 1;
}

/* A row that sees no more than top_k positions needs no scores: it has them all. */
static void store_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_indexer_op *op = &state->op->indexer;
    state->cpu->kernels->store_index(&state->attention, row,
                                     ps_cpu_buffer_row(state->cpu, op->keys, row) + op->key_column,
                                     queries_of(state, row));
    int32_t *choice = ps_cpu_row_choice(state->cpu, row);
    choice[0] = PS_MIN(count_seen(state, row), op->top_k);
    for (int32_t i = 0; i < choice[0]; i++)
        choice[1 + i] = i;
}

static void score_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const index_batch *batch = context;
    const ps_cpu_step *state = batch->state;
    const ps_cpu_index_rows *group = &batch->groups[task / batch->tasks_per_group];
    const int32_t first = task % batch->tasks_per_group * TASK_POSITIONS;
    const int32_t end = count_seen(state, group->first + group->count - 1);
    if (first < end)
        state->cpu->kernels->score_index(&state->attention, group, first,
                                         PS_MIN(first + TASK_POSITIONS, end));
}

static void select_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const index_batch *batch = context;
    const ps_cpu *cpu = batch->state->cpu;
    const int32_t row = batch->rows[task];
    cpu->kernels->select_positions(cpu->memory.latent.ranks + task * cpu->memory.latent.rank_stride,
                                   count_seen(batch->state, row), batch->state->op->indexer.top_k,
                                   ps_cpu_row_choice(cpu, row) + 1);
}

static void run_batch(index_batch *batch, unsigned stages)
{
    ps_pool *pool = batch->state->cpu->pool;
    ps_pool_run(pool, score_task, batch, batch->n_groups * batch->tasks_per_group);
    if (stages & PS_STAGE_SELECT)
        ps_pool_run(pool, select_task, batch, batch->n_rows);
    batch->n_groups = batch->n_rows = batch->tasks_per_group = 0;
}

static void add_group(index_batch *batch, int32_t first, int32_t count)
{
    const ps_cpu_step *state = batch->state;
    const ps_cpu_latent_memory *memory = &state->cpu->memory.latent;
    batch->groups[batch->n_groups++] = (ps_cpu_index_rows){
        first, count, queries_of(state, first), memory->ranks + batch->n_rows * memory->rank_stride,
        memory->rank_stride};
    for (int32_t row = first; row < first + count; row++)
        batch->rows[batch->n_rows++] = row;
    const int32_t n_tasks = PS_CEIL_DIV(count_seen(state, first + count - 1), TASK_POSITIONS);
    batch->tasks_per_group = PS_MAX(batch->tasks_per_group, n_tasks);
}

static int32_t rows_per_group(const ps_cpu *cpu, const ps_span *span)
{
    const bool is_flattened = span->kind == PS_ROWS_GENERATED && cpu->indexer_native_rows &&
                              span->n_rows > cpu->indexer_native_rows;
    return is_flattened ? 1 : SHARING_ROWS;
}

void ps_cpu_run_indexer(ps_cpu_step *state, unsigned stages)
{
    const ps_indexer_op *op = &state->op->indexer;
    if (stages & PS_STAGE_TURN) {
        ps_cpu_update_turns(state, op->rope);
        ps_pool_run(state->cpu->pool, store_task, state, state->n_rows);
    }
    if (!(stages & PS_STAGE_SCORE))
        return;
    index_batch batch = {.state = state};
    for (int32_t row = 0, count; row < state->n_rows; row += count) {
        const ps_cpu_row *at = &state->cpu->memory.rows[row];
        count = 1;
        if (count_seen(state, row) <= op->top_k)
            continue;
        count = PS_MIN(rows_per_group(state->cpu, at->span), at->span->n_rows - at->index);
        if (batch.n_rows + count > PS_CPU_BATCH_ROWS)
            run_batch(&batch, stages);
        add_group(&batch, row, count);
    }
    run_batch(&batch, stages);
}
