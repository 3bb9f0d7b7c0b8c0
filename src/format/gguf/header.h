/* One GGUF file's header, which is read as far as it is parsed. */
#ifndef PS_FORMAT_GGUF_HEADER_H
#define PS_FORMAT_GGUF_HEADER_H

#include "format/gguf.h"

/* The largest vocabularies take a fifth of this. */
enum { PS_GGUF_MAX_HEADER_BYTES = 64 << 20 };

struct ps_gguf {
    ps_path path;                   /* in messages */
    struct ps_remote_model *remote; /* or NULL */
    const char *name;               /* `path`, or if remote its end */
    int file;                       /* negative if remote, and once a checkpoint has it */
    uint64_t file_size, n_tensors;

    uint8_t *bytes; /* the file's first `n_read` */
    size_t n_read, n_parsed;

    json_object *metadata;
    json_object *list_offsets; /* by key, where a list's type and count are in `bytes` */
};

/* `name` is a path, or a file of `remote`. Afterwards the tensors' records come next. */
ps_status ps_gguf_open_part(const char *name, struct ps_remote_model *remote, ps_gguf **gguf,
                            ps_error *error);

/* These take the header's next bytes. Their messages don't name the file. */
ps_status ps_gguf_take(ps_gguf *gguf, void *bytes, size_t size, ps_error *error);
/* The name of a key or a tensor. */
ps_status ps_gguf_take_name(ps_gguf *gguf, char *name, size_t capacity, ps_error *error);

#endif
