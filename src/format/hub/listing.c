#include "format/hub/listing.h"

#include <string.h>

enum { MAX_LISTING_BYTES = 64 << 20 };

ps_status ps_hub_request_listing(ps_hub_session *session, const char *revision,
                                 json_object **listing, ps_error *error)
{
    ps_buffer path = {0}, text = {0};
    ps_buffer_printf(&path, "api/models/%s/revision/", session->repository->name);
    for (const char *c = revision; *c; c++)
        ps_buffer_printf(&path, *c == '/' ? "%%%02X" : "%c", *c);
    ps_status status =
        path.failed ? PS_FAIL_MEMORY(error)
                    : ps_hub_get_text(session->client, path.data, MAX_LISTING_BYTES, &text, error);
    ps_error ignored;
    if (status == PS_OK && text.size > 0)
        ps_json_parse(text.data, text.size, listing, &ignored);
    ps_buffer_free(&path);
    ps_buffer_free(&text);
    PS_TRY(status);

    const char *commit = ps_json_get_string(*listing, "sha");
    if (!ps_hub_is_hash(commit, PS_HUB_SHA1_DIGITS))
        return PS_FAIL(error, PS_ERROR_NETWORK, "the answer from %s names no commit",
                       session->settings->hub_endpoint);
    snprintf(session->commit.text, sizeof session->commit.text, "%s", commit);
    session->snapshot = ps_hub_path(session->repository, "snapshots", commit);
    return PS_OK;
}

bool ps_hub_is_listed(json_object *listing, const char *name)
{
    json_object *files = ps_json_get(listing, "siblings");
    for (size_t i = 0; i < ps_json_length(files); i++) {
        const char *listed = ps_json_get_string(json_object_array_get_idx(files, i), "rfilename");
        if (listed && !strcmp(listed, name))
            return true;
    }
    return false;
}

ps_status ps_hub_check_is_model(json_object *listing, ps_error *error)
{
    if (!ps_hub_is_listed(listing, PS_HUB_WEIGHTS) &&
        !ps_hub_is_listed(listing, PS_HUB_WEIGHTS_INDEX))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the model has no " PS_HUB_WEIGHTS " or " PS_HUB_WEIGHTS_INDEX);
    for (const ps_hub_small_file *file = ps_hub_small_files; file->name; file++)
        if (file->required && !ps_hub_is_listed(listing, file->name))
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no %s", file->name);
    return PS_OK;
}

ps_status ps_hub_check_shards(json_object *listing, json_object *shards, ps_error *error)
{
    json_object_iter shard;
    json_object_object_foreachC(shards, shard)
    {
        if (!ps_hub_is_listed(listing, shard.key))
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           PS_HUB_WEIGHTS_INDEX " names %s, which the hub doesn't have", shard.key);
    }
    return PS_OK;
}
