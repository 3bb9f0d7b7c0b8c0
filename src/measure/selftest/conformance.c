#include "measure/selftest/conformance.h"

#include <math.h>
#include <string.h>

#include "backends/ref/ref.h"
#include "backends/sampler.h"
#include "backends/sampling.h"
#include "measure/selftest/session.h"

enum { CHAINED_STEPS = 4 };

/* ---- The stages ---- */

static void run_alone(session *run, const char *stage, row_check check)
{
    ps_session_begin(run, stage);
    run->check = check;
    if (run->pooled) {
        ps_session_pool_alone(run);
        return;
    }
    for (const text *source = run->texts; source < run->texts + N_TEXTS; source++) {
        ps_session_start(run, 0, source);
        ps_session_step(run, 0, source->n_prompt, source->n_prompt);
        while (run->slots[0].position < source->size)
            ps_session_step(run, 0, 1, 1);
    }
}

static void run_cut(session *run, int32_t chunk)
{
    ps_session_begin(run, "with the prompt cut");
    const text *source = &run->texts[0];
    ps_session_start(run, 1, source);
    for (int32_t done = 0; done < source->n_prompt; done += chunk) {
        const int32_t n_rows = PS_MIN(chunk, source->n_prompt - done);
        ps_session_step(run, 1, n_rows,
                        done + n_rows == source->n_prompt ? n_rows : done / chunk % 2);
    }
    ps_session_step(run, 1, 1, 1);
}

/* Two prompts, cut unevenly, beside spans of several generated rows and of one. */
static void run_mixed(session *run)
{
    ps_session_begin(run, "in mixed steps");
    const text *longest = &run->texts[0];
    const int32_t head = longest->n_prompt / 3 + 1, n_generated = longest->size - longest->n_prompt;
    for (int32_t slot = 0; slot < MIN_SLOTS; slot++)
        ps_session_start(run, slot, &run->texts[slot == 2 ? 0 : 1 + slot % 2]);
    ps_session_add(run, 3, run->slots[3].source->n_prompt, 1);
    ps_session_add(run, 0, run->slots[0].source->n_prompt, 0);
    ps_session_flush(run);
    ps_session_add(run, 0, 3, 2);
    ps_session_add(run, 3, 1, 1);
    ps_session_add(run, 2, head, 0);
    ps_session_add(run, 1, run->slots[1].source->n_prompt, 1);
    ps_session_flush(run);
    ps_session_add(run, 1, 2, 0);
    ps_session_add(run, 0, 1, 1);
    ps_session_add(run, 2, longest->n_prompt - head, 1);
    ps_session_flush(run);
    ps_session_add(run, 3, 2, 2);
    ps_session_add(run, 2, n_generated, n_generated);
    ps_session_add(run, 1, 1, 1);
    ps_session_flush(run);
}

/* Slots join as the batches grow, so those of one step are at different positions. */
static void run_batches(session *run)
{
    ps_session_begin(run, "in a batch");
    int32_t n_started = 0;
    for (int32_t i = 0; i < run->suite->batch_sizes.count; i++) {
        const int32_t size = run->suite->batch_sizes.values[i];
        for (; n_started < size; n_started++) {
            const text *source = &run->texts[n_started ? 1 + ps_session_random(run, 2) : 0];
            ps_session_start(run, n_started, source);
            ps_session_add(run, n_started, source->n_prompt, n_started % 2);
        }
        ps_session_flush(run);
        for (int32_t j = 0; j < size; j++)
            ps_session_add(run, (j + size / 2) % size, 1, 1);
        ps_session_flush(run);
    }
}

/* As after a hit in the prefix cache, a request starts mid-sequence on pages that another filled.
 * Its slot last held a third request, with a longer history. */
static void run_resumed(session *run)
{
    ps_session_begin(run, "starting mid-sequence in a used slot");
    const text *source = &run->texts[0], *other = &run->texts[2];
    const int32_t head = PS_MIN(source->n_prompt, other->n_prompt) - 1;
    ps_session_start(run, 3, other);
    ps_session_start(run, 0, source);
    ps_session_depend_on_history(&ps_session_add(run, 3, other->n_prompt, 1)->sampling);
    ps_session_save(ps_session_add(run, 0, head, 0), head, 1);
    ps_session_flush(run);
    ps_session_resume(run, 3, 0, head, 1);
    const int32_t n_rows = PS_MIN(source->n_prompt - head, 6);
    ps_session_depend_on_history(&ps_session_add(run, 3, n_rows, n_rows)->sampling);
    ps_session_flush(run);
}

