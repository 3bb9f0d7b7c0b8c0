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
                      gain};
}

static ps_norm head_norm(ps_builder *builder, const ps_block *block, ps_name module, int32_t size)
{
    return ps_builder_norm(builder, PS_NORM_RMS, module.text, size, block->norm.epsilon);
}

void ps_family_attention(ps_builder *builder, const ps_block *block, ps_attention_modules modules,
                         ps_attention_op attention)
{
    const char *prefix = modules.prefix;
    const ps_name queries = ps_family_name("%s.q_proj", prefix);
    const ps_name keys = ps_family_name("%s.k_proj", prefix);
    const ps_name values = ps_family_name("%s.v_proj", prefix);
    const ps_name output = ps_family_name("%s.o_proj", prefix);
    const int32_t size = attention.head_size;
    const int32_t query_width = attention.n_heads * size, kv_width = attention.n_kv_heads * size;
    const ps_product qkv = {
        .role = "qkv",
        .input = block->residual,
        .output = ps_builder_buffer(builder, "qkv", query_width + 2 * kv_width),
        .norm = block->norm,
        .modules = {{queries.text, query_width}, {keys.text, kv_width}, {values.text, kv_width}},
        .has_bias = modules.qkv_bias,
    };
    ps_builder_product(builder, qkv);

    if (modules.head_norms) {
        attention.query_norm = head_norm(builder, block, ps_family_name("%s.q_norm", prefix), size);
        attention.key_norm = head_norm(builder, block, ps_family_name("%s.k_norm", prefix), size);
    }
    const ps_product out = {
        .role = "attention_out",
        .input = ps_builder_buffer(builder, "attended", query_width),
        .output = block->residual,
        .modules = {{output.text, block->width}},
        .has_bias = modules.output_bias,
        .accumulate = true,
        .gain = block->gain,
    };
    ps_builder_attention(builder, attention, qkv.output, out.input);
    ps_builder_product(builder, out);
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
    up.modules[0] = (ps_module){names->gate, mlp->width};
    up.modules[names->gate != NULL] = (ps_module){names->up, (1 + names->joined) * mlp->width};
    ps_builder_product(builder, up);
}

void ps_family_mlp_down(ps_builder *builder, const ps_block *block, const ps_mlp *mlp)
{
    const ps_product down = {
        .role = "mlp_down",
        .input = ps_builder_buffer(builder, "hidden", mlp->width),
        .output = block->residual,
        .modules = {{mlp->modules.down, block->width}},
        .has_bias = mlp->has_bias,
        .accumulate = true,
        .gain = block->gain,
    };
    ps_builder_product(builder, down);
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
