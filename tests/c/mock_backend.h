/* A back end for testing the engine. It checks each step against the contract of plan/step.h. Like
 * a real model's, a position's cache entry depends on all entries before it, read through the page
 * table, so a wrong page, token or kind of row changes every later token. For a plan with
 * mixers, each span must also find the state of just the positions before it, and with window pages
 * a copy of each entry in its window. Its drafter knows the model, and errs on purpose. Include
 * cmocka first. */
#ifndef PS_TESTS_MOCK_BACKEND_H
#define PS_TESTS_MOCK_BACKEND_H

#include <stdlib.h>
#include <string.h>

#include "backends/backend.h"
#include "backends/sampler.h"
#include "backends/sampling.h"
#include "engine/window_sizes.h"

enum {
    MOCK_MAX_SLOTS = 64,
    MOCK_MAX_OUTPUTS = 64,
    MOCK_MAX_ROWS = 256,
    MOCK_WEIGHT_BYTES = 100000000,
    MOCK_PAGE_BYTES = 1000000,
    MOCK_STATE_BYTES = 1 << 20,
};

typedef struct {
    uint64_t entry;
    int32_t token;
    int32_t read_token; /* by a draft model */
} mock_cell;

typedef struct {
    int32_t drawn[PS_DRAWN_POSITIONS];
    int32_t n_rejected; /* of the target's last span */
    int32_t n_tentative;
    uint64_t kept[PS_KEPT_POSITIONS]; /* entries stand in for hidden states */
    uint64_t draft_history;           /* the sum of the entries up to the drafter's last row */
    int32_t drafter_state;            /* rows that it has taken in */
} mock_slot;

/* All that one output depends on, but for its mask. */
typedef struct {
    uint64_t entry, seed;
    int32_t target, n_top, slot, position;
    int32_t draft; /* the next row's token, or -1 */
    ps_span_drafts drafts;
    int32_t index; /* in its span */
    bool is_poisoned, is_skipped, has_skips;
} mock_pending;

typedef struct {
    ps_backend base;

    /* The script */
    size_t free_bytes;
    int32_t poison_token; /* from its row on, the logits aren't finite */
    bool is_broken;       /* submit fails */
    int32_t wrong_drafts; /* in a hundred */

    /* What it saw */
    int32_t n_steps, n_rows[2]; /* rows by kind */
    int32_t n_replayed_spans;   /* generated spans of several rows */
    int32_t n_device_tokens;    /* rows that took PS_TOKEN_DRAWN */
    int32_t last_rows[2];       /* of the last step, by kind */
    int32_t n_rescored_rows;    /* of spans with targets, before their outputs */
    int32_t n_restores, n_saves;
    int32_t n_moved_spans, n_redraws;
    int32_t n_drafter_rows, n_misread; /* spans for which a draft model's cache was wrong */
    ps_sampling last_sampling;
    ps_draw last_draws[MOCK_MAX_SLOTS];

    ps_limits limits;
    const ps_plan *plan;
    int32_t vocab_size;
    mock_cell *cache;        /* [n_pages, PS_PAGE_TOKENS] */
    mock_cell *window_cache; /* [n_window_pages, PS_PAGE_TOKENS]; NULL without that pool */
    uint64_t *states; /* [max_sequences + n_snapshots] sums of entries; NULL without mixers */
    mock_slot slots[MOCK_MAX_SLOTS];
    uint64_t kept_rows[MOCK_MAX_ROWS];
    ps_sampled outputs[2][MOCK_MAX_OUTPUTS];
    int32_t n_outputs[2], n_collected;
    mock_pending draws[MOCK_MAX_OUTPUTS]; /* of the latest step */
    bool awaits_masks;
} mock_backend;

/* The model. `history` is the sum of the entries before this one. */
static inline uint64_t mock_entry(uint64_t history, int32_t token, ps_row_kind kind,
                                  bool kinds_agree)
{
    return ps_sample_stream(history, kinds_agree ? 0 : (int32_t)kind, token);
}

static inline int32_t mock_draw(uint64_t entry, uint64_t seed, int32_t vocab_size)
{
    return (int32_t)(ps_sample_mix(entry ^ seed) % (uint64_t)vocab_size);
}

