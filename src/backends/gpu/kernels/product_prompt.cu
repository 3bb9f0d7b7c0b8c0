/* The product for prompt rows on Hopper. One block stays on each multiprocessor, and takes pieces
 * of 128 or 256 matrix rows by up to 128 input rows in turn. Two threads keep a ring of stages in
 * shared memory full, with the copy engine. One of two warpgroups dequantises a stage in registers
 * while the other's is multiplied. A sum is one chain, so a piece's size changes no bit. */
#include "backends/gpu/kernels/product_prompt.cuh"

#ifdef __CUDACC__

#include <type_traits>

#include "backends/gpu/kernels/prompt_output.cuh"
#include "backends/gpu/kernels/tensor_map.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

namespace
{

constexpr int TEAMS = 8; /* that multiply. A third warpgroup has the two threads that copy. */
constexpr int THREADS = (TEAMS + WARPGROUP_TEAMS) * TEAM;
constexpr int MAX_STAGES = 16;

/* A team's parts on their way out take their room from the ring. */
template <class Tile, int TILES>
constexpr int OUTPUT_SLOTS = TILES == 2 && std::is_same_v<Tile, HalfTile> ? 1 : 2;

struct PromptArgs {
    CUtensorMap inputs, codes, records, outputs;
    ps_gpu_product_args product;
    int piece_rows, box_rows; /* of inputs */
    int n_row_pieces, n_column_pieces;
    int n_stages, stage_bytes;
};

struct Gates {
    Gate filled[MAX_STAGES], freed[MAX_STAGES];
};

/* A stage has 64 inputs of a piece's rows, and then its tiles for those inputs. In bytes. */
template <class Tile, int TILES>
struct StageLayout {
    int codes, records, nests, end;

    __host__ DEVICE_FN explicit StageLayout(const PromptArgs &args)
        : codes(args.piece_rows * B_ROW_BYTES),
          records(codes + TEAMS * TILES * Tile::code_bytes(args.product.matrix)),
          nests(records + TEAMS * TILES * Tile::record_bytes(args.product.matrix)),
          end(nests + TEAMS * TILES * Tile::nest_bytes(args.product.matrix))
    {
    }
};

#if HAS_WARPGROUP_PRODUCTS

/* A thread's place in the ring, which goes on from piece to piece. */
struct Ring {
    const PromptArgs &args;
    Gates &gates;
    char *stages;
    RingTurn turn = {};

    DEVICE_FN char *bytes() const
    {
        return stages + turn.stage * args.stage_bytes;
    }

    DEVICE_FN void advance()
    {
        turn.advance(args.n_stages);
    }

