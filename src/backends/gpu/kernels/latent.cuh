/* What the kernels of latent attention share. */
#ifndef PS_BACKENDS_GPU_LATENT_CUH
#define PS_BACKENDS_GPU_LATENT_CUH

#include "backends/gpu/kernels/turn.cuh"

constexpr int ROPE_SIZE = PS_MAX_LATENT_ROPE_SIZE;

/* From the absorbed queries to each head's mean of the latents, in `head_inputs`. */
void launch_latent_attention(ps_gpu_device *device, const ps_gpu_latent_args &args);

/* A head's input to a product with `matrix`. Its elements lie in the order of fragment_slot. */
DEVICE_FN uint16_t *head_input(const ps_gpu_latent_args &args, const ps_gpu_matrix &matrix, int row,
                               int head)
{
    return args.head_inputs +
           ((size_t)row * args.op.n_heads + head) * matrix.column_tiles * TILE_COLUMNS;
}

#endif
