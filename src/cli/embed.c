/* penstock embed: texts in, vectors out. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "cli/texts.h"

/* Vectors are printed after each so many texts, so that a large file takes little memory. */
enum { CHUNK_TEXTS = 1024 };

static void print_vector(const ps_settings *settings, size_t index, const float *vector,
                         int32_t size)
{
    if (settings->json)
        printf("%s{\"index\":%zu,\"embedding\":[", index ? "," : "{\"data\":[", index);
    for (int32_t i = 0; i < size; i++)
        printf("%s%.9g", i == 0 ? "" : settings->json ? "," : " ", vector[i]);
    fputs(settings->json ? "]}" : "\n", stdout);
}

static ps_status embed_chunks(const ps_settings *settings, const ps_texts *texts, int32_t size,
                              float *vectors, ps_error *error)
{
    for (size_t first = 0; first < texts->count; first += CHUNK_TEXTS) {
        const size_t count = PS_MIN(texts->count - first, CHUNK_TEXTS);
        PS_TRY(ps_engine_embed(texts->engine, texts->inputs + first, count, size,
                               !settings->no_normalize, vectors, error));
        for (size_t i = 0; i < count; i++)
            print_vector(settings, first + i, vectors + i * size, size);
        PS_TRY(ps_cli_flush(error));
    }
    if (settings->json) {
        json_object *usage = ps_texts_usage(texts);
        printf("],\"usage\":%s}\n", ps_json_text(usage));
        json_object_put(usage);
    }
    return PS_OK;
}

static ps_status embed(const ps_settings *settings, const ps_texts *texts, ps_error *error)
{
    const int32_t whole_size = ps_engine_embedding_size(texts->engine);
    const int32_t size = settings->dimensions ? (int32_t)settings->dimensions : whole_size;
    float *vectors = calloc(PS_MIN(texts->count, CHUNK_TEXTS), whole_size * sizeof *vectors);
    const ps_status status =
        vectors ? embed_chunks(settings, texts, size, vectors, error) : PS_FAIL_MEMORY(error);
    free(vectors);
    return status;
}

ps_status ps_cli_embed(const ps_settings *settings, ps_error *error)
{
    ps_texts texts = {0};
    ps_status status = ps_texts_open(settings, PS_USE_EMBED, &texts, error);
    if (status == PS_OK)
        status = embed(settings, &texts, error);
    ps_texts_free(&texts);
    return status;
}
