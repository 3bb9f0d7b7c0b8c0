/* Which route a request takes, and where the cap comes from. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>

#include "engine_fixture.h"
#include "format/hub/disk.h"
#include "measure/tune.h"

#define VERSION_1_FILE TESTS_FOLDER "/tuning/version_1.json"
#define DEVICE "cuda (Some Card 8GB)"

static const ps_measured_cap no_rows[] = {{0}};
static const ps_measured_cap two_rows[] = {{"cuda (Other)", 32768}, {DEVICE, 65536}, {0}};

/* Settings with a tuning folder of their own, and what they have logged. */
typedef struct {
    char folder[64];
    ps_settings *settings;
    ps_path path; /* of DEVICE's file */
    int n_lines;
    char line[1024];
} scene;

static void keep_line(void *user, const char *line)
{
    scene *own = user;
    own->n_lines++;
    snprintf(own->line, sizeof own->line, "%s", line);
}

static int set_up(void **state)
{
    ps_error error;
    scene *own = *state = calloc(1, sizeof *own);
    snprintf(own->folder, sizeof own->folder, P_tmpdir "/penstock tuning XXXXXX");
    assert_non_null(mkdtemp(own->folder));
    own->settings = SETTINGS("tuning-dir", ps_path_join(own->folder, "new/").text);
    ps_settings_set_log(own->settings, keep_line, own);
    assert_ok(ps_tuning_path(own->settings, DEVICE, &own->path, &error), &error);
    return 0;
}

static int tear_down(void **state)
{
    ps_error error;
    scene *own = *state;
    assert_ok(ps_disk_remove_tree(own->folder, &error), &error);
    ps_settings_destroy(own->settings);
    free(own);
    return 0;
}

static void assert_has(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("no \"%s\" in \"%s\"", part, text);
}

static ps_sampling joint_sampling(void)
{
    ps_sampling sampling = ps_sampling_neutral();
    sampling.top_k = 40;
    sampling.top_p = 0.95f;
    return sampling;
}

/* ---- The rule ---- */

static void test_every_combination_of_filters(void **state)
{
    (void)state;
    static const struct {
        int32_t top_k;
        float top_p, min_p;
        bool within_cap, above_cap; /* takes rejection */
    } rows[] = {
        {0, 1, 0, false, false},      {0, 1, 0.05f, true, true},      {0, 0.9f, 0, true, true},
        {0, 0.9f, 0.05f, true, true}, {40, 1, 0, false, false},       {40, 1, 0.05f, false, false},
        {40, 0.9f, 0, true, false},   {40, 0.9f, 0.05f, true, false},
    };
    enum { RIDERS = 1, TYPICAL = 2, XTC = 4, GREEDY = 8, ROUTE_OFF = 16, ABOVE = 32, ALL = 64 };
    for (size_t i = 0; i < PS_COUNT(rows); i++)
        for (int with = 0; with < ALL; with++) {
            ps_sampling sampling = ps_sampling_neutral();
            sampling.top_k = rows[i].top_k;
            sampling.top_p = rows[i].top_p;
            sampling.min_p = rows[i].min_p;
            if (with & RIDERS) {
                sampling.top_n_sigma = sampling.dry_multiplier = sampling.presence_penalty = 1;
                sampling.temperature_first = true;
            }
            sampling.typical_p = with & TYPICAL ? 0.9f : 1;
            sampling.xtc_probability = with & XTC ? 0.5f : 0;
            sampling.temperature = with & GREEDY ? 1e-9f : 0.8f;
            const ps_routing routing = {.rejection = !(with & ROUTE_OFF), .cap = 65536};
            const int32_t vocab_size = with & ABOVE ? 65537 : 65536;
            const bool rejects = (with & ABOVE ? rows[i].above_cap : rows[i].within_cap) &&
                                 !(with & (TYPICAL | XTC | GREEDY | ROUTE_OFF));
            const ps_route_choice choice = ps_routing_explain(&routing, &sampling, vocab_size);
            assert_int_equal(choice.route, rejects ? PS_ROUTE_REJECTION : PS_ROUTE_SELECT);
            assert_int_equal(ps_routing_choose(&routing, &sampling, vocab_size), choice.route);
            assert_true(strlen(choice.reason) > 10);
        }
}

