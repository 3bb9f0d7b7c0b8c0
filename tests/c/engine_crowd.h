/* Requests that crowd an engine must each get the reply that they get alone. Include cmocka first.
 */
#ifndef PS_TESTS_ENGINE_CROWD_H
#define PS_TESTS_ENGINE_CROWD_H

#include "engine_fixture.h"

enum { N_REQUESTS = 8, MAX_PROMPT = 100, N_TOKENS = 40 };

/* Greedy and sampled requests of many lengths, in pairs that start alike. */
static inline ps_request numbered_request(const ps_engine *engine, int32_t *prompt, int number)
{
    ps_request request = make_request(engine, prompt, 1 + 13 * number, N_TOKENS, number / 2);
    static const ps_logit_bias biases[] = {{5, 2}, {6, -INFINITY}};
    ps_sampling *sampling = &request.sampling;
    *sampling = ps_sampling_neutral();
    sampling->seed = number;
    sampling->temperature = number % 3 ? 1 : 0;
    sampling->top_k = number % 2 ? 40 : 0;
    sampling->top_p = number % 4 ? 0.9f : 1;
    sampling->repeat_penalty = number % 5 < 2 ? 1.3f : 1;
    sampling->dry_multiplier = number % 4 == 2 ? 1 : 0;
    sampling->dry_allowed_length = 1;
    sampling->xtc_probability = number == 7 ? 0.5f : 0;
    sampling->xtc_threshold = 0.02f;
    request.biases = biases;
    request.n_biases = number % 3;
    request.mask = number % 4 == 1 ? sparse_mask : NULL;
    request.n_top = number;
    request.prompt_logprobs = number % 4 == 2;
    request.n_prompt_top = 2;
    return request;
}

typedef ps_status backend_opener(const ps_settings *settings, ps_backend **backend,
                                 ps_error *error);

/* Unless it is NULL, it has the last word on the settings of every engine here. */
static void (*adjust_settings)(ps_settings *settings);

static inline ps_engine *load_on(backend_opener *open, ps_kernels kernels, tiny_kind kind,
                                 ps_settings *settings)
{
    ps_backend *backend;
    ps_error error;
    settings->kernels = kernels;
    settings->threads = 1;
    if (adjust_settings)
        adjust_settings(settings);
    assert_ok(open(settings, &backend, &error), &error);
    return load_tiny(kind, settings, backend);
}

static inline void check_crowd(backend_opener *open, ps_kernels kernels)
{
    ps_engine *quiet = load_on(open, kernels, TINY_DENSE, SETTINGS("parallel", "1"));
    /* Too small a cache for five replies at once, so some are pre-empted. */
    ps_engine *crowded = load_on(
        open, kernels, TINY_DENSE,
        SETTINGS("parallel", "5", "step-tokens", "19", "ctx-size", "160", "cache-tokens", "256"));
    int32_t prompt[MAX_PROMPT];
    reply together[N_REQUESTS];
    for (int i = 0; i < N_REQUESTS; i++)
        submit(crowded, numbered_request(crowded, prompt, i), &together[i]);
    /* One leaves in mid-reply, so that another takes its slot while a step is in flight. */
    while (together[0].n_tokens < N_TOKENS / 4)
        step(crowded);
    ps_engine_cancel(crowded, together[0].id);
    together[0].was_cancelled = true;
    finish_all(crowded);

    int32_t n_cached = 0;
    for (int i = 0; i < N_REQUESTS; i++) {
        ps_request request = numbered_request(quiet, prompt, i);
        request.use_prefix_cache = false;
        const reply alone = run_alone(quiet, request);
        assert_int_equal(alone.n_tokens, N_TOKENS);
        assert_reply(&together[i], &alone);
        n_cached += together[i].n_cached;
    }
    assert_true(n_cached > 0);
    ps_engine_destroy(quiet);
    ps_engine_destroy(crowded);
}

enum { MAX_HYBRID_PROMPT = 200 };

