/* The runner's thread, and the one lock under which it trades with the HTTP thread. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "server/runner/metrics.h"

struct ps_runner {
    const ps_service *service;
    ps_job_callbacks callbacks;
    void (*wake)(void *user);
    void *wake_user;
    pthread_t thread;

    ps_driver driver;          /* the runner's thread's */
    _Atomic double step_start; /* 0 when idle */

    pthread_mutex_t lock; /* over those from here to `slots` */
    pthread_cond_t has_orders;
    struct ps_jobs submitted;
    bool has_cancelled, must_stop;
    struct ps_notes notes;
    ps_error failure;
    ps_census census;
    ps_slot_state *slots;

    /* The HTTP thread's */
    ps_metrics metrics;
    ps_delta *deltas;
    size_t deltas_capacity;
};

/* ---- The runner's thread ---- */

typedef struct {
    struct ps_jobs submitted;
    bool has_cancelled, must_stop;
} orders;

/* Sends the notes, and takes the orders unless that is NULL. */
static void trade(ps_runner *runner, orders *taken)
{
    ps_driver *driver = &runner->driver;
    pthread_mutex_lock(&runner->lock);
    const bool must_wake = STAILQ_EMPTY(&runner->notes) && !STAILQ_EMPTY(&driver->notes);
    STAILQ_CONCAT(&runner->notes, &driver->notes);
    ps_driver_describe(driver, &runner->census, runner->slots);
    if (driver->engine->failure.code != PS_OK)
        runner->failure = driver->engine->failure;
    if (taken) {
        *taken = (orders){.has_cancelled = runner->has_cancelled, .must_stop = runner->must_stop};
        TAILQ_INIT(&taken->submitted);
        TAILQ_CONCAT(&taken->submitted, &runner->submitted, link);
        runner->has_cancelled = false;
    }
    pthread_mutex_unlock(&runner->lock);
    if (must_wake)
        runner->wake(runner->wake_user);
}

/* A step may take many seconds, so news of starts and cancellations goes out before it. */
static void before_step(void *user)
{
    ps_runner *runner = user;
    ps_driver_note_starts(&runner->driver);
    if (!STAILQ_EMPTY(&runner->driver.notes))
        trade(runner, NULL);
}

static void sleep_until_orders(ps_runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    while (TAILQ_EMPTY(&runner->submitted) && !runner->must_stop)
        pthread_cond_wait(&runner->has_orders, &runner->lock);
    pthread_mutex_unlock(&runner->lock);
}

static void *run(void *user)
{
    ps_runner *runner = user;
    ps_driver *driver = &runner->driver;
    orders taken;
    for (trade(runner, &taken); !taken.must_stop; trade(runner, &taken)) {
        while (!TAILQ_EMPTY(&taken.submitted)) {
            ps_job *job = TAILQ_FIRST(&taken.submitted);
            TAILQ_REMOVE(&taken.submitted, job, link);
            ps_driver_add(driver, job);
        }
        if (taken.has_cancelled)
            ps_driver_drop_cancelled(driver);
        if (!TAILQ_EMPTY(&driver->jobs)) {
            runner->step_start = ps_system_seconds();
            ps_driver_step(driver);
            runner->step_start = 0;
        } else if (STAILQ_EMPTY(&driver->notes)) {
            sleep_until_orders(runner);
        }
    }
    return NULL;
}

/* ---- The HTTP thread ---- */

static void free_runner(ps_runner *runner)
{
    runner->service->engine->on_planned = NULL;
    pthread_cond_destroy(&runner->has_orders);
    pthread_mutex_destroy(&runner->lock);
    free(runner->slots);
    free(runner->deltas);
    free(runner);
}

ps_status ps_runner_create(const ps_service *service, const ps_job_callbacks *callbacks,
                           void (*wake)(void *user), void *wake_user, ps_runner **created,
                           ps_error *error)
{
    ps_engine *engine = service->engine;
    ps_runner *runner = malloc(sizeof *runner);
    *created = NULL;
    if (!runner)
        return PS_FAIL_MEMORY(error);
    *runner = (ps_runner){.service = service,
                          .callbacks = *callbacks,
                          .wake = wake,
                          .wake_user = wake_user,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .has_orders = PTHREAD_COND_INITIALIZER,
                          .slots = calloc(engine->limits.max_sequences, sizeof *runner->slots)};
    TAILQ_INIT(&runner->submitted);
    STAILQ_INIT(&runner->notes);
    ps_driver_init(&runner->driver, engine);
    engine->on_planned = before_step;
    engine->on_planned_user = runner;
    if (!runner->slots || pthread_create(&runner->thread, NULL, run, runner) != 0) {
        free_runner(runner);
        return PS_FAIL(error, PS_ERROR_MEMORY, "the engine's thread can't be started");
    }
    *created = runner;
    return PS_OK;
}

