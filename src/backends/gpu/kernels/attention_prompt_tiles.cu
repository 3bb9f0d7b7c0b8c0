/* Attention for prompt rows on Hopper. A block on each multiprocessor draws tasks, the longest
 * first. One warpgroup brings their tiles of keys and values into shared memory. The others have 64
 * queries each and take turns at the matrix units, so that one's softmax runs beside another's
 * products. Tiles lie at fixed positions, so the way a prompt was cut changes no bit. */
#include "backends/gpu/kernels/attention_tile.cuh"

namespace
{

constexpr int GROUP_TEAMS = WARPGROUP_TEAMS, GROUP_THREADS = GROUP_TEAMS * TEAM;
constexpr int GROUP_QUERIES = GROUP_TEAMS * TEAM_QUERIES;

/* Heads of 64 are bound by their softmax, and gain 10% from a third warpgroup on an H200. */
template <class OfPage>
struct Tiling {
    using Page = OfPage;
    static constexpr int SIZE = Page::SIZE, GROUPS = SIZE == 64 && !Page::HAS_CODES ? 3 : 2;
    static constexpr int PAGES = SIZE > 128 ? 2 : 4, STAGES = SIZE > 128 ? 2 : 3;
    static constexpr int THREADS = (GROUPS + 1) * GROUP_THREADS, QUERIES = GROUPS * GROUP_QUERIES;
    enum { FETCH_REGISTERS = GROUPS == 3 ? 32 : 88, ATTEND_REGISTERS = GROUPS == 3 ? 160 : 208 };
    static constexpr int HEAD_BYTES = SIZE * sizeof(uint16_t);
    static constexpr int TILE_BYTES = PAGES * PAGE * HEAD_BYTES; /* of keys or of values */
    static constexpr int SHARED_BYTES =
        2 * STAGES * TILE_BYTES + QUERIES * HEAD_BYTES + LINE_BLOCK_BYTES;

    /* Tasks are numbered so that a span's first follows from its first row. That leaves at most one
     * number unused for each span and key-value head. */
    static __host__ DEVICE_FN int count_tasks(const ps_gpu_attention_args &args)
    {
        const int n_queries = args.n_rows * (args.n_heads / args.n_kv_heads);
        return (PS_CEIL_DIV(n_queries, QUERIES) + args.n_spans - 1) * args.n_kv_heads;
    }
};

#if HAS_WARPGROUP_PRODUCTS

/* Names of barriers. Each attending warpgroup has its own of the last two. */
enum { TASK_DRAWN = 1, QUERIES_CHANGE = 2, TURN_COME = 5 };

/* A block's worth of a span's queries, and the tiles that any of them sees. */
struct Task {
    SpanQueries queries;
    int first_query, last_query;
    int first_tile, n_tiles; /* none after the block's last task */
};

/* The gates of slots that are filled and emptied in turn. Uses count from 0. */
template <int SLOTS>
struct Ring {
    Gate filled[SLOTS], emptied[SLOTS];

    DEVICE_FN void make(int n_writing_teams, int n_reading_teams)
    {
        for (int slot = 0; slot < SLOTS; slot++) {
            make_gate(&filled[slot], n_writing_teams);
            make_gate(&emptied[slot], n_reading_teams);
        }
    }

    /* Returns the gate at which the writers arrive. */
    DEVICE_FN Gate *await_room(unsigned use)
    {
        await_gate(&emptied[use % SLOTS], (use / SLOTS + 1) % 2);
        return &filled[use % SLOTS];
    }

    DEVICE_FN void await_filled(unsigned use)
    {
        await_gate(&filled[use % SLOTS], use / SLOTS % 2);
    }

    DEVICE_FN void release(unsigned use)
    {
        if (team_lane() == 0)
            arrive(&emptied[use % SLOTS]);
    }
};

/* What a block's warpgroups share. */
template <class T>
struct Board {
    Ring<T::STAGES> keys, values;
    Ring<2> task_ring;
    Task tasks[2];
    int drawn[2];

