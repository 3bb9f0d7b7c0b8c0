#include "engine/ranks/mpi.h"

#include <stdlib.h>

#include "base/setting.h"
#include "base/system.h"

/* From MPICH's mpi.h. Open MPI's handles are the addresses of symbols. */
enum { MPICH_WORLD = 0x44000000, MPICH_BYTE = 0x4c00010d, MPICH_ERRORS_RETURN = 0x54000001 };
/* The same in both. */
enum { THREAD_SERIALIZED = 2, MAX_ERROR_BYTES = 1024 };

static int32_t number_in(const ps_settings *settings, const char *variable)
{
    const char *value;
    ps_error ignored;
    if (ps_settings_variable(settings, variable, &value, &ignored) != PS_OK || !value)
        return 0;
    const long number = strtol(value, NULL, 10);
    return number > 0 && number <= INT32_MAX ? (int32_t)number : 0;
}

ps_mpi_job ps_mpi_find_job(const ps_settings *settings)
{
    const int32_t n_ranks = number_in(settings, "OMPI_COMM_WORLD_SIZE");
    if (n_ranks)
        return (ps_mpi_job){number_in(settings, "OMPI_COMM_WORLD_RANK"), n_ranks, false};
    return (ps_mpi_job){number_in(settings, "PMI_RANK"), number_in(settings, "PMI_SIZE"), true};
}

static bool load_file(const char *file, ps_mpi *mpi)
{
    const ps_symbol calls[] = {
        {"MPI_Init_thread", (void *)&mpi->init_thread},
        {"MPI_Finalize", (void *)&mpi->finalize},
        {"MPI_Comm_size", (void *)&mpi->comm_size},
        {"MPI_Comm_rank", (void *)&mpi->comm_rank},
        {"MPI_Comm_set_errhandler", (void *)&mpi->comm_set_errhandler},
        {"MPI_Error_string", (void *)&mpi->error_string},
        {"MPI_Isend", (void *)&mpi->isend},
        {"MPI_Irecv", (void *)&mpi->irecv},
        {"MPI_Iallgather", (void *)&mpi->iallgather},
        {"MPI_Test", (void *)&mpi->test},
    };
    const ps_symbol handles[] = {{"ompi_mpi_comm_world", &mpi->world},
                                 {"ompi_mpi_byte", &mpi->byte},
                                 {"ompi_mpi_errors_return", &mpi->errors_return}};
    *mpi = (ps_mpi){.name = "Open MPI"};
    if (!ps_system_load_library(file, calls, PS_COUNT(calls)))
        return false;
    if (ps_system_load_library(file, handles, PS_COUNT(handles)))
        return true;
    mpi->name = "MPICH";
    mpi->world = MPICH_WORLD;
    mpi->byte = MPICH_BYTE;
    mpi->errors_return = MPICH_ERRORS_RETURN;
    mpi->no_status = (void *)1;
    return true;
}

ps_status ps_mpi_load(const ps_settings *settings, ps_mpi_job job, ps_mpi *mpi, ps_error *error)
{
    static const char *const of_open_mpi[] = {"libmpi.so.40", "libmpi.40.dylib", NULL};
    static const char *const of_mpich[] = {"libmpich.so.12", "libmpi.so.12", "libmpi.12.dylib",
                                           NULL};
    const char *const given[] = {settings->mpi_library, NULL};
    const char *const *files = *given ? given : job.is_mpich ? of_mpich : of_open_mpi;
    for (const char *const *file = files; *file; file++) {
        if (!load_file(*file, mpi))
            continue;
        if ((mpi->world == MPICH_WORLD) == job.is_mpich)
            return PS_OK;
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s is the library of %s, but mpirun is not %s's",
                       *file, mpi->name, mpi->name);
    }
    return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                   "--tp needs MPI, and %s can't be loaded: " PS_MPI_ADVICE
                   ", or name its library in PENSTOCK_MPI_LIBRARY",
                   *files);
}

ps_status ps_mpi_start(const ps_mpi *mpi, ps_mpi_job job, ps_error *error)
{
    int provided = 0, rank = 0, n_ranks = 0;
    if (mpi->init_thread(NULL, NULL, THREAD_SERIALIZED, &provided) || provided < THREAD_SERIALIZED)
        return PS_FAIL(error, PS_ERROR_NETWORK, "%s can't start for a program with threads",
                       mpi->name);
    mpi->comm_set_errhandler(mpi->world, mpi->errors_return);
    mpi->comm_size(mpi->world, &n_ranks);
    mpi->comm_rank(mpi->world, &rank);
    if (n_ranks != job.n_ranks || rank != job.rank)
        return PS_FAIL(error, PS_ERROR_NETWORK,
                       "mpirun started %d ranks, but the library of %s finds %d: name the one that "
                       "came with this mpirun in PENSTOCK_MPI_LIBRARY",
                       job.n_ranks, mpi->name, n_ranks);
    return PS_OK;
}

ps_status ps_mpi_status(const ps_mpi *mpi, int code, ps_error *error)
{
    if (!code)
        return PS_OK;
    char text[MAX_ERROR_BYTES] = "";
    mpi->error_string(code, text, &(int){0});
    return PS_FAIL(error, PS_ERROR_NETWORK, "another rank can't be reached; %s says: %.200s",
                   mpi->name, text);
}
