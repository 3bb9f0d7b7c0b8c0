/* --tp on one machine: the user's own process becomes rank 0 of a job that it has mpirun start.
 *
 * So its terminal, its signals and its exit status stay as they are with one rank. mpirun starts
 * all N processes, and each connects to the leader. The first only stands in for it: it hands over
 * what mpirun gave it to join the job with, and waits. The others get the leader's settings. */
#ifndef PS_CLI_LAUNCH_H
#define PS_CLI_LAUNCH_H

#include <stdio.h>
#include <sys/types.h>

#include "engine/ranks/world.h"

/* The first argument of the started processes. The leader's socket follows. */
#define PS_LAUNCH_ARGUMENT "--rank-of"

/* Starts as {0}. */
typedef struct {
    pid_t mpirun;
    FILE *output; /* of mpirun and the followers */
    ps_lines lines;
} ps_launch;

/* The process must have one thread. Its environment is then that of rank 0. */
ps_status ps_launch_start(const ps_settings *settings, ps_launch *launch, ps_error *error);
/* Adds what mpirun has said, if anything, to the message. */
void ps_launch_explain(const ps_launch *launch, ps_error *error);
/* Closes the lines, which ends the others, and waits for them if they have left in good order. */
void ps_launch_end(ps_launch *launch, bool is_orderly);

/* In a started process. A follower gets its line and its settings. The stand-in gets no line, and
 * returns only when the leader is done. */
ps_status ps_launch_report(const char *socket_path, ps_settings *settings, ps_lines *lines,
                           ps_error *error);

#endif
