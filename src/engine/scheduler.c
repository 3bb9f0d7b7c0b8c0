/* Sequences start in the order of their arrival, except that a short prompt may pass a long one.
 * Only one that started earlier pre-empts another. The oldest therefore always advances, since the
 * cache can hold any one sequence. */
#include "engine/scheduler.h"

#include <assert.h>
#include <stdlib.h>

/* How far into the queue a step looks for a short prompt. Each costs a match with the cache. */
enum { QUEUE_LOOKAHEAD = 8 };

TAILQ_HEAD(sequence_queue, ps_sequence);

/* A step, from its planning to its completion. */
typedef struct {
    ps_span *spans;       /* [max_sequences] */
    ps_sequence **owners; /* of each span; NULL once its result is no longer wanted */
    int32_t n_spans, n_rows, n_outputs;
    bool awaits_masks;
} step_record;

struct ps_scheduler {
    ps_limits limits;
    const ps_backend *backend;
    ps_cache *cache;
    bool can_share; /* false if the pages would need snapshots, and there are none */

    /* In the order in which they started, and in which they will. */
    struct sequence_queue running, waiting;
    /* One that waits found too few pages. Matching its prompt again at every step would be
     * wasted until some sequence leaves. */
    bool admission_paused;

    int32_t *free_slots; /* a stack */
    int32_t n_free_slots;
    ps_sequence **slots; /* [max_sequences] */
    int64_t n_preemptions;

    step_record steps[PS_MAX_STEPS_IN_FLIGHT]; /* a ring */
    int32_t oldest_step, n_in_flight;

    int64_t n_planned;

    ps_prompt_logprob *scores;  /* [max_outputs], of the last completed step */
    const ps_token_set **masks; /* [max_outputs] */

    ps_arena memory;
};

