/* The AMX set's inputs for 4-bit weights. A part is the one or two blocks that are summed before
 * the weight's scale applies. Its inputs are rounded to whole multiples of a power of two, up to
 * 2^14 of it and with 8 significant bits. So each is a bfloat16, and any sum of their products with
 * a part's codes is below 2^24, and exact in float32. The matrix units, which add floats, then give
 * the bits of VNNI, which adds integers and is quicker for a few rows.
 *
 *   a run for AMX   bfloat16s [block, row, 32], then float32 sums [part, row]
 *   a row for VNNI  int8s [block, high bytes | low ones, 32], then a ps_cpu_block_header a part */
#ifndef PS_BACKENDS_CPU_SIMD_AMX_INPUTS_H
#define PS_BACKENDS_CPU_SIMD_AMX_INPUTS_H

#include "backends/cpu/simd/rows.h"

enum { AMX_ROWS = PS_CPU_AMX_RUN, MOST_VNNI_ROWS = 4, PART_VECTORS = 2 * PS_CPU_BLOCK / LANES };

INLINE int32_t part_blocks(const ps_cpu_matrix *matrix)
{
    return matrix->format.group_size > PS_CPU_BLOCK ? 2 : 1;
}

/* Where the run or the lone row that starts at `row` lies. */
INLINE uint8_t *inputs_from(const ps_cpu_product *product, int32_t row)
{
    return product->prepared + row * ps_cpu_input_row_bytes(PS_CPU_BF16, product->matrix->columns);
}

/* Rows are in runs of AMX_ROWS. A last one that is short enough goes to VNNI. */
INLINE int32_t end_of_amx_rows(const ps_cpu_product *product)
{
    const int32_t n_left = product->n_rows % AMX_ROWS;
    return product->n_rows - (n_left <= MOST_VNNI_ROWS ? n_left : 0);
}

/* One row's place in either layout. */
typedef struct {
    uint8_t *blocks, *sums;
    int32_t run_rows; /* 0 for VNNI */
} part_place;

INLINE part_place find_amx_row(const ps_cpu_product *product, int32_t row)
{
    const size_t block_bytes = product->matrix->columns * sizeof(uint16_t);
    if (row >= end_of_amx_rows(product))
        return (part_place){inputs_from(product, row), inputs_from(product, row) + block_bytes, 0};
    const int32_t index = row % AMX_ROWS, n_rows = PS_MIN(AMX_ROWS, product->n_rows - row + index);
    uint8_t *run = inputs_from(product, row - index);
    return (part_place){run + index * VECTOR_BYTES,
                        run + n_rows * block_bytes + index * sizeof(float), n_rows};
}

/* Takes the upper halves of a block's floats, in the order in which its codes are unpacked. */
INLINE void store_bf16(uint8_t *to, vfloat first, vfloat second)
{
#define EIGHT(at) (at) + 1, (at) + 5, (at) + 9, (at) + 13, (at) + 3, (at) + 7, (at) + 11, (at) + 15
    const vhalves order = {EIGHT(0), EIGHT(16), EIGHT(32), EIGHT(48)};
#undef EIGHT
    _mm512_storeu_si512(to,
                        _mm512_permutex2var_epi16((__m512i)first, (__m512i)order, (__m512i)second));
}

/* `wholes` are the inputs over the header's scale. */
INLINE void store_part(int n_blocks, part_place to, size_t part, const vword *wholes,
                       ps_cpu_block_header header)
{
    UNROLL
    for (int i = 0; i < 2 * n_blocks; i += 2) {
        const size_t block = part * n_blocks + i / 2;
        if (to.run_rows) {
            store_bf16(to.blocks + block * to.run_rows * VECTOR_BYTES,
                       v_from_int(wholes[i]) * header.scale,
                       v_from_int(wholes[i + 1]) * header.scale);
            continue;
        }
        UNROLL
        for (int v = 0; v < 2; v++) {
            uint8_t *high = to.blocks + block * VECTOR_BYTES + v * LANES;
            v_store_int8(high, (wholes[i + v] + 128) >> 8);
            v_store_int8(high + PS_CPU_BLOCK, wholes[i + v]);
        }
    }
    if (to.run_rows)
        memcpy(to.sums + part * to.run_rows * sizeof(float), &header.sum, sizeof(float));
    else
        memcpy(to.sums + part * sizeof header, &header, sizeof header);
}

