/* The host's sampler, for back ends whose logits are in RAM. sampling.h defines the draw. */
#ifndef PS_BACKENDS_SAMPLER_H
#define PS_BACKENDS_SAMPLER_H

#include "plan/step.h"

#ifdef __cplusplus
extern "C" {
#endif

size_t ps_sample_scratch_bytes(int32_t vocab_size);

/* Draws or scores one output, numbered within its span, from its [vocab_size] logits. `span_tokens`
 * are the span's tokens with PS_TOKEN_LAST_SAMPLED resolved. `scratch` is aligned to 8 bytes and
 * carries nothing between calls. The result has the same bits on every CPU. */
void ps_sample_output(const float *logits, int32_t vocab_size, const ps_span *span, int32_t output,
                      const int32_t *span_tokens, void *scratch, ps_sampled *result);

#ifdef __cplusplus
}
#endif

#endif
