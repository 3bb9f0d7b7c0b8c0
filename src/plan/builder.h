/* Builds a plan, op by op, for a family's file.
 *
 * Errors are sticky and shared with the config's readers: after the first, calls add nothing, and
 * ps_builder_finish reports it. A family's file therefore checks nothing. */
#ifndef PS_PLAN_BUILDER_H
#define PS_PLAN_BUILDER_H

#include "format/stretch.h"
#include "plan/plan.h"
#include "plan/tensors.h"

/* Limits on a config's sizes, which also keep every width within an int32_t. */
enum {
    PS_MAX_LAYERS = 1024,
    PS_MAX_HEADS = 1024,
    PS_MAX_WIDTH = 1 << 18,
    PS_MAX_VOCAB = 1 << 22,
    PS_MAX_POSITIONS = 1 << 27,
};

/* How mlx-lm's conversion stores a matrix. It spares some families' routers. */
typedef enum { PS_MLX_AS_ASKED, PS_MLX_8_BITS, PS_MLX_FLOATS } ps_mlx_precision;

/* A module that mlx-lm names, arranges or quantises in a way of its own, for models/quantize.c. */
typedef struct ps_mlx_module {
    char name[192];
    int32_t weight;
    int32_t n_stacked;         /* above 0, a leading axis over so many weights from `weight` on */
    int32_t first_row, n_rows; /* of each weight */
    ps_mlx_precision precision;
    /* Unless NULL, it is no matrix but what `vector` has of this tensor, and the name is whole. Its
     * rows are values, and a stack cuts the vector into equal parts. */
    const ps_tensor *source;
    int32_t vector;
} ps_mlx_module;

/* Starts zeroed, but for `source`, `stretch` and an empty `plan` from calloc. */
typedef struct {
    ps_tensor_source source;
    ps_rope_stretch stretch;
    bool has_rope;
    bool from_gguf;       /* the tensors' values are as llama.cpp's conversion leaves them */
    bool ties_head;       /* a multimodal model's outer config says so */
    float norm_offset;    /* added to a checkpoint's weights of the RMS norms that follow */
    bool mlx_adds_offset; /* and its conversion stores the sums */
    bool pools;           /* the plan ends with a pool op in place of a head */
    ps_plan *plan;
    size_t ops_capacity, buffers_capacity, weights_capacity, vectors_capacity;
    size_t vector_bytes;
    int32_t layer;
    char scope[96];
    ps_mlx_module *mlx_modules; /* the caller frees them, even after an error */
    size_t n_mlx_modules, mlx_modules_capacity;
} ps_builder;

/* A linear module: the tensor NAME.weight, and perhaps NAME.bias. */
typedef struct {
    const char *name;
    int32_t rows;
    /* Above 0 the tensors have so many rows, of which `walk` takes `rows`. */
    int32_t stored_rows;
    ps_row_walk walk;
} ps_module;

enum { PS_PRODUCT_MAX_MODULES = 6 };

/* As ps_product_op, with modules in place of a weight and a bias. */
typedef struct {
    const char *role;
    int32_t input, output;
    ps_norm norm;
    ps_module modules[PS_PRODUCT_MAX_MODULES]; /* stacked; the first without a name ends them */
    bool has_bias;
    bool first_bias_only; /* the other modules have none */
    bool transposed;      /* floats are stored [columns, rows] */
    ps_activation activation;
    bool gated, accumulate;
    float gain; /* 0 means 1 */
    bool precise;
    bool is_router; /* its result is precise, and random weights for it are floats */
} ps_product;

/* The ops that follow belong to `layer`, or PS_NONE, and their tensors' names start so. */
void ps_builder_scope(ps_builder *builder, int32_t layer, const char *format, ...) PS_PRINTF(3);
/* The checkpoint's tensor of this name in the scope, or NULL. */
const ps_tensor *ps_builder_tensor(const ps_builder *builder, const char *name);
/* Whether it has a tensor of this whole name, or in the scope MODULE.weight or MODULE.bias. */
bool ps_builder_has(const ps_builder *builder, const char *name);
bool ps_builder_has_module(const ps_builder *builder, const char *module);
bool ps_builder_has_bias(const ps_builder *builder, const char *module);
bool ps_builder_failed(const ps_builder *builder);
/* Lets the tensors whose whole names start so go unused. */
void ps_builder_pass_over(ps_builder *builder, const char *prefix);