static bool allocate_arrays(ps_scheduler *scheduler)
{
    const int32_t n_slots = scheduler->limits.max_sequences;
    for (int i = 0; i < PS_MAX_STEPS_IN_FLIGHT; i++) {
        step_record *step = &scheduler->steps[i];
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
    return scheduler->free_slots && scheduler->scores && scheduler->slots && scheduler->masks;
}

ps_scheduler *ps_scheduler_create(const ps_limits *limits, const ps_backend *backend,
                                  bool has_state)
{
    ps_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return NULL;
    scheduler->limits = *limits;
    scheduler->backend = backend;
    scheduler->can_share = !has_state || limits->n_snapshots > 0;
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->cache = ps_cache_create(limits->n_pages, limits->n_snapshots);
    if (!scheduler->cache || !allocate_arrays(scheduler)) {
        ps_scheduler_destroy(scheduler);
        return NULL;
    }
    for (int32_t slot = limits->max_sequences - 1; slot >= 0; slot--)
        scheduler->free_slots[scheduler->n_free_slots++] = slot;
    return scheduler;
}

static void destroy_sequences(struct sequence_queue *queue)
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

/* ---- Starting and stopping sequences ---- */

/* How many leading tokens may share pages with other sequences. Where the kinds of row differ, a
 * page with a generated row would give a later prompt other bits than it gets from a cold start. */
static int32_t shareable_tokens(const ps_scheduler *scheduler, const ps_sequence *sequence)
{
    if (!sequence->use_prefix_cache || !scheduler->can_share)
        return 0;
    return scheduler->backend->kinds_agree ? sequence->n_known : sequence->n_prompt;
}

static bool saves_snapshots(const ps_scheduler *scheduler, const ps_sequence *sequence)
{
    return scheduler->limits.n_snapshots > 0 && sequence->use_prefix_cache;
}

/* Starts a waiting sequence if there is a slot, and pages for all its known tokens, and the cache
 * leaves no more than `most_rows` of them to compute. */
static bool admit(ps_scheduler *scheduler, ps_sequence *sequence, int32_t most_rows)
{
    if (scheduler->n_free_slots == 0 || scheduler->admission_paused)
        return false;

    const int32_t n_matchable =
        PS_MIN(shareable_tokens(scheduler, sequence), ps_sequence_first_output_row(sequence));
    const int32_t fork =
        ps_cache_match(scheduler->cache, &sequence->table, sequence->tokens, n_matchable);
    const bool is_short = sequence->n_known - sequence->table.n_committed <= most_rows;
    if (!is_short || !ps_cache_reserve(scheduler->cache, &sequence->table, sequence->n_known)) {
        ps_cache_release(scheduler->cache, &sequence->table);
        scheduler->admission_paused = is_short;
        return false;
    }
    sequence->slot = scheduler->free_slots[--scheduler->n_free_slots];
    scheduler->slots[sequence->slot] = sequence;
    sequence->n_scheduled = sequence->table.n_committed;
    if (saves_snapshots(scheduler, sequence))
        sequence->save_points = ps_saving_points(sequence->n_prompt, sequence->n_scheduled, fork);
    if (!sequence->was_preempted)
        sequence->n_cached = sequence->table.n_committed;
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    return true;
}

/* Gives up the results of the sequence's span, if the step has one. */
static void disown_span(ps_scheduler *scheduler, step_record *step, const ps_sequence *sequence)
{
    for (int32_t i = 0; i < step->n_spans; i++) {
        if (step->owners[i] != sequence)
            continue;
        step->owners[i] = NULL;
        if (step->spans[i].state.save_position)
            ps_cache_discard_snapshot(scheduler->cache, step->spans[i].state.save_to);
    }
}

/* Takes a running sequence's slot and pages, and discards the rows that it has in flight. */
static void stop_running(ps_scheduler *scheduler, ps_sequence *sequence)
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

/* The sequence keeps its tokens, and later computes again the rows that the cache has lost. */
static void preempt(ps_scheduler *scheduler, ps_sequence *sequence)
{
    stop_running(scheduler, sequence);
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

static ps_sequence *find(const struct sequence_queue *queue, ps_request_id id)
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
        stop_running(scheduler, running);
        ps_sequence_destroy(running);
    } else if (waiting) {
        TAILQ_REMOVE(&scheduler->waiting, waiting, link);
        ps_sequence_destroy(waiting);
        scheduler->admission_paused = false;
    }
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
    if (table->restores && span->first_position == table->n_committed)
        span->state = (ps_span_state){.restores = true, .restore_from = table->restore_from};
    if (!saves_snapshots(scheduler, sequence))
        return;
    const int32_t position =
        ps_saving_position(&sequence->save_points, span, replies_may_save(scheduler));
    const int32_t snapshot = position ? ps_cache_claim_snapshot(scheduler->cache) : PS_NO_SNAPSHOT;
    if (snapshot != PS_NO_SNAPSHOT) {
        span->state.save_position = position;
        span->state.save_to = snapshot;
    }
}

static void add_span(ps_scheduler *scheduler, step_record *step, ps_sequence *sequence,
                     ps_row_kind kind, int32_t n_rows)
{
    static const int32_t last_sampled = PS_TOKEN_DRAWN;
    const int32_t first = sequence->n_scheduled;
    ps_span *span = &step->spans[step->n_spans];
    step->owners[step->n_spans++] = sequence;
    *span = (ps_span){
        .slot = sequence->slot,
        .kind = kind,
        .first_position = first,
        .n_rows = n_rows,
        .tokens = first < sequence->n_known ? sequence->tokens + first : &last_sampled,
        .pages = sequence->table.pages,
    };
    ps_sequence_plan_outputs(sequence, span);
    plan_state(scheduler, sequence, span);
    step->awaits_masks |= first == sequence->n_known && sequence->fill_mask;
    step->n_rows += n_rows;
    step->n_outputs += span->n_outputs;
    sequence->n_scheduled += n_rows;
}

