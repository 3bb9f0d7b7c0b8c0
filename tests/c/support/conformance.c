#include "conformance.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backends/sampler.h"
#include "backends/sampling.h"
#include "draws.h"

enum { N_TEXTS = 3, SHORT_PROMPT = 5, MIN_SLOTS = 4, CHAINED_STEPS = 4 };

/* Fixed tokens: a prompt, then rows that are fed as generated ones. */
typedef struct {
    int32_t n_prompt, size;
    int32_t *tokens; /* [size] */
    float *logits;   /* [size, vocab_size]: ref's at first, then those of the back end alone */
} text;

/* A slot on its way through a text. */
typedef struct {
    const text *source;
    int32_t position;
    int32_t *pages;
    ps_request_id request;
} sequence;

typedef enum {
    RECORD,  /* stores a row's logits */
    COMPARE, /* checks them against the stored ones within the tolerance, then stores them */
    EQUAL,   /* checks that they have the stored bits */
} row_check;

/* Errors are sticky: after the first, nothing more is run. */
typedef struct {
    const ps_conformance *suite;
    const ps_plan *plan;
    ps_error *error;
    ps_arena memory;
    ps_limits limits;
    ps_backend *backend;
    const char *stage;
    row_check check;
    float worst_error;
    uint64_t counter; /* of random numbers */

    text texts[N_TEXTS];
    sequence *slots;
    int32_t *pool; /* every page once; slots take them in turn */
    int32_t n_pages_taken;
    ps_request_id n_requests;

    ps_span *spans; /* the step being gathered */
    int32_t n_spans, n_rows;
    ps_sampled *sampled;
    float *row;
    void *scratch;
} session;

static bool failed(const session *run)
{
    return run->error->code != PS_OK;
}

static int32_t random_below(session *run, int32_t limit)
{
    return (int32_t)(ps_sample_mix(++run->counter) % (uint64_t)limit);
}

/* The tokens of the history win, the rarest first, so that any fault in it shows. */
static void depend_on_history(ps_sampling *sampling)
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
    sampling.temperature = temperatures[random_below(run, PS_COUNT(temperatures))];
    sampling.top_p = top_ps[random_below(run, PS_COUNT(top_ps))];
    sampling.top_k = 5 * random_below(run, 4);
    sampling.min_p = 0.1f * (float)random_below(run, 2);
    sampling.seed = ps_sample_mix(run->counter);
    if (random_below(run, 3) == 0) {
        depend_on_history(&sampling);
        sampling.repeat_last_n = random_below(run, 2) ? -1 : 4;
    }
    return sampling;
}

/* ---- Checking a step's outputs ---- */

static float relative_error(const float *found, const float *expected, int32_t size)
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

static ps_status check_logits(session *run, float *stored)
{
    const size_t size = run->plan->vocab_size * sizeof(float);
    const float distance = relative_error(run->row, stored, run->plan->vocab_size);
    if (run->check == COMPARE) {
        if (!(distance <= run->suite->tolerance))
            return PS_FAIL(run->error, PS_ERROR_DEVICE, "a logit is %g from ref's, above %g",
                           distance, run->suite->tolerance);
        run->worst_error = fmaxf(run->worst_error, distance);
    }
    if (run->check == EQUAL && memcmp((const void *)run->row, (const void *)stored, size) != 0)
        return PS_FAIL(run->error, PS_ERROR_DEVICE,
                       "the logits differ from those of the sequence alone, by %g", distance);
    memcpy(stored, run->row, size);
    return PS_OK;
}

/* Of the logits last read. */
static ps_status check_draw(session *run, const ps_span *span, int32_t output,
                            const ps_sampled *found)
{
    ps_sampled expected;
    ps_sample_output(run->row, run->plan->vocab_size, span, output, span->tokens, run->scratch,
                     &expected);
    return ps_draw_compare(span, found, &expected, run->error);
}

