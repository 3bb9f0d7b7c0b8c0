/* The router of fused experts: a narrow product that norms its row, holds as many of its weights as
 * it can before that row is there, and posts the logits and the normed row. */
#include <type_traits>

#include "backends/gpu/fused_experts.h"
#include "backends/gpu/kernels/experts.cuh"
#include "backends/gpu/kernels/experts_mail.cuh"
#include "backends/gpu/kernels/experts_stream.cuh"

namespace
{

constexpr int THREADS = NORM_THREADS, TEAMS = THREADS / TEAM;
static_assert(TEAMS == MAX_SLICES, "a block holds all the slices of a sum");

struct RouterArgs {
    ps_gpu_product_args product;
    ps_gpu_mailbox mailbox;
    int hidden_pieces; /* of a row's picks */
};

/* The grid is rows of tiles by rows. One more block for each row posts the normed row. */
template <class Tile>
KERNEL(THREADS, 2)
void route_row(RouterArgs args)
{
    SHARED(float[TEAMS][TILE_ROWS], shared_sums);
    float(*slice_sums)[TILE_ROWS] = pinned_shared(shared_sums);
    const ps_gpu_product_args &product = args.product;
    const ps_gpu_matrix &matrix = product.matrix;
    const int row = blockIdx.y, n_pieces = product.input.pitch / 8;
    const bool multiplies = (int)blockIdx.x < matrix.row_tiles;
    float *logits = args.mailbox.logits + row * product.output.pitch + blockIdx.x * TILE_ROWS;
    uint4 *posted = reinterpret_cast<uint4 *>(args.mailbox.normed + row * product.input.pitch);
    if (multiplies)
        fill_with_blanks(logits, threadIdx.x, TILE_ROWS / 4, THREADS);
    else
        fill_with_blanks(posted, threadIdx.x, n_pieces, THREADS);
    fill_with_blanks(args.mailbox.hidden + (size_t)row * args.hidden_pieces * 8,
                     blockIdx.x * THREADS + threadIdx.x, args.hidden_pieces, gridDim.x * THREADS);
    __threadfence();
    __syncthreads();

    RowStream<Tile, std::is_same_v<Tile, AnyCodeTile> ? 2 : 4> stream(
        matrix, blockIdx.x, team_index() & (matrix.n_slices - 1));
    stream.start(0, multiplies);
    stream.prefetch_rest();
    const RowNorm<FUSED_NORM_QUADS> norm(product);
    const OutputColumn column(product, blockIdx.x * TILE_ROWS + threadIdx.x % TILE_ROWS, true);
    uint16_t *normed = pinned_shared(reinterpret_cast<uint16_t *>(dynamic_shared()));
    await_earlier_kernels();
    /* Not sooner: the experts' blocks now spread evenly over an empty card. */
    allow_next_kernel();
    norm.apply(row, normed, true);
    __syncthreads();
    if (!multiplies) {
#pragma unroll 1
        for (int piece = threadIdx.x; piece < n_pieces; piece += THREADS)
            post(posted + piece, reinterpret_cast<const uint4 *>(normed)[piece]);
        return;
    }
    stream.multiply(normed, slice_sums[team_index()]);
    __syncthreads();
    if (threadIdx.x < TILE_ROWS && column.exists) {
        const float sum = add_slices(&slice_sums[0][threadIdx.x], TILE_ROWS, matrix.n_slices);
        const float logit = fmaf(sum, column.factor, column.bias) + 0.f;
        post(logits + threadIdx.x, logit);
        static_cast<float *>(product.output.data)[column.index(row)] = logit;
    }
}

} // namespace

void ps_gpu_route(ps_gpu_device *device, const ps_gpu_product_args *router,
                  const ps_gpu_experts_args *args, ps_gpu_mailbox mailbox)
{
    const int hidden_pieces = count_picks(args->rule) * args->down.input.pitch / 8;
    ps_gpu_begin_stage(device, PS_STAGE_MULTIPLY);
    with_tile_type<Affine4Tile, Affine8Tile>(router->matrix, [&](auto tile) {
        launch(device, route_row<decltype(tile)>,
               dim3(router->matrix.row_tiles + 1, router->n_rows), THREADS,
               sizeof(uint16_t) * router->input.pitch, RouterArgs{*router, mailbox, hidden_pieces});
    });
}
