#include "text/tokenizer/gguf_keys.h"

#include <string.h>

#include "text/tokenizer/vocabulary.h"

static const struct {
    const char *name;
    ps_gguf_keys assumed;
} models[] = {
    {"gpt2", {PS_GGUF_BYTE_LEVEL_BPE, .bos = -1, .eos = -1, .unknown = -1, .separator = -1}},
    {"llama", {PS_GGUF_SENTENCEPIECE_BPE, .bos = 1, .eos = 2, .separator = -1, .adds_bos = true}},
    {"bert", {PS_GGUF_WORDPIECE, .bos = 101, .eos = -1, .unknown = 100, .separator = 102}},
    {"t5", {PS_GGUF_UNIGRAM, .bos = -1, .eos = 1, .unknown = 2, .separator = -1, .adds_eos = true}},
};

static ps_status read_model(const ps_config *config, ps_gguf_keys *keys)
{
    const char *name = ps_config_text(config, PS_GGUF_TOKENIZER("model"), NULL);
    size_t at = 0;
    while (at < PS_COUNT(models) && strcmp(name, models[at].name) != 0)
        at++;
    if (at == PS_COUNT(models)) {
        ps_config_fail(config, PS_ERROR_UNSUPPORTED, PS_GGUF_TOKENIZER("model"),
                       "only gpt2, llama, bert and t5 are implemented");
        return config->error->code;
    }
    *keys = models[at].assumed;
    if (keys->model != PS_GGUF_BYTE_LEVEL_BPE)
        return config->error->code;
    name = ps_config_text(config, PS_GGUF_TOKENIZER("pre"), "");
    keys->splitting = ps_gguf_find_splitting(*name ? name : "default");
    if (keys->splitting)
        keys->adds_bos = keys->splitting->adds_bos;
    else
        ps_config_refuse(config, PS_GGUF_TOKENIZER("pre"));
    return config->error->code;
}

/* Converters have written ids beyond the vocabulary, and -1 as unsigned, to mean "none". */
static void read_id(const ps_config *config, const char *key, size_t n_tokens, int32_t *id)
{
    const double given = ps_config_real(config, key, -1, INT32_MIN, UINT32_MAX);
    if (given >= 0 && given < (double)n_tokens)
        *id = (int32_t)given;
    else if (*id >= (int32_t)n_tokens)
        *id = -1;
}

static void read_adding(const ps_config *config, const char *key, int32_t id, bool *adds)
{
    *adds = ps_config_flag(config, key, *adds && id >= 0);
    if (*adds && id < 0)
        ps_config_fail(config, PS_ERROR_FORMAT, key, "the file gives that token no valid id");
}

ps_status ps_gguf_read_keys(const ps_gguf *gguf, ps_gguf_keys *keys, ps_error *error)
{
    const ps_config config = ps_gguf_config(gguf, error);
    PS_TRY(read_model(&config, keys));
    PS_TRY(ps_gguf_strings(gguf, PS_GGUF_TOKENIZER("tokens"), &keys->tokens, error));
    const size_t n_tokens = keys->tokens.count;
    if (n_tokens == 0 || n_tokens > PS_VOCABULARY_MAX_SIZE) {
        ps_config_fail(&config, PS_ERROR_FORMAT, PS_GGUF_TOKENIZER("tokens"),
                       "must list 1 to %d tokens", PS_VOCABULARY_MAX_SIZE);
        return error->code;
    }
    keys->end_of_turn = keys->end_of_message = -1;
    read_id(&config, PS_GGUF_TOKENIZER("bos_token_id"), n_tokens, &keys->bos);
    read_id(&config, PS_GGUF_TOKENIZER("eos_token_id"), n_tokens, &keys->eos);
    read_id(&config, PS_GGUF_TOKENIZER("eot_token_id"), n_tokens, &keys->end_of_turn);
    read_id(&config, PS_GGUF_TOKENIZER("eom_token_id"), n_tokens, &keys->end_of_message);
    read_id(&config, PS_GGUF_TOKENIZER("unknown_token_id"), n_tokens, &keys->unknown);
    read_id(&config, PS_GGUF_TOKENIZER("seperator_token_id"), n_tokens, &keys->separator); /* sic */
    if (keys->model == PS_GGUF_WORDPIECE) { /* always [CLS] and [SEP], whatever the flags say */
        read_id(&config, PS_GGUF_TOKENIZER("cls_token_id"), n_tokens, &keys->bos);
        keys->eos = keys->separator;
        keys->adds_bos = keys->bos >= 0;
        keys->adds_eos = keys->eos >= 0;
        return error->code;
    }
    read_adding(&config, PS_GGUF_TOKENIZER("add_bos_token"), keys->bos, &keys->adds_bos);
    read_adding(&config, PS_GGUF_TOKENIZER("add_eos_token"), keys->eos, &keys->adds_eos);
    keys->adds_separator =
        keys->separator >= 0 && ps_config_flag(&config, PS_GGUF_TOKENIZER("add_sep_token"), false);
    return error->code;
}

ps_gguf_string ps_gguf_spelling(const ps_gguf_keys *keys, int32_t id)
{
    ps_gguf_list tokens = keys->tokens;
    ps_gguf_string spelling = {"", 0};
    for (int32_t i = 0; i <= id; i++)
        spelling = ps_gguf_next_string(&tokens);
    return spelling;
}
