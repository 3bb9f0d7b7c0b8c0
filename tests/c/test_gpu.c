/* The GPU back end against ref. This file is built twice: test_gpu runs on a real GPU, with the
 * best kernels and the portable ones, and test_gpu_emulated on the host, at both wave sizes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "backends/gpu/host/emulator.h"
#include "backends/gpu/kernels.h"
#include "backends/gpu_checks.h"
#include "format/block_types.h"
#include "gpu_choice.h"
#include "gpu_drafts.h"
#include "gpu_plans.h"
#include "gpu_presence.h"
#include "measure/profile/profile.h"
#include "measure/selftest/conformance.h"
#include "measure/selftest/draws.h"
#include "measure/trial.h"

#ifdef EMULATED
enum { IS_EMULATED = true };
#else
enum { IS_EMULATED = false };
#endif

static const float TOLERANCE = PS_GPU_TOLERANCE;

static ps_settings settings;
static bool is_second_variant;

static ps_conformance on_gpu(ps_conformance suite)
{
    suite.open = ps_gpu_open;
    suite.settings = suite.settings ? suite.settings : &settings;
    suite.tolerance = suite.tolerance > 0 ? suite.tolerance : TOLERANCE;
    return suite;
}

static void check(ps_conformance suite, const ps_test_model *model)
{
    suite = on_gpu(suite);
    ps_error error;
    if (ps_conformance_check(&suite, model, &error) != PS_OK)
        fail_msg("%s", error.message);
}

static void check_products(ps_weight_format format)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.products(&settings, format, &(float){0}, &error), &error);
}

static void check_attention(ps_attention_case shape)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.attention(&settings, shape, &(float){0}, &error), &error);
}

static void check_indexer(ps_indexer_case shape, int32_t next_n_step)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.indexer(&settings, shape, next_n_step, &error), &error);
}

static void test_every_format_and_family(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance light = {.prompt_rows = 35, .cuts = {1, {19}}, .batch_sizes = {1, {3}}};
    const ps_conformance heavy = {
        .prompt_rows = 300,
        .cuts = {4, {1, 31, 65, 129}},
        .batch_sizes = {16, {2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129}}};
    const ps_model_list emulated_list = is_second_variant ? PS_MODELS_SMOKE : PS_MODELS_BASIC;
    const ps_test_model *model;
    for (size_t i = 0; (model = ps_test_model_at(IS_EMULATED ? emulated_list : PS_MODELS_FULL, i));
         i++)
        check(IS_EMULATED ? light : heavy, model);
}

static void test_products_in_every_format(void **state)
{
    (void)state;
    skip_without_gpu();
    size_t count;
    const ps_block_type *types = ps_block_types(&count);
    for (size_t i = 0; i < count; i++)
        if (!IS_EMULATED || i % 2 == is_second_variant)
            check_products(types[i].format);
    for (int32_t bits = 2; bits <= 8; bits++)
        if (ps_weight_bits_are_valid(bits) && (!IS_EMULATED || bits / 2 % 2 == is_second_variant))
            check_products((ps_weight_format){bits, 64, .type = PS_F16});
}

/* Both sides of each count of rows at which another product kernel takes over. */
static void test_kernel_boundaries(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite = {
        .prompt_rows = 70, .cuts = {1, {33}}, .batch_sizes = {9, {2, 3, 8, 9, 16, 17, 32, 33, 65}}};
    check(suite, &(ps_test_model){"boundaries", .format = {4, 64, .type = PS_F16}, "llama", 128, 64,
                                  40, 2, 1, 16});
    check(suite, &(ps_test_model){"boundaries-fp8", .format = {8, 64, .type = PS_E4M3}, "llama",
                                  128, 64, 40, 2, 1, 16});
    if (!IS_EMULATED) /* with one slice, Hopper gives the larger batches to the prompts' kernel */
        check(suite, &(ps_test_model){"boundaries-unsliced", .format = {4, 64, .type = PS_F16},
                                      "qwen2", 64, 320, 264, 2, 1, 32});
}

/* Both sides of the fused experts' rows and of each size of group. Two of three experts are chosen,
 * so that one gets more rows than a group holds. */
