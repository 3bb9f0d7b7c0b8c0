/* A shard's exchanges (ps_exchange_op) on rows in RAM, for the back ends that run there. */
#ifndef PS_BACKENDS_EXCHANGE_H
#define PS_BACKENDS_EXCHANGE_H

#include "backends/backend.h"

/* Each row is given, then all are gathered, then each is taken. Threads may share out the rows. */
typedef struct {
    const ps_plan *plan;
    const ps_exchange_op *op;
    int32_t n_rows;
    float *memory; /* [1 + ranks, n_rows, ps_exchange_floats]: the rank's own, then everyone's */
} ps_exchange;

/* Of `memory`, for any exchange of any step. */
size_t ps_exchange_memory_floats(const ps_plan *plan, const ps_limits *limits);
/* Refuses a shard that isn't the one of the back end's collectives. */
ps_status ps_exchange_check_rank(const ps_backend *backend, const ps_plan *plan, ps_error *error);

/* For logits, both the input and the output are a row of the whole vocabulary. */
void ps_exchange_give(const ps_exchange *exchange, int32_t row, const float *input);
ps_status ps_exchange_gather(const ps_exchange *exchange, ps_collectives *collectives,
                             ps_error *error);
void ps_exchange_take(const ps_exchange *exchange, int32_t row, float *output);

#endif
