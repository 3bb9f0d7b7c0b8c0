/* The arithmetic of the mixers, and of gates. */
#ifndef PS_BACKENDS_CPU_SIMD_MIXER_H
#define PS_BACKENDS_CPU_SIMD_MIXER_H

#include "backends/cpu/simd/product.h"

KERNEL void convolve(const ps_plan *plan, const ps_mixer_op *op, const float *const *window,
                     int32_t first, int32_t count, float *row)
{
    const float *taps = plan->vectors[op->taps].values;
    const float *bias = plan->vectors[op->conv_bias].values;
    const int32_t width = ps_mixer_conv_width(op), end = first + count;
    for (int32_t i = first; i < end; i += LANES) {
        vfloat sum = v_load_some(bias + i, end - i);
        UNROLL
        for (int tap = 0; tap < PS_CONV_TAPS; tap++)
            if (window[tap])
                sum = v_fma(v_load_some(taps + tap * width + i, end - i),
                            v_load_some(window[tap] + i, end - i), sum);
        v_store_some(row + i, sum * sigmoid(sum), end - i);
    }
}

KERNEL void scale_to_length(float length, int32_t size, float *values)
{
    const float factor = length / sqrtf(row_variance(values, size, 0) * (float)size + 1e-6f);
    for (int32_t i = 0; i < size; i += LANES)
        v_store_some(values + i, v_load_some(values + i, size - i) * factor, size - i);
}

/* Several sums hide the adds' latency. */
enum { SCAN_SUMS = 4 };

/* S B for a strip of S: what a delta net remembers for the key. */
INLINE vfloat recall_key(bool prefetches, const float *strip, int32_t size, const float *b)
{
    vfloat sums[SCAN_SUMS] = {{0}};
    int32_t n = 0;
    for (; n + SCAN_SUMS <= size; n += SCAN_SUMS, strip += SCAN_SUMS * LANES) {
        if (prefetches)
            prefetch_ahead((const uint8_t *)strip, SCAN_SUMS * VECTOR_BYTES);
        UNROLL
        for (int i = 0; i < SCAN_SUMS; i++)
            sums[i] = v_fma(v_load(strip + i * LANES), v_splat(b[n + i]), sums[i]);
    }
    for (; n < size; n++, strip += LANES)
        sums[0] = v_fma(v_load(strip), v_splat(b[n]), sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Takes one position into a strip of S, and returns S C. */
INLINE vfloat scan_position(bool prefetches, const float *from, float *to, int32_t size,
                            vfloat decay, vfloat input, const float *b, const float *c)
{
    vfloat sums[SCAN_SUMS] = {{0}};
    int32_t n = 0;
    for (; n + SCAN_SUMS <= size;
         n += SCAN_SUMS, from += SCAN_SUMS * LANES, to += SCAN_SUMS * LANES) {
        if (prefetches)
            prefetch_ahead((const uint8_t *)from, SCAN_SUMS * VECTOR_BYTES);
        UNROLL
        for (int i = 0; i < SCAN_SUMS; i++) {
            const vfloat value = v_fma(input, v_splat(b[n + i]), decay * v_load(from + i * LANES));
            v_store(to + i * LANES, value);
            sums[i] = v_fma(value, v_splat(c[n + i]), sums[i]);
        }
    }
    for (; n < size; n++, from += LANES, to += LANES) {
        const vfloat value = v_fma(input, v_splat(b[n]), decay * v_load(from));
        v_store(to, value);
        sums[0] = v_fma(value, v_splat(c[n]), sums[0]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* The same with the mixer's own rule, for the values `x` of the strip; returns y. `gain` is dt for
 * Mamba-2, and b for a delta net. */
INLINE vfloat mix_position(bool prefetches, const ps_mixer_op *op, const float *from, float *to,
                           vfloat x, float decay, float gain, float skip, const float *b)
{
    const int32_t size = op->state_size;
    const float *c = b + op->n_groups * size;
    if (op->kind == PS_MIXER_MAMBA)
        return v_fma(x, v_splat(skip),
                     scan_position(prefetches, from, to, size, v_splat(decay), x * gain, b, c));
    const vfloat change = (x - recall_key(prefetches, from, size, b) * decay) * gain;
    return scan_position(false, from, to, size, v_splat(decay), change, b, c);
}

/* A strip comes from memory for the first position, and stays in the nearest cache for the rest. */
KERNEL void scan(const ps_cpu_scan *job, int32_t head, float *state)
{
    _Alignas(VECTOR_BYTES) float spare[PS_MAX_STATE_SIZE * LANES];
    const ps_mixer_op *op = job->op;
    const bool is_delta = op->kind == PS_MIXER_DELTA;
    const int32_t size = op->state_size, end = (head + 1) * op->head_size;
    const int32_t b_column = ps_mixer_inner_width(op) + ps_mixer_group(op, head) * size;
    const float rate = job->plan->vectors[op->rate].values[head];
    const float skip = is_delta ? 0 : job->plan->vectors[op->skip].values[head];
    float gains[PS_CPU_SCAN_ROWS], decays[PS_CPU_SCAN_ROWS];
    for (int32_t r = 0; r < job->n_rows; r++) {
        const float *step = job->rows + r * job->stride + ps_mixer_conv_width(op) + head;
        gains[r] = is_delta ? step[op->n_heads] : *step;
        decays[r] = expf(rate * *step);
    }
    for (int32_t i = head * op->head_size; i < end; i += LANES, state += size * LANES) {
        float *to = job->is_tentative ? spare : state;
        for (int32_t r = 0; r < job->n_rows; r++) {
            const float *row = job->rows + r * job->stride, *b = row + b_column;
            const vfloat x = v_load_some(row + i, end - i);
            const vfloat y =
                r == 0 ? mix_position(true, op, state, to, x, decays[r], gains[r], skip, b)
                       : mix_position(false, op, to, to, x, decays[r], gains[r], skip, b);
            if (job->outputs[r])
                v_store_some(job->outputs[r] + i, y, end - i);
        }
    }
}

KERNEL void gate(const float *gates, int32_t count, float *values)
{
    for (int32_t i = 0; i < count; i += LANES) {
        const vfloat z = v_load_some(gates + i, count - i), factor = z * sigmoid(z);
        v_store_some(values + i, v_load_some(values + i, count - i) * factor, count - i);
    }
}

KERNEL void gate_runs(const float *gates, int32_t run, int32_t count, float *values)
{
    for (int32_t i = 0, n; i < count; i += n) {
        n = PS_MIN(count - i, run == 1 ? LANES : PS_MIN(LANES, run - i % run));
        const vfloat logits = run == 1 ? v_load_some(gates + i, n) : v_splat(gates[i / run]);
        v_store_some(values + i, v_load_some(values + i, n) * sigmoid(logits), n);
    }
}

#endif
