/* Listing the cache's models, and deleting one. */
#include <fts.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "format/hub/cache.h"
#include "format/hub/disk.h"

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* Walks a folder in order of name, following no link inside it. NULL without memory. */
static FTS *open_walk(const char *folder)
{
    char *roots[] = {(char *)folder, NULL};
    return fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, by_name);
}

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
    FTS *walk = open_walk(repository->folder.text);
    for (FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F || is_shared_blob(entry)) {
            const int64_t size = ps_disk_file_size(entry->fts_path);
            total_bytes += PS_MAX(size, 0);
        }
    close_walk(walk);
    return total_bytes;
}

/* Adds the refs that lead to the commit, or the commit itself when none does. */
static void add_revisions(const ps_hub_repository *repository, const char *commit,
                          json_object *revisions)
{
    const size_t n_before = ps_json_length(revisions);
    const ps_path refs = ps_path_join(repository->folder.text, "refs");
    FTS *walk = open_walk(refs.text);
    for (FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_info != FTS_F || entry->fts_level == 0)
            continue;
        const char *revision = entry->fts_path + strlen(refs.text) + 1;
        ps_hub_commit target;
        if (ps_hub_read_ref(repository, revision, &target) && !strcmp(target.text, commit))
            json_object_array_add(revisions, json_object_new_string(revision));
    }
    close_walk(walk);
    if (ps_json_length(revisions) == n_before)
        json_object_array_add(revisions, json_object_new_string(commit));
}

static json_object *describe_model(const ps_hub_repository *repository)
{
    json_object *model = json_object_new_object(), *revisions = json_object_new_array();
    if (!model || !revisions) {
        json_object_put(model);
        json_object_put(revisions);
        return NULL;
    }
    json_object_object_add(model, "name", json_object_new_string(repository->name));
    json_object_object_add(model, "path", json_object_new_string(repository->folder.text));
    json_object_object_add(model, "size_bytes", json_object_new_int64(size_on_disk(repository)));
    FTS *walk = open_walk(ps_path_join(repository->folder.text, "snapshots").text);
    for (FTSENT *entry; (entry = next_at_depth(walk, 1));)
        if (ps_hub_snapshot_state(repository, entry->fts_name) != PS_SNAPSHOT_INCOMPLETE)
            add_revisions(repository, entry->fts_name, revisions);
    close_walk(walk);
    json_object_object_add(model, "revisions", revisions);
    return model;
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
    FTS *walk = open_walk(cache.text);
    ps_status status = walk ? PS_OK : PS_FAIL_MEMORY(error);
    for (FTSENT *entry; status == PS_OK && (entry = next_at_depth(walk, 1));) {
        ps_hub_repository repository;
        if (!locate_folder(settings, entry->fts_name, &repository))
            continue;
        json_object *model = describe_model(&repository);
        if (!model || json_object_array_add(*models, model) != 0) {
            json_object_put(model);
            status = PS_FAIL_MEMORY(error);
        }
    }
    close_walk(walk);
    return status;
}

/* Whether any repository in the cache, data sets included, still links to the store's file. */
static bool is_in_use(const char *cache, const char *content)
{
    FTS *repositories = open_walk(cache);
    bool in_use = !repositories;
    for (FTSENT *repository; !in_use && (repository = next_at_depth(repositories, 1));) {
        FTS *blobs = open_walk(ps_path_join(repository->fts_path, "blobs").text);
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

ps_status ps_hub_remove(const ps_settings *settings, const char *name, ps_error *error)
{
    ps_hub_repository repository;
    PS_TRY(ps_hub_locate(settings, name, &repository, error));
    if (repository.has_revision)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "%s: a model is removed with all its revisions, so name it as %s", name,
                       repository.name);
    if (!ps_path_exists(repository.folder.text))
        return PS_FAIL(error, PS_ERROR_FILE, "%s: not in the cache at %s", name,
                       repository.cache.text);
    ps_status status = PS_OK;
    FTS *blobs = open_walk(ps_path_join(repository.folder.text, "blobs").text);
    for (FTSENT *blob; status == PS_OK && (blob = next_at_depth(blobs, 1));)
        if (blob->fts_info == FTS_SL)
            status = release_shared_blob(settings, repository.cache.text, blob->fts_path, error);
    close_walk(blobs);
    PS_TRY(status);
    return ps_disk_remove_tree(repository.folder.text, error);
}
