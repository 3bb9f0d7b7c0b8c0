/* All that differs between CUDA, HIP and the host emulation, as kernels see it.
 *
 * A wave is the lanes that run together: 32 or 64. A team is 32 lanes of one wave that share a
 * matrix product. The two teams of a wave of 64 may differ in their operands, but must reach every
 * product together. Lane l of a team has the group l / 4 and the quarter l % 4, and holds:
 *   of A (16 x 16)  pairs at rows group, group + 8, group, group + 8
 *                   and columns 2 * quarter + 0, 0, 8, 8
 *   of B (16 x 8)   pairs at rows 2 * quarter + 0, 8 of column group
 *   of C (16 x 8)   columns 2 * quarter + 0, 1 of row group, then of row group + 8
 * A pair is two float16 values in a uint32_t, the first in the low half. */
#ifndef PS_BACKENDS_GPU_PORTABLE_CUH
#define PS_BACKENDS_GPU_PORTABLE_CUH

#include <math.h>

#include "backends/gpu/device.h"

#define DEVICE_FN __device__ __forceinline__

constexpr int TEAM = 32;
constexpr float HALF_MAX = 65504, LOG2_E = 1.44269504f;

template <class T>
using Same = T;

/* Each of these defines the same functions; cuda.cuh says what they do. */
#if defined(__HIP__)
#include "backends/gpu/kernels/hip.cuh"
#elif defined(__CUDACC__)
#include "backends/gpu/kernels/cuda.cuh"
#else
#include "backends/gpu/host/intrinsics.h"
#endif

/* Declares a variable in shared memory, in a way that lets the emulation count its bytes. */
#ifndef SHARED
#define SHARED(type, name) __shared__ Same<type> name
#endif

DEVICE_FN int team_index()
{
    return threadIdx.x / TEAM;
}

DEVICE_FN int team_lane()
{
    return threadIdx.x % TEAM;
}

/* Whether it holds for this team or for another of its wave, which must all ask. */
DEVICE_FN bool any_in_wave(bool of_team)
{
    return wave_size() == TEAM ? of_team : of_team | shuffle_xor((int)of_team, TEAM, 2 * TEAM);
}

/* A team that has run out of work, and goes on only for the sake of its wave, repeats the last. */
DEVICE_FN int repeat_last(int index, int last)
{
    return wave_size() == TEAM ? index : min(index, last);
}

/* Keeps RDNA's compiler from starting later loads before this point, which would spill. */
DEVICE_FN void spare_registers()
{
#ifdef __GFX11__
    __builtin_amdgcn_sched_barrier(0);
#endif
}

/* threadIdx.x, in a form that keeps RDNA's compiler from working out what follows from it ahead of
 * a loop, which would spill. */
DEVICE_FN unsigned thread_here()
{
    unsigned thread = threadIdx.x;
#ifdef __GFX11__
    asm volatile("" : "+v"(thread));
#endif
    return thread;
}

/* The value itself, for a whole team at once. NVIDIA's compiler must then work it out here and keep
 * it. Else it does so at each use, in each turn of a loop and even past await_earlier_kernels,
 * where each instruction delays the step by some 4 cycles. */
template <class Integer>
DEVICE_FN Integer settled(Integer value)
{
#ifdef __CUDA_ARCH__
    value = __shfl_sync(~0u, value, team_lane());
#endif
    return value;
}

DEVICE_FN char *settled_address(const void *address)
{
#ifdef __CUDA_ARCH__
    address = (const void *)settled((unsigned long long)address);
#endif
    return static_cast<char *>(const_cast<void *>(address));
}

/* Likewise for a value on which the team's lanes agree. The compiler then knows that they do, and
 * can keep it in a uniform register. */
template <class Integer>
DEVICE_FN Integer same_in_team(Integer value)
{
#ifdef __CUDA_ARCH__
    value = __shfl_sync(~0u, value, 0);
#endif
    return value;
}

