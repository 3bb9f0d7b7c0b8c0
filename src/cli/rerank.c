/* penstock rerank: a query and documents in, the documents out, best first. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "cli/output.h"
#include "cli/texts.h"
#include "engine/pooled.h"

static void print_lines(const ps_texts *texts, const ps_ranked *ranking, size_t count)
{
    for (const ps_ranked *result = ranking; result < ranking + count; result++) {
        const ps_slice text = texts->given[result->index].text;
        printf("%.6g\t%zu\t", result->score, result->index);
        for (size_t i = 0; i < text.size; i++)
            putchar(text.data[i] == '\n' ? ' ' : text.data[i]);
        putchar('\n');
    }
}

static void print_json(const ps_texts *texts, const ps_ranked *ranking, size_t count)
{
    json_object *results = json_object_new_array();
    for (const ps_ranked *result = ranking; result < ranking + count; result++) {
        const ps_slice text = texts->given[result->index].text;
        json_object *entry = json_object_new_object();
        ps_json_set_integer(entry, "index", (int64_t)result->index);
        ps_json_set_real(entry, "relevance_score", result->score);
        json_object_object_add(ps_json_set_object(entry, "document"), "text",
                               json_object_new_string_len(text.data, (int)text.size));
        json_object_array_add(results, entry);
    }
    json_object *all = json_object_new_object();
    json_object_object_add(all, "results", results);
    json_object_object_add(all, "usage", ps_texts_usage(texts));
    ps_output_print(all);
}

static ps_status rerank(const ps_settings *settings, const ps_texts *texts, ps_error *error)
{
    const size_t count = texts->count;
    float *scores = calloc(count, sizeof *scores);
    ps_ranked *ranking = calloc(count, sizeof *ranking);
    const ps_status status =
        scores && ranking ? ps_engine_rerank(texts->engine, texts->inputs, count, scores, error)
                          : PS_FAIL_MEMORY(error);
    if (status == PS_OK) {
        for (size_t i = 0; i < count; i++)
            ranking[i] = (ps_ranked){i, scores[i]};
        ps_ranked_sort(ranking, count);
        const size_t n_listed = settings->top_n ? PS_MIN((size_t)settings->top_n, count) : count;
        (settings->json ? print_json : print_lines)(texts, ranking, n_listed);
    }
    free(scores);
    free(ranking);
    return status;
}

ps_status ps_cli_rerank(const ps_settings *settings, ps_error *error)
{
    if (!settings->query)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no query given: use -q TEXT");
    ps_texts texts = {0};
    ps_status status = ps_texts_open(settings, PS_USE_RERANK, &texts, error);
    if (status == PS_OK)
        status = rerank(settings, &texts, error);
    ps_texts_free(&texts);
    return status;
}
