/* The mock_nccl's `enqueue` and `count_held`: its work is a kernel of the emulator. */
#include <memory>

#include "backends/gpu/host/emulator.h"

/* Each piece of work holds a share of it. */
static const std::shared_ptr<int> &token()
{
    static const auto one = std::make_shared<int>();
    return one;
}

extern "C" void enqueue_on_emulator(void *stream, void (*work)(void *), void *argument)
{
    ps_gpu_device device = {};
    device.stream = stream;
    emulator::launch(&device, {{1, 1, 1}, 1, 0}, [=, share = token()] { work(argument); });
}

extern "C" int count_held_by_emulator()
{
    return (int)token().use_count() - 1;
}
