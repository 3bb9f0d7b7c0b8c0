/* Qwen2 and Qwen2.5: queries, keys and values have biases, though no key of the config says so. */
#include "models/family.h"

void ps_qwen2_build(ps_builder *builder, const ps_config *config)
{
    ps_decoder_options options = {.default_positions = 32768, .qkv_bias = true};
    ps_decoder_optional_window(config, &options);
    ps_decoder_build(builder, config, options);
}
