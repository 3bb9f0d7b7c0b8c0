/* Hopper's copy engine, and what kernels whose teams have different jobs need around it: gates in
 * shared memory (mbarriers), barriers for some of a block's teams, and clusters of blocks. */
#ifndef PS_BACKENDS_GPU_BULK_CUH
#define PS_BACKENDS_GPU_BULK_CUH

#include "backends/gpu/kernels/portable.cuh"

/* It opens when the arrivals that it was made for, and all bytes announced to it, have come. It
 * then closes again for its next round. */
struct alignas(8) Gate {
    uint64_t state;
};

#if HAS_WARPGROUP_PRODUCTS

/* ---- Gates ---- */

DEVICE_FN void make_gate(Gate *gate, int n_arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(gate)),
                 "r"(n_arrivals)
                 : "memory");
}

/* Between making gates and the block's or cluster's barrier, after which they can be used. */
DEVICE_FN void publish_gates()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE_FN void arrive(Gate *gate)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(gate)) : "memory");
}

/* Arrives, and announces the bytes of this round's copies. */
DEVICE_FN void arrive_expecting(Gate *gate, uint32_t n_bytes)
{
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(gate)),
        "r"(n_bytes)
        : "memory");
}

/* Whether the round of this parity is over, after a short wait. Rounds count from 0, and for a
 * new gate round -1 is over. */
DEVICE_FN bool has_opened(Gate *gate, uint32_t parity)
{
    uint32_t is_open;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_open)
                 : "r"(shared_address(gate)), "r"(parity)
                 : "memory");
    return is_open;
}

DEVICE_FN void await_gate(Gate *gate, uint32_t parity)
{
    while (!has_opened(gate, parity)) {
    }
}

/* A thread's place in a ring of stages, and the parity of the round that their gates are in. */
struct RingTurn {
    int stage = 0;
    uint32_t parity = 0;

    DEVICE_FN void advance(int n_stages)
    {
        if (++stage == n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

/* ---- Copies. One thread starts each. Addresses and sizes are multiples of 16. ---- */

/* In one lane of a team whose lanes all ask, and always the same. Unlike a test of the lane's
 * number, it tells the compiler that a copy's operands are uniform. */
DEVICE_FN bool is_elected()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

DEVICE_FN void copy_bulk(void *shared, const void *global, uint32_t n_bytes, Gate *gate)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                 "l"(global), "r"(n_bytes), "r"(shared_address(gate))
                 : "memory");
}

/* For data that a step reads once, like load_once. */
DEVICE_FN uint64_t evict_first_policy()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE_FN void copy_bulk_once(void *shared, const void *global, uint32_t n_bytes, Gate *gate)
{
    const uint64_t policy = evict_first_policy();
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(n_bytes), "r"(shared_address(gate)), "l"(policy)
                 : "memory");
}

/* Between plain accesses to shared memory and the barrier before copies or products that use it. */
DEVICE_FN void publish_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* ---- Teams with different jobs ---- */

/* A barrier for n_threads, in whole teams. `name` is 1 to 15: __syncthreads has 0. */
DEVICE_FN void sync_some(int name, int n_threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

/* Counts towards that barrier without waiting. */
DEVICE_FN void pass_some(int name, int n_threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

/* All four teams of a warpgroup call one of these, each kind in its own branch of one `if`. COUNT
 * is a multiple of 8, and the block's total can't pass what it was launched with. */
template <int COUNT>
DEVICE_FN void shrink_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE_FN void grow_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* ---- Clusters ---- */

/* The two halves of a cluster's barrier, which orders nothing but publish_gates. */
DEVICE_FN void pass_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE_FN void await_cluster()
{
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

/* Into the same place, and counted by the same gate, of the block of that rank. */
DEVICE_FN void send_to_block(float4 *place, const float (&values)[4], Gate *gate, int rank)
{
    asm volatile("{ .reg .b32 place, gate; mapa.shared::cluster.u32 place, %0, %2;"
                 "mapa.shared::cluster.u32 gate, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[place], {%3,%4,%5,%6}, [gate]; }" ::"r"(shared_address(place)),
                 "r"(shared_address(gate)), "r"(rank), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3])
                 : "memory");
}

#endif

#endif
