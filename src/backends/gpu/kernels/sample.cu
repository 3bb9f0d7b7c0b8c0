/* The draw of backends/sampling.h. Many blocks sum up a row's logits in chunks; one block then
 * reads again only the chunks whose best token can still be kept. */
#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"
#include "backends/sampling.h"

namespace
{

typedef unsigned long long Word; /* a key or a mass, as the atomics and shuffles spell it */

constexpr int CHUNK = PS_GPU_SAMPLE_CHUNK, OWN_LOGITS = CHUNK / TEAM;
constexpr int SUMMARY_THREADS = 256, THREADS = 512;

struct LogitRow {
    const float *logits;
    int vocab_size, n_chunks;
    ps_gpu_chunk_summary *summaries;

    DEVICE_FN LogitRow(const ps_gpu_sample_args &args, size_t output)
        : logits(static_cast<const float *>(args.logits.data) + output * args.logits.pitch),
          vocab_size(args.vocab_size), n_chunks(PS_CEIL_DIV(args.vocab_size, CHUNK)),
          summaries(args.summaries + output * n_chunks)
    {
    }

    /* A lane's share of a chunk's keys; 0 past the vocabulary. */
    DEVICE_FN void load_keys(int chunk, Word (&keys)[OWN_LOGITS]) const
    {
#pragma unroll
        for (int i = 0; i < OWN_LOGITS; i++) {
            const int token = chunk * CHUNK + i * TEAM + team_lane();
            const float logit = logits[min(token, vocab_size - 1)];
            keys[i] = token < vocab_size ? ps_sample_key(logit, token) : 0;
        }
    }

    /* Some thread of the block calls visit(key) for each key from `floor` up. */
    template <class Visit>
    DEVICE_FN void for_keys_from(Word floor, Visit visit) const
    {
        __shared__ int chunks[THREADS], n_listed;
        for (int first = 0; first < n_chunks; first += THREADS) {
            __syncthreads();
            if (threadIdx.x == 0)
                n_listed = 0;
            __syncthreads();
            const int chunk = first + threadIdx.x;
            if (chunk < n_chunks && summaries[chunk].best_key >= floor)
                chunks[atomicAdd(&n_listed, 1)] = chunk;
            __syncthreads();
            for (int i = team_index(); i < n_listed; i += THREADS / TEAM) {
                Word keys[OWN_LOGITS];
                load_keys(chunks[i], keys);
#pragma unroll
                for (const Word key : keys)
                    if (key >= floor)
                        visit(key);
            }
        }
    }
};

/* A team for each chunk of each output. */
KERNEL(SUMMARY_THREADS, 1) void summarize(ps_gpu_sample_args args)
{
    allow_next_kernel();
    const LogitRow row(args, blockIdx.x);
    const int chunk = blockIdx.y * (SUMMARY_THREADS / TEAM) + team_index();
    if (chunk >= row.n_chunks || !args.outputs[blockIdx.x].result)
        return;
    await_earlier_kernels();
    Word keys[OWN_LOGITS], best = 0;
    row.load_keys(chunk, keys);
#pragma unroll
    for (const Word key : keys)
        best = Max()(best, key);
    best = reduce_lanes(best, TEAM, Max());
    float sum = 0;
#pragma unroll
    for (const Word key : keys) {
        const float logit = ps_sample_key_value(key);
        if (key)
            sum += fabsf(logit) < INFINITY ? expf(logit - ps_sample_key_value(best)) : NAN;
    }
    sum = reduce_lanes(sum, TEAM, Sum());
    if (team_lane() == 0)
        row.summaries[chunk] = {best, sum};
}

/* Two sets of candidates. Each can visit its keys, and find a cut: the key at which the weights,
 * added from the largest key down, reach a limit that their total does reach. */

/* At most a key for each thread, compared with all the others. */
struct ShortList {
    Word key; /* 0 for none */
    int size;

    template <class Visit>
    DEVICE_FN void for_keys_from(Word floor, Visit visit) const
    {
        if (key >= floor)
            visit(key);
    }

