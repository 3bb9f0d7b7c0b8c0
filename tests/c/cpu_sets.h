/* Running a test in each of the CPU's instruction sets. Include it after cmocka.h. */
#ifndef PS_TESTS_CPU_SETS_H
#define PS_TESTS_CPU_SETS_H

#include <string.h>

#include "backends/cpu/cpu.h"
#include "measure/selftest/conformance.h"

static const ps_cpu_kernels *tested;

static void select_kernels(void **state)
{
    tested = *state;
    if (!tested->is_supported()) {
        print_message("this processor has no %s\n", tested->name);
        skip();
    }
}

static inline void select_best_kernels(void)
{
    ps_error error;
    assert_int_equal(ps_cpu_choose_set(PS_KERNELS_BEST, &tested, &error), PS_OK);
}

static ps_status load_with_stale_cache(ps_backend *backend, const ps_plan *plan,
                                       const ps_limits *limits, ps_error *error)
{
    PS_TRY(ps_cpu_load(backend, plan, limits, error));
    const ps_cpu_memory *memory = &((ps_cpu *)backend)->memory;
    const ps_cpu_region regions[] = {memory->cache, memory->states};
    for (size_t i = 0; i < PS_COUNT(regions); i++)
        if (regions[i].base)
            memset(regions[i].base, 0xff, regions[i].size); /* NaN */
    return PS_OK;
}

static ps_status open_tested(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    static ps_backend_ops ops;
    PS_TRY(ps_cpu_open_with(tested, settings, backend, error));
    ops = *(*backend)->ops;
    ops.load = load_with_stale_cache;
    (*backend)->ops = &ops;
    return PS_OK;
}

static inline void check_model_with(const ps_test_model *model, const ps_settings *settings,
                                    int32_t prompt_rows)
{
    const bool has_int8 = model->format.bits && model->format.bits <= 4;
    const ps_conformance suite = {open_tested,
                                  settings,
                                  .tolerance = has_int8 ? PS_CPU_INT8_TOLERANCE : PS_CPU_TOLERANCE,
                                  .prompt_rows = prompt_rows,
                                  .cuts = {2, {1, 23}},
                                  .batch_sizes = {2, {2, 15}}};
    ps_error error;
    if (ps_conformance_check(&suite, model, &error) != PS_OK)
        fail_msg("%d threads: %s", settings->threads, error.message);
}

static inline void check_model(const ps_test_model *model, int32_t n_threads, int32_t prompt_rows)
{
    check_model_with(model, &(ps_settings){.threads = n_threads}, prompt_rows);
}

#define TEST_IN(set, test)                                                                         \
    {                                                                                              \
#test " " #set, test, .initial_state = (void *)&ps_cpu_##set                               \
    }

#ifdef __x86_64__
#define IN_EVERY_SET(tests)                                                                        \
    tests(portable), tests(avx2), tests(avx512), tests(avx512_vnni), tests(amx)
#elif defined(__aarch64__)
#define IN_EVERY_SET(tests) tests(portable), tests(neon), tests(neon_dotprod), tests(neon_i8mm)
#else
#define IN_EVERY_SET(tests) tests(portable)
#endif

#endif
