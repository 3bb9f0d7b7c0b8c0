/* The mixers' prompt rows, which on NVIDIA's cards Mamba-2 scans on the matrix units. */
#ifndef PS_BACKENDS_GPU_MIXER_PROMPT_H
#define PS_BACKENDS_GPU_MIXER_PROMPT_H

#include "backends/gpu/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What `convolved` must hold for a step of either kind. */
size_t ps_gpu_mixer_scratch_floats(const ps_mixer_op *op, size_t n_rows, size_t n_spans);

/* As ps_gpu_mix, to which it leaves the mixers that it has no kernel for. */
void ps_gpu_mix_prompt(ps_gpu_device *device, const ps_gpu_mixer_args *args, unsigned stages);

#ifdef __cplusplus
}
#endif

#endif
