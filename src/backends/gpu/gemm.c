#include "backends/gpu/gemm.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/gemm_abi.h"
#include "backends/sampling.h"
#include "base/system.h"

enum { LONG_CALL, SHORT_CALL, CALL_KINDS };
/* The last call of a product may run on into the input's spare rows. */
enum { LONG_ROWS = 512, SHORT_ROWS = PS_GPU_SPARE_ROWS + 1, MOST_CANDIDATES = 16 };
static const int32_t CALL_ROWS[CALL_KINDS] = {LONG_ROWS, SHORT_ROWS};

/* Of an output's largest value. Two orders of a float32 sum stay far within it. */
static const float TOLERANCE = 0x1p-12f;

typedef struct {
    size_t n_sums, n_inputs, input_pitch; /* padded to whole tiles */
} shape;

/* What the matrices of one shape share. */
typedef struct {
    shape sizes;
    void *weight_layout, *input_layouts[CALL_KINDS], *sum_layouts[CALL_KINDS];
    ps_lt_algorithm algorithm;
    const char *objection; /* NULL once the algorithm is pinned */
} method;

struct ps_gpu_gemm {
    ps_gpu_device *device;
    ps_log_fn *log;
    void *log_user;
    ps_lt_calls calls;
    void *handle, *operation, *preference;

    method *methods;
    int32_t n_methods;
    const method **of_ops; /* [n_ops]; NULL where our kernel stays */

    /* One allocation on the device */
    char *unpacked;
    float *sums;         /* [LONG_ROWS, n_sums] */
    uint16_t *test_rows; /* [LONG_ROWS, input_pitch] */
};

/* ---- Products ---- */

static bool call(const ps_gpu_gemm *gemm, const method *by, int kind, const void *weights,
                 const uint16_t *inputs)
{
    static const float one = 1, zero = 0;
    void *sum_layout = by->sum_layouts[kind];
    return !gemm->calls.multiply(gemm->handle, gemm->operation, &one, weights, by->weight_layout,
                                 inputs, by->input_layouts[kind], &zero, gemm->sums, sum_layout,
                                 gemm->sums, sum_layout, &by->algorithm, NULL, 0,
                                 gemm->device->stream);
}

static bool multiply(const ps_gpu_gemm *gemm, const method *by, const ps_gpu_product_args *args,
                     const void *unpacked)
{
    const uint16_t *inputs = args->norm.kind == PS_NORM_NONE ? args->input.data : args->normed;
    if (!unpacked) {
        ps_gpu_unpack_rows(gemm->device, &args->matrix, gemm->unpacked);
        unpacked = gemm->unpacked;
    }
    for (int32_t first = 0; first < args->n_rows;) {
        const int kind = args->n_rows - first > LONG_ROWS - SHORT_ROWS ? LONG_CALL : SHORT_CALL;
        const int32_t n_rows = PS_MIN(CALL_ROWS[kind], args->n_rows - first);
        if (!call(gemm, by, kind, unpacked, inputs + first * by->sizes.input_pitch))
            return false;
        ps_gpu_finish_sums(gemm->device, args, gemm->sums, first, n_rows);
        first += n_rows;
    }
    return true;
}

bool ps_gpu_gemm_takes(const ps_gpu_gemm *gemm, int32_t op_index)
{
    return gemm && gemm->of_ops[op_index];
}

/* Our kernel can't stand in after a fault, since its bits differ. */
void ps_gpu_gemm_multiply(const ps_gpu_gemm *gemm, int32_t op_index,
                          const ps_gpu_product_args *args, unsigned stages, const void *unpacked)
{
    ps_gpu_device *device = gemm->device;
    ps_gpu_product(device, args, stages & PS_STAGE_NORM);
    if (stages & PS_STAGE_MULTIPLY && device->failure.code == PS_OK &&
        !multiply(gemm, gemm->of_ops[op_index], args, unpacked) && device->failure.code == PS_OK)
        ps_error_set(&device->failure, PS_ERROR_DEVICE,
                     "hipBLASLt cannot multiply; --kernels portable does without it");
}

/* ---- Trials. Each gives its objection or NULL. `seen` holds LONG_ROWS + 1 rows of sums. ---- */

static const char FAILS[] = "its calls fail";

static void fill_with_noise(const ps_gpu_gemm *gemm, void *rows, size_t n_rows, size_t pitch)
{
    ps_gpu_fill_pages(gemm->device, rows, n_rows, (int32_t)(pitch / 2), 0, false);
}

