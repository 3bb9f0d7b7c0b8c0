/* What the attention kernels share: preparing heads, and storing their results. SIZE is the
 * padded head size, and Page is a HeadPage. */
#ifndef PS_BACKENDS_GPU_ATTENTION_CUH
#define PS_BACKENDS_GPU_ATTENTION_CUH

#include "backends/gpu/kernels/attention_page.cuh"
#include "backends/gpu/kernels/softmax.cuh"

DEVICE_FN int first_visible(const ps_gpu_attention_args &args, int position)
{
    return args.window ? max(position - args.window + 1, 0) : 0;
}

/* The element that this one turns with; itself when it doesn't turn. */
DEVICE_FN int partner_of(const ps_gpu_attention_args &args, int element)
{
    const int n = args.n_frequencies;
    return element < n ? element + n : element < 2 * n ? element - n : element;
}

DEVICE_FN float frequency_of(const ps_gpu_attention_args &args, int element)
{
    const int n = args.n_frequencies;
    return element < 2 * n ? args.frequencies[element < n ? element : element - n] : 0;
}

/* What an element and its partner are multiplied by. */
DEVICE_FN float2 angle_of(const ps_gpu_attention_args &args, int element, float frequency,
                          int position)
{
    const int n = args.n_frequencies;
    const float2 turn = cosine_and_sine(position * frequency);
    if (element >= 2 * n)
        return make_float2(1, 0);
    return make_float2(turn.x * args.rope_gain, (element < n ? -turn.y : turn.y) * args.rope_gain);
}

/* Where a lane's partners lie from its first element. */
template <int SIZE>
struct Partners {
    int at[SIZE / TEAM];

    DEVICE_FN explicit Partners(const ps_gpu_attention_args &args)
    {
#pragma unroll
        for (int i = 0; i < SIZE / TEAM; i++)
            at[i] = settled(partner_of(args, i * TEAM + team_lane()) - team_lane());
    }
};

/* A lane's part of a head or of its norm's weight: every 32nd element, and their partners. */
template <int SIZE>
struct HeadPart {
    float own[SIZE / TEAM], other[SIZE / TEAM];

    /* `head` points at the lane's first element. From `size` on, an element is `padding`. */
    DEVICE_FN HeadPart(const float *head, const Partners<SIZE> &partners, int size, float padding)
    {
#pragma unroll
        for (int i = 0; i < SIZE / TEAM; i++) {
            const bool is_real = team_lane() < size - i * TEAM;
            own[i] = is_real ? head[i * TEAM] : padding;
            other[i] = is_real ? head[partners.at[i]] : padding;
        }
    }
};

template <int SIZE>
struct HeadNorm {
    bool exists;
    float epsilon;
    HeadPart<SIZE> weight;

    DEVICE_FN HeadNorm(ps_gpu_norm norm, const Partners<SIZE> &partners, int head_size)
        : exists(norm.kind != PS_NORM_NONE), epsilon(norm.epsilon),
          weight(exists ? norm.weight + team_lane() : nullptr, partners, exists ? head_size : 0, 1)
    {
    }
};

/* Norms and turns a head, with one team. */
template <int SIZE>
DEVICE_FN void turn_head(const HeadPart<SIZE> &head, int head_size, const HeadNorm<SIZE> &norm,
                         const float2 (&angles)[SIZE / TEAM], float (&result)[SIZE / TEAM])
{
    float squares = 0;
#pragma unroll
    for (int i = 0; i < SIZE / TEAM; i++) {
        squares += head.own[i] * head.own[i];
        result[i] = fmaf(head.own[i] * norm.weight.own[i], angles[i].x,
                         head.other[i] * norm.weight.other[i] * angles[i].y);
    }
    if (!norm.exists)
        return;
    const float gain = rsqrtf(reduce_lanes(squares, TEAM, Sum()) / head_size + norm.epsilon);
#pragma unroll
    for (int i = 0; i < SIZE / TEAM; i++)
        result[i] *= gain;
}

/* A lane's first element. `head` counts through the queries, keys and values of a row. */
DEVICE_FN const float *input_head(const ps_gpu_attention_args &args, int row, int head)
{
    return static_cast<const float *>(args.input.data) + (size_t)row * args.input.pitch +
           (head * args.head_size + team_lane());
}

/* Writes any heads of one position, with one team. */
template <class Page>
struct HeadWriter {
    static constexpr int SIZE = Page::SIZE, OWN = SIZE / TEAM;
    const ps_gpu_attention_args &args;
    Partners<SIZE> partners;
    float2 angles[OWN];

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN HeadWriter(const ps_gpu_attention_args &of, int position) : args(of), partners(of)
    {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int element = i * TEAM + team_lane();
            angles[i] = angle_of(of, element, frequency_of(of, element), position);
        }
    }

    DEVICE_FN HeadPart<SIZE> input(int row, int head) const
    {
        return {input_head(args, row, head), partners, args.head_size, 0};
    }

    DEVICE_FN void prepare(const HeadPart<SIZE> &head, const ps_gpu_norm &norm,
                           float (&result)[OWN]) const
    {
        turn_head(head, args.head_size, {norm, partners, args.head_size}, angles, result);
    }

    DEVICE_FN void write_query(int row, int head, uint16_t *query) const
    {
        float result[OWN];
        prepare(input(row, head), args.query_norm, result);
#pragma unroll
        for (int i = 0; i < OWN; i++)
            query[i * TEAM + team_lane()] = to_half(result[i]);
    }

    DEVICE_FN void write_key(int row, int kv_head, uint16_t *page, int token) const
    {
        float result[OWN];
        prepare(input(row, args.n_heads + kv_head), args.key_norm, result);
        Page::Keys::write(page, token, result);
    }

    DEVICE_FN void write_value(int row, int kv_head, uint16_t *page, int token) const
    {
        Page::Values::write(page + Page::Keys::HALVES, token,
                            input(row, args.n_heads + args.n_kv_heads + kv_head).own);
    }
};

/* What a head's sums are multiplied by, when its weights, relative to `largest`, add up to `total`.
 * A sink far above all scores makes it 0. */
DEVICE_FN float softmax_gain(const ps_gpu_attention_args &args, int head, float largest,
                             float total)
{
    if (args.sinks)
        total += fast_exp2(fmaf(args.sinks[head], LOG2_E, -largest));
    return __fdividef(1, total);
}

/* An element's place in the output's row. */
DEVICE_FN int attended_column(const ps_gpu_attention_args &args, int head, int element)
{
    const int column = head * args.head_size + element;
    return args.output_for_narrow ? fragment_slot(column) : column;
}

DEVICE_FN void store_attended(const ps_gpu_attention_args &args, int row, int head, int element,
                              float value)
{
    uint16_t *output = static_cast<uint16_t *>(args.output.data) + (size_t)row * args.output.pitch;
    if (element < args.head_size)
        output[attended_column(args, head, element)] = to_half(value);
}

#endif
