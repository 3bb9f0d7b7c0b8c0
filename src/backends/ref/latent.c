/* Latent attention, and the indexer that chooses its positions. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/ref/ref.h"
#include "base/fp8.h"

static void multiply(const ps_ref *ref, int32_t weight, const float *x, float *y)
{
    const int32_t columns = ref->plan->weights[weight].columns;
    for (int32_t i = 0; i < ref->plan->weights[weight].rows; i++)
        y[i] = ps_ref_dot(ref->weights[weight] + (size_t)i * columns, x, columns);
}

static void store_latent(ps_ref *ref, const ps_op *op, int32_t row)
{
    const ps_latent_op *latent = &op->latent;
    const ps_ref_row *at = &ref->rows[row];
    float *entry = ps_ref_cache_entry(ref, op, at->span, at->position);
    memcpy(entry, ps_ref_buffer_row(ref, latent->latents, row),
           ps_ref_entry_floats(op) * sizeof *entry);
    ps_ref_normalise(ref, &latent->latent_norm, entry, latent->latent_size);
    ps_ref_turn(ref, latent->rope, at->position, entry + latent->latent_size);
}

/* NULL when the row sees every position. */
static const int32_t *choice_of(const ps_ref *ref, const ps_latent_op *latent, int32_t row)
{
    if (!latent->top_k)
        return NULL;
    return ref->step->reuses_choices ? ps_ref_slot_choice(ref, ref->rows[row].span)
                                     : ps_ref_row_choice(ref, row);
}

static void attend(ps_ref *ref, const ps_op *op, int32_t row, int32_t head)
{
    const ps_latent_op *latent = &op->latent;
    const ps_ref_row *at = &ref->rows[row];
    const int32_t size = latent->latent_size, rope_size = latent->rope_size;
    const float *own =
        ps_ref_buffer_row(ref, op->input, row) + head * (latent->key_size + rope_size);
    float query[PS_MAX_LATENT_SIZE + PS_MAX_LATENT_ROPE_SIZE];
    multiply(ref, latent->keys + head, own, query);
    memcpy(query + size, own + latent->key_size, rope_size * sizeof *query);
    ps_ref_turn(ref, latent->rope, at->position, query + size);

    const int32_t *choice = choice_of(ref, latent, row);
    const int32_t n_seen = choice ? choice[0] : at->position + 1;
    float max = -INFINITY, total = 0, mean[PS_MAX_LATENT_SIZE] = {0};
    for (int32_t i = 0; i < n_seen; i++) {
        const float *entry = ps_ref_cache_entry(ref, op, at->span, choice ? choice[1 + i] : i);
        ref->scores[i] = ps_ref_dot(query, entry, size + rope_size) * latent->scale;
        max = PS_MAX(max, ref->scores[i]);
    }
    for (int32_t i = 0; i < n_seen; i++) {
        const float *entry = ps_ref_cache_entry(ref, op, at->span, choice ? choice[1 + i] : i);
        const float share = expf(ref->scores[i] - max);
        total += share;
        for (int32_t j = 0; j < size; j++)
            mean[j] += share * entry[j];
    }
    for (int32_t j = 0; j < size; j++)
        mean[j] /= total;
    multiply(ref, latent->values + head, mean,
             ps_ref_buffer_row(ref, op->output, row) + head * latent->value_size);
}

void ps_ref_attend_latents(ps_ref *ref, const ps_op *op, unsigned stages)
{
    for (int32_t row = 0; row < ref->n_rows && (stages & PS_STAGE_TURN); row++)
        store_latent(ref, op, row);
    for (int32_t head = 0; head < op->latent.n_heads && (stages & PS_STAGE_ATTEND); head++)
        for (int32_t row = 0; row < ref->n_rows; row++)
            attend(ref, op, row, head);
}

/* ---- The indexer ---- */

/* Replaces a key or a query with the values of its codes, and returns their scale. */
static float round_to_fp8(const ps_ref *ref, const ps_indexer_op *indexer, float *x)
{
    if (ref->indexes_floats)
        return 1;
    float largest = 0;
    for (int32_t i = 0; i < indexer->head_size; i++)
        largest = fmaxf(largest, fabsf(x[i]));
    const float scale = ps_fp8_scale(largest, indexer->rounds_scales);
    for (int32_t i = 0; i < indexer->head_size; i++)
        x[i] = ps_fp8_to_float(ps_float_to_fp8(x[i] / scale));
    return scale;
}

