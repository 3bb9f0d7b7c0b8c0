/* What the two sampler kernels share. The first adjusts a row's logits and sums them up in chunks,
 * with many blocks; the second draws from them as backends/sampling.h says. */
#ifndef PS_BACKENDS_GPU_SAMPLE_CUH
#define PS_BACKENDS_GPU_SAMPLE_CUH

#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"
#include "backends/sampling.h"

typedef unsigned long long Word; /* a key or a mass, as the atomics and shuffles spell it */

constexpr int SAMPLE_THREADS = 256, BLOCK_CHUNKS = SAMPLE_THREADS / TEAM;
constexpr int RUN = PS_GPU_SAMPLE_CHUNK / TEAM; /* consecutive tokens of one lane */

void launch_summaries(ps_gpu_device *device, const ps_gpu_sample_args &args, int n_outputs);

__host__ DEVICE_FN int count_chunks(const ps_gpu_sample_args &args)
{
    return PS_CEIL_DIV(args.vocab_size, PS_GPU_SAMPLE_CHUNK);
}

/* An output with a target is only scored, by the model's own logits. */
DEVICE_FN bool reads_history(const ps_gpu_output &output)
{
    return output.target < 0 &&
           (ps_sample_has_penalties(&output.sampling) || ps_sample_has_dry(&output.sampling));
}

DEVICE_FN bool has_adjustments(const ps_gpu_output &output)
{
    return reads_history(output) || (output.target < 0 && (output.bias || output.mask));
}

/* By a whole block. */
DEVICE_FN void clear_pass(ps_gpu_pass *pass)
{
    for (size_t i = threadIdx.x; i < sizeof *pass / sizeof(Word); i += SAMPLE_THREADS)
        reinterpret_cast<Word *>(pass)[i] = 0;
}

/* One output's logits, the model's own or the adjusted ones. Runs are dealt out to the chunks in
 * turn, since likely tokens have neighbouring ids and should not all fall into a few chunks. */
struct LogitRow {
    float *logits; /* without adjustments, the adjusted row is the model's own within `limit` */
    float limit;
    ps_gpu_chunk_summary *summaries;
    int vocab_size, n_chunks;

    DEVICE_FN LogitRow(const ps_gpu_sample_args &args, size_t output, bool adjusted)
        : logits(static_cast<float *>(args.logits.data)), limit(INFINITY),
          summaries(args.summaries + (output * 2 + adjusted) * count_chunks(args)),
          vocab_size(args.vocab_size), n_chunks(count_chunks(args))
    {
        if (adjusted && has_adjustments(args.outputs[output]))
            logits = args.adjusted;
        else if (adjusted)
            limit = PS_LOGIT_LIMIT;
        logits += output * args.logits.pitch;
    }

    DEVICE_FN Word key_of(int token) const
    {
        return ps_sample_key(fminf(fmaxf(logits[token], -limit), limit), token);
    }

    DEVICE_FN Word best_key(int chunk) const
    {
        return summaries[chunk].best_key;
    }

    /* Of this lane's run; past the vocabulary for a chunk that doesn't exist. */
    DEVICE_FN int first_token(int chunk) const
    {
        return chunk < n_chunks ? (team_lane() * n_chunks + chunk) * RUN : vocab_size;
    }

    DEVICE_FN void load_run(int first, float (&values)[RUN]) const
    {
        const float4 *quads = reinterpret_cast<float4 *>(logits + (first < vocab_size ? first : 0));
#pragma unroll
        for (int i = 0; i < RUN; i += 4) {
            const float4 quad = quads[i / 4];
            values[i] = quad.x;
            values[i + 1] = quad.y;
            values[i + 2] = quad.z;
            values[i + 3] = quad.w;
        }
    }

    DEVICE_FN void store_run(int first, const float (&values)[RUN]) const
    {
#pragma unroll
        for (int i = 0; i < RUN && first < vocab_size; i += 4)
            *reinterpret_cast<float4 *>(logits + first + i) =
                make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }

    /* Calls visit(key) for this lane's run of a chunk. The loop stays rolled: most of this code
     * runs once a step, and fetching instructions then takes longer than running them. */
    template <class Visit>
    DEVICE_FN void for_run(int chunk, Visit visit) const
    {
        const int first = first_token(chunk), end = min(first + RUN, vocab_size);
#pragma unroll 1
        for (int token = first; token < end; token++)
            visit(key_of(token));
    }
};

#endif
