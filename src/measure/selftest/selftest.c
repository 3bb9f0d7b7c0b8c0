/* Settling the device, and choosing and timing the checks. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "measure/selftest/checker.h"

static void tell(const ps_checker *run)
{
    if (run->listen)
        run->listen(run->user, &run->device, &run->check);
}

bool ps_check_begin(ps_checker *run, ps_check_size size, float limit, const char *name_format, ...)
{
    ps_check check = {.index = run->n_seen++, .limit = limit, .seconds = ps_system_seconds()};
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(check.name, sizeof check.name, name_format, arguments);
    va_end(arguments);
    const bool is_wanted = size <= run->largest && check.index >= run->first &&
                           (!run->only || !strncmp(check.name, run->only, strlen(run->only)));
    if (run->check.state == PS_CHECK_FAILED || !(is_wanted || check.index == PS_CHECK_OPEN))
        return false;
    run->check = check;
    tell(run);
    return true;
}

void ps_check_end(ps_checker *run, ps_status status)
{
    run->check.state = status == PS_OK ? PS_CHECK_PASSED : PS_CHECK_FAILED;
    run->check.seconds = ps_system_seconds() - run->check.seconds;
    tell(run);
}

/* The last line is the device's description, which the report has anyway. */
static void keep_notice(void *user, const char *line)
{
    ps_selftest_device *device = user;
    if (strncmp(line, "device:", strlen("device:")) != 0)
        snprintf(device->notice, sizeof device->notice, "%s", line);
}

/* Settles "auto", so that a GPU that fails later is an error and not a change of device. */
static ps_status open_device(ps_checker *run, ps_error *error)
{
    ps_settings logging = run->settings;
    ps_settings_set_log(&logging, keep_notice, &run->device);
    ps_backend *backend;
    PS_TRY(ps_backend_open(&logging, &backend, error));
    memcpy(run->device.identity, backend->identity, sizeof run->device.identity);
    memcpy(run->device.description, backend->description, sizeof run->device.description);
    if (run->settings.device == PS_DEVICE_AUTO)
        run->settings.device = backend->is_gpu ? ps_backend_gpu_device() : PS_DEVICE_CPU;
    run->gpu = backend->is_gpu ? ps_backend_gpu_checks() : NULL;
    if (backend->is_gpu && !backend->pci_vendor && !run->only)
        run->largest = PS_MIN(run->largest, PS_CHECK_SMALL);
    ps_backend_destroy(backend);
    return run->gpu ? run->gpu->driver(&run->settings, &run->device.driver, error) : PS_OK;
}

ps_status ps_selftest_run(const ps_settings *settings, int32_t first, ps_check_fn *listen,
                          void *user, ps_error *error)
{
    ps_settings *defaults = ps_settings_create();
    if (!defaults)
        return PS_FAIL_MEMORY(error);
    ps_checker run = {*defaults,
                      .largest = settings->quick_checks ? PS_CHECK_QUICK : PS_CHECK_LARGE,
                      .only = settings->only_checks,
                      .first = first,
                      .listen = listen,
                      .user = user};
    run.settings.device = settings->device;
    run.settings.kernels = settings->kernels;
    run.settings.threads = settings->threads;
    run.settings.local_rank = settings->local_rank;
    if (ps_check_begin(&run, PS_CHECK_QUICK, 0, "open"))
        ps_check_end(&run, open_device(&run, &run.check.error));
    ps_check_all(&run);
    ps_settings_destroy(defaults);
    if (run.check.state != PS_CHECK_FAILED)
        return PS_OK;
    *error = run.check.error;
    return ps_error_prefix(error, "%s", run.check.name);
}

ps_status ps_selftest_run_quick(const ps_settings *settings, const char *identity, ps_error *error)
{
    (void)identity;
    ps_settings quick = *settings;
    quick.device = ps_backend_gpu_device();
    quick.quick_checks = true;
    quick.only_checks = NULL;
    return ps_selftest_run(&quick, PS_CHECK_OPEN, NULL, NULL, error);
}
