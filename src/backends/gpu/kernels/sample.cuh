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

/* By a whole block. */
DEVICE_FN void clear_pass(ps_gpu_pass *pass)
{
    for (size_t i = threadIdx.x; i < sizeof *pass / sizeof(Word); i += SAMPLE_THREADS)
        reinterpret_cast<Word *>(pass)[i] = 0;
}

/* One output's logits, the model's own or the adjusted ones. Runs are dealt out to the chunks in
 * turn, since likely tokens have neighbouring ids and should not all fall into a few chunks. */
struct LogitRow {
    float *logits;
    ps_gpu_chunk_summary *summaries;
    int vocab_size, n_chunks;
    bool is_adjusted;

    DEVICE_FN LogitRow(const ps_gpu_sample_args &args, size_t output, bool adjusted)
        : logits((adjusted ? args.adjusted : static_cast<float *>(args.logits.data)) +
                 output * args.logits.pitch),
          summaries(args.summaries + output * count_chunks(args)), vocab_size(args.vocab_size),
          n_chunks(count_chunks(args)), is_adjusted(adjusted)
    {
    }

    DEVICE_FN Word best_key(int chunk) const
    {
        return is_adjusted ? summaries[chunk].adjusted_key : summaries[chunk].own_key;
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

    /* Calls visit(key) for this lane's run of a chunk. */
    template <class Visit>
    DEVICE_FN void for_run(int chunk, Visit visit) const
    {
        const int first = first_token(chunk);
        float values[RUN];
        load_run(first, values);
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if (first + i < vocab_size)
                visit((Word)ps_sample_key(values[i], first + i));
    }
};

#endif
