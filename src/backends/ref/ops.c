#include <math.h>
#include <string.h>

#include "backends/choice.h"
#include "backends/exchange.h"
#include "backends/ref/ref.h"
#include "backends/sampler.h"

static const float *weight_row(const ps_ref *ref, int32_t weight, int32_t row)
{
    return ref->weights[weight] + (size_t)row * ref->plan->weights[weight].columns;
}

/* Row `row` of a vector that is [rows, width], or NULL for PS_NONE. */
static const float *vector_row(const ps_ref *ref, int32_t vector, int32_t row, int32_t width)
{
    return vector == PS_NONE ? NULL : ref->plan->vectors[vector].values + (size_t)row * width;
}

static float element_or_zero(const float *values, int32_t index)
{
    return values ? values[index] : 0;
}

/* Several running sums lose less to rounding than one. */
__attribute__((no_sanitize("address", "undefined"))) static float
add_products(const float *a, const float *b, int32_t size)
{
    enum { SUMS = 8 };
    float sums[SUMS] = {0}, total = 0;
    for (; size >= SUMS; size -= SUMS, a += SUMS, b += SUMS)
#pragma GCC unroll 8
        for (int i = 0; i < SUMS; i++)
            sums[i] += a[i] * b[i];
    for (int32_t i = 0; i < size; i++)
        total += a[i] * b[i];
    for (int i = 0; i < SUMS; i++)
        total += sums[i];
    return total;
}

/* Most of the tests' time is spent here, so the sanitizers check only the vectors' ends. */
float ps_ref_dot(const float *a, const float *b, int32_t size)
{
    const volatile float *first = a, *second = b;
    if (size > 0)
        (void)(first[0] + first[size - 1] + second[0] + second[size - 1]);
    return add_products(a, b, size);
}

void ps_ref_normalise(const ps_ref *ref, const ps_norm *norm, float *x, int32_t size)
{
    if (norm->kind == PS_NORM_NONE)
        return;
    if (norm->kind == PS_NORM_LAYER) {
        float sum = 0;
        for (int32_t i = 0; i < size; i++)
            sum += x[i];
        for (int32_t i = 0; i < size; i++)
            x[i] -= sum / (float)size;
    }
    const int32_t group_size = size / PS_MAX(norm->n_groups, 1);
    const float *weight = ref->plan->vectors[norm->weight].values;
    const float *bias = vector_row(ref, norm->bias, 0, size);
    for (int32_t first = 0; first < size; first += group_size) {
        const float squares = ps_ref_dot(x + first, x + first, group_size);
        const float scale = 1 / sqrtf(squares / (float)group_size + norm->epsilon);
        for (int32_t i = first; i < first + group_size; i++)
            x[i] = x[i] * scale * weight[i] + element_or_zero(bias, i);
    }
}

static float activate(ps_activation activation, float limit, float x)
{
    switch (activation) {
    case PS_ACTIVATION_SILU:
        return x / (1 + expf(-x));
    case PS_ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanhf(sqrtf(2 / (float)M_PI) * (x + 0.044715f * x * x * x)));
    case PS_ACTIVATION_GELU_ERF:
        return x / 2 * (1 + erff(x * (float)M_SQRT1_2));
    case PS_ACTIVATION_RELU_SQUARED:
        return x < 0 ? 0 : x * x;
    case PS_ACTIVATION_SOFTCAP:
        return limit * tanhf(x / limit);
    case PS_ACTIVATION_CLAMPED_SWIGLU:
        x = x > limit ? limit : x;
        return x * ps_ref_sigmoid(1.702f * x);
    case PS_ACTIVATION_NONE:
        break;
    }
    return x;
}

