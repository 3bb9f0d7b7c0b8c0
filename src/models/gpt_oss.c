/* gpt-oss: attention with sinks, in every other layer over a window, and experts with biases and a
 * clamped activation, whatever "hidden_act" says. */
#include "models/family.h"

static const ps_config_default DEFAULTS[] = {
    {"num_key_value_heads", 8}, {"num_experts_per_tok", 4}, {"sliding_window", 128}, {NULL, 0}};

void ps_gpt_oss_build(ps_builder *builder, const ps_config *given)
{
    ps_config config = *given;
    config.defaults = DEFAULTS;
    ps_mixture mixture = {
        .router = "mlp.router",
        .mlx = {"mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj"},
        .fused = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj", .transposed = true,
                  .interleaved = true},
        .mlx_router = PS_MLX_8_BITS,
        .activation = PS_ACTIVATION_CLAMPED_SWIGLU,
        .has_bias = true,
    };
    mixture.rule = ps_family_softmax_rule(&config, "num_local_experts", true);
    mixture.width = ps_config_integer(&config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    mixture.limit = (float)ps_config_real(&config, "swiglu_limit", 7, 1e-6, 1e12);
    if (!ps_config_has(&config, "rope_scaling") && !ps_config_has(&config, "rope_parameters"))
        ps_config_fail(&config, PS_ERROR_FORMAT, "rope_scaling",
                       "gpt_oss needs one: transformers would assume YaRN, and mlx-lm none");

    ps_decoder_options options = {.default_positions = 131072,
                                  .default_head_size = 64,
                                  .default_theta = 150000,
                                  .default_epsilon = 1e-5,
                                  .sinks = true,
                                  .window = ps_decoder_window(&config),
                                  .full_period = 2,
                                  .mixture = &mixture};
    options.qkv_bias = options.output_bias = ps_config_flag(&config, "attention_bias", true);
    ps_decoder_build(builder, &config, options);
}
