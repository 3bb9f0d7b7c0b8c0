/* Mamba-2's mixer and the gated delta net. Short spans are convolved and scanned in one launch,
 * where each block convolves the columns that it needs. Long ones are convolved first, side by
 * side, and then scanned. Mamba's scan also gates. A delta net's gate needs the norm of a whole
 * head, which several blocks scan, so it is a launch of its own. */
#include "backends/gpu/kernels/mixer.cuh"

namespace
{

constexpr int FUSED_CHUNK = 4, SCAN_CHUNK = 8;

/* The grid is blocks of channels by spans. */
template <class State>
KERNEL(SCAN_THREADS, State::SIZE > 128 ? 2 : 4)
void mix_short_spans(ps_gpu_mixer_args args)
{
    using Block = ScanBlock<State, FUSED_CHUNK>;
    constexpr int OWN = PS_CEIL_DIV(Block::ROW_FLOATS, SCAN_THREADS);
    SHARED(typename Block::Row[FUSED_CHUNK], rows);
    SHARED(typename Block::Sums, sums);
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
        float z[1] = {};
        if (!State::IS_DELTA)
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
        block.scan(rows, first, sums, z, !State::IS_DELTA);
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

template <class State>
struct ScanMemory {
    using Block = ScanBlock<State, SCAN_CHUNK>;
    static constexpr int STAGES = State::SIZE > 128 ? 2 : 3;
    typename Block::Row stages[STAGES][SCAN_CHUNK];
    typename Block::Sums sums;
};

/* The grid is blocks of channels by spans. */
template <class State, bool GATES>
KERNEL(SCAN_THREADS, 2)
void scan_rows(ps_gpu_mixer_args args)
{
    using Block = typename ScanMemory<State>::Block;
    constexpr int STAGES = ScanMemory<State>::STAGES, PIECES = Block::ROW_FLOATS / 4;
    constexpr int OWN = PS_CEIL_DIV(PIECES, SCAN_THREADS);
    auto &memory = *reinterpret_cast<ScanMemory<State> *>(dynamic_shared());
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

constexpr int GATED_HEADS = ROW_THREADS / TEAM;

/* A delta net's. The grid is rows by runs of heads, and a team takes a head. */
KERNEL(ROW_THREADS, 1) void norm_and_gate_heads(ps_gpu_mixer_args args)
{
    constexpr int OWN = PS_MAX_HEAD_SIZE / TEAM;
    allow_next_kernel();
    const int row = blockIdx.x, head = blockIdx.y * GATED_HEADS + team_index();
    const int size = args.shape.op.head_size, first = head * size;
    if (head >= args.shape.op.n_heads)
        return;
    const auto load = [&](const float *of_head, float(&to)[OWN]) {
#pragma unroll
        for (int i = 0; i < OWN; i++)
            to[i] = i * TEAM + team_lane() < size ? of_head[i * TEAM + team_lane()] : 0;
    };
    float weight[OWN], y[OWN], z[OWN], squares = 0;
    load(args.head_norm.weight, weight);
    await_earlier_kernels();
    load(floats_of_row(args.scanned, row) + first, y);
    load(floats_of_row(args.input, row) + first, z);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        squares = fmaf(y[i], y[i], squares);
    const float gain = rsqrtf(reduce_lanes(squares, TEAM, Sum()) / size + args.head_norm.epsilon);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (i * TEAM + team_lane() < size)
            Element(args.output, row, first + i * TEAM + team_lane(), args.output_for_narrow)
                .set(y[i] * gain * weight[i] * activate(PS_ACTIVATION_SILU, z[i]));
}

template <class State>
void launch_stages(ps_gpu_device *device, const ps_gpu_mixer_args &args, unsigned stages)
{
    const ps_gpu_mixer_shape &shape = args.shape;
    const dim3 scan_grid(shape.op.n_heads * shape.head_blocks, args.n_spans);
    const bool is_fused = stages == (PS_STAGE_CONVOLVE | PS_STAGE_SCAN | PS_STAGE_GATE);
    if (is_fused && args.longest_span <= PS_SHORT_SPAN_ROWS) {
        launch(device, mix_short_spans<State>, scan_grid, SCAN_THREADS, 0, args);
        return;
    }
    if (stages & PS_STAGE_CONVOLVE) {
        const dim3 grid(PS_CEIL_DIV(args.longest_span + PS_MAX_TENTATIVE_ROWS, CONVOLVE_ROWS),
                        PS_CEIL_DIV(shape.convolved_width, ROW_THREADS), args.n_spans);
        launch(device, convolve_rows, grid, ROW_THREADS, 0, args);
    }
    if (stages & PS_STAGE_SCAN)
        launch(device, is_fused ? scan_rows<State, !State::IS_DELTA> : scan_rows<State, false>,
               scan_grid, SCAN_THREADS, sizeof(ScanMemory<State>), args);
}

template <template <int> class State>
void convolve_and_scan(ps_gpu_device *device, const ps_gpu_mixer_args &args, unsigned stages)
{
    if (args.shape.padded_state_size == 128)
        launch_stages<State<128>>(device, args, stages);
    else
        launch_stages<State<256>>(device, args, stages);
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
    const ps_gpu_mixer_shape &shape = args->shape;
    if (shape.op.kind == PS_MIXER_MAMBA) {
        convolve_and_scan<MambaState>(device, *args, stages);
        if (stages == PS_STAGE_GATE)
            launch(device, gate_rows,
                   dim3(args->n_rows, PS_CEIL_DIV(shape.inner_width, ROW_THREADS)), ROW_THREADS, 0,
                   *args);
        return;
    }
    if (stages & PS_STAGE_SCAN)
        ps_gpu_begin_stage(device, PS_STAGE_SCAN);
    convolve_and_scan<DeltaState>(device, *args, stages);
    if (stages & PS_STAGE_GATE) {
        ps_gpu_begin_stage(device, PS_STAGE_GATE);
        launch(device, norm_and_gate_heads,
               dim3(args->n_rows, PS_CEIL_DIV(shape.op.n_heads, GATED_HEADS)), ROW_THREADS, 0,
               *args);
    }
}
