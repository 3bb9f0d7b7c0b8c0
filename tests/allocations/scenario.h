/* Something that a user does, during which allocations fail. sweep.c says how one is described. */
#ifndef SCENARIO_H
#define SCENARIO_H

#include "allocator.h"
#include "base/json.h"

/* What the user got, as text. Writing it allocates nothing. */
typedef struct {
    size_t size;
    char text[128 << 10];
} answer;

void answer_printf(answer *out, const char *format, ...) PS_PRINTF(2);
void answer_error(answer *out, const ps_error *error);

typedef struct {
    json_object *settings;
    const char *http;       /* a whole request for the server, or NULL for the C API */
    const char *profile;    /* in place of either: a folder with run.json and trace.csv */
    ps_engine *engine;      /* loaded beforehand, or NULL if it is loading that is to fail */
    allocator_judge *judge; /* to set while allocations are to fail */
    answer *first, *second; /* the second is of the same request, after the failures have ended */
} scenario;

/* The caller destroys the settings, whatever the result. */
ps_status scenario_create_settings(const scenario *self, ps_settings **settings, ps_error *error);
ps_status scenario_load(const scenario *self, ps_engine **engine, ps_error *error);

/* These destroy the engine. */
void scenario_use_c_api(scenario *self);
void scenario_use_server(scenario *self);

void scenario_store_profile(scenario *self);

#endif
