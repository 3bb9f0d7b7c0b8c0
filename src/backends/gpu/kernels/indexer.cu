/* The indexer around its scores: keys and queries become FP8, and the best positions are chosen. */
#include "backends/gpu/kernels/indexer.cuh"
#include "base/fp8.h"

namespace
{

/* ---- Keys and queries ---- */

constexpr int TURN_TEAMS = 8;

/* A team's key or query. A lane has the four elements of one word of a page. */
struct IndexVector {
    const ps_gpu_indexer_args &args;
    Turn turns[4];
    uint32_t codes[4];
    float scale;

    DEVICE_FN IndexVector(const ps_gpu_indexer_args &of, int position) : args(of)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            turns[i] = Turn(of.rope, position,
                            team_lane() / 4 * 16 + team_lane() % 4 * 2 + i / 2 * 8 + i % 2);
    }

    template <class Value>
    DEVICE_FN void encode(int size, Value value)
    {
        float turned[4], largest = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            turned[i] = turns[i].of(size, value);
            largest = fmaxf(largest, fabsf(turned[i]));
        }
        scale = ps_fp8_scale(reduce_lanes(largest, TEAM, Max()), args.op.rounds_scales);
#pragma unroll
        for (int i = 0; i < 4; i++)
            codes[i] = ps_float_to_fp8(turned[i] / scale);
    }

    DEVICE_FN void write_key(const ps_gpu_row &row, const float *input)
    {
        const int size = args.op.head_size;
        float sum = 0, squares = 0;
        for (int i = team_lane(); i < size; i += TEAM)
            sum += input[i];
        const float mean = reduce_lanes(sum, TEAM, Sum()) / size;
        for (int i = team_lane(); i < size; i += TEAM)
            squares = fmaf(input[i] - mean, input[i] - mean, squares);
        const ps_gpu_norm &norm = args.key_norm;
        const float gain = rsqrtf(reduce_lanes(squares, TEAM, Sum()) / size + norm.epsilon);
        encode(size, [&](int i) {
            return fmaf((input[i] - mean) * gain, norm.weight[i], norm.bias ? norm.bias[i] : 0);
        });
        uint32_t *page = index_page(args, page_at(args, row.slot, row.position / PAGE));
        const int token = row.position % PAGE;
        page[key_word(token, team_lane() / 4, team_lane() % 4)] =
            Fp8Tile::join(codes[0], codes[2]) | Fp8Tile::join(codes[1], codes[3]) << 16;
        if (team_lane() == 0)
            page[scale_word(token)] = __float_as_uint(scale);
    }

    DEVICE_FN void write_query(int row, int head, const float *head_weights)
    {
        const bool is_real = head < args.op.n_heads;
        const int size = args.op.head_size;
        const float *input = floats_of_row(args.input, row) + args.op.query_column;
        encode(is_real ? size : 0, [&](int i) { return input[head * size + i]; });
        const size_t index = (size_t)row * padded_heads(args) + head;
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            *reinterpret_cast<uint32_t *>(args.queries + index * KEY_SIZE + turns[i].element) =
                round_pair(ps_fp8_to_float(codes[i]), ps_fp8_to_float(codes[i + 1]));
        if (team_lane() == 0)
            args.weights[index] =
                is_real ? args.op.gain * head_weights[head] * scale * KEY_GAIN : 0;
    }
};

/* The grid is rows by parts. The first part is the key's, and each other has a team a head. */
KERNEL(TURN_TEAMS *TEAM, 2) void turn_index(ps_gpu_indexer_args args)
{
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.x];
    if (blockIdx.y == 0 && team_index() > 0)
        return;
    IndexVector vector(args, row.position);
    const float *key = floats_of_row(args.keys, blockIdx.x) + args.op.key_column;
    await_earlier_kernels();
    if (row.position < 0)
        return;
    if (blockIdx.y == 0)
        vector.write_key(row, key);
    else
        vector.write_query(blockIdx.x, (blockIdx.y - 1) * TURN_TEAMS + team_index(),
                           key + args.op.head_size);
}

/* ---- Choosing ---- */

constexpr int THREADS = 512, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, OWN_BINS = BINS / THREADS;

/* In the order of the scores, none of which is NaN or -0. */
DEVICE_FN uint32_t rank_of(float score)
{
    const uint32_t bits = __float_as_uint(score);
    return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}

