/* The arithmetic of Mamba-2's mixer. */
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
        v_store_some(row + i, activate(PS_ACTIVATION_SILU, sum), end - i);
    }
}

/* Takes one position into a strip of S, and returns S C. Several sums hide the adds' latency. */
INLINE vfloat scan_position(bool prefetches, const float *from, float *to, int32_t size,
                            vfloat decay, vfloat input, const float *b, const float *c)
{
    enum { SUMS = 4 };
    vfloat sums[SUMS] = {{0}};
    int32_t n = 0;
    for (; n + SUMS <= size; n += SUMS, from += SUMS * LANES, to += SUMS * LANES) {
        if (prefetches)
            prefetch_ahead((const uint8_t *)from, SUMS * VECTOR_BYTES);
        UNROLL
        for (int i = 0; i < SUMS; i++) {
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

/* A strip comes from memory for the first position, and stays in the nearest cache for the rest. */
KERNEL void scan(const ps_cpu_scan *job, int32_t head, float *state)
{
    _Alignas(VECTOR_BYTES) float spare[PS_MAX_STATE_SIZE * LANES];
    const ps_mixer_op *op = job->op;
    const int32_t size = op->state_size, group = head / (op->n_heads / op->n_groups);
    const int32_t b_column = ps_mixer_inner_width(op) + group * size;
    const int32_t c_column = b_column + op->n_groups * size, end = (head + 1) * op->head_size;
    const float rate = job->plan->vectors[op->rate].values[head];
    const float skip = job->plan->vectors[op->skip].values[head];
    float steps[PS_CPU_SCAN_ROWS], decays[PS_CPU_SCAN_ROWS];
    for (int32_t r = 0; r < job->n_rows; r++) {
        steps[r] = job->rows[r * job->stride + ps_mixer_conv_width(op) + head];
        decays[r] = expf(rate * steps[r]);
    }
    for (int32_t i = head * op->head_size; i < end; i += LANES, state += size * LANES) {
        float *to = job->is_tentative ? spare : state;
        for (int32_t r = 0; r < job->n_rows; r++) {
            const float *row = job->rows + r * job->stride, *b = row + b_column,
                        *c = row + c_column;
            const vfloat x = v_load_some(row + i, end - i), decay = v_splat(decays[r]);
            const vfloat y = r == 0
                                 ? scan_position(true, state, to, size, decay, x * steps[r], b, c)
                                 : scan_position(false, to, to, size, decay, x * steps[r], b, c);
            if (job->outputs[r])
                v_store_some(job->outputs[r] + i, v_fma(x, v_splat(skip), y), end - i);
        }
    }
}

KERNEL void gate(const float *gates, int32_t count, float *values)
{
    for (int32_t i = 0; i < count; i += LANES) {
        const vfloat factor = activate(PS_ACTIVATION_SILU, v_load_some(gates + i, count - i));
        v_store_some(values + i, v_load_some(values + i, count - i) * factor, count - i);
    }
}

#endif
