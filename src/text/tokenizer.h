/* Text to token ids and back, driven by a model's tokenizer.json or GGUF metadata. */
#ifndef PS_TEXT_TOKENIZER_H
#define PS_TEXT_TOKENIZER_H

#include "base/memory.h"

/* Immutable once loaded: any number of threads may share one. */
typedef struct ps_tokenizer ps_tokenizer;

/* `folder` may be a GGUF file. */
ps_status ps_tokenizer_load(const char *folder, ps_tokenizer **tokenizer, ps_error *error);
void ps_tokenizer_destroy(ps_tokenizer *tokenizer);
/* Whether this is a GGUF file that says it has no tokenizer, as those made for benchmarks do. */
bool ps_tokenizer_is_left_out(const char *folder);

/* One more than the largest id. A model's vocab_size is often larger. */
int32_t ps_tokenizer_size(const ps_tokenizer *tokenizer);
/* The id of the token spelled exactly so, or -1. */
int32_t ps_tokenizer_find(const ps_tokenizer *tokenizer, const char *token);
/* The tokens that end a reply, as far as a GGUF file's vocabulary shows. Some may be repeated. */
const int32_t *ps_tokenizer_stop_ids(const ps_tokenizer *tokenizer, size_t *count);
/* Whether a reply's text leaves the token out. */
bool ps_tokenizer_is_special(const ps_tokenizer *tokenizer, int32_t id);
/* Appends the bytes that the token stands for in the middle of a text, which may be only part of a
 * character. A special token gives its spelling, and an id that has no token gives nothing. */
void ps_tokenizer_token_bytes(const ps_tokenizer *tokenizer, int32_t id, ps_buffer *bytes);

/* `add_special` adds the post-processor's tokens (BOS). Invalid UTF-8 is refused. free() the ids.
 */
ps_status ps_tokenizer_encode(const ps_tokenizer *tokenizer, const char *text, size_t size,
                              bool add_special, int32_t **ids, size_t *n_ids, ps_error *error);

/* A text, or a pair of texts, with the post-processor's tokens. */
typedef struct {
    int32_t *ids; /* [n_ids]; free() them */
    size_t n_ids;
    size_t second_at; /* the type id is 0 before this position and 1 from it on; n_ids if all 0 */
    size_t n_dropped; /* tokens of the texts that were cut off */
} ps_segments;

/* `second` is NULL for a single text. Unless `max_ids` is 0, the texts lose their ends, the longer
 * one first, until all fits; the post-processor's tokens stay. */
ps_status ps_tokenizer_encode_segments(const ps_tokenizer *tokenizer, const char *first,
                                       size_t first_size, const char *second, size_t second_size,
                                       size_t max_ids, ps_segments *segments, ps_error *error);

/* Turns one sequence's ids into text as they arrive. */
typedef struct ps_detokenizer ps_detokenizer;

/* `continues_text` is set when the ids follow a prompt's text, so that the first token keeps the
 * leading space that the start of a text loses. NULL without memory. */
ps_detokenizer *ps_detokenizer_create(const ps_tokenizer *tokenizer, bool continues_text,
                                      bool skip_special);
void ps_detokenizer_destroy(ps_detokenizer *detokenizer);
/* Appends the whole characters that `id` completes. An id that has no token adds nothing. A run of
 * <0xNN> tokens is complete when another token follows it. */
void ps_detokenizer_push(ps_detokenizer *detokenizer, int32_t id, ps_buffer *text);
/* Appends what was held back, with U+FFFD for an unfinished character. */
void ps_detokenizer_finish(ps_detokenizer *detokenizer, ps_buffer *text);

#endif
