/* The architectures that have the usual attention in every layer. */
#include "models/gguf/architecture.h"

/* ---- Llama, Mistral, Mixtral and Qwen ---- */

static const ps_tensor_rename MIXTRAL[] = {
    {".ffn_gate_inp", "block_sparse_moe.gate"},
    {".ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"},
    {".ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"},
    {".ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"},
    /* The first files have a tensor for each expert. */
    {".ffn_gate.#", "block_sparse_moe.experts.#.w1"},
    {".ffn_up.#", "block_sparse_moe.experts.#.w3"},
    {".ffn_down.#", "block_sparse_moe.experts.#.w2"},
    {0},
};

static void describe_dense(ps_translation *model)
{
    ps_translate_head_rope(model);
    ps_translate_presence(model, "attention_bias", ".attn_output.bias");
    ps_translate_presence(model, "mlp_bias", ".ffn_down.bias");
}

/* Here the key is "mscale_all_dim" itself, and "mscale" is 1. */
static void describe_mistral3(ps_translation *model)
{
    describe_dense(model);
    ps_translation scaling = ps_translate_scaling(model);
    ps_translate_real(&scaling, "mscale", 1);
    ps_translate_real(
        &scaling, "mscale_all_dim",
        ps_config_real(&model->metadata, "rope.scaling.yarn_log_multiplier", 0, 0, 10));
}

/* The file doesn't have Mistral's window. */
static void describe_llama(ps_translation *model)
{
    describe_dense(model);
    ps_translate_keys(model, (ps_key_rename[]){{"expert_count", "num_local_experts", NULL}, {0}});
    if (ps_config_integer(&model->metadata, "expert_count", 0, 0, PS_MAX_EXPERTS) > 0)
        ps_translate_text(model, "model_type", "mixtral");
}

static void describe_qwen3_moe(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"expert_count", "num_experts", NULL},
        {"expert_weights_norm", "norm_topk_prob", "true"},
        {0},
    };
    describe_dense(model);
    ps_translate_keys(model, keys);
}

/* ---- GPT-2 ---- */

/* mlx-lm's names, under which the matrices are [out, in]. */
static const ps_tensor_rename GPT2[] = {
    {"token_embd", "model.wte"},   {"position_embd", "model.wpe"},
    {"output_norm", "model.ln_f"}, {".attn_norm", "ln_1"},
    {".attn_qkv", "attn.c_attn"},  {".attn_output", "attn.c_proj"},
    {".ffn_norm", "ln_2"},         {".ffn_up", "mlp.c_fc"},
    {".ffn_down", "mlp.c_proj"},   {0},
};

static void describe_gpt2(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"block_count", "n_layer", NULL},
        {"context_length", "n_positions", NULL},
        {"embedding_length", "n_embd", NULL},
        {"feed_forward_length", "n_inner", NULL},
        {"attention.head_count", "n_head", NULL},
        {"attention.layer_norm_epsilon", "layer_norm_epsilon", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
}

/* ---- Gemma 3 and gpt-oss ---- */

/* The key is a flag for each layer, or the period of the layers without a window. */
static bool is_windowed(const ps_translation *model, int32_t layer, int32_t usual_period)
{
    const char *key = "attention.sliding_window_pattern";
    if (!ps_config_integer(&model->metadata, "attention.sliding_window", 0, 0, INT32_MAX))
        return false;
    if (ps_json_length(ps_json_get(model->metadata.object, key)))
        return ps_translate_layer_flag(model, key, layer, false);
    return (layer + 1) % ps_config_integer(&model->metadata, key, usual_period, 1, INT32_MAX) != 0;
}

static bool is_windowed_in_gemma3(const ps_translation *model, int32_t layer)
{
    return is_windowed(model, layer, 6);
}

static bool is_windowed_in_gpt_oss(const ps_translation *model, int32_t layer)
{
    return is_windowed(model, layer, 2);
}

/* A file has 0 where a config has null. */
static void set_window(ps_translation *model)
{
    const char *key = "attention.sliding_window";
    const int32_t window = ps_config_integer(&model->metadata, key, 0, 0, INT32_MAX);
    if (window)
        ps_translate_integer(model, key, "sliding_window", window);
}

static const ps_tensor_rename GEMMA3[] = {
    {".post_attention_norm", "post_attention_layernorm"},
    {".ffn_norm", "pre_feedforward_layernorm"},
    {".post_ffw_norm", "post_feedforward_layernorm"},
    {0},
};

