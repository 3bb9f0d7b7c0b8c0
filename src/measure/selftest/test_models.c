#include "measure/selftest/test_models.h"

#include <stdlib.h>
#include <string.h>

#include "models/model.h"

#define TIED ", \"tie_word_embeddings\": true"
#define BIASES ", \"attention_bias\": true, \"mlp_bias\": true"
#define WINDOW(size) ", \"sliding_window\": " #size
#define LATE_WINDOW WINDOW(33) ", \"use_sliding_window\": true, \"max_window_layers\": 1"
#define PARTIAL_ROPE ", \"partial_rotary_factor\": 0.25"
#define GELU ", \"hidden_act\": \"gelu\""
#define YARN                                                                                       \
    ", \"rope_scaling\": {\"type\": \"yarn\", \"factor\": 4, "                                     \
    "\"original_max_position_embeddings\": 64}"
#define PICKS(count) ", \"num_experts_per_tok\": " #count
#define EXPERTS(count, picks) ", \"num_local_experts\": " #count PICKS(picks)
#define EXPERT_WIDTH(width) ", \"moe_intermediate_size\": " #width
#define NORMALISE(flag) ", \"norm_topk_prob\": " #flag
#define STEP_LIMITS ", \"time_step_limit\": [0.01, 0.1]"
/* Granite's experts are as wide as the model's MLP. */
#define GRANITE(second_layer, shared_width)                                                        \
    ", \"layer_types\": [\"mamba\", \"" second_layer "\"], \"embedding_multiplier\": 6, "          \
    "\"residual_multiplier\": 0.6, \"attention_multiplier\": 0.1, \"logits_scaling\": 3, "         \
    "\"shared_intermediate_size\": " #shared_width
#define GRANITE_MAMBA(heads, size, groups, state, taps)                                            \
    ", \"mamba_n_heads\": " #heads ", \"mamba_d_head\": " #size ", \"mamba_n_groups\": " #groups   \
    ", \"mamba_d_state\": " #state ", \"mamba_d_conv\": " #taps
#define GRANITE_OPTIONS                                                                            \
    ", \"mamba_proj_bias\": true, \"mamba_conv_bias\": false, \"position_embedding_type\": "       \
    "\"rope\""
#define NEMOTRON(layers, heads, size, groups, state, taps)                                         \
    ", \"hybrid_override_pattern\": \"" layers "\", \"mamba_num_heads\": " #heads                  \
    ", \"mamba_head_dim\": " #size ", \"n_groups\": " #groups ", \"ssm_state_size\": " #state      \
    ", \"conv_kernel\": " #taps
#define SIGMOID(count, picks, width, shared_width)                                                 \
    ", \"n_routed_experts\": " #count PICKS(picks)                                                 \
        EXPERT_WIDTH(width) ", \"routed_scaling_factor\": 1.5, "                                   \
                            "\"moe_shared_expert_intermediate_size\": " #shared_width
#define GROUPS(count, kept) ", \"n_group\": " #count ", \"topk_group\": " #kept
#define LATENT(query_rank, latent, key, rope, value)                                               \
    ", \"first_k_dense_replace\": 1, \"q_lora_rank\": " #query_rank ", \"kv_lora_rank\": " #latent \
    ", \"qk_nope_head_dim\": " #key ", \"qk_rope_head_dim\": " #rope ", \"v_head_dim\": " #value
#define ROUTED(count, picks, width, groups, kept)                                                  \
    ", \"routed_scaling_factor\": 1.5, \"n_routed_experts\": " #count PICKS(picks)                 \
        EXPERT_WIDTH(width) GROUPS(groups, kept)
#define INDEXER(heads, size, top_k)                                                                \
    ", \"index_n_heads\": " #heads ", \"index_head_dim\": " #size ", \"index_topk\": " #top_k
