/* The reference back end's memory and steps. Unlike the tuned ones it checks every step against the
 * limits, so that a test of the scheduler finds the scheduler's faults. */
#include "backends/ref/ref.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/exchange.h"
#include "backends/sampler.h"
#include "backends/sampling.h"
#include "base/system.h"

static void destroy(ps_backend *backend)
{
    ps_arena_free(&((ps_ref *)backend)->memory);
    free(backend);
}

static size_t free_bytes(const ps_backend *backend)
{
    (void)backend;
    return ps_system_free_bytes();
}

static size_t cache_floats(const ps_op *op, const ps_limits *limits)
{
    const size_t n_pages =
        ps_op_has_window_pages(op, limits) ? limits->n_window_pages : limits->n_pages;
    return n_pages * PS_PAGE_TOKENS * ps_ref_entry_floats(op);
}

/* One more state than the limits ask for takes in the tentative rows. */
static size_t state_floats(const ps_op *op, const ps_limits *limits)
{
    return ((size_t)limits->max_sequences + limits->n_snapshots + 1) * ps_ref_state_floats(op);
}

/* An expert's inner width counts too. */
static size_t widest_buffer(const ps_plan *plan)
{
    int32_t width = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        width = PS_MAX(width, plan->weights[i].columns);
    for (int32_t i = 0; i < plan->n_buffers; i++)
        width = PS_MAX(width, plan->buffers[i].width);
    return width;
}

static ps_footprint footprint(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits)
{
    (void)backend;
    size_t weights = 0, cache = 0, row_width = widest_buffer(plan);
    for (int32_t i = 0; i < plan->n_weights; i++)
        weights += (size_t)plan->weights[i].rows * plan->weights[i].columns;
    for (int32_t i = 0; i < plan->n_ops; i++)
        cache += cache_floats(&plan->ops[i], limits) + state_floats(&plan->ops[i], limits);
    for (int32_t i = 0; i < plan->n_buffers; i++)
        row_width += plan->buffers[i].width;
    const size_t choice = 1 + ps_plan_top_k(plan), kept = ps_plan_kept_width(plan);
    const size_t scratch = limits->max_rows * (row_width + choice + kept) +
                           limits->max_sequences * (choice + PS_KEPT_POSITIONS * kept) +
                           3 * (size_t)limits->max_positions +
                           ps_exchange_memory_floats(plan, limits) +
                           limits->max_outputs * ps_plan_result_width(plan);
    return (ps_footprint){weights * sizeof(float), cache * sizeof(float),
                          scratch * sizeof(float) + ps_sample_scratch_bytes(plan->vocab_size)};
}

#define ALLOCATE(ref, array, count)                                                                \
    ((array) = ps_arena_alloc(&(ref)->memory, count, sizeof *(array)))

static bool allocate(ps_ref *ref)
{
    const ps_plan *plan = ref->plan;
    const ps_limits *limits = &ref->limits;
    const size_t max_rows = limits->max_rows, max_outputs = limits->max_outputs;
    const size_t n_slots = limits->max_sequences, kept_width = ps_plan_kept_width(plan);
    ref->choice_size = 1 + ps_plan_top_k(plan);
    bool ok = ALLOCATE(ref, ref->weights, plan->n_weights) &&
              ALLOCATE(ref, ref->buffers, plan->n_buffers) &&
              ALLOCATE(ref, ref->caches, plan->n_ops) && ALLOCATE(ref, ref->states, plan->n_ops) &&
              ALLOCATE(ref, ref->mixed, 2 * widest_buffer(plan)) &&
              ALLOCATE(ref, ref->expert_counts, ps_plan_routed_experts(plan)) &&
              ALLOCATE(ref, ref->normed, max_rows * widest_buffer(plan)) &&
              ALLOCATE(ref, ref->scores, limits->max_positions) &&
              ALLOCATE(ref, ref->results, max_outputs * ps_plan_result_width(plan)) &&
              ALLOCATE(ref, ref->sampler_scratch, ps_sample_scratch_bytes(plan->vocab_size)) &&
              ALLOCATE(ref, ref->exchanged, ps_exchange_memory_floats(plan, limits)) &&
              ALLOCATE(ref, ref->tokens, max_rows) &&
              ALLOCATE(ref, ref->drawn, n_slots * PS_DRAWN_POSITIONS) &&
              ALLOCATE(ref, ref->candidates, limits->max_positions) &&
              ALLOCATE(ref, ref->row_choices, max_rows * ref->choice_size) &&
              ALLOCATE(ref, ref->slot_choices, n_slots * ref->choice_size) &&
              ALLOCATE(ref, ref->row_hidden, max_rows * kept_width) &&
              ALLOCATE(ref, ref->slot_hidden, n_slots * PS_KEPT_POSITIONS * kept_width) &&
              ALLOCATE(ref, ref->rows, max_rows) && ALLOCATE(ref, ref->output_rows, max_outputs) &&
              ALLOCATE(ref, ref->sampled, max_outputs);
    for (int32_t i = 0; ok && i < plan->n_weights; i++)
        ok = ALLOCATE(ref, ref->weights[i],
                      (size_t)plan->weights[i].rows * plan->weights[i].columns);
    for (int32_t i = 0; ok && i < plan->n_buffers; i++)
        ok = ALLOCATE(ref, ref->buffers[i], max_rows * plan->buffers[i].width);
    for (int32_t i = 0; ok && i < plan->n_ops; i++)
        ok = ALLOCATE(ref, ref->caches[i], cache_floats(&plan->ops[i], limits)) &&
             ALLOCATE(ref, ref->states[i], state_floats(&plan->ops[i], limits));
    return ok;
}

