/* The decoder that llama and its descendants share. */
#include <math.h>
#include <string.h>

#include "models/family.h"

typedef struct {
    ps_decoder_options options;
    int32_t width, mlp_width, n_layers;
    float epsilon;
    ps_activation activation;
    ps_attention_op attention;
    ps_dense_buffers buffers;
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

static ps_attention_op read_heads(const ps_config *config, int32_t width, int32_t head_size)
{
    const int32_t n_heads =
        ps_config_integer(config, "num_attention_heads", PS_REQUIRED, 1, PS_MAX_HEADS);
    const int32_t n_kv_heads =
        ps_config_integer(config, "num_key_value_heads", n_heads, 1, n_heads);
    if (n_heads % n_kv_heads)
        ps_config_fail(config, PS_ERROR_FORMAT, "num_key_value_heads", "must divide the %d heads",
                       n_heads);
    if (head_size || ps_config_has(config, "head_dim"))
        head_size = ps_config_integer(config, "head_dim", head_size, 1, PS_MAX_HEAD_SIZE);
    else
        head_size = ps_family_head_size(config, "hidden_size", width, n_heads);
    return (ps_attention_op){n_heads, n_kv_heads, head_size, .scale = (float)(1 / sqrt(head_size))};
}

static ps_norm rms_norm(ps_builder *builder, const decoder *model, const char *module, int32_t size)
{
    return ps_builder_norm(builder, PS_NORM_RMS, module, size, model->epsilon);
}

static void add_attention(ps_builder *builder, const decoder *model, int32_t window)
{
    const ps_dense_buffers buffers = model->buffers;
    ps_attention_op attention = model->attention;
    const int32_t kv_width = attention.n_kv_heads * attention.head_size;
    const ps_product qkv = {
        .role = "qkv",
        .input = buffers.residual,
        .output = buffers.qkv,
        .norm = rms_norm(builder, model, "input_layernorm", model->width),
        .modules = {{"self_attn.q_proj", attention.n_heads * attention.head_size},
                    {"self_attn.k_proj", kv_width},
                    {"self_attn.v_proj", kv_width}},
        .has_bias = model->options.qkv_bias,
    };
    ps_builder_product(builder, qkv);

    attention.window = window;
    if (model->options.head_norms) {
        attention.query_norm = rms_norm(builder, model, "self_attn.q_norm", attention.head_size);
        attention.key_norm = rms_norm(builder, model, "self_attn.k_norm", attention.head_size);
    }
    ps_builder_attention(builder, attention, buffers.qkv, buffers.attended);

    const ps_product out = {
        .role = "attention_out",
        .input = buffers.attended,
        .output = buffers.residual,
        .modules = {{"self_attn.o_proj", model->width}},
        .has_bias = model->options.output_bias,
        .accumulate = true,
    };
    ps_builder_product(builder, out);
}

static void add_mlp(ps_builder *builder, const decoder *model)
{
    const ps_product up = {
        .role = "mlp_up",
        .input = model->buffers.residual,
        .output = model->buffers.hidden,
        .norm = rms_norm(builder, model, "post_attention_layernorm", model->width),
        .modules = {{"mlp.gate_proj", model->mlp_width}, {"mlp.up_proj", model->mlp_width}},
        .has_bias = model->options.mlp_bias,
        .activation = model->activation,
        .gated = true,
    };
    ps_builder_product(builder, up);

    const ps_product down = {
        .role = "mlp_down",
        .input = model->buffers.hidden,
        .output = model->buffers.residual,
        .modules = {{"mlp.down_proj", model->width}},
        .has_bias = model->options.mlp_bias,
        .accumulate = true,
    };
    ps_builder_product(builder, down);
}

void ps_decoder_build(ps_builder *builder, const ps_config *config, ps_decoder_options options)
{
    decoder model = {.options = options};
    const int32_t vocab_size =
        ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    model.width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.mlp_width = ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.n_layers = ps_config_integer(config, "num_hidden_layers", PS_REQUIRED, 1, PS_MAX_LAYERS);
    model.epsilon = (float)ps_config_real(config, "rms_norm_eps", 1e-6, 0, 1);
    model.activation = ps_family_activation(config, "hidden_act", "silu");
    model.attention = read_heads(config, model.width, options.default_head_size);
    builder->plan->max_positions = ps_config_integer(
        config, "max_position_embeddings", options.default_positions, 1, PS_MAX_POSITIONS);
    ps_family_rope(builder, config, &model.attention);
    model.buffers = ps_family_buffers(builder, model.width, model.mlp_width, &model.attention);

    ps_builder_scope(builder, PS_NONE, "model.");
    const int32_t table = ps_builder_matrix(builder, "embed_tokens", vocab_size, model.width);
    const ps_norm final_norm = rms_norm(builder, &model, "norm", model.width);
    ps_builder_embed(builder, (ps_embed_op){table, PS_NONE}, model.buffers.residual);
    for (int32_t layer = 0; layer < model.n_layers; layer++) {
        ps_builder_scope(builder, layer, "model.layers.%d.", layer);
        add_attention(builder, &model, layer_window(config, &model, layer));
        add_mlp(builder, &model);
    }
    ps_builder_head(builder, model.buffers.residual, final_norm, table,
                    ps_config_flag(config, "tie_word_embeddings", false));
}
