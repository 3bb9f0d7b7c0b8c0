/* One rank's part in an order. The leader tells the order, and then each rank carries it out on its
 * own device through the same function, so that all make the same exchanges. */
#ifndef PS_ENGINE_RANKS_MEMBER_H
#define PS_ENGINE_RANKS_MEMBER_H

#include "backends/backend.h"
#include "engine/ranks/orders.h"
#include "engine/ranks/world.h"

typedef struct {
    ps_world *world;
    ps_backend *device;
    const ps_plan *shard;
    ps_orders *orders; /* NULL until it loads; no order before that has more than a head */
} ps_member;

ps_status ps_member_tell(ps_member *leader, const ps_order *order, ps_error *error);
ps_status ps_member_hear(ps_member *follower, ps_order *order, ps_error *error);
/* Not for opening or leaving. `result` is that of the back end's call. Of a bandwidth it is all
 * ranks' sum, and of a time that of the machine's other ranks. A failure fails the world. */
ps_status ps_member_carry_out(ps_member *member, const ps_order *order, void *result,
                              ps_error *error);

#endif
