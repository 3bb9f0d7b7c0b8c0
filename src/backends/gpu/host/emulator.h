/* Runs the real kernel source on the host, so that its logic is tested without a GPU and under the
 * sanitizers. Blocks run one after another, and a block's threads are fibres of the calling thread.
 * The emulator is one per process and not thread-safe. */
#ifndef PS_BACKENDS_GPU_HOST_EMULATOR_H
#define PS_BACKENDS_GPU_HOST_EMULATOR_H

#include "backends/gpu/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* 32, as on NVIDIA and RDNA, or 64, as on CDNA. The default is 32. */
void ps_gpu_emulate_wave_size(int wave_size);

#ifdef __cplusplus
}

#include <functional>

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

/* What one lane shows to the others. */
struct Offer {
    alignas(8) uint32_t words[6];
};

/* Runs the kernel now, or records it in the graph that the device is capturing. */
void launch(ps_gpu_device *device, ps_gpu_shape shape, const std::function<void()> &kernel);
/* False when the threads of some block wait for each other in vain. */
bool run_grid(ps_gpu_shape shape, const std::function<void()> &kernel);

int wave_size();
char *dynamic_shared();
void sync_block();
/* Waits until each lane of this thread's aligned run of `width`, 32 or the wave size, has made an
 * offer, and returns them all. They last until this thread's next call. */
const Offer *exchange(const Offer &own, int width);

/* A copy lands only when it is waited for, so that a missing wait shows. */
void copy_async(void *to, const void *from);
void end_copy_batch();
void await_copies(int n_pending_batches);

} // namespace emulator

#endif

#endif