    static DEVICE_FN char *key_tile(unsigned use)
    {
        char *start = dynamic_shared() + -shared_address(dynamic_shared()) % LINE_BLOCK_BYTES;
        return start + use % T::STAGES * T::TILE_BYTES;
    }

    static DEVICE_FN char *value_tile(unsigned use)
    {
        return key_tile(use) + T::STAGES * T::TILE_BYTES;
    }

    /* `query` is a multiple of 8. */
    static DEVICE_FN char *queries_from(int query)
    {
        return value_tile(0) + T::STAGES * T::TILE_BYTES + query * T::HEAD_BYTES;
    }
};

/* ---- The warpgroup that fetches ---- */

/* Without its tiles. The last queries, which see the most, come first. */
template <class T>
DEVICE_FN Task find_task(const ps_gpu_attention_args &args, int number)
{
    const int place = (T::count_tasks(args) - 1 - number) / args.n_kv_heads;
    const auto first_place = [&](int span) {
        return args.spans[span].first_row * (args.n_heads / args.n_kv_heads) / T::QUERIES + span;
    };
    int n_begun = 0;
    for (int span = team_lane(); span < args.n_spans; span += TEAM)
        n_begun += first_place(span) <= place;
    const int span = reduce_lanes(n_begun, TEAM, Sum()) - 1;
    Task task;
    task.queries = SpanQueries(args, span, number % args.n_kv_heads);
    task.first_query = (place - first_place(span)) * T::QUERIES;
    task.last_query = min(task.first_query + T::QUERIES, task.queries.count()) - 1;
    return task;
}

/* Brings this team's quarter of a tile, which is a page's keys or values or a part of them. */
template <class T, class Side, class Order>
DEVICE_FN void fetch_quarter(const uint16_t *side, char *tile, Ring<T::STAGES> &ring, unsigned use)
{
    constexpr int PARTS = GROUP_TEAMS / T::PAGES, BYTES = T::TILE_BYTES / GROUP_TEAMS;
    const int part = threadIdx.x / TEAM % PARTS;
    if constexpr (Side::HALVES == PAGE * T::SIZE) {
        Gate *filled = ring.await_room(use);
        if (team_lane() == 0) {
            arrive_expecting(filled, BYTES);
            copy_bulk(tile + team_index() * BYTES, side + part * BYTES / 2, BYTES, filled);
        }
    } else {
        constexpr int FRAGMENTS = BYTES / (TEAM * sizeof(uint4));
        Gate *filled = ring.await_room(use);
        uint4 *pieces = reinterpret_cast<uint4 *>(tile + (team_index() - part) * BYTES) +
                        Order::template piece<T::SIZE>(part * FRAGMENTS, 0);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++)
            piece_of<T::SIZE, Order>(pieces, i) = Side::read(side, i, part * FRAGMENTS / 4);
        publish_shared();
        sync_team();
        if (team_lane() == 0)
            arrive(filled);
    }
    sync_team();
}

template <class T>
DEVICE_FN void fetch_tiles(const ps_gpu_attention_args &args, Board<T> &board)
{
    using Page = typename T::Page;
    const int n_tasks = T::count_tasks(args);
    unsigned task_use = 0, use = 0;
    const auto post = [&](const Task &task) {
        if (threadIdx.x == 0) {
            Gate *posted = board.task_ring.await_room(task_use);
            board.tasks[task_use % 2] = task;
            arrive(posted);
        }
        sync_team();
        task_use++;
    };
    for (int number = blockIdx.x, draw = 0; number < n_tasks; draw ^= 1) {
        Task task = find_task<T>(args, number);
        if (task.first_query <= task.last_query) {
            const SpanQueries &queries = task.queries;
            const int first_page = first_visible(args, queries.position(task.first_query)) / PAGE;
            const int last_page = queries.last_visible(task.last_query) / PAGE;
            task.first_tile = first_page / T::PAGES;
            task.n_tiles = last_page / T::PAGES - task.first_tile + 1;
            post(task);
#pragma unroll 1
            for (int tile = task.first_tile; tile <= last_page / T::PAGES; tile++, use++) {
                /* A page that no query sees may not exist, so one that does stands in for it. */
                const int own_page = tile * T::PAGES + team_index() * T::PAGES / GROUP_TEAMS;
                const uint16_t *page = Page::find(
                    args, queries.slot, min(max(own_page, first_page), last_page), queries.kv_head);
                if (use == 0)
                    await_earlier_kernels();
                fetch_quarter<T, typename Page::Keys, KeyOrder>(page, board.key_tile(use),
                                                                board.keys, use);
                fetch_quarter<T, typename Page::Values, ValueOrder>(
                    page + Page::Keys::HALVES, board.value_tile(use), board.values, use);
            }
        }
        /* Each number leads to one draw, so the last draw puts the counter back to 0. */
        await_earlier_kernels();
        if (threadIdx.x == 0)
            board.drawn[draw] = gridDim.x + atomicInc(args.n_tasks_drawn, n_tasks - 1);
        sync_some(TASK_DRAWN, GROUP_THREADS);
        number = board.drawn[draw];
    }
    post(Task{});
}