/* Scores the target or, for -1, draws a token that the mask allows. */
static inline ps_sampled mock_output(uint64_t entry, uint64_t seed, int32_t target,
                                     const ps_token_set *mask, int32_t n_top, int32_t vocab_size)
{
    ps_sampled output = {.token = target >= 0 ? target : mock_draw(entry, seed, vocab_size)};
    for (int32_t n_tried = 1; mask && !ps_sample_in_set(mask, output.token); n_tried++) {
        assert_true(n_tried < vocab_size);
        output.token = (output.token + 1) % vocab_size;
    }
    output.logprob = -(float)mock_draw(entry, output.token, 1 << 20);
    for (int32_t i = 0; i < n_top; i++)
        output.top[i] = (ps_token_logprob){mock_draw(entry, i, vocab_size), -(float)i};
    return output;
}

static inline mock_cell *mock_cell_at(const mock_backend *mock, const ps_span *span,
                                      int32_t position)
{
    const int32_t page = span->pages[position / PS_PAGE_TOKENS];
    assert_in_range(page, 0, mock->limits.n_pages - 1);
    return &mock->cache[page * PS_PAGE_TOKENS + position % PS_PAGE_TOKENS];
}

static inline mock_cell *mock_window_cell_at(const mock_backend *mock, const ps_span *span,
                                             int32_t position)
{
    const int32_t page = span->window_pages[position / PS_PAGE_TOKENS];
    assert_true(page >= 0 && page < mock->limits.n_window_pages);
    return &mock->window_cache[page * PS_PAGE_TOKENS + position % PS_PAGE_TOKENS];
}

/* The first position that the span reads from window pages; INT32_MAX if its part has none. */
static inline int32_t mock_window_start(const mock_backend *mock, const ps_span *span,
                                        bool of_drafter)
{
    const int32_t window = ps_part_window(ps_plan_part(mock->plan, of_drafter));
    return mock->window_cache && window ? PS_MAX(span->first_position - window + 1, 0) : INT32_MAX;
}

/* Once all spans of the step have written, as on a device that runs them side by side. */
static inline void mock_check_window(const mock_backend *mock, const ps_span *span)
{
    const int32_t end = span->first_position + span->n_rows;
    for (int32_t position = mock_window_start(mock, span, false); position < end; position++)
        assert_int_equal(mock_window_cell_at(mock, span, position)->entry,
                         mock_cell_at(mock, span, position)->entry);
}

static inline uint64_t *mock_snapshot(const mock_backend *mock, int32_t index)
{
    assert_true(index >= 0 && index < mock->limits.n_snapshots);
    return &mock->states[mock->limits.max_sequences + index];
}

/* After the span's rows are in the cache. `history` is the sum of the entries before them. */
static inline void mock_run_state(mock_backend *mock, const ps_span *span, uint64_t history)
{
    const ps_span_state *orders = &span->state;
    const int32_t first = span->first_position, end = first + span->n_rows - orders->n_tentative;
    uint64_t *state = &mock->states[span->slot];
    if (orders->restores)
        *state = *mock_snapshot(mock, orders->restore_from);
    if (first == 0)
        *state = 0;
    assert_true(orders->n_accepted <= mock->slots[span->slot].n_tentative);
    for (int32_t position = first - orders->n_accepted; position < first; position++)
        *state += mock_cell_at(mock, span, position)->entry;
    mock->slots[span->slot].n_tentative = orders->n_tentative;
    assert_int_equal(*state, history);
    if (orders->save_position)
        assert_in_range(orders->save_position, first + 1, end);
    for (int32_t position = first; position < end; position++) {
        *state += mock_cell_at(mock, span, position)->entry;
        if (position + 1 == orders->save_position)
            *mock_snapshot(mock, orders->save_to) = *state;
    }
    mock->n_restores += orders->restores;
    mock->n_saves += orders->save_position > 0;
}

/* The span as it turns out, now that the drafts before it have been verified. */
static inline ps_span mock_place(mock_backend *mock, ps_span span)
{
    const int32_t n_rejected = mock->slots[span.slot].n_rejected;
    if (span.drafts.place == PS_PLACE_EXACT)
        return span;
    assert_true(mock->n_steps > mock->n_collected && !span.state.save_position);
    mock->n_moved_spans += n_rejected > 0;
    if (span.drafts.place == PS_PLACE_ENDS_EARLY) {
        span.n_rows -= n_rejected;
        assert_true(span.n_rows > 0);
    } else {
        span.first_position -= n_rejected;
        span.state.n_accepted = PS_MAX(span.state.n_accepted - n_rejected, 0);
    }
    return span;
}

