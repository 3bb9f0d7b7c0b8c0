/* The tensors of a model folder: model.safetensors, or the shards that its index names. */
#ifndef PS_FORMAT_SAFETENSORS_H
#define PS_FORMAT_SAFETENSORS_H

#include "format/checkpoint.h"

/* In the metadata of the files that Penstock writes. It refuses versions that it doesn't know. */
#define PS_FORMAT_VERSION_KEY "penstock_format_version"
#define PS_FORMAT_VERSION "1"

struct ps_remote_model;

ps_status ps_checkpoint_open(const char *folder, ps_checkpoint **checkpoint, ps_error *error);
bool ps_folder_has_safetensors(const char *folder);
/* From the shards' headers alone, so no tensor can be read. It keeps nothing of `remote`. */
ps_status ps_checkpoint_open_remote(struct ps_remote_model *remote, ps_checkpoint **checkpoint,
                                    ps_error *error);

#endif
