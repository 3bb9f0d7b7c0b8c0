/* The GPU back end against ref. This file is built twice: test_gpu runs on a real GPU, with the
 * best kernels and the portable ones, and test_gpu_emulated on the host, at both wave sizes. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backends/gpu/host/emulator.h"
#include "backends/gpu/kernels.h"
#include "backends/sampler.h"
#include "backends/sampling.h"
#include "support/conformance.h"

#ifdef EMULATED
enum { IS_EMULATED = true };
#else
enum { IS_EMULATED = false };
#endif

/* What float16 itself costs on these models, whose attention is sharp: rounding the operands of
 * ref's own products moves its worst logit by up to 0.011 in 35 rows. Twice that covers the
 * thousands of rows that a real card runs. */
static const float TOLERANCE = 0.022f;

static ps_settings settings;
static bool is_second_variant;

static void skip_without_gpu(void)
{
    ps_gpu_device device;
    ps_error error;
    const ps_status status = ps_gpu_device_open(false, &device, &error);
    ps_gpu_device_close(&device);
    if (status != PS_OK) {
        print_message("skipped: %s\n", error.message);
        skip();
    }
}

static void check(ps_conformance suite, const ps_test_model *model)
{
    suite.open = ps_gpu_open;
    suite.settings = &settings;
    suite.tolerance = TOLERANCE;
    suite.verbose = !IS_EMULATED;
    ps_error error;
    if (ps_conformance_check(&suite, model, &error) != PS_OK)
        fail_msg("%s", error.message);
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

/* Both sides of each count of rows at which another product kernel takes over. */
static void test_kernel_boundaries(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite = {
        .prompt_rows = 70, .cuts = {1, {33}}, .batch_sizes = {9, {2, 3, 8, 9, 16, 17, 32, 33, 65}}};
    check(suite, &(ps_test_model){"boundaries", .format = {4, 64, PS_F16}, "llama", 128, 64, 40, 2,
                                  1, 16});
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
        "long-norm", .format = {4, 64, PS_F16}, "llama", 4160, 16, 16, 1, 1, 16};
    if (!IS_EMULATED || !is_second_variant)
        check(IS_EMULATED ? few_rows : many_rows, &long_rows);
    const ps_weight_format formats[] = {{4, 64, PS_BF16}, {6, 32, PS_F16}, {0, 0, PS_BF16}};
    for (size_t i = 0; i < PS_COUNT(formats) && !IS_EMULATED; i++)
        check(many_rows, &(ps_test_model){"large", .format = formats[i], "qwen3", 512, 8960, 50257,
                                          4, 2, 128});
}

/* Past one chunk of positions a row's attention is split. On a real card it also goes past
 * PS_GPU_MAX_SPLITS chunks, where a split takes several. */
static void test_long_contexts(void **state)
{
    (void)state;
    skip_without_gpu();
    const int32_t n_chunks = IS_EMULATED ? 2 : PS_GPU_MAX_SPLITS + 1;
    const ps_conformance suite = {.prompt_rows = n_chunks * PS_GPU_CHUNK_TOKENS - 2,
                                  .batch_sizes = {2, {2, 9}}};
    ps_test_model model = {"long", .format = {4, 32, PS_F16},   "mistral", 32, 32, 16, 2, 1,
                           16,     ", \"sliding_window\": null"};
    if (IS_EMULATED ? is_second_variant : true)
        check(suite, &model);
    model.more_config = ", \"sliding_window\": 300";
    if (IS_EMULATED ? !is_second_variant : true)
        check(suite, &model);
}

/* ---- The sampler, on rows that no small model gives ---- */

static uint64_t next_random(uint64_t *counter)
{
    return ps_sample_mix(++*counter * 0x9e3779b97f4a7c15u);
}

/* Flat or peaked, with or without many ties, and now and then not finite. */
static void make_logits(float *logits, int32_t vocab_size, uint64_t *counter)
{
    static const float spreads[] = {0, 0.01f, 4, 40, 1e30f};
    static const float faults[] = {NAN, INFINITY, -INFINITY};
    const float spread = spreads[next_random(counter) % PS_COUNT(spreads)];
    const uint64_t n_levels = next_random(counter) % 2 ? 1 << 20 : 30;
    for (int32_t i = 0; i < vocab_size; i++) {
        const float level = (float)(next_random(counter) % n_levels) / (float)n_levels;
        logits[i] = spread * (powf(level, 9) - 0.5f);
    }
    if (next_random(counter) % 16 == 0)
        logits[next_random(counter) % vocab_size] = faults[next_random(counter) % PS_COUNT(faults)];
}

