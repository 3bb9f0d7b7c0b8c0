/* What a model consists of, and how much of it a snapshot in the cache holds. */
#ifndef PS_FORMAT_HUB_SNAPSHOT_H
#define PS_FORMAT_HUB_SNAPSHOT_H

#include "format/hub/cache.h"

#define PS_HUB_WEIGHTS "model.safetensors"
#define PS_HUB_WEIGHTS_INDEX "model.safetensors.index.json"

/* Each `files` and `shards` is an object whose keys are paths within a repository. */

typedef struct {
    const char *name;
    enum {
        PS_HUB_REQUIRED,
        PS_HUB_OPTIONAL,
        PS_HUB_EXTRA, /* optional, and a snapshot that lacks it still serves without the hub */
    } need;
} ps_hub_small_file;

/* What the engine reads besides safetensors. Ends with a row that has no name. */
extern const ps_hub_small_file ps_hub_small_files[];

bool ps_hub_is_listed(json_object *files, const char *name);
/* The GGUF file among a commit's `files` that the repository's name stands for, or NULL when it
 * stands for the safetensors checkpoint. */
ps_status ps_hub_choose(const ps_hub_repository *repository, json_object *files, const char **gguf,
                        ps_error *error);

/* The files that an index names. Release them after success. */
ps_status ps_hub_name_shards(const json_object *index, json_object **shards, ps_error *error);
/* The same for a snapshot's index. */
ps_status ps_hub_read_shards(const char *snapshot, json_object **shards, ps_error *error);
ps_status ps_hub_check_shards(json_object *files, json_object *shards, ps_error *error);
/* The files that the modules in a snapshot's modules.json may have. NULL without memory. */
json_object *ps_hub_module_files(const char *snapshot);

/* Keeps a commit's files, so that a QUANT means the same later without the hub. */
void ps_hub_record_files(const ps_hub_repository *repository, const char *commit,
                         json_object *files);

typedef enum {
    PS_SNAPSHOT_UNKNOWN, /* for lack of memory */
    PS_SNAPSHOT_INCOMPLETE,
    /* Has what will do, but the commit may have more optional files or one that fits better. */
    PS_SNAPSHOT_UNCONFIRMED,
    PS_SNAPSHOT_COMPLETE,
} ps_snapshot_state;

/* Of the safetensors checkpoint. */
ps_snapshot_state ps_hub_checkpoint_state(const ps_hub_repository *repository, const char *commit);

typedef struct {
    ps_snapshot_state state;
    ps_path path;    /* the snapshot, or the GGUF file in it */
    bool is_offered; /* the commit is known to have that GGUF file */
} ps_cached_model;

/* What the snapshot has of the model that the repository's name stands for. */
ps_cached_model ps_hub_find_cached(const ps_hub_repository *repository, const char *commit);

#endif
