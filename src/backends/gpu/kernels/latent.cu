/* Latent attention around its softmax: the cache's write, and each head's two products. */
#include "backends/gpu/kernels/latent.cuh"
#include "backends/gpu/kernels/narrow.cuh"

namespace
{

constexpr int THREADS = 256, TEAMS = THREADS / TEAM;

struct LatentArgs {
    ps_gpu_latent_args latent;
    int entry_size;
};

DEVICE_FN uint16_t *absorbed_query(const LatentArgs &args, int row, int head)
{
    return args.latent.queries + ((size_t)row * args.latent.op.n_heads + head) * args.entry_size;
}

DEVICE_FN void write_entry(const LatentArgs &all, const ps_gpu_row &row, const Turn (&turns)[2])
{
    const ps_gpu_latent_args &args = all.latent;
    const int size = args.op.latent_size;
    const float *input = floats_of_row(args.latents, blockIdx.x);
    uint16_t *entry =
        args.cache + (page_at(args, row.slot, row.position / PAGE) * PAGE + row.position % PAGE) *
                         all.entry_size;
    float squares = 0;
    for (int i = threadIdx.x; i < size; i += THREADS)
        squares = fmaf(input[i], input[i], squares);
    const float gain =
        rsqrtf(reduce_block<THREADS>(squares, Sum()) / size + args.latent_norm.epsilon);
    for (int i = threadIdx.x; i < all.entry_size - ROPE_SIZE; i += THREADS)
        entry[i] = i < size ? to_finite_half(input[i] * gain * args.latent_norm.weight[i]) : 0;
    if (team_index() > 0)
        return;
#pragma unroll
    for (const Turn &turn : turns)
        entry[all.entry_size - ROPE_SIZE + turn.element] =
            to_finite_half(turn.of(args.op.rope_size, [&](int i) { return input[size + i]; }));
}

DEVICE_FN void split_query(const LatentArgs &all, int head, const Turn (&turns)[2])
{
    const ps_gpu_latent_args &args = all.latent;
    const int size = args.op.key_size;
    const float *input = floats_of_row(args.input, blockIdx.x) + head * (size + args.op.rope_size);
    uint16_t *first_part = head_input(args, args.keys, blockIdx.x, head);
    uint16_t *query = absorbed_query(all, blockIdx.x, head);
#pragma unroll 4
    for (int i = team_lane(); i < args.keys.column_tiles * TILE_COLUMNS; i += TEAM)
        first_part[fragment_slot(i)] = i < size ? to_half(input[i]) : 0;
    for (int i = args.op.latent_size + team_lane(); i < all.entry_size - ROPE_SIZE; i += TEAM)
        query[i] = 0;
#pragma unroll
    for (const Turn &turn : turns)
        query[all.entry_size - ROPE_SIZE + turn.element] =
            to_half(turn.of(args.op.rope_size, [&](int i) { return input[size + i]; }));
}

/* The grid is rows by parts. The first part is the cache's, and each other has a team a head. */
KERNEL(THREADS, 2) void turn_latents(LatentArgs all)
{
    allow_next_kernel();
    const ps_gpu_latent_args &args = all.latent;
    const ps_gpu_row row = args.rows[blockIdx.x];
    const Turn turns[2] = {Turn(args.rope, row.position, team_lane()),
                           Turn(args.rope, row.position, TEAM + team_lane())};
    const int head = ((int)blockIdx.y - 1) * TEAMS + team_index();
    await_earlier_kernels();
    if (row.position < 0)
        return;
    if (blockIdx.y == 0)
        write_entry(all, row, turns);
    else if (head < args.op.n_heads)
        split_query(all, head, turns);
}

struct HeadProductArgs {
    ps_gpu_matrix matrix;
    size_t head_stride;
    int n_rows, n_heads;
    const uint16_t *input;
    uint16_t *output;
    int output_pitch, head_pitch;
    bool output_for_narrow;
};

constexpr int PRODUCT_TEAMS = 4, PRODUCT_OCTETS = 2, PRODUCT_ROWS = PRODUCT_OCTETS * 8;

/* The grid is runs of rows by tiles of outputs by heads, and a team takes one tile. */
template <class Tile>
KERNEL(PRODUCT_TEAMS *TEAM, 3)
void multiply_heads(HeadProductArgs args)
{
    allow_next_kernel();
    const ps_gpu_matrix &matrix = args.matrix;
    const int first_row = blockIdx.x * PRODUCT_ROWS, head = blockIdx.z;
    const int tile = blockIdx.y * PRODUCT_TEAMS + team_index();
    if (!any_in_wave(tile < matrix.row_tiles))
        return;
    const int read_tile = repeat_last(tile, matrix.row_tiles - 1);
    const size_t offset = head * args.head_stride;
    SliceStream<Tile, PRODUCT_OCTETS> stream(matrix, read_tile, 0, offset);
    const int first_output = tile * TILE_ROWS + team_lane() / 4;
    const int first_factor = read_tile * TILE_ROWS + team_lane() / 4;
    const float factors[2] = {factors_at(matrix, offset)[first_factor],
                              factors_at(matrix, offset)[first_factor + 8]};
    await_earlier_kernels();

    const int n_rows = min(PRODUCT_ROWS, args.n_rows - first_row);
    const int width = matrix.column_tiles * TILE_COLUMNS;
    float sums[PRODUCT_OCTETS][4] = {};
    stream.multiply(args.input + ((size_t)first_row * args.n_heads + head) * width,
                    args.n_heads * width, n_rows, sums);
#pragma unroll
    for (int i = 0; i < PRODUCT_OCTETS * 4; i++) {
        const int row = i / 4 * 8 + team_lane() % 4 * 2 + i % 2;
        const int output = first_output + i % 4 / 2 * 8, column = head * args.head_pitch + output;
        if (row < n_rows && output < matrix.n_outputs)
            args.output[(size_t)(first_row + row) * args.output_pitch +
                        (args.output_for_narrow ? fragment_slot(column) : column)] =
                to_half(sums[i / 4][i % 4] * factors[i % 4 / 2]);
    }
}

void launch_head_products(ps_gpu_device *device, HeadProductArgs args)
{
    args.matrix.n_slices = 1;
    const dim3 grid(PS_CEIL_DIV(args.n_rows, PRODUCT_ROWS),
                    PS_CEIL_DIV(args.matrix.row_tiles, PRODUCT_TEAMS), args.n_heads);
    with_tile_type<Affine4Tile>(args.matrix, [&](auto tile) {
        launch(device, multiply_heads<decltype(tile)>, grid, PRODUCT_TEAMS * TEAM, 0, args);
    });
}

} // namespace

