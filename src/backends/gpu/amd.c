#include "backends/gpu/amd.h"

#include <string.h>

#include "base/file.h"
#include "base/system.h"

static bool is_listed(const char *architecture, const char *targets)
{
    for (const char *target = targets; *target; target += *target == ',') {
        const size_t size = strcspn(target, ":,");
        if (size == strlen(architecture) && !strncmp(target, architecture, size))
            return true;
        target += strcspn(target, ",");
    }
    return false;
}

static bool is_of_family(const ps_gpu_device *device, const char *prefix)
{
    return !strncmp(device->architecture, prefix, strlen(prefix));
}

/* Another release's library would bring a second runtime. ROCm 6's lacks most Radeons. */
static const char *gemm_library(const ps_gpu_device *device)
{
    if (device->runtime_major >= 7)
        return "libhipblaslt.so.1";
    return device->runtime_major == 6 && is_of_family(device, "gfx94") ? "libhipblaslt.so.0" : NULL;
}

ps_status ps_amd_describe(const ps_amd_card *card, const char *compiled, ps_gpu_device *device,
                          ps_error *error)
{
    const char *name = card->name[0] ? card->name : "AMD GPU";
    snprintf(device->architecture, sizeof device->architecture, "%.*s",
             (int)strcspn(card->target, ":"), card->target);
    if (!is_listed(device->architecture, compiled))
        return PS_FAIL(error, PS_ERROR_DEVICE,
                       "hip: %s is %s, and this build is for %s; build again with make "
                       "CMAKE_FLAGS=-DPENSTOCK_HIP_ARCHITECTURES=%s",
                       name, device->architecture, compiled, device->architecture);
    /* With the chip, so that no tuning file passes to another that has the same name. */
    snprintf(device->name, sizeof device->name, "%.160s, %s", name, device->architecture);
    device->pci_vendor = PS_PCI_AMD;
    /* Kernels size a block by half of the second, which must never pass the first. */
    device->block_shared_bytes = (int32_t)card->block_shared_bytes;
    device->multiprocessor_shared_bytes =
        (int32_t)PS_MIN(PS_MAX(card->multiprocessor_shared_bytes, card->block_shared_bytes),
                        2 * card->block_shared_bytes);
    device->is_integrated = card->is_integrated || is_of_family(device, "gfx115");
    device->gemm_library = gemm_library(device);
    return PS_OK;
}

typedef struct {
    uint64_t total, free;
} pool;

static pool read_pool(const char *folder, const char *total_file, const char *used_file)
{
    const uint64_t total = ps_system_read_number(folder, total_file, "", 0);
    const uint64_t used = ps_system_read_number(folder, used_file, "", 0);
    return (pool){total, total - PS_MIN(used, total)};
}

ps_amd_room ps_amd_integrated_room(const char *pci_folder, const char *address,
                                   size_t runtime_free_bytes, size_t free_ram_bytes)
{
    const ps_path folder = ps_path_join(pci_folder, address);
    const pool vram = read_pool(folder.text, "mem_info_vram_total", "mem_info_vram_used");
    const pool gtt = read_pool(folder.text, "mem_info_gtt_total", "mem_info_gtt_used");
    const size_t sum = vram.total || gtt.total ? vram.free + gtt.free : runtime_free_bytes;
    const size_t in_ram = PS_MIN(sum, free_ram_bytes);
    /* A model is one allocation, which lies in VRAM or in RAM. The driver takes VRAM unless GTT is
     * larger, and then the free RAM is no bound. */
    if (vram.total >= gtt.total && vram.free > in_ram)
        return (ps_amd_room){vram.free, false};
    return (ps_amd_room){in_ram, true};
}
