/* portable.cuh's functions for a target that has no instruction for them: HIP and the host. */
#ifndef PS_BACKENDS_GPU_PLAIN_CUH
#define PS_BACKENDS_GPU_PLAIN_CUH

#define HAS_DEPENDENT_LAUNCH 0
#define HAS_WARPGROUP_PRODUCTS 0

DEVICE_FN uint32_t shared_address(const void *pointer)
{
    return (uint32_t)(uintptr_t)pointer;
}

template <class Address>
DEVICE_FN void load_matrices(uint32_t (&pairs)[4], Address address)
{
    const int lane = threadIdx.x % TEAM;
#pragma unroll
    for (int matrix = 0; matrix < 4; matrix++)
        pairs[matrix] = reinterpret_cast<const uint32_t *>(address(matrix, lane / 4))[lane % 4];
}

template <class Address>
DEVICE_FN void load_matrices_transposed(uint32_t (&pairs)[4], Address address)
{
    const int lane = threadIdx.x % TEAM;
    const auto element = [&](int matrix, int row) -> uint32_t {
        return reinterpret_cast<const uint16_t *>(address(matrix, row))[lane / 4];
    };
#pragma unroll
    for (int matrix = 0; matrix < 4; matrix++)
        pairs[matrix] = element(matrix, lane % 4 * 2) | element(matrix, lane % 4 * 2 + 1) << 16;
}

template <class T>
DEVICE_FN T load_once(const T *global)
{
    return *global;
}

DEVICE_FN uint32_t first_twice(uint32_t pair)
{
    return (pair & 0xffff) * 0x00010001;
}

DEVICE_FN uint32_t second_twice(uint32_t pair)
{
    return (pair >> 16) * 0x00010001;
}

DEVICE_FN uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices)
{
    const uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t chosen = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        chosen |= (uint32_t)(bytes >> (choices >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return chosen;
}

DEVICE_FN uint32_t bytes_plus_1024(uint32_t word, int half)
{
    const uint32_t bytes = word >> half * 16;
    return (bytes & 0xff) | (bytes & 0xff00) << 8 | 0x64006400;
}

DEVICE_FN float fast_exp2(float power)
{
    return exp2f(power);
}

DEVICE_FN void prefetch(const void *, uint32_t)
{
}

DEVICE_FN void allow_next_kernel()
{
}

DEVICE_FN void await_earlier_kernels()
{
}

#endif