/* Calls visit(position, rank) for the quads from `first` to before `end`, `stride` apart. */
template <class Visit>
DEVICE_FN void for_ranks(const float *scores, int n_seen, int first, int end, int stride,
                         Visit visit)
{
    constexpr int AHEAD = 4;
    for (; first < end; first += AHEAD * stride) {
        float4 quads[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            quads[i] = reinterpret_cast<const float4 *>(scores)[min(first + i * stride, end - 1)];
#pragma unroll
        for (int i = 0; i < AHEAD * 4; i++) {
            const float4 &quad = quads[i / 4];
            const float values[4] = {quad.x, quad.y, quad.z, quad.w};
            const int index = first + i / 4 * stride, position = index * 4 + i % 4;
            if (index < end && position < n_seen)
                visit(position, rank_of(values[i % 4]));
        }
    }
}

/* The lowest rank among the best, and how many of that rank belong to them. */
struct Threshold {
    uint32_t rank;
    int n_ties;
};

/* Fixes the rank digit by digit, from a histogram of the scores that agree with it so far. */
DEVICE_FN Threshold find_threshold(const float *scores, int n_seen, int n_wanted)
{
    SHARED(int[BINS], counts);
    SHARED(Threshold, found);
    Threshold known = {0, n_wanted};
    for (int n_open = 32; n_open > 0; n_open -= DIGIT_BITS) {
        const int shift = max(n_open - DIGIT_BITS, 0);
        const uint32_t fixed = n_open == 32 ? 0 : ~0u << n_open;
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
            counts[bin] = 0;
        __syncthreads();
        for_ranks(scores, n_seen, threadIdx.x, PS_CEIL_DIV(n_seen, 4), THREADS,
                  [&](int, uint32_t rank) {
                      if ((rank & fixed) == known.rank)
                          atomicAdd(&counts[(rank & ~fixed) >> shift], 1);
                  });
        __syncthreads();
        const int top_bin = BINS - 1 - threadIdx.x * OWN_BINS;
        int n_own = 0;
#pragma unroll
        for (int i = 0; i < OWN_BINS; i++)
            n_own += counts[top_bin - i];
        int n_left = known.n_ties - sum_prefixes<THREADS>(n_own).before;
        for (int bin = top_bin; n_left > 0 && bin > top_bin - OWN_BINS; n_left -= counts[bin--])
            if (n_left <= counts[bin])
                found = {known.rank | (uint32_t)bin << shift, n_left};
        __syncthreads();
        known = found;
    }
    return known;
}

/* A block for each row. It lists the positions in order, so a thread takes a stretch of them. */
KERNEL(THREADS, 2) void choose_positions(ScoredRows rows)
{
    allow_next_kernel();
    const ps_gpu_indexer_args &args = rows.indexer;
    const int row = rows.first_row + blockIdx.x;
    const int n_seen = args.rows[row].position + 1, n_chosen = min(n_seen, args.op.top_k);
    int32_t *choice = args.choices + (size_t)row * args.choice_pitch;
    await_earlier_kernels();
    if (threadIdx.x == 0)
        choice[0] = n_chosen;
    if (n_chosen == n_seen) {
        for (int i = threadIdx.x; i < n_seen; i += THREADS)
            choice[1 + i] = i;
        return;
    }
    const float *scores = rows.scores_of(row);
    const Threshold threshold = find_threshold(scores, n_seen, n_chosen);

    const int n_quads = PS_CEIL_DIV(n_seen, 4), own_quads = PS_CEIL_DIV(n_quads, THREADS);
    const int first = threadIdx.x * own_quads, end = min(first + own_quads, n_quads);
    int n_above = 0, n_ties = 0;
    for_ranks(scores, n_seen, first, end, 1, [&](int, uint32_t rank) {
        n_above += rank > threshold.rank;
        n_ties += rank == threshold.rank;
    });
    int tie = sum_prefixes<THREADS>(n_ties).before;
    int place = 1 + sum_prefixes<THREADS>(n_above).before + min(tie, threshold.n_ties);
    for_ranks(scores, n_seen, first, end, 1, [&](int position, uint32_t rank) {
        if (rank > threshold.rank || (rank == threshold.rank && tie++ < threshold.n_ties))
            choice[place++] = position;
    });
}

} // namespace

void ps_gpu_index(ps_gpu_device *device, const ps_gpu_indexer_args *args, unsigned stages)
{
    const bool scores = stages & PS_STAGE_SCORE;
    if (stages & PS_STAGE_TURN) {
        ps_gpu_begin_stage(device, PS_STAGE_TURN);
        launch(device, turn_index,
               dim3(args->n_rows, 1 + (scores ? padded_heads(*args) / TURN_TEAMS : 0)),
               TURN_TEAMS * TEAM, 0, *args);
    }
    for (int first = 0; scores && first < args->n_rows; first += PS_GPU_SCORED_ROWS) {
        const ScoredRows rows = {*args, first, PS_MIN(first + PS_GPU_SCORED_ROWS, args->n_rows), 0};
        ps_gpu_begin_stage(device, PS_STAGE_SCORE);
        launch_index_scores(device, rows);
        if (stages & PS_STAGE_SELECT) {
            ps_gpu_begin_stage(device, PS_STAGE_SELECT);
            launch(device, choose_positions, dim3(rows.end_row - first), THREADS, 0, rows);
        }
    }
}
