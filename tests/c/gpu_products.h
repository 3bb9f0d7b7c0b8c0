/* The GPU's products on their own, against plain loops, for any format. Include cmocka first. */
#ifndef PS_TESTS_GPU_PRODUCTS_H
#define PS_TESTS_GPU_PRODUCTS_H

#include <math.h>

#include "backends/gpu/copies.h"
#include "backends/sampling.h"
#include "format/block_types.h"

/* Row r of the input is nonzero in every PRODUCT_ROWS-th column from r on, so that one wrong weight
 * shows. There are tiles enough for a stream to reach its depth. */
enum { PRODUCT_ROWS = PS_GPU_NARROW_ROWS + 1, PRODUCT_OUTPUTS = 21, PRODUCT_INPUTS = 768 };
enum { PRODUCT_WEIGHTS = PRODUCT_OUTPUTS * PRODUCT_INPUTS, PADDED_OUTPUTS = 32 };

typedef struct {
    _Alignas(16) char codes[PADDED_OUTPUTS * PRODUCT_INPUTS];
    char scales[PADDED_OUTPUTS * PRODUCT_INPUTS], copy[2 * PADDED_OUTPUTS * PRODUCT_INPUTS];
    uint16_t normed[PRODUCT_ROWS + PS_GPU_SPARE_ROWS][PRODUCT_INPUTS];
    float inputs[PRODUCT_ROWS][PRODUCT_INPUTS], norm_weight[PRODUCT_INPUTS];
    float factors[PADDED_OUTPUTS], staged[PRODUCT_WEIGHTS];
    /* By the wide kernel, by three narrow ones, and from a dequantised copy. */
    float outputs[5][PRODUCT_ROWS][PADDED_OUTPUTS];
    int32_t not_finite;
} product_arrays;

static inline void run_products(ps_gpu_device *device, const ps_weight *weight, product_arrays *at)
{
    ps_gpu_matrix matrix = ps_gpu_matrix_shape(weight);
    matrix.codes = at->codes;
    matrix.scales = at->scales;
    matrix.factors = at->factors;
    matrix.n_slices = 1;
    device->dependent_launch = false; /* a product reads its weights before it waits */
    ps_gpu_repack(device, &(ps_gpu_repack_args){
                              matrix, ps_rows_place(weight->format, PRODUCT_WEIGHTS, at->staged),
                              weight->format, ps_weight_row_bytes(weight), 0, PRODUCT_OUTPUTS,
                              &at->not_finite});
    ps_gpu_dequantise(device, &matrix, at->copy);
    const int32_t row_counts[] = {PRODUCT_ROWS, PS_GPU_NARROW_ROWS, 8, 1, PRODUCT_ROWS};
    for (size_t i = 0; i < PS_COUNT(row_counts); i++) {
        if (i == PS_COUNT(row_counts) - 1) {
            matrix.codes = at->copy;
            matrix.bits = 16;
        }
        const ps_gpu_product_args args = {
            .matrix = matrix,
            .kind = PS_ROWS_GENERATED,
            .n_rows = row_counts[i],
            .input = {at->inputs, PRODUCT_INPUTS, false},
            .norm = {PS_NORM_RMS, 0, at->norm_weight, NULL, 1},
            .gain = 1,
            .output = {at->outputs[i], PADDED_OUTPUTS, false},
            .normed = at->normed[0],
        };
        ps_gpu_product(device, &args, PS_STAGE_NORM | PS_STAGE_MULTIPLY);
    }
}

/* An input, a weight, and a nested scale and bias are each rounded to float16 once. */
static inline void check_product_output(const float *weights, const float *inputs, float found)
{
    double sum = 0, bound = 0, squares = 0;
    for (int32_t i = 0; i < PRODUCT_INPUTS; i++) {
        float largest = 0;
        for (int32_t other = i / 32 * 32; inputs[i] != 0 && other < i / 32 * 32 + 32; other++)
            largest = fmaxf(largest, fabsf(weights[other]));
        sum += (double)weights[i] * inputs[i];
        bound += 4 * 0x1p-11 * largest;
        squares += inputs[i] * inputs[i];
    }
    const double gain = sqrt(PRODUCT_INPUTS / squares);
    if (!(fabs(found - sum * gain) <= bound * gain))
        fail_msg("%g for %g, beyond %g", found, sum * gain, bound * gain);
}

