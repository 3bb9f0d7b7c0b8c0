/* What `embed` and `rerank` share: their texts, the model, and the texts' tokens. */
#ifndef PS_CLI_TEXTS_H
#define PS_CLI_TEXTS_H

#include "base/json.h"
#include "base/settings.h"
#include "text/tokenizer/unicode.h"

typedef struct {
    ps_slice text;
    size_t number; /* of its line, or among the flags; from 1 */
} ps_given_text;

/* Starts as {0}. */
typedef struct {
    const char *source; /* the file that the texts are the lines of, or NULL for flags */
    ps_buffer file;
    ps_given_text *given;
    size_t count, capacity;

    ps_engine *engine;
    ps_input *inputs; /* [count] */
    size_t n_tokens;
} ps_texts;

/* Reads the texts, loads a model that has this use, and encodes them: for a reranker, each with the
 * settings' query. The caller frees `texts`, whatever the result. */
ps_status ps_texts_open(const ps_settings *settings, ps_use use, ps_texts *texts, ps_error *error);
void ps_texts_free(ps_texts *texts);
/* The "usage" of the server's replies. */
json_object *ps_texts_usage(const ps_texts *texts);

#endif
