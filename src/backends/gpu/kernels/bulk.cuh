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

/* Arrives once this thread's copy_async calls so far have ended. */
DEVICE_FN void arrive_after_copies(Gate *gate)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(gate))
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

/* ---- Copies. One thread starts each. Addresses and sizes are multiples of 16. ---- */

DEVICE_FN void copy_bulk(void *shared, const void *global, uint32_t n_bytes, Gate *gate)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                 "l"(global), "r"(n_bytes), "r"(shared_address(gate))
                 : "memory");
}

/* For data that a step reads once, like load_once. */
DEVICE_FN void copy_bulk_once(void *shared, const void *global, uint32_t n_bytes, Gate *gate)
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(n_bytes), "r"(shared_address(gate)), "l"(policy)
                 : "memory");
}

/* Between plain accesses to shared memory and the barrier before copies or products that use it. */
DEVICE_FN void publish_to_copies()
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

DEVICE_FN int rank_in_cluster()
{
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE_FN void sync_cluster()
{
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* At the gate that lies at the same place in the block of that rank. */
DEVICE_FN void arrive_in_block(Gate *gate, int rank)
{
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(gate)),
                 "r"(rank)
                 : "memory");
}

#endif

#endif
