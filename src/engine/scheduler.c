/* Sequences start in the order of their arrival, except that a short prompt may pass a long one.
 * Only one that started earlier pre-empts another. The oldest therefore always advances, since the
 * cache can hold any one sequence, and the pool of window pages any one window. */
#include <assert.h>
#include <stdlib.h>

#include "base/system.h"
#include "engine/schedule.h"
#include "engine/window_sizes.h"

/* How far into the queue a step looks for a short prompt. Each costs a match with the cache. */
enum { QUEUE_LOOKAHEAD = 8 };
/* Texts to embed share little but an instruction or a query, so the cache keeps only the latest. */
enum { POOLED_IDLE_TOKENS = 4096 };

static bool allocate_arrays(ps_scheduler *scheduler)
{
    const int32_t n_slots = scheduler->limits.max_sequences;
    for (int i = 0; i < PS_MAX_STEPS_IN_FLIGHT; i++) {
        ps_step_record *step = &scheduler->steps[i];
        step->spans = ps_arena_alloc(&scheduler->memory, n_slots, sizeof(ps_span));
        step->owners = ps_arena_alloc(&scheduler->memory, n_slots, sizeof(ps_sequence *));
        if (!step->spans || !step->owners)
            return false;
    }
    scheduler->free_slots = ps_arena_alloc(&scheduler->memory, n_slots, sizeof(int32_t));
    scheduler->scores = ps_arena_alloc(&scheduler->memory, scheduler->limits.max_outputs,
                                       sizeof(ps_prompt_logprob));
    scheduler->slots = ps_arena_alloc(&scheduler->memory, n_slots, sizeof(ps_sequence *));
    scheduler->masks =
        ps_arena_alloc(&scheduler->memory, scheduler->limits.max_outputs, sizeof(ps_token_set *));
    scheduler->redrawn = ps_arena_alloc(&scheduler->memory, n_slots, sizeof(ps_span));
    return scheduler->free_slots && scheduler->scores && scheduler->slots && scheduler->masks &&
           scheduler->redrawn;
}

ps_scheduler *ps_scheduler_create(const ps_limits *limits, const ps_backend *backend,
                                  const ps_plan *plan, const ps_speculation *speculation)
{
    ps_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return NULL;
    scheduler->limits = *limits;
    scheduler->backend = backend;
    scheduler->has_state = ps_part_count(ps_plan_part(plan, false), PS_OP_MIXER) > 0;
    scheduler->pools = ps_plan_pool(plan) != NULL;
    scheduler->needs_whole_prompts = ps_plan_needs_whole_prompts(plan);
    scheduler->can_share =
        !scheduler->needs_whole_prompts && (!scheduler->has_state || limits->n_snapshots > 0);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->window = ps_plan_paged_window(plan);
    assert(!limits->n_window_pages || limits->n_window_pages >= ps_window_share(scheduler->window));
    scheduler->cache = ps_cache_create(limits, scheduler->window);
    if (limits->max_drafts)
        scheduler->speculator =
            ps_speculator_create(speculation, plan, limits, backend->is_gpu, scheduler->cache);
    if (!scheduler->cache || (limits->max_drafts && !scheduler->speculator) ||
        !allocate_arrays(scheduler)) {
        ps_scheduler_destroy(scheduler);
        return NULL;
    }
    if (scheduler->pools)
        ps_cache_limit_idle_pages(scheduler->cache,
                                  (POOLED_IDLE_TOKENS + limits->max_rows) / PS_PAGE_TOKENS);
    for (int32_t slot = limits->max_sequences - 1; slot >= 0; slot--)
        scheduler->free_slots[scheduler->n_free_slots++] = slot;
    return scheduler;
}

static void destroy_sequences(struct ps_sequence_queue *queue)
{
    for (ps_sequence *sequence = TAILQ_FIRST(queue), *next; sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        ps_sequence_destroy(sequence);
    }
}

void ps_scheduler_destroy(ps_scheduler *scheduler)
{
    if (!scheduler)
        return;
    destroy_sequences(&scheduler->running);
    destroy_sequences(&scheduler->waiting);
    ps_speculator_destroy(scheduler->speculator);
    ps_cache_destroy(scheduler->cache);
    ps_arena_free(&scheduler->memory);
    free(scheduler);
}

bool ps_scheduler_busy(const ps_scheduler *scheduler)
{
    return !TAILQ_EMPTY(&scheduler->running) || !TAILQ_EMPTY(&scheduler->waiting);
}

int32_t ps_scheduler_steps_in_flight(const ps_scheduler *scheduler)
{
    return scheduler->n_in_flight;
}

