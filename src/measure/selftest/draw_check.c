/* Driving a back end's sampler alone, on logits that no small model gives. */
#include <math.h>
#include <string.h>

#include "backends/sampler.h"
#include "backends/sampling.h"
#include "engine/request.h"
#include "measure/selftest/conformance.h"
#include "measure/selftest/draws.h"

typedef struct {
    ps_draw_check check;
    ps_error *error;
    ps_test_plan opened;
    ps_backend *backend;
    ps_arena memory;
    ps_draw_source source;
    ps_request_id n_requests;
    int64_t rounds, host_rounds; /* in all steps */
    int32_t *pages;              /* all page 0, since no layer runs */
    float *row;
    void *scratch;

    /* The step. Each array is [max_batch]. */
    int32_t n_spans, n_outputs;
    ps_span *spans;
    const float **logits;
    ps_sampled *found;
} session;

static ps_status open_session(session *run)
{
    const ps_draw_check *check = &run->check;
    const int32_t batch = check->max_batch, max_positions = check->max_history + PS_CASE_MAX_ROWS;
    const ps_limits limits = {batch * PS_CASE_MAX_ROWS, batch, batch, max_positions, .n_pages = 1};
    const ps_test_model model = {
        "draws", .format = {0, 0, .type = PS_F16}, "llama", 16, 16, check->vocab_size, 1, 1,
        16,      ", \"tie_word_embeddings\": true"};
    run->source = (ps_draw_source){
        .state = check->seed, .vocab_size = check->vocab_size, .max_history = check->max_history};
    ps_arena *memory = &run->memory;
    run->pages =
        ps_arena_alloc(memory, PS_CEIL_DIV(max_positions, PS_PAGE_TOKENS), sizeof *run->pages);
    run->row = ps_arena_alloc(memory, check->vocab_size, sizeof *run->row);
    run->scratch = ps_arena_alloc(memory, 1, ps_sample_scratch_bytes(check->vocab_size));
    run->spans = ps_arena_alloc(memory, batch, sizeof *run->spans);
    run->logits = ps_arena_alloc(memory, batch, sizeof *run->logits);
    run->found = ps_arena_alloc(memory, batch, sizeof *run->found);
    if (!run->pages || !run->row || !run->scratch || !run->spans || !run->logits || !run->found)
        return PS_FAIL_MEMORY(run->error);
    PS_TRY(ps_test_plan_open(&model, &run->opened, run->error));
    PS_TRY(check->open(check->settings, &run->backend, run->error));
    return run->backend->ops->load(run->backend, &run->opened.plan, &limits, run->error);
}

static ps_status with_session(ps_draw_check check, ps_status (*body)(session *run), ps_error *error)
{
    session run = {.check = check, .error = error};
    ps_status status = open_session(&run);
    if (status == PS_OK)
        status = body(&run);
    ps_backend_destroy(run.backend);
    ps_test_plan_close(&run.opened);
    ps_arena_free(&run.source.memory);
    ps_arena_free(&run.memory);
    return status;
}

/* ---- Comparing with the host ---- */

static ps_status compare_token(const char *what, ps_token_logprob found, ps_token_logprob expected,
                               ps_error *error)
{
    const bool is_near = isinf(expected.logprob) ? found.logprob == expected.logprob
                                                 : fabsf(found.logprob - expected.logprob) <=
                                                       1e-4f - 1e-6f * expected.logprob;
    if (found.token == expected.token && (is_near || expected.token < 0))
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_DEVICE, "%s %d (logprob %g) in place of %d (%g)", what,
                   found.token, found.logprob, expected.token, expected.logprob);
}

static ps_status compare_results(const ps_draw *draw, const ps_sampled *found,
                                 const ps_sampled *expected, ps_error *error)
{
    PS_TRY(compare_token("sampled", (ps_token_logprob){found->token, found->logprob},
                         (ps_token_logprob){expected->token, expected->logprob}, error));
    if (expected->token < 0)
        return PS_OK;
    for (int32_t i = 0; i < draw->n_top; i++)
        PS_TRY(compare_token("listed", found->top[i], expected->top[i], error));
    if (found->rounds < 0 || found->rounds > (draw->route == PS_ROUTE_SELECT ? 0 : PS_MAX_ROUNDS))
        return PS_FAIL(error, PS_ERROR_DEVICE, "took %d rounds", found->rounds);
    return PS_OK;
}

