/* The mock_nccl's `enqueue`: its work is a kernel of the emulator. */
#include "backends/gpu/host/emulator.h"

extern "C" void enqueue_on_emulator(void *stream, void (*work)(void *), void *argument)
{
    ps_gpu_device device = {};
    device.stream = stream;
    emulator::launch(&device, {{1, 1, 1}, 1, 0}, [=] { work(argument); });
}
