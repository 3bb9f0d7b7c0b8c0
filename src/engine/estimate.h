/* What a plan takes of a device's memory, beside what is free. */
#ifndef PS_ENGINE_ESTIMATE_H
#define PS_ENGINE_ESTIMATE_H

#include "backends/backend.h"

/* A device and the ops that it is to run. */
typedef struct {
    const ps_backend *backend;
    const ps_plan *plan; /* NULL: nothing */
    size_t free_bytes;
} ps_device_share;

/* Where a model is to run. The host is the CPU beside a GPU that can't hold it all. */
typedef struct {
    const ps_settings *settings;
    const ps_plan *plan; /* the whole, or a rank's shard of it */
    int32_t max_drafts;
    ps_device_share device, host;
} ps_housing;

/* In bytes. */
typedef struct {
    size_t weights, cache; /* the cache includes states and dequantised copies */
    size_t activations;    /* times the settings' factor */
    size_t peak;           /* what a run should reach: the sum without either factor */
    size_t needed;         /* the sum of the first three */
    size_t total;          /* the same with headroom */
    size_t free;
} ps_estimate;

typedef enum {
    PS_GROUP_KV,
    PS_GROUP_WINDOWS, /* the pool of window pages */
    PS_GROUP_LATENTS,
    PS_GROUP_INDEX_KEYS,
    PS_GROUP_STATES,
    PS_GROUP_COPIES,
    PS_CACHE_GROUPS,
} ps_cache_group;

/* All zero for a share without a plan. */
ps_estimate ps_estimate_share(const ps_settings *settings, const ps_device_share *share,
                              const ps_limits *limits);
/* The parts of that estimate's cache. */
ps_status ps_estimate_groups(const ps_device_share *share, const ps_limits *limits,
                             size_t bytes[PS_CACHE_GROUPS], ps_error *error);

#endif
