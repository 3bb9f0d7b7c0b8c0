/* Timing the two routes against each other, on a machine whose speed drifts. */
#ifndef PS_MEASURE_COMPARE_H
#define PS_MEASURE_COMPARE_H

#include "measure/tune.h"

/* Both runs of a pair have the same number and length, and must draw the same tokens. */
typedef struct {
    ps_route route;
    int32_t number, n_steps;
} ps_compare_run;

/* Gives the seconds that the run's steps took together. */
typedef ps_status ps_timed_run_fn(void *user, const ps_compare_run *run, double *seconds,
                                  ps_error *error);

typedef struct {
    double seconds;
    int32_t min_pairs; /* however long they take; at least 1 */
    int32_t max_pairs; /* at least min_pairs */
} ps_compare_budget;

/* Runs pairs until the budget is spent, each in the other order than the one before. */
ps_status ps_compare_routes(ps_timed_run_fn *run, void *user, ps_compare_budget budget,
                            ps_route_times *times, ps_error *error);

#endif
