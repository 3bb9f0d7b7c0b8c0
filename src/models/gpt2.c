/* GPT-2: learned positions, layer norms, biases everywhere and an MLP without a gate. */
#include <math.h>
#include <string.h>

#include "models/family.h"

/* Indices of the plan's buffers. */
typedef struct {
    int32_t residual, qkv, attended, hidden;
} activations;

typedef struct {
    int32_t width, mlp_width;
    float epsilon;
    ps_activation activation;
    bool transposed;
    activations buffers;
} gpt2;

static ps_norm layer_norm(ps_builder *builder, const gpt2 *model, const char *module)
{
    return ps_builder_norm(builder, PS_NORM_LAYER, module, model->width, model->epsilon);
}

static void add_product(ps_builder *builder, const gpt2 *model, ps_product product)
{
    product.has_bias = true;
    product.transposed = model->transposed;
    ps_builder_product(builder, product);
}

static void add_layer(ps_builder *builder, const gpt2 *model, ps_attention_op attention)
{
    const activations buffers = model->buffers;
    add_product(builder, model,
                (ps_product){"qkv", buffers.residual, buffers.qkv,
                             .norm = layer_norm(builder, model, "ln_1"),
                             .modules = {{"attn.c_attn", 3 * model->width}}});
    ps_builder_attention(builder, attention, buffers.qkv, buffers.attended);
    add_product(builder, model,
                (ps_product){"attention_out", buffers.attended, buffers.residual,
                             .modules = {{"attn.c_proj", model->width}}, .accumulate = true});
    add_product(builder, model,
                (ps_product){"mlp_up", buffers.residual, buffers.hidden,
                             .norm = layer_norm(builder, model, "ln_2"),
                             .modules = {{"mlp.c_fc", model->mlp_width}},
                             .activation = model->activation});
    add_product(builder, model,
                (ps_product){"mlp_down", buffers.hidden, buffers.residual,
                             .modules = {{"mlp.c_proj", model->width}}, .accumulate = true});
}

static ps_attention_op layer_attention(const ps_config *config, int32_t width, int32_t layer)
{
    const int32_t n_heads = ps_config_integer(config, "n_head", 12, 1, PS_MAX_HEADS);
    const int32_t head_size = ps_family_head_size(config, "n_embd", width, n_heads);
    double scale = ps_config_flag(config, "scale_attn_weights", true) ? 1 / sqrt(head_size) : 1;
    if (ps_config_flag(config, "scale_attn_by_inverse_layer_idx", false))
        scale /= layer + 1;
    return (ps_attention_op){n_heads,         n_heads,        head_size,       (float)scale,
                             .rope = PS_NONE, .rope_gain = 1, .sinks = PS_NONE};
}

/* transformers writes "transformer.", the first releases have no prefix, and mlx-lm has "model.".
 */
static const char *name_prefix(const ps_builder *builder)
{
    if (ps_builder_has(builder, "model.wte.weight"))
        return "model.";
    return ps_builder_has(builder, "wte.weight") ? "" : "transformer.";
}

void ps_gpt2_build(ps_builder *builder, const ps_config *config)
{
    const char *prefix = name_prefix(builder);
    const int32_t vocab_size = ps_config_integer(config, "vocab_size", 50257, 1, PS_MAX_VOCAB);
    const int32_t n_positions = ps_config_integer(config, "n_positions", 1024, 1, PS_MAX_VOCAB);
    const int32_t n_layers = ps_config_integer(config, "n_layer", 12, 1, PS_MAX_LAYERS);
    /* Only MLX and GGUF have [out, in]. */
    gpt2 model = {.transposed = strcmp(prefix, "model.") != 0 && !builder->from_gguf};
    model.width = ps_config_integer(config, "n_embd", 768, 1, PS_MAX_WIDTH);
    model.mlp_width = ps_config_integer(config, "n_inner", 4 * model.width, 1, PS_MAX_WIDTH);
    model.epsilon = (float)ps_config_real(config, "layer_norm_epsilon", 1e-5, 0, 1);
    model.activation = ps_family_activation(config, "activation_function", "gelu_new");
    model.buffers.residual = ps_builder_buffer(builder, "residual", model.width);
    model.buffers.qkv = ps_builder_buffer(builder, "qkv", 3 * model.width);
    model.buffers.attended = ps_builder_buffer(builder, "attended", model.width);
    model.buffers.hidden = ps_builder_buffer(builder, "hidden", model.mlp_width);
    layer_attention(config, model.width, 0); /* a fault in the config goes before one in a tensor */
    builder->plan->max_positions = n_positions;

    ps_builder_scope(builder, PS_NONE, "%s", prefix);
    const int32_t table = ps_builder_matrix(builder, "wte", vocab_size, model.width);
    const int32_t positions = ps_builder_matrix(builder, "wpe", n_positions, model.width);
    const ps_norm final_norm = layer_norm(builder, &model, "ln_f");
    ps_builder_embed(builder, (ps_embed_op){table, positions, 1, .segments = PS_NONE},
                     model.buffers.residual);
    for (int32_t layer = 0; layer < n_layers; layer++) {
        ps_builder_scope(builder, layer, "%sh.%d.", prefix, layer);
        add_layer(builder, &model, layer_attention(config, model.width, layer));
    }
    ps_builder_head(builder, model.buffers.residual, final_norm, table,
                    ps_config_flag(config, "tie_word_embeddings", true), 1);
}
