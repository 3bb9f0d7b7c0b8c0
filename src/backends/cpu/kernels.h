/* The kernels of one instruction set, and what they work on. Each call is one thread's work. */
#ifndef PS_BACKENDS_CPU_KERNELS_H
#define PS_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/product.h"
#include "base/settings.h"
#include "plan/plan.h"
#include "plan/step.h"

/* One row of a step. */
typedef struct {
    int32_t token;
    int32_t position; /* in the cache and for rope; see ps_plan_row_lag */
    int32_t index;    /* in its span */
    const ps_span *span;
} ps_cpu_row;

/* An op that has a part of each page, which holds
 *
 *   attention  for each key-value head, its keys and then its values. In float16 they are
 *              [head_size, PS_PAGE_TOKENS] and [PS_PAGE_TOKENS, value_width], and in 8 bits each
 *              is a ps_cpu_cache_block for every group of the head
 *   latent     float16 entries, [PS_PAGE_TOKENS, entry_width]
 *   indexer    float32 scales, [PS_PAGE_TOKENS], then codes, [head_size / 2, PS_PAGE_TOKENS, 2] */
typedef struct {
    const ps_plan *plan;
    const ps_op *op;
    const ps_cpu_row *rows;
    float *const *inputs, *const *outputs; /* for each row */
    const float *turns;                    /* [rows, cosines | sines] of the op's rope */
    uint16_t *cache;                       /* the op's part of page 0 */
    size_t page_stride;                    /* in elements */
    bool has_window_pages;
} ps_cpu_attention;

/* Values are read a tile at a time. */
static inline int32_t ps_cpu_value_width(int32_t head_size, int32_t lanes)
{
    return PS_ROUND_UP(head_size, 2 * lanes);
}

/* One group of a head's elements, at all positions of a page. */
typedef struct {
    uint16_t scales[PS_PAGE_TOKENS];
    /* Keys are [element, position], and values [position, element]. */
    int8_t codes[PS_CACHE_GROUP * PS_PAGE_TOKENS];
} ps_cpu_cache_block;

/* The 16-bit elements that a head's keys or values take in a page. */
static inline size_t ps_cpu_side_elements(ps_cache_type type, int32_t width)
{
    if (type == PS_CACHE_Q8)
        return PS_CEIL_DIV(width, PS_CACHE_GROUP) * sizeof(ps_cpu_cache_block) / sizeof(uint16_t);
    return (size_t)PS_PAGE_TOKENS * width;
}

static inline size_t ps_cpu_key_elements(const ps_attention_op *op)
{
    return ps_cpu_side_elements(op->key_type, op->head_size);
}

static inline size_t ps_cpu_head_elements(const ps_attention_op *op, int32_t lanes)
{
    return ps_cpu_key_elements(op) +
           ps_cpu_side_elements(op->value_type, ps_cpu_value_width(op->head_size, lanes));
}

/* Queries of one sequence that read the same key-value head. With g query heads to each of those,
 * query i is head i % g of the group, in row i / g of the step. */
typedef struct {
    int32_t kv_head;
    int32_t first, count; /* at most PS_CPU_MAX_QUERIES */
} ps_cpu_queries;

enum { PS_CPU_MAX_QUERIES = 16 };

/* Of [latent | rope part | zeros], in the cache and in an absorbed query. */
static inline int32_t ps_cpu_entry_width(const ps_latent_op *op, int32_t lanes)
{
    return PS_ROUND_UP(op->latent_size + op->rope_size, 2 * lanes);
}

/* Some heads of one row of latent attention. */
typedef struct {
    int32_t row;
    int32_t first, count;  /* at most PS_CPU_MAX_QUERIES */
    float *absorbed;       /* [count, entry_width]: their queries' latent parts, then their means */
    const int32_t *choice; /* a count, then so many positions; NULL: all up to the row's */
} ps_cpu_latent_heads;

/* A head of an indexer's query is the values of its codes, and then at PS_MAX_INDEX_HEAD_SIZE the
 * factor of its part of a score. */
enum { PS_CPU_INDEX_PITCH = PS_MAX_INDEX_HEAD_SIZE + 16 };

static inline size_t ps_cpu_index_floats(const ps_indexer_op *op)
{
    return (size_t)op->n_heads * PS_CPU_INDEX_PITCH;
}

/* Consecutive rows of one span, which an indexer scores together. */
typedef struct {
    int32_t first, count;
    const float *queries; /* [count, n_heads, PS_CPU_INDEX_PITCH] */
    uint32_t *ranks;      /* [count, positions]: the scores, as words of the same order */
    size_t rank_stride;   /* a multiple of PS_PAGE_TOKENS */
} ps_cpu_index_rows;

/* A head's part of S is strips of its elements, one in each lane: [strip, state_size, lanes]. */
static inline size_t ps_cpu_head_floats(const ps_mixer_op *op, int32_t lanes)
{
    return (size_t)PS_ROUND_UP(op->head_size, lanes) * op->state_size;
}

