#include "cli/launch.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/setting.h"
#include "base/system.h"
#include "cli/handover.h"
#include "engine/ranks/mpi.h"

static const double START_SECONDS = 120, END_SECONDS = 5;
enum { POLL_MS = 2 };

/* ---- mpirun ---- */

/* Variables by which mpirun or a rank would take itself for a part of a job around this process. */
static const char *const OUTER_JOB[] = {"PMI_",           "PMIX_",          "OMPI_COMM_",
                                        "OMPI_UNIVERSE_", "OMPI_MCA_orte_", "OMPI_MCA_ess",
                                        "OMPI_MCA_pmix",  "SLURM_",         "PBS_",
                                        "LSB_",           "PE_HOSTFILE=",   "HYDRA_HOST_FILE="};

/* For those that the user hasn't set. Each library ignores the other's. They allow more ranks than
 * cores and a container's root user, and keep all traffic in shared memory or on loopback. */
static const char *const ONE_MACHINE[][2] = {
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_osc", "sm"},
    {"OMPI_MCA_oob_tcp_if_include", "127.0.0.0/8"},
    {"OMPI_MCA_plm_rsh_agent", "false"}, /* it insists on one, though it starts no remote process */
    {"HYDRA_LAUNCHER", "fork"},
    {"UCX_TLS", "self,sm"},
    {"UCX_DEBUG_SIGNO", "0"}, /* else SIGHUP would only make it talkative */
    {"FI_PROVIDER", "shm"},
};

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

/* PMIX_MCA_ starts a user's option. */
static const char *find_outer_variable(void)
{
    for (char *const *entry = ps_settings_environment(); *entry; entry++)
        for (size_t i = 0; i < PS_COUNT(OUTER_JOB); i++)
            if (starts_with(*entry, OUTER_JOB[i]) && !starts_with(*entry, "PMIX_MCA_") &&
                strchr(*entry, '='))
                return *entry;
    return NULL;
}

static bool prepare_environment(void)
{
    for (const char *entry; (entry = find_outer_variable());) {
        char *name = strndup(entry, strcspn(entry, "="));
        const bool is_unset = name && unsetenv(name) == 0;
        free(name);
        if (!is_unset)
            return false;
    }
    for (size_t i = 0; i < PS_COUNT(ONE_MACHINE); i++)
        if (setenv(ONE_MACHINE[i][0], ONE_MACHINE[i][1], false) != 0)
            return false;
    return true;
}

/* Signals are for the leader alone, also where a service manager sends them to every process.
 * Returns an errno value. */
static int spawn_apart(const char *const *arguments, int output, pid_t *pid)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    const int failure = posix_spawnp(pid, arguments[0], &files, &attributes,
                                     (char *const *)arguments, ps_settings_environment());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

static ps_status start_mpirun(const ps_settings *settings, const char *socket_path,
                              ps_launch *launch, ps_error *error)
{
    ps_path program;
    if (!ps_system_program_path(program.text, sizeof program.text))
        return PS_FAIL(error, PS_ERROR_FILE, "--tp can't find the program's own file");
    if (!prepare_environment())
        return PS_FAIL_MEMORY(error);
    launch->output = tmpfile();
    if (!launch->output)
        return PS_FAIL(error, PS_ERROR_FILE, "--tp needs a temporary file: %s", strerror(errno));
    char count[16], host[32];
    snprintf(count, sizeof count, "%d", (int)settings->n_ranks);
    snprintf(host, sizeof host, "localhost:%s", count);
    const char *const arguments[] = {
        settings->mpirun,   "-n",        count, "-host", host, "--bind-to", "none", program.text,
        PS_LAUNCH_ARGUMENT, socket_path, NULL};
    const int failure = spawn_apart(arguments, fileno(launch->output), &launch->mpirun);
    if (!failure)
        return PS_OK;
    launch->mpirun = 0;
    return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                   "--tp needs MPI, and %s can't be started (%s): " PS_MPI_ADVICE
                   ", or name its mpirun in PENSTOCK_MPIRUN",
                   settings->mpirun, strerror(failure));
}

static bool mpirun_has_ended(ps_launch *launch)
{
    if (launch->mpirun && waitpid(launch->mpirun, NULL, WNOHANG) != 0)
        launch->mpirun = 0;
    return !launch->mpirun;
}

void ps_launch_explain(const ps_launch *launch, ps_error *error)
{
    char text[400] = "";
    if (!launch->output || pread(fileno(launch->output), text, sizeof text - 1, 0) <= 0)
        return;
    const ps_error before = *error;
    /* Open MPI frames its messages with lines of dashes. */
    char *words = text + strspn(text, "-\n "), *frame = strstr(words, "\n---");
    int size = (int)(frame ? (size_t)(frame - words) : strlen(words));
    while (size > 0 && isspace((unsigned char)words[size - 1]))
        size--;
    ps_error_set(error, before.code, "%s; mpirun says: %.*s", before.message, size, words);
}

/* ---- The leader's side ---- */

