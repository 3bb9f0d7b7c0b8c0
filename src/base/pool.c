#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

/* Apple's lines are this long, and Intel's processors fetch theirs in pairs. */
enum { CACHE_LINE_BYTES = 128, SPINS_PER_CLOCK_READ = 64 };

/* A worker spins through the serial work between two steps. The caller waits only for tasks that
 * have begun: if one takes long it may have lost its core, and can have the caller's. */
static const double worker_spin_seconds = 1e-3, caller_spin_seconds = 1e-4;

/* A number that threads can wait on. */
typedef struct {
    _Alignas(CACHE_LINE_BYTES) atomic_uint count;
    atomic_int n_sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} event;

typedef struct {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint64_t tasks; /* unclaimed: end << 32 | first */
    ps_pool *pool;
    pthread_t handle;
} worker;

struct ps_pool {
    event started, finished; /* both count jobs */
    _Alignas(CACHE_LINE_BYTES) atomic_int n_unfinished;
    /* A thread reads these only while it holds a task, which keeps the job from ending. */
    _Alignas(CACHE_LINE_BYTES) ps_task_fn *function;
    void *context;
    _Alignas(CACHE_LINE_BYTES) ps_idle_fn *_Atomic idle_work;
    void *idle_context;
    atomic_bool stopping;
    int32_t n_threads, n_running;
    worker workers[]; /* the first is the caller */
};

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void event_signal(event *self)
{
    atomic_fetch_add(&self->count, 1);
    if (atomic_load(&self->n_sleepers)) {
        pthread_mutex_lock(&self->lock);
        pthread_mutex_unlock(&self->lock);
        pthread_cond_broadcast(&self->changed);
    }
}

/* Returns once the count is no longer `seen`. */
static void event_wait(ps_pool *pool, int32_t thread, event *self, unsigned seen)
{
    ps_idle_fn *const idle_work = atomic_load(&pool->idle_work);
    const bool is_caller = thread == 0;
    const double deadline =
        ps_system_seconds() + (is_caller ? caller_spin_seconds : worker_spin_seconds);
    do {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
            if (atomic_load(&self->count) != seen)
                return;
            if (!idle_work || !idle_work(pool->idle_context, thread))
                relax();
        }
        if (!is_caller)
            sched_yield();
    } while (ps_system_seconds() < deadline);

    pthread_mutex_lock(&self->lock);
    atomic_fetch_add(&self->n_sleepers, 1);
    while (atomic_load(&self->count) == seen)
        pthread_cond_wait(&self->changed, &self->lock);
    atomic_fetch_sub(&self->n_sleepers, 1);
    pthread_mutex_unlock(&self->lock);
}

/* The owner takes its first task and others its last, so the owner's stay consecutive. */
static bool claim(worker *owner, bool is_own, int32_t *task)
{
    uint64_t tasks = atomic_load(&owner->tasks);
    while ((uint32_t)tasks < tasks >> 32) {
        const uint64_t rest = is_own ? tasks + 1 : tasks - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak(&owner->tasks, &tasks, rest)) {
            *task = (int32_t)(is_own ? (uint32_t)tasks : rest >> 32);
            return true;
        }
    }
    return false;
}

static void run_tasks(ps_pool *pool, int32_t thread)
{
    int32_t n_done = 0, task;
    for (int32_t i = 0; i < pool->n_threads; i++)
        for (; claim(&pool->workers[(thread + i) % pool->n_threads], i == 0, &task); n_done++)
            pool->function(pool->context, task, thread);
    if (n_done && atomic_fetch_sub(&pool->n_unfinished, n_done) == n_done)
        event_signal(&pool->finished);
}

static void *work(void *argument)
{
    worker *self = argument;
    ps_pool *pool = self->pool;
    const int32_t thread = (int32_t)(self - pool->workers);
    for (;;) {
        const unsigned seen = atomic_load(&pool->started.count);
        if (atomic_load(&pool->stopping))
            return NULL;
        run_tasks(pool, thread);
        event_wait(pool, thread, &pool->started, seen);
    }
}

void ps_pool_set_idle_work(ps_pool *pool, ps_idle_fn *function, void *context)
{
    pool->idle_context = context;
    atomic_store(&pool->idle_work, function);
}

int32_t ps_pool_first_task(const ps_pool *pool, int32_t n_tasks, int32_t thread)
{
    return (int32_t)((int64_t)n_tasks * thread / pool->n_threads);
}

void ps_pool_run(ps_pool *pool, ps_task_fn *function, void *context, int32_t n_tasks)
{
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (int32_t task = 0; task < n_tasks; task++)
            function(context, task, 0);
        return;
    }
    const unsigned n_finished = atomic_load(&pool->finished.count);
    pool->function = function;
    pool->context = context;
    atomic_store(&pool->n_unfinished, n_tasks);
    for (int32_t i = 0; i < pool->n_threads; i++) {
        const uint64_t first = ps_pool_first_task(pool, n_tasks, i);
        const uint64_t end = ps_pool_first_task(pool, n_tasks, i + 1);
        atomic_store_explicit(&pool->workers[i].tasks, end << 32 | first, memory_order_release);
    }
    event_signal(&pool->started);
    run_tasks(pool, 0);
    event_wait(pool, 0, &pool->finished, n_finished);
}

/* Returns an errno value. Workers block signals, which belong to the program's own threads. */
static int start_workers(ps_pool *pool)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = 0;
    while (!failure && pool->n_running < pool->n_threads) {
        worker *next = &pool->workers[pool->n_running];
        next->pool = pool;
        failure = pthread_create(&next->handle, NULL, work, next);
        pool->n_running += !failure;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure;
}

ps_status ps_pool_create(int32_t n_threads, ps_pool **pool, ps_error *error)
{
    const size_t size = sizeof(ps_pool) + n_threads * sizeof(worker);
    ps_pool *self = aligned_alloc(CACHE_LINE_BYTES, size);
    if (!self)
        return PS_FAIL_MEMORY(error);
    memset(self, 0, size);
    self->started = self->finished =
        (event){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    self->n_threads = n_threads;
    self->n_running = 1;
    const int failure = start_workers(self);
    if (failure) {
        ps_pool_destroy(self);
        return PS_FAIL(error, PS_ERROR_MEMORY, "cannot start %d threads: %s", n_threads,
                       strerror(failure));
    }
    *pool = self;
    return PS_OK;
}

void ps_pool_destroy(ps_pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    event_signal(&pool->started);
    for (int32_t i = 1; i < pool->n_running; i++)
        pthread_join(pool->workers[i].handle, NULL);
    free(pool);
}
