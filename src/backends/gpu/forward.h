/* The launches of one step, from the plan. */
#ifndef PS_BACKENDS_GPU_FORWARD_H
#define PS_BACKENDS_GPU_FORWARD_H

#include "backends/gpu/copies.h"
#include "backends/gpu/exchange.h"
#include "backends/gpu/memory.h"

/* The rows of one kind in a step. */
typedef struct {
    int32_t n_rows, n_spans, longest_span;
} ps_gpu_rows_shape;

/* All that the launches depend on; the rest of a step is in its description on the device. */
typedef struct {
    ps_gpu_rows_shape generated, prompt;
    int32_t n_outputs;
    ps_step flags; /* without spans */
} ps_gpu_step_shape;

static inline ps_gpu_counts ps_gpu_shape_counts(const ps_gpu_step_shape *shape)
{
    return (ps_gpu_counts){shape->n_outputs, shape->generated.n_spans + shape->prompt.n_spans,
                           shape->generated.n_rows + shape->prompt.n_rows};
}

/* What the CPU runs of a model that is too large. All zero is nothing. */
typedef struct {
    const ps_split *split;
    ps_backend *host;
    float *rows;         /* pinned, for a stretch's buffers */
    const ps_step *step; /* the one being launched */
} ps_gpu_offload;

/* A plan on a device. */
typedef struct {
    ps_gpu_device device;
    const ps_plan *plan;
    ps_actions actions;
    ps_limits limits;
    ps_gpu_memory memory;
    ps_gpu_copies copies;
    int32_t indexer_native_rows;
    ps_gpu_offload offload;
    ps_gpu_links links; /* of a shard */
} ps_gpu_model;

/* Refuses a plan that asks for something that the kernels lack. */
ps_status ps_gpu_check_plan(const ps_plan *plan, const ps_gpu_memory *memory, ps_error *error);
/* With an offload it also runs the CPU's stretches, and so waits for the GPU before each.
 * Exchanges that go through the host wait likewise. */
void ps_gpu_forward(ps_gpu_model *model, const ps_gpu_step_shape *shape);
/* Only the sampler, on the logits that are there. */
void ps_gpu_draw(ps_gpu_model *model, ps_gpu_output *outputs, int32_t n_outputs, bool of_drafter);

#endif
