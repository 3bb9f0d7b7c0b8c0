/* The kernels' C interface. Each call queues launches; every pointer is to device memory.
 * Where a call takes `stages`, they are those of an action (plan/fusion.h). */
#ifndef PS_BACKENDS_GPU_KERNELS_H
#define PS_BACKENDS_GPU_KERNELS_H

#include "backends/gpu/products.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Norms, gates and pooling ---- */

/* A product's norm without its product: of the matrix it reads only n_inputs. The result goes to
 * the float32 `output` and, rounded for a product to read, to `normed`; either may be NULL. Without
 * a norm it is the input. */
void ps_gpu_norm_rows(ps_gpu_device *device, const ps_gpu_product_args *args);

typedef struct {
    ps_gate_op op;
    int32_t width; /* of the output */
    ps_gpu_buffer input, output;
    bool output_for_narrow;
} ps_gpu_gate_args;

void ps_gpu_gate(ps_gpu_device *device, const ps_gpu_gate_args *args, int32_t n_rows);

typedef struct {
    ps_pooling pooling;
    const ps_gpu_span *spans;
    int32_t width;
    ps_gpu_buffer input; /* already normed */
    float *pooled;       /* [outputs, width] */
} ps_gpu_pool_args;

void ps_gpu_pool(ps_gpu_device *device, const ps_gpu_pool_args *args, int32_t n_spans);

/* ---- Mixers ---- */

/* Heads are padded to whole blocks of channels, and states to a size that has kernels. */
enum { PS_GPU_SCAN_CHANNELS = 32, PS_GPU_STEP_FLOATS = 4 };

typedef struct {
    ps_mixer_op op; /* for its sizes and limits */
    int32_t inner_width, conv_width, ring_width;
    int32_t head_blocks, padded_state_size;
    /* Of a convolved row: x of each head, B and C of each group, and for each head
     * PS_GPU_STEP_FLOATS, which start with dt, the decay and a delta net's b. */
    int32_t convolved_width;
    size_t scan_floats, state_floats; /* of S, and of all that mixer_span.cuh lists */
} ps_gpu_mixer_shape;

ps_gpu_mixer_shape ps_gpu_mixer_shape_of(const ps_mixer_op *op);

typedef struct {
    ps_gpu_mixer_shape shape;
    const float *taps, *conv_bias, *step_bias, *rate, *skip;
    ps_gpu_norm head_norm;
    const ps_gpu_span *spans;
    int32_t n_spans, longest_span, n_rows;
    ps_gpu_buffer input, output;
    bool output_for_narrow;
    ps_gpu_buffer scanned; /* gets y, in float32: Mamba's output, or scratch for a delta net */
    float *states;         /* this op's part of the first */
    size_t state_stride;   /* in floats */
    float *convolved;      /* scratch */
} ps_gpu_mixer_args;

/* What `convolved` must hold for a step of either kind. */
size_t ps_gpu_mixer_scratch_floats(const ps_mixer_op *op, size_t n_rows, size_t n_spans);

void ps_gpu_mix(ps_gpu_device *device, const ps_gpu_mixer_args *args, unsigned stages);
/* For prompt rows. On NVIDIA's cards it scans Mamba-2 on the matrix units, and it leaves all else
 * to ps_gpu_mix. */
void ps_gpu_mix_prompt(ps_gpu_device *device, const ps_gpu_mixer_args *args, unsigned stages);

/* ---- Attention ---- */

/* Heads are padded to a size that has kernels. */
static inline int32_t ps_gpu_padded_head_size(int32_t head_size)
{
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256;
}

/* A generated row's positions are cut into chunks, shorter for heads beyond 64, and dealt out to at
 * most so many splits. A split's result for a head is the padded head's floats and a few more. */
enum {
    PS_GPU_CHUNK_TOKENS = 8 * PS_PAGE_TOKENS,
    PS_GPU_MAX_SPLITS = 32,
    PS_GPU_SPLIT_EXTRA_FLOATS = 4,
};

