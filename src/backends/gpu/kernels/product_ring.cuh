/* The product for a single generated row that only Hopper has. */
#ifndef PS_BACKENDS_GPU_PRODUCT_RING_CUH
#define PS_BACKENDS_GPU_PRODUCT_RING_CUH

#include "backends/gpu/kernels/product.cuh"

/* Hopper's kernel in the narrow one's place. False if it doesn't suit the device or the product. */
bool launch_ring_product(ps_gpu_device *device, const ps_gpu_product_args &args);

#endif
