/* What the attention kernels share: preparing heads, and a team's pass over one page. SIZE is the
 * padded head size, and Page is a HeadPage. */
#ifndef PS_BACKENDS_GPU_ATTENTION_CUH
#define PS_BACKENDS_GPU_ATTENTION_CUH

#include "backends/gpu/kernels/attention_page.cuh"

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

/* A running softmax of 16 queries over pages. A lane holds a part of two queries: its group's and
 * the one 8 further on. A page that a query can't see changes none of its bits. */
template <class Page>
struct RunningAttention {
    static constexpr int SIZE = Page::SIZE;
    const int n_octets; /* of queries in use. Without the lower 8, their registers are free. */
    uint32_t queries[SIZE / 16][4];
    int first[2], last[2]; /* the positions that each query sees */
    float largest[2];      /* score so far, in powers of two */
    float total[2];        /* of this lane's weights */
    float sums[SIZE / 8][4];

    DEVICE_FN explicit RunningAttention(int n_queries = TEAM_QUERIES)
        : n_octets(n_queries / 8), queries{}, first{}, last{}, largest{-1e30f, -1e30f}, total{},
          sums{}
    {
    }

    DEVICE_FN void set_query(int which, const uint16_t *query, int first_seen, int last_seen)
    {
        first[which] = first_seen;
        last[which] = last_seen;
#pragma unroll
        for (int run = 0; run < SIZE / 32; run++) {
            const uint4 pairs = reinterpret_cast<const uint4 *>(query)[run * 4 + team_lane() % 4];
            queries[run * 2][which] = pairs.x;
            queries[run * 2][which + 2] = pairs.y;
            queries[run * 2 + 1][which] = pairs.z;
            queries[run * 2 + 1][which + 2] = pairs.w;
        }
    }

    /* Turns one query's scores into weights, and returns what its earlier sums shrink by. */
    DEVICE_FN float weigh(int which, float (&scores)[PAGE / 8][4], int page_position, float scale)
    {
        float new_largest = largest[which];
#pragma unroll
        for (int i = 0; i < PAGE / 4; i++) {
            const int position = page_position + i / 2 * 8 + team_lane() % 4 * 2 + i % 2;
            float &score = scores[i / 2][which * 2 + i % 2];
            score = position >= first[which] && position <= last[which] ? score * scale : -INFINITY;
            new_largest = fmaxf(new_largest, score);
        }
        new_largest = reduce_lanes(new_largest, 4, Max());
        const float shrink = fast_exp2(largest[which] - new_largest);
        largest[which] = new_largest;
        total[which] *= shrink;
#pragma unroll
        for (int i = 0; i < PAGE / 4; i++) {
            float &score = scores[i / 2][which * 2 + i % 2];
            score = fast_exp2(score - new_largest);
            total[which] += score;
        }
        return shrink;
    }

    DEVICE_FN void add_page(const uint16_t *page, int page_position, float scale)
    {
        float scores[PAGE / 8][4] = {};
#pragma unroll
        for (int i = 0; i < SIZE / 32 * (PAGE / 8); i++) {
            const uint4 key = Page::Keys::read(page, i);
            if (n_octets == 1)
                scores[i % 4][2] = scores[i % 4][3] = 0;
            multiply_steps(scores[i % 4], queries[i / 4 * 2], queries[i / 4 * 2 + 1], key);
            if (i % 4 == 3)
                spare_registers();
        }
        const float shrink[2] = {weigh(0, scores, page_position, scale * LOG2_E),
                                 weigh(1, scores, page_position, scale * LOG2_E)};
        uint32_t weights[2][4];
#pragma unroll
        for (int i = 0; i < 8; i++)
            weights[i / 4][i % 4] = i % 2 < n_octets ? round_pair(scores[i / 2][i % 2 * 2],
                                                                  scores[i / 2][i % 2 * 2 + 1])
                                                     : 0;
#pragma unroll
        for (int octet = 0; octet < SIZE / 8; octet++) {
            const uint4 value = Page::Values::read(page + Page::Keys::HALVES, octet);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[octet][i] = i / 2 < n_octets ? sums[octet][i] * shrink[i / 2] : 0;
            multiply_steps(sums[octet], weights[0], weights[1], value);
            if (octet % 4 == 3)
                spare_registers();
        }
    }

    /* The sum of a query's weights. The whole team must call it. */
    DEVICE_FN float denominator(int which) const
    {
        return reduce_lanes(total[which], 4, Sum());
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
