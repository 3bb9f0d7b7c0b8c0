/* What is the same on every system. */
#include "base/system.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"

static int64_t read_clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t ps_system_nanoseconds(void)
{
    return read_clock_ns(CLOCK_MONOTONIC);
}

double ps_system_seconds(void)
{
    return (double)ps_system_nanoseconds() * 1e-9;
}

double ps_system_own_seconds(void)
{
    return (double)read_clock_ns(CLOCK_PROCESS_CPUTIME_ID) * 1e-9;
}

uint64_t ps_system_read_number(const char *folder, const char *name, const char *label,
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

void ps_system_unmap(void *memory, size_t size)
{
    if (memory)
        munmap(memory, size);
}

uint64_t ps_system_random(void)
{
    uint64_t value;
    return getentropy(&value, sizeof value) == 0 ? value : (uint64_t)(ps_system_seconds() * 1e9);
}

/* Eight bytes at a time suit both a counter and a pipe. A full one is readable already. */
void ps_system_wake(const ps_wakeup *wakeup)
{
    const uint64_t one = 1;
    (void)!write(wakeup->writable, &one, sizeof one);
}

void ps_system_clear_wakeup(const ps_wakeup *wakeup)
{
    uint64_t wakes[64];
    while (read(wakeup->readable, wakes, sizeof wakes) == sizeof wakes)
        continue;
}

void ps_system_close_wakeup(const ps_wakeup *wakeup)
{
    if (wakeup->readable >= 0)
        close(wakeup->readable);
    if (wakeup->writable != wakeup->readable)
        close(wakeup->writable);
}

bool ps_system_load_library(const char *path, const ps_symbol *symbols, size_t n_symbols)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (!library)
        return false;
    bool has_all = true;
    for (const ps_symbol *symbol = symbols; symbol < symbols + n_symbols; symbol++) {
        void *address = dlsym(library, symbol->name);
        memcpy(symbol->pointer, (const void *)&address, sizeof address);
        has_all &= address != NULL;
    }
    dlclose(library);
    return has_all;
}