static void test_expert_boundaries(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite = {.prompt_rows = IS_EMULATED ? 70 : 300,
                                  .cuts = {1, {33}},
                                  .batch_sizes = {5, {4, 5, 7, 8, 30}}};
    const char *experts = ", \"num_local_experts\": 3, \"num_experts_per_tok\": 2";
    check(suite, &(ps_test_model){"expert-groups", .format = {4, 64, .type = PS_F16}, "mixtral", 64,
                                  64, 40, 1, 1, 16, experts});
    if (!IS_EMULATED)
        check((ps_conformance){.prompt_rows = 3, .batch_sizes = {1, {3}}},
              &(ps_test_model){"experts-long-norm", .format = {4, 64, .type = PS_F16}, "mixtral",
                               4160, 64, 16, 1, 1, 16, experts});
}

static void test_ties_between_experts(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_expert_rule rules[] = {
        {PS_SCORES_SOFTMAX, 7, 5, 1, 1, .gain = 1},
        {PS_SCORES_SOFTMAX, PS_MAX_EXPERTS, 30, 1, 1, true, 1, 2, 0.5f, .shared_is_gated = true},
        {PS_SCORES_SIGMOID, 130, 9, 65, 6, .gain = 2.5f, 1, 1, .shared_is_gated = true},
    };
    ps_error error;
    for (uint32_t i = 0; i < 2 * PS_COUNT(rules); i++)
        assert_ok(check_choice(&settings, rules[i / 2], i % 2 ? 5 : 1, &error), &error);
}

/* Shapes at which a real card takes its largest blocks, fewer slices and the norm of long rows. */
static void test_large_matrices(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance few_rows = {.prompt_rows = 3, .batch_sizes = {1, {3}}};
    const ps_conformance many_rows = {
        .prompt_rows = 140, .cuts = {1, {50}}, .batch_sizes = {6, {2, 9, 17, 33, 65, 129}}};
    const ps_test_model long_rows = {
        "long-norm", .format = {4, 64, .type = PS_F16}, "llama", 4160, 16, 16, 1, 1, 16};
    if (!IS_EMULATED || !is_second_variant)
        check(IS_EMULATED ? few_rows : many_rows, &long_rows);
    if (!IS_EMULATED)
        check(many_rows, &(ps_test_model){"long-post-norm", .format = {4, 64, .type = PS_F16},
                                          "gemma3_text", 5376, 64, 16, 2, 1, 128});
    const ps_weight_format formats[] = {{4, 64, .type = PS_BF16},
                                        {6, 32, .type = PS_F16},
                                        {0, 0, .type = PS_BF16},
                                        {8, 128, .type = PS_E4M3}};
    for (size_t i = 0; i < PS_COUNT(formats) && !IS_EMULATED; i++)
        check(many_rows, &(ps_test_model){"large", .format = formats[i], "qwen3", 512, 8960, 50257,
                                          4, 2, 128});
}

/* Past two chunks of positions a row's attention is split. On a real card it also goes past
 * PS_GPU_MAX_SPLITS chunks, where a split takes several. */
static void test_long_contexts(void **state)
{
    (void)state;
    skip_without_gpu();
    const int32_t n_chunks = IS_EMULATED ? 2 : PS_GPU_MAX_SPLITS + 1;
    const ps_conformance suite = {.prompt_rows = n_chunks * PS_GPU_CHUNK_TOKENS - 2,
                                  .batch_sizes = {2, {2, 9}}};
    ps_test_model model = {"long", .format = {4, 32, .type = PS_F16}, "mistral", 32, 32, 16, 2, 1,
                           16,     ", \"sliding_window\": null"};
    if (IS_EMULATED ? is_second_variant : true)
        check(suite, &model);
    model.more_config = ", \"sliding_window\": 300";
    if (IS_EMULATED ? !is_second_variant : true)
        check(suite, &model);
}

/* Wider heads have shorter chunks. Splits are merged by more lanes past 8 and past 16 of them, and
 * a group of more than 8 heads has several blocks, whose teams write keys and values in turns. */
