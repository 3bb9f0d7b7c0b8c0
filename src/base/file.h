/* Paths, and reading and writing small files. */
#ifndef PS_BASE_FILE_H
#define PS_BASE_FILE_H

#include <limits.h>
#include <stdio.h>

#include "base/memory.h"

enum { PS_TEXT_FILE_MAX_BYTES = 256 << 20 };

typedef struct {
    char text[PATH_MAX];
} ps_path;

/* FOLDER/NAME. One that is too long is cut at a length that the system refuses. */
ps_path ps_path_join(const char *folder, const char *name);
/* Replaces a leading ~ with `home` or, when that is NULL, with the account's home folder. */
ps_status ps_path_expand_home(const char *home, const char *text, ps_path *path, ps_error *error);
/* Also true of a link that leads nowhere, so that reading it reports the fault. */
bool ps_path_exists(const char *path);
bool ps_path_is_folder(const char *path);

/* Reads a text file into an empty buffer, as UTF-8 without a byte-order mark (encoding.h). Messages
 * name the file. The caller frees the buffer, whatever the result. */
ps_status ps_file_read_text(const char *path, ps_buffer *text, ps_error *error);
ps_status ps_stream_read_text(FILE *stream, const char *name, ps_buffer *text, ps_error *error);
/* The same for a text that is used as a C string, which a zero byte would silently cut short. */
ps_status ps_file_read_string(const char *path, ps_buffer *text, ps_error *error);

/* Writes a draft beside the file and renames it, so that a failure leaves the file as it was. A
 * link is followed, and a pipe or device is written in place. */
ps_status ps_file_replace(const char *path, const char *text, ps_error *error);

#endif
