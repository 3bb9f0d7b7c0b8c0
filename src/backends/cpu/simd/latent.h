/* Latent attention. All heads of a row read the same entries of the cache, where they lie. The
 * softmax goes through the row's own list of positions a chunk at a time, so a head's result
 * depends on no other head or row. */
#ifndef PS_BACKENDS_CPU_SIMD_LATENT_H
#define PS_BACKENDS_CPU_SIMD_LATENT_H

#include "backends/cpu/simd/attention.h"

/* So many entries stay in the second-level cache between their scores and their sum. */
enum { LATENT_CHUNK = 64, ENTRIES_AHEAD = 4 };

typedef struct {
    _Alignas(VECTOR_BYTES) float sums[PS_CPU_MAX_QUERIES][PS_MAX_LATENT_SIZE];
    float scores[PS_CPU_MAX_QUERIES][LATENT_CHUNK]; /* then their exponentials */
    float largest[PS_CPU_MAX_QUERIES], mass[PS_CPU_MAX_QUERIES];
    const ps_latent_op *op;
    const float *queries; /* [heads, width] */
    int32_t width;
    int32_t n_entries;
    /* The chunk's, then the next ones to prefetch. Past the row's last, that one repeats. */
    const uint16_t *entries[LATENT_CHUNK + ENTRIES_AHEAD];
} latent_state;

INLINE uint16_t *latent_entry(const ps_cpu_attention *layer, int32_t row, int32_t position)
{
    return page_part(layer, layer->rows[row].span->pages, position) +
           position % PS_PAGE_TOKENS * ps_cpu_entry_width(&layer->op->latent, LANES);
}

/* Puts a turned rope part and the padding after the latent part of an entry or a query. */
KERNEL void append_rope(const ps_cpu_attention *layer, int32_t row, const float *part, float *to)
{
    const ps_latent_op *op = &layer->op->latent;
    const int32_t end = op->latent_size + op->rope_size;
    memcpy(to + op->latent_size, part, op->rope_size * sizeof *to);
    memset(to + end, 0, (ps_cpu_entry_width(op, LANES) - end) * sizeof *to);
    turn(layer, op->rope, row, to + op->latent_size);
}

KERNEL void store_latent(const ps_cpu_attention *layer, int32_t row, const float *latents)
{
    const ps_latent_op *op = &layer->op->latent;
    float values[PS_MAX_LATENT_SIZE + PS_MAX_LATENT_ROPE_SIZE];
    norm_row(layer->plan, &op->latent_norm, latents, op->latent_size, values);
    append_rope(layer, row, latents + op->latent_size, values);
    uint16_t *entry = latent_entry(layer, row, layer->rows[row].position);
    for (int32_t i = 0; i < ps_cpu_entry_width(op, LANES); i += LANES)
        v_store_f16(entry + i, v_load(values + i));
}

/* Two entries at a time, with their elements across the lanes: chosen positions lie anywhere. */
INLINE void score_entries(int n_heads, latent_state *state, int32_t head)
{
    const int32_t width = state->width;
    const float *queries = state->queries + head * width;
    for (int32_t i = 0; i < state->n_entries; i += 2) {
        const uint16_t *const *entries = state->entries + i;
        tile_sums dots[RUN];
        copy_sums(n_heads, dots, NULL);
        for (int32_t j = 0; j < width; j += LANES) {
            const vfloat first = v_load_f16(entries[0] + j), second = v_load_f16(entries[1] + j);
            __builtin_prefetch(entries[ENTRIES_AHEAD] + j);
            __builtin_prefetch(entries[ENTRIES_AHEAD + 1] + j);
            UNROLL
            for (int r = 0; r < n_heads; r++) {
                const vfloat query = v_load(queries + r * width + j);
                dots[r][0] = v_fma(first, query, dots[r][0]);
                dots[r][1] = v_fma(second, query, dots[r][1]);
            }
        }
        UNROLL
        for (int r = 0; r < n_heads; r++) {
            state->scores[head + r][i] = v_sum(dots[r][0]) * state->op->scale;
            state->scores[head + r][i + 1] = v_sum(dots[r][1]) * state->op->scale;
        }
    }
}

INLINE void add_entries(int n_heads, latent_state *state, int32_t head)
{
    for (int32_t j = 0; j < state->op->latent_size; j += TILE) {
        tile_sums sums[RUN];
        UNROLL
        for (int r = 0; r < n_heads; r++) {
            sums[r][0] = v_load(&state->sums[head + r][j]);
            sums[r][1] = v_load(&state->sums[head + r][j + LANES]);
        }
        for (int32_t i = 0; i < state->n_entries; i++)
            add_column(n_heads, v_load_f16(state->entries[i] + j),
                       v_load_f16(state->entries[i] + j + LANES), &state->scores[head][i],
                       LATENT_CHUNK, sums);
        UNROLL
        for (int r = 0; r < n_heads; r++) {
            v_store(&state->sums[head + r][j], sums[r][0]);
            v_store(&state->sums[head + r][j + LANES], sums[r][1]);
        }
    }
}

KERNEL void attend_chunk(latent_state *state, int32_t n_heads)
{
    for (int32_t head = 0, length; head < n_heads; head += length) {
        length = run_length(n_heads - head);
        WITH_RUN(length, score_entries, state, head);
        for (int32_t i = head; i < head + length; i++)
            update_softmax(state->scores[i], (range){0, state->n_entries}, &state->largest[i],
                           &state->mass[i], state->sums[i], state->op->latent_size);
        WITH_RUN(length, add_entries, state, head);
    }
}

KERNEL void attend_latents(const ps_cpu_attention *layer, const ps_cpu_latent_heads *heads)
{
    const ps_latent_op *op = &layer->op->latent;
    const int32_t row = heads->row, width = ps_cpu_entry_width(op, LANES);
    const int32_t n_seen = heads->choice ? heads->choice[0] : layer->rows[row].position + 1;
    latent_state state;
    state.op = op;
    state.queries = heads->absorbed;
    state.width = width;
    for (int32_t i = 0; i < heads->count; i++) {
        const float *own = layer->inputs[row] + (heads->first + i) * (op->key_size + op->rope_size);
        append_rope(layer, row, own + op->key_size, heads->absorbed + i * width);
        memset(state.sums[i], 0, PS_ROUND_UP(op->latent_size, TILE) * sizeof(float));
        state.largest[i] = -INFINITY;
        state.mass[i] = 0;
    }
    for (int32_t first = 0; first < n_seen; first += LATENT_CHUNK) {
        state.n_entries = PS_MIN(LATENT_CHUNK, n_seen - first);
        for (int32_t i = 0; i < LATENT_CHUNK + ENTRIES_AHEAD; i++) {
            const int32_t at = PS_MIN(first + i, n_seen - 1);
            state.entries[i] = latent_entry(layer, row, heads->choice ? heads->choice[1 + at] : at);
        }
        attend_chunk(&state, heads->count);
    }
    for (int32_t i = 0; i < heads->count; i++) {
        const float factor = 1 / state.mass[i];
        for (int32_t j = 0; j < op->latent_size; j += LANES)
            v_store(heads->absorbed + i * width + j, v_load(state.sums[i] + j) * factor);
    }
}

#endif
