/* What system_linux.c and system_portable.c must both do. It is linked with each. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

static void the_machine_is_described(void **state)
{
    (void)state;
    char name[128] = "";
    ps_system_cpu_name(name, sizeof name);
    assert_true(name[0]);
    assert_in_range(ps_system_cores(), 1, sysconf(_SC_NPROCESSORS_ONLN));
    assert_in_range(ps_system_free_bytes(), 1, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    const ps_cpu_times times = ps_system_cpu_times(ps_system_paths.cpu_times);
    assert_true(times.n_processors >= ps_system_cores() && times.own_seconds > 0);
}

static void mapped_memory_is_zero_and_counts_once_it_is_touched(void **state)
{
    (void)state;
    enum { SIZE = 96 << 20 };
    char *memory = ps_system_map(SIZE);
    assert_true(memory && !memory[0] && !memory[SIZE - 1]);
    assert_true(ps_system_peak_bytes() < SIZE);
    memset(memory, 1, SIZE);
    assert_in_range(ps_system_peak_bytes(), SIZE, 2 * SIZE);
    ps_system_unmap(memory, SIZE);
    assert_null(ps_system_map(SIZE_MAX / 2));
}

static bool is_readable(const ps_wakeup *wakeup)
{
    return poll(&(struct pollfd){.fd = wakeup->readable, .events = POLLIN}, 1, 0) == 1;
}

/* The last count is more than a pipe holds. */
static void a_wakeup_never_blocks_and_one_clearing_is_enough(void **state)
{
    (void)state;
    const int counts[] = {0, 1, 64, 20000};
    ps_wakeup wakeup;
    assert_true(ps_system_open_wakeup(&wakeup));
    assert_true(fcntl(wakeup.readable, F_GETFD) & fcntl(wakeup.writable, F_GETFD) & FD_CLOEXEC);
    for (size_t i = 0; i < PS_COUNT(counts); i++) {
        for (int wake = 0; wake < counts[i]; wake++)
            ps_system_wake(&wakeup);
        assert_int_equal(is_readable(&wakeup), counts[i] > 0);
        ps_system_clear_wakeup(&wakeup);
        assert_false(is_readable(&wakeup));
    }
    ps_system_close_wakeup(&wakeup);
    assert_true(fcntl(wakeup.readable, F_GETFD) < 0 && fcntl(wakeup.writable, F_GETFD) < 0);
}

static void a_file_is_lengthened_within_its_limit(void **state)
{
    (void)state;
    enum { LIMIT = 1 << 16 };
    FILE *file = tmpfile();
    struct stat status;
    struct rlimit before;
    assert_true(file && getrlimit(RLIMIT_FSIZE, &before) == 0);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){LIMIT, before.rlim_max});
    const int within = ps_system_reserve_file(fileno(file), LIMIT);
    const int beyond = ps_system_reserve_file(fileno(file), 2 * LIMIT);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_true(within == 0 && beyond == EFBIG);
    assert_true(fstat(fileno(file), &status) == 0 && status.st_size == LIMIT);
    fclose(file);
}

static int compare_letters(const void *a, const void *b, void *letters)
{
    return ((const char *)letters)[*(const int *)a] - ((const char *)letters)[*(const int *)b];
}

static void sorting_passes_its_context(void **state)
{
    (void)state;
    int indices[] = {0, 1, 2, 3};
    const int expected[] = {2, 0, 3, 1};
    char letters[] = "bdac";
    ps_system_sort(indices, PS_COUNT(indices), sizeof *indices, compare_letters, letters);
    assert_memory_equal(indices, expected, sizeof expected);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_machine_is_described),
        cmocka_unit_test(mapped_memory_is_zero_and_counts_once_it_is_touched),
        cmocka_unit_test(a_wakeup_never_blocks_and_one_clearing_is_enough),
        cmocka_unit_test(a_file_is_lengthened_within_its_limit),
        cmocka_unit_test(sorting_passes_its_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
