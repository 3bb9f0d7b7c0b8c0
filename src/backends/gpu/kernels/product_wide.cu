/* The product for prompts and large batches. A block takes 128 matrix rows by up to 128 input
 * rows through a ring of stages in shared memory, and dequantises in registers. Prompt rows are
 * summed whole. A few generated rows get a block for each slice, and a second kernel adds the
 * slices. With enough of them to fill the device anyway, a block adds its slices up in turn. In a
 * product over groups, a block's rows are one group. */
#include <type_traits>

#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM;
constexpr int TEAM_TILES = 2, BLOCK_TILES = TEAMS * TEAM_TILES;
constexpr int MIN_STAGES = 2, MAX_STAGES = 5;
/* Blocks that share a multiprocessor fill the pauses in each other's products. */
constexpr int BLOCKS_AT_ONCE = 2;
/* A block that adds up slices needs registers for two sets of sums. */
constexpr int MOST_ADDING_ROWS = 64;

/* With more rows gfx1151 would spill, and gfx942 lack shared memory for a second block. */
template <class Tile>
constexpr int MOST_AMD_ROWS = std::is_same_v<Tile, AnyCodeTile> ? 32 : 64;

/* Sums leave through shared memory, 32 rows at a time, so that stores are contiguous. The pitch
 * spreads a team's writes over the banks. */
constexpr int DRAIN_ROWS = 32, DRAIN_PITCH = TEAM_TILES * TILE_ROWS + 4;
constexpr int DRAIN_BYTES = TEAMS * DRAIN_ROWS * DRAIN_PITCH * sizeof(float);

struct WideArgs {
    ps_gpu_product_args product;
    int n_stages;
};

/* The 16-byte pieces of an input row are exchanged, so that 8 rows never share a bank. */
DEVICE_FN int input_offset(int row, int piece)
{
    return row * B_ROW_BYTES + (piece ^ row % 8) * 16;
}

template <class Tile>
__host__ DEVICE_FN int tile_bytes(const ps_gpu_matrix &matrix)
{
    return Tile::code_bytes(matrix) + Tile::record_bytes(matrix) + Tile::nest_bytes(matrix);
}

/* The stages: each has 64 inputs of the block's rows, and the block's tiles for those inputs. */
template <class Tile, int OCTETS>
struct Ring {
    static constexpr int INPUT_BYTES = OCTETS * 8 * B_ROW_BYTES;
    const ps_gpu_matrix &matrix;
    TileRow<Tile> sources[TEAM_TILES];
    const uint16_t *own_input; /* this thread's piece of its first row */
    int pitch;
    char *inputs, *team_tiles;

    DEVICE_FN Ring(const WideArgs &args, char *shared, const BlockWork &work, int first_tile)
        : matrix(args.product.matrix), sources{{matrix, min(first_tile, matrix.row_tiles - 1),
                                                offset_of(args.product, work.expert)},
                                               {matrix, min(first_tile + 1, matrix.row_tiles - 1),
                                                offset_of(args.product, work.expert)}},
          own_input(static_cast<const uint16_t *>(args.product.input.data) +
                    (size_t)(work.first_row + threadIdx.x / 8) * args.product.input.pitch +
                    threadIdx.x % 8 * 8),
          pitch(args.product.input.pitch), inputs(shared),
          team_tiles(shared + args.n_stages * INPUT_BYTES +
                     team_index() * TEAM_TILES * tile_bytes<Tile>(matrix))
    {
    }

    DEVICE_FN char *input_stage(int stage) const
    {
        return inputs + stage * INPUT_BYTES;
    }

    DEVICE_FN char *tile_stage(int stage, int tile) const
    {
        return team_tiles + (stage * BLOCK_TILES + tile) * tile_bytes<Tile>(matrix);
    }

