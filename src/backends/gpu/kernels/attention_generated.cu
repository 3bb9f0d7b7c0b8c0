/* Attention for generated rows in one launch: norm, rope, the cache write and the softmax.
 *
 * The query heads that share a key-value head are one team's 16 queries. Chunks of positions are
 * dealt out to splits, and a chunk's pages to the teams of a block. Teams are merged in order,
 * then splits. All of it follows from the row's position: the grid only says how many of a row's
 * splits run side by side. */
#include "backends/gpu/kernels/attention.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM;
constexpr int CHUNK = PS_GPU_CHUNK_TOKENS, CHUNK_PAGES = CHUNK / PAGE;

/* One head's softmax over a part of the positions. */
template <int SIZE>
struct Partial {
    float4 sums[SIZE / 4];
    float largest, total, padding[2];
};
static_assert(sizeof(Partial<64>) == (64 + PS_GPU_SPLIT_EXTRA_FLOATS) * sizeof(float), "its size");

struct Merged {
    float4 sums;
    float largest, total;
};

/* Four of the elements of a head's partial results, merged in order. */
template <int SIZE>
DEVICE_FN Merged merge(const Partial<SIZE> *parts, int n_parts, int quad)
{
    Merged merged = {make_float4(0, 0, 0, 0), parts[0].largest, 0};
#pragma unroll 8
    for (int part = 1; part < n_parts; part++)
        merged.largest = fmaxf(merged.largest, parts[part].largest);
#pragma unroll 8
    for (int part = 0; part < n_parts; part++) {
        const float weight = fast_exp2(parts[part].largest - merged.largest);
        const float4 sums = parts[part].sums[quad];
        merged.total = fmaf(weight, parts[part].total, merged.total);
        merged.sums =
            make_float4(fmaf(weight, sums.x, merged.sums.x), fmaf(weight, sums.y, merged.sums.y),
                        fmaf(weight, sums.z, merged.sums.z), fmaf(weight, sums.w, merged.sums.w));
    }
    return merged;
}

/* On AMD's chips only a team's upper 8 queries are used. Few models have more in a group, and it
 * halves the matrix instructions or the registers, and the shared memory, of which there is 64 KB.
 */
__host__ DEVICE_FN int most_block_heads()
{
    return is_amd() ? TEAM_QUERIES / 2 : TEAM_QUERIES;
}

/* The work of one block: up to 16 query heads of one row. */
template <class Page>
struct RowBlock {
    static constexpr int SIZE = Page::SIZE;
    const ps_gpu_attention_args &args;
    int row_index;
    ps_gpu_row row;
    int kv_head, first_head, n_heads;
    int first_position, first_chunk, n_splits;

    DEVICE_FN explicit RowBlock(const ps_gpu_attention_args &of)
        : args(of), row_index(blockIdx.x), row(of.rows[blockIdx.x])
    {
        const int group = of.n_heads / of.n_kv_heads;
        const int head_in_group = blockIdx.y / of.n_kv_heads * most_block_heads();
        kv_head = blockIdx.y % of.n_kv_heads;
        first_head = kv_head * group + head_in_group;
        n_heads = min(most_block_heads(), group - head_in_group);
        first_position = first_visible(of, row.position);
        first_chunk = first_position / CHUNK;
        n_splits = min(row.position / CHUNK - first_chunk + 1, (int)PS_GPU_MAX_SPLITS);
    }

    DEVICE_FN uint16_t *page(int page_index) const
    {
        return Page::find(args, row.slot, page_index, kv_head);
    }

    /* The first that a split reads. */
    DEVICE_FN void prefetch_chunk(int split) const
    {
        if (threadIdx.x >= CHUNK_PAGES)
            return;
        const int page_index = (first_chunk + split) * CHUNK_PAGES + threadIdx.x;
        if (page_index >= first_position / PAGE && page_index * PAGE <= row.position)
            prefetch(page(page_index), Page::BYTES);
    }

