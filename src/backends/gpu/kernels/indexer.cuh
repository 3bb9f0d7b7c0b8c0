/* What the indexer's kernels share: the layout of its keys.
 *
 * A page's codes lie in the order in which a team loads them as A fragments, 16 bytes a lane. A
 * word has a lane's two pairs of one key for one step, in the two places of an Fp8Tile's word. */
#ifndef PS_BACKENDS_GPU_INDEXER_CUH
#define PS_BACKENDS_GPU_INDEXER_CUH

#include "backends/gpu/kernels/turn.cuh"

constexpr int KEY_SIZE = PS_MAX_INDEX_HEAD_SIZE, KEY_STEPS = KEY_SIZE / 16;
constexpr int HEAD_BLOCK = PS_GPU_INDEX_HEAD_BLOCK;
constexpr float KEY_GAIN = 256; /* by which a code that is read as float16 is too small */

__host__ DEVICE_FN int padded_heads(const ps_gpu_indexer_args &args)
{
    return PS_ROUND_UP(args.op.n_heads, HEAD_BLOCK);
}

DEVICE_FN uint32_t *index_page(const ps_gpu_indexer_args &args, size_t page)
{
    return reinterpret_cast<uint32_t *>(args.cache + page * PS_GPU_INDEX_PAGE_BYTES);
}

DEVICE_FN int key_word(int token, int step, int quarter)
{
    return ((token / 8 * 2 + step / 4) * TEAM + token % 8 * 4 + quarter) * 4 + step % 4;
}

DEVICE_FN int scale_word(int token)
{
    return PAGE * KEY_SIZE / 4 + token;
}

/* Some of the rows, whose scores are held at once. */
struct ScoredRows {
    ps_gpu_indexer_args indexer;
    int first_row, end_row;
    int group_rows; /* the most that read a key together */

    DEVICE_FN float *scores_of(int row) const
    {
        return indexer.scores + (size_t)(row - first_row) * indexer.page_table_pitch * PAGE;
    }
};

void launch_index_scores(ps_gpu_device *device, ScoredRows rows);

#endif
