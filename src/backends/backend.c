#include "backends/backend.h"

#include <string.h>

#include "base/file.h"
#include "base/system.h"

static ps_status open_gpu(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
#ifdef PS_HAVE_GPU
    PS_TRY(ps_gpu_open(settings, backend, error));
    (*backend)->is_gpu = true;
    memcpy((*backend)->identity, (*backend)->description, sizeof(*backend)->identity);
    return PS_OK;
#else
    (void)settings;
    (void)backend;
    return PS_FAIL(error, PS_ERROR_DEVICE,
                   "this build has no CUDA; build again with nvcc on the PATH");
#endif
}

/* The maker of a GPU in this machine, or NULL. A container may show the device but not the bus. */
static const char *gpu_maker(void)
{
    if (ps_path_exists("/dev/nvidia0") || ps_system_has_gpu(PS_PCI_NVIDIA))
        return "NVIDIA";
    return ps_system_has_gpu(PS_PCI_AMD) ? "AMD" : NULL;
}

static ps_status open_best(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    ps_error reason;
    if (open_gpu(settings, backend, &reason) == PS_OK)
        return PS_OK;
    const char *maker = gpu_maker();
    if (maker)
        ps_log(settings, "the %s GPU is not used: %s", maker, reason.message);
    return ps_cpu_open(settings, backend, error);
}

static ps_status open_device(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    if (settings->gpu_layers == 0 && settings->device != PS_DEVICE_REF)
        return ps_cpu_open(settings, backend, error);
    switch (settings->device) {
    case PS_DEVICE_CPU:
        return ps_cpu_open(settings, backend, error);
    case PS_DEVICE_REF:
        return ps_ref_open(settings, backend, error);
    case PS_DEVICE_CUDA:
        if (open_gpu(settings, backend, error) != PS_OK)
            return ps_error_prefix(error, "device cuda");
        return PS_OK;
    default:
        return open_best(settings, backend, error);
    }
}

ps_status ps_backend_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    ps_backend *opened = NULL;
    *backend = NULL;
    PS_TRY(open_device(settings, &opened, error));
    ps_log(settings, "device: %s", opened->description);
    *backend = opened;
    return PS_OK;
}

void ps_backend_destroy(ps_backend *backend)
{
    if (backend)
        backend->ops->destroy(backend);
}

void ps_backend_identify_host(ps_backend *backend, const char *kind, const char *kernel_set)
{
    char processor[128];
    ps_system_cpu_name(processor, sizeof processor);
    snprintf(backend->identity, sizeof backend->identity, "%s (%s, %s)", kind, processor,
             kernel_set);
}
