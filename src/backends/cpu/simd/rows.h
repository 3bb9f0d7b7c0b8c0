/* Kernels over one row: norms, activations, and converting a product's inputs. */
#ifndef PS_BACKENDS_CPU_SIMD_ROWS_H
#define PS_BACKENDS_CPU_SIMD_ROWS_H

#include "backends/cpu/simd/vector.h"
#include "base/half.h"

/* The length of the next run when `n_left` rows remain. */
INLINE int32_t run_length(int32_t n_left)
{
    return n_left >= RUN ? RUN : n_left >= 4 ? 4 : n_left >= 2 ? 2 : 1;
}

/* Calls `body` with the length of a run, as a constant, and then the other arguments. */
#define WITH_RUN(length, body, ...)                                                                \
    ((length) == 1               ? body(1, __VA_ARGS__)                                            \
     : (length) == 2             ? body(2, __VA_ARGS__)                                            \
     : (length) < RUN && RUN > 4 ? body(RUN / 2, __VA_ARGS__)                                      \
                                 : body(RUN, __VA_ARGS__))

KERNEL float row_mean(const float *row, int32_t size)
{
    vfloat sums = {0};
    for (int32_t i = 0; i < size; i += LANES)
        sums += v_load_some(row + i, size - i);
    return v_sum(sums) / (float)size;
}

KERNEL float row_variance(const float *row, int32_t size, float mean)
{
    vfloat sums = {0};
    int32_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        const vfloat centred = v_load(row + i) - mean;
        sums = v_fma(centred, centred, sums);
    }
    float sum = v_sum(sums);
    for (; i < size; i++)
        sum += (row[i] - mean) * (row[i] - mean);
    return sum / (float)size;
}

/* Writes only the columns from `from` up to `to`. */
KERNEL void norm_columns(const ps_plan *plan, const ps_norm *norm, const float *row, int32_t size,
                         int32_t from, int32_t to, float *normed)
{
    if (norm->kind == PS_NORM_NONE) {
        memcpy(normed + from, row + from, (to - from) * sizeof *row);
        return;
    }
    const float mean = norm->kind == PS_NORM_LAYER ? row_mean(row, size) : 0;
    const float *weight = plan->vectors[norm->weight].values;
    const float *bias = norm->bias == PS_NONE ? NULL : plan->vectors[norm->bias].values;
    const int32_t group_size = norm->n_groups > 1 ? size / norm->n_groups : size;
    for (int32_t first = from - from % group_size; first < to; first += group_size) {
        const float factor = 1 / sqrtf(row_variance(row + first, group_size, mean) + norm->epsilon);
        const int32_t end = PS_MIN(first + group_size, to);
        for (int32_t i = PS_MAX(first, from); i < end; i += LANES) {
            vfloat values = (v_load_some(row + i, end - i) - mean) * factor;
            values *= v_load_some(weight + i, end - i);
            if (bias)
                values += v_load_some(bias + i, end - i);
            v_store_some(normed + i, values, end - i);
        }
    }
}

KERNEL void norm_row(const ps_plan *plan, const ps_norm *norm, const float *row, int32_t size,
                     float *normed)
{
    norm_columns(plan, norm, row, size, 0, size, normed);
}

KERNEL void add_scaled(const float *values, float factor, int32_t count, float *sums)
{
    for (int32_t i = 0; i < count; i += LANES) {
        const vfloat sum = v_load_some(sums + i, count - i);
        v_store_some(sums + i, v_fma(v_load_some(values + i, count - i), v_splat(factor), sum),
                     count - i);
    }
}

INLINE vfloat sigmoid(vfloat x)
{
    const vfloat small = v_exp(-v_abs(x));
    return v_select(x < 0, small, v_splat(1)) / (1 + small);
}

/* The normal distribution's, from formula 7.1.26 of Abramowitz and Stegun: within 1e-7. */
INLINE vfloat normal_cdf(vfloat x)
{
    const vfloat z = v_abs(x) * 0.707106781f, t = 1 / v_fma(z, v_splat(0.3275911f), v_splat(1));
    vfloat series = v_fma(v_splat(1.061405429f), t, v_splat(-1.453152027f));
    series = v_fma(v_fma(series, t, v_splat(1.421413741f)), t, v_splat(-0.284496736f));
    const vfloat tail = 0.5f * t * v_fma(series, t, v_splat(0.254829592f)) * v_exp(-z * z);
    return v_select(x < 0, tail, 1 - tail);
}

