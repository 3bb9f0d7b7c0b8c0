/* Drafts in the scheduler, on a mock device, and the choice of their number. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <math.h>

#include "measure/trial.h"
#include "mock_traffic.h"

typedef struct {
    tiny_kind target;
    const char *drafter;
    tiny_kind draft_model;
    int32_t draft_positions;
} pairing;

static const pairing PAIRINGS[] = {
    {TINY_SPARSE, "mtp", 0, 0},
    {TINY_DENSE, "draft", TINY_DENSE, MODEL_CONTEXT},
    {TINY_HYBRID, "draft", TINY_DENSE, 150},
    {TINY_DENSE, "draft", TINY_HYBRID, MODEL_CONTEXT},
    {TINY_HYBRID, "draft", TINY_HYBRID, MODEL_CONTEXT},
};

static ps_engine *start(const pairing *pair, int device, ps_settings *settings)
{
    ps_error error;
    const tiny_config draft = write_tiny_config(pair->draft_model, pair->draft_positions);
    assert_ok(ps_settings_set(settings, "speculate", pair->drafter, &error), &error);
    settings->draft_model = pair->draft_positions ? draft.path : NULL;
    ps_engine *engine = load_tiny(pair->target, settings, &mock_device(device)->base);
    unlink(draft.path);
    return engine;
}

static void random_traffic_gives_the_tokens_of_plain_decoding(void **state)
{
    (void)state;
    client *clients = test_calloc(TRAFFIC_REQUESTS, sizeof *clients);
    int n_moved = 0, n_redraws = 0, n_hits = 0, n_preemptions = 0, n_restores = 0;
    for (unsigned seed = 0; seed < 240; seed++) {
        unsigned random = seed;
        const int device = (int)seed % N_DEVICES;
        ps_settings *settings = SETTINGS("ctx-size", "200");
        settings->parallel = 1 + rand_r(&random) % 6;
        settings->step_tokens = 1 + rand_r(&random) % 80;
        settings->cache_tokens = TRAFFIC_CONTEXT + rand_r(&random) % 250;
        settings->draft_max = 1 + rand_r(&random) % PS_MAX_DRAFTS;
        settings->draft_min = rand_r(&random) % 2 ? 0 : rand_r(&random) % (settings->draft_max + 1);
        ps_engine *engine =
            start(&PAIRINGS[seed / N_DEVICES % PS_COUNT(PAIRINGS)], device, settings);
        mock_backend *mock = mock_of(engine);
        mock->wrong_drafts = rand_r(&random) % 60;
        run_random_traffic(engine, clients, &random);
        for (int i = 0; i < TRAFFIC_REQUESTS; i++) {
            assert_reply(&clients[i].found, &clients[i].expected);
            assert_true(clients[i].found.n_accepted <= clients[i].found.n_drafted);
            n_hits += clients[i].found.n_cached > 0;
        }
        /* Only a device that both runs ahead and shares replies' pages can outrun the books. */
        if (engine->backend->steps_in_flight == 1)
            assert_int_equal(mock->n_misread, 0);
        n_moved += mock->n_moved_spans;
        n_redraws += mock->n_redraws;
        n_restores += mock->n_restores;
        n_preemptions += (int)ps_scheduler_preemptions(engine->scheduler);
        ps_engine_destroy(engine);
    }
    assert_true(n_moved > 1000 && n_redraws > 100 && n_hits > 100);
    assert_true(n_preemptions > 100 && n_restores > 20);
    test_free(clients);
}

static void every_depth_sees_drafts_stand_and_fall(void **state)
{
    (void)state;
    for (int i = 0; i < N_DEVICES * PS_MAX_DRAFTS; i++) {
        const int32_t depth = 1 + i / N_DEVICES;
        ps_settings *settings = SETTINGS("parallel", "1");
        settings->draft_min = settings->draft_max = depth;
        ps_engine *engine = start(&PAIRINGS[i % PS_COUNT(PAIRINGS)], i % N_DEVICES, settings);
        mock_of(engine)->wrong_drafts = 20;
        int64_t n_drafted = 0, n_accepted = 0;
        for (uint32_t seed = 0; seed < 30; seed++) {
            int32_t prompt[5];
            const reply found = run_and_check(engine, make_request(engine, prompt, 5, 140, seed));
            n_drafted += found.n_drafted;
            n_accepted += found.n_accepted;
        }
        const ps_draft_counts counts = ps_scheduler_drafts(engine->scheduler);
        for (int32_t place = 0; place < PS_MAX_DRAFTS; place++) {
            n_drafted -= counts.n_drafted[place];
            n_accepted -= counts.n_accepted[place];
            assert_int_equal(counts.n_drafted[place] > 0, place < depth);
        }
        assert_true(n_drafted == 0 && n_accepted == 0);
        assert_both_verdicts(&counts, depth);
        assert_int_equal(mock_of(engine)->n_misread, 0);
        ps_engine_destroy(engine);
    }
}

