/* device.h on the emulator. Work runs as soon as it is queued. */
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "backends/gpu/gemm.h"
#include "backends/gpu/host/emulator.h"
#include "base/system.h"

struct ps_gpu_graph {
    struct Launch {
        ps_gpu_shape shape;
        std::function<void()> kernel;
    };
    std::vector<Launch> launches;
};

static void run_now(ps_gpu_device *device, ps_gpu_shape shape, const std::function<void()> &kernel)
{
    const int64_t start_ns = ps_system_nanoseconds();
    if (const char *fault = emulator::run_grid(shape, kernel))
        ps_error_set(&device->failure, PS_ERROR_DEVICE, "a kernel %s", fault);
    if (device->trace) {
        char name[64]; /* the kernel's own isn't known here */
        snprintf(name, sizeof name, "%u %u %u %u", shape.grid[0], shape.grid[1], shape.grid[2],
                 shape.n_threads);
        ps_trace_add(device->trace, start_ns, ps_system_nanoseconds(), name);
    }
}

/* The device's `stream` is the graph that it is capturing, if any. */
void emulator::launch(ps_gpu_device *device, ps_gpu_shape shape,
                      const std::function<void()> &kernel)
{
    if (device->failure.code != PS_OK)
        return;
    if (shape.shared_bytes > (size_t)device->block_shared_bytes)
        ps_error_set(&device->failure, PS_ERROR_DEVICE, "a kernel asks for too much shared memory");
    else if (shape.grid[0] * shape.grid[1] * shape.grid[2] == 0)
        ps_error_set(&device->failure, PS_ERROR_DEVICE, "a kernel has an empty grid");
    else if (device->stream)
        static_cast<ps_gpu_graph *>(device->stream)->launches.push_back({shape, kernel});
    else
        run_now(device, shape, kernel);
}

ps_status ps_gpu_set_trace(ps_gpu_device *device, ps_trace *trace, ps_error *)
{
    device->trace = trace;
    return PS_OK;
}

static const char *gemm_library;

void ps_gpu_emulate_gemm(const char *library)
{
    gemm_library = library;
}

void ps_gpu_device_choose(int32_t)
{
}

ps_status ps_gpu_device_open(bool, ps_gpu_device *device, ps_error *)
{
    *device = {};
    snprintf(device->name, sizeof device->name, "emulated GPU (waves of %d)",
             emulator::wave_size());
    snprintf(device->driver, sizeof device->driver, "none");
    device->wave_size = emulator::wave_size();
    device->gemm_library = gemm_library;
    /* So few that small tests reach the shapes that a real card uses for large models. */
    device->n_multiprocessors = 2;
    device->block_shared_bytes = emulator::chip().block_shared_bytes;
    device->multiprocessor_shared_bytes = emulator::chip().multiprocessor_shared_bytes;
    return PS_OK;
}

void ps_gpu_device_close(ps_gpu_device *)
{
}

void ps_gpu_device_select(const ps_gpu_device *)
{
}

size_t ps_gpu_free_bytes(const ps_gpu_device *)
{
    return ps_system_free_bytes();
}

void *ps_gpu_alloc(ps_gpu_device *device, size_t size)
{
    void *memory = aligned_alloc(256, PS_ROUND_UP(size, 256));
    if (memory)
        return memset(memory, -1, size); /* NaN in every float type */
    ps_error_set(&device->failure, PS_ERROR_MEMORY, "out of memory");
    return nullptr;
}

void *ps_gpu_alloc_pinned(ps_gpu_device *device, size_t size)
{
    return ps_gpu_alloc(device, size);
}

void ps_gpu_free(void *memory)
{
    free(memory);
}

void ps_gpu_free_pinned(void *memory)
{
    free(memory);
}

void ps_gpu_zero(ps_gpu_device *, void *memory, size_t size)
{
    memset(memory, 0, size);
}

void ps_gpu_upload(ps_gpu_device *, void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}

void ps_gpu_copy(ps_gpu_device *, void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}

void ps_gpu_download(ps_gpu_device *, void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}

void ps_gpu_mark(ps_gpu_device *, int32_t)
{
}

void ps_gpu_wait(ps_gpu_device *, int32_t)
{
}

void ps_gpu_capture_begin(ps_gpu_device *device)
{
    device->stream = new ps_gpu_graph;
}

ps_gpu_graph *ps_gpu_capture_end(ps_gpu_device *device)
{
    auto *graph = static_cast<ps_gpu_graph *>(device->stream);
    device->stream = nullptr;
    return graph;
}

void ps_gpu_graph_launch(ps_gpu_device *device, ps_gpu_graph *graph)
{
    for (const ps_gpu_graph::Launch &launch : graph->launches)
        emulator::launch(device, launch.shape, launch.kernel);
}

void ps_gpu_graph_destroy(ps_gpu_graph *graph)
{
    delete graph;
}
