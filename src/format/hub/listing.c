#include "format/hub/listing.h"

#include <string.h>

#include "base/json_edit.h"

enum { MAX_LISTING_BYTES = 64 << 20 };

static ps_status request(ps_hub_session *session, const char *revision, json_object **listing,
                         ps_error *error)
{
    ps_buffer path = {0}, text = {0};
    ps_buffer_printf(&path, "api/models/%s/revision/", session->repository->name);
    for (const char *c = revision; *c; c++)
        ps_buffer_printf(&path, *c == '/' ? "%%%02X" : "%c", *c);
    ps_status status =
        path.failed ? PS_FAIL_MEMORY(error)
                    : ps_hub_get_text(session->client, path.data, MAX_LISTING_BYTES, &text, error);
    ps_error fault;
    if (status == PS_OK && ps_json_parse(text.data, text.size, listing, &fault) == PS_ERROR_MEMORY)
        status = PS_FAIL_MEMORY(error);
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

ps_status ps_hub_request_listing(ps_hub_session *session, const char *revision, json_object **files,
                                 ps_error *error)
{
    json_object *listing = NULL;
    *files = json_object_new_object();
    ps_status status = *files ? request(session, revision, &listing, error) : PS_FAIL_MEMORY(error);
    json_object *siblings = ps_json_get(listing, "siblings");
    for (size_t i = 0; status == PS_OK && i < ps_json_length(siblings); i++) {
        const char *name = ps_json_get_string(json_object_array_get_idx(siblings, i), "rfilename");
        if (name && !ps_json_add_or_null(*files, name, NULL))
            status = PS_FAIL_MEMORY(error);
    }
    json_object_put(listing);
    return status;
}
