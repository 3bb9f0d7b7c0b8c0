/* What translates one of llama.cpp's architectures, and the pieces that they share. */
#ifndef PS_MODELS_GGUF_ARCHITECTURE_H
#define PS_MODELS_GGUF_ARCHITECTURE_H

#include "models/family.h"
#include "models/gguf/translation.h"

/* A module or a tensor. A layer's is written without "blk.N", so it starts with a dot. A # in both
 * names stands for a number. A table ends with a zeroed entry. */
typedef struct {
    const char *own, *published;
} ps_tensor_rename;

typedef struct ps_gguf_architecture {
    const char *name, *model_type;
    /* Adds to the keys that all have, and drops the tensors that have no use. It sees the tensors
     * under their own names. */
    void (*describe)(ps_translation *model);
    const ps_tensor_rename *renames; /* these come before Llama's */
    const char *layer_prefix;        /* NULL: "model.layers.#." */
    bool pairs_rows;                 /* the two halves of each query and key head alternate */
    bool gates_attention;            /* as Qwen3-Next does */
    bool has_mtp;                    /* its family runs an MTP layer */
    bool is_encoder;
} ps_gguf_architecture;

/* decoders.c, hybrids.c and latents.c each have a table of them, which ends with a zeroed entry. */
extern const ps_gguf_architecture ps_gguf_decoders[], ps_gguf_hybrids[], ps_gguf_latents[];

/* ---- keys.c ---- */

/* A key of the architecture, and the config's. `fallback` is JSON, or NULL to leave an absent key
 * to the family. A table ends with a zeroed entry. */
typedef struct {
    const char *own, *published, *fallback;
} ps_key_rename;

/* A list with one value for some layers and 0 for the others gives that value. */
void ps_translate_keys(ps_translation *model, const ps_key_rename *keys);
/* Makes messages say `own`, a whole name, for a key of the config or a tensor's new name. */
void ps_translate_name(ps_translation *model, const char *own, const char *published);
/* Sets a key to a value that it takes over, and which is NULL only without memory. Messages name
 * the architecture's key `own` instead, unless that is NULL. */
void ps_translate_set(ps_translation *model, const char *own, const char *published,
                      json_object *value);
void ps_translate_integer(ps_translation *model, const char *own, const char *published,
                          int32_t value);
void ps_translate_real(ps_translation *model, const char *published, double value);
void ps_translate_text(ps_translation *model, const char *published, const char *text);
void ps_translate_flag(ps_translation *model, const char *published, bool value);
/* Sets a flag to whether the file has a tensor whose name ends so. */
void ps_translate_presence(ps_translation *model, const char *published, const char *ending);
/* Takes over both, and returns the longer list. Any of the three is NULL only without memory. */
json_object *ps_translate_append(json_object *list, json_object *item);
/* A key that must be there, for the layers that have it. */
int32_t ps_translate_size(const ps_translation *model, const char *own, int32_t most);
/* Sets the key to a list with `yes` or `no` for each layer. */
void ps_translate_layers(ps_translation *model, const char *published,
                         bool (*test)(const ps_translation *model, int32_t layer), const char *yes,
                         const char *no);
/* The layer's item of a list of flags, or `fallback` without such a list. */
bool ps_translate_layer_flag(const ps_translation *model, const char *own, int32_t layer,
                             bool fallback);
/* DeepSeek's routing, which Nemotron has too. */
void ps_translate_sigmoid_routing(ps_translation *model);
/* The keys that every architecture has, and refusals of those that no family implements. */
void ps_translate_common(ps_translation *model);

/* ---- rope.c ---- */

/* Sets "rope_theta" and "rope_scaling". */
void ps_translate_rope(ps_translation *model);
/* The same, for a rope over a part of each of the usual heads. */
void ps_translate_head_rope(ps_translation *model);
/* After either: a view of the model whose keys are set inside "rope_scaling". */
ps_translation ps_translate_scaling(const ps_translation *model);

/* ---- tensors.c ---- */

/* By its own name. */
const ps_tensor *ps_translate_find(const ps_translation *model, const char *format, ...)
    PS_PRINTF(2);
bool ps_translate_has_any(const ps_translation *model, const char *ending);
/* Drops the tensors whose own names start so. */
void ps_translate_drop(ps_translation *model, const char *format, ...) PS_PRINTF(2);
/* Splits the tensors that the converter joined, and renames all. */
void ps_translate_tensors(ps_translation *model);
/* The own name of a tensor that the file lacks. False if none would get this name. */
bool ps_translate_back(const ps_translation *model, const char *published, ps_name *own);

#endif
