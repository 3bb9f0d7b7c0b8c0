#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/setting.h"

static int create_settings(void **state)
{
    *state = ps_settings_create();
    return *state ? 0 : -1;
}

static int destroy_settings(void **state)
{
    ps_settings_destroy(*state);
    return 0;
}

static void set(ps_settings *settings, const char *name, const char *value)
{
    ps_error error;
    if (ps_settings_set(settings, name, value, &error) != PS_OK)
        fail_msg("%s", error.message);
}

static void defaults_apply(void **state)
{
    const ps_settings *settings = *state;
    assert_int_equal(settings->bits, 4);
    assert_int_equal(settings->group_size, 64);
    assert_int_equal(settings->parallel, 1);
    assert_int_equal(settings->max_tokens, -1);
    assert_int_equal(settings->device, PS_DEVICE_AUTO);
    assert_int_equal(settings->bench_prompt_tokens, 512);
    assert_int_equal(settings->bench_decode_tokens, 128);
    assert_int_equal(settings->bench_batch.count, 1);
    assert_null(settings->model);
    assert_false(settings->temperature.is_set || settings->seed.is_set);
}

static void each_type_is_read(void **state)
{
    ps_settings *settings = *state;
    set(settings, "ctx_size", "010");
    assert_int_equal(settings->ctx_size, 10);
    set(settings, "temp", "1e-30");
    assert_true(settings->temperature.is_set && settings->temperature.value == 1e-30);
    set(settings, "top-k", "-9223372036854775808");
    assert_true(settings->top_k.is_set && settings->top_k.value == INT64_MIN);
    set(settings, "seed", "18446744073709551615");
    assert_true(settings->seed.is_set && (uint64_t)settings->seed.value == UINT64_MAX);
    set(settings, "seed", "-1");
    assert_false(settings->seed.is_set);
    set(settings, "batch", "1, 8,64");
    assert_int_equal(settings->bench_batch.count, 3);
    assert_memory_equal(settings->bench_batch.values, ((int32_t[]){1, 8, 64}), 3 * sizeof(int32_t));
    set(settings, "json", "YES");
    assert_true(settings->json);
    set(settings, "json", "False");
    assert_false(settings->json);
    char prompt[] = "copied";
    set(settings, "prompt", prompt);
    prompt[0] = '\0';
    assert_string_equal(settings->prompt, "copied");
}

static void sizes_have_units(void **state)
{
    static const struct {
        const char *text;
        int64_t bytes;
    } cases[] = {{"0", 0},
                 {"010", 10},
                 {"+7B", 7},
                 {"4k", 4096},
                 {"512MiB", 536870912},
                 {"512mi", 536870912},
                 {"2G", 2147483648},
                 {"2 GB", 2000000000},
                 {"1.5GiB", 1610612736},
                 {"1.05kB", 1050},
                 {"0.0001K", 1},
                 {"1.999999T", 2199022156041},
                 {"9223372036854775807", INT64_MAX}};
    ps_settings *settings = *state;
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        set(settings, "device-memory", cases[i].text);
        assert_int_equal(settings->device_bytes, cases[i].bytes);
    }
}

static void white_space_counts_only_in_a_text(void **state)
{
    ps_settings *settings = *state;
    set(settings, "threads", " 4\r\n");
    assert_int_equal(settings->threads, 4);
    set(settings, "prompt", " a\n");
    assert_string_equal(settings->prompt, " a\n");
}

static void repeated_flags_keep_every_value(void **state)
{
    static const struct {
        const char *text;
        ps_logit_bias bias;
    } cases[] = {{"15043+1", {15043, 1}}, {"2-0.5", {2, -0.5f}}, {"0-inf", {0, -INFINITY}},
                 {"7=2e1", {7, 20}},      {"7=-3", {7, -3}},     {"7=-Infinity", {7, -INFINITY}}};
    ps_settings *settings = *state;
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        const ps_bias_list *before = settings->logit_biases;
        set(settings, "logit-bias", cases[i].text);
        assert_memory_equal(&settings->logit_biases->bias, &cases[i].bias, sizeof cases[i].bias);
        assert_ptr_equal(settings->logit_biases->earlier, before);
    }
    set(settings, "dry-sequence-breaker", "\\n\\\\n\\x\\");
    set(settings, "dry-sequence-breaker", "*");
    assert_string_equal(settings->dry_breakers->text, "*");
    assert_string_equal(settings->dry_breakers->earlier->text, "\n\\n\\x\\");
}

