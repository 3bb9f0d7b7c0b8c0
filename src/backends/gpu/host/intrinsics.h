/* portable.cuh's functions, and the part of CUDA's language that kernels use, for the host. */
#ifndef PS_BACKENDS_GPU_HOST_INTRINSICS_H
#define PS_BACKENDS_GPU_HOST_INTRINSICS_H

#include <algorithm>

#include "backends/gpu/host/emulator.h"
#include "base/half.h"

#define __host__
#define __device__
#define __forceinline__ inline
#define KERNEL(n_threads, n_blocks)
#define SHARED(type, name)                                                                         \
    static Same<type> name;                                                                        \
    emulator::claim_shared(&(name), sizeof(name))

#include "backends/gpu/kernels/plain.cuh"

using emulator::dynamic_shared;
using emulator::end_copy_batch;
using emulator::wave_size;
using std::max;
using std::min;

/* Aligned as on a GPU, so that the sanitizer sees a load that would fault there. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

#define make_uint4(...) (uint4{__VA_ARGS__})
#define make_float2(...) (float2{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})
#define __syncthreads emulator::sync_block
#define __threadfence() ((void)0)
#define __ffs __builtin_ffs
#define __float_as_uint ps_float_bits
#define __uint_as_float ps_bits_float
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))
#define sincospif(half_turns, sine, cosine) sincosf((float)M_PI *(half_turns), sine, cosine)

template <class T>
T atomicAdd(T *address, T value)
{
    *address += value;
    return *address - value;
}

template <class T>
void atomicMax(T *address, T value)
{
    *address = max(*address, value);
}

inline bool is_rdna()
{
    return emulator::chip().unit == MatrixUnit::RDNA3;
}

inline bool is_amd()
{
    return emulator::chip().unit != MatrixUnit::OTHER;
}

template <class T>
T shuffle_xor(T value, int distance, int width)
{
    const unsigned apart = lane_of_thread(emulator::chip().unit, distance);
    emulator::read_lane(value, emulator::hardware_lane() ^ apart, width);
    return value;
}

inline void sync_team()
{
    emulator::meet(TEAM);
}

inline uint32_t round_pair(float first, float second)
{
    return ps_float_to_f16(first) | (uint32_t)ps_float_to_f16(second) << 16;
}

inline float from_half(uint16_t bits)
{
    return ps_f16_to_float(bits);
}

uint32_t fma_pairs(uint32_t pair, uint32_t factors, uint32_t addends);
uint32_t multiply_pairs(uint32_t pair, uint32_t factors);
void multiply_tile(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void multiply_steps(float (&c)[4], const uint32_t (&first)[4], const uint32_t (&second)[4],
                    uint4 b);
void multiply_octets(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                     const uint32_t (&b)[4]);
void settle_octets(float (&first)[4], float (&second)[4]);

inline void copy_async(void *shared, const void *global)
{
    emulator::copy_async(&static_cast<uint4 *>(shared)->x, &static_cast<const uint4 *>(global)->x);
}

template <int PENDING>
void await_copies()
{
    emulator::await_copies(PENDING);
}

#endif