static inline int32_t mock_token(const mock_backend *mock, const ps_span *span, int32_t row)
{
    const int32_t token = ps_sample_token(span->tokens[row], span->first_position + row,
                                          mock->slots[span->slot].drawn);
    assert_in_range(token, 0, mock->vocab_size - 1);
    return token;
}

/* The sum of the target's entries before `end`. */
static inline uint64_t mock_history(const mock_backend *mock, const ps_span *span, int32_t end)
{
    uint64_t history = 0;
    for (int32_t position = 0; position < end; position++)
        history += mock_cell_at(mock, span, position)->entry;
    return history;
}

static inline void mock_run_span(mock_backend *mock, const ps_span *span, int32_t first_row,
                                 mock_pending *outputs)
{
    const ps_draw *draw = &span->draw;
    bool is_poisoned = false;
    for (int32_t position = 0; position < span->first_position; position++) {
        const mock_cell *cell = mock_cell_at(mock, span, position);
        if (span->drafts.place == PS_PLACE_EXACT ||
            position < span->first_position - PS_KEPT_POSITIONS)
            assert_int_equal(
                ps_sample_token(draw->history[position], position, mock->slots[span->slot].drawn),
                cell->token);
        is_poisoned |= cell->token == mock->poison_token;
    }
    const uint64_t earlier_history = mock_history(mock, span, span->first_position);
    uint64_t history = earlier_history;
    assert_true(span->tokens[0] != PS_TOKEN_DRAWN || !draw->mask);
    mock->n_device_tokens += span->tokens[0] == PS_TOKEN_DRAWN;
    for (int32_t row = 0; row < span->n_rows; row++) {
        const int32_t token = mock_token(mock, span, row), position = span->first_position + row;
        mock_cell *cell = mock_cell_at(mock, span, position);
        cell->token = token;
        cell->entry = mock_entry(history, token, span->kind, mock->base.kinds_agree);
        if (mock->window_cache)
            mock_window_cell_at(mock, span, position)->entry = cell->entry;
        mock->slots[span->slot].kept[position % PS_KEPT_POSITIONS] = cell->entry;
        mock->kept_rows[(first_row + row) % MOCK_MAX_ROWS] = cell->entry;
        history += cell->entry;
        is_poisoned |= token == mock->poison_token;

        const int32_t output = row - (span->n_rows - span->n_outputs);
        if (output >= 0)
            outputs[output] = (mock_pending){
                .entry = cell->entry,
                .seed = span->sampling.seed,
                .target = draw->targets ? draw->targets[output] : -1,
                .n_top = draw->n_top,
                .slot = span->slot,
                .position = position,
                .draft = row < span->drafts.n_drafts ? mock_token(mock, span, row + 1) : -1,
                .drafts = span->drafts,
                .index = output,
                .is_poisoned = is_poisoned,
                .is_skipped = ps_span_skips(span, output),
                .has_skips = draw->skipped != 0};
    }
    if (mock->states)
        mock_run_state(mock, span, earlier_history);
}

/* ---- The drafter ---- */

static inline void mock_check_recall(mock_backend *mock, const ps_span *span)
{
    const mock_slot *slot = &mock->slots[span->slot];
    assert_true(span->first_position > 0);
    for (int32_t row = 0; row < span->n_rows; row++) {
        const int32_t before = span->first_position + row - 1;
        const uint64_t kept = span->drafts.recalls_rows
                                  ? mock->kept_rows[span->drafts.first_kept_row + row]
                                  : slot->kept[before % PS_KEPT_POSITIONS];
        /* A further draft's hidden state is the drafter's own. */
        assert_int_equal(kept, span->state.n_tentative ? slot->draft_history
                                                       : mock_cell_at(mock, span, before)->entry);
    }
}

