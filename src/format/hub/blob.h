/* Bringing one file of a commit into the cache. */
#ifndef PS_FORMAT_HUB_BLOB_H
#define PS_FORMAT_HUB_BLOB_H

#include "format/hub/cache.h"
#include "format/hub/http.h"

/* The download of one commit. */
typedef struct {
    const ps_settings *settings;
    const ps_hub_repository *repository;
    ps_hub_client *client;
    ps_hub_commit commit;
    ps_path snapshot;
} ps_hub_session;

typedef struct {
    const char *name;
    ps_hub_file_facts facts;
} ps_hub_file;

/* The path of one of the commit's files, after the endpoint. */
ps_path ps_hub_url_path(const ps_hub_session *session, const char *name);
/* Asks the hub for the named file's hash and size, and checks their form. */
ps_status ps_hub_describe(const ps_hub_session *session, ps_hub_file *file, ps_error *error);
/* How much of the file is not yet on disk. */
uint64_t ps_hub_missing_bytes(const ps_hub_session *session, const ps_hub_file *file);
/* Downloads what is missing, verifies the whole, and only then links it into the snapshot. */
ps_status ps_hub_fetch(const ps_hub_session *session, const ps_hub_file *file, ps_error *error);

#endif
