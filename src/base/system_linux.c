/* Every call and path that only Linux or its C libraries have. */
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/file.h"
#include "base/system.h"

const ps_kernel_paths ps_system_paths = {.cpu_times = "/proc/stat",
                                         .kfd_folder = "/sys/class/kfd/kfd",
                                         .pci_folder = "/sys/bus/pci/devices"};

/* What a version of control groups calls things. The last two count the groups below too. */
typedef struct {
    const char *list_label, *limit_file, *used_file, *inactive_label, *active_label;
} group_names;

/* What a control group has left. The files it has cached can be dropped, so they count as free. */
static uint64_t group_free_bytes(const char *folder, const group_names *names)
{
    const uint64_t limit = ps_system_read_number(folder, names->limit_file, "", UINT64_MAX);
    uint64_t used = ps_system_read_number(folder, names->used_file, "", 0);
    const uint64_t cached = ps_system_read_number(folder, "memory.stat", names->inactive_label, 0) +
                            ps_system_read_number(folder, "memory.stat", names->active_label, 0);
    used -= PS_MIN(used, cached);
    return limit - PS_MIN(limit, used);
}

/* The least that the process's group and those above it have left. In a container the listed path
 * may be the host's, and then only the top one is there. */
static uint64_t tree_free_bytes(const char *top, const char *groups, const group_names *names)
{
    const char *line = strstr(groups, names->list_label);
    char path[1024] = "";
    if (line)
        sscanf(line + strlen(names->list_label), "%1023[^\n]", path);
    uint64_t least = UINT64_MAX;
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        const uint64_t left = group_free_bytes(ps_path_join(top, path).text, names);
        least = PS_MIN(least, left);
    }
    return least;
}

uint64_t ps_system_group_free_bytes(const char *top, const char *groups_file)
{
    static const group_names version_1 = {":memory:", "memory.limit_in_bytes",
                                          "memory.usage_in_bytes", "\ntotal_inactive_file ",
                                          "\ntotal_active_file "};
    static const group_names version_2 = {"0::", "memory.max", "memory.current", "\ninactive_file ",
                                          "\nactive_file "};
    ps_buffer text = {0};
    ps_error ignored;
    const char *groups = ps_file_read_text(groups_file, &text, &ignored) == PS_OK ? text.data : "";
    const uint64_t left = tree_free_bytes(top, groups, &version_2);
    const uint64_t left_in_version_1 =
        tree_free_bytes(ps_path_join(top, "memory").text, groups, &version_1);
    ps_buffer_free(&text);
    return PS_MIN(left, left_in_version_1);
}

/* What `ulimit -v` leaves. */
static uint64_t free_address_bytes(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    const uint64_t used = ps_system_read_number("/proc/self", "status", "VmSize:", 0) << 10;
    return limit.rlim_cur - PS_MIN(limit.rlim_cur, used);
}

size_t ps_system_free_bytes(void)
{
    const uint64_t machine =
        ps_system_read_number("/proc", "meminfo", "MemAvailable:", SIZE_MAX >> 10) << 10;
    const uint64_t group = ps_system_group_free_bytes("/sys/fs/cgroup", "/proc/self/cgroup");
    const uint64_t addresses = free_address_bytes();
    return PS_MIN(machine, PS_MIN(group, addresses));
}

/* Cores' worth of time that a control group grants, rounded up. No quota reads as "max" or -1. */
static uint64_t quota_cores(uint64_t quota_us, uint64_t period_us)
{
    return quota_us == UINT64_MAX || !period_us ? UINT64_MAX : PS_CEIL_DIV(quota_us, period_us);
}

static uint64_t affinity_cores(void)
{
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return CPU_SETSIZE; /* the machine has more processors than a set holds */
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char folder[64];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
        const uint64_t first_sibling =
            ps_system_read_number(folder, "thread_siblings_list", "", cpu);
        CPU_SET(first_sibling, &cores);
    }
    return CPU_COUNT(&cores);
}

int32_t ps_system_cores(void)
{
    const uint64_t machine = affinity_cores();
    const uint64_t group =
        quota_cores(ps_system_read_number("/sys/fs/cgroup", "cpu.max", "", UINT64_MAX),
                    ps_system_read_number("/sys/fs/cgroup", "cpu.max", " ", 0));
    const uint64_t version_1_group =
        quota_cores(ps_system_read_number("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "", UINT64_MAX),
                    ps_system_read_number("/sys/fs/cgroup/cpu", "cpu.cfs_period_us", "", 0));
    const uint64_t cores = PS_MIN(machine, PS_MIN(group, version_1_group));
    return (int32_t)PS_MAX(cores, 1);
}

uint64_t ps_system_affinity_key(void)
{
    cpu_set_t allowed;
    uint64_t key = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
            key = key * 3 + (CPU_ISSET(cpu, &allowed) != 0);
    return key;
}

void ps_system_cpu_name(char *name, size_t size)
{
    /* On Arm the kernel gives a part number and no name. */
    static const char *const labels[] = {"\nmodel name\t: ", "\nCPU part\t: "};
    ps_buffer text = {0};
    ps_error ignored;
    const char *value = "unknown processor";
    if (ps_file_read_text("/proc/cpuinfo", &text, &ignored) == PS_OK)
        for (size_t i = 0; i < PS_COUNT(labels); i++) {
            const char *found = strstr(text.data, labels[i]);
            value = found ? found + strlen(labels[i]) : value;
        }
    snprintf(name, size, "%.*s", (int)strcspn(value, "\n"), value);
    ps_buffer_free(&text);
}

void *ps_system_map(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, size, MADV_HUGEPAGE);
    return memory;
}