typedef struct {
    int32_t n_heads, n_kv_heads, head_size, window;
    float scale;
    ps_gpu_norm query_norm, key_norm;
    const float *frequencies;
    int32_t n_frequencies;
    float rope_gain;
    ps_cache_type key_type, value_type;
    const float *sinks; /* or NULL */
    bool bidirectional; /* only prompt rows are */

    const ps_gpu_row *rows;
    int32_t n_rows;
    ps_gpu_buffer input, output;
    bool output_for_narrow;
    uint16_t *cache;           /* [pages, n_kv_heads, keys | values]; see attention_page.cuh */
    const int32_t *page_table; /* [slots, page_table_pitch] */
    int32_t page_table_pitch;

    /* For generated rows */
    int32_t max_splits;
    float *split_results; /* [n_rows, n_heads, max_splits] results, zero between launches */

    /* For prompt rows */
    uint32_t *n_tasks_drawn; /* zero between launches */
    const ps_gpu_span *spans;
    int32_t n_spans, longest_span;
    uint16_t *queries; /* scratch, [n_rows, n_heads, padded head size] */
} ps_gpu_attention_args;

/* Writes the queries and the cache. Prompt rows need it first. */
void ps_gpu_turn_heads(ps_gpu_device *device, const ps_gpu_attention_args *args);
/* Likewise, but faster for many rows, and not with the bits of generated rows. */
void ps_gpu_turn_prompt_heads(ps_gpu_device *device, const ps_gpu_attention_args *args);
/* Turns the heads itself if `queries` is NULL. */
void ps_gpu_attend_generated(ps_gpu_device *device, const ps_gpu_attention_args *args);
void ps_gpu_attend_prompt(ps_gpu_device *device, const ps_gpu_attention_args *args);

/* ---- Latent attention ---- */

/* An entry of the cache, like an absorbed query, is float16: a latent that is padded to a size that
 * has kernels, and a padded rope part. */
static inline int32_t ps_gpu_padded_latent_size(int32_t latent_size)
{
    return latent_size <= 128 ? 128 : PS_MAX_LATENT_SIZE;
}

static inline int32_t ps_gpu_latent_entry_size(int32_t latent_size)
{
    return ps_gpu_padded_latent_size(latent_size) + PS_MAX_LATENT_ROPE_SIZE;
}

enum { PS_GPU_MAX_LATENT_SPLITS = 16 };

typedef struct {
    const float *frequencies;
    int32_t n_frequencies;
    float gain;
    bool adjacent;
} ps_gpu_rope;

typedef struct {
    ps_latent_op op; /* for its sizes and its scale */
    ps_gpu_norm latent_norm;
    ps_gpu_rope rope;
    ps_gpu_matrix keys, values;      /* the first head's */
    size_t key_stride, value_stride; /* bytes from head to head */

    const ps_gpu_row *rows;
    int32_t n_rows;
    ps_row_kind kind;
    ps_gpu_buffer input, latents, output;
    uint16_t *cache; /* [pages, 32] entries */
    const int32_t *page_table;
    int32_t page_table_pitch;
    /* NULL, or for each row or slot a count and then so many positions. */
    const int32_t *choices;
    int32_t choice_pitch;
    bool choices_by_slot;

    /* Scratch */
    uint16_t *head_inputs; /* [n_rows, n_heads, the padded inputs of `keys` or `values`] */
    uint16_t *queries;     /* [n_rows, n_heads] entries */
    int32_t max_splits;
    uint16_t *split_means; /* [n_rows, max_splits, n_heads, padded latent] */
    float *split_weights;  /* [n_rows, max_splits, n_heads] logarithms */
} ps_gpu_latent_args;

void ps_gpu_attend_latents(ps_gpu_device *device, const ps_gpu_latent_args *args, unsigned stages);

/* ---- The indexer ---- */

enum {
    /* The codes of 32 keys, each padded to the largest size, and then their scales. */
    PS_GPU_INDEX_PAGE_BYTES = PS_PAGE_TOKENS * (PS_MAX_INDEX_HEAD_SIZE + 4),
    PS_GPU_INDEX_HEAD_BLOCK = 32, /* heads are padded to a multiple of this */
    PS_GPU_SCORED_ROWS = 512,     /* whose scores are held at once */
};

typedef struct {
    ps_indexer_op op; /* for its sizes, columns and gain */
    ps_gpu_norm key_norm;
    ps_gpu_rope rope;

    const ps_gpu_row *rows;
    const ps_gpu_span *spans;
    int32_t n_rows, longest_span;
    int32_t native_rows; /* a longer generated span is scored row by row */
    ps_gpu_buffer input, keys;
    char *cache;
    const int32_t *page_table;
    int32_t page_table_pitch;
    int32_t *choices; /* [n_rows, choice_pitch] */
    int32_t choice_pitch;

    /* Scratch */
    uint16_t *queries; /* [n_rows, padded heads, PS_MAX_INDEX_HEAD_SIZE]: the codes as float16 */
    float *weights;    /* [n_rows, padded heads] */
    float *scores;     /* [PS_GPU_SCORED_ROWS, page_table_pitch * 32] */
} ps_gpu_indexer_args;