    template <class Weigh>
    DEVICE_FN Word cut(Word floor, Word limit, Weigh weigh) const
    {
        __shared__ Word keys[THREADS], weights[THREADS], found;
        const Word weight = key >= floor ? weigh(key) : 0;
        keys[threadIdx.x] = key;
        weights[threadIdx.x] = weight;
        __syncthreads();
        if (weight) {
            Word before = 0;
#pragma unroll 4
            for (int i = 0; i < size; i++)
                before += keys[i] > key ? weights[i] : 0;
            if (before < limit && before + weight >= limit)
                found = key;
        }
        __syncthreads();
        return found;
    }
};

/* The whole row, cut by finding one byte of the key after another. */
struct WholeRow : LogitRow {
    template <class Weigh>
    DEVICE_FN Word cut(Word floor, Word limit, Weigh weigh) const
    {
        __shared__ Word of_byte[256], found_byte, weight_above;
        Word prefix = 0;
        for (int shift = 56; shift >= 0; shift -= 8) {
            if (threadIdx.x < 256)
                of_byte[threadIdx.x] = 0;
            for_keys_from(Max()(floor, prefix), [&](Word key) {
                if ((key ^ prefix) >> shift < 256)
                    atomicAdd(&of_byte[key >> shift & 255], weigh(key));
            });
            __syncthreads();
            if (threadIdx.x < 256 && of_byte[threadIdx.x]) {
                Word above = 0;
                for (int byte = threadIdx.x + 1; byte < 256; byte++)
                    above += of_byte[byte];
                if (above < limit && above + of_byte[threadIdx.x] >= limit) {
                    found_byte = threadIdx.x;
                    weight_above = above;
                }
            }
            __syncthreads();
            prefix |= found_byte << shift;
            limit -= weight_above;
        }
        return prefix;
    }
};

struct CountOne {
    DEVICE_FN Word operator()(Word) const
    {
        return 1;
    }
};

/* The smallest key that min-p keeps. */
DEVICE_FN Word min_p_floor(const ps_sampling &sampling, float max_logit)
{
    return ps_sample_key(ps_sample_floor(max_logit, sampling.min_p), 0) >> 32 << 32;
}

/* A key that every kept token reaches, found from the summaries alone. */
DEVICE_FN Word lower_bound(const LogitRow &row, const ps_sampling &sampling, float max_logit)
{
    if (sampling.top_k == 0)
        return sampling.top_p < 1 ? 1 : min_p_floor(sampling, max_logit);
    /* The k-th best of several sets' best keys is at most the k-th best key. With 3k sets, about
     * 1.2k keys reach it. */
    const int n_sets = min(min(row.n_chunks, THREADS), 3 * min(sampling.top_k, THREADS));
    if (sampling.top_k > n_sets)
        return 1;
    ShortList sets = {0, n_sets};
    if ((int)threadIdx.x < n_sets)
        for (int chunk = threadIdx.x; chunk < row.n_chunks; chunk += n_sets)
            sets.key = Max()(sets.key, (Word)row.summaries[chunk].best_key);
    return sets.cut(1, sampling.top_k, CountOne());
}

/* `candidates` holds every key from `floor` up. */
template <class Candidates>
DEVICE_FN int draw_from(const Candidates &candidates, Word floor, const ps_gpu_output &output,
                        float max_logit)
{
    const ps_sampling &sampling = output.sampling;
    if (sampling.top_k > 0)
        floor = candidates.cut(floor, sampling.top_k, CountOne());
    if (sampling.top_p < 1) {
        const auto mass = [&](Word key) -> Word {
            return ps_sample_mass(ps_sample_key_value(key), max_logit);
        };
        Word total = 0;
        candidates.for_keys_from(floor, [&](Word key) { total += mass(key); });
        total = reduce_block<THREADS>(total, Sum());
        floor = candidates.cut(floor, ps_sample_mass_limit(total, sampling.top_p), mass);
    }
    const uint64_t stream = ps_sample_stream(sampling.seed, 0, output.position);
    Word best = 0;
    candidates.for_keys_from(Max()(floor, min_p_floor(sampling, max_logit)), [&](Word key) {
        const int token = ps_sample_key_token(key);
        const float score = ps_sample_score(ps_sample_key_value(key), max_logit,
                                            sampling.temperature, stream, token);
        best = Max()(best, (Word)ps_sample_key(score, token));
    });
    return ps_sample_key_token(reduce_block<THREADS>(best, Max()));
}

DEVICE_FN int draw(const LogitRow &row, const ps_gpu_output &output, float max_logit)
{
    __shared__ Word listed[THREADS];
    __shared__ int n_listed;
    const Word floor = lower_bound(row, output.sampling, max_logit);
    const bool needs_cut = output.sampling.top_k > 0 || output.sampling.top_p < 1;
    if (needs_cut && (floor > 1 || row.vocab_size <= THREADS)) {
        if (threadIdx.x == 0)
            n_listed = 0;
        row.for_keys_from(floor, [&](Word key) {
            const int index = atomicAdd(&n_listed, 1);
            if (index < THREADS)
                listed[index] = key;
        });
        __syncthreads();
        if (n_listed <= THREADS) {
            const ShortList list = {(int)threadIdx.x < n_listed ? listed[threadIdx.x] : 0,
                                    n_listed};
            return draw_from(list, floor, output, max_logit);
        }
    }
    return draw_from(WholeRow{row}, floor, output, max_logit);
}

/* A block for each output. */
KERNEL(THREADS, 1) void choose(ps_gpu_sample_args args)
{
    const LogitRow row(args, blockIdx.x);
    const ps_gpu_output output = args.outputs[blockIdx.x];
    if (!output.result)
        return;
    await_earlier_kernels();
    Word best = 0;
    for (int chunk = threadIdx.x; chunk < row.n_chunks; chunk += THREADS)
        best = Max()(best, (Word)row.summaries[chunk].best_key);
    best = reduce_block<THREADS>(best, Max());
    const float max_logit = ps_sample_key_value(best);
    float total = 0;
    for (int chunk = threadIdx.x; chunk < row.n_chunks; chunk += THREADS) {
        const ps_gpu_chunk_summary summary = row.summaries[chunk];
        total += summary.exponential_sum * expf(ps_sample_key_value(summary.best_key) - max_logit);
    }
    total = reduce_block<THREADS>(total, Sum());

    ps_sampled sampled = {-1, 0};
    if (total < INFINITY) {
        sampled.token = ps_sample_is_greedy(&output.sampling) ? ps_sample_key_token(best)
                                                              : draw(row, output, max_logit);
        sampled.logprob = row.logits[sampled.token] - max_logit - logf(total);
    }
    if (threadIdx.x == 0) {
        *output.result = sampled;
        if (output.slot != PS_NONE)
            args.last_tokens[output.slot] = max(sampled.token, 0);
    }
}

} // namespace

void ps_gpu_sample(ps_gpu_device *device, const ps_gpu_sample_args *args, int32_t n_outputs)
{
    const dim3 grid(n_outputs, PS_CEIL_DIV(args->vocab_size, CHUNK * (SUMMARY_THREADS / TEAM)));
    launch(device, summarize, grid, SUMMARY_THREADS, 0, *args);
    launch(device, choose, dim3(n_outputs), THREADS, 0, *args);
}
