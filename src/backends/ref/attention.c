/* The cache's entries, rope, and attention over keys and values. */
#include <math.h>
#include <string.h>

#include "backends/ref/ref.h"
#include "base/half.h"

size_t ps_ref_entry_floats(const ps_op *op)
{
    if (op->kind == PS_OP_ATTENTION)
        return 2 * (size_t)op->attention.n_kv_heads * op->attention.head_size;
    if (op->kind == PS_OP_LATENT)
        return op->latent.latent_size + op->latent.rope_size;
    return op->kind == PS_OP_INDEXER ? op->indexer.head_size + 1 : 0;
}

float *ps_ref_cache_entry(const ps_ref *ref, const ps_op *op, const ps_span *span, int32_t position)
{
    const bool is_windowed = ps_op_has_window_pages(op, &ref->limits);
    const size_t page = (is_windowed ? span->window_pages : span->pages)[position / PS_PAGE_TOKENS];
    return ref->caches[op - ref->plan->ops] +
           (page * PS_PAGE_TOKENS + position % PS_PAGE_TOKENS) * ps_ref_entry_floats(op);
}

void ps_ref_turn(const ps_ref *ref, ps_rope rope, int32_t position, float *x)
{
    const ps_vector *frequencies = &ref->plan->vectors[rope.frequencies];
    for (int32_t i = 0; i < frequencies->size; i++) {
        const float angle = (float)position * frequencies->values[i];
        const float cosine = cosf(angle) * rope.gain, sine = sinf(angle) * rope.gain;
        const int32_t first = rope.adjacent ? 2 * i : i;
        const int32_t second = first + (rope.adjacent ? 1 : frequencies->size);
        const float a = x[first], b = x[second];
        x[first] = a * cosine - b * sine;
        x[second] = b * cosine + a * sine;
    }
}

static void turn(const ps_ref *ref, const ps_attention_op *op, int32_t position, float *head)
{
    if (op->rope != PS_NONE)
        ps_ref_turn(ref, (ps_rope){op->rope, op->rope_gain, false}, position, head);
}

void ps_ref_round_head(ps_cache_type type, float *head, int32_t size)
{
    for (int32_t first = 0; type == PS_CACHE_Q8 && first < size; first += PS_CACHE_GROUP) {
        const int32_t end = PS_MIN(first + PS_CACHE_GROUP, size);
        float largest = 0;
        for (int32_t i = first; i < end; i++)
            largest = fmaxf(largest, fabsf(head[i]));
        const float scale = ps_f16_to_float(ps_float_to_f16(largest * (1.f / PS_CACHE_MAX_CODE)));
        const float factor = scale > 0 ? PS_CACHE_MAX_CODE / largest : 0;
        for (int32_t i = first; i < end; i++)
            head[i] = rintf(head[i] * factor) * scale;
    }
}

static void store_keys_and_values(ps_ref *ref, const ps_op *op, int32_t row)
{
    const ps_attention_op *heads = &op->attention;
    const ps_ref_row *at = &ref->rows[row];
    float *entry = ps_ref_cache_entry(ref, op, at->span, at->position);
    memcpy(entry, ps_ref_buffer_row(ref, op->input, row) + heads->n_heads * heads->head_size,
           2 * heads->n_kv_heads * heads->head_size * sizeof *entry);
    for (int32_t head = 0; head < heads->n_kv_heads; head++) {
        float *key = entry + head * heads->head_size;
        ps_ref_normalise(ref, &heads->key_norm, key, heads->head_size);
        turn(ref, heads, at->position, key);
        ps_ref_round_head(heads->key_type, key, heads->head_size);
        ps_ref_round_head(heads->value_type, key + heads->n_kv_heads * heads->head_size,
                          heads->head_size);
    }
}

static void attend(ps_ref *ref, const ps_op *op, int32_t row, int32_t head)
{
    const ps_attention_op *heads = &op->attention;
    const ps_ref_row *at = &ref->rows[row];
    const int32_t size = heads->head_size;
    float query[PS_MAX_HEAD_SIZE];
    memcpy(query, ps_ref_buffer_row(ref, op->input, row) + head * size, size * sizeof *query);
    ps_ref_normalise(ref, &heads->query_norm, query, size);
    turn(ref, heads, at->position, query);

    const int32_t key_offset = head / (heads->n_heads / heads->n_kv_heads) * size;
    const int32_t value_offset = heads->n_kv_heads * size + key_offset;
    const int32_t first = heads->window ? PS_MAX(at->position - heads->window + 1, 0) : 0;
    const int32_t end = heads->bidirectional ? at->span->n_rows : at->position + 1;
    const float sink =
        heads->sinks == PS_NONE ? -INFINITY : ref->plan->vectors[heads->sinks].values[head];
    float max = sink, sums[PS_MAX_HEAD_SIZE] = {0};
    for (int32_t seen = first; seen < end; seen++) {
        const float *key = ps_ref_cache_entry(ref, op, at->span, seen) + key_offset;
        ref->scores[seen] = ps_ref_dot(query, key, size) * heads->scale;
        max = PS_MAX(max, ref->scores[seen]);
    }
    float total = expf(sink - max);
    for (int32_t seen = first; seen < end; seen++) {
        const float *value = ps_ref_cache_entry(ref, op, at->span, seen) + value_offset;
        const float share = expf(ref->scores[seen] - max);
        total += share;
        for (int32_t i = 0; i < size; i++)
            sums[i] += share * value[i];
    }
    float *out = ps_ref_buffer_row(ref, op->output, row) + head * size;
    for (int32_t i = 0; i < size; i++)
        out[i] = sums[i] / total;
}

void ps_ref_attend(ps_ref *ref, const ps_op *op)
{
    for (int32_t row = 0; row < ref->n_rows; row++)
        store_keys_and_values(ref, op, row);
    for (int32_t head = 0; head < op->attention.n_heads; head++)
        for (int32_t row = 0; row < ref->n_rows; row++)
            attend(ref, op, row, head);
}
