/* Putting a tokenizer's steps together, for the readers of every file format. Each call appends to
 * its stage, and fails when that is full. */
#ifndef PS_TEXT_TOKENIZER_STEPS_H
#define PS_TEXT_TOKENIZER_STEPS_H

#include "text/tokenizer/pipeline.h"

#define PS_GPT2_PATTERN                                                                            \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* A step's pattern is the tokenizer's from here on, whatever the result. */
ps_status ps_steps_add_normalizer(ps_tokenizer *tokenizer, ps_normalizer step, ps_error *error);
ps_status ps_steps_add_pretokenizer(ps_tokenizer *tokenizer, ps_pretokenizer step, ps_error *error);
ps_status ps_steps_add_decoder(ps_tokenizer *tokenizer, ps_decoder step, ps_error *error);
/* A pre-tokenizer that splits by a regular expression. */
ps_status ps_steps_add_split(ps_tokenizer *tokenizer, const char *expression,
                             ps_split_behavior behavior, bool invert, ps_error *error);

typedef struct {
    bool clean, space_ideographs, strip_accents, lowercase;
} ps_bert_normalizer;

ps_status ps_steps_add_bert_normalizer(ps_tokenizer *tokenizer, ps_bert_normalizer options,
                                       ps_error *error);
ps_status ps_steps_add_bert_pretokenizer(ps_tokenizer *tokenizer, ps_error *error);
/* The decoders that take the space from before punctuation and English contractions. */
ps_status ps_steps_add_cleanup(ps_tokenizer *tokenizer, ps_error *error);

/* Appends a special token to one of a frame's lists. */
ps_status ps_frame_append(ps_buffer *ids, int64_t id, ps_error *error);

#endif