void ps_gpu_attend_latents(ps_gpu_device *device, const ps_gpu_latent_args *args, unsigned stages)
{
    const int n_rows = args->n_rows, n_heads = args->op.n_heads;
    const int entry_size = ps_gpu_latent_entry_size(args->op.latent_size);
    const bool attends = stages & PS_STAGE_ATTEND;
    ps_gpu_begin_stage(device, PS_STAGE_TURN);
    launch(device, turn_latents, dim3(n_rows, 1 + (attends ? PS_CEIL_DIV(n_heads, TEAMS) : 0)),
           THREADS, 0, LatentArgs{*args, entry_size});
    if (!attends)
        return;
    ps_gpu_begin_stage(device, PS_STAGE_ABSORB);
    launch_head_products(device, {args->keys, args->key_stride, n_rows, n_heads, args->head_inputs,
                                  args->queries, n_heads * entry_size, entry_size, false});
    ps_gpu_begin_stage(device, PS_STAGE_ATTEND);
    launch_latent_attention(device, *args);
    ps_gpu_begin_stage(device, PS_STAGE_EXPAND);
    launch_head_products(device,
                         {args->values, args->value_stride, n_rows, n_heads, args->head_inputs,
                          static_cast<uint16_t *>(args->output.data), args->output.pitch,
                          args->op.value_size, ps_gpu_is_narrow(args->kind, n_rows)});
}