static void test_splits_of_every_width(void **state)
{
    (void)state;
    skip_without_gpu();
    const struct {
        bool is_emulated;
        int32_t n_chunks, n_heads, head_size;
    } cases[] = {{true, 2, 17, 128},  {true, 8, 1, 256},   {false, 8, 7, 128},
                 {false, 16, 4, 128}, {false, 16, 3, 256}, {false, PS_GPU_MAX_SPLITS + 1, 2, 256}};
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        const int32_t chunk = PS_GPU_CHUNK_TOKENS * 64 / cases[i].head_size;
        if (!IS_EMULATED || (cases[i].is_emulated && i % 2 == is_second_variant))
            check((ps_conformance){.prompt_rows = cases[i].n_chunks * chunk - 2,
                                   .batch_sizes = {IS_EMULATED ? 1 : 2, {2, 40}},
                                   .is_brief = IS_EMULATED},
                  &(ps_test_model){"splits", .format = {0, 0, .type = PS_F16}, "llama", 32, 32, 16,
                                   cases[i].n_heads, 1, cases[i].head_size});
    }
    /* Its outputs aren't stored in pairs, and go the way of a merge. */
    check((ps_conformance){.prompt_rows = 35, .batch_sizes = {1, {2}}, .is_brief = true},
          &(ps_test_model){"odd-heads", .format = {0, 0, .type = PS_F16}, "gpt2", 45, 32, 16, 3, 3,
                           15});
}

static void test_attention_in_every_cache_type(void **state)
{
    (void)state;
    skip_without_gpu();
    const int32_t head_sizes[] = {40, 128, 256};
    for (size_t i = 0; i < PS_COUNT(head_sizes); i++)
        for (ps_cache_type keys = PS_CACHE_F16; keys <= PS_CACHE_Q8; keys++)
            for (ps_cache_type values = PS_CACHE_F16; values <= PS_CACHE_Q8; values++)
                check_attention((ps_attention_case){head_sizes[i], keys, values, false});
    /* Hopper's kernel for prompts then has more tasks than blocks, and several tiles in each. */
    const ps_conformance suite = {.prompt_rows = 600, .cuts = {1, {131}}, .batch_sizes = {1, {3}}};
    for (size_t i = 0; i < PS_COUNT(head_sizes) && !IS_EMULATED; i++)
        check(suite, &(ps_test_model){"many-heads", .format = {0, 0, .type = PS_F16}, "mistral", 32,
                                      32, 16, 48, 16, head_sizes[i], ", \"sliding_window\": 140"});
}

static void test_sinks(void **state)
{
    (void)state;
    skip_without_gpu();
    for (ps_cache_type type = PS_CACHE_F16; type <= PS_CACHE_Q8; type++)
        check_attention((ps_attention_case){64, type, type, true});
    /* They count once in a row with several splits. */
    const ps_conformance suite = {.prompt_rows = 2 * PS_GPU_CHUNK_TOKENS - 2,
                                  .batch_sizes = {1, {2}}};
    if (!IS_EMULATED || is_second_variant)
        check(suite, &(ps_test_model){"sinks-split", .format = {0, 0, .type = PS_F16}, "gpt_oss",
                                      16, 16, 16, 2, 1, 16,
                                      ", \"num_local_experts\": 1, \"num_experts_per_tok\": 1, "
                                      "\"rope_scaling\": {\"rope_type\": \"default\"}"});
}

#define DELTA_NET(heads, size, groups, state)                                                      \
    ", \"full_attention_interval\": 2, \"linear_num_value_heads\": " #heads                        \
    ", \"linear_value_head_dim\": " #size ", \"linear_num_key_heads\": " #groups                   \
    ", \"linear_key_head_dim\": " #state

/* A head of several blocks, in groups that cycle. Then the released shapes, and the largest. */
static void test_delta_nets(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance light = {.prompt_rows = 19, .cuts = {1, {7}}, .batch_sizes = {1, {2}}};
    const ps_conformance heavy = {
        .prompt_rows = 140, .cuts = {3, {1, 9, 65}}, .batch_sizes = {4, {2, 16, 17, 33}}};
    const ps_test_model models[] = {
        {"delta-cycle", .format = {0, 0, .type = PS_F16}, "qwen3_5_text", 16, 16, 16, 1, 1, 16,
         DELTA_NET(4, 35, 2, 9) ", \"from_gguf\": true"},
        {"delta-real", .format = {4, 64, .type = PS_F16}, "qwen3_5_text", 64, 64, 64, 16, 2, 256,
         DELTA_NET(32, 128, 16, 128)},
        {"delta-widest", .format = {4, 64, .type = PS_F16}, "qwen3_5_text", 64, 64, 64, 1, 1, 16,
         DELTA_NET(2, 256, 1, 256)},
    };
    for (size_t i = 0; i < (IS_EMULATED ? is_second_variant : PS_COUNT(models)); i++)
        check(IS_EMULATED ? light : heavy, &models[i]);
}