static void describe_gemma3(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"rope.freq_base_swa", "rope_local_base_freq", "10000"},
        {"final_logit_softcapping", "final_logit_softcapping", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
    ps_translate_head_rope(model);
    set_window(model);
    ps_translate_layers(model, "layer_types", is_windowed_in_gemma3, "sliding_attention",
                        "full_attention");
    /* No key has it. It is the head size in all but the 27B model, which has 62 layers. */
    const int32_t n_heads = ps_translate_size(model, "attention.head_count", PS_MAX_HEADS);
    ps_translate_integer(model, "attention.key_length", "query_pre_attn_scalar",
                         model->n_layers == 62 ? model->width / n_heads : model->head_size);
}

static const ps_tensor_rename GPT_OSS[] = {
    {".post_attention_norm", "post_attention_layernorm"},
    {".attn_sinks.weight", "self_attn.sinks"},
    {".ffn_gate_inp", "mlp.router"},
    {".ffn_gate_exps", "mlp.experts.gate_proj"},
    {".ffn_up_exps", "mlp.experts.up_proj"},
    {".ffn_down_exps", "mlp.experts.down_proj"},
    {0},
};

static void describe_gpt_oss(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"expert_count", "num_local_experts", NULL},
        {"expert_feed_forward_length", "intermediate_size", NULL},
        {0},
    };
    ps_translate_keys(model, keys);
    ps_translate_head_rope(model);
    ps_translation scaling = ps_translate_scaling(model);
    /* As in the releases. Most files are older than the key. */
    if (!ps_json_get(scaling.config, "truncate"))
        ps_translate_flag(&scaling, "truncate", false);
    set_window(model);
    ps_translate_layers(model, "layer_types", is_windowed_in_gpt_oss, "sliding_attention",
                        "full_attention");
}

/* ---- Phi-3 ---- */

static const ps_tensor_rename PHI3[] = {
    {".attn_qkv", "self_attn.qkv_proj"},
    {".ffn_up", "mlp.gate_up_proj"},
    {0},
};

static void describe_phi3(ps_translation *model)
{
    ps_translate_head_rope(model);
    set_window(model);
    ps_translate_keys(model, (ps_key_rename[]){{"rope.scaling.original_context_length",
                                                "original_max_position_embeddings", NULL},
                                               {0}});
}

/* ---- BERT ---- */

static const ps_tensor_rename BERT[] = {
    {"token_embd", "embeddings.word_embeddings"},
    {"position_embd", "embeddings.position_embeddings"},
    {"token_types", "embeddings.token_type_embeddings"},
    {"token_embd_norm", "embeddings.LayerNorm"},
    {".attn_q", "attention.self.query"},
    {".attn_k", "attention.self.key"},
    {".attn_v", "attention.self.value"},
    {".attn_output", "attention.output.dense"},
    {".attn_output_norm", "attention.output.LayerNorm"},
    {".ffn_up", "intermediate.dense"},
    {".ffn_down", "output.dense"},
    {".layer_output_norm", "output.LayerNorm"},
    {0},
};

/* RoBERTa's too, whose table of positions the converter has cut. */
static void describe_bert(ps_translation *model)
{
    ps_translate_keys(
        model, (ps_key_rename[]){{"attention.layer_norm_epsilon", "layer_norm_eps", NULL}, {0}});
    const ps_tensor *types = ps_translate_find(model, "token_types.weight");
    ps_translate_set(model, NULL, "type_vocab_size",
                     json_object_new_int64(types && types->rank > 1 ? types->shape[0] : 1));
}

const ps_gguf_architecture ps_gguf_decoders[] = {
    {"llama", "llama", describe_llama, .renames = MIXTRAL, .pairs_rows = true},
    {"mistral3", "llama", describe_mistral3, .pairs_rows = true},
    {"qwen2", "qwen2", .describe = describe_dense},
    {"qwen3", "qwen3", .describe = describe_dense},
    {"qwen3moe", "qwen3_moe", .describe = describe_qwen3_moe},
    /* A text has the same position in each section of these three's rope. */
    {"qwen2vl", "qwen2", .describe = describe_dense},
    {"qwen3vl", "qwen3", .describe = describe_dense},
    {"qwen3vlmoe", "qwen3_moe", .describe = describe_qwen3_moe},
    {"gpt2", "gpt2", describe_gpt2, .renames = GPT2, .layer_prefix = "model.h.#."},
    {"gemma3", "gemma3_text", describe_gemma3, .renames = GEMMA3},
    {"gpt-oss", "gpt_oss", describe_gpt_oss, .renames = GPT_OSS},
    {"phi3", "phi3", describe_phi3, .renames = PHI3},
    {"bert", "bert", describe_bert, .renames = BERT, .layer_prefix = "encoder.layer.#.",
     .is_encoder = true},
    {0},
};
