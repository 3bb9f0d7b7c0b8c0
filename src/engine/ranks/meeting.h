/* Once each rank has opened its model and its device, they see whether they go together. */
#ifndef PS_ENGINE_RANKS_MEETING_H
#define PS_ENGINE_RANKS_MEETING_H

#include "engine/engine.h"

/* Every rank calls it, and gets the same result. `engine` is NULL if `error` says why it couldn't
 * be opened. `free_bytes` is the least that any rank has, as its share of its device's memory. */
ps_status ps_ranks_meet(const ps_settings *settings, const ps_engine *engine, size_t *free_bytes,
                        ps_error *error);

#endif
