/* Brings the weights to the device: threads read a batch of rows into pinned memory, and a kernel
 * repacks it while they read the next. */
#include <stdatomic.h>

#include "backends/gpu/memory.h"
#include "base/pool.h"

typedef struct {
    ps_gpu_device *device;
    const ps_gpu_memory *memory;
    ps_pool *pool;
    char *pinned[PS_GPU_MARKS];
    int32_t n_batches; /* so far */
} loader;

/* Some outputs of a weight. When it is gated, their up rows follow their gate rows. */
typedef struct {
    const ps_weight *weight;
    int32_t first_output, n_outputs;
    int32_t rows_per_output; /* 2 when gated */
    int32_t task_outputs;
    char *pinned;
    atomic_flag has_failed;
    ps_error *error;
} batch;

/* The batch's rows from `row` on, in staging that starts at `start`. */
static ps_weight_rows staged_rows(const batch *rows, char *start, size_t row)
{
    const ps_weight *weight = rows->weight;
    const size_t n_rows = (size_t)rows->n_outputs * rows->rows_per_output;
    const ps_weight_rows all = ps_rows_place(weight->format, n_rows * weight->columns, start);
    return ps_rows_skip(weight->format, all, row * weight->columns);
}

static void read_rows(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    batch *rows = context;
    const int32_t first = task * rows->task_outputs;
    const int32_t count = PS_MIN(rows->task_outputs, rows->n_outputs - first);
    for (int32_t half = 0; half < rows->rows_per_output; half++) {
        const ps_weight_rows to = staged_rows(rows, rows->pinned, half * rows->n_outputs + first);
        const int32_t row = half * (rows->weight->rows / 2) + rows->first_output + first;
        ps_error error;
        if (ps_weight_read(rows->weight, row, count, &to, &error) != PS_OK &&
            !atomic_flag_test_and_set(&rows->has_failed))
            *rows->error = error;
    }
}

static ps_status load_matrix(loader *load, const ps_weight *weight, const ps_gpu_matrix *matrix,
                             ps_error *error)
{
    const size_t row_bytes = ps_gpu_staged_row_bytes(weight);
    const int32_t rows_per_output = matrix->gated ? 2 : 1;
    const int32_t tile_outputs = PS_GPU_TILE_ROWS / rows_per_output;
    const int32_t batch_outputs =
        load->memory->staging_bytes / (row_bytes * PS_GPU_TILE_ROWS) * tile_outputs;
    for (int32_t first = 0; first < matrix->n_outputs; first += batch_outputs) {
        const int32_t mark = load->n_batches++ % PS_GPU_MARKS;
        batch rows = {.weight = weight,
                      .first_output = first,
                      .n_outputs = PS_MIN(batch_outputs, matrix->n_outputs - first),
                      .rows_per_output = rows_per_output,
                      .task_outputs = PS_CEIL_DIV(ps_weight_read_bytes(weight), row_bytes),
                      .pinned = load->pinned[mark],
                      .has_failed = ATOMIC_FLAG_INIT,
                      .error = error};
        ps_gpu_wait(load->device, mark);
        ps_pool_run(load->pool, read_rows, &rows, PS_CEIL_DIV(rows.n_outputs, rows.task_outputs));
        if (atomic_flag_test_and_set(&rows.has_failed))
            return error->code;
        ps_gpu_upload(load->device, load->memory->staging, rows.pinned,
                      row_bytes * rows.n_outputs * rows_per_output);
        ps_gpu_mark(load->device, mark);
        ps_gpu_repack(load->device,
                      &(ps_gpu_repack_args){.matrix = *matrix,
                                            .source = staged_rows(&rows, load->memory->staging, 0),
                                            .format = weight->format,
                                            .row_bytes = ps_weight_row_bytes(weight),
                                            .first_tile = first / tile_outputs,
                                            .n_outputs = rows.n_outputs,
                                            .not_finite = load->memory->not_finite});
    }
    return ps_gpu_check(load->device, error);
}

ps_status ps_gpu_load_weights(ps_gpu_device *device, const ps_plan *plan,
                              const ps_gpu_memory *memory, int32_t n_threads, ps_error *error)
{
    for (int32_t i = 0; i < plan->n_vectors; i++)
        ps_gpu_upload(device, memory->vectors[i], plan->vectors[i].values,
                      plan->vectors[i].size * sizeof(float));

    loader load = {.device = device, .memory = memory};
    for (int32_t mark = 0; mark < PS_GPU_MARKS; mark++)
        load.pinned[mark] = ps_gpu_alloc_pinned(device, memory->staging_bytes);
    ps_status status = ps_gpu_check(device, error);
    if (status == PS_OK)
        status = ps_pool_create(n_threads, &load.pool, error);
    for (int32_t i = 0; i < plan->n_weights && status == PS_OK; i++)
        status = load_matrix(&load, &plan->weights[i], &memory->matrices[i], error);

    int32_t not_finite = 0;
    ps_gpu_download(device, &not_finite, memory->not_finite, sizeof not_finite);
    ps_pool_destroy(load.pool);
    for (int32_t mark = 0; mark < PS_GPU_MARKS; mark++)
        ps_gpu_free_pinned(load.pinned[mark]);
    if (status == PS_OK && not_finite)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the model has weights that are not finite");
    return status == PS_OK ? ps_gpu_check(device, error) : status;
}