ps_status ps_draw_compare(const ps_span *span, const ps_sampled *found, const ps_sampled *expected,
                          ps_error *error)
{
    const ps_sampling *s = &span->sampling;
    const ps_draw *draw = &span->draw;
    if (compare_results(draw, found, expected, error) == PS_OK)
        return PS_OK;
    return ps_error_prefix(
        error, "%s%s%s%s%s%s, sigma %g, top-k %d, typical %g, top-p %g, min-p %g, temperature %g%s",
        draw->route == PS_ROUTE_SELECT ? "select" : "rejection", draw->bias ? ", bias" : "",
        ps_sample_has_penalties(s) ? ", penalties" : "", ps_sample_has_dry(s) ? ", DRY" : "",
        draw->mask ? ", mask" : "", ps_sample_has_xtc(s) ? ", XTC" : "", s->top_n_sigma, s->top_k,
        s->typical_p, s->top_p, s->min_p, s->temperature, s->temperature_first ? " first" : "");
}

static ps_status check_output(session *run, const ps_span *span, int32_t in_span, int32_t output)
{
    const int32_t size = run->check.vocab_size;
    ps_sampled expected;
    ps_sample_output(run->logits[output], size, span, in_span, NULL, run->scratch, &expected);
    PS_TRY(ps_draw_compare(span, &run->found[output], &expected, run->error));
    run->rounds += run->found[output].rounds;
    run->host_rounds += expected.rounds;
    PS_TRY(run->backend->ops->read_logits(run->backend, output, run->row, run->error));
    if (memcmp((const void *)run->row, (const void *)run->logits[output], size * sizeof(float)) !=
        0)
        return PS_FAIL(run->error, PS_ERROR_DEVICE, "sampling changed the logits");
    return PS_OK;
}

/* ---- Steps ---- */

static void clear_step(session *run)
{
    run->n_spans = run->n_outputs = 0;
    ps_arena_free(&run->source.memory);
}

/* A new request takes the next slot in turn. */
static ps_status add_case(session *run, const ps_draw_case *added)
{
    ps_span *span = &run->spans[run->n_spans++];
    *span = added->span;
    span->draw.request = ++run->n_requests;
    span->slot = (int32_t)(run->n_requests % run->check.max_batch);
    span->pages = run->pages;
    for (int32_t i = 0; i < span->n_outputs; i++) {
        const float *logits = added->logits + (size_t)i * run->check.vocab_size;
        run->logits[run->n_outputs] = logits;
        PS_TRY(run->backend->ops->write_logits(run->backend, run->n_outputs++, logits, run->error));
    }
    return PS_OK;
}

static ps_status run_step(session *run)
{
    const ps_step step = {run->spans, run->n_spans, .sample_only = true};
    PS_TRY(run->backend->ops->submit(run->backend, &step, run->error));
    PS_TRY(run->backend->ops->collect(run->backend, run->found, run->error));
    int32_t output = 0;
    for (const ps_span *span = run->spans; span < run->spans + run->n_spans; span++)
        for (int32_t i = 0; i < span->n_outputs; i++, output++)
            if (check_output(run, span, i, output) != PS_OK)
                return ps_error_prefix(run->error, "vocabulary %d, case %d, output %d of %d",
                                       run->check.vocab_size, (int)span->draw.request, output,
                                       run->n_outputs);
    return PS_OK;
}

/* Span i takes the rejection route if it can and bit i % 32 is set. */
static void set_routes(session *run, uint32_t rejecting)
{
    for (int32_t i = 0; i < run->n_spans; i++) {
        const bool rejects =
            rejecting >> i % 32 & 1 && ps_sample_can_reject(&run->spans[i].sampling);
        run->spans[i].draw.route = rejects ? PS_ROUTE_REJECTION : PS_ROUTE_SELECT;
    }
}

/* A back end may leave out what no row of a step needs, so some steps have few features. */
static ps_status gather_step(session *run, int32_t n_outputs)
{
    enum {
        CUTS = PS_CASE_TOP_K | PS_CASE_TOP_P | PS_CASE_MIN_P,
        HISTORY = PS_CASE_PENALTIES | PS_CASE_DRY
    };
    static const uint32_t features[] = {PS_CASE_ALL,
                                        PS_CASE_ALL,
                                        PS_CASE_ALL & ~(PS_CASE_TYPICAL | PS_CASE_XTC),
                                        CUTS,
                                        CUTS | PS_CASE_SIGMA | PS_CASE_TYPICAL | PS_CASE_XTC,
                                        HISTORY};
    ps_draw_source *source = &run->source;
    clear_step(run);
    source->features = features[ps_draw_source_below(source, PS_COUNT(features))];
    ps_row_kind kind = PS_ROWS_GENERATED;
    while (run->n_outputs < n_outputs) {
        ps_draw_case made;
        source->max_outputs = n_outputs - run->n_outputs;
        PS_TRY(ps_draw_source_next(source, &made, run->error));
        if (made.span.n_rows > made.span.n_outputs)
            kind = PS_ROWS_PROMPT;
        made.span.kind = kind;
        PS_TRY(add_case(run, &made));
    }
    return PS_OK;
}

