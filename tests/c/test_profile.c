/* The profiler's accounting, on traces whose answers are known. Times are nanoseconds. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <unistd.h>

#include "base/file.h"
#include "engine_fixture.h"
#include "measure/profile/profile.h"
#include "measure/selftest/conformance.h"

enum { SCAN = PS_FIRST_PLAN_ROLE, PRODUCT, N_ROLES };

typedef struct {
    int32_t role;
    int64_t start, end;
} piece;

/* Of one token, which took `plain_ns` without the trace. A product reads 200 bytes at 10 GB/s. */
static ps_profile account(ps_window window, double plain_ns, const piece *pieces, size_t count)
{
    ps_profile profile = {
        .plain = {.batch = 1, .n_steps = 1, .token_seconds = plain_ns / 1e9, .bandwidth = 1e10},
        .tracer = "hand",
        .window = window};
    ps_profile_start_roles(&profile.plain);
    profile.plain.roles[SCAN] = (ps_role){"scan", PS_UNIT_SSM, 0};
    profile.plain.roles[PRODUCT] = (ps_role){"product", PS_UNIT_PRODUCTS, 200};
    profile.plain.n_roles = N_ROLES;
    for (size_t i = 0; i < count; i++)
        ps_trace_add(&profile.trace, pieces[i].start, pieces[i].end, "")->role = pieces[i].role;
    ps_trace_sort(&profile.trace);
    ps_error error;
    assert_ok(ps_account_for(&profile.trace, window, &profile.account, &error), &error);
    assert_int_equal(profile.account.residual_ns, 0);
    return profile;
}

static void assert_tally(const ps_profile *profile, int32_t role, ps_tally expected)
{
    assert_int_equal(profile->account.roles[role].n_dispatches, expected.n_dispatches);
    assert_int_equal(profile->account.roles[role].busy_ns, expected.busy_ns);
    assert_int_equal(profile->account.roles[role].gap_ns, expected.gap_ns);
}

/* NaN stands for null, and a ceiling must then have a reason. */
static void assert_figure(const ps_profile *profile, const char *unit, const char *key,
                          double expected)
{
    json_object *summary = ps_profile_summary(profile);
    json_object *figures = unit ? ps_json_get(ps_json_get(summary, "units"), unit) : summary;
    assert_true(json_object_object_get_ex(figures, key, NULL));
    const double found = ps_json_get_real(figures, key);
    if (isnan(expected) ? !isnan(found) : !(fabs(found - expected) <= 1e-9 * fabs(expected)))
        fail_msg("%s is %g, not %g", key, found, expected);
    if (strstr(key, "ceiling"))
        assert_int_equal(ps_json_get_string(ps_json_get(figures, "null_reasons"), key) != NULL,
                         isnan(expected) != 0);
    json_object_put(summary);
}

static bool is_flagged(const ps_profile *profile)
{
    json_object *summary = ps_profile_summary(profile);
    const bool flagged = json_object_get_boolean(ps_json_get(summary, "trace_slowed_kernels"));
    json_object_put(summary);
    return flagged;
}

/* W 1000, B 600 and P 800, so s is 1/2. */
static void test_a_gap_goes_to_the_dispatch_that_ends_it(void **state)
{
    (void)state;
    const piece pieces[] = {{SCAN, 100, 200}, {PRODUCT, 250, 650}, {SCAN, 850, 950}};
    ps_profile profile = account((ps_window){0, 1000}, 800, pieces, PS_COUNT(pieces));
    assert_tally(&profile, SCAN, (ps_tally){2, 200, 300});
    assert_tally(&profile, PRODUCT, (ps_tally){1, 400, 50});
    assert_tally(&profile, PS_ROLE_LAST_GAP, (ps_tally){0, 0, 50});
    assert_figure(&profile, NULL, "gap_scale", 0.5);
    assert_figure(&profile, "ssm", "dispatches_per_token", 2);
    assert_figure(&profile, "ssm", "busy_ms_per_token", 200e-6);
    assert_figure(&profile, "ssm", "host_gap_ms_per_token", 300e-6);
    assert_figure(&profile, "ssm", "host_gap_us_per_dispatch", 0.15);
    assert_figure(&profile, "ssm", "wall_share", 0.5);
    assert_figure(&profile, "ssm", "ceiling_gpu_share", 1.5);
    assert_figure(&profile, "ssm", "ceiling_wall", 2);
    assert_figure(&profile, "ssm", "plain_ceiling_wall_est", 800.0 / 450);
    assert_figure(&profile, "products", "gb_per_second", 0.5);
    assert_figure(&profile, "products", "bandwidth_share", 0.05);
    assert_figure(&profile, "products", "plain_gain_at_bandwidth_est", 800.0 / (800 - 425 + 20));
    assert_false(is_flagged(&profile));
    ps_profile_release(&profile);
}

