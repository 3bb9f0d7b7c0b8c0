/* What the ops of a running step share. Each stage of an op becomes a job for the pool, or part of
 * one. How a job is cut into tasks changes who computes a number, never how. */
#ifndef PS_BACKENDS_CPU_STEP_H
#define PS_BACKENDS_CPU_STEP_H

#include "backends/cpu/cpu.h"
#include "backends/exchange.h"

/* Only the calling thread writes this, between jobs. */
typedef struct {
    const ps_cpu *cpu;
    const ps_step *step;
    int32_t n_rows, n_outputs;
    const ps_op *op;
    int32_t n_selected; /* the op's rows, in the memory's `inputs` and `outputs` */

    ps_cpu_product product;
    int32_t band_rows;
    int32_t n_slices; /* into which each run's columns are cut, to be prepared */

    ps_cpu_attention attention;
    int32_t n_query_tasks; /* for each key-value head */
    ps_rope turns;         /* the rope that the memory's table holds */

    size_t state_offset;    /* of the running mixer's part of a state, in floats */
    int32_t heads_per_task; /* also of latent attention */

    int32_t first_count; /* of the running experts, in the memory's `counts` */
    int32_t n_batches;
    ps_product_op up; /* what every expert's first product does */

    ps_exchange exchange;
} ps_cpu_step;

/* Fills the memory's table of cosines and sines, unless it holds this rope's already. */
void ps_cpu_update_turns(ps_cpu_step *state, ps_rope rope);
/* As many as still give every thread a task. */
int32_t ps_cpu_queries_per_task(const ps_cpu_step *state, int32_t n_heads);

void ps_cpu_run_embed(ps_cpu_step *state);
void ps_cpu_run_norm(ps_cpu_step *state);
void ps_cpu_run_gate(ps_cpu_step *state);
void ps_cpu_run_pool(ps_cpu_step *state);
ps_status ps_cpu_run_exchange(ps_cpu_step *state, ps_error *error);
void ps_cpu_run_latent(ps_cpu_step *state, unsigned stages);
void ps_cpu_run_indexer(ps_cpu_step *state, unsigned stages);
void ps_cpu_run_keep(ps_cpu_step *state);
void ps_cpu_run_recall(ps_cpu_step *state);
void ps_cpu_run_mixer(ps_cpu_step *state, const ps_action *action);
void ps_cpu_run_experts(ps_cpu_step *state, const ps_action *action);

#endif
