/* The RMS norm before a product, for many rows. With a team for each they all run at once, where
 * a block for each takes several turns. The sum is RowNorm's, so the bits are too. */
#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/product_prompt.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM, NORM_TEAMS = NORM_THREADS / TEAM;
constexpr int LEAST_ROWS = 6; /* for each multiprocessor: fewer blocks all run at once too */
constexpr int TEAM_COLUMNS = TEAM * 4, MOST_QUADS = 24; /* longer rows are bound by memory */

template <int QUADS>
KERNEL(THREADS, is_amd() ? 1 : 4)
void norm_by_teams(ps_gpu_product_args args)
{
    const int row = blockIdx.x * TEAMS + team_index(), own = team_lane() * 4;
    const int n_columns = args.input.pitch - own; /* from this lane's first */
    const size_t start = (size_t)row * args.input.pitch + own;
    const auto load = [&](const float *values, int quad) {
        return quad * TEAM_COLUMNS < n_columns
                   ? *reinterpret_cast<const float4 *>(values + quad * TEAM_COLUMNS)
                   : make_float4(0, 0, 0, 0);
    };
    allow_next_kernel();
    SHARED(float4[QUADS][TEAM], weights);
#pragma unroll
    for (int quad = 0; quad < QUADS; quad += TEAMS)
        weights[quad + team_index()][team_lane()] =
            load(args.norm.weight + own, quad + team_index());
    __syncthreads();
    await_earlier_kernels();
    if (row >= args.n_rows)
        return;
    float4 x[QUADS];
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++)
        x[quad] = load(static_cast<const float *>(args.input.data) + start, quad);

    float total = 0;
#pragma unroll
    for (int team = 0; team < NORM_TEAMS; team++) { /* of RowNorm's block */
        float squares = 0;
#pragma unroll
        for (int quad = team; quad < QUADS; quad += NORM_TEAMS) {
            const float4 v = x[quad];
            squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
        }
        total += reduce_lanes(squares, TEAM, Sum());
    }
    const float gain = rsqrtf(total / args.matrix.n_inputs + args.norm.epsilon);
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        const float4 v = x[quad], w = weights[quad][team_lane()];
        const uint2 pairs = {to_half_pair(fmaf(v.x * gain, w.x, 0), fmaf(v.y * gain, w.y, 0)),
                             to_half_pair(fmaf(v.z * gain, w.z, 0), fmaf(v.w * gain, w.w, 0))};
        if (quad * TEAM_COLUMNS < n_columns)
            *reinterpret_cast<uint2 *>(args.normed + start + quad * TEAM_COLUMNS) = pairs;
    }
}

} // namespace

bool launch_prompt_norm(ps_gpu_device *device, const ps_gpu_product_args &args)
{
    const ps_gpu_norm &norm = args.norm;
    const int n_quads = PS_CEIL_DIV(args.input.pitch, TEAM_COLUMNS);
    const bool is_plain = norm.kind == PS_NORM_RMS && norm.n_groups <= 1 && norm.weight &&
                          !norm.bias && !args.input_rows;
    if (args.kind != PS_ROWS_PROMPT || !is_plain || n_quads > MOST_QUADS ||
        device->wave_size != TEAM || args.n_rows < LEAST_ROWS * device->n_multiprocessors)
        return false;
    launch(device, n_quads <= 8 ? norm_by_teams<8> : norm_by_teams<MOST_QUADS>,
           dim3(PS_CEIL_DIV(args.n_rows, TEAMS)), THREADS, 0, args);
    return true;
}
