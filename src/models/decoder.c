/* The decoder that llama and its descendants share. */
#include <string.h>

#include "models/family.h"

typedef struct {
    ps_decoder_options options;
    int32_t width, n_layers;
    float epsilon;
    ps_attention_op attention;
    ps_mlp mlp;
} decoder;

int32_t ps_decoder_window(const ps_config *config)
{
    const bool has_key = json_object_object_get_ex(config->object, "sliding_window", NULL);
    if (has_key && !ps_config_has(config, "sliding_window"))
        return 0;
    return ps_config_integer(config, "sliding_window", 4096, 1, PS_MAX_POSITIONS);
}

void ps_decoder_optional_window(const ps_config *config, ps_decoder_options *options)
{
    if (!ps_config_flag(config, "use_sliding_window", false))
        return;
    options->window = ps_decoder_window(config);
    options->first_windowed_layer =
        ps_config_integer(config, "max_window_layers", 28, 0, INT32_MAX);
}

static int32_t layer_window(const ps_config *config, const decoder *model, int32_t layer)
{
    json_object *types = ps_json_get(config->object, "layer_types");
    if (!types)
        return layer >= model->options.first_windowed_layer ? model->options.window : 0;
    if (ps_json_length(types) != (size_t)model->n_layers) {
        ps_config_fail(config, PS_ERROR_FORMAT, "layer_types", "must list %d layers",
                       model->n_layers);
        return 0;
    }
    const char *type = ps_json_text(json_object_array_get_idx(types, layer));
    if (strcmp(type, "\"sliding_attention\"") == 0 && model->options.window)
        return model->options.window;
    if (strcmp(type, "\"full_attention\"") != 0)
        ps_config_fail(config, PS_ERROR_UNSUPPORTED, "layer_types",
                       "%.40s is not implemented for this family and config", type);
    return 0;
}

static ps_block block(ps_builder *builder, const decoder *model, const char *norm)
{
    return ps_family_block(builder, norm, model->width, model->epsilon, 1);
}

static void add_layer(ps_builder *builder, const ps_config *config, const decoder *model,
                      int32_t layer)
{
    const ps_decoder_options *options = &model->options;
    const ps_attention_modules modules = {"self_attn", options->qkv_bias, options->output_bias,
                                          options->head_norms};
    ps_attention_op attention = model->attention;
    attention.window = layer_window(config, model, layer);
    const ps_block first = block(builder, model, "input_layernorm");
    ps_family_attention(builder, &first, modules, attention);

    const ps_block second = block(builder, model, "post_attention_layernorm");
    if (options->mixture && (!options->is_sparse || options->is_sparse(config, layer)))
        ps_family_mixture(builder, &second, options->mixture);
    else
        ps_family_mlp(builder, &second, &model->mlp);
}

void ps_decoder_build(ps_builder *builder, const ps_config *config, ps_decoder_options options)
{
    decoder model = {.options = options,
                     .mlp = {.modules = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"},
                             .has_bias = options.mlp_bias}};
    const double epsilon = options.default_epsilon > 0 ? options.default_epsilon : 1e-6;
    const int32_t vocab_size =
        ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    model.width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.mlp.width = ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.n_layers = ps_config_integer(config, "num_hidden_layers", PS_REQUIRED, 1, PS_MAX_LAYERS);
    model.epsilon = (float)ps_config_real(config, "rms_norm_eps", epsilon, 0, 1);
    model.mlp.activation = ps_family_activation(config, "hidden_act", "silu");
    model.attention = ps_family_heads(config, model.width, options.default_head_size);
    builder->plan->max_positions = ps_config_integer(
        config, "max_position_embeddings", options.default_positions, 1, PS_MAX_POSITIONS);
    ps_family_rope(builder, config, options.default_theta > 0 ? options.default_theta : 10000,
                   &model.attention);

    ps_builder_scope(builder, PS_NONE, "model.");
    const int32_t table = ps_builder_matrix(builder, "embed_tokens", vocab_size, model.width);
    const ps_block last = block(builder, &model, "norm");
    ps_builder_embed(builder, (ps_embed_op){table, PS_NONE, 1, PS_NONE}, last.residual);
    for (int32_t layer = 0; layer < model.n_layers; layer++) {
        ps_builder_scope(builder, layer, "model.layers.%d.", layer);
        add_layer(builder, config, &model, layer);
    }
    ps_builder_head(builder, last.residual, last.norm, table,
                    ps_config_flag(config, "tie_word_embeddings", false), 1);
}
