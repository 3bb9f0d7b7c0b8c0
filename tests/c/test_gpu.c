/* The GPU back end against ref. This file is built twice: test_gpu runs on a real GPU, with the
 * best kernels and the portable ones, and test_gpu_emulated on the host, at both wave sizes.
 * The tests of one kind of kernel are in its gpu_*.h. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "gpu_attention.h"
#include "gpu_drafts.h"
#include "gpu_experts.h"
#include "gpu_latents.h"
#include "gpu_mixers.h"
#include "gpu_plans.h"
#include "gpu_products.h"
#include "measure/profile/profile.h"
#include "measure/selftest/draws.h"
#include "measure/trial.h"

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
        cmocka_unit_test(test_a_model_that_is_too_wide_is_refused),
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
