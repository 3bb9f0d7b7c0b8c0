/* Writes the float32 logits of every row of a text, straight from a back end.
 *
 *   logits FOLDER [prompt=N] [span=N] [drafts=N] [ranks=N] [index=floats] [SETTING=VALUE ...]
 *          < ids > logits
 *
 * The ids are decimal and the result is [ids, vocabulary]. The first `prompt` rows (default: all)
 * are prompt rows. The rest are generated rows, `span` to a step (default: 1).
 *
 * With `drafts`, the last so many ids get no row. So many rows of the MTP layer follow the prompt's
 * and those of each later step, as if it drafted the text's next ids. `index=floats` keeps ref's
 * indexers from rounding to FP8. `ranks` splits the model over so many threads. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/ref/ref.h"
#include "models/model.h"
#include "thread_ranks.h"

enum { PROMPT_CHUNK = 128 };

typedef struct {
    int32_t n_prompt, span, n_drafts, n_ranks;
    bool indexes_floats;
    ps_settings *settings;
    ps_model *model;
    const ps_plan *plan;
    ps_backend *backend;
    int32_t *ids, *pages;
    ps_sampled *sampled;
    float *row;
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
    else if (strcmp(option, "drafts") == 0)
        work->n_drafts = (int32_t)PS_MIN(PS_MAX(strtol(value, NULL, 10), 0), PS_MAX_DRAFTS);
    else if (strcmp(option, "ranks") == 0)
        work->n_ranks = (int32_t)PS_MIN(strtol(value, NULL, 10), MOST_THREAD_RANKS);
    else if (strcmp(option, "index") == 0)
        work->indexes_floats = strcmp(value, "floats") == 0;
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

static ps_status load(job *work, ps_error *error)
{
    const int32_t n_ids = (int32_t)work->n_ids, max_rows = PS_MAX(PROMPT_CHUNK, work->span);
    const ps_limits limits = {max_rows,
                              max_rows,
                              1,
                              n_ids,
                              .n_pages = PS_CEIL_DIV(n_ids, PS_PAGE_TOKENS),
                              .max_drafts = work->n_drafts};
    work->pages = ps_arena_alloc(&work->memory, limits.n_pages, sizeof *work->pages);
    work->sampled = ps_arena_alloc(&work->memory, max_rows, sizeof *work->sampled);
    work->row = ps_arena_alloc(&work->memory, work->plan->vocab_size, sizeof *work->row);
    if (!work->pages || !work->sampled || !work->row)
        return PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < limits.n_pages; i++)
        work->pages[i] = limits.n_pages - 1 - i;
    return work->backend->ops->load(work->backend, work->plan, &limits, error);
}

static ps_status write_row(job *work, int32_t output, ps_error *error)
{
    const size_t size = work->plan->vocab_size;
    PS_TRY(work->backend->ops->read_logits(work->backend, output, work->row, error));
    if (fwrite(work->row, sizeof *work->row, size, stdout) != size)
        return PS_FAIL(error, PS_ERROR_FILE, "can't write the logits");
    return PS_OK;
}

/* Runs the MTP layer one token ahead of the target's last span, and then on from its own states. */
static ps_status draft(job *work, ps_span span, ps_error *error)
{
    const int32_t end = span.first_position + span.n_rows;
    ps_step step = {.spans = &span, .n_spans = 1, .drafts = true};
    span.first_position++;
    span.tokens++;
    span.n_outputs = end >= work->n_prompt;
    span.drafts.recalls_rows = span.kind == PS_ROWS_PROMPT || span.n_rows > PS_KEPT_POSITIONS;
    PS_TRY(work->backend->ops->submit(work->backend, &step, error));
    if (span.n_outputs == 0)
        return PS_OK;
    PS_TRY(write_row(work, 0, error));

    step.reuses_choices = work->plan->drafts_reuse_choices;
    span.kind = PS_ROWS_GENERATED;
    span.n_rows = 1;
    span.drafts.recalls_rows = false;
    for (int32_t i = 1; i < work->n_drafts; i++) {
        span.first_position = end + i;
        span.tokens = work->ids + span.first_position;
        PS_TRY(work->backend->ops->submit(work->backend, &step, error));
        PS_TRY(write_row(work, 0, error));
    }
    return PS_OK;
}

static ps_status write_logits(job *work, ps_error *error)
{
    ps_backend *backend = work->backend;
    const int32_t n_rows = (int32_t)work->n_ids - work->n_drafts;
    const int32_t n_prompt = work->n_prompt = PS_MIN(work->n_prompt, n_rows);
    ps_span span = {.pages = work->pages, .sampling = ps_sampling_neutral()};
    span.sampling.temperature = 0;
    for (int32_t done = 0; done < n_rows; done += span.n_rows) {
        span.kind = done < n_prompt ? PS_ROWS_PROMPT : PS_ROWS_GENERATED;
        span.first_position = done;
        span.n_rows = span.n_outputs = done < n_prompt ? PS_MIN(PROMPT_CHUNK, n_prompt - done)
                                                       : PS_MIN(work->span, n_rows - done);
        span.tokens = work->ids + done;
        PS_TRY(backend->ops->submit(backend, &(ps_step){.spans = &span, .n_spans = 1}, error));
        PS_TRY(backend->ops->collect(backend, work->sampled, error));
        for (int32_t i = 0; i < span.n_outputs; i++)
            PS_TRY(write_row(work, i, error));
        if (work->n_drafts)
            PS_TRY(draft(work, span, error));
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
    PS_TRY(ps_plan_set_cache_types(ps_model_edit_plan(work->model), work->settings->key_type,
                                   work->settings->value_type, error));
    work->plan = ps_model_plan(work->model);
    if (work->n_drafts && work->plan->drafter != PS_DRAFTER_MTP)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "drafts: the model has no MTP layer");
    PS_TRY(read_ids(work, work->plan, error));
    const bool has_ranks = work->n_ranks > 1;
    thread_ranks_wanted.open = ps_backend_open;
    thread_ranks_wanted.n_ranks = work->n_ranks;
    PS_TRY(
        (has_ranks ? open_thread_ranks : ps_backend_open)(work->settings, &work->backend, error));
    if (work->indexes_floats && (work->settings->device != PS_DEVICE_REF || has_ranks))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "index=floats needs device=ref and one rank");
    if (work->indexes_floats)
        ((ps_ref *)work->backend)->indexes_floats = true;
    PS_TRY(load(work, error));
    return write_logits(work, error);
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
