/* The experts of a few generated rows. Both products start while the router runs. Each block
 * chooses the row's experts for itself as soon as the logits are posted, and starts its loads. */
#include <type_traits>

#include "backends/gpu/fused_experts.h"
#include "backends/gpu/kernels/experts.cuh"
#include "backends/gpu/kernels/experts_mail.cuh"
#include "backends/gpu/kernels/experts_stream.cuh"

namespace
{

constexpr int TEAMS = 8, THREADS = TEAMS * TEAM;
/* What the kernels declare, at most. */
constexpr int STATIC_SHARED_BYTES = 20 << 10;

static_assert(THREADS == CHOICE_THREADS, "a block makes the choice");

/* A multiprocessor should have room for two blocks of the first product and one of the second.
 * They get 80 and 96 registers a thread; only a bound of more threads than there are gives 96. */
[[maybe_unused]] constexpr int UP_BLOCKS = 3, DOWN_BOUND = THREADS + 2 * TEAM;

/* The tiles that a team has in flight, in the first product and in the second. */
template <class Tile>
constexpr bool IS_SMALL = std::is_base_of_v<Affine4Tile, Tile> || std::is_same_v<Tile, Q4Tile> ||
                          std::is_same_v<Tile, Mxfp4Tile>;
template <class Tile>
constexpr int UP_DEPTH = IS_SMALL<Tile> ? 6 : Tile::DEPTH;
template <class Tile>
constexpr int DOWN_DEPTH = IS_SMALL<Tile> ? 8 : Tile::DEPTH;

struct FusedArgs {
    ps_gpu_experts_args experts;
    ps_gpu_mailbox mailbox;
    /* Else the kernels between them may still be reading the residual when the logits come. */
    bool follows_router;
};

/* Whether the row only fills up a batch. The first is spared the wait for that answer. */
DEVICE_FN bool can_skip(const ps_gpu_experts_args &args, int row)
{
    return row > 0 && args.rows[row].position < 0;
}

DEVICE_FN void await_scores(const FusedArgs &fused, int row, Choice &choice)
{
    if (!fused.follows_router)
        await_earlier_kernels();
    const float *logits = fused.mailbox.logits + row * fused.experts.logits.pitch;
    choice.score(fused.experts, [&](int index) { return receive(logits + index); });
}

/* The grid is blocks by rows. The picks' rows of tiles are dealt to the blocks in turn. */
template <class Tile>
KERNEL(THREADS, UP_BLOCKS)
void choose_and_go_up(FusedArgs fused)
{
    SHARED(Choice, shared_choice);
    SHARED(float[TEAMS + 1][TILE_ROWS], shared_sums);
    Choice &choice = *pinned_shared(&shared_choice);
    float(&sums)[TILE_ROWS] = *pinned_shared(shared_sums + team_index());
    const ps_gpu_experts_args &args = fused.experts;
    const ps_gpu_product_args &up = args.up;
    const ps_gpu_matrix &matrix = up.matrix;
    const int row = blockIdx.y, lane = team_lane(), n_picks = count_picks(args.rule);
    const int job = blockIdx.x + (team_index() >> exponent_of(matrix.n_slices)) * gridDim.x;
    const int pick = job / matrix.row_tiles, row_tile = job % matrix.row_tiles;
    const int slice = team_index() & (matrix.n_slices - 1);
    allow_next_kernel();
    if (can_skip(args, row))
        return;
    uint16_t *normed = pinned_shared(reinterpret_cast<uint16_t *>(dynamic_shared()));
    const Delivery input = {
        reinterpret_cast<uint4 *>(normed),
        reinterpret_cast<const uint4 *>(fused.mailbox.normed + row * up.input.pitch),
        (int)threadIdx.x, up.input.pitch / 8, THREADS};
    RowStream<Tile, UP_DEPTH<Tile>> stream(matrix, row_tile, slice);
    await_scores(fused, row, choice);
    input.start();
    choice.pick(args.rule);

    const int expert = pick < n_picks ? place_of(args, choice.experts[pick]) : PS_NONE;
    const int read_expert = max(expert, 0);
    stream.start(offset_of(up, read_expert), any_in_wave(expert != PS_NONE));
    input.finish();
    __syncthreads();
    const int tile_outputs = TILE_ROWS >> matrix.gated;
    const OutputColumn column(up, row_tile * tile_outputs + (lane & (tile_outputs - 1)), true,
                              read_expert);
    const bool finishes = expert != PS_NONE && slice == 0;
    stream.multiply(normed, sums);
    __syncthreads();
    if (finishes && lane < tile_outputs && column.exists)
        column.store(row * n_picks + pick, 0, sums + lane, TILE_ROWS, matrix.n_slices);

    /* The second product waits for the padding too. */
    uint16_t *hidden = fused.mailbox.hidden + (row * n_picks + pick) * up.output.pitch;
#pragma unroll 1
    for (int i = matrix.n_outputs + lane; finishes && row_tile == 0 && i < up.output.pitch;
         i += TEAM)
        post(hidden + fragment_slot(i), uint16_t{0});
    if (blockIdx.x == 0 && (int)threadIdx.x < args.rule.n_chosen && args.rows[row].position >= 0)
        atomicAdd(args.times_chosen + choice.experts[threadIdx.x], 1u);
    if (blockIdx.x == 0) /* so that kernels end in order */
        await_earlier_kernels();
}

/* What a block of the second product knows of each pick, for its row of tiles. */
struct PickResults {
    static constexpr int RUN = 8; /* so many are added at a time; the last run ends in zeros */
    alignas(16) float weights[PS_MAX_PICKS];
    alignas(16) float results[TILE_ROWS][PS_MAX_PICKS + 4];
    float slice_sums[PS_MAX_PICKS][TILE_ROWS];

