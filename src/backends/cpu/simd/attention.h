/* Attention over the paged cache. The softmax is taken a chunk of positions at a time. Chunks lie
 * at fixed positions, and a query takes nothing from a position that it doesn't see, so its result
 * depends neither on the queries beside it nor on what else a page holds. */
#ifndef PS_BACKENDS_CPU_SIMD_ATTENTION_H
#define PS_BACKENDS_CPU_SIMD_ATTENTION_H

#include "backends/cpu/simd/cache_blocks.h"
#include "backends/cpu/simd/product.h"

/* Queries, scores and sums all have rows of this many floats. */
enum { CHUNK = BLOCK_PITCH };

typedef struct {
    int32_t first, end;
} range;

/* What a thread keeps of its queries. They are in the order of their positions. */
typedef struct {
    _Alignas(VECTOR_BYTES) float queries[PS_CPU_MAX_QUERIES][CHUNK];
    float scores[PS_CPU_MAX_QUERIES][CHUNK]; /* then their exponentials */
    float sums[PS_CPU_MAX_QUERIES][CHUNK];   /* of weighted values */
    float largest[PS_CPU_MAX_QUERIES], mass[PS_CPU_MAX_QUERIES];
    range seen[PS_CPU_MAX_QUERIES];
    const ps_cpu_attention *attention;
    const int32_t *pages;
    int32_t kv_head;
    int32_t chunk; /* its first position */
    int32_t end;   /* of what any query sees */
} attention_state;

KERNEL void turn(const ps_cpu_attention *layer, ps_rope rope, int32_t row, float *values)
{
    const int32_t n = layer->plan->vectors[rope.frequencies].size;
    const float *cosines = layer->turns + (size_t)row * 2 * n, *sines = cosines + n;
    if (rope.adjacent) {
        for (int32_t i = 0; i < n; i++) {
            const float x = values[2 * i], y = values[2 * i + 1];
            values[2 * i] = x * cosines[i] - y * sines[i];
            values[2 * i + 1] = y * cosines[i] + x * sines[i];
        }
        return;
    }
    for (int32_t i = 0; i < n; i += LANES) {
        const vfloat cosine = v_load_some(cosines + i, n - i), sine = v_load_some(sines + i, n - i);
        const vfloat x = v_load_some(values + i, n - i), y = v_load_some(values + n + i, n - i);
        v_store_some(values + i, x * cosine - y * sine, n - i);
        v_store_some(values + n + i, y * cosine + x * sine, n - i);
    }
}

/* Norms a query or key head of a row, then turns it. */
KERNEL void load_head(const ps_cpu_attention *attention, const ps_norm *norm, int32_t row,
                      int32_t head, float *to)
{
    const ps_attention_op *op = &attention->op->attention;
    norm_row(attention->plan, norm, attention->inputs[row] + head * op->head_size, op->head_size,
             to);
    if (op->rope != PS_NONE)
        turn(attention, (ps_rope){op->rope, op->rope_gain, false}, row, to);
}

INLINE const int32_t *row_pages(const ps_cpu_attention *attention, int32_t row)
{
    const ps_span *span = attention->rows[row].span;
    return attention->has_window_pages ? span->window_pages : span->pages;
}

/* The op's part of the page that holds a position. */
INLINE uint16_t *page_part(const ps_cpu_attention *layer, const int32_t *pages, int32_t position)
{
    return layer->cache + pages[position / PS_PAGE_TOKENS] * layer->page_stride;
}

/* The keys of that page. Its values follow them. */
INLINE uint16_t *page_keys(const ps_cpu_attention *attention, const int32_t *pages,
                           int32_t position, int32_t kv_head)
{
    return page_part(attention, pages, position) +
           kv_head * ps_cpu_head_elements(&attention->op->attention, LANES);
}

/* Writes whole vectors. */
INLINE void store_halves(const float *head, int32_t size, uint16_t *halves)
{
    for (int32_t i = 0; i < size; i += LANES)
        v_store_f16(halves + i, v_load_some(head + i, size - i));
}

KERNEL void store(const ps_cpu_attention *attention, int32_t row, int32_t kv_head)
{
    const ps_attention_op *op = &attention->op->attention;
    const int32_t size = op->head_size, position = attention->rows[row].position;
    const int32_t slot = position % PS_PAGE_TOKENS;
    uint16_t *keys = page_keys(attention, row_pages(attention, row), position, kv_head);
    float key[PS_MAX_HEAD_SIZE];
    load_head(attention, &op->key_norm, row, op->n_heads + kv_head, key);
    if (op->key_type == PS_CACHE_Q8) {
        store_blocks(true, key, size, slot, (ps_cpu_cache_block *)keys);
    } else {
        uint16_t halves[PS_MAX_HEAD_SIZE];
        store_halves(key, size, halves);
        for (int32_t i = 0; i < size; i++)
            keys[i * PS_PAGE_TOKENS + slot] = halves[i];
    }

    uint16_t *values = keys + ps_cpu_key_elements(op);
    const float *value = attention->inputs[row] + (op->n_heads + op->n_kv_heads + kv_head) * size;
    if (op->value_type == PS_CACHE_Q8)
        store_blocks(false, value, size, slot, (ps_cpu_cache_block *)values);
    else
        store_halves(value, size, values + slot * ps_cpu_value_width(size, LANES));
}

