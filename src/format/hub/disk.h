/* What the hub's cache does with the file system. Messages name the path. */
#ifndef PS_FORMAT_HUB_DISK_H
#define PS_FORMAT_HUB_DISK_H

#include <errno.h>
#include <fts.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/settings.h"

#define PS_FAIL_ERRNO(error, path) PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(errno))

/* The size of the regular file at `path`, through any links, or -1. */
int64_t ps_disk_file_size(const char *path);
/* An object whose keys are the paths, within `folder` and in order, of the regular files and the
 * links to such. NULL without memory. */
json_object *ps_disk_list_files(const char *folder);
/* Walks a folder in order of name, following no link inside it. NULL without memory. */
FTS *ps_disk_open_walk(const char *folder);
/* Creates the folders that lead to `path`. */
ps_status ps_disk_make_parents(const char *path, ps_error *error);
/* Writes a small file, making its folders. */
ps_status ps_disk_write(const char *path, const char *text, ps_error *error);
/* Deletes a folder and all in it. Links are deleted, never followed. */
ps_status ps_disk_remove_tree(const char *path, ps_error *error);
/* Waits for the lock file that huggingface_hub also takes. Closing `file` releases it. */
ps_status ps_disk_lock(const ps_settings *settings, const char *path, int *file, ps_error *error);

#endif