/* It strikes each step in turn, so also amid drafts that stand and at a reply's last token. */
static void no_memory_for_a_text_ends_only_its_request(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * N_DEVICES; i++) {
        ps_engine *engine = start(&PAIRINGS[0], i % N_DEVICES,
                                  SETTINGS("parallel", "2", "draft-min", "3", "draft-max", "3"));
        int32_t prompt[5];
        ps_request request = make_request(engine, prompt, 5, 13, 1);
        request.mask = i / N_DEVICES ? sparse_mask : NULL;
        const reply expected = expected_reply(engine, &request);
        for (int n_sound_steps = 0;; n_sound_steps++) {
            reply first, second;
            submit(engine, request, &first);
            submit(engine, request, &second);
            for (int j = 0; j < n_sound_steps; j++)
                step(engine);
            if (first.finish != PS_FINISH_NONE)
                break;
            engine->text.failed = true;
            finish_all(engine);
            assert_int_equal(first.finish, PS_FINISH_ERROR);
            assert_string_equal(first.error, "out of memory");
            assert_reply(&second, &expected);
        }
        ps_engine_destroy(engine);
    }
}

static void a_draft_model_reads_a_cached_prompt_only_once(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        ps_engine *engine = start(&PAIRINGS[1], device,
                                  SETTINGS("parallel", "1", "draft-min", "1", "draft-max", "1"));
        int32_t prompt[200];
        const ps_request request = make_request(engine, prompt, 200, 20, 1);
        const reply first = run_and_check(engine, request);
        const int32_t n_rows = mock_of(engine)->n_drafter_rows;
        assert_true(n_rows > 200 && first.n_accepted == first.n_drafted && first.n_drafted > 0);
        assert_int_equal(run_and_check(engine, request).n_cached, 192);
        assert_in_range(mock_of(engine)->n_drafter_rows - n_rows, 8, 30);
        assert_int_equal(mock_of(engine)->n_misread, 0);
        ps_engine_destroy(engine);
    }
}

static void a_benchmark_gets_the_acceptance_that_it_imposes(void **state)
{
    (void)state;
    for (int device = 0; device < N_DEVICES; device++) {
        const ps_bench_test test = {PS_BENCH_DECODE, .batch = 6, .n_tokens = 1500, .depth = 50};
        ps_settings *settings =
            SETTINGS("parallel", "6", "draft-min", "2", "draft-max", "2", "acceptance", "0.8");
        ps_engine *engine = start(&PAIRINGS[0], device, settings);
        /* The host takes draws that the device has overruled, which the mock would object to. */
        mock_of(engine)->wrong_drafts = 0;
        ps_trial trial;
        ps_error error;
        assert_ok(ps_trial_run(engine, &test, 1, &trial, &error), &error);
        assert_int_equal(trial.n_drafted, 2 * 6 * trial.n_steps);
        assert_int_equal(trial.n_tokens, 6 * trial.n_steps + trial.n_accepted);
        assert_float_equal(trial.n_tokens / 6 / trial.n_steps, 1 + 0.8 + 0.8 * 0.8, 0.05);
        ps_engine_destroy(engine);
    }
}

/* ---- Lookup ---- */

static void lookup_follows_the_longest_match(void **state)
{
    (void)state;
    static const struct {
        int32_t tokens[20], n_tokens;
        int32_t guesses[4]; /* all 0 without a match */
    } cases[] = {
        {{1, 2, 3, 4, 5, 6, 1, 2}, 8, {3, 4, 5, 6}},
        {{1, 2, 3, 4, 5, 6, 7, 2}, 8, {0}},
        {{9, 1, 2, 3, 4, 8, 1, 2, 7, 7, 9, 1, 2}, 13, {3, 4, 8, 1}},
        {{5, 1, 2, 1, 2}, 5, {1, 2, 1, 2}},
        {{7, 7, 7}, 3, {7, 7, 7, 7}},
        {{7}, 1, {0}},
    };
    for (size_t i = 0; i < 2 * PS_COUNT(cases); i++) {
        const int32_t *tokens = cases[i / 2].tokens, n_tokens = cases[i / 2].n_tokens;
        ps_record own = {0}, shared = {0};
        ps_lookup lookup;
        assert_true(ps_lookup_init(&lookup, 1000));
        ps_lookup_read(&lookup, tokens, n_tokens, i % 2 ? n_tokens : 1, &own, &shared);
        assert_int_equal(lookup.length > 0, cases[i / 2].guesses[0] > 0);
        for (int32_t ahead = 0; lookup.length > 0 && ahead < 4; ahead++)
            assert_int_equal(ps_lookup_guess(&lookup, tokens, ahead), cases[i / 2].guesses[ahead]);
        ps_lookup_free(&lookup);
    }
}

