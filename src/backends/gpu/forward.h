/* The launches of one step, from the plan. */
#ifndef PS_BACKENDS_GPU_FORWARD_H
#define PS_BACKENDS_GPU_FORWARD_H

#include "backends/gpu/memory.h"

/* The rows of one kind in a step. */
typedef struct {
    int32_t n_rows, n_spans, longest_span;
} ps_gpu_rows_shape;

/* All that the launches depend on; the rest of a step is in its description on the device. */
typedef struct {
    ps_gpu_rows_shape generated, prompt;
    int32_t n_outputs;
    bool sample_only;
} ps_gpu_step_shape;

/* Refuses a plan that asks for something that the kernels lack. */
ps_status ps_gpu_check_plan(const ps_plan *plan, const ps_gpu_memory *memory, ps_error *error);
void ps_gpu_forward(ps_gpu_device *device, const ps_plan *plan, const ps_actions *actions,
                    const ps_gpu_memory *memory, const ps_gpu_step_shape *shape);
/* Only the sampler, on the logits that are there. */
void ps_gpu_draw(ps_gpu_device *device, const ps_plan *plan, const ps_gpu_memory *memory,
                 const ps_gpu_output *outputs, int32_t n_outputs);

#endif