static void test_shared_time_goes_to_the_earlier_kernel(void **state)
{
    (void)state;
    const piece pieces[] = {{PRODUCT, 30, 70}, {SCAN, 10, 50}, {SCAN, 35, 40}, {PRODUCT, 80, 100}};
    ps_profile profile = account((ps_window){0, 100}, 100, pieces, PS_COUNT(pieces));
    assert_tally(&profile, SCAN, (ps_tally){2, 40, 10});
    assert_tally(&profile, PRODUCT, (ps_tally){2, 40, 10});
    assert_int_equal(profile.account.busy_ns, 80);
    ps_profile_release(&profile);
}

static void test_dispatches_are_cut_at_the_edges(void **state)
{
    (void)state;
    const piece pieces[] = {{SCAN, 0, 100},
                            {SCAN, 90, 120},
                            {PRODUCT, 130, 140},
                            {PRODUCT, 190, 260},
                            {PRODUCT, 200, 300}};
    ps_profile profile = account((ps_window){100, 200}, 100, pieces, PS_COUNT(pieces));
    assert_tally(&profile, SCAN, (ps_tally){0, 20, 0});
    assert_tally(&profile, PRODUCT, (ps_tally){2, 20, 60});
    assert_figure(&profile, NULL, "straddling_dispatches", 2);
    ps_profile_release(&profile);
}

static void test_no_gaps(void **state)
{
    (void)state;
    const piece pieces[] = {{SCAN, 0, 25}, {PRODUCT, 25, 100}};
    const double plain_ns[] = {100, 120, 80}, ceilings[] = {4, NAN, 16};
    for (size_t i = 0; i < PS_COUNT(plain_ns); i++) {
        ps_profile profile = account((ps_window){0, 100}, plain_ns[i], pieces, PS_COUNT(pieces));
        assert_figure(&profile, "products", "ceiling_gpu_share", 4);
        assert_figure(&profile, "products", "ceiling_wall", 4);
        assert_figure(&profile, "products", "plain_ceiling_wall_est", ceilings[i]);
        assert_int_equal(is_flagged(&profile), plain_ns[i] < 100);
        ps_profile_release(&profile);
    }
}

static void test_one_unit_with_all_the_time_has_no_ceiling(void **state)
{
    (void)state;
    ps_profile profile = account((ps_window){0, 100}, 90, &(piece){SCAN, 20, 100}, 1);
    assert_figure(&profile, "ssm", "ceiling_gpu_share", NAN);
    assert_figure(&profile, "ssm", "ceiling_wall", NAN);
    assert_figure(&profile, "ssm", "plain_ceiling_wall_est", NAN);
    assert_figure(&profile, "moe", "ceiling_wall", 1);
    ps_profile_release(&profile);
}

static void test_no_dispatches(void **state)
{
    (void)state;
    for (int64_t width = 0; width <= 100; width += 100) {
        ps_profile profile = account((ps_window){50, 50 + width}, 100, NULL, 0);
        assert_tally(&profile, PS_ROLE_LAST_GAP, (ps_tally){0, 0, width});
        assert_figure(&profile, "ssm", "ceiling_gpu_share", NAN);
        assert_figure(&profile, "ssm", "ceiling_wall", width ? 1 : NAN);
        assert_figure(&profile, "ssm", "host_gap_us_per_dispatch", NAN);
        json_object *summary = ps_profile_summary(&profile);
        ps_buffer text = {0};
        ps_profile_write_page(&profile, summary, &text);
        ps_profile_write_perfetto(&profile, &text);
        assert_null(strstr(text.data, "nan"));
        ps_buffer_free(&text);
        json_object_put(summary);
        ps_profile_release(&profile);
    }
}

/* Who has one nanosecond, from the definitions. */
static void charge_instant(const ps_profile *profile, int64_t now, ps_tally *tallies)
{
    for (size_t i = 0; i < profile->trace.count; i++) {
        const ps_dispatch *next = &profile->trace.dispatches[i];
        if (next->end_ns <= now || next->start_ns >= profile->window.end_ns)
            continue;
        *(next->start_ns <= now ? &tallies[next->role].busy_ns : &tallies[next->role].gap_ns) += 1;
        return;
    }
    tallies[PS_ROLE_LAST_GAP].gap_ns++;
}

