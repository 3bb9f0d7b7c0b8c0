/* The scheduler's own state: admission.c starts and stops sequences, scheduler.c plans steps, and
 * completion.c takes their results. */
#ifndef PS_ENGINE_SCHEDULE_H
#define PS_ENGINE_SCHEDULE_H

#include "engine/scheduler.h"

TAILQ_HEAD(ps_sequence_queue, ps_sequence);

/* A step, from its planning to its completion. */
typedef struct {
    ps_span *spans;       /* [max_sequences] */
    ps_sequence **owners; /* of each span; NULL once its result is no longer wanted */
    int32_t n_spans, n_rows, n_outputs;
    bool awaits_masks;

    /* A mask hook must hear each token before the next can be drawn, so a sequence with a mask and
     * drafts takes one output at a time. No other step is planned until all have been taken. */
    bool has_masked_drafts;
    int32_t n_taken; /* outputs so far, of each span that still has its owner */
    bool awaits_redraw;

    ps_step_load load;
    double planned_seconds;
} ps_step_record;

struct ps_scheduler {
    ps_limits limits;
    const ps_backend *backend;
    ps_cache *cache;
    ps_speculator *speculator; /* NULL without speculation */
    bool has_state;
    bool pools, needs_whole_prompts;
    bool can_share; /* not for whole prompts, nor where snapshots are needed and there are none */
    bool skips_prompts;
    int32_t window; /* that window pages are for */

    /* In the order in which they started, and in which they will. */
    struct ps_sequence_queue running, waiting;
    /* One that waits found too few pages. Matching its prompt again at every step would be
     * wasted until some sequence leaves, or a prompt's rows let go of window pages. */
    bool admission_paused;

    int32_t *free_slots; /* a stack */
    int32_t n_free_slots;
    ps_sequence **slots; /* [max_sequences] */
    int64_t n_preemptions;

    ps_step_record steps[PS_MAX_STEPS_IN_FLIGHT]; /* a ring */
    int32_t oldest_step, n_in_flight;

    int64_t n_planned;
    double completed_seconds; /* of the last step */

    ps_prompt_logprob *scores;  /* [max_outputs], of the last completed step */
    const ps_token_set **masks; /* [max_outputs] */
    ps_span *redrawn;           /* [max_sequences] */

    ps_arena memory;
};

/* How many leading tokens may share pages with other sequences. Where the kinds of row differ, a
 * page with a generated row would give a later prompt other bits than it gets from a cold start. */
int32_t ps_schedule_shareable_tokens(const ps_scheduler *scheduler, const ps_sequence *sequence);
bool ps_schedule_saves_snapshots(const ps_scheduler *scheduler, const ps_sequence *sequence);
/* Starts a waiting sequence if there is a slot, and room for all its known tokens, and the cache
 * leaves no more than `most_rows` of them to compute. */
bool ps_schedule_admit(ps_scheduler *scheduler, ps_sequence *sequence, int32_t most_rows);
/* Takes a running sequence's slot and pages, and discards the rows that it has in flight. */
void ps_schedule_stop(ps_scheduler *scheduler, ps_sequence *sequence);
/* The sequence keeps its tokens, and later computes again the rows that the cache has lost. */
void ps_schedule_preempt(ps_scheduler *scheduler, ps_sequence *sequence);

#endif
