/* Reading a model's config and headers where they are, on the hub. */
#ifndef PS_FORMAT_HUB_REMOTE_H
#define PS_FORMAT_HUB_REMOTE_H

#include "format/hub/cache.h"

/* Fetches a checkpoint's config and any index. `answered` says whether the hub knew `revision`. */
ps_status ps_hub_remote_create(const ps_settings *settings, const ps_hub_repository *repository,
                               const char *revision, const char *name, ps_remote_model **remote,
                               bool *answered, ps_error *error);

#endif
