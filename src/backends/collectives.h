/* How the ranks of a sharded plan reach each other. It only moves bytes: each rank does the sums.
 */
#ifndef PS_BACKENDS_COLLECTIVES_H
#define PS_BACKENDS_COLLECTIVES_H

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ps_collectives ps_collectives;

/* The first member of each transport's own struct. One thread at a time may use it. */
struct ps_collectives {
    int32_t rank, n_ranks;
    /* Every rank calls it with the same `bytes`, above 0. `all` gets [n_ranks, bytes] in rank
     * order. Both are in RAM, and don't overlap. If a rank is lost, it fails in bounded time. */
    ps_status (*all_gather)(ps_collectives *collectives, const void *own, size_t bytes, void *all,
                            ps_error *error);
    /* May be NULL. Fails once a rank is lost, and doesn't wait: for polling beside another wait. */
    ps_status (*check)(ps_collectives *collectives, ps_error *error);
};

#ifdef __cplusplus
}
#endif

#endif
