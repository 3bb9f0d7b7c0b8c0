#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "base/memory.h"
#include "base/pool.h"
#include "base/system.h"

enum { MAX_TASKS = 100, MAX_THREADS = 9 };

typedef struct {
    int32_t n_threads;
    int runs[MAX_TASKS];
    atomic_bool busy[MAX_THREADS];
    atomic_int faults;
} tally;

static void count_task(void *context, int32_t task, int32_t thread)
{
    tally *counts = context;
    if (thread < 0 || thread >= counts->n_threads || atomic_exchange(&counts->busy[thread], true)) {
        counts->faults++;
        return;
    }
    counts->runs[task]++;
    counts->busy[thread] = false;
}

static ps_pool *create(int32_t n_threads)
{
    ps_pool *pool = NULL;
    ps_error error;
    assert_int_equal(ps_pool_create(n_threads, &pool, &error), PS_OK);
    return pool;
}

static void sleep_ms(long milliseconds)
{
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

static void every_task_runs_once(void **state)
{
    (void)state;
    const int32_t thread_counts[] = {1, 2, 3, MAX_THREADS};
    for (size_t i = 0; i < PS_COUNT(thread_counts); i++) {
        ps_pool *pool = create(thread_counts[i]);
        for (int32_t job = 0; job < 5000; job++) {
            tally counts = {.n_threads = thread_counts[i]};
            const int32_t n_tasks = job * 37 % (MAX_TASKS + 1);
            ps_pool_run(pool, count_task, &counts, n_tasks);
            assert_int_equal(counts.faults, 0);
            for (int32_t task = 0; task < MAX_TASKS; task++)
                assert_int_equal(counts.runs[task], task < n_tasks);
        }
        ps_pool_destroy(pool);
    }
}

typedef struct {
    atomic_int n_arrived, n_met;
} meeting;

/* Succeeds only if every thread holds a task at once. Workers then outlast the caller's spin. */
static void meet_task(void *context, int32_t task, int32_t thread)
{
    (void)task;
    meeting *place = context;
    place->n_arrived++;
    for (int waited = 0; place->n_arrived < MAX_THREADS && waited < 20000; waited++)
        sleep_ms(1);
    if (thread)
        sleep_ms(5);
    place->n_met += place->n_arrived == MAX_THREADS;
}

static void sleepers_are_woken(void **state)
{
    (void)state;
    ps_pool *pool = create(MAX_THREADS);
    for (int job = 0; job < 3; job++) {
        meeting place = {0};
        sleep_ms(20);
        ps_pool_run(pool, meet_task, &place, MAX_THREADS);
        assert_int_equal(place.n_met, MAX_THREADS);
    }
    ps_pool_destroy(pool);
}

enum { IDLE_PIECES = 3 };

static bool count_idle_piece(void *context, int32_t thread)
{
    atomic_int *n_calls = context;
    return ++n_calls[thread] < IDLE_PIECES;
}

static void waiting_threads_do_idle_work(void **state)
{
    (void)state;
    atomic_int n_calls[MAX_THREADS] = {0};
    ps_pool *pool = create(MAX_THREADS);
    ps_pool_set_idle_work(pool, count_idle_piece, n_calls);
    meeting place = {0};
    ps_pool_run(pool, meet_task, &place, MAX_THREADS);
    assert_int_equal(place.n_met, MAX_THREADS);
    for (int32_t thread = 1; thread < MAX_THREADS; thread++) {
        for (int waited = 0; n_calls[thread] < IDLE_PIECES && waited < 20000; waited++)
            sleep_ms(1);
        assert_true(n_calls[thread] >= IDLE_PIECES);
    }
    ps_pool_destroy(pool);
}

static void cores_follow_the_affinity_mask(void **state)
{
    (void)state;
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    assert_in_range(ps_system_cores(), 1, CPU_COUNT(&allowed));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(ps_system_cores(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleepers_are_woken),
        cmocka_unit_test(waiting_threads_do_idle_work),
        cmocka_unit_test(cores_follow_the_affinity_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
