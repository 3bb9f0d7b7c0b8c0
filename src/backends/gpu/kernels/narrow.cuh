/* The product for a few generated rows, which is bound by reading the weights. Each team streams
 * one slice of one row of tiles straight into registers, and a block holds all of a row's slices.
 */
#ifndef PS_BACKENDS_GPU_NARROW_CUH
#define PS_BACKENDS_GPU_NARROW_CUH

#include <type_traits>

#include "backends/gpu/kernels/product.cuh"

constexpr int NARROW_THREADS = NORM_THREADS, NARROW_TEAMS = NARROW_THREADS / TEAM;
static_assert(NARROW_TEAMS == MAX_SLICES, "a block holds all the slices of a sum");
/* Room for a third block would cost spills, and 7% of an H100's speed. */
constexpr int NARROW_BLOCKS_AT_ONCE = 2;

inline int count_narrow_blocks(const ps_gpu_matrix &matrix)
{
    return PS_CEIL_DIV(matrix.row_tiles, NARROW_TEAMS / matrix.n_slices);
}

/* One team's sums, [rows, 16 outputs], of its slice. Where teams share a wave, they all take as
 * many turns as the longest slice has tiles. A team with one less repeats its last and drops the
 * result. */
template <class Tile, int OCTETS>
struct SliceStream {
    /* The inputs of two octets leave registers only for the smallest tiles' full depth. */
    static constexpr int DEPTH =
        OCTETS == 1 || std::is_same_v<Tile, Affine4Tile> || std::is_same_v<Tile, Q4Tile>
            ? Tile::DEPTH
            : 2;
    TileRow<Tile> tiles;
    int begin, end, end_turn;
    Tile ahead[DEPTH];

    DEVICE_FN SliceStream(const ps_gpu_matrix &matrix, int row_tile, int slice, size_t offset)
        : tiles(matrix, row_tile, offset), begin(slice_start(matrix, slice, matrix.n_slices)),
          end(slice_start(matrix, slice + 1, matrix.n_slices)),
          end_turn(wave_size() == TEAM ? end : begin + count_turns(matrix))
    {
#pragma unroll
        for (int d = 0; d < DEPTH; d++)
            if (begin + d < end_turn)
                load(d, begin + d);
    }

    /* Keeps memory busy while the block waits for earlier kernels. On an H200 8 rows gain 2%, and
     * lose it again with three times as much. */
    DEVICE_FN void prefetch_more() const
    {
        const int first = begin + DEPTH, n_tiles = 4096 / Tile::code_bytes(tiles.matrix);
        if (team_lane() == 0)
            tiles.prefetch_tiles(first, min(first + n_tiles, end));
    }

    static DEVICE_FN int count_turns(const ps_gpu_matrix &matrix)
    {
        return (matrix.column_tiles + matrix.n_slices - 1) >> exponent_of(matrix.n_slices);
    }

    DEVICE_FN void load(int d, int turn)
    {
        tiles.load(ahead[d], repeat_last(turn, end - 1), team_lane());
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
        for (; first + 2 * DEPTH <= end_turn; first += DEPTH)
            multiply_run<true>(rows, first, sums);
        for (; first < end_turn; first += DEPTH)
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
            if (!FAR_FROM_END && first + d >= end_turn)
                break;
            float before[OCTETS][4];
#pragma unroll
            for (int i = 0; i < OCTETS * 4; i++)
                before[i / 4][i % 4] = sums[i / 4][i % 4];
            multiply_steps_of(ahead[d], tiles.matrix, inputs[d], sums);
            const bool is_repeat = wave_size() > TEAM && !FAR_FROM_END && first + d >= end;
#pragma unroll
            for (int i = 0; i < OCTETS * 4; i++)
                sums[i / 4][i % 4] = is_repeat ? before[i / 4][i % 4] : sums[i / 4][i % 4];
            if (FAR_FROM_END || first + d + DEPTH < end_turn)
                load(d, first + d + DEPTH);
        }
    }
};

/* One block of a product. Making it starts its loads of weights. */
template <class Tile, int OCTETS>
struct NarrowBlock {
    const ps_gpu_product_args &product;
    int slice_shift, block_tiles, slice, tile, first_tile;
    SliceStream<Tile, OCTETS> stream;
    int output_shift; /* of the block's count of outputs */
    OutputColumn column;

    DEVICE_FN NarrowBlock(const ps_gpu_product_args &of, int index, int expert)
        : product(of), slice_shift(exponent_of(of.matrix.n_slices)),
          block_tiles(NARROW_TEAMS >> slice_shift), slice(team_index() & (of.matrix.n_slices - 1)),
          tile(team_index() >> slice_shift), first_tile(index * block_tiles),
          stream(of.matrix, min(first_tile + tile, of.matrix.row_tiles - 1), slice,
                 offset_of(of, expert)),
          output_shift(7 - slice_shift - of.matrix.gated),
          column(of, (index << output_shift) + (threadIdx.x & ((1 << output_shift) - 1)), true,
                 expert)
    {
    }

    /* `input` starts at the row whose result is the output's `first_row`. */
    DEVICE_FN void multiply(const uint16_t *input, int first_row, int n_rows)
    {
        /* [slice, row, the block's matrix rows], with n_slices * block_tiles = NARROW_TEAMS */
        SHARED(float[NARROW_TEAMS * OCTETS * 8 * TILE_ROWS], slice_sums);
        const int own_row = threadIdx.x >> output_shift;
        const bool finishes = column.exists && own_row < n_rows;
        float residual = finishes ? column.residual(first_row + own_row) : 0;

        float sums[OCTETS][4] = {};
        stream.multiply(input, product.input.pitch, n_rows, sums);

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
        for (int row = own_row; row < n_rows; row += NARROW_THREADS >> output_shift) {
            if (row != own_row)
                residual = column.residual(first_row + row);
            column.store(first_row + row, residual, own_sums + row * row_stride, slice_stride,
                         product.matrix.n_slices);
        }
    }
};

#endif
