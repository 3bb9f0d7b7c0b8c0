/* Attention for generated rows in one launch: norm, rope, the cache write and the softmax.
 *
 * A block takes up to 8 query heads that share a key-value head, and holds a chunk of pages in its
 * registers. The first chunk comes while the kernel before still runs. Each team scores some of a
 * chunk's positions, and then adds up some of the elements of all its values.
 *
 * Chunks lie at fixed positions and are dealt out to splits, which are merged at the end. All of it
 * follows from the row's position: the grid only says how many of a row's splits run side by side.
 */
#include "backends/gpu/kernels/attention_splits.cuh"

namespace
{

/* A team holds so many fragments of a chunk's keys, and as many of its values. */
constexpr int HELD = 8;

template <int SIZE>
struct Chunk {
    static constexpr int PAGES = TEAMS * HELD * 8 / SIZE, POSITIONS = PAGES * PAGE;
    static constexpr int GROUPS = SIZE / 32;    /* of a head's elements */
    static constexpr int TILES = HELD / GROUPS; /* of 8 positions, that a team scores */
    static constexpr int OCTETS = HELD / PAGES; /* of elements, that a team adds up */
};
static_assert(Chunk<PS_MAX_HEAD_SIZE>::PAGES == 2, "memory.c counts splits by the shortest");
static_assert(Chunk<64>::POSITIONS == PS_GPU_CHUNK_TOKENS, "the tests' contexts follow from it");

/* Up to so many chunks a row has one split: on an H200 a second chunk costs 1 us, a merge 1.5. */
constexpr int UNSPLIT_CHUNKS = 2;

struct Launch {
    ps_gpu_attention_args attention;
    int group, group_shift; /* the query heads of a key-value head; see BlockHeads */
    int most_mergers;
};

/* Products of 8 heads, over 32 steps at a time. The operand has their first 16 steps in its upper
 * rows and the others in its lower rows, so that it is one load and no row is empty. */
struct HeadSums {
    float first[4] = {}, second[4] = {};

    /* Where pair 0 to 3 of a lane's 8 steps lies in the operand. */
    static DEVICE_FN int word_of(int pair)
    {
        return pair % 2 * 2 + pair / 2;
    }

    DEVICE_FN void add(uint4 operand, uint4 b)
    {
        const uint32_t a[4] = {operand.x, operand.y, operand.z, operand.w};
        multiply_tile(first, a, b.x, b.y);
        multiply_tile(second, a, b.z, b.w);
    }

    /* One of the lane's two columns, for its group's head. */
    DEVICE_FN float operator[](int column) const
    {
        return first[column] + second[2 + column];
    }
};

/* Shared memory. Rows of heads that a block lacks hold anything, and their results go nowhere. */
template <int SIZE>
struct Board {
    uint4 queries[Chunk<SIZE>::GROUPS][TEAM], weights[Chunk<SIZE>::PAGES][TEAM]; /* operands */
    float4 largest[BLOCK_HEADS][TEAMS / 4];                                      /* of each team */
    float2 angles[SIZE];                                                         /* of the row */
    uint4 key[SIZE / 8];                                                         /* in float16 */
};

/* A chunk on a block's way through its splits. */
struct Cursor {
    int split, chunk;
};

/* The positions that a row sees, and their pages of one key-value head. */
template <class Page>
struct RowPages {
    static constexpr int CHUNK = Chunk<Page::SIZE>::POSITIONS;
    const int32_t *table;
    uint16_t *cache;
    uint32_t page_stride;
    unsigned first, last;
    unsigned first_new; /* from which on this step writes them */
    int n_splits;

