/* The product for a few generated rows, which is bound by reading the weights. Each team streams
 * one slice of one row of tiles straight into registers, and a block holds all of a row's slices.
 */
#include "backends/gpu/kernels/product.cuh"

namespace
{

constexpr int THREADS = NORM_THREADS, TEAMS = THREADS / TEAM;
static_assert(TEAMS == MAX_SLICES, "a block holds all the slices of a sum");

/* One team's sums, [rows, 16 outputs], of its slice. */
template <class Tile, int OCTETS>
struct SliceStream {
    static constexpr int DEPTH = Tile::DEPTH;
    TileRow<Tile> tiles;
    int begin, end;
    Tile ahead[DEPTH];

    DEVICE_FN SliceStream(const ps_gpu_matrix &matrix, int row_tile, int slice)
        : tiles(matrix, row_tile), begin(slice_start(matrix, slice, matrix.n_slices)),
          end(slice_start(matrix, slice + 1, matrix.n_slices))
    {
#pragma unroll
        for (int d = 0; d < DEPTH; d++)
            if (begin + d < end)
                tiles.load(ahead[d], begin + d, team_lane());
    }

    DEVICE_FN void multiply(const uint16_t *input, int pitch, int n_rows, float (&sums)[OCTETS][4])
    {
        const uint4 *rows[OCTETS];
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const int row = min(octet * 8 + team_lane() / 4, n_rows - 1);
            rows[octet] = reinterpret_cast<const uint4 *>(input + row * pitch) + team_lane() % 4;
        }
        int first = begin;
        for (; first + 2 * DEPTH <= end; first += DEPTH)
            multiply_run<true>(rows, first, sums);
        for (; first < end; first += DEPTH)
            multiply_run<false>(rows, first, sums);
    }

    /* DEPTH tiles, each replaced by a load of the one that is DEPTH further on. */
    template <bool FAR_FROM_END>
    DEVICE_FN void multiply_run(const uint4 *(&rows)[OCTETS], int first, float (&sums)[OCTETS][4])
    {
        uint4 inputs[DEPTH][OCTETS][2];
#pragma unroll
        for (int i = 0; i < DEPTH * OCTETS * 2; i++) {
            const int d = i / 2 / OCTETS, octet = i / 2 % OCTETS, half = i % 2;
            const int column_tile = FAR_FROM_END ? first + d : min(first + d, end - 1);
            inputs[d][octet][half] = rows[octet][column_tile * 8 + half * 4];
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (!FAR_FROM_END && first + d >= end)
                break;
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++) {
                uint32_t a[4];
                ahead[d].decode(tiles.matrix, step, a);
#pragma unroll
                for (int octet = 0; octet < OCTETS; octet++) {
                    const uint4 &b = inputs[d][octet][step / 2];
                    multiply_tile(sums[octet], a, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
                }
            }
            if (FAR_FROM_END || first + d + DEPTH < end)
                tiles.load(ahead[d], first + d + DEPTH, team_lane());
        }
    }
};

/* Room for a third block would cost spills, and 7% of an H100's speed. */
template <class Tile, int OCTETS, bool WITH_NORM>
KERNEL(THREADS, 2)
void narrow_product(ps_gpu_product_args product)
{
    /* [slice, row, the block's matrix rows], with n_slices * block_tiles = TEAMS */
    __shared__ float slice_sums[TEAMS * OCTETS * 8 * TILE_ROWS];
    const ps_gpu_matrix &matrix = product.matrix;
    const int slice_shift = __ffs(matrix.n_slices) - 1, block_tiles = TEAMS >> slice_shift;
    const int slice = team_index() & (matrix.n_slices - 1), tile = team_index() >> slice_shift;
    const int first_tile = blockIdx.x * block_tiles;

    allow_next_kernel();
    SliceStream<Tile, OCTETS> stream(matrix, min(first_tile + tile, matrix.row_tiles - 1), slice);
    const int output_shift = 7 - slice_shift - matrix.gated; /* of the block's count of outputs */
    const int own_output = threadIdx.x & ((1 << output_shift) - 1);
    const int own_row = threadIdx.x >> output_shift;
    const OutputColumn column(product, (blockIdx.x << output_shift) + own_output, true);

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
    const bool finishes = column.exists && own_row < product.n_rows;
    float residual = finishes ? column.residual(own_row) : 0;

    float sums[OCTETS][4] = {};
    stream.multiply(input, product.input.pitch, product.n_rows, sums);

    const int row_stride = block_tiles * TILE_ROWS, slice_stride = OCTETS * 8 * row_stride;
#pragma unroll
    for (int i = 0; i < OCTETS * 4; i++) {
        const int row = i / 4 * 8 + team_lane() % 4 * 2 + i % 2;
        const int matrix_row = tile * TILE_ROWS + i % 4 / 2 * 8 + team_lane() / 4;
        slice_sums[slice * slice_stride + row * row_stride + matrix_row] = sums[i / 4][i % 4];
    }
    __syncthreads();
    if (!finishes)
        return;
    const float *own_sums = slice_sums + (column.matrix_row - first_tile * TILE_ROWS);
#pragma unroll 1
    for (int row = own_row; row < product.n_rows; row += THREADS >> output_shift) {
        if (row != own_row)
            residual = column.residual(row);
        column.store(row, residual, own_sums + row * row_stride, slice_stride, matrix.n_slices);
    }
}

} // namespace

void launch_narrow_product(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    static_assert(PS_GPU_NARROW_ROWS == 16, "one or two octets of rows");
    const dim3 grid(PS_CEIL_DIV(args.matrix.row_tiles, TEAMS / args.matrix.n_slices));
    with_tile_type(args.matrix, [&](auto tile) {
        using Tile = decltype(tile);
        if (args.norm.kind != PS_NORM_NONE)
            launch(device, narrow_product<Tile, 1, true>, grid, THREADS,
                   sizeof(uint16_t) * args.input.pitch, args);
        else if (args.n_rows <= 8)
            launch(device, narrow_product<Tile, 1, false>, grid, THREADS, 0, args);
        else
            launch(device, narrow_product<Tile, 2, false>, grid, THREADS, 0, args);
    });
}
