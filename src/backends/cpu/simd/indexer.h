/* The indexer's keys, queries, scores and choice. A position's score is summed in a lane of its
 * own, so it is the same whichever rows share the reading of its key. */
#ifndef PS_BACKENDS_CPU_SIMD_INDEXER_H
#define PS_BACKENDS_CPU_SIMD_INDEXER_H

#include "backends/cpu/simd/attention.h"
#include "base/fp8.h"

/* A position's scale. */
INLINE float *key_scale(const ps_cpu_attention *layer, const int32_t *pages, int32_t position)
{
    return (float *)page_part(layer, pages, position) + position % PS_PAGE_TOKENS;
}

/* Its first two codes. Each further pair is 2 * PS_PAGE_TOKENS bytes on. */
INLINE uint8_t *key_codes(const ps_cpu_attention *layer, const int32_t *pages, int32_t position)
{
    return (uint8_t *)page_part(layer, pages, position) + PS_PAGE_TOKENS * sizeof(float) +
           position % PS_PAGE_TOKENS * 2;
}

/* Turns a key or a query, replaces it with the values of its codes, and returns their scale. This
 * is ps_float_to_fp8's rounding: next to 2^20 times a value's power of two, floats are as far apart
 * as codes are next to the value. */
KERNEL float turn_and_round(const ps_cpu_attention *layer, int32_t row, float *values)
{
    const ps_indexer_op *op = &layer->op->indexer;
    const int32_t size = op->head_size;
    turn(layer, op->rope, row, values);
    vfloat largest = {0};
    for (int32_t i = 0; i < size; i += LANES)
        largest = v_max(v_abs(v_load_some(values + i, size - i)), largest);
    const float scale = ps_fp8_scale(v_largest(largest), op->rounds_scales);
    for (int32_t i = 0; i < size; i += LANES) {
        const vfloat scaled = v_load_some(values + i, size - i) / scale;
        const vfloat magnitude =
            v_select(v_abs(scaled) < PS_FP8_MAX, v_abs(scaled), v_splat(PS_FP8_MAX));
        const vfloat power = (vfloat)((vword)v_max(magnitude, v_splat(0x1p-6f)) & 0x7f800000);
        const vfloat rounded = (magnitude + power * 0x1p20f) - power * 0x1p20f;
        v_store_some(values + i, (vfloat)((vword)rounded | ((vword)scaled & 0x80000000)), size - i);
    }
    return scale;
}

KERNEL void store_index(const ps_cpu_attention *layer, int32_t row, const float *given,
                        float *queries)
{
    const ps_indexer_op *op = &layer->op->indexer;
    const ps_cpu_row *at = &layer->rows[row];
    const int32_t size = op->head_size;
    float key[PS_MAX_INDEX_HEAD_SIZE];
    norm_row(layer->plan, &op->key_norm, given, size, key);
    *key_scale(layer, at->span->pages, at->position) = turn_and_round(layer, row, key);
    uint8_t *codes = key_codes(layer, at->span->pages, at->position);
    for (int32_t i = 0; i < size; i++)
        codes[i / 2 * 2 * PS_PAGE_TOKENS + i % 2] = ps_float_to_fp8(key[i]);

    for (int32_t head = 0; head < op->n_heads; head++, queries += PS_CPU_INDEX_PITCH) {
        memcpy(queries, layer->inputs[row] + op->query_column + head * size, size * sizeof(float));
        queries[PS_MAX_INDEX_HEAD_SIZE] =
            op->gain * given[size + head] * turn_and_round(layer, row, queries) * FP8_GAIN;
    }
}