static ps_status load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error)
{
    ps_ref *ref = (ps_ref *)backend;
    PS_TRY(ps_exchange_check_rank(backend, plan, error));
    ref->plan = plan;
    ref->limits = *limits;
    if (!allocate(ref))
        return PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < plan->n_weights; i++)
        PS_TRY(ps_weight_read_floats(&plan->weights[i], 0, plan->weights[i].rows, ref->weights[i],
                                     error));
    return PS_OK;
}

static const char *draw_fault(const ps_span *span, int32_t vocab_size)
{
    const ps_sampling *sampling = &span->sampling;
    const ps_draw *draw = &span->draw;
    if (sampling->top_k < 0 || sampling->top_k >= vocab_size)
        return "its top_k is out of range";
    if (draw->n_top < 0 || draw->n_top > PS_MIN(PS_MAX_TOP_LOGPROBS, vocab_size))
        return "its n_top is out of range";
    if (draw->route == PS_ROUTE_REJECTION && !ps_sample_can_reject(sampling))
        return "its settings can't take the rejection route";
    if (span->n_outputs > 0 && span->first_position > 0 && !draw->history &&
        (ps_sample_has_penalties(sampling) || ps_sample_has_dry(sampling)))
        return "it needs a history";
    for (int32_t i = 0; draw->targets && i < span->n_outputs; i++)
        if (draw->targets[i] < -1 || draw->targets[i] >= vocab_size)
            return "a target is out of range";
    return NULL;
}

static bool uses_snapshot(const ps_span_state *state, int32_t snapshot)
{
    return (state->restores && state->restore_from == snapshot) ||
           (state->save_position && state->save_to == snapshot);
}

static const char *state_fault(const ps_ref *ref, const ps_span *span)
{
    const ps_span_state *state = &span->state;
    const int32_t n_snapshots = ref->limits.n_snapshots;
    if (state->n_tentative < 0 ||
        state->n_tentative > PS_MIN(PS_MAX_TENTATIVE_ROWS, span->n_rows) || state->n_accepted < 0 ||
        state->n_accepted > PS_MIN(PS_MAX_TENTATIVE_ROWS, span->first_position))
        return "its tentative or accepted rows are out of range";
    if (state->restores &&
        (state->restore_from < 0 || state->restore_from >= n_snapshots || state->n_accepted))
        return "it can't restore that snapshot";
    if (state->save_position &&
        (state->save_to < 0 || state->save_to >= n_snapshots ||
         state->save_position <= span->first_position ||
         state->save_position > span->first_position + span->n_rows - state->n_tentative))
        return "it can't save that snapshot";
    for (int32_t row = 0; row < ref->n_rows; row++) {
        const ps_span_state *other = &ref->rows[row].span->state;
        if ((state->save_position && uses_snapshot(other, state->save_to)) ||
            (other->save_position && uses_snapshot(state, other->save_to)))
            return "it shares a snapshot that is being saved";
    }
    return NULL;
}

static const char *mtp_fault(const ps_ref *ref, const ps_span *span)
{
    const ps_span_drafts *drafts = &span->drafts;
    if (span->first_position < 1)
        return "it starts before the MTP layer's first row";
    if (drafts->recalls_rows
            ? drafts->first_kept_row < 0 || drafts->first_kept_row + span->n_rows > ref->n_kept_rows
            : span->n_rows > PS_KEPT_POSITIONS)
        return "it recalls hidden states that aren't kept";
    const int32_t *choice = ps_ref_slot_choice(ref, span);
    if (ref->step->reuses_choices && (choice[0] == 0 || choice[choice[0]] >= span->first_position))
        return "its slot has no choice of earlier positions to reuse";
    return NULL;
}

