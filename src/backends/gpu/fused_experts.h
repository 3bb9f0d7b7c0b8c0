/* The router and the experts of a few generated rows, as three launches that run side by side and
 * pass their results on through a mailbox (kernels/experts_mail.cuh). */
#ifndef PS_BACKENDS_GPU_FUSED_EXPERTS_H
#define PS_BACKENDS_GPU_FUSED_EXPERTS_H

#include "backends/gpu/products.h"

#ifdef __cplusplus
extern "C" {
#endif

/* They read an expert again for each row that takes it. */
enum { PS_GPU_FUSED_EXPERT_ROWS = 4 };

/* Each op has its own, for that many rows. The pitches are those of the op's buffers. */
typedef struct {
    float *logits;    /* [rows, experts] */
    uint16_t *normed; /* [rows, width] */
    uint16_t *hidden; /* [rows, picks, an expert's width] */
} ps_gpu_mailbox;

bool ps_gpu_can_fuse_experts(const ps_gpu_device *device, const ps_gpu_experts_args *args);
/* In the place of the router's ps_gpu_product, with its bits. */
void ps_gpu_route(ps_gpu_device *device, const ps_gpu_product_args *router,
                  const ps_gpu_experts_args *args, ps_gpu_mailbox mailbox);
/* Then in the place of ps_gpu_experts, with its bits. */
void ps_gpu_fused_experts(ps_gpu_device *device, const ps_gpu_experts_args *args,
                          ps_gpu_mailbox mailbox, bool follows_router);

#ifdef __cplusplus
}
#endif

#endif
