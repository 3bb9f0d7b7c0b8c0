/* A shard's exchanges (ps_exchange_op): the links move the floats, and kernels do the sums. */
#ifndef PS_BACKENDS_GPU_EXCHANGE_H
#define PS_BACKENDS_GPU_EXCHANGE_H

#include "backends/gpu/kernels.h"
#include "backends/gpu/links.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Up to so many floats, each rank gathers all ranks' inputs to a sum. Above, it gets and adds up
 * one piece of them, and the ranks gather those sums. That takes a second move, but a rank then
 * receives less than twice its own input, however many there are. The bits are the same. */
enum { PS_GPU_MOST_GATHERED_FLOATS = 1 << 18 };

/* The links' `most_floats` for a shard. */
size_t ps_gpu_exchange_scratch(const ps_plan *shard, const ps_limits *limits);

typedef struct {
    ps_exchange_op op;
    const float *norm_weight;
    int32_t vocab_size, n_rows;
    ps_gpu_buffer input, output; /* float32; for PS_EXCHANGE_LOGITS both are the logits */
} ps_gpu_exchange_args;

void ps_gpu_exchange(ps_gpu_links *links, const ps_gpu_exchange_args *args);

#ifdef __cplusplus
}
#endif

#endif
