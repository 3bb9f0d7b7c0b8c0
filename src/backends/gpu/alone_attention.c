/* The GPU's attention on its own, against plain loops. Both start from the same keys and values, so
 * they must round them to the same codes, which two whole models don't. */
#include <math.h>

#include "backends/gpu/alone.h"
#include "backends/gpu/memory.h"
#include "backends/ref/ref.h"
#include "backends/sampling.h"
#include "base/half.h"

/* A prompt and two generated rows are checked. The row after them has keys and values that aren't
 * finite, which lie masked in their page. */
enum { HEADS_PROMPT = 41, HEADS_CHECKED = HEADS_PROMPT + 2, HEADS_ROWS = HEADS_CHECKED + 1 };
enum { N_HEADS = 2, HEADS_PER_ROW = 3 * N_HEADS }; /* queries, keys and values */

/* One channel in 40 of the keys and values is an outlier, and one row's first group is zero. */
static float head_input(int32_t row, int32_t head, int32_t element)
{
    const float noise = (float)(ps_sample_stream(row, head, element) >> 40) * 0x1p-23f - 1;
    if (head < N_HEADS)
        return ps_f16_to_float(ps_float_to_f16(noise));
    if (row == HEADS_CHECKED)
        return (const float[]){NAN, INFINITY, -1e30f}[element % 3];
    if (row == 3 && element < PS_CACHE_GROUP)
        return 0;
    return element % 40 == 7 ? 30 * noise : noise;
}

static void read_cached_head(ps_cache_type type, int32_t row, int32_t head, int32_t size, float *to)
{
    for (int32_t i = 0; i < size; i++)
        to[i] = head_input(row, head, i);
    ps_ref_round_head(type, to, size);
}

/* Among the scores, or so far from them that its weight is beyond a float's range. */
static float head_sink(const ps_attention_op *op, int32_t head)
{
    return head == 0 ? 2 : op->key_type == PS_CACHE_Q8 ? 200 : -200;
}

/* Keys, values, weights and the result are each rounded to float16 once. */
static void check_attended_head(ps_gpu_bench *bench, const ps_attention_op *op, int32_t row,
                                int32_t head, const uint16_t *found, float *worst)
{
    double sums[PS_MAX_HEAD_SIZE] = {0}, magnitudes[PS_MAX_HEAD_SIZE] = {0};
    double total = op->sinks == PS_NONE ? 0 : exp((double)head_sink(op, head)), score_magnitude = 0;
    for (int32_t seen = 0; seen <= row; seen++) {
        float key[PS_MAX_HEAD_SIZE], value[PS_MAX_HEAD_SIZE];
        read_cached_head(op->key_type, seen, N_HEADS + head, op->head_size, key);
        read_cached_head(op->value_type, seen, 2 * N_HEADS + head, op->head_size, value);
        double score = 0, magnitude = 0;
        for (int32_t i = 0; i < op->head_size; i++) {
            const double term = (double)op->scale * head_input(row, head, i) * key[i];
            score += term;
            magnitude += fabs(term);
        }
        const double weight = exp(score);
        score_magnitude = fmax(score_magnitude, magnitude);
        total += weight;
        for (int32_t i = 0; i < op->head_size; i++) {
            sums[i] += weight * value[i];
            magnitudes[i] += weight * fabsf(value[i]);
        }
    }
    for (int32_t i = 0; i < op->head_size; i++) {
        const double bound = 0x1p-11 * (3 + 2 * score_magnitude) * magnitudes[i] / total + 0x1p-24;
        const float value = ps_f16_to_float(found[i]);
        if (!ps_gpu_bench_is_near(value, sums[i] / total, bound, worst))
            ps_gpu_bench_fail(bench, "%s row %d, element %d: %g for %g",
                              row < HEADS_PROMPT ? "prompt" : "generated", row, i, value,
                              sums[i] / total);
    }
}

/* All that the kernels read and write but the cache, for one copy each way. */
typedef struct {
    _Alignas(16) uint16_t queries[HEADS_ROWS * N_HEADS * PS_MAX_HEAD_SIZE];
    float sinks[PS_ROUND_UP(N_HEADS, 4)];
    _Alignas(16) float inputs[HEADS_ROWS][HEADS_PER_ROW * PS_MAX_HEAD_SIZE];
    uint16_t outputs[HEADS_ROWS][N_HEADS * PS_MAX_HEAD_SIZE];
    ps_gpu_row rows[HEADS_ROWS];
    ps_gpu_span prompt;
    int32_t pages[2];
    uint32_t n_tasks_drawn;
} attention_arrays;

