/* One GPU and its queue of work: all that the C code sees of CUDA, HIP or the host emulation.
 * Calls are queued in order. The first failure is kept, and ps_gpu_check reports it. */
#ifndef PS_BACKENDS_GPU_DEVICE_H
#define PS_BACKENDS_GPU_DEVICE_H

#include "backends/trace.h"
#include "plan/fusion.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PS_GPU_MARKS = 2 };

/* While a device has one, launches aren't made, only listed. */
typedef struct {
    ps_action current; /* what the next launches do */
    ps_actions listed;
    size_t capacity;
    bool lacks_memory;
} ps_gpu_census;

typedef struct {
    char name[280];  /* "cuda (NVIDIA H100 80GB HBM3)" */
    char driver[64]; /* "driver 13000, runtime 12080", in the numbers of their own calls */
    unsigned pci_vendor;
    char pci_address[24];
    char architecture[32]; /* of an AMD card: "gfx942" */
    int32_t index;
    int32_t runtime_major; /* CUDA's or HIP's version */
    int32_t wave_size;
    int32_t n_multiprocessors;
    int32_t block_shared_bytes;          /* the most shared memory for one block */
    int32_t multiprocessor_shared_bytes; /* and for all the blocks on a multiprocessor */
    bool dependent_launch;               /* a kernel may start while the one before it runs */
    bool warpgroup_products;             /* Hopper's wgmma */
    bool is_integrated;
    bool borrows_ram;         /* its free bytes are the CPU's too */
    const char *gemm_library; /* the hipBLASLt that would suit it, or NULL */
    void *stream, *marks[PS_GPU_MARKS];
    ps_gpu_census *census;
    ps_trace *trace;
    ps_error failure;
} ps_gpu_device;

/* Makes the calling thread open this card, counting round those that it sees. 0 leaves the thread's
 * own, which is the first unless the library's caller has chosen another. */
void ps_gpu_device_choose(int32_t ordinal);
/* `portable` keeps to what an sm_80 card with 99 KB of shared memory can do. Close the device
 * whatever the result. */
ps_status ps_gpu_device_open(bool portable, ps_gpu_device *device, ps_error *error);
void ps_gpu_device_close(ps_gpu_device *device);
/* Makes it the calling thread's device. */
void ps_gpu_device_select(const ps_gpu_device *device);
size_t ps_gpu_free_bytes(const ps_gpu_device *device);

static inline ps_status ps_gpu_check(const ps_gpu_device *device, ps_error *error)
{
    if (device->failure.code != PS_OK)
        *error = device->failure;
    return device->failure.code;
}

/* Both give NULL when they fail. Kernels can write to pinned memory, which is the host's. */
void *ps_gpu_alloc(ps_gpu_device *device, size_t size);
void *ps_gpu_alloc_pinned(ps_gpu_device *device, size_t size);
void ps_gpu_free(void *memory);
void ps_gpu_free_pinned(void *memory);

void ps_gpu_zero(ps_gpu_device *device, void *memory, size_t size);
/* Pinned memory is read when the copy's turn comes; any other, before the call returns. */
void ps_gpu_upload(ps_gpu_device *device, void *to, const void *from, size_t size);
/* Within the device's memory. */
void ps_gpu_copy(ps_gpu_device *device, void *to, const void *from, size_t size);
/* Waits for the copy. */
void ps_gpu_download(ps_gpu_device *device, void *to, const void *from, size_t size);

/* Sets a mark behind the work queued so far, and waits for the work before a mark. */
void ps_gpu_mark(ps_gpu_device *device, int32_t mark);
void ps_gpu_wait(ps_gpu_device *device, int32_t mark);

/* The launches between begin and end don't run: they become a graph that can be replayed. */
typedef struct ps_gpu_graph ps_gpu_graph;
void ps_gpu_capture_begin(ps_gpu_device *device);
ps_gpu_graph *ps_gpu_capture_end(ps_gpu_device *device);
void ps_gpu_graph_launch(ps_gpu_device *device, ps_gpu_graph *graph);
void ps_gpu_graph_destroy(ps_gpu_graph *graph);

/* As a back end's set_trace. */
ps_status ps_gpu_set_trace(ps_gpu_device *device, ps_trace *trace, ps_error *error);

/* Where an action takes several launches: says which of its stages the next ones are mainly for. */
static inline void ps_gpu_begin_stage(ps_gpu_device *device, ps_stage stage)
{
    if (device->census)
        device->census->current = ps_stage_action(device->census->current.op, stage);
}

static inline void ps_gpu_list_launch(ps_gpu_census *census)
{
    ps_actions *listed = &census->listed;
    if (ps_array_reserve(&listed->actions, &census->capacity, listed->n_actions + 1,
                         sizeof(ps_action)))
        listed->actions[listed->n_actions++] = census->current;
    else
        census->lacks_memory = true;
}

typedef struct {
    uint32_t grid[3];
    uint32_t n_threads;
    size_t shared_bytes;
} ps_gpu_shape;

/* For kernels/portable.cuh. Every kernel takes one struct, by value. */
void ps_gpu_launch(ps_gpu_device *device, const void *kernel, ps_gpu_shape shape, void *argument);
/* Likewise. A cluster, which only Hopper has, is `cluster_blocks` along the grid's x; 1 is none. */
void ps_gpu_launch_clusters(ps_gpu_device *device, const void *kernel, ps_gpu_shape shape,
                            uint32_t cluster_blocks, void *argument);

#ifdef __cplusplus
}
#endif

#endif
