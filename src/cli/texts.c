#include "cli/texts.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "engine/engine.h"
#include "text/dialect.h"

/* ---- Texts ---- */

static ps_status reserve(ps_texts *texts, size_t count, ps_error *error)
{
    return ps_array_reserve(&texts->given, &texts->capacity, count, sizeof *texts->given)
               ? PS_OK
               : PS_FAIL_MEMORY(error);
}

static ps_status take_flags(const ps_text_list *list, ps_texts *texts, ps_error *error)
{
    for (const ps_text_list *item = list; item; item = item->earlier)
        texts->count++;
    PS_TRY(reserve(texts, texts->count, error));
    for (size_t number = texts->count; list; list = list->earlier, number--)
        texts->given[number - 1] = (ps_given_text){ps_slice_of(list->text), number};
    return PS_OK;
}

static ps_status take_lines(ps_texts *texts, ps_error *error)
{
    ps_slice rest = ps_slice_of_buffer(&texts->file);
    for (size_t number = 1; rest.size > 0; number++) {
        const char *newline = memchr(rest.data, '\n', rest.size);
        ps_slice line = {rest.data, newline ? (size_t)(newline - rest.data) : rest.size};
        rest = ps_slice_cut(rest, line.size + (newline != NULL), rest.size);
        line.size -= line.size > 0 && line.data[line.size - 1] == '\r';
        if (line.size == 0)
            continue;
        PS_TRY(reserve(texts, texts->count + 1, error));
        texts->given[texts->count++] = (ps_given_text){line, number};
    }
    if (texts->count == 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s has no text", texts->source);
    return PS_OK;
}

static ps_status read_texts(const ps_settings *settings, ps_use use, ps_texts *texts,
                            ps_error *error)
{
    const ps_text_list *list = use == PS_USE_EMBED ? settings->texts : settings->documents;
    const char *flag = use == PS_USE_EMBED ? "-p" : "-d", *path = settings->prompt_file;
    if (list && path)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "give the texts with %s or with -f, not both",
                       flag);
    if (list)
        return take_flags(list, texts, error);
    if (!path && isatty(STDIN_FILENO))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "no text given: use %s TEXT or -f FILE, or pipe in a text on each line",
                       flag);
    texts->source = path ? path : "standard input";
    PS_TRY(path ? ps_file_read_text(path, &texts->file, error)
                : ps_stream_read_text(stdin, texts->source, &texts->file, error));
    return take_lines(texts, error);
}

/* ---- Tokens ---- */

static ps_status encode_one(const ps_settings *settings, const ps_input_options *options,
                            ps_texts *texts, size_t index, ps_error *error)
{
    const ps_given_text *given = &texts->given[index];
    const ps_slice text = given->text;
    const ps_engine *engine = texts->engine;
    const char *query = ps_engine_use(engine) == PS_USE_RERANK ? settings->query : NULL;
    ps_input *input = &texts->inputs[index];
    const ps_status status =
        query ? ps_engine_encode_pair(engine, query, strlen(query), text.data, text.size, options,
                                      input, error)
              : ps_engine_encode_input(engine, text.data, text.size, options, input, error);
    if (status == PS_OK)
        return PS_OK;
    if (texts->source)
        return ps_error_prefix(error, "%s, line %zu", texts->source, given->number);
    return ps_error_prefix(error, "%s %zu", query ? "document" : "text", given->number);
}

static ps_status encode_all(const ps_settings *settings, ps_texts *texts, ps_error *error)
{
    ps_input_options options = {.truncate = settings->truncate != PS_SWITCH_OFF};
    if (settings->prompt_name)
        PS_TRY(ps_engine_find_prompt(texts->engine, settings->prompt_name, &options.prompt, error));
    texts->inputs = calloc(texts->count, sizeof *texts->inputs);
    if (!texts->inputs)
        return PS_FAIL_MEMORY(error);
    size_t n_cut = 0;
    for (size_t i = 0; i < texts->count; i++) {
        PS_TRY(encode_one(settings, &options, texts, i, error));
        texts->n_tokens += texts->inputs[i].n_ids;
        n_cut += texts->inputs[i].n_dropped > 0;
    }
    /* Those before a text, which shift its index. */
    const size_t n_skipped = texts->given[texts->count - 1].number - texts->count;
    if (n_skipped > 0)
        ps_log(settings, "%s: empty lines are skipped, %zu in all", texts->source, n_skipped);
    if (n_cut > 0 && settings->truncate == PS_SWITCH_DEFAULT)
        ps_log(settings, "cut %zu of %zu texts to the limit of %d tokens", n_cut, texts->count,
               ps_engine_context_size(texts->engine));
    return PS_OK;
}

ps_status ps_texts_open(const ps_settings *settings, ps_use use, ps_texts *texts, ps_error *error)
{
    PS_TRY(read_texts(settings, use, texts, error));
    PS_TRY(ps_engine_open(settings, NULL, &texts->engine, error));
    PS_TRY(ps_engine_check_use(texts->engine, use, error));
    PS_TRY(ps_engine_load(texts->engine, settings, error));
    return encode_all(settings, texts, error);
}

void ps_texts_free(ps_texts *texts)
{
    for (size_t i = 0; texts->inputs && i < texts->count; i++)
        free(texts->inputs[i].ids);
    free(texts->inputs);
    ps_engine_destroy(texts->engine);
    free(texts->given);
    ps_buffer_free(&texts->file);
}

json_object *ps_texts_usage(const ps_texts *texts)
{
    json_object *usage = json_object_new_object();
    ps_json_set_integer(usage, "prompt_tokens", (int64_t)texts->n_tokens);
    ps_json_set_integer(usage, "total_tokens", (int64_t)texts->n_tokens);
    return usage;
}