#define SECOND_SHARES ", \"index_topk_pattern\": \"FS\""
#define ROUNDED_SCALES ", \"quantization_config\": {\"scale_fmt\": \"ue8m0\"}"
#define HALF_SPLIT ", \"rope_interleave\": false"
#define MTP ", \"num_nextn_predict_layers\": 1"
#define MTP_REUSING MTP ", \"index_share_for_mtp_iteration\": true"
#define GEMMA(window, scalar)                                                                      \
    WINDOW(window) ", \"sliding_window_pattern\": 2, \"query_pre_attn_scalar\": " #scalar
#define SOFTCAP ", \"final_logit_softcapping\": 1.5"
/* Random values seldom reach the released limit. */
#define GPT_OSS(window, count, picks)                                                              \
    WINDOW(window) EXPERTS(count, picks) YARN ", \"swiglu_limit\": 1.25"
/* The first layer has the delta net, and the second attention. Early on a random head's result may
 * nearly cancel, and the epsilon keeps its norm from magnifying the rounding. */
#define DELTA(heads, size, groups, state, taps)                                                    \
    ", \"rms_norm_eps\": 1e-4, \"full_attention_interval\": 2, "                                   \
    "\"linear_num_value_heads\": " #heads ", \"linear_value_head_dim\": " #size                    \
    ", \"linear_num_key_heads\": " #groups ", \"linear_key_head_dim\": " #state                    \
    ", \"linear_conv_kernel_dim\": " #taps
#define CYCLING_GROUPS ", \"from_gguf\": true"
#define GATED_SHARED(count, picks, width, shared_width)                                            \
    ", \"num_experts\": " #count PICKS(picks)                                                      \
        EXPERT_WIDTH(width) ", \"shared_expert_intermediate_size\": " #shared_width
#define HYBRID "granitemoehybrid"
#define SMOKE PS_MODELS_SMOKE
#define BASIC PS_MODELS_BASIC
#define FULL PS_MODELS_FULL

