#include "engine/speculation.h"

#include <stdlib.h>

#include "backends/sampling.h"
#include "engine/window_sizes.h"

enum { READING, FIRST_DRAFT, KEEP_UP = FIRST_DRAFT + PS_MAX_DRAFTS };
_Static_assert(KEEP_UP + 1 == PS_MAX_DRAFTER_STEPS, "each pass is one of the drafter's steps");

typedef struct {
    ps_span *spans; /* [max_sequences] */
    int32_t n_spans, n_rows;
} pass;

struct ps_speculator {
    ps_speculation options;
    const ps_plan *plan;
    ps_limits limits;
    ps_cache *cache;
    bool drafter_has_state, drafter_has_window_pages;
    bool keeps_up; /* the drafter is never behind by more than a first pass holds */

    ps_record record;
    ps_depth depth;
    ps_draft_counts counts;
    pass passes[PS_MAX_DRAFTER_STEPS];
    ps_arena memory;
};

static float drafter_share(const ps_plan *plan)
{
    const size_t drafter = ps_part_weight_bytes(plan, ps_plan_part(plan, true), 1);
    return (float)drafter / (float)ps_plan_step_weight_bytes(plan, 1);
}

ps_speculator *ps_speculator_create(const ps_speculation *speculation, const ps_plan *plan,
                                    const ps_limits *limits, bool is_gpu, ps_cache *cache)
{
    static const float by_match[] = {0.25f, 0.45f, 0.7f, 0.9f},
                       by_place[] = {0.8f, 0.7f, 0.7f, 0.7f};
    ps_speculator *speculator = malloc(sizeof *speculator);
    if (!speculator)
        return NULL;
    const bool has_window_pages =
        limits->n_window_pages > 0 && ps_part_window(ps_plan_part(plan, true)) > 0;
    *speculator = (ps_speculator){
        .options = *speculation,
        .plan = plan,
        .limits = *limits,
        .cache = cache,
        .drafter_has_state = ps_part_count(ps_plan_part(plan, true), PS_OP_MIXER) > 0,
        .drafter_has_window_pages = has_window_pages,
        .keeps_up = plan->drafter == PS_DRAFTER_MTP || has_window_pages,
        .record = ps_record_prior(plan->drafter ? by_place : by_match),
        .depth = ps_depth_start(is_gpu, drafter_share(plan)),
    };
    for (int i = 0; plan->drafter && i < PS_MAX_DRAFTER_STEPS; i++) {
        speculator->passes[i].spans =
            ps_arena_alloc(&speculator->memory, limits->max_sequences, sizeof(ps_span));
        if (!speculator->passes[i].spans) {
            ps_speculator_destroy(speculator);
            return NULL;
        }
    }
    return speculator;
}

void ps_speculator_destroy(ps_speculator *speculator)
{
    if (speculator)
        ps_arena_free(&speculator->memory);
    free(speculator);
}

const ps_draft_counts *ps_speculator_counts(const ps_speculator *speculator)
{
    return &speculator->counts;
}

/* ---- The drafter's spans ---- */

/* It has the sequence's rows from `first` to before `end`, and no output. */
static ps_span *add_rows(pass *to, const ps_sequence *sequence, ps_row_kind kind, int32_t first,
                         int32_t end)
{
    ps_span *span = &to->spans[to->n_spans++];
    to->n_rows += end - first;
    *span = (ps_span){.slot = sequence->slot,
                      .kind = kind,
                      .first_position = first,
                      .n_rows = end - first,
                      .tokens = sequence->tokens + first,
                      .pages = sequence->table.pages,
                      .window_pages = sequence->table.window_pages,
                      .sampling = sequence->sampling,
                      .draw = sequence->draw};
    span->draw.n_top = 0;
    return span;
}

static void advance_drafter(ps_sequence *sequence, int32_t end)
{
    ps_drafting *drafting = &sequence->drafting;
    drafting->n_read = end;
    drafting->last_page_index = (end - 1) / PS_PAGE_TOKENS;
    drafting->last_page = sequence->table.pages[drafting->last_page_index];
}

/* ---- A draft model's part of the cache ---- */

static void resume_reading(const ps_speculator *speculator, ps_sequence *sequence)
{
    /* Snapshots don't have the drafter's state. */
    const int32_t n_pages = speculator->drafter_has_state
                                ? 0
                                : ps_cache_count_drafted(speculator->cache, &sequence->table);
    sequence->drafting.n_read = PS_MIN(n_pages * PS_PAGE_TOKENS, sequence->n_known - 1);
    sequence->drafting.last_page = PS_NONE;
}

