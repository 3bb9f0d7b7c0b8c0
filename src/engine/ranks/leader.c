/* The leader's back end. It has no calls for the profiler and the tuner, and no offload. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/ranks/meeting.h"
#include "engine/ranks/member.h"
#include "engine/ranks/ranks.h"

typedef struct {
    ps_backend base;
    ps_backend_ops ops;
    ps_member member;
    size_t rank_bytes;
} leader;

static ps_backend *device_of(const ps_backend *backend)
{
    return ((const leader *)backend)->member.device;
}

/* What a device says of itself may change when it loads. */
static void describe(leader *self)
{
    const ps_world_layout *layout = ps_world_describe(self->member.world);
    self->base = *self->member.device;
    self->base.ops = &self->ops;
    snprintf(self->base.description, sizeof self->base.description, "%d ranks of %.280s",
             layout->n_ranks, self->member.device->description);
}

static ps_status command(ps_backend *backend, ps_order order, void *result, ps_error *error)
{
    leader *self = (leader *)backend;
    PS_TRY(ps_member_tell(&self->member, &order, error));
    PS_TRY(ps_member_carry_out(&self->member, &order, result, error));
    backend->n_copy_hits = self->member.device->n_copy_hits;
    backend->n_copy_misses = self->member.device->n_copy_misses;
    return PS_OK;
}

/* All ranks close their devices at once, since NCCL ends a communicator only when all do. */
static void destroy(ps_backend *backend)
{
    leader *self = (leader *)backend;
    ps_member_tell(&self->member, &(ps_order){.kind = PS_ORDER_CLOSE}, &(ps_error){0});
    ps_backend_destroy(self->member.device);
    ps_orders_destroy(self->member.orders);
    free(self);
}

static size_t free_bytes(const ps_backend *backend)
{
    return device_of(backend)->ops->free_bytes(device_of(backend));
}

static ps_footprint footprint(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits)
{
    return device_of(backend)->ops->footprint(device_of(backend), plan, limits);
}

static ps_status load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error)
{
    leader *self = (leader *)backend;
    self->member.shard = plan;
    PS_TRY(command(backend, (ps_order){PS_ORDER_LOAD, .limits = *limits}, NULL, error));
    describe(self);
    return PS_OK;
}

static ps_status submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    return command(backend, (ps_order){PS_ORDER_SUBMIT, .step = *step}, NULL, error);
}

static ps_status draw(ps_backend *backend, const ps_token_set *const *masks, ps_error *error)
{
    return command(backend, (ps_order){PS_ORDER_DRAW, .masks = masks}, NULL, error);
}

static ps_status collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    return command(backend, (ps_order){.kind = PS_ORDER_COLLECT}, sampled, error);
}

static ps_status read_pooled(ps_backend *backend, float *rows, ps_error *error)
{
    return command(backend, (ps_order){.kind = PS_ORDER_READ_POOLED}, rows, error);
}

static ps_status fill_cache(ps_backend *backend, ps_error *error)
{
    return command(backend, (ps_order){.kind = PS_ORDER_FILL_CACHE}, NULL, error);
}

static ps_status measure_bandwidth(ps_backend *backend, double *bytes_per_second, ps_error *error)
{
    const size_t room =
        PS_MIN(ps_backend_bandwidth_room(backend), ((leader *)backend)->rank_bytes / 2);
    return command(backend,
                   (ps_order){PS_ORDER_MEASURE_BANDWIDTH, .bandwidth_test_bytes = PS_MAX(room, 1)},
                   bytes_per_second, error);
}

static ps_status read_expert_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    return device_of(backend)->ops->read_expert_counts(device_of(backend), counts, error);
}

ps_status ps_ranks_lead(ps_engine *engine, const ps_settings *settings, ps_error *error)
{
    ps_member member = {settings->world, .device = engine->backend};
    const ps_order opening = {PS_ORDER_OPEN, .drafter = engine->speculation.drafter};
    PS_TRY(ps_member_tell(&member, &opening, error));
    PS_TRY(ps_ranks_meet(settings, engine, &engine->rank_bytes, error));
    leader *self = malloc(sizeof *self);
    if (!self)
        return PS_FAIL_MEMORY(error);
    *self = (leader){.ops = {.destroy = destroy,
                             .free_bytes = free_bytes,
                             .footprint = footprint,
                             .load = load,
                             .submit = submit,
                             .draw = draw,
                             .collect = collect,
                             .read_pooled = read_pooled,
                             .measure_bandwidth = measure_bandwidth,
                             .read_expert_counts = read_expert_counts,
                             .fill_cache = member.device->ops->fill_cache ? fill_cache : NULL},
                     .member = member,
                     .rank_bytes = engine->rank_bytes};
    describe(self);
    engine->backend = &self->base;
    return PS_OK;
}

void ps_ranks_log(const ps_engine *engine, const ps_settings *settings)
{
    const ps_world_layout *layout = ps_world_describe(settings->world);
    ps_log(settings, "device: %s, on %d machine%s with %s", engine->backend->description,
           layout->n_machines, layout->n_machines == 1 ? "" : "s", layout->library);
}

/* A failure lasts, and so shows at the next step. */
double ps_ranks_neighbours_seconds(ps_backend *backend)
{
    double seconds = 0;
    if (backend->ops->destroy == destroy)
        command(backend, (ps_order){.kind = PS_ORDER_GIVE_TIME}, &seconds, &(ps_error){0});
    return seconds;
}

void ps_ranks_dismiss(ps_world *world)
{
    ps_member_tell(&(ps_member){.world = world}, &(ps_order){.kind = PS_ORDER_LEAVE},
                   &(ps_error){0});
}
