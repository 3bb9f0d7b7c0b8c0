/* Keeps the device's copy of what each slot's request samples with: history, bias and sets. */
#ifndef PS_BACKENDS_GPU_DRAWS_H
#define PS_BACKENDS_GPU_DRAWS_H

#include "backends/gpu/memory.h"

/* What the device holds for one slot. Starts as {0}. */
typedef struct {
    ps_request_id request;
    int32_t history_size;
    bool has_bias, has_breakers, has_spared;
} ps_gpu_slot;

/* Uploads what the device lacks for a span's outputs, and returns the fields that they share,
 * but for the mask. */
ps_gpu_output ps_gpu_prepare_draws(ps_gpu_device *device, const ps_gpu_memory *memory,
                                   int32_t vocab_size, const ps_span *span, bool sample_only,
                                   ps_gpu_slot *slot);
/* Gives pinned outputs their masks, which it copies behind them, and uploads both at once. */
void ps_gpu_upload_masked_draws(ps_gpu_device *device, const ps_gpu_memory *memory,
                                int32_t vocab_size, ps_gpu_output *outputs, int32_t n_outputs,
                                const ps_token_set *const *masks);

#endif
