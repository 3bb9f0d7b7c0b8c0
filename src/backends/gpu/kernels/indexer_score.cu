/* The indexer's scores. A group is up to eight rows of one span. Their queries wait in shared
 * memory, while each team streams pages of keys through its registers and scores every row against
 * them, so a key is read once however many drafts there are.
 *
 * Codes are multiplied as float16, which is exact. Every score is one fixed sum, whatever the size
 * of its group. All groups' pages are shared out evenly among blocks that stay for the whole
 * launch. */
#include "backends/gpu/kernels/indexer.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM, BLOCKS_AT_ONCE = 3;
constexpr int TILES = PAGE / TILE_ROWS, OCTETS = HEAD_BLOCK / 8;
/* A panel is a block of heads of one row: two halves of [32 heads, 64 elements]. */
constexpr int HALF_PANEL_BYTES = HEAD_BLOCK * B_ROW_BYTES, PANEL_BYTES = 2 * HALF_PANEL_BYTES;

/* The group that starts at a row. Its work is counted in turns, of a page for each team. */
struct Group {
    int n_rows, n_pages, n_turns; /* all 0 unless one starts there, and has positions to drop */
    int slot;

    DEVICE_FN Group(const ScoredRows &rows, int first) : n_rows(0), n_pages(0), n_turns(0), slot(0)
    {
        const ps_gpu_indexer_args &args = rows.indexer;
        const ps_gpu_row row = args.rows[first];
        if (row.position < 0)
            return;
        const ps_gpu_span &span = args.spans[row.span];
        const int size = span.n_rows > args.native_rows ? 1 : rows.group_rows;
        const int index = first - span.first_row;
        const int count = min(min(size - index % size, span.n_rows - index), rows.end_row - first);
        if ((index % size > 0 && first > rows.first_row) || row.position + count <= args.op.top_k)
            return;
        n_rows = count;
        n_pages = PS_CEIL_DIV(row.position + count, PAGE);
        n_turns = PS_CEIL_DIV(n_pages, TEAMS);
        slot = row.slot;
    }
};

/* A block's turns start in the group at `row`. */
struct Share {
    int row, first_turn, n_turns;
};

/* Reads only the step's description, so it can come before await_earlier_kernels. */
DEVICE_FN Share find_share(const ScoredRows &rows)
{
    constexpr int OWN_ROWS = PS_GPU_SCORED_ROWS / THREADS;
    SHARED(Share, found);
    const int first = rows.first_row + threadIdx.x * OWN_ROWS;
    int turns[OWN_ROWS], n_own = 0;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
        turns[i] = first + i < rows.end_row ? Group(rows, first + i).n_turns : 0;
        n_own += turns[i];
    }
    const Prefix prefix = sum_prefixes<THREADS>(n_own);
    const int begin = (int)((int64_t)prefix.total * blockIdx.x / gridDim.x);
    const int end = (int)((int64_t)prefix.total * (blockIdx.x + 1) / gridDim.x);
    if (begin == end)
        return {0, 0, 0};
    int turn = begin - prefix.before;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; turn -= turns[i++])
        if (turn >= 0 && turn < turns[i])
            found = {first + i, turn, end - begin};
    __syncthreads();
    return found;
}

/* The queries of a group, swizzled as describe_rows wants them, and then their weights. */
struct Panels {
    char *queries;
    float *weights;

    DEVICE_FN explicit Panels(int most)
        : queries(dynamic_shared() + -shared_address(dynamic_shared()) % B_ALIGNMENT),
          weights(reinterpret_cast<float *>(queries + most * PANEL_BYTES))
    {
    }

    static size_t bytes(int n_panels)
    {
        return B_ALIGNMENT + n_panels * (PANEL_BYTES + HEAD_BLOCK * sizeof(float));
    }

    /* A piece is eight elements. */
    DEVICE_FN char *piece(int panel, int head, int index) const
    {
        return queries + panel * PANEL_BYTES + index / 8 * HALF_PANEL_BYTES + head * B_ROW_BYTES +
               (index % 8 ^ head % 8) * 16;
    }

