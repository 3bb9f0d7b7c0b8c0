/* The GPU's indexer on its own, against plain loops. Each array is its own allocation of just the
 * size that kernels.h gives, so that the sanitizer sees any overrun. */
#include <math.h>
#include <string.h>

#include "backends/gpu/alone.h"
#include "backends/sampling.h"
#include "base/fp8.h"

enum { INDEX_SLOTS = 3, INDEX_PADDING_ROWS = 3, INDEX_ROPE = 4, INDEX_KEY_COLUMN = 5 };

typedef struct {
    int32_t first, n_rows; /* in each slot; none if n_rows is 0 */
} index_span;

typedef struct {
    ps_indexer_case shape;
    ps_gpu_bench gpu;
    ps_gpu_indexer_args args; /* what all steps share */
    float frequencies[INDEX_ROPE], norm[2][PS_MAX_INDEX_HEAD_SIZE];
    /* Of the last step, on the host */
    int32_t n_rows;
    float *scores;
    int32_t *choices;
} index_bench;

/* A row's inputs: its key, its heads' weights, and from 1000 on its queries. */
static float index_input(int32_t slot, int32_t position, int32_t column)
{
    return (float)(ps_sample_stream(slot, position, column) >> 40) * 0x1p-22f - 2;
}

static bool index_open(index_bench *bench, const ps_settings *settings, ps_indexer_case shape)
{
    *bench = (index_bench){.shape = shape};
    ps_gpu_bench_open(&bench->gpu, settings);
    for (int32_t i = 0; i < INDEX_ROPE; i++)
        bench->frequencies[i] = powf(0.1f, (float)i);
    for (int32_t i = 0; i < 2 * PS_MAX_INDEX_HEAD_SIZE; i++)
        bench->norm[i % 2][i / 2] = index_input(INDEX_SLOTS, 0, i);
    const int32_t n_pages = INDEX_SLOTS * shape.n_pages;
    int32_t *table = ps_gpu_bench_host_array(&bench->gpu, n_pages, sizeof *table);
    if (!table)
        return false;
    for (int32_t i = 0; i < n_pages; i++)
        table[i] = (shape.n_pages - 1 - i % shape.n_pages) * INDEX_SLOTS + i / shape.n_pages;
    const float *norm = ps_gpu_bench_array(&bench->gpu, bench->norm, sizeof bench->norm);
    if (!norm)
        return false;
    bench->args = (ps_gpu_indexer_args){
        .op = {shape.n_heads, shape.head_size, shape.top_k, .key_column = INDEX_KEY_COLUMN,
               .gain = 0.3f, .rounds_scales = shape.rounds_scales},
        .key_norm = {PS_NORM_LAYER, 1e-6f, norm, norm + PS_MAX_INDEX_HEAD_SIZE, 1},
        .rope = {NULL, INDEX_ROPE, 1.1f, shape.adjacent},
        .page_table_pitch = shape.n_pages,
        .choice_pitch = 1 + shape.top_k};
    bench->args.rope.frequencies =
        ps_gpu_bench_array(&bench->gpu, bench->frequencies, sizeof bench->frequencies);
    bench->args.cache =
        ps_gpu_bench_array(&bench->gpu, NULL, (size_t)n_pages * PS_GPU_INDEX_PAGE_BYTES);
    bench->args.page_table = ps_gpu_bench_array(&bench->gpu, table, n_pages * sizeof *table);
    return ps_gpu_bench_ok(&bench->gpu);
}

static size_t index_score_pitch(const index_bench *bench)
{
    return (size_t)bench->shape.n_pages * PS_PAGE_TOKENS;
}

static ps_gpu_buffer index_inputs(index_bench *bench, const ps_gpu_row *rows, int32_t width,
                                  int32_t first_column)
{
    float *values =
        ps_gpu_bench_host_array(&bench->gpu, (size_t)bench->n_rows * width, sizeof *values);
    for (int32_t i = 0; values && i < bench->n_rows * width; i++)
        values[i] = rows[i / width].position < 0
                        ? NAN
                        : index_input(rows[i / width].slot, rows[i / width].position,
                                      first_column + i % width);
    return (ps_gpu_buffer){
        ps_gpu_bench_array(&bench->gpu, values, sizeof *values * bench->n_rows * width), width,
        false};
}

