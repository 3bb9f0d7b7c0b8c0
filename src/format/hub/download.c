/* From a name to a complete snapshot: which files it needs, and when to ask the hub. */
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "format/gguf.h"
#include "format/hub/disk.h"
#include "format/hub/listing.h"
#include "format/hub/quants.h"
#include "format/hub/remote.h"
#include "format/hub/snapshot.h"

static ps_status fetch_small_file(const ps_hub_session *session, const char *name, ps_error *error)
{
    ps_hub_file file = {.name = name};
    if (ps_hub_describe(session, &file, error) != PS_OK ||
        ps_hub_fetch(session, &file, error) != PS_OK)
        return ps_error_prefix(error, "%s", name);
    return PS_OK;
}

/* Says how much will be downloaded, unless the disk can't hold it. */
static ps_status announce(const ps_hub_session *session, const char *gguf, uint64_t missing_bytes,
                          ps_error *error)
{
    const ps_hub_repository *repository = session->repository;
    struct statvfs disk;
    /* Some network file systems report a size of zero. */
    if (statvfs(repository->folder.text, &disk) == 0 && disk.f_blocks > 0 &&
        missing_bytes > disk.f_bavail * disk.f_frsize)
        return PS_FAIL(error, PS_ERROR_FILE,
                       "no space: the weights need %s and %s has %s free (HF_HOME moves the cache)",
                       ps_hub_size_words(missing_bytes).text, repository->cache.text,
                       ps_hub_size_words(disk.f_bavail * disk.f_frsize).text);
    if (missing_bytes > 0)
        ps_log(session->settings, "downloading %s%s%s (%s) to %s", repository->name,
               gguf ? ":" : "", gguf ? ps_hub_quant_of(gguf).text : "",
               ps_hub_size_words(missing_bytes).text, repository->cache.text);
    return PS_OK;
}

static ps_status fetch_weights(const ps_hub_session *session, ps_hub_file *files, size_t n_files,
                               ps_error *error)
{
    uint64_t missing_bytes = 0;
    for (size_t i = 0; i < n_files; i++) {
        if (ps_hub_describe(session, &files[i], error) != PS_OK)
            return ps_error_prefix(error, "%s", files[i].name);
        missing_bytes += ps_hub_missing_bytes(session, &files[i]);
    }
    const char *gguf = ps_gguf_has_extension(files->name) ? files->name : NULL;
    PS_TRY(announce(session, gguf, missing_bytes, error));
    for (size_t i = 0; i < n_files; i++)
        if (ps_hub_fetch(session, &files[i], error) != PS_OK)
            return ps_error_prefix(error, "%s", files[i].name);
    return PS_OK;
}

static ps_status fetch_shards(const ps_hub_session *session, json_object *listing, ps_error *error)
{
    json_object *shards;
    PS_TRY(fetch_small_file(session, PS_HUB_WEIGHTS_INDEX, error));
    PS_TRY(ps_hub_read_shards(session->snapshot.text, &shards, error));
    ps_hub_file *files = calloc(json_object_object_length(shards), sizeof *files);
    size_t n_files = 0;
    ps_status status = files ? ps_hub_check_shards(listing, shards, error) : PS_FAIL_MEMORY(error);
    json_object_iter shard;
    json_object_object_foreachC(shards, shard)
    {
        if (status == PS_OK)
            files[n_files++].name = shard.key;
    }
    if (status == PS_OK)
        status = fetch_weights(session, files, n_files, error);
    free(files);
    json_object_put(shards);
    return status;
}

static ps_status fetch_if_listed(const ps_hub_session *session, json_object *listing,
                                 const char *name, ps_error *error)
{
    if (ps_hub_is_listed(listing, name))
        return fetch_small_file(session, name, error);
    const ps_path absences = ps_hub_path(session->repository, ".no_exist", session->commit.text);
    ps_error ignored; /* a read-only cache still serves; it only costs a question each time */
    ps_disk_write(ps_path_join(absences.text, name).text, "", &ignored);
    return PS_OK;
}

/* Those of sentence-transformers, such as the pooling and a dense layer. */
static ps_status fetch_modules(const ps_hub_session *session, json_object *listing, ps_error *error)
{
    json_object *files = ps_hub_module_files(session->snapshot.text);
    if (!files)
        return PS_FAIL_MEMORY(error);
    ps_status status = PS_OK;
    json_object_iter file;
    json_object_object_foreachC(files, file)
    {
        if (status == PS_OK)
            status = fetch_if_listed(session, listing, file.key, error);
    }
    json_object_put(files);
    return status;
}

