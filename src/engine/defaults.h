/* What a model's files and the settings say about generating: where to stop and how to sample. */
#ifndef PS_ENGINE_DEFAULTS_H
#define PS_ENGINE_DEFAULTS_H

#include "base/settings.h"
#include "text/tokenizer.h"

typedef struct {
    int32_t *ids;
    size_t count, capacity;
} ps_stop_ids;

/* Starts as {0}. */
typedef struct {
    ps_stop_ids stop_ids;
    ps_request request; /* without a prompt */
    bool has_seed;      /* else each request draws its own */
    ps_arena memory;    /* the request's biases and breakers */
} ps_defaults;

/* Reads a checkpoint's folder or GGUF file. With a NULL folder and tokenizer, reads only the
 * "config" setting's file, if any. The caller frees the defaults, whatever the result. */
ps_status ps_defaults_read(const ps_settings *settings, const char *folder,
                           const ps_tokenizer *tokenizer, int32_t vocab_size, ps_defaults *defaults,
                           ps_error *error);
void ps_defaults_free(ps_defaults *defaults);

bool ps_stop_ids_contain(const ps_stop_ids *stop_ids, int32_t id);

#endif
