/* The softmax of latent attention. All heads of a row read the same entries, so a block brings them
 * into shared memory once, 32 at a time, for 64 heads.
 *
 * Two teams share 16 heads: each takes half of the elements, first of the scores' sums and then of
 * the mean. A generated row's entries are cut into chunks, which are dealt out to splits by their
 * number alone, and a second kernel merges the splits in order. */
#include "backends/gpu/kernels/latent.cuh"
#include "backends/gpu/kernels/softmax.cuh"

namespace
{

constexpr int TEAMS = 8, THREADS = TEAMS * TEAM, BLOCK_HEADS = TEAMS / 2 * TEAM_QUERIES;
constexpr int RUN = 32, CHUNK = PS_GPU_CHUNK_TOKENS;
static_assert(CHUNK == THREADS, "each thread finds one entry of a chunk");

struct AttendArgs {
    ps_gpu_latent_args latent;
    int n_stages; /* runs that shared memory holds: 1 or 2 */
};

/* The positions that a row sees. */
struct Seen {
    const int32_t *positions; /* NULL: all up to its own */
    int count;

    DEVICE_FN Seen(const ps_gpu_latent_args &args, const ps_gpu_row &row, int row_index)
        : positions(nullptr), count(row.position + 1)
    {
        if (!args.choices || row.position < 0)
            return;
        const int32_t *choice =
            args.choices +
            (size_t)(args.choices_by_slot ? row.slot : row_index) * args.choice_pitch;
        positions = choice + 1;
        count = choice[0];
    }

    DEVICE_FN int count_splits(const ps_gpu_latent_args &args) const
    {
        return min(PS_CEIL_DIV(count, CHUNK),
                   args.kind == PS_ROWS_PROMPT ? 1 : (int)PS_GPU_MAX_LATENT_SPLITS);
    }
};

/* SIZE is the padded latent's. */
template <int SIZE>
struct Layout {
    static constexpr int ENTRY = SIZE + ROPE_SIZE;
    static constexpr int PITCH = ENTRY + 8; /* so that 8 entries start in 8 different banks */
    static constexpr int STAGE = RUN * PITCH;
    static constexpr size_t FIXED_BYTES = THREADS * 4 * sizeof(float4) + CHUNK * sizeof(uint32_t);

    static DEVICE_FN float4 *half_scores()
    {
        return reinterpret_cast<float4 *>(dynamic_shared());
    }

    static DEVICE_FN uint32_t *entries()
    {
        return reinterpret_cast<uint32_t *>(half_scores() + THREADS * 4);
    }

    static DEVICE_FN uint16_t *stage(int index)
    {
        return reinterpret_cast<uint16_t *>(entries() + CHUNK) + index * STAGE;
    }

    /* Eight threads copy each entry of a run. */
    static DEVICE_FN void fetch(const uint16_t *cache, int run, uint16_t *to)
    {
        const int token = threadIdx.x / 8, first = threadIdx.x % 8 * 8;
        const uint16_t *entry = cache + (size_t)entries()[run * RUN + token] * ENTRY;
#pragma unroll
        for (int i = 0; i < ENTRY; i += 64)
            copy_async(to + token * PITCH + first + i, entry + first + i);
        end_copy_batch();
    }
};

/* One team's half of 16 heads. A lane has a part of two: its group's, and the one 8 further on. */
template <int SIZE>
struct HalfHeads {
    using Shared = Layout<SIZE>;
    static constexpr int KEY_HALF = Shared::ENTRY / 2, VALUE_HALF = SIZE / 2;
    const uint32_t *query_pairs[2];
    uint32_t queries[KEY_HALF / 16][4]; /* RDNA lacks the registers, and reads them for each run */
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    float sums[VALUE_HALF / 8][4] = {};

    static DEVICE_FN int half()
    {
        return team_index() % 2;
    }

    static DEVICE_FN int head(int which)
    {
        return blockIdx.y * BLOCK_HEADS + team_index() / 2 * TEAM_QUERIES + team_lane() / 4 +
               which * 8;
    }

    DEVICE_FN HalfHeads(const ps_gpu_latent_args &args, int row)
    {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const size_t index =
                (size_t)row * args.op.n_heads + min(head(which), args.op.n_heads - 1);
            query_pairs[which] = reinterpret_cast<const uint32_t *>(
                                     args.queries + index * Shared::ENTRY + half() * KEY_HALF) +
                                 team_lane() % 4;
#pragma unroll
            for (int i = 0; i < KEY_HALF / 8; i++)
                queries[i / 2][i % 2 * 2 + which] = query_pairs[which][i * 4];
        }
    }