static void run_long_reply(session *run)
{
    ps_session_begin(run, "in long generated spans");
    for (int32_t slot = 0; slot < 2; slot++) {
        ps_session_start(run, slot, &run->texts[2]);
        ps_session_add(run, slot, SHORT_PROMPT, 0);
    }
    ps_session_flush(run);
    const int32_t head = PS_SHORT_SPAN_ROWS + 1;
    ps_session_add(run, 1, head, head);
    ps_session_add(run, 0, LONG_REPLY - 1, LONG_REPLY - 1);
    ps_session_flush(run);
    ps_session_add(run, 0, 1, 1);
    ps_session_add(run, 1, LONG_REPLY - head, 2);
    ps_session_flush(run);
}

static void run_as_one_prompt(session *run)
{
    ps_session_begin(run, "with generated rows fed as prompt rows");
    ps_session_start(run, 2, &run->texts[0]);
    ps_session_step(run, 2, run->texts[0].size, run->texts[0].size);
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
    static const int32_t last_sampled = PS_TOKEN_DRAWN;
    for (int32_t output = 0; output < 2; output++) {
        const int32_t slot = generating_slot(step, output);
        ps_span *span = ps_session_add(run, slot, step ? 1 : run->slots[slot].source->n_prompt, 1);
        span->sampling = ps_sampling_neutral();
        span->sampling.seed = slot;
        ps_session_depend_on_history(&span->sampling);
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
        if (ps_session_check_draw(run, &run->spans[output], 0, found) != PS_OK)
            return ps_error_prefix(run->error, "generating, in step %d", step);
    }
    return PS_OK;
}

