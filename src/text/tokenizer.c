#include <stdlib.h>

#include "base/system.h"
#include "format/gguf.h"
#include "text/tokenizer/pipeline.h"

static ps_status check_frame(const ps_frame *frame, int32_t size, ps_error *error)
{
    for (size_t gap = 0; gap < PS_COUNT(frame->gaps); gap++) {
        const int32_t *ids = (const int32_t *)frame->gaps[gap].data;
        for (size_t i = 0; i < frame->gaps[gap].size / sizeof *ids; i++)
            if (ids[i] >= size)
                return PS_FAIL(error, PS_ERROR_FORMAT,
                               "the special token id %d is beyond the %d tokens", ids[i], size);
    }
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
    PS_TRY(check_frame(&tokenizer->single, tokenizer->size, error));
    PS_TRY(check_frame(&tokenizer->pair, tokenizer->size, error));
    PS_TRY(ps_added_prepare(tokenizer, error));
    if (tokenizer->model == PS_TOKENIZER_BPE)
        return ps_bpe_prepare(tokenizer, error);
    if (tokenizer->model == PS_TOKENIZER_UNIGRAM)
        return ps_unigram_prepare(tokenizer, error);
    ps_wordpiece_prepare(tokenizer);
    return PS_OK;
}

static ps_status read_json_file(ps_tokenizer *tokenizer, const char *path, ps_error *error)
{
    ps_buffer text = {0};
    ps_status status = ps_file_read_text(path, &text, error);
    if (status == PS_OK &&
        ps_tokenizer_read_json(tokenizer, ps_slice_of_buffer(&text), error) != PS_OK)
        status = ps_error_prefix(error, "%s", path);
    ps_buffer_free(&text);
    return status;
}

ps_status ps_tokenizer_load(const char *folder, ps_tokenizer **tokenizer, ps_error *error)
{
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer)
        return PS_FAIL_MEMORY(error);
    const bool is_gguf = ps_path_is_gguf(folder);
    const ps_path json = ps_path_join(folder, "tokenizer.json");
    const char *path = is_gguf ? folder : json.text;
    ps_status status = (is_gguf ? ps_tokenizer_read_gguf : read_json_file)(*tokenizer, path, error);
    if (status == PS_OK && prepare(*tokenizer, error) != PS_OK)
        status = ps_error_prefix(error, "%s", path);
    if (status != PS_OK) {
        ps_tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    ps_system_trim_heap(); /* or the arrays that were outgrown stay resident beside the weights */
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
    for (size_t i = 0; i < PS_COUNT(tokenizer->pair.gaps); i++) {
        ps_buffer_free(&tokenizer->single.gaps[i]);
        ps_buffer_free(&tokenizer->pair.gaps[i]);
    }
    ps_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer->bpe.merges);
    free(tokenizer->bpe.slots);
    free(tokenizer->scores);
    ps_buffer_free(&tokenizer->stop_ids);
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

const int32_t *ps_tokenizer_stop_ids(const ps_tokenizer *tokenizer, size_t *count)
{
    *count = tokenizer->stop_ids.size / sizeof(int32_t);
    return (const int32_t *)tokenizer->stop_ids.data;
}

bool ps_tokenizer_has_bytes(const ps_tokenizer *tokenizer, ps_slice text)
{
    for (size_t i = 0; i < text.size; i++)
        if (tokenizer->byte_ids[(unsigned char)text.data[i]] < 0)
            return false;
    return tokenizer->byte_fallback;
}

ps_status ps_encoder_refuse(ps_encoder *encoder, ps_slice text)
{
    return PS_FAIL(encoder->error, PS_ERROR_ARGUMENT,
                   "the tokenizer has no token for \"%.*s\" and no unknown token",
                   PS_SLICE_SHOWN(text));
}