    /* Waits until the stage is free, and gives the gate for copies of so many bytes. */
    DEVICE_FN Gate *claim(uint32_t n_bytes) const
    {
        await_gate(&gates.freed[turn.stage], turn.parity ^ 1);
        arrive_expecting(&gates.filled[turn.stage], n_bytes);
        return &gates.filled[turn.stage];
    }
};

/* Blocks that run together share weights, or else a group's rows, which the L2 cache then has. */
template <class Use>
DEVICE_FN void for_each_piece(const PromptArgs &args, Use use)
{
    const ps_gpu_product_args &product = args.product;
    const unsigned n_pieces = args.n_row_pieces * args.n_column_pieces;
#pragma unroll 1
    for (unsigned piece = blockIdx.x; piece < n_pieces; piece += gridDim.x) {
        const int first_row = piece % args.n_row_pieces * args.piece_rows;
        BlockWork work = {(int)(piece / args.n_row_pieces), 0, first_row,
                          min(first_row + args.piece_rows, product.n_rows)};
        if (product.groups) {
            const ps_gpu_group group = product.groups[piece / args.n_column_pieces];
            if (group.n_rows == 0)
                return;
            work = {(int)(piece % args.n_column_pieces), group.expert, group.first_row,
                    group.first_row + group.n_rows};
        }
        use(work);
    }
}

/* Shortly before a piece ends, a team's residuals come into the L2 cache with each stage. */
template <int TILES>
DEVICE_FN void prefetch_residuals(const PromptArgs &args, const BlockWork &work, int column)
{
    constexpr int LEAD_STAGES = 4;
    const int team = args.product.matrix.column_tiles - 1 - LEAD_STAGES - column;
    if (!args.product.accumulate || team < 0 || team >= TEAMS)
        return;
    const int output = args.product.output_column + (work.index * TEAMS + team) * TILES * TILE_ROWS;
#pragma unroll 1
    for (int row = work.first_row; row < work.end_row; row += PART_ROWS)
        prefetch_box(args.outputs, part_place(output, row, work.end_row));
}

template <int TILES>
DEVICE_FN void fetch_inputs(Ring &ring, const BlockWork &work)
{
    const PromptArgs &args = ring.args;
    const int n_rows = PS_ROUND_UP(work.end_row - work.first_row, args.box_rows);
#pragma unroll 1
    for (int column = 0; column < args.product.matrix.column_tiles; column++, ring.advance()) {
        Gate *gate = ring.claim(n_rows * B_ROW_BYTES);
#pragma unroll 1
        for (int row = 0; row < n_rows; row += args.box_rows)
            copy_box(ring.bytes() + row * B_ROW_BYTES, args.inputs, column * B_ROW_BYTES,
                     work.first_row + row, 0, gate);
        prefetch_residuals<TILES>(args, work, column);
    }
}

template <class Tile, int TILES>
DEVICE_FN void fetch_weights(Ring &ring, const BlockWork &work)
{
    const PromptArgs &args = ring.args;
    const ps_gpu_matrix &matrix = args.product.matrix;
    const StageLayout<Tile, TILES> at(args);
    const TileRow<Tile> first(matrix, 0);
#pragma unroll 1
    for (int column = 0; column < matrix.column_tiles; column++, ring.advance()) {
        Gate *gate = ring.claim(at.end - at.codes);
        const auto copy = [&](int to, const CUtensorMap &map, uint32_t byte) {
            copy_box(ring.bytes() + to, map, byte, work.index * TEAMS * TILES, work.expert, gate);
        };
        copy(at.codes, args.codes, first.codes(column) - matrix.codes);
        if (Tile::record_bytes(matrix))
            copy(at.records, args.records, first.records(column) - matrix.scales);
        if (Tile::nest_bytes(matrix))
            copy(at.nests, args.records, first.nest(column) - matrix.scales);
    }
}

template <class Tile, int TILES>
DEVICE_FN void load_tiles(const Ring &ring, int team, Tile (&tiles)[TILES])
{
    const ps_gpu_matrix &matrix = ring.args.product.matrix;
    const StageLayout<Tile, TILES> at(ring.args);
    await_gate(&ring.gates.filled[ring.turn.stage], ring.turn.parity);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const int index = team * TILES + tile;
        const TileParts parts = {ring.bytes() + at.codes + index * Tile::code_bytes(matrix),
                                 ring.bytes() + at.records + index * Tile::record_bytes(matrix),
                                 ring.bytes() + at.nests + index * Tile::nest_bytes(matrix)};
        tiles[tile].template load<ReadPlain>(matrix, parts, team_lane());
    }
}

/* A team's share of the first OCTETS * 8 rows of a piece. */
template <class Tile, int OCTETS, int TILES, int ALL_OCTETS>
DEVICE_FN void multiply_rows(Ring &ring, int team, float (&results)[TILES][ALL_OCTETS][4])
{
    /* Float16 tiles are the operands themselves, so they can't be loaded while those are in use. */
    constexpr bool LOADS_AHEAD = !std::is_same_v<Tile, HalfTile>;
    const ps_gpu_matrix &matrix = ring.args.product.matrix;
    float sums[TILES][OCTETS][4] = {};
    hold_registers(sums);
    Tile tiles[TILES];
    if (LOADS_AHEAD)
        load_tiles(ring, team, tiles);
    int n_left = matrix.column_tiles;
#pragma unroll 1
    do {
        if (!LOADS_AHEAD)
            load_tiles(ring, team, tiles);
        uint32_t a[TILE_STEPS][TILES][4];
#pragma unroll
        for (int i = 0; i < TILE_STEPS * TILES; i++)
            tiles[i % TILES].decode(matrix, i / TILES, a[i / TILES][i % TILES]);
        hold_registers(a);
        begin_products();
#pragma unroll
        for (int i = 0; i < TILE_STEPS * TILES; i++)
            start_product(sums[i % TILES], a[i / TILES][i % TILES],
                          describe_rows(ring.bytes(), 0) + 2 * (i / TILES));
        end_products();
        Gate *freed = &ring.gates.freed[ring.turn.stage];
        ring.advance();
        if (--n_left > 0 && LOADS_AHEAD)
            load_tiles(ring, team, tiles);
        await_products(sums);
        if (team_lane() == 0)
            arrive(freed);
    } while (n_left > 0);
#pragma unroll
    for (int i = 0; i < TILES * OCTETS * 4; i++)
        results[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] =
            sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
}

