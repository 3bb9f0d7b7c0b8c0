/* GGUF files, versions 2 and 3: their names, metadata and tensors. Wherever a model has a `folder`,
 * that may be the path of such a file, or of the first part of a split one. */
#ifndef PS_FORMAT_GGUF_H
#define PS_FORMAT_GGUF_H

#include "base/file.h"
#include "format/checkpoint.h"
#include "format/config.h"

/* ---- Names ---- */

/* Whether a model's path stands for a GGUF file: it is no folder, and either ends in .gguf or
 * starts as such files do. */
bool ps_path_is_gguf(const char *path);
bool ps_gguf_has_extension(const char *name);
/* Of a name that ends like -00002-of-00003.gguf, the 3, and the 2 in `part` unless that is NULL.
 * Any other name gives 0 for both. */
int32_t ps_gguf_name_parts(const char *name, int32_t *part);
/* The name or path of another part, counted from 1. A name without parts stays as it is. */
ps_path ps_gguf_part_name(const char *name, int32_t part);
/* The model that an existing path stands for. Any part of a split file gives the first. A folder
 * without safetensors gives its one GGUF model, if it has any. Any other folder gives itself. */
ps_status ps_gguf_locate(const char *path, ps_path *model, ps_error *error);

/* ---- Metadata ---- */

typedef struct ps_gguf ps_gguf;
struct ps_remote_model;

/* Reads and checks the keys of one file, in some 30 ms for the largest vocabularies. It doesn't
 * look at the tensors. */
ps_status ps_gguf_open(const char *path, ps_gguf **gguf, ps_error *error);
/* The same for the remote model's `gguf`. It borrows `remote`. */
ps_status ps_gguf_open_remote(struct ps_remote_model *remote, ps_gguf **gguf, ps_error *error);
void ps_gguf_destroy(ps_gguf *gguf);
/* What the file is, if one of the things that lie beside models: "a LoRA adapter". Else NULL. */
const char *ps_gguf_other_kind(const ps_gguf *gguf);

/* The metadata as one flat object under the file's own keys, "tokenizer.ggml.bos_token_id" and so
 * on, for config.h's readers. It lasts as long as `gguf`, and this clears the error's code. A long
 * list appears only as {"items": COUNT}. */
ps_config ps_gguf_config(const ps_gguf *gguf, ps_error *error);

/* A list of any length, where it lies in the header. */
typedef struct {
    size_t count;
    uint32_t type;
    const uint8_t *next;
} ps_gguf_list;

/* Not zero-terminated, and not always UTF-8. */
typedef struct {
    const char *bytes;
    size_t size;
} ps_gguf_string;

/* A key that is absent gives an empty list, and one of another kind fails. */
ps_status ps_gguf_strings(const ps_gguf *gguf, const char *key, ps_gguf_list *list,
                          ps_error *error);
/* Of any type of integer, float or flag. */
ps_status ps_gguf_numbers(const ps_gguf *gguf, const char *key, ps_gguf_list *list,
                          ps_error *error);
/* Each may be called `count` times on a list of its kind. Copy the list to walk it again. */
ps_gguf_string ps_gguf_next_string(ps_gguf_list *list);
double ps_gguf_next_number(ps_gguf_list *list);

/* ---- Tensors ---- */

/* Those of all parts, under the file's own names and with the outermost axis first. Only once. */
ps_status ps_gguf_open_tensors(ps_gguf *gguf, ps_checkpoint **checkpoint, ps_error *error);

#endif
