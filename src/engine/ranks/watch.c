#include "engine/ranks/watch.h"

#include <poll.h>
#include <signal.h>

enum { TICK_MS = 200, HURRIED_TICK_MS = 1 };
/* A limit on silence must leave room for a few ticks. */
static const double LEAST_SILENCE_SECONDS = 1;
static const double FINALIZE_SECONDS = 5;

typedef enum { NOTE_ALIVE, NOTE_FAILURE, NOTE_FAREWELL } note_kind;

/* Only a failure is sent whole. Nothing follows it, or a farewell. */
typedef struct {
    int32_t kind;
    ps_error error;
} note;

/* The leader watches each follower, and they watch only the leader. */
typedef struct {
    int32_t rank;
    note heard, said;
    ps_mpi_handle hearing, saying;
    bool is_hearing, is_saying, has_left;
    double silent_seconds;
} peer;

/* ---- Failures ---- */

void ps_world_fail(ps_world *world, const ps_error *error)
{
    pthread_mutex_lock(&world->failure_lock);
    if (!world->has_failed)
        world->failure = *error;
    world->has_failed = true;
    pthread_mutex_unlock(&world->failure_lock);
    ps_system_wake(&world->wakeup);
}

ps_status ps_world_check(ps_world *world, ps_error *error)
{
    if (!world->has_failed)
        return PS_OK;
    *error = world->failure; /* which no longer changes */
    return error->code;
}

static void sound_alarm_and_unlock(ps_world *world)
{
    if (world->alarm && world->loss.code != PS_OK)
        world->alarm(world->alarm_user, &world->loss);
    pthread_mutex_unlock(&world->failure_lock);
}

void ps_world_set_alarm(ps_world *world, ps_alarm_fn *alarm, void *user)
{
    pthread_mutex_lock(&world->failure_lock);
    world->alarm = alarm;
    world->alarm_user = user;
    sound_alarm_and_unlock(world);
}

static void lose_peer(ps_world *world, const ps_error *error)
{
    ps_world_fail(world, error);
    pthread_mutex_lock(&world->failure_lock);
    world->loss = *error;
    sound_alarm_and_unlock(world);
}

/* Waits for a line to close, which is a failure, and perhaps for the wakeup. */
static ps_status wait_on_lines(ps_world *world, int timeout_ms, bool is_woken, ps_error *error)
{
    const ps_lines *lines = &world->lines;
    struct pollfd watched[PS_MAX_RANKS + 1];
    for (int32_t i = 0; i < lines->count; i++)
        watched[i] = (struct pollfd){lines->sockets[i], .events = POLLIN};
    watched[lines->count] = (struct pollfd){world->wakeup.readable, .events = POLLIN};
    poll(watched, lines->count + is_woken, timeout_ms);
    if (is_woken)
        ps_system_clear_wakeup(&world->wakeup);
    /* The first is last, since on the leader's side it ends in the wake of any other. */
    for (int32_t i = lines->count - 1; i >= 0; i--)
        if (watched[i].revents)
            return i == 0 && world->job.rank == 0
                       ? PS_FAIL(error, PS_ERROR_NETWORK, "mpirun has ended the ranks")
                       : PS_FAIL(error, PS_ERROR_NETWORK, "rank %d has ended unexpectedly", i);
    return PS_OK;
}

/* ---- Notes. The caller holds the lock on MPI. ---- */

static ps_status hear(const ps_mpi *mpi, peer *from, ps_error *error)
{
    while (!from->has_left) {
        int is_done = 0;
        const int code = from->is_hearing
                             ? mpi->test(&from->hearing, &is_done, mpi->no_status)
                             : mpi->irecv(&from->heard, sizeof from->heard, mpi->byte, from->rank,
                                          PS_TAG_NOTE, mpi->world, &from->hearing);
        PS_TRY(ps_mpi_status(mpi, code, error));
        if (from->is_hearing && !is_done)
            break;
        from->is_hearing = !is_done;
        if (!is_done)
            continue;
        from->silent_seconds = 0;
        from->has_left = from->heard.kind == NOTE_FAREWELL;
        if (from->heard.kind == NOTE_FAILURE) {
            *error = from->heard.error;
            return ps_error_prefix(error, "rank %d", from->rank);
        }
    }
    return PS_OK;
}

