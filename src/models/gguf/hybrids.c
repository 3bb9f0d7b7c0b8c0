/* The architectures that may have recurrent layers. A layer's tensors tell its kind. */
#include <math.h>

#include "models/gguf/architecture.h"

static bool is_recurrent(const ps_translation *model, int32_t layer)
{
    return ps_translate_find(model, "blk.%d.ssm_out.weight", layer) != NULL;
}

/* Sets the size of a recurrent layer's heads, which GGUF counts as its "time step rank". */
static void set_head_size(ps_translation *model, const char *published)
{
    if (!ps_translate_has_any(model, ".ssm_out.weight"))
        return;
    const char *key = "ssm.inner_size";
    const int32_t width = ps_translate_size(model, key, PS_MAX_WIDTH);
    const int32_t n_heads = ps_translate_size(model, "ssm.time_step_rank", PS_MAX_HEADS);
    ps_translate_integer(model, NULL, published,
                         ps_family_head_size(&model->metadata, key, width, n_heads));
}

/* ---- Granite ---- */

static const ps_tensor_rename GRANITE[] = {
    {".ssm_in", "mamba.in_proj"},
    {".ssm_conv1d", "mamba.conv1d"},
    {".ssm_dt.bias", "mamba.dt_bias"},
    {".ssm_a", "mamba.A_log"},
    {".ssm_d", "mamba.D"},
    {".ssm_norm", "mamba.norm"},
    {".ssm_out", "mamba.out_proj"},
    {".ffn_gate_inp", "block_sparse_moe.router.layer"},
    {".ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"},
    {".ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"},
    {".ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"},
    {".ffn_gate_shexp", "shared_mlp.gate_proj"},
    {".ffn_up_shexp", "shared_mlp.up_proj"},
    {".ffn_down_shexp", "shared_mlp.down_proj"},
    {0},
};

/* Granite 3 is Granite 4 with attention in every layer. */
static void describe_granite(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"attention.scale", "attention_multiplier", NULL},
        {"embedding_scale", "embedding_multiplier", NULL},
        {"residual_scale", "residual_multiplier", NULL},
        {"logit_scale", "logits_scaling", NULL},
        {"expert_count", "num_local_experts", "0"},
        {"expert_shared_feed_forward_length", "shared_intermediate_size", NULL},
        {"ssm.time_step_rank", "mamba_n_heads", NULL},
        {"ssm.group_count", "mamba_n_groups", NULL},
        {"ssm.state_size", "mamba_d_state", NULL},
        {"ssm.conv_kernel", "mamba_d_conv", NULL},
        {0},
    };
    const bool has_experts = ps_translate_has_any(model, ".ffn_gate_inp.weight");
    ps_translate_real(model, "attention_multiplier", 1 / sqrt(model->head_size));
    ps_translate_integer(
        model, NULL, "shared_intermediate_size",
        has_experts ? 0 : ps_translate_size(model, "feed_forward_length", PS_MAX_WIDTH));
    ps_translate_keys(model, keys);
    set_head_size(model, "mamba_d_head");
    ps_translate_layers(model, "layer_types", is_recurrent, "mamba", "attention");
    ps_translate_presence(model, "attention_bias", ".attn_output.bias");
    ps_translate_presence(model, "mamba_conv_bias", ".ssm_conv1d.bias");
    ps_translate_presence(model, "mamba_proj_bias", ".ssm_out.bias");
    ps_translate_head_rope(model);
    if (ps_config_flag(&model->metadata, "rope.scaling.finetuned", true)) /* its switch for rope */
        ps_translate_text(model, "position_embedding_type", "rope");
}

/* ---- Nemotron-H ---- */