size_t ps_system_peak_bytes(void)
{
    return ps_system_read_number("/proc/self", "status", "VmHWM:", 0) << 10;
}

bool ps_system_reset_peak(void)
{
    FILE *file = fopen("/proc/self/clear_refs", "we");
    if (!file)
        return false;
    fputs("5", file); /* see proc(5) */
    return fclose(file) == 0;
}

bool ps_system_has_gpu(unsigned pci_vendor)
{
    enum { PCI_CLASS_DISPLAY = 3, PCI_CLASS_ACCELERATOR = 0x12 }; /* the second: AMD's MI300 on */
    glob_t devices = {0};
    /* Some containers hide the bus. */
    bool found = pci_vendor == PS_PCI_NVIDIA && ps_path_exists("/dev/nvidia0");
    glob(ps_path_join(ps_system_paths.pci_folder, "*").text, 0, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc && !found; i++) {
        const uint64_t kind = ps_system_read_number(devices.gl_pathv[i], "class", "", 0) >> 16;
        found = ps_system_read_number(devices.gl_pathv[i], "vendor", "", 0) == pci_vendor &&
                (kind == PCI_CLASS_DISPLAY || kind == PCI_CLASS_ACCELERATOR);
    }
    globfree(&devices);
    return found;
}

/* `numbers` are what follows "cpu" in a line of /proc/stat. Time that a hypervisor took is not
 * idle. */
static void add_processor(char *numbers, const cpu_set_t *allowed, ps_cpu_times *times)
{
    enum { IDLE = 3, WAITING = 4, N_STATES = 8 };
    const unsigned long index = strtoul(numbers, &numbers, 10);
    if (index >= CPU_SETSIZE || !CPU_ISSET(index, allowed))
        return;
    times->n_processors++;
    for (int state = 0; state < N_STATES; state++) {
        const double seconds =
            (double)strtoull(numbers, &numbers, 10) / (double)sysconf(_SC_CLK_TCK);
        times->counted_seconds += seconds;
        times->idle_seconds += state == IDLE || state == WAITING ? seconds : 0;
    }
}

ps_cpu_times ps_system_cpu_times(const char *path)
{
    ps_cpu_times times = {0};
    ps_buffer text = {0};
    ps_error ignored;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
        ps_file_read_text(path, &text, &ignored) == PS_OK)
        for (char *line = text.data; (line = strstr(line, "\ncpu")); line++)
            add_processor(line + strlen("\ncpu"), &allowed, &times);
    times.now_seconds = ps_system_seconds();
    times.own_seconds = ps_system_own_seconds();
    ps_buffer_free(&text);
    return times;
}

ps_arm_features ps_system_arm_features(void)
{
#ifdef __aarch64__
    enum { DOTPROD_BIT = 20, I8MM_BIT = 13 }; /* older headers lack their names */
    return (ps_arm_features){.has_dotprod = getauxval(AT_HWCAP) >> DOTPROD_BIT & 1,
                             .has_i8mm = getauxval(AT_HWCAP2) >> I8MM_BIT & 1};
#else
    return (ps_arm_features){0};
#endif
}

bool ps_system_allow_amx(void)
{
#ifdef __x86_64__
    enum { BF16_BIT = 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* as above */
    unsigned unused, features;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) &&
           features >> BF16_BIT & 1 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

void ps_system_trim_heap(void)
{
    malloc_trim(0);
}

int ps_system_reserve_file(int file, uint64_t size)
{
    return posix_fallocate(file, 0, (off_t)size);
}

void ps_system_sort(void *items, size_t count, size_t item_size, ps_compare_fn *compare,
                    void *context)
{
    qsort_r(items, count, item_size, compare, context);
}

bool ps_system_open_wakeup(ps_wakeup *wakeup)
{
    wakeup->readable = wakeup->writable = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return wakeup->readable >= 0;
}

static void read_build_id(const char *notes, size_t size, size_t alignment, char *id)
{
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const void *)(notes + at);
        const size_t value = PS_ROUND_UP(at + sizeof *note + note->n_namesz, alignment);
        if (note->n_type == NT_GNU_BUILD_ID && !strcmp((const char *)(note + 1), "GNU"))
            for (size_t i = 0; i < PS_MIN(note->n_descsz, 8); i++)
                snprintf(id + 2 * i, 3, "%02x", (unsigned char)notes[value + i]);
        at = PS_ROUND_UP(value + note->n_descsz, alignment);
    }
}

static int read_own_build_id(struct dl_phdr_info *file, size_t size, void *id)
{
    (void)size;
    const uintptr_t own = (uintptr_t)read_build_id - file->dlpi_addr;
    const ElfW(Phdr) *first = file->dlpi_phdr, *end = first + file->dlpi_phnum;
    bool is_own = false;
    for (const ElfW(Phdr) *part = first; part < end; part++)
        is_own |= part->p_type == PT_LOAD && own - part->p_vaddr < part->p_memsz;
    for (const ElfW(Phdr) *part = first; is_own && part < end; part++)
        if (part->p_type == PT_NOTE) // NOLINTNEXTLINE(performance-no-int-to-ptr)
            read_build_id((const char *)(file->dlpi_addr + part->p_vaddr), part->p_memsz,
                          PS_MAX(part->p_align, 4), id);
    return is_own;
}

void ps_system_build_id(char id[17])
{
    id[0] = '\0';
    dl_iterate_phdr(read_own_build_id, id);
}

bool ps_system_program_path(char *path, size_t size)
{
    const ssize_t length = readlink("/proc/self/exe", path, size);
    if (length < 0 || (size_t)length >= size)
        return false;
    path[length] = '\0';
    return true;
}