    DEVICE_FN RowPages(const ps_gpu_attention_args &args, const ps_gpu_row &row, int kv_head)
        : table(args.page_table + (size_t)row.slot * args.page_table_pitch),
          cache(args.cache + kv_head * Page::HALVES), page_stride(args.n_kv_heads * Page::BYTES),
          first(first_visible(args, row.position)), last(row.position),
          first_new(max(row.span_position, (int)first))
    {
        const int n_chunks = last / CHUNK - first / CHUNK + 1;
        n_splits = n_chunks <= UNSPLIT_CHUNKS ? 1 : min(n_chunks, (int)PS_GPU_MAX_SPLITS);
    }

    /* A page's number in the cache, or PS_NONE if the row doesn't see it. */
    DEVICE_FN int look_up(unsigned page_index) const
    {
        return page_index - first / PAGE <= last / PAGE - first / PAGE ? table[page_index]
                                                                       : PS_NONE;
    }

    DEVICE_FN size_t bytes_before(unsigned number) const
    {
        return (size_t)number * page_stride;
    }

    DEVICE_FN uint16_t *page(unsigned number) const
    {
        return cache + bytes_before(number) / sizeof(uint16_t);
    }

    DEVICE_FN Cursor start(int split) const
    {
        return {split, (int)(first / CHUNK) + split};
    }

    /* Past the block's last chunk, the split is n_splits or more. */
    DEVICE_FN Cursor after(Cursor at) const
    {
        return at.chunk + n_splits <= (int)(last / CHUNK) ? Cursor{at.split, at.chunk + n_splits}
                                                          : start(at.split + gridDim.z);
    }

    DEVICE_FN bool block_reads(unsigned position) const
    {
        return n_splits == 1 ||
               (position / CHUNK - first / CHUNK) % n_splits % gridDim.z == blockIdx.z;
    }
};

/* A team's part of a chunk. For a page that the row doesn't see it keeps what it had, which is
 * finite. The pages' numbers are looked up earlier, so that no load waits for them. */
template <class Page>
struct HeldChunk {
    using Keys = typename Page::Keys;
    using Values = typename Page::Values;
    using Shape = Chunk<Page::SIZE>;
    static constexpr int PAGES = Shape::PAGES, GROUPS = Shape::GROUPS;
    static constexpr int TILES = Shape::TILES, OCTETS = Shape::OCTETS;
    static constexpr int KEY_STEP = Keys::STORED_FRAGMENTS, VALUE_STEP = Values::STORED_FRAGMENTS;

    const RowPages<Page> &pages;
    const unsigned team;
    const unsigned key_page, first_tile; /* its positions' page in the chunk, and place there */
    int value_numbers[PAGES];
    typename Keys::Reader key_readers[PS_CEIL_DIV(TILES, KEY_STEP)];
    typename Values::Reader value_reader;
    typename Keys::Stored keys[GROUPS][PS_CEIL_DIV(TILES, KEY_STEP)] = {};
    typename Values::Stored values[PAGES][PS_CEIL_DIV(OCTETS, VALUE_STEP)] = {};