    DEVICE_FN void score(const uint16_t *run, float (&scores)[RUN / 8][4]) const
    {
        uint32_t steps[2][4];
#pragma unroll
        for (int i = 0; i < KEY_HALF / 32 * (RUN / 8); i++) {
            const int octet = i % 4, part = i / 4;
            if (octet == 0) {
                spare_registers();
#pragma unroll
                for (int f = 0; f < 8; f++)
                    steps[f / 4][f % 4] = is_rdna() ? query_pairs[f % 2][(part * 4 + f / 2) * 4]
                                                    : queries[part * 2 + f / 4][f % 4];
            }
            uint32_t keys[4];
            load_matrices(keys, [&](int matrix, int token) {
                return run + (octet * 8 + token) * Shared::PITCH + half() * KEY_HALF + part * 32 +
                       matrix * 8;
            });
            multiply_steps(scores[octet], steps[0], steps[1],
                           make_uint4(keys[0], keys[1], keys[2], keys[3]));
        }
#pragma unroll
        for (int octet = 0; octet < RUN / 8; octet++)
            Shared::half_scores()[octet * THREADS + threadIdx.x] =
                make_float4(scores[octet][0], scores[octet][1], scores[octet][2], scores[octet][3]);
    }

    DEVICE_FN float weigh(int which, float (&scores)[RUN / 8][4], int n_real, float scale)
    {
        const auto is_seen = [&](int octet, int index) {
            return octet * 8 + team_lane() % 4 * 2 + index < n_real;
        };
        return weigh_scores(scores, which, scale, largest[which], total[which], is_seen);
    }

    DEVICE_FN void add(const uint16_t *run, float (&scores)[RUN / 8][4], int n_real, float scale)
    {
#pragma unroll
        for (int octet = 0; octet < RUN / 8; octet++) {
            const float4 other = Shared::half_scores()[octet * THREADS + (threadIdx.x ^ TEAM)];
            scores[octet][0] += other.x;
            scores[octet][1] += other.y;
            scores[octet][2] += other.z;
            scores[octet][3] += other.w;
        }
        const float shrink[2] = {weigh(0, scores, n_real, scale), weigh(1, scores, n_real, scale)};
        uint32_t weights[2][4];
        round_weights(scores, weights);
#pragma unroll
        for (int octet = 0; octet < VALUE_HALF / 8; octet++) {
            uint32_t values[4];
            load_matrices_transposed(values, [&](int matrix, int token) {
                return run + (matrix * 8 + token) * Shared::PITCH + half() * VALUE_HALF + octet * 8;
            });
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[octet][i] *= shrink[i / 2];
            multiply_steps(sums[octet], weights[0], weights[1],
                           make_uint4(values[0], values[1], values[2], values[3]));
            spare_registers();
        }
    }

    DEVICE_FN void store(const ps_gpu_latent_args &args, int row, int split) const
    {
        const bool is_whole = args.kind == PS_ROWS_PROMPT;
        const int width = is_whole ? args.values.column_tiles * TILE_COLUMNS : SIZE;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const float denominator = reduce_lanes(total[which], 4, Sum());
            const float gain = __fdividef(1, denominator);
            if (head(which) >= args.op.n_heads)
                continue;
            const size_t index =
                ((size_t)row * args.max_splits + split) * args.op.n_heads + head(which);
            uint16_t *mean = is_whole ? head_input(args, args.values, row, head(which))
                                      : args.split_means + index * SIZE;
            if (!is_whole && half() == 0 && team_lane() % 4 == 0)
                args.split_weights[index] = largest[which] + log2f(denominator);
                /* A lane's pairs of four octets lie together in the order of fragment_slot. */
#pragma unroll
            for (int first = 0; first < VALUE_HALF / 8; first += 4) {
                const auto pair = [&](int octet) {
                    return to_half_pair(sums[octet][which * 2] * gain,
                                        sums[octet][which * 2 + 1] * gain);
                };
                const int column = half() * VALUE_HALF + first * 8;
                if (column < width)
                    reinterpret_cast<uint4 *>(mean + column)[team_lane() % 4] =
                        make_uint4(pair(first), pair(first + 1), pair(first + 2), pair(first + 3));
            }
        }
    }
};

