/* The pool of pages for sliding windows in the scheduler and in sizing, on a mock device. There a
 * page takes 1 MB for layers with a window, and 1 MB for those without. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "measure/trial.h"
#include "mock_prefixes.h"

enum { WINDOW = 128 };

/* Gives the window to the last attention op of the target or its drafter. */
static void set_window(ps_engine *engine, bool of_drafter, int32_t window)
{
    ps_plan *plan = ps_model_edit_plan(engine->model);
    ps_op *op = plan->ops + (of_drafter ? plan->n_ops : plan->target.n_ops) - 1;
    while (op->kind != PS_OP_ATTENTION)
        op--;
    op->attention.window = window;
}

static ps_engine *load(ps_engine *engine, ps_settings *settings)
{
    ps_error error;
    assert_ok(ps_engine_load(engine, settings, &error), &error);
    ps_settings_destroy(settings);
    return engine;
}

static ps_engine *start(int device, ps_settings *settings)
{
    ps_engine *engine = open_tiny_model(settings, &mock_device(device)->base);
    set_window(engine, false, WINDOW);
    return load(engine, settings);
}

/* Before the engine's first request. Sizing would never choose so small a pool. */
static void resize_pool(ps_engine *engine, int32_t n_window_pages)
{
    mock_backend *mock = mock_of(engine);
    engine->limits.n_window_pages = mock->limits.n_window_pages = n_window_pages;
    free(mock->window_cache);
    mock->window_cache = calloc((size_t)n_window_pages * PS_PAGE_TOKENS, sizeof(mock_cell));
    ps_scheduler_destroy(engine->scheduler);
    engine->scheduler =
        ps_scheduler_create(&engine->limits, engine->backend, engine->plan, &engine->speculation);
}

/* ---- Which prompts find their windows ---- */

static void a_next_turn_and_a_second_reply_go_on_from_the_cache(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * N_DEVICES; i++) {
        ps_engine *engine =
            start(i % N_DEVICES, SETTINGS("parallel", "1", "state-cache-mib", "20"));
        assert_in_range(engine->limits.n_window_pages, 1, 1000 / PS_PAGE_TOKENS);
        check_chat(engine, (chat){900, 250, 400, .n_turns = 3, .keeps_replies = i / N_DEVICES,
                                  .asks_twice = true});
    }
}

static void a_shared_prompt_is_found_at_once_before_short_questions(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "1", "state-cache-mib", "30"));
        assert_int_equal(cached_tokens(engine, 1500, 1700, 1), 0);
        assert_int_equal(cached_tokens(engine, 0, 1500, 2), 0); /* longer than the pool */
        for (uint32_t seed = 3; seed < 12; seed++)
            assert_int_equal(cached_tokens(engine, 1500, 1700, seed), 1472);
        ps_engine_destroy(engine);
    }
}

static void before_long_texts_it_is_found_from_its_third_use_or_with_swa_full(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * N_DEVICES; i++) {
        const bool is_full = i / N_DEVICES;
        ps_engine *engine = start(i % N_DEVICES, SETTINGS("parallel", "1", "state-cache-mib", "20",
                                                          "swa-full", is_full ? "on" : "off"));
        assert_int_equal(cached_tokens(engine, 500, 1800, 1), 0);
        assert_int_equal(cached_tokens(engine, 500, 1800, 2), is_full ? 480 : 0);
        for (uint32_t seed = 3; seed < 6; seed++)
            assert_int_equal(cached_tokens(engine, 500, 1800, seed), 480);
        ps_engine_destroy(engine);
    }
}

static void a_cancelled_prompt_keeps_its_work(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("step-tokens", "100", "state-cache-mib", "0"));
        int32_t prompt[MAX_PROMPT];
        reply cancelled;
        submit(engine, make_request(engine, prompt, 2000, 1, 1), &cancelled);
        for (int i = 0; i < 10; i++)
            step(engine);
        assert_true(ps_scheduler_cache_usage(engine->scheduler) > 0.3);
        ps_engine_cancel(engine, cancelled.id);
        cancelled.was_cancelled = true;
        assert_true(ps_scheduler_cache_usage(engine->scheduler) == 0);
        assert_int_equal(cached_tokens(engine, 0, 2000, 1), 992);
        ps_engine_destroy(engine);
    }
}

/* ---- Random traffic ---- */

