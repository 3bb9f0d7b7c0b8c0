/* The tuned CPU back end. docs/cpu.md describes its layouts and arithmetic. */
#ifndef PS_BACKENDS_CPU_CPU_H
#define PS_BACKENDS_CPU_CPU_H

#include "backends/backend.h"
#include "backends/choice.h"
#include "backends/cpu/ahead.h"
#include "backends/cpu/kernels.h"
#include "base/pool.h"
#include "plan/fusion.h"

/* One mapping, handed out from its start. With no `base` it only counts. */
typedef struct {
    uint8_t *base;
    size_t size;
} ps_cpu_region;

/* The inputs, hidden values and results of so many rows fit in the second-level cache. */
enum { PS_CPU_BATCH_ROWS = 64 };

/* Consecutive entries, of one expert: the one at this ps_experts_place. */
typedef struct {
    int32_t expert, first_entry, n_rows;
} ps_cpu_batch;

/* What the running experts work in. An entry is one pick of one row; entries are in the order of
 * their experts. */
typedef struct {
    ps_pick *picks;      /* [rows, picks] */
    int32_t *entries;    /* [rows, picks]; PS_NONE for an expert of another rank */
    int32_t *entry_rows; /* [entries] */
    ps_cpu_batch *batches;
    int32_t most_batch_rows;
    /* These two have a row for each entry, and at least a batch's rows for each thread. */
    uint8_t *prepared;     /* the converted inputs of either product */
    float **hidden;        /* between the products */
    size_t prepared_bytes; /* of a row */
    float **results;       /* [entries] */
    uint32_t *counts;      /* as read_expert_counts gives them */
} ps_cpu_routing;

/* What latent attention and its indexer work in. */
typedef struct {
    float **absorbed;     /* [max_rows][n_heads, entry_width] */
    float *index_queries; /* [max_rows, n_heads, PS_CPU_INDEX_PITCH] */
    uint32_t *ranks;      /* [rows of a batch, rank_stride] */
    size_t rank_stride;
    /* [max_rows or max_sequences, choice_size]: a count, then so many positions in rising order. */
    int32_t *row_choices, *slot_choices;
    size_t choice_size;
} ps_cpu_latent_memory;

/* The cache is the pages and then the window pages. A page has the part of each of its ops in turn,
 * after one for all bidirectional attention. Sizes are in elements of 16 bits. */
typedef struct {
    size_t offset; /* of its part of page 0 */
    size_t size, page_stride;
    int32_t n_pages;
    bool is_in_window_pages;
} ps_cpu_page_part;

/* Everything that loading allocates, but for the actions. All of it is inside the four regions. */
typedef struct {
    ps_cpu_region weights, cache, states, scratch;
    ps_cpu_matrix *matrices; /* for each weight */
    ps_cpu_page_part *parts; /* for each op */
    size_t state_floats;     /* a state has the part of each mixer in turn */
    int32_t n_slots;         /* states before the snapshots */

    ps_cpu_row *rows;          /* [max_rows] */
    int32_t *span_rows;        /* [max_sequences]: each span's first row */
    int32_t *output_rows;      /* [max_outputs]: the rows that give them */
    int32_t *output_spans;     /* [max_outputs] */
    float **buffers;           /* for each of the plan's */
    int32_t *selected;         /* [max_rows]: the rows of the running op */
    float **inputs, **outputs; /* [max_rows]: of those rows */
    uint8_t *prepared;         /* a product's converted inputs */
    float *turns;              /* rope's cosines and sines for the step's rows */
    ps_cpu_queries *queries;   /* attention's tasks for one key-value head */
    float *convolved;          /* between a mixer's stages, when they are unfused */
    ps_cpu_routing routing;
    ps_cpu_latent_memory latent;
    float **row_hidden;      /* [max_rows], for an MTP layer */
    float **slot_hidden;     /* [max_sequences, PS_KEPT_POSITIONS] */
    float *results;          /* for each output: its logits, or its pooled row */
    float *exchanged;        /* a ps_exchange's memory */
    ps_sampled *sampled;     /* [max_outputs] */
    int32_t *drawn;          /* [max_sequences, PS_DRAWN_POSITIONS] */
    uint8_t *thread_scratch; /* [threads, thread_bytes] */
    size_t thread_bytes;
    int32_t max_outputs;
} ps_cpu_memory;

