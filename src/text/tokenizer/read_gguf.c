/* The tokenizer in a GGUF file's metadata. The file holds tokens, and only names the steps around
 * them, so those are put together here. */
#include <math.h>

#include "text/tokenizer/gguf_keys.h"
#include "text/tokenizer/steps.h"

#define SPACE_MARK "\xE2\x96\x81"
#define INNER_PREFIX "##"

typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
} token_type;

typedef struct {
    ps_tokenizer *tokenizer;
    const ps_gguf *gguf;
    ps_config config;
    ps_gguf_keys keys;
    ps_error *error;
    bool strips_after_added;
    ps_buffer text; /* a token or a merge, rewritten */
} gguf_reader;

static bool is_spelled(ps_slice token, const char *spelling)
{
    return token.size == strlen(spelling) && ps_slice_starts_with(token, ps_slice_of(spelling));
}

/* ---- Tokens ---- */

/* GGUF marks the tokens that start a word, where WordPiece marks the others. Some files leave
 * such tokens as [unused1] unmarked. */
static ps_slice as_word_piece(gguf_reader *reader, ps_slice token)
{
    if (ps_slice_starts_with(token, ps_slice_of(SPACE_MARK)) && token.size > strlen(SPACE_MARK))
        return ps_slice_cut(token, strlen(SPACE_MARK), token.size);
    if (token.data[0] == '[' && token.data[token.size - 1] == ']')
        return token;
    ps_buffer_truncate(&reader->text, 0);
    ps_buffer_append_text(&reader->text, INNER_PREFIX);
    ps_slice_append(&reader->text, token);
    return ps_slice_of_buffer(&reader->text);
}

/* Phi-3's added tokens take the white space after them, which no key records. */
static bool strips_after_added_tokens(const gguf_reader *reader)
{
    const char *name = ps_json_get_string(reader->config.object, "general.name");
    return name && (strcasestr(name, "phi-3") || strcasestr(name, "phi3"));
}

static ps_status add_token(gguf_reader *reader, ps_slice token, int32_t id, double type)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    if (ps_utf8_valid_size(token) < token.size)
        return PS_FAIL(reader->error, PS_ERROR_FORMAT, "it is not valid UTF-8");
    if (type == TOKEN_UNUSED || !token.size) /* these only pad the vocabulary */
        return PS_OK;
    const bool is_special = type == TOKEN_CONTROL || type == TOKEN_UNKNOWN;
    if (is_special || type == TOKEN_USER_DEFINED) {
        const ps_added_token added = {
            .id = id,
            .special = is_special,
            .strip_right = reader->strips_after_added && !is_spelled(token, "<unk>") &&
                           !is_spelled(token, "<s>") && !is_spelled(token, "<|endoftext|>")};
        PS_TRY(ps_added_add(&tokenizer->added, token, added, reader->error));
    } else if (reader->keys.model == PS_GGUF_WORDPIECE) {
        token = as_word_piece(reader, token);
    }
    return ps_vocabulary_add(&tokenizer->vocabulary, token, id, reader->error);
}

/* A list with a number for each token, or an empty one. */
static ps_status read_numbers(gguf_reader *reader, const char *key, ps_gguf_list *list)
{
    PS_TRY(ps_gguf_numbers(reader->gguf, key, list, reader->error));
    if (list->count && list->count < reader->keys.tokens.count)
        return PS_FAIL(reader->error, PS_ERROR_FORMAT, "%s: %s has %zu items for %zu tokens",
                       reader->config.path, key, list->count, reader->keys.tokens.count);
    return PS_OK;
}

static ps_status read_tokens(gguf_reader *reader)
{
    ps_gguf_list tokens = reader->keys.tokens, types;
    PS_TRY(read_numbers(reader, PS_GGUF_TOKENIZER("token_type"), &types));
    if (!ps_vocabulary_reserve(&reader->tokenizer->vocabulary, tokens.count))
        return PS_FAIL_MEMORY(reader->error);
    for (int32_t id = 0; id < (int32_t)tokens.count; id++) {
        const ps_gguf_string token = ps_gguf_next_string(&tokens);
        const double type = types.count ? ps_gguf_next_number(&types) : TOKEN_NORMAL;
        if (add_token(reader, (ps_slice){token.bytes, token.size}, id, type) != PS_OK)
            return ps_error_prefix(reader->error, "%s: token %d", reader->config.path, id);
    }
    if (!reader->tokenizer->vocabulary.count)
        return PS_FAIL(reader->error, PS_ERROR_FORMAT, "%s: every token is empty or unused",
                       reader->config.path);
    return PS_OK;
}