static const ps_tensor_rename NEMOTRON[] = {
    {"token_embd", "backbone.embeddings"},
    {"output_norm", "backbone.norm_f"},
    {".attn_norm", "norm"},
    {".attn_q", "mixer.q_proj"},
    {".attn_k", "mixer.k_proj"},
    {".attn_v", "mixer.v_proj"},
    {".attn_output", "mixer.o_proj"},
    {".ssm_in", "mixer.in_proj"},
    {".ssm_conv1d", "mixer.conv1d"},
    {".ssm_dt.bias", "mixer.dt_bias"},
    {".ssm_a", "mixer.A_log"},
    {".ssm_d", "mixer.D"},
    {".ssm_norm", "mixer.norm"},
    {".ssm_out", "mixer.out_proj"},
    {".ffn_up", "mixer.up_proj"},
    {".ffn_down", "mixer.down_proj"},
    {".ffn_gate_inp", "mixer.gate"},
    {".exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
    {".ffn_up_exps", "mixer.switch_mlp.fc1"},
    {".ffn_down_exps", "mixer.switch_mlp.fc2"},
    {".ffn_up_shexp", "mixer.shared_experts.up_proj"},
    {".ffn_down_shexp", "mixer.shared_experts.down_proj"},
    {0},
};

/* Its queries and keys have their rows paired alike, which without rope changes nothing. */
static void describe_nemotron(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon", NULL},
        {"attention.layer_norm_epsilon", "layer_norm_epsilon", NULL},
        {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size", NULL},
        {"ssm.time_step_rank", "mamba_num_heads", NULL},
        {"ssm.group_count", "n_groups", NULL},
        {"ssm.state_size", "ssm_state_size", NULL},
        {"ssm.conv_kernel", "conv_kernel", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
    set_head_size(model, "mamba_head_dim");
    if (ps_translate_has_any(model, ".ffn_gate_inp.weight"))
        ps_translate_sigmoid_routing(model);
    ps_translate_presence(model, "attention_bias", ".attn_output.bias");
    ps_translate_presence(model, "mlp_bias", ".ffn_down.bias");
    ps_translate_presence(model, "use_conv_bias", ".ssm_conv1d.bias");
    ps_translate_presence(model, "use_bias", ".ssm_out.bias");
    char pattern[PS_MAX_LAYERS + 1] = "";
    for (int32_t i = 0; i < model->n_layers; i++)
        pattern[i] = (char)(is_recurrent(model, i)                                      ? 'M'
                            : ps_translate_find(model, "blk.%d.ffn_gate_inp.weight", i) ? 'E'
                            : ps_translate_find(model, "blk.%d.ffn_down.weight", i)     ? '-'
                                                                                        : '*');
    ps_translate_text(model, "hybrid_override_pattern", pattern);
}

/* ---- Qwen3-Next and Qwen3.5 ---- */

static const ps_tensor_rename QWEN[] = {
    {".post_attention_norm", "post_attention_layernorm"},
    {".attn_qkv", "linear_attn.in_proj_qkv"},
    {".attn_gate", "linear_attn.in_proj_z"},
    {".ssm_in", "linear_attn.in_proj_qkvz"}, /* in the first files, for those two */
    {".ssm_alpha", "linear_attn.in_proj_a"},
    {".ssm_beta", "linear_attn.in_proj_b"},
    {".ssm_ba", "linear_attn.in_proj_ba"},
    {".ssm_conv1d", "linear_attn.conv1d"},
    {".ssm_dt.bias", "linear_attn.dt_bias"},
    {".ssm_a", "linear_attn.A_log"},
    {".ssm_norm", "linear_attn.norm"},
    {".ssm_out", "linear_attn.out_proj"},
    {".ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {".ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {".ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {".ffn_down_shexp", "mlp.shared_expert.down_proj"},
    {0},
};

static void describe_qwen(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"expert_count", "num_experts", NULL},
        {"expert_weights_norm", "norm_topk_prob", "true"},
        {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", NULL},
        {"ssm.time_step_rank", "linear_num_value_heads", NULL},
        {"ssm.group_count", "linear_num_key_heads", NULL},
        {"ssm.state_size", "linear_key_head_dim", NULL},
        {"ssm.conv_kernel", "linear_conv_kernel_dim", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
    set_head_size(model, "linear_value_head_dim");
    ps_translate_layers(model, "layer_types", is_recurrent, "linear_attention", "full_attention");
    ps_translate_presence(model, "attention_bias", ".attn_output.bias");
    ps_translate_head_rope(model);
}

const ps_gguf_architecture ps_gguf_hybrids[] = {
    {"granite", "granitemoehybrid", describe_granite, GRANITE, .pairs_rows = true},
    {"granitemoe", "granitemoehybrid", describe_granite, GRANITE, .pairs_rows = true},
    {"granitehybrid", "granitemoehybrid", describe_granite, GRANITE, .pairs_rows = true},
    {"nemotron_h", "nemotron_h", describe_nemotron, NEMOTRON, .layer_prefix = "backbone.layers.#."},
    {"nemotron_h_moe", "nemotron_h", describe_nemotron, NEMOTRON,
     .layer_prefix = "backbone.layers.#."},
    {"qwen3next", "qwen3_next", describe_qwen, QWEN, .gates_attention = true},
    {"qwen35", "qwen3_5_text", describe_qwen, QWEN, .gates_attention = true},
    {"qwen35moe", "qwen3_5_moe_text", describe_qwen, QWEN, .gates_attention = true},
    {0},
};
