#include "text/tokenizer/steps.h"

#include "text/tokenizer/bert_text.h"

static ps_status check_room(size_t n_steps, ps_pattern *pattern, ps_error *error)
{
    if (n_steps < PS_TOKENIZER_MAX_STEPS)
        return PS_OK;
    if (pattern)
        ps_pattern_free(pattern);
    return PS_FAIL(error, PS_ERROR_FORMAT, "more steps than the limit of %d",
                   PS_TOKENIZER_MAX_STEPS);
}

ps_status ps_steps_add_normalizer(ps_tokenizer *tokenizer, ps_normalizer step, ps_error *error)
{
    PS_TRY(check_room(tokenizer->n_normalizers, &step.pattern, error));
    tokenizer->normalizers[tokenizer->n_normalizers++] = step;
    return PS_OK;
}

ps_status ps_steps_add_pretokenizer(ps_tokenizer *tokenizer, ps_pretokenizer step, ps_error *error)
{
    PS_TRY(check_room(tokenizer->n_pretokenizers, &step.pattern, error));
    tokenizer->pretokenizers[tokenizer->n_pretokenizers++] = step;
    return PS_OK;
}

ps_status ps_steps_add_decoder(ps_tokenizer *tokenizer, ps_decoder step, ps_error *error)
{
    PS_TRY(check_room(tokenizer->n_decoders, NULL, error));
    tokenizer->decoders[tokenizer->n_decoders++] = step;
    return PS_OK;
}

ps_status ps_steps_add_split(ps_tokenizer *tokenizer, const char *expression,
                             ps_split_behavior behavior, bool invert, ps_error *error)
{
    ps_pretokenizer step = {.kind = PS_PRETOKENIZE_SPLIT, .behavior = behavior, .invert = invert};
    PS_TRY(ps_pattern_compile(&step.pattern, ps_slice_of(expression), error));
    return ps_steps_add_pretokenizer(tokenizer, step, error);
}

ps_status ps_steps_add_bert_normalizer(ps_tokenizer *tokenizer, ps_bert_normalizer options,
                                       ps_error *error)
{
    const struct {
        bool is_wanted;
        ps_normalizer step;
    } parts[] = {
        {options.clean, {.kind = PS_NORMALIZE_CLEAN}},
        {options.space_ideographs, {.kind = PS_NORMALIZE_SPACE_IDEOGRAPHS}},
        {options.strip_accents, {.kind = PS_NORMALIZE_FORM}},
        {options.strip_accents,
         {.kind = PS_NORMALIZE_REPLACE, .pattern.has = ps_bert_is_accent, .content = {"", 0}}},
        {options.lowercase, {.kind = PS_NORMALIZE_LOWERCASE}},
    };
    for (size_t i = 0; i < PS_COUNT(parts); i++)
        if (parts[i].is_wanted)
            PS_TRY(ps_steps_add_normalizer(tokenizer, parts[i].step, error));
    return PS_OK;
}

ps_status ps_steps_add_bert_pretokenizer(ps_tokenizer *tokenizer, ps_error *error)
{
    const ps_pretokenizer words = {.pattern.has = ps_unicode_is_space,
                                   .behavior = PS_SPLIT_REMOVED};
    const ps_pretokenizer punctuation = {.pattern.has = ps_bert_is_punctuation,
                                         .behavior = PS_SPLIT_ISOLATED};
    PS_TRY(ps_steps_add_pretokenizer(tokenizer, words, error));
    return ps_steps_add_pretokenizer(tokenizer, punctuation, error);
}

ps_status ps_steps_add_cleanup(ps_tokenizer *tokenizer, ps_error *error)
{
    static const char *const changes[][2] = {
        {" .", "."},   {" ?", "?"},     {" !", "!"},     {" ,", ","},
        {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},   {" do not", " don't"},
        {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
    };
    for (size_t i = 0; i < PS_COUNT(changes); i++) {
        const ps_decoder step = {.kind = PS_DECODE_REPLACE,
                                 .from = ps_slice_of(changes[i][0]),
                                 .to = ps_slice_of(changes[i][1])};
        PS_TRY(ps_steps_add_decoder(tokenizer, step, error));
    }
    return PS_OK;
}

ps_status ps_frame_append(ps_buffer *ids, int64_t id, ps_error *error)
{
    enum { MAX_SPECIAL_IDS = 1024 };
    if (id < 0 || id >= PS_VOCABULARY_MAX_SIZE)
        return PS_FAIL(error, PS_ERROR_FORMAT, "a special token has no valid id");
    if (ids->size / sizeof(int32_t) == MAX_SPECIAL_IDS)
        return PS_FAIL(error, PS_ERROR_FORMAT, "more special tokens than the limit of %d",
                       MAX_SPECIAL_IDS);
    ps_buffer_append(ids, &(int32_t){(int32_t)id}, sizeof(int32_t));
    return ids->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}
