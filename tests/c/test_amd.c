/* The host's side of an AMD card, without one: what its properties lead to, an integrated GPU's
 * memory from files like the driver's, and prompts through a mock of hipBLASLt on the emulation. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backends/gpu/amd.h"
#include "backends/gpu/gemm.h"
#include "engine/routing.h"
#include "engine/tuning.h"
#include "engine_crowd.h"
#include "format/hub/disk.h"
#include "measure/selftest/conformance.h"
#include "mock_hipblaslt.h"

static const size_t GIB = (size_t)1 << 30;

/* ---- Cards ---- */

static ps_gpu_device describe(int32_t release, ps_amd_card card)
{
    ps_gpu_device device = {.runtime_major = release};
    ps_error error;
    assert_ok(ps_amd_describe(&card, "gfx1151,gfx942:xnack-,gfx950", &device, &error), &error);
    return device;
}

static void a_card_is_what_its_properties_say(void **state)
{
    (void)state;
    const ps_amd_card halo = {"AMD Radeon Graphics", "gfx1151", 65536, 0, false};
    const ps_amd_card mi300 = {"", "gfx942:sramecc+:xnack-", 65536, (size_t)304 * 65536, false};
    const ps_amd_card mi355 = {"AMD Instinct MI355X", "gfx950:xnack-", 163840, 163840, false};
    assert_string_equal(describe(7, halo).name, "AMD Radeon Graphics, gfx1151");
    assert_string_equal(describe(7, mi300).name, "AMD GPU, gfx942");
    assert_int_equal(describe(7, mi355).block_shared_bytes, 163840);
    assert_int_equal(describe(7, mi355).multiprocessor_shared_bytes, 163840);
    assert_int_equal(describe(7, halo).multiprocessor_shared_bytes, 65536);
    assert_int_equal(describe(7, mi300).multiprocessor_shared_bytes, 2 * 65536);
    assert_true(describe(7, halo).is_integrated && !describe(7, mi300).is_integrated);

    assert_string_equal(describe(7, halo).gemm_library, "libhipblaslt.so.1");
    assert_string_equal(describe(6, mi300).gemm_library, "libhipblaslt.so.0");
    assert_true(!describe(6, halo).gemm_library && !describe(5, mi300).gemm_library);
}

static void a_card_without_kernels_is_told_how_to_get_them(void **state)
{
    (void)state;
    static const char *const lists[] = {"gfx942", "gfx1100,gfx950", "gfx110", "gfx11011", ""};
    const ps_amd_card card = {.name = "AMD Radeon RX 7800 XT", .target = "gfx1101"};
    for (size_t i = 0; i < PS_COUNT(lists); i++) {
        ps_error error;
        assert_int_equal(ps_amd_describe(&card, lists[i], &(ps_gpu_device){0}, &error),
                         PS_ERROR_DEVICE);
        assert_contains(error.message, "RX 7800 XT is gfx1101");
        assert_contains(error.message, "-DPENSTOCK_HIP_ARCHITECTURES=gfx1101");
    }
}

/* Tuning one chip says nothing of another that goes by the same name. */
static void only_a_tuned_chip_leaves_the_safe_route(void **state)
{
    (void)state;
    char folder[] = P_tmpdir "/penstock-amd-XXXXXX", names[3][320];
    ps_settings *settings = SETTINGS("tuning-dir", mkdtemp(folder));
    static const char *const chips[] = {"gfx1151", "gfx942", "gfx950"};
    ps_sampling joint = ps_sampling_neutral();
    joint.top_k = 40;
    joint.top_p = 0.95f;
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(chips); i++) {
        const ps_amd_card card = {.name = "AMD Radeon Graphics", .target = chips[i]};
        snprintf(names[i], sizeof names[i], "hip (%s)", describe(7, card).name);
        ps_routing routing = ps_routing_load(settings, names[i], ps_built_in_caps);
        assert_int_equal(routing.source, PS_CAP_UNMEASURED);
        assert_int_equal(ps_routing_choose(&routing, &joint, 1000), PS_ROUTE_SELECT);
        ps_path path;
        assert_ok(ps_tuning_path(settings, names[i], &path, &error), &error);
        assert_false(ps_path_exists(path.text));
        assert_ok(ps_tuning_write(path.text, names[i], 32768, "clean", NULL, &error), &error);
        routing = ps_routing_load(settings, names[i], ps_built_in_caps);
        assert_int_equal(ps_routing_choose(&routing, &joint, 1000), PS_ROUTE_REJECTION);
    }
    assert_ok(ps_disk_remove_tree(folder, &error), &error);
    ps_settings_destroy(settings);
}

