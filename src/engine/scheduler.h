/* Decides what each step computes. It drives no device and knows no text.
 *
 * A step spends one budget of rows on closing the gap between each sequence's known tokens and its
 * scheduled rows, oldest sequence first. Decoding, chunked prefill and the replay after a
 * pre-emption all follow from that. A plan that pools has only prompts, and one step in flight.
 * Nothing here allocates after ps_scheduler_create. */
#ifndef PS_ENGINE_SCHEDULER_H
#define PS_ENGINE_SCHEDULER_H

#include "engine/speculation.h"

enum { PS_MAX_STEPS_IN_FLIGHT = 2 };

/* One thread at a time may use it. */
typedef struct ps_scheduler ps_scheduler;

/* What a completed step did for one sequence. */
typedef struct {
    ps_sequence *sequence; /* once the event has a finish, it is the caller's to destroy */
    ps_event event;
    int32_t output; /* its span's first, among the step's */
} ps_advance;

/* The cache must hold max_positions, and max_sequences <= max_outputs <= max_rows. Window pages
 * are none, or at least a ps_window_share.
 * Borrows the plan and the back end, and only reads its traits. NULL without memory. */
ps_scheduler *ps_scheduler_create(const ps_limits *limits, const ps_backend *backend,
                                  const ps_plan *plan, const ps_speculation *speculation);
/* Also destroys the unfinished sequences. */
void ps_scheduler_destroy(ps_scheduler *scheduler);

/* Takes the sequence and queues it behind the others. */
void ps_scheduler_add(ps_scheduler *scheduler, ps_sequence *sequence);
/* Destroys the sequence with this id, if there is one. Its finished pages stay in the cache. */
void ps_scheduler_cancel(ps_scheduler *scheduler, ps_request_id id);

/* Plans the next step, which is then in flight. False when there is none until a step completes,
 * though the drafter may still have one. The round is valid until the next call of any function
 * here. */
bool ps_scheduler_plan(ps_scheduler *scheduler, ps_round *round);
/* True if the oldest step needs this one, which only draws, before it can complete again. */
bool ps_scheduler_take_redraw(ps_scheduler *scheduler, ps_step *redraw);
/* Once the step before it has completed, a step with masks_follow gets its masks here, one entry
 * for each output. NULL when no step waits for them. */
const ps_token_set *const *ps_scheduler_take_masks(ps_scheduler *scheduler);
/* How many outputs the oldest step in flight has. */
int32_t ps_scheduler_outputs_due(const ps_scheduler *scheduler);
/* Completes the oldest step in flight, given its outputs. Returns how many entries of `advances`
 * it wrote: at most max_drafts + 1 for each slot. Their events point into `sampled`, and last until
 * the next step completes. */
int32_t ps_scheduler_complete(ps_scheduler *scheduler, const ps_sampled *sampled,
                              ps_advance *advances);

bool ps_scheduler_busy(const ps_scheduler *scheduler);
int32_t ps_scheduler_steps_in_flight(const ps_scheduler *scheduler);
int32_t ps_scheduler_free_pages(const ps_scheduler *scheduler);
int32_t ps_scheduler_free_window_pages(const ps_scheduler *scheduler);
/* The share that sequences hold, of whichever pool of pages is fuller. */
double ps_scheduler_cache_usage(const ps_scheduler *scheduler);
ps_snapshot_counts ps_scheduler_snapshots(const ps_scheduler *scheduler);
/* The sequence that runs in the slot, or NULL. */
const ps_sequence *ps_scheduler_slot(const ps_scheduler *scheduler, int32_t slot);
/* Since it was created. */
int64_t ps_scheduler_preemptions(const ps_scheduler *scheduler);
ps_draft_counts ps_scheduler_drafts(const ps_scheduler *scheduler);

/* For a benchmark: sequences compute only their prompts' last rows, and take whatever their pages
 * hold for the rest. They must not use the prefix cache. */
void ps_scheduler_skip_prompts(ps_scheduler *scheduler, bool skips);

#endif