template <class Tile, int TILES, class Output>
DEVICE_FN void multiply_piece(Ring &ring, int team, const BlockWork &work, Output &output)
{
    output.begin((work.index * TEAMS + team) * TILES, work.expert);
    float sums[TILES][PROMPT_GROUP_ROWS / 8][4];
    const int n_rows = work.end_row - work.first_row;
    if (n_rows > 96)
        multiply_rows<Tile, 16>(ring, team, sums);
    else if (n_rows > 64)
        multiply_rows<Tile, 12>(ring, team, sums);
    else if (n_rows > 32)
        multiply_rows<Tile, 8>(ring, team, sums);
    else
        multiply_rows<Tile, 4>(ring, team, sums);
    output.finish(sums, work);
}

#endif

template <class Tile, int TILES>
KERNEL(THREADS, 1)
void prompt_product(const __grid_constant__ PromptArgs args)
{
#if HAS_WARPGROUP_PRODUCTS
    SHARED(Gates, gates);
    const int team = same_in_team(team_index());
    allow_next_kernel();
    if (threadIdx.x < MAX_STAGES) {
        make_gate(&gates.filled[threadIdx.x], 2);
        make_gate(&gates.freed[threadIdx.x], TEAMS);
        publish_gates();
    } else if (threadIdx.x == TEAM) {
        prefetch_map(args.codes);
        prefetch_map(args.records);
        prefetch_map(args.inputs);
        prefetch_map(args.outputs);
    }
    __syncthreads();
    const uint32_t stages = PS_ROUND_UP(shared_address(dynamic_shared()), B_ALIGNMENT);
    Ring ring = {
        args, *static_cast<Gates *>(__cvta_shared_to_generic(same_in_team(shared_address(&gates)))),
        static_cast<char *>(__cvta_shared_to_generic(same_in_team(stages)))};
    const bool fetches_weights = team == TEAMS;
    if (!fetches_weights || args.product.groups)
        await_earlier_kernels();
    if (team >= TEAMS) {
        shrink_registers<40>();
        if (fetches_weights && is_elected())
            for_each_piece(args, [&](BlockWork work) { fetch_weights<Tile, TILES>(ring, work); });
        else if (team == TEAMS + 1 && is_elected())
            for_each_piece(args, [&](BlockWork work) { fetch_inputs<TILES>(ring, work); });
    } else {
        grow_registers<232>();
        constexpr int SLOTS = OUTPUT_SLOTS<Tile, TILES>;
        char *slots = ring.stages + args.n_stages * args.stage_bytes;
        TeamOutput<TILES, SLOTS> output = {args.product, args.outputs,
                                           slots + team * SLOTS * PART_BYTES<TILES>};
        for_each_piece(
            args, [&](BlockWork work) { multiply_piece<Tile, TILES>(ring, team, work, output); });
        await_stores_read<0>();
    }
#endif
}

template <class Tile, int TILES>
bool make_maps(PromptArgs &args)
{
    const ps_gpu_product_args &product = args.product;
    const ps_gpu_matrix &matrix = product.matrix;
    /* Groups stay within their buffers, whose sizes aren't known here. */
    const size_t n_rows = product.groups ? INT32_MAX : product.n_rows;
    const size_t n_experts = product.expert_stride ? INT16_MAX : 1;
    const auto map_tiles = [&](const char *data, size_t row_bytes, int box_bytes,
                               CUtensorMap *map) {
        return make_map({data, row_bytes, (size_t)matrix.row_tiles, product.expert_stride,
                         n_experts, (uint32_t)box_bytes, TEAMS * TILES, false},
                        map);
    };
    const int code_bytes = Tile::code_bytes(matrix), record_bytes = Tile::record_bytes(matrix);
    if (!make_map({product.input.data, product.input.pitch * sizeof(uint16_t), n_rows, 0, 1,
                   B_ROW_BYTES, (uint32_t)args.box_rows, true},
                  &args.inputs) ||
        !make_output_map<TILES>(product, &args.outputs) ||
        !map_tiles(matrix.codes, (size_t)matrix.column_tiles * code_bytes, code_bytes, &args.codes))
        return false;
    args.records = args.codes;
    return !record_bytes ||
           map_tiles(matrix.scales, matrix.n_records * RECORD_BYTES, record_bytes, &args.records);
}

