/* The layout of weight tiles, and turning them into A fragments. repack.cu writes them.
 *
 * A tile is four steps of 16 inputs, stored lane by lane. Each row of a matrix is multiplied by a
 * power of two that fits it to float16, and `factors` undoes that after the sum.
 *
 * A code in the low bits of a float16 is the subnormal code * 2^-24. With the scale stored 2^24
 * times too large, a mask and one multiply-add give two weights, each rounded once.
 *
 * For each step a lane has a word of eight nibbles: fragment f's pair is in nibbles f and f + 4.
 * Codes of more than 4 bits have a second such word for their high bits. Nibbles with only one or
 * two bits in use are stored four or two words to a word. */
#ifndef PS_BACKENDS_GPU_TILES_CUH
#define PS_BACKENDS_GPU_TILES_CUH

#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"

constexpr int TILE_ROWS = PS_GPU_TILE_ROWS, TILE_COLUMNS = PS_GPU_TILE_COLUMNS, TILE_STEPS = 4;
constexpr int MAX_SLICES = 8;
constexpr int RECORD_BYTES = PS_GPU_SCALE_RECORD_BYTES; /* (scale, bias) of each of 16 rows */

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

/* Each of the four layouts is a lane's share of one tile. DEPTH is how many of them a lane keeps
 * in flight when it streams a matrix. */

/* 4 bits in groups of 64 or 128. The lower rows' nibbles are used where they lie, which makes them
 * 16 times too large, and their factors make up for it. */
struct NibbleTile {
    static constexpr int DEPTH = 4;
    uint4 words;
    uint2 scales;

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &)
    {
        return 512;
    }

    static __host__ DEVICE_FN int scale_bytes(const ps_gpu_matrix &)
    {
        return RECORD_BYTES;
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &, const char *codes, const char *records, int lane)
    {
        words = Read::template at<uint4>(codes, lane);
        scales = Read::template at<uint2>(records, lane / 4);
    }

    DEVICE_FN void decode(const ps_gpu_matrix &, int step, uint32_t (&a)[4]) const
    {
        const uint32_t word = step == 0   ? words.x
                              : step == 1 ? words.y
                              : step == 2 ? words.z
                                          : words.w;
        a[0] = scale_pair(word & 0x000f000f, scales.x);
        a[1] = scale_pair(word & 0x00f000f0, scales.y);
        a[2] = scale_pair(word >> 8 & 0x000f000f, scales.x);
        a[3] = scale_pair(word >> 8 & 0x00f000f0, scales.y);
    }
};

/* Any other codes, as planes of 4, 4, 2 and 1 bits, of which a width uses one or two. */
struct PlaneTile {
    static constexpr int DEPTH = 2;
    uint4 low, high;
    uint2 scales[2]; /* of each 32 inputs */

    static __host__ DEVICE_FN int low_bits(int bits)
    {
        return bits < 4 ? 2 : 4;
    }

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &matrix)
    {
        return 128 * matrix.bits;
    }

    static __host__ DEVICE_FN int scale_bytes(const ps_gpu_matrix &matrix)
    {
        return matrix.group_shift == 5 ? 2 * RECORD_BYTES : RECORD_BYTES;
    }

    template <class Read>
    static DEVICE_FN void load_plane(uint4 &plane, const char *codes, int bits, int lane)
    {
        plane = make_uint4(0, 0, 0, 0);
        if (bits == 4) {
            plane = Read::template at<uint4>(codes, lane);
        } else if (bits == 2) {
            const uint2 words = Read::template at<uint2>(codes, lane);
            plane.x = words.x;
            plane.y = words.y;
        } else if (bits == 1) {
            plane.x = Read::template at<uint32_t>(codes, lane);
        }
    }

    static DEVICE_FN uint32_t nibbles(const uint4 &plane, int bits, int step)
    {
        if (bits == 4)
            return step == 0 ? plane.x : step == 1 ? plane.y : step == 2 ? plane.z : plane.w;
        if (bits == 2)
            return (step < 2 ? plane.x : plane.y) >> step % 2 * 2 & 0x33333333;
        return plane.x >> step & 0x11111111;
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &matrix, const char *codes, const char *records,
                        int lane)
    {
        const int n_low = low_bits(matrix.bits);
        load_plane<Read>(low, codes, n_low, lane);
        load_plane<Read>(high, codes + 128 * n_low, matrix.bits - n_low, lane);
        scales[0] = Read::template at<uint2>(records, lane / 4);
        scales[1] =
            Read::template at<uint2>(records + scale_bytes(matrix) - RECORD_BYTES, lane / 4);
    }

    DEVICE_FN void decode(const ps_gpu_matrix &matrix, int step, uint32_t (&a)[4]) const
    {
        const int n_low = low_bits(matrix.bits);
        const uint32_t lows = nibbles(low, n_low, step);
        const uint32_t highs = nibbles(high, matrix.bits - n_low, step);
        const uint32_t upper_rows = (lows & 0x0f0f0f0f) | (highs & 0x0f0f0f0f) << n_low;
        const uint32_t lower_rows = (lows >> 4 & 0x0f0f0f0f) | (highs >> 4 & 0x0f0f0f0f) << n_low;
        a[0] = scale_pair(upper_rows & 0x00ff00ff, scales[step / 2].x);
        a[1] = scale_pair(lower_rows & 0x00ff00ff, scales[step / 2].y);
        a[2] = scale_pair(upper_rows >> 8 & 0x00ff00ff, scales[step / 2].x);
        a[3] = scale_pair(lower_rows >> 8 & 0x00ff00ff, scales[step / 2].y);
    }
};

