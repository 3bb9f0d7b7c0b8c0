/* Running a plan that pools: an input is a request whose one event has a vector or a score. */
#ifndef PS_ENGINE_POOLED_H
#define PS_ENGINE_POOLED_H

#include "base/error.h"

/* The last step's outputs. All NULL for a model that generates. */
typedef struct {
    float *rows;    /* [limits.max_outputs, the readout's width] */
    float *results; /* [limits.max_outputs, the readout's size] */
    float *scratch;
} ps_pooled;

/* Says what the model does instead, if it has another use. */
ps_status ps_engine_check_use(const ps_engine *engine, ps_use use, ps_error *error);

/* Once the engine has its limits. False without memory. */
bool ps_pooled_allocate(ps_engine *engine);
void ps_pooled_free(ps_pooled *pooled);

/* Checks its length and its ids, on any thread. */
ps_status ps_pooled_check(const ps_engine *engine, const ps_input *input, ps_error *error);
/* Queues an input that is checked. ps_engine_step and ps_engine_cancel treat it as a request. */
ps_status ps_pooled_submit(ps_engine *engine, const ps_input *input, bool use_prefix_cache,
                           void *user, ps_request_id *id, ps_error *error);
/* In place of the back end's `collect`. */
ps_status ps_pooled_collect(ps_engine *engine, ps_error *error);
/* Copies the first `size` numbers of the result of one of the last step's events, and may scale
 * them to a length of 1. */
void ps_pooled_read(const ps_engine *engine, const ps_event *event, int32_t size, bool normalises,
                    float *vector);

/* A document's score, and its place in its request. */
typedef struct {
    size_t index;
    float score;
} ps_ranked;

/* Best first, and equals in their given order. */
void ps_ranked_sort(ps_ranked *documents, size_t count);

#endif
