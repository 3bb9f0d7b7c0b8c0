/* tokenizer.json: its outline and its model. The vocabulary and merges are read in place, and all
 * else as json-c trees. */
#include <math.h>

#include "base/json_edit.h"
#include "text/tokenizer/json_cursor.h"
#include "text/tokenizer/read_steps.h"

typedef struct {
    ps_tokenizer *tokenizer;
    ps_json_cursor cursor;
    json_object *root, *model; /* without the members that are read in place */
    ps_buffer string;          /* the key or token being read */
    bool has_scores;           /* the vocabulary is a list, as Unigram's is */
    bool has_merges;
    size_t early_merges_at; /* where they start, when they come before the vocabulary */
} file_reader;

/* "token": id */
static ps_status read_token_and_id(void *context)
{
    file_reader *reader = context;
    double id;
    PS_TRY(ps_cursor_key(&reader->cursor, &reader->string));
    PS_TRY(ps_cursor_number(&reader->cursor, &id));
    if (id != floor(id) || fabs(id) > 1e15)
        return ps_cursor_fail(&reader->cursor, "a token id");
    return ps_vocabulary_add(&reader->tokenizer->vocabulary, ps_slice_of_buffer(&reader->string),
                             (int64_t)id, reader->cursor.error);
}

/* ["token", score] */
static ps_status read_token_and_score(void *context)
{
    file_reader *reader = context;
    ps_json_cursor *cursor = &reader->cursor;
    ps_tokenizer *tokenizer = reader->tokenizer;
    const int32_t id = tokenizer->vocabulary.size;
    if (!ps_array_reserve(&tokenizer->scores, &tokenizer->scores_capacity, id + 1,
                          sizeof *tokenizer->scores))
        return PS_FAIL_MEMORY(cursor->error);
    ps_buffer_truncate(&reader->string, 0);
    PS_TRY(ps_cursor_expect(cursor, '['));
    PS_TRY(ps_cursor_string(cursor, &reader->string));
    PS_TRY(ps_cursor_expect(cursor, ','));
    PS_TRY(ps_cursor_number(cursor, &tokenizer->scores[id]));
    PS_TRY(ps_cursor_expect(cursor, ']'));
    return ps_vocabulary_add(&reader->tokenizer->vocabulary, ps_slice_of_buffer(&reader->string),
                             id, cursor->error);
}

static ps_status read_vocabulary(file_reader *reader)
{
    if (reader->tokenizer->vocabulary.count)
        return ps_cursor_fail(&reader->cursor, "only one \"vocab\"");
    reader->has_scores = ps_cursor_peek(&reader->cursor) == '[';
    return reader->has_scores ? ps_cursor_each(&reader->cursor, "[]", read_token_and_score, reader)
                              : ps_cursor_each(&reader->cursor, "{}", read_token_and_id, reader);
}

/* ["left", "right"] or "left right". Without a vocabulary yet, it is only passed over. */
static ps_status read_merge(void *context)
{
    file_reader *reader = context;
    ps_json_cursor *cursor = &reader->cursor;
    ps_buffer *joined = &reader->string;
    size_t left_size;
    ps_buffer_truncate(joined, 0);
    if (ps_cursor_peek(cursor) == '[') {
        cursor->at++;
        PS_TRY(ps_cursor_string(cursor, joined));
        left_size = joined->size;
        PS_TRY(ps_cursor_expect(cursor, ','));
        PS_TRY(ps_cursor_string(cursor, joined));
        PS_TRY(ps_cursor_expect(cursor, ']'));
    } else {
        PS_TRY(ps_cursor_string(cursor, joined));
        if (!strncmp(joined->data, "#version", strlen("#version")))
            return PS_OK;
        char *space = memchr(joined->data, ' ', joined->size);
        if (!space || memchr(space + 1, ' ', joined->data + joined->size - space - 1))
            return ps_cursor_fail(cursor, "a merge of two tokens");
        left_size = space - joined->data;
        memmove(space, space + 1, joined->size - left_size - 1);
        ps_buffer_truncate(joined, joined->size - 1);
    }
    if (reader->tokenizer->vocabulary.count &&
        ps_bpe_add_merge(reader->tokenizer, ps_slice_of_buffer(joined), left_size, cursor->error))
        return ps_error_prefix(cursor->error, "merge %zu", reader->tokenizer->bpe.n_merges + 1);
    return PS_OK;
}

static ps_status keep_member(file_reader *reader, json_object *object)
{
    json_object *value;
    PS_TRY(ps_cursor_value(&reader->cursor, &value));
    return ps_json_add_or_null(object, reader->string.data, value)
               ? PS_OK
               : PS_FAIL_MEMORY(reader->cursor.error);
}

static ps_status read_model_member(void *context)
{
    file_reader *reader = context;
    PS_TRY(ps_cursor_key(&reader->cursor, &reader->string));
    if (!strcmp(reader->string.data, "vocab"))
        return read_vocabulary(reader);
    if (strcmp(reader->string.data, "merges") != 0)
        return keep_member(reader, reader->model);
    reader->has_merges = true;
    reader->early_merges_at = reader->tokenizer->vocabulary.count ? 0 : reader->cursor.at;
    return ps_cursor_each(&reader->cursor, "[]", read_merge, reader);
}

static ps_status read_root_member(void *context)
{
    file_reader *reader = context;
    PS_TRY(ps_cursor_key(&reader->cursor, &reader->string));
    return strcmp(reader->string.data, "model") != 0
               ? keep_member(reader, reader->root)
               : ps_cursor_each(&reader->cursor, "{}", read_model_member, reader);
}

