/* A tile of a weight times a run of rows. Each output is summed in a lane of its own, in the order
 * of the columns. */
#ifndef PS_BACKENDS_CPU_SIMD_PRODUCT_H
#define PS_BACKENDS_CPU_SIMD_PRODUCT_H

#include "backends/cpu/simd/code_block.h"

/* Measured on Skylake: 1 KB reads 7% slower, and 4 KB the same. */
enum { PREFETCH_BYTES = 2048 };

INLINE void prefetch_ahead(const uint8_t *from, size_t size)
{
    UNROLL
    for (size_t i = 0; i < size; i += CACHE_LINE_BYTES)
        __builtin_prefetch(from + PREFETCH_BYTES + i);
}

INLINE void prefetch_tile(const uint8_t *first_strip, size_t half, size_t size)
{
    prefetch_ahead(first_strip, size);
    prefetch_ahead(first_strip + half, size);
}

/* Adds a column of a tile times one input of each row. */
INLINE void add_column(int n_rows, vfloat first, vfloat second, const float *inputs,
                       size_t input_stride, tile_sums *sums)
{
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        const vfloat input = v_splat(inputs[r * input_stride]);
        sums[r][0] = v_fma(first, input, sums[r][0]);
        sums[r][1] = v_fma(second, input, sums[r][1]);
    }
}

INLINE void copy_sums(int n_rows, tile_sums *to, tile_sums *from)
{
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        to[r][0] = from ? from[r][0] : v_splat(0);
        to[r][1] = from ? from[r][1] : v_splat(0);
    }
}

INLINE void multiply_floats(ps_float_type type, int n_rows, const ps_cpu_matrix *matrix,
                            const uint8_t *tile, const uint8_t *inputs, tile_sums *result)
{
    const size_t pair_bytes = ps_cpu_pair_bytes(type, LANES), half = ps_cpu_half_bytes(matrix);
    tile_sums sums[RUN];
    copy_sums(n_rows, sums, NULL);
    for (int32_t block = 0; block < matrix->columns; block += PS_CPU_BLOCK) {
        const float *input = (const float *)inputs + block * n_rows;
        const float *end = input + PS_MIN(PS_CPU_BLOCK, matrix->columns - block);
        for (; input < end; input += 2, tile += pair_bytes) {
            vfloat first[2], second[2];
            prefetch_tile(tile, half, pair_bytes);
            v_load_pair(type, tile, first);
            v_load_pair(type, tile + half, second);
            add_column(n_rows, first[0], second[0], input, PS_CPU_BLOCK, sums);
            add_column(n_rows, first[1], second[1], input + 1, PS_CPU_BLOCK, sums);
        }
    }
    copy_sums(n_rows, result, sums);
}

/* A group is summed apart, and then scaled. */
INLINE void multiply_groups(ps_float_type type, int n_rows, const ps_cpu_matrix *matrix,
                            const uint8_t *tile, const uint8_t *inputs, tile_sums *result)
{
    const size_t half = ps_cpu_half_bytes(matrix);
    const float *block = (const float *)inputs;
    copy_sums(n_rows, result, NULL);
    for (const uint8_t *end = tile + matrix->strip_bytes; tile < end;) {
        const uint8_t *scales = tile;
        tile_sums sums[RUN];
        copy_sums(n_rows, sums, NULL);
        prefetch_tile(tile, half, VECTOR_BYTES);
        tile += VECTOR_BYTES;
        for (int32_t i = 0; i < matrix->format.group_size; i += PS_CPU_BLOCK) {
            for (int column = 0; column < PS_CPU_BLOCK; column += 2, tile += 2 * LANES) {
                vfloat first[2], second[2];
                prefetch_tile(tile, half, 2 * LANES);
                v_load_pair(type, tile, first);
                v_load_pair(type, tile + half, second);
                add_column(n_rows, first[0], second[0], block + column, PS_CPU_BLOCK, sums);
                add_column(n_rows, first[1], second[1], block + column + 1, PS_CPU_BLOCK, sums);
            }
            block += n_rows * PS_CPU_BLOCK;
        }
        UNROLL
        for (int r = 0; r < n_rows; r++) {
            result[r][0] = v_fma(sums[r][0], v_load(scales) * FP8_GAIN, result[r][0]);
            result[r][1] = v_fma(sums[r][1], v_load(scales + half) * FP8_GAIN, result[r][1]);
        }
    }
}

