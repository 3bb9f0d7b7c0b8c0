/* Snapshots and sizes of the mixers' state, on a mock device. A state takes 1 MiB there. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "mock_prefixes.h"

static ps_engine *start(int device, ps_settings *settings)
{
    return load_tiny(TINY_HYBRID, settings, &mock_device(device)->base);
}

/* ---- Where snapshots lie ---- */

static void a_chats_turn_goes_on_from_the_one_before(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * N_DEVICES; i++)
        check_chat(start(i % N_DEVICES, SETTINGS("parallel", "1")),
                   (chat){200, 100, 45, .n_turns = 12, .keeps_replies = i / N_DEVICES});
}

static void a_fork_and_a_prompts_end_are_both_saved_from_one_steps_rows(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("step-tokens", "1000"));
        assert_int_equal(cached_tokens(engine, 300, 600, 1), 0);
        assert_int_equal(cached_tokens(engine, 300, 600, 2), 0);
        assert_int_equal(cached_tokens(engine, 300, 600, 3), 288);
        for (uint32_t seed = 1; seed <= 3; seed++)
            assert_int_equal(cached_tokens(engine, 300, 610, seed), 576);
        ps_engine_destroy(engine);
    }
}

static void a_cancelled_prompt_keeps_its_work(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("step-tokens", "100"));
        int32_t prompt[MAX_PROMPT];
        reply cancelled;
        submit(engine, forking(engine, prompt, 0, 2000, 1), &cancelled);
        for (int i = 0; i < 10; i++) /* a second step in flight is then saving at 1024 */
            step(engine);
        ps_engine_cancel(engine, cancelled.id);
        cancelled.was_cancelled = true;
        assert_int_equal(ps_scheduler_snapshots(engine->scheduler).n_in_use, 0);
        assert_int_equal(cached_tokens(engine, 0, 2000, 1), 768);
        ps_engine_destroy(engine);
    }
}

static void a_long_prompt_leaves_waypoints_only_in_spare_room(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * N_DEVICES; i++) {
        const bool has_room = i / N_DEVICES;
        ps_engine *engine = start(i % N_DEVICES, SETTINGS("step-tokens", "100", "state-cache-mib",
                                                          has_room ? "20" : "3"));
        assert_int_equal(cached_tokens(engine, 0, 100, 1), 0);
        assert_int_equal(cached_tokens(engine, 2000, 2000, 2), 0);
        assert_int_equal(cached_tokens(engine, 0, 100, 1), 64);
        assert_int_equal(cached_tokens(engine, 1100, 1200, 3), has_room ? 1024 : 0);
        ps_engine_destroy(engine);
    }
}

static void many_replies_do_not_evict_the_prompt_that_they_share(void **state)
{
    (void)state;
    ps_engine *engine = start(2, SETTINGS("parallel", "6", "state-cache-mib", "4"));
    int32_t prompt[MAX_PROMPT];
    reply replies[6];
    cached_tokens(engine, 120, 120, 0);
    for (uint32_t i = 0; i < PS_COUNT(replies); i++) {
        ps_request request = forking(engine, prompt, 120, 120, i);
        request.max_tokens = 200;
        submit(engine, request, &replies[i]);
    }
    finish_all(engine);
    assert_int_equal(cached_tokens(engine, 120, 120, 0), 96);
    ps_engine_destroy(engine);
}

static void nothing_is_saved_for_a_request_without_the_cache(void **state)
{
    (void)state;
    ps_engine *engine = start(3, SETTINGS("parallel", "1"));
    int32_t prompt[MAX_PROMPT];
    ps_request request = make_request(engine, prompt, 600, 100, 1);
    request.use_prefix_cache = false;
    run_and_check(engine, request);
    assert_int_equal(mock_of(engine)->n_saves, 0);
    ps_engine_destroy(engine);
}

static void bad_logits_take_their_snapshots_out_of_the_cache(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "1"));
        int32_t prompt[MAX_PROMPT];
        const ps_request request = forking(engine, prompt, 0, 600, 1);
        mock_of(engine)->poison_token = prompt[10];
        assert_int_equal(run_alone(engine, request).finish, PS_FINISH_ERROR);
        assert_true(mock_of(engine)->n_saves > 0);
        assert_int_equal(ps_scheduler_snapshots(engine->scheduler).n_stored, 0);
        ps_engine_destroy(engine);
    }
}

static void random_traffic_finds_its_own_states(void **state)
{
    (void)state;
    client *clients = test_calloc(TRAFFIC_REQUESTS, sizeof *clients);
    int64_t n_hits = 0, n_restores = 0, n_evicted = 0, n_preemptions = 0;
    for (unsigned seed = 0; seed < 400; seed++) {
        unsigned random = seed;
        ps_settings *settings = SETTINGS("ctx-size", "200");
        settings->parallel = 1 + rand_r(&random) % 6;
        settings->step_tokens = 1 + rand_r(&random) % 160;
        settings->cache_tokens = TRAFFIC_CONTEXT + rand_r(&random) % 500;
        settings->state_cache_mib = (ps_optional_integer){true, rand_r(&random) % 10};
        ps_engine *engine = start((int)seed % N_DEVICES, settings);
        run_random_traffic(engine, clients, &random);
        for (int i = 0; i < TRAFFIC_REQUESTS; i++) {
            assert_reply(&clients[i].found, &clients[i].expected);
            n_hits += clients[i].found.n_cached > 0;
        }
        n_restores += mock_of(engine)->n_restores;
        n_evicted += ps_scheduler_snapshots(engine->scheduler).n_evicted;
        n_preemptions += ps_scheduler_preemptions(engine->scheduler);
        ps_engine_destroy(engine);
    }
    /* Pre-empted sequences restore too. */
    assert_true(n_hits > 100 && n_restores > n_hits + 100 && n_evicted > 100);
    assert_true(n_preemptions > 100);
    test_free(clients);
}

