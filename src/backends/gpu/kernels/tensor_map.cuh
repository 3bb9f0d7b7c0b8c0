/* Hopper's copies of boxes to and from arrays in global memory. A map, which the driver makes on
 * the host, describes the array and the box. What lies outside the array is read as zeros, and not
 * written. */
#ifndef PS_BACKENDS_GPU_TENSOR_MAP_CUH
#define PS_BACKENDS_GPU_TENSOR_MAP_CUH

#include <cudaTypedefs.h>

#include "backends/gpu/kernels/bulk.cuh"

/* Planes of rows, and a box in one plane. Strides and a box's rows are multiples of 16 bytes. */
struct MapLayout {
    const void *data;
    uint32_t element_bytes; /* 2 or 4 for floats, 8 for anything */
    cuuint64_t sizes[3];    /* a row's elements, a plane's rows, and the planes */
    cuuint64_t strides[2];  /* of rows and of planes, in bytes */
    uint32_t box[2];        /* its elements in a row, and its rows: up to 256 each */
    bool is_swizzled;       /* in shared memory; only for rows of 16, 32, 64 or 128 bytes */
};

/* Where a swizzled box has a row's byte. Rows of 128 bytes lie as warpgroup.cuh's B. */
DEVICE_FN int swizzle(int row, int byte, int row_bytes)
{
    const int plain = row * row_bytes + byte;
    return plain ^ (plain >> 3 & (row_bytes - 16));
}

/* A kernel takes the map within a __grid_constant__ argument. */
inline bool encode_map(const MapLayout &array, CUtensorMap *map)
{
    static const auto encode = [] {
        void *function = nullptr; /* from the runtime, so that the driver isn't linked */
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    const CUtensorMapDataType type = array.element_bytes == 2   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                     : array.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                                : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    const uint32_t span = array.is_swizzled ? array.box[0] * array.element_bytes : 0;
    const CUtensorMapSwizzle mode = span == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                    : span == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : span == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
    const cuuint32_t box[] = {array.box[0], array.box[1], 1}, steps[] = {1, 1, 1};
    return encode &&
           encode(map, type, 3, const_cast<void *>(array.data), array.sizes, array.strides, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, mode, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* The same for a source whose type doesn't matter. All bytes are multiples of 16. */
struct BoxedArray {
    const void *data;
    size_t row_bytes, n_rows; /* rows follow each other */
    size_t plane_bytes, n_planes;
    uint32_t box_bytes, box_rows; /* at most 2048 and 256 */
    bool is_swizzled;             /* box rows of 128 bytes arrive as warpgroup.cuh's B */
};

constexpr int MAP_ELEMENT_BYTES = 8;

inline bool make_map(const BoxedArray &array, CUtensorMap *map)
{
    return encode_map({array.data,
                       MAP_ELEMENT_BYTES,
                       {array.row_bytes / MAP_ELEMENT_BYTES, array.n_rows, array.n_planes},
                       {array.row_bytes, PS_MAX(array.plane_bytes, array.row_bytes)},
                       {array.box_bytes / MAP_ELEMENT_BYTES, array.box_rows},
                       array.is_swizzled},
                      map);
}

#if HAS_WARPGROUP_PRODUCTS

DEVICE_FN void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* `shared` is a multiple of 128, or of 1024 when swizzled. The gate counts all the box's bytes. */
DEVICE_FN void copy_box(void *shared, const CUtensorMap &map, uint32_t byte, int row, int plane,
                        Gate *gate)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(byte / MAP_ELEMENT_BYTES), "r"(row), "r"(plane),
                 "r"(shared_address(gate))
                 : "memory");
}

/* Likewise from the first plane, for data that a step reads once. */
DEVICE_FN void copy_box_once(void *shared, const CUtensorMap &map, uint32_t byte, int row,
                             Gate *gate)
{
    const uint64_t policy = evict_first_policy();
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, 0}], [%4], %5;" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(byte / MAP_ELEMENT_BYTES), "r"(row), "r"(shared_address(gate)),
                 "l"(policy)
                 : "memory");
}

/* Of a box's first element. */
struct BoxPlace {
    int column, row, plane;
};

DEVICE_FN void prefetch_box(const CUtensorMap &map, BoxPlace at)
{
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(at.column), "r"(at.row), "r"(at.plane));
}

/* Stores may write up to the next multiple of 16 bytes past the end of a row. */
DEVICE_FN void store_box(const CUtensorMap &map, BoxPlace at, const void *shared)
{
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.column), "r"(at.row), "r"(at.plane), "r"(shared_address(shared))
        : "memory");
}

DEVICE_FN void add_box(const CUtensorMap &map, BoxPlace at, const void *shared)
{
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group "
                 "[%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(at.column), "r"(at.row), "r"(at.plane), "r"(shared_address(shared))
                 : "memory");
}

DEVICE_FN void end_store_batch()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Waits until all but this thread's last PENDING batches are done with shared memory. */
template <int PENDING>
DEVICE_FN void await_stores_read()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

#endif

#endif
