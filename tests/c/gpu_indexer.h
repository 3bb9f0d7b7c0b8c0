/* The GPU's indexer on its own, against plain loops. Each array is its own allocation of just the
 * size that kernels.h gives, so that the sanitizer sees any overrun. Include cmocka first. */
#ifndef PS_TESTS_GPU_INDEXER_H
#define PS_TESTS_GPU_INDEXER_H

#include <math.h>

#include "backends/gpu/kernels.h"
#include "backends/sampling.h"
#include "base/fp8.h"

enum { INDEX_SLOTS = 3, INDEX_PADDING_ROWS = 3, INDEX_ROPE = 4, INDEX_KEY_COLUMN = 5 };

typedef struct {
    int32_t n_heads, head_size, top_k;
    int32_t n_pages; /* of each slot */
    bool adjacent, rounds_scales;
} index_shape;

typedef struct {
    int32_t first, n_rows; /* in each slot; none if n_rows is 0 */
} index_span;

typedef struct {
    index_shape shape;
    ps_gpu_device device;
    ps_gpu_indexer_args args; /* what all steps share */
    float frequencies[INDEX_ROPE], norm[2][PS_MAX_INDEX_HEAD_SIZE];
    void *allocations[24];
    int32_t n_allocations;
    /* Of the last step, on the host */
    int32_t n_rows;
    float *scores;
    int32_t *choices;
} index_bench;

static inline void *index_array(index_bench *bench, const void *data, size_t size)
{
    void *array = bench->allocations[bench->n_allocations++] = ps_gpu_alloc(&bench->device, size);
    assert_non_null(array);
    if (data)
        ps_gpu_upload(&bench->device, array, data, size);
    else
        ps_gpu_zero(&bench->device, array, size);
    return array;
}

static inline void index_free_from(index_bench *bench, int32_t first)
{
    while (bench->n_allocations > first)
        ps_gpu_free(bench->allocations[--bench->n_allocations]);
}

/* A row's inputs: its key, its heads' weights, and from 1000 on its queries. */
static inline float index_input(int32_t slot, int32_t position, int32_t column)
{
    return (float)(ps_sample_stream(slot, position, column) >> 40) * 0x1p-22f - 2;
}

static inline void index_open(index_bench *bench, index_shape shape, bool portable)
{
    ps_error error;
    *bench = (index_bench){.shape = shape};
    assert_int_equal(ps_gpu_device_open(portable, &bench->device, &error), PS_OK);
    for (int32_t i = 0; i < INDEX_ROPE; i++)
        bench->frequencies[i] = powf(0.1f, (float)i);
    for (int32_t i = 0; i < 2 * PS_MAX_INDEX_HEAD_SIZE; i++)
        bench->norm[i % 2][i / 2] = index_input(INDEX_SLOTS, 0, i);
    const int32_t n_pages = INDEX_SLOTS * shape.n_pages;
    int32_t *table = test_calloc(n_pages, sizeof *table);
    for (int32_t i = 0; i < n_pages; i++)
        table[i] = (shape.n_pages - 1 - i % shape.n_pages) * INDEX_SLOTS + i / shape.n_pages;
    const float *norm = index_array(bench, bench->norm, sizeof bench->norm);
    bench->args = (ps_gpu_indexer_args){
        .op = {shape.n_heads, shape.head_size, shape.top_k, .key_column = INDEX_KEY_COLUMN,
               .gain = 0.3f, .rounds_scales = shape.rounds_scales},
        .key_norm = {PS_NORM_LAYER, 1e-6f, norm, norm + PS_MAX_INDEX_HEAD_SIZE, 1},
        .rope = {NULL, INDEX_ROPE, 1.1f, shape.adjacent},
        .page_table_pitch = shape.n_pages,
        .choice_pitch = 1 + shape.top_k};
    bench->args.rope.frequencies =
        index_array(bench, bench->frequencies, sizeof bench->frequencies);
    bench->args.cache = index_array(bench, NULL, (size_t)n_pages * PS_GPU_INDEX_PAGE_BYTES);
    bench->args.page_table = index_array(bench, table, n_pages * sizeof *table);
    test_free(table);
}

