/* What loading a model would take and give, from its plan alone. */
#ifndef PS_ENGINE_INSPECTION_H
#define PS_ENGINE_INSPECTION_H

#include "engine/estimate.h"

typedef struct {
    char device[sizeof((ps_backend *)0)->description];
    ps_estimate estimate;
    size_t groups[PS_CACHE_GROUPS];
    double bandwidth; /* bytes/s, as measured */
} ps_inspected_share;

typedef struct {
    ps_limits limits;
    ps_placement placement;
    int32_t n_ranks; /* the share is the largest one's, with a GPU or an equal part of this CPU */
    int32_t n_shares;
    ps_inspected_share shares[2]; /* the device's, then the CPU's if a GPU leaves it some ops */
    int32_t model_context;
    int32_t largest_context, n_contexts; /* so many of it fit with headroom */
    /* What bandwidth allows one sequence, in an empty and in a full context. */
    double tokens_per_second, tokens_per_second_when_full;
    bool generates; /* or else the speeds mean nothing */
} ps_inspection;

/* The sizes are those of `run` or, when the settings give a `parallel`, those of `serve`. A context
 * that the settings give is for each of those sequences, and may be beyond the model's limit. */
ps_status ps_inspect(const ps_settings *settings, ps_inspection *inspection, ps_error *error);

#endif