/* Generated rows that the sequence could run now: one when it decodes, more when it replays. */
static int32_t generated_rows_ready(const ps_sequence *sequence)
{
    if (sequence->n_scheduled < sequence->n_prompt_rows)
        return 0;
    if (sequence->n_scheduled < sequence->n_known)
        return sequence->n_known - sequence->n_scheduled;
    /* Its next token is in flight. A row may take that on the device, unless it is the last. */
    return sequence->n_known + 1 < sequence->max_length;
}

/* Finds pages for `n_rows` more, at the cost of younger sequences. The youngest just waits. */
static bool make_room(ps_scheduler *scheduler, ps_sequence *sequence, int32_t n_rows)
{
    while (!ps_cache_reserve(scheduler->cache, &sequence->table, sequence->n_scheduled + n_rows)) {
        ps_sequence *youngest = TAILQ_LAST(&scheduler->running, sequence_queue);
        if (youngest == sequence)
            return false;
        preempt(scheduler, youngest);
    }
    return true;
}

static void plan_generated_rows(ps_scheduler *scheduler, step_record *step)
{
    ps_sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        const int32_t budget = scheduler->limits.max_outputs - step->n_rows;
        const int32_t n_rows = PS_MIN(generated_rows_ready(sequence), budget);
        if (n_rows > 0 && make_room(scheduler, sequence, n_rows))
            add_span(scheduler, step, sequence, PS_ROWS_GENERATED, n_rows);
    }
}

static int32_t prompt_rows_left(const ps_sequence *sequence)
{
    return sequence->n_prompt_rows - sequence->n_scheduled;
}

/* Fills the step up to `max_rows`. Prompt rows got their pages on admission. */
static void plan_prompt_chunk(ps_scheduler *scheduler, step_record *step, ps_sequence *sequence,
                              int32_t max_rows)
{
    const int32_t n_outputs = scheduler->limits.max_outputs - step->n_outputs;
    const int32_t budget =
        PS_MIN(max_rows - step->n_rows, ps_sequence_rows_for_outputs(sequence, n_outputs));
    const int32_t n_rows = ps_saving_rows(&sequence->save_points, sequence->n_scheduled,
                                          PS_MIN(prompt_rows_left(sequence), budget));
    if (n_rows > 0 && sequence->last_prompt_step != scheduler->n_planned) {
        sequence->last_prompt_step = scheduler->n_planned;
        add_span(scheduler, step, sequence, PS_ROWS_PROMPT, n_rows);
    }
}

static bool has_room(const ps_scheduler *scheduler, const step_record *step, int32_t max_rows)
{
    return step->n_rows < max_rows && step->n_outputs < scheduler->limits.max_outputs;
}

/* While the oldest prompt needs more than this step, those with at most half as much left share the
 * rows up to `max_rows`. Prompts of like length still go one by one, which gives the least mean
 * wait, and lets each reuse what the one before it put in the cache. */
static void plan_short_prompts(ps_scheduler *scheduler, step_record *step, int32_t most_rows,
                               int32_t max_rows)
{
    ps_sequence *sequence, *next;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (prompt_rows_left(sequence) <= most_rows)
            plan_prompt_chunk(scheduler, step, sequence, max_rows);
    sequence = TAILQ_FIRST(&scheduler->waiting);
    for (int i = 0; sequence && i < QUEUE_LOOKAHEAD && has_room(scheduler, step, max_rows); i++) {
        next = TAILQ_NEXT(sequence, link);
        if (admit(scheduler, sequence, most_rows))
            plan_prompt_chunk(scheduler, step, sequence, max_rows);
        sequence = next;
    }
}

/* A sequence is admitted only once there are rows for it. The later that is, the more of its
 * prompt the ones before it may have put in the cache. */
static void plan_prompt_rows(ps_scheduler *scheduler, step_record *step)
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
           admit(scheduler, sequence, INT32_MAX))
        plan_prompt_chunk(scheduler, step, sequence, max_rows);
}

