/* The way into batch.cuh's product. */
#ifndef PS_BACKENDS_GPU_PRODUCT_BATCH_CUH
#define PS_BACKENDS_GPU_PRODUCT_BATCH_CUH

#include "backends/gpu/products.h"

/* As launch_wide_product. False if the product or the device is not for this kernel. */
bool launch_batch_product(ps_gpu_device *device, const ps_gpu_product_args &args);

#endif
