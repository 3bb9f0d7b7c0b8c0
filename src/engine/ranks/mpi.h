/* The few calls of MPI that ranks need, from a library that is loaded at run time. Open MPI and
 * MPICH differ in their handles and constants, so neither's header is used. */
#ifndef PS_ENGINE_RANKS_MPI_H
#define PS_ENGINE_RANKS_MPI_H

#include "base/settings.h"

#define PS_MPI_ADVICE "install Open MPI (on Debian and Ubuntu, openmpi-bin) or MPICH"

/* What mpirun says in the environment of a process that it starts. All zero without mpirun. */
typedef struct {
    int32_t rank, n_ranks;
    bool is_mpich; /* or one of the libraries that share its binary interface */
} ps_mpi_job;

ps_mpi_job ps_mpi_find_job(const ps_settings *settings);

/* A pointer in Open MPI, and an int in MPICH. On every 64-bit, little-endian system that Penstock
 * runs on, an int is passed and stored as the low half of this. */
typedef intptr_t ps_mpi_handle;

/* Each call returns 0 for success. One thread at a time may make them. */
typedef struct {
    const char *name;
    ps_mpi_handle world, byte, errors_return;
    void *no_status;
    int (*init_thread)(int *argc, char ***argv, int wanted, int *provided);
    int (*finalize)(void);
    int (*comm_size)(ps_mpi_handle comm, int *size);
    int (*comm_rank)(ps_mpi_handle comm, int *rank);
    int (*comm_set_errhandler)(ps_mpi_handle comm, ps_mpi_handle handler);
    int (*error_string)(int code, char *text, int *size);
    int (*isend)(const void *bytes, int count, ps_mpi_handle type, int to, int tag,
                 ps_mpi_handle comm, ps_mpi_handle *request);
    int (*irecv)(void *bytes, int count, ps_mpi_handle type, int from, int tag, ps_mpi_handle comm,
                 ps_mpi_handle *request);
    int (*iallgather)(const void *own, int own_count, ps_mpi_handle own_type, void *all, int count,
                      ps_mpi_handle type, ps_mpi_handle comm, ps_mpi_handle *request);
    int (*test)(ps_mpi_handle *request, int *is_done, void *status);
} ps_mpi;

/* Loads the library that goes with the job's mpirun. */
ps_status ps_mpi_load(const ps_settings *settings, ps_mpi_job job, ps_mpi *mpi, ps_error *error);
/* Returns once all ranks have called it. The same thread must call `finalize`. */
ps_status ps_mpi_start(const ps_mpi *mpi, ps_mpi_job job, ps_error *error);
/* Turns a call's result into a status. */
ps_status ps_mpi_status(const ps_mpi *mpi, int code, ps_error *error);

#endif