    /* Calls visit(page index) for this team's pages of a split, in order. They include those that
     * the row can't see while another team of the wave has one that it can. */
    template <class Visit>
    DEVICE_FN void for_team_pages(int split, Visit visit) const
    {
        int page_index = (first_chunk + split) * CHUNK_PAGES + team_index();
#pragma unroll 1
        while (any_in_wave(page_index * PAGE <= row.position)) {
            if (any_in_wave(page_index >= first_position / PAGE))
                visit(page_index);
            page_index += TEAMS;
            if (page_index % CHUNK_PAGES < TEAMS)
                page_index += (PS_GPU_MAX_SPLITS - 1) * CHUNK_PAGES;
        }
    }

    DEVICE_FN bool reads_position(int position) const
    {
        return (position / CHUNK - first_chunk) % PS_GPU_MAX_SPLITS % gridDim.z == blockIdx.z;
    }

    DEVICE_FN void write_cache(const HeadWriter<Page> &writer, int position, uint16_t *to) const
    {
        const int source_row = row_index - (row.position - position);
        if (team_index() == TEAMS - 1)
            writer.write_key(source_row, kv_head, to, position % PAGE);
        else if (team_index() == TEAMS - 2)
            writer.write_value(source_row, kv_head, to, position % PAGE);
    }

    /* The span's earlier rows are other blocks' work, which may not have run yet. So this block
     * writes the keys and values that it needs too, with the same bits. */
    DEVICE_FN void write_earlier_rows() const
    {
#pragma unroll 1
        for (int position = max(row.span_position, first_position); position < row.position;
             position++)
            if (reads_position(position))
                write_cache(HeadWriter<Page>(args, position), position, page(position / PAGE));
    }

    /* Leaves each team's result in of_teams[head][team]. */
    DEVICE_FN void attend(int split, const uint16_t *queries, Partial<SIZE> *of_teams) const
    {
        RunningAttention<Page> running(most_block_heads());
        const int lane = thread_here() % TEAM;
#pragma unroll
        for (int which = 0; which < 2; which++)
            if (which < running.n_octets)
                running.set_query(which, queries + min(lane / 4 + which * 8, n_heads - 1) * SIZE,
                                  first_position, row.position);
        for_team_pages(split, [&](int page_index) {
            const int held = wave_size() == TEAM
                                 ? page_index
                                 : min(max(page_index, first_position / PAGE), row.position / PAGE);
            running.add_page(page(held), page_index * PAGE, args.scale);
        });
#pragma unroll
        for (int which = 0; which < 2; which++) {
            if (which >= running.n_octets)
                continue;
            const int head = lane / 4 + which * 8;
            const float total = running.denominator(which);
            if (head >= n_heads)
                continue;
            Partial<SIZE> &partial = of_teams[head * TEAMS + team_index()];
            if (lane % 4 == 0) {
                partial.largest = running.largest[which];
                partial.total = total;
            }
#pragma unroll
            for (int octet = 0; octet < SIZE / 8; octet++)
                reinterpret_cast<float2 *>(partial.sums)[octet * 4 + lane % 4] =
                    make_float2(running.sums[octet][which * 2], running.sums[octet][which * 2 + 1]);
        }
    }

    DEVICE_FN Partial<SIZE> *of_splits(int head) const
    {
        return reinterpret_cast<Partial<SIZE> *>(args.split_results) +
               ((size_t)row_index * args.n_heads + first_head + head) * args.max_splits;
    }

    DEVICE_FN void store_output(int head, int quad, const Merged &merged) const
    {
        const float sums[4] = {merged.sums.x, merged.sums.y, merged.sums.z, merged.sums.w};
        const float gain = softmax_gain(args, first_head + head, merged.largest, merged.total);
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_attended(args, row_index, first_head + head, quad * 4 + i, sums[i] * gain);
    }

    DEVICE_FN void merge_teams(int split, const Partial<SIZE> *of_teams) const
    {
        for (int i = thread_here(); i < n_heads * (SIZE / 4); i += THREADS) {
            const int head = i / (SIZE / 4), quad = i % (SIZE / 4);
            const Merged merged = merge(of_teams + head * TEAMS, TEAMS, quad);
            if (n_splits == 1) {
                store_output(head, quad, merged);
                continue;
            }
            Partial<SIZE> &partial = of_splits(head)[split];
            partial.sums[quad] = merged.sums;
            if (quad == 0) {
                partial.largest = merged.largest;
                partial.total = merged.total;
            }
        }
    }

