/* The work of the runner's thread: it feeds jobs to the engine and turns events into notes. It
 * knows no lock. */
#ifndef PS_SERVER_RUNNER_DRIVER_H
#define PS_SERVER_RUNNER_DRIVER_H

#include "server/runner/job.h"

TAILQ_HEAD(ps_jobs, ps_job);

/* The engine at one moment. Those from n_retired on are totals. */
typedef struct {
    int32_t n_running;
    double cache_usage; /* from 0 to 1 */
    ps_snapshot_counts snapshots;
    int64_t n_retired; /* choices that have finished or been dropped */
    int64_t n_preemptions, n_steps, n_busy_slots;
    ps_draft_counts drafts;
} ps_census;

typedef struct {
    ps_engine *engine;
    struct ps_jobs jobs;   /* not yet released */
    struct ps_notes notes; /* not yet sent */
    int32_t n_in_engine;   /* replies */
    int64_t n_retired, n_steps, n_busy_slots;
} ps_driver;

void ps_driver_init(ps_driver *driver, ps_engine *engine);
void ps_driver_add(ps_driver *driver, ps_job *job);
void ps_driver_drop_cancelled(ps_driver *driver);
/* Runs one step. If the device fails or has failed, every job is released with its error. */
void ps_driver_step(ps_driver *driver);
/* For the engine's on_planned: notes the replies that have just got a slot. */
void ps_driver_note_starts(ps_driver *driver);
/* `slots` has [limits.max_sequences]. */
void ps_driver_describe(const ps_driver *driver, ps_census *census, ps_slot_state *slots);

#endif