/* A prompt that outlasts the scan's stages, cut at every place in a chunk, with heads that end
 * within a block. Then a group with more heads than one block prepares. */
static void test_mamba_prompts(void **state)
{
    (void)state;
    skip_without_gpu();
#ifdef EMULATED
    if (!is_second_variant) /* AMD's chips take the plain scan */
        assert_true(ps_gpu_emulate_chip("sm_86"));
#endif
#define MAMBA(heads, size)                                                                         \
    ", \"hybrid_override_pattern\": \"M\", \"mamba_num_heads\": " #heads                           \
    ", \"mamba_head_dim\": " #size                                                                 \
    ", \"n_groups\": 1, \"ssm_state_size\": 128, \"conv_kernel\": 4"
    check((ps_conformance){.prompt_rows = 150, .cuts = {1, {9}}, .batch_sizes = {1, {3}}},
          &(ps_test_model){"mamba-long", .format = {0, 0, .type = PS_F16}, "nemotron_h", 16, 16, 16,
                           1, 1, 16, MAMBA(1, 36)});
    check((ps_conformance){.prompt_rows = 20, .batch_sizes = {1, {2}}, .is_brief = true},
          &(ps_test_model){"mamba-heads", .format = {0, 0, .type = PS_F16}, "nemotron_h", 16, 16,
                           16, 1, 1, 16, MAMBA(17, 4)});
#undef MAMBA
}

static void test_pooling(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite =
        on_gpu((ps_conformance){.prompt_rows = IS_EMULATED ? 70 : 512,
                                .cuts = {1, {33}},
                                .batch_sizes = {1, {IS_EMULATED ? 3 : 129}}});
    const ps_model_list emulated_list = is_second_variant ? PS_MODELS_SMOKE : PS_MODELS_BASIC;
    ps_error error;
    assert_ok(ps_conformance_check_pooled_list(&suite, IS_EMULATED ? emulated_list : PS_MODELS_FULL,
                                               &error),
              &error);
}

static void test_residuals_beyond_float16(void **state)
{
    (void)state;
    skip_without_gpu();
    check_plan(&settings, enlarge_residuals, PS_PAGE_TOKENS, TOLERANCE);
}

/* The changes to neighbouring slots share an upload, and those to the next one don't. */
static void test_page_tables_of_long_contexts(void **state)
{
    (void)state;
    skip_without_gpu();
    check_plan(&settings, NULL, 3000 * PS_PAGE_TOKENS, TOLERANCE);
}

static void test_8_bit_caches_conform(void **state)
{
    (void)state;
    skip_without_gpu();
    ps_settings own = settings;
    ps_conformance suite = {.settings = &own,
                            .tolerance = PS_GPU_Q8_CACHE_TOLERANCE,
                            .prompt_rows = IS_EMULATED ? 35 : 300,
                            .cuts = {1, {19}},
                            .batch_sizes = {1, {IS_EMULATED ? 3 : 33}}};
    const ps_test_model models[] = {
        {"q8-cache", .format = {4, 32, .type = PS_F16}, "qwen3", 32, 32, 16, 2, 1, 128},
        {"q8-window", .format = {4, 32, .type = PS_F16}, "mistral", 32, 32, 16, 2, 2, 40,
         ", \"sliding_window\": 9"},
        {"q8-widest", .format = {4, 32, .type = PS_F16}, "llama", 32, 32, 16, 20, 1, 256},
    };
    for (int i = 0; i < (IS_EMULATED ? 2 : 9); i++) {
        const int pair = IS_EMULATED ? i * (1 + is_second_variant) : i / 3;
        own.key_type = pair == 1 ? PS_CACHE_F16 : PS_CACHE_Q8;
        own.value_type = pair == 2 ? PS_CACHE_F16 : PS_CACHE_Q8;
        check(suite, &models[i % 3]);
    }
    own.key_type = own.value_type = PS_CACHE_Q8;
    suite.prompt_rows = (PS_GPU_MAX_SPLITS + 1) * PS_GPU_CHUNK_TOKENS - 2;
    suite.cuts.values[0] = 1000;
    if (!IS_EMULATED)
        check(suite, &(ps_test_model){"q8-long", .format = {4, 32, .type = PS_F16}, "llama", 32, 32,
                                      16, 2, 1, 16});
}

