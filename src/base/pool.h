/* Threads that share out the tasks of one job at a time. */
#ifndef PS_BASE_POOL_H
#define PS_BASE_POOL_H

#include "base/error.h"

typedef struct ps_pool ps_pool;

/* `thread` is below the pool's number of threads, and no two running tasks have the same one. */
typedef void ps_task_fn(void *context, int32_t task, int32_t thread);

/* The thread that calls ps_pool_run counts as one of `n_threads`. */
ps_status ps_pool_create(int32_t n_threads, ps_pool **pool, ps_error *error);
void ps_pool_destroy(ps_pool *pool);

/* Runs tasks 0 to n_tasks - 1 and returns when all are done. Each thread goes in order through a
 * range of its own, then helps with the others', so a thread that gets no core delays nothing that
 * it hasn't begun. One thread at a time may call this, and never from a task. */
void ps_pool_run(ps_pool *pool, ps_task_fn *function, void *context, int32_t n_tasks);

#endif
