/* Listing the cache's models, and deleting one. */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json_edit.h"
#include "format/gguf.h"
#include "format/hub/disk.h"
#include "format/hub/quants.h"
#include "format/hub/snapshot.h"

/* The next entry `depth` folders down, or NULL at the end. */
static FTSENT *next_at_depth(FTS *walk, int depth)
{
    for (FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_level == depth && entry->fts_info != FTS_DP) {
            fts_set(walk, entry, FTS_SKIP);
            return entry;
        }
    return NULL;
}

static void close_walk(FTS *walk)
{
    if (walk)
        fts_close(walk);
}

/* huggingface_hub may keep a blob's content in a store that models share, and link to it there. */
static bool is_shared_blob(const FTSENT *entry)
{
    return entry->fts_info == FTS_SL && !strcmp(entry->fts_parent->fts_name, "blobs");
}

static int64_t size_on_disk(const ps_hub_repository *repository)
{
    int64_t total_bytes = 0;
    FTS *walk = ps_disk_open_walk(repository->folder.text);
    for (FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F || is_shared_blob(entry)) {
            const int64_t size = ps_disk_file_size(entry->fts_path);
            total_bytes += PS_MAX(size, 0);
        }
    close_walk(walk);
    return total_bytes;
}

/* These four are false without memory. */

/* Adds the refs that lead to the commit, or the commit itself when none does. */
static bool add_revisions(const ps_hub_repository *repository, const char *commit,
                          json_object *revisions)
{
    const size_t n_before = ps_json_length(revisions);
    const ps_path refs = ps_path_join(repository->folder.text, "refs");
    FTS *walk = ps_disk_open_walk(refs.text);
    bool ok = walk;
    for (FTSENT *entry; ok && (entry = fts_read(walk));) {
        if (entry->fts_info != FTS_F || entry->fts_level == 0)
            continue;
        const char *revision = entry->fts_path + strlen(refs.text) + 1;
        ps_hub_commit target;
        ps_error ignored;
        ok = ps_hub_read_ref(repository, revision, &target, &ignored) == PS_OK &&
             (strcmp(target.text, commit) != 0 ||
              ps_json_add(revisions, NULL, json_object_new_string(revision)));
    }
    close_walk(walk);
    return ok && (ps_json_length(revisions) > n_before ||
                  ps_json_add(revisions, NULL, json_object_new_string(commit)));
}

/* The keys of `quants` gain its GGUF models. */
static bool add_snapshot(const ps_hub_repository *repository, const FTSENT *snapshot,
                         json_object *revisions, json_object *quants)
{
    json_object *files = ps_disk_list_files(snapshot->fts_path);
    const ps_snapshot_state state =
        !files || !ps_hub_add_quants(files, quants) ? PS_SNAPSHOT_UNKNOWN
        : *ps_hub_quant_words(files).text           ? PS_SNAPSHOT_COMPLETE
                                          : ps_hub_checkpoint_state(repository, snapshot->fts_name);
    json_object_put(files);
    return state == PS_SNAPSHOT_INCOMPLETE ||
           (state != PS_SNAPSHOT_UNKNOWN &&
            add_revisions(repository, snapshot->fts_name, revisions));
}

static bool add_snapshots(const ps_hub_repository *repository, json_object *revisions,
                          json_object *quants)
{
    json_object *distinct = json_object_new_object();
    if (!distinct)
        return false;
    FTS *walk = ps_disk_open_walk(ps_path_join(repository->folder.text, "snapshots").text);
    bool ok = walk;
    for (FTSENT *entry; ok && (entry = next_at_depth(walk, 1));)
        ok = add_snapshot(repository, entry, revisions, distinct);
    close_walk(walk);
    json_object_iter quant;
    json_object_object_foreachC(distinct, quant)
    {
        ok = ok && ps_json_add(quants, NULL, json_object_new_string(quant.key));
    }
    json_object_put(distinct);
    return ok;
}