static void test_latent_families(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance light = {.prompt_rows = 35, .cuts = {1, {19}}, .batch_sizes = {1, {3}}};
    const ps_conformance heavy = {
        .prompt_rows = 41, .cuts = {3, {1, 19, 33}}, .batch_sizes = {6, {2, 8, 9, 17, 33, 65}}};
    const ps_test_model *model;
    for (size_t i = 0;
         (model = ps_test_latent_model_at(IS_EMULATED ? PS_MODELS_BASIC : PS_MODELS_FULL, i)); i++)
        if (!IS_EMULATED || i % 2 == is_second_variant)
            check(IS_EMULATED ? light : heavy, model);
}

/* Past one chunk of positions, and on a real card past the most splits. */
static void test_long_latent_contexts(void **state)
{
    (void)state;
    skip_without_gpu();
    const int32_t n_chunks = IS_EMULATED ? 1 : PS_GPU_MAX_LATENT_SPLITS;
    const ps_conformance suite = {.prompt_rows = n_chunks * PS_GPU_CHUNK_TOKENS + 35,
                                  .batch_sizes = {1, {2}}};
    const ps_test_model model = {
        "long-latent",
        .format = {4, 32, .type = PS_F16},
        "deepseek_v3",
        32,
        32,
        16,
        2,
        2,
        16,
        ", \"first_k_dense_replace\": 2, \"q_lora_rank\": 32, \"kv_lora_rank\": 32, "
        "\"qk_nope_head_dim\": 16, \"qk_rope_head_dim\": 8, \"v_head_dim\": 16, "
        "\"n_routed_experts\": 8, \"num_experts_per_tok\": 2, \"n_group\": 1, \"topk_group\": 1, "
        "\"moe_intermediate_size\": 32"};
    if (!IS_EMULATED || is_second_variant)
        check(suite, &model);
}

/* The most shared memory of each kernel, and teams with less work than the other of their wave. */
static void test_shapes_at_the_limits_of_amd_chips(void **state)
{
    (void)state;
    skip_without_gpu();
#ifdef EMULATED
    assert_true(ps_gpu_emulate_chip(is_second_variant ? "gfx942" : "gfx1151"));
#endif
    const ps_weight_format q4 = {4, 32, .type = PS_F16};
    const struct {
        bool is_for_waves_of_64;
        int32_t prompt_rows;
        ps_test_model model;
    } cases[] = {
        {false, 3, {"widest-heads", .format = q4, "llama", 32, 32, 16, 17, 1, 256}},
        {false,
         9,
         {"widest-state", .format = q4, "qwen3_5_text", 32, 32, 16, 1, 1, 16,
          DELTA_NET(1, 32, 1, 256) ", \"rms_norm_eps\": 1e-4"}},
        /* Slices of 8 and 9 tiles. */
        {true, 3, {"uneven-slices", .format = q4, "gpt2", 32, 4160, 16, 1, 1, 32}},
        /* Three picks, and a window that leaves one team of a wave without a page. */
        {true,
         36,
         {"odd-pages", .format = q4, "mixtral", 32, 32, 16, 1, 1, 16,
          ", \"sliding_window\": 3, \"num_local_experts\": 3, \"num_experts_per_tok\": 3"}},
        /* GLM-5's latent and indexer, and values of one tile. */
        {true,
         9,
         {"widest-latent", .format = q4, "glm_moe_dsa", 64, 32, 16, 1, 1, 16,
          ", \"first_k_dense_replace\": 2, \"q_lora_rank\": 32, \"kv_lora_rank\": 512, "
          "\"qk_nope_head_dim\": 32, \"qk_rope_head_dim\": 64, \"v_head_dim\": 16, "
          "\"n_routed_experts\": 2, \"num_experts_per_tok\": 1, \"n_group\": 1, "
          "\"topk_group\": 1, \"moe_intermediate_size\": 32, \"index_n_heads\": 32, "
          "\"index_head_dim\": 128, \"index_topk\": 8"}},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++)
        if (!IS_EMULATED || cases[i].is_for_waves_of_64 == is_second_variant)
            check((ps_conformance){.prompt_rows = cases[i].prompt_rows}, &cases[i].model);
}

