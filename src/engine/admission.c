/* Starting and stopping sequences: their slots, and their places in the cache and the queues. */
#include "engine/schedule.h"
#include "engine/window_sizes.h"

int32_t ps_schedule_shareable_tokens(const ps_scheduler *scheduler, const ps_sequence *sequence)
{
    if (!sequence->use_prefix_cache || !scheduler->can_share)
        return 0;
    return scheduler->backend->kinds_agree ? sequence->n_known : sequence->n_prompt;
}

bool ps_schedule_saves_snapshots(const ps_scheduler *scheduler, const ps_sequence *sequence)
{
    return scheduler->limits.n_snapshots > 0 && scheduler->can_share && sequence->use_prefix_cache;
}

/* Takes pages for all its known tokens, and window pages for as many as its share of that pool and
 * a step hold, so that a long prompt doesn't creep. */
static bool reserve_prompt(ps_scheduler *scheduler, ps_sequence *sequence)
{
    ps_page_table *table = &sequence->table;
    const ps_limits *limits = &scheduler->limits;
    if (!ps_cache_reserve(scheduler->cache, table, sequence->n_known))
        return false;
    if (scheduler->skips_prompts) {
        ps_cache_commit(scheduler->cache, table, sequence->n_known - 1 - table->n_committed);
        ps_cache_slide_window(scheduler->cache, table, table->n_committed);
    }
    const int32_t wanted = ps_window_share(scheduler->window) + limits->max_rows / PS_PAGE_TOKENS;
    const int64_t n_pages = (int64_t)table->window_begin + PS_MIN(wanted, limits->n_window_pages);
    const int32_t end = (int32_t)PS_MIN(sequence->n_known, n_pages * PS_PAGE_TOKENS);
    if (end > ps_cache_window_room(scheduler->cache, table))
        return false;
    ps_cache_reserve_window(scheduler->cache, table, end);
    return true;
}

bool ps_schedule_admit(ps_scheduler *scheduler, ps_sequence *sequence, int32_t most_rows)
{
    if (scheduler->n_free_slots == 0 || scheduler->admission_paused)
        return false;

    const int32_t n_matchable = PS_MIN(ps_schedule_shareable_tokens(scheduler, sequence),
                                       ps_sequence_first_output_row(sequence));
    const int32_t fork =
        ps_cache_match(scheduler->cache, &sequence->table, sequence->tokens, n_matchable);
    const bool is_short = sequence->n_known - sequence->table.n_committed <= most_rows;
    if (!is_short || !reserve_prompt(scheduler, sequence)) {
        ps_cache_release(scheduler->cache, &sequence->table);
        scheduler->admission_paused = is_short;
        return false;
    }
    sequence->slot = scheduler->free_slots[--scheduler->n_free_slots];
    scheduler->slots[sequence->slot] = sequence;
    sequence->n_scheduled = sequence->table.n_committed;
    if (scheduler->speculator)
        ps_speculator_admit(scheduler->speculator, sequence, scheduler->skips_prompts);
    const ps_save_points points = ps_saving_points(sequence->n_prompt, sequence->n_scheduled, fork);
    ps_saving_branches(&points, sequence->n_scheduled, sequence->table.branches);
    if (ps_schedule_saves_snapshots(scheduler, sequence))
        sequence->save_points = points;
    if (!sequence->was_preempted)
        sequence->n_cached = sequence->table.n_committed;
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    return true;
}

/* Gives up the results of the sequence's span, if the step has one. */
static void disown_span(ps_scheduler *scheduler, ps_step_record *step, const ps_sequence *sequence)
{
    for (int32_t i = 0; i < step->n_spans; i++) {
        if (step->owners[i] != sequence)
            continue;
        step->owners[i] = NULL;
        if (step->spans[i].state.save_position)
            ps_cache_discard_snapshot(scheduler->cache, step->spans[i].state.save_to);
    }
}

void ps_schedule_stop(ps_scheduler *scheduler, ps_sequence *sequence)
{
    for (int i = 0; i < PS_MAX_STEPS_IN_FLIGHT; i++)
        disown_span(scheduler, &scheduler->steps[i], sequence);
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    ps_cache_release(scheduler->cache, &sequence->table);
    scheduler->free_slots[scheduler->n_free_slots++] = sequence->slot;
    scheduler->slots[sequence->slot] = NULL;
    sequence->slot = PS_NO_SLOT;
    scheduler->admission_paused = false;
}

void ps_schedule_preempt(ps_scheduler *scheduler, ps_sequence *sequence)
{
    ps_schedule_stop(scheduler, sequence);
    sequence->was_preempted = true;
    scheduler->n_preemptions++;
    if (scheduler->backend->kinds_agree)
        sequence->n_prompt_rows = sequence->n_known; /* a step has room for more of that kind */
    TAILQ_INSERT_HEAD(&scheduler->waiting, sequence, link);
}

void ps_scheduler_add(ps_scheduler *scheduler, ps_sequence *sequence)
{
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
}

static ps_sequence *find(const struct ps_sequence_queue *queue, ps_request_id id)
{
    ps_sequence *sequence;
    TAILQ_FOREACH (sequence, queue, link)
        if (sequence->id == id)
            return sequence;
    return NULL;
}

void ps_scheduler_cancel(ps_scheduler *scheduler, ps_request_id id)
{
    ps_sequence *running = find(&scheduler->running, id);
    ps_sequence *waiting = find(&scheduler->waiting, id);
    if (running) {
        ps_schedule_stop(scheduler, running);
        ps_sequence_destroy(running);
    } else if (waiting) {
        TAILQ_REMOVE(&scheduler->waiting, waiting, link);
        ps_sequence_destroy(waiting);
        scheduler->admission_paused = false;
    }
}