static inline void index_close(index_bench *bench)
{
    index_free_from(bench, 0);
    ps_gpu_device_close(&bench->device);
    free(bench->scores);
    free(bench->choices);
}

static inline size_t index_score_pitch(const index_bench *bench)
{
    return (size_t)bench->shape.n_pages * PS_PAGE_TOKENS;
}

static inline ps_gpu_buffer index_inputs(index_bench *bench, const ps_gpu_row *rows, int32_t width,
                                         int32_t first_column)
{
    float *values = test_calloc((size_t)bench->n_rows * width, sizeof *values);
    for (int32_t i = 0; i < bench->n_rows * width; i++)
        values[i] = rows[i / width].position < 0
                        ? NAN
                        : index_input(rows[i / width].slot, rows[i / width].position,
                                      first_column + i % width);
    const ps_gpu_buffer buffer = {
        index_array(bench, values, sizeof *values * bench->n_rows * width), width, false};
    test_free(values);
    return buffer;
}

/* Rows of padding follow each span, as after one that ends early, and at the end of a graph. */
static inline void index_step(index_bench *bench, const index_span given[INDEX_SLOTS],
                              int32_t native_rows, unsigned stages)
{
    const index_shape shape = bench->shape;
    const int32_t n_lasting = bench->n_allocations;
    ps_gpu_indexer_args args = bench->args;
    ps_gpu_span spans[INDEX_SLOTS];
    for (int32_t slot = 0; slot < INDEX_SLOTS; slot++) {
        spans[slot] =
            (ps_gpu_span){.first_row = args.n_rows, .n_rows = given[slot].n_rows, .slot = slot};
        args.n_rows += given[slot].n_rows + INDEX_PADDING_ROWS;
    }
    ps_gpu_row *rows = test_calloc(args.n_rows, sizeof *rows);
    for (int32_t slot = 0; slot < INDEX_SLOTS; slot++)
        for (int32_t i = 0; i < given[slot].n_rows + INDEX_PADDING_ROWS; i++)
            rows[spans[slot].first_row + i] =
                (ps_gpu_row){.slot = slot,
                             .position = i < given[slot].n_rows ? given[slot].first + i : -1,
                             .span = slot};

    const size_t n_rows = bench->n_rows = args.n_rows;
    const size_t n_heads = n_rows * PS_ROUND_UP(shape.n_heads, PS_GPU_INDEX_HEAD_BLOCK);
    const size_t score_bytes =
        PS_MIN(n_rows, PS_GPU_SCORED_ROWS) * index_score_pitch(bench) * sizeof(float);
    const size_t choice_bytes = n_rows * args.choice_pitch * sizeof(int32_t);
    args.longest_span = PS_SHORT_SPAN_ROWS;
    args.native_rows = native_rows;
    args.rows = index_array(bench, rows, n_rows * sizeof *rows);
    args.spans = index_array(bench, spans, sizeof spans);
    args.input = index_inputs(bench, rows,
                              stages & PS_STAGE_SCORE ? shape.n_heads * shape.head_size : 1, 1000);
    args.keys = index_inputs(bench, rows, INDEX_KEY_COLUMN + shape.head_size + shape.n_heads,
                             -INDEX_KEY_COLUMN);
    args.queries = index_array(bench, NULL, n_heads * PS_MAX_INDEX_HEAD_SIZE * sizeof(uint16_t));
    args.weights = index_array(bench, NULL, n_heads * sizeof(float));
    args.scores = index_array(bench, NULL, score_bytes);
    args.choices = index_array(bench, NULL, choice_bytes);
    ps_gpu_index(&bench->device, &args, stages);

    free(bench->scores);
    free(bench->choices);
    ps_gpu_download(&bench->device, bench->scores = malloc(score_bytes), args.scores, score_bytes);
    ps_gpu_download(&bench->device, bench->choices = malloc(choice_bytes), args.choices,
                    choice_bytes);
    assert_int_equal(bench->device.failure.code, PS_OK);
    index_free_from(bench, n_lasting);
    test_free(rows);
}