/* The grid is rows times splits, by blocks of heads. */
template <int SIZE>
KERNEL(THREADS, 1)
void attend_latents(AttendArgs all)
{
    using Shared = Layout<SIZE>;
    allow_next_kernel();
    const ps_gpu_latent_args &args = all.latent;
    const int row_index = blockIdx.x / args.max_splits, split = blockIdx.x % args.max_splits;
    const ps_gpu_row row = args.rows[row_index];
    await_earlier_kernels();
    const Seen seen(args, row, row_index);
    const int n_splits = seen.count_splits(args);
    if (split >= n_splits)
        return;
    HalfHeads<SIZE> heads(args, row_index);
    const bool has_heads =
        (int)blockIdx.y * BLOCK_HEADS + team_index() / 2 * TEAM_QUERIES < args.op.n_heads;

#pragma unroll 1
    for (int first = split * CHUNK; first < seen.count; first += n_splits * CHUNK) {
        const int n_real = min(seen.count - first, CHUNK), n_runs = PS_CEIL_DIV(n_real, RUN);
        const int index = first + min((int)threadIdx.x, n_real - 1);
        const int position = seen.positions ? seen.positions[index] : index;
        Shared::entries()[threadIdx.x] =
            page_at(args, row.slot, position / PAGE) * PAGE + position % PAGE;
        __syncthreads();
        Shared::fetch(args.cache, 0, Shared::stage(0));
#pragma unroll 1
        for (int run = 0; run < n_runs; run++) {
            const uint16_t *stage = Shared::stage(run % all.n_stages);
            await_copies<0>();
            __syncthreads();
            if (all.n_stages == 2 && run + 1 < n_runs)
                Shared::fetch(args.cache, run + 1, Shared::stage((run + 1) % 2));
            float scores[RUN / 8][4] = {};
            if (has_heads)
                heads.score(stage, scores);
            __syncthreads();
            if (has_heads)
                heads.add(stage, scores, n_real - run * RUN, args.op.scale * LOG2_E);
            if (all.n_stages == 1 && run + 1 < n_runs) {
                __syncthreads();
                Shared::fetch(args.cache, run + 1, Shared::stage(0));
            }
        }
    }
    if (has_heads)
        heads.store(args, row_index, split);
}

/* The grid is rows by parts of a row, and a thread merges eight elements of a head. */
template <int SIZE>
KERNEL(THREADS, 2)
void merge_splits(ps_gpu_latent_args args)
{
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.x];
    const int item = blockIdx.y * THREADS + threadIdx.x;
    const int head = item / (SIZE / 8), column = item % (SIZE / 8) * 8;
    await_earlier_kernels();
    const int n_splits = Seen(args, row, blockIdx.x).count_splits(args), n_heads = args.op.n_heads;
    if (n_splits == 0 || head >= n_heads || column >= args.values.column_tiles * TILE_COLUMNS)
        return;
    const size_t first = (size_t)blockIdx.x * args.max_splits * n_heads + head;
    float largest = -INFINITY, total = 0, sums[8] = {};
#pragma unroll 8
    for (int split = 0; split < n_splits; split++)
        largest = fmaxf(largest, args.split_weights[first + split * n_heads]);
#pragma unroll 8
    for (int split = 0; split < n_splits; split++) {
        const size_t index = first + split * n_heads;
        const float weight = fast_exp2(args.split_weights[index] - largest);
        const uint4 mean =
            *reinterpret_cast<const uint4 *>(args.split_means + index * SIZE + column);
        const uint32_t pairs[4] = {mean.x, mean.y, mean.z, mean.w};
        total += weight;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i] = fmaf(weight, from_half(pairs[i / 2] >> i % 2 * 16), sums[i]);
    }
    const float gain = __fdividef(1, total);
    const auto pair = [&](int i) { return to_half_pair(sums[i] * gain, sums[i + 1] * gain); };
    *reinterpret_cast<uint4 *>(head_input(args, args.values, blockIdx.x, head) + column) =
        make_uint4(pair(0), pair(2), pair(4), pair(6));
}

template <int SIZE>
void launch_sized(ps_gpu_device *device, ps_gpu_latent_args args)
{
    constexpr size_t STAGE_BYTES = Layout<SIZE>::STAGE * sizeof(uint16_t);
    constexpr size_t FIXED_BYTES = Layout<SIZE>::FIXED_BYTES;
    const int n_stages =
        FIXED_BYTES + 2 * STAGE_BYTES <= (size_t)device->block_shared_bytes ? 2 : 1;
    if (args.kind == PS_ROWS_PROMPT)
        args.max_splits = 1;
    launch(device, attend_latents<SIZE>,
           dim3(args.n_rows * args.max_splits, PS_CEIL_DIV(args.op.n_heads, BLOCK_HEADS)), THREADS,
           FIXED_BYTES + n_stages * STAGE_BYTES, AttendArgs{args, n_stages});
    if (args.kind == PS_ROWS_GENERATED)
        launch(device, merge_splits<SIZE>,
               dim3(args.n_rows, PS_CEIL_DIV(args.op.n_heads * SIZE / 8, THREADS)), THREADS, 0,
               args);
}

} // namespace

void launch_latent_attention(ps_gpu_device *device, const ps_gpu_latent_args &args)
{
    if (ps_gpu_padded_latent_size(args.op.latent_size) == 128)
        launch_sized<128>(device, args);
    else
        launch_sized<PS_MAX_LATENT_SIZE>(device, args);
}
