/* portable.cuh's functions for CUDA, from sm_80 on. */
#ifndef PS_BACKENDS_GPU_CUDA_CUH
#define PS_BACKENDS_GPU_CUDA_CUH

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#if __CUDA_ARCH__ >= 900
#define HAS_DEPENDENT_LAUNCH 1
#else
#define HAS_DEPENDENT_LAUNCH 0
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUP_PRODUCTS 1
#else
#define HAS_WARPGROUP_PRODUCTS 0
#endif

/* A kernel's block size, and how many blocks its registers must leave room for. */
#define KERNEL(n_threads, n_blocks) __global__ __launch_bounds__(n_threads, n_blocks)

__host__ DEVICE_FN constexpr bool is_amd()
{
    return false;
}

/* AMD's chips with waves of 32, whose products need more of their 256 registers. */
DEVICE_FN constexpr bool is_rdna()
{
    return false;
}

DEVICE_FN constexpr int wave_size()
{
    return 32;
}

/* The value of lane `own ^ distance`. `width`, TEAM or the wave size, is how many lanes call. */
template <class T>
DEVICE_FN T shuffle_xor(T value, int distance, int /* width */)
{
    return __shfl_xor_sync(~0u, value, distance);
}

/* Orders a team's accesses to shared memory. */
DEVICE_FN void sync_team()
{
    __syncwarp();
}

DEVICE_FN char *dynamic_shared()
{
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}

/* The address within shared memory, whose alignment can differ from the pointer's. */
DEVICE_FN uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* ---- Arithmetic ---- */

DEVICE_FN uint32_t round_pair(float first, float second)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE_FN float from_half(uint16_t bits)
{
    return __half2float(__ushort_as_half(bits));
}

DEVICE_FN __half2 as_halves(uint32_t pair)
{
    return reinterpret_cast<const __half2 &>(pair);
}

DEVICE_FN uint32_t as_pair(__half2 halves)
{
    return reinterpret_cast<const uint32_t &>(halves);
}

/* With one rounding. Subnormals are kept. */
DEVICE_FN uint32_t fma_pairs(uint32_t pair, uint32_t factors, uint32_t addends)
{
    return as_pair(__hfma2(as_halves(pair), as_halves(factors), as_halves(addends)));
}

/* Never fused with an addition. */
DEVICE_FN uint32_t multiply_pairs(uint32_t pair, uint32_t factors)
{
    return as_pair(__hmul2_rn(as_halves(pair), as_halves(factors)));
}

/* These two cost nothing as operands of the two above. */
DEVICE_FN uint32_t first_twice(uint32_t pair)
{
    return as_pair(__low2half2(as_halves(pair)));
}

DEVICE_FN uint32_t second_twice(uint32_t pair)
{
    return as_pair(__high2half2(as_halves(pair)));
}

/* Byte i is the one of the two words' eight that nibble i of `choices` names. */
DEVICE_FN uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices)
{
    return __byte_perm(low, high, choices);
}

/* The pair of 1024 plus each byte of a word's low (0) or high (1) half. */
DEVICE_FN uint32_t bytes_plus_1024(uint32_t word, int half)
{
    return permute_bytes(word, 0x64, half ? 0x4342 : 0x4140);
}

DEVICE_FN float fast_exp2(float power)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return power;
}

/* C += A . B, by every team of a wave. */
DEVICE_FN void multiply_tile(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Two steps of one sum. On some chips its bits are not those of two multiply_tile. */
DEVICE_FN void multiply_steps(float (&c)[4], const uint32_t (&first)[4],
                              const uint32_t (&second)[4], uint4 b)
{
    multiply_tile(c, first, b.x, b.y);
    multiply_tile(c, second, b.z, b.w);
}

/* multiply_tile, with its bits, for two Bs that are the same in every team of a wave. The eight
 * sums lie in an order of the chip's own until settle_octets. */
DEVICE_FN void multiply_octets(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                               const uint32_t (&b)[4])
{
    multiply_tile(first, a, b[0], b[1]);
    multiply_tile(second, a, b[2], b[3]);
}

DEVICE_FN void settle_octets(float (&)[4], float (&)[4])
{
}

/* ---- Memory ---- */

/* Four 8 x 8 matrices of float16 in shared memory; address(matrix, row) gives a row's 16 bytes.
 * A lane gets its quarter's pair of its group's row from each. */
template <class Address>
DEVICE_FN void load_matrices(uint32_t (&pairs)[4], Address address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(address(threadIdx.x % 32 / 8, threadIdx.x % 8)))
                 : "memory");
}

/* Likewise, but a lane gets its group's element of two rows: twice its quarter, and the next. */
template <class Address>
DEVICE_FN void load_matrices_transposed(uint32_t (&pairs)[4], Address address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(address(threadIdx.x % 32 / 8, threadIdx.x % 8)))
                 : "memory");
}

/* For data that a step reads once, so that it doesn't push activations out of the caches. */
template <class T>
DEVICE_FN T load_once(const T *global)
{
    return __ldcs(global);
}

/* A hint. The address and the size are multiples of 16. */
DEVICE_FN void prefetch(const void *global, uint32_t size)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(size));
#endif
}

/* Starts a copy of 16 bytes. A thread's copies form batches, which end in order. */
DEVICE_FN void copy_async(void *shared, const void *global)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

DEVICE_FN void end_copy_batch()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but this thread's last PENDING batches. */
template <int PENDING>
DEVICE_FN void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* ---- Dependent launch ---- */

/* The next kernel can start once every block of this one has made this call. */
DEVICE_FN void allow_next_kernel()
{
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE_FN void await_earlier_kernels()
{
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