static ps_status run_step(session *run)
{
    ps_backend *backend = run->backend;
    PS_TRY(backend->ops->submit(backend, &(ps_step){.spans = run->spans, .n_spans = run->n_spans},
                                run->error));
    PS_TRY(backend->ops->collect(backend, run->sampled, run->error));
    int32_t output = 0;
    for (const ps_span *span = run->spans; span < run->spans + run->n_spans; span++) {
        const int32_t end = span->first_position + span->n_rows;
        for (int32_t position = end - span->n_outputs; position < end; position++, output++) {
            float *stored =
                run->slots[span->slot].source->logits + (size_t)position * run->plan->vocab_size;
            PS_TRY(backend->ops->read_logits(backend, output, run->row, run->error));
            if (check_logits(run, stored) != PS_OK ||
                check_draw(run, span, position - (end - span->n_outputs), &run->sampled[output]) !=
                    PS_OK)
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

static void flush(session *run)
{
    if (!failed(run) && run->n_spans > 0 && run_step(run) != PS_OK)
        ps_error_prefix(run->error, "%s", run->stage);
    run->n_spans = run->n_rows = 0;
}

/* Frees every page and shuffles them, so that a stage finds other rows' data in its pages. */
static void begin_stage(session *run, const char *stage)
{
    run->stage = stage;
    run->n_pages_taken = 0;
    for (int32_t i = run->limits.n_pages - 1; i > 0; i--) {
        const int32_t other = random_below(run, i + 1), page = run->pool[i];
        run->pool[i] = run->pool[other];
        run->pool[other] = page;
    }
}

static void start(session *run, int32_t slot, const text *source)
{
    run->slots[slot] = (sequence){source, 0, run->pool + run->n_pages_taken, ++run->n_requests};
    run->n_pages_taken += PS_CEIL_DIV(source->size, PS_PAGE_TOKENS);
}

/* Adds the slot's next rows to the step, after running the step if they don't fit. */
static ps_span *add(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs)
{
    if (run->n_rows + n_rows > run->limits.max_rows)
        flush(run);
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
    };
    if (ps_sample_can_reject(&span->sampling) && random_below(run, 2))
        span->draw.route = PS_ROUTE_REJECTION;
    at->position += n_rows;
    run->n_rows += n_rows;
    return span;
}

static void step(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs)
{
    add(run, slot, n_rows, n_outputs);
    flush(run);
}

/* ---- The stages ---- */

static void run_alone(session *run, const char *stage, row_check check)
{
    run->stage = stage;
    run->check = check;
    run->n_pages_taken = 0;
    for (const text *source = run->texts; source < run->texts + N_TEXTS; source++) {
        start(run, 0, source);
        step(run, 0, source->n_prompt, source->n_prompt);
        while (run->slots[0].position < source->size)
            step(run, 0, 1, 1);
    }
}

static void run_cut(session *run, int32_t chunk)
{
    begin_stage(run, "with the prompt cut");
    const text *source = &run->texts[0];
    start(run, 1, source);
    for (int32_t done = 0; done < source->n_prompt; done += chunk) {
        const int32_t n_rows = PS_MIN(chunk, source->n_prompt - done);
        step(run, 1, n_rows, done + n_rows == source->n_prompt ? n_rows : done / chunk % 2);
    }
    step(run, 1, 1, 1);
}

/* Two prompts, cut unevenly, beside spans of several generated rows and of one. */
static void run_mixed(session *run)
{
    begin_stage(run, "in mixed steps");
    const text *longest = &run->texts[0];
    const int32_t head = longest->n_prompt / 3 + 1, n_generated = longest->size - longest->n_prompt;
    for (int32_t slot = 0; slot < MIN_SLOTS; slot++)
        start(run, slot, &run->texts[slot == 2 ? 0 : 1 + slot % 2]);
    add(run, 3, run->slots[3].source->n_prompt, 1);
    add(run, 0, run->slots[0].source->n_prompt, 0);
    flush(run);
    add(run, 0, 3, 2);
    add(run, 3, 1, 1);
    add(run, 2, head, 0);
    add(run, 1, run->slots[1].source->n_prompt, 1);
    flush(run);
    add(run, 1, 2, 0);
    add(run, 0, 1, 1);
    add(run, 2, longest->n_prompt - head, 1);
    flush(run);
    add(run, 3, 2, 2);
    add(run, 2, n_generated, n_generated);
    add(run, 1, 1, 1);
    flush(run);
}

/* Slots join as the batches grow, so those of one step are at different positions. */
static void run_batches(session *run)
{
    begin_stage(run, "in a batch");
    int32_t n_started = 0;
    for (int32_t i = 0; i < run->suite->batch_sizes.count; i++) {
        const int32_t size = run->suite->batch_sizes.values[i];
        for (; n_started < size; n_started++) {
            const text *source = &run->texts[n_started ? 1 + random_below(run, 2) : 0];
            start(run, n_started, source);
            add(run, n_started, source->n_prompt, n_started % 2);
        }
        flush(run);
        for (int32_t j = 0; j < size; j++)
            add(run, (j + size / 2) % size, 1, 1);
        flush(run);
    }
}

/* As after a hit in the prefix cache, a request starts mid-sequence on pages that another filled.
 * Its slot last held a third request, with a longer history. */
static void run_resumed(session *run)
{
    begin_stage(run, "starting mid-sequence in a used slot");
    const text *source = &run->texts[0], *other = &run->texts[2];
    const int32_t head = PS_MIN(source->n_prompt, other->n_prompt) - 1;
    start(run, 3, other);
    start(run, 0, source);
    depend_on_history(&add(run, 3, other->n_prompt, 1)->sampling);
    add(run, 0, head, 0);
    flush(run);
    run->slots[3] = run->slots[0];
    run->slots[3].request = ++run->n_requests;
    const int32_t n_rows = PS_MIN(source->n_prompt - head, 6);
    depend_on_history(&add(run, 3, n_rows, n_rows)->sampling);
    flush(run);
}

static void run_as_one_prompt(session *run)
{
    begin_stage(run, "with generated rows fed as prompt rows");
    start(run, 2, &run->texts[0]);
    step(run, 2, run->texts[0].size, run->texts[0].size);
}

/* Two slots generate, changing places in each step. */
typedef struct {
    int32_t tokens[2][SHORT_PROMPT + CHAINED_STEPS]; /* of slots 1 and 2, once collected */
    ps_sampled results[CHAINED_STEPS][2];
    int32_t n_collected;
} generation;

static int32_t generating_slot(int32_t step, int32_t output)
{
    return 1 + (step + output) % 2;
}

static ps_status submit_generated(session *run, generation *made, int32_t step, bool through_host)
{
    static const int32_t last_sampled = PS_TOKEN_LAST_SAMPLED;
    for (int32_t output = 0; output < 2; output++) {
        const int32_t slot = generating_slot(step, output);
        ps_span *span = add(run, slot, step ? 1 : run->slots[slot].source->n_prompt, 1);
        span->sampling = ps_sampling_neutral();
        span->sampling.seed = slot;
        depend_on_history(&span->sampling);
        span->draw.route = slot == 1 ? PS_ROUTE_SELECT : PS_ROUTE_REJECTION;
        span->draw.history = made->tokens[slot - 1];
        span->tokens =
            step && !through_host ? &last_sampled : span->draw.history + span->first_position;
    }
    run->n_spans = run->n_rows = 0;
    return run->backend->ops->submit(run->backend, &(ps_step){.spans = run->spans, .n_spans = 2},
                                     run->error);
}

static ps_status collect_generated(session *run, generation *made, bool through_host)
{
    const int32_t step = made->n_collected++;
    PS_TRY(run->backend->ops->collect(run->backend, made->results[step], run->error));
    for (int32_t output = 0; output < 2; output++) {
        const int32_t slot = generating_slot(step, output);
        const ps_sampled *found = &made->results[step][output];
        made->tokens[slot - 1][run->slots[slot].source->n_prompt + step] = PS_MAX(found->token, 0);
        if (!through_host)
            continue;
        PS_TRY(run->backend->ops->read_logits(run->backend, output, run->row, run->error));
        if (check_draw(run, &run->spans[output], 0, found) != PS_OK)
            return ps_error_prefix(run->error, "generating, in step %d", step);
    }
    return PS_OK;
}

/* Tokens go through the host or stay behind. */
static ps_status generate(session *run, bool through_host, generation *made)
{
    const int32_t in_flight = through_host ? 1 : run->backend->steps_in_flight;
    begin_stage(run, "generating");
    for (int32_t slot = 1; slot <= 2; slot++) {
        const text *source = &run->texts[slot];
        start(run, slot, source);
        memcpy(made->tokens[slot - 1], source->tokens, source->n_prompt * sizeof(int32_t));
    }
    for (int32_t i = 0; i < CHAINED_STEPS; i++) {
        PS_TRY(submit_generated(run, made, i, through_host));
        while (made->n_collected <= (i == CHAINED_STEPS - 1 ? i : i + 1 - in_flight))
            PS_TRY(collect_generated(run, made, through_host));
    }
    return PS_OK;
}

static ps_status check_last_sampled(session *run)
{
    generation chained = {0}, plain = {0};
    PS_TRY(generate(run, false, &chained)); /* first, or the right tokens would be in the slots */
    PS_TRY(generate(run, true, &plain));
    ps_sampled(*found)[2] = chained.results, (*expected)[2] = plain.results;
    for (int32_t i = 0; i < CHAINED_STEPS; i++)
        for (int32_t j = 0; j < 2; j++)
            if (found[i][j].token != expected[i][j].token ||
                found[i][j].logprob != expected[i][j].logprob)
                return PS_FAIL(run->error, PS_ERROR_DEVICE,
                               "with PS_TOKEN_LAST_SAMPLED, step %d gives %d (%g), not %d (%g)", i,
                               found[i][j].token, found[i][j].logprob, expected[i][j].token,
                               expected[i][j].logprob);
    return PS_OK;
}

/* ---- Setting up ---- */

static void *allocate(session *run, size_t count, size_t item_size)
{
    void *items = ps_arena_alloc(&run->memory, count, item_size);
    if (!items)
        (void)PS_FAIL_MEMORY(run->error);
    return items;
}

static void make_texts(session *run)
{
    const int32_t prompts[N_TEXTS] = {PS_MAX(run->suite->prompt_rows, 3), 2, SHORT_PROMPT};
    const int32_t n_generated = PS_MAX(run->suite->batch_sizes.count, 4);
    for (int32_t i = 0; i < N_TEXTS; i++) {
        text *made = &run->texts[i];
        *made = (text){.n_prompt = prompts[i], .size = prompts[i] + n_generated};
        made->tokens = allocate(run, made->size, sizeof *made->tokens);
        made->logits = allocate(run, (size_t)made->size * run->plan->vocab_size, sizeof(float));
        if (!made->tokens)
            return;
        for (int32_t position = 0; position < made->size; position++)
            made->tokens[position] = random_below(run, run->plan->vocab_size);
        made->tokens[1] = i ? 0 : run->plan->vocab_size - 1;
    }
}

static ps_status prepare(session *run)
{
    make_texts(run);
    ps_limits *limits = &run->limits;
    limits->max_sequences = MIN_SLOTS;
    for (int32_t i = 0; i < run->suite->batch_sizes.count; i++)
        limits->max_sequences = PS_MAX(limits->max_sequences, run->suite->batch_sizes.values[i]);
    limits->max_positions = PS_MAX(run->texts[0].size, run->texts[2].size);
    limits->max_rows = limits->max_outputs =
        PS_MAX(limits->max_positions + 5, limits->max_sequences);
    limits->n_pages = PS_CEIL_DIV(limits->max_positions, PS_PAGE_TOKENS) + limits->max_sequences;

    run->slots = allocate(run, limits->max_sequences, sizeof *run->slots);
    run->spans = allocate(run, limits->max_sequences, sizeof *run->spans);
    run->sampled = allocate(run, limits->max_outputs, sizeof *run->sampled);
    run->row = allocate(run, run->plan->vocab_size, sizeof *run->row);
    run->scratch = allocate(run, 1, ps_sample_scratch_bytes(run->plan->vocab_size));
    run->pool = allocate(run, limits->n_pages, sizeof *run->pool);
    for (int32_t i = 0; run->pool && i < limits->n_pages; i++)
        run->pool[i] = i;
    return run->error->code;
}

static void close_backend(session *run)
{
    if (run->backend)
        run->backend->ops->destroy(run->backend);
    run->backend = NULL;
}

static ps_status run_stages(session *run)
{
    const ps_conformance *suite = run->suite;
    PS_TRY(prepare(run));
    PS_TRY(ps_ref_open(suite->settings, &run->backend, run->error));
    PS_TRY(run->backend->ops->load(run->backend, run->plan, &run->limits, run->error));
    run_alone(run, "ref", RECORD);
    close_backend(run);
    PS_TRY(run->error->code);

    PS_TRY(suite->open(suite->settings, &run->backend, run->error));
    PS_TRY(run->backend->ops->load(run->backend, run->plan, &run->limits, run->error));
    run->error->code = PS_OK; /* a call that succeeds may still have written to it */
    run_alone(run, "alone", COMPARE);
    run->check = EQUAL;
    for (int32_t i = 0; i < suite->cuts.count; i++)
        run_cut(run, suite->cuts.values[i]);
    run_mixed(run);
    run_batches(run);
    run_resumed(run);
    if (run->backend->kinds_agree)
        run_as_one_prompt(run);
    return failed(run) ? run->error->code : check_last_sampled(run);
}

ps_status ps_conformance_check(const ps_conformance *suite, const ps_test_model *model,
                               ps_error *error)
{
    ps_test_plan opened;
    session run = {.suite = suite, .plan = &opened.plan, .error = error};
    ps_status status = ps_test_plan_open(model, &opened, error);
    if (status == PS_OK)
        status = run_stages(&run);
    close_backend(&run);
    ps_arena_free(&run.memory);
    ps_test_plan_close(&opened);
    if (status != PS_OK)
        return ps_error_prefix(error, "%s", model->name);
    if (suite->verbose)
        printf("%-12s worst error %.2e\n", model->name, run.worst_error);
    return PS_OK;
}

ps_status ps_conformance_check_list(const ps_conformance *suite, ps_model_list list,
                                    ps_error *error)
{
    for (size_t i = 0; ps_test_model_at(list, i); i++)
        PS_TRY(ps_conformance_check(suite, ps_test_model_at(list, i), error));
    return PS_OK;
}
