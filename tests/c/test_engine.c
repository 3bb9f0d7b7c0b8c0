/* The engine's scheduling and sizing, on a mock device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "measure/trial.h"
#include "mock_traffic.h"

static ps_engine *start(int device, ps_settings *settings)
{
    return load_tiny_model(settings, &mock_device(device)->base);
}

/* ---- Ending ---- */

static void no_row_runs_past_the_token_limit_or_the_context(void **state)
{
    (void)state;
    static const struct {
        int32_t n_prompt, max_tokens, n_tokens;
    } cases[] = {{5, 64, 64}, {5, 1, 1}, {5, 0, 0}, {90, -1, 10}, {99, INT32_MAX, 1}, {100, 0, 0}};
    for (int device = 0; device < N_DEVICES; device++) {
        for (size_t i = 0; i < PS_COUNT(cases); i++) {
            ps_engine *engine = start(device, SETTINGS("ctx-size", "100"));
            int32_t prompt[100];
            const reply found = run_and_check(
                engine, make_request(engine, prompt, cases[i].n_prompt, cases[i].max_tokens, 1));
            const mock_backend *mock = mock_of(engine);
            const int32_t n_generated_rows = PS_MAX(cases[i].n_tokens - 1, 0);
            assert_int_equal(found.n_tokens, cases[i].n_tokens);
            assert_int_equal(mock->n_rows[PS_ROWS_PROMPT], cases[i].n_prompt);
            assert_int_equal(mock->n_rows[PS_ROWS_GENERATED], n_generated_rows);
            assert_int_equal(mock->n_device_tokens,
                             mock->base.steps_in_flight == 2 ? n_generated_rows : 0);
            ps_engine_destroy(engine);
        }
    }
}

static void every_stop_id_ends_a_reply_unless_ignored(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("ctx-size", "256"));
        bool stopped_at[VOCAB_SIZE] = {0};
        for (uint32_t seed = 0; seed < 20; seed++) {
            int32_t prompt[4];
            ps_request request = make_request(engine, prompt, 4, 200, seed);
            assert_int_equal(run_and_check(engine, request).n_tokens, 200);
            request.ignore_eos = false;
            const reply found = run_and_check(engine, request);
            if (found.finish == PS_FINISH_STOP)
                stopped_at[found.tokens[found.n_tokens - 1]] = true;
        }
        assert_true(stopped_at[STOP_ID] && stopped_at[OTHER_STOP_ID]);
        ps_engine_destroy(engine);
    }
}

static void bad_logits_end_only_their_own_request(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "2"));
        int32_t prompts[2][3];
        const ps_request sound = make_request(engine, prompts[0], 3, 5, 1);
        const ps_request poisoned = make_request(engine, prompts[1], 3, 5, 2);
        mock_of(engine)->poison_token = expected_reply(engine, &poisoned).tokens[1];
        reply replies[2];
        submit(engine, poisoned, &replies[0]);
        submit(engine, sound, &replies[1]);
        finish_all(engine);
        assert_int_equal(replies[0].finish, PS_FINISH_ERROR);
        assert_int_equal(replies[0].n_tokens, 2);
        assert_contains(replies[0].error, "finite");
        const reply expected = expected_reply(engine, &sound);
        assert_reply(&replies[1], &expected);
        ps_engine_destroy(engine);
    }
}

static void bad_logits_leave_only_shared_pages_in_the_cache(void **state)
{
    (void)state;
    enum { POISON_POSITION = 70 };
    for (int i = 0; i < 2 * N_DEVICES; i++) {
        ps_engine *engine = start(i % N_DEVICES, SETTINGS("step-tokens", "40"));
        int32_t prompt[150] = {0};
        ps_request request = make_request(engine, prompt, 1, 2, 1);
        request.n_prompt = 150;
        prompt[40] = 1; /* a sound prompt that shares the first page */
        run_and_check(engine, request);

        prompt[40] = 0;
        prompt[POISON_POSITION] = mock_of(engine)->poison_token = 2;
        request.prompt_logprobs = i >= N_DEVICES;
        const reply failed = run_alone(engine, request);
        assert_int_equal(failed.finish, PS_FINISH_ERROR);
        assert_int_equal(failed.n_prompt_logprobs, request.prompt_logprobs ? POISON_POSITION : 0);

        mock_of(engine)->poison_token = INT32_MAX;
        request.prompt_logprobs = false;
        assert_int_equal(run_and_check(engine, request).n_cached, PS_PAGE_TOKENS);
        ps_engine_destroy(engine);
    }
}

static void allow_nothing(void *user, int32_t previous_token, ps_token_set *allowed)
{
    (void)user;
    (void)previous_token;
    (void)allowed;
}