/* Publishing may have exchanged the page that the drafter last wrote for one that it hasn't. */
static void check_pages(const ps_speculator *speculator, ps_sequence *sequence)
{
    const ps_drafting *drafting = &sequence->drafting;
    const int32_t index = drafting->last_page_index;
    if (drafting->last_page != PS_NONE && sequence->table.pages[index] != drafting->last_page &&
        ps_cache_count_drafted(speculator->cache, &sequence->table) <= index)
        resume_reading(speculator, sequence);
    ps_cache_mark_drafted(speculator->cache, &sequence->table, drafting->n_read);
}

void ps_speculator_admit(ps_speculator *speculator, ps_sequence *sequence, bool is_read)
{
    ps_drafting *drafting = &sequence->drafting;
    drafting->n_in_flight = drafting->n_tentative = 0;
    /* The hidden state before the first row is gone, so an MTP layer starts one row later. */
    drafting->n_read = sequence->n_scheduled + ps_plan_row_lag(speculator->plan, true);
    drafting->last_page = PS_NONE;
    if (speculator->plan->drafter && !speculator->keeps_up && !is_read)
        resume_reading(speculator, sequence);
}

int32_t ps_speculator_rows_done(const ps_speculator *speculator, const ps_sequence *sequence)
{
    const int32_t n_committed = sequence->table.n_committed;
    return speculator->drafter_has_window_pages ? PS_MIN(sequence->drafting.n_read, n_committed)
                                                : n_committed;
}

/* Rows that the first pass would have, with the target's row at `position`. */
static int32_t rows_due(const ps_sequence *sequence, int32_t position)
{
    return position + 1 - sequence->drafting.n_read;
}

static bool fits_first_pass(const ps_speculator *speculator, int32_t n_rows)
{
    return n_rows <= speculator->limits.max_drafts + 1;
}

/* Reads as far as the step has room. True if the sequence can then have drafts. */
static bool catch_up(ps_speculator *speculator, ps_sequence *sequence)
{
    pass *reading = &speculator->passes[READING];
    const int32_t first = sequence->drafting.n_read;
    const int32_t room = speculator->limits.max_rows - reading->n_rows;
    const int32_t end = PS_MIN(sequence->n_known - 1, first + room);
    if (end > first) {
        add_rows(reading, sequence, PS_ROWS_PROMPT, first, end);
        advance_drafter(sequence, end);
    }
    return fits_first_pass(speculator, rows_due(sequence, sequence->n_scheduled));
}

/* ---- Choosing drafts ---- */

void ps_speculator_begin(ps_speculator *speculator, int32_t n_decoding)
{
    for (int i = 0; i < PS_MAX_DRAFTER_STEPS; i++)
        speculator->passes[i].n_spans = speculator->passes[i].n_rows = 0;
    ps_depth_begin_step(&speculator->depth, n_decoding);
}

/* Tokens in flight, which a lookup must guess before its drafts. */
static int32_t tokens_ahead(const ps_sequence *sequence, int32_t position)
{
    return position + 1 - sequence->n_known;
}

static void offer_lookup(ps_speculator *speculator, ps_sequence *sequence, ps_depth_offer *offer)
{
    ps_drafting *drafting = &sequence->drafting;
    ps_lookup_read(&drafting->lookup, sequence->tokens, sequence->n_known, sequence->n_prompt,
                   &drafting->record, &speculator->record);
    if (drafting->lookup.length == 0)
        offer->most = 0;
    const int32_t n_ahead = tokens_ahead(sequence, sequence->n_scheduled);
    float chance = 1;
    for (int32_t i = 0; offer->most > 0 && i < n_ahead + offer->most; i++) {
        chance *= ps_record_chance(&drafting->record, &speculator->record,
                                   ps_lookup_class(&drafting->lookup, i));
        if (i >= n_ahead)
            offer->chances[i - n_ahead] = chance;
    }
}

