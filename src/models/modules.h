/* The files that sentence-transformers saves beside a checkpoint. Errors are sticky. */
#ifndef PS_MODELS_MODULES_H
#define PS_MODELS_MODULES_H

#include "models/readout.h"
#include "plan/plan.h"

/* A folder's. What it lacks is NULL. */
typedef struct {
    const char *folder;
    json_object *list;    /* modules.json */
    json_object *general; /* config_sentence_transformers.json */
    ps_error *error;
} ps_modules;

/* `folder` may be NULL. */
ps_modules ps_modules_open(const char *folder, ps_error *error);
void ps_modules_close(ps_modules *modules);

bool ps_modules_have_pooling(const ps_modules *modules);
/* The mode of that module. */
ps_pooling ps_modules_pooling(const ps_modules *modules);
bool ps_modules_are_cross_encoder(const ps_modules *modules);
/* Adds the modules that follow the pooling. */
void ps_modules_add_layers(const ps_modules *modules, ps_readout *readout);
/* Adds the function that makes a score of a reranker's logit. `config` is the model's. */
void ps_modules_add_scoring(const ps_modules *modules, const ps_config *config,
                            ps_readout *readout);
/* Once it has its layers: gives it its prompts, its case and the size of its result. Returns the
 * most tokens that an input is meant to have. */
int32_t ps_modules_read_usage(const ps_modules *modules, ps_readout *readout);

#endif
