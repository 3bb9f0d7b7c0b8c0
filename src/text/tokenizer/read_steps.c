#include "text/tokenizer/read_steps.h"

#include <openssl/evp.h>

#include "text/tokenizer/bert_text.h"
#include "text/tokenizer/steps.h"

/* Unlike its patterns, the Digits step of tokenizers knows the numbers of Unicode 17. */
#define DIGIT_PATTERN "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

typedef struct {
    ps_tokenizer *tokenizer;
    ps_error *error;
    bool has_byte_level; /* among the pre-tokenizers so far */
    bool has_template;   /* among the post-processors so far */
    bool is_fused;       /* the decoders so far have joined the tokens into one text */
} step_reader;

static bool equals(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static ps_status expected(ps_error *error, const char *key, const char *what)
{
    return PS_FAIL(error, PS_ERROR_FORMAT, "\"%s\" must be %s", key, what);
}

static ps_status unsupported(step_reader *reader, const char *what)
{
    return PS_FAIL(reader->error, PS_ERROR_UNSUPPORTED, "%s is not supported", what);
}

ps_status ps_tokenizer_read_flag(const json_object *object, const char *key, bool *flag,
                                 ps_error *error)
{
    const json_object *value = ps_json_get(object, key);
    if (value && !json_object_is_type(value, json_type_boolean))
        return expected(error, key, "true or false");
    if (value)
        *flag = json_object_get_boolean(value);
    return PS_OK;
}

ps_status ps_tokenizer_read_text(const json_object *object, const char *key, ps_slice *text,
                                 ps_error *error)
{
    text->data = ps_json_get_string(object, key);
    text->size = json_object_get_string_len(ps_json_get(object, key));
    if (!text->data || ps_utf8_valid_size(*text) < text->size)
        return expected(error, key, "a string");
    return PS_OK;
}

/* A copy that lasts as long as the tokenizer. */
static ps_status keep_text(step_reader *reader, const json_object *object, const char *key,
                           ps_slice *text)
{
    PS_TRY(ps_tokenizer_read_text(object, key, text, reader->error));
    text->data = ps_arena_copy(&reader->tokenizer->arena, text->data, text->size);
    return text->data ? PS_OK : PS_FAIL_MEMORY(reader->error);
}

static ps_status keep_character(step_reader *reader, const json_object *object, const char *key,
                                ps_slice *text)
{
    PS_TRY(keep_text(reader, object, key, text));
    return ps_utf8_is_one_character(*text) ? PS_OK : expected(reader->error, key, "one character");
}

/* The member's place in `names`. Leaves `choice` as it is when the member is absent. */
static ps_status read_choice(step_reader *reader, const json_object *object, const char *key,
                             const char *const *names, int n_names, int *choice)
{
    if (!ps_json_get(object, key))
        return PS_OK;
    ps_slice name;
    PS_TRY(ps_tokenizer_read_text(object, key, &name, reader->error));
    for (*choice = 0; *choice < n_names; ++*choice)
        if (equals(name.data, names[*choice]))
            return PS_OK;
    return PS_FAIL(reader->error, PS_ERROR_UNSUPPORTED, "the %s \"%.*s\" is not supported", key,
                   PS_SLICE_SHOWN(name));
}

static ps_status read_literal(step_reader *reader, const json_object *step, ps_slice *literal)
{
    PS_TRY(keep_text(reader, ps_json_get(step, "pattern"), "String", literal));
    return literal->size ? PS_OK : unsupported(reader, "an empty pattern");
}

static ps_status read_pattern(step_reader *reader, const json_object *step, ps_pattern *pattern)
{
    const json_object *holder = ps_json_get(step, "pattern");
    if (!ps_json_get(holder, "Regex"))
        return read_literal(reader, step, &pattern->literal);
    ps_slice expression;
    PS_TRY(ps_tokenizer_read_text(holder, "Regex", &expression, reader->error));
    return ps_pattern_compile(pattern, expression, reader->error);
}

/* The mark and scheme of a Metaspace pre-tokenizer or decoder. */
static ps_status read_metaspace(step_reader *reader, const json_object *step, ps_slice *mark,
                                ps_prepend_scheme *prepend)
{
    static const char *const names[] = {
        [PS_PREPEND_ALWAYS] = "always", [PS_PREPEND_FIRST] = "first", [PS_PREPEND_NEVER] = "never"};
    int scheme = PS_PREPEND_ALWAYS;
    bool add_prefix_space = true; /* the older spelling */
    PS_TRY(read_choice(reader, step, "prepend_scheme", names, PS_COUNT(names), &scheme));
    PS_TRY(ps_tokenizer_read_flag(step, "add_prefix_space", &add_prefix_space, reader->error));
    *prepend = add_prefix_space ? scheme : PS_PREPEND_NEVER;
    return keep_character(reader, step, "replacement", mark);
}

static ps_status read_character_map(step_reader *reader, const json_object *json,
                                    ps_normalizer *step)
{
    ps_slice base64;
    PS_TRY(ps_tokenizer_read_text(json, "precompiled_charsmap", &base64, reader->error));
    unsigned char *map = ps_arena_alloc(&reader->tokenizer->arena, base64.size / 4 + 1, 3);
    if (!map)
        return PS_FAIL_MEMORY(reader->error);
    /* Padding comes out as zero bytes, which only end the last replacement again. */
    const int size = EVP_DecodeBlock(map, (const unsigned char *)base64.data, (int)base64.size);
    if (size < 0)
        return expected(reader->error, "precompiled_charsmap", "base64");
    return ps_normalizer_set_map(step, (ps_slice){(const char *)map, size}, reader->error);
}

static ps_status read_normalizer_step(step_reader *reader, const json_object *json,
                                      const char *type, ps_normalizer *step)
{
    if (equals(type, "NFC") || equals(type, "NFD") || equals(type, "NFKC") ||
        equals(type, "NFKD")) {
        step->kind = PS_NORMALIZE_FORM;
        step->compose = strchr(type, 'C') != NULL;
        step->compatible = strchr(type, 'K') != NULL;
        return PS_OK;
    }
    if (equals(type, "Lowercase")) {
        step->kind = PS_NORMALIZE_LOWERCASE;
        return PS_OK;
    }
    if (equals(type, "Strip")) {
        step->kind = PS_NORMALIZE_STRIP;
        PS_TRY(ps_tokenizer_read_flag(json, "strip_left", &step->left, reader->error));
        return ps_tokenizer_read_flag(json, "strip_right", &step->right, reader->error);
    }
    if (equals(type, "Prepend")) {
        step->kind = PS_NORMALIZE_PREPEND;
        return keep_text(reader, json, "prepend", &step->content);
    }
    if (equals(type, "Replace")) {
        step->kind = PS_NORMALIZE_REPLACE;
        PS_TRY(keep_text(reader, json, "content", &step->content));
        return read_pattern(reader, json, &step->pattern);
    }
    if (equals(type, "Precompiled"))
        return read_character_map(reader, json, step);
    return unsupported(reader, "this type");
}

static ps_status read_bert_normalizer(step_reader *reader, const json_object *json)
{
    ps_error *error = reader->error;
    ps_bert_normalizer options = {.clean = true, .space_ideographs = true, .lowercase = true};
    PS_TRY(ps_tokenizer_read_flag(json, "clean_text", &options.clean, error));
    PS_TRY(ps_tokenizer_read_flag(json, "handle_chinese_chars", &options.space_ideographs, error));
    PS_TRY(ps_tokenizer_read_flag(json, "lowercase", &options.lowercase, error));
    options.strip_accents = options.lowercase;
    PS_TRY(ps_tokenizer_read_flag(json, "strip_accents", &options.strip_accents, error));
    return ps_steps_add_bert_normalizer(reader->tokenizer, options, error);
}

static ps_status read_normalizer(step_reader *reader, const json_object *json, const char *type)
{
    if (equals(type, "BertNormalizer"))
        return read_bert_normalizer(reader, json);
    ps_normalizer step = {0};
    PS_TRY(read_normalizer_step(reader, json, type, &step));
    return ps_steps_add_normalizer(reader->tokenizer, step, reader->error);
}

static ps_status add_pretokenizer(step_reader *reader, ps_pretokenizer step)
{
    return ps_steps_add_pretokenizer(reader->tokenizer, step, reader->error);
}

static ps_status add_split(step_reader *reader, const char *expression, ps_split_behavior behavior,
                           bool invert)
{
    return ps_steps_add_split(reader->tokenizer, expression, behavior, invert, reader->error);
}

static ps_status read_behavior(step_reader *reader, const json_object *json,
                               ps_split_behavior *behavior)
{
    static const char *const names[] = {
        [PS_SPLIT_REMOVED] = "Removed",
        [PS_SPLIT_ISOLATED] = "Isolated",
        [PS_SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [PS_SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [PS_SPLIT_CONTIGUOUS] = "Contiguous",
    };
    int choice = PS_SPLIT_ISOLATED;
    PS_TRY(read_choice(reader, json, "behavior", names, PS_COUNT(names), &choice));
    *behavior = choice;
    return PS_OK;
}

static ps_status add_byte_level(step_reader *reader, const json_object *json)
{
    if (reader->has_byte_level) /* each one can double the text */
        return unsupported(reader, "a second step of this type");
    reader->has_byte_level = true;
    bool add_prefix_space = true, use_regex = true;
    PS_TRY(ps_tokenizer_read_flag(json, "add_prefix_space", &add_prefix_space, reader->error));
    PS_TRY(ps_tokenizer_read_flag(json, "use_regex", &use_regex, reader->error));
    const ps_pretokenizer prefix = {
        .kind = PS_PRETOKENIZE_MARK_SPACES, .mark = ps_slice_of(" "), .prepend = PS_PREPEND_ALWAYS};
    if (add_prefix_space)
        PS_TRY(add_pretokenizer(reader, prefix));
    if (use_regex)
        PS_TRY(add_split(reader, PS_GPT2_PATTERN, PS_SPLIT_ISOLATED, false));
    return add_pretokenizer(reader, (ps_pretokenizer){.kind = PS_PRETOKENIZE_BYTE_LEVEL});
}

static ps_status add_metaspace(step_reader *reader, const json_object *json)
{
    ps_pretokenizer marker = {.kind = PS_PRETOKENIZE_MARK_SPACES};
    bool splits = true;
    PS_TRY(read_metaspace(reader, json, &marker.mark, &marker.prepend));
    PS_TRY(ps_tokenizer_read_flag(json, "split", &splits, reader->error));
    PS_TRY(add_pretokenizer(reader, marker));
    const ps_pretokenizer split = {.kind = PS_PRETOKENIZE_SPLIT,
                                   .pattern.literal = marker.mark,
                                   .behavior = PS_SPLIT_MERGED_WITH_NEXT};
    return splits ? add_pretokenizer(reader, split) : PS_OK;
}

static ps_status read_pretokenizer(step_reader *reader, const json_object *json, const char *type)
{
    if (equals(type, "ByteLevel"))
        return add_byte_level(reader, json);
    if (equals(type, "Metaspace"))
        return add_metaspace(reader, json);
    if (equals(type, "BertPreTokenizer"))
        return ps_steps_add_bert_pretokenizer(reader->tokenizer, reader->error);
    if (equals(type, "WhitespaceSplit"))
        return add_split(reader, "\\s+", PS_SPLIT_REMOVED, false);
    if (equals(type, "Whitespace"))
        return add_split(reader, "[" PS_WORD_CLASS "]+|[^\\s" PS_WORD_CLASS "]+", PS_SPLIT_REMOVED,
                         true);
    if (equals(type, "Digits")) {
        bool each = false;
        PS_TRY(ps_tokenizer_read_flag(json, "individual_digits", &each, reader->error));
        return add_split(reader, DIGIT_PATTERN, each ? PS_SPLIT_ISOLATED : PS_SPLIT_CONTIGUOUS,
                         false);
    }
    ps_pretokenizer step = {.kind = PS_PRETOKENIZE_SPLIT};
    PS_TRY(read_behavior(reader, json, &step.behavior));
    if (equals(type, "Punctuation")) {
        step.pattern.has = ps_bert_is_punctuation;
        return add_pretokenizer(reader, step);
    }
    if (!equals(type, "Split"))
        return unsupported(reader, "this type");
    PS_TRY(ps_tokenizer_read_flag(json, "invert", &step.invert, reader->error));
    PS_TRY(read_pattern(reader, json, &step.pattern));
    return add_pretokenizer(reader, step);
}

static ps_status read_post_processor(step_reader *reader, const json_object *json, const char *type)
{
    if (equals(type, "ByteLevel")) /* changes offsets, never ids */
        return PS_OK;
    if (reader->has_template)
        return unsupported(reader, "a second step that adds tokens");
    reader->has_template = true;
    return ps_tokenizer_read_frames(reader->tokenizer, json, type, reader->error);
}

static ps_status read_replace_decoder(step_reader *reader, const json_object *json,
                                      ps_decoder *step)
{
    if (ps_json_get(ps_json_get(json, "pattern"), "Regex"))
        return unsupported(reader, "a Regex");
    PS_TRY(read_literal(reader, json, &step->from));
    PS_TRY(keep_text(reader, json, "content", &step->to));
    return step->to.size <= step->from.size /* a chain of longer ones would have no bound */
               ? PS_OK
               : unsupported(reader, "content that is longer than the pattern");
}

static ps_status read_strip_decoder(step_reader *reader, const json_object *json, ps_decoder *step)
{
    const json_object *start = ps_json_get(json, "start");
    if (!json_object_is_type(start, json_type_int) || json_object_get_int(start) < 0)
        return expected(reader->error, "start", "a count");
    if (!reader->is_fused || json_object_get_int(ps_json_get(json, "stop")))
        return unsupported(reader, "stripping anything but the start of the fused text");
    step->count = json_object_get_int(start);
    return keep_character(reader, json, "content", &step->from);
}

static ps_status read_decoder_step(step_reader *reader, const json_object *json, const char *type,
                                   ps_decoder *step)
{
    if (equals(type, "Strip")) {
        step->kind = PS_DECODE_STRIP;
        return read_strip_decoder(reader, json, step);
    }
    if (reader->is_fused) /* it would need the whole text, so nothing could be streamed */
        return unsupported(reader, "this type after Fuse or ByteLevel");
    if (equals(type, "ByteLevel")) {
        step->kind = PS_DECODE_BYTE_LEVEL;
        reader->is_fused = true;
        return PS_OK;
    }
    if (equals(type, "ByteFallback")) {
        step->kind = PS_DECODE_BYTE_FALLBACK;
        return PS_OK;
    }
    if (equals(type, "WordPiece")) {
        step->kind = PS_DECODE_SPACE_BETWEEN;
        return keep_text(reader, json, "prefix", &step->from);
    }
    step->kind = PS_DECODE_REPLACE;
    if (equals(type, "Replace"))
        return read_replace_decoder(reader, json, step);
    if (!equals(type, "Metaspace"))
        return unsupported(reader, "this type");
    ps_prepend_scheme prepend;
    PS_TRY(read_metaspace(reader, json, &step->from, &prepend));
    step->to = ps_slice_of(" ");
    step->drop_in_first = prepend != PS_PREPEND_NEVER;
    return PS_OK;
}

static ps_status read_decoder(step_reader *reader, const json_object *json, const char *type)
{
    if (equals(type, "Fuse")) {
        reader->is_fused = true;
        return PS_OK;
    }
    ps_decoder step = {0};
    PS_TRY(read_decoder_step(reader, json, type, &step));
    PS_TRY(ps_steps_add_decoder(reader->tokenizer, step, reader->error));
    bool cleans_up = equals(type, "WordPiece");
    if (cleans_up)
        PS_TRY(ps_tokenizer_read_flag(json, "cleanup", &cleans_up, reader->error));
    return cleans_up ? ps_steps_add_cleanup(reader->tokenizer, reader->error) : PS_OK;
}

typedef struct {
    const char *key;
    const char *list_key; /* of the steps in a Sequence */
    ps_status (*read)(step_reader *reader, const json_object *json, const char *type);
} stage;

/* One step, or a Sequence of them at any depth. */
static ps_status read_stage(step_reader *reader, const stage *kind, const json_object *json)
{
    ps_slice type;
    PS_TRY(ps_tokenizer_read_text(json, "type", &type, reader->error));
    if (!equals(type.data, "Sequence"))
        return kind->read(reader, json, type.data) == PS_OK
                   ? PS_OK
                   : ps_error_prefix(reader->error, "%.*s", PS_SLICE_SHOWN(type));
    const json_object *list = ps_json_get(json, kind->list_key);
    if (!json_object_is_type(list, json_type_array))
        return expected(reader->error, kind->list_key, "a list");
    for (size_t i = 0; i < ps_json_length(list); i++)
        PS_TRY(read_stage(reader, kind, json_object_array_get_idx(list, i)));
    return PS_OK;
}

/* As in tokenizers, the "id" in the file isn't used: a token has the model's id for its text, or
 * else the next free one. */
static ps_status read_added_token(ps_tokenizer *tokenizer, const json_object *json,
                                  int32_t *next_id, ps_error *error)
{
    ps_slice spelling;
    ps_added_token token = {0};
    PS_TRY(ps_tokenizer_read_text(json, "content", &spelling, error));
    PS_TRY(ps_tokenizer_read_flag(json, "special", &token.special, error));
    token.normalized = !token.special;
    PS_TRY(ps_tokenizer_read_flag(json, "normalized", &token.normalized, error));
    PS_TRY(ps_tokenizer_read_flag(json, "single_word", &token.single_word, error));
    PS_TRY(ps_tokenizer_read_flag(json, "lstrip", &token.strip_left, error));
    PS_TRY(ps_tokenizer_read_flag(json, "rstrip", &token.strip_right, error));
    if (!spelling.size)
        return PS_OK;
    token.id = ps_vocabulary_find(&tokenizer->vocabulary, spelling);
    if (token.id < 0 && ps_vocabulary_find(&tokenizer->added.spellings, spelling) < 0)
        token.id = (*next_id)++;
    return ps_added_add(&tokenizer->added, spelling, token, error);
}

ps_status ps_tokenizer_read_steps(ps_tokenizer *tokenizer, const json_object *root, ps_error *error)
{
    static const stage stages[] = {
        {"normalizer", "normalizers", read_normalizer},
        {"pre_tokenizer", "pretokenizers", read_pretokenizer},
        {"post_processor", "processors", read_post_processor},
        {"decoder", "decoders", read_decoder},
    };
    step_reader reader = {.tokenizer = tokenizer, .error = error};
    for (size_t i = 0; i < PS_COUNT(stages); i++) {
        const json_object *json = ps_json_get(root, stages[i].key);
        if (json && read_stage(&reader, &stages[i], json) != PS_OK)
            return ps_error_prefix(error, "%s", stages[i].key);
    }
    if (!ps_json_get(root, "decoder"))
        tokenizer->decoders[tokenizer->n_decoders++].kind = PS_DECODE_SPACE_BETWEEN;

    const json_object *added = ps_json_get(root, "added_tokens");
    if (added && !json_object_is_type(added, json_type_array))
        return expected(error, "added_tokens", "a list");
    int32_t next_id = tokenizer->vocabulary.count;
    for (size_t i = 0; i < ps_json_length(added); i++)
        if (read_added_token(tokenizer, json_object_array_get_idx(added, i), &next_id, error) !=
            PS_OK)
            return ps_error_prefix(error, "added_tokens[%zu]", i);
    return PS_OK;
}