static void run_attention(ps_gpu_device *device, const ps_attention_op *op,
                          attention_arrays *arrays, uint16_t *cache)
{
    ps_gpu_attention_args args = {
        N_HEADS,
        N_HEADS,
        op->head_size,
        .scale = op->scale,
        .key_type = op->key_type,
        .value_type = op->value_type,
        .sinks = op->sinks == PS_NONE ? NULL : arrays->sinks,
        .rows = arrays->rows,
        .n_rows = HEADS_PROMPT,
        .input = {.data = arrays->inputs, .pitch = PS_COUNT(arrays->inputs[0])},
        .output = {.data = arrays->outputs, .pitch = PS_COUNT(arrays->outputs[0])},
        .cache = cache,
        .page_table = arrays->pages,
        .max_splits = 1,
        .n_tasks_drawn = &arrays->n_tasks_drawn,
        .spans = &arrays->prompt,
        .n_spans = 1,
        .longest_span = HEADS_PROMPT,
        .queries = arrays->queries};
    ps_gpu_turn_prompt_heads(device, &args);
    ps_gpu_attend_prompt(device, &args);
    device->dependent_launch = false; /* generated rows read older pages before they wait */
    args.queries = NULL;
    args.n_rows = 1;
    /* The last row goes first, and so writes the others of its span too. */
    for (int32_t row = HEADS_ROWS - 1; row >= HEADS_PROMPT; row--) {
        args.rows = arrays->rows + row;
        args.input.data = arrays->inputs[row];
        args.output.data = arrays->outputs[row];
        ps_gpu_attend_generated(device, &args);
    }
}

static void check_attention(ps_gpu_bench *bench, ps_attention_case shape, float *worst)
{
    const int32_t head_size = shape.head_size;
    const ps_op op = {PS_OP_ATTENTION,
                      .attention = {N_HEADS, N_HEADS, head_size, 1 / sqrtf((float)head_size),
                                    .key_type = shape.keys, .value_type = shape.values,
                                    .sinks = shape.has_sinks ? 0 : PS_NONE}};
    attention_arrays *arrays = ps_gpu_bench_host_array(bench, 1, sizeof *arrays);
    if (!arrays)
        return;
    arrays->prompt.n_rows = HEADS_PROMPT;
    arrays->pages[0] = 1;
    for (int32_t head = 0; head < N_HEADS; head++)
        arrays->sinks[head] = head_sink(&op.attention, head);
    for (int32_t row = 0; row < HEADS_ROWS; row++) {
        arrays->rows[row] =
            (ps_gpu_row){.position = row, .span_position = row < HEADS_PROMPT ? 0 : HEADS_PROMPT};
        for (int32_t i = 0; i < HEADS_PER_ROW * head_size; i++)
            arrays->inputs[row][i] = head_input(row, i / head_size, i % head_size);
    }
    uint16_t *cache =
        ps_gpu_bench_array(bench, NULL, PS_COUNT(arrays->pages) * ps_gpu_page_bytes(&op));
    attention_arrays *on_device = ps_gpu_bench_array(bench, arrays, sizeof *arrays);
    if (!on_device)
        return;
    run_attention(&bench->device, &op.attention, on_device, cache);
    ps_gpu_download(&bench->device, arrays, on_device, sizeof *arrays);
    for (int32_t i = 0; i < HEADS_CHECKED * N_HEADS; i++)
        check_attended_head(bench, &op.attention, i / N_HEADS, i % N_HEADS,
                            &arrays->outputs[i / N_HEADS][i % N_HEADS * head_size], worst);
}

ps_status ps_gpu_check_attention(const ps_settings *settings, ps_attention_case shape, float *worst,
                                 ps_error *error)
{
    ps_gpu_bench bench;
    if (ps_gpu_bench_open(&bench, settings))
        check_attention(&bench, shape, worst);
    return ps_gpu_bench_close(&bench, error);
}
