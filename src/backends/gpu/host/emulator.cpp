/* The fibres, their barriers and their asynchronous copies. */
#include "backends/gpu/host/emulator.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <new>
#include <vector>

dim3 threadIdx, blockIdx, gridDim;

namespace
{

constexpr int MAX_THREADS = 1024, MIN_WIDTH = 32;
constexpr size_t STACK_BYTES = 256 << 10;

struct Copy {
    void *to;
    const void *from;
    int batch;
};

struct Fibre {
    void *resume_point[5];
    bool has_stack;
    Fibre *next; /* in the list of those that are ready, or that wait at one barrier */
    std::vector<Copy> copies;
    int n_batches;
};

struct Barrier {
    Fibre *waiting;
    int n_waiting;
};

/* Offers alternate between two sets, since a lane can be one exchange ahead of the others. */
struct Meeting {
    Barrier barrier;
    int turn;
    emulator::Offer offers[2][2 * MIN_WIDTH];
};

struct Block {
    Fibre fibres[MAX_THREADS], host;
    Fibre *current, *ready;
    int n_running;
    Barrier barrier;
    Meeting meetings[2][MAX_THREADS / MIN_WIDTH]; /* of teams, and of waves of 64 */
    char *shared;
    const std::function<void()> *kernel;
};

Block block;
int emulated_wave_size = 32;

/* swapcontext makes a system call and longjmp is checked by the sanitizers: both are too slow for
 * a switch at every shuffle. The builtins must be in separate functions. */
#define CONTEXT_SWITCH __attribute__((noinline, no_sanitize("address", "undefined")))

CONTEXT_SWITCH void resume(Fibre *fibre)
{
    __builtin_longjmp(fibre->resume_point, 1);
}

void fibre_main();

CONTEXT_SWITCH void start(Fibre *fibre)
{
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (context.uc_stack.ss_sp == MAP_FAILED)
        throw std::bad_alloc();
    fibre->has_stack = true;
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

/* Gives the processor to a fibre that is ready, or back to the host when none is. */
CONTEXT_SWITCH void yield()
{
    Fibre *from = block.current, *to = block.ready ? block.ready : &block.host;
    block.ready = to->next;
    block.current = to;
    threadIdx.x = to == &block.host ? 0 : to - block.fibres;
    if (__builtin_setjmp(from->resume_point))
        return;
    if (to == &block.host || to->has_stack)
        resume(to);
    else
        start(to);
}

void push(Fibre *&list, Fibre *fibre)
{
    fibre->next = list;
    list = fibre;
}

void release(Barrier &barrier)
{
    while (Fibre *fibre = barrier.waiting) {
        barrier.waiting = fibre->next;
        push(block.ready, fibre);
    }
    barrier.n_waiting = 0;
}

void wait_at(Barrier &barrier)
{
    push(barrier.waiting, block.current);
    barrier.n_waiting++;
    yield();
}

/* A fibre lives as long as the process, and is one thread of every block. */
void fibre_main()
{
    for (;;) {
        block.current->copies.clear();
        (*block.kernel)();
        if (--block.n_running == block.barrier.n_waiting)
            release(block.barrier);
        yield();
    }
}

/* Threads start in one order or its reverse by turns, so that a missing barrier shows. */
bool run_block(int n_threads, bool reversed)
{
    block.barrier = {};
    for (auto &of_width : block.meetings)
        for (Meeting &meeting : of_width)
            meeting.barrier = {};
    for (int i = 0; i < n_threads; i++)
        push(block.ready, &block.fibres[reversed ? i : n_threads - 1 - i]);
    block.n_running = n_threads;
    block.current = &block.host;
    yield();
    return block.n_running == 0;
}

} // namespace

void ps_gpu_emulate_wave_size(int wave_size)
{
    emulated_wave_size = wave_size;
}

namespace emulator
{

bool run_grid(ps_gpu_shape shape, const std::function<void()> &kernel)
{
    static unsigned n_blocks_run;
    std::vector<char> shared(shape.shared_bytes);
    block.shared = shared.data();
    block.kernel = &kernel;
    gridDim = dim3(shape.grid[0], shape.grid[1], shape.grid[2]);
    bool finished = true;
    for (unsigned i = 0; i < gridDim.x * gridDim.y * gridDim.z && finished; i++) {
        blockIdx = dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
        shared.assign(shared.size(), -1); /* NaN in every float type */
        finished = run_block((int)shape.n_threads, n_blocks_run++ % 2);
    }
    block.shared = nullptr;
    block.kernel = nullptr;
    return finished;
}

int wave_size()
{
    return emulated_wave_size;
}

char *dynamic_shared()
{
    return block.shared;
}

void sync_block()
{
    if (block.barrier.n_waiting + 1 == block.n_running)
        release(block.barrier);
    else
        wait_at(block.barrier);
}

const Offer *exchange(const Offer &own, int width)
{
    const bool is_wide = width > MIN_WIDTH;
    Meeting &meeting = block.meetings[is_wide][threadIdx.x / MIN_WIDTH >> is_wide];
    Offer *offers = meeting.offers[meeting.turn];
    offers[threadIdx.x & (width - 1)] = own;
    if (meeting.barrier.n_waiting + 1 == width) {
        meeting.turn ^= 1;
        release(meeting.barrier);
    } else {
        wait_at(meeting.barrier);
    }
    return offers;
}

void copy_async(void *to, const void *from)
{
    memset(to, -1, 16); /* a reader of the old bytes must have finished */
    block.current->copies.push_back({to, from, block.current->n_batches});
}

void end_copy_batch()
{
    block.current->n_batches++;
}

void await_copies(int n_pending_batches)
{
    std::vector<Copy> &copies = block.current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->batch < block.current->n_batches - n_pending_batches;
         ++copy)
        memcpy(copy->to, copy->from, 16);
    copies.erase(copies.begin(), copy);
}

} // namespace emulator
