#include <string.h>

#include "base/memory.h"
#include "models/family.h"

ps_activation ps_family_activation(const ps_config *config, const char *key, const char *fallback)
{
    static const struct {
        const char *name;
        ps_activation activation;
    } known[] = {
        {"silu", PS_ACTIVATION_SILU},           {"swish", PS_ACTIVATION_SILU},
        {"gelu", PS_ACTIVATION_GELU_ERF},       {"gelu_new", PS_ACTIVATION_GELU_TANH},
        {"gelu_fast", PS_ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", PS_ACTIVATION_GELU_TANH},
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

ps_dense_buffers ps_family_buffers(ps_builder *builder, int32_t width, int32_t mlp_width,
                                   const ps_attention_op *attention)
{
    const int32_t n_stacked_heads = attention->n_heads + 2 * attention->n_kv_heads;
    ps_dense_buffers buffers;
    buffers.residual = ps_builder_buffer(builder, width);
    buffers.qkv = ps_builder_buffer(builder, n_stacked_heads * attention->head_size);
    buffers.attended = ps_builder_buffer(builder, attention->n_heads * attention->head_size);
    buffers.hidden = ps_builder_buffer(builder, mlp_width);
    return buffers;
}
