#include "engine/ranks/member.h"

/* An order's first message is so short that MPI delivers it unasked, to a follower that may be
 * asleep. The rest comes in a second. */
enum { FIRST_BYTES = 2048 };

ps_status ps_member_tell(ps_member *leader, const ps_order *order, ps_error *error)
{
    if (!leader->orders)
        return ps_world_send(leader->world, &(ps_order_head){sizeof(ps_order_head), *order},
                             sizeof(ps_order_head), error);
    ps_orders_write(leader->orders, order);
    const ps_order_head *head = ps_orders_bytes(leader->orders);
    PS_TRY(ps_world_send(leader->world, head, PS_MIN(head->size, FIRST_BYTES), error));
    if (head->size <= FIRST_BYTES)
        return PS_OK;
    return ps_world_send(leader->world, (const char *)head + FIRST_BYTES, head->size - FIRST_BYTES,
                         error);
}

ps_status ps_member_hear(ps_member *follower, ps_order *order, ps_error *error)
{
    if (!follower->orders) {
        static ps_order_head head; /* MPI may hold it for good */
        PS_TRY(ps_world_receive(follower->world, &head, sizeof head, true, error));
        *order = head.order;
        return PS_OK;
    }
    ps_order_head *head = ps_orders_bytes(follower->orders);
    PS_TRY(ps_world_receive(follower->world, head, FIRST_BYTES, true, error));
    if (head->size > FIRST_BYTES)
        PS_TRY(ps_world_receive(follower->world, (char *)head + FIRST_BYTES,
                                head->size - FIRST_BYTES, false, error));
    *order = ps_orders_read(follower->orders);
    return PS_OK;
}

static ps_status add_up(ps_world *world, double own, bool only_neighbours, double *sum,
                        ps_error *error)
{
    static double given, all[PS_MAX_RANKS]; /* MPI may hold them for good */
    const ps_world_layout *layout = ps_world_describe(world);
    ps_collectives *collectives = ps_world_collectives(world);
    given = own;
    PS_TRY(collectives->all_gather(collectives, &given, sizeof given, all, error));
    *sum = 0;
    for (int32_t rank = 0; rank < layout->n_ranks; rank++)
        if (!only_neighbours ||
            (rank != layout->rank && layout->machines[rank] == layout->machines[layout->rank]))
            *sum += all[rank];
    return PS_OK;
}

static ps_status wait_for_all(ps_world *world, ps_error *error)
{
    return add_up(world, 0, false, &(double){0}, error);
}

/* All at once, since ranks of one machine may share its memory. */
static ps_status measure_bandwidth(ps_member *member, size_t test_bytes, double *sum,
                                   ps_error *error)
{
    double own;
    member->device->bandwidth_test_bytes = test_bytes;
    PS_TRY(wait_for_all(member->world, error));
    PS_TRY(member->device->ops->measure_bandwidth(member->device, &own, error));
    return add_up(member->world, own, false, sum, error);
}

static ps_status load(ps_member *member, const ps_limits *limits, ps_error *error)
{
    member->orders = ps_orders_create(limits, member->shard->vocab_size);
    if (!member->orders)
        return PS_FAIL_MEMORY(error);
    PS_TRY(member->device->ops->load(member->device, member->shard, limits, error));
    return wait_for_all(member->world, error);
}

static ps_status carry_out(ps_member *member, const ps_order *order, void *result, ps_error *error)
{
    ps_backend *device = member->device;
    switch (order->kind) {
    case PS_ORDER_MEASURE_BANDWIDTH:
        return measure_bandwidth(member, order->bandwidth_test_bytes, result, error);
    case PS_ORDER_LOAD:
        return load(member, &order->limits, error);
    case PS_ORDER_SUBMIT:
        return device->ops->submit(device, &order->step, error);
    case PS_ORDER_DRAW:
        return device->ops->draw(device, order->masks, error);
    case PS_ORDER_COLLECT:
        return device->ops->collect(device, result, error);
    case PS_ORDER_READ_POOLED:
        return device->ops->read_pooled(device, result, error);
    case PS_ORDER_FILL_CACHE:
        return device->ops->fill_cache(device, error);
    case PS_ORDER_GIVE_TIME:
        return add_up(member->world, ps_system_own_seconds(), true, result, error);
    default:
        return PS_FAIL(error, PS_ERROR_NETWORK, "order %d came out of turn", order->kind);
    }
}

/* A device that lost a peer may know less about it than the world does. */
ps_status ps_member_carry_out(ps_member *member, const ps_order *order, void *result,
                              ps_error *error)
{
    if (carry_out(member, order, result, error) == PS_OK)
        return PS_OK;
    ps_world_fail(member->world, error);
    return ps_world_check(member->world, error);
}
