/* Reads rows of a table from its tiles, so that a tied head is held once. */
#include "backends/gpu/kernels/tile_types.cuh"

namespace
{

constexpr int THREADS = 256;

/* A block for each row, and a thread for each lane's share of that row in a tile. */
template <class Tile>
KERNEL(THREADS, 1)
void embed(ps_gpu_embed_args args)
{
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.x];
    await_earlier_kernels();
    int index = max(args.add_position ? row.position : row.token, 0);
    if (!args.add_position && row.position >= 0) {
        int32_t &in_history =
            args.histories[(size_t)row.slot * args.history_pitch + row.position + args.row_lag];
        if (row.token == PS_TOKEN_DRAWN)
            index = in_history;
        else if (threadIdx.x == 0)
            in_history = index;
    }
    index -= args.first_token;
    const bool is_held = index >= 0 && index < args.table.n_outputs;
    index = is_held ? index : 0;
    const TileRow<Tile> tiles(args.table, index / TILE_ROWS);
    const float factor = args.table.factors[index] * (is_held ? args.gain : 0);
    const bool is_lower = index % TILE_ROWS >= 8;
    float *output = static_cast<float *>(args.output.data) + (size_t)blockIdx.x * args.output.pitch;
    const auto addend = [&](int column) {
        if (args.add_position)
            return output[column];
        const int width = args.table.n_inputs;
        return args.segments && column < width
                   ? args.segments[row.segment * width + column] * args.gain
                   : 0;
    };

    for (int share = threadIdx.x; share < args.table.column_tiles * 4; share += THREADS) {
        const int column_tile = share / 4, quarter = share % 4;
        Tile tile;
        tiles.load(tile, column_tile, index % 8 * 4 + quarter);
#pragma unroll
        for (int i = 0; i < TILE_STEPS * 2; i++) {
            uint32_t a[4];
            tile.decode(args.table, i / 2, a);
            const uint32_t pair = is_lower ? a[i % 2 * 2 + 1] : a[i % 2 * 2];
            const int column = column_tile * TILE_COLUMNS + i * 8 + quarter * 2;
            output[column] = addend(column) + from_half(pair) * factor;
            output[column + 1] = addend(column + 1) + from_half(pair >> 16) * factor;
        }
    }
}

} // namespace

void ps_gpu_embed(ps_gpu_device *device, const ps_gpu_embed_args *args, int32_t n_rows)
{
    with_tile_type(args->table, [&](auto tile) {
        launch(device, embed<decltype(tile)>, dim3(n_rows), THREADS, 0, *args);
    });
}