static void choices_match_their_enumerations(void **state)
{
    ps_settings *settings = *state;
    const char *devices[] = {[PS_DEVICE_AUTO] = "auto",
                             [PS_DEVICE_CPU] = "cpu",
                             [PS_DEVICE_CUDA] = "CUDA",
                             [PS_DEVICE_HIP] = "hip",
                             [PS_DEVICE_REF] = "ref"};
    const char *kernels[] = {
        [PS_KERNELS_BEST] = "best", [PS_KERNELS_AVX2] = "avx2", [PS_KERNELS_PORTABLE] = "portable"};
    for (size_t i = 0; i < PS_COUNT(devices); i++) {
        set(settings, "device", devices[i]);
        assert_int_equal(settings->device, i);
    }
    for (size_t i = 0; i < PS_COUNT(kernels); i++) {
        set(settings, "kernels", kernels[i]);
        assert_int_equal(settings->kernels, i);
    }
}

static void a_set_of_choices_replaces_the_last(void **state)
{
    static const struct {
        const char *text;
        unsigned units;
    } cases[] = {{"ssm", PS_UNFUSED_SSM},
                 {"MoE", PS_UNFUSED_MOE},
                 {"norm_rope", PS_UNFUSED_NORM_ROPE},
                 {"graphs,ssm", PS_UNFUSED_GRAPHS | PS_UNFUSED_SSM},
                 {"moe, graphs,moe", PS_UNFUSED_MOE | PS_UNFUSED_GRAPHS},
                 {"none", 0}};
    ps_settings *settings = *state;
    assert_int_equal(settings->unfused, 0);
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        set(settings, "unfused", cases[i].text);
        assert_int_equal(settings->unfused, cases[i].units);
    }
    ps_error error;
    assert_int_equal(ps_settings_set(settings, "unfused", "all", &error), PS_ERROR_ARGUMENT);
    assert_non_null(strstr(error.message, "none, or any of ssm, moe, norm_rope, graphs"));
}

static void invalid_values_change_nothing(void **state)
{
    static const char *const cases[][2] = {
        {"threads", ""},
        {"threads", "-"},
        {"threads", "-1"},
        {"threads", "1025"},
        {"threads", "12abc"},
        {"threads", "0x10"},
        {"threads", "4 4"},
        {"threads", " "},
        {"threads", "4.0"},
        {"top-k", "9223372036854775808"},
        {"seed", "18446744073709551616"},
        {"seed", "-2"},
        {"seed", ""},
        {"temperature", "nan"},
        {"temperature", "inf"},
        {"temperature", "1e999"},
        {"temperature", "-0.1"},
        {"temperature", "0,7"},
        {"temperature", "0x1p0"},
        {"temperature", "1e"},
        {"top-p", "1.01"},
        {"bits", "7"},
        {"group-size", "6"},
        {"device", "cp"},
        {"device", "cpu, cuda"},
        {"unfused", ""},
        {"unfused", "ss"},
        {"unfused", "ssm,"},
        {"unfused", ",ssm"},
        {"unfused", "ssm,,moe"},
        {"unfused", "ssm moe"},
        {"unfused", "ssm,none"},
        {"unfused", "ssm,mlp"},
        {"unfused", "ssmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm"},
        {"state-cache-mib", "-1"},
        {"activation-mult", "0"},
        {"activation-mult", "-0"},
        {"activation-mult", "1e-999"},
        {"activation-mult", "1e999"},
        {"headroom-factor", "0.99"},
        {"headroom-factor", "infinity"},
        {"repeat-penalty", "0"},
        {"device-memory", ""},
        {"device-memory", "-1"},
        {"device-memory", "-0.5G"},
        {"device-memory", "G"},
        {"device-memory", "+"},
        {"device-memory", "12abc"},
        {"device-memory", "0x10"},
        {"device-memory", "1e3"},
        {"device-memory", "1.5"},
        {"device-memory", "1.G"},
        {"device-memory", "1.-5G"},
        {"device-memory", "1,5G"},
        {"device-memory", "2GG"},
        {"device-memory", "1.1234567G"},
        {"device-memory", "9223372036854775808"},
        {"device-memory", "18446744073709551616"},
        {"device-memory", "8388608T"},
        {"device-memory", "9223372.9TB"},
        {"json", "2"},
        {"batch", "1,"},
        {"batch", "8,0"},
        {"batch", "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17"},
        {"model", ""},
        {"logit-bias", "15"},
        {"logit-bias", "15+"},
        {"logit-bias", "15.5"},
        {"logit-bias", "-15+1"},
        {"logit-bias", "=1"},
        {"logit-bias", "15+-1"},
        {"logit-bias", "15+inf"},
        {"logit-bias", "15=nan"},
        {"logit-bias", "15=1e99"},
        {"logit-bias", "4294967297+1"},
        {"dry-sequence-breaker", ""},
        {"no-such-setting", "1"},
    };
    ps_settings *settings = *state;
    unsigned char before[sizeof *settings];
    memcpy(before, settings, sizeof before);
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_error error;
        if (ps_settings_set(settings, cases[i][0], cases[i][1], &error) != PS_ERROR_ARGUMENT)
            fail_msg("%s accepts \"%s\"", cases[i][0], cases[i][1]);
        assert_non_null(strstr(error.message, cases[i][0]));
        assert_memory_equal(before, settings, sizeof before);
    }
}

