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

static inline ps_engine *load_on(backend_opener *open, ps_kernels kernels, ps_settings *settings)
{
    ps_backend *backend;
    ps_error error;
    settings->kernels = kernels;
    settings->threads = 1;
    assert_ok(open(settings, &backend, &error), &error);
    return load_tiny_model(settings, backend);
}

static inline void check_crowd(backend_opener *open, ps_kernels kernels)
{
    ps_engine *quiet = load_on(open, kernels, SETTINGS("parallel", "1"));
    /* Too small a cache for five replies at once, so some are pre-empted. */
    ps_engine *crowded = load_on(
        open, kernels,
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

#endif
