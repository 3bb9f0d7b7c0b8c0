#include "measure/selftest/session.h"

#include <math.h>
#include <string.h>

#include "backends/sampler.h"
#include "backends/sampling.h"
#include "measure/selftest/draws.h"

int32_t ps_session_random(session *run, int32_t limit)
{
    return (int32_t)(ps_sample_mix(++run->counter) % (uint64_t)limit);
}

void ps_session_depend_on_history(ps_sampling *sampling)
{
    sampling->repeat_last_n = -1;
    sampling->presence_penalty = -100;
    sampling->frequency_penalty = 8;
    sampling->dry_multiplier = 2;
    sampling->dry_allowed_length = 1;
}

static ps_sampling next_sampling(session *run)
{
    static const float temperatures[] = {0, 1e-30f, 0.8f, 1, 2, 5}, top_ps[] = {1, 0.95f, 0.5f};
    ps_sampling sampling = ps_sampling_neutral();
    sampling.temperature = temperatures[ps_session_random(run, PS_COUNT(temperatures))];
    sampling.top_p = top_ps[ps_session_random(run, PS_COUNT(top_ps))];
    sampling.top_k = 5 * ps_session_random(run, 4);
    sampling.min_p = 0.1f * (float)ps_session_random(run, 2);
    sampling.seed = ps_sample_mix(run->counter);
    if (ps_session_random(run, 3) == 0) {
        ps_session_depend_on_history(&sampling);
        sampling.repeat_last_n = ps_session_random(run, 2) ? -1 : 4;
    }
    return sampling;
}

/* ---- Checking a step's outputs ---- */

float ps_conformance_error(const float *found, const float *expected, int32_t size)
{
    double squares = 0, worst = 0;
    for (int32_t i = 0; i < size; i++) {
        if (!isfinite(found[i]) || !isfinite(expected[i]))
            return INFINITY;
        squares += (double)expected[i] * expected[i];
        worst = fmax(worst, fabsf(found[i] - expected[i]));
    }
    return (float)(worst / sqrt(squares / size));
}

static ps_status check_result(session *run, float *stored)
{
    const size_t width = ps_plan_result_width(run->plan), size = width * sizeof(float);
    const float distance = ps_conformance_error(run->row, stored, (int32_t)width);
    if (run->check == COMPARE) {
        run->worst_error = fmaxf(run->worst_error, distance);
        if (!(distance <= run->suite->tolerance))
            return PS_FAIL(run->error, PS_ERROR_DEVICE, "a result is %g from ref's, above %g",
                           distance, run->suite->tolerance);
    }
    if (run->check == EQUAL && memcmp((const void *)run->row, (const void *)stored, size) != 0)
        return PS_FAIL(run->error, PS_ERROR_DEVICE,
                       "the results differ from those of the sequence alone, by %g", distance);
    memcpy(stored, run->row, size);
    return PS_OK;
}

ps_status ps_session_check_draw(session *run, const ps_span *span, int32_t output,
                                const ps_sampled *found)
{
    ps_sampled expected;
    ps_sample_output(run->row, run->plan->vocab_size, span, output, NULL, run->scratch, &expected);
    return ps_draw_compare(span, found, &expected, run->error);
}

static ps_status check_output(session *run, const ps_span *span, int32_t position, int32_t output)
{
    const sequence *at = &run->slots[span->slot];
    const size_t width = ps_plan_result_width(run->plan);
    if (run->pooled)
        memcpy(run->row, run->pooled + output * width, width * sizeof *run->row);
    else
        PS_TRY(run->backend->ops->read_logits(run->backend, output, run->row, run->error));
    if (position < at->first_wrong)
        PS_TRY(check_result(run, at->source->results + position * width));
    const int32_t first_output = span->first_position + span->n_rows - span->n_outputs;
    return run->pooled
               ? PS_OK
               : ps_session_check_draw(run, span, position - first_output, &run->sampled[output]);
}