static ps_status say(ps_world *world, peer *to, ps_error *error)
{
    const ps_mpi *mpi = &world->mpi;
    int is_done = !to->is_saying;
    if (to->is_saying)
        PS_TRY(ps_mpi_status(mpi, mpi->test(&to->saying, &is_done, mpi->no_status), error));
    to->is_saying = !is_done;
    if (to->is_saying || to->said.kind != NOTE_ALIVE)
        return PS_OK;
    if (ps_world_check(world, &to->said.error) != PS_OK)
        to->said.kind = NOTE_FAILURE;
    else if (world->stage == PS_WORLD_LEAVING)
        to->said.kind = NOTE_FAREWELL;
    const int size = to->said.kind == NOTE_FAILURE ? sizeof to->said : sizeof to->said.kind;
    to->is_saying = true;
    return ps_mpi_status(
        mpi, mpi->isend(&to->said, size, mpi->byte, to->rank, PS_TAG_NOTE, mpi->world, &to->saying),
        error);
}

static bool has_parted(const peer *other)
{
    return other->has_left && other->said.kind == NOTE_FAREWELL && !other->is_saying;
}

static ps_status trade_notes(ps_world *world, peer *other, double seconds, ps_error *error)
{
    /* A leader with a line may be stopped from its terminal, and go on later. */
    const bool is_timed = world->silence_limit > 0 && (other->rank > 0 || !world->lines.count);
    const double limit = PS_MAX(world->silence_limit, LEAST_SILENCE_SECONDS);
    other->silent_seconds += seconds;
    PS_TRY(hear(&world->mpi, other, error));
    if (is_timed && other->silent_seconds > limit && !has_parted(other))
        return PS_FAIL(error, PS_ERROR_NETWORK,
                       "rank %d has given no sign of life for %g seconds (--rank-timeout)",
                       other->rank, limit);
    return say(world, other, error);
}

/* ---- The thread ---- */

/* A leader that has failed stops at once, so that MPI writes to no buffer that it has given up. A
 * follower gives up none, and listens on. */
static ps_status watch_peers(ps_world *world, peer *peers, int32_t n_peers, ps_error *error)
{
    for (double last = ps_system_seconds();;) {
        /* Time in which this process was stopped itself is nobody's silence. */
        const double now = ps_system_seconds(), seconds = PS_MIN(now - last, 2e-3 * TICK_MS);
        last = now;
        int32_t n_parted = 0;
        pthread_mutex_lock(&world->mpi_lock);
        ps_status status = world->job.rank == 0 ? ps_world_check(world, error) : PS_OK;
        for (int32_t i = 0; i < n_peers && status == PS_OK; i++) {
            status = trade_notes(world, &peers[i], seconds, error);
            n_parted += has_parted(&peers[i]);
        }
        pthread_mutex_unlock(&world->mpi_lock);
        if (status != PS_OK || n_parted == n_peers)
            return status;
        const bool is_leaving = world->stage == PS_WORLD_LEAVING;
        PS_TRY(wait_on_lines(world, is_leaving ? HURRIED_TICK_MS : TICK_MS, true, error));
    }
}

static void *watch(void *user)
{
    static peer peers[PS_MAX_RANKS]; /* MPI may hold them for good */
    ps_world *world = user;
    const bool leads = world->job.rank == 0;
    const int32_t n_peers = leads ? world->job.n_ranks - 1 : 1;
    for (int32_t i = 0; i < n_peers; i++)
        peers[i].rank = i + leads;
    ps_error error;
    ps_status status = ps_mpi_start(&world->mpi, world->job, &error);
    if (status == PS_OK) {
        world->stage = PS_WORLD_RUNNING;
        status = watch_peers(world, peers, n_peers, &error);
    }
    if (status != PS_OK) {
        lose_peer(world, &error);
        return NULL;
    }
    world->stage = PS_WORLD_FINALIZING;
    world->mpi.finalize();
    world->stage = PS_WORLD_LEFT;
    return NULL;
}

/* The thread blocks all signals, and so do those that MPI starts from it. */
ps_status ps_watch_start(ps_world *world, ps_error *error)
{
    sigset_t all, previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const bool has_started = pthread_create(&thread, NULL, watch, world) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!has_started)
        return PS_FAIL(error, PS_ERROR_MEMORY, "the thread that watches ranks can't be started");
    pthread_detach(thread);
    while (world->stage == PS_WORLD_STARTING) {
        PS_TRY(ps_world_check(world, error));
        PS_TRY(wait_on_lines(world, HURRIED_TICK_MS, false, error));
    }
    return PS_OK;
}

bool ps_watch_stop(ps_world *world)
{
    if (world->stage != PS_WORLD_RUNNING)
        return false;
    world->stage = PS_WORLD_LEAVING;
    ps_system_wake(&world->wakeup);
    while (world->stage == PS_WORLD_LEAVING && !world->has_failed)
        poll(NULL, 0, HURRIED_TICK_MS);
    const double deadline = ps_system_seconds() + FINALIZE_SECONDS;
    while (world->stage == PS_WORLD_FINALIZING && ps_system_seconds() < deadline)
        poll(NULL, 0, HURRIED_TICK_MS);
    return world->stage == PS_WORLD_LEFT;
}