/* The smallest table, in which hashes collide all the time. */
static void a_match_is_always_true_and_earlier(void **state)
{
    (void)state;
    enum { N_TOKENS = 400 };
    int n_matches = 0;
    for (unsigned seed = 0; seed < 50; seed++) {
        unsigned random = seed;
        int32_t tokens[N_TOKENS];
        ps_record own = {0}, shared = {0};
        ps_lookup lookup;
        assert_true(ps_lookup_init(&lookup, 1));
        for (int32_t end = 1; end <= N_TOKENS; end++) {
            tokens[end - 1] = rand_r(&random) % (int32_t)(2 + seed);
            ps_lookup_read(&lookup, tokens, end, 1, &own, &shared);
            if (lookup.length == 0)
                continue;
            assert_in_range(lookup.source, lookup.length, end - 1);
            assert_memory_equal(tokens + lookup.source - lookup.length,
                                tokens + end - lookup.length, lookup.length * sizeof *tokens);
            n_matches++;
        }
        ps_lookup_free(&lookup);
    }
    assert_true(n_matches > 1000);
}

/* ---- Depth ---- */

typedef struct {
    ps_depth depth;
    ps_record own, shared;
    unsigned random;
    double reading; /* plain steps that a drafter takes to catch up after a pause */
    int n_paused;
} simulation;

static double uniform(simulation *run)
{
    return rand_r(&run->random) / (RAND_MAX + 1.);
}

/* Tokens for the time of a plain step, on a device whose clock is noisy. */
static double simulate(simulation *run, double acceptance, double slope, int n_steps)
{
    double n_tokens = 0, time = 0;
    for (int step = 0; step < n_steps; step++) {
        ps_depth_offer offer = {.most = PS_MAX_DRAFTS, .needs_probes = true};
        ps_record_draft_chances(&run->own, &run->shared, offer.chances);
        ps_depth_begin_step(&run->depth, 1);
        const int32_t n_drafts = ps_depth_choose(&run->depth, &offer);
        bool stands = true;
        for (int i = 0; stands && i < n_drafts; i++) {
            stands = uniform(run) < acceptance;
            ps_record_add_draft(&run->own, &run->shared, i, stands);
            if (stands)
                ps_depth_reward(&run->depth);
            n_tokens += stands;
        }
        const bool reads = run->reading > 0 && n_drafts > 0 && run->n_paused > PS_MAX_DRAFTS;
        run->n_paused = n_drafts > 0 ? 0 : run->n_paused + 1;
        const double cost = 1 + slope * n_drafts + (reads ? run->reading : 0);
        const double noise = uniform(run) < 0.02 ? 3 : 0.95 + 0.1 * uniform(run);
        ps_depth_time_step(&run->depth, (ps_step_load){1, n_drafts, 0, reads}, 0.01 * cost * noise);
        n_tokens++;
        time += cost;
    }
    return n_tokens / time;
}

static double best_speedup(double acceptance, double slope)
{
    double best = 1, n_tokens = 1;
    for (int n_drafts = 1; n_drafts <= PS_MAX_DRAFTS; n_drafts++) {
        n_tokens += pow(acceptance, n_drafts);
        best = fmax(best, n_tokens / (1 + slope * n_drafts));
    }
    return best;
}

static simulation start_simulation(bool is_gpu, unsigned seed)
{
    return (simulation){ps_depth_start(is_gpu, 0.05f), .random = seed,
                        .shared = ps_record_prior((const float[]){0.8f, 0.7f, 0.7f, 0.7f})};
}

static void the_depth_loses_little_and_gains_most_of_what_there_is(void **state)
{
    (void)state;
    static const double slopes[] = {0.02, 0.1, 0.3, 0.6, 1.1};
    for (int i = 0; i < 2 * 11 * (int)PS_COUNT(slopes); i++) {
        const double acceptance = i / 2 % 11 * 0.099, slope = slopes[i / 22];
        simulation run = start_simulation(i % 2, i);
        const double speedup = simulate(&run, acceptance, slope, 4000);
        if (speedup < 0.97 || speedup < 0.88 * best_speedup(acceptance, slope))
            fail_msg("%.3f of %.3f at acceptance %g and slope %g", speedup,
                     best_speedup(acceptance, slope), acceptance, slope);
    }
}

