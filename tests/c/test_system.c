/* Reading the limits of control groups, from made-up trees. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/system.h"

static void put(const char *top, const char *name, const char *text)
{
    ps_path path = ps_path_join(top, name);
    for (char *slash = path.text + strlen(top); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path.text, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path.text, "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

static void the_tightest_group_above_the_process_counts(void **state)
{
    (void)state;
    char top[] = P_tmpdir "/penstock-groups-XXXXXX";
    assert_non_null(mkdtemp(top));
    const ps_path list = ps_path_join(top, "list");
    assert_true(ps_system_group_free_bytes(top, list.text) == UINT64_MAX);

    /* A container that sees only its own group, under the host's name for it. */
    put(top, "list", "0::/elsewhere/unit\n");
    put(top, "memory.max", "9000\n");
    put(top, "memory.current", "3000\n");
    put(top, "memory.stat", "anon 1\ninactive_file 300\nactive_file 200\n");
    assert_int_equal(ps_system_group_free_bytes(top, list.text), 6500);

    put(top, "list", "0::/slice/unit\n");
    put(top, "slice/unit/memory.max", "max\n");
    put(top, "slice/memory.max", "5000\n");
    put(top, "slice/memory.current", "1000\n");
    assert_int_equal(ps_system_group_free_bytes(top, list.text), 4000);
    put(top, "slice/unit/memory.max", "700\n");
    assert_int_equal(ps_system_group_free_bytes(top, list.text), 700);

    put(top, "list", "5:cpu:/other\n4:memory:/job\n");
    put(top, "memory/job/memory.limit_in_bytes", "600\n");
    put(top, "memory/job/memory.usage_in_bytes", "100\n");
    assert_int_equal(ps_system_group_free_bytes(top, list.text), 500);
    put(top, "memory/job/memory.stat",
        "rss 1\ninactive_file 2\nactive_file 3\ntotal_inactive_file 20\ntotal_active_file 30\n");
    assert_int_equal(ps_system_group_free_bytes(top, list.text), 550);
    assert_int_equal(nftw(top, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_group_above_the_process_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