DEVICE_FN int exponent_of(int power_of_two)
{
    return __ffs(power_of_two) - 1;
}

/* pair * scale + bias, for the pair (scale, bias). */
DEVICE_FN uint32_t scale_pair(uint32_t pair, uint32_t scale_and_bias)
{
    return fma_pairs(pair, first_twice(scale_and_bias), second_twice(scale_and_bias));
}

/* Values beyond float16's range become its largest. NaN stays NaN. */
DEVICE_FN uint32_t to_half_pair(float first, float second)
{
#if defined(__CUDA_ARCH__) && CUDART_VERSION >= 12010
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return round_pair(fabsf(first) > HALF_MAX ? copysignf(HALF_MAX, first) : first,
                      fabsf(second) > HALF_MAX ? copysignf(HALF_MAX, second) : second);
#endif
}

DEVICE_FN uint16_t to_half(float value)
{
    return (uint16_t)to_half_pair(value, 0);
}

struct Sum {
    template <class T>
    DEVICE_FN T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Max {
    template <class T>
    DEVICE_FN T operator()(T a, T b) const
    {
        return a < b ? b : a;
    }
};

/* Over each aligned run of `width` lanes. They all get the same bits. */
template <class T, class Combine>
DEVICE_FN T reduce_lanes(T value, int width, Combine combine)
{
#pragma unroll
    for (int distance = width / 2; distance > 0; distance /= 2)
        value = combine(value, shuffle_xor(value, distance, width < TEAM ? TEAM : width));
    return value;
}

struct SyncBlock {
    DEVICE_FN void operator()() const
    {
        __syncthreads();
    }
};

/* Over a block's first THREADS threads, whose barrier is `sync`. They all get the same bits. */
template <int THREADS, class T, class Combine, class Sync = SyncBlock>
DEVICE_FN T reduce_block(T value, Combine combine, Sync sync = {})
{
    SHARED(T[THREADS / TEAM], of_wave);
    value = reduce_lanes(value, wave_size(), combine);
    sync();
    if (threadIdx.x % wave_size() == 0)
        of_wave[threadIdx.x / wave_size()] = value;
    sync();
    value = of_wave[0];
#pragma unroll
    for (int wave = 1; wave < THREADS / wave_size(); wave++)
        value = combine(value, of_wave[wave]);
    return value;
}

struct Prefix {
    int before, total;
};

/* The sum of the earlier threads' values, and of all in a block of THREADS threads. */
template <int THREADS>
DEVICE_FN Prefix sum_prefixes(int value)
{
    SHARED(int[THREADS / TEAM], of_team);
    Prefix prefix = {0, 0};
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2) {
        const int other = shuffle_xor(value, distance, TEAM);
        prefix.before += team_lane() & distance ? other : 0;
        value += other;
    }
    __syncthreads();
    if (team_lane() == 0)
        of_team[team_index()] = value;
    __syncthreads();
#pragma unroll
    for (int team = 0; team < THREADS / TEAM; team++) {
        prefix.before += team < team_index() ? of_team[team] : 0;
        prefix.total += of_team[team];
    }
    return prefix;
}

/* The kernel may start before earlier ones have ended. Until await_earlier_kernels it may only
 * read weights, the step's description and what earlier steps wrote. At least one of its blocks
 * must make that call. */
template <class Args>
void launch(ps_gpu_device *device, void (*kernel)(Args), dim3 grid, int n_threads,
            size_t shared_bytes, Args args)
{
    if (device->census) {
        ps_gpu_list_launch(device->census);
        return;
    }
    const ps_gpu_shape shape = {{grid.x, grid.y, grid.z}, (uint32_t)n_threads, shared_bytes};
#if defined(__HIP__) || defined(__CUDACC__)
    ps_gpu_launch(device, (const void *)kernel, shape, &args);
#else
    emulator::launch(device, shape, emulator::Call{(const void *)kernel, [=] { kernel(args); }});
#endif
}

#endif