static const char *try_against_our_kernel(const ps_gpu_gemm *gemm, const method *by,
                                          const ps_gpu_matrix *matrix, float *seen)
{
    const size_t n_sums = by->sizes.n_sums, size = SHORT_ROWS * n_sums;
    ps_gpu_product_args args = {.matrix = *matrix,
                                .kind = PS_ROWS_PROMPT,
                                .n_rows = SHORT_ROWS,
                                .input = {gemm->test_rows, (int32_t)by->sizes.input_pitch, true},
                                .gain = 1,
                                .output = {gemm->sums + size, (int32_t)n_sums, false}};
    args.matrix.gated = false;
    args.matrix.n_outputs = (int32_t)n_sums;
    fill_with_noise(gemm, gemm->test_rows, SHORT_ROWS, by->sizes.input_pitch);
    ps_gpu_zero(gemm->device, gemm->sums, size * sizeof(float));
    if (!multiply(gemm, by, &args, NULL))
        return FAILS;
    args.output.data = gemm->sums + 2 * size;
    ps_gpu_product(gemm->device, &args, PS_STAGE_MULTIPLY);
    ps_gpu_download(gemm->device, seen, gemm->sums + size, 2 * size * sizeof(float));

    const float *theirs = seen, *ours = seen + size;
    for (size_t output = 0; output < n_sums; output++) {
        float largest = 0;
        for (size_t i = output; i < size; i += n_sums)
            largest = fmaxf(largest, fabsf(ours[i]));
        for (size_t i = output; i < size; i += n_sums)
            if (!(fabsf(theirs[i] - ours[i]) <= TOLERANCE * largest))
                return "its results differ from those of Penstock's kernel";
    }
    return NULL;
}

/* Between the two rounds every place has the first row, beside others that differ. */
static bool has_first_row(int round, int32_t place)
{
    return place == 0 || (int)(ps_sample_mix(place) >> 63) == round;
}

/* With noise for weights, since real ones may be too regular to show an order of sums. */
static const char *try_every_place(const ps_gpu_gemm *gemm, const method *by, float *seen)
{
    const size_t pitch = by->sizes.input_pitch, n_sums = by->sizes.n_sums;
    const size_t row_bytes = n_sums * sizeof(float);
    float *expected = seen + LONG_ROWS * n_sums;
    fill_with_noise(gemm, gemm->unpacked, n_sums, by->sizes.n_inputs);
    for (int round = 0; round < 2; round++) {
        fill_with_noise(gemm, gemm->test_rows, LONG_ROWS, pitch);
        for (int32_t place = 1; place < LONG_ROWS; place++)
            if (has_first_row(round, place))
                ps_gpu_copy(gemm->device, gemm->test_rows + place * pitch, gemm->test_rows,
                            pitch * sizeof(uint16_t));
        for (int kind = 0; kind < CALL_KINDS; kind++) {
            ps_gpu_zero(gemm->device, gemm->sums, CALL_ROWS[kind] * row_bytes);
            if (!call(gemm, by, kind, gemm->unpacked, gemm->test_rows))
                return FAILS;
            ps_gpu_download(gemm->device, seen, gemm->sums, CALL_ROWS[kind] * row_bytes);
            if (round == 0 && kind == 0)
                memcpy(expected, seen, row_bytes);
            for (int32_t place = 0; place < CALL_ROWS[kind]; place++)
                if (has_first_row(round, place) &&
                    memcmp(seen + place * n_sums, expected, row_bytes) != 0)
                    return "a row's bits depend on its place or on the other rows";
        }
    }
    return NULL;
}

static bool create_layouts(const ps_lt_calls *calls, method *own)
{
    const shape sizes = own->sizes;
    bool fails = calls->create_layout(&own->weight_layout, PS_LT_FLOAT16, sizes.n_inputs,
                                      sizes.n_sums, (int64_t)sizes.n_inputs);
    for (int kind = 0; kind < CALL_KINDS && !fails; kind++)
        fails = calls->create_layout(&own->input_layouts[kind], PS_LT_FLOAT16, sizes.n_inputs,
                                     CALL_ROWS[kind], (int64_t)sizes.input_pitch) ||
                calls->create_layout(&own->sum_layouts[kind], PS_LT_FLOAT32, sizes.n_sums,
                                     CALL_ROWS[kind], (int64_t)sizes.n_sums);
    return !fails;
}

