/* The benchmark under two sets of settings, in turns, so that a machine's drift hits both alike. */
#ifndef PS_MEASURE_AB_H
#define PS_MEASURE_AB_H

#include "measure/bench.h"

enum { PS_AB_LEAST_RUNS = 3, PS_AB_MOST_RUNS = 1000 };

typedef struct {
    ps_bench_test test;
    double rates[PS_AB_MOST_RUNS]; /* tokens/s, in the order of the runs */
    double median, spread;
    ps_verdict idle;
} ps_ab_side;

typedef struct {
    ps_ab_side sides[2];
    double ratio;                       /* the second side's median over the first's */
    double least_ratio, greatest_ratio; /* among the rounds */
} ps_ab_result;

typedef struct {
    char devices[2][sizeof((ps_backend *)0)->description];
    int32_t n_runs, n_results;
    ps_ab_result results[PS_BENCH_MAX_TESTS];
} ps_ab_report;

/* Each run loads the model anew, so one side's memory is all that it takes. */
ps_status ps_ab_run(const ps_settings sides[2], ps_ab_report *report, ps_error *error);

#endif