static inline void mock_read_rows(mock_backend *mock, const ps_span *span)
{
    mock_slot *slot = &mock->slots[span->slot];
    const int32_t first = span->first_position;
    const int32_t window_start = mock_window_start(mock, span, true);
    bool is_misread = false;
    for (int32_t position = 0; !span->state.n_tentative && position < first; position++) {
        const mock_cell *cell = mock_cell_at(mock, span, position);
        is_misread |= cell->read_token != cell->token;
        if (position >= window_start)
            is_misread |= mock_window_cell_at(mock, span, position)->read_token != cell->token;
    }
    mock->n_misread += is_misread;
    for (int32_t row = 0; row < span->n_rows; row++) {
        mock_cell_at(mock, span, first + row)->read_token = mock_token(mock, span, row);
        if (first >= window_start)
            mock_window_cell_at(mock, span, first + row)->read_token = mock_token(mock, span, row);
    }
    if (ps_part_count(ps_plan_part(mock->plan, true), PS_OP_MIXER)) {
        assert_true(first == 0 || first == slot->drafter_state);
        slot->drafter_state = first + span->n_rows - span->state.n_tentative;
    }
}

static inline void mock_draft(mock_backend *mock, const ps_span *span)
{
    mock_slot *slot = &mock->slots[span->slot];
    const int32_t last = span->first_position + span->n_rows - 1;
    mock->n_drafter_rows += span->n_rows;
    /* All but the last row of a first pass have been through the target. */
    for (int32_t row = 0; !span->state.n_tentative && row < span->n_rows - 1; row++)
        assert_int_equal(mock_token(mock, span, row),
                         mock_cell_at(mock, span, span->first_position + row)->token);
    if (mock->plan->drafter == PS_DRAFTER_MTP)
        mock_check_recall(mock, span);
    else
        mock_read_rows(mock, span);
    if (span->n_outputs == 0)
        return;
    const uint64_t history =
        span->state.n_tentative ? slot->draft_history : mock_history(mock, span, last);
    const uint64_t entry = mock_entry(history, mock_token(mock, span, span->n_rows - 1),
                                      PS_ROWS_GENERATED, mock->base.kinds_agree);
    slot->kept[last % PS_KEPT_POSITIONS] = slot->draft_history = history + entry;
    const bool errs = mock_draw(entry, 1, 100) < mock->wrong_drafts;
    slot->drawn[(last + 1) % PS_DRAWN_POSITIONS] =
        (mock_draw(entry, span->sampling.seed, mock->vocab_size) + errs) % mock->vocab_size;
}

/* ---- Steps ---- */

static inline ps_status mock_finish(ps_backend *backend, const ps_token_set *const *masks,
                                    ps_error *error)
{
    (void)error;
    mock_backend *mock = (mock_backend *)backend;
    const int32_t turn = (mock->n_steps - 1) % 2;
    assert_true(mock->awaits_masks);
    mock->awaits_masks = false;
    bool stands = true;
    for (int32_t i = 0; i < mock->n_outputs[turn]; i++) {
        const mock_pending *draw = &mock->draws[i];
        ps_sampled *output = &mock->outputs[turn][i];
        *output = draw->is_skipped ? (ps_sampled){.token = -1}
                                   : mock_output(draw->entry, draw->seed, draw->target, masks[i],
                                                 draw->n_top, mock->vocab_size);
        if (draw->is_poisoned)
            output->token = -1;
        output->confirms = draw->draft >= 0 && output->token == draw->draft;
        stands |= draw->index == 0 || draw->drafts.n_drafts == 0;
        if (!stands || draw->has_skips)
            continue;
        stands = draw->drafts.is_imposed ? draw->index < draw->drafts.n_imposed : output->confirms;
        mock_slot *slot = &mock->slots[draw->slot];
        if (!stands)
            slot->drawn[(draw->position + 1) % PS_DRAWN_POSITIONS] = PS_MAX(output->token, 0);
        else
            slot->drawn[(draw->position + 1) % PS_DRAWN_POSITIONS] = draw->draft;
        slot->n_rejected = draw->drafts.n_drafts - draw->index;
    }
    return PS_OK;
}

