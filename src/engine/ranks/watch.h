/* The inside of a world, and the thread that starts MPI, watches the other ranks and ends MPI. */
#ifndef PS_ENGINE_RANKS_WATCH_H
#define PS_ENGINE_RANKS_WATCH_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/system.h"
#include "engine/ranks/mpi.h"
#include "engine/ranks/world.h"

enum { PS_TAG_NOTE, PS_TAG_MESSAGE };

typedef enum {
    PS_WORLD_STARTING,
    PS_WORLD_RUNNING,
    PS_WORLD_LEAVING, /* until each peer has said so too */
    PS_WORLD_FINALIZING,
    PS_WORLD_LEFT,
} ps_world_stage;

struct ps_world {
    ps_collectives collectives;
    ps_world_layout layout;
    ps_mpi_job job;
    ps_lines lines;
    double silence_limit; /* in seconds; 0: none */
    bool is_crowded;      /* its cores are fewer than the ranks that share them */
    _Atomic ps_world_stage stage;
    ps_wakeup wakeup; /* of the watching thread */

    pthread_mutex_t mpi_lock;
    ps_mpi mpi;

    atomic_bool has_failed;
    pthread_mutex_t failure_lock; /* over the rest */
    ps_error failure;
    ps_error loss; /* what the alarm is about, once its code is not PS_OK */
    ps_alarm_fn *alarm;
    void *alarm_user;
};

/* Returns when MPI runs. */
ps_status ps_watch_start(ps_world *world, ps_error *error);
/* True if all ranks left in good order. */
bool ps_watch_stop(ps_world *world);

#endif
