/* For attention_generated.cu: a block's heads, and how the results of a row's splits meet. */
#ifndef PS_BACKENDS_GPU_ATTENTION_SPLITS_CUH
#define PS_BACKENDS_GPU_ATTENTION_SPLITS_CUH

#include <type_traits>

#include "backends/gpu/kernels/attention.cuh"

constexpr int TEAMS = 8, THREADS = TEAMS * TEAM, BLOCK_HEADS = 8;

/* Of a softmax: its largest score, in powers of two, and the sum of its weights relative to it. */
struct Weighing {
    float largest, total;
};

/* Two floats on their way from one block to another. They say themselves that they have come, since
 * their bits are zero until then and never after. On an H200 that saves 3 us over a fence and a
 * counter. The reader clears them for the next launch. */
struct PostedPair {
    uint64_t bits;

    DEVICE_FN void post(float first, float second)
    {
        const uint64_t both =
            __float_as_uint(first == 0 ? -0.f : first) | (uint64_t)__float_as_uint(second) << 32;
#ifdef __CUDA_ARCH__ /* where volatile would reach beyond the card, which is slower */
        asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(&bits), "l"(both) : "memory");
#else
        *static_cast<volatile uint64_t *>(&bits) = both;
#endif
    }

    static DEVICE_FN float2 as_floats(uint64_t both)
    {
        return make_float2(__uint_as_float((uint32_t)both), __uint_as_float(both >> 32));
    }

    DEVICE_FN float2 peek() const
    {
        uint64_t seen;
#ifdef __CUDA_ARCH__
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(&bits) : "memory");
#else
        seen = *static_cast<const volatile uint64_t *>(&bits);
#endif
        return as_floats(seen);
    }

    /* Two that are aligned together. One load for both saves an H200 0.5 us at 32 splits. */
    static DEVICE_FN void peek_two(const PostedPair *two, float2 (&seen)[2])
    {
#ifdef __CUDA_ARCH__
        uint64_t first, second;
        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0,%1}, [%2];"
                     : "=l"(first), "=l"(second)
                     : "l"(two)
                     : "memory");
        seen[0] = as_floats(first);
        seen[1] = as_floats(second);
#else
        seen[0] = two[0].peek();
        seen[1] = two[1].peek();
#endif
    }

    static DEVICE_FN bool has_come(float2 seen)
    {
        return __float_as_uint(seen.x) != 0;
    }
};

/* One head's result for a split. */
template <int SIZE>
struct alignas(16) Partial {
    PostedPair sums[SIZE / 2], weighing;
};
static_assert(sizeof(Partial<64>) == (64 + PS_GPU_SPLIT_EXTRA_FLOATS) * sizeof(float), "its size");

/* A block's query heads, which its functions count from 0. */
struct BlockHeads {
    const ps_gpu_attention_args &args;
    int row, kv_head, first, count;

    /* A key-value head has 1 << group_shift blocks, of which the last may have no heads. */
    DEVICE_FN BlockHeads(const ps_gpu_attention_args &of, int group, int group_shift)
        : args(of), row(blockIdx.y), kv_head(blockIdx.x >> group_shift)
    {
        const int in_group = (blockIdx.x - (kv_head << group_shift)) * BLOCK_HEADS;
        first = kv_head * group + in_group;
        count = min(BLOCK_HEADS, group - in_group);
    }

    DEVICE_FN size_t among_all(int head) const
    {
        return row * args.n_heads + first + head;
    }

    /* [max_splits] */
    template <int SIZE>
    DEVICE_FN Partial<SIZE> *partials(int head) const
    {
        return reinterpret_cast<Partial<SIZE> *>(args.split_results) +
               among_all(head) * args.max_splits;
    }

    DEVICE_FN float gain(int head, Weighing weighing) const
    {
        return softmax_gain(args, first + min(head, count - 1), weighing.largest, weighing.total);
    }

    /* In the whole output. Negative for padding, and for a head that the block lacks. */
    DEVICE_FN int output_index(int head, int element) const
    {
        const int index = row * args.output.pitch + attended_column(args, first + head, element);
        return settled(index | -(head >= count || element >= args.head_size));
    }

    /* One or two float16 values. */
    template <class Halves>
    DEVICE_FN void store(int index, Halves halves) const
    {
        if (index >= 0)
            *reinterpret_cast<Halves *>(static_cast<uint16_t *>(args.output.data) + index) = halves;
    }
};

/* A lane's share of merging four elements of a head: up to 4 splits, `n_lanes` apart. */
template <int SIZE>
struct MergedQuad {
    static constexpr int SPLITS = 4, MOST_LANES = PS_GPU_MAX_SPLITS / SPLITS;
    Partial<SIZE> *partials; /* from its first on */
    int n_left, n_lanes, quad;

    template <class Combine>
    DEVICE_FN float over_lanes(float value, Combine combine) const
    {
#pragma unroll
        for (int distance = 1; distance < MOST_LANES; distance *= 2) {
            const float other = shuffle_xor(value, distance, TEAM);
            value = distance < n_lanes ? combine(value, other) : value;
        }
        return value;
    }

