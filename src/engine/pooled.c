#include "engine/pooled.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/request.h"
#include "engine/struct_sizes.h"
#include "models/readout.h"

/* ---- The model's use ---- */

ps_use ps_engine_use(const ps_engine *engine)
{
    const ps_readout *readout = ps_model_readout(engine->model);
    return !readout ? PS_USE_GENERATE : readout->ranks ? PS_USE_RERANK : PS_USE_EMBED;
}

int32_t ps_engine_embedding_size(const ps_engine *engine)
{
    return ps_engine_use(engine) == PS_USE_EMBED ? ps_model_readout(engine->model)->size : 0;
}

ps_status ps_engine_check_use(const ps_engine *engine, ps_use use, ps_error *error)
{
    static const struct {
        const char *verb, *instead;
    } uses[] = {
        [PS_USE_GENERATE] = {"generate text", "generates text"},
        [PS_USE_EMBED] = {"embed", "embeds, with 'penstock embed' or at /v1/embeddings"},
        [PS_USE_RERANK] = {"rerank", "reranks, with 'penstock rerank' or at /v1/rerank"},
    };
    const ps_use own = ps_engine_use(engine);
    if (own == use)
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "this model doesn't %s: it %s%s", uses[use].verb,
                   uses[own].instead,
                   use == PS_USE_EMBED ? ". To embed with it anyway, load it with --pooling last, "
                                         "mean or cls"
                                       : "");
}

/* ---- Steps ---- */

bool ps_pooled_allocate(ps_engine *engine)
{
    const ps_readout *readout = ps_model_readout(engine->model);
    if (!readout)
        return true;
    ps_pooled *pooled = &engine->pooled;
    pooled->rows = calloc(engine->limits.max_outputs, readout->width * sizeof(float));
    pooled->results = calloc(engine->limits.max_outputs, readout->size * sizeof(float));
    pooled->scratch = calloc(2, readout->widest * sizeof(float));
    return pooled->rows && pooled->results && pooled->scratch;
}

void ps_pooled_free(ps_pooled *pooled)
{
    free(pooled->rows);
    free(pooled->results);
    free(pooled->scratch);
}

ps_status ps_pooled_check(const ps_engine *engine, const ps_input *input, ps_error *error)
{
    if (input->n_ids == 0 || !input->ids)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "it has no tokens");
    if (input->n_ids > (size_t)engine->limits.max_positions)
        return PS_FAIL(error, PS_ERROR_CONTEXT, "it has %zu tokens, but the context holds only %d",
                       input->n_ids, engine->limits.max_positions);
    if (input->second_segment > input->n_ids)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "its second segment starts after its end");
    return ps_request_check_ids(input->ids, input->n_ids, engine->plan->vocab_size, error);
}

ps_status ps_pooled_submit(ps_engine *engine, const ps_input *input, bool use_prefix_cache,
                           void *user, ps_request_id *id, ps_error *error)
{
    const ps_request request = {.prompt = input->ids,
                                .n_prompt = input->n_ids,
                                .use_prefix_cache = use_prefix_cache,
                                .user = user};
    ps_sequence *sequence =
        ps_sequence_create_pooled(&request, engine->last_id + 1, (int32_t)input->second_segment);
    if (!sequence)
        return PS_FAIL_MEMORY(error);
    ps_scheduler_add(engine->scheduler, sequence);
    *id = ++engine->last_id;
    return PS_OK;
}

static bool are_finite(const float *values, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return false;
    return true;
}

ps_status ps_pooled_collect(ps_engine *engine, ps_error *error)
{
    const ps_readout *readout = ps_model_readout(engine->model);
    const ps_pooled *pooled = &engine->pooled;
    PS_TRY(engine->backend->ops->read_pooled(engine->backend, pooled->rows, error));
    for (int32_t i = 0; i < ps_scheduler_outputs_due(engine->scheduler); i++) {
        const float *row = pooled->rows + (size_t)i * readout->width;
        float *result = pooled->results + (size_t)i * readout->size;
        ps_readout_apply(readout, row, pooled->scratch, result);
        const bool is_finite = are_finite(row, readout->width) && are_finite(result, readout->size);
        engine->sampled[i].token = is_finite ? 0 : -1;
    }
    return PS_OK;
}

