/* What device.cu decides about an AMD card, apart from HIP so that it is tested without one. */
#ifndef PS_BACKENDS_GPU_AMD_H
#define PS_BACKENDS_GPU_AMD_H

#include "backends/gpu/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* From HIP's properties of a device. */
typedef struct {
    const char *name;   /* several chips are only "AMD Radeon Graphics", and some have none */
    const char *target; /* "gfx942:sramecc+:xnack-" */
    size_t block_shared_bytes, multiprocessor_shared_bytes;
    bool is_integrated;
} ps_amd_card;

/* Fills in the device, whose runtime_major is set. Its name is then the card's alone. Refuses a
 * card that isn't among the `compiled` targets: "gfx942,gfx1151". */
ps_status ps_amd_describe(const ps_amd_card *card, const char *compiled, ps_gpu_device *device,
                          ps_error *error);

typedef struct {
    size_t free_bytes;
    bool borrows_ram; /* they are the CPU's too */
} ps_amd_room;

/* What an integrated GPU could still give: VRAM, which the firmware set aside, plus GTT, which is
 * RAM, and at most the free RAM. `pci_folder` has a folder for each address on the bus. Where that
 * says nothing, the runtime's figure takes the sum's place. */
ps_amd_room ps_amd_integrated_room(const char *pci_folder, const char *address,
                                   size_t runtime_free_bytes, size_t free_ram_bytes);

#ifdef __cplusplus
}
#endif

#endif