static void printed_numbers_read_back(void **state)
{
    ps_settings *settings = *state;
    uint64_t bits = 1;
    for (int i = 0; i < 2000; i++) {
        bits = bits * UINT64_C(6364136223846793005) + 1;
        const int64_t whole = (int64_t)bits >> (i % 64);
        const double real = (double)(bits >> (i % 64)) / 0x1p64;
        char text[40];
        snprintf(text, sizeof text, "%" PRId64, whole);
        set(settings, "top-k", text);
        snprintf(text, sizeof text, "%.17g", real);
        set(settings, "top-p", text);
        assert_true(settings->top_k.value == whole && settings->top_p.value == real);
    }
}

static void collect_line(void *lines, const char *line)
{
    ps_buffer_printf(lines, "%s\n", line);
}

static void an_invalid_variable_logs_one_line(void **state)
{
    ps_settings *settings = *state;
    ps_buffer lines = {0};
    ps_error error;
    clearenv();
    setenv("PENSTOCK_PARALLEL", "1\n2", 1);
    setenv("PENSTOCK_THREADS", "3", 1);
    setenv("PENSTOCK_DEVICE", "", 1);
    setenv("HUGGINGFACE_HUB_CACHE", "older", 1);
    setenv("HF_HUB_CACHE", "newer", 1);
    ps_settings_set_log(settings, collect_line, &lines);
    assert_int_equal(ps_settings_read_environment(settings, &error), PS_OK);
    assert_string_equal(lines.data, "ignoring invalid PENSTOCK_PARALLEL=\"1 2\" (expected a whole "
                                    "number from 0 to 4096); using the default 1\n");
    assert_int_equal(settings->parallel, 1);
    assert_int_equal(settings->threads, 3);
    assert_string_equal(settings->hub_cache, "newer");
    ps_buffer_free(&lines);
}

static void rows_are_distinct_and_whole(void **state)
{
    (void)state;
    for (const ps_setting *row = ps_setting_table; row->name; row++) {
        assert_ptr_equal(ps_setting_find(row->name), row);
        assert_non_null(row->help);
        assert_true(!row->commands || row->placeholder || row->type == PS_SETTING_BOOLEAN);
        assert_true(!row->variable || row->default_value || row->default_words);
        assert_true(row->commands || row->variable);
        for (const ps_setting *earlier = ps_setting_table; earlier < row; earlier++)
            assert_int_not_equal(earlier->offset, row->offset);
    }
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, create_settings, destroy_settings)
    const struct CMUnitTest tests[] = {
        TEST(defaults_apply),
        TEST(each_type_is_read),
        TEST(sizes_have_units),
        TEST(white_space_counts_only_in_a_text),
        TEST(repeated_flags_keep_every_value),
        TEST(choices_match_their_enumerations),
        TEST(a_set_of_choices_replaces_the_last),
        TEST(invalid_values_change_nothing),
        TEST(printed_numbers_read_back),
        TEST(an_invalid_variable_logs_one_line),
        TEST(rows_are_distinct_and_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