static void offer_model(ps_speculator *speculator, ps_sequence *sequence, ps_depth_offer *offer)
{
    ps_drafting *drafting = &sequence->drafting;
    if (speculator->plan->drafter == PS_DRAFTER_MODEL) {
        if (!speculator->keeps_up)
            check_pages(speculator, sequence);
        const int32_t room = speculator->plan->drafter_positions - sequence->n_scheduled;
        const int32_t n_due = rows_due(sequence, sequence->n_scheduled);
        offer->most = PS_MAX(PS_MIN(offer->most, room), 0);
        offer->n_unread = fits_first_pass(speculator, n_due) ? 0 : n_due;
        offer->n_waited = drafting->n_waited;
        drafting->n_waited = offer->n_unread ? drafting->n_waited + 1 : 0;
    }
    /* An MTP layer has no hidden state for the first row after cached pages. */
    if (rows_due(sequence, sequence->n_scheduled) < 1)
        offer->most = 0;
    offer->needs_probes = true;
    ps_record_draft_chances(&drafting->record, &speculator->record, offer->chances);
}

int32_t ps_speculator_choose(ps_speculator *speculator, ps_sequence *sequence, int32_t most)
{
    const ps_speculation *options = &speculator->options;
    ps_depth_offer offer = {.most = PS_MIN(most, options->max_drafts)};
    if (options->drafter == PS_SPECULATE_LOOKUP)
        offer_lookup(speculator, sequence, &offer);
    else
        offer_model(speculator, sequence, &offer);
    const int32_t least = PS_MIN(options->min_drafts, offer.most);
    const int32_t chosen = ps_depth_choose(&speculator->depth, &offer);
    const int32_t n_drafts = PS_MAX(chosen, least);
    return n_drafts > 0 && offer.n_unread > 0 && !catch_up(speculator, sequence) ? 0 : n_drafts;
}

static int32_t imposed_drafts(double acceptance, const ps_sequence *sequence, int32_t n_drafts)
{
    const uint64_t stream = ps_sample_stream(sequence->sampling.seed, 0, sequence->n_known);
    int32_t n_imposed = 0;
    while (n_imposed < n_drafts &&
           (double)(ps_sample_mix(stream + n_imposed) >> 11) * 0x1p-53 < acceptance)
        n_imposed++;
    return n_imposed;
}

void ps_speculator_add_drafts(const ps_speculator *speculator, ps_sequence *sequence,
                              int32_t n_drafts, ps_span *span)
{
    const ps_speculation *options = &speculator->options;
    const int32_t n_ahead = tokens_ahead(sequence, span->first_position);
    for (int32_t i = 0; i < n_drafts; i++)
        sequence->tokens[span->first_position + 1 + i] =
            options->drafter == PS_SPECULATE_LOOKUP
                ? ps_lookup_guess(&sequence->drafting.lookup, sequence->tokens, n_ahead + i)
                : PS_TOKEN_DRAWN;
    span->n_rows = span->n_outputs = 1 + n_drafts;
    span->state.n_tentative = span->drafts.n_drafts = n_drafts;
    span->drafts.is_imposed = options->imposed_acceptance.is_set;
    if (span->drafts.is_imposed)
        span->drafts.n_imposed =
            imposed_drafts(options->imposed_acceptance.value, sequence, n_drafts);
}

/* ---- The round ---- */

static bool decodes(const ps_sequence *sequence, const ps_span *span)
{
    return span->kind == PS_ROWS_GENERATED && span->first_position + 1 >= sequence->n_known;
}

static void plan_drafts(ps_speculator *speculator, ps_sequence *sequence, const ps_span *target)
{
    const int32_t position = target->first_position, n_drafts = target->drafts.n_drafts;
    const bool may_move = target->drafts.place != PS_PLACE_EXACT;
    ps_span *first = add_rows(&speculator->passes[FIRST_DRAFT], sequence, PS_ROWS_GENERATED,
                              sequence->drafting.n_read, position + 1);
    first->n_outputs = n_drafts > 0;
    first->drafts.place = may_move ? PS_PLACE_ENDS_EARLY : PS_PLACE_EXACT;
    advance_drafter(sequence, position + 1);

    for (int32_t i = 1; i < n_drafts; i++) {
        /* A state takes in no draft, so each pass runs those before it again. */
        const int32_t n_rows = speculator->drafter_has_state ? i : 1, end = position + 1 + i;
        ps_span *further = add_rows(&speculator->passes[FIRST_DRAFT + i], sequence,
                                    PS_ROWS_GENERATED, end - n_rows, end);
        further->n_outputs = 1;
        further->state.n_tentative = n_rows;
        further->drafts.place = target->drafts.place;
    }
}

/* A drafter that keeps up runs for a sequence without drafts only before its hidden states or its
 * window pages would be lost, or to let a page with a snapshot be published. The other sequences
 * are then taken along, since the pass costs much the same. */
