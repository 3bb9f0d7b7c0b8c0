/* What the self-test checks, from single kernels up, so that the first failure is the plainest. */
#include <string.h>

#include "backends/gpu/kernels.h"
#include "format/block_types.h"
#include "measure/selftest/checker.h"
#include "measure/selftest/draws.h"

#define Q4 .format = {4, 64, .type = PS_F16}
#define HALF .format = {0, 0, .type = PS_F16}
#define EXPERTS(count, picks)                                                                      \
    ", \"num_local_experts\": " #count ", \"num_experts_per_tok\": " #picks

static const char *const CACHE_TYPES[] = {[PS_CACHE_F16] = "f16", [PS_CACHE_Q8] = "q8_0"};

/* Of a model with its rows, cuts and batches. */
static const ps_conformance LIGHT = {.prompt_rows = 35, .cuts = {1, {19}}, .batch_sizes = {1, {3}}};
static const ps_conformance BRIEF = {.prompt_rows = 3, .batch_sizes = {1, {5}}, .is_brief = true};

/* ---- Weight formats ---- */

typedef struct {
    const char *name;
    ps_weight_format format;
    ps_check_size size;
} named_format;

/* The last two are what a gate of one of GGUF's types and values of another become. */
static const named_format OTHER_FORMATS[] = {
    {"f16", {0, 0, .type = PS_F16}, PS_CHECK_QUICK},
    {"fp8", {8, 64, .type = PS_E4M3}, PS_CHECK_QUICK},
    {"mlx-4", {4, 64, .type = PS_F16}, PS_CHECK_QUICK},
    {"mlx-2", {2, 64, .type = PS_F16}, PS_CHECK_SMALL},
    {"mlx-3", {3, 64, .type = PS_F16}, PS_CHECK_SMALL},
    {"mlx-5", {5, 64, .type = PS_F16}, PS_CHECK_SMALL},
    {"mlx-6", {6, 64, .type = PS_F16}, PS_CHECK_SMALL},
    {"mlx-8", {8, 64, .type = PS_F16}, PS_CHECK_SMALL},
    {"mixed-3", {3, 16, PS_F16, PS_LEVELS_UNSIGNED, true}, PS_CHECK_SMALL},
    {"mixed-6", {6, 16, PS_F16, PS_LEVELS_UNSIGNED, true}, PS_CHECK_SMALL},
};

/* Those, and then GGUF's types. False after the last. */
static bool format_at(size_t index, named_format *found)
{
    size_t n_types;
    const ps_block_type *types = ps_block_types(&n_types);
    if (index < PS_COUNT(OTHER_FORMATS)) {
        *found = OTHER_FORMATS[index];
        return true;
    }
    index -= PS_COUNT(OTHER_FORMATS);
    if (index >= n_types)
        return false;
    const ps_weight_format format = types[index].format;
    const bool is_common = format.nested && format.levels != PS_LEVELS_IQ4 && format.bits >= 4;
    *found = (named_format){types[index].name, format, is_common ? PS_CHECK_QUICK : PS_CHECK_SMALL};
    return true;
}

/* ---- A GPU's kernels on their own ---- */

static void check_attention(ps_checker *run, ps_check_size size, ps_attention_case shape)
{
    if (ps_check_begin(run, size, 1, "attention/%d-%s-%s%s", shape.head_size,
                       CACHE_TYPES[shape.keys], CACHE_TYPES[shape.values],
                       shape.has_sinks ? "-sinks" : ""))
        ps_check_end(run, run->gpu->attention(&run->settings, shape, &run->check.worst_error,
                                              &run->check.error));
}

