/* What comes before and after the links move a shard's floats. */
#include "backends/gpu/exchange.h"
#include "backends/gpu/kernels/rows.cuh"

namespace
{

constexpr int THREADS = 256;

/* A kernel can only start early behind another of ours, not behind a copy or a library's kernel. */
template <class Args>
void launch_after_move(ps_gpu_device *device, void (*kernel)(Args), dim3 grid, Args args)
{
    const bool overlaps = device->dependent_launch;
    device->dependent_launch = false;
    launch(device, kernel, grid, THREADS, 0, args);
    device->dependent_launch = overlaps;
}

size_t piece_of(size_t count, int n_ranks)
{
    return PS_ROUND_UP(PS_CEIL_DIV(count, (size_t)n_ranks), 4);
}

/* ---- Sums ---- */

struct SumArgs {
    const float *parts; /* [n_parts, n_rows, pitch] */
    int n_parts, n_rows, pitch, width;
    bool accumulate;
    ps_gpu_buffer output;
};

/* A thread for each four floats of a part. */
KERNEL(THREADS, 1) void add_parts(SumArgs args)
{
    allow_next_kernel();
    await_earlier_kernels();
    const uint32_t quad = blockIdx.x * THREADS + threadIdx.x, row_quads = args.pitch / 4;
    const int row = (int)(quad / row_quads), column = (int)(quad % row_quads * 4);
    if (row >= args.n_rows || column >= args.width)
        return;
    const float4 *own = reinterpret_cast<const float4 *>(args.parts) + quad;
    float4 sum = load_once(own);
#pragma unroll 8
    for (int part = 1; part < args.n_parts; part++) {
        const float4 x = load_once(own + (size_t)part * args.n_rows * row_quads);
        sum = make_float4(sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w);
    }
    float4 &output = *reinterpret_cast<float4 *>(floats_of_row(args.output, row) + column);
    const float4 before = output;
    const auto result = [&](int i, float old, float added) {
        return column + i >= args.width ? old : args.accumulate ? old + added : added;
    };
    output = make_float4(result(0, before.x, sum.x), result(1, before.y, sum.y),
                         result(2, before.z, sum.z), result(3, before.w, sum.w));
}

void launch_sum(ps_gpu_device *device, const SumArgs &args)
{
    const size_t n_quads = (size_t)args.n_rows * args.pitch / 4;
    launch_after_move(device, add_parts, dim3(PS_CEIL_DIV(n_quads, THREADS)), args);
}

void sum_over_ranks(ps_gpu_links *links, const ps_gpu_exchange_args &args)
{
    const float *input = static_cast<const float *>(args.input.data);
    const float *all = ps_gpu_links_all(links);
    const size_t count = (size_t)args.n_rows * args.input.pitch;
    int n_parts = links->host->n_ranks;
    if (count <= PS_GPU_MOST_GATHERED_FLOATS) {
        ps_gpu_links_gather(links, input, count);
    } else {
        const int piece = (int)piece_of(count, n_parts);
        const int n_own = (int)ps_gpu_piece_floats(count, piece, links->host->rank);
        float *own = ps_gpu_links_own(links);
        ps_gpu_links_deal(links, input, count, piece);
        launch_sum(links->device, {all, n_parts, 1, piece, n_own, false, {own, piece, false}});
        ps_gpu_links_gather(links, own, piece);
        n_parts = 1;
    }
    launch_sum(links->device, {all, n_parts, args.n_rows, args.input.pitch, args.op.width,
                               args.op.accumulate, args.output});
}

/* ---- Norms and logits ---- */

struct RowArgs {
    ps_gpu_exchange_args exchange;
    int rank;
    float *own; /* [n_rows, ps_exchange_floats] */
    float *all; /* the same of each rank */
};

/* A block for each row. */
KERNEL(THREADS, 1) void sum_squares(RowArgs args)
{
    allow_next_kernel();
    await_earlier_kernels();
    const float *row = floats_of_row(args.exchange.input, blockIdx.x);
    float squares = 0;
    for (int column = threadIdx.x; column < args.exchange.op.width; column += THREADS)
        squares = fmaf(row[column], row[column], squares);
    squares = reduce_block<THREADS>(squares, Sum());
    if (threadIdx.x == 0)
        args.own[blockIdx.x] = squares;
}

/* The grid is rows by parts of a row. */
KERNEL(THREADS, 1) void scale_rows(RowArgs args)
{
    const ps_exchange_op &op = args.exchange.op;
    const int column = blockIdx.y * THREADS + threadIdx.x;
    const int first_rank = args.rank / op.n_sharing * op.n_sharing;
    allow_next_kernel();
    await_earlier_kernels();
    if (column >= op.width)
        return;
    float squares = 0;
    for (int rank = first_rank; rank < first_rank + op.n_sharing; rank++)
        squares += args.all[rank * gridDim.x + blockIdx.x];
    const float gain = rsqrtf(squares / (float)(op.width * op.n_sharing) + op.norm.epsilon);
    float &value = floats_of_row(args.exchange.output, blockIdx.x)[column];
    value = value * gain * args.exchange.norm_weight[column];
}

/* The grid is rows by parts of a rank's share, and to unpack by ranks. */
template <bool UNPACKS>
KERNEL(THREADS, 1)
void copy_logits(RowArgs args)
{
    const int width = args.exchange.op.width, column = blockIdx.y * THREADS + threadIdx.x;
    const int token = (UNPACKS ? (int)blockIdx.z : args.rank) * width + column;
    allow_next_kernel();
    await_earlier_kernels();
    if (column >= width || token >= args.exchange.vocab_size)
        return;
    float &logit = floats_of_row(args.exchange.output, blockIdx.x)[token];
    const size_t packed = ((size_t)blockIdx.z * gridDim.x + blockIdx.x) * width + column;
    if (UNPACKS)
        logit = args.all[packed];
    else
        args.own[packed] = logit;
}

} // namespace