static void test_random_traces_leave_no_residual(void **state)
{
    (void)state;
    for (unsigned trial = 0, seed = 1; trial < 5000; trial++) {
        piece pieces[24];
        const size_t count = rand_r(&seed) % PS_COUNT(pieces);
        const int longest = 1 + rand_r(&seed) % 60;
        for (size_t i = 0; i < count; i++) {
            pieces[i] = (piece){SCAN + rand_r(&seed) % 2, .start = rand_r(&seed) % 200};
            pieces[i].end = pieces[i].start + rand_r(&seed) % longest;
        }
        const int64_t start = rand_r(&seed) % 100;
        ps_profile profile =
            account((ps_window){start, start + rand_r(&seed) % 150}, 100, pieces, count);
        ps_tally expected[N_ROLES] = {0};
        for (int64_t now = start; now < profile.window.end_ns; now++)
            charge_instant(&profile, now, expected);
        for (int32_t role = 0; role < N_ROLES; role++) {
            assert_int_equal(profile.account.roles[role].busy_ns, expected[role].busy_ns);
            assert_int_equal(profile.account.roles[role].gap_ns, expected[role].gap_ns);
        }
        ps_profile_release(&profile);
    }
}

/* The charges rely on the trace's order, and B doesn't. */
static void test_the_residual_notices_wrong_charges(void **state)
{
    (void)state;
    ps_profile profile = {0};
    ps_trace_add(&profile.trace, 60, 70, "");
    ps_trace_add(&profile.trace, 10, 40, "");
    ps_error error;
    assert_ok(ps_account_for(&profile.trace, (ps_window){0, 100}, &profile.account, &error),
              &error);
    assert_int_equal(profile.account.residual_ns, 30);
    ps_profile_release(&profile);
}

static void test_an_import_stops_at_the_most_dispatches(void **state)
{
    (void)state;
    char path[] = P_tmpdir "/penstock-trace-XXXXXX";
    ps_error error;
    assert_int_equal(close(mkstemp(path)), 0);
    assert_ok(ps_file_replace(path, "Start,Duration,Name\n1,1,draw\n", &error), &error);
    ps_profile profile = {.trace.count = PS_TRACE_MAX_DISPATCHES}; /* as if read already */
    const ps_status status = ps_profile_import(path, &profile, &error);
    unlink(path);
    assert_int_not_equal(status, PS_OK);
    assert_contains(error.message, "line 2: a trace holds at most 4194304 dispatches");
}

/* The role, among those of the model's steps, whose bytes must add up to the plan's. */
static ps_role find_role(const char *model, unsigned unfused, const char *name)
{
    ps_test_plan opened;
    ps_actions actions;
    ps_plain_run plain = {.batch = 1, .depth = 99, .n_steps = 1};
    ps_error error;
    assert_ok(ps_test_plan_open(ps_test_model_named(model), &opened, &error), &error);
    assert_ok(ps_plan_fuse(&opened.plan, unfused, &actions, &error), &error);
    assert_ok(ps_profile_set_roles(&opened.plan, &actions, &plain, &error), &error);
    ps_role found = {.name = ""};
    double bytes = 0;
    for (const ps_role *role = plain.roles; role < plain.roles + plain.n_roles; role++) {
        bytes += role->step_bytes;
        if (strcmp(role->name, name) == 0)
            found = *role;
    }
    assert_string_equal(found.name, name);
    assert_int_equal(llround(bytes), ps_plan_step_weight_bytes(&opened.plan, 1) +
                                         ps_plan_cache_read_bytes(&opened.plan, 100));
    free(plain.dispatch_roles);
    free(actions.actions);
    ps_test_plan_close(&opened);
    return found;
}

static void test_norms_gates_and_delta_nets_have_roles(void **state)
{
    (void)state;
    assert_int_equal(find_role("gemma3-q4", PS_UNFUSED_NORM_ROPE, "post_norm").unit,
                     PS_UNIT_NORM_ROPE);
    assert_int_equal(find_role("qwen3-next-q5", PS_UNFUSED_SSM, "gate").unit, PS_UNIT_OTHER);
    assert_int_equal(find_role("qwen3-next-q5", PS_UNFUSED_SSM, "ssm_gate").unit, PS_UNIT_SSM);
    /* It reads and writes 4 heads' states of 16 by 24. */
    assert_int_equal(llround(find_role("qwen3-next-q5", 0, "ssm").step_bytes),
                     2 * sizeof(float) * 4 * 16 * 24);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_gap_goes_to_the_dispatch_that_ends_it),
        cmocka_unit_test(test_shared_time_goes_to_the_earlier_kernel),
        cmocka_unit_test(test_dispatches_are_cut_at_the_edges),
        cmocka_unit_test(test_no_gaps),
        cmocka_unit_test(test_norms_gates_and_delta_nets_have_roles),
        cmocka_unit_test(test_one_unit_with_all_the_time_has_no_ceiling),
        cmocka_unit_test(test_no_dispatches),
        cmocka_unit_test(test_random_traces_leave_no_residual),
        cmocka_unit_test(test_the_residual_notices_wrong_charges),
        cmocka_unit_test(test_an_import_stops_at_the_most_dispatches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