static ps_status read_bpe_options(ps_tokenizer *tokenizer, const json_object *model,
                                  ps_error *error)
{
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
    for (size_t i = 0; i < PS_COUNT(unsupported); i++)
        if (json_object_get_boolean(ps_json_get(model, unsupported[i]))) /* not null, 0 or "" */
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "\"%s\" is not supported", unsupported[i]);
    tokenizer->model = PS_TOKENIZER_BPE;
    tokenizer->drop_unknown = !ps_json_get(model, "unk_token");
    if (!tokenizer->drop_unknown) {
        ps_slice unknown;
        PS_TRY(ps_tokenizer_read_text(model, "unk_token", &unknown, error));
        tokenizer->unknown_id = ps_vocabulary_find(&tokenizer->vocabulary, unknown);
    }
    PS_TRY(ps_tokenizer_read_flag(model, "fuse_unk", &tokenizer->bpe.fuse_unknown, error));
    return ps_tokenizer_read_flag(model, "ignore_merges", &tokenizer->bpe.ignore_merges, error);
}

static ps_status read_unigram_options(ps_tokenizer *tokenizer, const json_object *model,
                                      ps_error *error)
{
    tokenizer->model = PS_TOKENIZER_UNIGRAM;
    json_object *unknown = ps_json_get(model, "unk_id");
    if (!unknown)
        return PS_OK;
    tokenizer->unknown_id = json_object_get_int(unknown);
    if (!json_object_is_type(unknown, json_type_int) ||
        !ps_vocabulary_token(&tokenizer->vocabulary, tokenizer->unknown_id).data)
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"unk_id\" is not an id in the vocabulary");
    return PS_OK;
}

static ps_status read_wordpiece_options(ps_tokenizer *tokenizer, const json_object *model,
                                        ps_error *error)
{
    tokenizer->model = PS_TOKENIZER_WORDPIECE;
    ps_slice unknown, prefix;
    PS_TRY(ps_tokenizer_read_text(model, "unk_token", &unknown, error));
    PS_TRY(ps_tokenizer_read_text(model, "continuing_subword_prefix", &prefix, error));
    const double limit = ps_json_get_real(model, "max_input_chars_per_word");
    if (!(limit >= 0))
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"max_input_chars_per_word\" must be a count");
    tokenizer->unknown_id = ps_vocabulary_find(&tokenizer->vocabulary, unknown);
    tokenizer->wordpiece = (ps_wordpiece){
        .prefix = {ps_arena_copy(&tokenizer->arena, prefix.data, prefix.size), prefix.size},
        .max_word_characters = (size_t)PS_MIN(limit, INT32_MAX),
    };
    return tokenizer->wordpiece.prefix.data ? PS_OK : PS_FAIL_MEMORY(error);
}

static ps_status read_model_options(file_reader *reader, ps_error *error)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    const char *type = ps_json_get_string(reader->model, "type");
    if (!type && ps_json_get(reader->model, "max_input_chars_per_word")) /* older files name none */
        type = "WordPiece";
    if (!type)
        type = reader->has_scores ? "Unigram" : "BPE";
    const bool is_bpe = !strcmp(type, "BPE"), is_unigram = !strcmp(type, "Unigram");
    if (!is_bpe && !is_unigram && strcmp(type, "WordPiece") != 0)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the type \"%s\" is not supported", type);
    if (!tokenizer->vocabulary.count)
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"vocab\" is missing or empty");
    if (is_unigram != reader->has_scores)
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"vocab\" has the wrong form for %s", type);
    if (is_bpe && !reader->has_merges)
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"merges\" is missing");
    tokenizer->unknown_id = -1;
    if (!is_bpe && !is_unigram)
        return read_wordpiece_options(tokenizer, reader->model, error);
    PS_TRY(
        ps_tokenizer_read_flag(reader->model, "byte_fallback", &tokenizer->byte_fallback, error));
    return is_bpe ? read_bpe_options(tokenizer, reader->model, error)
                  : read_unigram_options(tokenizer, reader->model, error);
}

static ps_status read_file(file_reader *reader, ps_error *error)
{
    ps_json_cursor *cursor = &reader->cursor;
    const size_t valid = ps_utf8_valid_size(cursor->text);
    if (valid < cursor->text.size) {
        cursor->at = valid;
        return ps_cursor_fail(cursor, "valid UTF-8");
    }
    PS_TRY(ps_cursor_each(cursor, "{}", read_root_member, reader));
    if (ps_cursor_peek(cursor) || cursor->at < cursor->text.size)
        return ps_cursor_fail(cursor, "the end of the file");
    if (read_model_options(reader, error) != PS_OK)
        return ps_error_prefix(error, "model");
    if (reader->early_merges_at) {
        cursor->at = reader->early_merges_at;
        PS_TRY(ps_cursor_each(cursor, "[]", read_merge, reader));
    }
    return ps_tokenizer_read_steps(reader->tokenizer, reader->root, error);
}

ps_status ps_tokenizer_read_json(ps_tokenizer *tokenizer, ps_slice text, ps_error *error)
{
    file_reader reader = {
        .tokenizer = tokenizer,
        .cursor = {.text = text, .error = error},
        .root = json_object_new_object(),
        .model = json_object_new_object(),
    };
    const ps_status status =
        reader.root && reader.model ? read_file(&reader, error) : PS_FAIL_MEMORY(error);
    json_object_put(reader.root);
    json_object_put(reader.model);
    ps_buffer_free(&reader.string);
    return status;
}
