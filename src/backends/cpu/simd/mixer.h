/* The arithmetic of the mixers, and of gates. */
#ifndef PS_BACKENDS_CPU_SIMD_MIXER_H
#define PS_BACKENDS_CPU_SIMD_MIXER_H

#include <stddef.h>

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

INLINE vfloat scan_total(const vfloat sums[SCAN_SUMS])
{
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* S B for a strip of S: what a delta net remembers for the key. */
INLINE vfloat recall_key(const float *strip, int32_t size, const float *b)
{
    vfloat sums[SCAN_SUMS] = {{0}};
    int32_t n = 0;
    for (; n + SCAN_SUMS <= size; n += SCAN_SUMS, strip += SCAN_SUMS * LANES) {
        prefetch_ahead((const uint8_t *)strip, SCAN_SUMS * VECTOR_BYTES);
        UNROLL
        for (int i = 0; i < SCAN_SUMS; i++)
            sums[i] = v_fma(v_load(strip + i * LANES), v_splat(b[n + i]), sums[i]);
    }
    for (; n < size; n++, strip += LANES)
        sums[0] = v_fma(v_load(strip), v_splat(b[n]), sums[0]);
    return scan_total(sums);
}

/* One position's change to a strip of S: to = decay * from + input B'. */
typedef struct {
    const float *from;
    float *to;
    vfloat decay, input;
    const float *b, *c, *next_b;
} scan_update;

INLINE void update_column(bool recalls, const scan_update *update, ptrdiff_t n, vfloat *y,
                          vfloat *recalled)
{
    const vfloat value = v_fma(update->input, v_splat(update->b[n]),
                               update->decay * v_load(update->from + n * LANES));
    v_store(update->to + n * LANES, value);
    *y = v_fma(value, v_splat(update->c[n]), *y);
    if (recalls)
        *recalled = v_fma(value, v_splat(update->next_b[n]), *recalled);
}

/* Returns S C. The stores set the pace, so a delta net gets recall_key of the next position's B on
 * the way for nothing. It must have that function's bits, since a run may end anywhere. */
INLINE vfloat scan_position(bool prefetches, bool recalls, scan_update update, int32_t size,
                            vfloat *recalled)
{
    vfloat sums[SCAN_SUMS] = {{0}}, next_sums[SCAN_SUMS] = {{0}};
    ptrdiff_t n = 0;
    for (; n + SCAN_SUMS <= size; n += SCAN_SUMS) {
        if (prefetches)
            prefetch_ahead((const uint8_t *)(update.from + n * LANES), SCAN_SUMS * VECTOR_BYTES);
        UNROLL
        for (int i = 0; i < SCAN_SUMS; i++)
            update_column(recalls, &update, n + i, &sums[i], &next_sums[i]);
    }
    for (; n < size; n++)
        update_column(recalls, &update, n, &sums[0], &next_sums[0]);
    *recalled = scan_total(next_sums);
    return scan_total(sums);
}

/* A strip comes from memory for the first position, and stays in the nearest cache for the rest. */
INLINE void scan_head(bool is_delta, const ps_cpu_scan *job, int32_t head, float *state)
{
    _Alignas(VECTOR_BYTES) float spare[PS_MAX_STATE_SIZE * LANES];
    const ps_mixer_op *op = job->op;
    const int32_t size = op->state_size, end = (head + 1) * op->head_size;
    const int32_t b_column = ps_mixer_inner_width(op) + ps_mixer_group(op, head) * size;
    const float rate = job->plan->vectors[op->rate].values[head];
    const float skip = is_delta ? 0 : job->plan->vectors[op->skip].values[head];
    float gains[PS_CPU_SCAN_ROWS], decays[PS_CPU_SCAN_ROWS]; /* a gain is dt, or a delta net's b */
    for (int32_t r = 0; r < job->n_rows; r++) {
        const float *step = job->rows + r * job->stride + ps_mixer_conv_width(op) + head;
        gains[r] = is_delta ? step[op->n_heads] : *step;
        decays[r] = rate * *step < -60 ? 0 : expf(rate * *step); /* subnormals are slow */
    }
    for (int32_t i = head * op->head_size; i < end; i += LANES, state += size * LANES) {
        scan_update update = {.from = state, .to = job->is_tentative ? spare : state};
        vfloat recalled = is_delta ? recall_key(state, size, job->rows + b_column) : v_splat(0);
        for (int32_t r = 0; r < job->n_rows; r++, update.from = update.to) {
            const float *row = job->rows + r * job->stride;
            const vfloat x = v_load_some(row + i, end - i);
            update.decay = v_splat(decays[r]);
            update.input = (is_delta ? v_fma(recalled, -update.decay, x) : x) * gains[r];
            update.b = row + b_column;
            update.c = update.b + op->n_groups * size;
            update.next_b = update.b + (r + 1 < job->n_rows ? job->stride : 0);
            const vfloat y = r == 0 && !is_delta
                                 ? scan_position(true, false, update, size, &recalled)
                                 : scan_position(false, is_delta, update, size, &recalled);
            if (job->outputs[r])
                v_store_some(job->outputs[r] + i, is_delta ? y : v_fma(x, v_splat(skip), y),
                             end - i);
        }
    }
}

KERNEL void scan(const ps_cpu_scan *job, int32_t head, float *state)
{
    if (job->op->kind == PS_MIXER_DELTA)
        scan_head(true, job, head, state);
    else
        scan_head(false, job, head, state);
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