/* Each returns an index in the plan. The same name and width give the same buffer. */
int32_t ps_builder_buffer(ps_builder *builder, const char *name, int32_t width);
int32_t ps_builder_matrix(ps_builder *builder, const char *module, int32_t rows, int32_t columns);
int32_t ps_builder_constants(ps_builder *builder, const float *values, int32_t size);
/* The tensor of this name, or zeros for NULL. */
int32_t ps_builder_vector(ps_builder *builder, const char *name, int32_t size,
                          ps_random_range range);
/* One vector from a tensor [count, stored_rows] of biases for each module: for each of the `count`,
 * those of all modules in turn. The names are whole but for the scope. */
int32_t ps_builder_stacked_biases(ps_builder *builder, const ps_module *tensors, int32_t n_tensors,
                                  int32_t count);
/* A depthwise convolution's weight, as a mixer takes it. */
int32_t ps_builder_taps(ps_builder *builder, const char *name, int32_t channels, int32_t n_taps);

/* For weights that are not simply modules: find the parts, stack them, add the result. */
ps_weight_part ps_builder_part(ps_builder *builder, const char *module, ps_stored_shape stored);
ps_weight ps_builder_stack(const ps_weight_part *parts, int32_t n_parts, int32_t columns);
int32_t ps_builder_weight(ps_builder *builder, ps_weight weight);
/* Notes that mlx-lm keeps these rows as the module `name` in the scope. */
void ps_builder_mlx_module(ps_builder *builder, const char *name, ps_mlx_module module);

/* Reads MODULE.weight and, for a layer norm, MODULE.bias. */
ps_norm ps_builder_norm(ps_builder *builder, ps_norm_kind kind, const char *module, int32_t size,
                        float epsilon);
/* One RMS norm of two halves, each of `size` and with a module of its own. */
ps_norm ps_builder_norm_pair(ps_builder *builder, const char *first, const char *second,
                             int32_t size, float epsilon);

void ps_builder_embed(ps_builder *builder, ps_embed_op embed, int32_t output);
/* One op for each run of modules that share a format, so that none is widened, unless gated. */
void ps_builder_product(ps_builder *builder, ps_product product);
void ps_builder_attention(ps_builder *builder, ps_attention_op attention, int32_t input,
                          int32_t output);
void ps_builder_latent(ps_builder *builder, ps_latent_op latent, int32_t input, int32_t output);
void ps_builder_indexer(ps_builder *builder, ps_indexer_op indexer, int32_t input);
void ps_builder_mixer(ps_builder *builder, ps_mixer_op mixer, int32_t input, int32_t output);
void ps_builder_experts(ps_builder *builder, ps_experts_op experts, int32_t residual);
void ps_builder_norm_op(ps_builder *builder, ps_norm_op norm, int32_t input, int32_t output);
void ps_builder_gate(ps_builder *builder, ps_gate_op gate, int32_t input, int32_t output);
void ps_builder_keep(ps_builder *builder, ps_norm norm, int32_t input);
void ps_builder_recall(ps_builder *builder, ps_recall_op recall, int32_t output);
/* The last op of a plan that pools; models/pooling.c then says how. `table` is its embedding. */
void ps_builder_pool(ps_builder *builder, int32_t input, ps_norm norm, int32_t table);
/* The target's last ops: logits by lm_head or, when `tied`, by the embedding `table`, then the
 * draw. If the builder `pools`, that op instead. */
void ps_builder_head(ps_builder *builder, int32_t input, ps_norm norm, int32_t table, bool tied,
                     float gain);
/* After that: the logits become limit * tanh(logit / limit). */
void ps_builder_cap_logits(ps_builder *builder, float limit);
/* Ends an MTP layer, which is all that was added since, with the target's head. */
void ps_builder_mtp_head(ps_builder *builder, int32_t input, ps_norm norm, bool reuses_choices);

/* Hands over the plan, or frees it and returns the first error. */
ps_status ps_builder_finish(ps_builder *builder, ps_plan **plan);

#endif