    DEVICE_FN HeldChunk(const RowPages<Page> &of, unsigned own_team)
        : pages(of), team(own_team), key_page(team * TILES / 4), first_tile(team * TILES % 4)
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile += KEY_STEP)
            key_readers[tile / KEY_STEP].aim(pages.cache, first_tile + tile);
        value_reader.aim(pages.cache + Keys::HALVES, team * OCTETS);
    }

    DEVICE_FN int look_up_keys(int chunk) const
    {
        return pages.look_up(chunk * PAGES + key_page);
    }

    DEVICE_FN void look_up_values(int chunk)
    {
#pragma unroll
        for (int page = 0; page < PAGES; page++)
            value_numbers[page] = pages.look_up(chunk * PAGES + page);
    }

    DEVICE_FN void load_keys(int number)
    {
        if (number < 0)
            return;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
#pragma unroll
            for (int tile = 0; tile < TILES; tile += KEY_STEP)
                keys[group][tile / KEY_STEP] =
                    key_readers[tile / KEY_STEP].load(pages.bytes_before(number), group * 4, TILES);
    }

    DEVICE_FN void load_values(int first_page = 0)
    {
#pragma unroll
        for (int page = 0; page < PAGES; page++)
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet += VALUE_STEP)
                if (page >= first_page && value_numbers[page] >= 0)
                    values[page][octet / VALUE_STEP] =
                        value_reader.load(pages.bytes_before(value_numbers[page]), octet, OCTETS);
    }

    /* Once the new keys and values are written. Values aren't needed at once, but keys are: so if
     * the row's own is the only new one, it comes from shared memory. */
    DEVICE_FN void renew(int chunk, int key_number, const uint4 *own_key, bool has_own_key)
    {
        const int first_new_page = (int)(pages.first_new / PAGE) - chunk * PAGES;
        if constexpr (std::is_same_v<typename Keys::Stored, uint4>) {
            const int from_own = first_position(chunk) + team_lane() / 4 - pages.last;
#pragma unroll
            for (int i = 0; i < HELD; i++)
                if (from_own + i % TILES * 8 == 0)
                    keys[i / TILES][i % TILES] = own_key[i / TILES * 4 + team_lane() % 4];
        } else {
            has_own_key = false;
        }
        if (!has_own_key && (int)key_page >= first_new_page)
            load_keys(key_number);
        load_values(first_new_page);
    }

    /* Of this team's keys. */
    DEVICE_FN int first_position(int chunk) const
    {
        return chunk * Shape::POSITIONS + team * TILES * 8;
    }

    DEVICE_FN uint4 key(int group, int tile) const
    {
        return Keys::unpack(keys[group][tile / KEY_STEP], first_tile + tile);
    }

    DEVICE_FN uint4 value(int page, int octet) const
    {
        return Values::unpack(values[page][octet / VALUE_STEP], team * OCTETS + octet);
    }
};

/* The step's new heads. A team for each query, and two more if there are for the row's key and its
 * value, prepare all that they can before they wait. */
template <class Page>
struct NewHeads {
    static constexpr int SIZE = Page::SIZE, OWN = SIZE / TEAM;
    enum { KEY, VALUE };
    const BlockHeads &heads;
    const ps_gpu_attention_args &args;
    const RowPages<Page> &pages;
    const unsigned team;
    const int job; /* negative for a query. From KEY on they go back by positions. */
    const int last_number;

    DEVICE_FN NewHeads(const BlockHeads &of, const RowPages<Page> &row_pages, unsigned own_team)
        : heads(of), args(of.args), pages(row_pages), team(own_team), job(team - of.count),
          last_number(pages.table[pages.last / PAGE])
    {
    }

    /* Whether those teams write all that is new. */
    DEVICE_FN bool are_few() const
    {
        return heads.count + VALUE < TEAMS && pages.first_new == pages.last;
    }

    /* Of this lane's element in each group of the queries. */
    DEVICE_FN unsigned query_place() const
    {
        const unsigned lane = team_lane(), word = lane / 8 * 4 + HeadSums::word_of(lane / 2 % 4);
        return team * 32 + word * 2 + lane % 2;
    }

    /* After ps_gpu_turn_heads. */
    DEVICE_FN void read_queries(Board<SIZE> &board) const
    {
        const uint16_t *query = args.queries + heads.among_all(team) * SIZE;
#pragma unroll
        for (int i = 0; i < OWN && job < 0; i++)
            reinterpret_cast<uint16_t *>(board.queries[i])[query_place()] =
                query[i * TEAM + team_lane()];
    }

