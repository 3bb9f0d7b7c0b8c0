/* The promise of the same tokens, through the engine on real back ends. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <string.h>

#include "engine_fixture.h"

enum { N_REQUESTS = 8, MAX_PROMPT = 100, N_TOKENS = 40 };

static const char *const devices[] = {"ref", "cpu"};

/* Greedy and sampled requests of many lengths, in pairs that start alike. */
static ps_request numbered_request(const ps_engine *engine, int32_t *prompt, int number)
{
    ps_request request = make_request(engine, prompt, 1 + 13 * number, N_TOKENS, number / 2);
    request.sampling = (ps_sampling){.temperature = number % 3 ? 1 : 0,
                                     .top_k = number % 2 ? 40 : 0,
                                     .top_p = number % 4 ? 0.9f : 1,
                                     .seed = number};
    return request;
}

static bool same_bits(const reply *a, const reply *b)
{
    bool same = a->n_tokens == N_TOKENS && b->n_tokens == N_TOKENS;
    for (int i = 0; i < N_TOKENS; i++)
        same = same && a->tokens[i] == b->tokens[i] && a->logprobs[i] == b->logprobs[i];
    return same;
}

static void a_crowded_cache_and_batch_change_no_bit(void **state)
{
    (void)state;
    for (size_t d = 0; d < PS_COUNT(devices); d++) {
        ps_engine *quiet = load_tiny_model(SETTINGS("device", devices[d], "threads", "1"), NULL);
        /* Too small a cache for five replies at once, so some are pre-empted. */
        ps_engine *crowded =
            load_tiny_model(SETTINGS("device", devices[d], "threads", "1", "parallel", "5",
                                     "step-tokens", "19", "ctx-size", "160", "cache-tokens", "256"),
                            NULL);
        int32_t prompt[MAX_PROMPT];
        reply together[N_REQUESTS];
        for (int i = 0; i < N_REQUESTS; i++)
            submit(crowded, numbered_request(crowded, prompt, i), &together[i]);
        finish_all(crowded);

        int32_t n_cached = 0;
        for (int i = 0; i < N_REQUESTS; i++) {
            ps_request request = numbered_request(quiet, prompt, i);
            request.use_prefix_cache = false;
            const reply alone = run_alone(quiet, request);
            assert_true(same_bits(&alone, &together[i]));
            n_cached += together[i].n_cached;
        }
        assert_true(n_cached > 0);
        ps_engine_destroy(quiet);
        ps_engine_destroy(crowded);
    }
}

static void the_seed_alone_decides_a_draw(void **state)
{
    (void)state;
    ps_engine *engine = load_tiny_model(SETTINGS("device", "cpu", "threads", "1"), NULL);
    int32_t prompt[MAX_PROMPT];
    ps_request request = numbered_request(engine, prompt, 4);
    const reply first = run_alone(engine, request);
    request.sampling.seed++;
    const reply other = run_alone(engine, request);
    request.sampling.seed--;
    const reply again = run_alone(engine, request);
    assert_true(same_bits(&first, &again));
    assert_false(same_bits(&first, &other));
    assert_int_not_equal(ps_engine_default_request(engine).sampling.seed,
                         ps_engine_default_request(engine).sampling.seed);
    ps_engine_destroy(engine);
}

static void random_weights_have_no_text(void **state)
{
    (void)state;
    ps_engine *engine = load_tiny_model(SETTINGS("device", "ref"), NULL);
    ps_error error;
    int32_t *ids;
    size_t n_ids;
    assert_int_equal(ps_engine_encode(engine, "a", 1, &ids, &n_ids, &error), PS_ERROR_UNSUPPORTED);
    assert_int_equal(ps_engine_encode_chat(engine, "[]", &ids, &n_ids, &error),
                     PS_ERROR_UNSUPPORTED);
    assert_non_null(strstr(ps_engine_device(engine), "ref"));
    ps_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crowded_cache_and_batch_change_no_bit),
        cmocka_unit_test(the_seed_alone_decides_a_draw),
        cmocka_unit_test(random_weights_have_no_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
