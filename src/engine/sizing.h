/* Choosing the slots, the context and the caches from the settings and the devices' free memory. */
#ifndef PS_ENGINE_SIZING_H
#define PS_ENGINE_SIZING_H

#include "engine/estimate.h"

enum {
    /* A model with room for less context than this is refused, unless the settings ask for less. */
    PS_SMALLEST_CONTEXT = 512,
    /* What a model that is short of memory should still get, if it can. */
    PS_USEFUL_CONTEXT = 4096,
};

/* A step's budget of rows. Every running sequence can always have one. */
int32_t ps_sizing_step_rows(const ps_settings *settings, const ps_backend *backend);

/* Refuses sizes that no amount of memory would allow. */
ps_status ps_sizing_check(const ps_settings *settings, const ps_plan *plan, ps_error *error);
/* The least that the settings allow. `context` applies if they give none. */
ps_limits ps_sizing_least(const ps_housing *housing, int32_t context);
/* The longest context that fits with headroom for each of `n_sequences`; 0 if none does. */
int32_t ps_sizing_largest_context(const ps_housing *housing, int32_t n_sequences);

/* Sizes that the settings state are met or refused. The others shrink to fit, with a notice when
 * the context does. The cache always holds at least one full context. */
ps_status ps_sizing_choose(const ps_housing *housing, ps_limits *limits, ps_error *error);

#endif
