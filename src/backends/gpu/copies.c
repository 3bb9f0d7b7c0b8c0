#include "backends/gpu/copies.h"

#include <stdlib.h>

enum {
    TILE_BYTES = PS_GPU_TILE_ROWS * PS_GPU_TILE_COLUMNS * sizeof(uint16_t),
    /* Fewer rows are bound by reading the weights, and a copy is larger. */
    LEAST_ROWS = 256,
};

/* 0 unless the op should have a copy, and `room` holds it. Experts see too few rows each. */
static size_t copy_bytes(const ps_gpu_device *device, const ps_plan *plan, const ps_op *op,
                         size_t room)
{
    if (op->kind != PS_OP_PRODUCT || !plan->weights[op->product.weight].format.bits)
        return 0;
    const ps_gpu_matrix matrix = ps_gpu_matrix_shape(&plan->weights[op->product.weight]);
    const size_t bytes = (size_t)matrix.row_tiles * matrix.column_tiles * TILE_BYTES;
    return bytes <= room && !ps_gpu_has_prompt_product(device, &matrix) ? bytes : 0;
}

static size_t most_bytes(const ps_limits *limits)
{
    return limits->max_rows >= LEAST_ROWS ? limits->copy_bytes : 0;
}

size_t ps_gpu_copies_bytes(const ps_gpu_device *device, const ps_plan *plan,
                           const ps_limits *limits)
{
    size_t used = 0;
    for (int32_t i = 0; i < plan->n_ops; i++)
        used += copy_bytes(device, plan, &plan->ops[i], most_bytes(limits) - used);
    return used;
}

ps_status ps_gpu_copies_create(ps_gpu_device *device, const ps_plan *plan,
                               const ps_gpu_matrix *matrices, const ps_limits *limits,
                               ps_gpu_copies *copies, ps_error *error)
{
    const size_t size = ps_gpu_copies_bytes(device, plan, limits);
    PS_TRY(ps_gpu_gemm_load(copies->gemm, plan, matrices, error));
    copies->block = size ? ps_gpu_alloc(device, size) : NULL;
    copies->matrices = calloc(plan->n_ops, sizeof *copies->matrices);
    if (!copies->matrices)
        return PS_FAIL_MEMORY(error);
    PS_TRY(ps_gpu_check(device, error));
    size_t used = 0;
    for (int32_t i = 0; i < plan->n_ops; i++) {
        const size_t bytes = copy_bytes(device, plan, &plan->ops[i], most_bytes(limits) - used);
        if (!bytes)
            continue;
        const ps_gpu_matrix *own = &matrices[plan->ops[i].product.weight];
        ps_gpu_matrix *copy = &copies->matrices[i];
        *copy = *own;
        copy->codes = copies->block + used;
        copy->bits = 16;
        copy->is_fp8 = false;
        if (ps_gpu_gemm_takes(copies->gemm, i))
            ps_gpu_unpack_rows(device, own, copy->codes);
        else
            ps_gpu_dequantise(device, own, copy->codes);
        used += bytes;
    }
    return PS_OK;
}

void ps_gpu_copies_release(ps_gpu_copies *copies)
{
    ps_gpu_gemm_close(copies->gemm);
    ps_gpu_free(copies->block);
    free(copies->matrices);
}

/* What our kernel should multiply so many rows by. */
static ps_gpu_matrix choose(const ps_gpu_device *device, ps_gpu_copies *copies, int32_t index,
                            const ps_gpu_matrix *own, int32_t n_rows)
{
    if (own->bits == 16 || n_rows < LEAST_ROWS || ps_gpu_has_prompt_product(device, own))
        return *own;
    const ps_gpu_matrix *copy = &copies->matrices[index];
    copies->n_hits += copy->codes != NULL;
    copies->n_misses += copy->codes == NULL;
    return copy->codes ? *copy : *own;
}

void ps_gpu_copies_multiply(ps_gpu_device *device, ps_gpu_copies *copies, int32_t index,
                            const ps_gpu_product_args *args, unsigned stages)
{
    ps_gpu_product_args product = *args;
    if (stages & PS_STAGE_MULTIPLY)
        product.matrix = choose(device, copies, index, &args->matrix, args->n_rows);
    product.is_copy = product.matrix.codes != args->matrix.codes;
    if (ps_gpu_gemm_takes(copies->gemm, index))
        ps_gpu_gemm_multiply(copies->gemm, index, args, stages, copies->matrices[index].codes);
    else
        ps_gpu_product(device, &product, stages);
}
