/* Whether a model gives a vector or a score for a text in place of tokens, and how. */
#ifndef PS_MODELS_POOLING_H
#define PS_MODELS_POOLING_H

#include "models/family.h"
#include "models/readout.h"

/* Has `family` build the plan. It pools if the family is an encoder, or if the checkpoint's files,
 * the config's "pooling" (mean, cls, last or rank) or `wish` say so. Returns what follows the pool
 * op, which the caller destroys even after an error; NULL for a model that generates. */
ps_readout *ps_pooling_build(ps_builder *builder, const ps_config *config, ps_family_fn *family,
                             ps_pooling_wish wish);

#endif