INLINE void multiply_codes(ps_cpu_input_type type, int bits, int n_rows,
                           const ps_cpu_matrix *matrix, const uint8_t *tile, const uint8_t *inputs,
                           tile_sums *result)
{
    const ps_weight_format format = matrix->format;
    const size_t pair_bytes = ps_cpu_pair_bytes(format.type, LANES);
    const size_t block_bytes = bits * VECTOR_BYTES, half = ps_cpu_half_bytes(matrix);
    const size_t input_bytes = n_rows * ps_cpu_block_bytes(type);
    tile_sums sums[RUN];
    copy_sums(n_rows, sums, NULL);
    for (const uint8_t *end = tile + matrix->strip_bytes; tile < end;) {
        vfloat first[2], second[2]; /* scales, biases */
        prefetch_tile(tile, half, VECTOR_BYTES);
        v_load_pair(format.type, tile, first);
        v_load_pair(format.type, tile + half, second);
        const vfloat scales[2] = {first[0], second[0]};
        tile += pair_bytes;
        for (int32_t i = 0; i < format.group_size; i += PS_CPU_BLOCK) {
            prefetch_tile(tile, half, block_bytes);
            add_block(type, (block_part){bits, 0, PS_CPU_QUADS, NULL}, n_rows, tile, half, scales,
                      inputs, sums);
            tile += block_bytes;
            inputs += input_bytes;
        }
        add_column(n_rows, first[1], second[1], &block_header(type, inputs - input_bytes, 0)->sum,
                   ps_cpu_block_bytes(type) / sizeof(float), sums);
    }
    copy_sums(n_rows, result, sums);
}

/* What a kernel for units must know when it is compiled. */
typedef enum { WHOLE_BLOCKS, HALF_BLOCKS, TABLE_CODES } unit_kind;

/* A signed byte of each lane. */
INLINE vfloat load_factors(const uint8_t *vector, int byte)
{
    return __builtin_convertvector((vint)(v_load_words(vector) << (24 - 8 * byte)) >> 24, vfloat);
}

/* The scales of one strip's group that starts at `column`, and the biases for its codes as unsigned
 * numbers, of which `zero` stands for no weight. `nest` has the strip's scales and biases. */
INLINE void load_group(unit_kind kind, ps_weight_format format, float zero, const vfloat nest[2],
                       const uint8_t *factors, uint32_t column, vfloat *scales, vfloat *biases)
{
    const int byte = (int)(column % PS_CPU_UNIT / 16);
    if (kind == HALF_BLOCKS || format.nested)
        *scales = nest[0] * load_factors(factors, byte);
    else if (format.type == PS_F16)
        *scales = v_load_f16(factors + byte * LANES);
    else
        *scales = (vfloat)(v_load_words(factors) << (16 - 8 * byte) & 0xffff0000);
    if (format.levels != PS_LEVELS_UNSIGNED)
        *biases = *scales * -zero;
    else if (kind == HALF_BLOCKS)
        *biases = nest[1] * load_factors(factors + VECTOR_BYTES, byte);
    else
        *biases = nest[1] * load_factors(factors, byte + 1);
}

