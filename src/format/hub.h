/* Models by name, in the Hugging Face cache. A name is OWNER/NAME, then any :QUANT and @REVISION.
 * Where a name stands for a GGUF file, a `folder` is the path of that file or its first part. */
#ifndef PS_FORMAT_HUB_H
#define PS_FORMAT_HUB_H

#include "base/file.h"
#include "base/json.h"
#include "base/settings.h"
#include "format/remote.h"

/* The folder that `model` stands for: itself, or a hub name's snapshot, downloaded if need be.
 * A complete snapshot is used without the network. */
ps_status ps_hub_resolve(const ps_settings *settings, const char *model, ps_path *folder,
                         ps_error *error);
/* The same, but in place of a download it sets `remote`, and writes nothing to the cache. The
 * remote model borrows the settings and `model`. */
ps_status ps_hub_find(const ps_settings *settings, const char *model, ps_path *folder,
                      ps_remote_model **remote, ps_error *error);
void ps_hub_remote_destroy(ps_remote_model *remote);
/* The snapshot of the commit that the hub has for the name now, downloaded if need be. */
ps_status ps_hub_download(const ps_settings *settings, const char *name, ps_path *folder,
                          ps_error *error);

/* An array, in order of name, of {"name", "path", "size_bytes", "revisions", "quants"}, where the
 * last two are those that are ready to load. The caller releases it, whatever the result. */
ps_status ps_hub_list(const ps_settings *settings, json_object **models, ps_error *error);
/* Deletes every revision of the model, or of its QUANT, from the cache. */
ps_status ps_hub_remove(const ps_settings *settings, const char *name, ps_error *error);

typedef struct {
    char text[24];
} ps_size_words;

/* Such as "269.1 MB", in powers of 1000 as the hub's pages give it. */
ps_size_words ps_hub_size_words(uint64_t bytes);

#endif