/* As above, but each prompt begins with some of one long text. */
static inline ps_request forking_request(const ps_engine *engine, int32_t *prompt, int number)
{
    static const struct {
        int32_t n_shared, n_prompt;
    } shapes[N_REQUESTS] = {{150, 150}, {70, 180}, {60, 60}, {0, 90},
                            {150, 160}, {70, 90},  {0, 5},   {100, 125}};
    ps_request request = numbered_request(engine, prompt, number);
    request.n_prompt = shapes[number].n_prompt;
    make_request(engine, prompt, shapes[number].n_prompt, 0, 1 + number);
    make_request(engine, prompt, shapes[number].n_shared, 0, 1 + N_REQUESTS);
    return request;
}

/* A quiet hybrid is offered the prefix cache, and must find nothing there without snapshots. */
static inline void check_forking_crowd(ps_engine *quiet, ps_engine *crowded)
{
    int32_t prompt[MAX_HYBRID_PROMPT];
    reply together[N_REQUESTS];
    for (int i = 0; i < N_REQUESTS; i++)
        submit(crowded, forking_request(crowded, prompt, i), &together[i]);
    while (together[0].n_tokens < N_TOKENS / 4)
        step(crowded);
    ps_engine_cancel(crowded, together[0].id);
    together[0].was_cancelled = true;
    finish_all(crowded);

    int32_t n_hits = 0;
    for (int i = 0; i < N_REQUESTS; i++) {
        ps_request request = forking_request(quiet, prompt, i);
        request.use_prefix_cache = ps_plan_count(quiet->plan, PS_OP_MIXER) > 0;
        const reply alone = run_alone(quiet, request);
        assert_true(alone.n_tokens == N_TOKENS && alone.n_cached == 0);
        assert_reply(&together[i], &alone);
        n_hits += together[i].n_cached > 0;
    }
    assert_true(n_hits > 0);
}

/* The crowded engine has too few pages, and too few snapshots. */
static inline void check_hybrid_crowd(backend_opener *open, ps_kernels kernels)
{
    ps_engine *quiet = load_on(open, kernels, TINY_HYBRID, SETTINGS("state-cache-mib", "0"));
    ps_engine *crowded = load_on(open, kernels, TINY_HYBRID,
                                 SETTINGS("parallel", "3", "step-tokens", "83", "ctx-size", "224",
                                          "cache-tokens", "384", "state-cache-mib", "1"));
    check_forking_crowd(quiet, crowded);
    assert_true(ps_scheduler_preemptions(crowded->scheduler) > 0);
    assert_true(ps_scheduler_snapshots(crowded->scheduler).n_evicted > 0);
    ps_engine_destroy(quiet);
    ps_engine_destroy(crowded);
}

/* Only the crowded engine has window pages, and it uses each several times. */
static inline void check_windowed_crowd(backend_opener *open, ps_kernels kernels)
{
    ps_engine *quiet =
        load_on(open, kernels, TINY_WINDOWED, SETTINGS("swa-full", "on", "ctx-size", "224"));
    ps_engine *crowded = load_on(open, kernels, TINY_WINDOWED,
                                 SETTINGS("parallel", "3", "step-tokens", "50", "ctx-size", "224",
                                          "cache-tokens", "640", "state-cache-mib", "0"));
    assert_int_equal(quiet->limits.n_window_pages, 0);
    assert_in_range(crowded->limits.n_window_pages, 14, 16);
    check_forking_crowd(quiet, crowded);
    ps_engine_destroy(quiet);
    ps_engine_destroy(crowded);
}

/* ---- Speculation ---- */

typedef struct {
    tiny_kind target;
    const char *drafter;
    tiny_kind draft_model;
} drafting_case;

/* Random weights agree by luck alone. A high temperature lets the noise that both models share
 * decide many draws, and a strong bias leaves lookup a few tokens to guess from. */
