/* Checks of a GPU's kernels on their own, against plain loops. They are closer than those of whole
 * models, and choose each kernel themselves, whatever the size of the card. */
#ifndef PS_BACKENDS_GPU_CHECKS_H
#define PS_BACKENDS_GPU_CHECKS_H

#include "backends/backend.h"

typedef struct {
    int32_t head_size;
    ps_cache_type keys, values;
    bool has_sinks;
} ps_attention_case;

typedef struct {
    int32_t n_heads, head_size, top_k;
    int32_t n_pages; /* of each slot */
    bool adjacent, rounds_scales;
} ps_indexer_case;

typedef struct {
    char text[64];
} ps_driver_version;

/* `worst` is raised to the largest error, as a share of what rounding explains. */
typedef struct {
    ps_status (*driver)(const ps_settings *settings, ps_driver_version *version, ps_error *error);
    ps_status (*products)(const ps_settings *settings, ps_weight_format format, float *worst,
                          ps_error *error);
    ps_status (*attention)(const ps_settings *settings, ps_attention_case shape, float *worst,
                           ps_error *error);
    /* Native and flattened, at every `next_n_step`-th next_n from 1 to 8. */
    ps_status (*indexer)(const ps_settings *settings, ps_indexer_case shape, int32_t next_n_step,
                         ps_error *error);
    /* The pages must hold more than PS_GPU_SCORED_ROWS. */
    ps_status (*indexer_on_a_prompt)(const ps_settings *settings, ps_indexer_case shape,
                                     ps_error *error);
} ps_gpu_checks;

/* The value of the setting "device" that names this build's GPU. */
ps_device ps_backend_gpu_device(void);
/* NULL in a build without a GPU tree. */
const ps_gpu_checks *ps_backend_gpu_checks(void);
/* Only in a build with one. */
extern const ps_gpu_checks ps_gpu_alone_checks;

#endif
