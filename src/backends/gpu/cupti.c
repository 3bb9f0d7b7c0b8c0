#include "backends/gpu/cupti.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"

/* The part of CUPTI's interface that is used. Its headers are a separate package. */
enum { KIND_COPY = 1, KIND_KERNEL = 10, FLUSH_FORCED = 1 };

/* Every version of a kernel's record since CUDA 9 starts so. A copy's has its times there too. */
typedef struct {
    uint32_t kind, unused[3];
    uint64_t start_ns, end_ns;
    uint64_t also_unused[9];
    const char *name;
} record;

typedef void request_fn(uint8_t **buffer, size_t *size, size_t *most_records);
typedef void receive_fn(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used);

/* Global, since CUPTI passes its callbacks nothing of ours. Calls give 0 when they succeed. */
static struct {
    int (*register_callbacks)(request_fn *, receive_fn *);
    int (*enable)(int kind), (*disable)(int kind), (*flush)(uint32_t flags);
    int (*next_record)(uint8_t *buffer, size_t used, record **);
    int (*count_dropped)(void *context, uint32_t stream, size_t *count);
    int (*read_clock)(uint64_t *ns), (*describe)(int result, const char **text);
    int64_t clock_ahead_ns; /* of ps_system_nanoseconds */
    ps_trace *trace;
} cupti;
static pthread_mutex_t trace_lock = PTHREAD_MUTEX_INITIALIZER;

static void request_buffer(uint8_t **buffer, size_t *size, size_t *most_records)
{
    enum { BUFFER_BYTES = 16 << 20 }; /* 70,000 kernels, so that most runs need only one */
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void add_record(ps_trace *trace, const record *of)
{
    if (of->kind != KIND_KERNEL && of->kind != KIND_COPY)
        return;
    if (of->start_ns == 0 || of->end_ns < of->start_ns)
        trace->is_incomplete = true;
    else
        ps_trace_add(trace, (int64_t)of->start_ns - cupti.clock_ahead_ns,
                     (int64_t)of->end_ns - cupti.clock_ahead_ns,
                     of->kind == KIND_KERNEL ? of->name : NULL);
}

static void receive_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                           size_t used)
{
    (void)size;
    size_t n_dropped = 0;
    cupti.count_dropped(context, stream, &n_dropped);
    pthread_mutex_lock(&trace_lock);
    if (cupti.trace) {
        cupti.trace->is_incomplete |= n_dropped > 0;
        for (record *next = NULL; cupti.next_record(buffer, used, &next) == 0;)
            add_record(cupti.trace, next);
    }
    pthread_mutex_unlock(&trace_lock);
    free(buffer);
}

static void set_trace(ps_trace *trace)
{
    pthread_mutex_lock(&trace_lock);
    cupti.trace = trace;
    pthread_mutex_unlock(&trace_lock);
}

/* The library stays loaded, since the driver keeps calling it. */
static ps_status load(int cuda_major, ps_error *error)
{
    /* Toolkits put it outside the loader's path. */
    static const char *const folders[] = {"", "/usr/local/cuda/lib64/",
                                          "/usr/local/cuda/extras/CUPTI/lib64/"};
    const ps_symbol symbols[] = {
        {"cuptiActivityRegisterCallbacks", &cupti.register_callbacks},
        {"cuptiActivityEnable", &cupti.enable},
        {"cuptiActivityDisable", &cupti.disable},
        {"cuptiActivityFlushAll", &cupti.flush},
        {"cuptiActivityGetNextRecord", &cupti.next_record},
        {"cuptiActivityGetNumDroppedRecords", &cupti.count_dropped},
        {"cuptiGetTimestamp", &cupti.read_clock},
        {"cuptiGetResultString", &cupti.describe},
    };
    for (size_t i = 0; i < PS_COUNT(folders); i++) {
        char path[80];
        snprintf(path, sizeof path, "%slibcupti.so.%d", folders[i], cuda_major);
        if (ps_system_load_library(path, symbols, PS_COUNT(symbols)))
            return PS_OK;
    }
    return PS_FAIL(error, PS_ERROR_DEVICE,
                   "cannot load libcupti.so.%d: install CUDA %d's CUPTI, or put its folder in "
                   "LD_LIBRARY_PATH",
                   cuda_major, cuda_major);
}

ps_status ps_cupti_begin(int cuda_major, ps_trace *trace, ps_error *error)
{
    PS_TRY(load(cuda_major, error));
    uint64_t now_ns = 0;
    int result = cupti.register_callbacks(request_buffer, receive_buffer);
    result = result ? result : cupti.enable(KIND_KERNEL);
    result = result ? result : cupti.enable(KIND_COPY);
    result = result ? result : cupti.read_clock(&now_ns);
    cupti.clock_ahead_ns = (int64_t)now_ns - ps_system_nanoseconds();
    if (result == 0) {
        set_trace(trace);
        return PS_OK;
    }
    const char *reason = "an unknown error";
    cupti.describe(result, &reason);
    ps_cupti_end();
    return PS_FAIL(error, PS_ERROR_DEVICE,
                   "CUPTI cannot trace: %s; under another profiler, use --no-trace", reason);
}

void ps_cupti_end(void)
{
    cupti.disable(KIND_KERNEL);
    cupti.disable(KIND_COPY);
    cupti.flush(FLUSH_FORCED);
    set_trace(NULL);
}
