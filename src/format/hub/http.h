/* Requests to the hub: its token, redirects, retries, and its refusals in words. */
#ifndef PS_FORMAT_HUB_HTTP_H
#define PS_FORMAT_HUB_HTTP_H

#include "base/memory.h"
#include "base/settings.h"

typedef struct ps_hub_client ps_hub_client;

/* Makes no connection yet. Fails in offline mode. */
ps_status ps_hub_client_create(const ps_settings *settings, ps_hub_client **client,
                               ps_error *error);
void ps_hub_client_destroy(ps_hub_client *client);

/* What the hub says of a file, not yet checked. */
typedef struct {
    char hash[80];
    int64_t size_bytes; /* negative: not given */
} ps_hub_file_facts;

/* Paths follow the endpoint, without a leading slash, and are already percent-encoded. */
ps_status ps_hub_head(ps_hub_client *client, const char *path, ps_hub_file_facts *facts,
                      ps_error *error);

/* Takes the bytes at `offset`, which follows on from the last call, or is 0 when the server has
 * started again from the beginning. */
typedef ps_status ps_hub_sink(void *user, uint64_t offset, const char *bytes, size_t size,
                              ps_error *error);

/* Passes the content from `offset` on to the sink, resuming when the connection breaks. */
ps_status ps_hub_get(ps_hub_client *client, const char *path, uint64_t offset, ps_hub_sink *sink,
                     void *user, ps_error *error);
/* Reads a file of at most `max_bytes` into an empty buffer, which the caller frees. */
ps_status ps_hub_get_text(ps_hub_client *client, const char *path, size_t max_bytes,
                          ps_buffer *text, ps_error *error);
/* Extends `start`, which holds the start of a file, to `size` bytes or to the file's end. It takes
 * no more, even from a server that ignores the range. `file_size` is negative when not given. */
ps_status ps_hub_get_start(ps_hub_client *client, const char *path, size_t size, ps_buffer *start,
                           int64_t *file_size, ps_error *error);

#endif
