/* Opening the models that the settings name. */
#ifndef PS_ENGINE_WANTED_MODEL_H
#define PS_ENGINE_WANTED_MODEL_H

#include "base/file.h"
#include "base/settings.h"
#include "models/model.h"

typedef struct {
    const char *name; /* a folder, a file or a hub name; under --config, a config's path */
    bool is_draft;
    /* It will never be loaded, so nothing is downloaded and `folder` may stay unset. */
    bool only_plan;
} ps_wanted_model;

/* Under --config its weights are random, in the settings' format. `folder` is where its tokenizer
 * would be. */
ps_status ps_wanted_model_open(const ps_settings *settings, ps_wanted_model wanted,
                               ps_model **model, ps_path *folder, ps_error *error);

#endif
