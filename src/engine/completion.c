/* From a step's outputs to its sequences' tokens, pages and events. */
#include <assert.h>

#include "base/system.h"
#include "engine/schedule.h"

/* ---- Draws that wait for a mask ---- */

const ps_token_set *const *ps_scheduler_take_masks(ps_scheduler *scheduler)
{
    ps_step_record *step = &scheduler->steps[scheduler->oldest_step];
    if (!step->awaits_masks)
        return NULL;
    step->awaits_masks = false;
    const ps_token_set **mask = scheduler->masks;
    for (int32_t i = 0; i < step->n_spans; i++) {
        const bool draws = step->owners[i] && !step->spans[i].draw.targets;
        for (int32_t output = 0; output < step->spans[i].n_outputs; output++)
            *mask++ = draws && output == 0 ? ps_sequence_mask(step->owners[i]) : NULL;
    }
    return scheduler->masks;
}

/* It only keeps the later spans' outputs in their places. Its sequence may be gone. */
static ps_span skipped_span(const ps_span *span)
{
    static const int32_t tokens[PS_KEPT_POSITIONS] = {0};
    return (ps_span){.slot = span->slot,
                     .n_rows = span->n_outputs,
                     .n_outputs = span->n_outputs,
                     .tokens = tokens,
                     .pages = tokens,
                     .window_pages = tokens,
                     .draw.skipped = UINT8_MAX};
}

static void retire_step(ps_scheduler *scheduler, ps_step_record *step)
{
    if (scheduler->speculator) {
        const double start = PS_MAX(step->planned_seconds, scheduler->completed_seconds);
        scheduler->completed_seconds = ps_system_seconds();
        ps_speculator_time_round(scheduler->speculator, step->load,
                                 scheduler->completed_seconds - start);
    }
    *step = (ps_step_record){.spans = step->spans, .owners = step->owners};
    scheduler->oldest_step = (scheduler->oldest_step + 1) % PS_MAX_STEPS_IN_FLIGHT;
    scheduler->n_in_flight--;
}

/* Drops the spans after the last that still has an owner. False if none is left. */
static bool trim_step(ps_step_record *step)
{
    while (step->n_spans > 0 && !step->owners[step->n_spans - 1])
        step->n_spans--;
    return step->n_spans > 0;
}

bool ps_scheduler_take_redraw(ps_scheduler *scheduler, ps_step *redraw)
{
    ps_step_record *step = &scheduler->steps[scheduler->oldest_step];
    if (!step->awaits_redraw)
        return false;
    step->awaits_redraw = false;
    if (!trim_step(step)) {
        retire_step(scheduler, step);
        return false;
    }
    *redraw = (ps_step){.spans = scheduler->redrawn, .sample_only = true};
    for (int32_t i = 0; i < step->n_spans; i++) {
        if (step->spans[i].n_outputs == 0)
            continue;
        ps_span *span = &scheduler->redrawn[redraw->n_spans++];
        *span = step->owners[i] ? step->spans[i] : skipped_span(&step->spans[i]);
        if (step->owners[i]) {
            span->state = (ps_span_state){0};
            span->draw.skipped = (uint8_t) ~(1u << step->n_taken);
            span->draw.mask = ps_sequence_mask(step->owners[i]);
        }
    }
    return true;
}

/* ---- Completing a step ---- */

static void commit_rows(ps_scheduler *scheduler, ps_sequence *sequence, int32_t n_rows)
{
    ps_page_table *table = &sequence->table;
    ps_cache_commit(scheduler->cache, table, n_rows);
    const int32_t n_done = scheduler->speculator
                               ? ps_speculator_rows_done(scheduler->speculator, sequence)
                               : table->n_committed;
    ps_cache_publish(scheduler->cache, table, sequence->tokens,
                     PS_MIN(ps_schedule_shareable_tokens(scheduler, sequence), n_done));
    ps_cache_slide_window(scheduler->cache, table, n_done);
}

/* All of the span's rows but its drafts. */
static void commit_span(ps_scheduler *scheduler, ps_sequence *sequence, ps_span *span)
{
    const int32_t saved = span->state.save_position;
    commit_rows(scheduler, sequence, span->n_rows - span->drafts.n_drafts);
    if (scheduler->limits.n_window_pages > 0 && span->kind == PS_ROWS_PROMPT)
        scheduler->admission_paused = false;
    if (saved)
        ps_cache_publish_snapshot(scheduler->cache, &sequence->table, span->state.save_to, saved,
                                  ps_saving_kind(&sequence->save_points, saved));
    span->state.save_position = 0; /* the snapshot is the cache's now */
}

