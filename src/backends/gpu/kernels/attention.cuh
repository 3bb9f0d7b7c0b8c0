/* What the attention kernels share: preparing heads, and a team's pass over one page. SIZE is the
 * padded head size, and Page is a HeadPage. */
#ifndef PS_BACKENDS_GPU_ATTENTION_CUH
#define PS_BACKENDS_GPU_ATTENTION_CUH

#include "backends/gpu/kernels/attention_page.cuh"

DEVICE_FN int first_visible(const ps_gpu_attention_args &args, int position)
{
    return args.window ? max(position - args.window + 1, 0) : 0;
}

/* Norms and turns the heads of one position with one team. A lane has every 32nd element. */
template <class Page>
struct HeadWriter {
    static constexpr int OWN = Page::SIZE / TEAM;
    const ps_gpu_attention_args &args;
    float cosine[OWN], sine[OWN];

    /* The element that this one turns with; itself when it doesn't turn. */
    DEVICE_FN int partner(int element) const
    {
        const int n = args.n_frequencies;
        return element < n ? element + n : element < 2 * n ? element - n : element;
    }

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN HeadWriter(const ps_gpu_attention_args &of, int position) : args(of)
    {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int element = i * TEAM + team_lane(), other = partner(element);
            cosine[i] = 1;
            sine[i] = 0;
            if (other != element) {
                const float2 turn = cosine_and_sine(position * of.frequencies[min(element, other)]);
                cosine[i] = turn.x * of.rope_gain;
                sine[i] = (element < other ? -turn.y : turn.y) * of.rope_gain;
            }
        }
    }

    /* `head` counts through the queries, keys and values of an input row. */
    DEVICE_FN const float *input(int row, int head) const
    {
        return static_cast<const float *>(args.input.data) + (size_t)row * args.input.pitch +
               head * args.head_size;
    }

    DEVICE_FN void prepare(const float *head, const ps_gpu_norm &norm, float (&result)[OWN]) const
    {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int element = min(i * TEAM + team_lane(), args.head_size - 1);
            const bool is_real = i * TEAM + team_lane() < args.head_size;
            float own = head[element], other = head[partner(element)];
            squares += is_real ? own * own : 0;
            if (norm.kind != PS_NORM_NONE) {
                own *= norm.weight[element];
                other *= norm.weight[partner(element)];
            }
            result[i] = is_real ? fmaf(own, cosine[i], other * sine[i]) : 0;
        }
        if (norm.kind == PS_NORM_NONE)
            return;
        const float gain =
            rsqrtf(reduce_lanes(squares, TEAM, Sum()) / args.head_size + norm.epsilon);
#pragma unroll
        for (int i = 0; i < OWN; i++)
            result[i] *= gain;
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
        const float *head = input(row, args.n_heads + args.n_kv_heads + kv_head);
        float values[OWN];
#pragma unroll
        for (int i = 0; i < OWN; i++)
            values[i] = i * TEAM + team_lane() < args.head_size ? head[i * TEAM + team_lane()] : 0;
        Page::Values::write(page + Page::Keys::HALVES, token, values);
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

DEVICE_FN void store_attended(const ps_gpu_attention_args &args, int row, int head, int element,
                              float value)
{
    const int column = head * args.head_size + element;
    uint16_t *output = static_cast<uint16_t *>(args.output.data) + (size_t)row * args.output.pitch;
    if (element < args.head_size)
        output[args.output_for_narrow ? fragment_slot(column) : column] = to_half(value);
}

#endif