    DEVICE_FN void fill(int stage, int column_tile) const
    {
        constexpr int ROWS_AT_ONCE = THREADS / 8;
        char *to = input_stage(stage) + input_offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
        for (int row = 0; row < OCTETS * 8; row += ROWS_AT_ONCE)
            copy_async(to + row * B_ROW_BYTES,
                       own_input + (row * pitch + column_tile * TILE_COLUMNS));
        const int code_bytes = Tile::code_bytes(matrix), own = team_lane() * 16;
#pragma unroll
        for (int tile = 0; tile < TEAM_TILES; tile++) {
            to = tile_stage(stage, tile) + own;
#pragma unroll
            for (int offset = 0; offset < 2048; offset += TEAM * 16)
                if (offset + own < code_bytes)
                    copy_async(to + offset, sources[tile].codes(column_tile) + own + offset);
            const int in_nest = own - Tile::record_bytes(matrix);
            if (in_nest < Tile::nest_bytes(matrix))
                copy_async(to + code_bytes, in_nest < 0
                                                ? sources[tile].records(column_tile) + own
                                                : sources[tile].nest(column_tile) + in_nest);
        }
    }

    DEVICE_FN Tile read_tile(int stage, int tile) const
    {
        const char *codes = tile_stage(stage, tile), *records = codes + Tile::code_bytes(matrix);
        Tile share;
        share.template load<ReadPlain>(
            matrix, {codes, records, records + Tile::record_bytes(matrix)}, team_lane());
        return share;
    }
};

/* Waits for the oldest of the n_stages - 1 batches of copies that are under way. */
DEVICE_FN void await_oldest_stage(int n_stages)
{
    static_assert(MIN_STAGES == 2 && MAX_STAGES == 5, "a case for each count");
    if (n_stages == 5)
        await_copies<3>();
    else if (n_stages == 4)
        await_copies<2>();
    else if (n_stages == 3)
        await_copies<1>();
    else
        await_copies<0>();
}

/* Two ways to multiply a stage. Each starts with the barrier after which the stage is whole and
 * the one before it is free, and calls `refill` where that costs it least. */
struct ByTeams {
    template <class Tile, int OCTETS, class Refill>
    static DEVICE_FN void multiply(const Ring<Tile, OCTETS> &ring, int stage,
                                   float (&sums)[TEAM_TILES][OCTETS][4], Refill refill)
    {
        __syncthreads();
        refill();
        const Tile tiles[TEAM_TILES] = {ring.read_tile(stage, 0), ring.read_tile(stage, 1)};
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            uint32_t a[TEAM_TILES][4];
#pragma unroll
            for (int tile = 0; tile < TEAM_TILES; tile++)
                tiles[tile].decode(ring.matrix, step, a[tile]);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet += 2) {
                uint32_t b[4];
                load_matrices(b, [&](int which, int row) {
                    return ring.input_stage(stage) + (octet + which / 2) * 8 * B_ROW_BYTES +
                           input_offset(row, step * 2 + which % 2);
                });
#pragma unroll
                for (int tile = 0; tile < TEAM_TILES; tile++)
                    multiply_octets(sums[tile][octet], sums[tile][octet + 1], a[tile], b);
            }
        }
    }
};

#ifdef __CUDACC__
struct ByWarpgroup {
    template <class Tile, int OCTETS, class Refill>
    static DEVICE_FN void multiply(const Ring<Tile, OCTETS> &ring, int stage,
                                   float (&sums)[TEAM_TILES][OCTETS][4], Refill refill)
    {
#if HAS_WARPGROUP_PRODUCTS
        publish_shared();
        __syncthreads();
        const Tile tiles[TEAM_TILES] = {ring.read_tile(stage, 0), ring.read_tile(stage, 1)};
        uint32_t a[TEAM_TILES][TILE_STEPS][4];
#pragma unroll
        for (int tile = 0; tile < TEAM_TILES; tile++) {
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                tiles[tile].decode(ring.matrix, step, a[tile][step]);
            hold_registers(a[tile]);
            begin_products();
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                start_product(sums[tile], a[tile][step],
                              describe_rows(ring.input_stage(stage), step));
        }
        end_products();
        refill();
        await_products(sums);
#endif
    }
};
#endif