static void embed(ps_ref *ref, const ps_op *op)
{
    const ps_weight *table = &ref->plan->weights[op->embed.table];
    const int32_t width = table->columns;
    for (int32_t row = 0; row < ref->n_rows; row++) {
        float *x = ps_ref_buffer_row(ref, op->output, row);
        const int32_t index = ref->tokens[row] - op->embed.first_token;
        const float *token =
            index >= 0 && index < table->rows ? weight_row(ref, op->embed.table, index) : NULL;
        const float *position =
            op->embed.position_table == PS_NONE
                ? NULL
                : weight_row(ref, op->embed.position_table, ref->rows[row].position);
        const int32_t second = ref->rows[row].span->second_segment;
        const float *segment = vector_row(ref, op->embed.segments,
                                          second > 0 && ref->rows[row].position >= second, width);
        for (int32_t i = 0; i < width; i++)
            x[i] = op->embed.gain * (element_or_zero(token, i) + element_or_zero(position, i) +
                                     element_or_zero(segment, i));
    }
}

/* norm(a row of the op's input), in scratch memory. */
static const float *normed_input(ps_ref *ref, const ps_op *op, const ps_norm *norm, int32_t row)
{
    const int32_t width = ref->plan->buffers[op->input].width;
    memcpy(ref->normed, ps_ref_buffer_row(ref, op->input, row), width * sizeof(float));
    ps_ref_normalise(ref, norm, ref->normed, width);
    return ref->normed;
}

static void norm(ps_ref *ref, const ps_op *op)
{
    for (int32_t row = 0; row < ref->n_rows; row++) {
        const float *x = normed_input(ref, op, &op->norm.norm, row);
        float *out = ps_ref_buffer_row(ref, op->output, row);
        for (int32_t i = 0; i < ref->plan->buffers[op->input].width; i++)
            out[i] = op->norm.accumulate ? out[i] + x[i] : x[i];
    }
}

static void gate(ps_ref *ref, const ps_op *op)
{
    for (int32_t row = 0; row < ref->n_rows; row++) {
        const float *gates = ps_ref_buffer_row(ref, op->input, row) + op->gate.input_column;
        float *out = ps_ref_buffer_row(ref, op->output, row);
        for (int32_t i = 0; i < ref->plan->buffers[op->output].width; i++)
            out[i] *= ps_ref_sigmoid(gates[i / op->gate.run]);
    }
}

static void pool(ps_ref *ref, const ps_op *op)
{
    const int32_t width = ref->plan->buffers[op->input].width;
    for (int32_t output = 0; output < ref->n_outputs; output++) {
        const int32_t last = ref->output_rows[output];
        const int32_t first =
            op->pool.pooling == PS_POOLING_LAST ? last : last - ref->rows[last].index;
        const int32_t count = op->pool.pooling == PS_POOLING_MEAN ? last - first + 1 : 1;
        float *out = memset(ref->results + (size_t)output * width, 0, width * sizeof *out);
        for (int32_t row = first; row < first + count; row++) {
            const float *x = normed_input(ref, op, &op->pool.norm, row);
            for (int32_t i = 0; i < width; i++)
                out[i] += x[i];
        }
        for (int32_t i = 0; i < width; i++)
            out[i] /= (float)count;
    }
}

/* ---- Products ---- */

/* `bias` takes the place of the op's, since an expert's is only part of a vector. */
static float linear(const ps_ref *ref, const ps_product_op *op, const float *bias,
                    int32_t weight_index, const float *x)
{
    const int32_t columns = ref->plan->weights[op->weight].columns;
    return op->gain * (ps_ref_dot(weight_row(ref, op->weight, weight_index), x, columns) +
                       element_or_zero(bias, weight_index));
}

static int32_t count_results(const ps_ref *ref, const ps_product_op *op)
{
    return ref->plan->weights[op->weight].rows / (op->gated ? 2 : 1);
}

static float result(const ps_ref *ref, const ps_product_op *op, const float *bias, int32_t index,
                    const float *x)
{
    const float y = activate(op->activation, op->limit, linear(ref, op, bias, index, x));
    if (!op->gated)
        return y;
    const float value = linear(ref, op, bias, count_results(ref, op) + index, x);
    if (op->activation != PS_ACTIVATION_CLAMPED_SWIGLU)
        return y * value;
    return y * (1 + (fabsf(value) > op->limit ? copysignf(op->limit, value) : value));
}

static float *logits_row(const ps_ref *ref, int32_t output)
{
    return ref->results + (size_t)output * ref->plan->vocab_size;
}

