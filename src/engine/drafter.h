/* Choosing and opening the drafter that the settings ask for. */
#ifndef PS_ENGINE_DRAFTER_H
#define PS_ENGINE_DRAFTER_H

#include "engine/engine.h"

/* Takes an engine that has its model and tokenizer. Sets its speculation, and leaves its plan with
 * just the drafter that this needs. `only_plan` is as in wanted_model.h. */
ps_status ps_drafter_open(ps_engine *engine, const ps_settings *settings, bool only_plan,
                          ps_error *error);

#endif