    /* The last of a row's blocks to arrive merges the splits. */
    DEVICE_FN void merge_splits() const
    {
        SHARED(bool, is_last);
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) {
            uint32_t *arrivals = args.arrivals + row_index * args.n_heads + first_head;
            is_last = (int)atomicAdd(arrivals, 1u) == min(n_splits, (int)gridDim.z) - 1;
            if (is_last)
                *arrivals = 0;
        }
        __syncthreads();
        if (!is_last)
            return;
        __threadfence();
        for (int i = thread_here(); i < n_heads * (SIZE / 4); i += THREADS) {
            const int head = i / (SIZE / 4), quad = i % (SIZE / 4);
            store_output(head, quad, merge(of_splits(head), n_splits, quad));
        }
    }
};

/* The grid is rows by groups of heads by splits. */
template <class Page>
KERNEL(THREADS, Page::SIZE > 128 ? 1 : 2)
void attend_generated(ps_gpu_attention_args args)
{
    constexpr int SIZE = Page::SIZE;
    allow_next_kernel();
    const RowBlock<Page> block(args);
    const int position = block.row.position;
    if (position < 0 || (int)blockIdx.z >= block.n_splits)
        return;
    uint16_t *queries = reinterpret_cast<uint16_t *>(dynamic_shared());
    auto *of_teams = reinterpret_cast<Partial<SIZE> *>(queries + block.n_heads * SIZE);

    block.prefetch_chunk(blockIdx.z);
    const ps_gpu_norm &own_norm = team_index() == 0 ? args.query_norm : args.key_norm;
    if (team_lane() == 0 && own_norm.kind != PS_NORM_NONE)
        prefetch(own_norm.weight, PS_ROUND_UP(args.head_size, 4) * sizeof(float));
    if (threadIdx.x == 0 && args.sinks)
        prefetch(args.sinks, PS_ROUND_UP(args.n_heads, 4) * sizeof(float));
    const HeadWriter<Page> writer(args, position);
    uint16_t *last_page = block.page(position / PAGE);
    await_earlier_kernels();

    if (args.queries) {
        queries = args.queries + ((size_t)block.row_index * args.n_heads + block.first_head) * SIZE;
    } else {
        if (block.reads_position(position))
            block.write_cache(writer, position, last_page);
        for (int head = team_index(); head < block.n_heads; head += TEAMS)
            writer.write_query(block.row_index, block.first_head + head, queries + head * SIZE);
        block.write_earlier_rows();
    }
#pragma unroll 1
    for (int split = blockIdx.z; split < block.n_splits; split += gridDim.z) {
        __syncthreads();
        block.attend(split, queries, of_teams);
        /* Widening codes leaves memory idle. On an H100, at 32 rows of 8,192 positions, this saves
         * 12% of the kernel's time; a whole split earlier, it costs 27%. */
        if (Page::HAS_CODES && split + (int)gridDim.z < block.n_splits)
            block.prefetch_chunk(split + (int)gridDim.z);
        __syncthreads();
        block.merge_teams(split, of_teams);
    }
    if (block.n_splits > 1)
        block.merge_splits();
}

} // namespace

void ps_gpu_attend_generated(ps_gpu_device *device, const ps_gpu_attention_args *args)
{
    const int group = args->n_heads / args->n_kv_heads;
    const int block_heads = most_block_heads();
    const int head_blocks = args->n_kv_heads * PS_CEIL_DIV(group, block_heads);
    int wanted_splits = 4 * device->n_multiprocessors / (args->n_rows * head_blocks);
    if (args->window) /* the most chunks that it touches */
        wanted_splits = PS_MIN(wanted_splits, (args->window - 1) / CHUNK + 2);
    const dim3 grid(args->n_rows, head_blocks, PS_MAX(1, PS_MIN(wanted_splits, args->max_splits)));
    with_head_page(*args, [&](auto page) {
        constexpr int SIZE = decltype(page)::SIZE;
        const size_t head_bytes = SIZE * sizeof(uint16_t) + TEAMS * sizeof(Partial<SIZE>);
        launch(device, attend_generated<decltype(page)>, grid, THREADS,
               PS_MIN(group, block_heads) * head_bytes, *args);
    });
}
