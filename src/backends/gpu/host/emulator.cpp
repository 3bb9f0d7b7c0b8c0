/* The fibres, their barriers and their asynchronous copies. */
#include "backends/gpu/host/emulator.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

dim3 threadIdx, blockIdx, gridDim;

namespace
{

using emulator::MAX_THREADS;

constexpr emulator::Chip CHIPS[] = {
    {"sm_86", 32, MatrixUnit::OTHER, 99 << 10, 100 << 10},
    {"gfx1151", 32, MatrixUnit::RDNA3, 64 << 10, 64 << 10},
    {"gfx942", 64, MatrixUnit::CDNA3, 64 << 10, 64 << 10},
    {"gfx950", 64, MatrixUnit::CDNA4, 160 << 10, 160 << 10},
};

constexpr int MIN_WIDTH = 32;
constexpr size_t STACK_BYTES = 256 << 10;

struct Copy {
    void *to;
    const void *from;
    int batch;
};

struct Fibre {
    void *resume_point[5];
    bool has_stack;
    unsigned thread, lane;
    Fibre *next; /* in the list of those that are ready, or that wait at one barrier */
    std::vector<Copy> copies;
    int n_batches;
};

struct Barrier {
    Fibre *waiting, *first_to_wait;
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
    std::vector<void *> variables; /* in shared memory */
    size_t shared_bytes;           /* theirs and the dynamic ones */
    const std::function<void()> *kernel;
};

Block block;
const emulator::Chip *emulated = CHIPS;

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
    /* Staggered, or all the stacks' tops would compete for the same few lines of the cache. */
    context.uc_stack.ss_size = STACK_BYTES - (fibre - block.fibres) * 9 % 64 * 64;
    context.uc_stack.ss_sp =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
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
    threadIdx.x = to->thread;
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

/* The last to come go on first, while their stacks are in the cache. */
void release(Barrier &barrier)
{
    if (barrier.waiting) {
        barrier.first_to_wait->next = block.ready;
        block.ready = barrier.waiting;
    }
    barrier = {};
}

void wait_at(Barrier &barrier)
{
    if (!barrier.waiting)
        barrier.first_to_wait = block.current;
    push(barrier.waiting, block.current);
    barrier.n_waiting++;
    yield();
}

/* A fibre lives as long as the process, and is one lane of every block. */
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
    /* Deadlocked fibres are stuck within the kernel, so the next block starts new ones. */
    for (int i = 0; i < n_threads && block.n_running > 0; i++)
        block.fibres[i].has_stack = false;
    return block.n_running == 0;
}

Meeting &own_meeting(int width)
{
    const bool is_wide = width > MIN_WIDTH;
    return block.meetings[is_wide][threadIdx.x / MIN_WIDTH >> is_wide];
}

} // namespace

bool ps_gpu_emulate_chip(const char *name)
{
    for (const emulator::Chip &chip : CHIPS)
        if (strcmp(chip.name, name) == 0)
            emulated = &chip;
    return strcmp(emulated->name, name) == 0;
}

namespace emulator
{

const Chip &chip()
{
    return *emulated;
}

const char *run_grid(ps_gpu_shape shape, const std::function<void()> &kernel)
{
    static unsigned n_blocks_run;
    if (shape.n_threads > 1 && shape.n_threads % wave_size())
        return "has blocks that are not whole waves";
    for (unsigned lane = 0; lane < shape.n_threads; lane++) {
        Fibre &fibre = block.fibres[lane];
        fibre.thread = thread_in_lane(emulated->unit, lane);
        fibre.lane = lane & (wave_size() - 1);
    }
    std::vector<char> shared(shape.shared_bytes);
    block.shared = shared.data();
    block.kernel = &kernel;
    gridDim = dim3(shape.grid[0], shape.grid[1], shape.grid[2]);
    const char *fault = nullptr;
    for (unsigned i = 0; i < gridDim.x * gridDim.y * gridDim.z && !fault; i++) {
        blockIdx = dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
        shared.assign(shared.size(), -1); /* NaN in every float type */
        block.variables.clear();
        block.shared_bytes = shape.shared_bytes;
        if (!run_block((int)shape.n_threads, n_blocks_run++ % 2))
            fault = "has threads that are deadlocked";
        else if (block.shared_bytes > (size_t)emulated->block_shared_bytes)
            fault = "uses too much shared memory";
    }
    block.shared = nullptr;
    block.kernel = nullptr;
    return fault;
}

int wave_size()
{
    return emulated->wave_size;
}

unsigned hardware_lane()
{
    return block.current->lane;
}

void claim_shared(void *variable, size_t size)
{
    if (std::count(block.variables.begin(), block.variables.end(), variable))
        return;
    block.variables.push_back(variable);
    block.shared_bytes += size;
    memset(variable, -1, size);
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

bool meet(int width)
{
    Meeting &meeting = own_meeting(width);
    if (meeting.barrier.n_waiting + 1 < width) {
        wait_at(meeting.barrier);
        return false;
    }
    meeting.turn ^= 1;
    release(meeting.barrier);
    return true;
}

Offer *next_offers(int width)
{
    Meeting &meeting = own_meeting(width);
    return meeting.offers[meeting.turn];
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