static void the_depth_recovers_when_drafts_pay_again(void **state)
{
    (void)state;
    simulation run = start_simulation(true, 1);
    assert_true(simulate(&run, 0, 0.2, 3000) > 0.97);
    simulate(&run, 0.9, 0.2, 500);
    assert_true(simulate(&run, 0.9, 0.2, 1000) > 0.9 * best_speedup(0.9, 0.2));
    simulate(&run, 0.9, 1.5, 200); /* a steady depth is checked only now and then */
    assert_true(simulate(&run, 0.9, 1.5, 3000) > 0.97);
}

static void probes_pay_for_a_draft_model_s_reading(void **state)
{
    (void)state;
    for (int i = 0; i < 64; i++) {
        simulation run = start_simulation(true, i);
        run.reading = 0.5 * (1 + i % 8);
        assert_true(simulate(&run, 0, 0.3, 4000) > 0.97);
        assert_true(simulate(&run, 0.2, 0.3, 4000) > 0.97);
        simulate(&run, 0.9, 0.3, 2000);
        assert_true(simulate(&run, 0.9, 0.3, 1000) > 0.9 * best_speedup(0.9, 0.3));
    }
}

/* Of 32 sequences the first `n_good` have this acceptance, and the others none. Any draft adds a
 * quarter to a step. Returns each one's tokens for the time of a plain step. */
static double simulate_batch(int n_good, double acceptance, unsigned seed)
{
    enum { N_SEQUENCES = 32, N_STEPS = 500 };
    simulation run = start_simulation(true, seed);
    ps_record records[N_SEQUENCES] = {0};
    double n_tokens = N_SEQUENCES * N_STEPS, time = 0;
    for (int step = 0; step < N_STEPS; step++) {
        ps_step_load load = {.n_decoding = N_SEQUENCES};
        ps_depth_begin_step(&run.depth, N_SEQUENCES);
        int32_t n_drafts[N_SEQUENCES];
        for (int i = 0; i < N_SEQUENCES; i++) {
            ps_depth_offer offer = {.most = PS_MAX_DRAFTS, .needs_probes = true};
            ps_record_draft_chances(&records[i], &run.shared, offer.chances);
            load.n_drafts += n_drafts[i] = ps_depth_choose(&run.depth, &offer);
        }
        for (int i = 0; i < N_SEQUENCES; i++) {
            bool stands = true;
            for (int j = 0; stands && j < n_drafts[i]; j++) {
                stands = i < n_good && uniform(&run) < acceptance;
                ps_record_add_draft(&records[i], &run.shared, j, stands);
                if (stands)
                    ps_depth_reward(&run.depth);
                n_tokens += stands;
            }
        }
        const double cost = 1 + (load.n_drafts ? 0.25 + 0.25 * load.n_drafts / N_SEQUENCES : 0);
        ps_depth_time_step(&run.depth, load, 0.004 * cost * (0.98 + 0.04 * uniform(&run)));
        time += cost;
    }
    return n_tokens / N_SEQUENCES / time;
}

static void a_few_drafts_do_not_slow_a_whole_batch(void **state)
{
    (void)state;
    for (int n_good = 1; n_good <= 32; n_good *= 2) {
        for (int tenths = 0; tenths < 10; tenths++) {
            const double speedup = simulate_batch(n_good, tenths / 10., n_good + tenths);
            if (speedup < 0.97)
                fail_msg("%.3f with %d sequences at acceptance 0.%d", speedup, n_good, tenths);
        }
    }
    assert_true(simulate_batch(32, 0.9, 1) > 1.7); /* the best depth gives 1.90 */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_traffic_gives_the_tokens_of_plain_decoding),
        cmocka_unit_test(every_depth_sees_drafts_stand_and_fall),
        cmocka_unit_test(no_memory_for_a_text_ends_only_its_request),
        cmocka_unit_test(a_draft_model_reads_a_cached_prompt_only_once),
        cmocka_unit_test(a_benchmark_gets_the_acceptance_that_it_imposes),
        cmocka_unit_test(lookup_follows_the_longest_match),
        cmocka_unit_test(a_match_is_always_true_and_earlier),
        cmocka_unit_test(the_depth_loses_little_and_gains_most_of_what_there_is),
        cmocka_unit_test(the_depth_recovers_when_drafts_pay_again),
        cmocka_unit_test(probes_pay_for_a_draft_model_s_reading),
        cmocka_unit_test(a_few_drafts_do_not_slow_a_whole_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
