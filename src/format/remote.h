/* A model whose files are not on this machine: enough of it to build a plan, but not to load one.
 */
#ifndef PS_FORMAT_REMOTE_H
#define PS_FORMAT_REMOTE_H

#include "base/json.h"

typedef struct ps_remote_model ps_remote_model;

struct ps_remote_model {
    const char *name; /* stands for a folder in messages */
    /* The name of its GGUF file in the repository, or of the first part. It then has no `config`.
     */
    const char *gguf;
    json_object *config;
    json_object *index; /* NULL for a model in one file */
    /* Gives a file's size and its first `size` bytes, or all of a shorter file. They last until the
     * next call. */
    ps_status (*read_start)(ps_remote_model *model, const char *file, size_t size,
                            const char **bytes, uint64_t *file_size, ps_error *error);
};

#endif
