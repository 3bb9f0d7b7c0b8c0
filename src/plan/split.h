/* A plan cut in two, for a model that is too large for its GPU.
 *
 * The CPU takes a model's first layers, or only their experts. Everything else stays on the GPU:
 * the embedding, the head and sampler or the pool, and the drafter. Each part is a plan of its own,
 * with only its own weights, so each back end holds the caches and states of just its ops. */
#ifndef PS_PLAN_SPLIT_H
#define PS_PLAN_SPLIT_H

#include "plan/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Of the target's layers, counted from the first. All zero leaves the whole model on the GPU. */
typedef struct {
    int32_t n_layers;        /* run on the CPU */
    int32_t n_expert_layers; /* run their experts there */
} ps_placement;

enum { PS_STRETCH_BUFFERS = 2 };

/* Consecutive ops of the host's part. */
typedef struct {
    int32_t first_op, end_op;
    int32_t next_device_op; /* the stretch runs just before it */
    /* What it needs of the device. The first is the residual, which is also all that it returns. */
    int32_t buffers[PS_STRETCH_BUFFERS], n_buffers;
} ps_stretch;

typedef struct {
    ps_placement placement; /* as carried out */
    ps_plan device, host;   /* they borrow the whole plan's vectors and tensors */
    ps_stretch *stretches;
    int32_t n_stretches;
} ps_split;

int32_t ps_plan_layers(const ps_plan *plan);

/* A layer that shares an indexer's choice goes where that indexer does, so the CPU may get more
 * layers than were asked for. `split` is NULL if it would get nothing. */
ps_status ps_split_create(const ps_plan *plan, ps_placement placement, ps_split **split,
                          ps_error *error);
void ps_split_destroy(ps_split *split);

#ifdef __cplusplus
}
#endif

#endif