static void an_empty_mask_ends_its_request_and_says_so(void **state)
{
    (void)state;
    ps_engine *engine = start(1, SETTINGS("parallel", "1"));
    int32_t prompt[40];
    ps_request request = make_request(engine, prompt, 40, 5, 1);
    request.mask = allow_nothing;
    assert_contains(run_and_check(engine, request).error, "mask");
    request.mask = NULL;
    assert_int_equal(run_and_check(engine, request).n_cached, PS_PAGE_TOKENS);
    ps_engine_destroy(engine);
}

static void a_device_failure_lasts(void **state)
{
    (void)state;
    ps_engine *engine = start(1, SETTINGS("parallel", "1"));
    int32_t prompt[3];
    reply running, waiting;
    submit(engine, make_request(engine, prompt, 3, 9, 1), &running);
    submit(engine, make_request(engine, prompt, 3, 9, 2), &waiting);
    step(engine);
    for (int call = 0; call < 2; call++) {
        ps_error error = {0};
        const ps_event *events;
        size_t n_events;
        mock_of(engine)->is_broken = call == 0;
        assert_int_equal(ps_engine_step(engine, &events, &n_events, &error), PS_ERROR_DEVICE);
        assert_string_equal(error.message, "the mock is broken");
        assert_int_equal(n_events, 0);
    }
    ps_engine_destroy(engine);
}

/* ---- Batching and the cache ---- */

static void a_long_prompt_does_not_stall_a_reply(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "2", "step-tokens", "11"));
        int32_t prompt[200];
        reply talker, reader;
        submit(engine, make_request(engine, prompt, 2, 100, 1), &talker);
        step(engine);
        submit(engine, make_request(engine, prompt, 200, 1, 2), &reader);
        for (int i = 0; i < 20; i++) {
            step(engine);
            assert_int_equal(talker.n_tokens, 2 + i);
            assert_int_equal(mock_of(engine)->last_rows[PS_ROWS_PROMPT], 10);
        }
        ps_engine_destroy(engine);
    }
}

static void a_slow_device_takes_fewer_prompt_rows_beside_a_reply(void **state)
{
    (void)state;
    ps_engine *engine = start(0, SETTINGS("parallel", "2", "step-tokens", "40"));
    engine->backend->prompt_rows_beside_replies = 10;
    int32_t prompt[200];
    reply talker, reader;
    submit(engine, make_request(engine, prompt, 40, 2, 1), &talker);
    submit(engine, make_request(engine, prompt, 200, 1, 2), &reader);
    static const int32_t expected_rows[] = {40, 10, 40};
    for (size_t i = 0; i < PS_COUNT(expected_rows); i++) {
        step(engine);
        assert_int_equal(mock_of(engine)->last_rows[PS_ROWS_PROMPT], expected_rows[i]);
    }
    ps_engine_destroy(engine);
}

static void a_short_prompt_passes_long_ones_which_keep_their_order(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "3", "step-tokens", "20"));
        int32_t prompt[640];
        reply first, twin, brief;
        submit(engine, make_request(engine, prompt, 640, 1, 1), &first);
        submit(engine, make_request(engine, prompt, 640, 1, 1), &twin);
        step(engine);
        submit(engine, make_request(engine, prompt, 30, 1, 2), &brief);
        for (int i = 0; i < 4; i++)
            step(engine);
        assert_int_equal(brief.finish, PS_FINISH_LENGTH);
        assert_int_equal(first.n_tokens, 0);
        finish_all(engine);
        assert_true(twin.n_cached >= 640 - 2 * PS_PAGE_TOKENS);
        ps_engine_destroy(engine);
    }
}

static void a_masked_request_runs_ahead_like_any_other(void **state)
{
    (void)state;
    ps_engine *engine = start(1, SETTINGS("parallel", "2"));
    int32_t prompt[3];
    ps_request request = make_request(engine, prompt, 3, 30, 1);
    reply plain, masked;
    submit(engine, request, &plain);
    request.mask = sparse_mask;
    submit(engine, request, &masked);
    for (int i = 1; i <= 30; i++) {
        step(engine);
        assert_int_equal(plain.n_tokens, i);
        assert_int_equal(masked.n_tokens, i);
    }
    finish_all(engine);
    assert_int_equal(mock_of(engine)->n_device_tokens, 2 * 29);
    const reply expected = expected_reply(engine, &request);
    assert_reply(&masked, &expected);
    ps_engine_destroy(engine);
}

