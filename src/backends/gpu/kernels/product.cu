/* Chooses a product's kernel, and norms its input where that kernel doesn't. */
#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/product_prompt.cuh"

namespace
{

template <int QUADS, bool FOR_NARROW>
KERNEL(NORM_THREADS, 1)
void norm_rows(ps_gpu_product_args args)
{
    allow_next_kernel();
    const RowNorm<QUADS> norm(args);
    await_earlier_kernels();
    norm.apply(blockIdx.x, args.normed + (size_t)blockIdx.x * args.input.pitch, FOR_NARROW);
}

template <int QUADS>
void launch_norm(ps_gpu_device *device, const ps_gpu_product_args &args, bool for_narrow)
{
    if (launch_prompt_norm(device, args))
        return;
    launch(device, for_narrow ? norm_rows<QUADS, true> : norm_rows<QUADS, false>, dim3(args.n_rows),
           NORM_THREADS, 0, args);
}

} // namespace

void ps_gpu_product(ps_gpu_device *device, const ps_gpu_product_args *args, unsigned stages)
{
    ps_gpu_product_args product = *args;
    const bool is_narrow = ps_gpu_is_narrow(args->kind, args->n_rows);
    const bool is_short = is_short_row(args->input);
    const bool is_fused =
        stages == (PS_STAGE_NORM | PS_STAGE_MULTIPLY) && is_narrow && is_short && args->n_rows == 1;
    if (stages & PS_STAGE_NORM && !is_fused) {
        ps_gpu_begin_stage(device, PS_STAGE_NORM);
        if (is_short)
            launch_norm<FUSED_NORM_QUADS>(device, *args, is_narrow);
        else
            launch_norm<LONG_NORM_QUADS>(device, *args, is_narrow);
    }
    if (args->norm.kind != PS_NORM_NONE && !is_fused) {
        product.input = {args->normed, args->input.pitch, true};
        product.norm.kind = PS_NORM_NONE;
        product.follows_product = false;
    }
    if (stages & PS_STAGE_MULTIPLY) {
        ps_gpu_begin_stage(device, PS_STAGE_MULTIPLY);
        if (is_narrow && launch_ring_product(device, product))
            return;
        if (is_narrow)
            launch_narrow_product(device, product);
        else if (!launch_prompt_product(device, product) && !launch_batch_product(device, product))
            launch_wide_product(device, product);
    }
}