/* ---- Sizing ---- */

static void add_line(void *lines, const char *line)
{
    ps_buffer_printf(lines, "%s\n", line);
}

static void states_follow_the_settings_and_the_free_memory(void **state)
{
    (void)state;
    enum { CLI, CPU_SERVER, GPU_SERVER, UNSET = -1 };
    /* The weights take 100 MB, and the least cache 16. No slots means a refusal. */
    static const struct {
        int32_t user, free_mb, parallel, mib;
        int32_t n_slots, n_snapshots;
        const char *words; /* of the notices or the refusal */
    } cases[] = {
        {CLI, 9000, 1, UNSET, 1, 4, NULL},
        {CLI, 9000, 1, 0, 1, 0, NULL},
        {CLI, 9000, 2, 100, 2, 100, NULL},
        {CLI, 118, 1, UNSET, 1, 0, "no prefix cache: a snapshot of 1.0 MB doesn't fit in memory"},
        {CPU_SERVER, 9000, 0, UNSET, 64, 256, "each of 64 requests at once and 256 snapshots"},
        {CPU_SERVER, 9000, 1, UNSET, 1, 64, "each of 1 requests"},
        {CPU_SERVER, 300, 0, UNSET, 16, 15, "parallel: 16 of the usual 64"},
        {GPU_SERVER, 300, 0, UNSET, 32, 31, "parallel: 32 of the usual 64"},
        {CPU_SERVER, 140, 0, UNSET, 2, 3, "parallel: 2 of"},
        {GPU_SERVER, 184, 64, UNSET, 64, 0, "no prefix cache"},
        {GPU_SERVER, 183, 64, UNSET, 0, 0, "states of 64 requests and 0 snapshots 67.1 MB"},
        {GPU_SERVER, 300, 0, 200, 0, 0, "326.8 MB needed (weights 100.0 MB, cache of 512 tokens"},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_buffer said = {0};
        ps_error error;
        ps_settings *settings = SETTINGS("ctx-size", "512");
        settings->is_serving = cases[i].user != CLI;
        settings->parallel = cases[i].parallel;
        settings->state_cache_mib = (ps_optional_integer){cases[i].mib != UNSET, cases[i].mib};
        mock_backend *mock = mock_create(1, true);
        mock->base.is_gpu = cases[i].user == GPU_SERVER;
        mock->free_bytes = (size_t)cases[i].free_mb * 1000000;
        ps_engine *engine = open_tiny(TINY_HYBRID, settings, &mock->base);
        ps_settings_set_log(settings, add_line, &said);

        if (ps_engine_load(engine, settings, &error) != PS_OK)
            add_line(&said, error.message);
        assert_int_equal(mock->limits.max_sequences, cases[i].n_slots);
        assert_int_equal(mock->limits.n_snapshots, cases[i].n_snapshots);
        assert_true(MOCK_WEIGHT_BYTES + mock_footprint(NULL, engine->plan, &mock->limits).cache <=
                    mock->free_bytes);
        if (cases[i].words)
            assert_contains(said.data ? said.data : "", cases[i].words);
        else
            assert_int_equal(said.size, 0);
        ps_buffer_free(&said);
        ps_engine_destroy(engine);
        ps_settings_destroy(settings);
    }
}

static void a_model_without_mixers_takes_no_snapshots_and_all_slots(void **state)
{
    (void)state;
    mock_backend *mock = mock_create(1, true);
    mock->free_bytes = 120000000;
    ps_engine *engine =
        load_tiny_model(SETTINGS("parallel", "0", "state-cache-mib", "1000"), &mock->base);
    assert_int_equal(engine->limits.max_sequences, 64);
    assert_int_equal(engine->limits.n_snapshots, 0);
    ps_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chats_turn_goes_on_from_the_one_before),
        cmocka_unit_test(a_fork_and_a_prompts_end_are_both_saved_from_one_steps_rows),
        cmocka_unit_test(a_cancelled_prompt_keeps_its_work),
        cmocka_unit_test(a_long_prompt_leaves_waypoints_only_in_spare_room),
        cmocka_unit_test(many_replies_do_not_evict_the_prompt_that_they_share),
        cmocka_unit_test(nothing_is_saved_for_a_request_without_the_cache),
        cmocka_unit_test(bad_logits_take_their_snapshots_out_of_the_cache),
        cmocka_unit_test(random_traffic_finds_its_own_states),
        cmocka_unit_test(states_follow_the_settings_and_the_free_memory),
        cmocka_unit_test(a_model_without_mixers_takes_no_snapshots_and_all_slots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
