/* Gemma 3: each block has a norm after it as well as before, and each norm multiplies by 1 + its
 * weight. Most layers see only a window, and those have a rope of their own. */
#include <math.h>

#include "models/family.h"

/* A multimodal release's "text_config" has only the keys that differ from these. */
static const ps_config_default DEFAULTS[] = {
    {"vocab_size", 262208},    {"hidden_size", 2304},         {"intermediate_size", 9216},
    {"num_hidden_layers", 26}, {"num_attention_heads", 8},    {"num_key_value_heads", 4},
    {"rope_theta", 1e6},       {"rope_local_base_freq", 1e4}, {NULL, 0}};

static ps_block block(ps_builder *builder, const ps_decoder *model, const char *before,
                      const char *after)
{
    ps_block normed = ps_decoder_block(builder, model, before);
    normed.post_norm = ps_builder_norm(builder, PS_NORM_RMS, after, model->width, model->epsilon);
    return normed;
}

static void add_layer(ps_builder *builder, const ps_decoder *model, int32_t layer, void *user)
{
    const ps_attention_op *windowed = user;
    const bool has_bias = model->options.qkv_bias;
    const ps_attention_modules modules = {"self_attn", has_bias, has_bias, .head_norms = true};
    const bool is_full = ps_decoder_is_full(model, layer, "sliding_attention");
    const ps_block first = block(builder, model, "input_layernorm", "post_attention_layernorm");
    ps_family_attention(builder, &first, modules, is_full ? model->attention : *windowed);
    const ps_block second =
        block(builder, model, "pre_feedforward_layernorm", "post_feedforward_layernorm");
    ps_family_mlp(builder, &second, &model->mlp);
}

/* As in transformers, "attn_logit_softcapping" changes nothing. */
void ps_gemma3_build(ps_builder *builder, const ps_config *given)
{
    ps_config config = *given;
    config.defaults = DEFAULTS;
    const ps_decoder_options options = {
        .default_positions = 131072,
        .default_head_size = 256,
        .qkv_bias = ps_config_flag(&config, "attention_bias", false),
        .activation_key = "hidden_activation",
        .default_activation = "gelu_pytorch_tanh",
        .full_period = ps_config_integer(&config, "sliding_window_pattern", 6, 1, INT32_MAX),
    };
    ps_decoder model = ps_decoder_read(builder, &config, options);
    model.tied = ps_config_flag(&config, "tie_word_embeddings", true);
    model.embedding_gain = sqrtf((float)model.width);
    model.attention.scale =
        (float)(1 / sqrt(ps_config_real(&config, "query_pre_attn_scalar", 256, 1e-6, 1e12)));
    ps_attention_op windowed = model.attention;
    windowed.window = ps_decoder_window(&config);
    ps_family_rope_pair(builder, &config, &model.attention, &windowed);

    builder->norm_offset = builder->from_gguf ? 0 : 1;
    ps_decoder_add(builder, &model, add_layer, &windowed);
    const char *cap = "final_logit_softcapping";
    if (ps_config_has(&config, cap))
        ps_builder_cap_logits(builder,
                              (float)ps_config_real(&config, cap, PS_REQUIRED, 1e-6, 1e12));
}