static const char *page_fault(const ps_ref *ref, const ps_span *span)
{
    const ps_limits *limits = &ref->limits;
    const int32_t n_pages = PS_CEIL_DIV(span->first_position + span->n_rows, PS_PAGE_TOKENS);
    for (int32_t i = span->first_position / PS_PAGE_TOKENS; i < n_pages; i++)
        if (span->pages[i] < 0 || span->pages[i] >= limits->n_pages)
            return "a page is out of range";
    bool has_windows = false;
    const ps_part part = ps_plan_part(ref->plan, ref->step->drafts);
    for (const ps_op *op = part.begin; op < part.end; op++)
        has_windows |= ps_op_has_window_pages(op, limits);
    for (int32_t i = 0; has_windows && i < n_pages; i++)
        if (!span->window_pages || span->window_pages[i] < 0 ||
            span->window_pages[i] >= limits->n_window_pages)
            return "a window page is out of range";
    return NULL;
}

/* NULL when the span can follow the rows that the step has so far. */
static const char *span_fault(const ps_ref *ref, const ps_span *span)
{
    const ps_limits *limits = &ref->limits;
    const int32_t end = span->first_position + span->n_rows;
    if (span->slot < 0 || span->slot >= limits->max_sequences)
        return "its slot is out of range";
    if (span->n_rows < 1 || ref->n_rows + span->n_rows > limits->max_rows)
        return "it has no rows or too many";
    if (span->n_outputs < 0 || span->n_outputs > (ps_plan_pool(ref->plan) ? 1 : span->n_rows) ||
        ref->n_outputs + span->n_outputs > limits->max_outputs)
        return "it has too many outputs";
    if (span->first_position < 0 || end > PS_MIN(limits->max_positions, ref->plan->max_positions))
        return "its positions are out of range";
    if (span->kind == PS_ROWS_GENERATED && ref->n_rows + span->n_rows > limits->max_outputs)
        return "it has too many generated rows";
    for (int32_t row = 0; row < ref->n_rows; row++)
        if (ref->rows[row].span->slot == span->slot || ref->rows[row].span->kind > span->kind)
            return "it repeats a slot, or is generated and follows a prompt";
    for (int32_t i = 0; i < span->n_rows; i++)
        if (span->tokens[i] < PS_TOKEN_DRAWN || span->tokens[i] >= ref->plan->vocab_size)
            return "a token is out of range";
    if (span->first_position > 0 && ps_plan_needs_whole_prompts(ref->plan))
        return "it is not a whole prompt";
    const ps_span_drafts *drafts = &span->drafts;
    if (drafts->n_drafts < 0 || drafts->n_drafts > limits->max_drafts ||
        drafts->place != PS_PLACE_EXACT ||
        (drafts->n_drafts &&
         (span->n_rows != drafts->n_drafts + 1 || span->n_outputs != span->n_rows)))
        return "its drafts are out of range";
    const char *fault = ps_plan_row_lag(ref->plan, ref->step->drafts) ? mtp_fault(ref, span) : NULL;
    fault = fault ? fault : page_fault(ref, span);
    fault = fault ? fault : state_fault(ref, span);
    return fault ? fault : draw_fault(span, ref->plan->vocab_size);
}

static void add_span(ps_ref *ref, const ps_span *span)
{
    const int32_t lag = ps_plan_row_lag(ref->plan, ref->step->drafts);
    for (int32_t i = 0; i < span->n_rows; i++) {
        const int32_t position = span->first_position + i;
        ref->tokens[ref->n_rows] =
            ps_sample_token(span->tokens[i], position, ps_ref_drawn(ref, span));
        if (i >= span->n_rows - span->n_outputs)
            ref->output_rows[ref->n_outputs++] = ref->n_rows;
        ref->rows[ref->n_rows++] = (ps_ref_row){span, position - lag, i};
    }
}

