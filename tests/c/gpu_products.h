/* test_gpu.c's tests of the product kernels. */
#ifndef PS_TESTS_GPU_PRODUCTS_H
#define PS_TESTS_GPU_PRODUCTS_H

#include "format/block_types.h"
#include "gpu_suite.h"

static void check_products(ps_weight_format format)
{
    ps_error error;
    assert_ok(ps_gpu_alone_checks.products(&settings, format, &(float){0}, &error), &error);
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

#endif