static void a_prompt_is_scored_in_tiles_whatever_the_cache_holds(void **state)
{
    (void)state;
    static const int32_t lengths[] = {1, 2, 33, 34, 200};
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "1"));
        for (size_t i = 0; i < 2 * PS_COUNT(lengths); i++) {
            int32_t prompt[200];
            const int32_t n_prompt = lengths[i / 2], max_tokens = i % 2;
            ps_request request = make_request(engine, prompt, n_prompt, max_tokens, 1);
            request.prompt_logprobs = true;
            request.n_prompt_top = 3;
            const reply found = run_and_check(engine, request);
            assert_int_equal(found.n_prompt_logprobs, n_prompt - 1);
            assert_int_equal(found.largest_tile, PS_MIN(n_prompt - 1, 32));
            assert_int_equal(found.n_tokens, max_tokens);
            assert_int_equal(found.n_cached, 0);
            request.prompt_logprobs = false;
            assert_int_equal(run_and_check(engine, request).n_cached, (n_prompt - 1) / 32 * 32);
        }
        ps_engine_destroy(engine);
    }
}

static void a_later_turn_reuses_the_rows_that_give_the_same_bits(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "1"));
        int32_t prompt[150] = {0};
        ps_request request = make_request(engine, prompt, 70, 70, 1);
        const reply first = run_and_check(engine, request);
        assert_int_equal(first.n_cached, 0);

        memcpy(prompt + 70, first.tokens, 70 * sizeof *prompt);
        request.n_prompt = 150;
        const int32_t n_cached = engine->backend->kinds_agree ? 128 : 64;
        assert_int_equal(run_and_check(engine, request).n_cached, n_cached);
        assert_int_equal(mock_of(engine)->n_rows[PS_ROWS_PROMPT], 70 + 150 - n_cached);

        request.n_prompt = 64; /* all there, but the last row's logits are needed */
        assert_int_equal(run_and_check(engine, request).n_cached, 32);
        request.use_prefix_cache = false;
        assert_int_equal(run_and_check(engine, request).n_cached, 0);
        ps_engine_destroy(engine);
    }
}

static void a_cancelled_prompt_keeps_its_finished_pages(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("step-tokens", "40"));
        int32_t prompt[200];
        const ps_request request = make_request(engine, prompt, 200, 3, 1);
        reply cancelled;
        submit(engine, request, &cancelled);
        step(engine);
        step(engine);
        ps_engine_cancel(engine, cancelled.id);
        cancelled.was_cancelled = true;
        assert_false(ps_engine_busy(engine));
        assert_int_equal(run_and_check(engine, request).n_cached, 64);
        ps_engine_destroy(engine);
    }
}

static void random_traffic_gives_every_request_its_own_tokens(void **state)
{
    (void)state;
    client *clients = test_calloc(TRAFFIC_REQUESTS, sizeof *clients);
    int n_hits = 0, n_stops = 0, n_cancelled = 0, n_replays = 0, n_empty_masks = 0, n_rescored = 0;
    for (unsigned seed = 0; seed < 200; seed++) {
        unsigned random = seed;
        ps_settings *settings = SETTINGS("ctx-size", "200");
        settings->parallel = 1 + rand_r(&random) % 6;
        settings->step_tokens = 1 + rand_r(&random) % 80;
        settings->cache_tokens = TRAFFIC_CONTEXT + rand_r(&random) % 250;
        ps_engine *engine = start((int)seed % N_DEVICES, settings);
        run_random_traffic(engine, clients, &random);
        for (int i = 0; i < TRAFFIC_REQUESTS; i++) {
            assert_reply(&clients[i].found, &clients[i].expected);
            n_hits += clients[i].found.n_cached > 0;
            n_stops += clients[i].found.finish == PS_FINISH_STOP;
            n_cancelled += clients[i].found.finish == PS_FINISH_NONE;
            n_empty_masks += clients[i].found.finish == PS_FINISH_ERROR;
        }
        n_replays += mock_of(engine)->n_replayed_spans;
        n_rescored += mock_of(engine)->n_rescored_rows;
        ps_engine_destroy(engine);
    }
    assert_true(n_hits > 100 && n_stops > 100 && n_cancelled > 100 && n_replays > 100);
    assert_true(n_empty_masks > 100 && n_rescored > 100);
    test_free(clients);
}

/* ---- Sizing ---- */

static void keep_line(void *user, const char *line)
{
    ps_error_set(user, PS_OK, "%s", line);
}