/* False once the sequence has finished. */
static bool give_event(ps_scheduler *scheduler, ps_sequence *sequence, ps_event event,
                       ps_advance **advances)
{
    *(*advances)++ = (ps_advance){.sequence = sequence, .event = event};
    /* An output that isn't finite may come from any page before it. */
    if (event.finish == PS_FINISH_ERROR && !sequence->mask_is_empty)
        ps_cache_withdraw(scheduler->cache, &sequence->table);
    if (event.finish != PS_FINISH_NONE)
        ps_schedule_stop(scheduler, sequence);
    return event.finish == PS_FINISH_NONE;
}

/* Undoes what planning assumed. The device has done the same to a later span in flight. */
static void reject_drafts(ps_sequence *sequence, const ps_span *span, int32_t n_stood)
{
    ps_drafting *drafting = &sequence->drafting;
    const int32_t n_rejected = span->drafts.n_drafts - n_stood;
    const int32_t end = sequence->table.n_committed + n_rejected;
    if (sequence->n_scheduled == end) {
        drafting->n_in_flight = 0;
        drafting->n_tentative = n_stood;
    }
    if (drafting->n_read > end)
        drafting->n_read -= n_rejected;
    sequence->n_scheduled -= n_rejected;
    /* The later span's tokens move with it. The drafter may yet be given them. */
    for (int32_t position = sequence->n_known; position < sequence->n_scheduled; position++)
        sequence->tokens[position] = PS_TOKEN_DRAWN;
}

/* Takes a span's draws from `first` on, while its drafts stand. True if the next needs a redraw. */
static bool verify_drafts(ps_scheduler *scheduler, ps_sequence *sequence, const ps_span *span,
                          const ps_sampled *outputs, int32_t first, ps_advance **advances)
{
    const ps_span_drafts *drafts = &span->drafts;
    for (int32_t i = first;; i++) {
        if (i > 0)
            commit_rows(scheduler, sequence, 1);
        const bool stands = i < drafts->n_drafts &&
                            (drafts->is_imposed ? i < drafts->n_imposed : outputs[i].confirms);
        if (i < drafts->n_drafts)
            ps_speculator_judge(scheduler->speculator, sequence, span, i, stands);
        if (!give_event(scheduler, sequence, ps_sequence_advance(sequence, &outputs[i]), advances))
            return false;
        if (!stands) {
            reject_drafts(sequence, span, i);
            return false;
        }
        if (sequence->fill_mask)
            return true;
    }
}

/* `scores` has room for the span's outputs. */
static void complete_plain_span(ps_scheduler *scheduler, ps_sequence *sequence, const ps_span *span,
                                const ps_sampled *outputs, ps_prompt_logprob *scores,
                                ps_advance **advances)
{
    if (span->draw.targets)
        give_event(scheduler, sequence,
                   ps_sequence_score(sequence, outputs, span->n_outputs, scores), advances);
    else if (sequence->table.n_committed >= sequence->n_known)
        give_event(scheduler, sequence,
                   ps_sequence_advance(sequence, span->n_outputs ? outputs : NULL), advances);
}

int32_t ps_scheduler_outputs_due(const ps_scheduler *scheduler)
{
    return scheduler->steps[scheduler->oldest_step].n_outputs;
}

int32_t ps_scheduler_complete(ps_scheduler *scheduler, const ps_sampled *sampled,
                              ps_advance *advances)
{
    assert(scheduler->n_in_flight > 0);
    ps_step_record *step = &scheduler->steps[scheduler->oldest_step];
    ps_advance *end = advances;
    for (int32_t i = 0, output = 0; i < step->n_spans; output += step->spans[i++].n_outputs) {
        ps_span *span = &step->spans[i];
        ps_sequence *sequence = step->owners[i];
        step->owners[i] = NULL; /* the span is no longer in flight */
        if (!sequence)
            continue;
        ps_advance *first = end;
        if (step->n_taken == 0)
            commit_span(scheduler, sequence, span);
        if (span->drafts.n_drafts == 0)
            complete_plain_span(scheduler, sequence, span, sampled + output,
                                scheduler->scores + output, &end);
        else if (verify_drafts(scheduler, sequence, span, sampled + output, step->n_taken, &end))
            step->owners[i] = sequence;
        for (ps_advance *advance = first; advance < end; advance++)
            advance->output = output;
    }
    step->n_taken++;
    step->awaits_redraw = trim_step(step);
    if (!step->awaits_redraw)
        retire_step(scheduler, step);
    return (int32_t)(end - advances);
}
