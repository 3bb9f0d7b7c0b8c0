/* Each of the product kernels on its own, against plain loops, for any format. */
#include <math.h>
#include <string.h>

#include "backends/gpu/alone.h"
#include "backends/gpu/copies.h"
#include "backends/sampling.h"

/* Row r of the input is nonzero in every N_PATTERNS-th column from r on, so that one wrong weight
 * shows. There are tiles enough for a stream to reach its depth. */
enum { N_PATTERNS = PS_GPU_NARROW_ROWS + 1, N_OUTPUTS = 21, N_INPUTS = 768, MOST_ROWS = 97 };
enum { N_WEIGHTS = N_OUTPUTS * N_INPUTS, PADDED_OUTPUTS = 32, MOST_SLICES = 8 };
enum { RING_OVERHEAD_BYTES = 6 << 10 }; /* of a block, beside its weights */

typedef struct {
    const char *name;
    int32_t n_rows, n_slices;
    int32_t group_rows; /* as for an expert; 0 without groups */
    bool from_copy;
    bool of_prompt;            /* for the kernel that only Hopper has */
    int32_t n_multiprocessors; /* 0 for one, so that few rows get the largest blocks */
    bool in_ring;              /* with so little shared memory that Hopper's rings wrap round */
} way;

/* The first way with each number of slices is held to the loops, and the others to its bits. */
static const way WAYS[] = {
    {"wide", N_PATTERNS, .n_slices = 1},
    {"wide in slices", N_PATTERNS, .n_slices = 2},
    {"wide in uneven slices", N_PATTERNS, .n_slices = MOST_SLICES, .n_multiprocessors = 8},
    {"narrow", PS_GPU_NARROW_ROWS, .n_slices = 1},
    {"narrow", 8, .n_slices = 2},
    {"narrow", 3, .n_slices = MOST_SLICES},
    {"narrow with its norm", 1, .n_slices = 1},
    {"narrow in a ring", 1, .n_slices = 1, .in_ring = true},
    {"narrow in groups", 7, .n_slices = 2, .group_rows = PS_GPU_MIN_GROUP_ROWS},
    {"wide", 33, .n_slices = 1},
    {"wide", 65, .n_slices = 1},
    {"wide in a small cluster", 33, .n_slices = MOST_SLICES, .n_multiprocessors = 2},
    {"wide in groups", N_PATTERNS, .n_slices = 2, .group_rows = 32},
    {"wide in groups", 33, .n_slices = 2, .group_rows = 64},
    {"wide from a copy", N_PATTERNS, .n_slices = 1, .from_copy = true},
    {"prompt", N_PATTERNS, .n_slices = 1, .of_prompt = true},
    {"prompt", 33, .n_slices = 1, .of_prompt = true},
    {"prompt", 65, .n_slices = 1, .of_prompt = true},
    {"prompt", MOST_ROWS, .n_slices = 1, .of_prompt = true},
    {"prompt in groups", N_PATTERNS, .n_slices = 1, .group_rows = 32, .of_prompt = true},
    {"prompt in groups", 33, .n_slices = 1, .group_rows = 64, .of_prompt = true},
    {"prompt in groups", 65, .n_slices = 1, .group_rows = 128, .of_prompt = true},
    {"prompt in groups", MOST_ROWS, .n_slices = 1, .group_rows = 128, .of_prompt = true},
};

typedef struct {
    _Alignas(16) char codes[2 * PADDED_OUTPUTS * N_INPUTS];
    char scales[PADDED_OUTPUTS * N_INPUTS], copy[2 * PADDED_OUTPUTS * N_INPUTS];
    uint16_t normed[MOST_ROWS + PS_GPU_SPARE_ROWS][N_INPUTS];
    float inputs[MOST_ROWS][N_INPUTS], norm_weight[N_INPUTS];
    float factors[PADDED_OUTPUTS], staged[N_WEIGHTS];
    float partials[MOST_SLICES][MOST_ROWS][PADDED_OUTPUTS];
    float outputs[PS_COUNT(WAYS)][MOST_ROWS][PADDED_OUTPUTS];
    ps_gpu_group groups[PS_COUNT(WAYS)];
    int32_t not_finite;
} product_arrays;

