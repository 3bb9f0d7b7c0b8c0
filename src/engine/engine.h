/* The engine behind penstock.h, for the parts of Penstock that need more than the public API. */
#ifndef PS_ENGINE_ENGINE_H
#define PS_ENGINE_ENGINE_H

#include "backends/backend.h"
#include "engine/estimate.h"
#include "engine/pooled.h"
#include "engine/routing.h"
#include "engine/scheduler.h"
#include "models/model.h"
#include "text/chat.h"

/* One thread at a time may use it. Code outside src/engine only reads it. */
struct ps_engine {
    /* Set by ps_engine_open */
    ps_model *model;
    ps_model *draft_model; /* or NULL; the plan borrows its tensors */
    const ps_plan *plan;
    ps_speculation speculation;
    ps_tokenizer *tokenizer; /* NULL for random weights with none beside their config */
    ps_chat_template *chat;  /* NULL when the model has none, or it is broken */
    ps_error chat_error;     /* why it is broken, kept until somebody wants to chat */
    ps_defaults defaults;
    ps_token_sets token_sets;
    ps_backend *backend;
    ps_routing routing; /* read as each request is submitted; the tuner alone changes it */

    /* Set by ps_engine_open too, for several ranks (engine/ranks/ranks.h) */
    ps_plan *shard;    /* this rank's part of `plan`; else NULL */
    size_t rank_bytes; /* the least memory that any rank has */
    ps_collectives inspected_ranks;

    /* Set by ps_engine_place. The last two are NULL unless a GPU leaves some ops to the CPU. */
    const ps_plan *device_plan; /* what `backend` runs itself */
    ps_split *split;
    ps_backend *host;

    /* Set by ps_engine_load */
    ps_limits limits;
    ps_scheduler *scheduler;

    /* The last step's results */
    ps_sampled *sampled;  /* [limits.max_outputs] */
    ps_advance *advances; /* [limits.max_outputs] */
    ps_event *events;     /* [limits.max_outputs] */
    ps_buffer text;       /* the events', end to end */
    ps_pooled pooled;     /* of a plan that pools */

    /* The engine's driver may set it. It is called when a step is planned and has yet to run, and
     * may only read the engine. */
    void (*on_planned)(void *user);
    void *on_planned_user;

    ps_request_id last_id;
    ps_error failure; /* of a step; it lasts */
};

/* ps_engine_create is this and then ps_engine_load. Between them the plan and the device are known,
 * and the device is still empty. `backend` is NULL to open the one that the settings ask for; any
 * other becomes the engine's, whatever the result. */
ps_status ps_engine_open(const ps_settings *settings, ps_backend *backend, ps_engine **engine,
                         ps_error *error);
/* Opens an engine for a model without files, which becomes the engine's whatever the result. */
ps_status ps_engine_open_model(const ps_settings *settings, ps_model *model, ps_engine **engine,
                               ps_error *error);
/* Opens one that will never be loaded, for its plan and its device. */
ps_status ps_engine_open_to_inspect(const ps_settings *settings, ps_engine **engine,
                                    ps_error *error);
/* Opens a follower's, for its shard and its device. */
ps_status ps_engine_open_to_follow(const ps_settings *settings, ps_engine **engine,
                                   ps_error *error);
/* Settles which device runs each op, unless that is done. Loading begins with it. */
ps_status ps_engine_place(ps_engine *engine, const ps_settings *settings, ps_error *error);
ps_status ps_engine_load(ps_engine *engine, const ps_settings *settings, ps_error *error);
/* With the memory that is free now. */
ps_housing ps_engine_housing(const ps_engine *engine, const ps_settings *settings);

#endif