INLINE void multiply_units(ps_cpu_input_type type, int bits, unit_kind kind, int n_rows,
                           const ps_cpu_matrix *matrix, const uint8_t *tile, const uint8_t *inputs,
                           tile_sums *result)
{
    const ps_weight_format format = matrix->format;
    const size_t half = ps_cpu_half_bytes(matrix), input_stride = ps_cpu_block_bytes(type);
    const size_t factor_bytes = ps_cpu_factor_vectors(format) * VECTOR_BYTES;
    const bool would_overflow = kind == TABLE_CODES && type == PS_CPU_INT8 && HAS_SHORT_SUMS;
    const int n_parts = kind == HALF_BLOCKS || would_overflow ? 2 : 1;
    const int32_t zero = kind != TABLE_CODES ? 1 << (bits - 1) : type == PS_CPU_INT8 ? 12 : 127;
    const int8_t *levels = kind == TABLE_CODES ? ps_levels_table(format.levels) : NULL;
    uint8_t table[16];
    for (int code = 0; kind == TABLE_CODES && code < 16; code++)
        table[code] = (uint8_t)(levels[code] + zero);

    tile_sums sums[RUN];
    copy_sums(n_rows, sums, NULL);
    vfloat nests[2][2] = {0};
    const uint8_t *factors = tile;
    for (uint32_t column = 0; column < (uint32_t)matrix->columns; column += PS_CPU_BLOCK) {
        if (column % PS_CPU_UNIT == 0) {
            if (format.nested && column % PS_WEIGHT_NEST == 0) {
                prefetch_tile(tile, half, VECTOR_BYTES);
                v_load_pair(PS_F16, tile, nests[0]);
                v_load_pair(PS_F16, tile + half, nests[1]);
                tile += VECTOR_BYTES;
            }
            prefetch_tile(tile, half, VECTOR_BYTES);
            factors = tile;
            tile += factor_bytes;
        }
        prefetch_tile(tile, half, bits * VECTOR_BYTES);
        vfloat scales[2], biases[2];
        UNROLL
        for (int i = 0; i < n_parts; i++) {
            UNROLL
            for (int v = 0; v < 2; v++)
                if (i == 0 || kind == HALF_BLOCKS)
                    load_group(kind, format, (float)zero, nests[v], factors + v * half,
                               column + 16 * i, &scales[v], &biases[v]);
            const block_part part = {bits, i * PS_CPU_QUADS / 2, PS_CPU_QUADS / n_parts,
                                     kind == TABLE_CODES ? table : NULL};
            add_block(type, part, n_rows, tile, half, scales, inputs, sums);
            const float *input_sums = i == n_parts - 1 ? &block_header(type, inputs, 0)->sum
                                                       : (const float *)(inputs + input_stride) - 1;
            if (i == n_parts - 1 || kind == HALF_BLOCKS)
                add_column(n_rows, biases[0], biases[1], input_sums, input_stride / sizeof(float),
                           sums);
        }
        tile += bits * VECTOR_BYTES;
        inputs += n_rows * input_stride;
    }
    copy_sums(n_rows, result, sums);
}

typedef void run_kernel(int32_t n_rows, const ps_cpu_matrix *matrix, const uint8_t *tile,
                        const uint8_t *inputs, tile_sums *sums);

/* Defines a run_kernel with a copy of `body` for each length of run. */
#define RUN_KERNEL(name, body, ...)                                                                \
    KERNEL void name(int32_t n_rows, const ps_cpu_matrix *matrix, const uint8_t *tile,             \
                     const uint8_t *inputs, tile_sums *sums)                                       \
    {                                                                                              \
        if (n_rows == 1)                                                                           \
            body(__VA_ARGS__, 1, matrix, tile, inputs, sums);                                      \
        else if (n_rows == 2)                                                                      \
            body(__VA_ARGS__, 2, matrix, tile, inputs, sums);                                      \
        else if (n_rows < RUN && RUN > 4)                                                          \
            body(__VA_ARGS__, RUN / 2, matrix, tile, inputs, sums);                                \
        else                                                                                       \
            body(__VA_ARGS__, RUN, matrix, tile, inputs, sums);                                    \
    }