static bool has_way(const ps_gpu_device *device, size_t index)
{
    return device->warpgroup_products || !WAYS[index].of_prompt;
}

static void run_products(ps_gpu_device *device, const ps_weight *weight, product_arrays *at)
{
    ps_gpu_matrix matrix = ps_gpu_matrix_shape(weight);
    matrix.codes = at->codes;
    matrix.scales = at->scales;
    matrix.factors = at->factors;
    device->dependent_launch = false; /* a product reads its weights before it waits */
    ps_gpu_repack(
        device, &(ps_gpu_repack_args){matrix, ps_rows_place(weight->format, N_WEIGHTS, at->staged),
                                      weight->format, ps_weight_row_bytes(weight), 0, N_OUTPUTS,
                                      &at->not_finite});
    ps_gpu_dequantise(device, &matrix, at->copy);
    const int32_t shared_bytes = device->multiprocessor_shared_bytes;
    const size_t matrix_bytes = ps_gpu_code_bytes(&matrix) + ps_gpu_scale_bytes(&matrix);
    const int32_t ring_bytes = 2 * (int32_t)(RING_OVERHEAD_BYTES + matrix_bytes * 3 / 4);
    for (size_t i = 0; i < PS_COUNT(WAYS); i++) {
        ps_gpu_product_args args = {
            .matrix = matrix,
            .groups = WAYS[i].group_rows ? at->groups + i : NULL,
            .n_groups = WAYS[i].group_rows > 0,
            .group_rows = WAYS[i].group_rows,
            .kind = PS_ROWS_GENERATED,
            .n_rows = WAYS[i].n_rows,
            .input = {at->inputs, N_INPUTS, false},
            .norm = {PS_NORM_RMS, 0, at->norm_weight, NULL, 1},
            .gain = 1,
            .output = {at->outputs[i], PADDED_OUTPUTS, false},
            .normed = at->normed[0],
            .partials = at->partials[0][0],
        };
        args.matrix.n_slices = WAYS[i].n_slices;
        device->n_multiprocessors = PS_MAX(WAYS[i].n_multiprocessors, 1);
        if (WAYS[i].from_copy) {
            args.matrix.codes = at->copy;
            args.matrix.bits = 16;
            args.matrix.is_fp8 = false;
        }
        if (WAYS[i].of_prompt) { /* it takes outputs in eights; the padding's weights are zeros */
            args.kind = PS_ROWS_PROMPT;
            args.matrix.n_outputs = PS_ROUND_UP(N_OUTPUTS, 8);
        }
        device->multiprocessor_shared_bytes = WAYS[i].in_ring ? ring_bytes : shared_bytes;
        if (has_way(device, i))
            ps_gpu_product(device, &args, PS_STAGE_NORM | PS_STAGE_MULTIPLY);
    }
}

/* An input, a weight, and a nested scale and bias are each rounded to float16 once. */
static void check_output(ps_gpu_bench *bench, const float *weights, const float *inputs,
                         float found, float *worst)
{
    double sum = 0, bound = 0, squares = 0;
    for (int32_t i = 0; i < N_INPUTS; i++) {
        float largest = 0;
        for (int32_t other = i / 32 * 32; inputs[i] != 0 && other < i / 32 * 32 + 32; other++)
            largest = fmaxf(largest, fabsf(weights[other]));
        sum += (double)weights[i] * inputs[i];
        bound += 4 * 0x1p-11 * largest;
        squares += inputs[i] * inputs[i];
    }
    const double gain = sqrt(N_INPUTS / squares);
    if (!ps_gpu_bench_is_near(found, sum * gain, bound * gain, worst))
        ps_gpu_bench_fail(bench, "the wide product gives %g for %g, beyond %g", found, sum * gain,
                          bound * gain);
}

