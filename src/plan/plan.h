/* A model as data: a static list of coarse ops, which every back end walks. */
#ifndef PS_PLAN_PLAN_H
#define PS_PLAN_PLAN_H

#include "format/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Ops name buffers, weights and vectors by their index in the plan. */
enum { PS_NONE = -1 };
enum { PS_MAX_HEAD_SIZE = 256 };

/* Norm weights, biases and rope frequencies: small, so they are read when the plan is built. */
typedef struct {
    int32_t size;
    float *values;
} ps_vector;

/* Activations, [rows of the step, width]. Every layer uses the same few. */
typedef struct {
    int32_t width;
} ps_activation_buffer;

typedef enum { PS_NORM_NONE, PS_NORM_RMS, PS_NORM_LAYER } ps_norm_kind;

typedef struct {
    ps_norm_kind kind;
    float epsilon;
    int32_t weight; /* vector */
    int32_t bias;   /* vector or PS_NONE */
} ps_norm;

typedef enum {
    PS_ACTIVATION_NONE,
    PS_ACTIVATION_SILU,
    PS_ACTIVATION_GELU_TANH,
    PS_ACTIVATION_GELU_ERF,
} ps_activation;

/* output = table[token] + position_table[position] */
typedef struct {
    int32_t table;          /* weight; a tied head names the same one */
    int32_t position_table; /* weight or PS_NONE */
} ps_embed_op;

/* y = weight . norm(input) + bias. The result is activation(y) or, when gated,
 * activation(first half of y) * second half of y. A gated weight has no other use. */
typedef struct {
    ps_norm norm;
    int32_t weight;
    int32_t bias; /* vector of the weight's rows, or PS_NONE */
    ps_activation activation;
    bool gated;
    bool accumulate;       /* adds the result to the output: a residual connection */
    int32_t output_column; /* where the result starts in the output's rows */
} ps_product_op;

/* An input row is [queries | keys | values], head after head. Each query and key head is normed,
 * then turned; keys and values go to the cache; the output is [n_heads, head_size]. Query head h
 * reads key-value head h / (n_heads / n_kv_heads). */
typedef struct {
    int32_t n_heads, n_kv_heads, head_size;
    float scale;                  /* of the scores */
    int32_t window;               /* position p sees p - window + 1 to p; 0: all up to p */
    ps_norm query_norm, key_norm; /* RMS over one head, or none */
    /* A vector of n frequencies, or PS_NONE. Elements i < n and i + n of a head turn by the
     * float32 product position * frequency[i], with cosine and sine times rope_gain. */
    int32_t rope;
    float rope_gain;
} ps_attention_op;

typedef enum {
    PS_OP_EMBED,
    PS_OP_PRODUCT,
    PS_OP_ATTENTION, /* each has its own part of every cache page */
    PS_OP_LOGITS,    /* a product over only the step's output rows, into the logits */
    PS_OP_SAMPLE,    /* one token for each row of the logits */
} ps_op_kind;

typedef struct {
    ps_op_kind kind;
    const char *role;      /* "qkv", "attention", "mlp_down": the same in every layer */
    int32_t layer;         /* or PS_NONE */
    int32_t input, output; /* buffers, never the same one; PS_NONE for tokens and logits */
    union {
        ps_embed_op embed;
        ps_product_op product; /* also of PS_OP_LOGITS */
        ps_attention_op attention;
    };
} ps_op;

/* Starts with PS_OP_EMBED and ends with PS_OP_LOGITS and PS_OP_SAMPLE. Immutable once built. */
typedef struct ps_plan {
    int32_t vocab_size;
    int32_t max_positions; /* the longest sequence that the config allows */
    int32_t n_ops, n_buffers, n_weights, n_vectors;
    ps_op *ops;
    ps_activation_buffer *buffers;
    ps_weight *weights;
    ps_vector *vectors;
} ps_plan;

void ps_plan_destroy(ps_plan *plan);

/* Bytes of all weights, as their formats store them. */
size_t ps_plan_weight_bytes(const ps_plan *plan);
/* Bytes of weights that one step reads: those of its products. */
size_t ps_plan_step_weight_bytes(const ps_plan *plan);
/* Bytes of a 16-bit cache that one row reads when it sees `n_positions`, windows considered. */
size_t ps_plan_cache_read_bytes(const ps_plan *plan, int32_t n_positions);

#ifdef __cplusplus
}
#endif

#endif
