#include "allocator.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory.h"

enum { N_CHECKED_DESCRIPTORS = 64 };

static allocator_judge *_Atomic current_judge;
static atomic_long n_numbered, n_held;
/* While this is set, the thread's allocations get no number and never fail. */
static _Thread_local bool is_spared;
/* The C library keeps a block with each stack that it caches for later threads. */
static _Thread_local bool is_in_thread_call;
/* A sanitizer allocates in a new thread before the program does, and aborts if that fails. */
static _Thread_local bool has_thread_begun;

void allocator_set_judge(allocator_judge *judge)
{
    has_thread_begun = true;
    if (judge)
        n_numbered = 0;
    current_judge = judge;
}

bool allocator_fails(void)
{
    allocator_judge *judge = current_judge;
    if (!judge || is_spared || is_in_thread_call || !has_thread_begun)
        return false;
    const int previous = errno;
    is_spared = true;
    const bool fails = judge(++n_numbered);
    is_spared = false;
    errno = fails ? ENOMEM : previous;
    return fails;
}

long allocator_count_held(void)
{
    long count = n_held;
    for (int descriptor = 0; descriptor < N_CHECKED_DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

/* ---- The heap ---- */

/* The allocator behind this one is a sanitizer's if there is one, or else glibc's. */
#define BEHIND(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)
#define DECLARE_BEHIND(result, name, ...)                                                          \
    result __libc_##name(__VA_ARGS__);                                                             \
    __attribute__((weak)) result __interceptor_##name(__VA_ARGS__)

DECLARE_BEHIND(void *, malloc, size_t);
DECLARE_BEHIND(void *, calloc, size_t, size_t);
DECLARE_BEHIND(void *, realloc, void *, size_t);
DECLARE_BEHIND(void *, memalign, size_t, size_t);
DECLARE_BEHIND(void, free, void *);

int __lsan_is_turned_off(void);

/* Blocks are counted here. A sanitizer would take the dynamic linker's for the program's. */
int __lsan_is_turned_off(void)
{
    return 1;
}

static void *counted(void *block)
{
    n_held += block && !is_in_thread_call;
    return block;
}

void *malloc(size_t size)
{
    return allocator_fails() ? NULL : counted(BEHIND(malloc)(size));
}

void *calloc(size_t count, size_t size)
{
    return allocator_fails() ? NULL : counted(BEHIND(calloc)(count, size));
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return allocator_fails() ? NULL : counted(BEHIND(memalign)(alignment, size));
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
    *block = aligned_alloc(alignment, size);
    return *block ? 0 : ENOMEM;
}

void *realloc(void *block, size_t size)
{
    if (!block)
        return malloc(size);
    return allocator_fails() ? NULL : BEHIND(realloc)(block, size ? size : 1);
}

void free(void *block)
{
    n_held -= block && !is_in_thread_call;
    BEHIND(free)(block);
}

/* A sanitizer's own versions of these two would go past malloc. */
char *strndup(const char *text, size_t most)
{
    const size_t size = strnlen(text, most);
    char *copy = calloc(size + 1, 1);
    return copy ? memcpy(copy, text, size) : NULL;
}

char *strdup(const char *text)
{
    return strndup(text, strlen(text));
}

/* ---- What the linker sends here ---- */

__typeof__(ps_arena_alloc) __real_ps_arena_alloc, __wrap_ps_arena_alloc;
__typeof__(ps_arena_copy) __real_ps_arena_copy, __wrap_ps_arena_copy;
__typeof__(mmap) __real_mmap, __wrap_mmap;
__typeof__(munmap) __real_munmap, __wrap_munmap;
__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;
__typeof__(pthread_join) __real_pthread_join, __wrap_pthread_join;

void *__real__Znwm(size_t size), *__wrap__Znwm(size_t size);

/* C++'s operator new, which only the emulation of a GPU uses, for its own books. */
void *__wrap__Znwm(size_t size)
{
    is_spared = true;
    void *block = __real__Znwm(size);
    is_spared = false;
    return block;
}

/* With other input, any of these calls could be the one that needs a new block. */
void *__wrap_ps_arena_alloc(ps_arena *arena, size_t count, size_t item_size)
{
    return allocator_fails() ? NULL : __real_ps_arena_alloc(arena, count, item_size);
}

char *__wrap_ps_arena_copy(ps_arena *arena, const char *bytes, size_t size)
{
    return allocator_fails() ? NULL : __real_ps_arena_copy(arena, bytes, size);
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    if (allocator_fails())
        return MAP_FAILED;
    void *memory = __real_mmap(address, size, protection, flags, file, offset);
    n_held += memory != MAP_FAILED;
    return memory;
}

int __wrap_munmap(void *address, size_t size)
{
    n_held--;
    return __real_munmap(address, size);
}

typedef struct {
    void *(*run)(void *);
    void *argument;
} thread_start;

static void *begin_thread(void *block)
{
    const thread_start start = *(thread_start *)block;
    free(block);
    has_thread_begun = true;
    return start.run(start.argument);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument)
{
    thread_start *start = malloc(sizeof *start);
    if (!start)
        return EAGAIN;
    *start = (thread_start){run, argument};
    is_in_thread_call = true;
    const int fault = __real_pthread_create(thread, attributes, begin_thread, start);
    is_in_thread_call = false;
    if (fault)
        free(start);
    n_held += !fault;
    return fault;
}

int __wrap_pthread_join(pthread_t thread, void **result)
{
    is_in_thread_call = true;
    const int fault = __real_pthread_join(thread, result);
    is_in_thread_call = false;
    n_held -= !fault;
    return fault;
}