typedef struct {
    tiny_kind target;
    const char *drafter;
    int32_t draft_positions;
    bool drafter_has_window;
} pairing;

/* A page that is let go too early seldom finds a new owner in time for the mock to notice. */
static void check_windows_are_held(void *user)
{
    const ps_engine *engine = user;
    const int32_t window = ps_plan_paged_window(engine->plan);
    for (int32_t slot = 0; slot < engine->limits.max_sequences; slot++) {
        const ps_sequence *sequence = ps_scheduler_slot(engine->scheduler, slot);
        if (!sequence)
            continue;
        const ps_page_table *table = &sequence->table;
        assert_in_range(table->window_begin * PS_PAGE_TOKENS, 0,
                        PS_MAX(table->n_committed - window + 1, 0));
        assert_true(table->window_end * PS_PAGE_TOKENS >= sequence->n_scheduled);
    }
}

/* With a window of any size, and a pool from the least that works. */
static ps_engine *start_at_random(const pairing *pair, int device, unsigned *random)
{
    const tiny_config draft = write_tiny_config(TINY_DENSE, pair->draft_positions);
    ps_settings *settings = SETTINGS("ctx-size", "200", "speculate", pair->drafter);
    settings->draft_model = pair->draft_positions ? draft.path : NULL;
    settings->parallel = 1 + rand_r(random) % 6;
    settings->step_tokens = 1 + rand_r(random) % 120;
    settings->cache_tokens = TRAFFIC_CONTEXT + rand_r(random) % 800;
    settings->draft_max = 1 + rand_r(random) % PS_MAX_DRAFTS;
    settings->draft_min = rand_r(random) % 2 ? 0 : rand_r(random) % (settings->draft_max + 1);
    ps_engine *engine = open_tiny(pair->target, settings, &mock_device(device)->base);
    unlink(draft.path);
    const int32_t near_a_page_end = PS_PAGE_TOKENS * (1 + rand_r(random) % 2) + rand_r(random) % 3;
    set_window(engine, false, rand_r(random) % 2 ? near_a_page_end : 1 + rand_r(random) % 80);
    if (pair->drafter_has_window)
        set_window(engine, true, 1 + rand_r(random) % 80);
    load(engine, settings);
    const int32_t n_more = rand_r(random) % 3 ? rand_r(random) % 14 : 0;
    resize_pool(engine, ps_window_share(ps_plan_paged_window(engine->plan)) + n_more);
    mock_of(engine)->wrong_drafts = rand_r(random) % 60;
    engine->on_planned = check_windows_are_held;
    engine->on_planned_user = engine;
    return engine;
}

static void random_traffic_finds_its_own_windows(void **state)
{
    (void)state;
    static const pairing pairings[] = {
        {TINY_DENSE, "off", 0, false},
        {TINY_HYBRID, "off", 0, false},
        {TINY_DENSE, "draft", MODEL_CONTEXT, false},
        {TINY_DENSE, "draft", MODEL_CONTEXT, true},
        {TINY_HYBRID, "draft", MODEL_CONTEXT, true},
        {TINY_DENSE, "draft", 150, true},
    };
    client *clients = test_calloc(TRAFFIC_REQUESTS, sizeof *clients);
    int64_t n_hits = 0, n_preemptions = 0, n_moved = 0, n_restores = 0;
    for (unsigned seed = 0; seed < 240; seed++) {
        unsigned random = seed;
        const pairing *pair = &pairings[seed / N_DEVICES % PS_COUNT(pairings)];
        ps_engine *engine = start_at_random(pair, (int)seed % N_DEVICES, &random);
        const mock_backend *mock = mock_of(engine);
        run_random_traffic(engine, clients, &random);
        for (int i = 0; i < TRAFFIC_REQUESTS; i++) {
            assert_reply(&clients[i].found, &clients[i].expected);
            n_hits += clients[i].found.n_cached > 0;
        }
        const bool keeps_up = pair->drafter_has_window && pair->draft_positions == MODEL_CONTEXT;
        if (keeps_up || engine->backend->steps_in_flight == 1)
            assert_int_equal(mock->n_misread, 0);
        n_preemptions += ps_scheduler_preemptions(engine->scheduler);
        n_moved += mock->n_moved_spans;
        n_restores += mock->n_restores;
        ps_engine_destroy(engine);
    }
    assert_true(n_hits > 100 && n_preemptions > 100 && n_moved > 100 && n_restores > 20);
    test_free(clients);
}