static void product(ps_ref *ref, const ps_op *op)
{
    const ps_product_op *options = &op->product;
    const ps_weight *weight = &ref->plan->weights[options->weight];
    const bool is_logits = op->kind == PS_OP_LOGITS;
    const int32_t n_rows = is_logits ? ref->n_outputs : ref->n_rows;
    for (int32_t row = 0; row < n_rows; row++) {
        float *x = ref->normed + (size_t)row * weight->columns;
        memcpy(x, ps_ref_buffer_row(ref, op->input, is_logits ? ref->output_rows[row] : row),
               weight->columns * sizeof *x);
        ps_ref_normalise(ref, &options->norm, x, weight->columns);
    }
    const int32_t n_results = count_results(ref, options);
    const float *bias = vector_row(ref, options->bias, 0, weight->rows);
    for (int32_t i = 0; i < n_results; i++)
        for (int32_t row = 0; row < n_rows; row++) {
            const float y =
                result(ref, options, bias, i, ref->normed + (size_t)row * weight->columns);
            float *out =
                (is_logits ? logits_row(ref, row) : ps_ref_buffer_row(ref, op->output, row)) +
                options->output_column;
            out[i] = options->accumulate ? out[i] + y : y;
        }
}

/* ---- Experts ---- */

static void add_expert(const ps_ref *ref, const ps_experts_op *op, ps_pick pick, const float *x,
                       float *out)
{
    const int32_t place = ps_experts_place(op, pick.expert);
    if (place == PS_NONE)
        return;
    const ps_product_op up = {.weight = op->up + place,
                              .activation = op->activation,
                              .gated = ref->plan->weights[op->up].gated,
                              .gain = 1,
                              .limit = op->limit};
    const ps_product_op down = {.weight = op->down + place, .gain = pick.weight};
    const ps_weight *weights = ref->plan->weights;
    const float *up_bias = vector_row(ref, op->up_bias, place, weights[op->up].rows);
    const float *down_bias = vector_row(ref, op->down_bias, place, weights[op->down].rows);
    for (int32_t i = 0; i < count_results(ref, &up); i++)
        ref->mixed[i] = result(ref, &up, up_bias, i, x);
    for (int32_t i = 0; i < count_results(ref, &down); i++)
        out[i] += result(ref, &down, down_bias, i, ref->mixed);
}

static void experts(ps_ref *ref, const ps_op *op)
{
    const ps_experts_op *mixture = &op->experts;
    uint32_t *counts = ref->expert_counts;
    for (const ps_op *earlier = ref->plan->ops; earlier < op; earlier++)
        counts += earlier->kind == PS_OP_EXPERTS ? earlier->experts.rule.n_experts : 0;
    for (int32_t row = 0; row < ref->n_rows; row++) {
        ps_pick picks[PS_MAX_PICKS];
        const float *logits = ps_ref_buffer_row(ref, mixture->logits, row);
        ref->least_margin =
            fminf(ref->least_margin, ps_choose_experts(ref->plan, mixture, logits, picks));
        for (int32_t i = 0; i < mixture->rule.n_chosen; i++)
            counts[picks[i].expert]++;
        const float *x = normed_input(ref, op, &mixture->norm, row);
        float *out = ps_ref_buffer_row(ref, op->output, row);
        if (mixture->n_ranks)
            memset(out, 0, ref->plan->buffers[op->output].width * sizeof *out);
        for (int32_t i = 0; i < ps_rule_picks(&mixture->rule); i++)
            add_expert(ref, mixture, picks[i], x, out);
    }
}

/* ---- Hidden states ---- */

static float *slot_hidden(const ps_ref *ref, const ps_span *span, int32_t position, size_t width)
{
    return ref->slot_hidden +
           (span->slot * PS_KEPT_POSITIONS + position % PS_KEPT_POSITIONS) * width;
}