/* A part that is too large, or isn't finite, gets a scale of NaN. */
INLINE void round_part(int n_blocks, const float *values, part_place to, size_t part)
{
    enum { ONE = 127 << 23, TOP_BIT = 13 << 23, EXPONENT = 255 << 23 };
    vword magnitudes = (vword)v_splat(0x1p-100f), wholes[PART_VECTORS], sums = {0};
    UNROLL
    for (int i = 0; i < 2 * n_blocks; i++)
        magnitudes = v_max_words(magnitudes, (vword)v_abs(v_load(values + i * LANES)));
    const uint32_t unit = (v_largest_word(magnitudes) & EXPONENT) - TOP_BIT;
    const float factor = ps_bits_float(2u * ONE - unit);
    const float scale = ps_bits_float(unit) < 0x1p100f ? ps_bits_float(unit) : NAN;
    UNROLL
    for (int i = 0; i < 2 * n_blocks; i++) {
        const vfloat scaled = v_load(values + i * LANES) * factor, large = scaled * 65537.f;
        wholes[i] = v_round(large - (large - scaled)); /* Veltkamp's split keeps 8 bits */
        sums += wholes[i];
    }
    const float sum = v_sum(v_from_int(sums)) * scale;
    store_part(n_blocks, to, part, wholes, (ps_cpu_block_header){scale, sum});
}

INLINE void copy_part(int n_blocks, const uint8_t *alone, const ps_cpu_block_header *headers,
                      part_place to, size_t part)
{
    vword wholes[PART_VECTORS];
    UNROLL
    for (int i = 0; i < 2 * n_blocks; i++) {
        const __m128i *high =
            (const __m128i *)(alone + part * n_blocks * VECTOR_BYTES) + i + i / 2 * 2;
        wholes[i] = ((vword)_mm512_cvtepi8_epi32(_mm_loadu_si128(high)) << 8) +
                    (vword)_mm512_cvtepi8_epi32(_mm_loadu_si128(high + 2));
    }
    store_part(n_blocks, to, part, wholes, headers[part]);
}

KERNEL void amx_prepare_slice(const ps_cpu_product *product, int32_t row, int32_t first,
                              int32_t end, float *scratch)
{
    if (product->input_type != PS_CPU_BF16) {
        prepare_slice(product, row, first, end, scratch);
        return;
    }
    const float *values = normed_inputs(product, row, first, end, scratch);
    const part_place to = find_amx_row(product, row);
    if (part_blocks(product->matrix) == 2)
        for (int32_t i = first; i < end; i += 2 * PS_CPU_BLOCK)
            round_part(2, values + i, to, i / (2 * PS_CPU_BLOCK));
    else
        for (int32_t i = first; i < end; i += PS_CPU_BLOCK)
            round_part(1, values + i, to, i / PS_CPU_BLOCK);
}

KERNEL void amx_prepare(const ps_cpu_product *product, int32_t row, float *scratch)
{
    amx_prepare_slice(product, row, 0, product->matrix->columns, scratch);
}

KERNEL void amx_place(const ps_cpu_product *product, int32_t row, const uint8_t *alone)
{
    if (product->input_type != PS_CPU_BF16) {
        place(product, row, alone);
        return;
    }
    const int32_t n_blocks = product->matrix->columns / PS_CPU_BLOCK;
    const void *headers = alone + n_blocks * VECTOR_BYTES;
    const part_place to = find_amx_row(product, row);
    if (part_blocks(product->matrix) == 2)
        for (int32_t part = 0; part < n_blocks / 2; part++)
            copy_part(2, alone, headers, to, part);
    else
        for (int32_t part = 0; part < n_blocks; part++)
            copy_part(1, alone, headers, to, part);
}

#endif