/* The weights come last, so that a snapshot that has them has everything. */
static ps_status fetch_checkpoint(const ps_hub_session *session, json_object *listing,
                                  ps_error *error)
{
    for (const ps_hub_small_file *file = ps_hub_small_files; file->name; file++)
        PS_TRY(fetch_if_listed(session, listing, file->name, error));
    PS_TRY(fetch_modules(session, listing, error));
    if (!ps_hub_is_listed(listing, PS_HUB_WEIGHTS))
        return fetch_shards(session, listing, error);
    return fetch_weights(session, &(ps_hub_file){.name = PS_HUB_WEIGHTS}, 1, error);
}

static ps_status fetch_gguf(const ps_hub_session *session, const char *first, ps_error *error)
{
    const int32_t n_parts = PS_MAX(ps_gguf_name_parts(first, NULL), 1);
    ps_arena arena = {0};
    ps_hub_file *files = ps_arena_alloc(&arena, n_parts, sizeof *files);
    bool has_names = files;
    for (int32_t i = 0; has_names && i < n_parts; i++) {
        files[i].name = ps_arena_copy(&arena, ps_gguf_part_name(first, i + 1).text, strlen(first));
        has_names = files[i].name;
    }
    const ps_status status =
        has_names ? fetch_weights(session, files, n_parts, error) : PS_FAIL_MEMORY(error);
    ps_arena_free(&arena);
    return status;
}

/* With GGUF files, a repository holds several models under one revision. Before that moves to a new
 * commit, the files of the others that haven't changed are linked there, and so stay in use. */
static void keep_other_models(const ps_hub_session *session, json_object *listing, bool is_gguf)
{
    const ps_hub_repository *repository = session->repository;
    ps_hub_commit old;
    ps_error ignored; /* a file is then fetched when it is next used */
    if (ps_hub_read_ref(repository, repository->revision, &old, &ignored) != PS_OK || !*old.text ||
        !strcmp(old.text, session->commit.text))
        return;
    json_object *files = ps_disk_list_files(ps_hub_path(repository, "snapshots", old.text).text);
    if (!files)
        return;
    json_object_iter kept;
    json_object_object_foreachC(files, kept)
    {
        ps_hub_file file = {.name = kept.key};
        if ((is_gguf || ps_gguf_has_extension(file.name)) && ps_hub_is_listed(listing, file.name) &&
            ps_hub_describe(session, &file, &ignored) == PS_OK &&
            ps_hub_missing_bytes(session, &file) == 0)
            ps_hub_fetch(session, &file, &ignored);
    }
    json_object_put(files);
}

static ps_status fetch_model(const ps_hub_session *session, json_object *listing, ps_path *folder,
                             ps_error *error)
{
    const char *gguf;
    PS_TRY(ps_hub_choose(session->repository, listing, &gguf, error));
    PS_TRY(gguf ? fetch_gguf(session, gguf, error) : fetch_checkpoint(session, listing, error));
    if (gguf)
        ps_hub_record_files(session->repository, session->commit.text, listing);
    keep_other_models(session, listing, gguf);
    PS_TRY(ps_hub_write_ref(session->repository, session->commit.text, error));
    *folder = gguf ? ps_path_join(session->snapshot.text, gguf) : session->snapshot;
    return PS_OK;
}

/* Completes the model in the snapshot of `revision`, then points the repository's own revision at
 * that. */
static ps_status download(const ps_settings *settings, const ps_hub_repository *repository,
                          const char *revision, ps_path *folder, bool *answered, ps_error *error)
{
    ps_hub_session session = {.settings = settings, .repository = repository};
    json_object *listing = NULL;
    ps_status status = ps_hub_client_create(settings, &session.client, error);
    if (status == PS_OK)
        status = ps_hub_request_listing(&session, revision, &listing, error);
    *answered = status == PS_OK;
    if (status == PS_OK)
        status = fetch_model(&session, listing, folder, error);
    json_object_put(listing);
    ps_hub_client_destroy(session.client);
    return status;
}