static struct sockaddr_un address_of(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, strnlen(path, sizeof address.sun_path - 1));
    return address;
}

static bool greet(const ps_settings *settings, int line, ps_lines *lines)
{
    int32_t rank = -1;
    if (!ps_handover_receive(line, &rank, sizeof rank) || rank < 0 || rank >= lines->count ||
        lines->sockets[rank] >= 0) {
        close(line);
        return false;
    }
    lines->sockets[rank] = line;
    return rank ? ps_handover_send_settings(line, settings) : ps_handover_receive_place(line);
}

static ps_status greet_all(const ps_settings *settings, int listener, ps_launch *launch,
                           ps_error *error)
{
    const double deadline = ps_system_seconds() + START_SECONDS;
    for (int32_t n_greeted = 0; n_greeted < launch->lines.count;) {
        const bool is_calling = poll(&(struct pollfd){listener, .events = POLLIN}, 1, POLL_MS) > 0;
        if (is_calling ? !greet(settings, accept(listener, NULL, NULL), &launch->lines)
                       : mpirun_has_ended(launch) || ps_system_seconds() > deadline)
            return PS_FAIL(error, PS_ERROR_NETWORK, "%s started only %d of %d ranks",
                           settings->mpirun, n_greeted, launch->lines.count);
        n_greeted += is_calling;
    }
    return PS_OK;
}

static ps_status start_at(const ps_settings *settings, const char *socket_path, ps_launch *launch,
                          ps_error *error)
{
    const struct sockaddr_un address = address_of(socket_path);
    const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    ps_status status = PS_OK;
    if (listener < 0 || fcntl(listener, F_SETFD, FD_CLOEXEC) != 0 ||
        bind(listener, (const struct sockaddr *)&address, sizeof address) != 0 ||
        listen(listener, PS_MAX_RANKS) != 0)
        status = PS_FAIL(error, PS_ERROR_FILE, "--tp: %s: %s", socket_path, strerror(errno));
    if (status == PS_OK)
        status = start_mpirun(settings, socket_path, launch, error);
    if (status == PS_OK)
        status = greet_all(settings, listener, launch, error);
    if (listener >= 0)
        close(listener);
    return status;
}

/* Only this user may enter the socket's folder, which is gone once all have connected. */
ps_status ps_launch_start(const ps_settings *settings, ps_launch *launch, ps_error *error)
{
    enum { LONGEST_TEMPORARY = 72 }; /* that leaves room in a socket's address */
    launch->lines.count = (int32_t)settings->n_ranks;
    memset(launch->lines.sockets, -1, sizeof launch->lines.sockets);
    const char *temporary;
    PS_TRY(ps_settings_variable(settings, "TMPDIR", &temporary, error));
    if (!temporary || strlen(temporary) > LONGEST_TEMPORARY)
        temporary = "/tmp";
    ps_path folder = ps_path_join(temporary, "penstock-XXXXXX");
    if (!mkdtemp(folder.text))
        return PS_FAIL(error, PS_ERROR_FILE, "--tp needs a folder in %s (TMPDIR): %s", temporary,
                       strerror(errno));
    const ps_path socket_path = ps_path_join(folder.text, "ranks");
    const ps_status status = start_at(settings, socket_path.text, launch, error);
    unlink(socket_path.text);
    rmdir(folder.text);
    return status;
}

void ps_launch_end(ps_launch *launch, bool is_orderly)
{
    if (is_orderly && launch->lines.count)
        ps_handover_send(launch->lines.sockets[0], &is_orderly, sizeof is_orderly);
    for (int32_t i = 0; i < launch->lines.count; i++)
        if (launch->lines.sockets[i] >= 0)
            shutdown(launch->lines.sockets[i], SHUT_RDWR); /* another thread may be polling it */
    const double deadline = ps_system_seconds() + END_SECONDS;
    while (is_orderly && !mpirun_has_ended(launch) && ps_system_seconds() < deadline)
        poll(NULL, 0, POLL_MS);
    if (launch->output)
        fclose(launch->output);
}

/* ---- A started process's side ---- */

static bool stand_in(int line, const ps_settings *settings)
{
    bool is_orderly;
    return ps_handover_send_place(line, settings) &&
           ps_handover_receive(line, &is_orderly, sizeof is_orderly);
}

/* A stand-in that fails makes mpirun end all ranks, even one that is stopped. */
ps_status ps_launch_report(const char *socket_path, ps_settings *settings, ps_lines *lines,
                           ps_error *error)
{
    const struct sockaddr_un address = address_of(socket_path);
    const int32_t rank = ps_mpi_find_job(settings).rank;
    const int line = socket(AF_UNIX, SOCK_STREAM, 0);
    *lines = (ps_lines){rank > 0, {line}};
    if (line >= 0 && connect(line, (const struct sockaddr *)&address, sizeof address) == 0 &&
        ps_handover_send(line, &rank, sizeof rank) &&
        (rank ? ps_handover_receive_settings(line, settings) : stand_in(line, settings)))
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_NETWORK, "the leader of these ranks has gone");
}
