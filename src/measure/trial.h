/* One timed run of one benchmark test. */
#ifndef PS_MEASURE_TRIAL_H
#define PS_MEASURE_TRIAL_H

#include "measure/bench.h"

typedef struct {
    double start_seconds, seconds;
    int32_t n_trailing_steps; /* that a GPU had begun when the time was up */
    double bytes;             /* the least that its steps had to read, of weights and cache */
    double flops;             /* likewise; 0 for an indexer's test */
    double n_tokens;
    int32_t n_steps;
    int64_t n_drafted, n_accepted;
} ps_trial;

/* The context that each of the test's sequences needs, given the engine's budget for a step. */
int64_t ps_trial_context(const ps_bench_test *test, int32_t step_rows, const ps_backend *backend,
                         int32_t max_drafts);

/* Takes an idle engine and leaves it idle. `seed` picks the prompts and the draws. */
ps_status ps_trial_run(ps_engine *engine, const ps_bench_test *test, uint64_t seed, ps_trial *trial,
                       ps_error *error);

#endif
