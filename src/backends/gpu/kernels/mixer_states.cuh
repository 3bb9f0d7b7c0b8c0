/* A thread's share of a block's S, and the recurrence on it, for each kind of mixer. A thread has
 * CHANNELS of the block's 32 channels by one of PARTS parts of the SIZE states. `update` takes in
 * some rows, and leaves for each of them every part's share of each channel's y. */
#ifndef PS_BACKENDS_GPU_MIXER_STATES_CUH
#define PS_BACKENDS_GPU_MIXER_STATES_CUH

#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"

constexpr int SCAN_THREADS = 128, SCAN_CHANNELS = PS_GPU_SCAN_CHANNELS;
constexpr int STEP_FLOATS = PS_GPU_STEP_FLOATS;

/* A block's columns of a convolved row. */
template <int SIZE>
struct alignas(16) ScanRow {
    float4 b[SIZE / 4], c[SIZE / 4];
    float x[SCAN_CHANNELS];
    float step, decay, strength, padding[STEP_FLOATS - 3];
};

DEVICE_FN float add_dot(float sum, float4 a, float4 b)
{
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE_FN float4 times(float factor, float4 a)
{
    return make_float4(factor * a.x, factor * a.y, factor * a.z, factor * a.w);
}

DEVICE_FN float4 add_times(float4 sum, float factor, float4 a)
{
    return make_float4(fmaf(factor, a.x, sum.x), fmaf(factor, a.y, sum.y), fmaf(factor, a.z, sum.z),
                       fmaf(factor, a.w, sum.w));
}

template <int PADDED_SIZE>
struct MambaState {
    static constexpr bool IS_DELTA = false;
    static constexpr int SIZE = PADDED_SIZE, CHANNELS = 4, PARTS = 16, QUADS = SIZE / PARTS / 4;
    using Parts = float[PARTS][SCAN_CHANNELS];
    float4 values[CHANNELS][QUADS];

    /* In floats. A block's S is stored as [CHANNELS, QUADS, threads] of these values. */
    static DEVICE_FN unsigned offset_of(unsigned channel, unsigned state)
    {
        const unsigned quad = channel % CHANNELS * QUADS + state / (4 * PARTS);
        const unsigned thread = state / 4 % PARTS * 8 + channel / CHANNELS;
        return (quad * SCAN_THREADS + thread) * 4 + state % 4;
    }

    template <int N_ROWS>
    DEVICE_FN void update(const ScanRow<SIZE> *rows, Parts *sums)
    {
        const int first_channel = threadIdx.x % 8 * CHANNELS, part = threadIdx.x / 8;
#pragma unroll
        for (int at = 0; at < N_ROWS; at++) {
            const ScanRow<SIZE> &row = rows[at];
            const float4 x = *reinterpret_cast<const float4 *>(row.x + first_channel);
            const float step = row.step, decay = row.decay;
            const float inputs[CHANNELS] = {step * x.x, step * x.y, step * x.z, step * x.w};
            float y[CHANNELS] = {};
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const float4 b = row.b[quad * PARTS + part], c = row.c[quad * PARTS + part];
#pragma unroll
                for (int i = 0; i < CHANNELS; i++) {
                    values[i][quad] = add_times(times(inputs[i], b), decay, values[i][quad]);
                    y[i] = add_dot(y[i], values[i][quad], c);
                }
            }
            *reinterpret_cast<float4 *>(sums[at][part] + first_channel) =
                make_float4(y[0], y[1], y[2], y[3]);
        }
    }
};

/* What a channel takes in depends on all its states, so its parts are neighbours in one team. */
template <int PADDED_SIZE>
struct DeltaState {
    static constexpr bool IS_DELTA = true;
    static constexpr int SIZE = PADDED_SIZE, CHANNELS = 2, PARTS = 8, QUADS = SIZE / PARTS / 4;
    using Parts = float[PARTS][SCAN_CHANNELS + 4]; /* each part starts in other banks */
    float4 values[CHANNELS][QUADS];

    /* To the lengths 1 and 1 / sqrt(state_size), in place, with a team for each row. Rows past the
     * span's end may hold anything. */
    template <int N_ROWS>
    static DEVICE_FN void scale_keys_and_queries(ScanRow<SIZE> *rows, int state_size)
    {
        constexpr int TEAMS = SCAN_THREADS / TEAM, OWN = SIZE / 4 / TEAM;
        constexpr int N_VECTORS = N_ROWS / TEAMS * 2;
        const auto own_quad = [&](int vector, int quad) -> float4 & {
            ScanRow<SIZE> &row = rows[vector / 2 * TEAMS + team_index()];
            return (vector % 2 ? row.c : row.b)[quad * TEAM + team_lane()];
        };
        float4 quads[N_VECTORS][OWN];
        float squares[N_VECTORS] = {};
#pragma unroll
        for (int i = 0; i < N_VECTORS * OWN; i++) {
            const float4 quad = quads[i / OWN][i % OWN] = own_quad(i / OWN, i % OWN);
            squares[i / OWN] = add_dot(squares[i / OWN], quad, quad);
        }
        reduce_each(squares, TEAM);
#pragma unroll
        for (int i = 0; i < N_VECTORS * OWN; i++) {
            const float gain = rsqrtf((squares[i / OWN] + 1e-6f) * (i / OWN % 2 ? state_size : 1));
            own_quad(i / OWN, i % OWN) = times(gain, quads[i / OWN][i % OWN]);
        }
    }

    /* As reduce_lanes with Sum, but shuffles keep their order, so these take turns. */
    template <int COUNT>
    static DEVICE_FN void reduce_each(float (&sums)[COUNT], int width)
    {
#pragma unroll
        for (int distance = width / 2; distance > 0; distance /= 2)
#pragma unroll
            for (float &sum : sums)
                sum += shuffle_xor(sum, distance, TEAM);
    }

    /* The sums are stored last, so that a row's loads needn't wait for the row before. */
    template <int N_ROWS>
    DEVICE_FN void update(const ScanRow<SIZE> *rows, Parts *sums)
    {
        const int first_channel = threadIdx.x / PARTS * CHANNELS, part = threadIdx.x % PARTS;
        float y[N_ROWS][CHANNELS] = {};
#pragma unroll
        for (int at = 0; at < N_ROWS; at++) {
            const ScanRow<SIZE> &row = rows[at];
            const float decay = row.decay, strength = row.strength;
            float4 key[QUADS];
            float halves[CHANNELS][2] = {}; /* two chains are half as long */
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                key[quad] = row.b[quad * PARTS + part];
#pragma unroll
                for (int i = 0; i < CHANNELS; i++)
                    halves[i][quad % 2] = add_dot(halves[i][quad % 2], values[i][quad], key[quad]);
            }
            float recalled[CHANNELS] = {halves[0][0] + halves[0][1], halves[1][0] + halves[1][1]};
            reduce_each(recalled, PARTS);
#pragma unroll
            for (int i = 0; i < CHANNELS; i++) {
                const float written =
                    strength * fmaf(-decay, recalled[i], row.x[first_channel + i]);
#pragma unroll
                for (int quad = 0; quad < QUADS; quad++) {
                    values[i][quad] = add_times(times(decay, values[i][quad]), written, key[quad]);
                    y[at][i] = add_dot(y[at][i], values[i][quad], row.c[quad * PARTS + part]);
                }
            }
        }
#pragma unroll
        for (int at = 0; at < N_ROWS; at++)
            *reinterpret_cast<float2 *>(sums[at][part] + first_channel) =
                make_float2(y[at][0], y[at][1]);
    }
};

#endif
