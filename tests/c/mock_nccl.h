/* What a test sets in its process's stand-in for NCCL, and reads there. */
#ifndef PS_TESTS_MOCK_NCCL_H
#define PS_TESTS_MOCK_NCCL_H

#include "mailboxes.h"

enum { MOCK_SYSTEM_ERROR = 2, MOCK_REMOTE_ERROR = 6 };

typedef struct {
    mailboxes *mail;
    /* Runs the work now, or whenever the graph that `stream` is capturing runs. */
    void (*enqueue)(void *stream, void (*work)(void *), void *argument);
    int (*count_held)(void); /* work that is running, or in a graph that still exists */
    int version;
    atomic_int connect_result, call_result, async_result;
    atomic_bool hangs_in_connect;

    atomic_int n_captured_calls, n_groups, n_aborted, n_destroyed;
} mock_nccl;

#endif