static void check_kernels(ps_checker *run)
{
    const ps_settings *settings = &run->settings;
    ps_error *error = &run->check.error;
    named_format each;
    for (size_t i = 0; format_at(i, &each); i++)
        if (ps_check_begin(run, each.size, 1, "products/%s", each.name))
            ps_check_end(run,
                         run->gpu->products(settings, each.format, &run->check.worst_error, error));

    const int32_t head_sizes[] = {40, 128, 256};
    for (size_t i = 0; i < PS_COUNT(head_sizes); i++)
        for (ps_cache_type keys = PS_CACHE_F16; keys <= PS_CACHE_Q8; keys++)
            for (ps_cache_type values = PS_CACHE_F16; values <= PS_CACHE_Q8; values++)
                check_attention(run, keys == values ? PS_CHECK_QUICK : PS_CHECK_SMALL,
                                (ps_attention_case){head_sizes[i], keys, values, false});
    for (ps_cache_type type = PS_CACHE_F16; type <= PS_CACHE_Q8; type++)
        check_attention(run, PS_CHECK_SMALL, (ps_attention_case){64, type, type, true});

    static const struct {
        const char *name;
        ps_check_size size;
        ps_indexer_case shape;
    } indexers[] = {
        /* With one head, half of all scores tie at 0. */
        {"one-head", PS_CHECK_SMALL, {1, 21, 70, 6, .adjacent = true}},
        {"64-heads", PS_CHECK_LARGE, {64, 128, 9, 3, .rounds_scales = true}},
        {"60k-positions", PS_CHECK_LARGE, {32, 128, 2048, 1900, .adjacent = true}},
    };
    for (size_t i = 0; i < PS_COUNT(indexers); i++)
        if (ps_check_begin(run, indexers[i].size, 0, "indexer/%s", indexers[i].name))
            ps_check_end(run, run->gpu->indexer(settings, indexers[i].shape, 1, error));
    if (ps_check_begin(run, PS_CHECK_LARGE, 0, "indexer/prompt"))
        ps_check_end(run,
                     run->gpu->indexer_on_a_prompt(
                         settings, (ps_indexer_case){32, 128, 100, 40, .adjacent = true}, error));
}

/* ---- The sampler ---- */

static void check_sampler(ps_checker *run)
{
    static const struct {
        ps_check_size size;
        int32_t vocab_size, n_rows, max_batch;
    } cases[] = {{PS_CHECK_SMALL, 1, 4, 4},        {PS_CHECK_SMALL, 64, 30, 4},
                 {PS_CHECK_QUICK, 513, 40, 4},     {PS_CHECK_SMALL, 12007, 24, 4},
                 {PS_CHECK_LARGE, 32000, 300, 33}, {PS_CHECK_LARGE, 152064, 100, 33}};
    ps_draw_check draws = {ps_backend_open, &run->settings, .max_history = 1200};
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        draws.vocab_size = cases[i].vocab_size;
        draws.n_rows = cases[i].n_rows;
        draws.max_batch = cases[i].max_batch;
        draws.seed = 2 * i;
        if (ps_check_begin(run, cases[i].size, 0, "sampler/%d-tokens", draws.vocab_size))
            ps_check_end(run, ps_draw_check_cases(&draws, &run->check.error));
    }
    draws.n_rows = 1;
    if (ps_check_begin(run, PS_CHECK_SMALL, 0, "sampler/large-top-k"))
        ps_check_end(run, ps_draw_check_large_top_k(&draws, &run->check.error));
}

/* ---- Models ---- */

static float tolerance_for(const ps_checker *run, const ps_test_model *model)
{
    if (run->gpu)
        return run->settings.key_type == PS_CACHE_Q8 ? PS_GPU_Q8_CACHE_TOLERANCE : PS_GPU_TOLERANCE;
    return model->format.bits && model->format.bits <= 4 ? PS_CPU_INT8_TOLERANCE : PS_CPU_TOLERANCE;
}

static bool begin_model(ps_checker *run, ps_check_size size, const char *group,
                        const ps_test_model *model, ps_conformance *suite)
{
    suite->open = ps_backend_open;
    suite->settings = &run->settings;
    suite->tolerance = tolerance_for(run, model);
    suite->worst_error = &run->check.worst_error;
    return ps_check_begin(run, size, suite->tolerance, "%s/%s", group, model->name);
}