typedef struct {
    ps_backend base;
    const ps_cpu_kernels *kernels;
    ps_pool *pool;
    ps_cpu_ahead *ahead;
    int32_t n_threads;
    unsigned unfused;            /* a set of ps_unfused */
    int32_t indexer_native_rows; /* the setting */
    const ps_plan *plan;
    ps_actions actions;
    ps_cpu_memory memory;
    int32_t n_outputs; /* of the target's last step */
    int32_t n_logits;  /* rows that read_logits may read */
    ps_trace *trace;   /* NULL unless it is profiled */
} ps_cpu;

/* Floats between two rows of a buffer. The extra cache line keeps the rows of a power-of-two width
 * from competing for the same few places in the caches. */
static inline size_t ps_cpu_row_stride(int32_t width)
{
    return PS_ROUND_UP((size_t)width, 16) + 16;
}

static inline float *ps_cpu_buffer_row(const ps_cpu *cpu, int32_t buffer, int32_t row)
{
    return cpu->memory.buffers[buffer] + row * ps_cpu_row_stride(cpu->plan->buffers[buffer].width);
}

static inline void *ps_cpu_thread_scratch(const ps_cpu *cpu, int32_t thread)
{
    return cpu->memory.thread_scratch + thread * cpu->memory.thread_bytes;
}

static inline int32_t *ps_cpu_row_choice(const ps_cpu *cpu, int32_t row)
{
    return cpu->memory.latent.row_choices + row * cpu->memory.latent.choice_size;
}

static inline int32_t *ps_cpu_slot_choice(const ps_cpu *cpu, int32_t slot)
{
    return cpu->memory.latent.slot_choices + slot * cpu->memory.latent.choice_size;
}

/* Floats of a mixer's part of a state: S, head after head, then the ring. */
static inline size_t ps_cpu_part_floats(const ps_cpu *cpu, const ps_mixer_op *op)
{
    return op->n_heads * ps_cpu_head_floats(op, cpu->kernels->lanes) +
           PS_RING_ROWS * ps_cpu_row_stride(ps_ring_width(op));
}

/* ps_cpu_open with a given, supported instruction set. */
ps_status ps_cpu_open_with(const ps_cpu_kernels *kernels, const ps_settings *settings,
                           ps_backend **backend, ps_error *error);

ps_footprint ps_cpu_footprint(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits);
ps_status ps_cpu_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error);
void ps_cpu_unload(ps_cpu *cpu);
ps_status ps_cpu_fill_cache(ps_backend *backend, ps_error *error);

static inline bool ps_cpu_is_product(const ps_op *op)
{
    return op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS;
}

static inline ps_cpu_input_type ps_cpu_weight_input_type(const ps_cpu_kernels *kernels,
                                                         const ps_weight *weight, bool precise)
{
    return ps_cpu_own_input_type(kernels, weight->format, ps_cpu_input_type_of(weight, precise));
}

/* The head is precise too, since its inputs have the largest outliers. */
static inline ps_cpu_input_type ps_cpu_product_input_type(const ps_cpu_kernels *kernels,
                                                          const ps_plan *plan, const ps_op *op)
{
    return ps_cpu_weight_input_type(kernels, &plan->weights[op->product.weight],
                                    op->product.precise || op->kind == PS_OP_LOGITS);
}

/* Fills the memory's `results` and `sampled`. Only a shard's exchange can fail. */
ps_status ps_cpu_run_step(ps_cpu *cpu, const ps_step *step, ps_error *error);
void ps_cpu_run_stretch(ps_backend *backend, const ps_step *step, const ps_stretch *stretch,
                        const ps_host_rows *buffers);

#endif