/* Ordered by list. A matrix whose width the group size doesn't divide stays in floats. */
/* clang-format off */
static const ps_test_model MODELS[] = {
    /* name, list, format, family, width, MLP, vocabulary, heads, kv heads, head size */
    {"qwen3-q4",     SMOKE, {4, 64, .type = PS_BF16},  "qwen3",   64,  128, 257, 2, 1, 64, TIED, false},
    {"gpt2-f16",     SMOKE, {0, 0, .type = PS_F16},    "gpt2",    48,  72,  67,  3, 3, 16, NULL, false},
    {"mistral-q8",   SMOKE, {8, 32, .type = PS_F16},   "mistral", 96,  32,  72,  3, 1, 32, WINDOW(9), false},
    {"granite-q4",   SMOKE, {4, 64, .type = PS_BF16},  HYBRID,    64,  64,  131, 2, 1, 32,
     GRANITE("attention", 128) GRANITE_MAMBA(2, 32, 1, 16, 4) EXPERTS(6, 2) TIED, false},

    {"llama-bf16",   BASIC, {0, 0, .type = PS_BF16},   "llama",   72,  100, 257, 7, 1, 16, BIASES YARN, false},
    {"llama-f32",    BASIC, {0, 0, .type = PS_F32},    "llama",   37,  51,  33,  2, 2, 80, PARTIAL_ROPE GELU, false},
    {"qwen2-q2",     BASIC, {2, 128, .type = PS_F16},  "qwen2",   128, 128, 96,  2, 1, 128, LATE_WINDOW, false},
    {"qwen3-q3",     BASIC, {3, 32, .type = PS_BF16},  "qwen3",   96,  160, 131, 1, 1, 256, NULL, false},
    {"gpt2-q5",      BASIC, {5, 64, .type = PS_F32},   "gpt2",    128, 192, 257, 2, 2, 64, NULL, false},
    {"llama-q6",     BASIC, {6, 64, .type = PS_F16},   "llama",   64,  72,  100, 20, 1, 16, TIED, false},
    {"llama-mixed",  BASIC, {4, 64, .type = PS_F16},   "llama",   128, 64,  65,  3, 1, 24, NULL, true},
    {"qwen3-fp8",    BASIC, {8, 128, .type = PS_E4M3}, "qwen3",   128, 256, 77,  2, 1, 64, TIED, false},
    {"mixtral-fp8",  BASIC, {8, 32, .type = PS_E4M3},  "mixtral", 96,  32,  90,  2, 1, 16, EXPERTS(4, 2), false},
    {"nemotron-q8",  BASIC, {8, 32, .type = PS_F16},   "nemotron_h", 64, 32, 97, 2, 1, 16,
     NEMOTRON("ME*-", 4, 24, 2, 20, 3) SIGMOID(8, 3, 32, 96) GROUPS(4, 2), false},
    {"qwen3-moe-q4", BASIC, {4, 32, .type = PS_F16},   "qwen3_moe", 64, 32, 120, 2, 1, 16,
     EXPERTS(9, 3) EXPERT_WIDTH(96) ", \"mlp_only_layers\": [0]", false},
    {"mixtral-bf16", BASIC, {0, 0, .type = PS_BF16},   "mixtral", 40,  27,  90,  2, 1, 16, EXPERTS(4, 2), false},
    {"gemma3-q4",    BASIC, {4, 32, .type = PS_BF16},  "gemma3_text", 64, 96, 101, 2, 1, 32, GEMMA(7, 24) SOFTCAP, false},
    {"phi3-q8",      BASIC, {8, 32, .type = PS_F16},   "phi3",    64,  32,  70,  4, 2, 16, WINDOW(11), false},
    {"gpt-oss-q4",   BASIC, {4, 32, .type = PS_BF16},  "gpt_oss", 64,  32,  90,  4, 2, 16, GPT_OSS(6, 5, 2), false},
    {"qwen3-next-q5", BASIC, {5, 32, .type = PS_F16},  "qwen3_next", 64, 32, 90, 2, 1, 32,
     DELTA(4, 16, 2, 24, 4) GATED_SHARED(6, 2, 32, 32), false},

    {"smollm-q4",    FULL,  {4, 64, .type = PS_BF16},  "llama",   576, 1536, 257, 9, 3, 64, TIED, false},
    {"smollm-bf16",  FULL,  {0, 0, .type = PS_BF16},   "llama",   576, 320, 1031, 9, 3, 64, TIED, false},
    {"gpt2-q4",      FULL,  {4, 64, .type = PS_F32},   "gpt2",    320, 1280, 5003, 4, 4, 80, NULL, false},
    {"qwen2-f16",    FULL,  {0, 0, .type = PS_F16},    "qwen2",   200, 328, 515, 14, 2, 128, NULL, false},
    {"gpt2-f32",     FULL,  {0, 0, .type = PS_F32},    "gpt2",    75,  301, 50,  5, 5, 15, NULL, false},
    {"qwen3-mixed",  FULL,  {3, 32, .type = PS_BF16},  "qwen3",   192, 96,  257, 4, 2, 64, NULL, true},
    {"window-1",     FULL,  {4, 32, .type = PS_BF16},  "mistral", 64,  96,  31,  4, 2, 16, WINDOW(1), false},
    {"window-32",    FULL,  {4, 64, .type = PS_F16},   "mistral", 128, 64,  64,  8, 2, 128, WINDOW(32), false},
    {"wide-heads",   FULL,  {4, 64, .type = PS_F16},   "qwen3",   64,  64,  40,  20, 1, 256, PARTIAL_ROPE, false},
    {"q2-g32",       FULL,  {2, 32, .type = PS_BF16},  "llama",   96,  224, 129, 6, 2, 16, BIASES, false},
    {"q2-g64",       FULL,  {2, 64, .type = PS_F32},   "qwen3",   192, 64,  257, 4, 4, 80, TIED, false},
    {"q3-g64",       FULL,  {3, 64, .type = PS_F16},   "qwen2",   192, 320, 72,  7, 1, 64, NULL, false},
    {"q3-g128",      FULL,  {3, 128, .type = PS_F32},  "gpt2",    128, 384, 99,  1, 1, 128, NULL, false},
    {"q4-g32",       FULL,  {4, 32, .type = PS_F16},   "llama",   96,  544, 257, 6, 2, 80, BIASES GELU, false},
    {"q4-g128",      FULL,  {4, 128, .type = PS_BF16}, "qwen3",   384, 640, 300, 4, 2, 128, TIED YARN, false},
    {"q5-g32",       FULL,  {5, 32, .type = PS_BF16},  "mistral", 160, 96,  257, 2, 2, 48, WINDOW(70), false},
    {"q5-g128",      FULL,  {5, 128, .type = PS_F16},  "llama",   128, 384, 17,  8, 1, 16, TIED, false},
    {"q6-g32",       FULL,  {6, 32, .type = PS_F32},   "qwen2",   32,  224, 257, 6, 2, 16, TIED, false},
    {"q6-g128",      FULL,  {6, 128, .type = PS_BF16}, "qwen3",   256, 128, 96,  2, 1, 64, NULL, false},
    {"q8-g64",       FULL,  {8, 64, .type = PS_BF16},  "gpt2",    192, 576, 257, 2, 2, 96, NULL, false},
    {"q8-g128",      FULL,  {8, 128, .type = PS_F32},  "llama",   128, 256, 63,  4, 2, 32, PARTIAL_ROPE, false},
    {"fp8-g64",      FULL,  {8, 64, .type = PS_E4M3},  "llama",   192, 576, 257, 3, 1, 64, BIASES, false},
    {"long-rows",    FULL,  {4, 64, .type = PS_F16},   "llama",   64,  4160, 257, 2, 1, 32, NULL, false},

    /* The released models' heads, states and counts of experts, on narrow rows. */
    {"granite-real", FULL,  {4, 64, .type = PS_BF16},  HYBRID,    192, 128, 515, 3, 1, 128,
     GRANITE("mamba", 256) GRANITE_MAMBA(6, 64, 1, 128, 4) EXPERTS(64, 6) TIED, false},
    {"nemotron-real", FULL, {4, 64, .type = PS_BF16},  "nemotron_h", 192, 64, 515, 4, 1, 128,
     NEMOTRON("M*E", 16, 64, 8, 128, 4) SIGMOID(128, 6, 192, 384), false},
    {"qwen3-moe-128", FULL, {4, 64, .type = PS_F16},   "qwen3_moe", 128, 64, 700, 4, 2, 32,
     EXPERTS(128, 8) EXPERT_WIDTH(64) NORMALISE(true), false},
    {"mixtral-q3",   FULL,  {3, 128, .type = PS_F16},  "mixtral", 128, 640, 257, 4, 2, 32, EXPERTS(8, 2) WINDOW(20), false},
    /* No experts. */
    {"granite-dense", FULL, {6, 32, .type = PS_F16},   HYBRID,    96,  32,  257, 2, 2, 48,
     GRANITE("attention", 160) GRANITE_MAMBA(4, 80, 2, 256, 2) GRANITE_OPTIONS EXPERTS(0, 0), false},
    {"nemotron-dense", FULL, {0, 0, .type = PS_BF16},  "nemotron_h", 72, 100, 257, 2, 1, 16,
     NEMOTRON("M-M*", 2, 256, 2, 16, 1) STEP_LIMITS BIASES ", \"use_bias\": true", false},
    /* A shared MLP that stays apart from the experts. */
    {"granite-odd",  FULL,  {0, 0, .type = PS_F32},    HYBRID,    45,  19,  150, 3, 1, 15,
     GRANITE("mamba", 50) GRANITE_MAMBA(9, 7, 3, 13, 4) STEP_LIMITS EXPERTS(5, 1), false},
    {"nemotron-q5",  FULL,  {5, 32, .type = PS_F32},   "nemotron_h", 96, 32, 300, 2, 1, 16,
     NEMOTRON("EME", 6, 80, 3, 33, 4) SIGMOID(24, 4, 96, 160) GROUPS(4, 2) NORMALISE(false), false},
    /* The groups don't divide an expert's width, so its second matrix stays in floats. */
    {"nemotron-q4",  FULL,  {4, 64, .type = PS_F16},   "nemotron_h", 128, 32, 300, 2, 1, 16,
     NEMOTRON("ME", 4, 33, 4, 64, 4) SIGMOID(16, 2, 116, 232), false},
    {"all-chosen",   FULL,  {2, 32, .type = PS_F16},   HYBRID,    64,  32,  64,  2, 1, 32,
     GRANITE("attention", 64) GRANITE_MAMBA(64, 1, 1, 1, 4) EXPERTS(30, 30), false},

    /* Released heads and states on narrow rows, and then odd sizes. */
    {"gemma3-real",  FULL,  {4, 64, .type = PS_BF16},  "gemma3_text", 192, 128, 515, 4, 1, 256, GEMMA(40, 256), false},
    {"phi3-real",    FULL,  {4, 64, .type = PS_F16},   "phi3",    192, 128, 257, 2, 2, 96, NULL, false},
    {"gpt-oss-real", FULL,  {4, 64, .type = PS_BF16},  "gpt_oss", 192, 192, 515, 16, 2, 64, GPT_OSS(32, 32, 4), false},
    {"qwen3.5-real", FULL,  {4, 64, .type = PS_BF16},  "qwen3_5_moe_text", 128, 64, 515, 8, 1, 256,
     DELTA(4, 128, 2, 128, 4) GATED_SHARED(256, 8, 64, 64), false},
    {"qwen3.5-cycle", FULL, {8, 32, .type = PS_F16},   "qwen3_5_text", 96, 160, 257, 6, 1, 64,
     DELTA(6, 128, 2, 128, 4) CYCLING_GROUPS TIED, false},
    {"gpt-oss-mxfp4", FULL, {4, 32, PS_BF16, PS_LEVELS_E2M1, false}, "gpt_oss", 96, 160, 257, 4, 2, 64, GPT_OSS(9, 8, 4), false},
    {"gemma3-odd",   FULL,  {0, 0, .type = PS_F32},    "gemma3_text", 45, 19, 150, 3, 1, 14, GEMMA(3, 9) SOFTCAP BIASES, false},
    {"gpt-oss-odd",  FULL,  {0, 0, .type = PS_BF16},   "gpt_oss", 45,  19,  150, 6, 2, 10, GPT_OSS(1, 3, 3), false},
    /* Its gated shared MLP stays apart from the experts, and the next one's becomes two of them. */
    {"qwen3-next-odd", FULL, {0, 0, .type = PS_F32},   "qwen3_next", 45, 19, 150, 3, 1, 24,
     DELTA(9, 7, 3, 13, 3) GATED_SHARED(5, 2, 19, 27) NORMALISE(false) BIASES, false},
    {"qwen3.5-odd",  FULL,  {5, 32, .type = PS_F16},   "qwen3_5_moe_text", 96, 32, 150, 2, 2, 16,
     DELTA(6, 80, 3, 33, 2) GATED_SHARED(7, 3, 32, 64) CYCLING_GROUPS, false},
};