static ps_status read_scores(gguf_reader *reader)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    ps_gguf_list scores;
    PS_TRY(read_numbers(reader, PS_GGUF_TOKENIZER("scores"), &scores));
    if (!ps_array_reserve(&tokenizer->scores, &tokenizer->scores_capacity,
                          tokenizer->vocabulary.size, sizeof *tokenizer->scores))
        return PS_FAIL_MEMORY(reader->error);
    for (int32_t id = 0; id < tokenizer->vocabulary.size; id++) {
        tokenizer->scores[id] = scores.count ? ps_gguf_next_number(&scores) : 0;
        if (isnan(tokenizer->scores[id]))
            return PS_FAIL(reader->error, PS_ERROR_FORMAT, "%s: token %d: its score is no number",
                           reader->config.path, id);
    }
    return PS_OK;
}

/* "left right", where the left token may itself start with a space. */
static ps_status add_merge(gguf_reader *reader, ps_gguf_string merge)
{
    const char *space = merge.size ? memchr(merge.bytes + 1, ' ', merge.size - 1) : NULL;
    if (!space)
        return PS_FAIL(reader->error, PS_ERROR_FORMAT, "it is not two tokens");
    const size_t left_size = (size_t)(space - merge.bytes);
    ps_buffer_truncate(&reader->text, 0);
    ps_buffer_append(&reader->text, merge.bytes, left_size);
    ps_buffer_append(&reader->text, space + 1, merge.size - left_size - 1);
    if (reader->text.failed)
        return PS_FAIL_MEMORY(reader->error);
    return ps_bpe_add_merge(reader->tokenizer, ps_slice_of_buffer(&reader->text), left_size,
                            reader->error);
}

static ps_status read_merges(gguf_reader *reader)
{
    ps_gguf_list merges;
    PS_TRY(ps_gguf_strings(reader->gguf, PS_GGUF_TOKENIZER("merges"), &merges, reader->error));
    if (!ps_config_has(&reader->config, PS_GGUF_TOKENIZER("merges")))
        ps_config_fail(&reader->config, PS_ERROR_FORMAT, PS_GGUF_TOKENIZER("merges"),
                       "byte-level BPE needs them");
    for (size_t i = 0; i < merges.count; i++)
        if (add_merge(reader, ps_gguf_next_string(&merges)) != PS_OK)
            return ps_error_prefix(reader->error, "%s: merge %zu", reader->config.path, i + 1);
    return reader->error->code;
}

/* ---- The steps of each model ---- */

static ps_status set_up_byte_level(gguf_reader *reader)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    tokenizer->model = PS_TOKENIZER_BPE;
    tokenizer->unknown_id = -1;
    tokenizer->drop_unknown = true;
    tokenizer->bpe.ignore_merges = reader->keys.splitting->ignore_merges;
    PS_TRY(read_merges(reader));
    for (const char *const *pattern = reader->keys.splitting->patterns; *pattern; pattern++)
        PS_TRY(ps_steps_add_split(tokenizer, *pattern, PS_SPLIT_ISOLATED, false, reader->error));
    PS_TRY(ps_steps_add_pretokenizer(
        tokenizer, (ps_pretokenizer){.kind = PS_PRETOKENIZE_BYTE_LEVEL}, reader->error));
    return ps_steps_add_decoder(tokenizer, (ps_decoder){.kind = PS_DECODE_BYTE_LEVEL},
                                reader->error);
}

/* SentencePiece's marks for spaces, both ways. */
static ps_status mark_spaces(gguf_reader *reader, bool has_prefix)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    const ps_slice space = ps_slice_of(" "), mark = ps_slice_of(SPACE_MARK);
    const ps_normalizer prepend = {.kind = PS_NORMALIZE_PREPEND, .content = mark};
    const ps_pretokenizer replace = {
        .kind = PS_PRETOKENIZE_MARK_SPACES, .mark = mark, .prepend = PS_PREPEND_NEVER};
    const ps_decoder decoders[] = {{.kind = PS_DECODE_REPLACE, .from = mark, .to = space},
                                   {.kind = PS_DECODE_BYTE_FALLBACK},
                                   {.kind = PS_DECODE_STRIP, .from = space, .count = has_prefix}};
    if (has_prefix)
        PS_TRY(ps_steps_add_normalizer(tokenizer, prepend, reader->error));
    for (size_t i = 0; i < PS_COUNT(decoders); i++)
        PS_TRY(ps_steps_add_decoder(tokenizer, decoders[i], reader->error));
    return ps_steps_add_pretokenizer(tokenizer, replace, reader->error);
}

static ps_status set_up_sentencepiece(gguf_reader *reader)
{
    reader->tokenizer->model = PS_TOKENIZER_BPE;
    reader->tokenizer->bpe.merges_by_score = true;
    reader->tokenizer->byte_fallback = true;
    PS_TRY(read_scores(reader));
    return mark_spaces(
        reader, ps_config_flag(&reader->config, PS_GGUF_TOKENIZER("add_space_prefix"), true));
}