static void store_key(ps_ref *ref, const ps_op *op, int32_t row)
{
    const ps_indexer_op *indexer = &op->indexer;
    const ps_ref_row *at = &ref->rows[row];
    float *entry = ps_ref_cache_entry(ref, op, at->span, at->position);
    memcpy(entry, ps_ref_buffer_row(ref, indexer->keys, row) + indexer->key_column,
           indexer->head_size * sizeof *entry);
    ps_ref_normalise(ref, &indexer->key_norm, entry, indexer->head_size);
    ps_ref_turn(ref, indexer->rope, at->position, entry);
    entry[indexer->head_size] = round_to_fp8(ref, indexer, entry);
}

static void score(ps_ref *ref, const ps_op *op, int32_t row)
{
    const ps_indexer_op *indexer = &op->indexer;
    const ps_ref_row *at = &ref->rows[row];
    const int32_t size = indexer->head_size;
    const float *given = ps_ref_buffer_row(ref, indexer->keys, row) + indexer->key_column + size;
    float queries[PS_MAX_INDEX_HEADS * PS_MAX_INDEX_HEAD_SIZE], weights[PS_MAX_INDEX_HEADS];
    memcpy(queries, ps_ref_buffer_row(ref, op->input, row) + indexer->query_column,
           indexer->n_heads * size * sizeof *queries);
    for (int32_t head = 0; head < indexer->n_heads; head++) {
        float *query = queries + head * size;
        ps_ref_turn(ref, indexer->rope, at->position, query);
        weights[head] = indexer->gain * given[head] * round_to_fp8(ref, indexer, query);
    }
    for (int32_t position = 0; position <= at->position; position++) {
        const float *key = ps_ref_cache_entry(ref, op, at->span, position);
        float sum = 0;
        for (int32_t head = 0; head < indexer->n_heads; head++)
            sum += weights[head] * fmaxf(ps_ref_dot(queries + head * size, key, size), 0);
        sum *= key[size];
        ref->candidates[position] = (ps_ref_candidate){isnan(sum) ? -INFINITY : sum, position};
    }
}

static int by_position(const void *a, const void *b)
{
    return ((const ps_ref_candidate *)a)->position - ((const ps_ref_candidate *)b)->position;
}

static int best_first(const void *a, const void *b)
{
    const float first = ((const ps_ref_candidate *)a)->score;
    const float second = ((const ps_ref_candidate *)b)->score;
    return first == second ? by_position(a, b) : first > second ? -1 : 1;
}

static float margin(const ps_ref_candidate *ranked, int32_t n_seen, int32_t n_chosen)
{
    float squares = 0;
    for (int32_t i = 0; i < n_seen; i++)
        squares += ranked[i].score * ranked[i].score;
    return (ranked[n_chosen - 1].score - ranked[n_chosen].score) / sqrtf(squares / (float)n_seen);
}

static void choose(ps_ref *ref, const ps_indexer_op *indexer, int32_t row)
{
    const int32_t n_seen = ref->rows[row].position + 1, n_chosen = PS_MIN(indexer->top_k, n_seen);
    ps_ref_candidate *candidates = ref->candidates;
    qsort(candidates, n_seen, sizeof *candidates, best_first);
    if (n_chosen < n_seen)
        ref->least_margin = fminf(ref->least_margin, margin(candidates, n_seen, n_chosen));
    qsort(candidates, n_chosen, sizeof *candidates, by_position);
    int32_t *choice = ps_ref_row_choice(ref, row);
    choice[0] = n_chosen;
    for (int32_t i = 0; i < n_chosen; i++)
        choice[1 + i] = candidates[i].position;
}

void ps_ref_index(ps_ref *ref, const ps_op *op, unsigned stages)
{
    for (int32_t row = 0; row < ref->n_rows && (stages & PS_STAGE_TURN); row++)
        store_key(ref, op, row);
    for (int32_t row = 0; row < ref->n_rows && (stages & PS_STAGE_SCORE); row++) {
        score(ref, op, row);
        if (stages & PS_STAGE_SELECT)
            choose(ref, &op->indexer, row);
    }
}