/* The first layer is dense and the second has experts. The last two sizes are unused. */
static const ps_test_model LATENT_MODELS[] = {
    {"glm-mtp-q4",   SMOKE, {4, 32, .type = PS_BF16},  "glm_moe_dsa", 64, 64, 131, 2, 2, 16,
     LATENT(32, 64, 32, 16, 32) ROUTED(4, 2, 32, 1, 1) INDEXER(16, 32, 8) SECOND_SHARES MTP_REUSING, false},

    {"v3-mtp-q8",    BASIC, {8, 32, .type = PS_F16},   "deepseek_v3", 64, 96, 97, 3, 3, 16,
     LATENT(64, 32, 32, 8, 64) ROUTED(8, 2, 32, 4, 2) YARN MTP, false},
    {"v32-mtp-bf16", BASIC, {0, 0, .type = PS_BF16},   "deepseek_v32", 72, 40, 120, 5, 5, 16,
     LATENT(40, 48, 24, 16, 40) ROUTED(4, 2, 24, 1, 1) INDEXER(16, 48, 12) ROUNDED_SCALES YARN MTP, false},

    /* The released models' latents and heads, on narrow rows. */
    {"glm-real",     FULL,  {4, 64, .type = PS_BF16},  "glm_moe_dsa", 128, 64, 515, 64, 64, 16,
     LATENT(64, 512, 192, 64, 256) ROUTED(8, 2, 64, 1, 1) INDEXER(32, 128, 16) MTP_REUSING, false},
    {"v32-real",     FULL,  {4, 64, .type = PS_F16},   "deepseek_v32", 128, 64, 257, 16, 16, 16,
     LATENT(128, 512, 128, 64, 128) ROUTED(16, 2, 64, 4, 2) INDEXER(64, 128, 20) ROUNDED_SCALES YARN, false},
    /* One matrix gives the queries. */
    {"v3-odd",       FULL,  {0, 0, .type = PS_F32},    "deepseek_v3", 45, 19, 150, 7, 7, 16,
     LATENT(null, 37, 13, 6, 21) ROUTED(5, 1, 19, 1, 1) HALF_SPLIT BIASES TIED, false},
    {"glm-odd",      FULL,  {3, 32, .type = PS_F16},   "glm_moe_dsa", 96, 32, 150, 3, 3, 16,
     LATENT(50, 96, 20, 10, 33) ROUTED(5, 2, 32, 1, 1) INDEXER(17, 27, 5) BIASES TIED MTP, false},
};
/* clang-format on */

