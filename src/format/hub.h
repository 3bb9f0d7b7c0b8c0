/* Models by name, in the Hugging Face cache. */
#ifndef PS_FORMAT_HUB_H
#define PS_FORMAT_HUB_H

#include "base/file.h"
#include "base/settings.h"

/* The folder that `model` stands for: itself, or a hub name's snapshot, downloaded if need be. */
ps_status ps_hub_resolve(const ps_settings *settings, const char *model, ps_path *folder,
                         ps_error *error);

#endif
