/* A GPU that leaves some ops to the CPU, and its dequantised copies. This file is built twice: for
 * a real GPU, and for the emulation. tests/python/test_offload.py compares with transformers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "engine/sizing.h"
#include "engine_crowd.h"
#include "gpu_presence.h"
#include "measure/selftest/conformance.h"

/* Of two layers, the CPU gets the first, and the second's experts. */
static void split_layers(ps_settings *settings)
{
    settings->gpu_layers = 1;
    settings->cpu_expert_layers = 2;
}

static void crowds_and_drafts_change_no_bit(void **state)
{
    (void)state;
    skip_without_gpu();
    adjust_settings = split_layers;
    check_crowd(ps_gpu_open, PS_KERNELS_BEST);
    check_hybrid_crowd(ps_gpu_open, PS_KERNELS_BEST);
    const depth_range depth = {2, 2};
    check_speculation(ps_gpu_open, PS_KERNELS_BEST, (drafting_case){TINY_HYBRID, "lookup", 0},
                      depth, 24);
    check_speculation(ps_gpu_open, PS_KERNELS_BEST, (drafting_case){TINY_SPARSE, "mtp", 0}, depth,
                      16);
    adjust_settings = NULL;
}

static reply score_prompt(ps_engine *engine, int32_t n_prompt)
{
    int32_t prompt[MAX_REPLY];
    ps_request request = make_request(engine, prompt, n_prompt, 4, 1);
    request.prompt_logprobs = true;
    return run_alone(engine, request);
}

/* A router or an indexer may decide a near-tie either way, so a few rows may differ by more. */
static void every_placement_agrees_with_ref(void **state)
{
    (void)state;
    skip_without_gpu();
    enum { N_PROMPT = 60 };
    static const char *const placements[][2] = {{"1", "0"}, {"2", "2"}, {"1", "2"}};
    static const tiny_kind kinds[] = {TINY_HYBRID, TINY_SPARSE};
    for (size_t i = 0; i < PS_COUNT(kinds) * PS_COUNT(placements); i++) {
        const char *const *flags = placements[i / 2];
        ps_engine *ref = load_on(ps_ref_open, PS_KERNELS_BEST, kinds[i % 2],
                                 SETTINGS("bits", "16", "speculate", "off", "ctx-size", "64"));
        ps_engine *split = load_on(ps_gpu_open, PS_KERNELS_BEST, kinds[i % 2],
                                   SETTINGS("bits", "16", "speculate", "off", "ctx-size", "64",
                                            "gpu-layers", flags[0], "n-cpu-moe", flags[1]));
        assert_non_null(split->host);
        const reply expected = score_prompt(ref, N_PROMPT), found = score_prompt(split, N_PROMPT);
        int32_t n_close = 0;
        for (int32_t row = 0; row < N_PROMPT - 1; row++)
            n_close += fabsf(found.prompt_logprobs[row] - expected.prompt_logprobs[row]) < 0.01f;
        assert_in_range(n_close, N_PROMPT * 9 / 10, N_PROMPT);

        uint32_t counts[2][8];
        ps_error error;
        assert_ok(ref->backend->ops->read_expert_counts(ref->backend, counts[0], &error), &error);
        assert_ok(split->backend->ops->read_expert_counts(split->backend, counts[1], &error),
                  &error);
        for (int32_t expert = 0; expert < ps_plan_routed_experts(ref->plan); expert++)
            assert_in_range(counts[1][expert] + 4, counts[0][expert], counts[0][expert] + 8);
        ps_engine_destroy(ref);
        ps_engine_destroy(split);
    }
}

/* A GPU that splits whatever plan it loads, as the engine does. */
static struct {
    ps_placement placement;
    ps_split *split;
    ps_backend *host;
    const ps_backend_ops *gpu_ops;
} shared;

static ps_status load_split(ps_backend *gpu, const ps_plan *plan, const ps_limits *limits,
                            ps_error *error)
{
    PS_TRY(ps_split_create(plan, shared.placement, &shared.split, error));
    assert_non_null(shared.split);
    gpu->ops->offload(gpu, shared.split, shared.host);
    PS_TRY(shared.host->ops->load(shared.host, &shared.split->host, limits, error));
    return shared.gpu_ops->load(gpu, &shared.split->device, limits, error);
}

static void destroy_split(ps_backend *gpu)
{
    shared.gpu_ops->destroy(gpu);
    ps_backend_destroy(shared.host);
    ps_split_destroy(shared.split);
}

static ps_status open_split(const ps_settings *settings, ps_backend **gpu, ps_error *error)
{
    static ps_backend_ops ops;
    PS_TRY(ps_cpu_open(settings, &shared.host, error));
    PS_TRY(ps_gpu_open(settings, gpu, error));
    shared.gpu_ops = (*gpu)->ops;
    ops = *shared.gpu_ops;
    ops.load = load_split;
    ops.destroy = destroy_split;
    (*gpu)->ops = &ops;
    return PS_OK;
}

