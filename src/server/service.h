/* The loaded model, as every part of the server sees it. */
#ifndef PS_SERVER_SERVICE_H
#define PS_SERVER_SERVICE_H

#include "engine/engine.h"
#include "text/dialect.h"
#include "text/grammar.h"

/* Any thread may read it. Only the runner submits to the engine or steps it; the others use what
 * doesn't change after loading: its tokenizer, template, defaults, plan and limits. */
typedef struct {
    const ps_settings *settings;
    ps_engine *engine;
    ps_dialect *dialect; /* NULL without a usable chat template */
    ps_error why_no_dialect;
    ps_grammars *grammars; /* NULL without a tokenizer, or if the model pools */
    const char *model_name;
    int64_t created; /* Unix seconds */
} ps_service;

/* Takes the loaded engine, whatever the result. */
ps_status ps_service_create(const ps_settings *settings, ps_engine *engine, ps_service **service,
                            ps_error *error);
void ps_service_destroy(ps_service *service);

/* A new object with the settings' chat_template_kwargs, since threads can't share json-c's. */
ps_status ps_service_template_variables(const ps_settings *settings, json_object **variables,
                                        ps_error *error);

#endif