int32_t ps_scheduler_free_pages(const ps_scheduler *scheduler)
{
    return ps_cache_free_pages(scheduler->cache);
}

int32_t ps_scheduler_free_window_pages(const ps_scheduler *scheduler)
{
    return ps_cache_free_window_pages(scheduler->cache);
}

double ps_scheduler_cache_usage(const ps_scheduler *scheduler)
{
    const ps_limits *limits = &scheduler->limits;
    const double n_held = limits->n_pages - ps_scheduler_free_pages(scheduler);
    const double n_in_windows = limits->n_window_pages - ps_scheduler_free_window_pages(scheduler);
    return PS_MAX(n_held / limits->n_pages, n_in_windows / PS_MAX(limits->n_window_pages, 1));
}

ps_snapshot_counts ps_scheduler_snapshots(const ps_scheduler *scheduler)
{
    return ps_cache_count_snapshots(scheduler->cache);
}

const ps_sequence *ps_scheduler_slot(const ps_scheduler *scheduler, int32_t slot)
{
    return scheduler->slots[slot];
}

int64_t ps_scheduler_preemptions(const ps_scheduler *scheduler)
{
    return scheduler->n_preemptions;
}

ps_draft_counts ps_scheduler_drafts(const ps_scheduler *scheduler)
{
    return scheduler->speculator ? *ps_speculator_counts(scheduler->speculator)
                                 : (ps_draft_counts){0};
}

void ps_scheduler_skip_prompts(ps_scheduler *scheduler, bool skips)
{
    scheduler->skips_prompts = skips;
}

/* ---- Planning a step ---- */

/* With fewer snapshots than one for each prompt, one for each reply and one to save to, the
 * replies' would only evict one another, and the prompts' too. */
static bool replies_may_save(const ps_scheduler *scheduler)
{
    const int32_t n_running = scheduler->limits.max_sequences - scheduler->n_free_slots;
    return scheduler->backend->kinds_agree && scheduler->limits.n_snapshots > 2 * n_running;
}

/* A span saves as it runs, since a slot's state may later take in a row that is discarded. */
static void plan_state(ps_scheduler *scheduler, const ps_sequence *sequence, ps_span *span)
{
    const ps_page_table *table = &sequence->table;
    span->state.n_accepted = sequence->drafting.n_tentative;
    span->state.restores = table->restores && span->first_position == table->n_committed;
    span->state.restore_from = span->state.restores ? table->restore_from : 0;
    if (!ps_schedule_saves_snapshots(scheduler, sequence) || span->drafts.place != PS_PLACE_EXACT)
        return;
    const int32_t position =
        ps_saving_position(&sequence->save_points, span, replies_may_save(scheduler));
    const int32_t snapshot = position ? ps_cache_claim_snapshot(scheduler->cache) : PS_NO_SNAPSHOT;
    if (snapshot != PS_NO_SNAPSHOT) {
        span->state.save_position = position;
        span->state.save_to = snapshot;
    }
}

/* A span with drafts has one other row. */
static void add_span(ps_scheduler *scheduler, ps_step_record *step, ps_sequence *sequence,
                     ps_row_kind kind, int32_t n_rows, int32_t n_drafts)
{
    const int32_t first = sequence->n_scheduled;
    ps_drafting *drafting = &sequence->drafting;
    ps_span *span = &step->spans[step->n_spans];
    step->owners[step->n_spans++] = sequence;
    if (first >= sequence->n_known)
        sequence->tokens[first] = PS_TOKEN_DRAWN;
    *span = (ps_span){
        .slot = sequence->slot,
        .kind = kind,
        .first_position = first,
        .n_rows = n_rows,
        .tokens = sequence->tokens + first,
        .pages = sequence->table.pages,
        .drafts.place = drafting->n_in_flight ? PS_PLACE_MOVES_BACK : PS_PLACE_EXACT,
        .window_pages = sequence->table.window_pages,
        .second_segment = sequence->second_segment,
    };
    ps_sequence_plan_outputs(sequence, span);
    if (n_drafts > 0)
        ps_speculator_add_drafts(scheduler->speculator, sequence, n_drafts, span);
    if (n_drafts > 0 && sequence->fill_mask) {
        span->draw.skipped = (uint8_t)~1u;
        step->has_masked_drafts = true;
    }
    plan_state(scheduler, sequence, span);
    drafting->n_in_flight = drafting->n_tentative = n_drafts;
    step->awaits_masks |= first >= sequence->n_known && sequence->fill_mask;
    step->n_rows += span->n_rows;
    step->n_outputs += span->n_outputs;
    sequence->n_scheduled += span->n_rows;
    ps_cache_reserve_window(scheduler->cache, &sequence->table, sequence->n_scheduled);
}