/* Rows of padding follow each span, as after one that ends early, and at the end of a graph. */
static bool index_step(index_bench *bench, const index_span given[INDEX_SLOTS], int32_t native_rows,
                       unsigned stages)
{
    const ps_indexer_case shape = bench->shape;
    const int32_t n_lasting = bench->gpu.n_arrays;
    ps_gpu_indexer_args args = bench->args;
    ps_gpu_span spans[INDEX_SLOTS];
    for (int32_t slot = 0; slot < INDEX_SLOTS; slot++) {
        spans[slot] =
            (ps_gpu_span){.first_row = args.n_rows, .n_rows = given[slot].n_rows, .slot = slot};
        args.n_rows += given[slot].n_rows + INDEX_PADDING_ROWS;
    }
    ps_gpu_row *rows = ps_gpu_bench_host_array(&bench->gpu, args.n_rows, sizeof *rows);
    if (!rows)
        return false;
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
    args.rows = ps_gpu_bench_array(&bench->gpu, rows, n_rows * sizeof *rows);
    args.spans = ps_gpu_bench_array(&bench->gpu, spans, sizeof spans);
    args.input = index_inputs(bench, rows,
                              stages & PS_STAGE_SCORE ? shape.n_heads * shape.head_size : 1, 1000);
    args.keys = index_inputs(bench, rows, INDEX_KEY_COLUMN + shape.head_size + shape.n_heads,
                             -INDEX_KEY_COLUMN);
    args.queries =
        ps_gpu_bench_array(&bench->gpu, NULL, n_heads * PS_MAX_INDEX_HEAD_SIZE * sizeof(uint16_t));
    args.weights = ps_gpu_bench_array(&bench->gpu, NULL, n_heads * sizeof(float));
    args.scores = ps_gpu_bench_array(&bench->gpu, NULL, score_bytes);
    args.choices = ps_gpu_bench_array(&bench->gpu, NULL, choice_bytes);
    bench->scores = ps_gpu_bench_host_array(&bench->gpu, 1, score_bytes);
    bench->choices = ps_gpu_bench_host_array(&bench->gpu, 1, choice_bytes);
    if (!bench->scores || !bench->choices)
        return false;

    ps_gpu_device *device = &bench->gpu.device;
    ps_gpu_index(device, &args, stages);
    ps_gpu_download(device, bench->scores, args.scores, score_bytes);
    ps_gpu_download(device, bench->choices, args.choices, choice_bytes);
    ps_gpu_bench_free_arrays(&bench->gpu, n_lasting);
    return ps_gpu_bench_ok(&bench->gpu);
}

/* ---- The oracle ---- */

