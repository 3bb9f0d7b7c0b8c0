/* What the running softmaxes of every kind of attention share. Scores are in powers of two. */
#ifndef PS_BACKENDS_GPU_SOFTMAX_CUH
#define PS_BACKENDS_GPU_SOFTMAX_CUH

#include "backends/gpu/kernels/portable.cuh"

/* The largest score before there is any. It is finite, so that it can be taken from itself. */
constexpr float NO_SCORE = -1e30f;

/* One instruction, where Max takes two. It drops a NaN. */
struct MaxOfNumbers {
    DEVICE_FN float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

/* `scores` are a team's C fragments of 16 queries by 32 positions. Turns those of a lane's query
 * `which` into weights, and returns what its earlier sums shrink by. `total` is the lane's own.
 * is_seen(octet, index) says whether a position counts: 8 * octet + 2 * the quarter + index. */
template <class IsSeen>
DEVICE_FN float weigh_scores(float (&scores)[4][4], int which, float scale, float &largest,
                             float &total, IsSeen is_seen)
{
    float new_largest = largest;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float &score = scores[i / 2][which * 2 + i % 2];
        score = is_seen(i / 2, i % 2) ? score * scale : -INFINITY;
        new_largest = fmaxf(new_largest, score);
    }
    new_largest = reduce_lanes(new_largest, 4, Max());
    const float shrink = fast_exp2(largest - new_largest);
    largest = new_largest;
    total *= shrink;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float &score = scores[i / 2][which * 2 + i % 2];
        score = fast_exp2(score - new_largest);
        total += score;
    }
    return shrink;
}

/* From the C fragments of 2 * STEPS octets of positions to the A fragments of STEPS steps. */
template <int STEPS>
DEVICE_FN void round_weights(const float (&scores)[2 * STEPS][4], uint32_t (&weights)[STEPS][4])
{
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++)
        weights[i / 4][i % 4] = round_pair(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
}

#endif