static ps_status run_cases(session *run)
{
    for (int32_t left = run->check.n_rows; left > 0; left -= run->n_outputs) {
        const int32_t batch = 1 + ps_draw_source_below(&run->source, run->check.max_batch);
        PS_TRY(gather_step(run, PS_MIN(batch, left)));
        const uint32_t rejecting = ps_draw_source_below(&run->source, 2) ? 0 : 0x55555555u;
        set_routes(run, rejecting);
        PS_TRY(run_step(run));
        set_routes(run, ~rejecting);
        PS_TRY(run_step(run));
    }
    if (run->host_rounds > 0 && run->rounds == 0)
        return PS_FAIL(run->error, PS_ERROR_DEVICE, "no draw took the rejection route");
    return PS_OK;
}

ps_status ps_draw_check_cases(const ps_draw_check *check, ps_error *error)
{
    return with_session(*check, run_cases, error);
}

/* ---- A top-k that can't bind ---- */

enum { SMALL_VOCAB = 64, N_FILTERS = 4 };
static const int32_t LARGE_TOP_KS[] = {0, SMALL_VOCAB, SMALL_VOCAB + 1, 1000000, INT32_MAX};

static ps_status add_large_top_ks(session *run, const float *logits, int32_t filters)
{
    static const int32_t prompt[] = {0};
    ps_sampling sampling = ps_sampling_neutral();
    sampling.seed = ps_draw_source_below(&run->source, INT32_MAX);
    sampling.top_p = filters & 1 ? 0.9f : 1;
    sampling.xtc_probability = filters & 2 ? 1 : 0;
    sampling.xtc_threshold = 0.03f;
    for (size_t i = 0; i < PS_COUNT(LARGE_TOP_KS); i++) {
        ps_request request = {
            .prompt = prompt, .n_prompt = 1, .max_tokens = 1, .sampling = sampling};
        request.sampling.top_k = LARGE_TOP_KS[i];
        PS_TRY(ps_request_normalise(&request, SMALL_VOCAB, PS_CASE_MAX_ROWS, run->error));
        const ps_span span = {
            .n_rows = 1, .n_outputs = 1, .tokens = prompt, .sampling = request.sampling};
        PS_TRY(add_case(run, &(ps_draw_case){span, logits}));
    }
    return PS_OK;
}

static ps_status compare_with_top_k_off(session *run)
{
    for (int32_t output = 0; output < run->n_outputs; output++) {
        const int32_t i = output % (int32_t)PS_COUNT(LARGE_TOP_KS);
        if (ps_draw_compare(&run->spans[output], &run->found[output], &run->found[output - i],
                            run->error) != PS_OK)
            return ps_error_prefix(run->error, "top_k %d against 0", LARGE_TOP_KS[i]);
    }
    return PS_OK;
}

static ps_status run_large_top_ks(session *run)
{
    for (int32_t i = 0; i < run->check.n_rows; i++) {
        float logits[SMALL_VOCAB];
        for (int32_t token = 0; token < SMALL_VOCAB; token++)
            logits[token] = (float)ps_draw_source_below(&run->source, 300) / 100;
        clear_step(run);
        for (int32_t filters = 0; filters < N_FILTERS; filters++)
            PS_TRY(add_large_top_ks(run, logits, filters));
        for (int rejects = 0; rejects < 2; rejects++) {
            set_routes(run, rejects ? ~0u : 0);
            PS_TRY(run_step(run));
            PS_TRY(compare_with_top_k_off(run));
        }
    }
    return PS_OK;
}

ps_status ps_draw_check_large_top_k(const ps_draw_check *check, ps_error *error)
{
    ps_draw_check small = *check;
    small.vocab_size = SMALL_VOCAB;
    small.max_batch = N_FILTERS * PS_COUNT(LARGE_TOP_KS);
    return with_session(small, run_large_top_ks, error);
}
