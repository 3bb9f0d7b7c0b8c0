/* The 8-bit cache: rounding a head into its blocks, and multiplying a block with rows of queries or
 * weights. As in a product, each result is summed in a lane of its own, in the order of the
 * columns. */
#ifndef PS_BACKENDS_CPU_SIMD_CACHE_BLOCKS_H
#define PS_BACKENDS_CPU_SIMD_CACHE_BLOCKS_H

#include <stddef.h>

#include "backends/cpu/simd/rows.h"

/* A block's codes are a square of this side. The rows that it is multiplied with, and their
 * results, are BLOCK_PITCH floats apart. */
enum { BLOCK_SIDE = PS_CACHE_GROUP, BLOCK_PITCH = PS_MAX_HEAD_SIZE };
_Static_assert(BLOCK_SIDE == (int)PS_PAGE_TOKENS && BLOCK_SIDE == (int)PS_CPU_BLOCK,
               "keys and values share their kernels, and round as a product's inputs do");

/* `slot` is the position within the page. What isn't finite reaches the scale. */
KERNEL void store_blocks(bool is_key, const float *head, int32_t size, int32_t slot,
                         ps_cpu_cache_block *block)
{
    for (int32_t first = 0; first < size; first += BLOCK_SIDE, block++) {
        float group[BLOCK_SIDE] = {0};
        int8_t codes[BLOCK_SIDE];
        memcpy(group, head + first, PS_MIN(BLOCK_SIDE, size - first) * sizeof *group);
        block->scales[slot] =
            ps_float_to_f16(round_block(PS_CPU_INT8, group, (uint8_t *)codes).scale);
        if (is_key)
            for (int32_t i = 0; i < BLOCK_SIDE; i++)
                block->codes[i * BLOCK_SIDE + slot] = codes[i];
        else
            memcpy(block->codes + slot * BLOCK_SIDE, codes, sizeof codes);
    }
}

/* Columns `first` to `end` of a block. `next` is the block to bring from memory meanwhile. */
typedef struct {
    const ps_cpu_cache_block *block, *next;
    int32_t first, end;
} block_columns;

/* A key's scale multiplies its sum over the block. A value's is in the inputs already, so that its
 * sum goes on from the results so far, wherever the columns were cut. Short runs take more vectors
 * at once, to keep as many sums under way. */
INLINE void add_block_run(int n_rows, bool is_key, const block_columns *columns,
                          const float *inputs, float *results)
{
    const int n_vectors = PS_MIN(2 * RUN / n_rows, BLOCK_SIDE / LANES);
    const ps_cpu_cache_block *block = columns->block;
    __builtin_prefetch(columns->next->scales);
    for (int32_t lane = 0; lane < BLOCK_SIDE; lane += n_vectors * LANES) {
        vfloat sums[2 * RUN];
        UNROLL
        for (int i = 0; i < n_rows * n_vectors; i++) {
            const float *result =
                results + i / n_vectors * BLOCK_PITCH + lane + i % n_vectors * LANES;
            sums[i] = is_key ? v_splat(0) : v_load(result);
        }
        for (ptrdiff_t column = columns->first; column < columns->end; column++) {
            __builtin_prefetch(columns->next->codes + column * BLOCK_SIDE);
            UNROLL
            for (int v = 0; v < n_vectors; v++) {
                const vfloat codes =
                    v_load_int8(block->codes + column * BLOCK_SIDE + lane + v * LANES);
                UNROLL
                for (int r = 0; r < n_rows; r++)
                    sums[r * n_vectors + v] = v_fma(
                        codes, v_splat(inputs[r * BLOCK_PITCH + column]), sums[r * n_vectors + v]);
            }
        }
        UNROLL
        for (int i = 0; i < n_rows * n_vectors; i++) {
            const int32_t at = lane + i % n_vectors * LANES;
            float *result = results + i / n_vectors * BLOCK_PITCH + at;
            v_store(result, is_key ? v_fma(sums[i], v_load_f16(block->scales + at), v_load(result))
                                   : sums[i]);
        }
    }
}

/* Writes the queries' scores for all positions of a page. `next` is the next page's keys. */
KERNEL void score_blocks(int32_t n_rows, const float *queries, int32_t size,
                         const ps_cpu_cache_block *keys, const ps_cpu_cache_block *next,
                         float *scores)
{
    for (int32_t row = 0; row < n_rows; row++)
        memset(scores + row * BLOCK_PITCH, 0, BLOCK_SIDE * sizeof *scores);
    for (int32_t element = 0; element < size; element += BLOCK_SIDE) {
        const block_columns columns = {keys++, next++, 0, PS_MIN(BLOCK_SIDE, size - element)};
        for (int32_t row = 0, length; row < n_rows; row += length) {
            length = run_length(n_rows - row);
            WITH_RUN(length, add_block_run, true, &columns, queries + row * BLOCK_PITCH + element,
                     scores + row * BLOCK_PITCH);
        }
    }
}

/* Adds some positions of a page's values to the sums. `weights` starts with the page. */
KERNEL void add_value_blocks(int32_t n_rows, const float *weights, int32_t size,
                             block_columns values, float *sums)
{
    _Alignas(VECTOR_BYTES) float scaled[RUN * BLOCK_PITCH];
    for (int32_t element = 0; element < size;
         element += BLOCK_SIDE, values.block++, values.next++) {
        for (int32_t row = 0, length; row < n_rows; row += length) {
            length = run_length(n_rows - row);
            for (int32_t i = 0; i < BLOCK_SIDE; i += LANES) {
                const vfloat scales = v_load_f16(values.block->scales + i);
                for (int32_t r = 0; r < length; r++)
                    v_store(scaled + r * BLOCK_PITCH + i,
                            v_load(weights + (row + r) * BLOCK_PITCH + i) * scales);
            }
            WITH_RUN(length, add_block_run, false, &values, scaled,
                     sums + row * BLOCK_PITCH + element);
        }
    }
}

#endif
