/* Facts about the machine. The calls that only Linux has are all in system.c. */
#ifndef PS_BASE_SYSTEM_H
#define PS_BASE_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A monotonic clock. */
double ps_system_seconds(void);
/* RAM that the process could still take, within its container's limit. */
size_t ps_system_free_bytes(void);
/* The most RAM that the process has held since it started, or since the last reset. */
size_t ps_system_peak_bytes(void);
/* Lowers that peak to what the process holds now. False if the kernel doesn't allow it. */
bool ps_system_reset_peak(void);
/* Physical cores that the process may use, within its affinity mask and its container's quota. */
int32_t ps_system_cores(void);
/* The processor's model, such as "AMD EPYC 9654 96-Core Processor". */
void ps_system_cpu_name(char *name, size_t size);
/* Zeroed memory, in huge pages if possible, that takes no RAM until touched. NULL on failure. */
void *ps_system_map(size_t size);
void ps_system_unmap(void *memory, size_t size);
uint64_t ps_system_random(void);
/* True when the PCI bus has a display or compute device of this vendor, driver or no driver. */
bool ps_system_has_gpu(unsigned pci_vendor);

#ifdef __cplusplus
}
#endif

#endif