static inline ps_request guessable_request(const ps_engine *engine, int32_t *prompt, int number,
                                           bool for_lookup, int32_t n_tokens)
{
    static const ps_logit_bias few[] = {{20, 30}, {21, 28}};
    ps_request request = numbered_request(engine, prompt, number);
    request.max_tokens = n_tokens;
    request.sampling.temperature *= for_lookup ? 1 : 12;
    if (number > 3) {
        request.sampling.top_k = 0;
        request.sampling.top_p = 1;
        request.sampling.min_p = 0;
    }
    if (for_lookup && number != 2) {
        request.sampling.repeat_penalty = number % 2 ? 1 : 1.01f;
        request.biases = few;
        request.n_biases = PS_COUNT(few);
    }
    return request;
}

typedef struct {
    int32_t least, most;
} depth_range;

/* Each depth must give the replies of an engine that doesn't speculate. */
static inline void check_speculation(backend_opener *open, ps_kernels kernels, drafting_case pair,
                                     depth_range depths, int32_t n_tokens)
{
    const bool for_lookup = !strcmp(pair.drafter, "lookup");
    ps_engine *plain = load_on(open, kernels, pair.target,
                               SETTINGS("speculate", "off", "parallel", "8", "ctx-size", "384"));
    int32_t prompt[MAX_PROMPT];
    reply *expected = test_calloc(N_REQUESTS, 2 * sizeof *expected), *found = expected + N_REQUESTS;
    for (int i = 0; i < N_REQUESTS; i++)
        submit(plain, guessable_request(plain, prompt, i, for_lookup, n_tokens), &expected[i]);
    finish_all(plain);
    ps_engine_destroy(plain);

    const tiny_config draft = write_tiny_config(pair.draft_model, MODEL_CONTEXT);
    for (int32_t depth = depths.least; depth <= depths.most; depth++) {
        ps_settings *settings = SETTINGS("speculate", pair.drafter, "parallel", "3", "step-tokens",
                                         "50", "ctx-size", "384", "cache-tokens", "448");
        settings->draft_min = settings->draft_max = depth;
        settings->draft_model = strcmp(pair.drafter, "draft") ? NULL : draft.path;
        ps_engine *engine = load_on(open, kernels, pair.target, settings);
        for (int i = 0; i < N_REQUESTS; i++)
            submit(engine, guessable_request(engine, prompt, i, for_lookup, n_tokens), &found[i]);
        finish_all(engine);
        for (int i = 0; i < N_REQUESTS; i++)
            assert_reply(&found[i], &expected[i]);
        const ps_draft_counts counts = ps_scheduler_drafts(engine->scheduler);
        assert_both_verdicts(&counts, depth);
        ps_engine_destroy(engine);
    }
    unlink(draft.path);
    test_free(expected);
}

/* A model that drafts for itself is always right, unless its part of the cache is wrong. */
static inline void check_self_drafting(backend_opener *open, ps_kernels kernels, tiny_kind kind)
{
    const tiny_config draft = write_tiny_config(kind, MODEL_CONTEXT);
    ps_settings *settings = SETTINGS("draft-model", draft.path, "draft-min", "3", "draft-max", "3",
                                     "parallel", "2", "ctx-size", "160");
    if (kind == TINY_WINDOWED) {
        settings->ctx_size = 1024;
        settings->step_tokens = 32;
        settings->state_cache_mib.is_set = true;
    }
    ps_engine *engine = load_on(open, kernels, kind, settings);
    assert_int_equal(engine->limits.n_window_pages > 0, kind == TINY_WINDOWED);
    unlink(draft.path);
    int32_t prompt[MAX_PROMPT];
    reply found[2];
    for (int i = 0; i < 2; i++)
        submit(engine, numbered_request(engine, prompt, 6 * i), &found[i]);
    finish_all(engine);
    for (int i = 0; i < 2; i++) {
        assert_true(found[i].n_drafted > N_TOKENS / 2);
        assert_int_equal(found[i].n_accepted, found[i].n_drafted);
    }
    ps_engine_destroy(engine);
}

#endif