/* ---- An integrated GPU's memory ---- */

static void vram_and_gtt_count_within_the_free_ram(void **state)
{
    (void)state;
    static const char *const files[] = {"vram_total", "vram_used", "gtt_total", "gtt_used"};
    static const struct {
        size_t pools[4], free_ram, expected; /* GiB */
        bool borrows_ram;
    } machines[] = {
        {{2, 1, 62, 3}, 120, 60, true},   /* the sum */
        {{2, 1, 128, 3}, 100, 100, true}, /* GTT promises more than there is */
        {{32, 1, 47, 0}, 10, 10, true},   /* the driver would take GTT */
        {{96, 1, 16, 0}, 28, 95, false},  /* most of the memory was set aside */
        {{48, 1, 39, 0}, 75, 75, true},   {{2, 3, 8, 9}, 50, 0, true},
    };
    char folder[] = P_tmpdir "/penstock-amd-XXXXXX", name[64], text[32];
    const char *address = "0000:c5:00.0";
    assert_non_null(mkdtemp(folder));
    assert_int_equal(ps_amd_integrated_room(folder, address, 7, 9).free_bytes, 7);
    assert_int_equal(ps_amd_integrated_room(folder, address, 9, 8).free_bytes, 8);
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(machines); i++) {
        for (size_t file = 0; file < PS_COUNT(files); file++) {
            snprintf(name, sizeof name, "%s/mem_info_%s", address, files[file]);
            snprintf(text, sizeof text, "%zu\n", machines[i].pools[file] * GIB);
            const ps_path path = ps_path_join(folder, name);
            assert_ok(ps_disk_make_parents(path.text, &error), &error);
            assert_ok(ps_file_replace(path.text, text, &error), &error);
        }
        const ps_amd_room room =
            ps_amd_integrated_room(folder, address, 5 * GIB, machines[i].free_ram * GIB);
        assert_int_equal(room.free_bytes, machines[i].expected * GIB);
        assert_int_equal(room.borrows_ram, machines[i].borrows_ram);
    }
    assert_ok(ps_disk_remove_tree(folder, &error), &error);
}

static size_t has_100_gib(const ps_backend *backend)
{
    (void)backend;
    return 100 * GIB;
}

static void ram_that_the_gpu_borrows_is_not_the_cpus_too(void **state)
{
    (void)state;
    const ps_backend_ops ops = {.free_bytes = has_100_gib};
    ps_backend gpu = {.ops = &ops}, cpu = {.ops = &ops};
    const ps_engine engine = {.backend = &gpu, .host = &cpu};
    ps_settings settings = {0};
    assert_int_equal(ps_engine_housing(&engine, &settings).host.free_bytes, 100 * GIB);
    gpu.borrows_ram = true;
    assert_int_equal(ps_engine_housing(&engine, &settings).host.free_bytes, 0);
    settings.device_bytes = (int64_t)(60 * GIB);
    assert_int_equal(ps_engine_housing(&engine, &settings).host.free_bytes, 40 * GIB);
}

/* ---- hipBLASLt ---- */

static mock_state *mock;
static char said[1024]; /* the latest line about the library */