const ps_test_model *ps_test_latent_model_at(ps_model_list list, size_t index)
{
    const bool is_listed = index < PS_COUNT(LATENT_MODELS) && LATENT_MODELS[index].list <= list;
    return is_listed ? &LATENT_MODELS[index] : NULL;
}

const ps_test_model *ps_test_model_at(ps_model_list list, size_t index)
{
    return index < PS_COUNT(MODELS) && MODELS[index].list <= list ? &MODELS[index] : NULL;
}

const ps_test_model *ps_test_model_named(const char *name)
{
    for (size_t i = 0; i < PS_COUNT(MODELS); i++)
        if (strcmp(MODELS[i].name, name) == 0)
            return &MODELS[i];
    return NULL;
}

/* To be freed. NULL without memory. */
static char *config_of(const ps_test_model *model)
{
    const char *more = model->more_config ? model->more_config : "";
    if (strcmp(model->family, "gpt2") == 0)
        return ps_format("{\"model_type\": \"gpt2\", \"n_layer\": 2, \"n_positions\": 4096, "
                         "\"n_embd\": %d, \"n_inner\": %d, \"vocab_size\": %d, \"n_head\": %d%s}",
                         model->width, model->mlp_width, model->vocab_size, model->n_heads, more);
    return ps_format("{\"model_type\": \"%s\", \"num_hidden_layers\": 2, "
                     "\"max_position_embeddings\": 65536, \"hidden_size\": %d, "
                     "\"intermediate_size\": %d, \"vocab_size\": %d, \"num_attention_heads\": %d, "
                     "\"num_key_value_heads\": %d, \"head_dim\": %d%s}",
                     model->family, model->width, model->mlp_width, model->vocab_size,
                     model->n_heads, model->n_kv_heads, model->head_size, more);
}

