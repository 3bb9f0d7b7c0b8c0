/* Facts about the machine, and calls that differ between systems. What only Linux has is all in
 * system_linux.c. Elsewhere, as on macOS, system_portable.c is built in its place. */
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
int64_t ps_system_nanoseconds(void);
/* Processor time that the process has used. */
double ps_system_own_seconds(void);
/* RAM that the process could still take, within its control groups' limits and `ulimit -v`. */
size_t ps_system_free_bytes(void);
/* What those groups leave, on Linux only. `top` is /sys/fs/cgroup, and `groups_file`
 * /proc/self/cgroup. */
uint64_t ps_system_group_free_bytes(const char *top, const char *groups_file);
/* The most RAM that the process has held since it started, or since the last reset. */
size_t ps_system_peak_bytes(void);
/* Lowers that peak to what the process holds now. False if the kernel doesn't allow it. */
bool ps_system_reset_peak(void);
/* Physical cores that the process may use, within its affinity mask and its container's quota. */
int32_t ps_system_cores(void);
/* Equal in processes that may use the same processors. */
uint64_t ps_system_affinity_key(void);
/* The processor's model, such as "AMD EPYC 9654 96-Core Processor". */
void ps_system_cpu_name(char *name, size_t size);

typedef struct {
    bool has_dotprod, has_i8mm;
} ps_arm_features;

/* None on another kind of processor. */
ps_arm_features ps_system_arm_features(void);
/* Asks that all of the process's threads may use AMX's registers and its products of bfloat16s.
 * False if the processor or the system has none. */
bool ps_system_allow_amx(void);

/* Zeroed memory, in huge pages if possible, that takes no RAM until touched. NULL on failure. */
void *ps_system_map(size_t size);
void ps_system_unmap(void *memory, size_t size);
/* Gives the system back the memory that has been freed. */
void ps_system_trim_heap(void);
uint64_t ps_system_random(void);
/* The file of the running program. False if it isn't known, or doesn't fit. */
bool ps_system_program_path(char *path, size_t size);
/* The start of the linker's id for the program or library that this code is in; "" without one. */
void ps_system_build_id(char id[17]);
/* Lengthens an open file to `size` bytes, if its disk has them. Returns an errno value. */
int ps_system_reserve_file(int file, uint64_t size);

typedef int ps_compare_fn(const void *a, const void *b, void *context);
void ps_system_sort(void *items, size_t count, size_t item_size, ps_compare_fn *compare,
                    void *context);

/* Lets any thread make a descriptor readable, without blocking. Both are -1 until it is open. */
typedef struct {
    int readable, writable;
} ps_wakeup;

bool ps_system_open_wakeup(ps_wakeup *wakeup);
void ps_system_wake(const ps_wakeup *wakeup);
void ps_system_clear_wakeup(const ps_wakeup *wakeup);
void ps_system_close_wakeup(const ps_wakeup *wakeup);

/* Where the kernel publishes its facts; "" where it doesn't. Tests pass their own files instead. */
typedef struct {
    const char *cpu_times, *kfd_folder, *pci_folder;
} ps_kernel_paths;

extern const ps_kernel_paths ps_system_paths;

/* True when the PCI bus has a display or compute device of this vendor, driver or no driver. */
bool ps_system_has_gpu(unsigned pci_vendor);
enum { PS_PCI_NVIDIA = 0x10de, PS_PCI_AMD = 0x1002 };

/* The number after `label` in a kernel file; `absent` when there is none, as for a limit "max". */
uint64_t ps_system_read_number(const char *folder, const char *name, const char *label,
                               uint64_t absent);

/* Sums over the processors that the process may use. Only differences mean anything. */
typedef struct {
    int32_t n_processors;
    double now_seconds, own_seconds, idle_seconds;
    double counted_seconds; /* in any state; it stands still where the kernel keeps no times */
} ps_cpu_times;

/* `path` is ps_system_paths.cpu_times. */
ps_cpu_times ps_system_cpu_times(const char *path);

typedef struct {
    const char *name;
    void *pointer; /* to the function pointer that is to be set */
} ps_symbol;

/* Loads a shared library for good. False if it, or one of the symbols, isn't there. */
bool ps_system_load_library(const char *path, const ps_symbol *symbols, size_t n_symbols);

#ifdef __cplusplus
}
#endif

#endif
