/* Llama: the plain decoder, with biases where the config announces them. */
#include "models/family.h"

void ps_llama_build(ps_builder *builder, const ps_config *config)
{
    ps_decoder_options options = {.default_positions = 2048};
    options.qkv_bias = options.output_bias = ps_config_flag(config, "attention_bias", false);
    options.mlp_bias = ps_config_flag(config, "mlp_bias", false);
    ps_decoder_build(builder, config, options);
}
