/* Unpacks a matrix's tiles once, for copies.h. */
#include "backends/gpu/copies.h"
#include "backends/gpu/kernels/tile_types.cuh"

namespace
{

constexpr int THREADS = 256;

struct DequantiseArgs {
    ps_gpu_matrix matrix;
    char *codes;
};

/* A block for each 16 rows. */
template <class Tile>
KERNEL(THREADS, 1)
void dequantise(DequantiseArgs args)
{
    const ps_gpu_matrix &matrix = args.matrix;
    const TileRow<Tile> source(matrix, blockIdx.x);
    await_earlier_kernels();
    for (int column = team_index(); column < matrix.column_tiles; column += THREADS / TEAM) {
        const size_t index = (size_t)blockIdx.x * matrix.column_tiles + column;
        auto *steps = reinterpret_cast<uint4 *>(args.codes + index * HalfTile::code_bytes(matrix));
        Tile tile;
        source.load(tile, column, team_lane());
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            uint32_t a[4];
            tile.decode(matrix, step, a);
            steps[step * TEAM + team_lane()] = make_uint4(a[0], a[1], a[2], a[3]);
        }
    }
}

} // namespace

void ps_gpu_dequantise(ps_gpu_device *device, const ps_gpu_matrix *matrix, char *codes)
{
    with_tile_type(*matrix, [&](auto tile) {
        launch(device, dequantise<decltype(tile)>, dim3(matrix->row_tiles), THREADS, 0,
               DequantiseArgs{*matrix, codes});
    });
}
