/* Qwen3 with experts, in every layer but those that the config excepts. */
#include "models/family.h"

static bool is_sparse(const ps_config *config, int32_t layer)
{
    json_object *dense = ps_json_get(config->object, "mlp_only_layers");
    bool is_valid = !dense || json_object_is_type(dense, json_type_array), is_listed = false;
    for (size_t i = 0; i < ps_json_length(dense); i++) {
        json_object *entry = json_object_array_get_idx(dense, i);
        is_valid &= json_object_is_type(entry, json_type_int);
        is_listed |= json_object_get_int(entry) == layer;
    }
    if (!is_valid)
        ps_config_fail(config, PS_ERROR_FORMAT, "mlp_only_layers", "must list layers by number");
    const int32_t step = ps_config_integer(config, "decoder_sparse_step", 1, 1, INT32_MAX);
    return !is_listed && (layer + 1) % step == 0;
}

void ps_qwen3_moe_build(ps_builder *builder, const ps_config *config)
{
    ps_mixture mixture = {
        .router = "mlp.gate",
        .each = "mlp.experts",
        .published = {"gate_proj", "up_proj", "down_proj"},
        .mlx = {"mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj"},
        .mlx_router = PS_MLX_8_BITS,
    };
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
                                  .is_sparse = is_sparse};
    options.qkv_bias = options.output_bias = ps_config_flag(config, "attention_bias", false);
    if (ps_config_flag(config, "use_sliding_window", false))
        options.window = ps_decoder_window(config); /* of every layer, unlike dense Qwen3's */
    ps_decoder_build(builder, config, options);
}
