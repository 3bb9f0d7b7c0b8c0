/* The host's sampler, for back ends whose logits are in RAM. sampling.h defines the draw. */
#ifndef PS_BACKENDS_SAMPLER_H
#define PS_BACKENDS_SAMPLER_H

#include "plan/step.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Draws a token from the logits of the row at `position`. `scratch` is [vocab_size]. The result
 * has the same bits on every CPU. */
ps_sampled ps_sample_row(const float *logits, int32_t vocab_size, const ps_sampling *sampling,
                         int32_t position, uint64_t *scratch);

#ifdef __cplusplus
}
#endif

#endif
