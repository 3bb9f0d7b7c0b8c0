#include "measure/ab.h"

#include <math.h>
#include <string.h>

#include "measure/statistics.h"

static ps_status check_sides(const ps_settings sides[2], ps_error *error)
{
    const ps_settings *a = &sides[0], *b = &sides[1];
    if (a->bench_repeats != b->bench_repeats || a->bench_repeats < PS_AB_LEAST_RUNS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--ab needs --repeats of %d or more, the same for both sides",
                       PS_AB_LEAST_RUNS);
    if (!a->bench_prompt_tokens != !b->bench_prompt_tokens ||
        !a->bench_decode_tokens != !b->bench_decode_tokens ||
        a->bench_batch.count != b->bench_batch.count ||
        memcmp(&a->bench_next_n, &b->bench_next_n, sizeof a->bench_next_n) != 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--ab needs the same tests on both sides, and as many batch sizes");
    return PS_OK;
}

static ps_status run_side(const ps_settings *settings, int32_t side, int32_t round,
                          ps_ab_report *report, ps_error *error)
{
    ps_log(settings, "run %d of %d, side %c", round + 1, report->n_runs, 'A' + side);
    ps_settings once = *settings;
    once.bench_repeats = 1;
    ps_bench_report run;
    if (ps_bench_run(&once, NULL, NULL, &run, error) != PS_OK)
        return ps_error_prefix(error, "side %c", 'A' + side);
    memcpy(report->devices[side], run.device, sizeof run.device);
    if (side > 0 && run.n_results != report->n_results)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--ab needs the same tests on both sides");
    report->n_results = run.n_results;
    for (int32_t i = 0; i < run.n_results; i++) {
        ps_ab_side *result = &report->results[i].sides[side];
        result->test = run.results[i].test;
        result->rates[round] = run.results[i].median;
        ps_verdict_add(&result->idle, &run.results[i].idle);
    }
    return PS_OK;
}

static void sum_up(ps_ab_result *result, int32_t n_runs)
{
    for (ps_ab_side *side = result->sides; side < result->sides + 2; side++) {
        double sorted[PS_AB_MOST_RUNS];
        memcpy(sorted, side->rates, sizeof sorted);
        side->median = ps_quantile(sorted, n_runs, 0.5);
        side->spread = (sorted[n_runs - 1] - sorted[0]) / side->median;
    }
    result->ratio = result->sides[1].median / result->sides[0].median;
    result->least_ratio = INFINITY;
    for (int32_t round = 0; round < n_runs; round++) {
        const double ratio = result->sides[1].rates[round] / result->sides[0].rates[round];
        result->least_ratio = fmin(result->least_ratio, ratio);
        result->greatest_ratio = fmax(result->greatest_ratio, ratio);
    }
}

ps_status ps_ab_run(const ps_settings sides[2], ps_ab_report *report, ps_error *error)
{
    PS_TRY(check_sides(sides, error));
    memset(report, 0, sizeof *report);
    report->n_runs = (int32_t)PS_MIN(sides[0].bench_repeats, PS_AB_MOST_RUNS);
    for (int32_t round = 0; round < report->n_runs; round++)
        for (int32_t side = 0; side < 2; side++)
            PS_TRY(run_side(&sides[side], side, round, report, error));
    for (int32_t i = 0; i < report->n_results; i++)
        sum_up(&report->results[i], report->n_runs);
    return PS_OK;
}