/* E4M3 codes. With a 0 above its exponent a code is a float16 that is 256 times too small. A word
 * has two fragments' pairs: one in just those places, and the other in the bits that are left. */
struct Fp8Tile {
    static constexpr int DEPTH = 2;
    uint4 words[2]; /* of each 32 inputs, as are the scales */
    uint2 scales[2];

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &)
    {
        return 1024;
    }

    static __host__ DEVICE_FN int scale_bytes(const ps_gpu_matrix &matrix)
    {
        return PlaneTile::scale_bytes(matrix);
    }

    /* Half of a word, from the codes of an upper and a lower row. */
    static DEVICE_FN uint32_t join(uint32_t upper, uint32_t lower)
    {
        return (upper & 0x80) << 8 | (upper & 0x7f) << 7 | (lower & 0x80) << 7 | (lower & 0x7f);
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &matrix, const char *codes, const char *records,
                        int lane)
    {
        words[0] = Read::template at<uint4>(codes, lane);
        words[1] = Read::template at<uint4>(codes, TEAM + lane);
        scales[0] = Read::template at<uint2>(records, lane / 4);
        scales[1] =
            Read::template at<uint2>(records + scale_bytes(matrix) - RECORD_BYTES, lane / 4);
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
    uint4 steps[TILE_STEPS];

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &)
    {
        return 2048;
    }

    static __host__ DEVICE_FN int scale_bytes(const ps_gpu_matrix &)
    {
        return 0;
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &, const char *codes, const char *, int lane)
    {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
            steps[step] = Read::template at<uint4>(codes, step * TEAM + lane);
    }

    DEVICE_FN void decode(const ps_gpu_matrix &, int step, uint32_t (&a)[4]) const
    {
        a[0] = steps[step].x;
        a[1] = steps[step].y;
        a[2] = steps[step].z;
        a[3] = steps[step].w;
    }
};

__host__ DEVICE_FN bool has_nibble_tiles(const ps_gpu_matrix &matrix)
{
    return matrix.bits == 4 && matrix.group_shift > 5;
}

/* Calls `use` with an empty tile of the matrix's layout, to pick a kernel by its type. */
template <class Use>
void with_tile_type(const ps_gpu_matrix &matrix, Use use)
{
    if (matrix.bits == 16)
        use(HalfTile{});
    else if (matrix.is_fp8)
        use(Fp8Tile{});
    else if (has_nibble_tiles(matrix))
        use(NibbleTile{});
    else
        use(PlaneTile{});
}

/* The tiles of 16 rows, from the first input to the last. */
template <class Tile>
struct TileRow {
    const ps_gpu_matrix &matrix;
    const char *first_codes, *first_records;

    /* `offset` is in bytes, from the matrix to the expert's that is meant. */
    DEVICE_FN TileRow(const ps_gpu_matrix &of, int row_tile, size_t offset = 0)
        : matrix(of), first_codes(of.codes + offset +
                                  (size_t)row_tile * of.column_tiles * Tile::code_bytes(of)),
          first_records(of.scales + offset + (size_t)row_tile * of.n_groups * RECORD_BYTES)
    {
    }

    DEVICE_FN const char *codes(int column_tile) const
    {
        return first_codes + column_tile * Tile::code_bytes(matrix);
    }

    DEVICE_FN const char *records(int column_tile) const
    {
        return first_records + (column_tile * TILE_COLUMNS >> matrix.group_shift) * RECORD_BYTES;
    }

    DEVICE_FN void load(Tile &tile, int column_tile, int lane) const
    {
        tile.template load<ReadOnce>(matrix, codes(column_tile), records(column_tile), lane);
    }

    /* Asks for the tiles from `begin` up to `end` to be brought into the L2 cache. */
    DEVICE_FN void prefetch_tiles(int begin, int end) const
    {
        if (begin >= end)
            return;
        prefetch(codes(begin), codes(end) - codes(begin));
        if (Tile::scale_bytes(matrix))
            prefetch(records(begin), records(end - 1) + Tile::scale_bytes(matrix) - records(begin));
    }
};

#endif
