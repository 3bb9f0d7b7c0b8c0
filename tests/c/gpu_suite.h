/* What the parts of test_gpu.c share. Include cmocka first. */
#ifndef PS_TESTS_GPU_SUITE_H
#define PS_TESTS_GPU_SUITE_H

#include "backends/gpu/host/emulator.h"
#include "backends/gpu/kernels.h"
#include "backends/gpu_checks.h"
#include "engine_crowd.h"
#include "gpu_presence.h"
#include "measure/selftest/conformance.h"

#ifdef EMULATED
enum { IS_EMULATED = true };
#else
enum { IS_EMULATED = false };
#endif

static const float TOLERANCE = PS_GPU_TOLERANCE;

static ps_settings settings;
/* On a card, the portable kernels. Emulated, waves of 64: the two variants share out the cases. */
static bool is_second_variant;

static ps_conformance on_gpu(ps_conformance suite)
{
    suite.open = ps_gpu_open;
    suite.settings = suite.settings ? suite.settings : &settings;
    suite.tolerance = suite.tolerance > 0 ? suite.tolerance : TOLERANCE;
    return suite;
}

static void check(ps_conformance suite, const ps_test_model *model)
{
    suite = on_gpu(suite);
    ps_error error;
    if (ps_conformance_check(&suite, model, &error) != PS_OK)
        fail_msg("%s", error.message);
}

#endif
