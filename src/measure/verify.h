/* Times a step that verifies drafts, apart from who drafts them and how many stand. */
#ifndef PS_MEASURE_VERIFY_H
#define PS_MEASURE_VERIFY_H

#include "measure/trial.h"

/* For PS_BENCH_VERIFY and PS_BENCH_INDEXER. It goes straight to the back end of an idle engine, and
 * overwrites parts of the cache. */
ps_status ps_verify_time(ps_engine *engine, const ps_bench_test *test, uint64_t seed,
                         ps_trial *trial, ps_error *error);

#endif
