#include "cli/ranks.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/setting.h"
#include "cli/cli.h"
#include "cli/launch.h"
#include "engine/ranks/mpi.h"
#include "engine/ranks/ranks.h"

static ps_status join(ps_settings *settings, const ps_lines *lines, ps_error *error)
{
    PS_TRY(ps_world_join(settings, lines, &settings->world, error));
    const ps_world_layout *layout = ps_world_describe(settings->world);
    const int32_t n_cores = ps_system_cores();
    settings->local_rank = layout->local_rank;
    if (layout->rank == 0 && !lines->count && !settings->threads && n_cores == 1 &&
        sysconf(_SC_NPROCESSORS_ONLN) > 1)
        ps_log(settings, "rank 0 may use only one core; if mpirun bound it, add --bind-to none");
    if (!settings->threads)
        settings->threads = PS_MAX(n_cores / layout->n_sharing_cores, 1);
    return PS_OK;
}

/* ---- Followers ---- */

/* A request to end is the leader's, which may have requests to finish first. */
static void ignore_signals(void)
{
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
}

/* The main thread may be in the middle of a long load, or wait for a GPU. */
static void end_with_leader(void *user, const ps_error *error)
{
    const ps_world_layout *layout = user;
    fprintf(stderr, "penstock: rank %d ends: %s\n", layout->rank, error->message);
    _exit(EXIT_FAILURE);
}

/* mpirun kills every rank when one fails, so a follower that fails waits: the leader has yet to say
 * why, and to tell its clients. */
static ps_status follow(ps_settings *settings, const ps_lines *lines, ps_error *error)
{
    enum { LEADERS_TURN_SECONDS = 3 };
    settings->log = NULL;
    settings->progress = NULL;
    if (join(settings, lines, error) != PS_OK) {
        sleep(lines->count ? 0 : LEADERS_TURN_SECONDS); /* it may have the same to say */
        return ps_error_prefix(error, "rank %d", ps_mpi_find_job(settings).rank);
    }
    ignore_signals();
    ps_world_set_alarm(settings->world, end_with_leader,
                       (void *)ps_world_describe(settings->world));
    if (ps_ranks_follow(settings, error) != PS_OK)
        for (;;)
            pause();
    ps_world_leave(settings->world);
    return PS_OK;
}

ps_status ps_cli_serve_as_rank(const char *socket_path, ps_settings *settings, ps_error *error)
{
    ps_lines lines;
    ignore_signals();
    PS_TRY(ps_launch_report(socket_path, settings, &lines, error));
    return lines.count ? follow(settings, &lines, error) : PS_OK;
}

/* ---- The leader ---- */

static ps_status lead(const ps_command *command, ps_settings *settings, bool must_launch,
                      ps_error *error)
{
    ps_launch launch = {0};
    if ((must_launch && ps_launch_start(settings, &launch, error) != PS_OK) ||
        join(settings, &launch.lines, error) != PS_OK) {
        if (error->code == PS_ERROR_NETWORK)
            ps_launch_explain(&launch, error);
        ps_launch_end(&launch, false);
        return error->code;
    }
    ps_status status = command->run(settings, error);
    if (status == PS_OK)
        status = ps_cli_flush(error); /* the result needn't wait for MPI to end */
    ps_ranks_dismiss(settings->world);
    ps_launch_end(&launch, ps_world_leave(settings->world));
    return status;
}

ps_status ps_cli_run_on_ranks(const ps_command *command, ps_settings *settings, ps_error *error)
{
    if (settings->n_ranks == 1 || command->starts_no_rank ||
        !ps_setting_is_flag_of(ps_setting_find("tp"), command->name) ||
        settings->bench_sides.second)
        return command->run(settings, error);
    /* A job of one, as from srun, only gives the process a machine. */
    const ps_mpi_job job = ps_mpi_find_job(settings);
    return job.rank > 0 ? follow(settings, &(ps_lines){0}, error)
                        : lead(command, settings, job.n_ranks <= 1, error);
}
