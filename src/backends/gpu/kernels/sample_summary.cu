/* Applies bias, penalties, DRY and the mask, and finds each chunk's best token and softmax sum. */
#include "backends/gpu/kernels/sample.cuh"

namespace
{

/* What the history says of the block's tokens, at [thread][token of its run]. */
struct Sightings {
    int counts[SAMPLE_THREADS * RUN], repetitions[SAMPLE_THREADS * RUN];
};

/* The token's place in Sightings, or -1 when it is another block's. */
DEVICE_FN int place_of(int token, int n_chunks)
{
    const int run = token / RUN, team = run % n_chunks - (int)blockIdx.y * BLOCK_CHUNKS;
    return team >= 0 && team < BLOCK_CHUNKS ? (team * TEAM + run / n_chunks) * RUN + token % RUN
                                            : -1;
}

DEVICE_FN void read_history(const ps_gpu_output &output, int n_chunks, Sightings &seen)
{
    for (int i = threadIdx.x; i < SAMPLE_THREADS * RUN; i += SAMPLE_THREADS) {
        seen.counts[i] = 0;
        seen.repetitions[i] = -1;
    }
    __syncthreads();
    const ps_sampling &sampling = output.sampling;
    const int size = output.position + 1;
    const int penalty_start = ps_sample_has_penalties(&sampling)
                                  ? ps_sample_window_start(size, sampling.repeat_last_n)
                                  : size;
    const int dry_start = ps_sample_has_dry(&sampling)
                              ? ps_sample_window_start(size, sampling.dry_penalty_last_n)
                              : size;
    /* From the end, where a repetition that runs on reaches its greatest length first. */
    for (int i = size - 1 - threadIdx.x; i >= min(penalty_start, dry_start); i -= SAMPLE_THREADS) {
        const int token = output.history[i], place = place_of(token, n_chunks);
        if (place < 0)
            continue;
        if (i >= penalty_start)
            atomicAdd(&seen.counts[place], 1);
        if (i > dry_start && !ps_sample_in_set(output.breakers, token) &&
            seen.repetitions[place] < PS_DRY_MAX_LENGTH)
            atomicMax(&seen.repetitions[place],
                      ps_sample_repetition(output.history, size, dry_start, i, output.breakers));
    }
    __syncthreads();
}

/* By a team, from each lane's run. Values past the vocabulary are ignored. */
DEVICE_FN ps_gpu_chunk_summary summarize_chunk(const float (&values)[RUN], int first,
                                               int vocab_size)
{
    float best = -INFINITY, second = -INFINITY;
    int best_token = first;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const float value = first + i < vocab_size ? values[i] : -INFINITY;
        second = fmaxf(second, fminf(best, value));
        best_token = value > best ? first + i : best_token;
        best = fmaxf(best, value);
    }
    const Word own_key = ps_sample_key(best, best_token), key = reduce_lanes(own_key, TEAM, Max());
    float sum = 0;
#pragma unroll
    for (int i = 0; i < RUN; i++)
        if (first + i < vocab_size) /* 0 * x is 0 for a finite x only */
            sum += fast_exp2((values[i] - ps_sample_key_value(key)) * LOG2_E) + 0 * values[i];
    return {key, reduce_lanes(own_key == key ? second : best, TEAM, Max()),
            reduce_lanes(sum, TEAM, Sum())};
}

/* The grid is outputs by chunks, a team for each. */
KERNEL(SAMPLE_THREADS, 5) void summarize(ps_gpu_sample_args args)
{
    SHARED(Sightings, seen);
    allow_next_kernel();
    const ps_gpu_output &output = args.outputs[blockIdx.x];
    if (!output.result)
        return;
    const LogitRow own(args, blockIdx.x, false), adjusted(args, blockIdx.x, true);
    const int chunk = blockIdx.y * BLOCK_CHUNKS + team_index(), first = own.first_token(chunk);
    const bool has_history = reads_history(output), is_adjusted = has_adjustments(output);
    await_earlier_kernels();
    if (has_history)
        read_history(output, own.n_chunks, seen);
    if (blockIdx.y == 0)
        clear_pass(args.passes + (size_t)blockIdx.x * PS_GPU_MAX_PASSES);
    if (chunk >= own.n_chunks)
        return;

    float logits[RUN];
    own.load_run(first, logits);
    ps_gpu_chunk_summary summary = summarize_chunk(logits, first, args.vocab_size);
    if (team_lane() == 0)
        own.summaries[chunk] = summary;
    float largest = 0;
#pragma unroll
    for (const float logit : logits)
        largest = fmaxf(largest, fabsf(logit));
    if (is_adjusted || reduce_lanes(largest, TEAM, Max()) > PS_LOGIT_LIMIT) {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const int token = min(first + i, args.vocab_size - 1), place = threadIdx.x * RUN + i;
            logits[i] = ps_sample_adjusted(
                &output.sampling, logits[i], output.bias ? output.bias[token] : 0,
                has_history ? seen.counts[place] : 0, has_history ? seen.repetitions[place] : -1,
                output.mask && !ps_sample_in_set(output.mask, token));
        }
        summary = summarize_chunk(logits, first, args.vocab_size);
    }
    if (is_adjusted)
        adjusted.store_run(first, logits);
    if (team_lane() == 0)
        adjusted.summaries[chunk] = summary;
}

} // namespace

void launch_summaries(ps_gpu_device *device, const ps_gpu_sample_args &args, int n_outputs)
{
    const dim3 grid(n_outputs, PS_CEIL_DIV(count_chunks(args), BLOCK_CHUNKS));
    launch(device, summarize, grid, SAMPLE_THREADS, 0, args);
}