static bool add_model(const ps_hub_repository *repository, json_object *models)
{
    json_object *model = json_object_new_object();
    return ps_json_add(models, NULL, model) &&
           ps_json_add(model, "name", json_object_new_string(repository->name)) &&
           ps_json_add(model, "path", json_object_new_string(repository->folder.text)) &&
           ps_json_add(model, "size_bytes", json_object_new_int64(size_on_disk(repository))) &&
           ps_json_add(model, "revisions", json_object_new_array()) &&
           ps_json_add(model, "quants", json_object_new_array()) &&
           add_snapshots(repository, ps_json_get(model, "revisions"), ps_json_get(model, "quants"));
}

/* False unless the folder's name is that of a model: models--OWNER--NAME. */
static bool locate_folder(const ps_settings *settings, const char *folder,
                          ps_hub_repository *repository)
{
    const size_t prefix_size = strlen(PS_HUB_REPOSITORY_PREFIX);
    if (strncmp(folder, PS_HUB_REPOSITORY_PREFIX, prefix_size) != 0)
        return false;
    const char *owner = folder + prefix_size, *owner_end = strstr(owner, "--");
    if (!owner_end)
        return false;
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%.*s/%s", (int)(owner_end - owner), owner, owner_end + 2);
    ps_error ignored;
    return ps_hub_locate(settings, name, repository, &ignored) == PS_OK;
}

ps_status ps_hub_list(const ps_settings *settings, json_object **models, ps_error *error)
{
    *models = json_object_new_array();
    if (!*models)
        return PS_FAIL_MEMORY(error);
    ps_path cache;
    PS_TRY(ps_hub_cache_folder(settings, &cache, error));
    if (access(ps_path_join(cache.text, ".").text, R_OK) != 0)
        return errno == ENOENT ? PS_OK : PS_FAIL_ERRNO(error, cache.text);
    FTS *walk = ps_disk_open_walk(cache.text);
    ps_status status = walk ? PS_OK : PS_FAIL_MEMORY(error);
    for (FTSENT *entry; status == PS_OK && (entry = next_at_depth(walk, 1));) {
        ps_hub_repository repository;
        if (locate_folder(settings, entry->fts_name, &repository) &&
            !add_model(&repository, *models))
            status = PS_FAIL_MEMORY(error);
    }
    close_walk(walk);
    return status;
}

/* Whether any repository in the cache, data sets included, still links to the store's file. */
static bool is_in_use(const char *cache, const char *content)
{
    FTS *repositories = ps_disk_open_walk(cache);
    bool in_use = !repositories;
    for (FTSENT *repository; !in_use && (repository = next_at_depth(repositories, 1));) {
        FTS *blobs = ps_disk_open_walk(ps_path_join(repository->fts_path, "blobs").text);
        in_use = !blobs;
        ps_path target;
        for (FTSENT *blob; !in_use && (blob = next_at_depth(blobs, 1));)
            in_use = realpath(blob->fts_path, target.text) && !strcmp(target.text, content);
        close_walk(blobs);
    }
    close_walk(repositories);
    return in_use;
}

/* Removes a link into the shared store, and the content too when that was its last link. */
static ps_status release_shared_blob(const ps_settings *settings, const char *cache,
                                     const char *link, ps_error *error)
{
    ps_path store, content;
    if (!realpath(ps_path_join(cache, "blobs").text, store.text) || !realpath(link, content.text))
        return PS_OK;
    const size_t store_size = strlen(store.text);
    if (strncmp(content.text, store.text, store_size) != 0 || content.text[store_size] != '/')
        return PS_OK;
    char lock_path[sizeof content.text + 8], manifest_path[sizeof content.text + 8];
    snprintf(lock_path, sizeof lock_path, "%s.lock", content.text);
    snprintf(manifest_path, sizeof manifest_path, "%s.refs", content.text);
    int lock;
    PS_TRY(ps_disk_lock(settings, lock_path, &lock, error));
    if (unlink(link) == 0 && !is_in_use(cache, content.text) && unlink(content.text) == 0)
        unlink(manifest_path);
    close(lock);
    return PS_OK;
}

