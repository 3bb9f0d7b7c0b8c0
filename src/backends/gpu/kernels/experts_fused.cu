/* The experts of a few generated rows in two launches, which read only the chosen matrices. Each
 * block of the first chooses and norms for itself, and each of the second adds up all the picks. */
#include "backends/gpu/kernels/experts.cuh"

namespace
{

/* The first kernel brings the second's weights into the L2 cache if they are no more than this. */
constexpr size_t PREFETCH_BYTES = 24 << 20;

/* This block's share of an expert's matrix, with its scales and factors. */
DEVICE_FN void prefetch_share(const ps_gpu_product_args &product, int expert)
{
    const uint32_t n_pieces = product.expert_stride / 16, n_shares = gridDim.x * TEAM;
    const uint32_t share = PS_CEIL_DIV(n_pieces, n_shares);
    const uint32_t first = (blockIdx.x * TEAM + team_lane()) * share;
    if (first < n_pieces && expert != PS_NONE)
        prefetch(product.matrix.codes + expert * product.expert_stride + (size_t)first * 16,
                 min(share, n_pieces - first) * 16);
}

/* The grid is blocks of the matrix by picks by rows. */
template <class Tile>
KERNEL(NARROW_THREADS, NARROW_BLOCKS_AT_ONCE)
void choose_and_go_up(ps_gpu_experts_args args)
{
    SHARED(Choice, choice);
    const int pick = blockIdx.y, row = blockIdx.z;
    const bool prefetches =
        team_index() == NARROW_TEAMS - 1 &&
        args.down.expert_stride * gridDim.y * gridDim.z <= PREFETCH_BYTES * args.n_ranks;
    allow_next_kernel();
    if (args.rows[row].position < 0)
        return;
    if (prefetches && pick >= args.rule.n_chosen)
        prefetch_share(args.up, place_of(args, args.rule.n_experts + pick - args.rule.n_chosen));
    const RowNorm<FUSED_NORM_QUADS> norm(args.up);
    await_earlier_kernels();

    float4 x[FUSED_NORM_QUADS];
    norm.load(row, x);
    choice.make(args, row);
    const int expert = place_of(args, choice.experts[pick]);
    const bool records = blockIdx.x == 0 && threadIdx.x == 0;
    if (expert == PS_NONE) {
        if (records)
            choice.record(args, row, pick, 0);
        return;
    }
    NarrowBlock<Tile, 1> block(args.up, blockIdx.x, expert);
    if (prefetches)
        prefetch_share(args.down, expert);
    if (records)
        choice.record(args, row, pick, 0);
    uint16_t *normed = reinterpret_cast<uint16_t *>(dynamic_shared());
    norm.finish(row, x, normed, true);
    __syncthreads();
    block.multiply(normed, row * gridDim.y + pick, 1);
}

/* The grid is rows of tiles by rows. A team takes one slice of one pick at a time. */
template <class Tile>
KERNEL(NARROW_THREADS, NARROW_BLOCKS_AT_ONCE)
void go_down_and_combine(ps_gpu_experts_args args)
{
    SHARED(float[PS_MAX_PICKS][TILE_ROWS], slice_sums);
    SHARED(float[PS_MAX_PICKS][TILE_ROWS], factors);
    SHARED(float[PS_MAX_PICKS][TILE_ROWS], biases);
    SHARED(float[PS_MAX_PICKS], weights);
    const ps_gpu_matrix &matrix = args.down.matrix;
    const int row = blockIdx.y, n_picks = count_picks(args.rule), n_slices = matrix.n_slices;
    const int lane = team_lane(), output = blockIdx.x * TILE_ROWS + lane;
    allow_next_kernel();
    if (args.rows[row].position < 0)
        return;
    await_earlier_kernels();

    const bool finishes = threadIdx.x < TILE_ROWS && output < matrix.n_outputs;
    float *totals = static_cast<float *>(args.output.data) + (size_t)row * args.output.pitch;
    float total = finishes && args.n_ranks == 1 ? totals[output] : 0;
#pragma unroll 1
    for (int turn = team_index(); any_in_wave(turn < n_picks * n_slices); turn += NARROW_TEAMS) {
        const int part = repeat_last(turn, n_picks * n_slices - 1);
        const int index = row * n_picks + part / n_slices;
        const ps_gpu_pick pick = args.picks[index];
        const bool is_held = pick.expert != PS_NONE;
        if (!is_held) {
            if (lane < TILE_ROWS)
                slice_sums[part][lane] = factors[part][lane] = biases[part][lane] = 0;
            if (lane == 0)
                weights[part] = 0;
        }
        if (!any_in_wave(is_held))
            continue;
        const int expert = is_held ? pick.expert : 0;
        const size_t offset = offset_of(args.down, expert);
        SliceStream<Tile, 1> stream(matrix, blockIdx.x, part % n_slices, offset);
        const float factor = factors_at(matrix, offset)[blockIdx.x * TILE_ROWS + lane % TILE_ROWS];
        const float bias = bias_of(args.down, expert, min(output, matrix.n_outputs - 1));
        float sums[1][4] = {};
        stream.multiply(static_cast<const uint16_t *>(args.down.input.data) +
                            (size_t)index * args.down.input.pitch,
                        0, 1, sums);
        if (!is_held)
            continue;
        if (lane % 4 == 0) {
            slice_sums[part][lane / 4] = sums[0][0];
            slice_sums[part][lane / 4 + 8] = sums[0][2];
        }
        if (lane < TILE_ROWS) {
            factors[part][lane] = factor;
            biases[part][lane] = bias;
        }
        if (lane == 0)
            weights[part] = pick.weight;
    }
    __syncthreads();
    if (!finishes)
        return;
#pragma unroll 4
    for (int part = 0; part < n_picks * n_slices; part += n_slices) {
        float sum = slice_sums[part][lane];
        for (int slice = 1; slice < n_slices; slice++)
            sum += slice_sums[part + slice][lane];
        total = fmaf(weights[part], fmaf(sum, factors[part][lane], biases[part][lane]), total);
    }
    totals[output] = total;
}

} // namespace

void launch_fused_experts(ps_gpu_device *device, const ps_gpu_experts_args &args)
{
    const int n_rows = args.up.n_rows;
    ps_gpu_begin_stage(device, PS_STAGE_UP);
    with_tuned_tile_type(args.up.matrix, [&](auto tile) {
        const dim3 grid(count_narrow_blocks(args.up.matrix), count_picks(args.rule), n_rows);
        launch(device, choose_and_go_up<decltype(tile)>, grid, NARROW_THREADS,
               sizeof(uint16_t) * args.up.input.pitch, args);
    });
    ps_gpu_begin_stage(device, PS_STAGE_DOWN);
    with_tuned_tile_type(args.down.matrix, [&](auto tile) {
        launch(device, go_down_and_combine<decltype(tile)>,
               dim3(args.down.matrix.row_tiles, n_rows), NARROW_THREADS, 0, args);
    });
}