static ps_status read_character_map(gguf_reader *reader)
{
    ps_gguf_list list;
    PS_TRY(ps_gguf_numbers(reader->gguf, PS_GGUF_TOKENIZER("precompiled_charsmap"), &list,
                           reader->error));
    if (!list.count)
        return PS_OK;
    unsigned char *map = ps_arena_alloc(&reader->tokenizer->arena, list.count, 1);
    if (!map)
        return PS_FAIL_MEMORY(reader->error);
    for (size_t i = 0; i < list.count; i++) {
        const double byte = ps_gguf_next_number(&list); /* signed in some files */
        map[i] = fabs(byte) < 256 ? (unsigned char)(int)byte : 0;
    }
    ps_normalizer step = {.takes_longest = true};
    if (ps_normalizer_set_map(&step, (ps_slice){(char *)map, list.count}, reader->error) != PS_OK)
        return ps_error_prefix(reader->error, "%s", reader->config.path);
    return ps_steps_add_normalizer(reader->tokenizer, step, reader->error);
}

static ps_status set_up_unigram(gguf_reader *reader)
{
    ps_tokenizer *tokenizer = reader->tokenizer;
    const ps_config *config = &reader->config;
    tokenizer->model = PS_TOKENIZER_UNIGRAM;
    PS_TRY(read_scores(reader));
    if (ps_config_flag(config, PS_GGUF_TOKENIZER("normalizer.nfc"), false))
        PS_TRY(ps_steps_add_normalizer(
            tokenizer, (ps_normalizer){.kind = PS_NORMALIZE_FORM, .compose = true}, reader->error));
    PS_TRY(read_character_map(reader));
    if (!ps_config_flag(config, PS_GGUF_TOKENIZER("remove_extra_whitespaces"), false))
        return mark_spaces(reader,
                           ps_config_flag(config, PS_GGUF_TOKENIZER("add_space_prefix"), false));
    ps_normalizer squeeze = {.kind = PS_NORMALIZE_REPLACE, .content = ps_slice_of("")};
    PS_TRY(ps_pattern_compile(&squeeze.pattern, ps_slice_of("\\A +| (?= |\\z)"), reader->error));
    PS_TRY(ps_steps_add_normalizer(tokenizer, squeeze, reader->error));
    return mark_spaces(reader, true);
}

static ps_status set_up_wordpiece(gguf_reader *reader)
{
    enum { MAX_WORD_CHARACTERS = 100 }; /* of every BERT; the file doesn't say */
    ps_tokenizer *tokenizer = reader->tokenizer;
    tokenizer->model = PS_TOKENIZER_WORDPIECE;
    tokenizer->wordpiece.prefix = ps_slice_of(INNER_PREFIX);
    tokenizer->wordpiece.max_word_characters = MAX_WORD_CHARACTERS;
    ps_bert_normalizer options = {.clean = true, .space_ideographs = true};
    options.lowercase =
        ps_config_flag(&reader->config, PS_GGUF_TOKENIZER("normalizer.lowercase"), true);
    options.strip_accents = ps_config_flag(
        &reader->config, PS_GGUF_TOKENIZER("normalizer.strip_accents"), options.lowercase);
    PS_TRY(ps_steps_add_bert_normalizer(tokenizer, options, reader->error));
    PS_TRY(ps_steps_add_bert_pretokenizer(tokenizer, reader->error));
    const ps_decoder join = {.kind = PS_DECODE_SPACE_BETWEEN, .from = tokenizer->wordpiece.prefix};
    PS_TRY(ps_steps_add_decoder(tokenizer, join, reader->error));
    return ps_steps_add_cleanup(tokenizer, reader->error);
}

/* ---- Special tokens ---- */

static ps_status read_frames(gguf_reader *reader)
{
    const ps_gguf_keys *keys = &reader->keys;
    ps_frame *single = &reader->tokenizer->single, *pair = &reader->tokenizer->pair;
    const struct {
        bool is_added;
        int32_t id;
        ps_buffer *gap;
    } places[] = {
        {keys->adds_bos, keys->bos, &single->gaps[0]},
        {keys->adds_eos, keys->eos, &single->gaps[1]},
        {keys->adds_bos, keys->bos, &pair->gaps[0]},
        {keys->adds_eos, keys->eos, &pair->gaps[1]},
        {keys->adds_separator, keys->separator, &pair->gaps[1]},
        {keys->adds_eos, keys->eos, &pair->gaps[2]},
    };
    for (size_t i = 0; i < PS_COUNT(places); i++)
        if (places[i].is_added)
            PS_TRY(ps_frame_append(places[i].gap, places[i].id, reader->error));
    pair->n_closing = keys->adds_eos;
    pair->is_one_segment = keys->model != PS_GGUF_WORDPIECE;
    return PS_OK;
}

