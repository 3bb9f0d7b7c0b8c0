#include <stdlib.h>

#include "engine/ranks/meeting.h"
#include "engine/ranks/member.h"
#include "engine/ranks/ranks.h"

typedef struct {
    ps_member member;
    ps_engine *engine; /* only opened: it has no tokenizer and no scheduler */
    void *results;     /* of a step, which only the leader needs */
} follower;

/* The leader hears of any failure in the meeting, and then dismisses all ranks. */
static void open_engine(follower *self, const ps_settings *settings, ps_speculate drafter)
{
    ps_settings chosen = *settings;
    chosen.speculate = (int)drafter;
    chosen.draft_min = 0;
    chosen.draft_max = PS_MAX_DRAFTS;
    chosen.bench_acceptance.is_set = false;
    if (drafter != PS_SPECULATE_DRAFT)
        chosen.draft_model = NULL;
    ps_error error;
    if (ps_engine_open_to_follow(&chosen, &self->engine, &error) == PS_OK) {
        self->member.device = self->engine->backend;
        self->member.shard = self->engine->shard;
    }
    ps_ranks_meet(settings, self->engine, &(size_t){0}, &error);
}

static ps_status allocate_results(follower *self, const ps_limits *limits, ps_error *error)
{
    const ps_plan *shard = self->member.shard;
    const ps_op *pool = ps_plan_pool(shard);
    self->results =
        calloc(limits->max_outputs,
               pool ? shard->buffers[pool->input].width * sizeof(float) : sizeof(ps_sampled));
    return self->results ? PS_OK : PS_FAIL_MEMORY(error);
}

static ps_status obey(follower *self, const ps_settings *settings, ps_error *error)
{
    for (;;) {
        ps_order order;
        PS_TRY(ps_member_hear(&self->member, &order, error));
        if (order.kind == PS_ORDER_LEAVE)
            return PS_OK;
        if (order.kind == PS_ORDER_OPEN) {
            open_engine(self, settings, order.drafter);
            continue;
        }
        if (order.kind == PS_ORDER_CLOSE) {
            ps_engine_destroy(self->engine);
            self->engine = NULL;
            continue;
        }
        if (order.kind == PS_ORDER_LOAD)
            PS_TRY(allocate_results(self, &order.limits, error));
        double sum;
        const bool collects = order.kind == PS_ORDER_COLLECT || order.kind == PS_ORDER_READ_POOLED;
        PS_TRY(ps_member_carry_out(&self->member, &order, collects ? self->results : &sum, error));
    }
}

ps_status ps_ranks_follow(const ps_settings *settings, ps_error *error)
{
    static follower self;
    self = (follower){.member.world = settings->world};
    if (obey(&self, settings, error) != PS_OK) {
        ps_world_fail(settings->world, error);
        return error->code;
    }
    ps_engine_destroy(self.engine);
    ps_orders_destroy(self.member.orders);
    free(self.results);
    return PS_OK;
}