/* Makes an op of each part, as the builder does for a checkpoint whose q, k and v differ. */
static void add_split_product(ps_plan *plan, ps_op op)
{
    const ps_weight whole = plan->weights[op.product.weight];
    const ps_weight_format formats[] = {whole.format, {.type = PS_BF16}, {6, 32, .type = PS_F16}};
    for (int32_t i = 0; i < PS_MIN(whole.n_parts, (int32_t)PS_COUNT(formats)); i++) {
        ps_weight weight = {whole.parts[i].rows, whole.columns, formats[i], 1,
                            .parts = {whole.parts[i]}};
        weight.parts[0].format = formats[i];
        if (i > 0)
            op.product.weight = plan->n_weights++;
        plan->weights[op.product.weight] = weight;
        plan->ops[plan->n_ops++] = op;
        op.product.output_column += weight.rows;
    }
}

static ps_status mix_formats(ps_test_plan *opened, ps_error *error)
{
    const ps_plan original = opened->plan;
    ps_plan *plan = &opened->plan;
    const size_t most = (size_t)original.n_ops * PS_WEIGHT_MAX_PARTS;
    plan->ops = ps_arena_alloc(&opened->memory, most, sizeof *plan->ops);
    plan->weights = ps_arena_alloc(&opened->memory, most, sizeof *plan->weights);
    if (!plan->ops || !plan->weights)
        return PS_FAIL_MEMORY(error);
    memcpy(plan->weights, original.weights, original.n_weights * sizeof *plan->weights);
    plan->n_ops = 0;
    for (const ps_op *op = original.ops; op < original.ops + original.n_ops; op++) {
        if (strcmp(op->role, "qkv") == 0 || strcmp(op->role, "router") == 0) {
            add_split_product(plan, *op);
            continue;
        }
        plan->ops[plan->n_ops++] = *op;
        if (op->kind == PS_OP_PRODUCT && op->product.gated) {
            ps_weight *pair = &plan->weights[op->product.weight];
            pair->parts[1].format = (ps_weight_format){5, 32, .type = PS_F16};
            pair->format = ps_weight_common_format(pair->format, pair->parts[1].format);
        }
    }
    plan->target.n_ops = plan->n_ops;
    plan->target.n_weights = plan->n_weights;
    return PS_OK;
}