INLINE vfloat activate(ps_activation activation, vfloat x)
{
    switch (activation) {
    case PS_ACTIVATION_SILU:
        return x * sigmoid(x);
    case PS_ACTIVATION_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return x * sigmoid(1.59576912f * x * v_fma(x * x, v_splat(0.044715f), v_splat(1)));
    case PS_ACTIVATION_GELU_ERF:
        return x * normal_cdf(x);
    case PS_ACTIVATION_RELU_SQUARED:
        return v_select(x < 0, v_splat(0), x * x);
    case PS_ACTIVATION_NONE:
    case PS_ACTIVATION_SOFTCAP: /* only products have a limit, and they apply these two */
    case PS_ACTIVATION_CLAMPED_SWIGLU:
        break;
    }
    return x;
}

/* Rounds a block to integers and returns its header, with the sum of this block alone or,
 * `in_halves`, as product.h says. */
INLINE ps_cpu_block_header round_halves(ps_cpu_input_type type, bool in_halves, const float *values,
                                        uint8_t *to)
{
    /* Compared as words, a NaN is the largest, so that it reaches the scale and the result. */
    vword magnitudes = {0};
    UNROLL
    for (int i = 0; i < PS_CPU_BLOCK; i += LANES)
        magnitudes = v_max_words(magnitudes, (vword)v_abs(v_load(values + i)));
    const float largest = ps_bits_float(v_largest_word(magnitudes));
    const float limit = type == PS_CPU_INT8 ? INT8_MAX : INT16_MAX;
    const float factor = largest > 1e-30f ? limit / largest : 0, scale = largest * (1 / limit);

    vword sums = {0};
    UNROLL
    for (int i = 0; i < PS_CPU_BLOCK; i += LANES) {
        const vword rounded = v_round(v_load(values + i) * factor);
        sums += rounded;
        if (type == PS_CPU_INT8)
            v_store_int8(to + i, rounded);
        else
            v_store_int16(to, i, rounded);
        if (type == PS_CPU_INT16 && in_halves && i + LANES == PS_CPU_BLOCK / 2) {
            *(float *)(to + 2 * PS_CPU_BLOCK) = scale * v_sum(v_from_int(sums));
            sums = (vword){0};
        }
    }
    return (ps_cpu_block_header){scale, scale * v_sum(v_from_int(sums))};
}

INLINE ps_cpu_block_header round_block(ps_cpu_input_type type, const float *values, uint8_t *to)
{
    return round_halves(type, false, values, to);
}

/* Where a row lies among the prepared inputs. */
typedef struct {
    uint8_t *block; /* its first */
    size_t stride;  /* from one to the next */
    bool is_paired, is_second;
} row_place;

INLINE row_place find_row(const ps_cpu_product *product, int32_t row)
{
    const ps_cpu_input_type type = product->input_type;
    int32_t first = row - row % RUN;
    while (first + run_length(product->n_rows - first) <= row)
        first += run_length(product->n_rows - first);
    const int32_t length = run_length(product->n_rows - first);
    uint8_t *run =
        product->prepared + first * ps_cpu_input_row_bytes(type, product->matrix->columns);
    return (row_place){run + (row - first) * ps_cpu_block_bytes(type),
                       length * ps_cpu_block_bytes(type),
                       type != PS_CPU_FLOAT && pairs_rows(length), row % 2};
}