/* Generated rows that the sequence could run now: one when it decodes, more when it replays. */
static int32_t generated_rows_ready(const ps_sequence *sequence)
{
    if (sequence->n_scheduled < sequence->n_prompt_rows)
        return 0;
    if (sequence->n_scheduled < sequence->n_known)
        return sequence->n_known - sequence->n_scheduled;
    /* Its next token is in flight. A row may take that on the device, unless it is the last. */
    return sequence->n_scheduled + 1 < sequence->max_length;
}

static int32_t prompt_rows_left(const ps_sequence *sequence)
{
    return sequence->n_prompt_rows - sequence->n_scheduled;
}

/* How many more rows it could get window pages for. */
static int32_t window_rows(const ps_scheduler *scheduler, const ps_sequence *sequence)
{
    return ps_cache_window_room(scheduler->cache, &sequence->table) - sequence->n_scheduled;
}

/* Takes pages for one more row, at the cost of younger sequences, which must have no span in this
 * step yet. The youngest just waits. So does one that lacks a window page while it has rows in
 * flight, since they may free some. */
static bool make_room(ps_scheduler *scheduler, ps_sequence *sequence)
{
    ps_page_table *table = &sequence->table;
    const int32_t end = sequence->n_scheduled + 1;
    if (window_rows(scheduler, sequence) < 1 && sequence->n_scheduled > table->n_committed)
        return false;
    while (window_rows(scheduler, sequence) < 1 ||
           !ps_cache_reserve(scheduler->cache, table, end)) {
        ps_sequence *youngest = TAILQ_LAST(&scheduler->running, ps_sequence_queue);
        if (youngest == sequence)
            return false;
        ps_schedule_preempt(scheduler, youngest);
    }
    ps_cache_reserve_window(scheduler->cache, table, end);
    return true;
}

/* The most drafts that may follow the sequence's next row, in a step with `budget` rows left. */
static int32_t room_for_drafts(const ps_scheduler *scheduler, const ps_sequence *sequence,
                               int32_t budget)
{
    const int32_t end = sequence->n_scheduled + 1;
    int32_t most = PS_MIN(budget - 1, sequence->max_length - 1 - end);
    /* A snapshot holds no draft, so a page's last row must come first in its span. */
    if (ps_schedule_saves_snapshots(scheduler, sequence) && replies_may_save(scheduler))
        most = PS_MIN(most, PS_PAGE_TOKENS - 1 - end % PS_PAGE_TOKENS);
    return PS_MAX(most, 0);
}

static void plan_decoding(ps_scheduler *scheduler, ps_step_record *step, ps_sequence *sequence,
                          int32_t budget)
{
    int32_t n_drafts = ps_speculator_choose(scheduler->speculator, sequence,
                                            room_for_drafts(scheduler, sequence, budget));
    /* A redraw needs the host, so the sequence sits out a step to let it catch up. */
    if (n_drafts > 0 && sequence->fill_mask && sequence->n_scheduled >= sequence->n_known)
        return;
    /* Drafts pre-empt nobody. */
    const int32_t end = sequence->n_scheduled + 1;
    if (!ps_cache_reserve(scheduler->cache, &sequence->table, end + n_drafts))
        n_drafts = sequence->table.n_pages * PS_PAGE_TOKENS - end;
    add_span(scheduler, step, sequence, PS_ROWS_GENERATED, 1, n_drafts);
}

static void plan_generated_rows(ps_scheduler *scheduler, ps_step_record *step)
{
    ps_sequence *sequence;
    if (scheduler->speculator) {
        int32_t n_decoding = 0;
        TAILQ_FOREACH (sequence, &scheduler->running, link)
            n_decoding += generated_rows_ready(sequence) == 1;
        ps_speculator_begin(scheduler->speculator, n_decoding);
    }
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        /* A prompt's rows come later, but it must make its room while it still can. */
        if (prompt_rows_left(sequence) > 0)
            make_room(scheduler, sequence);
        const int32_t n_ready = generated_rows_ready(sequence);
        const int32_t outputs_left = scheduler->limits.max_outputs - step->n_rows;
        if (n_ready <= 0 || outputs_left <= 0 || !make_room(scheduler, sequence))
            continue;
        const int32_t budget = PS_MIN(outputs_left, window_rows(scheduler, sequence));
        if (scheduler->speculator && n_ready == 1)
            plan_decoding(scheduler, step, sequence, budget);
        else
            add_span(scheduler, step, sequence, PS_ROWS_GENERATED, PS_MIN(n_ready, budget), 0);
    }
}

