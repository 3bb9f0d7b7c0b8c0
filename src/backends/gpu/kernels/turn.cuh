/* What every kind of attention needs on the way into its cache. */
#ifndef PS_BACKENDS_GPU_TURN_CUH
#define PS_BACKENDS_GPU_TURN_CUH

#include "backends/gpu/kernels/rows.cuh"

constexpr int PAGE = PS_PAGE_TOKENS, TEAM_QUERIES = 16;
static_assert(PAGE == 32, "a page is one run of fragment_slot");

/* Reduces the angle in double precision: sincosf would need a stack for large ones. */
DEVICE_FN float2 cosine_and_sine(float angle)
{
    const double turns = angle * 0.15915494309189535;
    float2 result;
    sincospif(2 * (float)(turns - rint(turns)), &result.y, &result.x);
    return result;
}

/* A masked position still gets multiplied, by zero, so the cache must never hold a NaN. */
DEVICE_FN uint16_t to_finite_half(float value)
{
    return (uint16_t)round_pair(fminf(fmaxf(value, -HALF_MAX), HALF_MAX), 0);
}

/* How one element of a vector turns at a position. */
struct Turn {
    int element, partner; /* the same if it doesn't */
    float cosine, sine;

    Turn() = default;

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN Turn(const ps_gpu_rope &rope, int position, int index)
        : element(index), partner(index), cosine(1), sine(0)
    {
        const int n = rope.n_frequencies;
        if (index >= 2 * n)
            return;
        partner = rope.adjacent ? index ^ 1 : (index + n) % (2 * n);
        const float2 turn =
            cosine_and_sine(position * rope.frequencies[rope.adjacent ? index / 2 : index % n]);
        cosine = turn.x * rope.gain;
        sine = (index < partner ? -turn.y : turn.y) * rope.gain;
    }

    /* value(i) gives element i of a vector of `size`, which is padded with zeros. */
    template <class Value>
    DEVICE_FN float of(int size, Value value) const
    {
        return element < size ? fmaf(value(element), cosine, value(partner) * sine) : 0;
    }
};

template <class Args>
DEVICE_FN size_t page_at(const Args &args, int slot, int page_index)
{
    return args.page_table[(size_t)slot * args.page_table_pitch + page_index];
}

#endif