static bool must_run(const ps_speculator *speculator, const ps_step *target,
                     ps_sequence *const *owners)
{
    for (int32_t i = 0; i < target->n_spans; i++) {
        const ps_span *span = &target->spans[i];
        if (decodes(owners[i], span) &&
            (span->drafts.n_drafts > 0 ||
             (speculator->drafter_has_window_pages && span->state.save_position) ||
             !fits_first_pass(speculator, rows_due(owners[i], span->first_position + 1))))
            return true;
    }
    return false;
}

static void plan_keep_up(ps_speculator *speculator, ps_sequence *sequence, const ps_span *target,
                         int32_t first_row)
{
    const int32_t first = target->first_position + ps_plan_row_lag(speculator->plan, true);
    const int32_t end = PS_MIN(first + target->n_rows, sequence->n_known);
    if (first >= end)
        return;
    ps_span *span = add_rows(&speculator->passes[KEEP_UP], sequence, target->kind, first, end);
    if (speculator->plan->drafter == PS_DRAFTER_MTP)
        span->drafts = (ps_span_drafts){.recalls_rows = true, .first_kept_row = first_row};
    advance_drafter(sequence, end);
}

static void plan_passes(ps_speculator *speculator, const ps_step *target,
                        ps_sequence *const *owners)
{
    const bool takes_all = speculator->keeps_up && must_run(speculator, target, owners);
    for (int32_t i = 0, row = 0; i < target->n_spans; row += target->spans[i++].n_rows) {
        const ps_span *span = &target->spans[i];
        if (speculator->drafter_has_window_pages &&
            span->first_position >= speculator->plan->drafter_positions) {
            advance_drafter(owners[i], span->first_position + span->n_rows); /* it drafts no more */
        } else if (!decodes(owners[i], span)) {
            if (speculator->keeps_up)
                plan_keep_up(speculator, owners[i], span, row);
        } else if (span->drafts.n_drafts > 0 ||
                   (takes_all && rows_due(owners[i], span->first_position) > 0)) {
            plan_drafts(speculator, owners[i], span);
        }
    }
}

static void add_pass(const ps_speculator *speculator, int index, ps_round *round)
{
    const pass *added = &speculator->passes[index];
    const bool is_further = index > FIRST_DRAFT && index < KEEP_UP;
    if (added->n_spans > 0)
        round->steps[round->n_steps++] =
            (ps_step){.spans = added->spans,
                      .n_spans = added->n_spans,
                      .drafts = true,
                      .reuses_choices = is_further && speculator->plan->drafts_reuse_choices};
}

ps_step_load ps_speculator_finish(ps_speculator *speculator, const ps_step *target,
                                  ps_sequence *const *owners, ps_round *round)
{
    if (speculator->plan->drafter)
        plan_passes(speculator, target, owners);
    round->n_steps = 0;
    for (int index = READING; index < KEEP_UP; index++)
        add_pass(speculator, index, round);
    if (target->n_spans > 0)
        round->steps[round->n_steps++] = *target;
    add_pass(speculator, KEEP_UP, round);

    ps_step_load load = {.catches_up = speculator->passes[READING].n_spans > 0};
    for (int32_t i = 0; i < target->n_spans; i++) {
        const ps_span *span = &target->spans[i];
        const bool is_decoding = decodes(owners[i], span);
        load.n_decoding += is_decoding;
        load.n_drafts += span->drafts.n_drafts;
        load.n_prompt_rows += is_decoding ? 0 : span->n_rows;
    }
    return load;
}

/* ---- Results ---- */

void ps_speculator_judge(ps_speculator *speculator, ps_sequence *sequence, const ps_span *span,
                         int32_t index, bool stands)
{
    ps_drafting *drafting = &sequence->drafting;
    for (int32_t i = 0; index == 0 && i < span->drafts.n_drafts; i++) {
        speculator->counts.n_drafted[i]++;
        drafting->n_drafted++;
    }
    speculator->counts.n_accepted[index] += stands;
    speculator->counts.n_refuted[index] += !stands;
    drafting->n_accepted += stands;
    if (speculator->plan->drafter)
        ps_record_add_draft(&drafting->record, &speculator->record, index, stands);
    if (stands)
        ps_depth_reward(&speculator->depth);
}

void ps_speculator_time_round(ps_speculator *speculator, ps_step_load load, double seconds)
{
    ps_depth_time_step(&speculator->depth, load, seconds);
}