/* ---- The oracle ---- */

/* Turns a key or a query, and replaces it with the values that its codes stand for. */
static inline void index_round(const index_bench *bench, int32_t position, float *x)
{
    const index_shape shape = bench->shape;
    for (int32_t i = 0; i < INDEX_ROPE; i++) {
        float *first = x + (shape.adjacent ? 2 * i : i),
              *second = first + (shape.adjacent ? 1 : INDEX_ROPE);
        const double angle = (float)position * bench->frequencies[i], a = *first, b = *second;
        *first = (float)(1.1 * (a * cos(angle) - b * sin(angle)));
        *second = (float)(1.1 * (b * cos(angle) + a * sin(angle)));
    }
    float largest = 0;
    for (int32_t i = 0; i < shape.head_size; i++)
        largest = fmaxf(largest, fabsf(x[i]));
    const float scale = ps_fp8_scale(largest, shape.rounds_scales);
    for (int32_t i = 0; i < shape.head_size; i++)
        x[i] = scale * ps_fp8_to_float(ps_float_to_fp8(x[i] / scale));
}

static inline void index_key(const index_bench *bench, int32_t slot, int32_t position, float *key)
{
    const int32_t size = bench->shape.head_size;
    double mean = 0, variance = 0;
    for (int32_t i = 0; i < size; i++)
        mean += (key[i] = index_input(slot, position, i)) / (double)size;
    for (int32_t i = 0; i < size; i++)
        variance += (key[i] - mean) * (key[i] - mean) / size;
    for (int32_t i = 0; i < size; i++)
        key[i] = (float)((key[i] - mean) / sqrt(variance + 1e-6) * bench->norm[0][i] +
                         bench->norm[1][i]);
    index_round(bench, position, key);
}

/* How many of about 100 of a row's scores are off by more than float32's sums explain. */
static inline int32_t index_count_wrong(const index_bench *bench, int32_t slot, int32_t position,
                                        const float *scores)
{
    const index_shape shape = bench->shape;
    float queries[PS_MAX_INDEX_HEADS][PS_MAX_INDEX_HEAD_SIZE] = {{0}},
          key[PS_MAX_INDEX_HEAD_SIZE] = {0};
    for (int32_t head = 0; head < shape.n_heads; head++) {
        for (int32_t i = 0; i < shape.head_size; i++)
            queries[head][i] = index_input(slot, position, 1000 + head * shape.head_size + i);
        index_round(bench, position, queries[head]);
    }
    int32_t n_wrong = 0;
    for (int32_t seen = position; seen >= 0; seen -= 1 + position / 100) {
        index_key(bench, slot, seen, key);
        double sum = 0, size = 0;
        for (int32_t head = 0; head < shape.n_heads; head++) {
            const double weight = 0.3 * index_input(slot, position, shape.head_size + head);
            double dot = 0;
            for (int32_t i = 0; i < shape.head_size; i++) {
                dot += (double)queries[head][i] * key[i];
                size += fabs(weight * queries[head][i] * key[i]);
            }
            sum += weight * fmax(dot, 0);
        }
        n_wrong += !(fabs(scores[seen] - sum) <= 2e-6 * size);
    }
    return n_wrong;
}

/* The choice is in order, and each position outside it loses to the worst inside. */
static inline void index_check_choice(const int32_t *choice, const float *scores, int32_t n_seen,
                                      int32_t top_k)
{
    assert_int_equal(choice[0], PS_MIN(n_seen, top_k));
    int32_t worst = choice[1];
    for (int32_t i = 1; i <= choice[0]; i++) {
        assert_in_range(choice[i], i > 1 ? choice[i - 1] + 1 : 0, n_seen - 1);
        worst = scores[choice[i]] <= scores[worst] ? choice[i] : worst;
    }
    for (int32_t position = 0, next = 1; position < n_seen; position++) {
        if (next <= choice[0] && choice[next] == position)
            next++;
        else
            assert_true(scores[position] < scores[worst] ||
                        (scores[position] == scores[worst] && position > worst));
    }
}

