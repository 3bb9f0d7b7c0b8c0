/* The host's sampler, for back ends whose logits are in RAM. sampling.h defines the draw. */
#ifndef PS_BACKENDS_SAMPLER_H
#define PS_BACKENDS_SAMPLER_H

#include "plan/step.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Resolves PS_TOKEN_DRAWN. `drawn` holds a slot's [PS_DRAWN_POSITIONS] latest draws, and may be
 * NULL if no token needs it. */
static inline int32_t ps_sample_token(int32_t token, int32_t position, const int32_t *drawn)
{
    return token == PS_TOKEN_DRAWN ? drawn[position % PS_DRAWN_POSITIONS] : token;
}

/* Adds the draw of a span's last output to them. */
void ps_sample_remember(const ps_span *span, const ps_sampled *last, int32_t *drawn);

size_t ps_sample_scratch_bytes(int32_t vocab_size);

/* Draws or scores one output, numbered within its span, from its [vocab_size] logits. `drawn` is as
 * for ps_sample_token. `scratch` is aligned to 8 bytes and carries nothing between calls. The
 * result has the same bits on every CPU. */
void ps_sample_output(const float *logits, int32_t vocab_size, const ps_span *span, int32_t output,
                      const int32_t *drawn, void *scratch, ps_sampled *result);

#ifdef __cplusplus
}
#endif

#endif