/* Writes none of the other row's bytes, which may be another thread's. */
INLINE void place_paired(ps_cpu_input_type type, row_place to, const uint8_t *from)
{
    const size_t start = sizeof(ps_cpu_block_header), block_bytes = ps_cpu_block_bytes(type);
    const size_t n_bytes = type == PS_CPU_INT8 ? PS_CPU_BLOCK : 2 * PS_CPU_BLOCK;
    uint8_t *integers = to.block + start - (to.is_second ? block_bytes - PAIRED_BYTES : 0);
    memcpy(to.block, from, start);
    UNROLL
    for (size_t i = 0; i < n_bytes; i += PAIRED_BYTES)
        memcpy(integers + paired_offset(type, i), from + start + i, PAIRED_BYTES);
    memcpy(to.block + start + n_bytes, from + start + n_bytes, block_bytes - start - n_bytes);
}

/* A group's bias multiplies the sum of the rounded inputs. With the exact sum, rounding errors
 * would be weighed by the unsigned codes rather than by the much smaller weights. */
INLINE void round_row(ps_cpu_input_type type, const ps_cpu_matrix *matrix, const float *values,
                      int32_t columns, row_place to)
{
    const int32_t group_size = PS_MAX(matrix->format.group_size, PS_CPU_BLOCK);
    const bool in_halves = matrix->format.group_size < PS_CPU_BLOCK;
    float unpaired[PS_CPU_BLOCK] = {0};
    for (int32_t group = 0; group < columns; group += group_size) {
        float sum = 0;
        for (int32_t i = group; i < group + group_size; i += PS_CPU_BLOCK, to.block += to.stride) {
            uint8_t *block = to.is_paired ? (uint8_t *)unpaired : to.block;
            ps_cpu_block_header header =
                round_halves(type, in_halves, values + i, block + sizeof header);
            header.sum = sum += header.sum;
            memcpy(block, &header, sizeof header);
            if (to.is_paired)
                place_paired(type, to, block);
        }
    }
}

INLINE void place_blocks(ps_cpu_input_type type, const ps_cpu_product *product, int32_t row,
                         const uint8_t *from)
{
    row_place to = find_row(product, row);
    for (int32_t i = 0; i < product->matrix->columns;
         i += PS_CPU_BLOCK, to.block += to.stride, from += ps_cpu_block_bytes(type)) {
        if (type != PS_CPU_FLOAT && to.is_paired)
            place_paired(type, to, from);
        else
            memcpy(to.block, from, ps_cpu_block_bytes(type));
    }
}

KERNEL void place(const ps_cpu_product *product, int32_t row, const uint8_t *alone)
{
    if (product->input_type == PS_CPU_INT8)
        place_blocks(PS_CPU_INT8, product, row, alone);
    else if (product->input_type == PS_CPU_INT16)
        place_blocks(PS_CPU_INT16, product, row, alone);
    else
        place_blocks(PS_CPU_FLOAT, product, row, alone);
}

/* Where some columns of a row's inputs are, after any norm: in place, or in `scratch`. */
INLINE const float *normed_inputs(const ps_cpu_product *product, int32_t row, int32_t first,
                                  int32_t end, float *scratch)
{
    if (product->op->norm.kind == PS_NORM_NONE && end % PS_CPU_BLOCK == 0)
        return product->inputs[row];
    norm_columns(product->plan, &product->op->norm, product->inputs[row], product->matrix->columns,
                 first, end, scratch);
    if (end % 2)
        scratch[end] = 0; /* floats are multiplied two columns at a time */
    return scratch;
}

KERNEL void prepare_slice(const ps_cpu_product *product, int32_t row, int32_t first, int32_t end,
                          float *scratch)
{
    const ps_cpu_input_type type = product->input_type;
    const float *values = normed_inputs(product, row, first, end, scratch);
    row_place to = find_row(product, row);
    to.block += first / PS_CPU_BLOCK * to.stride;
    if (type == PS_CPU_INT8)
        round_row(PS_CPU_INT8, product->matrix, values + first, end - first, to);
    else if (type == PS_CPU_INT16)
        round_row(PS_CPU_INT16, product->matrix, values + first, end - first, to);
    else
        for (int32_t i = first; i < end; i += PS_CPU_BLOCK, to.block += to.stride)
            memcpy(to.block, values + i, PS_CPU_BLOCK * sizeof(float));
}

KERNEL void prepare(const ps_cpu_product *product, int32_t row, float *scratch)
{
    prepare_slice(product, row, 0, product->matrix->columns, scratch);
}

#endif