void ps_pooled_read(const ps_engine *engine, const ps_event *event, int32_t size, bool normalises,
                    float *vector)
{
    const size_t output = engine->advances[event - engine->events].output;
    const float *result = engine->pooled.results + output * ps_model_readout(engine->model)->size;
    ps_readout_copy(result, size, normalises, vector);
}

/* ---- A whole batch ---- */

typedef struct {
    const void *inputs; /* the caller's ps_input, which may be smaller than the library's */
    size_t n_inputs, input_size;
    int32_t size;
    bool normalises;
    float *vectors;
} batch;

static ps_input input_at(const batch *all, size_t index)
{
    ps_input input = {0};
    memcpy(&input, (const char *)all->inputs + index * all->input_size, all->input_size);
    return input;
}

/* The engine holds only enough to fill its next step, since it copies each input. */
static ps_status run_inputs(ps_engine *engine, const batch *all, ps_error *error)
{
    const size_t most_queued = 2 * (size_t)engine->limits.max_sequences;
    const ps_request_id first_id = engine->last_id + 1;
    for (size_t n_queued = 0, n_done = 0, n_events; n_done < all->n_inputs; n_done += n_events) {
        ps_request_id id;
        while (n_queued < PS_MIN(all->n_inputs, n_done + most_queued)) {
            const ps_input input = input_at(all, n_queued++);
            PS_TRY(ps_pooled_submit(engine, &input, engine->defaults.request.use_prefix_cache, NULL,
                                    &id, error));
        }
        const ps_event *events;
        PS_TRY(ps_engine_step(engine, &events, &n_events, error));
        for (const ps_event *event = events; event < events + n_events; event++) {
            if (event->finish == PS_FINISH_ERROR)
                return PS_FAIL(error, PS_ERROR_FORMAT, "%s", event->error);
            float *vector = all->vectors + (event->request - first_id) * all->size;
            ps_pooled_read(engine, event, all->size, all->normalises, vector);
        }
    }
    return PS_OK;
}

static ps_status run_batch(ps_engine *engine, const batch *all, ps_error *error)
{
    PS_TRY(PS_STRUCT_CHECK(ps_input, all->input_size, error));
    for (size_t i = 0; i < all->n_inputs; i++) {
        const ps_input input = input_at(all, i);
        if (ps_pooled_check(engine, &input, error) != PS_OK)
            return ps_error_prefix(error, "input %zu", i);
    }
    ps_request_id id = engine->last_id;
    const ps_status status = run_inputs(engine, all, error);
    while (status != PS_OK && id < engine->last_id)
        ps_engine_cancel(engine, ++id);
    return status;
}

ps_status ps_engine_embed_sized(ps_engine *engine, const ps_input *inputs, size_t n_inputs,
                                int32_t size, bool normalize, float *vectors, ps_error *error,
                                size_t input_size)
{
    PS_TRY(ps_engine_check_use(engine, PS_USE_EMBED, error));
    if (size < 1 || size > ps_engine_embedding_size(engine))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "%d dimensions are wanted, but this model's vectors have %d", size,
                       ps_engine_embedding_size(engine));
    return run_batch(engine, &(batch){inputs, n_inputs, input_size, size, normalize, vectors},
                     error);
}

ps_status ps_engine_rerank_sized(ps_engine *engine, const ps_input *pairs, size_t n_pairs,
                                 float *scores, ps_error *error, size_t input_size)
{
    PS_TRY(ps_engine_check_use(engine, PS_USE_RERANK, error));
    return run_batch(engine, &(batch){pairs, n_pairs, input_size, .size = 1, .vectors = scores},
                     error);
}

/* ---- Ranking ---- */

static int compare_ranked(const void *first, const void *second)
{
    const ps_ranked *a = first, *b = second;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

void ps_ranked_sort(ps_ranked *documents, size_t count)
{
    qsort(documents, count, sizeof *documents, compare_ranked);
}