/* ---- The warpgroups that attend ---- */

template <class T>
struct Attender {
    static constexpr int POSITIONS = T::PAGES * PAGE;
    const ps_gpu_attention_args &args;
    Board<T> &board;
    const int group;
    bool has_queries; /* in the task that it took last */
    RunningTiles<T::SIZE, T::PAGES> running;

    DEVICE_FN Attender(const ps_gpu_attention_args &of, Board<T> &at)
        : args(of), board(at), group(same_in_team(threadIdx.x / GROUP_THREADS - 1))
    {
    }

    DEVICE_FN void await_turn() const
    {
        sync_some(TURN_COME + group, 2 * GROUP_THREADS);
    }

    DEVICE_FN void pass_turn() const
    {
        pass_some(TURN_COME + (group + 1) % T::GROUPS, 2 * GROUP_THREADS);
    }

    /* Among the block's queries: the first of the octet that has one of this lane's two. */
    static DEVICE_FN int first_of_octet(int which)
    {
        return (team_index() - GROUP_TEAMS) * TEAM_QUERIES + which * 8;
    }

    /* Starts copying the queries over the last task's, and returns the number of tiles. */
    DEVICE_FN int take_task(unsigned task_use)
    {
        board.task_ring.await_filled(task_use);
        const Task &task = board.tasks[task_use % 2];
        const int n_tiles = same_in_team(task.n_tiles);
        has_queries = __all_sync(~0u, task.first_query + group * GROUP_QUERIES <= task.last_query);
        if (n_tiles == 0 || !has_queries)
            return n_tiles;
        sync_some(QUERIES_CHANGE + group, GROUP_THREADS);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const SpanQueries &queries = task.queries;
            const int query =
                min(task.first_query + first_of_octet(which) + team_lane() / 4, task.last_query);
            const size_t index = (size_t)queries.row(query) * args.n_heads + queries.head(query);
            running.first[which] = first_visible(args, queries.position(query));
            running.last[which] = queries.last_visible(query);
            /* A run of 32 elements of an octet is a block, like a fragment of values. */
            uint4 *pieces = reinterpret_cast<uint4 *>(board.queries_from(first_of_octet(which)));
#pragma unroll
            for (int run = 0; run < T::SIZE / 32; run++)
                copy_async(&piece_of<T::SIZE, ValueOrder>(pieces, run),
                           args.queries + index * T::SIZE + run * 32 + team_lane() % 4 * PIECE);
        }
        end_copy_batch();
        return n_tiles;
    }

    /* Leaves the last tile's weights waiting for their product, and `use` at that tile. */
    DEVICE_FN void weigh_tiles(int position, int n_tiles, unsigned &use)
    {
        const char *queries = board.queries_from(group * GROUP_QUERIES);
        const float scale = args.scale * LOG2_E;
        await_copies<0>();
        publish_shared();
        sync_some(QUERIES_CHANGE + group, GROUP_THREADS);
        board.keys.await_filled(use);
        running.start_scores(queries, board.key_tile(use));
        running.clear();
        await_older_products<0>();
        board.keys.release(use);
        running.weigh(position, scale);
        running.keep_weights();
        board.values.await_filled(use);
#pragma unroll 1
        for (const unsigned last_use = use + n_tiles - 1; use != last_use; use++) {
            position += POSITIONS;
            board.keys.await_filled(use + 1);
            await_turn();
            running.start_scores(queries, board.key_tile(use + 1));
            running.shrink_sums();
            running.start_sums(board.value_tile(use));
            pass_turn();
            await_older_products<1>();
            board.keys.release(use + 1);
            running.weigh(position, scale);
            /* This wait also keeps the assembler from moving the next above the softmax. */
            board.values.await_filled(use + 1);
            await_products(running.sums);
            board.values.release(use);
            running.keep_weights();
        }
        running.shrink_sums();
    }

    /* Only keeps the rings and the turns going, and so leaves the others more time. */
    DEVICE_FN void pass_tiles(int n_tiles, unsigned &use)
    {
#pragma unroll 1
        for (const unsigned last_use = use + n_tiles - 1;; use++) {
            board.keys.await_filled(use);
            board.values.await_filled(use);
            sync_team();
            board.keys.release(use);
            board.values.release(use);
            if (use == last_use)
                return;
            await_turn();
            pass_turn();
        }
    }

    DEVICE_FN void store(const Task &task)
    {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int query = task.first_query + first_of_octet(which) + team_lane() / 4;
            const int head = task.queries.head(query);
            const float total = reduce_lanes(running.total[which], 4, Sum());
            uint16_t *output = static_cast<uint16_t *>(args.output.data) +
                               (size_t)task.queries.row(query) * args.output.pitch;
            running.store(which, softmax_gain(args, head, running.largest[which], total),
                          output + head * args.head_size,
                          query <= task.last_query ? args.head_size : 0);
        }
    }

    DEVICE_FN void run()
    {
        if (group == T::GROUPS - 1)
            pass_turn();
        await_earlier_kernels();
        int n_tiles = take_task(0);
        for (unsigned task_use = 0, use = 0; n_tiles > 0; task_use++, use++) {
            const Task &task = board.tasks[task_use % 2];
            if (has_queries) {
                weigh_tiles(task.first_tile * POSITIONS, n_tiles, use);
                running.start_sums(board.value_tile(use));
                n_tiles = take_task(task_use + 1);
                await_products(running.sums);
                board.values.release(use);
                store(task);
            } else {
                pass_tiles(n_tiles, use);
                n_tiles = take_task(task_use + 1);
            }
            sync_team();
            board.task_ring.release(task_use);
        }
    }
};