/* The CPU gets the layers with a window or a delta net, a gated shared MLP's experts, and all of an
 * encoder but its ends. */
static void windows_delta_nets_and_pools_conform(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite = {open_split,
                                  &(ps_settings){.threads = 1},
                                  .tolerance = PS_GPU_TOLERANCE,
                                  .prompt_rows = 9,
                                  .cuts = {1, {5}},
                                  .batch_sizes = {1, {3}}};
    ps_error error;
    shared.placement = (ps_placement){1, 2};
    assert_ok(ps_conformance_check(&suite, ps_test_model_named("gemma3-odd"), &error), &error);
    assert_ok(ps_conformance_check(&suite, ps_test_model_named("qwen3-next-odd"), &error), &error);
    for (shared.placement.n_layers = 1; shared.placement.n_layers <= 2; shared.placement.n_layers++)
        assert_ok(ps_conformance_check_pooled_list(&suite, PS_MODELS_SMOKE, &error), &error);
}

static reply answer_long_prompt(ps_kernels kernels, const char *bits, const char *copy_bytes,
                                int64_t n_hits)
{
    enum { N_PROMPT = 264, N_PRODUCTS = 8 };
    ps_engine *engine = load_on(ps_gpu_open, kernels, TINY_DENSE,
                                SETTINGS("bits", bits, "dequant-cache-max-bytes", copy_bytes));
    int32_t prompt[N_PROMPT];
    ps_request request = make_request(engine, prompt, N_PROMPT, 4, 1);
    request.n_top = PS_MAX_TOP_LOGPROBS;
    const reply found = run_alone(engine, request);
    assert_int_equal(engine->backend->n_copy_hits, n_hits);
    assert_int_equal(engine->backend->n_copy_misses, N_PRODUCTS - n_hits);
    ps_engine_destroy(engine);
    return found;
}

static void dequantised_copies_change_no_bit(void **state)
{
    (void)state;
    skip_without_gpu();
    /* In float16 a layer's matrices take 16, 8, 32 and 16 KiB. Hopper's kernels want no copies of 4
     * bits. */
    const reply plain = answer_long_prompt(PS_KERNELS_PORTABLE, "4", "0", 0);
    const reply some = answer_long_prompt(PS_KERNELS_PORTABLE, "4", "49152", 4);
    const reply all = answer_long_prompt(PS_KERNELS_PORTABLE, "4", "147456", 8);
    assert_reply(&some, &plain);
    assert_reply(&all, &plain);
    const reply plain_6 = answer_long_prompt(PS_KERNELS_BEST, "6", "0", 0);
    const reply most_6 = answer_long_prompt(PS_KERNELS_BEST, "6", "147455", 7);
    assert_reply(&most_6, &plain_6);
}

#ifdef SHAPES_FOLDER
/* Sizes are chosen without loading, so real shapes can be tried. */
static void every_size_of_card_leaves_a_useful_context(void **state)
{
    (void)state;
    static const char *const shapes[] = {SHAPES_FOLDER "/llama-3.1-8b.json",
                                         SHAPES_FOLDER "/granite-4.0-h-tiny.json"};
    for (int64_t mib = 2000; mib < 6000; mib += 55) {
        ps_settings *settings = SETTINGS("config", shapes[mib % 2], "threads", "1");
        settings->device_bytes = mib << 20;
        ps_backend *backend;
        ps_engine *engine;
        ps_limits limits;
        ps_error error;
        assert_ok(ps_gpu_open(settings, &backend, &error), &error);
        backend->is_gpu = true;
        assert_ok(ps_engine_open(settings, backend, &engine, &error), &error);
        assert_ok(ps_engine_place(engine, settings, &error), &error);
        ps_housing housing = ps_engine_housing(engine, settings);
        housing.host.free_bytes = SIZE_MAX;
        assert_ok(ps_sizing_choose(&housing, &limits, &error), &error);
        assert_in_range(limits.max_positions, PS_USEFUL_CONTEXT * 7 / 8, INT32_MAX);
        assert_in_range(ps_estimate_share(settings, &housing.device, &limits).needed, 0,
                        housing.device.free_bytes);
        ps_engine_destroy(engine);
        ps_settings_destroy(settings);
    }
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_placement_agrees_with_ref),
        cmocka_unit_test(crowds_and_drafts_change_no_bit),
        cmocka_unit_test(windows_delta_nets_and_pools_conform),
        cmocka_unit_test(dequantised_copies_change_no_bit),
#ifdef SHAPES_FOLDER
        cmocka_unit_test(every_size_of_card_leaves_a_useful_context),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
