/* A tile of a weight times a run of rows. Each output is summed in a lane of its own, in the order
 * of the columns. */
#ifndef PS_BACKENDS_CPU_SIMD_PRODUCT_H
#define PS_BACKENDS_CPU_SIMD_PRODUCT_H

#include "backends/cpu/simd/rows.h"

/* Measured on Skylake: 1 KB reads 7% slower, and 4 KB the same. */
enum { PREFETCH_BYTES = 2048 };

typedef vfloat tile_sums[2];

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

/* `width` bits of each code of a quad, moved up to bit `shift` of its byte. */
INLINE vword plane_quad(int width, int shift, int quad, const uint8_t *plane)
{
    const vword words = v_load_words(plane + quad * width / 8 * VECTOR_BYTES);
    const int at = quad * width % 8;
    const vword moved = at >= shift ? words >> (at - shift) : words << (shift - at);
    return moved & (0x01010101u * ((1u << width) - 1) << shift);
}

INLINE vword load_quad(int bits, int quad, const uint8_t *block)
{
    const int low = ps_cpu_low_bits(bits);
    const vword codes = plane_quad(low, 0, quad, block);
    if (low == bits)
        return codes;
    return codes | plane_quad(bits - low, low, quad, block + low * VECTOR_BYTES);
}

/* Adds the products of `codes` with one word of each row's inputs. */
INLINE void add_dots(ps_cpu_input_type type, int n_rows, vword first_codes, vword second_codes,
                     const uint8_t *inputs, vword dots[][2])
{
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        const vword input = v_splat_word(inputs + r * ps_cpu_block_bytes(type));
        if (type == PS_CPU_INT8) {
            dots[r][0] = v_dot4(dots[r][0], first_codes, input);
            dots[r][1] = v_dot4(dots[r][1], second_codes, input);
        } else {
            dots[r][0] = v_dot2(dots[r][0], first_codes, input);
            dots[r][1] = v_dot2(dots[r][1], second_codes, input);
        }
    }
}

INLINE const ps_cpu_block_header *block_header(ps_cpu_input_type type, const uint8_t *inputs, int r)
{
    return (const ps_cpu_block_header *)(inputs + r * ps_cpu_block_bytes(type));
}

/* Within a block the sums are integers, and exact. */
INLINE void add_block(ps_cpu_input_type type, int bits, int n_rows, const uint8_t *block,
                      size_t half, const vfloat scales[2], const uint8_t *inputs, tile_sums *sums)
{
    const uint8_t *integers = inputs + sizeof(ps_cpu_block_header);
    vword dots[RUN][2];
    UNROLL
    for (int r = 0; r < n_rows; r++)
        dots[r][0] = dots[r][1] = (vword){0};
    UNROLL
    for (int quad = 0; quad < PS_CPU_QUADS; quad++) {
        const vword first = load_quad(bits, quad, block);
        const vword second = load_quad(bits, quad, block + half);
        if (type == PS_CPU_INT8) {
            add_dots(type, n_rows, first, second, integers + 4 * quad, dots);
        } else {
            add_dots(type, n_rows, first & 0x00ff00ff, second & 0x00ff00ff, integers + 8 * quad,
                     dots);
            add_dots(type, n_rows, (vword)((vhalves)first >> 8), (vword)((vhalves)second >> 8),
                     integers + 8 * quad + 4, dots);
        }
    }
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        const float input_scale = block_header(type, inputs, r)->scale;
        UNROLL
        for (int v = 0; v < 2; v++) {
            const vword dot = type == PS_CPU_INT8 ? v_dot4_total(dots[r][v]) : dots[r][v];
            sums[r][v] = v_fma(v_from_int(dot), scales[v] * input_scale, sums[r][v]);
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
            add_block(type, bits, n_rows, tile, half, scales, inputs, sums);
            tile += block_bytes;
            inputs += input_bytes;
        }
        add_column(n_rows, first[1], second[1], &block_header(type, inputs - input_bytes, 0)->sum,
                   ps_cpu_block_bytes(type) / sizeof(float), sums);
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

/* Applies the bias, gain, activation, gate and residual to one vector of outputs in a run's rows.
 */
KERNEL void finish_vector(const ps_cpu_product *product, int32_t first_output, int vector,
                          float *const *rows, int32_t n_rows, tile_sums *sums)
{
    const ps_product_op op = *product->op;
    const int32_t n_outputs = product->matrix->n_outputs, count = n_outputs - first_output;
    vfloat bias = {0}, gated_bias = {0};
    if (op.bias != PS_NONE) {
        const float *biases = product->plan->vectors[op.bias].values + first_output;
        bias = v_load_some(biases, count);
        if (op.gated)
            gated_bias = v_load_some(biases + n_outputs, count);
    }
    for (int32_t r = 0; r < n_rows; r++) {
        float *output = rows[r] + op.output_column + first_output;
        vfloat values = activate(op.activation, (sums[r][vector] + bias) * op.gain);
        if (op.gated)
            values *= (sums[r][1] + gated_bias) * op.gain;
        if (op.accumulate)
            values += v_load_some(output, count);
        v_store_some(output, values, count);
    }
}

KERNEL void multiply(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                     int32_t end_row)
{
    const ps_cpu_matrix *matrix = product->matrix;
    const ps_weight_format format = matrix->format;
    run_kernel *const kernel =
        run_kernels[product->input_type][format.bits ? format.bits : (int32_t)format.type];
    const size_t row_bytes = ps_cpu_input_row_bytes(product->input_type, matrix->columns);
    const int32_t first_output = tile * ps_cpu_tile_outputs(matrix);
    for (int32_t row = first_row, n_rows; row < end_row; row += n_rows) {
        tile_sums sums[RUN];
        n_rows = run_length(end_row - row);
        kernel(n_rows, matrix, matrix->strips + tile * matrix->strip_bytes,
               product->prepared + row * row_bytes, sums);
        finish_vector(product, first_output, 0, product->outputs + row, n_rows, sums);
        if (!matrix->gated && first_output + LANES < matrix->n_outputs)
            finish_vector(product, first_output + LANES, 1, product->outputs + row, n_rows, sums);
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