bool ps_scheduler_plan(ps_scheduler *scheduler, ps_step *planned)
{
    assert(scheduler->n_in_flight < PS_MAX_STEPS_IN_FLIGHT);
    const int32_t next = (scheduler->oldest_step + scheduler->n_in_flight) % PS_MAX_STEPS_IN_FLIGHT;
    step_record *step = &scheduler->steps[next];
    scheduler->n_planned++;
    plan_generated_rows(scheduler, step);
    plan_prompt_rows(scheduler, step);
    if (step->n_spans == 0)
        return false;
    scheduler->n_in_flight++;
    *planned = (ps_step){
        .spans = step->spans, .n_spans = step->n_spans, .masks_follow = step->awaits_masks};
    return true;
}

const ps_token_set *const *ps_scheduler_take_masks(ps_scheduler *scheduler)
{
    step_record *step = &scheduler->steps[scheduler->oldest_step];
    if (!step->awaits_masks)
        return NULL;
    step->awaits_masks = false;
    const ps_token_set **mask = scheduler->masks;
    for (int32_t i = 0; i < step->n_spans; i++) {
        const bool draws = step->owners[i] && !step->spans[i].draw.targets;
        for (int32_t output = 0; output < step->spans[i].n_outputs; output++)
            *mask++ = draws ? ps_sequence_mask(step->owners[i]) : NULL;
    }
    return scheduler->masks;
}

/* ---- Completing a step ---- */

static void commit_span(ps_scheduler *scheduler, ps_sequence *sequence, const ps_span *span)
{
    const int32_t saved = span->state.save_position;
    ps_cache_commit(scheduler->cache, &sequence->table, span->n_rows);
    ps_cache_publish(scheduler->cache, &sequence->table, sequence->tokens,
                     shareable_tokens(scheduler, sequence));
    if (saved)
        ps_cache_publish_snapshot(scheduler->cache, &sequence->table, span->state.save_to, saved,
                                  ps_saving_kind(&sequence->save_points, saved));
}

/* `scores` has room for the span's outputs. False when the span gives no event. */
static bool complete_span(ps_scheduler *scheduler, const ps_span *span, ps_sequence *sequence,
                          const ps_sampled *outputs, ps_prompt_logprob *scores, ps_event *event)
{
    commit_span(scheduler, sequence, span);
    if (span->draw.targets)
        *event = ps_sequence_score(sequence, outputs, span->n_outputs, scores);
    else if (sequence->table.n_committed >= sequence->n_known)
        *event = ps_sequence_advance(sequence, span->n_outputs ? outputs : NULL);
    else
        return false;
    /* An output that isn't finite may come from any page before it. */
    if (event->finish == PS_FINISH_ERROR && !sequence->mask_is_empty)
        ps_cache_withdraw(scheduler->cache, &sequence->table);
    if (event->finish != PS_FINISH_NONE)
        stop_running(scheduler, sequence);
    return true;
}

int32_t ps_scheduler_complete(ps_scheduler *scheduler, const ps_sampled *sampled,
                              ps_advance *advances)
{
    assert(scheduler->n_in_flight > 0);
    step_record *step = &scheduler->steps[scheduler->oldest_step];
    int32_t n_advances = 0, output = 0;
    for (int32_t i = 0; i < step->n_spans; i++) {
        ps_sequence *sequence = step->owners[i];
        step->owners[i] = NULL; /* the span is no longer in flight */
        ps_event event;
        if (sequence && complete_span(scheduler, &step->spans[i], sequence, sampled + output,
                                      scheduler->scores + output, &event))
            advances[n_advances++] = (ps_advance){sequence, event};
        output += step->spans[i].n_outputs;
    }
    step->n_spans = step->n_rows = step->n_outputs = 0;
    scheduler->oldest_step = (scheduler->oldest_step + 1) % PS_MAX_STEPS_IN_FLIGHT;
    scheduler->n_in_flight--;
    return n_advances;
}