/* ---- Sizing ---- */

static void the_pool_follows_the_settings_and_the_free_memory(void **state)
{
    (void)state;
    enum { UNSET = -1 };
    /* The weights take 100 MB. A running window takes 6 pages, a kept one 14, and a step 2. */
    static const struct {
        int32_t free_mb, parallel, context, mib;
        int32_t n_pages, n_window_pages;
    } cases[] = {
        {9000, 1, 0, UNSET, 128, 6 + 2 + 128 / 4},
        {9000, 2, 4096, UNSET, 2 * 128, 2 * 6 + 2 + 2 * 128 / 4},
        {9000, 1, 0, 0, 128, 6 + 2},
        {9000, 1, 0, 10, 128, 6 + 2 + 10},
        {9000, 1, 0, 1000000, 128, 0},
        {9000, 4, 0, 0, 4 * 128, 4 * 6 + 2},
        {9000, 1, 192, 0, 6, 0},
        {237, 1, 4096, UNSET, 128, 6 + 2},
        {235, 1, 4096, UNSET, 0, 0},
        {276, 1, 4096, UNSET, 128, 6 + 2 + 10},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_error error;
        ps_settings *settings = SETTINGS("speculate", "off");
        settings->parallel = cases[i].parallel;
        settings->ctx_size = cases[i].context;
        settings->state_cache_mib = (ps_optional_integer){cases[i].mib != UNSET, cases[i].mib};
        mock_backend *mock = mock_create(1, true);
        mock->free_bytes = (size_t)cases[i].free_mb * 1000000;
        ps_engine *engine = open_tiny_model(settings, &mock->base);
        set_window(engine, false, WINDOW);
        if (ps_engine_load(engine, settings, &error) != PS_OK)
            assert_contains(error.message, "a context (-c) of at most 4064 tokens");
        assert_int_equal(mock->limits.n_pages, cases[i].n_pages);
        assert_int_equal(mock->limits.n_window_pages, cases[i].n_window_pages);
        ps_engine_destroy(engine);
        ps_settings_destroy(settings);
    }
}

static void memory_limits_only_the_windows_where_every_layer_slides(void **state)
{
    (void)state;
    ps_settings *settings = SETTINGS("parallel", "16");
    mock_backend *mock = mock_create(1, true);
    mock->free_bytes = 180000000;
    ps_engine *engine = open_tiny_model(settings, &mock->base);
    ps_plan *plan = ps_model_edit_plan(engine->model);
    for (ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_ATTENTION)
            op->attention.window = WINDOW;
    load(engine, settings);
    assert_int_equal(engine->limits.n_pages, 16 * MODEL_CONTEXT / PS_PAGE_TOKENS);
    assert_in_range(engine->limits.n_window_pages, 49, 50); /* of 150 MB beside the headroom */
    ps_engine_destroy(engine);
}

/* As the benchmark sizes its engine. */
static void a_window_for_each_slot_lets_a_whole_batch_decode(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(device, SETTINGS("parallel", "5", "ctx-size", "1024",
                                                   "cache-tokens", "5120", "state-cache-mib", "0"));
        assert_in_range(engine->limits.n_window_pages, 30, 34);
        const ps_bench_test test = {PS_BENCH_DECODE, .batch = 5, .n_tokens = 100, .depth = 700};
        ps_trial trial;
        ps_error error;
        assert_ok(ps_trial_run(engine, &test, 1, &trial, &error), &error);
        assert_int_equal(trial.n_steps, 100);
        assert_int_equal(ps_scheduler_preemptions(engine->scheduler), 0);
        ps_engine_destroy(engine);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_next_turn_and_a_second_reply_go_on_from_the_cache),
        cmocka_unit_test(a_shared_prompt_is_found_at_once_before_short_questions),
        cmocka_unit_test(before_long_texts_it_is_found_from_its_third_use_or_with_swa_full),
        cmocka_unit_test(a_cancelled_prompt_keeps_its_work),
        cmocka_unit_test(random_traffic_finds_its_own_windows),
        cmocka_unit_test(the_pool_follows_the_settings_and_the_free_memory),
        cmocka_unit_test(memory_limits_only_the_windows_where_every_layer_slides),
        cmocka_unit_test(a_window_for_each_slot_lets_a_whole_batch_decode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