/* Tokens go through the host or stay behind. */
static ps_status generate(session *run, bool through_host, generation *made)
{
    const int32_t in_flight = through_host ? 1 : run->backend->steps_in_flight;
    ps_session_begin(run, "generating");
    for (int32_t slot = 1; slot <= 2; slot++) {
        const text *source = &run->texts[slot];
        ps_session_start(run, slot, source);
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
                               "with PS_TOKEN_DRAWN, step %d gives %d (%g), not %d (%g)", i,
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

static bool has_mixers(const session *run)
{
    return ps_plan_count(run->plan, PS_OP_MIXER) > 0;
}

static bool has_long_reply(const session *run)
{
    return !run->suite->is_brief && (has_mixers(run) || ps_plan_routed_experts(run->plan) > 0);
}

static void fill_text(session *run, text *made, int32_t second_token)
{
    made->tokens = allocate(run, made->size, sizeof *made->tokens);
    made->results = allocate(run, made->size * ps_plan_result_width(run->plan), sizeof(float));
    if (!made->tokens)
        return;
    for (int32_t position = 0; position < made->size; position++)
        made->tokens[position] = ps_session_random(run, run->plan->vocab_size);
    made->tokens[1] = second_token;
}

static void make_texts(session *run)
{
    const bool pools = ps_plan_pool(run->plan) != NULL;
    const int32_t prompts[N_TEXTS] = {PS_MAX(run->suite->prompt_rows, 3), 2,
                                      pools ? POOLED_PROMPT : SHORT_PROMPT};
    const int32_t n_generated = pools ? 0 : PS_MAX(run->suite->batch_sizes.count, 4);
    for (int32_t i = 0; i < N_TEXTS; i++) {
        text *made = &run->texts[i];
        *made = (text){.n_prompt = prompts[i], .size = prompts[i] + n_generated};
        if (i == 2 && has_long_reply(run))
            made->size = PS_MAX(made->size, SHORT_PROMPT + LONG_REPLY);
        made->second_segment = pools && i != 1 ? made->size / 3 : 0;
        fill_text(run, made, i ? 0 : run->plan->vocab_size - 1);
    }
    for (const ps_op *op = run->plan->ops; op < run->plan->ops + run->plan->n_ops; op++)
        if (op->kind == PS_OP_ATTENTION)
            run->window = PS_MAX(run->window, op->attention.window);
    if (!pools)
        run->sliding_text = ps_session_sliding_shape(run->window);
    if (run->sliding_text.size > 0)
        fill_text(run, &run->sliding_text, 0);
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
    if (ps_plan_pool(run->plan)) {
        limits->max_rows += MIN_SLOTS * POOLED_PROMPT;
        limits->max_outputs = limits->max_sequences;
        run->pooled =
            allocate(run, limits->max_outputs * ps_plan_result_width(run->plan), sizeof(float));
    }
    limits->max_positions = PS_MAX(limits->max_positions, run->sliding_text.size);
    const size_t table_size = PS_CEIL_DIV(limits->max_positions, PS_PAGE_TOKENS);
    limits->n_pages = (int32_t)table_size + limits->max_sequences;
    limits->n_snapshots = N_SNAPSHOTS;
    limits->copy_bytes = run->suite->copy_bytes;

    run->slots = allocate(run, limits->max_sequences, sizeof *run->slots);
    for (int32_t i = 0; run->slots && i < MIN_SLOTS; i++)
        run->slots[i].draft = allocate(run, limits->max_positions, sizeof(int32_t));
    run->spans = allocate(run, limits->max_sequences, sizeof *run->spans);
    run->sampled = allocate(run, limits->max_outputs, sizeof *run->sampled);
    run->row = allocate(run, ps_plan_result_width(run->plan), sizeof *run->row);
    run->window_page = allocate(run, limits->n_pages + 1, sizeof(int32_t));
    run->window_tables = allocate(run, limits->max_sequences * table_size, sizeof(int32_t));
    run->scratch = allocate(run, 1, ps_sample_scratch_bytes(run->plan->vocab_size));
    run->pool = allocate(run, limits->n_pages, sizeof *run->pool);
    for (int32_t i = 0; run->pool && i < limits->n_pages; i++)
        run->pool[i] = i;
    return run->error->code;
}

static void close_backend(session *run)
{
    ps_backend_destroy(run->backend);
    run->backend = NULL;
}

static ps_status load_backend(session *run,
                              ps_status (*open)(const ps_settings *, ps_backend **, ps_error *),
                              const ps_settings *settings)
{
    close_backend(run);
    PS_TRY(run->error->code);
    PS_TRY(open(settings, &run->backend, run->error));
    PS_TRY(run->backend->ops->load(run->backend, run->plan, &run->limits, run->error));
    run->error->code = PS_OK; /* a call that succeeds may still have written to it */
    return PS_OK;
}

/* Runs the text's token at `position` on ref, as a tentative row of slot 0. */
static ps_status try_token(session *run, const text *source, int32_t position, bool is_retry,
                           float *margin)
{
    const ps_span span = {.first_position = position,
                          .n_rows = 1,
                          .tokens = source->tokens + position,
                          .pages = run->pool,
                          .sampling = ps_sampling_neutral(),
                          .state = {.n_accepted = position > 0 && !is_retry, .n_tentative = 1}};
    PS_TRY(run->backend->ops->submit(run->backend, &(ps_step){.spans = &span, .n_spans = 1},
                                     run->error));
    *margin = ((const ps_ref *)run->backend)->least_margin;
    return run->backend->ops->collect(run->backend, run->sampled, run->error);
}

/* Rounding decides a near-tie between experts, and all that follows then differs from ref. So a
 * token whose choices are closer than a router's logits may be off gives way to the best of some
 * others. */
static ps_status avoid_ties(session *run, text *source)
{
    enum { MOST_TRIES = 100 };
    const float wanted = PS_MIN(3 * run->suite->tolerance, 0.25f);
    for (int32_t position = 0; position < source->size; position++) {
        int32_t *token = &source->tokens[position], best = *token;
        float best_margin, margin;
        PS_TRY(try_token(run, source, position, false, &best_margin));
        for (int32_t n_tries = 1; n_tries < MOST_TRIES && best_margin < wanted; n_tries++) {
            *token = ps_session_random(run, run->plan->vocab_size);
            PS_TRY(try_token(run, source, position, true, &margin));
            best = margin > best_margin ? *token : best;
            best_margin = fmaxf(best_margin, margin);
        }
        if (*token != best) {
            *token = best;
            PS_TRY(try_token(run, source, position, true, &margin));
        }
    }
    return PS_OK;
}

/* Returns [routed experts], or NULL if there are none or after an error. */
static const uint32_t *read_counts(session *run)
{
    const int32_t n_experts = ps_plan_routed_experts(run->plan);
    uint32_t *counts = n_experts > 0 ? allocate(run, n_experts, sizeof *counts) : NULL;
    if (!counts || ps_session_failed(run) ||
        run->backend->ops->read_expert_counts(run->backend, counts, run->error) != PS_OK)
        return NULL;
    return counts;
}

static ps_status compare_with_ref(session *run)
{
    const ps_conformance *suite = run->suite;
    const int32_t n_experts = ps_plan_routed_experts(run->plan);
    if (n_experts > 0)
        PS_TRY(load_backend(run, ps_ref_open, suite->settings));
    for (int32_t i = 0; i < N_TEXTS && n_experts > 0; i++)
        PS_TRY(avoid_ties(run, &run->texts[i]));
    PS_TRY(load_backend(run, ps_ref_open, suite->settings));
    run_alone(run, "ref", RECORD);
    const uint32_t *expected = read_counts(run);

    run->limits.n_window_pages = run->window ? run->limits.n_pages + 1 : 0;
    PS_TRY(load_backend(run, suite->open, suite->settings));
    run_alone(run, "alone", COMPARE);
    const uint32_t *found = read_counts(run);
    for (int32_t i = 0; found && expected && i < n_experts; i++)
        if (found[i] != expected[i])
            return PS_FAIL(run->error, PS_ERROR_DEVICE, "%u rows chose expert %d, and %u on ref",
                           found[i], i, expected[i]);
    return run->error->code;
}

static void run_ragged(session *run)
{
    run_mixed(run);
    if (has_long_reply(run))
        run_long_reply(run);
    if (has_mixers(run)) {
        ps_session_run_drafts(run);
        ps_session_run_snapshots(run);
    }
}

/* Any window has the ordinary pages here, as it had on ref. */
static ps_status check_unfused(session *run)
{
    ps_settings settings = *run->suite->settings;
    settings.unfused = PS_UNFUSED_SSM | PS_UNFUSED_MOE | PS_UNFUSED_NORM_ROPE | PS_UNFUSED_GRAPHS;
    run->limits.n_window_pages = 0;
    if (load_backend(run, run->suite->open, &settings) == PS_OK) {
        if (run->pooled) {
            ps_session_pool_ragged(run);
        } else {
            run_ragged(run);
            run_cut(run, run->texts[0].n_prompt);
        }
    }
    close_backend(run); /* it may have borrowed the settings */
    return ps_session_failed(run) ? ps_error_prefix(run->error, "unfused") : PS_OK;
}

static ps_status check_generation(session *run)
{
    for (int32_t i = 0; i < run->suite->cuts.count; i++)
        run_cut(run, run->suite->cuts.values[i]);
    run_ragged(run);
    run_batches(run);
    run_resumed(run);
    if (run->sliding_text.size > 0)
        ps_session_run_recycled(run);
    if (run->backend->kinds_agree)
        run_as_one_prompt(run);
    PS_TRY(run->error->code);
    return check_last_sampled(run);
}

static ps_status run_stages(session *run)
{
    run->error->code = PS_OK; /* errors are sticky from here on */
    PS_TRY(prepare(run));
    PS_TRY(compare_with_ref(run));
    run->check = EQUAL;
    if (run->suite->is_brief) {
        run_batches(run);
        return run->error->code;
    }
    PS_TRY(run->pooled ? ps_session_check_pooling(run) : check_generation(run));
    return check_unfused(run);
}

static void end_with_pool(ps_plan *plan, ps_pooling pooling)
{
    if (!ps_plan_pool(plan)) {
        plan->target.n_ops = --plan->n_ops;
        ps_op *head = &plan->ops[plan->n_ops - 1];
        *head = (ps_op){PS_OP_POOL,  "pool",  PS_NONE,
                        head->input, PS_NONE, .pool = {.norm = head->product.norm}};
    }
    plan->ops[plan->n_ops - 1].pool.pooling = pooling;
}

/* `pooling` is NULL for the model's own plan. */
static ps_status check_model(const ps_conformance *suite, const ps_test_model *model,
                             const ps_pooling *pooling, ps_error *error)
{
    ps_test_plan opened;
    session run = {.suite = suite, .plan = &opened.plan, .error = error};
    ps_status status = ps_test_plan_open(model, &opened, error);
    if (status == PS_OK && pooling)
        end_with_pool(&opened.plan, *pooling);
    if (status == PS_OK)
        status = ps_plan_set_cache_types(&opened.plan, suite->settings->key_type,
                                         suite->settings->value_type, error);
    if (status == PS_OK)
        status = run_stages(&run);
    close_backend(&run);
    ps_arena_free(&run.memory);
    ps_test_plan_close(&opened);
    if (suite->worst_error)
        *suite->worst_error = fmaxf(*suite->worst_error, run.worst_error);
    return status == PS_OK ? PS_OK : ps_error_prefix(error, "%s", model->name);
}

ps_status ps_conformance_check(const ps_conformance *suite, const ps_test_model *model,
                               ps_error *error)
{
    return check_model(suite, model, NULL, error);
}

ps_status ps_conformance_check_pooled(const ps_conformance *suite, const ps_test_model *model,
                                      ps_pooling pooling, ps_error *error)
{
    return check_model(suite, model, &pooling, error);
}

ps_status ps_conformance_check_list(const ps_conformance *suite, ps_model_list list,
                                    ps_error *error)
{
    for (size_t i = 0; ps_test_model_at(list, i); i++)
        PS_TRY(ps_conformance_check(suite, ps_test_model_at(list, i), error));
    return PS_OK;
}