static void test_the_indexer_native_and_flattened(void **state)
{
    (void)state;
    skip_without_gpu();
    /* With one head, half of all scores tie at 0. */
    check_indexer((ps_indexer_case){1, 21, 70, 6, .adjacent = true}, is_second_variant ? 3 : 1);
    if (!IS_EMULATED || is_second_variant)
        check_indexer((ps_indexer_case){64, 128, 9, 3, .rounds_scales = true}, IS_EMULATED ? 7 : 1);
    if (IS_EMULATED)
        return;
    check_indexer((ps_indexer_case){32, 128, 2048, 1900, .adjacent = true}, 1);
    const ps_indexer_case prompt = {32, 128, 100, 40, .adjacent = true};
    ps_error error;
    assert_ok(ps_gpu_alone_checks.indexer_on_a_prompt(&settings, prompt, &error), &error);
}

static const drafting_case DRAFTERS[] = {
    {TINY_SPARSE, "mtp", 0},    {TINY_DENSE, "draft", TINY_HYBRID},
    {TINY_HYBRID, "lookup", 0}, {TINY_HYBRID, "draft", TINY_DENSE},
    {TINY_DENSE, "lookup", 0},
};

static void test_drafts_are_those_of_ref(void **state)
{
    (void)state;
    skip_without_gpu();
    for (int i = 0; i < 2; i++)
        if (!IS_EMULATED || i == is_second_variant)
            check_draft_logits(settings.kernels, DRAFTERS[i], IS_EMULATED ? 72 : MOST_DRAFT_ROWS,
                               30, TOLERANCE);
}

static void test_speculation_changes_no_bit(void **state)
{
    (void)state;
    skip_without_gpu();
    if (IS_EMULATED) {
        check_speculation(ps_gpu_open, settings.kernels, DRAFTERS[is_second_variant ? 2 : 0],
                          (depth_range){2, 2}, 12);
        return;
    }
    for (size_t i = 0; i < PS_COUNT(DRAFTERS); i++)
        check_speculation(ps_gpu_open, settings.kernels, DRAFTERS[i],
                          (depth_range){1, PS_MAX_DRAFTS}, 200);
    const drafting_case with_windows[] = {{TINY_WINDOWED, "lookup", 0},
                                          {TINY_DELTA, "draft", TINY_WINDOWED}};
    for (size_t i = 0; i < PS_COUNT(with_windows); i++)
        check_speculation(ps_gpu_open, settings.kernels, with_windows[i], (depth_range){3, 3}, 200);
    for (tiny_kind kind = TINY_DENSE; kind <= TINY_DELTA; kind++)
        check_self_drafting(ps_gpu_open, settings.kernels, kind);
}

static void test_sampler_agrees_with_the_host(void **state)
{
    (void)state;
    skip_without_gpu();
    static const struct {
        int32_t vocab_size, emulated_rows, real_rows;
    } sizes[] = {{1, 4, 100},        {64, 30, 50000},   {513, 40, 40000},
                 {12007, 24, 10000}, {152064, 2, 1000}, {300007, 0, 100}};
    for (size_t i = 0; i < PS_COUNT(sizes); i++) {
        const ps_draw_check cases = {.open = ps_gpu_open,
                                     .settings = &settings,
                                     .vocab_size = sizes[i].vocab_size,
                                     .n_rows =
                                         IS_EMULATED ? sizes[i].emulated_rows : sizes[i].real_rows,
                                     .max_batch = IS_EMULATED ? 4 : 33,
                                     .max_history = 1200,
                                     .seed = 2 * i + is_second_variant};
        ps_error error;
        if (cases.n_rows > 0 && ps_draw_check_cases(&cases, &error) != PS_OK)
            fail_msg("%s", error.message);
    }
}

static void test_top_k_beyond_the_vocabulary(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_draw_check cases = {ps_gpu_open, &settings, .n_rows = IS_EMULATED ? 1 : 200};
    ps_error error;
    if (ps_draw_check_large_top_k(&cases, &error) != PS_OK)
        fail_msg("%s", error.message);
}

/* Pre-emption, shared pages, masks and cancellation, with two steps in flight. */
static void test_under_the_scheduler(void **state)
{
    (void)state;
    skip_without_gpu();
    if (!IS_EMULATED || !is_second_variant)
        check_crowd(ps_gpu_open, settings.kernels);
    if (!IS_EMULATED || is_second_variant)
        check_hybrid_crowd(ps_gpu_open, settings.kernels);
    if (!IS_EMULATED)
        check_windowed_crowd(ps_gpu_open, settings.kernels);
}

