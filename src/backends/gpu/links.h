/* How a shard's GPU reaches the other ranks' GPUs: by NCCL or RCCL, or else through the host's
 * collectives. All ranks make the same calls in the same order. A failure is the device's. */
#ifndef PS_BACKENDS_GPU_LINKS_H
#define PS_BACKENDS_GPU_LINKS_H

#include "backends/gpu/nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* All zero is a plan without ranks, which can still be checked and closed. */
typedef struct {
    /* Set before opening, and borrowed */
    ps_gpu_device *device;
    ps_collectives *host;
    size_t most_floats; /* that a rank gives at once; a multiple of 4 */
    float *scratch;     /* on the device, [1 + n_ranks, most_floats] */

    ps_nccl *nccl;
    float *staging; /* without it: pinned, and like the scratch */
    char description[96];
} ps_gpu_links;

/* All ranks call it. `card` tells this GPU from the others in its machine. Close the links whatever
 * the result. */
ps_status ps_gpu_links_open(ps_gpu_links *links, const char *card, ps_error *error);
/* As ps_nccl_close. */
void ps_gpu_links_close(ps_gpu_links *links);
/* Makes a lost rank the device's failure. Call it before trusting a result. */
void ps_gpu_links_check(ps_gpu_links *links);

/* Then each move waits for the device, and can't be part of a graph. */
static inline bool ps_gpu_links_use_host(const ps_gpu_links *links)
{
    return links->staging != NULL;
}

/* The two parts of the scratch: one for the caller to fill, and the one that moves write to. */
static inline float *ps_gpu_links_own(const ps_gpu_links *links)
{
    return links->scratch;
}

static inline float *ps_gpu_links_all(const ps_gpu_links *links)
{
    return links->scratch + links->most_floats;
}

/* As ps_nccl_gather and ps_nccl_deal, into ps_gpu_links_all. No piece is empty. */
void ps_gpu_links_gather(ps_gpu_links *links, const float *own, size_t count);
void ps_gpu_links_deal(ps_gpu_links *links, const float *own, size_t count, size_t piece);

#ifdef __cplusplus
}
#endif

#endif
