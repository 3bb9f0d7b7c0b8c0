/* Threads that share out the tasks of one job at a time. */
#ifndef PS_BASE_POOL_H
#define PS_BASE_POOL_H

#include <stdbool.h>

#include "base/error.h"

typedef struct ps_pool ps_pool;

/* `thread` is below the pool's number of threads, and no two running tasks have the same one. */
typedef void ps_task_fn(void *context, int32_t task, int32_t thread);

/* The thread that calls ps_pool_run counts as one of `n_threads`. */
ps_status ps_pool_create(int32_t n_threads, ps_pool **pool, ps_error *error);
void ps_pool_destroy(ps_pool *pool);

/* A brief piece of work that nothing waits for. Returns whether there is more. */
typedef bool ps_idle_fn(void *context, int32_t thread);

/* Threads call this while they spin, in a job or between two. Set it once at most; `context` must
 * last until the pool is destroyed. */
void ps_pool_set_idle_work(ps_pool *pool, ps_idle_fn *function, void *context);

/* Runs tasks 0 to n_tasks - 1 and returns when all are done. Each thread goes in order through a
 * range of its own, then helps with the others', so a thread that gets no core delays nothing that
 * it hasn't begun. One thread at a time may call this, and never from a task. */
void ps_pool_run(ps_pool *pool, ps_task_fn *function, void *context, int32_t n_tasks);
/* Where a thread's own range starts, and that of the one before it ends. */
int32_t ps_pool_first_task(const ps_pool *pool, int32_t n_tasks, int32_t thread);

#endif