DEVICE_FN float *slice_sums(const ps_gpu_product_args &product, int slice, int row)
{
    return product.partials +
           ((size_t)slice * product.n_rows + row) * product.matrix.row_tiles * TILE_ROWS;
}

/* Takes up to DRAIN_ROWS rows of a team's sums from shared memory to their place. */
DEVICE_FN void drain(const ps_gpu_product_args &product, const OutputColumn &column,
                     const float *sums, int first_row, int end_row, int first_tile)
{
    const int lane = team_lane(), n_rows = min(DRAIN_ROWS, end_row - first_row);
    if (gridDim.z > 1) {
        if (first_tile + lane / TILE_ROWS < product.matrix.row_tiles)
            for (int row = 0; row < n_rows; row++)
                slice_sums(product, blockIdx.z, first_row + row)[first_tile * TILE_ROWS + lane] =
                    sums[row * DRAIN_PITCH + lane];
        return;
    }
    if (!column.exists)
        return;
    /* A gated product has half as many outputs, so the team takes two rows at a time. */
    constexpr int BATCH = 8;
    const int stride = product.matrix.gated ? 2 : 1;
    sums += column.matrix_row - first_tile * TILE_ROWS;
#pragma unroll 1
    for (int first = product.matrix.gated ? lane / 16 : 0; first < n_rows;
         first += BATCH * stride) {
        float residuals[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            residuals[i] = column.residual(first_row + min(first + i * stride, n_rows - 1));
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = first + i * stride;
            if (row < n_rows)
                column.store(first_row + row, residuals[i], sums + row * DRAIN_PITCH, 0, 1);
        }
    }
}

template <int OCTETS>
DEVICE_FN void finish(const ps_gpu_product_args &product,
                      const float (&sums)[TEAM_TILES][OCTETS][4], float *shared,
                      const BlockWork &work, int first_tile)
{
    const int lane = team_lane();
    const int output = product.matrix.gated ? first_tile * 8 + lane % 16 : first_tile * 16 + lane;
    const OutputColumn column(product, output, false, work.expert);
    float *own = shared + lane % 4 * 2 * DRAIN_PITCH + lane / 4;
#pragma unroll 1
    for (int part = 0; part < OCTETS * 8 / DRAIN_ROWS; part++) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            if (octet * 8 / DRAIN_ROWS != part)
                continue;
#pragma unroll
            for (int i = 0; i < TEAM_TILES * 4; i++)
                own[(octet * 8 % DRAIN_ROWS + i % 2) * DRAIN_PITCH + i / 2 * 8] =
                    sums[i / 4][octet][i % 4];
        }
        sync_team();
        drain(product, column, shared, work.first_row + part * DRAIN_ROWS, work.end_row,
              first_tile);
        sync_team();
    }
}