static ps_status run_step(session *run)
{
    ps_backend *backend = run->backend;
    PS_TRY(backend->ops->submit(backend, &(ps_step){.spans = run->spans, .n_spans = run->n_spans},
                                run->error));
    PS_TRY(run->pooled ? backend->ops->read_pooled(backend, run->pooled, run->error)
                       : backend->ops->collect(backend, run->sampled, run->error));
    int32_t output = 0;
    for (const ps_span *span = run->spans; span < run->spans + run->n_spans; span++) {
        const int32_t end = span->first_position + span->n_rows;
        for (int32_t position = end - span->n_outputs; position < end; position++, output++) {
            if (check_output(run, span, position, output) != PS_OK)
                return ps_error_prefix(
                    run->error,
                    "%s row at position %d of slot %d, in a step of %d rows in %d spans",
                    span->kind == PS_ROWS_PROMPT ? "prompt" : "generated", position, span->slot,
                    run->n_rows, run->n_spans);
        }
    }
    return PS_OK;
}

/* ---- Gathering steps ---- */

void ps_session_flush(session *run)
{
    if (!ps_session_failed(run) && run->n_spans > 0 && run_step(run) != PS_OK)
        ps_error_prefix(run->error, "%s", run->stage);
    run->n_spans = run->n_rows = 0;
}

static void shuffle(session *run, int32_t *pages, int32_t count)
{
    for (int32_t i = count - 1; i > 0; i--) {
        const int32_t other = ps_session_random(run, i + 1), page = pages[i];
        pages[i] = pages[other];
        pages[other] = page;
    }
}

void ps_session_begin(session *run, const char *stage)
{
    run->stage = stage;
    run->n_pages_taken = 0;
    shuffle(run, run->pool, run->limits.n_pages);
    for (int32_t i = 0; i < run->limits.n_window_pages; i++)
        run->window_page[i] = i;
    shuffle(run, run->window_page, run->limits.n_window_pages);
}

void ps_session_start(session *run, int32_t slot, const text *source)
{
    run->slots[slot] = (sequence){.source = source,
                                  .pages = run->pool + run->n_pages_taken,
                                  .request = ++run->n_requests,
                                  .draft = run->slots[slot].draft};
    run->n_pages_taken += PS_CEIL_DIV(source->size, PS_PAGE_TOKENS);
}

void ps_session_resume(session *run, int32_t to, int32_t from, int32_t position, int32_t snapshot)
{
    run->slots[to] = (sequence){run->slots[from].source,
                                position,
                                run->slots[from].pages,
                                ++run->n_requests,
                                .next = {.restores = true, .restore_from = snapshot},
                                .draft = run->slots[to].draft};
}

/* Before the windows of the span's rows, each step names other pages. */
static const int32_t *list_window_pages(session *run, const ps_span *span)
{
    int32_t *table = run->window_tables +
                     (span - run->spans) * PS_CEIL_DIV(run->limits.max_positions, PS_PAGE_TOKENS);
    const int32_t first = PS_MAX(span->first_position - run->window + 1, 0) / PS_PAGE_TOKENS;
    for (int32_t i = 0; i * PS_PAGE_TOKENS < span->first_position + span->n_rows; i++)
        table[i] = i < first ? ps_session_random(run, run->limits.n_window_pages)
                             : run->window_page[span->pages[i]];
    return table;
}

ps_span *ps_session_add(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs)
{
    if (run->n_rows + n_rows > run->limits.max_rows)
        ps_session_flush(run);
    sequence *at = &run->slots[slot];
    ps_span *span = &run->spans[run->n_spans++];
    *span = (ps_span){
        .slot = slot,
        .kind = at->position < at->source->n_prompt ? PS_ROWS_PROMPT : PS_ROWS_GENERATED,
        .first_position = at->position,
        .n_rows = n_rows,
        .n_outputs = n_outputs,
        .tokens = at->source->tokens + at->position,
        .pages = at->pages,
        .sampling = next_sampling(run),
        .draw = {.request = at->request, .history = at->source->tokens},
        .state = at->next,
        .second_segment = at->source->second_segment,
    };
    if (run->limits.n_window_pages > 0)
        span->window_pages = list_window_pages(run, span);
    at->next = (ps_span_state){0};
    at->first_wrong = INT32_MAX;
    if (ps_sample_can_reject(&span->sampling) && ps_session_random(run, 2))
        span->draw.route = PS_ROUTE_REJECTION;
    at->position += n_rows;
    run->n_rows += n_rows;
    return span;
}

void ps_session_step(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs)
{
    ps_session_add(run, slot, n_rows, n_outputs);
    ps_session_flush(run);
}