/* Three sequences have n, 9 - n and 1 rows. The first ends just past a page's edge, and the second
 * around the top-k. */
static inline void check_indexer(index_shape shape, bool portable, int32_t next_n_step)
{
    const unsigned all = PS_STAGE_TURN | PS_STAGE_SCORE | PS_STAGE_SELECT;
    const int32_t edge = (shape.n_pages - 1) * PS_PAGE_TOKENS;
    index_bench bench;
    index_open(&bench, shape, portable);
    const index_span prompts[INDEX_SLOTS] = {{0, edge}, {0, shape.top_k}, {0, edge + 31}};
    index_step(&bench, prompts, INT32_MAX, PS_STAGE_TURN);

    int32_t n_rows_checked = 0, n_rows_wrong = 0;
    for (int32_t next_n = 1; next_n <= 8; next_n += next_n_step) {
        const index_span spans[INDEX_SLOTS] = {
            {edge - next_n / 2, next_n}, {shape.top_k - 3, 9 - next_n}, {edge + 31, 1}};
        index_step(&bench, spans, next_n % 2 ? 1 : 3, all);
        float *flat_scores = bench.scores;
        int32_t *flat_choices = bench.choices;
        bench.scores = NULL;
        bench.choices = NULL;
        index_step(&bench, spans, INT32_MAX, all);
        assert_memory_equal(bench.choices, flat_choices,
                            sizeof(int32_t) * bench.n_rows * (1 + shape.top_k));
        for (int32_t slot = 0, row = 0; slot < INDEX_SLOTS; slot++, row += INDEX_PADDING_ROWS) {
            for (int32_t i = 0; i < spans[slot].n_rows; i++, row++) {
                const int32_t n_seen = spans[slot].first + i + 1;
                const size_t start = row * index_score_pitch(&bench);
                index_check_choice(bench.choices + row * (1 + shape.top_k), bench.scores + start,
                                   n_seen, shape.top_k);
                if (n_seen <= shape.top_k)
                    continue;
                assert_memory_equal(bench.scores + start, flat_scores + start,
                                    n_seen * sizeof(float));
                n_rows_wrong +=
                    index_count_wrong(&bench, slot, n_seen - 1, bench.scores + start) > 2;
                n_rows_checked++;
            }
        }
        free(flat_scores);
        free(flat_choices);
    }
    /* A value halfway between two codes may round either way, and in a query that moves a row. */
    assert_true(n_rows_checked > 10 && n_rows_wrong <= n_rows_checked / 10);
    index_close(&bench);
}

/* A prompt's rows are scored in several lots, and choose as they do one by one. */
static inline void check_indexer_on_a_prompt(index_shape shape, bool portable)
{
    const unsigned all = PS_STAGE_TURN | PS_STAGE_SCORE | PS_STAGE_SELECT;
    const int32_t n_rows = shape.n_pages * PS_PAGE_TOKENS, pitch = 1 + shape.top_k;
    assert_true(n_rows > PS_GPU_SCORED_ROWS);
    index_bench bench;
    index_open(&bench, shape, portable);
    index_step(&bench, (index_span[]){{0, 0}, {0, n_rows}, {0, 0}}, INT32_MAX, all);
    int32_t *together = bench.choices;
    bench.choices = NULL;
    for (int32_t position = PS_GPU_SCORED_ROWS - 8; position < n_rows;
         position += 1 + n_rows / 200) {
        index_step(&bench, (index_span[]){{0, 0}, {position, 1}, {0, 0}}, INT32_MAX, all);
        assert_memory_equal(together + (INDEX_PADDING_ROWS + position) * pitch,
                            bench.choices + INDEX_PADDING_ROWS * pitch, pitch * sizeof(int32_t));
    }
    free(together);
    index_close(&bench);
}

#endif
