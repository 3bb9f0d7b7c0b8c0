/* Hopper's product for a single generated row, with the bits of narrow.cuh's.
 *
 * A multiprocessor gets one block, which takes half of it. So the next product's block is there
 * early, and fills its shared memory with weights while it waits. A block has consecutive rows of
 * tiles. A strip is one slice of such a row, and the teams take turns at the strips. Each team
 * copies its own, a run of tiles at a time, into a ring of slots. */
#include "backends/gpu/kernels/product.cuh"

#ifdef __CUDACC__

#include <type_traits>

#include "backends/gpu/kernels/bulk.cuh"

namespace
{

constexpr int MOST_TEAMS = 16, MOST_SLOTS = 8, ALIGNMENT = 128;
constexpr int GATE_BYTES = MOST_TEAMS * MOST_SLOTS * sizeof(Gate);
/* On an H200 runs of 2 tiles are 9% slower, and longer ones no faster. */
constexpr int MOST_RUN_TILES = 4;
/* Of product.ahead. It gains 1.5% on an H200, and twice as much gains nothing. */
constexpr size_t AHEAD_BYTES = 4 << 20;
/* Latency bounds a product with fewer bytes of codes. Its blocks have no rings, where their share
 * fits: they copy it whole, and don't look ahead. */
constexpr size_t SMALL_MATRIX_BYTES = 8 << 20;

/* The tiles that a team has in registers. A run is a multiple of it, unless it ends a strip. */
template <class Tile>
constexpr int HELD_TILES = std::is_same_v<Tile, HalfTile> ? 1 : 2;

/* Shared memory holds the gates, the strips' sums, the input and the rings. */
struct RingArgs {
    ps_gpu_product_args product;
    int block_tiles, n_longer; /* rows of tiles; the first n_longer blocks have one more */
    int slice_shift, n_teams;
    int run_tiles, n_slots, slot_bytes;
    int input_offset, ring_offset;
    int whole_records; /* without rings, where the records follow the codes; else 0 */
    uint32_t ahead_stride, ahead_bytes; /* a team's part of product.ahead, and what it fetches */
};

#if HAS_WARPGROUP_PRODUCTS

DEVICE_FN char *block_memory()
{
    extern __shared__ __align__(ALIGNMENT) char aligned_bytes[];
    return aligned_bytes;
}

struct SyncNormThreads {
    DEVICE_FN void operator()() const
    {
        sync_some(1, NORM_THREADS);
    }
};

/* What is left of a strip, in column tiles. */
struct Strip {
    int index, column, end;
};

template <class Tile>
struct TeamRing {
    static constexpr int HELD = HELD_TILES<Tile>;
    const RingArgs &args;
    const ps_gpu_matrix &matrix;
    int team;
    unsigned lane;
    int first_tile, n_strips;
    Gate *gates;
    char *slots;
    Strip to_copy, to_read;
    RingTurn turn; /* the slot of the run that is being read */
    TileParts run; /* of the next tile to read */
    int next_run;  /* its first tile, or -1 if the strip has no more */
    Tile tiles[HELD];

    /* Making it fills the slots. */
    DEVICE_FN TeamRing(const RingArgs &of, int block_first_tile, int n_tiles)
        : args(of), matrix(of.product.matrix), team(same_in_team(team_index())), lane(team_lane()),
          first_tile(block_first_tile), n_strips(team < of.n_teams ? n_tiles << of.slice_shift : 0),
          gates(reinterpret_cast<Gate *>(block_memory()) + team * MOST_SLOTS),
          slots(block_memory() + of.ring_offset + team * of.n_slots * of.slot_bytes),
          to_copy(strip(team)), to_read(to_copy)
    {
        if (args.whole_records) {
            copy_whole(n_tiles);
            return;
        }
        if (is_elected())
#pragma unroll 1
            for (int i = 0; i < args.n_slots; i++)
                make_gate(gates + i, 1);
        publish_shared();
        sync_team();
#pragma unroll 1
        for (int i = 0; i < args.n_slots && to_copy.index < n_strips; i++)
            fill(i);
        if (to_copy.index >= n_strips)
            look_ahead();
    }

