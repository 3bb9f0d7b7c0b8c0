/* Tiles of codes that stand for whole numbers: MLX's formats and GGUF's.
 *
 * A code in the low bits of a float16 is the subnormal code * 2^-24. With the scale stored 2^24
 * times too large, a mask and one multiply-add give two weights, each rounded once.
 *
 * For each step a lane has a word of eight nibbles: fragment f's pair is in nibbles f and f + 4.
 * Codes of more than 4 bits have a second such word for their high bits. Nibbles with only one or
 * two bits in use are stored four or two words to a word. */
#ifndef PS_BACKENDS_GPU_CODE_TILE_CUH
#define PS_BACKENDS_GPU_CODE_TILE_CUH

#include "backends/gpu/kernels/tiles.cuh"

/* A factor is stored plus this, as an IQ4 level is looked up. */
constexpr int BYTE_CENTRE = 128;
/* A nest's bias is stored 2 to the this too large, which keeps it clear of the subnormals. */
constexpr int NEST_BIAS_SHIFT = 14;

__host__ DEVICE_FN bool are_factors(int records)
{
    return records == PS_GPU_RECORDS_FACTOR_PAIRS || records == PS_GPU_RECORDS_FACTORS;
}

__host__ DEVICE_FN int low_plane_bits(int bits)
{
    return bits < 4 ? 2 : 4;
}

/* A level of 1, as the fragments of a tile's upper or lower 8 rows hold it, is 2 to the minus this.
 * The lower rows' codes of 4 bits are used where they lie, 16 times too large. */
DEVICE_FN int level_shift(int bits, int levels, bool is_lower)
{
    return levels == PS_LEVELS_E2M1                           ? 15
           : bits == 4 && levels != PS_LEVELS_IQ4 && is_lower ? 20
                                                              : 24;
}

/* What a fragment holds, in levels, for a weight of 0. */
DEVICE_FN int level_centre(int bits, int levels)
{
    return levels == PS_LEVELS_CENTRED ? 1 << (bits - 1)
           : levels == PS_LEVELS_IQ4   ? BYTE_CENTRE
                                       : 0;
}

/* The bits of `first` where the mask has ones, and else those of `second`: one instruction. */
DEVICE_FN uint32_t blend(uint32_t mask, uint32_t first, uint32_t second)
{
    return (first & mask) | (second & ~mask);
}

/* The IQ4 levels of the low four nibbles, as bytes. */
DEVICE_FN uint32_t look_up_iq4(uint32_t nibbles)
{
    const uint32_t negative = permute_bytes(0x3f2d1801, 0x766a5d4f, nibbles & 0x7777);
    const uint32_t positive = permute_bytes(0xa6998d81, 0xf1d9c5b5, nibbles & 0x7777);
    return permute_bytes(negative, positive, 0x3210 | (nibbles >> 1 & 0x4444));
}

/* Each argument is the matrix's own, or ANY to read it from the matrix as the kernel runs. That is
 * slower, and gives the same bits. */
constexpr int ANY = -1;

template <int BITS, int LEVELS, int RECORDS, int N_RECORDS>
struct CodeTile {
    static constexpr int DEPTH = BITS == ANY ? 2 : 4;
    static constexpr bool HAS_OWN_RECORD = N_RECORDS == 1 && RECORDS != PS_GPU_RECORDS_AFFINE;
    /* In x the words of the lane's upper row, in y those of its lower. */
    uint2 records[2], nest;
    uint4 low, high; /* planes */

    static __host__ DEVICE_FN int bits(const ps_gpu_matrix &matrix)
    {
        return BITS == ANY ? matrix.bits : BITS;
    }

    static __host__ DEVICE_FN int levels(const ps_gpu_matrix &matrix)
    {
        return LEVELS == ANY ? matrix.levels : LEVELS;
    }

    static __host__ DEVICE_FN int kind(const ps_gpu_matrix &matrix)
    {
        return RECORDS == ANY ? matrix.records : RECORDS;
    }

    static __host__ DEVICE_FN int n_records(const ps_gpu_matrix &matrix)
    {
        return N_RECORDS == ANY ? count_records(matrix) : N_RECORDS;
    }

    static bool suits(const ps_gpu_matrix &matrix)
    {
        return bits(matrix) == matrix.bits && levels(matrix) == matrix.levels &&
               kind(matrix) == matrix.records && n_records(matrix) == count_records(matrix);
    }

    static __host__ DEVICE_FN int code_bytes(const ps_gpu_matrix &matrix)
    {
        return 128 * bits(matrix);
    }

    static __host__ DEVICE_FN int record_bytes(const ps_gpu_matrix &matrix)
    {
        return n_records(matrix) * RECORD_BYTES;
    }

    static __host__ DEVICE_FN int nest_bytes(const ps_gpu_matrix &matrix)
    {
        return are_factors(kind(matrix)) ? RECORD_BYTES : 0;
    }

    template <class Read>
    static DEVICE_FN uint4 load_plane(const char *codes, int plane_bits, int lane)
    {
        if (plane_bits == 4)
            return Read::template at<uint4>(codes, lane);
        uint2 words = {0, 0};
        if (plane_bits == 2)
            words = Read::template at<uint2>(codes, lane);
        else if (plane_bits == 1)
            words.x = Read::template at<uint32_t>(codes, lane);
        return make_uint4(words.x, words.y, 0, 0);
    }