template <class Tile, int TILES>
bool launch_pieces(ps_gpu_device *device, const ps_gpu_product_args &product, int piece_rows)
{
    PromptArgs args = {};
    args.product = product;
    args.piece_rows = piece_rows;
    args.box_rows = product.groups ? PART_ROWS : piece_rows;
    args.n_row_pieces = product.groups ? product.n_groups : PS_CEIL_DIV(product.n_rows, piece_rows);
    args.n_column_pieces = PS_CEIL_DIV(product.matrix.row_tiles, TEAMS * TILES);
    const StageLayout<Tile, TILES> layout(args);
    args.stage_bytes = PS_ROUND_UP(layout.end, B_ALIGNMENT);
    const int other_bytes = B_ALIGNMENT + TEAMS * OUTPUT_SLOTS<Tile, TILES> * PART_BYTES<TILES>;
    const int ring_bytes = device->block_shared_bytes - (int)sizeof(Gates) - other_bytes;
    args.n_stages = PS_MIN(ring_bytes / args.stage_bytes, MAX_STAGES);
    if (!device->census && !make_maps<Tile, TILES>(args))
        return false;
    const int n_blocks =
        PS_MIN(args.n_row_pieces * args.n_column_pieces, device->n_multiprocessors);
    launch(device, prompt_product<Tile, TILES>, dim3(n_blocks), THREADS,
           args.n_stages * args.stage_bytes + other_bytes, args);
    return true;
}

struct PieceShape {
    int team_tiles, rows;
};

/* The shape with which the busiest block ends first. */
PieceShape choose_shape(const ps_gpu_device *device, const ps_gpu_product_args &product)
{
    /* For 1 and 2 tiles by 32, 64, 96 and 128 rows: MLX's 4 bits on an H200. */
    static const int STAGE_NS[2][4] = {{195, 235, 270, 315}, {310, 380, 470, 600}};
    if (product.groups)
        return {2, PS_ROUND_UP(product.group_rows, PART_ROWS)};
    PieceShape best = {};
    int64_t least_ns = INT64_MAX;
    for (int tiles = 1; tiles <= 2; tiles++) {
        for (int rows = PART_ROWS; rows <= PROMPT_GROUP_ROWS; rows += PART_ROWS) {
            const int64_t n_pieces = (int64_t)PS_CEIL_DIV(product.n_rows, rows) *
                                     PS_CEIL_DIV(product.matrix.row_tiles, TEAMS * tiles);
            const int64_t ns = PS_CEIL_DIV(n_pieces, device->n_multiprocessors) *
                               STAGE_NS[tiles - 1][rows / PART_ROWS - 1];
            if (ns < least_ns) {
                least_ns = ns;
                best = {tiles, rows};
            }
        }
    }
    return best;
}

/* Calls `use` with an empty tile of the matrix's layout, if there is a kernel for it. */
template <class Use>
bool with_prompt_tile_type(const ps_gpu_matrix &matrix, Use use)
{
    bool result = false;
    with_tuned_tile_type(matrix, [&](auto tile) {
        using Tile = decltype(tile);
        if constexpr (!std::is_same_v<Tile, AnyCodeTile> && !std::is_same_v<Tile, AnyAffineTile>)
            result = use(tile);
    });
    return result;
}

} // namespace

bool ps_gpu_has_prompt_product(const ps_gpu_device *device, const ps_gpu_matrix *matrix)
{
    /* The copy engine writes 16 bytes at a time, even at a row's end. */
    return device->warpgroup_products && matrix->n_outputs % 8 == 0 &&
           with_prompt_tile_type(*matrix, [](auto) { return true; });
}

bool launch_prompt_product(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    if (!suits_prompt_product(device, args))
        return false;
    const PieceShape shape = choose_shape(device, args);
    return with_prompt_tile_type(args.matrix, [&](auto tile) {
        using Tile = decltype(tile);
        return (shape.team_tiles == 1 ? launch_pieces<Tile, 1>
                                      : launch_pieces<Tile, 2>)(device, args, shape.rows);
    });
}

#else

bool ps_gpu_has_prompt_product(const ps_gpu_device *, const ps_gpu_matrix *)
{
    return false;
}

bool launch_prompt_product(ps_gpu_device *, const ps_gpu_product_args &)
{
    return false;
}

#endif
