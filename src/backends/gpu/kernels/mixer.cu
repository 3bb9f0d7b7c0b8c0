/* Mamba-2's mixer. Short spans take all its stages in one launch, where each block convolves the
 * columns that it needs. Long ones are convolved first, side by side, and then scanned. */
#include "backends/gpu/kernels/mixer.cuh"

namespace
{

constexpr int FUSED_CHUNK = 4, SCAN_CHUNK = 8;

/* The grid is blocks of channels by spans. */
template <int SIZE>
KERNEL(SCAN_THREADS, SIZE > 128 ? 2 : 4)
void mix_short_spans(ps_gpu_mixer_args args)
{
    using Block = ScanBlock<SIZE, FUSED_CHUNK>;
    constexpr int OWN = PS_CEIL_DIV(Block::ROW_FLOATS, SCAN_THREADS);
    __shared__ typename Block::Row rows[FUSED_CHUNK];
    __shared__ typename Block::Sums sums;
    allow_next_kernel();
    const MixerSpan span(args, blockIdx.y);
    if (span.n_rows == 0)
        return;
    Block block(span);
    ConvolvedColumn columns[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        columns[i].begin(span, block.column_of(i * SCAN_THREADS + threadIdx.x), span.start);
    await_earlier_kernels();

#pragma unroll 1
    for (int first = span.start; first < span.end; first += FUSED_CHUNK) {
        float z[1];
        block.load_gates(first, z);
        if (first > span.start)
            __syncthreads();
#pragma unroll 1
        for (int row = 0; row < min(FUSED_CHUNK, span.end - first); row++) {
            float raw[OWN];
#pragma unroll
            for (int i = 0; i < OWN; i++)
                raw[i] = columns[i].read(span, first + row);
#pragma unroll
            for (int i = 0; i < OWN; i++)
                if (i * SCAN_THREADS + (int)threadIdx.x < Block::ROW_FLOATS)
                    reinterpret_cast<float *>(rows + row)[i * SCAN_THREADS + threadIdx.x] =
                        columns[i].next(args.shape.op, raw[i]);
        }
        __syncthreads();
        block.scan(rows, first, sums, z, true);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (block.owns(i * SCAN_THREADS + threadIdx.x))
            columns[i].keep(span);
}

constexpr int ROW_THREADS = 256, CONVOLVE_ROWS = 16;
static_assert(CONVOLVE_ROWS >= PS_MAX_TENTATIVE_ROWS + HISTORY,
              "only the first run reads the ring");

/* The grid is runs of rows by columns by spans. */
KERNEL(ROW_THREADS, 2) void convolve_rows(ps_gpu_mixer_args args)
{
    allow_next_kernel();
    const MixerSpan span(args, blockIdx.z);
    const int first = span.start + blockIdx.x * CONVOLVE_ROWS;
    const int index = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (first >= span.end)
        return;
    await_earlier_kernels();
    ConvolvedColumn column;
    column.begin(span, index, first);
    float raw[CONVOLVE_ROWS];
#pragma unroll
    for (int row = 0; row < CONVOLVE_ROWS; row++)
        raw[row] = column.read(span, first + row);
#pragma unroll
    for (int row = 0; row < CONVOLVE_ROWS; row++)
        if (first + row < span.end && index < args.shape.convolved_width)
            span.convolved_row(first + row)[index] = column.next(args.shape.op, raw[row]);
    if (blockIdx.x == 0) {
        __syncthreads(); /* a step and its decay read the same column of the ring */
        column.keep(span);
    }
}

template <int SIZE>
struct ScanMemory {
    using Block = ScanBlock<SIZE, SCAN_CHUNK>;
    static constexpr int STAGES = SIZE > 128 ? 2 : 3;
    typename Block::Row stages[STAGES][SCAN_CHUNK];
    typename Block::Sums sums;
};

/* The grid is blocks of channels by spans. */
template <int SIZE, bool GATES>
KERNEL(SCAN_THREADS, 2)
void scan_rows(ps_gpu_mixer_args args)
{
    using Block = typename ScanMemory<SIZE>::Block;
    constexpr int STAGES = ScanMemory<SIZE>::STAGES, PIECES = Block::ROW_FLOATS / 4;
    constexpr int OWN = PS_CEIL_DIV(PIECES, SCAN_THREADS);
    auto &memory = *reinterpret_cast<ScanMemory<SIZE> *>(dynamic_shared());
    allow_next_kernel();
    const MixerSpan span(args, blockIdx.y);
    if (span.n_rows == 0)
        return;
    Block block(span);
    await_earlier_kernels();

    const auto fetch = [&](int chunk) {
        const int first = span.start + chunk * SCAN_CHUNK;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int piece = i * SCAN_THREADS + threadIdx.x;
            const float *from = span.convolved_row(first) + block.column_of(piece * 4);
#pragma unroll
            for (int row = 0; row < SCAN_CHUNK; row++)
                if (piece < PIECES && first + row < span.end)
                    copy_async(reinterpret_cast<float4 *>(&memory.stages[chunk % STAGES][row]) +
                                   piece,
                               from + row * args.shape.convolved_width);
        }
        end_copy_batch();
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++)
        fetch(chunk);
#pragma unroll 1
    for (int chunk = 0, first = span.start; first < span.end; chunk++, first += SCAN_CHUNK) {
        float z[SCAN_CHUNK / Block::TEAMS] = {};
        if (GATES)
            block.load_gates(first, z);
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        block.scan(memory.stages[chunk % STAGES], first, memory.sums, z, GATES);
    }
}

/* The grid is rows by columns. */
KERNEL(ROW_THREADS, 1) void gate_rows(ps_gpu_mixer_args args)
{
    const size_t row = blockIdx.x;
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    allow_next_kernel();
    await_earlier_kernels();
    if (column < args.shape.inner_width)
        static_cast<float *>(args.output.data)[row * args.output.pitch + column] *=
            activate(PS_ACTIVATION_SILU,
                     static_cast<float *>(args.input.data)[row * args.input.pitch + column]);
}

template <int SIZE>
void launch_stages(ps_gpu_device *device, const ps_gpu_mixer_args &args, unsigned stages)
{
    const ps_gpu_mixer_shape &shape = args.shape;
    const dim3 scan_grid(shape.op.n_heads * shape.head_blocks, args.n_spans);
    const bool is_fused = stages == (PS_STAGE_CONVOLVE | PS_STAGE_SCAN | PS_STAGE_GATE);
    if (is_fused && args.longest_span <= PS_SHORT_SPAN_ROWS) {
        launch(device, mix_short_spans<SIZE>, scan_grid, SCAN_THREADS, 0, args);
        return;
    }
    if (stages & PS_STAGE_CONVOLVE) {
        const dim3 grid(PS_CEIL_DIV(args.longest_span + PS_MAX_TENTATIVE_ROWS, CONVOLVE_ROWS),
                        PS_CEIL_DIV(shape.convolved_width, ROW_THREADS), args.n_spans);
        launch(device, convolve_rows, grid, ROW_THREADS, 0, args);
    }
    if (stages & PS_STAGE_SCAN)
        launch(device, is_fused ? scan_rows<SIZE, true> : scan_rows<SIZE, false>, scan_grid,
               SCAN_THREADS, sizeof(ScanMemory<SIZE>), args);
    if (stages == PS_STAGE_GATE)
        launch(device, gate_rows, dim3(args.n_rows, PS_CEIL_DIV(shape.inner_width, ROW_THREADS)),
               ROW_THREADS, 0, args);
}

} // namespace

ps_gpu_mixer_shape ps_gpu_mixer_shape_of(const ps_mixer_op *op)
{
    ps_gpu_mixer_shape shape = {};
    shape.op = *op;
    shape.inner_width = ps_mixer_inner_width(op);
    shape.conv_width = ps_mixer_conv_width(op);
    shape.ring_width = ps_ring_width(op);
    shape.head_blocks = PS_CEIL_DIV(op->head_size, SCAN_CHANNELS);
    shape.padded_state_size = op->state_size <= 128 ? 128 : 256;
    const int n_channels = op->n_heads * shape.head_blocks * SCAN_CHANNELS;
    shape.convolved_width =
        n_channels + op->n_groups * 2 * shape.padded_state_size + op->n_heads * STEP_FLOATS;
    shape.scan_floats = (size_t)n_channels * shape.padded_state_size;
    shape.state_floats = shape.scan_floats + PS_ROUND_UP(PS_RING_ROWS * shape.ring_width, 64);
    return shape;
}

void ps_gpu_mix(ps_gpu_device *device, const ps_gpu_mixer_args *args, unsigned stages)
{
    if (args->shape.padded_state_size == 128)
        launch_stages<128>(device, *args, stages);
    else
        launch_stages<256>(device, *args, stages);
}