    template <class Read>
    DEVICE_FN void load(const ps_gpu_matrix &matrix, TileParts from, int lane)
    {
        const int n_low = low_plane_bits(bits(matrix));
        low = load_plane<Read>(from.codes, n_low, lane);
        high = load_plane<Read>(from.codes + 128 * n_low, bits(matrix) - n_low, lane);
        records[0] = records[1] = Read::template at<uint2>(from.records, lane / 4);
        if (N_RECORDS != 1)
            records[1] = Read::template at<uint2>(
                from.records + record_bytes(matrix) - RECORD_BYTES, lane / 4);
        nest = nest_bytes(matrix) ? Read::template at<uint2>(from.nest, lane / 4) : uint2{0, 0};
    }

    /* The step's nibbles. Above a plane's bits each has those of other steps. */
    static DEVICE_FN uint32_t nibbles(const uint4 &plane, int plane_bits, int step)
    {
        if (plane_bits == 4)
            return step == 0 ? plane.x : step == 1 ? plane.y : step == 2 ? plane.z : plane.w;
        if (plane_bits == 2)
            return (step < 2 ? plane.x : plane.y) >> step % 2 * 2;
        return plane.x >> step;
    }

    /* From a byte for each code of the upper rows, and likewise of the lower. */
    static DEVICE_FN void spread(uint32_t upper, uint32_t lower, uint32_t mask, uint32_t (&a)[4])
    {
        a[0] = upper & mask;
        a[1] = lower & mask;
        a[2] = upper >> 8 & mask;
        a[3] = lower >> 8 & mask;
    }

    DEVICE_FN void unpack(const ps_gpu_matrix &matrix, int step, uint32_t (&a)[4]) const
    {
        const int n_low = low_plane_bits(bits(matrix));
        const uint32_t lows = nibbles(low, n_low, step);
        if (levels(matrix) == PS_LEVELS_E2M1) {
            /* With three zeros after its sign, a code is a float16 that is 2^14 too small. */
            const uint32_t upper = blend(0x80808080, lows << 4, lows << 1);
            const uint32_t lower = blend(0x80808080, lows, lows >> 3);
            a[0] = upper << 8 & 0x8e008e00;
            a[1] = lower << 8 & 0x8e008e00;
            a[2] = upper & 0x8e008e00;
            a[3] = lower & 0x8e008e00;
        } else if (levels(matrix) == PS_LEVELS_IQ4) {
            const uint32_t firsts = look_up_iq4(lows), seconds = look_up_iq4(lows >> 16);
            spread(permute_bytes(firsts, seconds, 0x6420), permute_bytes(firsts, seconds, 0x7531),
                   0x00ff00ff, a);
        } else if (bits(matrix) == 4) {
            a[0] = lows & 0x000f000f;
            a[1] = lows & 0x00f000f0;
            a[2] = lows >> 8 & 0x000f000f;
            a[3] = lows >> 8 & 0x00f000f0;
        } else {
            const uint32_t highs = nibbles(high, bits(matrix) - n_low, step);
            const uint32_t of_low = ((1u << n_low) - 1) * 0x01010101;
            spread(blend(of_low, lows, highs << n_low),
                   blend(of_low, lows >> 4, highs >> (4 - n_low)),
                   ((1u << bits(matrix)) - 1) * 0x00010001, a);
        }
    }

    /* The pair of the step's scale, and the pair of its bias. */
    DEVICE_FN uint2 scaling(const ps_gpu_matrix &matrix, int step, bool is_lower) const
    {
        const uint32_t word = is_lower ? records[step / 2].y : records[step / 2].x;
        const uint32_t of_nest = is_lower ? nest.y : nest.x;
        if (kind(matrix) == PS_GPU_RECORDS_AFFINE)
            return {first_twice(word), second_twice(word)};

        /* Of two groups. A factor is its byte plus 1024, less 1152. */
        uint32_t scales = word, biases = 0;
        const bool are_pairs = kind(matrix) == PS_GPU_RECORDS_FACTOR_PAIRS;
        if (are_factors(kind(matrix))) {
            const uint32_t bytes = bytes_plus_1024(word, are_pairs ? 0 : step / 2);
            scales = multiply_pairs(fma_pairs(bytes, 0x3c003c00, 0xe480e480), first_twice(of_nest));
        }
        if (are_pairs) {
            static_assert(NEST_BIAS_SHIFT == 14, "these are 2^-14 times the constants above");
            biases = multiply_pairs(fma_pairs(bytes_plus_1024(word, 1), 0x04000400, 0xac80ac80),
                                    second_twice(of_nest));
        } else if (LEVELS != PS_LEVELS_E2M1) {
            const uint32_t centre = level_centre(bits(matrix), levels(matrix))
                                    << (24 - level_shift(bits(matrix), levels(matrix), is_lower));
            biases = multiply_pairs(scales, (0x8000 | centre) * 0x00010001);
        }
        const bool is_group_a_step =
            kind(matrix) == PS_GPU_RECORDS_FACTORS || n_records(matrix) == 2;
        if (is_group_a_step ? step % 2 : step / 2)
            return {second_twice(scales), second_twice(biases)};
        return {first_twice(scales), first_twice(biases)};
    }

    DEVICE_FN void decode(const ps_gpu_matrix &matrix, int step, uint32_t (&a)[4]) const
    {
        unpack(matrix, step, a);
#pragma unroll
        for (int is_lower = 0; is_lower < 2; is_lower++) {
            const uint2 by = scaling(matrix, step, is_lower);
            a[is_lower] = fma_pairs(a[is_lower], by.x, by.y);
            a[is_lower + 2] = fma_pairs(a[is_lower + 2], by.x, by.y);
        }
    }
};

#endif