/* Fills the step up to `max_rows`, as far as there are window pages. Prompt rows got their other
 * pages on admission. */
static void plan_prompt_chunk(ps_scheduler *scheduler, ps_step_record *step, ps_sequence *sequence,
                              int32_t max_rows)
{
    const int32_t n_outputs = scheduler->limits.max_outputs - step->n_outputs;
    const int32_t budget =
        PS_MIN(max_rows - step->n_rows, ps_sequence_rows_for_outputs(sequence, n_outputs));
    const int32_t n_ready = PS_MIN(prompt_rows_left(sequence), window_rows(scheduler, sequence));
    const int32_t n_rows =
        ps_saving_rows(&sequence->save_points, sequence->n_scheduled, PS_MIN(n_ready, budget));
    if (n_rows > 0 && sequence->last_prompt_step != scheduler->n_planned) {
        sequence->last_prompt_step = scheduler->n_planned;
        add_span(scheduler, step, sequence, PS_ROWS_PROMPT, n_rows, 0);
    }
}

static bool has_room(const ps_scheduler *scheduler, const ps_step_record *step, int32_t max_rows)
{
    return step->n_rows < max_rows && step->n_outputs < scheduler->limits.max_outputs;
}

/* While the oldest prompt needs more than this step, those with at most half as much left share the
 * rows up to `max_rows`. Prompts of like length still go one by one, which gives the least mean
 * wait, and lets each reuse what the one before it put in the cache. */
static void plan_short_prompts(ps_scheduler *scheduler, ps_step_record *step, int32_t most_rows,
                               int32_t max_rows)
{
    ps_sequence *sequence, *next;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (prompt_rows_left(sequence) <= most_rows)
            plan_prompt_chunk(scheduler, step, sequence, max_rows);
    sequence = TAILQ_FIRST(&scheduler->waiting);
    for (int i = 0; sequence && i < QUEUE_LOOKAHEAD && has_room(scheduler, step, max_rows); i++) {
        next = TAILQ_NEXT(sequence, link);
        if (ps_schedule_admit(scheduler, sequence, most_rows))
            plan_prompt_chunk(scheduler, step, sequence, max_rows);
        sequence = next;
    }
}

/* A sequence is admitted only once there are rows for it. The later that is, the more of its
 * prompt the ones before it may have put in the cache. */
static void plan_prompt_rows(ps_scheduler *scheduler, ps_step_record *step)
{
    const int32_t budget = PS_MIN(scheduler->limits.max_rows - step->n_rows,
                                  ps_backend_prompt_rows(scheduler->backend, step->n_rows > 0));
    const int32_t max_rows = step->n_rows + budget;
    ps_sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence && prompt_rows_left(sequence) <= 0)
        sequence = TAILQ_NEXT(sequence, link);
    if (sequence && prompt_rows_left(sequence) > budget)
        plan_short_prompts(scheduler, step, prompt_rows_left(sequence) / 2,
                           step->n_rows + budget / 2);

    for (; sequence; sequence = TAILQ_NEXT(sequence, link))
        plan_prompt_chunk(scheduler, step, sequence, max_rows);
    while (has_room(scheduler, step, max_rows) && (sequence = TAILQ_FIRST(&scheduler->waiting)) &&
           ps_schedule_admit(scheduler, sequence,
                             scheduler->needs_whole_prompts ? max_rows - step->n_rows : INT32_MAX))
        plan_prompt_chunk(scheduler, step, sequence, max_rows);
}

bool ps_scheduler_plan(ps_scheduler *scheduler, ps_round *round)
{
    assert(scheduler->n_in_flight < PS_MAX_STEPS_IN_FLIGHT);
    round->n_steps = 0;
    if (scheduler->steps[scheduler->oldest_step].has_masked_drafts ||
        (scheduler->pools && scheduler->n_in_flight > 0))
        return false;
    const int32_t next = (scheduler->oldest_step + scheduler->n_in_flight) % PS_MAX_STEPS_IN_FLIGHT;
    ps_step_record *step = &scheduler->steps[next];
    scheduler->n_planned++;
    plan_generated_rows(scheduler, step);
    plan_prompt_rows(scheduler, step);
    const ps_step target = {
        .spans = step->spans, .n_spans = step->n_spans, .masks_follow = step->awaits_masks};
    *round = (ps_round){{target}, step->n_spans > 0};
    if (scheduler->speculator) {
        step->load = ps_speculator_finish(scheduler->speculator, &target, step->owners, round);
        step->planned_seconds = ps_system_seconds();
    }
    scheduler->n_in_flight += step->n_spans > 0;
    return step->n_spans > 0;
}
