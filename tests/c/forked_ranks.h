/* Runs a test in a process for each rank, since the emulator is one to a process. The parent never
 * opens a GPU, which its children couldn't use then. Include cmocka first. */
#ifndef PS_TESTS_FORKED_RANKS_H
#define PS_TESTS_FORKED_RANKS_H

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "backends/collectives.h"
#include "mailboxes.h"

enum { SKIPPED_STATUS = 77, MOST_RANK_SECONDS = 900 };

/* In each rank's process. */
static ps_collectives host;
static struct {
    atomic_bool has_lost_rank; /* a test sets it */
    mailboxes of_host, of_library;
} * shared;

static inline ps_status check_forked(ps_collectives *collectives, ps_error *error)
{
    (void)collectives;
    return shared->has_lost_rank ? PS_FAIL(error, PS_ERROR_DEVICE, "a rank is lost") : PS_OK;
}

static inline ps_status gather_forked(ps_collectives *collectives, const void *own, size_t bytes,
                                      void *all, ps_error *error)
{
    gather_by_mail(&shared->of_host, collectives->rank, collectives->n_ranks, own, bytes, all,
                   &shared->has_lost_rank);
    return check_forked(collectives, error);
}

static inline void skip_ranks(const char *reason)
{
    print_message("skipped: %s\n", reason);
    fflush(stdout);
    _exit(SKIPPED_STATUS);
}

/* A failed assertion in any rank fails the test. */
static inline void run_ranks(int32_t n_ranks, void (*test)(void))
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    fflush(NULL);
    pid_t children[MOST_RANKS] = {0};
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        children[rank] = fork();
        assert_true(children[rank] >= 0);
        if (children[rank] > 0)
            continue;
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        alarm(MOST_RANK_SECONDS);
        host = (ps_collectives){rank, n_ranks, gather_forked, check_forked};
        test();
        fflush(NULL);
        _exit(0);
    }
    int first_fault = 0, status;
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        first_fault = first_fault ? first_fault : status;
        for (int32_t rank = 0; rank < n_ranks; rank++) {
            children[rank] = children[rank] == ended ? 0 : children[rank];
            if (children[rank] && first_fault)
                kill(children[rank], SIGKILL);
        }
    }
    munmap(shared, sizeof *shared);
    if (WIFEXITED(first_fault) && WEXITSTATUS(first_fault) == SKIPPED_STATUS)
        skip();
    assert_int_equal(first_fault, 0);
}

#endif