INLINE void add_cached_run(int n_rows, const float *inputs, const uint16_t *columns,
                           int32_t column_stride, int32_t n_columns, bool from_zero, float *tiles)
{
    tile_sums sums[RUN];
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        sums[r][0] = from_zero ? v_splat(0) : v_load(tiles + r * CHUNK);
        sums[r][1] = from_zero ? v_splat(0) : v_load(tiles + r * CHUNK + LANES);
    }
    for (int32_t i = 0; i < n_columns; i++, columns += column_stride) {
        prefetch_ahead((const uint8_t *)columns, TILE * sizeof *columns);
        add_column(n_rows, v_load_f16(columns), v_load_f16(columns + LANES), inputs + i, CHUNK,
                   sums);
    }
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        v_store(tiles + r * CHUNK, sums[r][0]);
        v_store(tiles + r * CHUNK + LANES, sums[r][1]);
    }
}

/* Multiplies a tile of keys or values, as a float16 weight, with rows of queries or scores. */
KERNEL void add_cached(int32_t n_rows, const float *inputs, const uint16_t *columns,
                       int32_t column_stride, int32_t n_columns, bool from_zero, float *tiles)
{
    for (int32_t length; n_rows > 0; n_rows -= length) {
        length = run_length(n_rows);
        WITH_RUN(length, add_cached_run, inputs, columns, column_stride, n_columns, from_zero,
                 tiles);
        inputs += length * CHUNK;
        tiles += length * CHUNK;
    }
}

INLINE range within_chunk(const attention_state *state, int32_t first, int32_t end)
{
    return (range){PS_MAX(first, state->chunk), PS_MIN(end, state->chunk + CHUNK)};
}

/* The 8-bit keys (at offset 0) or values of the page that holds a position. */
INLINE const ps_cpu_cache_block *page_blocks(const attention_state *state, int32_t position,
                                             size_t offset)
{
    return (const ps_cpu_cache_block *)(page_keys(state->attention, state->pages, position,
                                                  state->kv_head) +
                                        offset);
}

/* Those of the page after it, if a query sees that. */
INLINE const ps_cpu_cache_block *next_blocks(const attention_state *state, int32_t position,
                                             size_t offset)
{
    return page_blocks(state, PS_MIN(position + PS_PAGE_TOKENS, state->end - 1), offset);
}

KERNEL void score_chunk(attention_state *state, int32_t n_queries)
{
    const ps_attention_op *op = &state->attention->op->attention;
    const range any = within_chunk(state, state->seen[0].first, state->end);
    if (op->key_type == PS_CACHE_Q8) {
        for (int32_t position = any.first / PS_PAGE_TOKENS * PS_PAGE_TOKENS; position < any.end;
             position += PS_PAGE_TOKENS)
            score_blocks(n_queries, state->queries[0], op->head_size,
                         page_blocks(state, position, 0), next_blocks(state, position, 0),
                         &state->scores[0][position - state->chunk]);
        return;
    }
    for (int32_t position = any.first / TILE * TILE; position < any.end; position += TILE) {
        const uint16_t *keys = page_keys(state->attention, state->pages, position, state->kv_head);
        add_cached(n_queries, state->queries[0], keys + position % PS_PAGE_TOKENS, PS_PAGE_TOKENS,
                   op->head_size, true, &state->scores[0][position - state->chunk]);
    }
}

/* Turns those of a query's scores that it sees into weights, and rescales what it has summed so far
 * to their new largest. */
KERNEL void update_softmax(float *scores, range seen, float *largest, float *mass, float *sums,
                           int32_t n_sums)
{
    const int32_t first_lane = seen.first / LANES * LANES, end_lane = PS_ROUND_UP(seen.end, LANES);
    for (int32_t i = first_lane; i < seen.first; i++)
        scores[i] = -INFINITY;
    for (int32_t i = seen.end; i < end_lane; i++)
        scores[i] = -INFINITY;

    vfloat largest_lanes = v_splat(*largest), added = {0};
    for (int32_t i = first_lane; i < end_lane; i += LANES)
        largest_lanes = v_max(v_load(scores + i), largest_lanes);
    const float new_largest = v_largest(largest_lanes);
    for (int32_t i = first_lane; i < end_lane; i += LANES) {
        const vfloat weights = v_exp(v_load(scores + i) - new_largest);
        v_store(scores + i, weights);
        added += weights;
    }
    const vfloat rescale = v_exp(v_splat(*largest - new_largest));
    for (int32_t i = 0; i < n_sums; i += LANES)
        v_store(sums + i, v_load(sums + i) * rescale);
    *mass = *mass * rescale[0] + v_sum(added);
    *largest = new_largest;
}

