/* A device's tuning file, which holds what `penstock tune sampler` measured on it. */
#ifndef PS_ENGINE_TUNING_H
#define PS_ENGINE_TUNING_H

#include "base/file.h"
#include "base/json.h"
#include "base/settings.h"

enum { PS_TUNING_VERSION = 1, PS_TUNING_N_VOCABULARIES = 4 };

/* Those that are measured, smallest first. A cap is one of them, or 0. */
extern const int32_t ps_tuning_vocabularies[PS_TUNING_N_VOCABULARIES];

/* Where the file of a device belongs. `device` is a back end's identity. */
ps_status ps_tuning_path(const ps_settings *settings, const char *device, ps_path *path,
                         ps_error *error);
/* Refuses a file that is damaged, of another version or of another device. */
ps_status ps_tuning_read(const char *path, const char *device, int32_t *cap, ps_error *error);
/* Makes the file's folders, and replaces it whole or not at all. */
ps_status ps_tuning_write(const char *path, const char *device, int32_t cap, const char *idle,
                          json_object *cells, ps_error *error);

#endif