/* Turns a key or a query, and replaces it with the values that its codes stand for. */
static void index_round(const index_bench *bench, int32_t position, float *x)
{
    const ps_indexer_case shape = bench->shape;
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

static void index_key(const index_bench *bench, int32_t slot, int32_t position, float *key)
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
static int32_t index_count_wrong(const index_bench *bench, int32_t slot, int32_t position,
                                 const float *scores)
{
    const ps_indexer_case shape = bench->shape;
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
static bool is_best_choice(const int32_t *choice, const float *scores, int32_t n_seen,
                           int32_t top_k)
{
    if (choice[0] != PS_MIN(n_seen, top_k))
        return false;
    int32_t worst = choice[1];
    for (int32_t i = 1; i <= choice[0]; i++) {
        if (choice[i] < (i > 1 ? choice[i - 1] + 1 : 0) || choice[i] >= n_seen)
            return false;
        worst = scores[choice[i]] <= scores[worst] ? choice[i] : worst;
    }
    for (int32_t position = 0, next = 1; position < n_seen; position++) {
        if (next <= choice[0] && choice[next] == position)
            next++;
        else if (!(scores[position] < scores[worst] ||
                   (scores[position] == scores[worst] && position > worst)))
            return false;
    }
    return true;
}

/* ---- The checks ---- */

enum { ALL_STAGES = PS_STAGE_TURN | PS_STAGE_SCORE | PS_STAGE_SELECT };

typedef struct {
    int32_t n_checked, n_wrong;
} row_counts;

/* Three sequences have n, 9 - n and 1 rows. The first ends just past a page's edge, and the second
 * around the top-k. */
static void check_next_n(index_bench *bench, int32_t next_n, row_counts *scored)
{
    const int32_t top_k = bench->shape.top_k, edge = (bench->shape.n_pages - 1) * PS_PAGE_TOKENS;
    const index_span spans[INDEX_SLOTS] = {
        {edge - next_n / 2, next_n}, {top_k - 3, 9 - next_n}, {edge + 31, 1}};
    if (!index_step(bench, spans, next_n % 2 ? 1 : 3, ALL_STAGES))
        return;
    const float *flat_scores = bench->scores;
    const int32_t *flat_choices = bench->choices;
    if (!index_step(bench, spans, INT32_MAX, ALL_STAGES))
        return;
    if (memcmp(bench->choices, flat_choices, sizeof(int32_t) * bench->n_rows * (1 + top_k)) != 0)
        ps_gpu_bench_fail(&bench->gpu, "next_n %d: native and flattened choices differ", next_n);
    for (int32_t slot = 0, row = 0; slot < INDEX_SLOTS; slot++, row += INDEX_PADDING_ROWS) {
        for (int32_t i = 0; i < spans[slot].n_rows; i++, row++) {
            const int32_t n_seen = spans[slot].first + i + 1;
            const size_t start = row * index_score_pitch(bench);
            const float *scores = bench->scores + start;
            if (!is_best_choice(bench->choices + row * (1 + top_k), scores, n_seen, top_k))
                ps_gpu_bench_fail(&bench->gpu, "next_n %d: row %d doesn't choose its best scores",
                                  next_n, row);
            if (n_seen <= top_k)
                continue;
            if (memcmp((const void *)scores, (const void *)(flat_scores + start),
                       n_seen * sizeof(float)) != 0)
                ps_gpu_bench_fail(&bench->gpu, "next_n %d: native and flattened scores differ",
                                  next_n);
            scored->n_wrong += index_count_wrong(bench, slot, n_seen - 1, scores) > 2;
            scored->n_checked++;
        }
    }
}

ps_status ps_gpu_check_indexer(const ps_settings *settings, ps_indexer_case shape,
                               int32_t next_n_step, ps_error *error)
{
    const int32_t edge = (shape.n_pages - 1) * PS_PAGE_TOKENS;
    const index_span prompts[INDEX_SLOTS] = {{0, edge}, {0, shape.top_k}, {0, edge + 31}};
    index_bench bench;
    row_counts scored = {0};
    if (index_open(&bench, settings, shape) &&
        index_step(&bench, prompts, INT32_MAX, PS_STAGE_TURN))
        for (int32_t next_n = 1; next_n <= 8; next_n += next_n_step)
            check_next_n(&bench, next_n, &scored);
    /* A value halfway between two codes may round either way, and in a query that moves a row. */
    if (scored.n_checked <= 10 || scored.n_wrong > scored.n_checked / 10)
        ps_gpu_bench_fail(&bench.gpu, "%d of %d rows have wrong scores", scored.n_wrong,
                          scored.n_checked);
    return ps_gpu_bench_close(&bench.gpu, error);
}

/* A prompt's rows are scored in several lots, and choose as they do one by one. */
static void check_prompt(index_bench *bench)
{
    const int32_t n_rows = bench->shape.n_pages * PS_PAGE_TOKENS, pitch = 1 + bench->shape.top_k;
    if (!index_step(bench, (index_span[]){{0, 0}, {0, n_rows}, {0, 0}}, INT32_MAX, ALL_STAGES))
        return;
    const int32_t *together = bench->choices + INDEX_PADDING_ROWS * pitch;
    for (int32_t position = PS_GPU_SCORED_ROWS - 8; position < n_rows;
         position += 1 + n_rows / 200) {
        const index_span alone[INDEX_SLOTS] = {{0, 0}, {position, 1}, {0, 0}};
        if (index_step(bench, alone, INT32_MAX, ALL_STAGES) &&
            memcmp(together + position * pitch, bench->choices + INDEX_PADDING_ROWS * pitch,
                   pitch * sizeof(int32_t)) != 0)
            ps_gpu_bench_fail(&bench->gpu, "position %d chooses others than it does alone",
                              position);
    }
}

ps_status ps_gpu_check_indexer_on_a_prompt(const ps_settings *settings, ps_indexer_case shape,
                                           ps_error *error)
{
    index_bench bench;
    if (index_open(&bench, settings, shape))
        check_prompt(&bench);
    return ps_gpu_bench_close(&bench.gpu, error);
}