    DEVICE_FN void load(const ps_gpu_indexer_args &args, int first_row, int n_rows) const
    {
        constexpr int PIECES = KEY_SIZE / 8;
        const size_t first_head = (size_t)first_row * padded_heads(args);
        const int n_heads = n_rows * padded_heads(args);
        __syncthreads();
        for (int i = threadIdx.x; i < n_heads * PIECES; i += THREADS)
            copy_async(piece(i / PIECES / HEAD_BLOCK, i / PIECES % HEAD_BLOCK, i % PIECES),
                       args.queries + first_head * KEY_SIZE + i * 8);
        end_copy_batch();
        /* A lane's eight weights lie together. */
        for (int i = threadIdx.x; i < n_heads; i += THREADS)
            weights[fragment_slot(i)] = args.weights[first_head + i];
        await_copies<0>();
#if HAS_WARPGROUP_PRODUCTS
        publish_shared();
#endif
        __syncthreads();
    }
};

/* A lane ends up with the scores of one key of a page. */
DEVICE_FN int own_token()
{
    return team_lane() % 4 * 8 + team_lane() / 4;
}

struct PageCodes {
    uint4 words[PAGE / 8][2];
    float scale;

    DEVICE_FN void load(const uint32_t *page)
    {
#pragma unroll
        for (int i = 0; i < PAGE / 4; i++)
            words[i / 2][i % 2] = reinterpret_cast<const uint4 *>(page)[i * TEAM + team_lane()];
        scale = __uint_as_float(page[scale_word(own_token())]);
    }

    DEVICE_FN void decode(uint32_t (&a)[TILES][2][4][4]) const
    {
#pragma unroll
        for (int i = 0; i < PAGE / 8 * KEY_STEPS; i++) {
            const int octet = i / KEY_STEPS, half = i % KEY_STEPS / 4, step = i % 4;
            const uint4 &four = words[octet][half];
            const uint32_t word = step == 0   ? four.x
                                  : step == 1 ? four.y
                                  : step == 2 ? four.z
                                              : four.w;
            a[octet / 2][half][step][octet % 2] = word & 0xbf80bf80;
            a[octet / 2][half][step][octet % 2 + 2] =
                (word << 1 & 0x80008000) | (word << 7 & 0x3f803f80);
        }
    }
};

/* The products of a page's keys with a panel's heads. */
template <bool BY_WARPGROUP>
DEVICE_FN void multiply(uint32_t (&keys)[TILES][2][4][4], const Panels &panels, int panel,
                        float (&dots)[TILES][OCTETS][4])
{
    if constexpr (BY_WARPGROUP) {
#if HAS_WARPGROUP_PRODUCTS
        hold_registers(dots);
        begin_products();
#pragma unroll
        for (int i = 0; i < KEY_STEPS * TILES; i++) {
            const int tile = i % TILES, half = i / TILES / 4, step = i / TILES % 4;
            start_product(dots[tile], keys[tile][half][step],
                          describe_rows(panels.piece(panel, 0, half * 8), step));
        }
        end_products();
        await_products(dots);
#endif
    } else if (is_amd()) {
#pragma unroll
        for (int i = 0; i < KEY_STEPS * OCTETS; i += 2) {
            const int octet = i % OCTETS, step = i / OCTETS;
            uint32_t b[4];
            load_matrices(b, [&](int matrix, int head) {
                return panels.piece(panel, (octet + matrix / 2) * 8 + head, step * 2 + matrix % 2);
            });
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                multiply_octets(dots[tile][octet], dots[tile][octet + 1],
                                keys[tile][step / 4][step % 4], b);
        }
#pragma unroll
        for (int i = 0; i < TILES * OCTETS; i += 2)
            settle_octets(dots[i / OCTETS][i % OCTETS], dots[i / OCTETS][i % OCTETS + 1]);
    } else {
#pragma unroll
        for (int i = 0; i < KEY_STEPS / 2 * OCTETS; i++) {
            const int octet = i % OCTETS, step = i / OCTETS * 2;
            uint32_t b[4];
            load_matrices(b, [&](int matrix, int head) {
                return panels.piece(panel, octet * 8 + head, step * 2 + matrix);
            });
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                multiply_steps(dots[tile][octet], keys[tile][step / 4][step % 4],
                               keys[tile][step / 4][step % 4 + 1],
                               make_uint4(b[0], b[1], b[2], b[3]));
        }
    }
}

/* Adds a lane's eight heads to its sums for four keys: its group's of each octet. */
DEVICE_FN void add_heads(const float (&dots)[TILES][OCTETS][4], const float *panel_weights,
                         float (&sums)[4])
{
    const float4 *own = reinterpret_cast<const float4 *>(panel_weights) + team_lane() % 4 * 2;
    const float4 low = own[0], high = own[1];
    const float weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 32; i++) {
        const int key = i % 4, head = i / 4;
        sums[key] = fmaf(weights[head], fmaxf(dots[key / 2][head / 2][key % 2 * 2 + head % 2], 0),
                         sums[key]);
    }
}