    DEVICE_FN void write_own(Board<SIZE> &board) const
    {
        if (job > VALUE || (job >= KEY && !pages.block_reads(pages.last)))
            return;
        const Partners<SIZE> partners(args);
        const HeadNorm<SIZE> norm(job < 0 ? args.query_norm : args.key_norm, partners,
                                  args.head_size);
        const int head =
            job < 0 ? heads.first + team : args.n_heads + job * args.n_kv_heads + heads.kv_head;
        const auto *input_at =
            reinterpret_cast<const float *>(settled_address(input_head(args, heads.row, head)));
        auto *page = reinterpret_cast<uint16_t *>(settled_address(pages.page(last_number)));
        const uint32_t spot = settled(job < 0      ? query_place()
                                      : job == KEY ? Page::Keys::spot(pages.last % PAGE)
                                                   : Page::Values::spot(pages.last % PAGE));
        float2 angles[OWN];
#pragma unroll
        for (int i = 0; i < OWN; i++)
            angles[i] = board.angles[i * TEAM + team_lane()];
        await_earlier_kernels();

        const HeadPart<SIZE> input(input_at, partners, args.head_size, 0);
        if (job == VALUE) {
            Page::Values::write_at(page + Page::Keys::HALVES, spot, input.own);
            return;
        }
        float turned[OWN];
        turn_head(input, args.head_size, norm, angles, turned);
        if (job == KEY) {
#pragma unroll
            for (int i = 0; i < OWN; i++)
                reinterpret_cast<uint16_t *>(board.key)[i * TEAM + team_lane()] =
                    to_finite_half(turned[i]);
            Page::Keys::write_at(page, spot, turned);
            return;
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            reinterpret_cast<uint16_t *>(board.queries[i])[spot] = to_half(turned[i]);
    }

    /* The span's earlier rows are other blocks' work, which may not have run yet. So this block
     * writes the keys and values that it needs of them too, with the same bits. */
    DEVICE_FN void write_others() const
    {
        const int n_jobs = 2 * (pages.last - pages.first_new + 1);
#pragma unroll 1
        for (int next = job > VALUE ? job : job + TEAMS; next < n_jobs; next += TEAMS) {
            const unsigned position = pages.last - next / 2;
            if (!pages.block_reads(position))
                continue;
            const HeadWriter<Page> writer(args, position);
            uint16_t *page = pages.page(pages.table[position / PAGE]);
            await_earlier_kernels();
            if (next % 2 == KEY)
                writer.write_key(heads.row - next / 2, heads.kv_head, page, position % PAGE);
            else
                writer.write_value(heads.row - next / 2, heads.kv_head, page, position % PAGE);
        }
    }
};

/* The softmax of a split so far. A lane has a part of its group's head. */
template <class Page>
struct SplitSoftmax {
    using Shape = Chunk<Page::SIZE>;
    static constexpr int TILES = Shape::TILES, OCTETS = Shape::OCTETS;
    int split;
    Weighing weighing = {NO_SCORE, 0};
    float sums[OCTETS][2] = {};

    /* Puts the chunk's weights on the board, and returns what earlier sums shrink by. */
    DEVICE_FN float weigh(const HeadSums (&tiles)[TILES], float scale, const HeldChunk<Page> &held,
                          int chunk, Board<Page::SIZE> &board)
    {
        const RowPages<Page> &pages = held.pages;
        const unsigned from_first = held.first_position(chunk) + team_lane() % 4 * 2 - pages.first;
        const float earlier = weighing.largest;
        float scores[TILES * 2], largest = earlier;
#pragma unroll
        for (int i = 0; i < TILES * 2; i++) {
            const bool is_seen = from_first + i / 2 * 8 + i % 2 <= pages.last - pages.first;
            scores[i] = is_seen ? tiles[i / 2][i % 2] * scale : -INFINITY;
            largest = fmaxf(largest, scores[i]);
        }
        largest = reduce_lanes(largest, 4, MaxOfNumbers());
        float4(&of_teams)[2] = board.largest[team_lane() / 4];
        reinterpret_cast<float *>(of_teams)[held.team] = largest;
        __syncthreads();
        const float4 low = of_teams[0], high = of_teams[1];
        largest = fmaxf(fmaxf(fmaxf(low.x, low.y), fmaxf(low.z, low.w)),
                        fmaxf(fmaxf(high.x, high.y), fmaxf(high.z, high.w)));
        uint32_t *weights =
            reinterpret_cast<uint32_t *>(&board.weights[held.key_page][team_lane()]);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            weights[HeadSums::word_of(held.first_tile + tile)] = round_pair(
                fast_exp2(scores[tile * 2] - largest), fast_exp2(scores[tile * 2 + 1] - largest));
        weighing.largest = largest;
        const float shrink = fast_exp2(earlier - largest);
        __syncthreads();
        return shrink;
    }