static inline void mock_check_draw(mock_backend *mock, const ps_span *span)
{
    const ps_draw *draw = &span->draw;
    ps_draw *last = &mock->last_draws[span->slot];
    assert_int_not_equal(draw->request, 0);
    assert_in_range(draw->n_top, 0, PS_MAX_TOP_LOGPROBS);
    assert_true(draw->route == PS_ROUTE_SELECT || ps_sample_can_reject(&span->sampling));
    if (draw->request == last->request)
        assert_true(draw->bias == last->bias && draw->breakers == last->breakers &&
                    draw->spared == last->spared);
    *last = *draw;
}

static inline void mock_check_save(const ps_step *step, const ps_span *saver)
{
    const int32_t snapshot = saver->state.save_to;
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        assert_false(span->state.restores && span->state.restore_from == snapshot);
        assert_false(span != saver && span->state.save_position && span->state.save_to == snapshot);
    }
}

static inline void mock_check_step(mock_backend *mock, const ps_step *step)
{
    bool slot_is_used[MOCK_MAX_SLOTS] = {0};
    int32_t *rows = mock->last_rows, n_outputs = 0;
    rows[PS_ROWS_GENERATED] = rows[PS_ROWS_PROMPT] = 0;
    assert_true(step->n_spans > 0);
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        assert_in_range(span->slot, 0, mock->limits.max_sequences - 1);
        assert_false(slot_is_used[span->slot]);
        slot_is_used[span->slot] = true;
        assert_in_range(span->n_rows, 1, mock->limits.max_positions - span->first_position);
        assert_in_range(span->n_outputs, 0,
                        span->draw.targets ? span->n_rows : 1 + span->drafts.n_drafts);
        assert_true(span->drafts.n_drafts <= mock->limits.max_drafts);
        n_outputs += span->n_outputs;
        mock_check_draw(mock, span);
        if (span->state.save_position)
            mock_check_save(step, span);
        assert_in_range(span->sampling.top_k, 0, mock->vocab_size - 1);
        assert_true(span->kind == PS_ROWS_PROMPT || rows[PS_ROWS_PROMPT] == 0);
        rows[span->kind] += span->n_rows;
    }
    assert_true(n_outputs <= mock->limits.max_outputs);
    assert_true(rows[PS_ROWS_GENERATED] <= mock->limits.max_outputs);
    assert_true(rows[PS_ROWS_GENERATED] + rows[PS_ROWS_PROMPT] <= mock->limits.max_rows);
}

/* Draws again from the last step's outputs. */
static inline ps_status mock_redraw(mock_backend *mock, const ps_step *step, ps_error *error)
{
    const ps_token_set *masks[MOCK_MAX_OUTPUTS] = {0};
    assert_int_equal(mock->n_steps, mock->n_collected);
    int32_t index = 0;
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        for (int32_t i = 0; i < span->n_outputs; i++, index++) {
            assert_int_equal(mock->draws[index].slot, span->slot);
            mock->draws[index].is_skipped = ps_span_skips(span, i);
            mock->draws[index].has_skips = true;
            masks[index] = span->draw.mask;
        }
    }
    mock->n_outputs[mock->n_steps++ % 2] = index;
    mock->n_redraws++;
    mock->awaits_masks = true;
    return mock_finish(&mock->base, masks, error);
}

static inline ps_status mock_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    mock_backend *mock = (mock_backend *)backend;
    if (mock->is_broken)
        return PS_FAIL(error, PS_ERROR_DEVICE, "the mock is broken");
    if (step->sample_only)
        return mock_redraw(mock, step, error);
    mock_check_step(mock, step);
    if (step->drafts) {
        for (int32_t i = 0; i < step->n_spans; i++) {
            const ps_span span = mock_place(mock, step->spans[i]);
            assert_false(span.n_outputs && mock->awaits_masks);
            mock_draft(mock, &span);
        }
        return PS_OK;
    }
    assert_true(mock->n_steps - mock->n_collected < backend->steps_in_flight);
    assert_false(mock->awaits_masks);
    assert_true(!step->masks_follow || mock->n_steps > mock->n_collected);
    const ps_token_set *masks[MOCK_MAX_OUTPUTS] = {0};
    const int32_t turn = mock->n_steps % 2;
    ps_span placed[MOCK_MAX_SLOTS];
    mock->n_outputs[turn] = 0;
    for (int32_t i = 0, row = 0; i < step->n_spans; row += step->spans[i++].n_rows) {
        const ps_span span = placed[i] = mock_place(mock, step->spans[i]);
        mock_run_span(mock, &span, row, &mock->draws[mock->n_outputs[turn]]);
        for (int32_t output = 0; output < span.n_outputs; output++)
            masks[mock->n_outputs[turn]++] = span.draw.mask;
        mock->n_rescored_rows += span.draw.targets ? span.n_rows - span.n_outputs : 0;
        mock->n_rows[span.kind] += span.n_rows;
        mock->n_replayed_spans +=
            span.kind == PS_ROWS_GENERATED && span.n_rows > 1 + span.drafts.n_drafts;
        mock->last_sampling = span.sampling;
    }
    for (int32_t i = 0; i < step->n_spans; i++)
        mock_check_window(mock, &placed[i]);
    mock->n_steps++;
    mock->awaits_masks = true;
    return step->masks_follow ? PS_OK : mock_finish(backend, masks, error);
}

