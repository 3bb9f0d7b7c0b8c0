/* The tuned CPU back end. docs/cpu.md describes its layouts and arithmetic. */
#ifndef PS_BACKENDS_CPU_CPU_H
#define PS_BACKENDS_CPU_CPU_H

#include "backends/backend.h"
#include "backends/cpu/kernels.h"
#include "base/pool.h"

/* One mapping, handed out from its start. With no `base` it only counts. */
typedef struct {
    uint8_t *base;
    size_t size;
} ps_cpu_region;

/* Everything that loading allocates, all of it inside the three regions. */
typedef struct {
    ps_cpu_region weights, cache, scratch;
    ps_cpu_matrix *matrices; /* for each weight */
    size_t page_elements;    /* a page has the part of each attention op in turn */

    ps_cpu_row *rows;          /* [max_rows] */
    int32_t *tokens;           /* [max_rows]: those of `rows`, side by side for the sampler */
    int32_t *output_rows;      /* [max_outputs], indices of `rows` */
    int32_t *output_spans;     /* [max_outputs] */
    float **buffers;           /* for each of the plan's */
    float **inputs, **outputs; /* [max_rows]: the rows of the running op */
    uint8_t *prepared;         /* a product's converted inputs */
    float *turns;              /* rope's cosines and sines for the step's rows */
    ps_cpu_queries *queries;   /* attention's tasks for one key-value head */
    float *logits;             /* [max_outputs, vocab_size] */
    ps_sampled *sampled;       /* [max_outputs] */
    int32_t *last_sampled;     /* [max_sequences] */
    uint8_t *thread_scratch;   /* [threads, thread_bytes] */
    size_t thread_bytes;
    int32_t max_outputs;
} ps_cpu_memory;

typedef struct {
    ps_backend base;
    const ps_cpu_kernels *kernels;
    ps_pool *pool;
    int32_t n_threads;
    const ps_plan *plan;
    ps_cpu_memory memory;
    int32_t n_outputs; /* of the last step */
} ps_cpu;

/* Floats between two rows of a buffer. The extra cache line keeps the rows of a power-of-two width
 * from competing for the same few places in the caches. */
static inline size_t ps_cpu_row_stride(int32_t width)
{
    return PS_ROUND_UP((size_t)width, 16) + 16;
}

static inline void *ps_cpu_thread_scratch(const ps_cpu *cpu, int32_t thread)
{
    return cpu->memory.thread_scratch + thread * cpu->memory.thread_bytes;
}

/* Elements of an attention op's part of a page. */
static inline size_t ps_cpu_part_elements(const ps_cpu *cpu, const ps_attention_op *op)
{
    return op->n_kv_heads * ps_cpu_head_elements(op->head_size, cpu->kernels->lanes);
}

/* ps_cpu_open with a given, supported instruction set. */
ps_status ps_cpu_open_with(const ps_cpu_kernels *kernels, int32_t n_threads, ps_backend **backend,
                           ps_error *error);

ps_footprint ps_cpu_footprint(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits);
ps_status ps_cpu_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error);
void ps_cpu_unload(ps_cpu *cpu);

/* Depends on the weight's format and the op's kind alone. */
ps_cpu_input_type ps_cpu_input_type_of(const ps_plan *plan, const ps_op *op);
/* Leaves the results in the memory's `logits` and `sampled`. */
void ps_cpu_run_step(ps_cpu *cpu, const ps_step *step);

#endif
