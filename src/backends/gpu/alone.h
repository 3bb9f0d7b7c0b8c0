/* What the checks of gpu_checks.h share. */
#ifndef PS_BACKENDS_GPU_ALONE_H
#define PS_BACKENDS_GPU_ALONE_H

#include "backends/gpu/kernels.h"
#include "backends/gpu_checks.h"

/* A device with a few arrays. A check that fails sets the device's failure, where the first one
 * stays. Nothing may be launched once an array could not be had. */
typedef struct {
    ps_gpu_device device;
    void *arrays[24];
    int32_t n_arrays;
    ps_arena host_memory;
} ps_gpu_bench;

/* Close the bench whatever the result. */
bool ps_gpu_bench_open(ps_gpu_bench *bench, const ps_settings *settings);
/* Returns the first failure. */
ps_status ps_gpu_bench_close(ps_gpu_bench *bench, ps_error *error);

static inline bool ps_gpu_bench_ok(const ps_gpu_bench *bench)
{
    return bench->device.failure.code == PS_OK;
}

void ps_gpu_bench_fail(ps_gpu_bench *bench, const char *format, ...) PS_PRINTF(2);
/* Whether the distance is within the bound. It raises `worst` to their ratio. */
bool ps_gpu_bench_is_near(double found, double expected, double bound, float *worst);

/* On the device: a copy of `data`, or zeros if that is NULL. NULL after any failure. */
void *ps_gpu_bench_array(ps_gpu_bench *bench, const void *data, size_t size);
/* Frees all but the first `n_kept` of them. */
void ps_gpu_bench_free_arrays(ps_gpu_bench *bench, int32_t n_kept);
/* On the host: zeros, which last until the bench is closed. NULL after any failure. */
void *ps_gpu_bench_host_array(ps_gpu_bench *bench, size_t count, size_t item_size);

ps_status ps_gpu_check_products(const ps_settings *settings, ps_weight_format format, float *worst,
                                ps_error *error);
ps_status ps_gpu_check_attention(const ps_settings *settings, ps_attention_case shape, float *worst,
                                 ps_error *error);
ps_status ps_gpu_check_indexer(const ps_settings *settings, ps_indexer_case shape,
                               int32_t next_n_step, ps_error *error);
ps_status ps_gpu_check_indexer_on_a_prompt(const ps_settings *settings, ps_indexer_case shape,
                                           ps_error *error);

#endif
