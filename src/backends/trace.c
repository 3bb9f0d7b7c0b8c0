#include "backends/trace.h"

ps_dispatch *ps_trace_add(ps_trace *trace, int64_t start_ns, int64_t end_ns, const char *name)
{
    if (trace->count == PS_TRACE_MAX_DISPATCHES ||
        !ps_array_reserve(&trace->dispatches, &trace->capacity, trace->count + 1,
                          sizeof *trace->dispatches)) {
        trace->is_incomplete = true;
        return NULL;
    }
    ps_dispatch *added = &trace->dispatches[trace->count++];
    *added = (ps_dispatch){.start_ns = start_ns, .end_ns = end_ns, .is_copy = !name};
    for (; name && *name; name++)
        added->name_hash = added->name_hash * 16777619u ^ (unsigned char)*name;
    return added;
}
