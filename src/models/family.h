/* The families, and the pieces that their files share. Errors are sticky: see plan/builder.h. */
#ifndef PS_MODELS_FAMILY_H
#define PS_MODELS_FAMILY_H

#include "plan/builder.h"

/* Reads a config and emits its plan. model.c lists them by "model_type". */
typedef void ps_family_fn(ps_builder *builder, const ps_config *config);

ps_family_fn ps_gpt2_build, ps_llama_build, ps_mistral_build, ps_qwen2_build, ps_qwen3_build;

/* ---- pieces.c ---- */

ps_activation ps_family_activation(const ps_config *config, const char *key, const char *fallback);
/* The size of each of `n_heads` that share a width, whose key is `width_key`. */
int32_t ps_family_head_size(const ps_config *config, const char *width_key, int32_t width,
                            int32_t n_heads);

/* The activations of a dense model, as indices of the plan's buffers. */
typedef struct {
    int32_t residual, qkv, attended, hidden;
} ps_dense_buffers;

ps_dense_buffers ps_family_buffers(ps_builder *builder, int32_t width, int32_t mlp_width,
                                   const ps_attention_op *attention);

/* ---- rope.c ---- */

/* Gives `attention` the config's rope. A scaling may change the plan's max_positions. */
void ps_family_rope(ps_builder *builder, const ps_config *config, ps_attention_op *attention);

/* ---- decoder.c ---- */

/* How a family differs from the plain decoder of RMS norms, rope and a gated MLP. */
typedef struct {
    int32_t default_positions;
    int32_t default_head_size; /* 0: the width over the heads */
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms;
    /* The window, or 0, of the layers that "layer_types" marks or else of those from this one. */
    int32_t window, first_windowed_layer;
} ps_decoder_options;

void ps_decoder_build(ps_builder *builder, const ps_config *config, ps_decoder_options options);
/* "sliding_window": null means none, but a missing key means 4096. */
int32_t ps_decoder_window(const ps_config *config);
/* Qwen's window, which counts only under "use_sliding_window". */
void ps_decoder_optional_window(const ps_config *config, ps_decoder_options *options);

#endif