#endif

template <class T>
KERNEL(T::THREADS, 1)
void attend_prompt_tiles([[maybe_unused]] ps_gpu_attention_args args)
{
#if HAS_WARPGROUP_PRODUCTS
    SHARED(Board<T>, board);
    allow_next_kernel();
    if (threadIdx.x == 0) {
        board.keys.make(GROUP_TEAMS, T::GROUPS * GROUP_TEAMS);
        board.values.make(GROUP_TEAMS, T::GROUPS * GROUP_TEAMS);
        board.task_ring.make(1, T::GROUPS * GROUP_TEAMS);
        publish_gates();
    }
    __syncthreads();
    if (threadIdx.x < GROUP_THREADS) {
        shrink_registers<T::FETCH_REGISTERS>();
        fetch_tiles(args, board);
    } else {
        grow_registers<T::ATTEND_REGISTERS>();
        Attender<T>(args, board).run();
    }
#endif
}

template <class T>
void launch_tiles(ps_gpu_device *device, const ps_gpu_attention_args &args)
{
    const dim3 grid(PS_MIN(T::count_tasks(args), device->n_multiprocessors));
    launch(device, attend_prompt_tiles<T>, grid, T::THREADS, T::SHARED_BYTES, args);
}

} // namespace

bool attend_by_warpgroups(ps_gpu_device *device, const ps_gpu_attention_args &args)
{
    if (!device->warpgroup_products || args.head_size % PIECE != 0 || args.scale <= 0)
        return false;
    with_head_page(args, [&](auto page) { launch_tiles<Tiling<decltype(page)>>(device, args); });
    return true;
}
