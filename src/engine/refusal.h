/* What a user is told about a model that is short of memory. */
#ifndef PS_ENGINE_REFUSAL_H
#define PS_ENGINE_REFUSAL_H

#include "engine/estimate.h"

/* Fails if a device lacks what is needed even without headroom, and says what to change. */
ps_status ps_refuse_unless_fits(const ps_housing *housing, const ps_limits *limits,
                                ps_error *error);
/* Logs a line for each device that lacks the headroom, or more. */
void ps_warn_unless_roomy(const ps_housing *housing, const ps_limits *limits);

#endif