    /* Waits for the splits. All the quad's lanes get the result. */
    DEVICE_FN Weighing collect(float (&sums)[4]) const
    {
        float2 weighings[SPLITS], pairs[SPLITS][2];
#pragma unroll
        for (int i = 0; i < SPLITS; i++) {
            weighings[i] = make_float2(NO_SCORE, 0);
            pairs[i][0] = pairs[i][1] = make_float2(-0.f, 0);
        }
        for (bool have_come = false; !have_come;) {
#pragma unroll
            for (int i = 0; i < SPLITS; i++) {
                if (i * n_lanes >= n_left)
                    continue;
                const Partial<SIZE> &partial = partials[i * n_lanes];
                weighings[i] = partial.weighing.peek();
                PostedPair::peek_two(partial.sums + quad * 2, pairs[i]);
            }
            have_come = true;
#pragma unroll
            for (int i = 0; i < SPLITS; i++)
                for (const float2 &seen : {weighings[i], pairs[i][0], pairs[i][1]})
                    have_come &= PostedPair::has_come(seen);
#ifdef __CUDA_ARCH__
            have_come = __all_sync(~0u, have_come); /* the team stays together */
#endif
        }
        Weighing merged = {NO_SCORE, 0};
#pragma unroll
        for (const float2 &weighing : weighings)
            merged.largest = fmaxf(merged.largest, weighing.x);
        merged.largest = over_lanes(merged.largest, MaxOfNumbers());
#pragma unroll
        for (int i = 0; i < SPLITS; i++) {
            const float share = fast_exp2(weighings[i].x - merged.largest);
            merged.total = fmaf(weighings[i].y, share, merged.total);
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[j] = fmaf(j % 2 ? pairs[i][j / 2].y : pairs[i][j / 2].x, share, sums[j]);
        }
        merged.total = over_lanes(merged.total, Sum());
#pragma unroll
        for (float &sum : sums)
            sum = over_lanes(sum, Sum());
        return merged;
    }

    /* Once all the head's quads have collected. */
    DEVICE_FN void clear() const
    {
#pragma unroll
        for (int i = 0; i < SPLITS; i++) {
            if (i * n_lanes >= n_left)
                continue;
            Partial<SIZE> &partial = partials[i * n_lanes];
            partial.sums[quad * 2] = partial.sums[quad * 2 + 1] = {0};
            if (quad == 0)
                partial.weighing = {0};
        }
    }
};

/* The last of a row's blocks share out its heads, in turns of as many as a block has lanes for.
 * Blocks start in order, so the very last never waits for one that has yet to start. */
template <int SIZE>
DEVICE_FN void merge_splits(const BlockHeads &heads, int n_splits, int most_mergers)
{
    using Quad = MergedQuad<SIZE>;
    constexpr int QUADS = SIZE / 4;
    const int lane_shift = n_splits <= 2 * Quad::SPLITS ? 1 : n_splits <= 4 * Quad::SPLITS ? 2 : 3;
    const int n_lanes = 1 << lane_shift, part = thread_here() & (n_lanes - 1);
    const int turn_quads = max(THREADS >> lane_shift, QUADS);
    const int n_blocks = min(n_splits, (int)gridDim.z), n_mergers = min(n_blocks, most_mergers);
    const int merger = n_blocks - 1 - blockIdx.z;
    if (merger >= n_mergers)
        return;
    __syncthreads(); /* so that no thread waits in a loop for one of its own block */
#pragma unroll 1
    for (int first = merger * turn_quads; first < heads.count * QUADS;
         first += n_mergers * turn_quads) {
        const auto quad_at = [&](unsigned index) {
            const int head = index / QUADS;
            return Quad{heads.partials<SIZE>(min(head, heads.count - 1)) + part,
                        head < heads.count ? n_splits - part : 0, n_lanes, (int)(index % QUADS)};
        };
        /* The widest heads can take two steps. */
        const int own = first + (thread_here() >> lane_shift), step = THREADS >> lane_shift;
        const int n_steps = QUADS * Quad::MOST_LANES > THREADS ? turn_quads / step : 1;
#pragma unroll 1
        for (int i = 0; i < n_steps; i++) {
            const unsigned index = own + i * step;
            const int head = index / QUADS;
            const int element = part < 2 ? index % QUADS * 4 + part * 2 : SIZE;
            const int outputs[2] = {heads.output_index(head, element),
                                    heads.output_index(head, element + 1)};
            float sums[4] = {};
            const float gain = heads.gain(head, quad_at(index).collect(sums));
#pragma unroll
            for (int j = 0; j < 2; j++)
                heads.store(outputs[j], to_half((part ? sums[2 + j] : sums[j]) * gain));
        }
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < n_steps; i++)
            quad_at(own + i * step).clear();
    }
}

#endif
