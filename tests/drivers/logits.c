/* Writes the float32 logits of every row of a text, straight from a back end.
 *
 *   logits FOLDER [prompt=N] [span=N] [SETTING=VALUE ...] < ids > logits
 *
 * The ids are decimal and the result is [ids, vocabulary]. The first `prompt` rows (default: all)
 * are prompt rows. The rest are generated rows, `span` to a step (default: 1). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/backend.h"
#include "models/model.h"

enum { PROMPT_CHUNK = 128 };

typedef struct {
    int32_t n_prompt, span;
    ps_settings *settings;
    ps_model *model;
    ps_backend *backend;
    int32_t *ids;
    size_t n_ids, ids_capacity;
    ps_arena memory;
} job;

static void log_line(void *user, const char *line)
{
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static ps_status parse_option(job *work, char *option, ps_error *error)
{
    char *value = strchr(option, '=');
    if (!value)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s: expected NAME=VALUE", option);
    *value++ = '\0';
    if (strcmp(option, "prompt") == 0)
        work->n_prompt = (int32_t)strtol(value, NULL, 10);
    else if (strcmp(option, "span") == 0)
        work->span = (int32_t)PS_MAX(strtol(value, NULL, 10), 1);
    else
        return ps_settings_set(work->settings, option, value, error);
    return PS_OK;
}

static ps_status read_ids(job *work, const ps_plan *plan, ps_error *error)
{
    for (int32_t id; scanf("%d", &id) == 1;) {
        if (id < 0 || id >= plan->vocab_size)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "id %d is outside the vocabulary", id);
        if (!ps_array_reserve(&work->ids, &work->ids_capacity, work->n_ids + 1, sizeof id))
            return PS_FAIL_MEMORY(error);
        work->ids[work->n_ids++] = id;
    }
    if (work->n_ids == 0 || work->n_ids > (size_t)plan->max_positions)
        return PS_FAIL(error, PS_ERROR_CONTEXT, "expected 1 to %d ids, not %zu",
                       plan->max_positions, work->n_ids);
    return PS_OK;
}

static ps_status write_logits(job *work, const ps_plan *plan, ps_error *error)
{
    ps_backend *backend = work->backend;
    const int32_t n_ids = (int32_t)work->n_ids, n_prompt = PS_MIN(work->n_prompt, n_ids);
    const int32_t max_rows = PS_MAX(PROMPT_CHUNK, work->span);
    const ps_limits limits = {max_rows, max_rows, 1, n_ids,
                              .n_pages = PS_CEIL_DIV(n_ids, PS_PAGE_TOKENS)};
    int32_t *pages = ps_arena_alloc(&work->memory, limits.n_pages, sizeof *pages);
    ps_sampled *sampled = ps_arena_alloc(&work->memory, max_rows, sizeof *sampled);
    float *row = ps_arena_alloc(&work->memory, plan->vocab_size, sizeof *row);
    if (!pages || !sampled || !row)
        return PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < limits.n_pages; i++)
        pages[i] = limits.n_pages - 1 - i;
    PS_TRY(backend->ops->load(backend, plan, &limits, error));

    ps_span span = {.pages = pages, .sampling = ps_sampling_neutral()};
    span.sampling.temperature = 0;
    for (int32_t done = 0; done < n_ids; done += span.n_rows) {
        span.kind = done < n_prompt ? PS_ROWS_PROMPT : PS_ROWS_GENERATED;
        span.first_position = done;
        span.n_rows = span.n_outputs = done < n_prompt ? PS_MIN(PROMPT_CHUNK, n_prompt - done)
                                                       : PS_MIN(work->span, n_ids - done);
        span.tokens = work->ids + done;
        PS_TRY(backend->ops->submit(backend, &(ps_step){.spans = &span, .n_spans = 1}, error));
        PS_TRY(backend->ops->collect(backend, sampled, error));
        for (int32_t i = 0; i < span.n_outputs; i++) {
            PS_TRY(backend->ops->read_logits(backend, i, row, error));
            if (fwrite(row, sizeof *row, plan->vocab_size, stdout) != (size_t)plan->vocab_size)
                return PS_FAIL(error, PS_ERROR_FILE, "can't write the logits");
        }
    }
    return PS_OK;
}

static ps_status run(job *work, int argc, char **argv, ps_error *error)
{
    if (!work->settings)
        return PS_FAIL_MEMORY(error);
    if (argc < 2)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "usage: logits FOLDER [NAME=VALUE ...] < ids");
    ps_settings_set_log(work->settings, log_line, NULL);
    for (int i = 2; i < argc; i++)
        PS_TRY(parse_option(work, argv[i], error));
    PS_TRY(ps_model_open(argv[1], &work->model, error));
    PS_TRY(read_ids(work, ps_model_plan(work->model), error));
    PS_TRY(ps_backend_open(work->settings, &work->backend, error));
    return write_logits(work, ps_model_plan(work->model), error);
}

int main(int argc, char **argv)
{
    job work = {.n_prompt = INT32_MAX, .span = 1, .settings = ps_settings_create()};
    ps_error error;
    const ps_status status = run(&work, argc, argv, &error);
    if (status != PS_OK)
        fprintf(stderr, "%s\n", error.message);
    ps_backend_destroy(work.backend);
    ps_model_destroy(work.model);
    ps_settings_destroy(work.settings);
    ps_arena_free(&work.memory);
    free(work.ids);
    return status != PS_OK;
}