/* Only GGUF has groups of 16, and a random model can't be opened with them. */
static void set_group_size(ps_plan *plan, int32_t group_size)
{
    for (ps_weight *weight = plan->weights; weight < plan->weights + plan->n_weights; weight++)
        for (int32_t i = 0; weight->format.bits && i < weight->n_parts; i++)
            weight->format.group_size = weight->parts[i].format.group_size = group_size;
}

static void quantise_routers(ps_plan *plan, ps_weight_format format)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (strcmp(op->role, "router") != 0)
            continue;
        ps_weight *weight = &plan->weights[op->product.weight];
        for (int32_t i = 0; i < weight->n_parts; i++)
            weight->format = weight->parts[i].format = format;
    }
}

ps_status ps_test_plan_open(const ps_test_model *model, ps_test_plan *opened, ps_error *error)
{
    *opened = (ps_test_plan){0};
    ps_weight_format format = model->format;
    if (format.nested)
        format.group_size = 32;
    char *config = config_of(model);
    const ps_status status = config
                                 ? ps_model_open_random_text(config, format, &opened->model, error)
                                 : PS_FAIL_MEMORY(error);
    free(config);
    PS_TRY(status);
    if (model->mixed_formats)
        quantise_routers(ps_model_edit_plan(opened->model), format);
    if (format.nested)
        set_group_size(ps_model_edit_plan(opened->model), model->format.group_size);
    opened->plan = *ps_model_plan(opened->model);
    return model->mixed_formats ? mix_formats(opened, error) : PS_OK;
}

void ps_test_plan_close(ps_test_plan *opened)
{
    ps_model_destroy(opened->model);
    ps_arena_free(&opened->memory);
}
