/* One team's slice of a row of tiles, times a single input row in shared memory. The sum is that of
 * every product of generated rows. */
#ifndef PS_BACKENDS_GPU_EXPERTS_STREAM_CUH
#define PS_BACKENDS_GPU_EXPERTS_STREAM_CUH

#include "backends/gpu/kernels/product.cuh"

/* Makes the compiler work out a value here, and not again where it is used. */
template <class T>
DEVICE_FN T pinned(T value)
{
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(value));
    else
        asm volatile("" : "+r"(value));
#endif
    return value;
}

/* Likewise for shared memory, whose addresses Hopper would read from a slow special register. */
template <class T>
DEVICE_FN T *pinned_shared(T *shared)
{
#if HAS_DEPENDENT_LAUNCH
    return static_cast<T *>(__cvta_shared_to_generic(same_in_team(shared_address(shared))));
#else
    return shared;
#endif
}

/* MLX's usual format, whose records' addresses need no arithmetic. */
struct Group64Tile : Affine4Tile {
    static constexpr bool HAS_OWN_RECORD = true;

    static bool suits(const ps_gpu_matrix &matrix)
    {
        return Affine4Tile::suits(matrix) && 1 << matrix.record_shift == TILE_COLUMNS;
    }
};

/* Teams that share a wave take as many turns as the longest slice has tiles. One with a tile less
 * repeats its last and drops the result. */
template <class Tile, int DEPTH>
struct RowStream {
    TileRow<Tile> tiles;
    int begin, n_tiles, n_turns; /* from the run of DEPTH tiles that is under way */
    const char *codes;           /* the lane's 16 bytes of the tile `begin` */
    Tile ahead[DEPTH];

    /* All that can be done before the expert is known. */
    DEVICE_FN RowStream(const ps_gpu_matrix &matrix, int row_tile, int slice)
        : tiles(matrix, row_tile), begin(pinned(slice_start(matrix, slice, matrix.n_slices))),
          n_tiles(pinned(slice_start(matrix, slice + 1, matrix.n_slices) - begin)),
          n_turns(wave_size() == TEAM ? n_tiles
                                      : PS_CEIL_DIV(matrix.column_tiles, matrix.n_slices)),
          codes(pinned(tiles.codes(begin) + team_lane() * 16))
    {
        tiles.first_records = pinned(tiles.first_records);
    }

    /* Starts the loads of the first tiles. `offset` is as for a TileRow. */
    DEVICE_FN void start(size_t offset, bool has_work)
    {
        const int in_record = team_lane() / 4 * 8; /* which `load` then needn't add */
        codes = pinned(codes + offset);
        tiles.first_codes += offset;
        tiles.first_records = pinned(tiles.first_records + offset + in_record) - in_record;
        if (!has_work)
            n_tiles = n_turns = 0;
#pragma unroll
        for (int d = 0; d < DEPTH; d++)
            load(d, d);
    }

    /* Asks for the slice's other tiles to be brought into the L2 cache. */
    DEVICE_FN void prefetch_rest() const
    {
        if (team_lane() == 0)
            tiles.prefetch_tiles(begin + DEPTH, begin + n_tiles);
    }

    DEVICE_FN void load(int d, int turn)
    {
        const int tile = repeat_last(turn, n_tiles - 1);
        const TileParts parts = {codes + tile * Tile::code_bytes(tiles.matrix) - team_lane() * 16,
                                 tiles.records(begin + tile), tiles.nest(begin + tile)};
        if (turn < n_turns)
            ahead[d].template load<ReadOnce>(tiles.matrix, parts, team_lane());
    }

    /* Leaves a sum for each of the tiles' rows. */
    DEVICE_FN void multiply(const uint16_t *input, float (&of_rows)[TILE_ROWS])
    {
        const uint4 *pieces = reinterpret_cast<const uint4 *>(input) + team_lane() % 4;
        float sums[1][4] = {};
#pragma unroll 1
        while (n_turns > 0) {
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (d >= n_turns && is_amd())
                    continue; /* with a second way out, HIP wouldn't unroll the loop */
                if (d >= n_turns)
                    break;
                const float upper = sums[0][0], lower = sums[0][2];
                const uint4 *own = pieces + (begin + repeat_last(d, n_tiles - 1)) * 8;
                const uint4 inputs[1][2] = {{own[0], own[4]}};
                multiply_steps_of(ahead[d], tiles.matrix, inputs, sums);
                if (wave_size() > TEAM && d >= n_tiles) {
                    sums[0][0] = upper;
                    sums[0][2] = lower;
                }
                load(d, d + DEPTH);
            }
            begin += DEPTH;
            n_tiles -= DEPTH;
            n_turns -= DEPTH;
            codes += DEPTH * Tile::code_bytes(tiles.matrix);
        }
        if (team_lane() % 4 == 0) {
            of_rows[team_lane() / 4] = sums[0][0];
            of_rows[team_lane() / 4 + 8] = sums[0][2];
        }
    }
};

#endif