static inline void check_products(ps_weight_format format, bool portable)
{
    const ps_weight weight = {PRODUCT_OUTPUTS, PRODUCT_INPUTS, format, 1,
                              .parts = {{PRODUCT_OUTPUTS, format, .seed = 9}}};
    static product_arrays arrays;
    static float weights[PRODUCT_OUTPUTS][PRODUCT_INPUTS];
    ps_error error;
    memset(&arrays, 0, sizeof arrays);
    const ps_weight_rows rows = ps_rows_place(format, PRODUCT_WEIGHTS, arrays.staged);
    assert_int_equal(ps_weight_read(&weight, 0, PRODUCT_OUTPUTS, &rows, &error), PS_OK);
    /* Trained rows differ in size, and so do a row's groups. */
    const size_t n_scales = ps_format_scales(format, PRODUCT_INPUTS);
    for (size_t i = 0; i < n_scales * PRODUCT_OUTPUTS; i++) {
        const float size = ldexpf(1, (int)(i / n_scales) - (int)(i % 3) * 2);
        rows.scales[i] *= size;
        rows.biases[i] *= size;
    }
    ps_rows_dequantise(format, &rows, PRODUCT_WEIGHTS, weights[0]);
    for (int32_t i = 0; i < PRODUCT_INPUTS; i++) {
        arrays.inputs[i % PRODUCT_ROWS][i] = ps_sample_stream(0, 0, i) >> 63 ? 1 : -1;
        arrays.norm_weight[i] = 1;
    }

    ps_gpu_device device;
    assert_int_equal(ps_gpu_device_open(portable, &device, &error), PS_OK);
    product_arrays *on_device = ps_gpu_alloc(&device, sizeof arrays);
    assert_non_null(on_device);
    ps_gpu_upload(&device, on_device, &arrays, sizeof arrays);
    run_products(&device, &weight, on_device);
    ps_gpu_download(&device, &arrays, on_device, sizeof arrays);
    assert_int_equal(ps_gpu_check(&device, &error), PS_OK);
    ps_gpu_free(on_device);
    ps_gpu_device_close(&device);

    assert_false(arrays.not_finite);
    for (int32_t row = 0; row < PRODUCT_ROWS; row++)
        for (int32_t output = 0; output < PRODUCT_OUTPUTS; output++)
            check_product_output(weights[output], arrays.inputs[row],
                                 arrays.outputs[0][row][output]);
    const size_t row_bytes = sizeof arrays.outputs[0][0];
    assert_memory_equal(arrays.outputs[1], arrays.outputs[0], PS_GPU_NARROW_ROWS * row_bytes);
    assert_memory_equal(arrays.outputs[2], arrays.outputs[0], 8 * row_bytes);
    assert_memory_equal(arrays.outputs[3], arrays.outputs[0], row_bytes);
    assert_memory_equal(arrays.outputs[4], arrays.outputs[0], PRODUCT_ROWS * row_bytes);
}

/* Each of GGUF's types, what a gate of one and values of another become, and MLX's widths. */
static inline void check_products_in_every_format(bool portable)
{
    size_t count;
    const ps_block_type *types = ps_block_types(&count);
    for (size_t i = 0; i < count; i++)
        check_products(types[i].format, portable);
    check_products((ps_weight_format){3, 16, PS_F16, PS_LEVELS_UNSIGNED, true}, portable);
    check_products((ps_weight_format){6, 16, PS_F16, PS_LEVELS_UNSIGNED, true}, portable);
    for (int32_t bits = 2; bits <= 8; bits++)
        if (ps_weight_bits_are_valid(bits))
            check_products((ps_weight_format){bits, 64, .type = PS_F16}, portable);
}

#endif
