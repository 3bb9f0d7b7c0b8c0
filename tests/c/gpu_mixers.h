/* test_gpu.c's tests of Mamba-2 and delta nets. */
#ifndef PS_TESTS_GPU_MIXERS_H
#define PS_TESTS_GPU_MIXERS_H

#include "gpu_suite.h"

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

#endif
