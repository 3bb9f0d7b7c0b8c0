/* When a device worked, dispatch by dispatch. */
#ifndef PS_BACKENDS_TRACE_H
#define PS_BACKENDS_TRACE_H

#include "base/memory.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PS_TRACE_MAX_DISPATCHES = 1 << 22 };

/* A kernel or a copy on a GPU, or an action on a CPU. */
typedef struct {
    int64_t start_ns, end_ns; /* by ps_system_nanoseconds, unless they were imported */
    uint32_t name_hash;       /* the same for two launches of one kernel */
    bool is_copy;
    int32_t line;       /* of an imported file; else 0 */
    int32_t role, step; /* the profiler finds these */
} ps_dispatch;

/* In any order. Starts as {0}. */
typedef struct {
    ps_dispatch *dispatches; /* to free() */
    size_t count, capacity;
    bool is_incomplete; /* some were lost, for want of memory or past the limit */
} ps_trace;

/* `name` is the kernel's, or NULL for a copy. Returns NULL if the dispatch was lost. */
ps_dispatch *ps_trace_add(ps_trace *trace, int64_t start_ns, int64_t end_ns, const char *name);

#ifdef __cplusplus
}
#endif

#endif