void ps_runner_destroy(ps_runner *runner)
{
    if (!runner)
        return;
    pthread_mutex_lock(&runner->lock);
    runner->must_stop = true;
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->has_orders);
    pthread_join(runner->thread, NULL);
    free_runner(runner);
}

void ps_runner_submit(ps_runner *runner, ps_job *job, void *user)
{
    job->user = user;
    runner->metrics.n_submitted += job->outcome.n_choices;
    pthread_mutex_lock(&runner->lock);
    TAILQ_INSERT_TAIL(&runner->submitted, job, link);
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->has_orders);
}

/* Only a mark, since the job's last note may already be on its way. */
void ps_runner_cancel(ps_runner *runner, ps_job *job)
{
    job->is_cancelled = true;
    pthread_mutex_lock(&runner->lock);
    runner->has_cancelled = true;
    pthread_mutex_unlock(&runner->lock);
}

static void deliver_update(ps_runner *runner, const ps_note *note)
{
    ps_job *job = note->job;
    const double earlier_seconds = job->outcome.choices[note->choice].reply_seconds;
    ps_update update;
    if (!ps_outcome_add(&job->outcome, job->task->n_replies, note, &runner->deltas,
                        &runner->deltas_capacity, &update)) {
        job->lacked_memory = true;
        ps_runner_cancel(runner, job);
        return;
    }
    job->n_ended += note->end != PS_END_NONE;
    ps_metrics_count_update(&runner->metrics, note, &update, earlier_seconds);
    runner->callbacks.updated(job->user, &update);
}

static void deliver_release(ps_runner *runner, ps_job *job)
{
    const bool has_failed =
        job->lacked_memory || (!job->is_cancelled && job->fault.error.code != PS_OK);
    if (job->lacked_memory)
        (void)PS_FAIL_MEMORY(&job->fault.error);
    ps_metrics_count_release(&runner->metrics, job, has_failed);
    ps_job_close_replies(job);
    runner->callbacks.released(job->user, has_failed ? &job->fault : NULL);
    ps_job_destroy(job);
}

static void deliver(ps_runner *runner, ps_note *note)
{
    ps_job *job = note->job;
    switch (note->kind) {
    case PS_NOTE_STARTED:
        ps_outcome_start(&job->outcome, job->task->n_replies, note);
        if (!job->is_cancelled)
            runner->callbacks.started(job->user);
        break;
    case PS_NOTE_UPDATE:
        if (!job->is_cancelled)
            deliver_update(runner, note);
        free(note);
        break;
    case PS_NOTE_RELEASED:
        deliver_release(runner, job);
        break;
    }
}

ps_status ps_runner_poll(ps_runner *runner, ps_error *error)
{
    pthread_mutex_lock(&runner->lock);
    ps_note *note = STAILQ_FIRST(&runner->notes);
    STAILQ_INIT(&runner->notes);
    const ps_status status = runner->failure.code;
    if (status != PS_OK)
        *error = runner->failure;
    pthread_mutex_unlock(&runner->lock);
    for (ps_note *next; note; note = next) {
        next = STAILQ_NEXT(note, link);
        deliver(runner, note);
    }
    return status;
}

double ps_runner_step_seconds(const ps_runner *runner)
{
    const double start = runner->step_start;
    return start == 0 ? 0 : ps_system_seconds() - start;
}

void ps_runner_slots(ps_runner *runner, ps_slot_state *slots)
{
    pthread_mutex_lock(&runner->lock);
    memcpy(slots, runner->slots, runner->service->engine->limits.max_sequences * sizeof *slots);
    pthread_mutex_unlock(&runner->lock);
}

void ps_runner_write_metrics(ps_runner *runner, ps_buffer *text)
{
    pthread_mutex_lock(&runner->lock);
    const ps_census census = runner->census;
    pthread_mutex_unlock(&runner->lock);
    ps_metrics_write(&runner->metrics, &census, runner->service, text);
}
