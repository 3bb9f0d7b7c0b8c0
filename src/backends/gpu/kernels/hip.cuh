/* portable.cuh's functions for HIP. */
#ifndef PS_BACKENDS_GPU_HIP_CUH
#define PS_BACKENDS_GPU_HIP_CUH

#include <hip/hip_version.h>

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__)
#define HIP_WAVE_SIZE 32
#else
#define HIP_WAVE_SIZE 64
#endif

/* HIP's headers before version 7 read this macro, which current compilers don't define. */
#if HIP_VERSION_MAJOR < 7 && !defined(__AMDGCN_WAVEFRONT_SIZE)
#define __AMDGCN_WAVEFRONT_SIZE HIP_WAVE_SIZE
#endif

#include <hip/hip_runtime.h>

#include "backends/gpu/kernels/amd_lanes.cuh"

/* gfx90a has CDNA3's instruction, but it flushes the subnormals that FP8 keys become. */
DEVICE_FN constexpr MatrixUnit matrix_unit()
{
#if defined(__gfx950__)
    return MatrixUnit::CDNA4;
#elif defined(__gfx942__)
    return MatrixUnit::CDNA3;
#elif defined(__GFX11__)
    return MatrixUnit::RDNA3;
#else
    return MatrixUnit::OTHER;
#endif
}

#define threadIdx (dim3(thread_in_lane(matrix_unit(), __builtin_amdgcn_workitem_id_x()), 0, 0))

#include "backends/gpu/kernels/plain.cuh"

#define KERNEL(n_threads, n_blocks) __global__ __launch_bounds__(n_threads)

/* HIP 5's barriers call a function that current device libraries lack. */
#define __syncthreads()                                                                            \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"), __builtin_amdgcn_s_barrier(),          \
     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"))
#define __threadfence() __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent")

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using HalfPair = Vector<_Float16, 2>;

__host__ DEVICE_FN constexpr bool is_amd()
{
    return true;
}

DEVICE_FN constexpr bool is_rdna()
{
    return HIP_WAVE_SIZE == 32;
}

DEVICE_FN constexpr int wave_size()
{
    return HIP_WAVE_SIZE;
}

DEVICE_FN unsigned hardware_lane()
{
    return __builtin_amdgcn_workitem_id_x() % HIP_WAVE_SIZE;
}

template <class T>
DEVICE_FN T shuffle_xor(T value, int distance, int /* width */)
{
    return __shfl_xor(value, lane_of_thread(matrix_unit(), distance), HIP_WAVE_SIZE);
}

