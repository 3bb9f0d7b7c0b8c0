/* Choosing what the CPU takes of a model that is too large for its GPU. */
#ifndef PS_ENGINE_PLACING_H
#define PS_ENGINE_PLACING_H

#include "engine/estimate.h"

/* The housing with each of the split's parts on its device. `split` may be NULL. */
ps_housing ps_housing_with(ps_housing housing, const ps_split *split);

/* False if the whole model is to stay on the housing's device. */
bool ps_placing_needs_host(const ps_housing *housing);
/* Takes a housing whose host has a back end and no plan. What the settings leave open is the least
 * that makes the GPU's part fit: experts first, since a token reads few of them, then whole layers.
 * `split` is NULL if the CPU gets nothing. */
ps_status ps_placing_choose(const ps_housing *housing, ps_split **split, ps_error *error);

typedef struct {
    char text[96];
} ps_placement_words;

/* Such as "the experts of 18 layers". */
ps_placement_words ps_placement_describe(ps_placement placement);

#endif
