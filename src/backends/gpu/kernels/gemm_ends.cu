/* What comes before and after a library's product, for gemm.h. */
#include "backends/gpu/gemm.h"
#include "backends/gpu/kernels/product.cuh"

namespace
{

constexpr int THREADS = 256;

struct UnpackArgs {
    ps_gpu_matrix matrix;
    uint32_t *pairs;
};

/* A block for each 16 rows. portable.cuh gives the places of a lane's pairs. */
template <class Tile>
KERNEL(THREADS, 1)
void unpack_rows(UnpackArgs args)
{
    constexpr int TILE_PAIRS = TILE_COLUMNS / 2, STEP_PAIRS = TILE_PAIRS / TILE_STEPS;
    const TileRow<Tile> source(args.matrix, blockIdx.x);
    const int lane = team_lane(), n_tiles = args.matrix.column_tiles;
    const size_t pitch = (size_t)n_tiles * TILE_PAIRS;
    uint32_t *own = args.pairs + (blockIdx.x * TILE_ROWS + lane / 4) * pitch + lane % 4;
    await_earlier_kernels();
    for (int column = team_index(); column < n_tiles; column += THREADS / TEAM) {
        Tile tile;
        source.load(tile, column, lane);
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            uint32_t a[4];
            tile.decode(args.matrix, step, a);
#pragma unroll
            for (int i = 0; i < 4; i++)
                own[i % 2 * 8 * pitch + column * TILE_PAIRS + step * STEP_PAIRS + i / 2 * 4] = a[i];
        }
    }
}

struct FinishArgs {
    ps_gpu_product_args product;
    const float *sums;
    int first_row, n_rows;
};

constexpr int FINISHED_ROWS = 16; /* by each block */

KERNEL(THREADS, 1) void finish_sums(FinishArgs args)
{
    const OutputColumn column(args.product, blockIdx.x * THREADS + threadIdx.x, false);
    const size_t pitch = (size_t)args.product.matrix.row_tiles * TILE_ROWS;
    const int first = blockIdx.y * FINISHED_ROWS, end = min(first + FINISHED_ROWS, args.n_rows);
    await_earlier_kernels();
    for (int row = first; row < end && column.exists; row++)
        column.store(args.first_row + row, column.residual(args.first_row + row),
                     args.sums + row * pitch + column.matrix_row, 0, 1);
}

} // namespace

void ps_gpu_unpack_rows(ps_gpu_device *device, const ps_gpu_matrix *matrix, void *rows)
{
    with_tile_type<Affine4Tile, Q4KTile>(*matrix, [&](auto tile) {
        launch(device, unpack_rows<decltype(tile)>, dim3(matrix->row_tiles), THREADS, 0,
               UnpackArgs{*matrix, static_cast<uint32_t *>(rows)});
    });
}

void ps_gpu_finish_sums(ps_gpu_device *device, const ps_gpu_product_args *product,
                        const float *sums, int32_t first_row, int32_t n_rows)
{
    const dim3 grid(PS_CEIL_DIV(product->matrix.n_outputs, THREADS),
                    PS_CEIL_DIV(n_rows, FINISHED_ROWS));
    launch(device, finish_sums, grid, THREADS, 0, FinishArgs{*product, sums, first_row, n_rows});
}
