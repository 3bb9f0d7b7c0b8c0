#include <math.h>
#include <string.h>

#include "backends/choice.h"
#include "backends/ref/ref.h"
#include "backends/sampler.h"
#include "base/half.h"

static const float *weight_row(const ps_ref *ref, int32_t weight, int32_t row)
{
    return ref->weights[weight] + (size_t)row * ref->plan->weights[weight].columns;
}

static float element_or_zero(const ps_ref *ref, int32_t vector, int32_t index)
{
    return vector == PS_NONE ? 0 : ref->plan->vectors[vector].values[index];
}

/* Several running sums lose less to rounding than one. */
float ps_ref_dot(const float *a, const float *b, int32_t size)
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
    for (int32_t first = 0; first < size; first += group_size) {
        const float squares = ps_ref_dot(x + first, x + first, group_size);
        const float scale = 1 / sqrtf(squares / (float)group_size + norm->epsilon);
        for (int32_t i = first; i < first + group_size; i++)
            x[i] = x[i] * scale * weight[i] + element_or_zero(ref, norm->bias, i);
    }
}

static float activate(ps_activation activation, float x)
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
    case PS_ACTIVATION_NONE:
        break;
    }
    return x;
}

static void embed(ps_ref *ref, const ps_op *op)
{
    const int32_t width = ref->plan->weights[op->embed.table].columns;
    for (int32_t row = 0; row < ref->n_rows; row++) {
        float *x = ps_ref_buffer_row(ref, op->output, row);
        const float *token = weight_row(ref, op->embed.table, ref->tokens[row]);
        const float *position =
            op->embed.position_table == PS_NONE
                ? NULL
                : weight_row(ref, op->embed.position_table, ref->rows[row].position);
        for (int32_t i = 0; i < width; i++)
            x[i] = op->embed.gain * (token[i] + (position ? position[i] : 0));
    }
}

/* ---- Products ---- */

static float linear(const ps_ref *ref, const ps_product_op *op, int32_t weight_index,
                    const float *x)
{
    const int32_t columns = ref->plan->weights[op->weight].columns;
    return op->gain * (ps_ref_dot(weight_row(ref, op->weight, weight_index), x, columns) +
                       element_or_zero(ref, op->bias, weight_index));
}

static int32_t count_results(const ps_ref *ref, const ps_product_op *op)
{
    return ref->plan->weights[op->weight].rows / (op->gated ? 2 : 1);
}

static float result(const ps_ref *ref, const ps_product_op *op, int32_t index, const float *x)
{
    const float y = activate(op->activation, linear(ref, op, index, x));
    return op->gated ? y * linear(ref, op, count_results(ref, op) + index, x) : y;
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
    for (int32_t i = 0; i < n_results; i++)
        for (int32_t row = 0; row < n_rows; row++) {
            const float y = result(ref, options, i, ref->normed + (size_t)row * weight->columns);
            float *out = is_logits
                             ? ref->logits + (size_t)row * n_results
                             : ps_ref_buffer_row(ref, op->output, row) + options->output_column;
            out[i] = options->accumulate ? out[i] + y : y;
        }
}

/* ---- Experts ---- */

static void add_expert(const ps_ref *ref, const ps_experts_op *op, ps_pick pick, const float *x,
                       float *out)
{
    const ps_product_op up = {.weight = op->up + pick.expert,
                              .bias = PS_NONE,
                              .activation = op->activation,
                              .gated = ref->plan->weights[op->up].gated,
                              .gain = 1};
    const ps_product_op down = {
        .weight = op->down + pick.expert, .bias = PS_NONE, .gain = pick.weight};
    for (int32_t i = 0; i < count_results(ref, &up); i++)
        ref->mixed[i] = result(ref, &up, i, x);
    for (int32_t i = 0; i < count_results(ref, &down); i++)
        out[i] += result(ref, &down, i, ref->mixed);
}

static void experts(ps_ref *ref, const ps_op *op)
{
    const ps_experts_op *mixture = &op->experts;
    const int32_t width = ref->plan->buffers[op->input].width;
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
        memcpy(ref->normed, ps_ref_buffer_row(ref, op->input, row), width * sizeof(float));
        ps_ref_normalise(ref, &mixture->norm, ref->normed, width);
        for (int32_t i = 0; i < ps_rule_picks(&mixture->rule); i++)
            add_expert(ref, mixture, picks[i], ref->normed,
                       ps_ref_buffer_row(ref, op->output, row));
    }
}

/* ---- Attention ---- */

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
    const size_t page = span->pages[position / PS_PAGE_TOKENS];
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
    float max = -INFINITY, total = 0, sums[PS_MAX_HEAD_SIZE] = {0};
    for (int32_t seen = first; seen <= at->position; seen++) {
        const float *key = ps_ref_cache_entry(ref, op, at->span, seen) + key_offset;
        ref->scores[seen] = ps_ref_dot(query, key, size) * heads->scale;
        max = PS_MAX(max, ref->scores[seen]);
    }
    for (int32_t seen = first; seen <= at->position; seen++) {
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

static void attention(ps_ref *ref, const ps_op *op)
{
    for (int32_t row = 0; row < ref->n_rows; row++)
        store_keys_and_values(ref, op, row);
    for (int32_t head = 0; head < op->attention.n_heads; head++)
        for (int32_t row = 0; row < ref->n_rows; row++)
            attend(ref, op, row, head);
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
        ps_sample_output(ref->logits + (size_t)output * vocab_size, vocab_size, span,
                         row->index - (span->n_rows - span->n_outputs), ps_ref_drawn(ref, span),
                         ref->sampler_scratch, &ref->sampled[output]);
        if (row->index == span->n_rows - 1)
            ps_sample_remember(span, &ref->sampled[output], ps_ref_drawn(ref, span));
    }
}

void ps_ref_run(ps_ref *ref, const ps_op *op, unsigned stages)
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
        attention(ref, op);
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
}
