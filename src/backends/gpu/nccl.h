/* One rank's communicator of NCCL, or of RCCL, which has the same interface. The library is loaded
 * at run time, and only moves floats. Its calls are queued on the device, also into a graph.
 *
 * Its kernels wait for the other ranks without end. So a thread watches the ranks and the library,
 * and aborts the communicator when either fails, which ends those kernels. */
#ifndef PS_BACKENDS_GPU_NCCL_H
#define PS_BACKENDS_GPU_NCCL_H

#include "backends/collectives.h"
#include "backends/gpu/device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ps_nccl ps_nccl;

/* "NCCL" or "RCCL". */
const char *ps_nccl_name(const ps_gpu_device *device);

/* All ranks call it, each with a card of its own. If one of them lacks the library, all succeed
 * with NULL. Both arguments are borrowed. Close it whatever the result. */
ps_status ps_nccl_open(ps_gpu_device *device, ps_collectives *host, ps_nccl **opened,
                       ps_error *error);
/* The device must be idle, and the graphs with its calls destroyed, or the library waits for them.
 * It gives up on the library after some seconds. */
void ps_nccl_close(ps_nccl *nccl);

/* 22809 for 2.28.9. */
int ps_nccl_version(const ps_nccl *nccl);
/* Makes it the device's failure if the communicator was aborted. */
void ps_nccl_check(ps_nccl *nccl);

/* Rank r's piece of `count` floats, which are cut every `piece`. */
static inline size_t ps_gpu_piece_floats(size_t count, size_t piece, int32_t rank)
{
    return PS_MIN(piece, count - PS_MIN(count, piece * rank));
}

/* `all` gets [n_ranks, count]. */
void ps_nccl_gather(ps_nccl *nccl, const float *own, size_t count, float *all);
/* Sends each rank its piece of `own`. `all` gets [n_ranks, piece]: this rank's piece of each. */
void ps_nccl_deal(ps_nccl *nccl, const float *own, size_t count, size_t piece, float *all);

#ifdef __cplusplus
}
#endif

#endif
