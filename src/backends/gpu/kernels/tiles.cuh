/* The layout of weight tiles, and turning them into A fragments. repack.cu writes them.
 *
 * A tile is four steps of 16 inputs, stored lane by lane. Each row of a matrix is multiplied by a
 * power of two that fits it to float16, and `factors` undoes that after the sum.
 *
 * A tile type, here and in code_tile.cuh, is a lane's share of one tile. DEPTH is how many of them
 * a lane keeps in flight when it streams a matrix. HAS_OWN_RECORD promises that a record spans
 * just one tile, which makes addresses cheaper. */
#ifndef PS_BACKENDS_GPU_TILES_CUH
#define PS_BACKENDS_GPU_TILES_CUH

#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"

constexpr int TILE_ROWS = PS_GPU_TILE_ROWS, TILE_COLUMNS = PS_GPU_TILE_COLUMNS, TILE_STEPS = 4;
constexpr int MAX_SLICES = 8;
constexpr int RECORD_BYTES = PS_GPU_SCALE_RECORD_BYTES, NEST_TILES = PS_WEIGHT_NEST / TILE_COLUMNS;

/* Where an element lies when every 32 are stored quarter by quarter, so that a lane gets its pairs
 * of two B fragments in one 16-byte load. */
DEVICE_FN int fragment_slot(int index)
{
    return (index & ~30) | (index & 6) << 2 | (index & 24) >> 2;
}

struct ReadOnce {
    template <class T>
    static DEVICE_FN T at(const char *base, int index)
    {
        return load_once(reinterpret_cast<const T *>(base) + index);
    }
};

struct ReadPlain {
    template <class T>
    static DEVICE_FN T at(const char *base, int index)
    {
        return reinterpret_cast<const T *>(base)[index];
    }
};

struct TileParts {
    const char *codes, *records, *nest;
};

/* Of one tile. A record that spans more than a tile is read with each of them. */
__host__ DEVICE_FN int count_records(const ps_gpu_matrix &matrix)
{
    return matrix.record_shift == 5 ? 2 : 1;
}

/* E4M3 codes. With a 0 above its exponent a code is a float16 that is 256 times too small. A word
 * has two fragments' pairs: one in just those places, and the other in the bits that are left. */
struct Fp8Tile {
    static constexpr int DEPTH = 2;
    static constexpr bool HAS_OWN_RECORD = false;
    uint4 words[2]; /* of each 32 inputs, as are the scales */
    uint2 scales[2];

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &)
    {
        return 1024;
    }

    static __host__ DEVICE_FN int record_bytes(const ps_gpu_matrix &matrix)
    {
        return count_records(matrix) * RECORD_BYTES;
    }

    static __host__ DEVICE_FN int nest_bytes(const ps_gpu_matrix &)
    {
        return 0;
    }

    /* Half of a word, from the codes of an upper and a lower row. */
    static DEVICE_FN uint32_t join(uint32_t upper, uint32_t lower)
    {
        return (upper & 0x80) << 8 | (upper & 0x7f) << 7 | (lower & 0x80) << 7 | (lower & 0x7f);
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &matrix, TileParts from, int lane)
    {
        words[0] = Read::template at<uint4>(from.codes, lane);
        words[1] = Read::template at<uint4>(from.codes, TEAM + lane);
        scales[0] = Read::template at<uint2>(from.records, lane / 4);
        scales[1] =
            Read::template at<uint2>(from.records + record_bytes(matrix) - RECORD_BYTES, lane / 4);
    }

    DEVICE_FN void decode(const ps_gpu_matrix &, int step, uint32_t (&a)[4]) const
    {
        const uint4 &four = words[step / 2];
        const uint32_t two[2] = {step % 2 ? four.z : four.x, step % 2 ? four.w : four.y};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t lower = (two[i] << 1 & 0x80008000) | (two[i] << 7 & 0x3f803f80);
            a[2 * i] = scale_pair(two[i] & 0xbf80bf80, scales[step / 2].x);
            a[2 * i + 1] = scale_pair(lower, scales[step / 2].y);
        }
    }
};

/* float16 fragments, ready for use. */
struct HalfTile {
    static constexpr int DEPTH = 2;
    static constexpr bool HAS_OWN_RECORD = false;
    uint4 steps[TILE_STEPS];

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &)
    {
        return 2048;
    }

    static __host__ DEVICE_FN int record_bytes(const ps_gpu_matrix &)
    {
        return 0;
    }

    static __host__ DEVICE_FN int nest_bytes(const ps_gpu_matrix &)
    {
        return 0;
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &, TileParts from, int lane)
    {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
            steps[step] = Read::template at<uint4>(from.codes, step * TEAM + lane);
    }

    DEVICE_FN void decode(const ps_gpu_matrix &, int step, uint32_t (&a)[4]) const
    {
        a[0] = steps[step].x;
        a[1] = steps[step].y;
        a[2] = steps[step].z;
        a[3] = steps[step].w;
    }
};

/* The tiles of 16 rows, from the first input to the last. */
template <class Tile>
struct TileRow {
    const ps_gpu_matrix &matrix;
    const char *first_codes, *first_records;

    /* `offset` is in bytes, from the matrix to the expert's that is meant. */
    DEVICE_FN TileRow(const ps_gpu_matrix &of, int row_tile, size_t offset = 0)
        : matrix(of), first_codes(of.codes + offset +
                                  (size_t)row_tile * of.column_tiles * Tile::code_bytes(of)),
          first_records(of.scales + offset + (size_t)row_tile * of.n_records * RECORD_BYTES)
    {
    }

    DEVICE_FN const char *codes(int column_tile) const
    {
        return first_codes + (ptrdiff_t)column_tile * Tile::code_bytes(matrix);
    }

    DEVICE_FN const char *records(int column_tile) const
    {
        if (Tile::HAS_OWN_RECORD)
            return first_records + (ptrdiff_t)column_tile * RECORD_BYTES;
        return first_records + (column_tile * TILE_COLUMNS >> matrix.record_shift) * RECORD_BYTES;
    }

    DEVICE_FN const char *nest(int column_tile) const
    {
        const unsigned n_before = matrix.column_tiles * (Tile::record_bytes(matrix) / RECORD_BYTES);
        return first_records +
               (size_t)(n_before + (unsigned)column_tile / NEST_TILES) * RECORD_BYTES;
    }

    DEVICE_FN void load(Tile &tile, int column_tile, int lane) const
    {
        tile.template load<ReadOnce>(
            matrix, {codes(column_tile), records(column_tile), nest(column_tile)}, lane);
    }

    /* Asks for the tiles from `begin` up to `end` to be brought into the L2 cache. */
    DEVICE_FN void prefetch_tiles(int begin, int end) const
    {
        if (begin >= end)
            return;
        prefetch(codes(begin), codes(end) - codes(begin));
        if (Tile::record_bytes(matrix))
            prefetch(records(begin),
                     records(end - 1) + Tile::record_bytes(matrix) - records(begin));
        if (Tile::nest_bytes(matrix))
            prefetch(nest(begin), nest(end - 1) + RECORD_BYTES - nest(begin));
    }
};

#endif
