#include <limits.h>
#include <sched.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "engine/ranks/fingerprint.h"
#include "engine/ranks/watch.h"

/* A wait yields its core at first, and then sleeps for a share of the time that it has lasted. */
typedef struct {
    double yield_seconds, sleep_share, longest_sleep_seconds;
} patience;

/* MPI moves a long message only while both sides ask after it, so sleeps in a step are short. */
static const patience BUSY = {5e-3, 1e-3, 1e-3}, IDLE = {2e-3, 1. / 32, 1e-2};

/* With more ranks than cores only a sleep surely frees one. MPICH gives each rank a session, and
 * Linux may yield only within a session. */
static const double CROWDED_YIELD_SECONDS = 5e-5;

static ps_world the_world = {.mpi_lock = PTHREAD_MUTEX_INITIALIZER,
                             .failure_lock = PTHREAD_MUTEX_INITIALIZER,
                             .wakeup = {-1, -1}};

/* ---- Waiting ---- */

static void rest(const ps_world *world, const patience *how, double waited_seconds)
{
    if (waited_seconds < (world->is_crowded ? CROWDED_YIELD_SECONDS : how->yield_seconds)) {
        sched_yield();
        return;
    }
    const double seconds = PS_MIN(waited_seconds * how->sleep_share, how->longest_sleep_seconds);
    nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

/* Takes the lock on MPI, unless it fails. */
static ps_status begin_call(ps_world *world, size_t size, ps_error *error)
{
    if (size > INT_MAX) {
        ps_error_set(error, PS_ERROR_UNSUPPORTED,
                     "MPI can't move %zu bytes at once; try a smaller --step-tokens", size);
        ps_world_fail(world, error);
    }
    PS_TRY(ps_world_check(world, error));
    pthread_mutex_lock(&world->mpi_lock);
    return PS_OK;
}

static ps_status end_call(ps_world *world, int code, ps_error *error)
{
    if (ps_mpi_status(&world->mpi, code, error) != PS_OK)
        ps_world_fail(world, error);
    pthread_mutex_unlock(&world->mpi_lock);
    return code ? ps_world_check(world, error) : PS_OK;
}

static ps_status finish(ps_world *world, ps_mpi_handle *request, const patience *how,
                        ps_error *error)
{
    const ps_mpi *mpi = &world->mpi;
    for (const double start = ps_system_seconds();; rest(world, how, ps_system_seconds() - start)) {
        int is_done = 0;
        PS_TRY(begin_call(world, 0, error));
        PS_TRY(end_call(world, mpi->test(request, &is_done, mpi->no_status), error));
        if (is_done)
            return PS_OK;
    }
}

/* ---- Moving bytes ---- */

static ps_status all_gather(ps_collectives *collectives, const void *own, size_t bytes, void *all,
                            ps_error *error)
{
    ps_world *world = (ps_world *)collectives;
    const ps_mpi *mpi = &world->mpi;
    ps_mpi_handle request = 0;
    PS_TRY(begin_call(world, bytes, error));
    const int code = mpi->iallgather(own, (int)bytes, mpi->byte, all, (int)bytes, mpi->byte,
                                     mpi->world, &request);
    PS_TRY(end_call(world, code, error));
    return finish(world, &request, &BUSY, error);
}

static ps_status check(ps_collectives *collectives, ps_error *error)
{
    return ps_world_check((ps_world *)collectives, error);
}

/* Straight to each, since a broadcast would pass through followers that are asleep. */
ps_status ps_world_send(ps_world *world, const void *bytes, size_t size, ps_error *error)
{
    const ps_mpi *mpi = &world->mpi;
    ps_mpi_handle requests[PS_MAX_RANKS] = {0};
    int code = 0;
    PS_TRY(begin_call(world, size, error));
    for (int32_t rank = 1; rank < world->job.n_ranks && !code; rank++)
        code = mpi->isend(bytes, (int)size, mpi->byte, rank, PS_TAG_MESSAGE, mpi->world,
                          &requests[rank]);
    PS_TRY(end_call(world, code, error));
    for (int32_t rank = 1; rank < world->job.n_ranks; rank++)
        PS_TRY(finish(world, &requests[rank], &BUSY, error));
    return PS_OK;
}

ps_status ps_world_receive(ps_world *world, void *bytes, size_t capacity, bool may_idle,
                           ps_error *error)
{
    const ps_mpi *mpi = &world->mpi;
    ps_mpi_handle request = 0;
    PS_TRY(begin_call(world, capacity, error));
    const int code =
        mpi->irecv(bytes, (int)capacity, mpi->byte, 0, PS_TAG_MESSAGE, mpi->world, &request);
    PS_TRY(end_call(world, code, error));
    return finish(world, &request, may_idle ? &IDLE : &BUSY, error);
}

/* ---- Joining ---- */

/* Every build must begin with this one exchange, so that any two can tell that they differ. */
static ps_status compare_builds(ps_world *world, ps_error *error)
{
    uint64_t own, all[PS_MAX_RANKS];
    PS_TRY(ps_fingerprint_program(&own, error));
    PS_TRY(all_gather(&world->collectives, &own, sizeof own, all, error));
    for (int32_t rank = 1; rank < world->job.n_ranks; rank++)
        if (all[rank] != all[0])
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "rank %d runs another build of penstock than rank 0; copy one file to "
                           "every machine",
                           rank);
    return PS_OK;
}