/* The grid is input rows by matrix rows by slices, or else all the groups' blocks in a line. */
template <class Tile, int OCTETS, class Method, bool ADDS_SLICES>
KERNEL(THREADS, BLOCKS_AT_ONCE)
void wide_product(WideArgs args)
{
    const ps_gpu_matrix &matrix = args.product.matrix;
    BlockWork work = {(int)blockIdx.y, 0, (int)blockIdx.x * OCTETS * 8, args.product.n_rows};
    allow_next_kernel();
    if (args.product.groups) {
        await_earlier_kernels();
        work = BlockWork::of_group(args.product, BLOCK_TILES);
        if (work.first_row == work.end_row)
            return;
    }
    const int first_tile = work.index * BLOCK_TILES + team_index() * TEAM_TILES;
    const int begin = slice_start(matrix, blockIdx.z, gridDim.z);
    const int end = slice_start(matrix, blockIdx.z + 1, gridDim.z);
    char *shared = dynamic_shared() + (-shared_address(dynamic_shared()) & (B_ALIGNMENT - 1));
    const Ring<Tile, OCTETS> ring(args, shared, work, first_tile);

    if (blockIdx.x == 0 && team_lane() == 0)
        for (const TileRow<Tile> &source : ring.sources)
            source.prefetch_tiles(begin, min(end, begin + 2 * args.n_stages));
    await_earlier_kernels();

    int next_column = begin, free_stage = 0;
    const auto refill = [&] {
        if (next_column < end)
            ring.fill(free_stage, next_column);
        end_copy_batch();
        next_column++;
        free_stage = free_stage + 1 == args.n_stages ? 0 : free_stage + 1;
    };
#pragma unroll 1
    for (int stage = 1; stage < args.n_stages; stage++)
        refill();

    float sums[TEAM_TILES][OCTETS][4] = {};
    int column = begin, stage = 0;
    const auto add_columns = [&](int until, float(&to)[TEAM_TILES][OCTETS][4]) {
#pragma unroll 1
        for (; column < until; column++) {
            await_oldest_stage(args.n_stages);
            Method::multiply(ring, stage, to, refill);
            stage = stage + 1 == args.n_stages ? 0 : stage + 1;
        }
    };
    if constexpr (ADDS_SLICES) {
#pragma unroll 1
        for (int slice = 1; slice <= matrix.n_slices; slice++) {
            float of_slice[TEAM_TILES][OCTETS][4] = {};
            add_columns(slice_start(matrix, slice, matrix.n_slices), of_slice);
#pragma unroll
            for (int i = 0; i < TEAM_TILES * OCTETS * 4; i++)
                sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] +=
                    of_slice[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
        }
    } else {
        add_columns(end, sums);
    }
#pragma unroll
    for (int i = 0; i < TEAM_TILES * OCTETS; i += 2)
        settle_octets(sums[i / OCTETS][i % OCTETS], sums[i / OCTETS][i % OCTETS + 1]);
    __syncthreads();
    finish(args.product, sums,
           reinterpret_cast<float *>(shared) + team_index() * DRAIN_ROWS * DRAIN_PITCH, work,
           first_tile);
}

constexpr int ADD_THREADS = 256;

KERNEL(ADD_THREADS, 1) void add_slices(ps_gpu_product_args product)
{
    allow_next_kernel();
    const OutputColumn column(product, blockIdx.x * ADD_THREADS + threadIdx.x, false);
    await_earlier_kernels();
    const size_t slice_stride = slice_sums(product, 1, 0) - product.partials;
    const int row = blockIdx.y;
    if (column.exists)
        column.store(row, column.residual(row), slice_sums(product, 0, row) + column.matrix_row,
                     slice_stride, product.matrix.n_slices);
}

template <class Tile, int WANTED_OCTETS, bool ADDS_SLICES = false>
void launch_blocks(ps_gpu_device *device, const ps_gpu_product_args &product, int n_slices)
{
#ifdef __HIP__ /* more are never chosen, so they aren't compiled */
    constexpr int OCTETS = PS_MIN(WANTED_OCTETS, MOST_AMD_ROWS<Tile> / 8);
#else
    constexpr int OCTETS = WANTED_OCTETS;
#endif
    const int reserved_bytes = 1024 + B_ALIGNMENT; /* the first is the driver's */
    const int stage_bytes =
        Ring<Tile, OCTETS>::INPUT_BYTES + BLOCK_TILES * tile_bytes<Tile>(product.matrix);
    const int n_fit =
        (device->multiprocessor_shared_bytes / BLOCKS_AT_ONCE - reserved_bytes) / stage_bytes;
    const WideArgs args = {product, PS_MAX(MIN_STAGES, PS_MIN(n_fit, MAX_STAGES))};

    auto kernel = wide_product<Tile, OCTETS, ByTeams, ADDS_SLICES>;
#ifdef __CUDACC__
    if (device->warpgroup_products)
        kernel = wide_product<Tile, OCTETS, ByWarpgroup, ADDS_SLICES>;
#endif
    const int n_columns = PS_CEIL_DIV(product.matrix.row_tiles, BLOCK_TILES);
    const dim3 grid = product.groups
                          ? dim3(product.n_groups * n_columns)
                          : dim3(PS_CEIL_DIV(product.n_rows, OCTETS * 8), n_columns, n_slices);
    launch(device, kernel, grid, THREADS,
           PS_MAX(args.n_stages * stage_bytes, DRAIN_BYTES) + B_ALIGNMENT, args);
}

