#include "format/hub/remote.h"

#include <stdlib.h>
#include <string.h>

#include "base/encoding.h"
#include "format/hub/listing.h"
#include "format/hub/snapshot.h"

typedef struct {
    ps_remote_model model; /* first, so that each points to the other */
    ps_hub_repository repository;
    ps_hub_session session;
    json_object *files; /* the commit's */

    /* The file that was read last */
    ps_path file;
    ps_buffer start;
    uint64_t file_size;
    size_t n_bytes_wanted;
} hub_model;

/* Extends the start to `size` bytes or the file's end, and learns the file's size. */
static ps_status fetch_start(hub_model *remote, size_t size, ps_error *error)
{
    const ps_hub_session *session = &remote->session;
    ps_hub_file file = {.name = remote->file.text};
    PS_TRY(ps_hub_get_start(session->client, ps_hub_url_path(session, file.name).text, size,
                            &remote->start, &file.facts.size_bytes, error));
    if (file.facts.size_bytes < 0)
        PS_TRY(ps_hub_describe(session, &file, error));
    remote->file_size = (uint64_t)file.facts.size_bytes;
    const size_t due = PS_MIN(size, remote->file_size);
    if (remote->start.size < due)
        return PS_FAIL(error, PS_ERROR_NETWORK, "ended after %zu of %zu bytes", remote->start.size,
                       due);
    return PS_OK;
}

static ps_status read_start(ps_remote_model *model, const char *file, size_t size,
                            const char **bytes, uint64_t *file_size, ps_error *error)
{
    hub_model *remote = (hub_model *)model;
    size_t n_fetched = size;
    if (strcmp(file, remote->file.text) != 0) {
        /* A checkpoint's shards have headers of much the same size, so this saves a request. */
        if (!model->gguf)
            n_fetched = PS_MAX(size, remote->n_bytes_wanted + remote->n_bytes_wanted / 8);
        snprintf(remote->file.text, sizeof remote->file.text, "%s", file);
        ps_buffer_truncate(&remote->start, 0);
        remote->file_size = UINT64_MAX;
    }
    remote->n_bytes_wanted = size;
    /* A try that fails sets this even if the next succeeds, and a plan's builder goes by the code.
     */
    ps_error failure;
    if (remote->start.size < PS_MIN(size, remote->file_size) &&
        fetch_start(remote, n_fetched, &failure) != PS_OK)
        return PS_FAIL(error, failure.code, "%s: %s: %s", model->name, file, failure.message);
    *bytes = remote->start.data;
    *file_size = remote->file_size;
    return PS_OK;
}

static ps_status fetch_object(const ps_hub_session *session, const char *name, json_object **object,
                              ps_error *error)
{
    ps_buffer text = {0};
    ps_status status = ps_hub_get_text(session->client, ps_hub_url_path(session, name).text,
                                       PS_TEXT_FILE_MAX_BYTES, &text, error);
    status = status == PS_OK ? ps_encoding_to_utf8(name, &text, error)
                             : ps_error_prefix(error, "%s", name);
    if (status == PS_OK)
        status = ps_json_parse_object(name, text.data, text.size, object, error);
    ps_buffer_free(&text);
    return status;
}

static ps_status fetch_config_and_index(hub_model *remote, ps_error *error)
{
    PS_TRY(fetch_object(&remote->session, "config.json", &remote->model.config, error));
    if (ps_hub_is_listed(remote->files, PS_HUB_WEIGHTS))
        return PS_OK;
    PS_TRY(fetch_object(&remote->session, PS_HUB_WEIGHTS_INDEX, &remote->model.index, error));
    json_object *shards;
    PS_TRY(ps_hub_name_shards(remote->model.index, &shards, error));
    const ps_status status = ps_hub_check_shards(remote->files, shards, error);
    json_object_put(shards);
    return status;
}

ps_status ps_hub_remote_create(const ps_settings *settings, const ps_hub_repository *repository,
                               const char *revision, const char *name, ps_remote_model **remote,
                               bool *answered, ps_error *error)
{
    *answered = false;
    hub_model *created = calloc(1, sizeof *created);
    if (!created)
        return PS_FAIL_MEMORY(error);
    created->model = (ps_remote_model){.name = name, .read_start = read_start};
    created->repository = *repository;
    created->session = (ps_hub_session){.settings = settings, .repository = &created->repository};
    ps_status status = ps_hub_client_create(settings, &created->session.client, error);
    if (status == PS_OK)
        status = ps_hub_request_listing(&created->session, revision, &created->files, error);
    *answered = status == PS_OK;
    if (status == PS_OK)
        status = ps_hub_choose(repository, created->files, &created->model.gguf, error);
    if (status == PS_OK && !created->model.gguf)
        status = fetch_config_and_index(created, error);
    if (status == PS_OK)
        *remote = &created->model;
    else
        ps_hub_remote_destroy(&created->model);
    return status;
}

void ps_hub_remote_destroy(ps_remote_model *remote)
{
    if (!remote)
        return;
    hub_model *whole = (hub_model *)remote;
    json_object_put(remote->config);
    json_object_put(remote->index);
    json_object_put(whole->files);
    ps_hub_client_destroy(whole->session.client);
    ps_buffer_free(&whole->start);
    free(whole);
}
