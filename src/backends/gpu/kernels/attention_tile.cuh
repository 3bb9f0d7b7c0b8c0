/* A warpgroup's pass over one tile of a few pages, with Hopper's products. */
#ifndef PS_BACKENDS_GPU_ATTENTION_TILE_CUH
#define PS_BACKENDS_GPU_ATTENTION_TILE_CUH

#include "backends/gpu/kernels/attention_prompt.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

/* Keys, values and queries all lie in attention_page.cuh's blocks of 8 lines. */
constexpr int LINE_BYTES = 64, LINE_BLOCK_BYTES = 8 * LINE_BYTES;

#if HAS_WARPGROUP_PRODUCTS

/* A product's operand in such blocks. */
struct Lines {
    uint32_t start;   /* in shared memory, a multiple of LINE_BLOCK_BYTES */
    int octet_stride; /* bytes from one octet of its rows to the next */

    /* Each row has a line for every two steps of a sum, `line_stride` bytes apart. */
    DEVICE_FN uint64_t describe(int step, int line_stride, int first_octet = 0) const
    {
        constexpr uint64_t SWIZZLE_64_BYTES = 2ull << 62;
        constexpr uint32_t UNUSED_STRIDE = 1 << 16;
        const int offset =
            step / 2 * line_stride + step % 2 * LINE_BYTES / 2 + first_octet * octet_stride;
        return SWIZZLE_64_BYTES | uint64_t(octet_stride / 16) << 32 |
               ((start & 0x3ffff) / 16 + (UNUSED_STRIDE + offset / 16));
    }
};

/* Word i of a quad's lane j becomes word j of its lane i. */
DEVICE_FN void transpose_in_quad(uint32_t (&words)[4])
{
#pragma unroll
    for (int bit = 1; bit <= 2; bit++)
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (low & bit)
                continue;
            const bool is_high = team_lane() & bit;
            const uint32_t got = shuffle_xor(is_high ? words[low] : words[low + bit], bit, TEAM);
            words[low] = is_high ? got : words[low];
            words[low + bit] = is_high ? words[low + bit] : got;
        }
}

/* A team's running softmax of 16 queries. A lane holds a part of two queries: its group's and the
 * one 8 further on. A tile that a query can't see changes none of its bits. */
template <int SIZE, int PAGES>
struct RunningTiles {
    static constexpr int POSITIONS = PAGES * PAGE, OCTETS = POSITIONS / 8;
    static constexpr int OCTET_BYTES = 8 * SIZE * sizeof(uint16_t); /* of queries or keys */
    static constexpr int PART_OCTETS = SIZE > 64 ? 16 : 8;          /* of sums in one product */
    float scores[OCTETS][4];
    uint32_t weights[OCTETS / 2][4]; /* of the tile before the scores' */
    float sums[SIZE / 8 / PART_OCTETS][PART_OCTETS][4];
    int first[2], last[2]; /* the positions that each query sees */
    float largest[2];      /* score so far, in powers of two */
    float total[2];        /* of this lane's weights */
    float shrink[2];       /* what the last tile makes of the earlier sums */

    /* Counting through the elements of this lane's two queries, as through a fragment's. */
    DEVICE_FN float &sum(int index)
    {
        return sums[index / 4 / PART_OCTETS][index / 4 % PART_OCTETS][index % 4];
    }

    DEVICE_FN void clear()
    {
        largest[0] = largest[1] = NO_SCORE;
        total[0] = total[1] = 0;
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++)
            sum(i) = 0;
    }

    /* `queries` are the warpgroup's. */
    DEVICE_FN void start_scores(const char *queries, const char *keys)
    {
        const Lines a = {shared_address(queries), OCTET_BYTES};
        const Lines b = {shared_address(keys), OCTET_BYTES};
        hold_registers(scores);
        begin_products();
#pragma unroll
        for (int step = 0; step < SIZE / 16; step++)
            start_product(scores, a.describe(step, LINE_BLOCK_BYTES),
                          b.describe(step, LINE_BLOCK_BYTES), step > 0);
        end_products();
    }

    DEVICE_FN void start_sums(const char *values)
    {
        const Lines b = {shared_address(values), LINE_BLOCK_BYTES};
        hold_registers(sums);
        hold_registers(weights);
        begin_products();
#pragma unroll
        for (int step = 0; step < OCTETS / 2; step++)
#pragma unroll
            for (int octet = 0; octet < SIZE / 8; octet += PART_OCTETS)
                start_product(sums[octet / PART_OCTETS], weights[step],
                              b.describe(step, SIZE * LINE_BYTES, octet));
        end_products();
    }

    /* In the order of fragment_slot a lane has 8 neighbouring positions of each page. */
    DEVICE_FN void mask(int tile_position)
    {
        const bool sees_all = tile_position >= max(first[0], first[1]) &&
                              tile_position + POSITIONS - 1 <= min(last[0], last[1]);
        if (__all_sync(~0u, sees_all))
            return;
        const int own_position = tile_position + team_lane() % 4 * 8;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int from = first[which] - own_position, to = last[which] - own_position;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                const int offset = i / 8 * PAGE + i % 8;
                float &score = scores[i / 2][which * 2 + i % 2];
                score = offset >= from && offset <= to ? score : -INFINITY;
            }
        }
    }

    /* Turns the scores into weights where they are. `scale` is positive. */
    DEVICE_FN void weigh(int tile_position, float scale)
    {
        hold_registers(scores);
        mask(tile_position);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            float tops[2] = {scores[0][which * 2], scores[0][which * 2 + 1]};
#pragma unroll
            for (int i = 2; i < 2 * OCTETS; i++)
                tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][which * 2 + i % 2]);
            const float top = reduce_lanes(fmaxf(tops[0], tops[1]), 4, MaxOfNumbers());
            const float new_largest = fmaxf(largest[which], top * scale);
            shrink[which] = fast_exp2(largest[which] - new_largest);
            largest[which] = new_largest;
            total[which] *= shrink[which];
        }
#pragma unroll
        for (int i = 0; i < 4 * OCTETS; i++) {
            float &score = scores[i / 4][i % 4];
            score = fast_exp2(fmaf(score, scale, -largest[i % 4 / 2]));
            total[i % 4 / 2] += score;
        }
        hold_registers(scores);
    }

    DEVICE_FN void keep_weights()
    {
        round_weights(scores, weights);
        hold_registers(weights);
    }

    DEVICE_FN void shrink_sums()
    {
        if (__all_sync(~0u, shrink[0] == 1 && shrink[1] == 1))
            return;
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++)
            sum(i) *= shrink[i % 4 / 2];
    }

    /* Stores whole pieces of one query's result. The whole team must call it. */
    DEVICE_FN void store(int which, float gain, uint16_t *output, int n_elements)
    {
#pragma unroll
        for (int run = 0; run < SIZE / 32; run++) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int index = (run * 4 + i) * 4 + which * 2;
                pairs[i] = to_half_pair(sum(index) * gain, sum(index + 1) * gain);
            }
            transpose_in_quad(pairs);
            const int element = run * 32 + team_lane() % 4 * PIECE;
            if (element < n_elements)
                *reinterpret_cast<uint4 *>(output + element) =
                    make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        }
    }
};

#endif

#endif