void ps_gpu_index(ps_gpu_device *device, const ps_gpu_indexer_args *args, unsigned stages);

/* ---- Sampling ---- */

enum { PS_GPU_SAMPLE_CHUNK = 256 };

/* Of PS_GPU_SAMPLE_CHUNK logits. */
typedef struct {
    uint64_t best_key;
    float second_logit;    /* the best of the others */
    float exponential_sum; /* relative to the best; NaN unless all are finite */
} ps_gpu_chunk_summary;

/* One pass of many blocks over a row: its progress, and its sums or its histogram. */
typedef struct {
    int32_t n_taken, n_done;
    uint32_t counts[256];
    unsigned long long sums[256];
} ps_gpu_pass;

/* The rejection route at its longest: 2 for top-n-sigma, 9 surveys, 9 for the top-k mass, 18 for
 * the exact finish, and 1 that is cleared in advance. The whole select route takes 33. */
enum { PS_GPU_MAX_PASSES = 39 };

typedef struct {
    ps_gpu_buffer logits;
    int32_t vocab_size;
    const ps_gpu_output *outputs;
    float *adjusted;                 /* scratch, like the logits */
    ps_gpu_chunk_summary *summaries; /* scratch, [outputs, the model's own | adjusted, chunks] */
    ps_gpu_pass *passes;             /* scratch, [outputs, PS_GPU_MAX_PASSES] */
    int32_t *drawn;                  /* [outputs] gets the tokens too */
} ps_gpu_sample_args;

void ps_gpu_sample(ps_gpu_device *device, const ps_gpu_sample_args *args, int32_t n_outputs);

/* ---- Drafts ---- */

typedef struct {
    ps_gpu_description step;
    const int32_t *drawn; /* by the sampler */
    int32_t *n_rejected;  /* [slots], of each one's last drafts */
    int32_t n_outputs;
} ps_gpu_draft_args;

/* Before a step: moves the generated spans that were planned as if all drafts had stood. The next
 * launch must not overlap it. */
void ps_gpu_place_spans(ps_gpu_device *device, const ps_gpu_draft_args *args, int32_t n_spans);
/* Likewise for a copy of its outputs, before the step's own drafts are accepted. */
void ps_gpu_place_outputs(ps_gpu_device *device, const ps_gpu_draft_args *args);
/* After the sampler: puts the draw that ends each span's accepted drafts into its history. */
void ps_gpu_accept_drafts(ps_gpu_device *device, const ps_gpu_draft_args *args);

/* Hidden states for an MTP layer (plan/drafting.h). */
typedef struct {
    const ps_gpu_row *rows;
    const ps_gpu_span *spans;
    ps_gpu_buffer buffer; /* that is kept, or recalled to */
    int32_t column, width;
    ps_gpu_norm norm;
    bool of_drafter;
    float *by_row;  /* [rows, width]; to keep, from the first of `rows` on */
    float *by_slot; /* [slots, PS_KEPT_POSITIONS, width] */
    /* NULL, or choices of positions to copy from rows to slots. */
    const int32_t *row_choices;
    int32_t *slot_choices, choice_pitch;
} ps_gpu_kept_args;

void ps_gpu_keep(ps_gpu_device *device, const ps_gpu_kept_args *args, int32_t n_rows);
void ps_gpu_recall(ps_gpu_device *device, const ps_gpu_kept_args *args, int32_t n_rows);

/* ---- Measuring ---- */

/* Fills pages of `page_words` with noise: small float16 values, and then `n_scales` floats. With
 * `has_codes` they are small enough to be the scales of 8-bit codes. */
void ps_gpu_fill_pages(ps_gpu_device *device, void *pages, size_t n_pages, int32_t page_words,
                       int32_t n_scales, bool has_codes);

/* Reads memory that holds zeros, as fast as the device can. */
void ps_gpu_read_zeros(ps_gpu_device *device, void *memory, size_t size);

#ifdef __cplusplus
}
#endif

#endif