/* Their B and C fit in the first-level cache beside a strip. It is no fewer than a draft's rows. */
enum { PS_CPU_SCAN_ROWS = 16 };

/* Consecutive positions of one sequence. */
typedef struct {
    const ps_plan *plan;
    const ps_mixer_op *op;
    const float *rows; /* like the ring's, convolved */
    size_t stride;
    int32_t n_rows;
    bool is_tentative;                /* S stays as it is */
    float *outputs[PS_CPU_SCAN_ROWS]; /* for y; NULL for a row that had its output before */
} ps_cpu_scan;

typedef struct {
    const char *name;
    ps_kernels level; /* the cap that names it, or PS_KERNELS_BEST */
    bool (*is_supported)(void);
    int32_t lanes;
    bool has_matrix_units;

    /* Norms and converts one row's inputs. `scratch` holds the columns, rounded up to a block. */
    void (*prepare)(const ps_cpu_product *product, int32_t row, float *scratch);
    /* The same for some columns, from a multiple of PS_CPU_SLICE. */
    void (*prepare_slice)(const ps_cpu_product *product, int32_t row, int32_t first, int32_t end,
                          float *scratch);
    /* The same from a row that was prepared as a product's only one. */
    void (*place)(const ps_cpu_product *product, int32_t row, const uint8_t *alone);
    /* One tile's outputs for some prepared rows. Both bounds are multiples of ps_cpu_longest_run,
     * or the product's end. */
    void (*multiply)(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                     int32_t end_row);
    /* Puts one row's key and value in the cache. */
    void (*store)(const ps_cpu_attention *attention, int32_t row, int32_t kv_head);
    void (*attend)(const ps_cpu_attention *attention, ps_cpu_queries queries);
    /* `latents` is the row's [latent | rope part]. */
    void (*store_latent)(const ps_cpu_attention *layer, int32_t row, const float *latents);
    void (*attend_latents)(const ps_cpu_attention *layer, const ps_cpu_latent_heads *heads);
    /* Caches a row's key and writes its queries. `given` is its [key | heads' weights]. */
    void (*store_index)(const ps_cpu_attention *layer, int32_t row, const float *given,
                        float *queries);
    /* From the start of a page on. A row's ranks past its own position mean nothing. */
    void (*score_index)(const ps_cpu_attention *layer, const ps_cpu_index_rows *rows,
                        int32_t first_position, int32_t end_position);
    /* Writes the top_k best of more than so many, in rising order. Ties go to the lower position.
     * `ranks` has room up to a whole page. */
    void (*select_positions)(uint32_t *ranks, int32_t n_seen, int32_t top_k, int32_t *positions);
    void (*norm)(const ps_plan *plan, const ps_norm *norm, const float *row, int32_t size,
                 float *normed);
    /* Some channels of one position. `window` has its inputs, oldest first; NULL for zeros. */
    void (*convolve)(const ps_plan *plan, const ps_mixer_op *op, const float *const *window,
                     int32_t first, int32_t count, float *row);
    /* Scales a delta net's key or query. */
    void (*scale_to_length)(float length, int32_t size, float *values);
    /* `state` is the head's part of S. */
    void (*scan)(const ps_cpu_scan *scan, int32_t head, float *state);
    /* values *= silu(gates) */
    void (*gate)(const float *gates, int32_t count, float *values);
    /* values[i] *= sigmoid(gates[i / run]) */
    void (*gate_runs)(const float *gates, int32_t run, int32_t count, float *values);
    /* sums += factor * values */
    void (*add_scaled)(const float *values, float factor, int32_t count, float *sums);
    /* Brings memory into the core as fast as it can. The size is a multiple of 256 bytes. */
    uint32_t (*stream)(const uint8_t *bytes, size_t size);
} ps_cpu_kernels;

/* The form in which a set takes the inputs that others take as `usual`. */
static inline ps_cpu_input_type ps_cpu_own_input_type(const ps_cpu_kernels *kernels,
                                                      ps_weight_format format,
                                                      ps_cpu_input_type usual)
{
    const bool suits = usual == PS_CPU_INT8 && format.bits == 4 && !ps_levels_table(format.levels);
    return kernels->has_matrix_units && suits ? PS_CPU_BF16 : usual;
}

extern const ps_cpu_kernels ps_cpu_portable;
#ifdef __x86_64__
extern const ps_cpu_kernels ps_cpu_avx2, ps_cpu_avx512, ps_cpu_avx512_vnni, ps_cpu_amx;
#elif defined(__aarch64__)
extern const ps_cpu_kernels ps_cpu_neon, ps_cpu_neon_dotprod, ps_cpu_neon_i8mm;
#endif

/* Those of this build, best first, and then NULL. */
extern const ps_cpu_kernels *const ps_cpu_sets[];
/* The best that the processor has, from `cap` down. A cap of another architecture is refused. */
ps_status ps_cpu_choose_set(ps_kernels cap, const ps_cpu_kernels **chosen, ps_error *error);

#endif
