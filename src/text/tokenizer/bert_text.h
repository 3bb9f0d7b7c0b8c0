/* Characters as BERT's normalizer and pre-tokenizer class them in `tokenizers`. */
#ifndef PS_TEXT_TOKENIZER_BERT_TEXT_H
#define PS_TEXT_TOKENIZER_BERT_TEXT_H

#include "text/tokenizer/unicode.h"

/* Unicode's punctuation, and ASCII's symbols. */
bool ps_bert_is_punctuation(int32_t code);
bool ps_bert_is_accent(int32_t code);
/* Appends the text without its control characters, and with a space for any white space. */
void ps_bert_clean(ps_slice text, ps_buffer *out);
/* Appends the text with a space on both sides of each Chinese character. */
void ps_bert_space_ideographs(ps_slice text, ps_buffer *out);

#endif
