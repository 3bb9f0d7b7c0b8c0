/* A download's progress bar, on standard error. */
#ifndef PS_CLI_PROGRESS_H
#define PS_CLI_PROGRESS_H

#include "base/settings.h"

/* Starts as {0}. */
typedef struct {
    bool is_running;
    double start_seconds, drawn_seconds;
    uint64_t start_bytes;
} ps_progress_bar;

/* A ps_progress_fn, whose `user` is a ps_progress_bar. */
void ps_progress_bar_update(void *user, const ps_progress *progress);

#endif