static void test_the_reason_names_the_cap_and_its_source(void **state)
{
    (void)state;
    const ps_sampling joint = joint_sampling();
    assert_has(ps_routing_explain(&(ps_routing){true, 65536, PS_CAP_STORED}, &joint, 128256).reason,
               "128256, above the cap of 65536 (from this device's tuning file)");
    assert_has(ps_routing_explain(&(ps_routing){true, 32768, PS_CAP_BUILT_IN}, &joint, 99).reason,
               "within the cap of 32768 (built in");
    assert_has(ps_routing_explain(&(ps_routing){.rejection = true}, &joint, INT32_MAX).reason,
               "the cap of 0 (this device is not measured; run 'penstock tune sampler')");
    assert_has(ps_routing_explain(&(ps_routing){0}, &joint, 99).reason, "sampling-rejection");
}

/* ---- The file ---- */

static void store(const char *path, const char *device, int32_t cap)
{
    ps_error error;
    assert_ok(ps_tuning_write(path, device, cap, "clean", NULL, &error), &error);
}

static void assert_loads(const scene *own, const ps_measured_cap *built_in, int32_t cap,
                         ps_cap_source source)
{
    const ps_routing routing = ps_routing_load(own->settings, DEVICE, built_in);
    assert_int_equal(routing.cap, cap);
    assert_int_equal(routing.source, source);
}

static void test_the_file_comes_before_the_table(void **state)
{
    scene *own = *state;
    assert_loads(own, no_rows, 0, PS_CAP_UNMEASURED);
    assert_loads(own, two_rows, 65536, PS_CAP_BUILT_IN);
    assert_int_equal(ps_routing_load(own->settings, "cuda (Some Card 16GB)", two_rows).cap, 0);
    store(own->path.text, DEVICE, 128256);
    assert_loads(own, two_rows, 128256, PS_CAP_STORED);
    assert_int_equal(ps_routing_load(own->settings, "cuda (Other)", two_rows).cap, 32768);
    store(own->path.text, DEVICE, 0);
    assert_loads(own, two_rows, 0, PS_CAP_STORED);
    assert_int_equal(own->n_lines, 0);
}

static void test_a_bad_file_is_ignored_in_one_line(void **state)
{
    scene *own = *state;
#define START "{\"version\": 1, \"device\": \"" DEVICE "\""
    static const char *const cases[][2] = {
        {"", "invalid JSON"},
        {START ", \"cap\": 32768, \"cel", "invalid JSON"},
        {"[]", "expected a JSON object"},
        {"{}", "version is missing"},
        {"{\"version\": 2, \"caps\": {}}", "version is 2, but this Penstock reads version 1"},
        {"{\"version\": 1, \"cap\": 32768}", "device is missing"},
        {"{\"version\": 1, \"device\": \"cuda (Other)\", \"cap\": 32768}", "but this is " DEVICE},
        {START "}", "cap is missing"},
        {START ", \"cap\": 100000}", "cap is 100000, but must be 0 or a measured vocabulary"},
        {START ", \"cap\": 262144}", "a measured vocabulary"},
        {START ", \"cap\": -1}", "cap is -1"},
        {START ", \"cap\": 4295000064}", "cap is 4295000064"}, /* 2^32 + 32768 */
        {START ", \"cap\": \"32768\"}", "cap is \"32768\""},
    };
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        assert_ok(ps_disk_write(own->path.text, cases[i][0], &error), &error);
        assert_loads(own, two_rows, 65536, PS_CAP_BUILT_IN);
        assert_int_equal(own->n_lines, i + 1);
        assert_has(own->line, own->path.text);
        assert_has(own->line, cases[i][1]);
    }
    const char *edited =
        "\xEF\xBB\xBF{\"cap\": 32768,\r\n\"device\": \"" DEVICE "\", \"version\": 1}\r\n";
    assert_ok(ps_disk_write(own->path.text, edited, &error), &error);
    assert_loads(own, two_rows, 32768, PS_CAP_STORED);
}