/* The most rows of a block that `suits` accepts, and whose two stages fit. */
template <class Suits>
int choose_block_rows(const ps_gpu_device *device, const ps_gpu_matrix &matrix, Suits suits)
{
    int weight_bytes = 0, block_rows = 128;
    with_tuned_tile_type(matrix, [&](auto tile) {
        weight_bytes = BLOCK_TILES * tile_bytes<decltype(tile)>(matrix);
        if (is_amd())
            block_rows = MOST_AMD_ROWS<decltype(tile)>;
    });
    const auto fits = [&] {
        return MIN_STAGES * (block_rows * B_ROW_BYTES + weight_bytes) + B_ALIGNMENT <=
               device->block_shared_bytes;
    };
    while (block_rows > 32 && !(suits(block_rows) && fits()))
        block_rows /= 2;
    return block_rows;
}

} // namespace

int wide_group_rows(const ps_gpu_device *device, const ps_gpu_product_args &args, int mean_rows)
{
    const bool has_slices = args.kind == PS_ROWS_GENERATED && args.matrix.n_slices > 1;
    return choose_block_rows(device, args.matrix, [&](int rows) {
        return mean_rows > rows * 3 / 8 && (!has_slices || rows <= MOST_ADDING_ROWS);
    });
}

void launch_wide_product(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    static_assert(PS_GPU_SPARE_ROWS == 16 * 8 - 1, "a block reads all of its rows");
    const int n_columns = PS_CEIL_DIV(args.matrix.row_tiles, BLOCK_TILES);
    const bool has_slices = args.kind == PS_ROWS_GENERATED && args.matrix.n_slices > 1;
    const bool adds_slices =
        has_slices && (args.groups || args.n_rows / MOST_ADDING_ROWS * n_columns >=
                                          BLOCKS_AT_ONCE * device->n_multiprocessors);
    const int n_slices = has_slices && !adds_slices ? args.matrix.n_slices : 1;
    const auto suits = [&](int rows) {
        return args.n_rows > rows / 2 && (!adds_slices || rows <= MOST_ADDING_ROWS) &&
               PS_CEIL_DIV(args.n_rows, rows) * n_columns * n_slices >= device->n_multiprocessors;
    };
    const int block_rows =
        args.groups ? args.group_rows : choose_block_rows(device, args.matrix, suits);
    with_tuned_tile_type(args.matrix, [&](auto tile) {
        using Tile = decltype(tile);
        if (block_rows == 128)
            launch_blocks<Tile, 16>(device, args, n_slices);
        else if (block_rows == 64)
            (adds_slices ? launch_blocks<Tile, 8, true> : launch_blocks<Tile, 8>)(device, args,
                                                                                  n_slices);
        else
            (adds_slices ? launch_blocks<Tile, 4, true> : launch_blocks<Tile, 4>)(device, args,
                                                                                  n_slices);
    });
    if (n_slices > 1) {
        const dim3 grid(PS_CEIL_DIV(args.matrix.n_outputs, ADD_THREADS), args.n_rows);
        launch(device, add_slices, grid, ADD_THREADS, 0, args);
    }
}
