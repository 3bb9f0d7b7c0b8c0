#include "base/system.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "base/file.h"

double ps_system_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The number after `label` in a kernel file; `absent` when there is none, as for a limit "max". */
static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t absent)
{
    ps_buffer text = {0};
    ps_error ignored;
    uint64_t number = absent;
    if (ps_file_read_text(ps_path_join(folder, name).text, &text, &ignored) == PS_OK) {
        const char *found = strstr(text.data, label);
        char *end;
        const uint64_t value = found ? strtoull(found + strlen(label), &end, 0) : 0;
        if (found && end != found + strlen(label))
            number = value;
    }
    ps_buffer_free(&text);
    return number;
}

/* What a control group has left. The files it has cached can be dropped, so they count as free. */
static uint64_t group_free_bytes(const char *folder, const char *limit_file, const char *used_file)
{
    const uint64_t limit = read_number(folder, limit_file, "", UINT64_MAX);
    uint64_t used = read_number(folder, used_file, "", 0);
    const uint64_t cached = read_number(folder, "memory.stat", "\ninactive_file ", 0) +
                            read_number(folder, "memory.stat", "\nactive_file ", 0);
    used -= PS_MIN(used, cached);
    return limit - PS_MIN(limit, used);
}

size_t ps_system_free_bytes(void)
{
    const uint64_t machine = read_number("/proc", "meminfo", "MemAvailable:", SIZE_MAX >> 10) << 10;
    const uint64_t group = group_free_bytes("/sys/fs/cgroup", "memory.max", "memory.current");
    const uint64_t version_1_group =
        group_free_bytes("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes");
    return PS_MIN(machine, PS_MIN(group, version_1_group));
}

uint64_t ps_system_random(void)
{
    uint64_t value;
    return getentropy(&value, sizeof value) == 0 ? value : (uint64_t)(ps_system_seconds() * 1e9);
}

bool ps_system_has_gpu(unsigned pci_vendor)
{
    enum { PCI_CLASS_DISPLAY = 3 };
    glob_t devices = {0};
    bool found = false;
    glob("/sys/bus/pci/devices/*", 0, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc && !found; i++)
        found = read_number(devices.gl_pathv[i], "vendor", "", 0) == pci_vendor &&
                read_number(devices.gl_pathv[i], "class", "", 0) >> 16 == PCI_CLASS_DISPLAY;
    globfree(&devices);
    return found;
}
