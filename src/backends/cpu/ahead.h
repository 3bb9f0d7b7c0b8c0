/* What a pool's threads do while they wait: they read weights ahead. */
#ifndef PS_BACKENDS_CPU_AHEAD_H
#define PS_BACKENDS_CPU_AHEAD_H

#include "backends/cpu/matrix.h"
#include "base/pool.h"

typedef struct ps_cpu_ahead ps_cpu_ahead;

/* Becomes the pool's idle work. free() it, and any matrix that it was given, after the pool. */
ps_status ps_cpu_ahead_create(ps_pool *pool, int32_t n_threads, ps_cpu_ahead **ahead,
                              ps_error *error);
/* A coming job will have a task for each of its tiles. */
void ps_cpu_ahead_expect(ps_cpu_ahead *ahead, const ps_cpu_matrix *matrix);

#endif