static void check_model(ps_checker *run, ps_check_size size, const char *group,
                        ps_conformance suite, const ps_test_model *model)
{
    if (begin_model(run, size, group, model, &suite))
        ps_check_end(run, ps_conformance_check(&suite, model, &run->check.error));
}

/* A CPU's int8 inputs move the scores of many experts or positions by more than the gaps between
 * them, and the worst of many rows far from ref's. It gets 8 bits, and their closer tolerance. */
static void check_touchy_model(ps_checker *run, ps_check_size size, const char *group,
                               ps_conformance suite, ps_test_model model)
{
    if (!run->gpu && model.format.bits && model.format.levels == PS_LEVELS_UNSIGNED)
        model.format.bits = 8;
    check_model(run, size, group, suite, &model);
}

static ps_check_size size_of(const ps_test_model *model)
{
    return model->list == PS_MODELS_SMOKE   ? PS_CHECK_QUICK
           : model->list == PS_MODELS_BASIC ? PS_CHECK_SMALL
                                            : PS_CHECK_LARGE;
}

static void check_families(ps_checker *run)
{
    const ps_test_model *model;
    for (size_t i = 0; (model = ps_test_model_at(PS_MODELS_FULL, i)); i++)
        if (model->list == PS_MODELS_FULL && model->more_config &&
            strstr(model->more_config, "experts"))
            check_touchy_model(run, PS_CHECK_LARGE, "models", LIGHT, *model);
        else
            check_model(run, size_of(model), "models", LIGHT, model);
    for (size_t i = 0; (model = ps_test_latent_model_at(PS_MODELS_FULL, i)); i++)
        check_touchy_model(run, size_of(model), "latent", LIGHT, *model);
    ps_pooling pooling;
    for (size_t i = 0; (model = ps_test_pooled_model_at(PS_MODELS_FULL, i, &pooling)); i++) {
        ps_conformance suite = {.prompt_rows = 70, .cuts = {1, {33}}, .batch_sizes = {1, {3}}};
        if (begin_model(run, size_of(model), "pooling", model, &suite))
            ps_check_end(run,
                         ps_conformance_check_pooled(&suite, model, pooling, &run->check.error));
    }
}

/* An embedding, a head and experts, alone and in groups. A row attends only to itself, since a
 * sharp softmax would magnify the rounding of nested scales. */
static void check_formats(ps_checker *run)
{
    named_format each;
    for (size_t i = 0; format_at(i, &each); i++) {
        const int32_t width = each.format.nested ? PS_WEIGHT_NEST : 64;
        const ps_test_model model = {each.name, .format = each.format,
                                     "mixtral", width,
                                     width,     16,
                                     1,         1,
                                     16,        EXPERTS(2, 1) ", \"sliding_window\": 1"};
        check_model(run, PS_CHECK_SMALL, "formats", BRIEF, &model);
    }
}

static void check_8_bit_caches(ps_checker *run)
{
    const ps_test_model models[] = {
        {"q8_0", HALF, "qwen3", 32, 32, 16, 2, 1, 128},
        {"q8_0-window", HALF, "mistral", 32, 32, 16, 2, 2, 40, ", \"sliding_window\": 9"},
    };
    run->settings.key_type = run->settings.value_type = PS_CACHE_Q8;
    for (size_t i = 0; i < PS_COUNT(models); i++)
        check_model(run, PS_CHECK_SMALL, "caches", LIGHT, &models[i]);
    run->settings.key_type = run->settings.value_type = PS_CACHE_F16;
}

#define MAMBA_256                                                                                  \
    ", \"hybrid_override_pattern\": \"M\", \"mamba_num_heads\": 1, \"mamba_head_dim\": 16, "       \
    "\"n_groups\": 1, \"ssm_state_size\": 256, \"conv_kernel\": 4"
#define DELTA_NET_256                                                                              \
    ", \"rms_norm_eps\": 1e-4, \"full_attention_interval\": 2, \"linear_num_value_heads\": 1, "    \
    "\"linear_value_head_dim\": 16, \"linear_num_key_heads\": 1, \"linear_key_head_dim\": 256"