static ps_status survey(ps_world *world, ps_error *error)
{
    struct seat {
        char machine[256];
        uint64_t affinity;
    } own = {.affinity = ps_system_affinity_key()}, all[PS_MAX_RANKS];
    gethostname(own.machine, sizeof own.machine - 1);
    PS_TRY(all_gather(&world->collectives, &own, sizeof own, all, error));
    ps_world_layout *layout = &world->layout;
    for (int32_t rank = 0; rank < layout->n_ranks; rank++) {
        while (strcmp(all[layout->machines[rank]].machine, all[rank].machine) != 0)
            layout->machines[rank]++;
        layout->n_machines += layout->machines[rank] == rank;
        const bool is_here = !strcmp(all[rank].machine, own.machine);
        layout->local_rank += is_here && rank < layout->rank;
        layout->n_sharing_cores += is_here && all[rank].affinity == own.affinity;
    }
    world->is_crowded = layout->n_sharing_cores > ps_system_cores();
    return PS_OK;
}

ps_status ps_world_join(const ps_settings *settings, const ps_lines *lines, ps_world **joined,
                        ps_error *error)
{
    ps_world *world = *joined = &the_world;
    const ps_mpi_job job = world->job = ps_mpi_find_job(settings);
    if (job.n_ranks != settings->n_ranks || job.rank >= job.n_ranks)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--tp is %d, but mpirun started %d ranks",
                       (int)settings->n_ranks, job.n_ranks);
    PS_TRY(ps_mpi_load(settings, job, &world->mpi, error));
    if (!ps_system_open_wakeup(&world->wakeup))
        return PS_FAIL(error, PS_ERROR_MEMORY, "too many files are open");
    world->collectives = (ps_collectives){job.rank, job.n_ranks, all_gather, check};
    world->layout = (ps_world_layout){world->mpi.name, job.rank, .n_ranks = job.n_ranks};
    world->lines = *lines;
    world->silence_limit = settings->rank_seconds.value;
    if (ps_watch_start(world, error) == PS_OK && compare_builds(world, error) == PS_OK &&
        survey(world, error) == PS_OK)
        return PS_OK;
    ps_world_fail(world, error);
    return error->code;
}

bool ps_world_leave(ps_world *world)
{
    return ps_watch_stop(world);
}

const ps_world_layout *ps_world_describe(const ps_world *world)
{
    return &world->layout;
}

ps_collectives *ps_world_collectives(ps_world *world)
{
    return &world->collectives;
}