    /* The weights' total is their product with ones. */
    DEVICE_FN void add(const HeldChunk<Page> &held, const Board<Page::SIZE> &board, float shrink)
    {
        constexpr uint32_t ONES = 0x3c003c00;
        HeadSums added[OCTETS];
        float totals[4] = {};
#pragma unroll
        for (int page = 0; page < Shape::PAGES; page++) {
            const uint4 weights = board.weights[page][team_lane()];
            multiply_tile(totals, {weights.x, weights.y, weights.z, weights.w}, ONES, ONES);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                added[octet].add(weights, held.value(page, octet));
                spare_registers();
            }
        }
        weighing.total = fmaf(weighing.total, shrink, totals[0] + totals[2]);
#pragma unroll
        for (int i = 0; i < OCTETS * 2; i++)
            sums[i / 2][i % 2] = fmaf(sums[i / 2][i % 2], shrink, added[i / 2][i % 2]);
    }

    static DEVICE_FN int element(unsigned team, int octet)
    {
        return (team * OCTETS + octet) * 8 + team_lane() % 4 * 2;
    }

    DEVICE_FN void store_output(const BlockHeads &heads, const int (&indices)[OCTETS]) const
    {
        const float gain = heads.gain(team_lane() / 4, weighing);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            heads.store(indices[octet], to_half_pair(sums[octet][0] * gain, sums[octet][1] * gain));
    }

    DEVICE_FN void post(const BlockHeads &heads, unsigned team) const
    {
        if (team_lane() / 4 >= heads.count)
            return;
        Partial<Page::SIZE> &partial = heads.partials<Page::SIZE>(team_lane() / 4)[split];
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            partial.sums[element(team, octet) / 2].post(sums[octet][0], sums[octet][1]);
        if (element(team, 0) == 0)
            partial.weighing.post(weighing.largest, weighing.total);
    }
};

/* Goes through the block's splits. Keys, and later values, are replaced by the next chunk's as soon
 * as they are used. Posts each split but the last, which it returns. */
template <class Page>
DEVICE_FN SplitSoftmax<Page> attend_chunks(const BlockHeads &heads, HeldChunk<Page> &held,
                                           int next_key_number, Board<Page::SIZE> &board)
{
    using Shape = Chunk<Page::SIZE>;
    const RowPages<Page> &pages = held.pages;
    Cursor at = pages.start(blockIdx.z), next = pages.after(at);
    SplitSoftmax<Page> softmax = {at.split};
#pragma unroll 1
    for (;;) {
        const bool is_last = next.split >= pages.n_splits;
        HeadSums tiles[Shape::TILES];
#pragma unroll
        for (int group = 0; group < Shape::GROUPS; group++) {
#pragma unroll
            for (int tile = 0; tile < Shape::TILES; tile++)
                tiles[tile].add(board.queries[group][team_lane()], held.key(group, tile));
            spare_registers();
        }
        if (!is_last) {
            held.load_keys(next_key_number);
            held.look_up_values(next.chunk);
        }
        softmax.add(held, board,
                    softmax.weigh(tiles, heads.args.scale * LOG2_E, held, at.chunk, board));
        if (is_last)
            break;
        at = next;
        next = pages.after(at);
        next_key_number = held.look_up_keys(next.chunk);
        held.load_values();
        if (at.split != softmax.split) {
            softmax.post(heads, held.team);
            softmax = {at.split};
        }
    }
    return softmax;
}