static void test_a_full_disk_leaves_the_old_file_alone(void **state)
{
    scene *own = *state;
    store(own->path.text, DEVICE, 32768);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){10, usual.rlim_max});
    ps_error error;
    const ps_status status = ps_tuning_write(own->path.text, DEVICE, 65536, "clean", NULL, &error);
    setrlimit(RLIMIT_FSIZE, &usual);

    assert_int_equal(status, PS_ERROR_FILE);
    assert_has(error.message, "File too large");
    assert_loads(own, no_rows, 32768, PS_CAP_STORED);
    glob_t files;
    assert_int_equal(glob(ps_path_join(own->folder, "new/*").text, 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 1);
    globfree(&files);
}

static void assert_path(ps_settings *settings, const char *expected)
{
    ps_error error;
    ps_path path;
    assert_ok(ps_tuning_path(settings, DEVICE, &path, &error), &error);
    assert_string_equal(path.text, expected);
    ps_settings_destroy(settings);
}

static void test_where_the_file_lies(void **state)
{
    (void)state;
    assert_path(SETTINGS("user-home", "/h"), "/h/.cache/penstock/tuning/cuda-some-card-8gb.json");
    assert_path(SETTINGS("user-cache", "/c"), "/c/penstock/tuning/cuda-some-card-8gb.json");
    assert_path(SETTINGS("user-cache", "/c", "user-home", "/h", "tuning-dir", "~/t"),
                "/h/t/cuda-some-card-8gb.json");
}

/* ---- In an engine ---- */

static void test_the_identity_has_the_kernels_and_not_the_threads(void **state)
{
    (void)state;
    ps_engine *one = load_tiny_model(SETTINGS("device", "cpu", "threads", "1"), NULL);
    ps_engine *two = load_tiny_model(SETTINGS("device", "cpu", "threads", "2"), NULL);
    ps_engine *plain = load_tiny_model(SETTINGS("device", "cpu", "kernels", "portable"), NULL);
    assert_string_equal(one->backend->identity, two->backend->identity);
    assert_has(plain->backend->identity, ", portable C)");
    assert_null(strstr(plain->backend->identity, "unknown"));
    ps_engine_destroy(one);
    ps_engine_destroy(two);
    ps_engine_destroy(plain);
}

static ps_engine *engine_in(const scene *own, const char *rejection)
{
    return load_tiny_model(SETTINGS("device", "ref", "tuning-dir", own->settings->tuning_dir,
                                    "sampling-rejection", rejection),
                           NULL);
}

/* The route that the engine names must be the one that its back end takes. Destroys the engine. */
static void assert_takes(ps_engine *engine, int32_t top_k, int32_t cap, ps_route route)
{
    int32_t prompt[2];
    ps_request request = make_request(engine, prompt, 2, 1, 1);
    request.sampling.top_k = top_k;
    assert_int_equal(engine->routing.cap, cap);
    assert_int_equal(ps_engine_route(engine, &request.sampling).route, route);
    run_alone(engine, request);
    assert_int_equal(engine->sampled[0].rounds > 0, route == PS_ROUTE_REJECTION);
    ps_engine_destroy(engine);
}

static void test_an_engine_follows_its_file(void **state)
{
    scene *own = *state;
    assert_takes(engine_in(own, "1"), VOCAB_SIZE - 1, 0, PS_ROUTE_SELECT);
    const int32_t unbinding[] = {0, -1, VOCAB_SIZE, VOCAB_SIZE + 1, INT32_MAX};
    for (size_t i = 0; i < PS_COUNT(unbinding); i++)
        assert_takes(engine_in(own, "1"), unbinding[i], 0, PS_ROUTE_REJECTION);

    ps_error error;
    ps_engine *engine = engine_in(own, "1");
    assert_ok(ps_tuning_path(own->settings, engine->backend->identity, &own->path, &error), &error);
    store(own->path.text, engine->backend->identity, 32768);
    ps_engine_destroy(engine);
    assert_takes(engine_in(own, "1"), 40, 32768, PS_ROUTE_REJECTION);
    assert_takes(engine_in(own, "0"), 40, 0, PS_ROUTE_SELECT);
    assert_takes(engine_in(own, "0"), 0, 0, PS_ROUTE_SELECT);
}

/* ---- Measured caps ---- */

