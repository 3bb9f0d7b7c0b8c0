/* Choosing and opening the drafter that the settings ask for. */
#ifndef PS_ENGINE_DRAFTER_H
#define PS_ENGINE_DRAFTER_H

#include "engine/engine.h"

/* A config's shape, with random weights in the settings' format. */
ps_status ps_open_timing_model(const ps_settings *settings, const char *config, ps_model **model,
                               ps_error *error);

/* Takes an engine that has its model and tokenizer. Sets its speculation, and leaves its plan with
 * just the drafter that this needs. */
ps_status ps_drafter_open(ps_engine *engine, const ps_settings *settings, ps_error *error);

#endif
