/* Texts to the tokens that an embedding model or a reranker takes. Any thread may call these. */
#include <stdlib.h>

#include "engine/engine.h"
#include "engine/struct_sizes.h"
#include "models/readout.h"
#include "text/tokenizer/unicode.h"

/* ---- Prompts ---- */

/* A prompt that is null in its file is empty. */
static const char *text_of_prompt(const ps_readout *readout, const char *name)
{
    const char *text = name ? ps_json_get_string(readout->prompts, name) : NULL;
    return text ? text : "";
}

ps_status ps_engine_find_prompt(const ps_engine *engine, const char *name, const char **prompt,
                                ps_error *error)
{
    const ps_readout *readout = ps_model_readout(engine->model);
    if (!readout || !readout->prompts)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the checkpoint has no prompts");
    if (json_object_object_get_ex(readout->prompts, name, NULL)) {
        *prompt = text_of_prompt(readout, name);
        return PS_OK;
    }
    ps_buffer names = {0};
    json_object_iter entry;
    json_object_object_foreachC(readout->prompts, entry)
    {
        ps_buffer_printf(&names, names.size ? ", %s" : "%s", entry.key);
    }
    ps_error_set(error, PS_ERROR_ARGUMENT, "the checkpoint has no prompt \"%.80s\"; it has %s",
                 name, names.size ? names.data : "none");
    ps_buffer_free(&names);
    return error->code;
}

/* ---- Texts ---- */

/* The tokenizer checks too, but its offset would count the prompt. */
static ps_status append_text(const ps_readout *readout, const char *name, ps_slice text,
                             ps_buffer *all, ps_error *error)
{
    const size_t n_valid = ps_utf8_valid_size(text);
    if (n_valid < text.size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the %s is not valid UTF-8 at byte %zu", name,
                       n_valid);
    if (readout->lowers_case)
        ps_unicode_lowercase(text, all);
    else
        ps_slice_append(all, text);
    return all->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}

static ps_status append_prompt(const ps_readout *readout, const char *given, ps_buffer *all,
                               ps_error *error)
{
    const char *prompt = given ? given : text_of_prompt(readout, readout->default_prompt);
    if (*prompt && readout->skips_prompts)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the checkpoint's include_prompt is false, and pooling without a prompt's "
                       "tokens is not implemented");
    return append_text(readout, "prompt", ps_slice_of(prompt), all, error);
}

/* `second` is NULL for a single text. */
static ps_status encode_framed(const ps_tokenizer *tokenizer, const ps_buffer *first,
                               const ps_buffer *second, size_t max_ids, ps_input *input,
                               ps_error *error)
{
    ps_segments segments;
    PS_TRY(ps_tokenizer_encode_segments(tokenizer, first->data, first->size,
                                        second ? ps_slice_of_buffer(second).data : NULL,
                                        second ? second->size : 0, max_ids, &segments, error));
    *input = (ps_input){segments.ids, segments.n_ids, .n_dropped = segments.n_dropped};
    if (segments.second_at < segments.n_ids)
        input->second_segment = segments.second_at;
    return PS_OK;
}

/* The model answers at the question's end, so a cut comes before that. */
static ps_status encode_question(const ps_tokenizer *tokenizer, char *const *question,
                                 const ps_buffer *query, const ps_buffer *document, size_t max_ids,
                                 ps_input *input, ps_error *error)
{
    int32_t *ending;
    size_t n_ending;
    PS_TRY(ps_tokenizer_encode(tokenizer, question[2], strlen(question[2]), /*add_special=*/false,
                               &ending, &n_ending, error));
    free(ending);
    if (n_ending >= max_ids)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a length of %zu has no room beside the end of the model's template",
                       max_ids);
    ps_buffer all = {0};
    ps_buffer_append_text(&all, question[0]);
    ps_slice_append(&all, ps_slice_of_buffer(query));
    ps_buffer_append_text(&all, question[1]);
    ps_slice_append(&all, ps_slice_of_buffer(document));
    ps_buffer_append_text(&all, question[2]);
    const ps_status status =
        all.failed ? PS_FAIL_MEMORY(error)
                   : ps_tokenizer_encode(tokenizer, all.data, all.size, /*add_special=*/false,
                                         &input->ids, &input->n_ids, error);
    ps_buffer_free(&all);
    if (status == PS_OK && input->n_ids > max_ids) {
        memmove(input->ids + max_ids - n_ending, input->ids + input->n_ids - n_ending,
                n_ending * sizeof *input->ids);
        input->n_dropped = input->n_ids - max_ids;
        input->n_ids = max_ids;
    }
    return status;
}

