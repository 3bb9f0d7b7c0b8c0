/* The decoder that llama and its descendants share. */
#include <string.h>

#include "models/family.h"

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

bool ps_decoder_is_full(const ps_decoder *model, int32_t layer, const char *other)
{
    const ps_decoder_options *options = &model->options;
    const char *type = ps_family_layer_type(model->config, model->n_layers, layer);
    if (!type)
        return !other || layer < options->first_windowed_layer ||
               (options->full_period && (layer + 1) % options->full_period == 0);
    if (other && strcmp(type, other) == 0)
        return false;
    if (strcmp(type, "full_attention") != 0)
        ps_family_refuse_layer_type(model->config, type);
    return true;
}

ps_block ps_decoder_block(ps_builder *builder, const ps_decoder *model, const char *norm)
{
    return ps_family_block(builder, norm, model->width, model->epsilon, 1);
}

void ps_decoder_feed_forward(ps_builder *builder, const ps_decoder *model, int32_t layer)
{
    const ps_decoder_options *options = &model->options;
    const ps_block block = ps_decoder_block(builder, model, "post_attention_layernorm");
    if (options->mixture && (!options->is_sparse || options->is_sparse(model->config, layer)))
        ps_family_mixture(builder, &block, options->mixture);
    else
        ps_family_mlp(builder, &block, &model->mlp);
}

ps_decoder ps_decoder_read(ps_builder *builder, const ps_config *config, ps_decoder_options options)
{
    const ps_mlp_modules apart = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", false};
    const ps_mlp_modules joined = {NULL, "mlp.gate_up_proj", "mlp.down_proj", true};
    ps_decoder model = {config, options, .embedding_gain = 1,
                        .mlp = {options.joined ? joined : apart, .has_bias = options.mlp_bias}};
    const double epsilon = options.default_epsilon > 0 ? options.default_epsilon : 1e-6;
    model.vocab_size = ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    model.width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.mlp.width = ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.n_layers = ps_config_integer(config, "num_hidden_layers", PS_REQUIRED, 1, PS_MAX_LAYERS);
    model.epsilon = (float)ps_config_real(config, "rms_norm_eps", epsilon, 0, 1);
    model.mlp.activation =
        ps_family_activation(config, options.activation_key ? options.activation_key : "hidden_act",
                             options.default_activation ? options.default_activation : "silu");
    model.attention = ps_family_heads(config, model.width, options.default_head_size);
    model.tied = ps_config_flag(config, "tie_word_embeddings", false);
    builder->plan->max_positions = ps_config_integer(
        config, "max_position_embeddings", options.default_positions, 1, PS_MAX_POSITIONS);
    return model;
}

void ps_decoder_add(ps_builder *builder, const ps_decoder *model, ps_layer_fn *add_layer,
                    void *user)
{
    ps_builder_scope(builder, PS_NONE, "model.");
    const int32_t table =
        ps_builder_matrix(builder, "embed_tokens", model->vocab_size, model->width);
    const ps_block last = ps_decoder_block(builder, model, "norm");
    ps_builder_embed(builder,
                     (ps_embed_op){table, PS_NONE, model->embedding_gain, .segments = PS_NONE},
                     last.residual);
    for (int32_t layer = 0; layer < model->n_layers; layer++) {
        ps_builder_scope(builder, layer, "model.layers.%d.", layer);
        add_layer(builder, model, layer, user);
    }
    ps_builder_head(builder, last.residual, last.norm, table, model->tied, 1);
}

static void add_plain_layer(ps_builder *builder, const ps_decoder *model, int32_t layer, void *user)
{
    (void)user;
    const ps_decoder_options *options = &model->options;
    const ps_attention_modules modules = {"self_attn",          options->qkv_bias,
                                          options->output_bias, options->head_norms,
                                          options->joined,      .sinks = options->sinks};
    ps_attention_op attention = model->attention;
    /* Phi-4-mini's window is longer than any sequence. */
    if (!ps_decoder_is_full(model, layer, options->window ? "sliding_attention" : NULL) &&
        options->window < builder->plan->max_positions)
        attention.window = options->window;
    const ps_block block = ps_decoder_block(builder, model, "input_layernorm");
    ps_family_attention(builder, &block, modules, attention);
    ps_decoder_feed_forward(builder, model, layer);
}

void ps_decoder_build(ps_builder *builder, const ps_config *config, ps_decoder_options options)
{
    ps_decoder model = ps_decoder_read(builder, config, options);
    ps_family_rope(builder, config, options.default_theta > 0 ? options.default_theta : 10000,
                   &model.attention);
    ps_decoder_add(builder, &model, add_plain_layer, NULL);
}