    /* One gate and two copies for the block: its start competes with the kernel before it. */
    DEVICE_FN void copy_whole(int n_tiles)
    {
        gates = reinterpret_cast<Gate *>(block_memory());
        slots = block_memory() + args.ring_offset;
        to_copy.index = n_strips;
        if (team == 0 && is_elected()) {
            const TileRow<Tile> row(matrix, first_tile);
            const int code_bytes = n_tiles * matrix.column_tiles * Tile::code_bytes(matrix);
            const int record_bytes = n_tiles * matrix.n_records * RECORD_BYTES;
            make_gate(gates, 1);
            publish_shared();
            arrive_expecting(gates, code_bytes + record_bytes);
            if (code_bytes)
                copy_bulk_once(slots, row.first_codes, code_bytes, gates);
            if (record_bytes)
                copy_bulk_once(slots + args.whole_records, row.first_records, record_bytes, gates);
        }
        __syncthreads();
    }

    /* As slice_start cuts it. */
    DEVICE_FN Strip strip(int index) const
    {
        const int slice = index & (matrix.n_slices - 1);
        return {index, matrix.column_tiles * slice >> args.slice_shift,
                matrix.column_tiles * (slice + 1) >> args.slice_shift};
    }

    /* A slot has a run's codes, and then its records. */
    DEVICE_FN char *codes_in(int of_slot) const
    {
        return slots + of_slot * args.slot_bytes;
    }

    DEVICE_FN char *records_in(int of_slot) const
    {
        return codes_in(of_slot) + args.run_tiles * Tile::code_bytes(matrix);
    }

    DEVICE_FN void fill(int free_slot)
    {
        const TileRow<Tile> row(matrix, first_tile + (to_copy.index >> args.slice_shift));
        const int first = to_copy.column, end = min(first + args.run_tiles, to_copy.end);
        const int code_bytes = (end - first) * Tile::code_bytes(matrix);
        const int record_bytes = (end - first) * Tile::record_bytes(matrix);
        const char *records = row.first_records + first * Tile::record_bytes(matrix);
        if (is_elected()) {
            Gate *gate = gates + free_slot;
            arrive_expecting(gate, code_bytes + record_bytes);
            copy_bulk_once(codes_in(free_slot), row.codes(first), code_bytes, gate);
            if (Tile::record_bytes(matrix))
                copy_bulk_once(records_in(free_slot), records, record_bytes, gate);
        }
        to_copy.column = end;
        if (end == to_copy.end)
            to_copy = strip(to_copy.index + args.n_teams);
    }

    /* Follows a team's last copy, so that memory stays busy until a later kernel's begin. */
    DEVICE_FN void look_ahead() const
    {
        const size_t start = (size_t)(blockIdx.x * args.n_teams + team) * args.ahead_stride;
        if (args.ahead_bytes && team < args.n_teams && is_elected())
            prefetch(args.product.ahead.start + start, args.ahead_bytes);
    }

    /* Waits for the run that starts where the strip is left. */
    DEVICE_FN void open_run()
    {
        run = {codes_in(turn.stage), records_in(turn.stage), nullptr};
        next_run = to_read.column + args.run_tiles;
        next_run = next_run < to_read.end ? next_run : -1;
        await_gate(gates + turn.stage, turn.parity);
    }

    DEVICE_FN void open_whole()
    {
        const int tile = (to_read.index >> args.slice_shift) * matrix.column_tiles + to_read.column;
        run = {slots + tile * Tile::code_bytes(matrix),
               slots + args.whole_records + tile * Tile::record_bytes(matrix), nullptr};
        next_run = -1;
        await_gate(gates, 0);
    }

    /* Its tiles must all have been read. */
    DEVICE_FN void close_run()
    {
        if (to_copy.index < n_strips) {
            sync_team();
            fill(turn.stage);
            if (to_copy.index >= n_strips)
                look_ahead();
        }
        turn.advance(args.n_slots);
    }

    /* Reads go on past a strip's end, into shared memory that holds something else. */
    DEVICE_FN void read_tile(int held)
    {
        tiles[held].template load<ReadPlain>(matrix, run, lane);
        run.codes += Tile::code_bytes(matrix);
        run.records += Tile::record_bytes(matrix);
    }

    /* It needs no input, so the first call can hide in the wait for that. */
    DEVICE_FN void begin_strip()
    {
        if (to_read.index >= n_strips)
            return;
        if (args.whole_records)
            open_whole();
        else
            open_run();
#pragma unroll
        for (int held = 0; held < HELD; held++)
            read_tile(held);
    }

