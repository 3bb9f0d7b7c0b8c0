#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

ps_name ps_family_name(const char *format, ...)
{
    ps_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

const char *ps_family_word(json_object *list, size_t index)
{
    json_object *item =
        index < ps_json_length(list) ? json_object_array_get_idx(list, index) : NULL;
    return json_object_is_type(item, json_type_string) ? json_object_get_string(item) : "";
}

const char *ps_family_layer_type(const ps_config *config, int32_t n_layers, int32_t layer)
{
    json_object *types = ps_json_get(config->object, "layer_types");
    if (!types)
        return NULL;
    const char *type =
        ps_json_length(types) == (size_t)n_layers ? ps_family_word(types, layer) : "";
    if (!*type)
        ps_config_fail(config, PS_ERROR_FORMAT, "layer_types", "must list %d layers by their types",
                       n_layers);
    return type;
}

void ps_family_refuse_layer_type(const ps_config *config, const char *type)
{
    ps_config_fail(config, PS_ERROR_UNSUPPORTED, "layer_types",
                   "\"%.40s\" is not implemented for this family and config", type);
}

ps_activation ps_family_activation(const ps_config *config, const char *key, const char *fallback)
{
    static const struct {
        const char *name;
        ps_activation activation;
    } known[] = {
        {"silu", PS_ACTIVATION_SILU},           {"swish", PS_ACTIVATION_SILU},
        {"gelu", PS_ACTIVATION_GELU_ERF},       {"gelu_new", PS_ACTIVATION_GELU_TANH},
        {"gelu_fast", PS_ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", PS_ACTIVATION_GELU_TANH},
        {"relu2", PS_ACTIVATION_RELU_SQUARED},
    };
    const char *name = ps_config_text(config, key, fallback);
    for (size_t i = 0; i < PS_COUNT(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].activation;
    ps_config_refuse(config, key);
    return PS_ACTIVATION_NONE;
}

int32_t ps_family_head_size(const ps_config *config, const char *width_key, int32_t width,
                            int32_t n_heads)
{
    if (width % n_heads)
        ps_config_fail(config, PS_ERROR_FORMAT, width_key, "%d heads don't divide it", n_heads);
    else if (width / n_heads > PS_MAX_HEAD_SIZE)
        ps_config_fail(config, PS_ERROR_UNSUPPORTED, width_key,
                       "that gives a head size of %d, above the limit of %d", width / n_heads,
                       PS_MAX_HEAD_SIZE);
    else
        return width / n_heads;
    return 1;
}

ps_attention_op ps_family_heads(const ps_config *config, int32_t width, int32_t head_size)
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
    return (ps_attention_op){
        n_heads,         n_kv_heads,     head_size,       .scale = (float)(1 / sqrt(head_size)),
        .rope = PS_NONE, .rope_gain = 1, .sinks = PS_NONE};
}

ps_block ps_family_block(ps_builder *builder, const char *norm, int32_t width, float epsilon,
                         float gain)
{
    const int32_t residual = ps_builder_buffer(builder, "residual", width);
    return (ps_block){residual, width, ps_builder_norm(builder, PS_NORM_RMS, norm, width, epsilon),
                      .gain = gain};
}

static ps_norm head_norm(ps_builder *builder, const ps_block *block, ps_name module, int32_t size)
{
    return ps_builder_norm(builder, PS_NORM_RMS, module.text, size, block->norm.epsilon);
}

/* A block's last product, which adds to the residual. */
static void end_block(ps_builder *builder, const ps_block *block, ps_product product)
{
    const bool is_normed = block->post_norm.kind != PS_NORM_NONE;
    product.output =
        is_normed ? ps_builder_buffer(builder, "block_output", block->width) : block->residual;
    product.accumulate = !is_normed;
    product.gain = block->gain;
    ps_builder_product(builder, product);
    if (is_normed)
        ps_builder_norm_op(builder, (ps_norm_op){block->post_norm, true}, product.output,
                           block->residual);
}

/* Returns the buffer, [queries | keys | values | gates]. */
static int32_t add_qkv(ps_builder *builder, const ps_block *block, ps_attention_modules modules,
                       const ps_attention_op *attention)
{
    const ps_name queries =
        ps_family_name("%s.%s_proj", modules.prefix, modules.joined ? "qkv" : "q");
    const ps_name keys = ps_family_name("%s.k_proj", modules.prefix);
    const ps_name values = ps_family_name("%s.v_proj", modules.prefix);
    const int32_t size = attention->head_size;
    const int32_t query_width = attention->n_heads * size, kv_width = attention->n_kv_heads * size;
    const int32_t width = (1 + modules.gated) * query_width + 2 * kv_width;
    ps_product qkv = {
        .role = "qkv",
        .input = block->residual,
        .output = ps_builder_buffer(builder, "qkv", width),
        .norm = block->norm,
        .modules = {{queries.text, .rows = modules.joined ? width : query_width}},
        .has_bias = modules.qkv_bias,
    };
    if (!modules.joined) {
        qkv.modules[1] = (ps_module){keys.text, .rows = kv_width};
        qkv.modules[2] = (ps_module){values.text, .rows = kv_width};
    }
    if (modules.gated) {
        qkv.modules[0] = (ps_module){queries.text, query_width, 2 * query_width,
                                     ps_walk_runs(0, size, 2 * size)};
        qkv.modules[3] = qkv.modules[0];
        qkv.modules[3].walk.start = size;
    }
    ps_builder_product(builder, qkv);
    return qkv.output;
}

void ps_family_attention(ps_builder *builder, const ps_block *block, ps_attention_modules modules,
                         ps_attention_op attention)
{
    const char *prefix = modules.prefix;
    const ps_name output = ps_family_name("%s.o_proj", prefix);
    const ps_name sinks = ps_family_name("%s.sinks", prefix);
    const int32_t size = attention.head_size;
    const int32_t qkv = add_qkv(builder, block, modules, &attention);
    if (modules.head_norms) {
        attention.query_norm = head_norm(builder, block, ps_family_name("%s.q_norm", prefix), size);
        attention.key_norm = head_norm(builder, block, ps_family_name("%s.k_norm", prefix), size);
    }
    if (modules.sinks)
        attention.sinks =
            ps_builder_vector(builder, sinks.text, attention.n_heads, (ps_random_range){1, 3});
    const ps_product out = {
        .role = "attention_out",
        .input = ps_builder_buffer(builder, "attended", attention.n_heads * size),
        .modules = {{output.text, .rows = block->width}},
        .has_bias = modules.output_bias,
    };
    ps_builder_attention(builder, attention, qkv, out.input);
    if (modules.gated) {
        const ps_gate_op gate = {(attention.n_heads + 2 * attention.n_kv_heads) * size, 1};
        ps_builder_gate(builder, gate, qkv, out.input);
    }
    end_block(builder, block, out);
}

void ps_family_mlp_up(ps_builder *builder, const ps_block *block, const ps_mlp *mlp)
{
    const ps_mlp_modules *names = &mlp->modules;
    ps_product up = {
        .role = "mlp_up",
        .input = block->residual,
        .output = ps_builder_buffer(builder, "hidden", mlp->width),
        .norm = block->norm,
        .has_bias = mlp->has_bias,
        .activation = mlp->activation,
        .gated = names->gate || names->joined,
    };
    up.modules[0] = (ps_module){names->gate, .rows = mlp->width};
    up.modules[names->gate != NULL] =
        (ps_module){names->up, .rows = (1 + names->joined) * mlp->width};
    ps_builder_product(builder, up);
}

void ps_family_mlp_down(ps_builder *builder, const ps_block *block, const ps_mlp *mlp)
{
    const ps_product down = {
        .role = "mlp_down",
        .input = ps_builder_buffer(builder, "hidden", mlp->width),
        .modules = {{mlp->modules.down, block->width}},
        .has_bias = mlp->has_bias,
    };
    end_block(builder, block, down);
}

void ps_family_mlp(ps_builder *builder, const ps_block *block, const ps_mlp *mlp)
{
    ps_family_mlp_up(builder, block, mlp);
    ps_family_mlp_down(builder, block, mlp);
}

void ps_family_mlx_mlp(ps_builder *builder, const ps_mlp_modules *names, int32_t up, int32_t down,
                       int32_t n_stacked)
{
    if (ps_builder_failed(builder))
        return;
    const ps_weight *narrowing = &builder->plan->weights[down];
    ps_mlx_module module = {.weight = up, .n_stacked = n_stacked, .n_rows = narrowing->columns};
    if (names->gate) {
        ps_builder_mlx_module(builder, names->gate, module);
        module.first_row = module.n_rows;
    }
    ps_builder_mlx_module(builder, names->up, module);
    module = (ps_mlx_module){.weight = down, .n_stacked = n_stacked, .n_rows = narrowing->rows};
    ps_builder_mlx_module(builder, names->down, module);
}
