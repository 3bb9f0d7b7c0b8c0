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

/* The longest token that is `prefix` and then the text's first `*size` bytes. -1 if there is none,
 * or the budget is spent. */
static int32_t find_longest(ps_encoder *encoder, ps_slice prefix, ps_slice text, size_t *size)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    *size = PS_MIN(text.size, tokenizer->wordpiece.max_token_bytes);
    memcpy(encoder->scratch, prefix.data, prefix.size);
    memcpy(encoder->scratch + prefix.size, text.data, *size);
    for (; *size; --*size) {
        if (*size < text.size && ps_utf8_is_continuation(text.data[*size]))
            continue;
        const ps_slice token = {encoder->scratch, prefix.size + *size};
        if (!ps_budget_take(&encoder->budget, 1 + token.size / 4))
            break;
        const int32_t id = ps_vocabulary_find(&tokenizer->vocabulary, token);
        if (id >= 0)
            return id;
    }
    return -1;
}

/* Emits the word's tokens, unless some part of it has none. */
static bool spell(ps_encoder *encoder, ps_slice word)
{
    const ps_wordpiece *model = &encoder->tokenizer->wordpiece;
    const size_t n_earlier_bytes = encoder->ids.size;
    for (size_t at = 0, size; at < word.size; at += size) {
        const int32_t id = find_longest(encoder, at ? model->prefix : ps_slice_of(""),
                                        ps_slice_cut(word, at, word.size), &size);
        if (id < 0) {
            ps_buffer_truncate(&encoder->ids, n_earlier_bytes);
            return false;
        }
        ps_encoder_emit(encoder, id);
    }
    return true;
}

ps_status ps_wordpiece_encode(ps_encoder *encoder, ps_slice text)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    const ps_wordpiece *model = &tokenizer->wordpiece;
    if (!ps_array_reserve(&encoder->scratch, &encoder->scratch_capacity,
                          model->prefix.size + model->max_token_bytes + 1, 1))
        return PS_FAIL_MEMORY(encoder->error);
    if (count_characters(text) <= model->max_word_characters && spell(encoder, text))
        return PS_OK;
    PS_TRY(ps_encoder_check_budget(encoder)); /* it may be why the word wasn't spelled */
    if (tokenizer->unknown_id < 0)
        return ps_encoder_refuse(encoder, text);
    ps_encoder_emit(encoder, tokenizer->unknown_id);
    return PS_OK;
}
