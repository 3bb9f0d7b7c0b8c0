/* Counting the processes that have a GPU open, this one included. */
#ifndef PS_MEASURE_GPU_USERS_H
#define PS_MEASURE_GPU_USERS_H

#include "backends/backend.h"

/* NVML's list of processes, in its third version. */
typedef struct {
    uint32_t pid;
    uint64_t used_bytes;
    uint32_t instances[2];
} ps_nvml_process;

typedef struct {
    /* For NVIDIA */
    void *nvml_device;
    int (*nvml_shut_down)(void);
    int (*nvml_lists[2])(void *device, unsigned *count, ps_nvml_process *processes);
    /* For AMD */
    const char *kfd_folder; /* borrowed */
    uint64_t kfd_gpu_id;
} ps_gpu_users;

/* `address` is the GPU's on the PCI bus: "0000:1b:00.0". If these fail, counts are 0. */
void ps_gpu_users_open_nvml(const char *library, const char *address, ps_gpu_users *users);
void ps_gpu_users_open_kfd(const char *folder, const char *address, ps_gpu_users *users);
void ps_gpu_users_close(ps_gpu_users *users);

/* Process ids would say more, but in a container they aren't this process's kind. */
int32_t ps_gpu_users_count(const ps_gpu_users *users);

#endif
