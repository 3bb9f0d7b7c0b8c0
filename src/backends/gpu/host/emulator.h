/* Runs the real kernel source on the host, so that its logic is tested without a GPU and under the
 * sanitizers. Blocks run one after another, and a block's threads are fibres of the calling thread.
 * The emulator is one per process and not thread-safe. */
#ifndef PS_BACKENDS_GPU_HOST_EMULATOR_H
#define PS_BACKENDS_GPU_HOST_EMULATOR_H

#include "backends/gpu/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Takes the wave size, the matrix instructions and the shared memory of "sm_86", which is the
 * default, "gfx1151", "gfx942" or "gfx950". False for any other name. No device may be open. */
bool ps_gpu_emulate_chip(const char *name);

#ifdef __cplusplus
}

#include <cstring>
#include <functional>

#include "backends/gpu/kernels/amd_lanes.cuh"

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x_size = 1, unsigned y_size = 1, unsigned z_size = 1) noexcept
        : x(x_size), y(y_size), z(z_size)
    {
    }
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator
{

constexpr int MAX_THREADS = 1024;

struct Chip {
    const char *name;
    int wave_size;
    MatrixUnit unit;
    int block_shared_bytes, multiprocessor_shared_bytes;
};

const Chip &chip();

/* What `launch` is given. A test can tell the kernel by its address. */
struct Call {
    const void *kernel;
    std::function<void()> run;

    void operator()() const
    {
        run();
    }
};

/* Runs the kernel now, or records it in the graph that the device is capturing. */
void launch(ps_gpu_device *device, ps_gpu_shape shape, const std::function<void()> &kernel);
/* NULL, or what is wrong with the kernel, to follow the words "a kernel". */
const char *run_grid(ps_gpu_shape shape, const std::function<void()> &kernel);

int wave_size();
/* This thread's place in its wave, which on AMD's chips is not that of threadIdx.x. */
unsigned hardware_lane();
char *dynamic_shared();
/* Counts a variable towards the block's shared memory. A block finds it full of NaN. */
void claim_shared(void *variable, size_t size);
void sync_block();
/* Waits for this thread's team, or with a `width` of 64 for its whole wave. True in the last one to
 * come, which goes on before the others do. */
bool meet(int width);

/* What one lane shows to the others. */
struct Offer {
    alignas(8) uint32_t words[16];
};

/* The offers of this thread's wave, by hardware lane, for its next meeting of that width. They last
 * until the one after. */
Offer *next_offers(int width);

/* Replaces the value with that of a hardware lane among the `width` that call. */
template <class T>
void read_lane(T &value, unsigned lane, int width)
{
    static_assert(sizeof value <= sizeof(Offer), "it fits");
    Offer *offers = next_offers(width);
    memcpy(offers[hardware_lane()].words, &value, sizeof value);
    meet(width);
    memcpy(&value, offers[lane].words, sizeof value);
}

/* A copy lands only when it is waited for, so that a missing wait shows. */
void copy_async(void *to, const void *from);
void end_copy_batch();
void await_copies(int n_pending_batches);

} // namespace emulator

#endif

#endif
