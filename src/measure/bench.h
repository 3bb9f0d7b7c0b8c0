/* The benchmark. It drives the engine as any other caller does, sampling included. */
#ifndef PS_MEASURE_BENCH_H
#define PS_MEASURE_BENCH_H

#include "measure/guard.h"
#include "plan/step.h"

enum { PS_BENCH_MAX_TESTS = (2 + 2 * PS_SHORT_SPAN_ROWS) * PS_SETTING_LIST_MAX };

/* The last two time one step again and again, in which each sequence has `n_tokens` rows. */
typedef enum { PS_BENCH_PREFILL, PS_BENCH_DECODE, PS_BENCH_VERIFY, PS_BENCH_INDEXER } ps_bench_kind;

typedef struct {
    ps_bench_kind kind;
    int32_t batch;               /* sequences at once */
    int32_t n_tokens;            /* timed, in each of them */
    int32_t depth;               /* tokens before those */
    const ps_sampling *sampling; /* NULL: the engine's defaults */
    bool is_synthetic;           /* the depth's tokens aren't computed: the cache holds noise */
} ps_bench_test;

typedef struct {
    ps_bench_test test;
    double median, slowest, fastest; /* tokens/s of the whole batch, over the repeats */
    double bytes_per_second;         /* of weights and cache read, at the median */
    double flops_per_second;         /* likewise */
    /* Of the last repeat, with its prompts. Evenness is how many equally used experts would have
     * the entropy of a layer's picks, over how many the layer has, as a mean over the layers. */
    int32_t n_experts_touched;
    double expert_evenness;
    int32_t n_trailing_steps;      /* as in ps_trial */
    double step_seconds;           /* at the median */
    int64_t n_drafted, n_accepted; /* in the timed steps of the last repeat */
    ps_verdict idle;
} ps_bench_result;

typedef struct {
    char device[sizeof((ps_backend *)0)->description];
    double bandwidth;          /* bytes/s, as measured */
    ps_verdict bandwidth_idle; /* no result's is better, since each has a share of the bandwidth */
    int32_t n_ranks;           /* the sizes that follow are the first one's */
    size_t weights_bytes, cache_bytes, scratch_bytes;
    size_t peak_bytes;                  /* above an empty process, or on a GPU an empty context */
    size_t estimate_bytes;              /* of that peak */
    int64_t n_copy_hits, n_copy_misses; /* as the back end counts them, over all tests */
    ps_optional_real imposed_acceptance;
    int32_t n_experts; /* that routers choose from, over all layers */
    int32_t n_results;
    ps_bench_result results[PS_BENCH_MAX_TESTS];
} ps_bench_report;

const char *ps_bench_kind_name(ps_bench_kind kind);

typedef ps_status ps_bench_sequel(void *user, ps_engine *engine, const ps_bench_report *report,
                                  ps_error *error);

/* Runs the tests that the settings describe, on one engine that is just large enough for them.
 * Unless it is NULL, `sequel` then gets that engine. */
ps_status ps_bench_run(const ps_settings *settings, ps_bench_sequel *sequel, void *user,
                       ps_bench_report *report, ps_error *error);

#endif