/* The first that passes, in the library's order and not by a timing, which could differ between
 * runs. The preference allows no workspace, and so leaves out most that split a sum. */
static const char *pin_algorithm(const ps_gpu_gemm *gemm, method *own, const ps_gpu_matrix *matrix,
                                 float *seen)
{
    ps_lt_candidate found[MOST_CANDIDATES] = {0};
    int n_found = 0;
    if (!gemm->preference || !create_layouts(&gemm->calls, own) ||
        gemm->calls.find(gemm->handle, gemm->operation, own->weight_layout,
                         own->input_layouts[LONG_CALL], own->sum_layouts[LONG_CALL],
                         own->sum_layouts[LONG_CALL], gemm->preference, MOST_CANDIDATES, found,
                         &n_found))
        return FAILS;
    const char *objection = "it has no algorithm";
    for (int i = 0; i < PS_MIN(n_found, MOST_CANDIDATES) && objection; i++) {
        if (found[i].status || found[i].workspace_bytes)
            continue;
        own->algorithm = found[i].algorithm;
        objection = try_against_our_kernel(gemm, own, matrix, seen);
        if (!objection)
            objection = try_every_place(gemm, own, seen);
    }
    return objection;
}

/* ---- Loading ---- */

ps_gpu_gemm *ps_gpu_gemm_open(ps_gpu_device *device, const ps_settings *settings)
{
    /* Ranks must agree on every bit of a router's scores, and each would choose for itself. */
    if (!device->gemm_library || settings->kernels == PS_KERNELS_PORTABLE || settings->n_ranks > 1)
        return NULL;
    ps_lt_calls calls;
    const ps_symbol symbols[] = {
        {"hipblasLtCreate", &calls.create},
        {"hipblasLtDestroy", &calls.destroy},
        {"hipblasLtMatrixLayoutCreate", &calls.create_layout},
        {"hipblasLtMatrixLayoutDestroy", &calls.destroy_layout},
        {"hipblasLtMatmulDescCreate", &calls.create_operation},
        {"hipblasLtMatmulDescSetAttribute", &calls.set_attribute},
        {"hipblasLtMatmulDescDestroy", &calls.destroy_operation},
        {"hipblasLtMatmulPreferenceCreate", &calls.create_preference},
        {"hipblasLtMatmulPreferenceDestroy", &calls.destroy_preference},
        {"hipblasLtMatmulAlgoGetHeuristic", &calls.find},
        {"hipblasLtMatmul", &calls.multiply},
    };
    const bool is_there = ps_system_load_library(device->gemm_library, symbols, PS_COUNT(symbols));
    ps_gpu_gemm *gemm = is_there ? malloc(sizeof *gemm) : NULL;
    if (gemm)
        *gemm = (ps_gpu_gemm){device, settings->log, settings->log_user, .calls = calls};
    else
        ps_log(settings, "hipBLASLt is not used: cannot load %s", device->gemm_library);
    return gemm;
}

static shape shape_of(const ps_plan *plan, const ps_op *op)
{
    const ps_gpu_matrix matrix = ps_gpu_matrix_shape(&plan->weights[op->product.weight]);
    return (shape){(size_t)matrix.row_tiles * PS_GPU_TILE_ROWS,
                   (size_t)matrix.column_tiles * PS_GPU_TILE_COLUMNS,
                   PS_ROUND_UP(plan->buffers[op->input].width, PS_GPU_TILE_COLUMNS)};
}

/* In bytes. Each part starts well aligned, since it is made of whole tiles. */
typedef struct {
    size_t unpacked, sums, test_rows;
} scratch;

static scratch scratch_for(const ps_plan *plan)
{
    scratch most = {0};
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        const shape sizes = op->kind == PS_OP_PRODUCT ? shape_of(plan, op) : (shape){0};
        most.unpacked = PS_MAX(most.unpacked, sizes.n_sums * sizes.n_inputs * sizeof(uint16_t));
        most.sums = PS_MAX(most.sums, LONG_ROWS * sizes.n_sums * sizeof(float));
        most.test_rows = PS_MAX(most.test_rows, LONG_ROWS * sizes.input_pitch * sizeof(uint16_t));
    }
    return most;
}

size_t ps_gpu_gemm_bytes(const ps_gpu_gemm *gemm, const ps_plan *plan)
{
    const scratch parts = gemm ? scratch_for(plan) : (scratch){0};
    return parts.unpacked + parts.sums + parts.test_rows;
}