static void keep(ps_ref *ref, const ps_op *op)
{
    const int32_t width = ref->plan->buffers[op->input].width;
    const bool drafts = ref->step->drafts;
    for (int32_t row = 0; row < ref->n_rows; row++) {
        const ps_ref_row *at = &ref->rows[row];
        float *x = drafts ? ref->normed : ref->row_hidden + (size_t)row * width;
        memcpy(x, ps_ref_buffer_row(ref, op->input, row), width * sizeof *x);
        ps_ref_normalise(ref, &op->keep.norm, x, width);
        if (at->span->n_rows - at->index > (drafts ? at->span->n_outputs : PS_KEPT_POSITIONS))
            continue;
        memcpy(slot_hidden(ref, at->span, at->span->first_position + at->index, width), x,
               width * sizeof *x);
        if (drafts && !ref->step->reuses_choices)
            memcpy(ps_ref_slot_choice(ref, at->span), ps_ref_row_choice(ref, row),
                   ref->choice_size * sizeof(int32_t));
    }
    if (!drafts)
        ref->n_kept_rows = ref->n_rows;
}

static void recall(ps_ref *ref, const ps_op *op)
{
    const size_t width = op->recall.width;
    for (int32_t row = 0; row < ref->n_rows; row++) {
        const ps_ref_row *at = &ref->rows[row];
        const ps_span_drafts *drafts = &at->span->drafts;
        const float *kept = drafts->recalls_rows
                                ? ref->row_hidden + (drafts->first_kept_row + at->index) * width
                                : slot_hidden(ref, at->span, at->position, width);
        memcpy(ps_ref_buffer_row(ref, op->output, row) + op->recall.output_column, kept,
               width * sizeof *kept);
    }
}

/* ---- Running ---- */

static void sample(ps_ref *ref)
{
    const int32_t vocab_size = ref->plan->vocab_size;
    for (int32_t output = 0; output < ref->n_outputs; output++) {
        const ps_ref_row *row = &ref->rows[ref->output_rows[output]];
        const ps_span *span = row->span;
        ps_sample_output(logits_row(ref, output), vocab_size, span,
                         row->index - (span->n_rows - span->n_outputs), ps_ref_drawn(ref, span),
                         ref->sampler_scratch, &ref->sampled[output]);
        if (row->index == span->n_rows - 1)
            ps_sample_remember(span, &ref->sampled[output], ps_ref_drawn(ref, span));
    }
}

static ps_status exchange(ps_ref *ref, const ps_op *op, ps_error *error)
{
    const bool is_logits = op->exchange.kind == PS_EXCHANGE_LOGITS;
    const ps_exchange rows = {ref->plan, &op->exchange, is_logits ? ref->n_outputs : ref->n_rows,
                              ref->exchanged};
    for (int32_t i = 0; i < rows.n_rows; i++)
        ps_exchange_give(&rows, i,
                         is_logits ? logits_row(ref, i) : ps_ref_buffer_row(ref, op->input, i));
    PS_TRY(ps_exchange_gather(&rows, ref->base.collectives, error));
    for (int32_t i = 0; i < rows.n_rows; i++)
        ps_exchange_take(&rows, i,
                         is_logits ? logits_row(ref, i) : ps_ref_buffer_row(ref, op->output, i));
    return PS_OK;
}

ps_status ps_ref_run(ps_ref *ref, const ps_op *op, unsigned stages, ps_error *error)
{
    switch (op->kind) {
    case PS_OP_EMBED:
        embed(ref, op);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        product(ref, op);
        break;
    case PS_OP_ATTENTION:
        ps_ref_attend(ref, op);
        break;
    case PS_OP_MIXER:
        ps_ref_mix(ref, op);
        break;
    case PS_OP_EXPERTS:
        experts(ref, op);
        break;
    case PS_OP_LATENT:
        ps_ref_attend_latents(ref, op, stages);
        break;
    case PS_OP_INDEXER:
        ps_ref_index(ref, op, stages);
        break;
    case PS_OP_NORM:
        norm(ref, op);
        break;
    case PS_OP_GATE:
        gate(ref, op);
        break;
    case PS_OP_EXCHANGE:
        return exchange(ref, op, error);
    case PS_OP_POOL:
        pool(ref, op);
        break;
    case PS_OP_KEEP:
        keep(ref, op);
        break;
    case PS_OP_RECALL:
        recall(ref, op);
        break;
    case PS_OP_SAMPLE:
        sample(ref);
        break;
    }
    return PS_OK;
}
