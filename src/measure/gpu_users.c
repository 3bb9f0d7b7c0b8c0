#include "measure/gpu_users.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/system.h"

/* ---- NVIDIA ---- */

enum { NVML_OK = 0, NVML_TOO_MANY = 7, MOST_PROCESSES = 64 };

void ps_gpu_users_open_nvml(const char *library, const char *address, ps_gpu_users *users)
{
    *users = (ps_gpu_users){0};
    int (*start)(void), (*shut_down)(void), (*find)(const char *address, void **device);
    const ps_symbol symbols[] = {
        {"nvmlInit_v2", &start},
        {"nvmlShutdown", &shut_down},
        {"nvmlDeviceGetHandleByPciBusId_v2", &find},
        {"nvmlDeviceGetComputeRunningProcesses_v3", &users->nvml_lists[0]},
        {"nvmlDeviceGetGraphicsRunningProcesses_v3", &users->nvml_lists[1]},
    };
    if (!ps_system_load_library(library, symbols, PS_COUNT(symbols)) || start() != NVML_OK)
        return;
    users->nvml_shut_down = shut_down;
    if (find(address, &users->nvml_device) != NVML_OK)
        users->nvml_device = NULL;
}

/* This process only computes, so no list but the first has it. */
static int32_t count_with_nvml(const ps_gpu_users *users)
{
    int32_t total = 0;
    for (size_t i = 0; i < PS_COUNT(users->nvml_lists); i++) {
        ps_nvml_process processes[MOST_PROCESSES];
        unsigned count = MOST_PROCESSES;
        const int result = users->nvml_lists[i](users->nvml_device, &count, processes);
        if ((result != NVML_OK && result != NVML_TOO_MANY) || (i == 0 && count == 0))
            return 0;
        total += (int32_t)count;
    }
    return total;
}

/* ---- AMD ---- */

static glob_t list_folders(const char *folder, const char *pattern)
{
    glob_t found = {0};
    glob(ps_path_join(folder, pattern).text, 0, NULL, &found);
    return found;
}

void ps_gpu_users_open_kfd(const char *folder, const char *address, ps_gpu_users *users)
{
    *users = (ps_gpu_users){.kfd_folder = folder};
    uint64_t parts[4] = {0}; /* domain, bus, device, function */
    for (size_t i = 0; i < PS_COUNT(parts); i++) {
        char *end;
        parts[i] = strtoull(address, &end, 16);
        address = end + (*end != '\0');
    }
    const uint64_t location = parts[1] << 8 | parts[2] << 3 | parts[3];
    glob_t nodes = list_folders(folder, "topology/nodes/*");
    for (size_t i = 0; i < nodes.gl_pathc && !users->kfd_gpu_id; i++) {
        const char *node = nodes.gl_pathv[i];
        if (ps_system_read_number(node, "properties", "\nlocation_id ", UINT64_MAX) == location &&
            ps_system_read_number(node, "properties", "\ndomain ", 0) == parts[0])
            users->kfd_gpu_id = ps_system_read_number(node, "gpu_id", "", 0);
    }
    globfree(&nodes);
}

static bool has_queue(const char *process, uint64_t gpu_id)
{
    bool found = false;
    glob_t queues = list_folders(process, "queues/*");
    for (size_t i = 0; i < queues.gl_pathc && !found; i++)
        found = ps_system_read_number(queues.gl_pathv[i], "gpuid", "", 0) == gpu_id;
    globfree(&queues);
    return found;
}

static int32_t count_with_kfd(const ps_gpu_users *users)
{
    int32_t count = 0;
    glob_t processes = list_folders(users->kfd_folder, "proc/*");
    for (size_t i = 0; i < processes.gl_pathc; i++)
        count += has_queue(processes.gl_pathv[i], users->kfd_gpu_id);
    globfree(&processes);
    return count;
}

/* ---- Either ---- */

int32_t ps_gpu_users_count(const ps_gpu_users *users)
{
    if (users->nvml_device)
        return count_with_nvml(users);
    return users->kfd_gpu_id ? count_with_kfd(users) : 0;
}

void ps_gpu_users_close(ps_gpu_users *users)
{
    if (users->nvml_shut_down)
        users->nvml_shut_down();
    *users = (ps_gpu_users){0};
}
