/* Choosing the slots, the context and the caches from the settings and the device's free memory. */
#ifndef PS_ENGINE_SIZING_H
#define PS_ENGINE_SIZING_H

#include "backends/backend.h"

/* A step's budget of rows. Every running sequence can always have one. */
int32_t ps_sizing_step_rows(const ps_settings *settings, const ps_backend *backend);

/* Sizes that the settings state are met or refused. The others shrink to fit, with a notice when
 * the context does. The cache always holds at least one full context. */
ps_status ps_sizing_choose(const ps_settings *settings, const ps_backend *backend,
                           const ps_plan *plan, int32_t max_drafts, ps_limits *limits,
                           ps_error *error);

#endif