RUN_KERNEL(multiply_f32, multiply_floats, PS_F32)
RUN_KERNEL(multiply_f16, multiply_floats, PS_F16)
RUN_KERNEL(multiply_bf16, multiply_floats, PS_BF16)
RUN_KERNEL(multiply_fp8, multiply_groups, PS_E4M3)
RUN_KERNEL(multiply_q2_int8, multiply_codes, PS_CPU_INT8, 2)
RUN_KERNEL(multiply_q3_int8, multiply_codes, PS_CPU_INT8, 3)
RUN_KERNEL(multiply_q4_int8, multiply_codes, PS_CPU_INT8, 4)
RUN_KERNEL(multiply_q2_int16, multiply_codes, PS_CPU_INT16, 2)
RUN_KERNEL(multiply_q3_int16, multiply_codes, PS_CPU_INT16, 3)
RUN_KERNEL(multiply_q4_int16, multiply_codes, PS_CPU_INT16, 4)
RUN_KERNEL(multiply_q5_int16, multiply_codes, PS_CPU_INT16, 5)
RUN_KERNEL(multiply_q6_int16, multiply_codes, PS_CPU_INT16, 6)
RUN_KERNEL(multiply_q8_int16, multiply_codes, PS_CPU_INT16, 8)
RUN_KERNEL(multiply_units_q4_int8, multiply_units, PS_CPU_INT8, 4, WHOLE_BLOCKS)
RUN_KERNEL(multiply_units_q4_int16, multiply_units, PS_CPU_INT16, 4, WHOLE_BLOCKS)
RUN_KERNEL(multiply_units_q5_int16, multiply_units, PS_CPU_INT16, 5, WHOLE_BLOCKS)
RUN_KERNEL(multiply_units_q8_int16, multiply_units, PS_CPU_INT16, 8, WHOLE_BLOCKS)
RUN_KERNEL(multiply_halves_q2_int16, multiply_units, PS_CPU_INT16, 2, HALF_BLOCKS)
RUN_KERNEL(multiply_halves_q3_int16, multiply_units, PS_CPU_INT16, 3, HALF_BLOCKS)
RUN_KERNEL(multiply_halves_q6_int16, multiply_units, PS_CPU_INT16, 6, HALF_BLOCKS)
RUN_KERNEL(multiply_table_int8, multiply_units, PS_CPU_INT8, 4, TABLE_CODES)
RUN_KERNEL(multiply_table_int16, multiply_units, PS_CPU_INT16, 4, TABLE_CODES)

/* By the type of the inputs, then by the weight's bits or its type of float. */
static run_kernel *const run_kernels[][9] = {
    [PS_CPU_INT8] = {[2] = multiply_q2_int8, multiply_q3_int8, multiply_q4_int8},
    [PS_CPU_INT16] = {[2] = multiply_q2_int16,
                      multiply_q3_int16,
                      multiply_q4_int16,
                      multiply_q5_int16,
                      multiply_q6_int16,
                      [8] = multiply_q8_int16},
    [PS_CPU_FLOAT] = {[PS_F32] = multiply_f32,
                      [PS_F16] = multiply_f16,
                      [PS_BF16] = multiply_bf16,
                      [8] = multiply_fp8},
};

static run_kernel *find_kernel(ps_weight_format format, ps_cpu_input_type type)
{
    /* A width has groups of only one size: see ps_weight_common_format. */
    static run_kernel *const of_units[] = {
        [2] = multiply_halves_q2_int16, multiply_halves_q3_int16, multiply_units_q4_int16,
        multiply_units_q5_int16,        multiply_halves_q6_int16, [8] = multiply_units_q8_int16};
    if (!ps_cpu_has_units(format))
        return run_kernels[type][format.bits ? format.bits : (int32_t)format.type];
    if (ps_levels_table(format.levels))
        return type == PS_CPU_INT8 ? multiply_table_int8 : multiply_table_int16;
    return type == PS_CPU_INT8 ? multiply_units_q4_int8 : of_units[format.bits];
}