static ps_status submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    ps_ref *ref = (ps_ref *)backend;
    if (ref->is_pending && !step->drafts)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the step before is not yet collected");
    ref->step = step;
    ref->n_rows = ref->n_outputs = 0;
    ref->least_margin = INFINITY;
    for (int32_t i = 0; i < step->n_spans; i++) {
        const char *fault = span_fault(ref, &step->spans[i]);
        if (fault)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "span %d of the step is invalid: %s", i,
                           fault);
        add_span(ref, &step->spans[i]);
    }
    for (const ps_op *op = ref->plan->ops; op < ref->plan->ops + ref->plan->n_ops; op++) {
        const unsigned stages = ps_step_stages(ref->plan, step, ref->n_outputs > 0, op, ~0u);
        if (stages)
            PS_TRY(ps_ref_run(ref, op, stages, error));
    }
    if (!step->drafts || ref->n_outputs > 0)
        ref->n_logits = ps_plan_pool(ref->plan) ? 0 : ref->n_outputs;
    if (!step->drafts) {
        ref->n_sampled = ref->n_outputs;
        ref->is_pending = true;
    }
    return PS_OK;
}

static ps_status collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    ps_ref *ref = (ps_ref *)backend;
    if (!ref->is_pending || ps_plan_pool(ref->plan))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "there is no step to collect");
    for (int32_t i = 0; i < ref->n_sampled; i++)
        sampled[i] = ref->sampled[i];
    ref->is_pending = false;
    return PS_OK;
}

static ps_status read_pooled(ps_backend *backend, float *rows, ps_error *error)
{
    ps_ref *ref = (ps_ref *)backend;
    if (!ref->is_pending || !ps_plan_pool(ref->plan))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "there is no pooled step to read");
    for (size_t i = 0; i < ref->n_sampled * ps_plan_result_width(ref->plan); i++)
        rows[i] = ref->results[i];
    ref->is_pending = false;
    return PS_OK;
}

static ps_status read_logits(ps_backend *backend, int32_t output, float *logits, ps_error *error)
{
    const ps_ref *ref = (ps_ref *)backend;
    if (output < 0 || output >= ref->n_logits)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the last step has no output %d", output);
    const size_t vocab_size = ref->plan->vocab_size;
    memcpy(logits, ref->results + output * vocab_size, vocab_size * sizeof *logits);
    return PS_OK;
}

static ps_status write_logits(ps_backend *backend, int32_t output, const float *logits,
                              ps_error *error)
{
    const ps_ref *ref = (ps_ref *)backend;
    if (output < 0 || output >= ref->limits.max_outputs || ps_plan_pool(ref->plan))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no step can have an output %d", output);
    const size_t vocab_size = ref->plan->vocab_size;
    memcpy(ref->results + output * vocab_size, logits, vocab_size * sizeof *logits);
    return PS_OK;
}

static ps_status read_expert_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    (void)error;
    const ps_ref *ref = (ps_ref *)backend;
    memcpy(counts, ref->expert_counts, ps_plan_routed_experts(ref->plan) * sizeof *counts);
    return PS_OK;
}

/* One thread's reading speed, from the C library's search for a byte that isn't there. */
static ps_status measure_bandwidth(ps_backend *backend, double *bytes_per_second, ps_error *error)
{
    enum { LEAST_BYTES = 1 << 20, MOST_BYTES = 256 << 20, REPEATS = 3 };
    const size_t room = ps_backend_bandwidth_room(backend);
    const size_t size = PS_MAX(PS_MIN(room, MOST_BYTES), LEAST_BYTES);
    char *bytes = malloc(size);
    if (!bytes)
        return PS_FAIL_MEMORY(error);
    memset(bytes, REPEATS, size);
    *bytes_per_second = 0;
    for (int absent = 0; absent < REPEATS; absent++) {
        const double start = ps_system_seconds();
        const char *found = memchr(bytes, absent, size);
        const double rate =
            (found ? (double)(found - bytes) : (double)size) / (ps_system_seconds() - start);
        *bytes_per_second = PS_MAX(*bytes_per_second, rate);
    }
    free(bytes);
    return PS_OK;
}

ps_status ps_ref_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    static const ps_backend_ops ops = {
        .destroy = destroy,
        .free_bytes = free_bytes,
        .footprint = footprint,
        .load = load,
        .submit = submit,
        .collect = collect,
        .read_logits = read_logits,
        .write_logits = write_logits,
        .read_pooled = read_pooled,
        .measure_bandwidth = measure_bandwidth,
        .read_expert_counts = read_expert_counts,
    };
    (void)settings;
    ps_ref *ref = calloc(1, sizeof *ref);
    *backend = (ps_backend *)ref;
    if (!ref)
        return PS_FAIL_MEMORY(error);
    ref->base = (ps_backend){&ops, "ref (scalar float32, 1 thread)", .steps_in_flight = 1,
                             .step_rows = 64, .kinds_agree = true};
    ps_backend_identify_host(&ref->base, "ref", "scalar");
    return PS_OK;
}
