/* The part of kernels.h that reads weights: products, embeddings and experts. */
#ifndef PS_BACKENDS_GPU_PRODUCTS_H
#define PS_BACKENDS_GPU_PRODUCTS_H

#include "backends/gpu/device.h"
#include "backends/gpu/step.h"
#include "plan/fusion.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Weights ---- */

/* A matrix is cut into tiles of 16 outputs by 64 inputs, padded with zeros (kernels/tiles.cuh). */
enum { PS_GPU_TILE_ROWS = 16, PS_GPU_TILE_COLUMNS = 64, PS_GPU_SCALE_RECORD_BYTES = 64 };

/* A record has a word for each of a tile's 16 rows. Factors are bytes, which multiply the scale and
 * the bias in the record of their nest. */
typedef enum {
    PS_GPU_RECORDS_AFFINE,       /* the scale and the bias of one group */
    PS_GPU_RECORDS_SCALES,       /* the scales of two groups */
    PS_GPU_RECORDS_FACTOR_PAIRS, /* the factors of two groups' scales, then of their biases */
    PS_GPU_RECORDS_FACTORS,      /* the factors of four groups' scales */
} ps_gpu_records;

typedef struct {
    char *codes;    /* [row_tiles, column_tiles, 128 * bits] */
    char *scales;   /* [row_tiles, n_records]: the groups' records, and then the nests' */
    float *factors; /* [row_tiles * 16] powers of two that restore each row's magnitude */
    int32_t row_tiles, column_tiles;
    int32_t bits; /* 16 for float16 weights, which have no scales */
    ps_levels levels;
    ps_gpu_records records;
    int32_t record_shift, n_records; /* a record of groups spans 1 << record_shift inputs */
    int32_t n_outputs, n_inputs;     /* a gated pair of rows is one output */
    /* A generated row's inputs are summed in this many slices, which are then added in order. It
     * follows from the shape alone, so that every kernel forms the same sum. */
    int32_t n_slices;
    bool is_fp8; /* its 8-bit codes are E4M3 floats */
    bool gated;  /* a tile holds 8 gate rows above their 8 up rows */
} ps_gpu_matrix;

/* The fields of a weight's matrix, but for its pointers. */
ps_gpu_matrix ps_gpu_matrix_shape(const ps_weight *weight);
/* Bytes of `codes` and of `scales`. */
size_t ps_gpu_code_bytes(const ps_gpu_matrix *matrix);
size_t ps_gpu_scale_bytes(const ps_gpu_matrix *matrix);
/* The slices for `n_at_once` matrices of this shape that are read side by side. */
int32_t ps_gpu_count_slices(const ps_gpu_matrix *matrix, int32_t n_at_once);

typedef struct {
    ps_gpu_matrix matrix;
    /* `n_outputs` rows as ps_weight_read gives them; when gated, as many up rows follow. */
    ps_weight_rows source;
    ps_weight_format format;
    size_t row_bytes;
    int32_t first_tile, n_outputs;
    int32_t *not_finite; /* set to 1 when a weight is NaN or infinite */
} ps_gpu_repack_args;

void ps_gpu_repack(ps_gpu_device *device, const ps_gpu_repack_args *args);

/* ---- Activations ---- */

/* Rows are padded with zeros to whole tiles, and vectors likewise. A product reads float16. */
typedef struct {
    void *data;
    int32_t pitch; /* in elements */
    bool is_half;
} ps_gpu_buffer;

/* A product may read, and then ignore, this many float16 rows past the last one. */
enum { PS_GPU_SPARE_ROWS = 127 };
enum { PS_GPU_MAX_NORM_WIDTH = 16384 };

/* The narrow product takes up to this many generated rows. Its float16 inputs are stored in the
 * order of its loads (fragment_slot), so whatever writes them must know that it will run. */
enum { PS_GPU_NARROW_ROWS = 16 };

static inline bool ps_gpu_is_narrow(ps_row_kind kind, int32_t n_rows)
{
    return kind == PS_ROWS_GENERATED && n_rows <= PS_GPU_NARROW_ROWS;
}

typedef struct {
    ps_norm_kind kind;
    float epsilon;
    const float *weight, *bias;
    int32_t n_groups;
} ps_gpu_norm;

