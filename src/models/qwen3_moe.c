/* Qwen3 with experts, in every layer but those that the config excepts. */
#include "models/family.h"

void ps_qwen3_moe_build(ps_builder *builder, const ps_config *config)
{
    ps_mixture mixture = ps_family_qwen_mixture();
    /* Releases have the first key, and transformers writes the second. */
    const bool is_saved = ps_config_has(config, "num_local_experts");
    mixture.rule = ps_family_softmax_rule(config, is_saved ? "num_local_experts" : "num_experts",
                                          ps_config_flag(config, "norm_topk_prob", false));
    mixture.width =
        ps_config_integer(config, "moe_intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    mixture.activation = ps_family_activation(config, "hidden_act", "silu");

    ps_decoder_options options = {.default_positions = 32768,
                                  .head_norms = true,
                                  .mixture = &mixture,
                                  .is_sparse = ps_family_qwen_is_sparse};
    options.qkv_bias = options.output_bias = ps_config_flag(config, "attention_bias", false);
    if (ps_config_flag(config, "use_sliding_window", false))
        options.window = ps_decoder_window(config); /* of every layer, unlike dense Qwen3's */
    ps_decoder_build(builder, config, options);
}
