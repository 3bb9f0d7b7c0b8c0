/* Mamba-2's mixer and the gated delta net, by the plain recurrence. Short spans are convolved and
 * scanned in one launch, where each block convolves the columns that it needs. Long ones are
 * convolved first, side by side, and then scanned. Mamba's scan also gates. A delta net's gate
 * needs the norm of a whole head, which several blocks scan, so it is a launch of its own. */
#include "backends/gpu/kernels/mixer.cuh"

namespace
{

constexpr int FUSED_CHUNK = 4, SCAN_CHUNK = 8;

template <class State>
struct FusedMemory {
    using Block = ScanBlock<State, FUSED_CHUNK>;
    typename Block::Row rows[FUSED_CHUNK];
    typename Block::Sums sums;
};

/* Plain decoding: one row, which the state is ready for. Its time is that of its instructions, one
 * after another, so it has next to no branches: every team convolves x and the step, though only
 * the first one's are used. Gives false, and writes nothing, if the state lags. */
template <class State>
DEVICE_FN bool mix_one_row(MixerSpan span, FusedMemory<State> &memory)
{
    using Block = typename FusedMemory<State>::Block;
    constexpr int X = 2 * State::SIZE / SCAN_THREADS; /* a thread's columns of B and C come first */
    static_assert(Block::TEAMS <= FUSED_CHUNK, "each team has a Row");
    const ps_gpu_mixer_args &args = span.args;
    Block block(span);
    ConvolvedColumn columns[X + 1];
#pragma unroll
    for (int i = 0; i < X; i++)
        columns[i] = block.own_column(i * SCAN_THREADS);
    columns[X] = ConvolvedColumn::of_x(args, block.head, block.channel);
    float *ring = span.ring(span.slot);
    unsigned ring_row = span.ring_index(span.first_position - HISTORY) * args.shape.ring_width;
#pragma unroll
    for (int at = 0; at < HISTORY; at++) {
#pragma unroll
        for (ConvolvedColumn &column : columns)
            column.window[at] = ring[ring_row + column.source];
        ring_row += args.shape.ring_width;
        ring_row =
            ring_row == unsigned(ring_rows(args.shape) * args.shape.ring_width) ? 0 : ring_row;
    }
    const ConvolvedColumn of_step = ConvolvedColumn::of_step(args, block.head, 0);
    const unsigned strength_source = of_step.source + args.shape.op.n_heads;
    block.finish_loading();
    const float *input = floats_of_row(args.input, span.first_row);
    const float *inputs = input + args.shape.inner_width;
    float *output = floats_of_row(args.scanned, span.first_row) + columns[X].source;
    await_earlier_kernels();
    if (span.start < span.first_position) /* only now, or the loads would wait for the lag */
        return false;

    const float raw_step = inputs[of_step.source];
    const float raw_strength = State::IS_DELTA ? inputs[strength_source] : 0;
    float raw[X + 1];
#pragma unroll
    for (int i = 0; i <= X; i++)
        raw[i] = inputs[columns[i].source];
    const float gate = State::IS_DELTA ? 1 : silu(input[columns[X].source]);
    allow_next_kernel(); /* no sooner, or its weights' loads would hold up these */
    auto &row = memory.rows[0], &own_row = memory.rows[team_index()];
#pragma unroll
    for (int i = 0; i < X; i++)
        reinterpret_cast<float *>(&row)[i * SCAN_THREADS + threadIdx.x] =
            columns[i].convolve(raw[i]);
    own_row.x[team_lane()] = columns[X].convolve(raw[X]);
    const float step = of_step.step_of(args.shape.op, raw_step), decay = of_step.decay_of(step);
    const float strength = State::IS_DELTA ? sigmoid_of(raw_strength) : 0;
    float *step_floats = &own_row.step;
    if (team_lane() < STEP_FLOATS)
        step_floats[team_lane()] = team_lane() == 0 ? step : team_lane() == 1 ? decay : strength;
    __syncthreads();
    if constexpr (State::IS_DELTA) {
        State::template scale_keys_and_queries<FUSED_CHUNK>(&row, args.shape.op.state_size);
        __syncthreads();
    }
    block.state.template update<1>(&row, memory.sums.of_rows);
    block.store(span.slot);
    __syncthreads();
    if (team_index() == 0 && block.output >= 0)
        *output = block.y_of(row, memory.sums.of_rows[0]) * gate;
#pragma unroll
    for (int i = 0; i <= X; i++)
        if (columns[i].is_kept() && (i < X ? block.starts_group : team_index() == 1))
            ring[ring_row + columns[i].source] = raw[i];
    if (block.starts_head && threadIdx.x == 2 * TEAM) {
        ring[ring_row + of_step.source] = raw_step;
        if (State::IS_DELTA)
            ring[ring_row + strength_source] = raw_strength;
    }
    return true;
}

/* The ring's rows are scanned before the wait. */
template <class State>
DEVICE_FN void mix_rows(MixerSpan span, FusedMemory<State> &memory)
{
    using Block = typename FusedMemory<State>::Block;
    constexpr int OWN = PS_CEIL_DIV(Block::ROW_FLOATS, SCAN_THREADS), LAST = OWN - 1;
    Block block(span);
    ConvolvedColumn columns[OWN];
    bool keeps[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        columns[i] = block.own_column(i * SCAN_THREADS);
        keeps[i] = columns[i].is_kept() && block.owns(i * SCAN_THREADS + threadIdx.x);
    }
    block.finish_loading();
    block.clear_at_start();
#pragma unroll
    for (ConvolvedColumn &column : columns)
        column.begin(span, span.start);

#pragma unroll 1
    for (int first = span.start, end; first < span.end; first = end) {
        const bool is_new = first >= span.first_position;
        end = min(first + FUSED_CHUNK, is_new ? span.end : span.first_position);
        if (first == span.first_position)
            await_earlier_kernels();
        float raw[FUSED_CHUNK][OWN] = {}, z[1] = {};
#pragma unroll
        for (int row = 0; row < FUSED_CHUNK && first + row < end; row++) {
            const float *from = span.raw_row(first + row);
#pragma unroll
            for (int i = 0; i < OWN; i++)
                raw[row][i] = from[columns[i].source];
        }
        if (!State::IS_DELTA)
            block.load_gates(first, end, z);
        if (first > span.start)
            __syncthreads();
#pragma unroll 1
        for (int row = 0; row < end - first; row++) {
            float *to = reinterpret_cast<float *>(memory.rows + row) + threadIdx.x;
#pragma unroll
            for (int i = 0; i < LAST; i++)
                to[i * SCAN_THREADS] = columns[i].convolve(raw[0][i]);
            if (LAST * SCAN_THREADS + (int)threadIdx.x < Block::ROW_FLOATS)
                to[LAST * SCAN_THREADS] = columns[LAST].next(span.args.shape.op, raw[0][LAST]);
            float *ring_row = span.ring_row(span.slot, first + row);
#pragma unroll
            for (int i = 0; i < OWN; i++)
                if (is_new && keeps[i])
                    ring_row[columns[i].source] = raw[0][i];
#pragma unroll
            for (int i = OWN; i < FUSED_CHUNK * OWN; i++)
                raw[i / OWN - 1][i % OWN] = raw[i / OWN][i % OWN];
        }
        __syncthreads();
        block.scan(memory.rows, first, end, memory.sums, z, !State::IS_DELTA);
    }
    block.clear_lags();
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (span.save_position && keeps[i])
            columns[i].keep_for_snapshot(span);
}

/* The grid is blocks of channels by spans. */
template <class State>
KERNEL(SCAN_THREADS, State::SIZE > 128 ? 2
                     : State::IS_DELTA ? 4
                                       : 5)
void mix_short_spans(ps_gpu_mixer_args args)
{
    SHARED(FusedMemory<State>, memory);
    const MixerSpan span(args, blockIdx.y);
    const bool is_plain = (span.n_rows == 1) & (span.first_position >= HISTORY) &
                          !(span.n_accepted | span.n_tentative | span.save_position);
    if (is_plain && mix_one_row(span, memory))
        return;
    allow_next_kernel();
    if (span.n_rows > 0)
        mix_rows(span, memory);
}

constexpr int ROW_THREADS = 256, CONVOLVE_ROWS = 16;

/* The grid is runs of rows by columns by spans. Only the first run reads the ring: it also takes
 * the rows before the span's own. */
KERNEL(ROW_THREADS, 2) void convolve_rows(ps_gpu_mixer_args args)
{
    allow_next_kernel();
    MixerSpan span(args, blockIdx.z);
    const int first = span.first_position + blockIdx.x * CONVOLVE_ROWS;
    const int index = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (first >= span.end)
        return;
    ConvolvedColumn column = column_at(args, index);
    span.include_lag(0);
    const auto convolve = [&](int position, float raw) {
        if (index < args.shape.convolved_width)
            span.convolved_row(position)[index] = column.next(args.shape.op, raw);
    };
    await_earlier_kernels();
    const int start = blockIdx.x == 0 ? span.start : first;
    column.begin(span, start);
    float raw[CONVOLVE_ROWS];
#pragma unroll
    for (int row = 0; row < CONVOLVE_ROWS; row++)
        raw[row] = column.read(span, first + row);
#pragma unroll 1
    for (int position = start; position < first; position++)
        convolve(position, column.read(span, position));
#pragma unroll
    for (int row = 0; row < CONVOLVE_ROWS; row++)
        if (first + row < span.end)
            convolve(first + row, raw[row]);
    if (blockIdx.x > 0)
        return;
    __syncthreads(); /* a step and its decay read the same column of the ring */
    if (column.is_kept()) {
        column.keep_for_snapshot(span);
        column.keep(span, span.slot, max(span.committed - HISTORY, first), span.end);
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
    MixerSpan span(args, blockIdx.y);
    if (span.n_rows == 0)
        return;
    Block block(span);
    block.finish_loading();
    block.clear_at_start();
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
        const int end = min(first + SCAN_CHUNK, span.end);
        float z[SCAN_CHUNK / Block::TEAMS] = {};
        if (GATES)
            block.load_gates(first, end, z);
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        block.scan(memory.stages[chunk % STAGES], first, end, memory.sums, z, GATES);
    }
    block.clear_lags();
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
            silu(static_cast<float *>(args.input.data)[row * args.input.pitch + column]);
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
                .set(y[i] * gain * weight[i] * silu(z[i]));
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
        const dim3 grid(PS_CEIL_DIV(args.longest_span, CONVOLVE_ROWS),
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
    shape.ring_width = PS_ROUND_UP(ps_ring_width(op), 4);
    shape.head_blocks = PS_CEIL_DIV(op->head_size, SCAN_CHANNELS);
    shape.padded_state_size = op->state_size <= 128 ? 128 : 256;
    const int n_channels = op->n_heads * shape.head_blocks * SCAN_CHANNELS;
    shape.convolved_width =
        n_channels + op->n_groups * 2 * shape.padded_state_size + op->n_heads * STEP_FLOATS;
    shape.scan_floats = (size_t)n_channels * shape.padded_state_size;
    const size_t ring_floats = (size_t)ring_rows(shape) * shape.ring_width;
    shape.state_floats =
        shape.scan_floats + PS_ROUND_UP(ring_floats + n_channels / SCAN_CHANNELS, 64);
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
