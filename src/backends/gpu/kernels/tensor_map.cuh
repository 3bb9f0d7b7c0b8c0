/* Hopper's copies of boxes out of arrays in global memory. A map, which the driver makes on the
 * host, describes the array and the box. What lies outside the array arrives as zeros. */
#ifndef PS_BACKENDS_GPU_TENSOR_MAP_CUH
#define PS_BACKENDS_GPU_TENSOR_MAP_CUH

#include <cudaTypedefs.h>

#include "backends/gpu/kernels/bulk.cuh"

/* Planes of rows, and a box within one plane. All bytes are multiples of 16. */
struct BoxedArray {
    const void *data;
    size_t row_bytes, n_rows; /* rows follow each other */
    size_t plane_bytes, n_planes;
    uint32_t box_bytes, box_rows; /* at most 2048 and 256 */
    bool is_swizzled;             /* box rows of 128 bytes arrive as warpgroup.cuh's B */
};

constexpr int MAP_ELEMENT_BYTES = 8;

/* A kernel takes the map within a __grid_constant__ argument. */
inline bool make_map(const BoxedArray &array, CUtensorMap *map)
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
    const cuuint64_t sizes[] = {array.row_bytes / MAP_ELEMENT_BYTES, array.n_rows, array.n_planes};
    const cuuint64_t strides[] = {array.row_bytes, PS_MAX(array.plane_bytes, array.row_bytes)};
    const cuuint32_t box[] = {array.box_bytes / MAP_ELEMENT_BYTES, array.box_rows, 1};
    const cuuint32_t steps[] = {1, 1, 1};
    return encode &&
           encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3, const_cast<void *>(array.data), sizes,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  array.is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

#if HAS_WARPGROUP_PRODUCTS

DEVICE_FN void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* `shared` is a multiple of 128, or of 1024 when swizzled. The gate counts the whole box's bytes.
 */
DEVICE_FN void copy_box(void *shared, const CUtensorMap &map, uint32_t byte, int row, int plane,
                        Gate *gate)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(byte / MAP_ELEMENT_BYTES), "r"(row), "r"(plane),
                 "r"(shared_address(gate))
                 : "memory");
}

#endif

#endif
