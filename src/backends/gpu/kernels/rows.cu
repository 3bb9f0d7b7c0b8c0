/* The ops without a matrix or a cache: norms that follow a block, gates, and pooling. */
#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/rows.cuh"

namespace
{

struct NormArgs {
    ps_gpu_product_args rows;
    bool for_narrow;
};

/* A block for each row. Its loads all start before the first sum. */
template <int QUADS>
KERNEL(NORM_THREADS, 1)
void norm_into_rows(NormArgs both)
{
    const ps_gpu_product_args &args = both.rows;
    allow_next_kernel();
    const RowNorm<QUADS> norm(args);
    const int row = blockIdx.x;
    float *output = args.output.data ? floats_of_row(args.output, row) : nullptr;
    await_earlier_kernels();

    float4 x[QUADS], added[QUADS];
    norm.load(row, x);
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++)
        added[quad] = norm.load_quad(args.accumulate ? output : args.norm.bias, quad);
    if (args.norm.kind == PS_NORM_LAYER)
        norm.subtract_mean(x);
    if (args.norm.kind != PS_NORM_NONE)
        norm.scale_whole(x);

#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        const int column = norm.column_of(quad);
        if (column >= args.input.pitch)
            break;
        float4 v = x[quad];
        if (args.norm.kind != PS_NORM_NONE) {
            const float4 w = norm.weight[quad], a = added[quad];
            const float4 b = norm.load_quad(args.accumulate ? args.norm.bias : nullptr, quad);
            v = make_float4(fmaf(v.x, w.x, a.x) + b.x, fmaf(v.y, w.y, a.y) + b.y,
                            fmaf(v.z, w.z, a.z) + b.z, fmaf(v.w, w.w, a.w) + b.w);
        }
        if (output)
            *reinterpret_cast<float4 *>(output + column) = v;
        if (args.normed) {
            uint32_t *pairs =
                reinterpret_cast<uint32_t *>(args.normed + (size_t)row * args.input.pitch);
            const auto slot = [&](int at) { return both.for_narrow ? fragment_slot(at) : at; };
            pairs[slot(column) / 2] = to_half_pair(v.x, v.y);
            pairs[slot(column + 2) / 2] = to_half_pair(v.z, v.w);
        }
    }
}

constexpr int THREADS = 256;

/* The grid is rows by parts of a row. */
KERNEL(THREADS, 1) void gate(ps_gpu_gate_args args)
{
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    allow_next_kernel();
    await_earlier_kernels();
    if (column >= args.width)
        return;
    const float logit = floats_of_row(args.input, row)[args.op.input_column + column / args.op.run];
    const Element element(args.output, row, column, args.output_for_narrow);
    element.set(element.get() * sigmoid_of(logit));
}

/* The grid is spans by parts of a row. */
KERNEL(THREADS, 1) void pool(ps_gpu_pool_args args)
{
    const ps_gpu_span span = args.spans[blockIdx.x];
    const int column = blockIdx.y * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (span.n_outputs == 0 || column >= args.width)
        return;
    const int first = span.first_row + (args.pooling == PS_POOLING_LAST ? span.n_rows - 1 : 0);
    const int count = args.pooling == PS_POOLING_MEAN ? span.n_rows : 1;
    float sum = 0;
#pragma unroll 16
    for (int row = first; row < first + count; row++)
        sum += floats_of_row(args.input, row)[column];
    args.pooled[(size_t)span.first_output * args.width + column] = sum / count;
}

} // namespace

void ps_gpu_norm_rows(ps_gpu_device *device, const ps_gpu_product_args *args)
{
    launch(device,
           is_short_row(args->input) ? norm_into_rows<FUSED_NORM_QUADS>
                                     : norm_into_rows<LONG_NORM_QUADS>,
           dim3(args->n_rows), NORM_THREADS, 0,
           NormArgs{*args, ps_gpu_is_narrow(args->kind, args->n_rows)});
}

void ps_gpu_gate(ps_gpu_device *device, const ps_gpu_gate_args *args, int32_t n_rows)
{
    launch(device, gate, dim3(n_rows, PS_CEIL_DIV(args->width, THREADS)), THREADS, 0, *args);
}

void ps_gpu_pool(ps_gpu_device *device, const ps_gpu_pool_args *args, int32_t n_spans)
{
    launch(device, pool, dim3(n_spans, PS_CEIL_DIV(args->width, THREADS)), THREADS, 0, *args);
}
