/* Mixtral: Mistral's decoder with experts in every layer. */
#include "models/family.h"

void ps_mixtral_build(ps_builder *builder, const ps_config *config)
{
    ps_mixture mixture = {
        .router = "block_sparse_moe.gate",
        .each = "block_sparse_moe.experts",
        .published = {.gate = "w1", .up = "w3", .down = "w2"},
        .mlx = {"block_sparse_moe.switch_mlp.gate_proj", "block_sparse_moe.switch_mlp.up_proj",
                "block_sparse_moe.switch_mlp.down_proj"},
    };
    mixture.rule = ps_family_softmax_rule(config, "num_local_experts", true);
    mixture.width = ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    mixture.activation = ps_family_activation(config, "hidden_act", "silu");
    const ps_decoder_options options = {
        .default_positions = 131072,
        .default_theta = 1e6,
        .default_epsilon = 1e-5,
        .window = ps_config_has(config, "sliding_window") ? ps_decoder_window(config) : 0,
        .mixture = &mixture,
    };
    ps_decoder_build(builder, config, options);
}