    DEVICE_FN float add_to(float total, int row, int n_picks) const
    {
#pragma unroll 1
        for (int first = 0; first < n_picks; first += RUN) {
#pragma unroll
            for (int quad = 0; quad < RUN / 4; quad++) {
                const float4 w = reinterpret_cast<const float4 *>(weights + first)[quad];
                const float4 y = reinterpret_cast<const float4 *>(results[row] + first)[quad];
                total = fmaf(w.w, y.w, fmaf(w.z, y.z, fmaf(w.y, y.y, fmaf(w.x, y.x, total))));
            }
        }
        return total;
    }
};

/* The grid is rows of tiles by rows. A team takes one slice of one pick at a time, and with several
 * slices there is only one turn. */
template <class Tile>
KERNEL(DOWN_BOUND, 2)
void go_down_and_combine(FusedArgs fused)
{
    SHARED(Choice, choice);
    SHARED(PickResults, shared_picks);
    PickResults &picks = *pinned_shared(&shared_picks);
    uint16_t *inputs = pinned_shared(reinterpret_cast<uint16_t *>(dynamic_shared()));
    const ps_gpu_experts_args &args = fused.experts;
    const ps_gpu_product_args &down = args.down;
    const ps_gpu_matrix &matrix = down.matrix;
    const int row = blockIdx.y, lane = team_lane(), n_picks = count_picks(args.rule);
    const int shift = exponent_of(matrix.n_slices), slice = team_index() & (matrix.n_slices - 1);
    const int output = blockIdx.x * TILE_ROWS + lane % TILE_ROWS;
    allow_next_kernel();
    if (can_skip(args, row))
        return;
#pragma unroll 1
    for (int i = threadIdx.x; i < TILE_ROWS * PS_MAX_PICKS; i += THREADS)
        picks.results[i % TILE_ROWS][i / TILE_ROWS] = 0;
    await_scores(fused, row, choice);
    choice.pick(args.rule);

    const bool finishes = threadIdx.x < TILE_ROWS && output < matrix.n_outputs;
    float *totals = static_cast<float *>(args.output.data) + (size_t)row * args.output.pitch;
    const float residual = finishes && args.n_ranks == 1 ? peek(totals + output) : 0;
    if (team_index() == TEAMS - 1) {
        const float weight = choice.weigh(args.rule);
        picks.weights[lane] = lane < n_picks ? weight : 0;
    }
#pragma unroll 1
    for (int first = 0; first < n_picks; first += TEAMS) {
        const int pick = first + (team_index() >> shift);
        const int expert = pick < n_picks ? place_of(args, choice.experts[pick]) : PS_NONE;
        const int read_expert = max(expert, 0);
        const size_t offset = offset_of(down, read_expert);
        RowStream<Tile, DOWN_DEPTH<Tile>> stream(matrix, blockIdx.x, slice);
        stream.start(offset, any_in_wave(expert != PS_NONE));
        const float factor = factors_at(matrix, offset)[output];
        const float bias = bias_of(down, read_expert, min(output, matrix.n_outputs - 1));
        const int start = min(pick, n_picks - 1) * down.input.pitch;
        uint16_t *hidden = inputs + start;
        const uint16_t *posted = fused.mailbox.hidden + row * n_picks * down.input.pitch + start;
        if (expert != PS_NONE)
            Delivery{reinterpret_cast<uint4 *>(hidden), reinterpret_cast<const uint4 *>(posted),
                     stream.begin * 8 + lane, (stream.begin + stream.n_tiles) * 8, TEAM}
                .await();
        sync_team();
        float(&sums)[TILE_ROWS] = picks.slice_sums[first + team_index()];
        stream.multiply(hidden, sums);
        if (shift)
            __syncthreads();
        else
            sync_team();
        if (expert != PS_NONE && slice == 0 && lane < TILE_ROWS)
            picks.results[lane][pick] =
                fmaf(shift ? add_slices(sums + lane, TILE_ROWS, matrix.n_slices) : sums[lane],
                     factor, bias);
    }
    __syncthreads();
    if (finishes)
        totals[output] = picks.add_to(residual, lane, n_picks);
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

template <class Use>
void with_expert_tile_type(const ps_gpu_matrix &matrix, Use use)
{
#if !defined(__HIP__) && !defined(__SANITIZE_ADDRESS__) /* as in tile_types.cuh */
    if (matrix.bits != 16 && !matrix.is_fp8 && Group64Tile::suits(matrix))
        return use(Group64Tile{});
#endif
    with_tuned_tile_type(matrix, use);
}

size_t hidden_bytes(const ps_gpu_experts_args &args)
{
    return sizeof(uint16_t) * count_picks(args.rule) * args.down.input.pitch;
}

} // namespace

void choose_expert_slices(ps_gpu_experts_args &args)
{
    const int n_picks = count_picks(args.rule);
    ps_gpu_matrix &up = args.up.matrix, &down = args.down.matrix;
    up.n_slices = ps_gpu_count_slices(&up, n_picks);
    down.n_slices = ps_gpu_count_slices(&down, n_picks);
    while (down.n_slices > 1 && down.n_slices * n_picks > TEAMS)
        down.n_slices /= 2;
}

bool ps_gpu_can_fuse_experts(const ps_gpu_device *device, const ps_gpu_experts_args *args)
{
    return args->up.kind == PS_ROWS_GENERATED && args->up.n_rows <= PS_GPU_FUSED_EXPERT_ROWS &&
           is_short_row(args->up.input) &&
           hidden_bytes(*args) + STATIC_SHARED_BYTES <= (size_t)device->block_shared_bytes;
}

void ps_gpu_fused_experts(ps_gpu_device *device, const ps_gpu_experts_args *args,
                          ps_gpu_mailbox mailbox, bool follows_router)
{
    const int n_rows = args->up.n_rows, n_picks = count_picks(args->rule);
    FusedArgs fused = {*args, mailbox, follows_router};
    choose_expert_slices(fused.experts);
    fused.experts.up.output.data = mailbox.hidden;
    const ps_gpu_matrix &up = fused.experts.up.matrix, &down = fused.experts.down.matrix;
    const int n_teams = n_picks * up.row_tiles * up.n_slices;
    ps_gpu_begin_stage(device, PS_STAGE_UP);
    with_expert_tile_type(up, [&](auto tile) {
        launch(device, choose_and_go_up<decltype(tile)>, dim3(PS_CEIL_DIV(n_teams, TEAMS), n_rows),
               THREADS, sizeof(uint16_t) * args->up.input.pitch, fused);
    });
    ps_gpu_begin_stage(device, PS_STAGE_DOWN);
    with_expert_tile_type(down, [&](auto tile) {
        launch(device, go_down_and_combine<decltype(tile)>, dim3(down.row_tiles, n_rows), THREADS,
               hidden_bytes(*args), fused);
    });
}