/* Without success there is no preference. */
static void start_library(ps_gpu_gemm *gemm)
{
    const ps_lt_calls *calls = &gemm->calls;
    const int32_t transposed = PS_LT_TRANSPOSED;
    if (calls->create(&gemm->handle) ||
        calls->create_operation(&gemm->operation, PS_LT_COMPUTE_FLOAT32, PS_LT_FLOAT32) ||
        calls->set_attribute(gemm->operation, PS_LT_ATTRIBUTE_OF_A, &transposed,
                             sizeof transposed) ||
        calls->create_preference(&gemm->preference))
        gemm->preference = NULL;
}

static const method *find_method(ps_gpu_gemm *gemm, shape sizes, const ps_gpu_matrix *matrix,
                                 float *seen)
{
    for (const method *known = gemm->methods; known < gemm->methods + gemm->n_methods; known++)
        if (!memcmp(&known->sizes, &sizes, sizeof sizes))
            return known;
    method *own = &gemm->methods[gemm->n_methods++];
    own->sizes = sizes;
    own->objection = pin_algorithm(gemm, own, matrix, seen);
    return own;
}

static void choose_methods(ps_gpu_gemm *gemm, const ps_plan *plan, const ps_gpu_matrix *matrices,
                           float *seen)
{
    int32_t n_products = 0, n_taken = 0;
    const char *objection = NULL;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_PRODUCT)
            continue;
        const method *own =
            find_method(gemm, shape_of(plan, op), &matrices[op->product.weight], seen);
        gemm->of_ops[op - plan->ops] = own->objection ? NULL : own;
        objection = objection ? objection : own->objection;
        n_taken += !own->objection;
        n_products++;
    }
    const ps_settings log = {.log = gemm->log, .log_user = gemm->log_user};
    if (n_taken == 0)
        ps_log(&log, "hipBLASLt is not used: %s", objection);
    else
        ps_log(&log, "hipBLASLt multiplies prompts by %d of %d matrices%s%s", n_taken, n_products,
               objection ? "; for another, " : "", objection ? objection : "");
}

ps_status ps_gpu_gemm_load(ps_gpu_gemm *gemm, const ps_plan *plan, const ps_gpu_matrix *matrices,
                           ps_error *error)
{
    if (!gemm)
        return PS_OK;
    gemm->methods = calloc(plan->n_ops, sizeof *gemm->methods);
    gemm->of_ops = calloc(plan->n_ops, sizeof(const method *));
    if (!gemm->methods || !gemm->of_ops)
        return PS_FAIL_MEMORY(error);
    const scratch parts = scratch_for(plan);
    if (parts.sums == 0)
        return PS_OK;
    gemm->unpacked = ps_gpu_alloc(gemm->device, ps_gpu_gemm_bytes(gemm, plan));
    PS_TRY(ps_gpu_check(gemm->device, error));
    gemm->sums = (float *)(gemm->unpacked + parts.unpacked);
    gemm->test_rows = (uint16_t *)((char *)gemm->sums + parts.sums);

    float *seen = calloc(LONG_ROWS + 1, parts.sums / LONG_ROWS);
    if (!seen)
        return PS_FAIL_MEMORY(error);
    start_library(gemm);
    choose_methods(gemm, plan, matrices, seen);
    free(seen);
    if (ps_gpu_check(gemm->device, error) == PS_OK)
        return PS_OK;
    return ps_error_prefix(error, "while trying hipBLASLt, which --kernels portable leaves out");
}

static void release(int (*destroy)(void *), void *object)
{
    if (object)
        destroy(object);
}

void ps_gpu_gemm_close(ps_gpu_gemm *gemm)
{
    if (!gemm)
        return;
    const ps_lt_calls *calls = &gemm->calls;
    for (int32_t i = 0; i < gemm->n_methods; i++) {
        release(calls->destroy_layout, gemm->methods[i].weight_layout);
        for (int kind = 0; kind < CALL_KINDS; kind++) {
            release(calls->destroy_layout, gemm->methods[i].input_layouts[kind]);
            release(calls->destroy_layout, gemm->methods[i].sum_layouts[kind]);
        }
    }
    release(calls->destroy_preference, gemm->preference);
    release(calls->destroy_operation, gemm->operation);
    release(calls->destroy, gemm->handle);
    ps_gpu_free(gemm->unpacked);
    free(gemm->methods);
    free((void *)gemm->of_ops);
    free(gemm);
}
