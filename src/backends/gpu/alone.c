#include "backends/gpu/alone.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

bool ps_gpu_bench_open(ps_gpu_bench *bench, const ps_settings *settings)
{
    ps_error error;
    *bench = (ps_gpu_bench){0};
    ps_gpu_device_choose(settings->local_rank);
    if (ps_gpu_device_open(settings->kernels == PS_KERNELS_PORTABLE, &bench->device, &error))
        bench->device.failure = error;
    return ps_gpu_bench_ok(bench);
}

ps_status ps_gpu_bench_close(ps_gpu_bench *bench, ps_error *error)
{
    const ps_status status = ps_gpu_check(&bench->device, error);
    ps_gpu_bench_free_arrays(bench, 0);
    ps_gpu_device_close(&bench->device);
    ps_arena_free(&bench->host_memory);
    return status;
}

void ps_gpu_bench_fail(ps_gpu_bench *bench, const char *format, ...)
{
    ps_error *failure = &bench->device.failure;
    if (failure->code != PS_OK)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->message, sizeof failure->message, format, arguments);
    va_end(arguments);
    failure->code = PS_ERROR_DEVICE;
}

bool ps_gpu_bench_is_near(double found, double expected, double bound, float *worst)
{
    const double distance = isfinite(found) ? fabs(found - expected) : INFINITY;
    *worst = fmaxf(*worst, (float)(distance / bound));
    return distance <= bound;
}

void *ps_gpu_bench_array(ps_gpu_bench *bench, const void *data, size_t size)
{
    void *array = ps_gpu_bench_ok(bench) ? ps_gpu_alloc(&bench->device, size) : NULL;
    if (!array)
        return NULL;
    if (data)
        ps_gpu_upload(&bench->device, array, data, size);
    else
        ps_gpu_zero(&bench->device, array, size);
    return bench->arrays[bench->n_arrays++] = array;
}

void ps_gpu_bench_free_arrays(ps_gpu_bench *bench, int32_t n_kept)
{
    while (bench->n_arrays > n_kept)
        ps_gpu_free(bench->arrays[--bench->n_arrays]);
}

void *ps_gpu_bench_host_array(ps_gpu_bench *bench, size_t count, size_t item_size)
{
    if (!ps_gpu_bench_ok(bench))
        return NULL;
    void *array = ps_arena_alloc(&bench->host_memory, count, item_size);
    if (!array)
        (void)PS_FAIL_MEMORY(&bench->device.failure);
    return array;
}

static ps_status read_driver(const ps_settings *settings, ps_driver_version *version,
                             ps_error *error)
{
    ps_gpu_bench bench;
    ps_gpu_bench_open(&bench, settings);
    snprintf(version->text, sizeof version->text, "%s", bench.device.driver);
    return ps_gpu_bench_close(&bench, error);
}

const ps_gpu_checks ps_gpu_alone_checks = {read_driver, ps_gpu_check_products,
                                           ps_gpu_check_attention, ps_gpu_check_indexer,
                                           ps_gpu_check_indexer_on_a_prompt};
