/* The back end's table of functions. */
#include "backends/cpu/cpu.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

enum {
    /* Products gain nothing from more rows, and other sequences would wait longer for a token. */
    STEP_ROWS = 256,
    /* Still enough to keep products bound by arithmetic, with a quarter of the wait. */
    PROMPT_ROWS_BESIDE_REPLIES = 64,
    BANDWIDTH_BYTES = 1 << 30, /* more than any processor's caches */
    /* With a power of two, a task's streams get in each other's way: a Xeon read 20% less. */
    BANDWIDTH_TASK_BYTES = 144 << 10,
    BANDWIDTH_PASSES = 4,
};

static void destroy(ps_backend *backend)
{
    ps_cpu *cpu = (ps_cpu *)backend;
    ps_pool_destroy(cpu->pool);
    ps_cpu_unload(cpu);
    free(cpu->ahead);
    free(cpu);
}

static size_t free_bytes(const ps_backend *backend)
{
    (void)backend;
    return ps_system_free_bytes();
}

static ps_status submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    return ps_cpu_run_step((ps_cpu *)backend, step, error);
}

static ps_status collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    (void)error;
    const ps_cpu *cpu = (ps_cpu *)backend;
    for (int32_t i = 0; i < cpu->n_outputs; i++)
        sampled[i] = cpu->memory.sampled[i];
    return PS_OK;
}

static ps_status read_pooled(ps_backend *backend, float *rows, ps_error *error)
{
    (void)error;
    const ps_cpu *cpu = (ps_cpu *)backend;
    if (cpu->n_outputs > 0)
        memcpy(rows, cpu->memory.results,
               cpu->n_outputs * ps_plan_result_width(cpu->plan) * sizeof *rows);
    return PS_OK;
}

static ps_status read_logits(ps_backend *backend, int32_t output, float *logits, ps_error *error)
{
    const ps_cpu *cpu = (ps_cpu *)backend;
    if (output < 0 || output >= cpu->n_logits)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the last step has no output %d", output);
    const size_t size = cpu->plan->vocab_size;
    memcpy(logits, cpu->memory.results + output * size, size * sizeof *logits);
    return PS_OK;
}

static ps_status write_logits(ps_backend *backend, int32_t output, const float *logits,
                              ps_error *error)
{
    const ps_cpu *cpu = (ps_cpu *)backend;
    if (output < 0 || output >= cpu->memory.max_outputs || ps_plan_pool(cpu->plan))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no step can have an output %d", output);
    const size_t size = cpu->plan->vocab_size;
    memcpy(cpu->memory.results + output * size, logits, size * sizeof *logits);
    return PS_OK;
}

static ps_status read_expert_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    (void)error;
    const ps_cpu *cpu = (ps_cpu *)backend;
    memcpy(counts, cpu->memory.routing.counts, ps_plan_routed_experts(cpu->plan) * sizeof *counts);
    return PS_OK;
}

typedef struct {
    const ps_cpu_kernels *kernels;
    uint8_t *bytes;
} bandwidth_job;

static void fill_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const bandwidth_job *job = context;
    memset(job->bytes + (size_t)task * BANDWIDTH_TASK_BYTES, 1, BANDWIDTH_TASK_BYTES);
}

static void stream_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const bandwidth_job *job = context;
    job->kernels->stream(job->bytes + (size_t)task * BANDWIDTH_TASK_BYTES, BANDWIDTH_TASK_BYTES);
}

static ps_status measure_bandwidth(ps_backend *backend, double *bytes_per_second, ps_error *error)
{
    const ps_cpu *cpu = (ps_cpu *)backend;
    const size_t room = PS_MIN(ps_backend_bandwidth_room(backend), BANDWIDTH_BYTES);
    const int32_t n_tasks = PS_MAX(room / BANDWIDTH_TASK_BYTES, 1);
    const size_t size = (size_t)n_tasks * BANDWIDTH_TASK_BYTES;
    bandwidth_job job = {cpu->kernels, ps_system_map(size)};
    if (!job.bytes)
        return PS_FAIL_MEMORY(error);
    ps_pool_run(cpu->pool, fill_task, &job, n_tasks);
    *bytes_per_second = 0;
    for (int pass = 0; pass < BANDWIDTH_PASSES; pass++) {
        const double start = ps_system_seconds();
        ps_pool_run(cpu->pool, stream_task, &job, n_tasks);
        *bytes_per_second = fmax(*bytes_per_second, (double)size / (ps_system_seconds() - start));
    }
    ps_system_unmap(job.bytes, size);
    return PS_OK;
}

static ps_status list_dispatches(ps_backend *backend, int32_t n_rows, ps_actions *dispatches,
                                 ps_error *error)
{
    (void)n_rows;
    const ps_cpu *cpu = (ps_cpu *)backend;
    PS_TRY(ps_plan_fuse(cpu->plan, cpu->unfused, dispatches, error));
    while (dispatches->actions[dispatches->n_actions - 1].op >= ps_plan_part(cpu->plan, false).end)
        dispatches->n_actions--;
    return PS_OK;
}

static ps_status set_trace(ps_backend *backend, ps_trace *trace, ps_error *error)
{
    (void)error;
    ((ps_cpu *)backend)->trace = trace;
    return PS_OK;
}

static const ps_backend_ops cpu_ops = {
    .destroy = destroy,
    .free_bytes = free_bytes,
    .footprint = ps_cpu_footprint,
    .load = ps_cpu_load,
    .submit = submit,
    .collect = collect,
    .read_logits = read_logits,
    .write_logits = write_logits,
    .read_pooled = read_pooled,
    .measure_bandwidth = measure_bandwidth,
    .read_expert_counts = read_expert_counts,
    .fill_cache = ps_cpu_fill_cache,
    .list_dispatches = list_dispatches,
    .set_trace = set_trace,
    .run_stretch = ps_cpu_run_stretch,
};

ps_status ps_cpu_open_with(const ps_cpu_kernels *kernels, const ps_settings *settings,
                           ps_backend **backend, ps_error *error)
{
    const int32_t n_threads = settings->threads ? (int32_t)settings->threads : ps_system_cores();
    ps_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return PS_FAIL_MEMORY(error);
    *cpu = (ps_cpu){
        .base = {.ops = &cpu_ops,
                 .steps_in_flight = 1,
                 .step_rows = STEP_ROWS,
                 .prompt_rows_beside_replies = PROMPT_ROWS_BESIDE_REPLIES,
                 .kinds_agree = true},
        .kernels = kernels,
        .n_threads = n_threads,
        .unfused = settings->unfused,
        .indexer_native_rows = (int32_t)settings->indexer_native_rows,
    };
    snprintf(cpu->base.description, sizeof cpu->base.description, "cpu (%s, %d thread%s)",
             kernels->name, n_threads, n_threads == 1 ? "" : "s");
    ps_backend_identify_host(&cpu->base, "cpu", kernels->name);
    ps_status status = ps_pool_create(n_threads, &cpu->pool, error);
    if (status == PS_OK)
        status = ps_cpu_ahead_create(cpu->pool, n_threads, &cpu->ahead, error);
    if (status != PS_OK) {
        destroy(&cpu->base);
        return status;
    }
    *backend = &cpu->base;
    return PS_OK;
}

ps_status ps_cpu_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    const ps_cpu_kernels *kernels;
    PS_TRY(ps_cpu_choose_set(settings->kernels, &kernels, error));
    return ps_cpu_open_with(kernels, settings, backend, error);
}
