/* The thread that drives the engine: tasks in, updates out. It knows no protocol and no socket. */
#ifndef PS_SERVER_RUNNER_H
#define PS_SERVER_RUNNER_H

#include "server/fault.h"
#include "server/outcome.h"

/* A task from its checks to its last update. */
typedef struct ps_job ps_job;

/* Prepares the task, checks all of it and compiles its grammar, on any thread but the runner's.
 * Borrows the task until the job is released. */
ps_status ps_job_create(const ps_service *service, ps_task *task, ps_job **job, ps_fault *fault);
/* For a job that was never submitted. */
void ps_job_destroy(ps_job *job);
const ps_outcome *ps_job_outcome(const ps_job *job);

/* ps_runner_poll calls these, with the `user` given at submission. They may cancel any job. */
typedef struct {
    void (*started)(void *user); /* it has left the queue; before any update */
    void (*updated)(void *user, const ps_update *update);
    /* Once for each job, and last. `fault` is NULL if it finished or was cancelled. The job and its
     * outcome go when this returns, and the runner no longer touches the task. */
    void (*released)(void *user, const ps_fault *fault);
} ps_job_callbacks;

/* One thread, the HTTP thread, makes all the calls below. */
typedef struct ps_runner ps_runner;

/* The runner's thread calls `wake`, at most once a step, when there is something to poll. */
ps_status ps_runner_create(const ps_service *service, const ps_job_callbacks *callbacks,
                           void (*wake)(void *user), void *wake_user, ps_runner **runner,
                           ps_error *error);
/* Once every job is released. Not after a stall, since it waits for the thread. */
void ps_runner_destroy(ps_runner *runner);

/* Takes the job. */
void ps_runner_submit(ps_runner *runner, ps_job *job, void *user);
/* Stops the job's work. Its only further callback is `released`, from a later poll. */
void ps_runner_cancel(ps_runner *runner, ps_job *job);
/* Delivers what has happened since the last call. A failure is the device's, and lasts: every job
 * has then been released with a fault, as any later one will be. */
ps_status ps_runner_poll(ps_runner *runner, ps_error *error);
/* How long the step under way has taken so far; 0 when idle. */
double ps_runner_step_seconds(const ps_runner *runner);

typedef struct {
    bool is_busy;
    uint64_t task;
    int32_t n_prompt, n_generated, max_tokens;
    ps_sampling sampling;
} ps_slot_state;

/* Copies [limits.max_sequences] states, as of the last step. Never waits for a step. */
void ps_runner_slots(ps_runner *runner, ps_slot_state *slots);
/* Appends the measures in Prometheus's text format. Never waits for a step. */
void ps_runner_write_metrics(ps_runner *runner, ps_buffer *text);

#endif