static void check_outputs(ps_gpu_bench *bench, const product_arrays *arrays, const float *weights,
                          float *worst)
{
    if (arrays->not_finite)
        ps_gpu_bench_fail(bench, "repacking finds a weight that is not finite");
    for (size_t i = 0; i < PS_COUNT(WAYS); i++) {
        size_t first = 0;
        while (WAYS[first].n_slices != WAYS[i].n_slices)
            first++;
        for (int32_t row = 0; row < WAYS[i].n_rows && has_way(&bench->device, i); row++) {
            for (int32_t output = 0; i == first && output < N_OUTPUTS; output++)
                check_output(bench, weights + output * N_INPUTS, arrays->inputs[row],
                             arrays->outputs[i][row][output], worst);
            if (memcmp((const void *)arrays->outputs[i][row],
                       (const void *)arrays->outputs[first][row % N_PATTERNS],
                       sizeof arrays->outputs[i][row]) != 0)
                ps_gpu_bench_fail(bench, "%s: row %d of %d has other bits than in %d rows",
                                  WAYS[i].name, row, WAYS[i].n_rows, N_PATTERNS);
        }
    }
}

static void make_weights(ps_gpu_bench *bench, const ps_weight *weight, void *staged, float *weights)
{
    const ps_weight_format format = weight->format;
    const ps_weight_rows rows = ps_rows_place(format, N_WEIGHTS, staged);
    ps_error error;
    if (ps_weight_read(weight, 0, N_OUTPUTS, &rows, &error) != PS_OK)
        bench->device.failure = error;
    /* Trained rows differ in size, and so do a row's groups. */
    const size_t n_scales = ps_format_scales(format, N_INPUTS);
    for (size_t i = 0; i < n_scales * N_OUTPUTS; i++) {
        const float size = ldexpf(1, (int)(i / n_scales) - (int)(i % 3) * 2);
        rows.scales[i] *= size;
        rows.biases[i] *= size;
    }
    if (format.bits)
        ps_rows_dequantise(format, &rows, N_WEIGHTS, weights);
    else
        ps_floats_widen(format.type, rows.values, N_WEIGHTS, weights);
}

static void check_products(ps_gpu_bench *bench, ps_weight_format format, float *worst)
{
    const ps_weight weight = {N_OUTPUTS, N_INPUTS, format, 1,
                              .parts = {{N_OUTPUTS, format, .seed = 9}}};
    product_arrays *arrays = ps_gpu_bench_host_array(bench, 1, sizeof *arrays);
    float *weights = ps_gpu_bench_host_array(bench, N_WEIGHTS, sizeof *weights);
    if (!arrays || !weights)
        return;
    make_weights(bench, &weight, arrays->staged, weights);
    for (int32_t i = 0; i < N_INPUTS; i++) {
        for (int32_t row = i % N_PATTERNS; row < MOST_ROWS; row += N_PATTERNS)
            arrays->inputs[row][i] = ps_sample_stream(0, 0, i) >> 63 ? 1 : -1;
        arrays->norm_weight[i] = 1;
    }
    for (size_t i = 0; i < PS_COUNT(WAYS); i++)
        arrays->groups[i].n_rows = WAYS[i].n_rows;

    product_arrays *on_device = ps_gpu_bench_array(bench, arrays, sizeof *arrays);
    if (!on_device)
        return;
    run_products(&bench->device, &weight, on_device);
    ps_gpu_download(&bench->device, arrays, on_device, sizeof *arrays);
    check_outputs(bench, arrays, weights, worst);
}

ps_status ps_gpu_check_products(const ps_settings *settings, ps_weight_format format, float *worst,
                                ps_error *error)
{
    ps_gpu_bench bench;
    if (ps_gpu_bench_open(&bench, settings))
        check_products(&bench, format, worst);
    return ps_gpu_bench_close(&bench, error);
}
