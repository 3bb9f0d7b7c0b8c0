/* The idle guard, on made-up kernel files and a stand-in for NVML. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <sched.h>

#include "base/file.h"
#include "engine_fixture.h"
#include "format/hub/disk.h"
#include "measure/guard.h"

typedef struct {
    char folder[64];
    ps_path cpu_times, kfd;
    ps_settings settings;
    ps_guard guard;
    void (*set_processes)(unsigned computing, unsigned drawing);
    unsigned (*count_looks)(void);
    int32_t n_calls, n_disturbed; /* that many attempts, from the first, have company */
    long idle_ticks, busy_ticks;
} scene;

static void put(const scene *own, const char *name, const char *text)
{
    ps_error error;
    const ps_path path = ps_path_join(own->folder, name);
    assert_ok(ps_disk_make_parents(path.text, &error), &error);
    assert_ok(ps_file_replace(path.text, text, &error), &error);
}

static void put_cpu_times(const scene *own)
{
    ps_buffer text = {0};
    ps_buffer_append_text(&text, "cpu  9 9 9 9 9 9 9 9 0 0\n");
    for (int i = 0; i < CPU_SETSIZE; i++)
        ps_buffer_printf(&text, "cpu%d %ld 0 0 %ld 0 0 0 0 0 0\n", i, own->busy_ticks,
                         own->idle_ticks);
    put(own, "stat", text.data);
    ps_buffer_free(&text);
}

static int set_up(void **state)
{
    scene *own = *state = calloc(1, sizeof *own);
    snprintf(own->folder, sizeof own->folder, P_tmpdir "/penstock-guard-XXXXXX");
    assert_non_null(mkdtemp(own->folder));
    own->cpu_times = ps_path_join(own->folder, "stat");
    own->kfd = ps_path_join(own->folder, "kfd");
    own->guard = (ps_guard){&own->settings, .pci_address = "0000:1b:00.0",
                            .sources = {own->cpu_times.text, MOCK_NVML, own->kfd.text}};
    put_cpu_times(own);
    const ps_symbol symbols[] = {{"mock_set_processes", (void *)&own->set_processes},
                                 {"mock_count_looks", (void *)&own->count_looks}};
    assert_true(ps_system_load_library(MOCK_NVML, symbols, PS_COUNT(symbols)));
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int tear_down(void **state)
{
    scene *own = *state;
    const int result = nftw(own->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(own);
    return result;
}

static ps_verdict watch(scene *own, ps_attempt_fn *attempt)
{
    ps_error error;
    ps_verdict verdict = {0};
    own->n_calls = 0;
    assert_ok(ps_guard_run(&own->guard, attempt, own, &verdict, &error), &error);
    assert_int_equal(verdict.n_attempts, own->n_calls);
    return verdict;
}

static ps_status do_nothing(void *user, ps_error *error)
{
    (void)error;
    ((scene *)user)->n_calls++;
    return PS_OK;
}

/* The processors are idle, or else busy, for longer than any attempt takes. */
static ps_status pass_cpu_time(void *user, ps_error *error)
{
    (void)error;
    scene *own = user;
    *(own->n_calls++ < own->n_disturbed ? &own->busy_ticks : &own->idle_ticks) += 1000000;
    put_cpu_times(own);
    return PS_OK;
}

static void test_a_disturbed_attempt_is_repeated(void **state)
{
    scene *own = *state;
    own->settings.idle_retries = 5;
    own->n_disturbed = 1;
    const ps_verdict verdict = watch(own, pass_cpu_time);
    assert_int_equal(verdict.state, PS_IDLE_CLEAN);
    assert_int_equal(verdict.n_attempts, 2);
    assert_int_equal(verdict.n_contended_attempts, 1);
}

static void test_retries_end_and_the_figure_stays_contended(void **state)
{
    scene *own = *state;
    own->settings.idle_retries = 1;
    own->n_disturbed = 2;
    ps_verdict verdict = watch(own, pass_cpu_time);
    assert_int_equal(verdict.state, PS_IDLE_CONTENDED);
    assert_int_equal(verdict.n_contended_attempts, 2);
    assert_contains(ps_verdict_sentence(&verdict).text, "CONTENDED: others took");

    ps_error error; /* a clean part after it doesn't make the whole clean */
    assert_ok(ps_guard_run(&own->guard, pass_cpu_time, own, &verdict, &error), &error);
    assert_int_equal(verdict.state, PS_IDLE_CONTENDED);
    assert_int_equal(verdict.n_attempts, 3);
}

static void test_a_kernel_that_keeps_no_times_is_not_called_clean(void **state)
{
    scene *own = *state;
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_UNKNOWN);
    own->guard.sources.cpu_times = "/nonexistent";
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_UNKNOWN);
}

