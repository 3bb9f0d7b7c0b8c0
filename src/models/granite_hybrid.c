/* Granite 4: each layer has Mamba-2 or attention, and then experts beside a shared MLP. Constants
 * scale the embedding, the scores, each block's result and the logits. */
#include <string.h>

#include "models/family.h"

#define MIN_MULTIPLIER 1e-9
#define MAX_MULTIPLIER 1e9

typedef struct {
    int32_t width, n_layers;
    float epsilon, gain;
    ps_attention_op attention;
    bool attention_bias;
    ps_mixture mixture; /* without experts, only its shared MLP */
} granite;

static float multiplier(const ps_config *config, const char *key)
{
    return (float)ps_config_real(config, key, 1, MIN_MULTIPLIER, MAX_MULTIPLIER);
}

static bool is_attention(const ps_config *config, const granite *model, int32_t layer)
{
    const char *type = ps_family_layer_type(config, model->n_layers, layer);
    if (!type)
        return false;
    if (strcmp(type, "attention") == 0 || strcmp(type, "full_attention") == 0)
        return true;
    if (strcmp(type, "mamba") != 0 && strcmp(type, "linear_attention") != 0)
        ps_family_refuse_layer_type(config, type);
    return false;
}

static ps_mamba read_mamba(const ps_config *config, int32_t width)
{
    const ps_mamba_keys keys = {"mamba_n_heads", "mamba_n_groups",  "mamba_d_state",
                                "mamba_d_conv",  "mamba_conv_bias", "mamba_proj_bias"};
    const char *text = ps_json_get_string(config->object, "mamba_d_head");
    if (ps_config_has(config, "mamba_d_head") && !(text && strcmp(text, "auto") == 0))
        return ps_family_read_mamba(
            config, keys, ps_config_integer(config, "mamba_d_head", 1, 1, PS_MAX_HEAD_SIZE));
    const int32_t inner_width = ps_config_integer(config, "mamba_expand", 2, 1, 16) * width;
    const int32_t n_heads = ps_config_integer(config, keys.n_heads, PS_REQUIRED, 1, PS_MAX_HEADS);
    return ps_family_read_mamba(config, keys,
                                ps_family_head_size(config, "hidden_size", inner_width, n_heads));
}

static ps_mixture read_mixture(const ps_config *config)
{
    ps_mixture mixture = {
        .router = "block_sparse_moe.router.layer",
        .published = {.up = "block_sparse_moe.input_linear",
                      .down = "block_sparse_moe.output_linear",
                      .joined = true},
        .mlx = {"block_sparse_moe.switch_mlp.gate_proj", "block_sparse_moe.switch_mlp.up_proj",
                "block_sparse_moe.switch_mlp.down_proj"},
        .mlx_router = PS_MLX_8_BITS,
        .shared.modules = {.up = "shared_mlp.input_linear",
                           .down = "shared_mlp.output_linear",
                           .joined = true},
    };
    mixture.activation = mixture.shared.activation =
        ps_family_activation(config, "hidden_act", "silu");
    if (ps_config_integer(config, "num_local_experts", PS_REQUIRED, 0, PS_MAX_EXPERTS) > 0) {
        mixture.rule = ps_family_softmax_rule(config, "num_local_experts", true);
        mixture.width =
            ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    }
    mixture.shared.width = ps_config_integer(config, "shared_intermediate_size", 1024,
                                             mixture.rule.n_experts == 0, PS_MAX_WIDTH);
    return mixture;
}

/* Without experts, mlx-lm splits and renames the shared MLP. */
static void add_lone_mlp(ps_builder *builder, const ps_block *block, ps_mlp mlp)
{
    const ps_mlp_modules mlx = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", false};
    const int32_t up = builder->plan->n_weights;
    if (ps_builder_has_module(builder, mlx.up))
        mlp.modules = mlx;
    ps_family_mlp(builder, block, &mlp);
    ps_family_mlx_mlp(builder, &mlx, up, up + 1, 0);
}

static void add_layer(ps_builder *builder, const ps_config *config, const granite *model,
                      int32_t layer)
{
    const ps_block first =
        ps_family_block(builder, "input_layernorm", model->width, model->epsilon, model->gain);
    if (is_attention(config, model, layer)) {
        const ps_attention_modules modules = {.prefix = "self_attn",
                                              .qkv_bias = model->attention_bias,
                                              .output_bias = model->attention_bias};
        ps_family_attention(builder, &first, modules, model->attention);
    } else {
        if (model->mixture.activation != PS_ACTIVATION_SILU)
            ps_config_refuse(config, "hidden_act"); /* it would also follow the convolution */
        const ps_mamba mamba = read_mamba(config, model->width);
        ps_family_mamba(builder, &first, "mamba", &mamba);
    }

    const ps_block second = ps_family_block(builder, "post_attention_layernorm", model->width,
                                            model->epsilon, model->gain);
    const ps_mlp_modules apart = {"shared_mlp.gate_proj", "shared_mlp.up_proj",
                                  "shared_mlp.down_proj", false}; /* as in GGUF */
    ps_mixture mixture = model->mixture;
    if (ps_builder_has_module(builder, apart.up))
        mixture.shared.modules = apart;
    if (mixture.rule.n_experts > 0)
        ps_family_mixture(builder, &second, &mixture);
    else
        add_lone_mlp(builder, &second, mixture.shared);
}

void ps_granite_hybrid_build(ps_builder *builder, const ps_config *config)
{
    granite model = {0};
    const int32_t vocab_size =
        ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    model.width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.n_layers = ps_config_integer(config, "num_hidden_layers", PS_REQUIRED, 1, PS_MAX_LAYERS);
    model.epsilon = (float)ps_config_real(config, "rms_norm_eps", 1e-6, 0, 1);
    model.gain = multiplier(config, "residual_multiplier");
    model.mixture = read_mixture(config);
    model.attention = ps_family_heads(config, model.width, 0);
    model.attention.scale = multiplier(config, "attention_multiplier");
    model.attention_bias = ps_config_flag(config, "attention_bias", false);
    builder->plan->max_positions =
        ps_config_integer(config, "max_position_embeddings", 2048, 1, PS_MAX_POSITIONS);
    const char *positions = ps_config_text(config, "position_embedding_type", "nope");
    if (strcmp(positions, "rope") == 0)
        ps_family_rope(builder, config, 10000, &model.attention);
    else if (strcmp(positions, "nope") != 0)
        ps_config_refuse(config, "position_embedding_type");

    ps_builder_scope(builder, PS_NONE, "model.");
    const int32_t table = ps_builder_matrix(builder, "embed_tokens", vocab_size, model.width);
    const ps_block last = ps_family_block(builder, "norm", model.width, model.epsilon, 1);
    const ps_embed_op embed = {table, PS_NONE, multiplier(config, "embedding_multiplier"),
                               .segments = PS_NONE};
    ps_builder_embed(builder, embed, last.residual);
    for (int32_t layer = 0; layer < model.n_layers; layer++) {
        ps_builder_scope(builder, layer, "model.layers.%d.", layer);
        add_layer(builder, config, &model, layer);
    }
    ps_builder_head(builder, last.residual, last.norm, table,
                    ps_config_flag(config, "tie_word_embeddings", false),
                    1 / multiplier(config, "logits_scaling"));
}
