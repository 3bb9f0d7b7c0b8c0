/* What stands in for system_linux.c elsewhere: POSIX, and macOS's own calls where POSIX has none.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

#ifdef __APPLE__

#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <sys/sysctl.h>

enum { PEAK_UNIT_BYTES = 1 };

/* 0 if the kernel doesn't know the name. */
static int32_t kernel_number(const char *name)
{
    int32_t value = 0;
    return sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) == 0 ? value : 0;
}

static bool read_statistics(host_flavor_t flavor, void *numbers, mach_msg_type_number_t count)
{
    const mach_port_t host = mach_host_self();
    const kern_return_t result = host_statistics64(host, flavor, numbers, &count);
    mach_port_deallocate(mach_task_self(), host);
    return result == KERN_SUCCESS;
}

/* Cached files and purgeable memory can be dropped, so they count as free. */
size_t ps_system_free_bytes(void)
{
    vm_statistics64_data_t pages;
    if (!read_statistics(HOST_VM_INFO64, &pages, HOST_VM_INFO64_COUNT))
        return SIZE_MAX;
    const size_t n_unused = pages.free_count - PS_MIN(pages.free_count, pages.speculative_count);
    return (n_unused + pages.external_page_count + pages.purgeable_count) * vm_kernel_page_size;
}

/* The fast cores, where there are two kinds. */
int32_t ps_system_cores(void)
{
    const int32_t n_fast = kernel_number("hw.perflevel0.physicalcpu");
    const int32_t n_cores = n_fast ? n_fast : kernel_number("hw.physicalcpu");
    return PS_MAX(n_cores, 1);
}

void ps_system_cpu_name(char *name, size_t size)
{
    if (sysctlbyname("machdep.cpu.brand_string", name, &(size_t){size}, NULL, 0) != 0)
        snprintf(name, size, "unknown processor");
}

ps_arm_features ps_system_arm_features(void)
{
    return (ps_arm_features){.has_dotprod = kernel_number("hw.optional.arm.FEAT_DotProd"),
                             .has_i8mm = kernel_number("hw.optional.arm.FEAT_I8MM")};
}

static void add_processors(ps_cpu_times *times)
{
    host_cpu_load_info_data_t load;
    if (!read_statistics(HOST_CPU_LOAD_INFO, &load, HOST_CPU_LOAD_INFO_COUNT))
        return;
    const double tick_seconds = 1.0 / (double)sysconf(_SC_CLK_TCK);
    times->idle_seconds = load.cpu_ticks[CPU_STATE_IDLE] * tick_seconds;
    for (int state = 0; state < CPU_STATE_MAX; state++)
        times->counted_seconds += load.cpu_ticks[state] * tick_seconds;
}

bool ps_system_program_path(char *path, size_t size)
{
    return _NSGetExecutablePath(path, &(uint32_t){(uint32_t)size}) == 0;
}

#else

enum { PEAK_UNIT_BYTES = 1024 };

size_t ps_system_free_bytes(void)
{
    return (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

int32_t ps_system_cores(void)
{
    const long n_processors = sysconf(_SC_NPROCESSORS_ONLN);
    return (int32_t)PS_MAX(n_processors, 1);
}

void ps_system_cpu_name(char *name, size_t size)
{
    struct utsname system;
    snprintf(name, size, "%s", uname(&system) == 0 ? system.machine : "unknown processor");
}

/* POSIX has no way to learn these three. */

ps_arm_features ps_system_arm_features(void)
{
    return (ps_arm_features){0};
}

static void add_processors(ps_cpu_times *times)
{
    (void)times;
}

bool ps_system_program_path(char *path, size_t size)
{
    snprintf(path, size, "%s", "");
    return false;
}

#endif

const ps_kernel_paths ps_system_paths = {.cpu_times = "", .kfd_folder = "", .pci_folder = ""};

bool ps_system_allow_amx(void)
{
    return false;
}

void ps_system_build_id(char id[17])
{
    id[0] = '\0';
}

ps_cpu_times ps_system_cpu_times(const char *path)
{
    (void)path;
    ps_cpu_times times = {.n_processors = (int32_t)sysconf(_SC_NPROCESSORS_ONLN),
                          .now_seconds = ps_system_seconds(),
                          .own_seconds = ps_system_own_seconds()};
    add_processors(&times);
    return times;
}

size_t ps_system_peak_bytes(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (size_t)usage.ru_maxrss * PEAK_UNIT_BYTES : 0;
}

bool ps_system_reset_peak(void)
{
    return false;
}

void *ps_system_map(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* macOS runs neither CUDA nor ROCm. */
bool ps_system_has_gpu(unsigned pci_vendor)
{
    (void)pci_vendor;
    return false;
}

/* macOS's allocator gives large blocks back when they are freed. */
void ps_system_trim_heap(void)
{
}

int ps_system_reserve_file(int file, uint64_t size)
{
    struct statvfs disk;
    if (fstatvfs(file, &disk) != 0)
        return errno;
    if ((uint64_t)disk.f_bavail * disk.f_frsize < size)
        return ENOSPC;
    return ftruncate(file, (off_t)size) == 0 ? 0 : errno;
}

/* Systems disagree about the order of qsort_r's arguments. */
static _Thread_local struct {
    ps_compare_fn *compare;
    void *context;
} sorting;

static int compare_in_context(const void *a, const void *b)
{
    return sorting.compare(a, b, sorting.context);
}

void ps_system_sort(void *items, size_t count, size_t item_size, ps_compare_fn *compare,
                    void *context)
{
    sorting.compare = compare;
    sorting.context = context;
    qsort(items, count, item_size, compare_in_context);
}

bool ps_system_open_wakeup(ps_wakeup *wakeup)
{
    int ends[2];
    *wakeup = (ps_wakeup){-1, -1};
    if (pipe(ends) != 0)
        return false;
    for (int i = 0; i < 2; i++) {
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
        fcntl(ends[i], F_SETFL, O_NONBLOCK);
    }
    *wakeup = (ps_wakeup){.readable = ends[0], .writable = ends[1]};
    return true;
}

uint64_t ps_system_affinity_key(void)
{
    return 0;
}