static void add_stop_id(ps_tokenizer *tokenizer, int32_t id)
{
    if (id >= 0)
        ps_buffer_append(&tokenizer->stop_ids, &id, sizeof id);
}

/* A file has room for three of the ids in a generation_config.json, and often gives only one. */
static ps_status find_stop_ids(gguf_reader *reader)
{
    /* Some converters left these as plain tokens, which a template's text would never become. */
    static const char *const turn_ends[] = {
        "<|eot_id|>",           "<|eom_id|>", "<|eot|>",       "<|im_end|>",    "<|end|>",
        "<|return|>",           "<|call|>",   "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
        "<｜end▁of▁sentence｜>"};
    /* These are ordinary text in some vocabularies: </s> is an HTML tag to Qwen and Gemma. */
    static const char *const other_ends[] = {
        "</s>",        "<eos>",         "<EOT>",        "[EOS]",     "[EOT]",
        "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"};
    ps_tokenizer *tokenizer = reader->tokenizer;
    add_stop_id(tokenizer, reader->keys.eos);
    add_stop_id(tokenizer, reader->keys.end_of_turn);
    add_stop_id(tokenizer, reader->keys.end_of_message);
    for (size_t i = 0; i < PS_COUNT(turn_ends); i++) {
        const ps_slice spelling = ps_slice_of(turn_ends[i]);
        const int32_t id = ps_tokenizer_find(tokenizer, turn_ends[i]);
        const int32_t index = ps_vocabulary_find(&tokenizer->added.spellings, spelling);
        const ps_added_token token = {id, .special = true,
                                      .strip_right =
                                          index >= 0 && tokenizer->added.tokens[index].strip_right};
        if (id >= 0)
            PS_TRY(ps_added_add(&tokenizer->added, spelling, token, reader->error));
        add_stop_id(tokenizer, id);
    }
    for (size_t i = 0; i < PS_COUNT(other_ends); i++) {
        const int32_t index =
            ps_vocabulary_find(&tokenizer->added.spellings, ps_slice_of(other_ends[i]));
        if (index >= 0 && tokenizer->added.tokens[index].special)
            add_stop_id(tokenizer, tokenizer->added.tokens[index].id);
    }
    return tokenizer->stop_ids.failed ? PS_FAIL_MEMORY(reader->error) : PS_OK;
}

static ps_status read_all(gguf_reader *reader)
{
    static ps_status (*const set_up[])(gguf_reader *) = {
        [PS_GGUF_BYTE_LEVEL_BPE] = set_up_byte_level,
        [PS_GGUF_SENTENCEPIECE_BPE] = set_up_sentencepiece,
        [PS_GGUF_WORDPIECE] = set_up_wordpiece,
        [PS_GGUF_UNIGRAM] = set_up_unigram,
    };
    PS_TRY(ps_gguf_read_keys(reader->gguf, &reader->keys, reader->error));
    reader->tokenizer->added.are_plain_text = true;
    reader->strips_after_added = strips_after_added_tokens(reader);
    PS_TRY(read_tokens(reader));
    /* One in the padding after the last token counts as none, like one beyond the list. */
    const int32_t unknown = reader->keys.unknown;
    reader->tokenizer->unknown_id = unknown < reader->tokenizer->vocabulary.size ? unknown : -1;
    PS_TRY(set_up[reader->keys.model](reader));
    PS_TRY(read_frames(reader));
    PS_TRY(find_stop_ids(reader));
    return reader->text.failed ? PS_FAIL_MEMORY(reader->error) : reader->error->code;
}

ps_status ps_tokenizer_read_gguf(ps_tokenizer *tokenizer, const char *path, ps_error *error)
{
    ps_gguf *gguf;
    PS_TRY(ps_gguf_open(path, &gguf, error));
    gguf_reader reader = {.tokenizer = tokenizer,
                          .gguf = gguf,
                          .config = ps_gguf_config(gguf, error),
                          .error = error};
    const ps_status status = read_all(&reader);
    ps_buffer_free(&reader.text);
    ps_gguf_destroy(gguf);
    return status;
}

bool ps_tokenizer_is_left_out(const char *folder)
{
    ps_gguf *gguf;
    ps_error ignored;
    if (!ps_path_is_gguf(folder) || ps_gguf_open(folder, &gguf, &ignored) != PS_OK)
        return false;
    const char *model =
        ps_json_get_string(ps_gguf_config(gguf, &ignored).object, PS_GGUF_TOKENIZER("model"));
    const bool is_left_out = model && (!strcmp(model, "none") || !strcmp(model, "no_vocab"));
    ps_gguf_destroy(gguf);
    return is_left_out;
}