/* `texts` are two empty buffers to work in. `document` is NULL for a single text. */
static ps_status encode_within(const ps_engine *engine, ps_slice text, const ps_slice *document,
                               const ps_input_options *options, ps_buffer *texts, ps_input *input,
                               ps_error *error)
{
    const ps_readout *readout = ps_model_readout(engine->model);
    const ps_tokenizer *tokenizer = engine->tokenizer;
    const int32_t context = engine->limits.max_positions;
    const size_t max_ids = options->max_tokens > 0 ? PS_MIN(options->max_tokens, context) : context;
    PS_TRY(append_prompt(readout, options->prompt, &texts[0], error));
    PS_TRY(append_text(readout, document ? "query" : "text", text, &texts[0], error));
    if (document)
        PS_TRY(append_text(readout, "document", *document, &texts[1], error));
    PS_TRY(readout->question[0] ? encode_question(tokenizer, readout->question, &texts[0],
                                                  &texts[1], max_ids, input, error)
                                : encode_framed(tokenizer, &texts[0], document ? &texts[1] : NULL,
                                                max_ids, input, error));
    if (input->n_dropped == 0 || options->truncate)
        return ps_pooled_check(engine, input, error);
    input->n_ids += input->n_dropped;
    return PS_FAIL(error, PS_ERROR_CONTEXT, "it has %zu tokens%s, but the limit is %zu",
                   input->n_ids, document ? " with the query" : "", max_ids);
}

static ps_status encode(const ps_engine *engine, ps_slice text, const ps_slice *document,
                        const ps_input_options *options, ps_input *input, ps_error *error)
{
    PS_TRY(ps_engine_check_use(engine, document ? PS_USE_RERANK : PS_USE_EMBED, error));
    if (!engine->tokenizer)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no tokenizer");
    if (text.size == 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the %s is empty", document ? "query" : "text");
    ps_buffer texts[2] = {0};
    const ps_status status = encode_within(engine, text, document, options, texts, input, error);
    ps_buffer_free(&texts[0]);
    ps_buffer_free(&texts[1]);
    if (status != PS_OK) {
        free(input->ids);
        input->ids = NULL;
    }
    return status;
}

static ps_status encode_sized(const ps_engine *engine, ps_slice text, const ps_slice *document,
                              const ps_input_options *options, ps_input *input, ps_error *error,
                              size_t options_size, size_t input_size)
{
    ps_input_options whole_options = {0};
    ps_input whole_input = {0};
    memset(input, 0, input_size);
    PS_TRY(PS_STRUCT_CHECK(ps_input_options, options_size, error));
    PS_TRY(PS_STRUCT_CHECK(ps_input, input_size, error));
    memcpy(&whole_options, options, options_size);
    const ps_status status = encode(engine, text, document, &whole_options, &whole_input, error);
    memcpy(input, &whole_input, input_size);
    return status;
}

ps_status ps_engine_encode_input_sized(const ps_engine *engine, const char *text, size_t size,
                                       const ps_input_options *options, ps_input *input,
                                       ps_error *error, size_t options_size, size_t input_size)
{
    return encode_sized(engine, (ps_slice){text, size}, NULL, options, input, error, options_size,
                        input_size);
}

ps_status ps_engine_encode_pair_sized(const ps_engine *engine, const char *query, size_t query_size,
                                      const char *document, size_t document_size,
                                      const ps_input_options *options, ps_input *input,
                                      ps_error *error, size_t options_size, size_t input_size)
{
    const ps_slice second = {document_size ? document : "", document_size};
    return encode_sized(engine, (ps_slice){query, query_size}, &second, options, input, error,
                        options_size, input_size);
}
