/* Qwen3: each query and key head is normed, and the head size doesn't follow from the width. */
#include "models/family.h"

void ps_qwen3_build(ps_builder *builder, const ps_config *config)
{
    ps_decoder_options options = {
        .default_positions = 32768, .default_head_size = 128, .head_norms = true};
    options.qkv_bias = options.output_bias = ps_config_flag(config, "attention_bias", false);
    ps_decoder_optional_window(config, &options);
    ps_decoder_build(builder, config, options);
}
