/* What mixer_prompt.cu's first launch leaves for its second, and where. */
#ifndef PS_BACKENDS_GPU_MIXER_CHUNKS_CUH
#define PS_BACKENDS_GPU_MIXER_CHUNKS_CUH

#include "backends/gpu/kernels/mixer_span.cuh"

constexpr int CHUNK_STATES = 128, OCTETS = CHUNK_STATES / 8;

/* The four rows that a lane's quarter takes as two right operands lie together. */
DEVICE_FN int row_slot(int row)
{
    return row % 8 / 2 * 4 + row / 8 * 2 + row % 2;
}

/* What is prepared for a chunk. B and C are two right operands for each lane and octet of states:
 * B's sum over rows, and C's over states. */
struct GroupChunk {
    float4 b[OCTETS][TEAM], c[OCTETS][TEAM];
};

struct alignas(16) HeadChunk {
    float within[CHUNK_ROWS][CHUNK_ROWS]; /* [t, slot of s]: x[s]'s factor in y[t], with `skip` */
    float into_state[CHUNK_ROWS];         /* [slot of s]: fade(s, last) dt[s] */
    float from_state[CHUNK_ROWS];         /* [t]: fade(-1, t) */
};

/* Beyond its rows' whole chunks, for its replayed rows and both ends. */
constexpr int SPARE_CHUNKS = 4;

__host__ DEVICE_FN size_t chunk_bytes(const ps_mixer_op &op)
{
    return op.n_groups * sizeof(GroupChunk) + op.n_heads * sizeof(HeadChunk);
}

/* A span's chunks are numbered from 0. */
struct ChunkedSpan : MixerSpan {
    int origin, n_chunks;
    char *prepared;

    DEVICE_FN ChunkedSpan(const ps_gpu_mixer_args &of, int at, int block)
        : MixerSpan(of, at),
          prepared(reinterpret_cast<char *>(of.convolved) +
                   (first_row / CHUNK_ROWS + at * SPARE_CHUNKS) * chunk_bytes(of.shape.op))
    {
        include_lag(block);
        origin = start / CHUNK_ROWS * CHUNK_ROWS;
        n_chunks = n_rows > 0 ? PS_CEIL_DIV(end - origin, CHUNK_ROWS) : 0;
    }

    DEVICE_FN int position_of(int chunk) const
    {
        return origin + chunk * CHUNK_ROWS;
    }

    /* Where S stays in a state that has taken the rows before `position`. */
    DEVICE_FN int stop_before(int position) const
    {
        return max(start, position / CHUNK_ROWS * CHUNK_ROWS);
    }

    DEVICE_FN GroupChunk *of_group(int chunk, int group) const
    {
        return reinterpret_cast<GroupChunk *>(prepared) + (size_t)group * n_chunks + chunk;
    }

    DEVICE_FN HeadChunk *of_head(int chunk, int head) const
    {
        return reinterpret_cast<HeadChunk *>(of_group(0, args.shape.op.n_groups)) +
               (size_t)head * n_chunks + chunk;
    }
};

DEVICE_FN float2 pair_at(const float *first)
{
    return *reinterpret_cast<const float2 *>(first);
}

DEVICE_FN float4 join(const float *first, const float *second)
{
    const float2 a = pair_at(first), b = pair_at(second);
    return make_float4(a.x, a.y, b.x, b.y);
}

#endif
