/* The promise of the same tokens, through the engine on real back ends. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <float.h>
#include <string.h>

#include "engine_crowd.h"

static bool same_tokens(const reply *a, const reply *b)
{
    assert_true(a->n_tokens == N_TOKENS && b->n_tokens == N_TOKENS);
    return !memcmp(a->tokens, b->tokens, sizeof a->tokens);
}

static void a_crowded_cache_and_batch_change_no_bit(void **state)
{
    (void)state;
    check_crowd(ps_ref_open, PS_KERNELS_BEST);
    check_crowd(ps_cpu_open, PS_KERNELS_BEST);
}

static void a_crowded_hybrid_changes_no_bit(void **state)
{
    (void)state;
    check_hybrid_crowd(ps_ref_open, PS_KERNELS_BEST);
    check_hybrid_crowd(ps_cpu_open, PS_KERNELS_BEST);
}

static void window_pages_change_no_bit(void **state)
{
    (void)state;
    check_windowed_crowd(ps_ref_open, PS_KERNELS_BEST);
    check_windowed_crowd(ps_cpu_open, PS_KERNELS_BEST);
}

static void check_prefixes_of_a_hybrid(backend_opener *open, tiny_kind kind)
{
    static const struct {
        int32_t n_shared, n_prompt, n_cached;
    } cases[] = {{600, 600, 0}, {600, 610, 576}, {300, 400, 256}, {200, 240, 0}, {200, 250, 192}};
    ps_engine *engine = load_on(open, PS_KERNELS_BEST, kind,
                                SETTINGS("step-tokens", "200", "state-cache-mib", "8"));
    for (uint32_t i = 0; i < PS_COUNT(cases); i++) {
        int32_t prompt[610];
        ps_request request = make_request(engine, prompt, cases[i].n_prompt, 8, 1 + i);
        make_request(engine, prompt, cases[i].n_shared, 0, 100);
        const reply warm = run_alone(engine, request);
        request.use_prefix_cache = false;
        const reply cold = run_alone(engine, request);
        assert_int_equal(warm.n_cached, cases[i].n_cached);
        assert_true(cold.n_tokens == 8 && cold.n_cached == 0);
        assert_reply(&warm, &cold);
    }
    ps_engine_destroy(engine);
}

static void a_hybrid_goes_on_from_a_snapshot_as_from_a_cold_start(void **state)
{
    (void)state;
    check_prefixes_of_a_hybrid(ps_ref_open, TINY_HYBRID);
    check_prefixes_of_a_hybrid(ps_cpu_open, TINY_HYBRID);
    check_prefixes_of_a_hybrid(ps_cpu_open, TINY_MIXERS_ONLY);
    check_prefixes_of_a_hybrid(ps_cpu_open, TINY_DELTA);
}

static void speculation_changes_no_bit(void **state)
{
    (void)state;
    static const drafting_case cases[] = {
        {TINY_DENSE, "lookup", 0},
        {TINY_HYBRID, "lookup", 0},
        {TINY_DENSE, "draft", TINY_HYBRID},
        {TINY_HYBRID, "draft", TINY_DENSE},
        {TINY_SPARSE, "mtp", 0},
        {TINY_DELTA, "draft", TINY_WINDOWED},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++)
        check_speculation(ps_cpu_open, PS_KERNELS_BEST, cases[i],
                          (depth_range){i % 2 ? PS_MAX_DRAFTS : 1, PS_MAX_DRAFTS}, 200);
    check_speculation(ps_ref_open, PS_KERNELS_BEST, cases[4], (depth_range){3, 3}, 40);
}

static void a_model_accepts_all_of_its_own_drafts(void **state)
{
    (void)state;
    for (tiny_kind kind = TINY_DENSE; kind <= TINY_DELTA; kind++)
        check_self_drafting(ps_cpu_open, PS_KERNELS_BEST, kind);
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
    request.sampling.choice++;
    const reply second_choice = run_alone(engine, request);
    request.sampling.choice--;
    int32_t unrelated[MAX_PROMPT];
    run_alone(engine, numbered_request(engine, unrelated, 5));
    const reply again = run_alone(engine, request);
    assert_reply(&again, &first);
    assert_false(same_tokens(&first, &other) || same_tokens(&first, &second_choice));
    assert_int_not_equal(ps_engine_default_request(engine).sampling.seed,
                         ps_engine_default_request(engine).sampling.seed);
    ps_engine_destroy(engine);
}

static void draws_keep_to_the_mask_and_the_bans(void **state)
{
    (void)state;
    ps_engine *engine = load_tiny_model(SETTINGS("device", "cpu", "threads", "1"), NULL);
    int32_t prompt[MAX_PROMPT];
    ps_request request = numbered_request(engine, prompt, 1);
    ps_logit_bias bans[VOCAB_SIZE / 2];
    for (int32_t i = 0; i < VOCAB_SIZE / 2; i++)
        bans[i] = (ps_logit_bias){2 * i, -INFINITY};
    request.biases = bans;
    request.n_biases = PS_COUNT(bans);
    const reply found = run_alone(engine, request);
    assert_int_equal(found.n_tokens, N_TOKENS);
    for (reply told = {0}; told.n_tokens < N_TOKENS; told.n_tokens++) {
        const int32_t i = told.n_tokens;
        ps_token_set allowed[PS_CEIL_DIV(VOCAB_SIZE, 32)] = {0};
        sparse_mask(&told, i ? told.tokens[i - 1] : -1, allowed);
        told.tokens[i] = found.tokens[i];
        assert_true(ps_sample_in_set(allowed, found.tokens[i]) && found.tokens[i] % 2 == 1);
    }
    ps_engine_destroy(engine);
}

static void extreme_values_still_give_a_whole_reply(void **state)
{
    (void)state;
    static const float fractions[] = {0, FLT_TRUE_MIN, 0.5f, 1};
    static const float sizes[] = {FLT_TRUE_MIN, 1e-30f, 1e-5f, 1, 1e30f, FLT_MAX};
    static const float offsets[] = {-FLT_MAX, -1, 0, 0, FLT_TRUE_MIN, FLT_MAX};
    static const int32_t counts[] = {0, 1, VOCAB_SIZE, INT32_MAX};
#define ANY(values) (values)[rand_r(&random) % PS_COUNT(values)]
    ps_engine *engine = load_tiny_model(SETTINGS("device", "cpu", "threads", "1"), NULL);
    unsigned random = 1;
    for (uint32_t i = 0; i < 300; i++) {
        int32_t prompt[4];
        ps_request request = make_request(engine, prompt, 4, 6, i);
        ps_logit_bias biases[] = {{0, -INFINITY}, {0, FLT_MAX}, {1, 0}, {1, 0}};
        biases[2].bias = biases[3].bias = ANY(offsets);
        request.biases = biases;
        request.n_biases = PS_COUNT(biases);
        ps_sampling *sampling = &request.sampling;
        sampling->repeat_penalty = ANY(sizes);
        sampling->frequency_penalty = ANY(offsets);
        sampling->presence_penalty = ANY(offsets);
        sampling->repeat_last_n = ANY(counts);
        sampling->dry_multiplier = ANY(sizes);
        sampling->dry_base = ANY(sizes);
        sampling->dry_allowed_length = ANY(counts);
        sampling->dry_penalty_last_n = ANY(counts);
        sampling->top_n_sigma = ANY(offsets);
        sampling->top_k = ANY(counts);
        sampling->typical_p = ANY(fractions);
        sampling->top_p = ANY(fractions);
        sampling->min_p = ANY(fractions);
        sampling->xtc_probability = ANY(fractions);
        sampling->xtc_threshold = ANY(fractions);
        sampling->temperature = ANY(sizes);
        sampling->temperature_first = i % 2;
        const reply found = run_alone(engine, request);
        assert_int_equal(found.n_tokens, 6);
        for (int32_t j = 0; j < found.n_tokens; j++) {
            assert_in_range(found.tokens[j], 1, VOCAB_SIZE - 1);
            assert_true(isfinite(found.logprobs[j]));
        }
    }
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
        cmocka_unit_test(a_crowded_hybrid_changes_no_bit),
        cmocka_unit_test(window_pages_change_no_bit),
        cmocka_unit_test(a_hybrid_goes_on_from_a_snapshot_as_from_a_cold_start),
        cmocka_unit_test(speculation_changes_no_bit),
        cmocka_unit_test(a_model_accepts_all_of_its_own_drafts),
        cmocka_unit_test(the_seed_alone_decides_a_draw),
        cmocka_unit_test(draws_keep_to_the_mask_and_the_bans),
        cmocka_unit_test(extreme_values_still_give_a_whole_reply),
        cmocka_unit_test(random_weights_have_no_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
