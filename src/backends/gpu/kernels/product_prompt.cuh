/* Hopper's product for prompt rows. It gives the bits of the wide one. */
#ifndef PS_BACKENDS_GPU_PRODUCT_PROMPT_CUH
#define PS_BACKENDS_GPU_PRODUCT_PROMPT_CUH

#include "backends/gpu/copies.h"

/* The most rows of a group. A smaller one costs as much as the next multiple of 32. */
constexpr int PROMPT_GROUP_ROWS = 128;

inline bool suits_prompt_product(const ps_gpu_device *device, const ps_gpu_product_args &args)
{
    const bool suits_output = args.output_column % 8 == 0 &&
                              args.activation != PS_ACTIVATION_SOFTCAP &&
                              (args.output.is_half || !args.matrix.gated);
    /* Its residual sums flush subnormals, and those of a copy's original don't. */
    return args.kind == PS_ROWS_PROMPT && suits_output && !(args.is_copy && args.accumulate) &&
           ps_gpu_has_prompt_product(device, &args.matrix);
}

/* The input is float16. False when it has launched nothing, and the wide product must run. */
bool launch_prompt_product(ps_gpu_device *device, const ps_gpu_product_args &args);

/* For any card. Likewise false when the norm that takes a row with a block must run. */
bool launch_prompt_norm(ps_gpu_device *device, const ps_gpu_product_args &args);

#endif
