/* The WordPiece model: from a word's start, the longest token that fits, again and again. A word
 * that can't be spelled so is one unknown token. */
#include "text/tokenizer/pipeline.h"

void ps_wordpiece_prepare(ps_tokenizer *tokenizer)
{
    ps_wordpiece *model = &tokenizer->wordpiece;
    for (int32_t id = 0; id < tokenizer->vocabulary.size; id++)
        model->max_token_bytes =
            PS_MAX(model->max_token_bytes, ps_vocabulary_token(&tokenizer->vocabulary, id).size);
}

static size_t count_characters(ps_slice text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += !ps_utf8_is_continuation(text.data[i]);
    return count;
}

/* The longest token that is `prefix` and then the text's first `*size` bytes, or -1. */
static int32_t find_longest(ps_encoding *encoding, ps_slice prefix, ps_slice text, size_t *size)
{
    const ps_tokenizer *tokenizer = encoding->tokenizer;
    *size = PS_MIN(text.size, tokenizer->wordpiece.max_token_bytes);
    memcpy(encoding->scratch, prefix.data, prefix.size);
    memcpy(encoding->scratch + prefix.size, text.data, *size);
    for (; *size; --*size) {
        if (*size < text.size && ps_utf8_is_continuation(text.data[*size]))
            continue;
        const ps_slice token = {encoding->scratch, prefix.size + *size};
        const int32_t id = ps_vocabulary_find(&tokenizer->vocabulary, token);
        if (id >= 0)
            return id;
    }
    return -1;
}

/* Emits the word's tokens, unless some part of it has none. */
static bool spell(ps_encoding *encoding, ps_slice word)
{
    const ps_wordpiece *model = &encoding->tokenizer->wordpiece;
    const size_t n_earlier_bytes = encoding->ids.size;
    for (size_t at = 0, size; at < word.size; at += size) {
        const int32_t id = find_longest(encoding, at ? model->prefix : ps_slice_of(""),
                                        ps_slice_cut(word, at, word.size), &size);
        if (id < 0) {
            ps_buffer_truncate(&encoding->ids, n_earlier_bytes);
            return false;
        }
        ps_encoding_emit(encoding, id);
    }
    return true;
}

ps_status ps_wordpiece_encode(ps_encoding *encoding, ps_slice text)
{
    const ps_tokenizer *tokenizer = encoding->tokenizer;
    const ps_wordpiece *model = &tokenizer->wordpiece;
    if (!ps_array_reserve(&encoding->scratch, &encoding->scratch_capacity,
                          model->prefix.size + model->max_token_bytes + 1, 1))
        return PS_FAIL_MEMORY(encoding->error);
    if (count_characters(text) <= model->max_word_characters && spell(encoding, text))
        return PS_OK;
    if (tokenizer->unknown_id < 0)
        return ps_encoding_refuse(encoding, text);
    ps_encoding_emit(encoding, tokenizer->unknown_id);
    return PS_OK;
}
