/* test_gpu.c's tests of attention and its cache. */
#ifndef PS_TESTS_GPU_ATTENTION_H
#define PS_TESTS_GPU_ATTENTION_H

#include "gpu_suite.h"

static void check_attention(ps_attention_case shape)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.attention(&settings, shape, &(float){0}, &error), &error);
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
    if (!IS_EMULATED || is_second_variant)
        check(suite, &model);
    model.more_config = ", \"sliding_window\": 300";
    if (!IS_EMULATED || !is_second_variant)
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

#endif
