/* The kernels of narrow.cuh's product: for up to 16 rows, or for groups of 8. */
#include "backends/gpu/kernels/narrow.cuh"

namespace
{

template <class Tile, int OCTETS, bool WITH_NORM>
KERNEL(NARROW_THREADS, NARROW_BLOCKS_AT_ONCE)
void narrow_product(ps_gpu_product_args product)
{
    allow_next_kernel();
    NarrowBlock<Tile, OCTETS> block(product, blockIdx.x, 0);
    block.stream.prefetch_more();
    const uint16_t *input = static_cast<const uint16_t *>(product.input.data);
    if constexpr (WITH_NORM) {
        uint16_t *normed = reinterpret_cast<uint16_t *>(dynamic_shared());
        const RowNorm<FUSED_NORM_QUADS> norm(product);
        await_earlier_kernels();
        norm.apply(0, normed, true);
        __syncthreads();
        input = normed;
    } else {
        await_earlier_kernels();
    }
    block.multiply(input, 0, product.n_rows);
}

template <class Tile>
KERNEL(NARROW_THREADS, NARROW_BLOCKS_AT_ONCE)
void narrow_groups(ps_gpu_product_args product)
{
    allow_next_kernel();
    await_earlier_kernels();
    const BlockWork work = BlockWork::of_group(product, NARROW_TEAMS / product.matrix.n_slices);
    if (work.first_row == work.end_row)
        return;
    const uint16_t *input = static_cast<const uint16_t *>(product.input.data);
    NarrowBlock<Tile, PS_GPU_MIN_GROUP_ROWS / 8>(product, work.index, work.expert)
        .multiply(input + (size_t)work.first_row * product.input.pitch, work.first_row,
                  work.end_row - work.first_row);
}

} // namespace

void launch_narrow_product(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    static_assert(PS_GPU_NARROW_ROWS == 16, "one or two octets of rows");
    const dim3 grid(count_narrow_blocks(args.matrix) * (args.groups ? args.n_groups : 1));
    with_tuned_tile_type(args.matrix, [&](auto tile) {
        using Tile = decltype(tile);
        auto kernel =
            args.n_rows <= 8 ? narrow_product<Tile, 1, false> : narrow_product<Tile, 2, false>;
        const bool has_norm = args.norm.kind != PS_NORM_NONE;
        if (has_norm)
            kernel = narrow_product<Tile, 1, true>;
        if (args.groups)
            kernel = narrow_groups<Tile>;
        launch(device, kernel, grid, NARROW_THREADS,
               has_norm ? sizeof(uint16_t) * args.input.pitch : 0, args);
    });
}
