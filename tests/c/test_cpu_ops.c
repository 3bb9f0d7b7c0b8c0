/* The CPU back end's norms, gates, pools, sinks and delta nets, in each instruction set. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cpu_sets.h"

static void check_pools(ps_model_list list, ps_settings settings, int32_t prompt_rows)
{
    const ps_conformance suite = {open_tested,
                                  &settings,
                                  .tolerance = TOLERANCE,
                                  .prompt_rows = prompt_rows,
                                  .cuts = {2, {1, 23}},
                                  .batch_sizes = {2, {2, 15}}};
    ps_error error;
    if (ps_conformance_check_pooled_list(&suite, list, &error) != PS_OK)
        fail_msg("%s", error.message);
}

/* 270 rows are more than one chunk of the softmax. */
static void test_pools_conform(void **state)
{
    select_kernels(state);
    check_pools(PS_MODELS_BASIC, (ps_settings){.threads = 1}, 41);
    check_pools(PS_MODELS_SMOKE, (ps_settings){.threads = 2}, 270);
}

#define TESTS_IN(set) TEST_IN(set, test_pools_conform)

int main(void)
{
    const struct CMUnitTest tests[] = {IN_EVERY_SET(TESTS_IN)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