static void test_nvidia_processes(void **state)
{
    scene *own = *state;
    own->guard.pci_vendor = PS_PCI_NVIDIA;
    static const struct {
        unsigned computing, drawing;
        ps_idleness state;
    } cases[] = {{1, 0, PS_IDLE_CLEAN},       {2, 0, PS_IDLE_CONTENDED}, {1, 1, PS_IDLE_CONTENDED},
                 {500, 0, PS_IDLE_CONTENDED}, {0, 0, PS_IDLE_UNKNOWN},   {0, 1, PS_IDLE_UNKNOWN}};
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        own->set_processes(cases[i].computing, cases[i].drawing);
        assert_int_equal(watch(own, do_nothing).state, cases[i].state);
    }
    own->set_processes(1, 0);
    own->guard.pci_address[5] = '2';
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_UNKNOWN);
    own->guard.sources.nvml_library = "/nonexistent";
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_UNKNOWN);
}

/* The visitor stays for one whole look: until the one after it begins. */
static ps_status be_visited(void *user, ps_error *error)
{
    const scene *own = user;
    own->set_processes(2, 0);
    const unsigned awaited = own->count_looks() + 2;
    for (int n_waits = 0; n_waits < 6000 && own->count_looks() < awaited; n_waits++)
        usleep(10000);
    own->set_processes(1, 0);
    return do_nothing(user, error);
}

static void test_a_process_that_comes_and_goes_is_seen(void **state)
{
    scene *own = *state;
    own->guard.pci_vendor = PS_PCI_NVIDIA;
    own->set_processes(1, 0);
    const ps_verdict verdict = watch(own, be_visited);
    assert_int_equal(verdict.state, PS_IDLE_CONTENDED);
    assert_contains(verdict.reason, "1 other process");
}

static void test_amd_processes(void **state)
{
    scene *own = *state;
    own->guard.pci_vendor = PS_PCI_AMD;
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_UNKNOWN);
    put(own, "kfd/topology/nodes/1/properties", "simd_count 4\nlocation_id 768\ndomain 0\n");
    put(own, "kfd/topology/nodes/1/gpu_id", "111\n");
    put(own, "kfd/topology/nodes/2/properties", "simd_count 4\nlocation_id 6912\ndomain 0\n");
    put(own, "kfd/topology/nodes/2/gpu_id", "222\n");
    put(own, "kfd/proc/40/queues/0/gpuid", "222");
    put(own, "kfd/proc/40/queues/1/gpuid", "222");
    put(own, "kfd/proc/41/queues/0/gpuid", "111");
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_CLEAN);
    put(own, "kfd/proc/41/queues/1/gpuid", "222");
    assert_int_equal(watch(own, do_nothing).state, PS_IDLE_CONTENDED);
}

#define SCENE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(test_a_disturbed_attempt_is_repeated),
        SCENE_TEST(test_retries_end_and_the_figure_stays_contended),
        SCENE_TEST(test_a_kernel_that_keeps_no_times_is_not_called_clean),
        SCENE_TEST(test_nvidia_processes),
        SCENE_TEST(test_a_process_that_comes_and_goes_is_seen),
        SCENE_TEST(test_amd_processes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