static void hear(void *user, const char *line)
{
    (void)user;
    if (strstr(line, "hipBLASLt"))
        snprintf(said, sizeof said, "%s", line);
}

static int install_mock(void **state)
{
    (void)state;
    mock_state *(*find_state)(void);
    if (!ps_system_load_library(MOCK_HIPBLASLT, &(ps_symbol){"mock_hipblaslt_state", &find_state},
                                1))
        return 1;
    mock = find_state();
    *mock = (mock_state){.algorithms = "g"};
    ps_gpu_emulate_gemm(MOCK_HIPBLASLT);
    return 0;
}

static int check_for_leaks(void **state)
{
    (void)state;
    return mock->n_objects;
}

static ps_engine *load(ps_kernels kernels, ps_settings *settings)
{
    said[0] = '\0';
    ps_settings_set_log(settings, hear, NULL);
    ps_engine *engine = load_on(ps_gpu_open, kernels, TINY_DENSE, settings);
    mock->n_products = 0;
    return engine;
}

static reply answer(ps_engine *engine, int32_t n_prompt)
{
    int32_t prompt[MODEL_CONTEXT];
    ps_request request = make_request(engine, prompt, n_prompt, 1, 1);
    request.n_top = PS_MAX_TOP_LOGPROBS;
    const reply found = run_alone(engine, request);
    ps_engine_destroy(engine);
    return found;
}

static reply answer_briefly(ps_kernels kernels)
{
    return answer(load(kernels, SETTINGS("ctx-size", "32")), 9);
}

/* Between them: gates, biases, odd widths, residuals, and inputs without a norm. */
static void its_products_conform(void **state)
{
    (void)state;
    const ps_settings settings = {.threads = 1, .log = hear};
    const ps_conformance suite = {ps_gpu_open,      &settings,        .tolerance = PS_GPU_TOLERANCE,
                                  .prompt_rows = 9, .cuts = {1, {5}}, .batch_sizes = {1, {2}}};
    const ps_test_model models[] = {
        {"odd", .format = {0, 0, .type = PS_BF16}, "gpt2", 40, 72, 16, 2, 2, 20},
        {"fp8", .format = {8, 32, .type = PS_E4M3}, "qwen2", 32, 96, 16, 2, 1, 16},
    };
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(models); i++) {
        assert_ok(ps_conformance_check(&suite, &models[i], &error), &error);
        assert_string_equal(said, "hipBLASLt multiplies prompts by 8 of 8 matrices");
    }
}

/* 530 rows are a long call and a short one. Copies depend on the free memory, so they must not
 * matter. */
static void neither_cuts_nor_copies_change_a_bit(void **state)
{
    (void)state;
    enum { N_PROMPT = 530 };
    ps_engine *engine = load(PS_KERNELS_BEST, SETTINGS("dequant-cache-max-bytes", "49152"));
    const reply whole = answer(engine, N_PROMPT);
    assert_int_equal(mock->n_products, 2 * 8);
    const reply cut = answer(load(PS_KERNELS_BEST, SETTINGS("step-tokens", "129")), N_PROMPT);
    assert_reply(&cut, &whole);
}

static void an_unsound_algorithm_is_passed_over(void **state)
{
    (void)state;
    static const char *const objections[][2] = {
        {"p", "depend on its place"}, {"c", "depend on its place"}, {"n", "depend on its place"},
        {"w", "results differ"},      {"s", "results differ"},      {"f", "calls fail"},
        {"x", "no algorithm"},        {"", "no algorithm"},
    };
    const reply ours = answer_briefly(PS_KERNELS_PORTABLE);
    assert_true(mock->n_products == 0 && said[0] == '\0');
    ps_gpu_device device = {.gemm_library = MOCK_HIPBLASLT};
    assert_null(ps_gpu_gemm_open(&device, &(ps_settings){.n_ranks = 2}));
    for (size_t i = 0; i < PS_COUNT(objections); i++) {
        mock->algorithms = objections[i][0];
        const reply found = answer_briefly(PS_KERNELS_BEST);
        assert_contains(said, "hipBLASLt is not used: ");
        assert_contains(said, objections[i][1]);
        assert_int_equal(mock->n_products, 0);
        assert_reply(&found, &ours);
    }
    mock->algorithms = "xpsgw";
    mock->refused_outputs = 256;
    const reply mixed = answer_briefly(PS_KERNELS_BEST);
    assert_contains(said, "by 6 of 8 matrices; for another, it has no algorithm");
    assert_int_equal(mock->n_products, 6);
    assert_true(fabsf(mixed.logprobs[0] - ours.logprobs[0]) < 0.01f);
}

