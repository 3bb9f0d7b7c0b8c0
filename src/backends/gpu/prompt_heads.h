/* The first stage of a prompt's attention. */
#ifndef PS_BACKENDS_GPU_PROMPT_HEADS_H
#define PS_BACKENDS_GPU_PROMPT_HEADS_H

#include "backends/gpu/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As ps_gpu_turn_heads, but faster for many rows, and not with the bits of generated rows. */
void ps_gpu_turn_prompt_heads(ps_gpu_device *device, const ps_gpu_attention_args *args);

#ifdef __cplusplus
}
#endif

#endif
