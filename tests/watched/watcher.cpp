/* Stands between the GPU tree and the emulator, through the linker's --wrap, so that the product
 * needs no hook for testing its self-test. Without these variables it changes nothing:
 *   WATCH_CHIP                the chip to emulate
 *   WATCH_CARD, WATCH_DRIVER  what the device calls itself and its driver
 *   WATCH_LOG                 a file, which gets a line for each kernel when it first runs
 *   WATCH_FAULT               idle, crash, hang, or poison: an error that lasts for the process
 *   WATCH_KERNEL              the kernel that has the fault; else all have it
 * A kernel is named by its address in the program's file, as nm prints it. */
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

#include "backends/gpu/host/emulator.h"

#define LAUNCH "_ZN8emulator6launchEP13ps_gpu_device12ps_gpu_shapeRKSt8functionIFvvEE"

using Launch = void(ps_gpu_device *, ps_gpu_shape, const std::function<void()> &);
Launch real_launch asm("__real_" LAUNCH), watched_launch asm("__wrap_" LAUNCH);
extern "C" decltype(ps_gpu_device_open) __real_ps_gpu_device_open, __wrap_ps_gpu_device_open;
extern "C" const char __executable_start[];

static bool is_poisoned;

ps_status __wrap_ps_gpu_device_open(bool portable, ps_gpu_device *device, ps_error *error)
{
    static const char *const chip = getenv("WATCH_CHIP");
    static const bool is_known = !chip || ps_gpu_emulate_chip(chip);
    PS_TRY(__real_ps_gpu_device_open(portable, device, error));
    if (!is_known)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "WATCH_CHIP: there is no %s", chip);
    if (const char *card = getenv("WATCH_CARD"))
        snprintf(device->name, sizeof device->name, "%s", card);
    if (const char *driver = getenv("WATCH_DRIVER"))
        snprintf(device->driver, sizeof device->driver, "%s", driver);
    return is_poisoned ? PS_FAIL(error, PS_ERROR_DEVICE, "the context is lost") : PS_OK;
}

static void note(const char *log, size_t address)
{
    static std::set<size_t> noted;
    if (FILE *file = noted.insert(address).second ? fopen(log, "a") : nullptr) {
        fprintf(file, "%zx\n", address);
        fclose(file);
    }
}

static void misbehave(const std::string &fault, ps_gpu_device *device)
{
    if (fault == "crash")
        abort(); /* as HIP's runtime does after a bad address */
    while (fault == "hang")
        pause();
    is_poisoned = fault == "poison";
    if (is_poisoned)
        ps_error_set(&device->failure, PS_ERROR_DEVICE, "an illegal memory access");
}

void watched_launch(ps_gpu_device *device, ps_gpu_shape shape, const std::function<void()> &call)
{
    static const char *const log = getenv("WATCH_LOG"), *const fault = getenv("WATCH_FAULT"),
                             *const faulty = getenv("WATCH_KERNEL");
    if (!log && !fault)
        return real_launch(device, shape, call);
    const size_t address =
        static_cast<const char *>(call.target<emulator::Call>()->kernel) - __executable_start;
    const bool has_fault = fault && (!faulty || strtoull(faulty, nullptr, 16) == address);
    /* A launch may only be captured in a graph, and never run. */
    real_launch(device, shape, [=] {
        if (log && threadIdx.x == 0)
            note(log, address);
        if (has_fault)
            misbehave(fault, device);
        else
            call();
    });
}
