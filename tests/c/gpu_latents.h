/* test_gpu.c's tests of latent attention and the indexer. */
#ifndef PS_TESTS_GPU_LATENTS_H
#define PS_TESTS_GPU_LATENTS_H

#include "gpu_suite.h"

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

static void check_indexer(ps_indexer_case shape, int32_t next_n_step)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.indexer(&settings, shape, next_n_step, &error), &error);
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

#endif
