/* The processes that share a model: how they reach each other, and how they learn that one is lost.
 * Rank 0 leads, and the others follow.
 *
 * No call waits in MPI itself, where nothing could end the wait. A thread trades signs of life
 * between the leader and each follower, whatever the other threads are doing, so a long step is
 * never taken for a lost rank. The first failure lasts, and ends every wait. */
#ifndef PS_ENGINE_RANKS_WORLD_H
#define PS_ENGINE_RANKS_WORLD_H

#include "backends/collectives.h"
#include "base/settings.h"
#include "plan/shard.h"

/* A process has one, and joins it once. One thread at a time may send, receive or gather. */
typedef struct ps_world ps_world;

/* Sockets between a leader and the ranks that it started, which close when either side ends. The
 * leader has one for each rank, and a follower has one. Ranks of the user's mpirun have none. */
typedef struct {
    int32_t count;
    int sockets[PS_MAX_RANKS];
} ps_lines;

typedef struct {
    const char *library; /* "Open MPI" */
    int32_t rank, n_ranks, n_machines;
    int32_t local_rank;      /* among the ranks of this machine */
    int32_t n_sharing_cores; /* those of them that may use the same processors, this one included */
    int32_t machines[PS_MAX_RANKS]; /* for each rank, the lowest rank of its machine */
} ps_world_layout;

/* Hears, in the watching thread, that another rank has failed or is lost. */
typedef void ps_alarm_fn(void *user, const ps_error *error);

/* Joins the job that the environment describes, and refuses ranks of another build. The lines are
 * borrowed. Whatever the result, ps_world_leave is due. */
ps_status ps_world_join(const ps_settings *settings, const ps_lines *lines, ps_world **world,
                        ps_error *error);
/* All ranks call it. False after a failure, and then only the end of the process frees the others.
 */
bool ps_world_leave(ps_world *world);

const ps_world_layout *ps_world_describe(const ps_world *world);
ps_collectives *ps_world_collectives(ps_world *world);

/* From the leader to every follower. */
ps_status ps_world_send(ps_world *world, const void *bytes, size_t size, ps_error *error);
/* The leader's next message, of at most `capacity` bytes. If it `may_idle`, it sleeps more soundly.
 */
ps_status ps_world_receive(ps_world *world, void *bytes, size_t capacity, bool may_idle,
                           ps_error *error);

/* Any thread may call the rest. This rank can't go on; a follower tells the leader why. */
void ps_world_fail(ps_world *world, const ps_error *error);
/* The first failure, if there was one. */
ps_status ps_world_check(ps_world *world, ps_error *error);
/* NULL is none. It sounds at once if it is late, and may not call into the world. */
void ps_world_set_alarm(ps_world *world, ps_alarm_fn *alarm, void *user);

#endif