/* Puts what the cache has before the reason why the hub couldn't be asked. */
static ps_status fail_uncached(const ps_hub_repository *repository, const char *name,
                               const char *commit, ps_error *error)
{
    if (!ps_path_exists(repository->folder.text))
        return ps_error_prefix(error, "%s: no such %s or cached model", name,
                               ps_gguf_has_extension(name) ? "file" : "folder");
    json_object *files =
        *commit ? ps_disk_list_files(ps_hub_path(repository, "snapshots", commit).text) : NULL;
    const ps_path quants = files ? ps_hub_quant_words(files) : (ps_path){""};
    json_object_put(files);
    return ps_error_prefix(error, "%s: no complete copy in the cache%s%.200s", name,
                           *quants.text ? ", which has " : "", quants.text);
}

/* With `remote`, that stands in for a download. */
static ps_status resolve_name(const ps_settings *settings, const char *name, ps_path *folder,
                              ps_remote_model **remote, ps_error *error)
{
    ps_hub_repository repository;
    PS_TRY(ps_hub_locate(settings, name, &repository, error));
    ps_hub_commit commit;
    PS_TRY(ps_hub_read_ref(&repository, repository.revision, &commit, error));
    ps_cached_model cached = {.state = PS_SNAPSHOT_INCOMPLETE};
    if (*commit.text)
        cached = ps_hub_find_cached(&repository, commit.text);
    if (cached.state == PS_SNAPSHOT_UNKNOWN)
        return PS_FAIL_MEMORY(error);
    *folder = cached.path;
    const bool has_weights = cached.state == PS_SNAPSHOT_UNCONFIRMED;
    if (cached.state == PS_SNAPSHOT_COMPLETE || (remote && has_weights))
        return PS_OK;

    /* Weights that are here already, of any QUANT, are not replaced by a newer commit's. */
    const char *revision = has_weights || cached.is_offered ? commit.text : repository.revision;
    bool answered;
    const ps_status status =
        remote
            ? ps_hub_remote_create(settings, &repository, revision, name, remote, &answered, error)
            : download(settings, &repository, revision, folder, &answered, error);
    if (status == PS_OK)
        return PS_OK;
    if (answered || status == PS_ERROR_MEMORY)
        return ps_error_prefix(error, "%s", name);
    if (!has_weights)
        return fail_uncached(&repository, name, commit.text, error);
    if (!settings->hub_offline)
        ps_log(settings, "using %s as it is cached: %s", name, error->message);
    return PS_OK;
}

/* As in models/typo.gguf. A repository's name may end so too, but its owner is seldom a folder. */
static bool is_gguf_in_folder(const char *model)
{
    ps_path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s", (int)strcspn(model, "/"), model);
    return ps_gguf_has_extension(model) && !strchr(model, ':') && ps_path_is_folder(folder.text);
}

static ps_status resolve(const ps_settings *settings, const char *model, ps_path *folder,
                         ps_remote_model **remote, ps_error *error)
{
    struct stat status;
    if (!model)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no model given");
    if (stat(model, &status) == 0)
        return ps_gguf_locate(model, folder, error);
    const int cause = errno;
    if (ps_hub_is_name(model) && !is_gguf_in_folder(model))
        return resolve_name(settings, model, folder, remote, error);
    if (cause != ENOENT || ps_gguf_has_extension(model))
        return PS_FAIL(error, PS_ERROR_FILE, "%.300s: %s", model, strerror(cause));
    return PS_FAIL(error, PS_ERROR_FILE, "%s: no such folder, and not a hub name (OWNER/NAME)",
                   model);
}

ps_status ps_hub_resolve(const ps_settings *settings, const char *model, ps_path *folder,
                         ps_error *error)
{
    return resolve(settings, model, folder, NULL, error);
}

ps_status ps_hub_find(const ps_settings *settings, const char *model, ps_path *folder,
                      ps_remote_model **remote, ps_error *error)
{
    *remote = NULL;
    return resolve(settings, model, folder, remote, error);
}

ps_status ps_hub_download(const ps_settings *settings, const char *name, ps_path *folder,
                          ps_error *error)
{
    if (settings->hub_offline && ps_hub_is_name(name))
        return resolve_name(settings, name, folder, NULL, error);
    ps_hub_repository repository;
    PS_TRY(ps_hub_locate(settings, name, &repository, error));
    bool answered;
    if (download(settings, &repository, repository.revision, folder, &answered, error) != PS_OK)
        return ps_error_prefix(error, "%s", name);
    return PS_OK;
}