static inline ps_status mock_collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    (void)error;
    mock_backend *mock = (mock_backend *)backend;
    assert_true(mock->n_collected < mock->n_steps - mock->awaits_masks);
    const int32_t turn = mock->n_collected++ % 2;
    memcpy(sampled, mock->outputs[turn], mock->n_outputs[turn] * sizeof *sampled);
    return PS_OK;
}

static inline ps_status mock_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                                  ps_error *error)
{
    mock_backend *mock = (mock_backend *)backend;
    assert_true(limits->max_sequences <= MOCK_MAX_SLOTS && limits->max_outputs <= MOCK_MAX_OUTPUTS);
    mock->limits = *limits;
    mock->plan = plan;
    mock->vocab_size = plan->vocab_size;
    mock->cache = calloc((size_t)limits->n_pages * PS_PAGE_TOKENS, sizeof *mock->cache);
    if (limits->n_window_pages) {
        mock->window_cache =
            calloc((size_t)limits->n_window_pages * PS_PAGE_TOKENS, sizeof *mock->window_cache);
        assert_non_null(mock->window_cache);
    }
    if (ps_part_count(ps_plan_part(plan, false), PS_OP_MIXER)) {
        mock->states = calloc(limits->max_sequences + limits->n_snapshots, sizeof *mock->states);
        assert_non_null(mock->states);
    }
    return mock->cache ? PS_OK : PS_FAIL_MEMORY(error);
}

static inline size_t mock_free_bytes(const ps_backend *backend)
{
    return ((const mock_backend *)backend)->free_bytes;
}

static inline ps_footprint mock_footprint(const ps_backend *backend, const ps_plan *plan,
                                          const ps_limits *limits)
{
    (void)backend;
    size_t pages[2] = {0}; /* of attention without a window, and with one */
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_ATTENTION)
            pages[op->attention.window > 0] =
                ps_op_has_window_pages(op, limits) ? limits->n_window_pages : limits->n_pages;
    const size_t n_pages = pages[0] + pages[1];
    const size_t n_states =
        ps_plan_count(plan, PS_OP_MIXER) ? limits->max_sequences + limits->n_snapshots : 0;
    return (ps_footprint){MOCK_WEIGHT_BYTES,
                          n_pages * MOCK_PAGE_BYTES + n_states * MOCK_STATE_BYTES, 0};
}

static inline void mock_destroy(ps_backend *backend)
{
    free(((mock_backend *)backend)->cache);
    free(((mock_backend *)backend)->window_cache);
    free(((mock_backend *)backend)->states);
    free(backend);
}

static inline mock_backend *mock_create(int32_t steps_in_flight, bool kinds_agree)
{
    static const ps_backend_ops ops = {.destroy = mock_destroy,
                                       .free_bytes = mock_free_bytes,
                                       .footprint = mock_footprint,
                                       .load = mock_load,
                                       .submit = mock_submit,
                                       .draw = mock_finish,
                                       .collect = mock_collect};
    mock_backend *mock = malloc(sizeof *mock);
    if (!mock)
        abort();
    *mock = (mock_backend){.base = {.ops = &ops,
                                    .description = "mock",
                                    .steps_in_flight = steps_in_flight,
                                    .step_rows = 48,
                                    .kinds_agree = kinds_agree},
                           .free_bytes = SIZE_MAX,
                           .poison_token = INT32_MAX};
    return mock;
}

#endif
