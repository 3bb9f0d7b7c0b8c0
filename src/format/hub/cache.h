/* Names, and the cache's layout, which is huggingface_hub's:
 *
 *   models--OWNER--NAME/refs/REVISION           holds a commit
 *                      /blobs/HASH              a file's content
 *                      /snapshots/COMMIT/FILE   a relative link to its blob
 *                      /.no_exist/COMMIT/FILE   records that the commit has no such file
 *                      /trees/COMMIT.json       the commit's files; only read here
 *                      /.listings/COMMIT.json   the same, which only Penstock writes and reads
 *   .locks/models--OWNER--NAME/HASH.lock
 */
#ifndef PS_FORMAT_HUB_CACHE_H
#define PS_FORMAT_HUB_CACHE_H

#include "format/hub.h"

#define PS_HUB_REPOSITORY_PREFIX "models--"

enum { PS_HUB_SHA1_DIGITS = 40, PS_HUB_SHA256_DIGITS = 64 };

typedef struct {
    char name[200];  /* OWNER/NAME */
    char quant[200]; /* or empty */
    char revision[200];
    bool has_revision; /* otherwise it is "main" */
    ps_path cache, folder, locks;
} ps_hub_repository;

typedef struct {
    char text[PS_HUB_SHA1_DIGITS + 1];
} ps_hub_commit;

ps_status ps_hub_cache_folder(const ps_settings *settings, ps_path *folder, ps_error *error);
ps_status ps_hub_token_path(const ps_settings *settings, ps_path *path, ps_error *error);

/* The number of parts between slashes, or 0 unless each is safe as a file name and in a URL. */
int ps_hub_count_safe_parts(const char *text);
bool ps_hub_is_name(const char *text);
bool ps_hub_is_hash(const char *text, size_t n_digits);
/* Checks the name and works out its paths. Creates nothing. */
ps_status ps_hub_locate(const ps_settings *settings, const char *text,
                        ps_hub_repository *repository, ps_error *error);
/* REPOSITORY/AREA/NAME, as in ("snapshots", commit). */
ps_path ps_hub_path(const ps_hub_repository *repository, const char *area, const char *name);

/* The commit that a revision is, or stood for when last seen; empty when the cache doesn't say.
 * Only a lack of memory fails. */
ps_status ps_hub_read_ref(const ps_hub_repository *repository, const char *revision,
                          ps_hub_commit *commit, ps_error *error);
ps_status ps_hub_write_ref(const ps_hub_repository *repository, const char *commit,
                           ps_error *error);

#endif