/* `values` counts only when the product is gated. NaN stays NaN. */
INLINE vfloat activate_outputs(const ps_product_op *op, vfloat y, vfloat values)
{
    const vfloat limit = v_splat(op->limit);
    if (op->activation == PS_ACTIVATION_CLAMPED_SWIGLU) {
        const vfloat gates = v_select(y > limit, limit, y);
        const vfloat clamped = v_max(-limit, v_select(values > limit, limit, values));
        return (clamped + 1) * gates * sigmoid(1.702f * gates);
    }
    const vfloat result = op->activation == PS_ACTIVATION_SOFTCAP
                              ? limit * (2 * sigmoid(2 * y / limit) - 1)
                              : activate(op->activation, y);
    return op->gated ? result * values : result;
}

/* Applies the bias, gain, activation, gate and residual to one vector of outputs in a run's rows.
 */
KERNEL void finish_vector(const ps_cpu_product *product, int32_t first_output, int vector,
                          float *const *rows, int32_t n_rows, tile_sums *sums)
{
    const ps_product_op op = *product->op;
    const int32_t n_outputs = product->matrix->n_outputs, count = n_outputs - first_output;
    vfloat bias = {0}, gated_bias = {0};
    const float *biases =
        op.bias == PS_NONE ? product->expert_bias : product->plan->vectors[op.bias].values;
    if (biases) {
        bias = v_load_some(biases + first_output, count);
        if (op.gated)
            gated_bias = v_load_some(biases + n_outputs + first_output, count);
    }
    for (int32_t r = 0; r < n_rows; r++) {
        float *output = rows[r] + op.output_column + first_output;
        vfloat values = activate_outputs(&op, (sums[r][vector] + bias) * op.gain,
                                         (sums[r][1] + gated_bias) * op.gain);
        if (op.accumulate)
            values += v_load_some(output, count);
        v_store_some(output, values, count);
    }
}

/* Another core has most likely read these places last, and has to give them up. */
INLINE void prefetch_outputs(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                             int32_t n_rows)
{
    const int32_t n_outputs = ps_cpu_tile_outputs(product->matrix);
    const int32_t first = product->op->output_column + tile * n_outputs;
    for (int32_t row = first_row; row < first_row + n_rows; row++)
        for (int32_t i = first; i < first + n_outputs; i += CACHE_LINE_BYTES / sizeof(float))
            __builtin_prefetch(product->outputs[row] + i, 1);
}

INLINE void finish_tile(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                        int32_t n_rows, tile_sums *sums)
{
    const ps_cpu_matrix *matrix = product->matrix;
    const int32_t first_output = tile * ps_cpu_tile_outputs(matrix);
    finish_vector(product, first_output, 0, product->outputs + first_row, n_rows, sums);
    if (!matrix->gated && first_output + LANES < matrix->n_outputs)
        finish_vector(product, first_output + LANES, 1, product->outputs + first_row, n_rows, sums);
}

KERNEL void multiply(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                     int32_t end_row)
{
    const ps_cpu_matrix *matrix = product->matrix;
    run_kernel *const kernel = find_kernel(matrix->format, product->input_type);
    const size_t row_bytes = ps_cpu_input_row_bytes(product->input_type, matrix->columns);
    for (int32_t row = first_row, n_rows; row < end_row; row += n_rows) {
        tile_sums sums[RUN];
        n_rows = run_length(end_row - row);
        prefetch_outputs(product, tile, row, n_rows);
        kernel(n_rows, matrix, matrix->strips + tile * matrix->strip_bytes,
               product->prepared + row * row_bytes, sums);
        finish_tile(product, tile, row, n_rows, sums);
    }
}

KERNEL uint32_t stream(const uint8_t *bytes, size_t size)
{
    enum { STREAMS = 4 };
    vword seen = {0};
    for (const uint8_t *end = bytes + size / STREAMS; bytes < end; bytes += CACHE_LINE_BYTES) {
        UNROLL
        for (int i = 0; i < STREAMS; i++) {
            prefetch_ahead(bytes + i * (size / STREAMS), CACHE_LINE_BYTES);
            seen |= v_load_words(bytes + i * (size / STREAMS));
        }
    }
    return v_largest_word(seen);
}

#endif
