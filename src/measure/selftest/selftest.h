/* The self-test: named checks of one device, in a fixed order. */
#ifndef PS_MEASURE_SELFTEST_SELFTEST_H
#define PS_MEASURE_SELFTEST_SELFTEST_H

#include "backends/gpu_checks.h"

typedef enum { PS_CHECK_RUNNING, PS_CHECK_PASSED, PS_CHECK_FAILED } ps_check_state;

/* The check with this index opens the device. */
enum { PS_CHECK_OPEN = 0 };

typedef struct {
    int32_t index;
    char name[48];
    ps_check_state state;
    float worst_error, limit; /* the limit is 0 where results must be equal */
    double seconds;
    ps_error error; /* why it failed */
} ps_check;

/* Known once the device is open. */
typedef struct {
    char identity[320], description[320];
    ps_driver_version driver;                    /* of a GPU */
    char notice[sizeof((ps_error *)0)->message]; /* such as why a GPU is not the device */
} ps_selftest_device;

/* Called before each check, and after it. */
typedef void ps_check_fn(void *user, const ps_selftest_device *device, const ps_check *check);

/* Opens the device, and runs the checks that the settings ask for from index `first` on. It stops
 * at one that fails, after which a GPU may be of no more use to this process. The message then
 * names the check. `listen` may be NULL. */
ps_status ps_selftest_run(const ps_settings *settings, int32_t first, ps_check_fn *listen,
                          void *user, ps_error *error);

/* Runs the quick checks on the GPU that has this identity. */
typedef ps_status ps_quick_checks_fn(const ps_settings *settings, const char *identity,
                                     ps_error *error);

/* In this process, which a kernel that hangs or faults takes with it. */
ps_quick_checks_fn ps_selftest_run_quick;

/* Succeeds if the GPU is of a verified kind, has passed before with this driver and build, or
 * passes now. A process runs the checks once for each card. */
ps_status ps_selftest_vet(const ps_settings *settings, const char *identity,
                          ps_quick_checks_fn *run, ps_error *error);

#endif
