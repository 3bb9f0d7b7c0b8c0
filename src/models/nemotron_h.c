/* Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention without rope, experts
 * or an MLP. Neither of the last two has gates. */
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

/* A letter for each layer. */
typedef struct {
    char kinds[PS_MAX_LAYERS + 1];
} pattern;

static char kind_named(const char *name)
{
    static const struct {
        const char *name;
        char kind;
    } known[] = {{"mamba", 'M'},     {"linear_attention", 'M'}, {"moe", 'E'},
                 {"attention", '*'}, {"full_attention", '*'},   {"mlp", '-'}};
    for (size_t i = 0; i < PS_COUNT(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].kind;
    return '?';
}

/* Releases spell it in letters, and transformers writes a list of names. */
static pattern read_pattern(const ps_config *config)
{
    pattern layers = {{0}};
    json_object *list = ps_json_get(config->object, "layers_block_type");
    const char *key = list ? "layers_block_type" : "hybrid_override_pattern";
    const char *letters = list ? NULL : ps_config_text(config, key, NULL);
    const size_t count = list ? ps_json_length(list) : strlen(letters);
    if (count == 0 || count > PS_MAX_LAYERS) {
        ps_config_fail(config, PS_ERROR_FORMAT, key, "must give 1 to %d layers", PS_MAX_LAYERS);
        return layers;
    }
    for (size_t i = 0; i < count && list; i++)
        layers.kinds[i] = kind_named(ps_family_word(list, i));
    if (!list)
        memcpy(layers.kinds, letters, count);
    const size_t n_known = strspn(layers.kinds, "ME*-");
    if (n_known < count)
        ps_config_fail(config, PS_ERROR_UNSUPPORTED, key,
                       "the kind of layer %zu is not implemented", n_known);
    return layers;
}

static void add_mamba(ps_builder *builder, const ps_config *config, const ps_block *block)
{
    const ps_mamba_keys keys = {"mamba_num_heads", "n_groups",      "ssm_state_size",
                                "conv_kernel",     "use_conv_bias", "use_bias"};
    if (ps_family_activation(config, "mamba_hidden_act", "silu") != PS_ACTIVATION_SILU)
        ps_config_refuse(config, "mamba_hidden_act");
    ps_mamba mamba = ps_family_read_mamba(
        config, keys, ps_config_integer(config, "mamba_head_dim", 64, 1, PS_MAX_HEAD_SIZE));
    mamba.norm_groups = mamba.mixer.n_groups;
    ps_family_mamba(builder, block, "mixer", &mamba);
}

static void add_attention(ps_builder *builder, const ps_config *config, const ps_block *block)
{
    /* The first releases have only this key. */
    const int32_t size = ps_config_integer(config, "attention_head_dim", 128, 1, PS_MAX_HEAD_SIZE);
    /* transformers ignores "attention_bias", and the releases' own code obeys it. */
    const bool has_bias =
        ps_config_flag(config, "attention_bias", false) &&
        (!builder->source.checkpoint || ps_builder_has_bias(builder, "mixer.q_proj"));
    if (ps_config_has(config, "sliding_window"))
        ps_config_refuse(config, "sliding_window");
    ps_family_attention(builder, block,
                        (ps_attention_modules){"mixer", has_bias, .output_bias = has_bias},
                        ps_family_heads(config, block->width, size));
}

static ps_mlp read_mlp(const ps_config *config, const char *width_key, ps_mlp_modules modules)
{
    ps_mlp mlp = {.modules = modules};
    mlp.width = ps_config_integer(config, width_key, PS_REQUIRED, 1, PS_MAX_WIDTH);
    mlp.activation = ps_family_activation(config, "mlp_hidden_act", "relu2");
    mlp.has_bias = ps_config_flag(config, "mlp_bias", false);
    return mlp;
}

static void add_mlp(ps_builder *builder, const ps_config *config, const ps_block *block)
{
    const ps_mlp_modules modules = {.up = "mixer.up_proj", .down = "mixer.down_proj"};
    const ps_mlp mlp = read_mlp(config, "intermediate_size", modules);
    ps_family_mlp(builder, block, &mlp);
}

static void add_experts(ps_builder *builder, const ps_config *config, const ps_block *block)
{
    const ps_mlp_modules shared = {.up = "mixer.shared_experts.up_proj",
                                   .down = "mixer.shared_experts.down_proj"};
    ps_mixture mixture = {
        .router = "mixer.gate",
        .score_bias = "mixer.gate.e_score_correction_bias",
        .each = "mixer.experts",
        .published = {.up = "up_proj", .down = "down_proj"},
        .mlx = {.up = "mixer.switch_mlp.fc1", .down = "mixer.switch_mlp.fc2"},
        .mlx_router = PS_MLX_FLOATS,
    };
    if (ps_config_has(config, "moe_latent_size"))
        ps_config_refuse(config, "moe_latent_size");
    mixture.rule = ps_family_sigmoid_rule(config, (ps_sigmoid_defaults){1, 1, 1});
    mixture.width =
        ps_config_integer(config, "moe_intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    mixture.shared = read_mlp(config, "moe_shared_expert_intermediate_size", shared);
    mixture.activation = mixture.shared.activation;
    ps_family_mixture(builder, block, &mixture);
}

void ps_nemotron_h_build(ps_builder *builder, const ps_config *config)
{
    const int32_t vocab_size =
        ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    const int32_t width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    const float epsilon = (float)ps_config_real(config, "layer_norm_epsilon", 1e-5, 0, 1);
    const pattern layers = read_pattern(config);
    builder->plan->max_positions =
        ps_config_integer(config, "max_position_embeddings", 4096, 1, PS_MAX_POSITIONS);

    ps_builder_scope(builder, PS_NONE, "backbone.");
    const int32_t table = ps_builder_matrix(builder, "embeddings", vocab_size, width);
    const ps_block last = ps_family_block(builder, "norm_f", width, epsilon, 1);
    ps_builder_embed(builder, (ps_embed_op){table, PS_NONE, 1, .segments = PS_NONE}, last.residual);
    for (int32_t layer = 0; layers.kinds[layer]; layer++) {
        ps_builder_scope(builder, layer, "backbone.layers.%d.", layer);
        const ps_block block = ps_family_block(builder, "norm", width, epsilon, 1);
        if (layers.kinds[layer] == 'M')
            add_mamba(builder, config, &block);
        else if (layers.kinds[layer] == '*')
            add_attention(builder, config, &block);
        else if (layers.kinds[layer] == 'E')
            add_experts(builder, config, &block);
        else
            add_mlp(builder, config, &block);
    }
    ps_builder_head(builder, last.residual, last.norm, table,
                    ps_config_flag(config, "tie_word_embeddings", false), 1);
}
