/* The parts of tokenizer.json around the model. */
#ifndef PS_TEXT_TOKENIZER_READ_STEPS_H
#define PS_TEXT_TOKENIZER_READ_STEPS_H

#include "base/json.h"
#include "text/tokenizer/pipeline.h"

/* Reads the added tokens, normalizer, pre-tokenizer, post-processor and decoder in `root`, the
 * file's object. The model's vocabulary is already read. */
ps_status ps_tokenizer_read_steps(ps_tokenizer *tokenizer, const json_object *root,
                                  ps_error *error);

/* read_frames.c: a post-processor of this type. */
ps_status ps_tokenizer_read_frames(ps_tokenizer *tokenizer, const json_object *processor,
                                   const char *type, ps_error *error);

/* Leaves `flag` as it is when the member is absent or null. */
ps_status ps_tokenizer_read_flag(const json_object *object, const char *key, bool *flag,
                                 ps_error *error);
/* The member's text, which lasts as long as the object. */
ps_status ps_tokenizer_read_text(const json_object *object, const char *key, ps_slice *text,
                                 ps_error *error);

#endif
