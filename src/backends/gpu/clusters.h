/* Launches whose blocks share memory in clusters, which of all the targets only Hopper has. */
#ifndef PS_BACKENDS_GPU_CLUSTERS_H
#define PS_BACKENDS_GPU_CLUSTERS_H

#include "backends/gpu/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As ps_gpu_launch. A cluster is `cluster_blocks` along the grid's x, and 1 is none. */
void ps_gpu_launch_clusters(ps_gpu_device *device, const void *kernel, ps_gpu_shape shape,
                            uint32_t cluster_blocks, void *argument);

#ifdef __cplusplus
}
#endif

#endif
