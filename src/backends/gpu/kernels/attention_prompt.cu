/* Attention for prompt rows. One kernel writes queries, keys and values; a second one takes each
 * query through its pages in order, so that the way a prompt was cut changes no bit. */
#include "backends/gpu/kernels/attention_prompt.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM, BLOCK_QUERIES = TEAMS * TEAM_QUERIES;

template <int SIZE>
constexpr int STAGES = SIZE > 128 ? 2 : 3;

/* A block for each row, whose teams share out its heads. */
template <class Page>
KERNEL(THREADS, 1)
void write_heads(ps_gpu_attention_args args)
{
    constexpr int SIZE = Page::SIZE;
    allow_next_kernel();
    const int row = blockIdx.x, position = args.rows[row].position;
    if (position < 0)
        return;
    const HeadWriter<Page> writer(args, position);
    await_earlier_kernels();
    for (int head = team_index(); head < args.n_heads; head += TEAMS)
        writer.write_query(row, head, args.queries + ((size_t)row * args.n_heads + head) * SIZE);
    for (int kv_head = team_index(); kv_head < args.n_kv_heads; kv_head += TEAMS) {
        uint16_t *page = Page::find(args, args.rows[row].slot, position / PAGE, kv_head);
        writer.write_key(row, kv_head, page, position % PAGE);
        writer.write_value(row, kv_head, page, position % PAGE);
    }
}

/* A running softmax of 16 queries over pages. A lane holds a part of two queries: its group's and
 * the one 8 further on. A page that a query can't see changes none of its bits. */
template <class Page>
struct RunningAttention {
    static constexpr int SIZE = Page::SIZE;
    uint32_t queries[SIZE / 16][4];
    int first[2], last[2]; /* the positions that each query sees */
    float largest[2];      /* score so far, in powers of two */
    float total[2];        /* of this lane's weights */
    float sums[SIZE / 8][4];

    DEVICE_FN RunningAttention()
        : queries{}, first{}, last{}, largest{NO_SCORE, NO_SCORE}, total{}, sums{}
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

    DEVICE_FN float weigh(int which, float (&scores)[PAGE / 8][4], int page_position, float scale)
    {
        const auto is_seen = [&](int octet, int index) {
            const int position = page_position + octet * 8 + team_lane() % 4 * 2 + index;
            return position >= first[which] && position <= last[which];
        };
        return weigh_scores(scores, which, scale, largest[which], total[which], is_seen);
    }

    DEVICE_FN void add_page(const uint16_t *page, int page_position, float scale)
    {
        float scores[PAGE / 8][4] = {};
#pragma unroll
        for (int i = 0; i < SIZE / 32 * (PAGE / 8); i++) {
            const uint4 key = Page::Keys::read(page, i);
            multiply_steps(scores[i % 4], queries[i / 4 * 2], queries[i / 4 * 2 + 1], key);
            if (i % 4 == 3)
                spare_registers();
        }
        const float shrink[2] = {weigh(0, scores, page_position, scale * LOG2_E),
                                 weigh(1, scores, page_position, scale * LOG2_E)};
        uint32_t weights[2][4];
        round_weights(scores, weights);
#pragma unroll
        for (int octet = 0; octet < SIZE / 8; octet++) {
            const uint4 value = Page::Values::read(page + Page::Keys::HALVES, octet);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[octet][i] *= shrink[i / 2];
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

/* The grid's x counts through key-value heads, then through blocks of queries from the last, which
 * see the most pages, to the first. Its y is the span. */
template <class Page>
KERNEL(THREADS, Page::SIZE > 128 ? 1 : 3)
void attend_prompt(ps_gpu_attention_args args)
{
    constexpr int SIZE = Page::SIZE, N_COPIES = Page::BYTES / 16;
    allow_next_kernel();
    const SpanQueries queries(args, blockIdx.y, blockIdx.x % args.n_kv_heads);
    const int first_query = (gridDim.x - 1 - blockIdx.x) / args.n_kv_heads * BLOCK_QUERIES;
    if (first_query >= queries.count())
        return;
    const int last_query = min(first_query + BLOCK_QUERIES, queries.count()) - 1;
    const int first_page = first_visible(args, queries.position(first_query)) / PAGE;
    const int last_page = queries.last_visible(last_query) / PAGE;
    await_earlier_kernels();

    const auto stage_of = [&](int page_index) {
        return dynamic_shared() + page_index % STAGES<SIZE> * Page::BYTES;
    };
    const auto fetch = [&](int page_index) {
        if (page_index <= last_page) {
            const uint16_t *page = Page::find(args, queries.slot, page_index, queries.kv_head);
#pragma unroll
            for (int i = 0; i < N_COPIES; i += THREADS)
                if (i + THREADS <= N_COPIES || i + threadIdx.x < N_COPIES)
                    copy_async(stage_of(page_index) + (i + threadIdx.x) * 16,
                               page + (i + threadIdx.x) * 8);
        }
        end_copy_batch();
    };
    for (int ahead = 0; ahead < STAGES<SIZE> - 1; ahead++)
        fetch(first_page + ahead);

    RunningAttention<Page> running;
    const int own_query = first_query + team_index() * TEAM_QUERIES + team_lane() / 4;
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const int query = min(own_query + which * 8, last_query);
        const size_t index = (size_t)queries.row(query) * args.n_heads + queries.head(query);
        running.set_query(which, args.queries + index * SIZE,
                          first_visible(args, queries.position(query)),
                          queries.last_visible(query));
    }
#pragma unroll 1
    for (int page_index = first_page; page_index <= last_page; page_index++) {
        await_copies<STAGES<SIZE> - 2>();
        __syncthreads();
        fetch(page_index + STAGES<SIZE> - 1);
        running.add_page(reinterpret_cast<const uint16_t *>(stage_of(page_index)),
                         page_index * PAGE, args.scale);
    }
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const int query = own_query + which * 8;
        const float total = running.denominator(which);
        if (query > last_query)
            continue;
        const int row = queries.row(query), head = queries.head(query);
        const float gain = softmax_gain(args, head, running.largest[which], total);
#pragma unroll
        for (int i = 0; i < SIZE / 4; i++)
            store_attended(args, row, head, i / 2 * 8 + team_lane() % 4 * 2 + i % 2,
                           running.sums[i / 2][which * 2 + i % 2] * gain);
    }
}

} // namespace

void ps_gpu_turn_heads(ps_gpu_device *device, const ps_gpu_attention_args *args)
{
    with_head_page(*args, [&](auto page) {
        launch(device, write_heads<decltype(page)>, dim3(args->n_rows), THREADS, 0, *args);
    });
}

void ps_gpu_attend_prompt(ps_gpu_device *device, const ps_gpu_attention_args *args)
{
    if (attend_by_warpgroups(device, *args))
        return;
    const int group = args->n_heads / args->n_kv_heads;
    const dim3 grid(PS_CEIL_DIV(args->longest_span * group, BLOCK_QUERIES) * args->n_kv_heads,
                    args->n_spans);
    with_head_page(*args, [&](auto page) {
        using Page = decltype(page);
        launch(device, attend_prompt<Page>, grid, THREADS, STAGES<Page::SIZE> * Page::BYTES, *args);
    });
}
