/* Choosing and opening the drafter that the settings ask for. */
#ifndef PS_ENGINE_DRAFTER_H
#define PS_ENGINE_DRAFTER_H

#include "engine/engine.h"

/* Takes an engine that has its model and tokenizer. Sets its speculation, and leaves its plan with
 * just the drafter that this needs. */
ps_status ps_drafter_open(ps_engine *engine, const ps_settings *settings, ps_error *error);

#endif
