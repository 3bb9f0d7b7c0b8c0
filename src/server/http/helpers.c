#include "server/http/helpers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { N_THREADS = 4, STACK_BYTES = 8 << 20 };

typedef STAILQ_HEAD(work_queue, ps_work) work_queue;

struct ps_helpers {
    pthread_t threads[N_THREADS];
    int n_threads;
    struct event *finished_event;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    work_queue waiting, finished;
    bool is_closing;
};

static void *help(void *user)
{
    ps_helpers *helpers = user;
    pthread_mutex_lock(&helpers->lock);
    while (!helpers->is_closing) {
        ps_work *work = STAILQ_FIRST(&helpers->waiting);
        if (!work) {
            pthread_cond_wait(&helpers->changed, &helpers->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&helpers->waiting, link);
        pthread_mutex_unlock(&helpers->lock);
        work->run(work->user);
        pthread_mutex_lock(&helpers->lock);
        STAILQ_INSERT_TAIL(&helpers->finished, work, link);
        event_active(helpers->finished_event, 0, 0);
    }
    pthread_mutex_unlock(&helpers->lock);
    return NULL;
}

static void deliver(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    ps_helpers *helpers = user;
    pthread_mutex_lock(&helpers->lock);
    ps_work *next = STAILQ_FIRST(&helpers->finished);
    STAILQ_INIT(&helpers->finished);
    pthread_mutex_unlock(&helpers->lock);
    while (next) {
        ps_work *work = next;
        next = STAILQ_NEXT(work, link);
        work->done(work->user);
    }
}

ps_status ps_helpers_create(struct event_base *loop, ps_helpers **created, ps_error *error)
{
    ps_helpers *helpers = *created = calloc(1, sizeof *helpers);
    if (!helpers)
        return PS_FAIL_MEMORY(error);
    pthread_mutex_init(&helpers->lock, NULL);
    pthread_cond_init(&helpers->changed, NULL);
    STAILQ_INIT(&helpers->waiting);
    STAILQ_INIT(&helpers->finished);
    helpers->finished_event = event_new(loop, -1, 0, deliver, helpers);
    if (!helpers->finished_event)
        return PS_FAIL_MEMORY(error);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int fault = 0;
    while (!fault && helpers->n_threads < N_THREADS) {
        fault = pthread_create(&helpers->threads[helpers->n_threads], &attributes, help, helpers);
        helpers->n_threads += !fault;
    }
    pthread_attr_destroy(&attributes);
    if (fault)
        return PS_FAIL(error, PS_ERROR_MEMORY, "can't start a thread: %s", strerror(fault));
    return PS_OK;
}

void ps_helpers_destroy(ps_helpers *helpers)
{
    if (!helpers)
        return;
    pthread_mutex_lock(&helpers->lock);
    helpers->is_closing = true;
    pthread_cond_broadcast(&helpers->changed);
    pthread_mutex_unlock(&helpers->lock);
    for (int i = 0; i < helpers->n_threads; i++)
        pthread_join(helpers->threads[i], NULL);
    if (helpers->finished_event)
        event_free(helpers->finished_event);
    pthread_cond_destroy(&helpers->changed);
    pthread_mutex_destroy(&helpers->lock);
    free(helpers);
}

void ps_helpers_start(ps_helpers *helpers, ps_work *work)
{
    pthread_mutex_lock(&helpers->lock);
    STAILQ_INSERT_TAIL(&helpers->waiting, work, link);
    pthread_mutex_unlock(&helpers->lock);
    pthread_cond_signal(&helpers->changed);
}
