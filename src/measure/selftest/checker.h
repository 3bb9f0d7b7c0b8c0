/* Inside the self-test. A check is written as
 *     if (ps_check_begin(run, size, limit, name))
 *         ps_check_end(run, something_that_fails_with(&run->check.error)); */
#ifndef PS_MEASURE_SELFTEST_CHECKER_H
#define PS_MEASURE_SELFTEST_CHECKER_H

#include "measure/selftest/conformance.h"
#include "measure/selftest/selftest.h"

typedef enum {
    PS_CHECK_QUICK, /* at a GPU's first start */
    PS_CHECK_SMALL, /* with those, these launch every kernel of a GPU */
    PS_CHECK_LARGE, /* too slow for the emulation, which runs them only by name */
} ps_check_size;

typedef struct {
    ps_settings settings;     /* the defaults, but for what chooses the device and its kernels */
    const ps_gpu_checks *gpu; /* NULL on the CPU */
    ps_selftest_device device;

    ps_check_size largest;
    const char *only;
    int32_t first, n_seen;
    ps_check check; /* the latest */
    ps_check_fn *listen;
    void *user;
} ps_checker;

/* False if the check is not to run. */
bool ps_check_begin(ps_checker *run, ps_check_size size, float limit, const char *name_format, ...)
    PS_PRINTF(4);
void ps_check_end(ps_checker *run, ps_status status);

/* Every check after the one that opens the device. */
void ps_check_all(ps_checker *run);

/* An MTP layer's logits are near ref's, after drafts that stand and drafts that fall. */
ps_status ps_check_drafts(const ps_settings *settings, float tolerance, float *worst,
                          ps_error *error);
/* Replies with next_n - 1 drafts have the bits of those without. */
ps_status ps_check_speculation(const ps_settings *settings, int32_t next_n, ps_error *error);
/* What only benchmarks use: timing the memory, and filling the cache. */
ps_status ps_check_measuring(const ps_settings *settings, ps_error *error);

#endif
