/* The families, and the pieces that their files share. Errors are sticky: see plan/builder.h. */
#ifndef PS_MODELS_FAMILY_H
#define PS_MODELS_FAMILY_H

#include "plan/builder.h"

/* Reads a config and emits its plan. families.c lists them by "model_type". */
typedef void ps_family_fn(ps_builder *builder, const ps_config *config);

ps_family_fn ps_deepseek_v3_build, ps_deepseek_v32_build, ps_gemma3_build, ps_glm_moe_dsa_build,
    ps_gpt2_build, ps_gpt_oss_build, ps_granite_hybrid_build, ps_llama_build, ps_mistral_build,
    ps_mixtral_build, ps_nemotron_h_build, ps_phi3_build, ps_qwen2_build, ps_qwen3_build,
    ps_qwen3_5_build, ps_qwen3_5_moe_build, ps_qwen3_moe_build, ps_qwen3_next_build;
/* Encoders, which always pool. */
ps_family_fn ps_bert_build, ps_roberta_build;

/* What builds the config's model, or of a multimodal one the text part. NULL after an error. */
ps_family_fn *ps_family_find(const ps_config *config);
/* Of a whole config: whether the model has more than a text part, that part's keys, and its family.
 */
bool ps_family_is_multimodal(const ps_config *config);
ps_config ps_family_text_config(const ps_config *config);
const char *ps_family_model_type(const ps_config *config);

/* A block of a layer: residual += gain * block(norm(residual)), or with a post_norm that of the
 * block's result. */
typedef struct {
    int32_t residual, width;
    ps_norm norm;
    float gain;
    ps_norm post_norm; /* only attention and an MLP take one */
} ps_block;

/* A module's name within the builder's scope. */
typedef struct {
    char text[96];
} ps_name;

/* ---- pieces.c ---- */

ps_name ps_family_name(const char *format, ...) PS_PRINTF(1);
/* A list's item, or "" unless that is there and a string. */
const char *ps_family_word(json_object *list, size_t index);
/* The layer's word in "layer_types"; NULL without that key, and "" after an error. */
const char *ps_family_layer_type(const ps_config *config, int32_t n_layers, int32_t layer);
void ps_family_refuse_layer_type(const ps_config *config, const char *type);
ps_activation ps_family_activation(const ps_config *config, const char *key, const char *fallback);
/* The size of each of `n_heads` that share a width, whose key is `width_key`. */
int32_t ps_family_head_size(const ps_config *config, const char *width_key, int32_t width,
                            int32_t n_heads);
/* Attention without rope, from the usual keys. A `head_size` of 0 is the width over the heads. */
ps_attention_op ps_family_heads(const ps_config *config, int32_t width, int32_t head_size);
/* A block with the RMS norm NORM.weight. */
ps_block ps_family_block(ps_builder *builder, const char *norm, int32_t width, float epsilon,
                         float gain);

/* The modules PREFIX.q_proj, k_proj, v_proj and o_proj, and with head_norms q_norm and k_norm. */
typedef struct {
    const char *prefix;
    bool qkv_bias, output_bias, head_norms;
    bool joined; /* qkv_proj stands for the first three */
    bool gated;  /* q_proj gives each head's query and then the gates of its output */
    bool sinks;  /* the tensor PREFIX.sinks */
} ps_attention_modules;

void ps_family_attention(ps_builder *builder, const ps_block *block, ps_attention_modules modules,
                         ps_attention_op attention);

/* An MLP's modules. Without `gate` it has none, unless `up` is `joined`: gates, then values. */
typedef struct {
    const char *gate, *up, *down;
    bool joined;
} ps_mlp_modules;

typedef struct {
    ps_mlp_modules modules;
    int32_t width; /* 0: there is no MLP */
    ps_activation activation;
    bool has_bias;
} ps_mlp;

/* Its two products. Other ops of the block may come between them. */
void ps_family_mlp_up(ps_builder *builder, const ps_block *block, const ps_mlp *mlp);
void ps_family_mlp_down(ps_builder *builder, const ps_block *block, const ps_mlp *mlp);
void ps_family_mlp(ps_builder *builder, const ps_block *block, const ps_mlp *mlp);
/* Notes mlx-lm's `names` for the weights `up` and `down` of an MLP, or for a stack from each on. */
void ps_family_mlx_mlp(ps_builder *builder, const ps_mlp_modules *names, int32_t up, int32_t down,
                       int32_t n_stacked);

/* ---- experts.c ---- */

typedef struct {
    const char *router;
    const char *score_bias; /* a tensor, or NULL */
    /* The published layout: a module EACH.N.NAME for each expert, or without `each` all stacked. */
    const char *each;
    ps_mlp_modules published;
    ps_mlp_modules mlx; /* stacked */
    /* transformers' own layout, if checkpoints have it: two stacks without ".weight", the first
     * with gates and values. Without a published layout it stands for that. */
    struct {
        const char *up, *down;
        bool transposed;
        bool interleaved; /* a gate, its value, the next gate */
    } fused;
    ps_mlx_precision mlx_router;
    ps_expert_rule rule;
    int32_t width;
    ps_activation activation;
    float limit;
    bool has_bias; /* the router and the stacked experts, without shared ones */
    ps_mlp shared;
    const char *shared_gate; /* a module of one row, whose sigmoid weighs `shared`, or NULL */
} ps_mixture;

typedef struct {
    double gain;
    int32_t n_groups, n_kept_groups;
} ps_sigmoid_defaults;

/* A softmax over the experts that `count_key` counts, of which "num_experts_per_tok" are chosen. */
ps_expert_rule ps_family_softmax_rule(const ps_config *config, const char *count_key,
                                      bool normalise);