static float number_at(json_object *object, const char *child, const char *key)
{
    return (float)json_object_get_double(
        ps_json_get(child ? ps_json_get(object, child) : object, key));
}

/* A table's cap for the device of a tuning file is the file's, follows from the file's cells, and
 * routes the cells on either side of it as the file says. */
static void assert_pinned(const scene *own, const char *path, const ps_measured_cap *table)
{
    ps_error error;
    json_object *file;
    assert_ok(ps_json_read_file(path, &file, &error), &error);
    const ps_routing routing =
        ps_routing_load(own->settings, ps_json_get_string(file, "device"), table);
    assert_int_equal(routing.source, PS_CAP_BUILT_IN);
    assert_int_equal(routing.cap, (int32_t)number_at(file, NULL, "cap"));

    const ps_sampling joint = joint_sampling();
    ps_tune_vocabulary measured[PS_TUNING_N_VOCABULARIES] = {0};
    json_object *cells = ps_json_get(file, "cells");
    assert_int_equal(ps_json_length(cells), PS_TUNING_N_VOCABULARIES * PS_TUNE_N_BATCHES);
    for (size_t i = 0; i < ps_json_length(cells); i++) {
        json_object *cell = json_object_array_get_idx(cells, i);
        const size_t index = i / PS_TUNE_N_BATCHES, batch = i % PS_TUNE_N_BATCHES;
        assert_int_equal((int32_t)number_at(cell, NULL, "vocab"), ps_tuning_vocabularies[index]);
        assert_int_equal(ps_routing_choose(&routing, &joint, ps_tuning_vocabularies[index]),
                         number_at(cell, NULL, "routed") ? PS_ROUTE_REJECTION : PS_ROUTE_SELECT);
        ps_tune_cell *both = measured[index].cells[batch][PS_TUNE_JOINT];
        both[PS_TUNE_PEAKED].decode.ratio = number_at(cell, "peaked", "pipe_x");
        both[PS_TUNE_FLAT].decode.ratio = number_at(cell, "flat", "pipe_x");
        if (ps_json_get(cell, "end_to_end"))
            measured[index].end_to_end = (ps_route_times){
                .select_us = 1e6f / number_at(cell, "end_to_end", "select_tokens_per_second"),
                .rejection_us =
                    1e6f / number_at(cell, "end_to_end", "rejection_tokens_per_second")};
    }
    assert_int_equal(ps_tune_cap(measured), routing.cap);
    assert_int_equal(ps_routing_choose(&routing, &joint, routing.cap + 1), PS_ROUTE_SELECT);
    json_object_put(file);
}

static void test_a_file_of_version_1_stays_readable(void **state)
{
    const ps_measured_cap table[] = {{"cuda (Made-up Card)", 128256}, {0}};
    ps_error error;
    int32_t cap;
    assert_ok(ps_tuning_read(VERSION_1_FILE, table->device, &cap, &error), &error);
    assert_int_equal(cap, table->cap);
    assert_pinned(*state, VERSION_1_FILE, table);
}

static void test_each_built_in_cap_has_its_measurement(void **state)
{
    size_t n_rows = 0;
    while (ps_built_in_caps[n_rows].device)
        n_rows++;
    glob_t files = {0};
    glob(TESTS_FOLDER "/tuning/built_in/*.json", 0, NULL, &files);
    assert_int_equal(files.gl_pathc, n_rows);
    for (size_t i = 0; i < files.gl_pathc; i++)
        assert_pinned(*state, files.gl_pathv[i], ps_built_in_caps);
    globfree(&files);
}

#define IN_SCENE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_combination_of_filters),
        cmocka_unit_test(test_the_reason_names_the_cap_and_its_source),
        IN_SCENE(test_the_file_comes_before_the_table),
        IN_SCENE(test_a_bad_file_is_ignored_in_one_line),
        IN_SCENE(test_a_full_disk_leaves_the_old_file_alone),
        cmocka_unit_test(test_where_the_file_lies),
        cmocka_unit_test(test_the_identity_has_the_kernels_and_not_the_threads),
        IN_SCENE(test_an_engine_follows_its_file),
        IN_SCENE(test_a_file_of_version_1_stays_readable),
        IN_SCENE(test_each_built_in_cap_has_its_measurement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