DEVICE_FN void sync_team()
{
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

DEVICE_FN char *dynamic_shared()
{
    extern __shared__ __attribute__((aligned(16))) char bytes[];
    return bytes;
}

DEVICE_FN uint32_t round_pair(float first, float second)
{
    return __builtin_bit_cast(uint32_t, HalfPair{(_Float16)first, (_Float16)second});
}

DEVICE_FN float from_half(uint16_t bits)
{
    return (float)__builtin_bit_cast(_Float16, bits);
}

DEVICE_FN uint32_t fma_pairs(uint32_t pair, uint32_t factors, uint32_t addends)
{
    const HalfPair result = __builtin_elementwise_fma(__builtin_bit_cast(HalfPair, pair),
                                                      __builtin_bit_cast(HalfPair, factors),
                                                      __builtin_bit_cast(HalfPair, addends));
    return __builtin_bit_cast(uint32_t, result);
}

DEVICE_FN uint32_t multiply_pairs(uint32_t pair, uint32_t factors)
{
    const HalfPair result =
        __builtin_bit_cast(HalfPair, pair) * __builtin_bit_cast(HalfPair, factors);
    return __builtin_bit_cast(uint32_t, result);
}

/* ---- What amd.cuh builds on. An instruction that the chip lacks is never reached. ---- */

/* Without a matrix unit, each element of C takes its row of A and its column of B by shuffles. */
__device__ __noinline__ inline float4 multiply_by_shuffles(float4 c, uint4 a, uint2 b)
{
    const int row_lane = threadIdx.x % TEAM / 4 * 4, column_lane = threadIdx.x % 4 * 8;
    const auto add = [](float sum, uint32_t x, uint32_t y) {
        return fmaf(from_half(x >> 16), from_half(y >> 16), fmaf(from_half(x), from_half(y), sum));
    };
    for (int i = 0; i < 8; i++) {
        const uint32_t upper = __shfl(i < 4 ? a.x : a.z, row_lane + i % 4, TEAM);
        const uint32_t lower = __shfl(i < 4 ? a.y : a.w, row_lane + i % 4, TEAM);
        const uint32_t left = __shfl(i < 4 ? b.x : b.y, column_lane + i % 4, TEAM);
        const uint32_t right = __shfl(i < 4 ? b.x : b.y, column_lane + 4 + i % 4, TEAM);
        c = make_float4(add(c.x, upper, left), add(c.y, upper, right), add(c.z, lower, left),
                        add(c.w, lower, right));
    }
    return c;
}

DEVICE_FN void multiply_plainly(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    const float4 result =
        multiply_by_shuffles(make_float4(c[0], c[1], c[2], c[3]),
                             make_uint4(a[0], a[1], a[2], a[3]), make_uint2(b0, b1));
    c[0] = result.x;
    c[1] = result.y;
    c[2] = result.z;
    c[3] = result.w;
}

template <class T, class Word, int N>
DEVICE_FN auto as_vector(const Word (&words)[N])
{
    Vector<Word, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++)
        vector[i] = words[i];
    return __builtin_bit_cast(Vector<T, N * sizeof(Word) / sizeof(T)>, vector);
}

template <int N, class Results>
DEVICE_FN void set_sums(float (&c)[N], Results results)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        c[i] = results[i];
}

template <int N>
DEVICE_FN void mfma(float (&c)[4], const uint32_t (&a)[N], const uint32_t (&b)[N])
{
#if defined(__gfx942__) || defined(__gfx950__)
    if constexpr (N == 2)
        set_sums(c, __builtin_amdgcn_mfma_f32_16x16x16f16(as_vector<_Float16>(a),
                                                          as_vector<_Float16>(b),
                                                          as_vector<float>(c), 0, 0, 0));
#endif
#ifdef __gfx950__
    if constexpr (N == 4)
        set_sums(c, __builtin_amdgcn_mfma_f32_16x16x32_f16(as_vector<_Float16>(a),
                                                           as_vector<_Float16>(b),
                                                           as_vector<float>(c), 0, 0, 0));
#endif
}

DEVICE_FN void wmma(float (&c)[8], const uint32_t (&a)[8], const uint32_t (&b)[8])
{
#ifdef __GFX11__
    set_sums(c, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(
                    as_vector<_Float16>(a), as_vector<_Float16>(b), as_vector<float>(c)));
#endif
}

/* Each word becomes that of the hardware lane `own ^ DISTANCE`. */
template <int DISTANCE, int N>
DEVICE_FN void swap_lanes(uint32_t (&words)[N])
{
#ifdef __GFX11__
    static_assert(DISTANCE == 8 || DISTANCE == 16, "within a row of 16 lanes, or between two");
    constexpr int ROTATE_ROW_BY_8 = 0x128, ALL = 0xf;
#pragma unroll
    for (uint32_t &word : words)
        word = DISTANCE == 8
                   ? __builtin_amdgcn_update_dpp(0u, word, ROTATE_ROW_BY_8, ALL, ALL, true)
                   : __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, true);
#endif
}

#include "backends/gpu/kernels/amd.cuh"

using amd::multiply_octets;
using amd::multiply_steps;
using amd::multiply_tile;
using amd::settle_octets;

DEVICE_FN void copy_async(void *shared, const void *global)
{
    *static_cast<uint4 *>(shared) = *static_cast<const uint4 *>(global);
}

DEVICE_FN void end_copy_batch()
{
}

template <int PENDING>
DEVICE_FN void await_copies()
{
}

#endif
