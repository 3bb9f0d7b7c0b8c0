#include "backends/backend.h"

#include <stdio.h>
#include <string.h>

#include "backends/gpu_checks.h"
#include "base/system.h"

/* The emulation stands in for both runtimes. */
#if defined(PS_HAVE_GPU) && !defined(PS_HAVE_HIP)
enum { HAS_CUDA = true };
#else
enum { HAS_CUDA = false };
#endif
#if defined(PS_HAVE_GPU) && !defined(PS_HAVE_CUDA)
enum { HAS_HIP = true };
#else
enum { HAS_HIP = false };
#endif

#ifdef PS_HAVE_GPU
static ps_status (*const open_built_gpu)(const ps_settings *, ps_backend **,
                                         ps_error *) = ps_gpu_open;
static const ps_gpu_checks *const gpu_checks = &ps_gpu_alone_checks;
#else
static ps_status (*const open_built_gpu)(const ps_settings *, ps_backend **, ps_error *) = NULL;
static const ps_gpu_checks *const gpu_checks = NULL;
#endif

const ps_gpu_checks *ps_backend_gpu_checks(void)
{
    return gpu_checks;
}

ps_device ps_backend_gpu_device(void)
{
    return HAS_CUDA ? PS_DEVICE_CUDA : PS_DEVICE_HIP;
}

static ps_status check_runtime(bool is_hip, ps_error *error)
{
    if (is_hip && !HAS_HIP)
        return PS_FAIL(error, PS_ERROR_DEVICE,
                       "this build has no HIP; build again with ROCm installed and "
                       "CMAKE_FLAGS=-DPENSTOCK_GPU=hip");
    if (!is_hip && !HAS_CUDA)
        return PS_FAIL(error, PS_ERROR_DEVICE,
                       "this build has no CUDA; build again with nvcc on the PATH");
    return PS_OK;
}

static ps_status open_gpu(const ps_settings *settings, bool is_hip, ps_backend **backend,
                          ps_error *error)
{
    PS_TRY(check_runtime(is_hip, error));
    PS_TRY(open_built_gpu(settings, backend, error));
    (*backend)->is_gpu = true;
    memcpy((*backend)->identity, (*backend)->description, sizeof(*backend)->identity);
    return PS_OK;
}

/* Destroys a GPU that is not to be used. */
static ps_status vet_gpu(const ps_settings *settings, ps_backend *gpu, ps_error *error)
{
    if (!settings->vet_gpu || settings->no_selftest ||
        settings->vet_gpu(settings, gpu->identity, error) == PS_OK)
        return PS_OK;
    ps_backend_destroy(gpu);
    return error->code;
}

/* The maker of a GPU in this machine, or NULL. */
static const char *gpu_maker(void)
{
    if (ps_system_has_gpu(PS_PCI_NVIDIA))
        return "NVIDIA";
    return ps_system_has_gpu(PS_PCI_AMD) ? "AMD" : NULL;
}

/* Ranks must all be of one kind, so there a GPU that fails its checks is an error. */
static ps_status open_best(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    ps_error reason;
    if (open_gpu(settings, HAS_HIP, backend, &reason) != PS_OK) {
        const char *maker = gpu_maker();
        if (maker) {
            (void)check_runtime(!strcmp(maker, "AMD"), &reason);
            ps_log(settings, "the %s GPU is not used: %s", maker, reason.message);
        }
    } else if (vet_gpu(settings, *backend, &reason) == PS_OK) {
        return PS_OK;
    } else if (settings->n_ranks > 1 || settings->world) {
        *error = reason;
        return ps_error_prefix(error, "a rank's GPU");
    } else {
        ps_log(settings, "the GPU is not used: %s", reason.message);
    }
    return ps_cpu_open(settings, backend, error);
}

static ps_status open_named_gpu(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    const bool is_hip = settings->device == PS_DEVICE_HIP;
    if (open_gpu(settings, is_hip, backend, error) != PS_OK ||
        vet_gpu(settings, *backend, error) != PS_OK)
        return ps_error_prefix(error, "device %s", is_hip ? "hip" : "cuda");
    return PS_OK;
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
    case PS_DEVICE_HIP:
        return open_named_gpu(settings, backend, error);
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