typedef struct {
    ps_gpu_matrix table;
    const ps_gpu_row *rows;
    int32_t *histories; /* a token that the host gave is written there */
    int32_t history_pitch, row_lag;
    int32_t first_token; /* of the table; a token outside it has zeros */
    bool add_position;   /* adds the position's row instead of writing the token's */
    float gain;
    const float *segments; /* NULL, or [2, the table's inputs] to add as well */
    ps_gpu_buffer output;
} ps_gpu_embed_args;

void ps_gpu_embed(ps_gpu_device *device, const ps_gpu_embed_args *args, int32_t n_rows);

/* Consecutive rows that go through one expert. */
typedef struct {
    int32_t expert, first_row, n_rows;
} ps_gpu_group;

typedef struct {
    const char *start;
    size_t n_bytes;
} ps_gpu_region;

typedef struct {
    ps_gpu_matrix matrix;
    size_t expert_stride; /* bytes from one expert's matrix to the next; `matrix` is the first */
    /* NULL, or `n_groups` of up to `group_rows` rows, which take the place of `n_rows`. An earlier
     * kernel writes them, and leaves the last ones empty. */
    const ps_gpu_group *groups;
    int32_t n_groups, group_rows;
    ps_row_kind kind;
    int32_t n_rows;
    ps_gpu_buffer input;       /* float32 with a norm, else float16 */
    const int32_t *input_rows; /* with a norm, which rows to read; NULL for the first n_rows */
    ps_gpu_norm norm;
    const float *bias; /* of experts: one after another, without padding */
    float gain;
    ps_activation activation;
    float limit;
    bool accumulate;
    ps_gpu_buffer output;
    int32_t output_column;
    uint16_t *normed;    /* scratch, [n_rows, input.pitch] */
    float *partials;     /* scratch, [n_slices, n_rows, row_tiles * 16], for sliced wide products */
    ps_gpu_region ahead; /* weights that are read soon, of which some may be fetched into L2 */
    bool follows_product; /* the launch before it is a product's */
    bool is_copy;         /* the matrix stands in for a quantised one, whose bits it must give */
} ps_gpu_product_args;

void ps_gpu_product(ps_gpu_device *device, const ps_gpu_product_args *args, unsigned stages);

/* ---- Experts ---- */

typedef struct {
    int32_t expert; /* its place among the held ones, or PS_NONE if another rank has it */
    float weight;
    int32_t place; /* among its expert's rows, and after the gather among all */
} ps_gpu_pick;

enum { PS_GPU_MIN_GROUP_ROWS = 8 };

/* The most groups that `n_rows` rows can form. */
static inline int32_t ps_gpu_max_groups(const ps_expert_rule *rule, int32_t n_rows,
                                        int32_t group_rows)
{
    const int32_t n_chosen = n_rows * rule->n_chosen, n_used = PS_MIN(n_chosen, rule->n_experts);
    return n_used + (n_chosen - n_used) / group_rows +
           rule->n_shared * PS_CEIL_DIV(n_rows, group_rows);
}

typedef struct {
    /* `up` goes from the residual, with the norm, to scratch of float16 with a row for each pick.
     * `down` goes from there to scratch of float32, likewise. */
    ps_gpu_product_args up, down;
    ps_expert_rule rule;
    /* As ps_experts_place and ps_experts_held, but a whole plan has 1 rank. */
    int32_t rank, n_ranks, n_held;
    ps_gpu_buffer output; /* the residual, or with several ranks a partial sum */
    ps_gpu_buffer logits;
    const float *score_bias;
    const ps_gpu_row *rows;
    uint32_t *times_chosen; /* [rule.n_experts], since the load */

    /* Scratch */
    ps_gpu_pick *picks;   /* [n_rows, picks] */
    uint16_t *gathered;   /* [n_rows * picks, the residual's pitch] */
    int32_t *expert_rows; /* a count for each expert, zero between ops */
    ps_gpu_group *groups;
} ps_gpu_experts_args;

void ps_gpu_experts(ps_gpu_device *device, const ps_gpu_experts_args *args, unsigned stages);

#ifdef __cplusplus
}
#endif

#endif
