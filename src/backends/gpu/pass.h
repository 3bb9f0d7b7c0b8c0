/* What the files that launch a step's ops share. */
#ifndef PS_BACKENDS_GPU_PASS_H
#define PS_BACKENDS_GPU_PASS_H

#include "backends/gpu/forward.h"

/* The rows of one kind. Each kind has its own arithmetic, and so its own walk over the layers. */
typedef struct {
    ps_gpu_device *device;
    const ps_plan *plan;
    const ps_gpu_memory *memory;
    ps_gpu_model *model;
    const ps_step *flags;
    ps_gpu_description step; /* from the pass's first row and span on */
    ps_row_kind kind;
    ps_gpu_rows_shape shape;
    int32_t first_row;
    const ps_action *action; /* the one being launched */
    int32_t rounded; /* the buffer whose float16 copy is in the scratch `normed`, or PS_NONE */
} pass;

static inline const float *vector_of(const pass *rows, int32_t vector)
{
    return vector == PS_NONE ? NULL : rows->memory->vectors[vector];
}

static inline ps_gpu_norm norm_of(const pass *rows, const ps_norm *norm)
{
    if (norm->kind == PS_NORM_NONE)
        return (ps_gpu_norm){.kind = PS_NORM_NONE};
    return (ps_gpu_norm){norm->kind, norm->epsilon, vector_of(rows, norm->weight),
                         vector_of(rows, norm->bias), norm->n_groups};
}

/* The buffer from the pass's first row on. */
static inline ps_gpu_buffer buffer_of(const pass *rows, int32_t index)
{
    ps_gpu_buffer buffer = rows->memory->buffers[index];
    const size_t element_bytes = buffer.is_half ? sizeof(uint16_t) : sizeof(float);
    buffer.data = (char *)buffer.data + element_bytes * rows->first_row * buffer.pitch;
    return buffer;
}

/* Bytes from one to the next of `count` matrices that are alike. */
static inline size_t stride_of(const ps_gpu_matrix *first, int32_t count)
{
    return count > 1 ? first[1].codes - first[0].codes : 0;
}

/* Launches a product if it is the router of fused experts, and says whether it is. */
bool ps_gpu_pass_route(const pass *rows, const ps_op *op, const ps_gpu_product_args *router,
                       unsigned stages);
void ps_gpu_pass_experts(const pass *rows, const ps_op *op, unsigned stages);

#endif