/* DeepSeek's sigmoid scores in groups, from "n_routed_experts" and its neighbours. */
ps_expert_rule ps_family_sigmoid_rule(const ps_config *config, ps_sigmoid_defaults defaults);
/* The names of Qwen's router and routed experts. */
ps_mixture ps_family_qwen_mixture(void);
/* Qwen's layers with experts: all but those that the config excepts. */
bool ps_family_qwen_is_sparse(const ps_config *config, int32_t layer);
void ps_family_mixture(ps_builder *builder, const ps_block *block, const ps_mixture *mixture);

/* ---- mamba.c ---- */

/* Where a family's config has Mamba-2's sizes and options. */
typedef struct {
    const char *n_heads, *n_groups, *state_size, *n_taps, *conv_bias, *projection_bias;
} ps_mamba_keys;

typedef struct {
    ps_mixer_op mixer; /* without its vectors */
    int32_t n_taps;
    bool conv_bias, projection_bias;
    int32_t norm_groups;
} ps_mamba;

/* Its norm has one group. */
ps_mamba ps_family_read_mamba(const ps_config *config, ps_mamba_keys keys, int32_t head_size);
/* The mixer with its vectors: PREFIX.conv1d, dt_bias, A_log and, unless it is a delta net, D. */
ps_mixer_op ps_family_mixer(ps_builder *builder, const char *prefix, const ps_mamba *mamba);
/* The modules PREFIX.in_proj, conv1d, norm and out_proj. */
void ps_family_mamba(ps_builder *builder, const ps_block *block, const char *prefix,
                     const ps_mamba *mamba);

/* ---- latent.c ---- */

/* Latent attention. Its ops still lack what differs between layers. */
typedef struct {
    ps_latent_op attention;
    ps_indexer_op indexer; /* zeroed if the model has none */
    int32_t query_rank;    /* 0: one matrix gives the queries */
    bool has_bias;
} ps_latent;

ps_latent ps_family_read_latent(ps_builder *builder, const ps_config *config);
/* Makes it sparse. `adjacent` is the default for the indexer's rope. */
void ps_family_read_indexer(const ps_config *config, bool adjacent, ps_latent *latent);
/* The modules under "self_attn". Unless it `chooses`, it attends where the last indexer said. */
void ps_family_latent(ps_builder *builder, const ps_block *block, const ps_latent *latent,
                      bool chooses);

/* ---- rope.c ---- */

/* Gives `attention` the config's rope, with the builder's stretch. A scaling may change the plan's
 * max_positions. */
void ps_family_rope(ps_builder *builder, const ps_config *config, double default_theta,
                    ps_attention_op *attention);
/* For a family whose windowed layers have a rope of their own, which nothing stretches. The
 * config's defaults must have "rope_theta" and "rope_local_base_freq". */
void ps_family_rope_pair(ps_builder *builder, const ps_config *config, ps_attention_op *full,
                         ps_attention_op *windowed);
/* As ps_family_rope. YaRN also changes the scale. */
void ps_family_latent_rope(ps_builder *builder, const ps_config *config, ps_latent_op *latent);
/* Once the plan is built: refuses a stretch that found no rope. */
void ps_family_check_stretched(const ps_builder *builder, const ps_config *config);

/* ---- decoder.c ---- */

/* How a family differs from the plain decoder of RMS norms, rope and a gated MLP. */
typedef struct {
    int32_t default_positions;
    int32_t default_head_size;             /* 0: the width over the heads */
    double default_theta, default_epsilon; /* 0: 10000 and 1e-6 */
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms, sinks;
    bool joined;                    /* one matrix for q, k and v, and one for gates and values */
    const char *activation_key;     /* NULL: "hidden_act" */
    const char *default_activation; /* NULL: "silu" */
    /* The window, or 0, of the layers that "layer_types" marks or else of those from this one. */
    int32_t window, first_windowed_layer;
    int32_t full_period; /* above 0 and without "layer_types", each such layer has no window */
    /* Takes the MLP's place, in the layers that `is_sparse` names or without it in all. */
    const ps_mixture *mixture;
    bool (*is_sparse)(const ps_config *config, int32_t layer);
} ps_decoder_options;

void ps_decoder_build(ps_builder *builder, const ps_config *config, ps_decoder_options options);

/* The same in two steps, for a family whose layers are its own. */
typedef struct {
    const ps_config *config;
    ps_decoder_options options;
    int32_t vocab_size, width, n_layers;
    float epsilon, embedding_gain;
    bool tied;
    ps_attention_op attention; /* without rope */
    ps_mlp mlp;
} ps_decoder;

typedef void ps_layer_fn(ps_builder *builder, const ps_decoder *model, int32_t layer, void *user);

ps_decoder ps_decoder_read(ps_builder *builder, const ps_config *config,
                           ps_decoder_options options);
/* The embedding, `add_layer` in the scope of each layer, and the head. */
void ps_decoder_add(ps_builder *builder, const ps_decoder *model, ps_layer_fn *add_layer,
                    void *user);
ps_block ps_decoder_block(ps_builder *builder, const ps_decoder *model, const char *norm);
/* Whether a layer has "full_attention" rather than the type `other`, which is NULL without one. */
bool ps_decoder_is_full(const ps_decoder *model, int32_t layer, const char *other);
/* The MLP or the experts. */
void ps_decoder_feed_forward(ps_builder *builder, const ps_decoder *model, int32_t layer);
/* "sliding_window": null means none, but a missing key means 4096 or the config's default. */
int32_t ps_decoder_window(const ps_config *config);
/* Qwen's window, which counts only under "use_sliding_window". */
void ps_decoder_optional_window(const ps_config *config, ps_decoder_options *options);

#endif