/* `keys` is [size] columns of a tile of positions. */
INLINE void add_index_heads(int n_heads, const float *queries, tile_sums *keys, int32_t size,
                            vfloat *scores)
{
    tile_sums dots[RUN];
    copy_sums(n_heads, dots, NULL);
    for (int32_t i = 0; i < size; i++)
        add_column(n_heads, keys[i][0], keys[i][1], queries + i, PS_CPU_INDEX_PITCH, dots);
    UNROLL
    for (int r = 0; r < n_heads; r++) {
        const vfloat weight = v_splat(queries[r * PS_CPU_INDEX_PITCH + PS_MAX_INDEX_HEAD_SIZE]);
        scores[0] = v_fma(v_max(dots[r][0], v_splat(0)), weight, scores[0]);
        scores[1] = v_fma(v_max(dots[r][1], v_splat(0)), weight, scores[1]);
    }
}

/* Words above 0 in the order of the scores. Both zeros are equal, and NaN is minus infinity. */
INLINE vword rank_scores(vfloat scores)
{
    const vint bits = (vint)v_max(scores + 0.f, v_splat(-INFINITY));
    return (vword)bits ^ ((vword)(bits >> 31) | 0x80000000);
}

/* Each tile of keys is read and widened once, and stays in the first-level cache for all rows. */
KERNEL void score_index(const ps_cpu_attention *layer, const ps_cpu_index_rows *rows,
                        int32_t first_position, int32_t end_position)
{
    const ps_indexer_op *op = &layer->op->indexer;
    const int32_t *pages = layer->rows[rows->first].span->pages;
    tile_sums keys[PS_MAX_INDEX_HEAD_SIZE];
    for (int32_t position = first_position; position < end_position; position += TILE) {
        const uint8_t *codes = key_codes(layer, pages, position);
        const uint8_t *next = key_codes(layer, pages, PS_MIN(position + TILE, end_position - 1));
        for (int32_t i = 0; i < op->head_size; i += 2) {
            __builtin_prefetch(next + i * PS_PAGE_TOKENS);
            for (int v = 0; v < 2; v++) {
                vfloat pair[2];
                v_load_pair(PS_E4M3, codes + i * PS_PAGE_TOKENS + v * 2 * LANES, pair);
                keys[i][v] = pair[0];
                keys[i + 1][v] = pair[1];
            }
        }
        const float *scales = key_scale(layer, pages, position);
        for (int32_t row = 0; row < rows->count; row++) {
            const float *queries = rows->queries + row * ps_cpu_index_floats(op);
            tile_sums scores = {{0}, {0}};
            for (int32_t head = 0, length; head < op->n_heads; head += length) {
                length = run_length(op->n_heads - head);
                WITH_RUN(length, add_index_heads, queries + head * PS_CPU_INDEX_PITCH, keys,
                         op->head_size, scores);
            }
            const vword ranks[2] = {rank_scores(scores[0] * v_load(scales)),
                                    rank_scores(scores[1] * v_load(scales + LANES))};
            memcpy(rows->ranks + row * rows->rank_stride + position, ranks, sizeof ranks);
        }
    }
}

KERNEL int32_t count_at_least(const uint32_t *ranks, int32_t count, uint32_t least)
{
    vint counts = {0};
    for (int32_t i = 0; i < count; i += LANES)
        counts -= v_load_words(ranks + i) >= least;
    int32_t total = 0;
    for (int i = 0; i < LANES; i++)
        total += counts[i];
    return total;
}

/* Finds the lowest chosen rank bit by bit, from the top. */
KERNEL void select_positions(uint32_t *ranks, int32_t n_seen, int32_t top_k, int32_t *positions)
{
    for (int32_t i = n_seen; i % LANES; i++)
        ranks[i] = 0;
    uint32_t cut = 0;
    int32_t n_above = 0; /* the last trial that fails is of cut + 1 */
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
        const int32_t count = count_at_least(ranks, n_seen, cut | bit);
        if (count >= top_k)
            cut |= bit;
        else
            n_above = count;
    }
    for (int32_t i = 0, n_ties = top_k - n_above; i < n_seen; i++)
        if (ranks[i] > cut || (ranks[i] == cut && n_ties-- > 0))
            *positions++ = i;
}

#endif