static ps_status remove_repository(const ps_settings *settings, const ps_hub_repository *repository,
                                   ps_error *error)
{
    ps_status status = PS_OK;
    FTS *blobs = ps_disk_open_walk(ps_path_join(repository->folder.text, "blobs").text);
    for (FTSENT *blob; status == PS_OK && (blob = next_at_depth(blobs, 1));)
        if (blob->fts_info == FTS_SL)
            status = release_shared_blob(settings, repository->cache.text, blob->fts_path, error);
    close_walk(blobs);
    PS_TRY(status);
    return ps_disk_remove_tree(repository->folder.text, error);
}

/* ---- Removing one QUANT ---- */

/* The name of the blob that a snapshot's link leads to. Empty for anything else. */
static ps_path blob_of(const char *link)
{
    ps_path target = {""}, name = {""};
    const char *area = readlink(link, target.text, sizeof target.text - 1) > 0
                           ? strstr(target.text, "../blobs/")
                           : NULL;
    if (area && ps_hub_count_safe_parts(area + strlen("../blobs/")) == 1)
        snprintf(name.text, sizeof name.text, "%s", area + strlen("../blobs/"));
    return name;
}

/* Whether any snapshot links to the blob or, with NULL, has any file. */
static bool is_linked(const ps_hub_repository *repository, const char *blob)
{
    FTS *walk = ps_disk_open_walk(ps_path_join(repository->folder.text, "snapshots").text);
    bool found = !walk;
    for (FTSENT *entry; !found && (entry = fts_read(walk));)
        found = blob ? !strcmp(blob_of(entry->fts_path).text, blob)
                     : ps_disk_file_size(entry->fts_path) >= 0;
    found |= errno == ENOMEM; /* the walk has ended early */
    close_walk(walk);
    return found;
}

static ps_status remove_file(const ps_settings *settings, const ps_hub_repository *repository,
                             const char *link, ps_error *error)
{
    const ps_path name = blob_of(link);
    if (unlink(link) != 0)
        return errno == ENOENT ? PS_OK : PS_FAIL_ERRNO(error, link);
    if (!*name.text || is_linked(repository, name.text))
        return PS_OK;
    const ps_path blob = ps_hub_path(repository, "blobs", name.text);
    PS_TRY(release_shared_blob(settings, repository->cache.text, blob.text, error));
    return unlink(blob.text) == 0 || errno == ENOENT ? PS_OK : PS_FAIL_ERRNO(error, blob.text);
}

static ps_status remove_quant(const ps_settings *settings, const ps_hub_repository *repository,
                              bool *found, ps_error *error)
{
    ps_status status = PS_OK;
    FTS *walk = ps_disk_open_walk(ps_path_join(repository->folder.text, "snapshots").text);
    for (FTSENT *entry; status == PS_OK && (entry = next_at_depth(walk, 1));) {
        const ps_cached_model cached = ps_hub_find_cached(repository, entry->fts_name);
        const ps_path path = cached.path;
        if (cached.state == PS_SNAPSHOT_UNKNOWN)
            status = PS_FAIL_MEMORY(error);
        if (ps_disk_file_size(path.text) < 0)
            continue;
        *found = true;
        /* The first part goes last, so that a second try finds what is left. */
        for (int32_t part = PS_MAX(ps_gguf_name_parts(path.text, NULL), 1);
             status == PS_OK && part > 0; part--)
            status =
                remove_file(settings, repository, ps_gguf_part_name(path.text, part).text, error);
    }
    close_walk(walk);
    PS_TRY(status);
    return *found && !is_linked(repository, NULL) ? remove_repository(settings, repository, error)
                                                  : PS_OK;
}

ps_status ps_hub_remove(const ps_settings *settings, const char *name, ps_error *error)
{
    ps_hub_repository repository;
    PS_TRY(ps_hub_locate(settings, name, &repository, error));
    if (repository.has_revision)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "%s: a model is removed with all its revisions, so name it as %s%s%s", name,
                       repository.name, *repository.quant ? ":" : "", repository.quant);
    bool found = false;
    if (*repository.quant)
        PS_TRY(remove_quant(settings, &repository, &found, error));
    else if (ps_path_exists(repository.folder.text))
        return remove_repository(settings, &repository, error);
    return found ? PS_OK
                 : PS_FAIL(error, PS_ERROR_FILE, "%s: not in the cache at %s", name,
                           repository.cache.text);
}
