/* Between jobs, and while a job has too few tasks, memory would stand idle. So a waiting thread
 * brings the start of its own part of the next product's weights into its second-level cache. */
#include "backends/cpu/ahead.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    CACHE_LINE_BYTES = 64,
    /* These two are of first strips, and as much again of second ones. On 14 cores a 0.6B model
     * gains 4% more from 1 MB in all than from 256 KB, but that would fill many cores' caches. */
    STEP_BYTES = 512, /* between two looks for a job */
    MOST_BYTES = 256 << 10,
};

/* One thread's, which no other touches. */
typedef struct {
    _Alignas(2 * CACHE_LINE_BYTES) const ps_cpu_matrix *matrix;
    size_t next, end; /* bytes into its first strips */
} reader;

struct ps_cpu_ahead {
    const ps_pool *pool;
    const ps_cpu_matrix *_Atomic matrix; /* NULL before the first product */
    reader readers[];
};

static bool read_ahead(void *context, int32_t thread)
{
    ps_cpu_ahead *ahead = context;
    reader *self = &ahead->readers[thread];
    const ps_cpu_matrix *matrix = atomic_load(&ahead->matrix);
    if (!matrix)
        return false;
    if (matrix != self->matrix) {
        const int32_t first = ps_pool_first_task(ahead->pool, matrix->n_tiles, thread);
        const int32_t end = ps_pool_first_task(ahead->pool, matrix->n_tiles, thread + 1);
        self->matrix = matrix;
        self->next = first * matrix->strip_bytes;
        self->end = PS_MIN(end * matrix->strip_bytes, self->next + MOST_BYTES);
    }
    for (const size_t end = PS_MIN(self->next + STEP_BYTES, self->end); self->next < end;
         self->next += CACHE_LINE_BYTES) {
        __builtin_prefetch(matrix->strips + self->next, 0, 2);
        __builtin_prefetch(matrix->strips + ps_cpu_half_bytes(matrix) + self->next, 0, 2);
    }
    return self->next < self->end;
}

ps_status ps_cpu_ahead_create(ps_pool *pool, int32_t n_threads, ps_cpu_ahead **ahead,
                              ps_error *error)
{
    const size_t size = sizeof(ps_cpu_ahead) + n_threads * sizeof(reader);
    *ahead = aligned_alloc(_Alignof(ps_cpu_ahead), size);
    if (!*ahead)
        return PS_FAIL_MEMORY(error);
    memset(*ahead, 0, size);
    (*ahead)->pool = pool;
    ps_pool_set_idle_work(pool, read_ahead, *ahead);
    return PS_OK;
}

void ps_cpu_ahead_expect(ps_cpu_ahead *ahead, const ps_cpu_matrix *matrix)
{
    atomic_store_explicit(&ahead->matrix, matrix, memory_order_release);
}