static void free_workspace(ps_encoder *encoder)
{
    for (size_t i = 0; i < encoder->tokenizer->n_pretokenizers; i++) {
        ps_search_free(&encoder->searches[i]);
        ps_buffer_free(&encoder->rewritten[i]);
    }
    ps_search_free(&encoder->word_search);
    free(encoder->scratch);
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
    ps_encoder encoder = {.tokenizer = tokenizer, .error = error, .budget = ps_budget_for(size)};
    if (add_special)
        ps_slice_append(&encoder.ids, ps_slice_of_buffer(&tokenizer->single.gaps[0]));
    ps_status status = ps_added_encode(&encoder, whole);
    if (add_special)
        ps_slice_append(&encoder.ids, ps_slice_of_buffer(&tokenizer->single.gaps[1]));
    free_workspace(&encoder);
    if (status == PS_OK && encoder.ids.failed)
        status = PS_FAIL_MEMORY(error);
    if (status != PS_OK) {
        ps_buffer_free(&encoder.ids);
        return status;
    }
    *ids = (int32_t *)encoder.ids.data;
    *n_ids = encoder.ids.size / sizeof **ids;
    return PS_OK;
}

/* The `longest_first` of tokenizers: two texts that are both too long get half of the room each,
 * and the longer one the odd token. */
static void share_room(size_t *lengths, size_t room)
{
    if (lengths[0] + lengths[1] <= room)
        return;
    const bool longer = lengths[0] <= lengths[1];
    lengths[!longer] = PS_MIN(lengths[!longer], room / 2);
    lengths[longer] = room - lengths[!longer];
}

static ps_status put_in_frame(const ps_frame *frame, int32_t *const *ids, size_t *lengths,
                              size_t max_ids, ps_segments *segments, ps_error *error)
{
    const size_t id_bytes = sizeof **ids, n_whole = lengths[0] + lengths[1];
    const size_t n_special =
        (frame->gaps[0].size + frame->gaps[1].size + frame->gaps[2].size) / id_bytes;
    if (max_ids && max_ids < n_special)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a length of %zu has no room for the tokenizer's %zu special tokens",
                       max_ids, n_special);
    if (max_ids)
        share_room(lengths, max_ids - n_special);
    ps_buffer all = {0};
    for (size_t i = 0; i < PS_COUNT(frame->gaps); i++) {
        ps_slice_append(&all, ps_slice_of_buffer(&frame->gaps[i]));
        if (i < 2 && lengths[i])
            ps_buffer_append(&all, ids[i], lengths[i] * id_bytes);
    }
    if (all.failed) {
        ps_buffer_free(&all);
        return PS_FAIL_MEMORY(error);
    }
    *segments = (ps_segments){
        .ids = (int32_t *)all.data,
        .n_ids = all.size / id_bytes,
        .second_at = frame->gaps[0].size / id_bytes + lengths[0] + frame->n_closing,
        .n_dropped = n_whole - lengths[0] - lengths[1],
    };
    return PS_OK;
}

ps_status ps_tokenizer_encode_segments(const ps_tokenizer *tokenizer, const char *first,
                                       size_t first_size, const char *second, size_t second_size,
                                       size_t max_ids, ps_segments *segments, ps_error *error)
{
    *segments = (ps_segments){0};
    const ps_frame *frame = second ? &tokenizer->pair : &tokenizer->single;
    if (frame->is_unusual)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the tokenizer's template for %s is not supported: the texts must come in "
                       "order, and the type ids may only go from 0 to 1 between them",
                       second ? "a pair of texts" : "a text");
    int32_t *ids[2] = {0};
    size_t lengths[2] = {0};
    ps_status status =
        ps_tokenizer_encode(tokenizer, first, first_size, false, &ids[0], &lengths[0], error);
    if (status == PS_OK && second)
        status =
            ps_tokenizer_encode(tokenizer, second, second_size, false, &ids[1], &lengths[1], error);
    if (status == PS_OK)
        status = put_in_frame(frame, ids, lengths, max_ids, segments, error);
    if (!second || frame->is_one_segment)
        segments->second_at = segments->n_ids;
    free(ids[0]);
    free(ids[1]);
    return status;
}