/* The grid is blocks of heads by rows by splits. */
template <class Page>
KERNEL(THREADS, 2)
void attend_generated(Launch launch)
{
    constexpr int SIZE = Page::SIZE;
    static_assert(SIZE <= THREADS, "a thread for each angle");
    SHARED(Board<SIZE>, board);
    const ps_gpu_attention_args &args = launch.attention;
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.y];
    const float frequency = frequency_of(args, threadIdx.x);
    asm volatile("" ::: "memory"); /* or those loads would follow each other */
    const unsigned team = same_in_team<unsigned>(team_index()) % TEAMS;
    const BlockHeads heads(args, launch.group, launch.group_shift);
    const RowPages<Page> pages(args, row, heads.kv_head);
    HeldChunk<Page> held(pages, team);
    if (row.position < 0 || (int)blockIdx.z >= pages.n_splits || heads.count <= 0)
        return;

    const Cursor first = pages.start(blockIdx.z);
    const int key_number = held.look_up_keys(first.chunk);
    held.look_up_values(first.chunk);
    const int next_key_number = held.look_up_keys(pages.after(first).chunk);
    const NewHeads<Page> new_heads(heads, pages, team);
    if (threadIdx.x < SIZE)
        board.angles[threadIdx.x] = angle_of(args, threadIdx.x, frequency, row.position);
    if (args.queries)
        await_earlier_kernels();
    held.load_keys(key_number);
    held.load_values();
    /* With several splits there is enough under way, and on an H200 this would cost 2 us. */
    if (pages.n_splits == 1 && next_key_number >= 0 && held.first_tile == 0 && team_lane() == 0)
        prefetch(pages.page(next_key_number), Page::BYTES);
    if (args.sinks && threadIdx.x == 0)
        prefetch(args.sinks, PS_ROUND_UP(args.n_heads, 4) * sizeof(float));
    int outputs[Chunk<SIZE>::OCTETS];
#pragma unroll
    for (int i = 0; i < Chunk<SIZE>::OCTETS; i++)
        outputs[i] = heads.output_index(team_lane() / 4, SplitSoftmax<Page>::element(team, i));
    __syncthreads();

    const bool has_own_key = new_heads.are_few() && !args.queries;
    if (args.queries) {
        new_heads.read_queries(board);
    } else {
        new_heads.write_own(board);
        if (!has_own_key)
            new_heads.write_others();
    }
    __syncthreads();
    held.renew(first.chunk, key_number, board.key, has_own_key);

    const SplitSoftmax<Page> softmax = attend_chunks(heads, held, next_key_number, board);
    if (pages.n_splits == 1 && args.head_size % 2 == 0) { /* pairs of outputs lie together */
        softmax.store_output(heads, outputs);
        return;
    }
    softmax.post(heads, team);
    merge_splits<SIZE>(heads, pages.n_splits, launch.most_mergers);
}

} // namespace

void ps_gpu_attend_generated(ps_gpu_device *device, const ps_gpu_attention_args *args)
{
    const int group = args->n_heads / args->n_kv_heads;
    int group_shift = 0;
    while (BLOCK_HEADS << group_shift < group)
        group_shift++;
    const int head_blocks = args->n_kv_heads << group_shift, layer = args->n_rows * head_blocks;
    /* Blocks that wait for later ones must leave those a multiprocessor to run on. */
    const int most_mergers = 1 + PS_MAX(device->n_multiprocessors - 2, 0) / layer;
    with_head_page(*args, [&](auto page) {
        using Page = decltype(page);
        int side_by_side = PS_MIN(2 * device->n_multiprocessors / layer, args->max_splits);
        if (args->window) /* the most chunks that it touches */
            side_by_side =
                PS_MIN(side_by_side, (args->window - 1) / Chunk<Page::SIZE>::POSITIONS + 2);
        launch(device, attend_generated<Page>,
               dim3(head_blocks, args->n_rows, PS_MAX(side_by_side, 1)), THREADS, 0,
               Launch{*args, group, group_shift, most_mergers});
    });
}
