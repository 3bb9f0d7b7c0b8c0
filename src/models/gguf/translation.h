/* A GGUF model in the terms of its family's file: the config that its metadata stands for, and its
 * tensors under their published or MLX names. Errors are sticky, as in format/config.h. */
#ifndef PS_MODELS_GGUF_TRANSLATION_H
#define PS_MODELS_GGUF_TRANSLATION_H

#include "format/gguf.h"

typedef struct {
    ps_gguf *gguf;
    const struct ps_gguf_architecture *architecture;
    ps_config metadata;                 /* the architecture's keys, without its name before them */
    int32_t width, n_layers, head_size; /* the layers are the target's, without an MTP layer */

    json_object *config;
    ps_checkpoint *checkpoint; /* the caller may take it */
    bool *dropped;             /* for each tensor, until they are renamed */
    json_object *own_names;    /* the file's, by the config's keys and the tensors' new names */
} ps_translation;

/* `path` is unused with `remote`. The caller frees the translation, whatever the result. */
ps_status ps_translation_open(const char *path, struct ps_remote_model *remote,
                              ps_translation *model, ps_error *error);
/* Puts the file's own names of keys and tensors into a message of the family's. */
void ps_translation_reword(const ps_translation *translation, ps_error *error);
void ps_translation_free(ps_translation *translation);

#endif
