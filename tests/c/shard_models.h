/* Small models that 2 and 4 ranks can split: each kind of layer, and each way to cut it. */
#ifndef TESTS_SHARD_MODELS_H
#define TESTS_SHARD_MODELS_H

#include "measure/selftest/conformance.h"

/* clang-format off */
#define SET(key, value) ", \"" #key "\": " #value
#define SHARD_TIED SET(tie_word_embeddings, true)
#define SHARD_EXPERTS(key, count, picks, width) \
    SET(key, count) SET(num_experts_per_tok, picks) SET(moe_intermediate_size, width)
#define SHARD_GRANITE(shared_width) \
    ", \"layer_types\": [\"mamba\", \"attention\"]" SET(residual_multiplier, 0.6) \
    SET(embedding_multiplier, 6) SET(shared_intermediate_size, shared_width) \
    SET(mamba_n_heads, 8) SET(mamba_d_head, 16) SET(mamba_n_groups, 1) SET(mamba_d_state, 16) \
    SET(num_local_experts, 5) SET(num_experts_per_tok, 2)
#define SHARD_NEMOTRON(groups, shared_width) \
    SET(hybrid_override_pattern, "ME*-") SET(mamba_num_heads, 8) SET(mamba_head_dim, 16) \
    SET(n_groups, groups) SET(ssm_state_size, 20) \
    SET(moe_shared_expert_intermediate_size, shared_width) \
    SHARD_EXPERTS(n_routed_experts, 8, 3, 32)
#define SHARD_DELTA(heads, size, groups) \
    SET(rms_norm_eps, 1e-4) SET(full_attention_interval, 2) SET(linear_num_value_heads, heads) \
    SET(linear_value_head_dim, size) SET(linear_num_key_heads, groups) \
    SET(linear_key_head_dim, 24)
#define SHARD_LATENT(query_rank) \
    SET(first_k_dense_replace, 1) SET(q_lora_rank, query_rank) SET(kv_lora_rank, 64) \
    SET(qk_nope_head_dim, 32) SET(qk_rope_head_dim, 16) SET(v_head_dim, 32) SET(n_group, 1) \
    SET(topk_group, 1) SET(num_nextn_predict_layers, 1) \
    SHARD_EXPERTS(n_routed_experts, 6, 2, 32)

static const ps_test_model SHARD_MODELS[] = {
    /* name, format, family, width, MLP, vocabulary, heads, kv heads, head size */
    {"qwen3-q4",     .format = {4, 32, .type = PS_BF16},  "qwen3",   64, 160, 257, 4, 2, 32, SHARD_TIED},
    {"llama-biases", .format = {0, 0, .type = PS_F32},    "llama",   37, 51,  33,  8, 4, 10,
     SET(attention_bias, true) SET(mlp_bias, true)},
    {"llama-mixed",  .format = {8, 32, .type = PS_F16},   "llama",   64, 128, 65,  4, 1, 32, NULL, true},
    {"qwen3-fp8",    .format = {8, 32, .type = PS_E4M3},  "qwen3",   64, 224, 77,  4, 4, 32},
    /* Four ranks leave its MLP of three nests whole. */
    {"llama-nested", .format = {5, 32, PS_F16, PS_LEVELS_UNSIGNED, true}, "llama", 32, 768, 40, 4, 1, 16},
    {"gpt2-f16",     .format = {0, 0, .type = PS_F16},    "gpt2",    48, 200, 67,  4, 4, 12},
    {"phi3-q8",      .format = {8, 32, .type = PS_F16},   "phi3",    64, 128, 70,  8, 2, 16, SET(sliding_window, 11)},
    {"gemma3-bf16",  .format = {0, 0, .type = PS_BF16},   "gemma3_text", 64, 96, 101, 4, 1, 16,
     SET(sliding_window, 7) SET(sliding_window_pattern, 2) SET(final_logit_softcapping, 1.5)},
    {"gpt-oss-q8",   .format = {8, 32, .type = PS_BF16},  "gpt_oss", 64, 32,  90,  8, 2, 16,
     SET(sliding_window, 6) SET(num_local_experts, 7) SET(num_experts_per_tok, 2)
     ", \"rope_scaling\": {\"type\": \"yarn\", \"factor\": 4, \"original_max_position_embeddings\": 64}"},
    /* The first one's shared MLP becomes two experts, and the second's stays apart. */
    {"granite-q8",   .format = {8, 32, .type = PS_BF16},  "granitemoehybrid", 64, 32, 131, 4, 2, 32,
     SHARD_GRANITE(64) SHARD_TIED},
    {"granite-f32",  .format = {0, 0, .type = PS_F32},    "granitemoehybrid", 64, 19, 131, 4, 2, 16,
     SHARD_GRANITE(50) SET(mamba_proj_bias, true)},
    /* Four ranks have half a group of the norm each, or two groups. */
    {"nemotron-2",   .format = {8, 32, .type = PS_F16},   "nemotron_h", 64, 128, 97, 4, 1, 32, SHARD_NEMOTRON(2, 96)},
    {"nemotron-8",   .format = {0, 0, .type = PS_F16},    "nemotron_h", 64, 40,  97, 4, 1, 16, SHARD_NEMOTRON(8, 3)},
    {"qwen3-next",   .format = {0, 0, .type = PS_F32},    "qwen3_next", 45, 19, 150, 4, 2, 24,
     SHARD_DELTA(8, 7, 2) SHARD_EXPERTS(num_experts, 5, 2, 19) SET(shared_expert_intermediate_size, 27)
     SET(attention_bias, true)},
    {"qwen3.5-cycle", .format = {8, 32, .type = PS_F16},  "qwen3_5_moe_text", 64, 32, 90, 4, 1, 32,
     SHARD_DELTA(12, 32, 4) SHARD_EXPERTS(num_experts, 6, 2, 32) SET(shared_expert_intermediate_size, 32)
     SET(from_gguf, true)},
    {"v3-mtp-f32",   .format = {0, 0, .type = PS_F32},    "deepseek_v3", 45, 19, 150, 4, 4, 16,
     SHARD_LATENT(null) SET(attention_bias, true) SHARD_TIED},
    {"glm-mtp-q8",   .format = {8, 32, .type = PS_BF16},  "glm_moe_dsa", 64, 128, 131, 4, 4, 16,
     SHARD_LATENT(32) SET(index_n_heads, 16) SET(index_head_dim, 32) SET(index_topk, 8)
     SET(index_topk_pattern, "FS") SET(index_share_for_mtp_iteration, true)},
};

static const ps_test_model SHARD_ENCODER =
    {"bert-f32",     .format = {0, 0, .type = PS_F32},    "bert",    48, 70,  61,  4, 4, 12,
     SET(max_position_embeddings, 640)};
/* clang-format on */

#endif
