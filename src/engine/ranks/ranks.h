/* Tensor parallelism: the engine's side of it.
 *
 * Only the leader has a scheduler. Its back end wraps its device, and repeats each call to the
 * followers, which make it on theirs. Every rank ends a step with the same logits and draws the
 * same tokens, so no result has to come back. */
#ifndef PS_ENGINE_RANKS_RANKS_H
#define PS_ENGINE_RANKS_RANKS_H

#include "engine/engine.h"

/* For an engine that has its plan and its device: makes this rank's shard, or without a world the
 * largest, for inspecting. */
ps_status ps_ranks_shard(ps_engine *engine, const ps_settings *settings, ps_error *error);
/* Then, on the leader: has the followers open theirs, and wraps the back end. Only once. */
ps_status ps_ranks_lead(ps_engine *engine, const ps_settings *settings, ps_error *error);
/* Says what runs where, once it is loaded. */
void ps_ranks_log(const ps_engine *engine, const ps_settings *settings);
/* Processor time that the followers on the leader's machine have used; 0 for any other back end. */
double ps_ranks_neighbours_seconds(ps_backend *backend);
/* Lets the followers return, once the leader's engine is destroyed. */
void ps_ranks_dismiss(struct ps_world *world);

/* A follower's whole work. After a failure MPI may still write to its memory, so none is freed. */
ps_status ps_ranks_follow(const ps_settings *settings, ps_error *error);

#endif