KERNEL void weigh_scores(attention_state *state, int32_t query)
{
    const range seen = within_chunk(state, state->seen[query].first, state->seen[query].end);
    if (seen.first < seen.end)
        update_softmax(state->scores[query],
                       (range){seen.first - state->chunk, seen.end - state->chunk},
                       &state->largest[query], &state->mass[query], state->sums[query],
                       state->attention->op->attention.head_size);
}

KERNEL void add_values(attention_state *state, int32_t query, int32_t n_queries, int32_t first,
                       int32_t end)
{
    const ps_attention_op *op = &state->attention->op->attention;
    const int32_t size = op->head_size, width = ps_cpu_value_width(size, LANES);
    const size_t offset = ps_cpu_key_elements(op);
    const range seen = within_chunk(state, first, end);
    for (int32_t position = seen.first, count; position < seen.end; position += count) {
        const int32_t slot = position % PS_PAGE_TOKENS;
        count = PS_MIN(PS_PAGE_TOKENS - slot, seen.end - position);
        if (op->value_type == PS_CACHE_Q8) {
            const block_columns columns = {page_blocks(state, position, offset),
                                           next_blocks(state, position, offset), slot,
                                           slot + count};
            add_value_blocks(n_queries, &state->scores[query][position - slot - state->chunk], size,
                             columns, state->sums[query]);
            continue;
        }
        const uint16_t *values =
            page_keys(state->attention, state->pages, position, state->kv_head) + offset +
            slot * width;
        for (int32_t i = 0; i < size; i += TILE)
            add_cached(n_queries, &state->scores[query][position - state->chunk], values + i, width,
                       count, false, &state->sums[query][i]);
    }
}

/* Queries share the values that all of them see, and take those on either side alone. */
KERNEL void add_chunk_values(attention_state *state, int32_t n_queries)
{
    const range *seen = state->seen;
    const int32_t first_shared = seen[n_queries - 1].first;
    const int32_t end_shared = PS_MAX(first_shared, seen[0].end);
    for (int32_t i = 0; i < n_queries; i++)
        add_values(state, i, 1, seen[i].first, PS_MIN(seen[i].end, first_shared));
    add_values(state, 0, n_queries, first_shared, end_shared);
    for (int32_t i = 0; i < n_queries; i++)
        add_values(state, i, 1, end_shared, seen[i].end);
}

KERNEL void begin_query(attention_state *state, int32_t query, int32_t row, int32_t head)
{
    const ps_attention_op *op = &state->attention->op->attention;
    const ps_cpu_row *at = &state->attention->rows[row];
    const int32_t size = op->head_size,
                  end = op->bidirectional ? at->span->n_rows : at->position + 1;
    float *values = state->queries[query];
    load_head(state->attention, &op->query_norm, row, head, values);
    for (int32_t i = 0; i < size; i += LANES)
        v_store(values + i, v_load_some(values + i, size - i) * op->scale);
    memset(state->sums[query], 0, PS_ROUND_UP(size, BLOCK_SIDE) * sizeof(float));
    const bool has_sink = op->sinks != PS_NONE;
    state->largest[query] =
        has_sink ? state->attention->plan->vectors[op->sinks].values[head] : -INFINITY;
    state->mass[query] = has_sink ? 1 : 0;
    state->seen[query] = (range){op->window ? PS_MAX(0, end - op->window) : 0, end};
}

KERNEL void attend(const ps_cpu_attention *attention, ps_cpu_queries queries)
{
    const int32_t size = attention->op->attention.head_size;
    const int32_t group = attention->op->attention.n_heads / attention->op->attention.n_kv_heads;
    float *outputs[PS_CPU_MAX_QUERIES];
    attention_state state;
    if (queries.count < 1)
        return;
    state.attention = attention;
    state.pages = row_pages(attention, queries.first / group);
    state.kv_head = queries.kv_head;
    for (int32_t i = 0; i < queries.count; i++) {
        const int32_t row = (queries.first + i) / group;
        const int32_t head = queries.kv_head * group + (queries.first + i) % group;
        begin_query(&state, i, row, head);
        outputs[i] = attention->outputs[row] + head * size;
    }
    state.end = state.seen[queries.count - 1].end;
    for (state.chunk = state.seen[0].first / CHUNK * CHUNK; state.chunk < state.end;
         state.chunk += CHUNK) {
        score_chunk(&state, queries.count);
        for (int32_t i = 0; i < queries.count; i++)
            weigh_scores(&state, i);
        add_chunk_values(&state, queries.count);
    }
    for (int32_t i = 0; i < queries.count; i++) {
        const float factor = 1 / state.mass[i];
        for (int32_t j = 0; j < size; j += LANES)
            v_store_some(outputs[i] + j, v_load(state.sums[i] + j) * factor, size - j);
    }
}

#endif
