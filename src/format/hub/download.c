/* From a name to a complete snapshot: which files it needs, and when to ask the hub. */
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "format/hub/disk.h"
#include "format/hub/listing.h"
#include "format/hub/remote.h"

static ps_status fetch_small_file(const ps_hub_session *session, const char *name, ps_error *error)
{
    ps_hub_file file = {.name = name};
    if (ps_hub_describe(session, &file, error) != PS_OK ||
        ps_hub_fetch(session, &file, error) != PS_OK)
        return ps_error_prefix(error, "%s", name);
    return PS_OK;
}

/* Says how much will be downloaded, unless the disk can't hold it. */
static ps_status announce(const ps_hub_session *session, uint64_t missing_bytes, ps_error *error)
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
        ps_log(session->settings, "downloading %s (%s) to %s", repository->name,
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
    PS_TRY(announce(session, missing_bytes, error));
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

/* The weights come last, so that a snapshot that has them has everything. */
static ps_status fetch_snapshot(const ps_hub_session *session, json_object *listing,
                                ps_error *error)
{
    PS_TRY(ps_hub_check_is_model(listing, error));
    const ps_path absences = ps_hub_path(session->repository, ".no_exist", session->commit.text);
    for (const ps_hub_small_file *file = ps_hub_small_files; file->name; file++) {
        ps_error ignored; /* a read-only cache still serves; it only costs a question each time */
        if (ps_hub_is_listed(listing, file->name))
            PS_TRY(fetch_small_file(session, file->name, error));
        else
            ps_disk_write(ps_path_join(absences.text, file->name).text, "", &ignored);
    }
    if (!ps_hub_is_listed(listing, PS_HUB_WEIGHTS))
        return fetch_shards(session, listing, error);
    return fetch_weights(session, &(ps_hub_file){.name = PS_HUB_WEIGHTS}, 1, error);
}

/* Completes the snapshot of `revision`, then points the repository's own revision at it. */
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
        status = fetch_snapshot(&session, listing, error);
    if (status == PS_OK)
        status = ps_hub_write_ref(repository, session.commit.text, error);
    if (status == PS_OK)
        *folder = session.snapshot;
    json_object_put(listing);
    ps_hub_client_destroy(session.client);
    return status;
}

/* With `remote`, that stands in for a download. */
static ps_status resolve_name(const ps_settings *settings, const char *name, ps_path *folder,
                              ps_remote_model **remote, ps_error *error)
{
    ps_hub_repository repository;
    PS_TRY(ps_hub_locate(settings, name, &repository, error));
    ps_hub_commit commit;
    ps_snapshot_state state = PS_SNAPSHOT_INCOMPLETE;
    if (ps_hub_read_ref(&repository, repository.revision, &commit)) {
        state = ps_hub_snapshot_state(&repository, commit.text);
        *folder = ps_hub_path(&repository, "snapshots", commit.text);
    }
    if (state == PS_SNAPSHOT_COMPLETE || (remote && state == PS_SNAPSHOT_UNCONFIRMED))
        return PS_OK;

    /* Weights that are here already are not replaced by a newer commit's. */
    const bool has_weights = state == PS_SNAPSHOT_UNCONFIRMED;
    bool answered;
    const char *revision = has_weights ? commit.text : repository.revision;
    const ps_status status =
        remote ? ps_hub_remote_create(settings, &repository, name, remote, &answered, error)
               : download(settings, &repository, revision, folder, &answered, error);
    if (status == PS_OK)
        return PS_OK;
    if (answered)
        return ps_error_prefix(error, "%s", name);
    if (!has_weights)
        return ps_error_prefix(error, "%s: %s", name,
                               ps_path_exists(repository.folder.text)
                                   ? "no complete copy in the cache"
                                   : "no such folder or cached model");
    if (!settings->hub_offline)
        ps_log(settings, "using %s as it is cached: %s", name, error->message);
    return PS_OK;
}

static ps_status resolve(const ps_settings *settings, const char *model, ps_path *folder,
                         ps_remote_model **remote, ps_error *error)
{
    struct stat status;
    if (!model)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no model given");
    if (stat(model, &status) == 0) {
        if (!S_ISDIR(status.st_mode))
            return PS_FAIL(error, PS_ERROR_FILE,
                           "%s: is a file; a model is the folder that holds config.json", model);
        snprintf(folder->text, sizeof folder->text, "%s", model);
        return PS_OK;
    }
    const int cause = errno;
    if (ps_hub_is_name(model))
        return resolve_name(settings, model, folder, remote, error);
    if (cause != ENOENT)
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