static void check_trace(const char *unfused, int32_t batch)
{
    ps_error error;
    ps_backend *backend;
    ps_settings *own = SETTINGS("unfused", unfused, "parallel", "5", "ctx-size", "32");
    own->kernels = settings.kernels;
    assert_ok(ps_gpu_open(own, &backend, &error), &error);
    ps_engine *engine = load_tiny(TINY_HYBRID, own, backend);
    ps_profile profile = {.plain = {.batch = batch, .n_steps = 2}};
    ps_actions listed = {0};
    assert_ok(backend->ops->list_dispatches(backend, batch, &listed, &error), &error);
    assert_ok(ps_profile_set_roles(engine->plan, &listed, &profile.plain, &error), &error);
    free(listed.actions);
    if (backend->ops->set_trace(backend, &profile.trace, &error) != PS_OK) {
        print_message("not traced: %s\n", error.message);
    } else {
        ps_trial trial;
        const ps_bench_test test = {PS_BENCH_DECODE, .batch = batch, .n_tokens = 2};
        assert_ok(ps_trial_run(engine, &test, 1, &trial, &error), &error);
        assert_ok(backend->ops->set_trace(backend, NULL, &error), &error);
        profile.plain.n_trailing_steps = trial.n_trailing_steps;
        assert_ok(ps_profile_match_trace(&profile.plain, &profile.trace, &profile.window, &error),
                  &error);
    }
    ps_profile_release(&profile);
    ps_engine_destroy(engine);
}

/* A trace matches only if its kernels repeat with the period of the listed ones. */
static void test_the_listed_dispatches_are_the_traced_ones(void **state)
{
    (void)state;
    skip_without_gpu();
    check_trace("none", is_second_variant ? 5 : 1);
    check_trace("ssm,moe,norm_rope,graphs", is_second_variant ? 1 : 3);
}

#ifdef EMULATED
static const char *chips[2];

/* The two chips of a wave size take the tests by turns. */
static int take_next_chip(void **state)
{
    (void)state;
    static int turn;
    const char *chip = chips[turn++ % 2];
    print_message("on %s\n", chip);
    return ps_gpu_emulate_chip(chip) ? 0 : -1;
}
#endif

/* Its arguments are a variant and a pattern of tests. Emulated, a third names the one chip. */
int main(int argc, char **argv)
{
    struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_format_and_family),
        cmocka_unit_test(test_products_in_every_format),
        cmocka_unit_test(test_kernel_boundaries),
        cmocka_unit_test(test_expert_boundaries),
        cmocka_unit_test(test_ties_between_experts),
        cmocka_unit_test(test_large_matrices),
        cmocka_unit_test(test_long_contexts),
        cmocka_unit_test(test_splits_of_every_width),
        cmocka_unit_test(test_attention_in_every_cache_type),
        cmocka_unit_test(test_sinks),
        cmocka_unit_test(test_delta_nets),
        cmocka_unit_test(test_pooling),
        cmocka_unit_test(test_residuals_beyond_float16),
        cmocka_unit_test(test_page_tables_of_long_contexts),
        cmocka_unit_test(test_8_bit_caches_conform),
        cmocka_unit_test(test_latent_families),
        cmocka_unit_test(test_long_latent_contexts),
        cmocka_unit_test(test_shapes_at_the_limits_of_amd_chips),
        cmocka_unit_test(test_the_indexer_native_and_flattened),
        cmocka_unit_test(test_drafts_are_those_of_ref),
        cmocka_unit_test(test_speculation_changes_no_bit),
        cmocka_unit_test(test_sampler_agrees_with_the_host),
        cmocka_unit_test(test_under_the_scheduler),
        cmocka_unit_test(test_top_k_beyond_the_vocabulary),
        cmocka_unit_test(test_the_listed_dispatches_are_the_traced_ones),
        cmocka_unit_test(test_mamba_prompts),
    };
    is_second_variant = argc > 1 && strcmp(argv[1], IS_EMULATED ? "64" : "portable") == 0;
#ifdef EMULATED
    chips[0] = argc > 3 ? argv[3] : is_second_variant ? "gfx942" : "sm_86";
    chips[1] = argc > 3 ? argv[3] : is_second_variant ? "gfx950" : "gfx1151";
    for (size_t i = 0; i < PS_COUNT(tests); i++)
        tests[i].setup_func = take_next_chip;
#endif
    settings.kernels = is_second_variant ? PS_KERNELS_PORTABLE : PS_KERNELS_BEST;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
