/* Mamba-2's mixer and the gated delta net, one position at a time. */
#include <math.h>
#include <string.h>

#include "backends/ref/ref.h"

static size_t scan_floats(const ps_mixer_op *op)
{
    return (size_t)ps_mixer_inner_width(op) * op->state_size;
}

size_t ps_ref_state_floats(const ps_op *op)
{
    if (op->kind != PS_OP_MIXER)
        return 0;
    return scan_floats(&op->mixer) + (size_t)PS_RING_ROWS * ps_ring_width(&op->mixer);
}

static float *state_at(const ps_ref *ref, const ps_op *op, int32_t index)
{
    return ref->states[op - ref->plan->ops] + index * ps_ref_state_floats(op);
}

static float *ring_row(const ps_mixer_op *op, float *state, int32_t position)
{
    return state + scan_floats(op) + (size_t)(position % PS_RING_ROWS) * ps_ring_width(op);
}

static float silu(float x)
{
    return x / (1 + expf(-x));
}

/* From the ring, into a row like the ring's. */
static void convolve(const ps_plan *plan, const ps_mixer_op *op, float *state, int32_t position,
                     float *result)
{
    const int32_t channels = ps_mixer_conv_width(op);
    for (int32_t i = 0; i < channels; i++) {
        float sum = plan->vectors[op->conv_bias].values[i];
        for (int32_t back = 0; back < PS_CONV_TAPS && back <= position; back++)
            sum += plan->vectors[op->taps].values[(PS_CONV_TAPS - 1 - back) * channels + i] *
                   ring_row(op, state, position - back)[i];
        result[i] = silu(sum);
    }
    for (int32_t head = 0; head < op->n_heads; head++) {
        const float raw = ring_row(op, state, position)[channels + head] +
                          plan->vectors[op->step_bias].values[head];
        const float step = raw > 20 ? raw : log1pf(expf(raw));
        result[channels + head] = PS_MIN(op->max_step, PS_MAX(op->min_step, step));
    }
}

static void scale_to_length(float *x, int32_t size, float length)
{
    const float factor = length / sqrtf(ps_ref_dot(x, x, size) + 1e-6f);
    for (int32_t i = 0; i < size; i++)
        x[i] *= factor;
}

/* What a delta net's convolution does besides. `given` is the position's row of the ring. */
static void prepare_delta(const ps_mixer_op *op, const float *given, float *convolved)
{
    const int32_t size = op->state_size;
    float *keys = convolved + ps_mixer_inner_width(op), *queries = keys + op->n_groups * size;
    for (int32_t group = 0; group < op->n_groups; group++) {
        scale_to_length(keys + group * size, size, 1);
        scale_to_length(queries + group * size, size, 1 / sqrtf((float)size));
    }
    for (int32_t i = ps_mixer_conv_width(op) + op->n_heads; i < ps_ring_width(op); i++)
        convolved[i] = ps_ref_sigmoid(given[i]);
}

static void scan(const ps_plan *plan, const ps_mixer_op *op, const float *convolved, float *state,
                 float *y)
{
    const int32_t inner = ps_mixer_inner_width(op), size = op->state_size;
    for (int32_t i = 0; i < inner; i++, state += size) {
        const int32_t head = i / op->head_size, group = ps_mixer_group(op, head);
        const float *b = convolved + inner + group * size, *c = b + op->n_groups * size;
        const float step = convolved[ps_mixer_conv_width(op) + head];
        const float decay = expf(plan->vectors[op->rate].values[head] * step);
        float written = step * convolved[i];
        if (op->kind == PS_MIXER_DELTA) {
            const float strength = convolved[ps_mixer_conv_width(op) + op->n_heads + head];
            written = strength * (convolved[i] - decay * ps_ref_dot(state, b, size));
        }
        y[i] = op->kind == PS_MIXER_DELTA ? 0 : plan->vectors[op->skip].values[head] * convolved[i];
        for (int32_t n = 0; n < size; n++) {
            state[n] = decay * state[n] + written * b[n];
            y[i] += state[n] * c[n];
        }
    }
}

/* Tentative rows go on in a spare state's S, and leave the slot's as it is. */
static void mix_span(ps_ref *ref, const ps_op *op, const ps_span *span, int32_t first_row)
{
    const ps_mixer_op *mixer = &op->mixer;
    const int32_t n_slots = ref->limits.max_sequences, inner = ps_mixer_inner_width(mixer);
    const int32_t start = span->first_position - span->state.n_accepted;
    const int32_t end = span->first_position + span->n_rows;
    const size_t state_bytes = ps_ref_state_floats(op) * sizeof(float);
    float *state = state_at(ref, op, span->slot), *scanned = state;
    float *convolved = ref->mixed, *y = convolved + ps_ring_width(mixer);
    if (span->state.restores)
        memcpy(state, state_at(ref, op, n_slots + span->state.restore_from), state_bytes);
    if (start == 0)
        memset(state, 0, scan_floats(mixer) * sizeof(float));

    for (int32_t position = start; position < end; position++) {
        const int32_t row = first_row + position - span->first_position;
        const bool is_new = position >= span->first_position;
        if (position == end - span->state.n_tentative)
            scanned =
                memcpy(state_at(ref, op, n_slots + ref->limits.n_snapshots), state, state_bytes);
        if (is_new)
            memcpy(ring_row(mixer, state, position), ps_ref_buffer_row(ref, op->input, row) + inner,
                   ps_ring_width(mixer) * sizeof(float));
        convolve(ref->plan, mixer, state, position, convolved);
        if (mixer->kind == PS_MIXER_DELTA)
            prepare_delta(mixer, ring_row(mixer, state, position), convolved);
        scan(ref->plan, mixer, convolved, scanned, y);
        for (int32_t i = 0; i < inner && mixer->kind == PS_MIXER_DELTA; i += mixer->head_size)
            ps_ref_normalise(ref, &mixer->head_norm, y + i, mixer->head_size);
        for (int32_t i = 0; i < inner && is_new; i++)
            ps_ref_buffer_row(ref, op->output, row)[i] =
                y[i] * silu(ps_ref_buffer_row(ref, op->input, row)[i]);
        if (position + 1 == span->state.save_position)
            memcpy(state_at(ref, op, n_slots + span->state.save_to), state, state_bytes);
    }
}

void ps_ref_mix(ps_ref *ref, const ps_op *op)
{
    for (int32_t row = 0; row < ref->n_rows; row += ref->rows[row].span->n_rows)
        mix_span(ref, op, ref->rows[row].span, row);
}
