/* Writes a step down for the kernels, and uploads what its slots lack. */
#ifndef PS_BACKENDS_GPU_DESCRIBE_H
#define PS_BACKENDS_GPU_DESCRIBE_H

#include "backends/gpu/draws.h"
#include "backends/gpu/forward.h"

/* What the device holds for each slot. */
typedef struct {
    int32_t *page_table, *window_page_table;
    ps_gpu_slot *slots;
    const ps_token_set **masks; /* [max_outputs], of the step that was last described */
} ps_gpu_mirror;

ps_gpu_step_shape ps_gpu_shape_of(const ps_step *step);
/* `shape` may be larger than the step's own, and the rest is then padding. Output i's draw will go
 * to results[i]. */
void ps_gpu_describe(ps_gpu_model *model, ps_gpu_mirror *mirror, const ps_step *step,
                     const ps_gpu_step_shape *shape, ps_sampled *results, char *description);

#endif