static ps_sampling make_sampling(int32_t vocab_size, uint64_t *counter)
{
    static const float temperatures[] = {0, 1e-5f, 0.8f, 1, 50};
    static const float top_ps[] = {1, 1, 0.95f, 0.3f, 0}, min_ps[] = {0, 0, 0.05f, 1};
    const int32_t top_ks[] = {0, 0, 1, 5, 40, 300, 600, vocab_size - 1};
    ps_sampling sampling = {.temperature = temperatures[next_random(counter) % 5]};
    sampling.top_k = top_ks[next_random(counter) % PS_COUNT(top_ks)] % vocab_size;
    sampling.top_p = top_ps[next_random(counter) % PS_COUNT(top_ps)];
    sampling.min_p = min_ps[next_random(counter) % PS_COUNT(min_ps)];
    sampling.seed = next_random(counter);
    return sampling;
}

static void check_draws(ps_gpu_device *device, int32_t vocab_size, int32_t n_rows)
{
    const size_t n_chunks = PS_CEIL_DIV(vocab_size, PS_GPU_SAMPLE_CHUNK);
    float *logits = ps_gpu_alloc_pinned(device, vocab_size * sizeof(float));
    ps_gpu_output *output = ps_gpu_alloc_pinned(device, sizeof *output);
    ps_sampled *found = ps_gpu_alloc_pinned(device, sizeof *found);
    uint64_t *scratch = calloc(vocab_size, sizeof *scratch), counter = vocab_size;
    const ps_gpu_sample_args args = {
        .logits = {logits, vocab_size},
        .vocab_size = vocab_size,
        .outputs = output,
        .summaries = ps_gpu_alloc(device, n_chunks * sizeof(ps_gpu_chunk_summary))};
    for (int32_t row = 0; row < n_rows; row++) {
        make_logits(logits, vocab_size, &counter);
        *output = (ps_gpu_output){make_sampling(vocab_size, &counter), PS_NONE, row, found};
        ps_gpu_sample(device, &args, 1);
        ps_gpu_mark(device, 0);
        ps_gpu_wait(device, 0);
        assert_int_equal(device->failure.code, PS_OK);
        const ps_sampled expected =
            ps_sample_row(logits, vocab_size, &output->sampling, row, scratch);
        if (found->token != expected.token ||
            (expected.token >= 0 && !(fabsf(found->logprob - expected.logprob) <= 1e-4f)))
            fail_msg("row %d of vocabulary %d: token %d (logprob %g), expected %d (%g)", row,
                     vocab_size, found->token, found->logprob, expected.token, expected.logprob);
    }
    ps_gpu_free(args.summaries);
    ps_gpu_free_pinned(logits);
    ps_gpu_free_pinned(output);
    ps_gpu_free_pinned(found);
    free(scratch);
}

static void test_sampler_agrees_with_the_host(void **state)
{
    (void)state;
    skip_without_gpu();
    ps_gpu_device device;
    ps_error error;
    assert_int_equal(ps_gpu_device_open(settings.kernels == PS_KERNELS_PORTABLE, &device, &error),
                     PS_OK);
    const int32_t effort = IS_EMULATED ? 1 : 20;
    check_draws(&device, 1, 4);
    check_draws(&device, 513, 40 * effort);
    check_draws(&device, 12007, 60 * effort);
    check_draws(&device, 151936, 6 * effort);
    ps_gpu_device_close(&device);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_format_and_family),
        cmocka_unit_test(test_kernel_boundaries),
        cmocka_unit_test(test_large_matrices),
        cmocka_unit_test(test_long_contexts),
        cmocka_unit_test(test_sampler_agrees_with_the_host),
    };
    is_second_variant = argc > 1 && strcmp(argv[1], IS_EMULATED ? "64" : "portable") == 0;
#ifdef EMULATED
    ps_gpu_emulate_wave_size(is_second_variant ? 64 : 32);
#endif
    settings.kernels = is_second_variant ? PS_KERNELS_PORTABLE : PS_KERNELS_BEST;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
