/* The experts of any number of rows, a launch for each stage. Rows are copied next to the others of
 * their expert, and go through products over groups. Their order there changes no bit. */
#include "backends/gpu/kernels/experts.cuh"
#include "backends/gpu/kernels/product_prompt.cuh"

namespace
{

constexpr int THREADS = NORM_THREADS, TEAMS = THREADS / TEAM;
constexpr int MOST_EXPERTS = PS_MAX_EXPERTS + PS_MAX_PICKS;
/* Generated rows take the wide product once an expert gets so many on average. */
constexpr int LEAST_WIDE_ROWS = 5;

/* A block for each row. */
KERNEL(CHOICE_THREADS, 6) void choose_experts(ps_gpu_experts_args args)
{
    SHARED(Choice, choice);
    const int row = blockIdx.x, pick = threadIdx.x;
    const float *logits = static_cast<float *>(args.logits.data) + (size_t)row * args.logits.pitch;
    allow_next_kernel();
    if (args.rows[row].position < 0)
        return;
    await_earlier_kernels();
    choice.score(args, [&](int index) { return logits[index]; });
    choice.pick(args.rule);
    if (team_index() > 0)
        return;
    const float weight = choice.weigh(args.rule);
    if (pick >= count_picks(args.rule))
        return;
    const int expert = place_of(args, choice.experts[pick]);
    const int place = expert == PS_NONE ? 0 : atomicAdd(args.expert_rows + expert, 1);
    args.picks[row * count_picks(args.rule) + pick] = {expert, weight, place};
    if (pick < args.rule.n_chosen)
        atomicAdd(args.times_chosen + choice.experts[pick], 1u);
}

/* A prompt's are listed largest first, which evens out the work of blocks that take them in turn.
 * Generated rows' stay with their expert's others, whose weights the L2 cache then has. */
DEVICE_FN void list_groups(const ps_gpu_experts_args &args)
{
    SHARED(int[MOST_EXPERTS], counts);
    const int n_experts = args.n_held, size = args.up.group_rows;
    const int shift = exponent_of(size);
    const bool sorts = args.up.kind == PS_ROWS_PROMPT;
    for (int expert = threadIdx.x; expert < n_experts; expert += THREADS)
        counts[expert] = args.expert_rows[expert];
    for (int group = threadIdx.x; group < args.up.n_groups; group += THREADS)
        args.groups[group] = {0, 0, 0};
    __syncthreads();
    for (int expert = threadIdx.x; expert < n_experts; expert += THREADS) {
        const int own_rest = counts[expert] & (size - 1);
        int first_row = 0, whole_group = 0, in_turn = 0, by_size = 0;
#pragma unroll 8
        for (int other = 0; other < (sorts ? n_experts : expert); other++) {
            const int n_whole = counts[other] >> shift, rest = counts[other] & (size - 1);
            const bool is_earlier = other < expert;
            first_row += is_earlier ? counts[other] : 0;
            whole_group += is_earlier ? n_whole : 0;
            in_turn += n_whole + (rest > 0);
            by_size += n_whole + (rest + is_earlier > own_rest);
        }
        int group = sorts ? whole_group : in_turn;
        for (int done = 0; done < counts[expert]; done += size) {
            const int n_rows = min(size, counts[expert] - done);
            args.groups[sorts && n_rows < size ? by_size : group++] = {expert, first_row + done,
                                                                       n_rows};
        }
    }
}

/* The first block lists the groups, and there is one more for each row. */
template <int QUADS>
KERNEL(THREADS, 1)
void gather_rows(ps_gpu_experts_args args)
{
    SHARED(int[PS_MAX_PICKS], places);
    const int row = (int)blockIdx.x - 1, pitch = args.up.input.pitch;
    const int n_picks = count_picks(args.rule);
    allow_next_kernel();
    const RowNorm<QUADS> norm(args.up);
    const bool is_real = row >= 0 && args.rows[row].position >= 0;
    await_earlier_kernels();
    if (row < 0)
        list_groups(args);
    if (!is_real)
        return;
    float4 x[QUADS];
    norm.load(row, x);
    for (int index = team_index(); index < n_picks; index += TEAMS) {
        ps_gpu_pick &pick = args.picks[row * n_picks + index];
        const int expert = pick.expert;
        int place = team_lane() == 0 ? pick.place : 0;
#pragma unroll 4
        for (int earlier = team_lane(); earlier < expert; earlier += TEAM)
            place += args.expert_rows[earlier];
        place = reduce_lanes(place, TEAM, Sum());
        if (team_lane() == 0) {
            pick.place = place;
            places[index] = expert == PS_NONE ? PS_NONE : place;
        }
    }
    uint16_t *normed = reinterpret_cast<uint16_t *>(dynamic_shared());
    norm.finish(row, x, normed, args.up.group_rows <= PS_GPU_NARROW_ROWS);
    __syncthreads();
    for (int index = team_index(); index < n_picks; index += TEAMS) {
        if (places[index] == PS_NONE)
            continue;
        uint4 *to = reinterpret_cast<uint4 *>(args.gathered + (size_t)places[index] * pitch);
#pragma unroll 4
        for (int piece = team_lane(); piece < pitch / 8; piece += TEAM)
            to[piece] = reinterpret_cast<const uint4 *>(normed)[piece];
    }
}

/* The grid is rows by parts of a row. The results' padding is zero, like the residual's. */
KERNEL(THREADS, 1) void combine_picks(ps_gpu_experts_args args)
{
    const int row = blockIdx.x, quad = blockIdx.y * THREADS + threadIdx.x;
    const size_t row_quads = args.up.input.pitch / 4;
    allow_next_kernel();
    await_earlier_kernels();
    if (row == 0 && blockIdx.y == 0)
        for (int i = threadIdx.x; i < args.n_held; i += THREADS)
            args.expert_rows[i] = 0;
    if (args.rows[row].position < 0 || quad * 4 >= args.down.matrix.n_outputs)
        return;
    const float4 zeros = make_float4(0, 0, 0, 0);
    float4 &output =
        static_cast<float4 *>(args.output.data)[(size_t)row * (args.output.pitch / 4) + quad];
    float4 total = zeros; /* HIP would choose between two float4s by way of scratch memory */
    if (args.n_ranks == 1)
        total = output;
#pragma unroll 8
    for (int index = 0; index < count_picks(args.rule); index++) {
        const ps_gpu_pick pick = args.picks[row * count_picks(args.rule) + index];
        /* Another rank's pick has the place 0, so the load needs no branch. */
        float4 y = load_once(static_cast<const float4 *>(args.down.output.data) +
                             pick.place * row_quads + quad);
        if (pick.expert == PS_NONE)
            y = zeros;
        total = make_float4(fmaf(pick.weight, y.x, total.x), fmaf(pick.weight, y.y, total.y),
                            fmaf(pick.weight, y.z, total.z), fmaf(pick.weight, y.w, total.w));
    }
    output = total;
}

void choose_groups(const ps_gpu_device *device, ps_gpu_experts_args &args)
{
    const int mean_rows = args.up.n_rows * args.rule.n_chosen / args.rule.n_experts;
    int size = PS_GPU_MIN_GROUP_ROWS;
    if (suits_prompt_product(device, args.up) && suits_prompt_product(device, args.down))
        size = PROMPT_GROUP_ROWS;
    else if (args.up.kind == PS_ROWS_PROMPT || mean_rows >= LEAST_WIDE_ROWS)
        size = PS_MIN(wide_group_rows(device, args.up, mean_rows),
                      wide_group_rows(device, args.down, mean_rows));
    args.up.groups = args.down.groups = args.groups;
    args.up.group_rows = args.down.group_rows = size;
    ps_expert_rule held = args.rule; /* at most */
    held.n_experts = PS_CEIL_DIV(held.n_experts, args.n_ranks);
    held.n_shared = PS_CEIL_DIV(held.n_shared, args.n_ranks);
    args.up.n_groups = args.down.n_groups = ps_gpu_max_groups(&held, args.up.n_rows, size);
}

void multiply(ps_gpu_device *device, const ps_gpu_product_args &product)
{
    if (product.group_rows <= PS_GPU_NARROW_ROWS)
        launch_narrow_product(device, product);
    else if (!launch_prompt_product(device, product))
        launch_wide_product(device, product);
}

void launch_stages(ps_gpu_device *device, const ps_gpu_experts_args &args, unsigned stages)
{
    const int n_rows = args.up.n_rows, pitch = args.up.input.pitch;
    const auto begins = [&](ps_stage stage) {
        ps_gpu_begin_stage(device, stage);
        return (stages & stage) != 0;
    };
    if (begins(PS_STAGE_CHOOSE))
        launch(device, choose_experts, dim3(n_rows), CHOICE_THREADS, 0, args);
    if (begins(PS_STAGE_GATHER))
        launch(device,
               is_short_row(args.up.input) ? gather_rows<FUSED_NORM_QUADS>
                                           : gather_rows<LONG_NORM_QUADS>,
               dim3(1 + n_rows), THREADS, sizeof(uint16_t) * pitch, args);
    if (begins(PS_STAGE_UP)) {
        ps_gpu_product_args up = args.up;
        up.input = {args.gathered, pitch, true};
        up.norm.kind = PS_NORM_NONE;
        multiply(device, up);
    }
    if (begins(PS_STAGE_DOWN))
        multiply(device, args.down);
    if (begins(PS_STAGE_COMBINE))
        launch(device, combine_picks, dim3(n_rows, PS_CEIL_DIV(pitch / 4, THREADS)), THREADS, 0,
               args);
}

} // namespace

void ps_gpu_experts(ps_gpu_device *device, const ps_gpu_experts_args *args, unsigned stages)
{
    ps_gpu_experts_args experts = *args;
    choose_expert_slices(experts);
    choose_groups(device, experts);
    launch_stages(device, experts, stages);
}
