/* The tuner's parts: the cap's rule, the comparison of routes, and the logits that it times. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>

#include "engine_fixture.h"
#include "measure/compare.h"
#include "measure/tune_inputs.h"

typedef struct {
    ps_tune_vocabulary at[PS_TUNING_N_VOCABULARIES];
} grid;

/* Ties wherever the rule looks, which are wins. The other filters' cells are 0, and would lose. */
static grid all_tied(void)
{
    grid tied = {0};
    for (int32_t i = 0; i < PS_TUNING_N_VOCABULARIES; i++) {
        for (int32_t batch = 0; batch < PS_TUNE_N_BATCHES; batch++)
            for (int32_t shape = 0; shape < PS_TUNE_N_SHAPES; shape++)
                tied.at[i].cells[batch][PS_TUNE_JOINT][shape].decode.ratio = 1;
        if (i >= 2)
            tied.at[i].end_to_end = (ps_route_times){.select_us = 90, .rejection_us = 90};
    }
    return tied;
}

static const int32_t cap_below[] = {0, 32768, 65536, 128256};

static void test_one_losing_cell_ends_the_cap_whatever_wins_above_it(void **state)
{
    (void)state;
    const grid tied = all_tied();
    assert_int_equal(ps_tune_cap(tied.at), 152064);
    const float losing[] = {0.9999f, 0, NAN};
    for (int32_t i = 0; i < PS_TUNING_N_VOCABULARIES; i++)
        for (int32_t batch = 0; batch < PS_TUNE_N_BATCHES; batch++)
            for (int32_t shape = 0; shape < PS_TUNE_N_SHAPES; shape++)
                for (size_t k = 0; k < PS_COUNT(losing); k++) {
                    grid one_loss = tied;
                    ps_tune_cell *cell = &one_loss.at[i].cells[batch][PS_TUNE_JOINT][shape];
                    cell->decode.ratio = losing[k];
                    cell->isolated.ratio = 3;
                    assert_int_equal(ps_tune_cap(one_loss.at), cap_below[i]);
                }
}

static void test_large_vocabularies_need_confirming(void **state)
{
    (void)state;
    for (int32_t i = 2; i < PS_TUNING_N_VOCABULARIES; i++) {
        grid slower = all_tied(), unconfirmed = all_tied();
        slower.at[i].end_to_end.rejection_us = 91;
        unconfirmed.at[i].end_to_end = (ps_route_times){0};
        assert_int_equal(ps_tune_cap(slower.at), cap_below[i]);
        assert_int_equal(ps_tune_cap(unconfirmed.at), cap_below[i]);
    }
}

/* ---- Comparing routes, with times that are made up ---- */

typedef struct {
    ps_compare_run runs[12];
    int32_t n_runs;
} record;

static ps_status pretend(void *user, const ps_compare_run *run, double *seconds, ps_error *error)
{
    static const double select_us[] = {9000, 30, 20, 500, 24, 22};
    (void)error;
    record *seen = user;
    seen->runs[seen->n_runs++] = *run;
    *seconds = run->n_steps * 1e-6 * (run->route == PS_ROUTE_SELECT ? select_us[run->number] : 20);
    return PS_OK;
}

static void test_routes_alternate_and_outliers_do_not_count(void **state)
{
    (void)state;
    ps_error error;
    ps_route_times times;
    record seen = {0};
    assert_ok(ps_compare_routes(pretend, &seen, (ps_compare_budget){1e6, 1, 5}, &times, &error),
              &error);
    assert_int_equal(seen.n_runs, 12);
    for (int32_t i = 0; i < seen.n_runs; i++) {
        assert_int_equal(seen.runs[i].route,
                         "SRRS"[i % 4] == 'S' ? PS_ROUTE_SELECT : PS_ROUTE_REJECTION);
        assert_int_equal(seen.runs[i].number, i / 2);
        assert_int_equal(seen.runs[i].n_steps, i < 2 ? 1 : PS_TUNE_MAX_STEPS);
    }
    /* After the first pair the ratios are 1, 1.1, 1.2, 1.5 and 25. */
    assert_true(fabsf(times.ratio - 1.2f) < 1e-6f && fabsf(times.spread - 0.4f) < 1e-6f);
    assert_true(fabsf(times.select_us - 24) < 1e-4f && fabsf(times.rejection_us - 20) < 1e-4f);

    seen.n_runs = 0;
    assert_ok(ps_compare_routes(pretend, &seen, (ps_compare_budget){0, 2, 5}, &times, &error),
              &error);
    assert_int_equal(seen.n_runs, 4);
    assert_true(fabsf(times.select_us - 4515) < 0.01f);
}

/* ---- Logits ---- */

enum { SIZE = 32768 };

static double first_share(const float *logits, int32_t *first)
{
    *first = 0;
    for (int32_t token = 0; token < SIZE; token++)
        *first = logits[token] > logits[*first] ? token : *first;
    double total = 0;
    for (int32_t token = 0; token < SIZE; token++)
        total += exp((double)logits[token] - logits[*first]);
    return 1 / total;
}

static void test_written_logits_are_peaked_or_flat(void **state)
{
    (void)state;
    static float logits[SIZE];
    int32_t first, earlier_first = 0;
    for (uint64_t row = 0; row < PS_TUNE_MAX_BATCH; row++) {
        ps_tune_logits(PS_TUNE_FLAT, row, SIZE, logits);
        assert_true(first_share(logits, &first) < 0.005);
        ps_tune_logits(PS_TUNE_PEAKED, row, SIZE, logits);
        const double share = first_share(logits, &first);
        assert_true(share > 0.3 && share < 0.7);
        assert_int_not_equal(first, earlier_first);
        earlier_first = first;
    }
}

static double mean_first_share(ps_tune_shape shape)
{
    ps_error error;
    ps_engine *engine;
    ps_settings *settings = SETTINGS("device", "cpu", "threads", "1");
    assert_ok(ps_tune_engine(settings, PS_TUNE_SMALL_MODEL, SIZE, shape, &engine, &error), &error);
    double sum = 0;
    enum { N_PROMPTS = 32 };
    for (uint32_t seed = 0; seed < N_PROMPTS; seed++) {
        int32_t prompt[2];
        ps_request request = make_request(engine, prompt, 2, 1, seed);
        request.sampling.temperature = 0;
        sum += expf(run_alone(engine, request).logprobs[0]);
    }
    ps_engine_destroy(engine);
    ps_settings_destroy(settings);
    return sum / N_PROMPTS;
}

static void test_the_models_logits_are_peaked_or_flat(void **state)
{
    (void)state;
    const double peaked = mean_first_share(PS_TUNE_PEAKED);
    assert_true(peaked > 0.3 && peaked < 0.7);
    assert_true(mean_first_share(PS_TUNE_FLAT) < 0.005);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_one_losing_cell_ends_the_cap_whatever_wins_above_it),
        cmocka_unit_test(test_large_vocabularies_need_confirming),
        cmocka_unit_test(test_routes_alternate_and_outliers_do_not_count),
        cmocka_unit_test(test_written_logits_are_peaked_or_flat),
        cmocka_unit_test(test_the_models_logits_are_peaked_or_flat),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