static void a_load_outlives_any_failing_call(void **state)
{
    (void)state;
    enum { N_TO_START = 4, N_FOR_A_SHAPE = 11 };
    for (int call = 1; call <= N_TO_START + N_FOR_A_SHAPE; call++) {
        mock->failing_call = call;
        mock->algorithms = call <= N_TO_START + 6 ? "" : "g"; /* which saves the other trials */
        ps_engine_destroy(load(PS_KERNELS_BEST, SETTINGS("ctx-size", "32")));
        assert_contains(said, "its calls fail");
        assert_int_equal(mock->n_objects, 0);
    }
    ps_gpu_emulate_gemm("/nonexistent/libhipblaslt.so");
    assert_int_equal(answer_briefly(PS_KERNELS_BEST).n_tokens, 1);
    assert_string_equal(said, "hipBLASLt is not used: cannot load /nonexistent/libhipblaslt.so");
}

static void a_later_fault_is_the_steps(void **state)
{
    (void)state;
    ps_engine *engine = load(PS_KERNELS_BEST, SETTINGS("ctx-size", "32"));
    int32_t prompt[9];
    reply record;
    submit(engine, make_request(engine, prompt, PS_COUNT(prompt), 1, 1), &record);
    mock->failing_call = 3;
    ps_error error;
    const ps_event *events;
    assert_int_equal(ps_engine_step(engine, &events, &(size_t){0}, &error), PS_ERROR_DEVICE);
    assert_contains(error.message, "--kernels portable");
    ps_engine_destroy(engine);
}

/* The tiny model's largest matrix is 256 by 64, and its widest input 128. */
static void the_estimate_counts_its_scratch(void **state)
{
    (void)state;
    size_t scratch[2];
    for (int with = 0; with < 2; with++) {
        ps_engine *engine =
            load(with ? PS_KERNELS_BEST : PS_KERNELS_PORTABLE, SETTINGS("ctx-size", "32"));
        const ps_backend *gpu = engine->backend;
        scratch[with] = gpu->ops->footprint(gpu, engine->plan, &engine->limits).scratch;
        ps_engine_destroy(engine);
    }
    assert_int_equal(scratch[1] - scratch[0], 256 * 64 * 2 + 512 * (256 * 4 + 128 * 2));
}

#define WITH_MOCK(test) cmocka_unit_test_setup_teardown(test, install_mock, check_for_leaks)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_card_is_what_its_properties_say),
        cmocka_unit_test(a_card_without_kernels_is_told_how_to_get_them),
        cmocka_unit_test(only_a_tuned_chip_leaves_the_safe_route),
        cmocka_unit_test(vram_and_gtt_count_within_the_free_ram),
        cmocka_unit_test(ram_that_the_gpu_borrows_is_not_the_cpus_too),
        WITH_MOCK(its_products_conform),
        WITH_MOCK(neither_cuts_nor_copies_change_a_bit),
        WITH_MOCK(an_unsound_algorithm_is_passed_over),
        WITH_MOCK(a_load_outlives_any_failing_call),
        WITH_MOCK(a_later_fault_is_the_steps),
        WITH_MOCK(the_estimate_counts_its_scratch),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
