/* The architectures with latent attention: DeepSeek-V3, V3.2 and GLM-5. */
#include "base/json_edit.h"
#include "models/gguf/architecture.h"

static const ps_tensor_rename DEEPSEEK[] = {
    {".attn_q_a", "self_attn.q_a_proj"},
    {".attn_q_a_norm", "self_attn.q_a_layernorm"},
    {".attn_q_b", "self_attn.q_b_proj"},
    {".attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    {".attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    {".attn_kv_b", "self_attn.kv_b_proj"},
    {".attn_k_b", "self_attn.embed_q"},
    {".attn_v_b", "self_attn.unembed_out"},
    {".indexer.attn_q_b", "self_attn.indexer.wq_b"},
    {".indexer.attn_k", "self_attn.indexer.wk"},
    {".indexer.k_norm", "self_attn.indexer.k_norm"},
    {".indexer.proj", "self_attn.indexer.weights_proj"},
    {".exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {".ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
    {".ffn_up_shexp", "mlp.shared_experts.up_proj"},
    {".ffn_down_shexp", "mlp.shared_experts.down_proj"},
    {".nextn.eh_proj", "eh_proj"},
    {".nextn.enorm", "enorm"},
    {".nextn.hnorm", "hnorm"},
    {".nextn.embed_tokens", "embed_tokens"},
    {".nextn.shared_head_head", "shared_head.head"},
    {".nextn.shared_head_norm", "shared_head.norm"},
    {0},
};

/* The first files have attn_kv_b, and the heads' sizes under the usual keys. Later ones have
 * attn_k_b and attn_v_b, and give the latent's sizes there. Some have all three tensors. */
static void set_heads(ps_translation *model)
{
    const bool is_split = ps_config_has(&model->metadata, "attention.key_length_mla");
    const char *key = is_split ? "attention.key_length_mla" : "attention.key_length";
    const int32_t rope_size =
        ps_translate_size(model, "rope.dimension_count", PS_MAX_LATENT_ROPE_SIZE);
    const int32_t size = ps_config_integer(&model->metadata, key, PS_REQUIRED, rope_size + 1,
                                           rope_size + PS_MAX_HEAD_SIZE);
    ps_translate_integer(model, "rope.dimension_count", "qk_rope_head_dim", rope_size);
    ps_translate_integer(model, NULL, "qk_nope_head_dim", size - rope_size);
    key = is_split ? "attention.value_length_mla" : "attention.value_length";
    ps_translate_keys(model, (ps_key_rename[]){{key, "v_head_dim", NULL}, {0}});
    json_object_object_del(model->config, "num_key_value_heads");
    for (int32_t layer = 0; layer <= model->n_layers; layer++) {
        ps_translate_drop(model, "blk.%d.%s.", layer, is_split ? "attn_kv_b" : "attn_k_b");
        if (!is_split)
            ps_translate_drop(model, "blk.%d.attn_v_b.", layer);
    }
}

static void describe_deepseek(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"leading_dense_block_count", "first_k_dense_replace", "0"},
        {"attention.kv_lora_rank", "kv_lora_rank", NULL},
        {"attention.indexer.head_count", "index_n_heads", NULL},
        {"attention.indexer.key_length", "index_head_dim", NULL},
        {"attention.indexer.top_k", "index_topk", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
    ps_translate_sigmoid_routing(model);
    set_heads(model);
    ps_translate_presence(model, "attention_bias", ".attn_output.bias");
    if (ps_translate_has_any(model, ".attn_q_a.weight"))
        ps_translate_integer(model, "attention.q_lora_rank", "q_lora_rank",
                             ps_translate_size(model, "attention.q_lora_rank", PS_MAX_WIDTH));
    else if (!ps_json_add_or_null(model->config, "q_lora_rank", NULL))
        (void)PS_FAIL_MEMORY(model->metadata.error);

    /* The key is a tenth of "mscale_all_dim", which "mscale" equals in every release. */
    const double mscale =
        10 * ps_config_real(&model->metadata, "rope.scaling.yarn_log_multiplier", 0, 0, 10);
    ps_translate_rope(model);
    ps_translation scaling = ps_translate_scaling(model);
    ps_translate_real(&scaling, "mscale", mscale);
    ps_translate_real(&scaling, "mscale_all_dim", mscale);
}

/* Some files have copies of an indexer in the layers that share it. If they also lack the key, the
 * context tells GLM-5.2, where the first three layers and then every fourth have their own. */
static bool has_own_indexer(const ps_translation *model, int32_t layer)
{
    const bool shares = ps_translate_size(model, "context_length", PS_MAX_POSITIONS) >= 1 << 20 &&
                        layer > 2 && layer % 4 != 2;
    const bool has_one = ps_translate_find(model, "blk.%d.indexer.proj.weight", layer) != NULL;
    return ps_translate_layer_flag(model, "attention.indexer.types", layer, has_one && !shares);
}

static void describe_glm(ps_translation *model)
{
    describe_deepseek(model);
    ps_translate_name(model, "glm-dsa.attention.indexer.types", "indexer_types");
    ps_translate_layers(model, "indexer_types", has_own_indexer, "full", "shared");
    for (int32_t layer = 0; layer < model->n_layers; layer++)
        if (!has_own_indexer(model, layer))
            ps_translate_drop(model, "blk.%d.indexer.", layer);
}

const ps_gguf_architecture ps_gguf_latents[] = {
    {"deepseek2", "deepseek_v3", describe_deepseek, DEEPSEEK, .has_mtp = true},
    {"deepseek32", "deepseek_v32", describe_deepseek, DEEPSEEK, .has_mtp = true},
    {"glm-dsa", "glm_moe_dsa", describe_glm, DEEPSEEK, .has_mtp = true},
    {0},
};
