/* The yardstick for decoding: a kernel that does nothing but read. */
#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"

namespace
{

constexpr int THREADS = 256, OWN_PIECES = 8;

struct Region {
    uint4 *pieces;
    size_t n_pieces;
};

KERNEL(THREADS, 1) void read_zeros(Region region)
{
    await_earlier_kernels();
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < OWN_PIECES; i++) {
        const size_t index = ((size_t)blockIdx.x * OWN_PIECES + i) * THREADS + threadIdx.x;
        const uint4 piece = load_once(region.pieces + (index < region.n_pieces ? index : 0));
        seen |= piece.x | piece.y | piece.z | piece.w;
    }
    if (seen) /* never, but the compiler can't drop the loads */
        region.pieces->x = seen;
}

} // namespace

void ps_gpu_read_zeros(ps_gpu_device *device, void *memory, size_t size)
{
    const Region region = {static_cast<uint4 *>(memory), size / sizeof(uint4)};
    const size_t n_blocks = PS_CEIL_DIV(region.n_pieces, (size_t)THREADS * OWN_PIECES);
    launch(device, read_zeros, dim3(n_blocks), THREADS, 0, region);
}
