/* Where a plan's weights, cache and scratch lie in the device's one allocation. */
#ifndef PS_BACKENDS_GPU_MEMORY_H
#define PS_BACKENDS_GPU_MEMORY_H

#include "backends/backend.h"
#include "backends/gpu/fused_experts.h"
#include "backends/gpu/kernels.h"

enum { PS_GPU_SLOT_SETS = 2 }; /* breakers and spared */

/* What one op has to itself. */
typedef struct {
    uint16_t *cache;        /* of an op with pages */
    float *states;          /* a mixer's part of the first state */
    uint32_t *times_chosen; /* of experts */
    ps_gpu_mailbox mailbox; /* likewise */
} ps_gpu_op_memory;

/* The arrays are the host's, and hold pointers into `block`. */
typedef struct {
    char *block;
    ps_gpu_matrix *matrices;  /* [n_weights] */
    float **vectors;          /* [n_vectors] */
    ps_gpu_op_memory *of_ops; /* [n_ops] */
    ps_gpu_buffer *buffers;   /* [n_buffers] */
    ps_gpu_buffer logits;
    float *pooled; /* [max_outputs, the pool's width], in their place */
    float *states; /* [slots + snapshots, state_floats] */
    size_t state_floats;
    uint32_t *times_chosen; /* [ps_plan_routed_experts] */

    /* Scratch; kernels.h gives the shapes. */
    uint16_t *normed, *queries;
    float *partials, *split_results;
    uint32_t *n_tasks_drawn;
    int32_t max_splits;
    uint16_t *head_inputs, *latent_queries, *split_means, *index_queries;
    float *split_weights, *index_weights, *index_scores;
    int32_t max_latent_splits;
    int32_t *row_choices, choice_pitch;
    float *kept_by_row;
    float *convolved;
    ps_gpu_buffer scanned;
    ps_gpu_pick *picks;
    uint16_t *gathered, *expert_hidden;
    float *expert_results;
    int32_t *expert_rows;
    ps_gpu_group *groups;
    float *adjusted;
    ps_gpu_chunk_summary *summaries;
    ps_gpu_pass *passes;
    int32_t *drawn;
    float *exchanged;          /* see ps_gpu_exchange_scratch */
    ps_sampled *draft_results; /* [max_outputs], which nobody reads */

    /* For each slot */
    int32_t *histories, *n_rejected, *slot_choices;
    int32_t *page_table, *window_page_table; /* the second is NULL if no op has window pages */
    float *kept_by_slot;
    int32_t history_pitch, page_table_pitch;
    float *biases;            /* [slots, vocab_size] */
    ps_token_set *token_sets; /* [slots, PS_GPU_SLOT_SETS] */

    char *description;
    ps_gpu_output *masked_draws; /* see ps_gpu_masked_draws_bytes */

    char *staging; /* for rows of weights on their way in */
    size_t staging_bytes;
    int32_t *not_finite;
} ps_gpu_memory;

/* The tokens that a step can draw: none, if the plan pools. */
static inline int32_t ps_gpu_drawn_tokens(const ps_plan *plan)
{
    return ps_plan_pool(plan) ? 0 : plan->vocab_size;
}

ps_footprint ps_gpu_footprint(const ps_plan *plan, const ps_limits *limits);
/* Allocates zeroed memory. Release it whatever the result. */
ps_status ps_gpu_memory_create(ps_gpu_device *device, const ps_plan *plan, const ps_limits *limits,
                               ps_gpu_memory *memory, ps_error *error);
void ps_gpu_memory_release(ps_gpu_memory *memory);
/* As a back end's fill_cache. */
void ps_gpu_memory_fill_cache(ps_gpu_device *device, const ps_plan *plan,
                              const ps_gpu_memory *memory, const ps_limits *limits);

typedef struct {
    int32_t n_outputs, n_spans, n_rows;
} ps_gpu_counts;

size_t ps_gpu_description_bytes(ps_gpu_counts counts);
/* The parts of a description that starts at `start`, on the host or the device. */
ps_gpu_description ps_gpu_description_at(char *start, ps_gpu_counts counts);

/* Of an op's part of a page; 0 if it has none. */
size_t ps_gpu_page_bytes(const ps_op *op);

/* The draws of a step with masks are uploaded on their own: its outputs, then the masks. */
size_t ps_gpu_masked_draws_bytes(int32_t n_outputs, int32_t n_masks, int32_t vocab_size);

/* Staging for one row of a weight: its values, then floats for its scales and biases. */
size_t ps_gpu_staged_row_bytes(const ps_weight *weight);

/* Fills the vectors and matrices from the plan's. */
ps_status ps_gpu_load_weights(ps_gpu_device *device, const ps_plan *plan,
                              const ps_gpu_memory *memory, int32_t n_threads, ps_error *error);

#endif
