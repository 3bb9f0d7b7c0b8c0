#include "measure/compare.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "measure/statistics.h"
#include "measure/tune_inputs.h"

/* Runs are sized so that a budget holds about this many pairs. */
enum { WANTED_PAIRS = 16 };

/* [max_pairs + 1] each. Times are seconds for a step. */
typedef struct {
    double *select, *rejection, *ratios;
    int32_t n_pairs;
} samples;

static ps_status run_pair(ps_timed_run_fn *run, void *user, int32_t n_steps, samples *taken,
                          ps_error *error)
{
    const int32_t pair = taken->n_pairs++;
    for (int32_t turn = 0; turn < 2; turn++) {
        const bool selects = turn == pair % 2;
        const ps_compare_run one = {selects ? PS_ROUTE_SELECT : PS_ROUTE_REJECTION, pair, n_steps};
        double seconds;
        PS_TRY(run(user, &one, &seconds, error));
        (selects ? taken->select : taken->rejection)[pair] = seconds / n_steps;
    }
    taken->ratios[pair] = taken->select[pair] / taken->rejection[pair];
    return PS_OK;
}

static ps_status run_pairs(ps_timed_run_fn *run, void *user, ps_compare_budget budget,
                           samples *taken, ps_error *error)
{
    const double end = ps_system_seconds() + budget.seconds;
    const double pair_seconds = budget.seconds / PS_MIN(WANTED_PAIRS, budget.max_pairs + 1);
    int32_t n_steps = 1;
    do {
        PS_TRY(run_pair(run, user, n_steps, taken, error));
        const int32_t last = taken->n_pairs - 1;
        const double fit = pair_seconds / (taken->select[last] + taken->rejection[last]);
        n_steps = (int32_t)fmin(fmax(fit, 1), PS_TUNE_MAX_STEPS);
    } while (taken->n_pairs < budget.min_pairs ||
             (taken->n_pairs <= budget.max_pairs && ps_system_seconds() < end));
    return PS_OK;
}

ps_status ps_compare_routes(ps_timed_run_fn *run, void *user, ps_compare_budget budget,
                            ps_route_times *times, ps_error *error)
{
    const size_t room = (size_t)budget.max_pairs + 1;
    double *memory = calloc(3 * room, sizeof *memory);
    if (!memory)
        return PS_FAIL_MEMORY(error);
    samples taken = {memory, memory + room, memory + 2 * room, 0};
    const ps_status status = run_pairs(run, user, budget, &taken, error);
    if (status == PS_OK) {
        /* The first pair is short and finds the caches cold, so it counts only when it must. */
        const int32_t first = taken.n_pairs > budget.min_pairs, count = taken.n_pairs - first;
        double *ratios = taken.ratios + first;
        *times = (ps_route_times){
            .select_us = (float)(1e6 * ps_quantile(taken.select + first, count, 0.5)),
            .rejection_us = (float)(1e6 * ps_quantile(taken.rejection + first, count, 0.5)),
            .ratio = (float)ps_quantile(ratios, count, 0.5),
            .spread = (float)(ps_quantile(ratios, count, 0.75) - ps_quantile(ratios, count, 0.25)),
        };
    }
    free(memory);
    return status;
}
