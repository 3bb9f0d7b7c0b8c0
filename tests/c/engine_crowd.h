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

static inline ps_engine *load_on(backend_opener *open, ps_kernels kernels, tiny_kind kind,
                                 ps_settings *settings)
{
    ps_backend *backend;
    ps_error error;
    settings->kernels = kernels;
    settings->threads = 1;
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

/* The crowded engine has too few pages, and too few snapshots. */
static inline void check_hybrid_crowd(backend_opener *open, ps_kernels kernels)
{
    ps_engine *quiet = load_on(open, kernels, TINY_HYBRID, SETTINGS("state-cache-mib", "0"));
    ps_engine *crowded = load_on(open, kernels, TINY_HYBRID,
                                 SETTINGS("parallel", "3", "step-tokens", "83", "ctx-size", "224",
                                          "cache-tokens", "384", "state-cache-mib", "1"));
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
        const reply alone = run_alone(quiet, forking_request(quiet, prompt, i));
        assert_true(alone.n_tokens == N_TOKENS && alone.n_cached == 0);
        assert_reply(&together[i], &alone);
        n_hits += together[i].n_cached > 0;
    }
    assert_true(n_hits > 0);
    assert_true(ps_scheduler_preemptions(crowded->scheduler) > 0);
    assert_true(ps_scheduler_snapshots(crowded->scheduler).n_evicted > 0);
    ps_engine_destroy(quiet);
    ps_engine_destroy(crowded);
}

#endif