#define LATENT(size)                                                                               \
    ", \"first_k_dense_replace\": 2, \"q_lora_rank\": 64, \"kv_lora_rank\": " #size                \
    ", \"qk_nope_head_dim\": 64, \"qk_rope_head_dim\": 8, \"v_head_dim\": 16, "                    \
    "\"n_routed_experts\": 8, \"num_experts_per_tok\": 2, \"n_group\": 1, \"topk_group\": 1, "     \
    "\"moe_intermediate_size\": 32"
#define GATED_SHARED_EXPERT                                                                        \
    ", \"full_attention_interval\": 1, \"num_experts\": 3, \"num_experts_per_tok\": 2, "           \
    "\"moe_intermediate_size\": 64, \"shared_expert_intermediate_size\": 64"
#define NO_WINDOW ", \"sliding_window\": null"

/* Sizes at which other kernels take over, or a row is split. */
static void check_boundaries(ps_checker *run)
{
    enum { SMALL = PS_CHECK_SMALL, LARGE = PS_CHECK_LARGE, CHUNK = PS_GPU_CHUNK_TOKENS };
    /* clang-format off */
    const struct {
        int size;
        ps_conformance suite;
        ps_test_model model;
    } cases[] = {
        {SMALL, {.prompt_rows = 70, .cuts = {1, {33}}, .batch_sizes = {9, {2, 3, 8, 9, 16, 17, 32, 33, 65}}},
                {"batches", Q4, "llama", 128, 64, 40, 2, 1, 16}},
        {SMALL, {.prompt_rows = 70, .cuts = {1, {33}}, .batch_sizes = {5, {4, 5, 7, 8, 30}}},
                {"expert-groups", Q4, "mixtral", 64, 64, 40, 1, 1, 16, EXPERTS(3, 2)}},
        {SMALL, {.prompt_rows = 2 * CHUNK - 2, .batch_sizes = {1, {2}}, .is_brief = true},
                {"split-attention", HALF, "mistral", 32, 32, 16, 2, 1, 16, ", \"sliding_window\": 300"}},
        {SMALL, BRIEF, {"router-q4", .format = {4, 128, .type = PS_F16}, "mixtral", 128, 128, 16, 1, 1, 16, EXPERTS(3, 2), .mixed_formats = true}},
        {SMALL, BRIEF, {"router-q6", .format = {6, 64, .type = PS_F16}, "mixtral", 64, 64, 16, 1, 1, 16, EXPERTS(3, 2), .mixed_formats = true}},
        {SMALL, BRIEF, {"router-q8", .format = {8, 64, .type = PS_F16}, "mixtral", 64, 64, 16, 1, 1, 16, EXPERTS(3, 2), .mixed_formats = true}},
        {SMALL, BRIEF, {"router-fp8", .format = {8, 64, .type = PS_E4M3}, "mixtral", 64, 64, 16, 1, 1, 16, EXPERTS(3, 2), .mixed_formats = true}},
        {SMALL, BRIEF, {"router-in-parts", .format = {8, 64, .type = PS_F16}, "qwen3_5_moe_text", 64, 64, 16, 1, 1, 16, GATED_SHARED_EXPERT, .mixed_formats = true}},
        {SMALL, BRIEF, {"long-rows", HALF, "mixtral", 4160, 16, 16, 1, 1, 16, EXPERTS(2, 1)}},
        {SMALL, BRIEF, {"long-post-norms", HALF, "gemma3_text", 4160, 16, 16, 1, 1, 16}},
        {SMALL, {.prompt_rows = 13, .cuts = {1, {5}}}, {"normed-prompt", HALF, "llama", 1048, 16, 16, 1, 1, 16}},
        {SMALL, LIGHT, {"mamba-256", HALF, "nemotron_h", 16, 16, 16, 1, 1, 16, MAMBA_256}},
        {SMALL, LIGHT, {"delta-net-256", HALF, "qwen3_5_text", 16, 16, 16, 1, 1, 16, DELTA_NET_256}},
        {SMALL, BRIEF, {"latent-64", Q4, "deepseek_v3", 64, 64, 16, 1, 1, 16, LATENT(64)}},
        {SMALL, BRIEF, {"latent-512", .format = {8, 64, .type = PS_E4M3}, "deepseek_v3", 64, 64, 16, 1, 1, 16, LATENT(512)}},
        {LARGE, {.prompt_rows = 140, .cuts = {1, {50}}, .batch_sizes = {6, {2, 9, 17, 33, 65, 129}}},
                {"large-matrices", Q4, "qwen3", 256, 4480, 12007, 4, 2, 128}},
        {LARGE, {.prompt_rows = 300, .batch_sizes = {2, {17, 129}}, .is_brief = true},
                {"large-float-batches", HALF, "llama", 576, 320, 1031, 2, 1, 64}},
        {LARGE, {.prompt_rows = 3, .batch_sizes = {3, {32, 33, 65}}},
                {"large-unsliced-batches", Q4, "qwen2", 64, 320, 264, 2, 1, 32}},
        {LARGE, BRIEF, {"uneven-slices", Q4, "llama", 2880, 64, 9600, 1, 1, 16}},
        {LARGE, {.prompt_rows = 300, .cuts = {2, {31, 129}}, .batch_sizes = {4, {16, 33, 97, 129}}, .copy_bytes = 1 << 20},
                {"large-batches", Q4, "mixtral", 128, 128, 257, 4, 2, 32, EXPERTS(8, 2)}},
        {LARGE, {.prompt_rows = 900, .cuts = {1, {333}}},
                {"large-prompt", Q4, "mistral", 1088, 320, 16, 1, 1, 64, NO_WINDOW}},
        {LARGE, {.prompt_rows = (PS_GPU_MAX_SPLITS + 1) * CHUNK - 2, .batch_sizes = {1, {2}}},
                {"long-context", HALF, "mistral", 32, 32, 16, 1, 1, 16, NO_WINDOW}},
        {LARGE, {.prompt_rows = 300, .cuts = {1, {131}}, .batch_sizes = {1, {3}}},
                {"many-heads", HALF, "mistral", 32, 32, 16, 48, 48, 72, ", \"sliding_window\": 150"}},
        {LARGE, {.prompt_rows = 2 * CHUNK + 35, .batch_sizes = {1, {2}}},
                {"long-latent-context", HALF, "deepseek_v3", 32, 32, 16, 2, 2, 16, LATENT(32)}},
    };
    /* clang-format on */
    for (size_t i = 0; i < PS_COUNT(cases); i++)
        check_touchy_model(run, cases[i].size, "sizes", cases[i].suite, cases[i].model);
}

void ps_check_all(ps_checker *run)
{
    const ps_settings *settings = &run->settings;
    ps_error *error = &run->check.error;
    if (run->gpu)
        check_kernels(run);
    check_sampler(run);
    check_families(run);
    check_formats(run);
    check_8_bit_caches(run);
    check_boundaries(run);

    const float tolerance = run->gpu ? PS_GPU_TOLERANCE : PS_CPU_TOLERANCE;
    if (ps_check_begin(run, PS_CHECK_QUICK, tolerance, "speculation/drafts"))
        ps_check_end(run, ps_check_drafts(settings, tolerance, &run->check.worst_error, error));
    for (int32_t next_n = 2; next_n <= PS_MAX_DRAFTS + 1; next_n++)
        if (ps_check_begin(run, next_n == 5 ? PS_CHECK_SMALL : PS_CHECK_LARGE, 0,
                           "speculation/next-n-%d", next_n))
            ps_check_end(run, ps_check_speculation(settings, next_n, error));
    if (ps_check_begin(run, PS_CHECK_SMALL, 0, "measuring"))
        ps_check_end(run, ps_check_measuring(settings, error));
}
