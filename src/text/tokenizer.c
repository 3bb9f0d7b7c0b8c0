#include <malloc.h>
#include <stdlib.h>

#include "base/file.h"
#include "text/tokenizer/pipeline.h"

static ps_status check_special_ids(const ps_buffer *list, int32_t size, ps_error *error)
{
    const int32_t *ids = (const int32_t *)list->data;
    for (size_t i = 0; i < list->size / sizeof *ids; i++)
        if (ids[i] >= size)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "the special token id %d is beyond the %d tokens", ids[i], size);
    return PS_OK;
}

/* Builds the tables that follow from what a reader filled in. */
static ps_status prepare(ps_tokenizer *tokenizer, ps_error *error)
{
    for (int byte = 0; byte < 256; byte++) {
        char token[sizeof "<0xFF>"];
        snprintf(token, sizeof token, "<0x%02X>", byte);
        tokenizer->byte_ids[byte] = ps_vocabulary_find(&tokenizer->vocabulary, ps_slice_of(token));
    }
    tokenizer->size = tokenizer->vocabulary.size;
    for (int32_t i = 0; i < tokenizer->added.spellings.size; i++)
        tokenizer->size = PS_MAX(tokenizer->size, tokenizer->added.tokens[i].id + 1);
    PS_TRY(check_special_ids(&tokenizer->ids_before, tokenizer->size, error));
    PS_TRY(check_special_ids(&tokenizer->ids_after, tokenizer->size, error));
    PS_TRY(ps_added_prepare(tokenizer, error));
    return tokenizer->model == PS_TOKENIZER_BPE ? ps_bpe_prepare(tokenizer, error)
                                                : ps_unigram_prepare(tokenizer, error);
}

ps_status ps_tokenizer_load(const char *folder, ps_tokenizer **tokenizer, ps_error *error)
{
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer)
        return PS_FAIL_MEMORY(error);
    const ps_path path = ps_path_join(folder, "tokenizer.json");
    ps_buffer text = {0};
    ps_status status = ps_file_read_text(path.text, &text, error);
    if (status == PS_OK &&
        (ps_tokenizer_read_json(*tokenizer, ps_slice_of_buffer(&text), error) != PS_OK ||
         prepare(*tokenizer, error) != PS_OK))
        status = ps_error_prefix(error, "%s", path.text);
    ps_buffer_free(&text);
    if (status != PS_OK) {
        ps_tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    malloc_trim(0); /* or the arrays that were outgrown stay resident beside the weights */
    return status;
}

void ps_tokenizer_destroy(ps_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    for (size_t i = 0; i < PS_TOKENIZER_MAX_STEPS; i++) {
        ps_pattern_free(&tokenizer->normalizers[i].pattern);
        ps_pattern_free(&tokenizer->pretokenizers[i].pattern);
    }
    ps_added_free(&tokenizer->added);
    ps_buffer_free(&tokenizer->ids_before);
    ps_buffer_free(&tokenizer->ids_after);
    ps_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer->bpe.merges);
    free(tokenizer->bpe.slots);
    free(tokenizer->unigram.scores);
    ps_prefix_index_free(&tokenizer->unigram.index);
    ps_arena_free(&tokenizer->arena);
    free(tokenizer);
}

int32_t ps_tokenizer_size(const ps_tokenizer *tokenizer)
{
    return tokenizer->size;
}

int32_t ps_tokenizer_find(const ps_tokenizer *tokenizer, const char *token)
{
    const int32_t index = ps_vocabulary_find(&tokenizer->added.spellings, ps_slice_of(token));
    return index >= 0 ? tokenizer->added.tokens[index].id
                      : ps_vocabulary_find(&tokenizer->vocabulary, ps_slice_of(token));
}

bool ps_tokenizer_has_bytes(const ps_tokenizer *tokenizer, ps_slice text)
{
    for (size_t i = 0; i < text.size; i++)
        if (tokenizer->byte_ids[(unsigned char)text.data[i]] < 0)
            return false;
    return tokenizer->byte_fallback;
}

ps_status ps_encoding_refuse(ps_encoding *encoding, ps_slice text)
{
    return PS_FAIL(encoding->error, PS_ERROR_ARGUMENT,
                   "the tokenizer has no token for \"%.*s\" and no unknown token",
                   PS_SLICE_SHOWN(text));
}

static void free_workspace(ps_encoding *encoding)
{
    for (size_t i = 0; i < encoding->tokenizer->n_pretokenizers; i++) {
        ps_matcher_free(&encoding->matchers[i]);
        ps_buffer_free(&encoding->rewritten[i]);
    }
    ps_matcher_free(&encoding->word_matcher);
    free(encoding->scratch);
}

ps_status ps_tokenizer_encode(const ps_tokenizer *tokenizer, const char *text, size_t size,
                              bool add_special, int32_t **ids, size_t *n_ids, ps_error *error)
{
    *ids = NULL;
    *n_ids = 0;
    const ps_slice whole = {size ? text : "", size};
    const size_t valid = ps_utf8_valid_size(whole);
    if (valid < size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the text is not valid UTF-8 at byte %zu", valid);
    ps_encoding encoding = {.tokenizer = tokenizer, .error = error};
    if (add_special)
        ps_slice_append(&encoding.ids, ps_slice_of_buffer(&tokenizer->ids_before));
    ps_status status = ps_added_encode(&encoding, whole);
    if (add_special)
        ps_slice_append(&encoding.ids, ps_slice_of_buffer(&tokenizer->ids_after));
    free_workspace(&encoding);
    if (status == PS_OK && encoding.ids.failed)
        status = PS_FAIL_MEMORY(error);
    if (status != PS_OK) {
        ps_buffer_free(&encoding.ids);
        return status;
    }
    *ids = (int32_t *)encoding.ids.data;
    *n_ids = encoding.ids.size / sizeof **ids;
    return PS_OK;
}