static void sizes_follow_the_settings_and_the_free_memory(void **state)
{
    (void)state;
    /* The mock's weights take 100 MB, and each page 1 MB. No pages means a refusal. */
    static const struct {
        int32_t free_mb, ctx_size, cache_tokens;
        int32_t context, n_pages;
        const char *words; /* of the notice or the refusal */
    } cases[] = {
        {1000, 0, 0, 4096, 256, NULL},
        {1000, 33, 0, 33, 4, NULL},
        {300, 0, 0, 4096, 150, NULL},
        {160, 0, 0, 1216, 38, "context: 1216 of the model's 4096 tokens"},
        {200, 0, 0, 2112, 66, "context: 2112 of the model's 4096 tokens"},
        {116, 0, 0, 512, 16, "as much as fits in memory"},
        {140, 0, 0, 896, 28, "as much as fits in memory"},
        {274, 4096, 0, 4096, 128, NULL},
        {228, 4096, 0, 4096, 128, "only without headroom on mock: 228.0 MB needed, 273.6 MB with"},
        {1000, 0, 64, 64, 2, "as much as fits in the cache"},
        {227, 4096, 0, 0, 0, "228.0 MB needed"},
        {227, 4096, 0, 0, 0, "try a context (-c) of at most 4064 tokens"},
        {50, 0, 0, 0, 0, "50.0 MB available"},
        {1000, 4097, 0, 0, 0, "4097 tokens is beyond the model's limit of 4096"},
        {1000, 128, 64, 0, 0, "a cache of 64 tokens can't hold a context of 128"},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_error said = {0};
        ps_settings *settings = SETTINGS("parallel", "2");
        settings->ctx_size = cases[i].ctx_size;
        settings->cache_tokens = cases[i].cache_tokens;
        ps_settings_set_log(settings, keep_line, &said);
        mock_backend *mock = mock_create(1, true);
        mock->free_bytes = (size_t)cases[i].free_mb * 1000000;
        ps_engine *engine = open_tiny_model(settings, &mock->base);

        assert_int_equal(ps_engine_load(engine, settings, &said) == PS_OK, cases[i].n_pages > 0);
        assert_int_equal(mock->limits.max_positions, cases[i].context);
        assert_int_equal(mock->limits.n_pages, cases[i].n_pages);
        if (cases[i].words)
            assert_contains(said.message, cases[i].words);
        else
            assert_string_equal(said.message, "");
        ps_engine_destroy(engine);
        ps_settings_destroy(settings);
    }
}

/* ---- The benchmark's trials ---- */

/* A trial fails by itself if one of its timed steps isn't the whole batch decoding. */
static void a_trial_fits_its_context_and_computes_every_prompt(void **state)
{
    (void)state;
    unsigned random = 1;
    for (int i = 0; i < 100; i++) {
        const ps_bench_test test = {.kind = i % 5 ? PS_BENCH_DECODE : PS_BENCH_PREFILL,
                                    .batch = 1 + rand_r(&random) % 9,
                                    .n_tokens = 1 + rand_r(&random) % 70,
                                    .depth = rand_r(&random) % 3 ? rand_r(&random) % 100 : 0};
        ps_settings *settings = SETTINGS("seed", "1");
        settings->parallel = test.batch;
        settings->step_tokens = test.batch + rand_r(&random) % 60;
        ps_backend *backend = &mock_create(1 + i % 2, i / 2 % 2)->base;
        backend->prompt_rows_beside_replies = rand_r(&random) % 40;
        settings->ctx_size = ps_trial_context(&test, (int32_t)settings->step_tokens, backend, 0);
        ps_engine *engine = load_tiny_model(settings, backend);
        ps_trial trial;
        ps_error error;
        for (int repeat = 0; repeat < 2; repeat++)
            assert_ok(ps_trial_run(engine, &test, 1, &trial, &error), &error);

        const mock_backend *mock = mock_of(engine);
        const int32_t n_prompt =
            test.kind == PS_BENCH_DECODE ? PS_MAX(test.depth, 1) : test.n_tokens;
        assert_int_equal(mock->n_rows[PS_ROWS_PROMPT], 2 * test.batch * n_prompt);
        assert_int_equal(mock->n_collected, mock->n_steps);
        assert_false(ps_engine_busy(engine));
        ps_engine_destroy(engine);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_row_runs_past_the_token_limit_or_the_context),
        cmocka_unit_test(every_stop_id_ends_a_reply_unless_ignored),
        cmocka_unit_test(bad_logits_end_only_their_own_request),
        cmocka_unit_test(bad_logits_leave_only_shared_pages_in_the_cache),
        cmocka_unit_test(an_empty_mask_ends_its_request_and_says_so),
        cmocka_unit_test(a_device_failure_lasts),
        cmocka_unit_test(a_long_prompt_does_not_stall_a_reply),
        cmocka_unit_test(a_slow_device_takes_fewer_prompt_rows_beside_a_reply),
        cmocka_unit_test(a_short_prompt_passes_long_ones_which_keep_their_order),
        cmocka_unit_test(a_masked_request_runs_ahead_like_any_other),
        cmocka_unit_test(a_prompt_is_scored_in_tiles_whatever_the_cache_holds),
        cmocka_unit_test(a_later_turn_reuses_the_rows_that_give_the_same_bits),
        cmocka_unit_test(a_cancelled_prompt_keeps_its_finished_pages),
        cmocka_unit_test(random_traffic_gives_every_request_its_own_tokens),
        cmocka_unit_test(sizes_follow_the_settings_and_the_free_memory),
        cmocka_unit_test(a_trial_fits_its_context_and_computes_every_prompt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