size_t ps_gpu_exchange_scratch(const ps_plan *shard, const ps_limits *limits)
{
    size_t most = 0;
    for (const ps_op *op = shard->ops; op < shard->ops + shard->n_ops; op++) {
        if (op->kind != PS_OP_EXCHANGE)
            continue;
        size_t count = limits->max_rows;
        if (op->exchange.kind == PS_EXCHANGE_LOGITS)
            count = (size_t)limits->max_outputs * op->exchange.width;
        if (op->exchange.kind == PS_EXCHANGE_SUM) {
            count *= PS_ROUND_UP(shard->buffers[op->input].width, PS_GPU_TILE_COLUMNS);
            count = PS_MAX(PS_MIN(count, (size_t)PS_GPU_MOST_GATHERED_FLOATS),
                           piece_of(count, shard->n_ranks));
        }
        most = PS_MAX(most, count);
    }
    return PS_ROUND_UP(most, 4);
}

void ps_gpu_exchange(ps_gpu_links *links, const ps_gpu_exchange_args *args)
{
    if (args->op.kind == PS_EXCHANGE_SUM) {
        sum_over_ranks(links, *args);
        return;
    }
    const RowArgs rows = {*args, links->host->rank, ps_gpu_links_own(links),
                          ps_gpu_links_all(links)};
    const int n_rows = args->n_rows, n_parts = PS_CEIL_DIV(args->op.width, THREADS);
    if (args->op.kind == PS_EXCHANGE_NORM) {
        launch(links->device, sum_squares, dim3(n_rows), THREADS, 0, rows);
        ps_gpu_links_gather(links, rows.own, n_rows);
        launch_after_move(links->device, scale_rows, dim3(n_rows, n_parts), rows);
    } else {
        launch(links->device, copy_logits<false>, dim3(n_rows, n_parts), THREADS, 0, rows);
        ps_gpu_links_gather(links, rows.own, (size_t)n_rows * args->op.width);
        launch_after_move(links->device, copy_logits<true>,
                          dim3(n_rows, n_parts, links->host->n_ranks), rows);
    }
}