    /* A tile is read while the one before it is multiplied. */
    DEVICE_FN void multiply_strip(const uint16_t *input, float (&sums)[1][4])
    {
        const uint4 *next_inputs =
            reinterpret_cast<const uint4 *>(input + to_read.column * TILE_COLUMNS) + lane % 4;
        uint4 inputs[HELD][1][2];
        const auto read_inputs = [&](int held) {
            inputs[held][0][0] = next_inputs[0];
            inputs[held][0][1] = next_inputs[4];
            next_inputs += 8;
        };
#pragma unroll
        for (int held = 0; held < HELD; held++)
            read_inputs(held);
#pragma unroll 1
        for (to_read.column += HELD; to_read.column <= to_read.end; to_read.column += HELD) {
            if (to_read.column == next_run) {
                close_run();
                open_run();
            }
#pragma unroll
            for (int held = 0; held < HELD; held++) {
                multiply_steps_of(tiles[held], matrix, inputs[held], sums);
                read_tile(held);
                read_inputs(held);
            }
        }
        if (HELD == 2 && to_read.column - 1 == to_read.end)
            multiply_steps_of(tiles[0], matrix, inputs[0], sums);
    }

    /* After begin_strip. Leaves the sums of the team's strips in `all_sums`, [strip, TILE_ROWS]. */
    DEVICE_FN void multiply(const uint16_t *input, float *all_sums)
    {
#pragma unroll 1
        while (to_read.index < n_strips) {
            float sums[1][4] = {};
            multiply_strip(input, sums);
            if (lane % 4 == 0) {
                all_sums[to_read.index * TILE_ROWS + lane / 4] = sums[0][0];
                all_sums[to_read.index * TILE_ROWS + lane / 4 + 8] = sums[0][2];
            }
            if (to_read.index + args.n_teams >= n_strips)
                break;
            close_run();
            to_read = strip(to_read.index + args.n_teams);
            begin_strip();
        }
    }
};

/* Waits for earlier kernels, and brings the row into `staged` as float16. `meanwhile` runs while
 * the row is on its way. Only the first NORM_THREADS are sure to have waited by then. */
template <class Meanwhile>
DEVICE_FN void stage_input(const ps_gpu_product_args &product, int team, uint16_t *staged,
                           Meanwhile meanwhile)
{
    const ps_gpu_norm &of = product.norm;
    if (of.kind == PS_NORM_NONE) {
        const uint16_t *input = static_cast<const uint16_t *>(product.input.data);
        await_earlier_kernels();
#pragma unroll 1
        for (int i = threadIdx.x * 8; i < product.input.pitch; i += blockDim.x * 8)
            copy_async(staged + i, input + i);
        end_copy_batch();
        meanwhile();
        await_copies<0>();
    } else if (team >= NORM_THREADS / TEAM) {
        meanwhile();
    } else if (of.kind == PS_NORM_RMS && of.n_groups <= 1 && !of.bias &&
               product.input.pitch <= NORM_THREADS * 8) { /* small models feel each instruction */
        const RowNorm<2, SyncNormThreads> norm(product);
        const float *row = norm.input_of(0);
        __builtin_assume(row != nullptr);
        await_earlier_kernels();
        float4 x[2] = {norm.load_quad(row, 0), norm.load_quad(row, 1)};
        meanwhile();
        norm.scale_whole(x);
        norm.weigh(x, nullptr);
        norm.store(x, staged, true);
    } else {
        const RowNorm<FUSED_NORM_QUADS, SyncNormThreads> norm(product);
        await_earlier_kernels();
        norm.apply(0, staged, true);
        meanwhile(); /* it finds no registers earlier */
    }
    __syncthreads();
}

#endif

template <class Tile>
KERNEL(MOST_TEAMS *TEAM, 2)
void ring_product(const __grid_constant__ RingArgs args)
{
#if HAS_WARPGROUP_PRODUCTS
    const ps_gpu_product_args &product = args.product;
    allow_next_kernel();
    const int first_tile = blockIdx.x * args.block_tiles + min((int)blockIdx.x, args.n_longer);
    const int n_tiles = args.block_tiles + ((int)blockIdx.x < args.n_longer);
    TeamRing<Tile> ring(args, first_tile, n_tiles);

    const int tile_outputs = TILE_ROWS >> product.matrix.gated;
    const OutputColumn column(product, first_tile * tile_outputs + threadIdx.x, true);
    const bool finishes = column.exists && (int)threadIdx.x < n_tiles * tile_outputs;
    float *sums = reinterpret_cast<float *>(block_memory() + GATE_BYTES);
    uint16_t *input = reinterpret_cast<uint16_t *>(block_memory() + args.input_offset);
    float residual = 0;
    stage_input(product, ring.team, input, [&] {
        residual = finishes ? column.residual(0) : 0;
        ring.begin_strip();
    });
    ring.multiply(input, sums);
    __syncthreads();
    const unsigned row = column.matrix_row - first_tile * TILE_ROWS;
    const unsigned first_strip = row / TILE_ROWS << args.slice_shift;
    if (finishes)
        column.store(0, residual, sums + first_strip * TILE_ROWS + row % TILE_ROWS, TILE_ROWS,
                     product.matrix.n_slices);
#endif
}

/* False if a team would have fewer than two slots. */
template <class Tile>
bool lay_out_rings(RingArgs &args, int block_bytes)
{
    constexpr int HELD = HELD_TILES<Tile>;
    const ps_gpu_matrix &matrix = args.product.matrix;
    const int most_tiles = args.block_tiles + (args.n_longer > 0);
    const int n_strips = most_tiles * matrix.n_slices;
    args.slice_shift = __builtin_ctz(matrix.n_slices);
    args.n_teams = PS_CEIL_DIV(n_strips, PS_CEIL_DIV(n_strips, MOST_TEAMS));
    args.input_offset = PS_ROUND_UP(GATE_BYTES + n_strips * TILE_ROWS * sizeof(float), ALIGNMENT);
    args.ring_offset = args.input_offset + args.product.input.pitch * sizeof(uint16_t);

    const int overrun = (2 * HELD - 1) * Tile::code_bytes(matrix); /* of read_tile */
    const int team_bytes = (block_bytes - args.ring_offset - overrun) / args.n_teams;
    const int tile_bytes = Tile::code_bytes(matrix) + Tile::record_bytes(matrix);
    const int n_tiles = most_tiles * matrix.column_tiles;
    if (ps_gpu_code_bytes(&matrix) < SMALL_MATRIX_BYTES &&
        n_tiles * tile_bytes <= team_bytes * args.n_teams) {
        args.whole_records = n_tiles * Tile::code_bytes(matrix);
        return true;
    }
    for (args.run_tiles = MOST_RUN_TILES; args.run_tiles > 0; args.run_tiles -= HELD) {
        args.slot_bytes = PS_ROUND_UP(args.run_tiles * tile_bytes, ALIGNMENT);
        args.n_slots = PS_MIN(team_bytes / args.slot_bytes, MOST_SLOTS);
        if (args.n_slots >= 2)
            return true;
    }
    return false;
}

template <class Tile>
bool launch_ring(ps_gpu_device *device, const ps_gpu_product_args &product)
{
    const ps_gpu_matrix &matrix = product.matrix;
    if (Tile::record_bytes(matrix) && 1 << matrix.record_shift != TILE_COLUMNS)
        return false;
    /* A thread of the norm for each output. Blocks without tiles only keep their places. */
    const int most_tiles = NORM_THREADS / (TILE_ROWS >> matrix.gated);
    const int n_waves = PS_CEIL_DIV(matrix.row_tiles, device->n_multiprocessors * most_tiles);
    const int n_blocks = n_waves * device->n_multiprocessors;
    RingArgs args = {product, matrix.row_tiles / n_blocks, matrix.row_tiles % n_blocks};
    /* With its static and reserved bytes, a block takes a little less than half. */
    const int block_bytes = device->multiprocessor_shared_bytes / 2 - 3072;
    if (!lay_out_rings<Tile>(args, block_bytes))
        return false;
    const size_t n_parts = (size_t)n_blocks * args.n_teams;
    args.ahead_stride = product.ahead.n_bytes / n_parts / 16 * 16;
    args.ahead_bytes = PS_MIN(product.ahead.n_bytes, AHEAD_BYTES) / n_parts / 16 * 16;

    /* Two blocks would share a multiprocessor that has room first, and later products inherit that:
     * an H200 then takes 40% longer. Beside a product's block there is room for just one. After any
     * other kernel, a block takes a little more than half. */
    const int padding = n_waves == 1 && !product.follows_product ? 2048 : 0;
    (void)cudaFuncSetAttribute(ring_product<Tile>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared);
    launch(device, ring_product<Tile>, dim3(n_blocks), PS_MAX(args.n_teams * TEAM, NORM_THREADS),
           block_bytes + padding, args);
    return true;
}

} // namespace

bool launch_ring_product(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    if (!device->warpgroup_products || args.n_rows != 1 || args.groups)
        return false;
    /* On an H200 GGUF's nested types are 6 to 12% slower here, and 8 bits gain little. */
    if (args.matrix.bits == 16)
        return launch_ring<HalfTile>(device, args);
    if (Affine4Tile::suits(args.matrix))
        return launch_ring<Affine4Tile>(device, args);
    return Q4Tile::suits(args.matrix) && launch_ring<Q4Tile>(device, args);
}

#else

bool launch_ring_product(ps_gpu_device *, const ps_gpu_product_args &)
{
    return false;
}

#endif