/* Adds up the four lanes of a group, of which quarter q gets key q. */
DEVICE_FN float gather_sums(const float (&sums)[4])
{
    const bool is_odd = team_lane() & 1, is_upper = team_lane() & 2;
    const float low =
        (is_odd ? sums[1] : sums[0]) + shuffle_xor(is_odd ? sums[0] : sums[1], 1, TEAM);
    const float high =
        (is_odd ? sums[3] : sums[2]) + shuffle_xor(is_odd ? sums[2] : sums[3], 1, TEAM);
    return (is_upper ? high : low) + shuffle_xor(is_upper ? low : high, 2, TEAM);
}

template <bool BY_WARPGROUP>
DEVICE_FN void score_turns(const ScoredRows &rows, const Panels &panels, int first_row,
                           const Group &group, int first_turn, int end_turn)
{
    const ps_gpu_indexer_args &args = rows.indexer;
    const int row_panels = padded_heads(args) / HEAD_BLOCK;
    const auto page_of = [&](int turn) {
        return (int)page_at(args, group.slot, min(turn * TEAMS + team_index(), group.n_pages - 1));
    };
    PageCodes codes;
    codes.load(index_page(args, page_of(first_turn)));
    int next_page = page_of(first_turn + 1);
    panels.load(args, first_row, group.n_rows);
#pragma unroll 1
    for (int turn = first_turn; turn < end_turn; turn++) {
        uint32_t keys[TILES][2][4][4];
        codes.decode(keys);
        const float scale = codes.scale;
#if HAS_WARPGROUP_PRODUCTS
        hold_registers(keys);
#endif
        if (turn + 1 < end_turn)
            codes.load(index_page(args, next_page));
        next_page = page_of(turn + 2);

        const int page_index = turn * TEAMS + team_index();
#pragma unroll 1
        for (int row = 0; row < group.n_rows; row++) {
            float sums[4] = {};
#pragma unroll 1
            for (int panel = row * row_panels; panel < (row + 1) * row_panels; panel++) {
                float dots[TILES][OCTETS][4] = {};
                multiply<BY_WARPGROUP>(keys, panels, panel, dots);
                add_heads(dots, panels.weights + panel * HEAD_BLOCK, sums);
            }
            const float score = gather_sums(sums) * scale;
            if (page_index < group.n_pages)
                rows.scores_of(first_row + row)[page_index * PAGE + own_token()] =
                    score == 0 ? 0 : fmaxf(score, -INFINITY); /* neither -0 nor NaN */
        }
    }
}

template <bool BY_WARPGROUP>
KERNEL(THREADS, BLOCKS_AT_ONCE)
void score_positions(ScoredRows rows)
{
    allow_next_kernel();
    const Panels panels(rows.group_rows * padded_heads(rows.indexer) / HEAD_BLOCK);
    Share share = find_share(rows);
    await_earlier_kernels();
    while (share.n_turns > 0) {
        const Group group(rows, share.row);
        const int n_turns = min(group.n_turns - share.first_turn, share.n_turns);
        if (n_turns > 0)
            score_turns<BY_WARPGROUP>(rows, panels, share.row, group, share.first_turn,
                                      share.first_turn + n_turns);
        share = {share.row + max(group.n_rows, 1), 0, share.n_turns - n_turns};
    }
}

} // namespace

void launch_index_scores(ps_gpu_device *device, ScoredRows rows)
{
    /* The kernel's own, and what a device keeps of each block's. */
    constexpr int STATIC_BYTES = 1024;
    const int row_panels = padded_heads(rows.indexer) / HEAD_BLOCK;
    rows.group_rows =
        PS_MIN(PS_MIN(rows.indexer.longest_span, rows.indexer.native_rows), PS_SHORT_SPAN_ROWS);
    while (Panels::bytes(rows.group_rows * row_panels) + STATIC_BYTES >
           (size_t)device->block_shared_bytes)
        rows.group_rows--;
    const size_t bytes = Panels::bytes(rows.group_rows * row_panels);
    const int n_at_once = device->multiprocessor_shared_bytes / (int)(bytes + 2 * STATIC_BYTES);
    const dim3 grid(device->n_multiprocessors * PS_MAX(PS_MIN(n_at_once, BLOCKS_AT_ONCE), 1));
    auto kernel = score_positions<false>;
#ifdef __CUDACC__
    if (device->warpgroup_products)
        kernel = score_positions<true>;
#endif
    launch(device, kernel, grid, THREADS, bytes, rows);
}
