/* What the mixer's kernels share: the convolution of one column, and the scan of one block.
 * A row gets the same bits from every kernel because they all use these. */
#ifndef PS_BACKENDS_GPU_MIXER_CUH
#define PS_BACKENDS_GPU_MIXER_CUH

#include "backends/gpu/kernels/mixer_states.cuh"
#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/rows.cuh"

constexpr int HISTORY = PS_CONV_TAPS - 1;

/* A span's positions, and where its rows are. */
struct MixerSpan : ps_gpu_span {
    const ps_gpu_mixer_args &args;
    int index;
    int start, end; /* it starts with the accepted rows of the span before */

    DEVICE_FN MixerSpan(const ps_gpu_mixer_args &of, int at)
        : ps_gpu_span(of.spans[at]), args(of), index(at), start(first_position - n_accepted),
          end(first_position + n_rows)
    {
    }

    DEVICE_FN float *state(int which) const
    {
        return args.states + which * args.state_stride;
    }

    DEVICE_FN float *ring_row(int which, int position) const
    {
        return state(which) + args.shape.scan_floats +
               position % PS_RING_ROWS * args.shape.ring_width;
    }

    DEVICE_FN float *row_of(const ps_gpu_buffer &buffer, int position) const
    {
        return static_cast<float *>(buffer.data) +
               (size_t)(first_row + position - first_position) * buffer.pitch;
    }

    /* All of a row but z, as the product gave them, in this step or an earlier one. */
    DEVICE_FN const float *raw_row(int position) const
    {
        return position < first_position ? ring_row(slot, position)
                                         : row_of(args.input, position) + args.shape.inner_width;
    }

    DEVICE_FN float *convolved_row(int position) const
    {
        const size_t row =
            first_row + (index + 1) * PS_MAX_TENTATIVE_ROWS + position - first_position;
        return args.convolved + row * args.shape.convolved_width;
    }
};

DEVICE_FN int first_group_column(const ps_gpu_mixer_shape &shape)
{
    return shape.op.n_heads * shape.head_blocks * SCAN_CHANNELS;
}

DEVICE_FN int first_step_column(const ps_gpu_mixer_shape &shape)
{
    return shape.convolved_width - shape.op.n_heads * STEP_FLOATS;
}

/* One column of the convolved rows, position after position. */
struct ConvolvedColumn {
    enum Kind { PADDING, CONVOLVED, STEP, DECAY, STRENGTH };
    Kind kind = PADDING;
    int source = 0;                          /* in a raw row */
    float bias = 0, taps[PS_CONV_TAPS] = {}; /* a decay has the rate as its first tap */
    float window[HISTORY] = {};

    DEVICE_FN void locate(const ps_gpu_mixer_shape &shape, int column)
    {
        const ps_mixer_op &op = shape.op;
        if (column < first_group_column(shape)) {
            const int padded_size = shape.head_blocks * SCAN_CHANNELS,
                      channel = column % padded_size;
            kind = channel < op.head_size ? CONVOLVED : PADDING;
            source = column / padded_size * op.head_size + channel;
        } else if (column < first_step_column(shape)) {
            const int vector = (column - first_group_column(shape)) / shape.padded_state_size;
            const int element = (column - first_group_column(shape)) % shape.padded_state_size;
            kind = element < op.state_size ? CONVOLVED : PADDING;
            source = shape.inner_width + (vector % 2 * op.n_groups + vector / 2) * op.state_size +
                     element;
        } else if (column < shape.convolved_width) {
            const int index = column - first_step_column(shape);
            kind = index % STEP_FLOATS == 0 ? STEP : index % STEP_FLOATS == 1 ? DECAY : PADDING;
            source = shape.conv_width + index / STEP_FLOATS;
            if (index % STEP_FLOATS == 2 && op.kind == PS_MIXER_DELTA) {
                kind = STRENGTH;
                source += op.n_heads;
            }
        }
    }

    /* At the span's start it reads nothing that this step writes. */
    DEVICE_FN void begin(const MixerSpan &span, int column, int position)
    {
        const ps_gpu_mixer_args &args = span.args;
        locate(args.shape, column);
        if (kind == CONVOLVED) {
            bias = args.conv_bias[source];
#pragma unroll
            for (int tap = 0; tap < PS_CONV_TAPS; tap++)
                taps[tap] = args.taps[tap * args.shape.conv_width + source];
#pragma unroll
            for (int i = 0; i < HISTORY; i++)
                window[i] = read(span, position - HISTORY + i);
        } else if (kind == STEP || kind == DECAY) {
            bias = args.step_bias[source - args.shape.conv_width];
            taps[0] = args.rate[source - args.shape.conv_width];
        }
    }

    DEVICE_FN float read(const MixerSpan &span, int position) const
    {
        return kind == PADDING || position < 0 || position >= span.end
                   ? 0
                   : span.raw_row(position)[source];
    }

    DEVICE_FN float next(const ps_mixer_op &op, float raw)
    {
        if (kind == STEP || kind == DECAY) {
            raw += bias;
            const float step =
                fminf(op.max_step, fmaxf(op.min_step, raw > 20 ? raw : log1pf(expf(raw))));
            return kind == STEP ? step : expf(taps[0] * step);
        }
        if (kind == STRENGTH)
            return sigmoid_of(raw);
        float sum = fmaf(taps[HISTORY], raw, bias);
#pragma unroll
        for (int i = 0; i < HISTORY; i++) {
            sum = fmaf(taps[i], window[i], sum);
            window[i] = i + 1 < HISTORY ? window[i + 1] : raw;
        }
        return activate(PS_ACTIVATION_SILU, sum);
    }

    /* Writes the rings. One thread does so for a column, after it has read all that it needs. */
    DEVICE_FN void keep(const MixerSpan &span) const
    {
        if (kind == PADDING || kind == DECAY)
            return;
#pragma unroll 1
        for (int position = max(span.save_position - HISTORY, 0); position < span.save_position;
             position++)
            span.ring_row(span.save_to, position)[source] = read(span, position);
#pragma unroll 1
        for (int position = max(span.end - span.n_tentative - HISTORY, span.first_position);
             position < span.end; position++)
            span.ring_row(span.slot, position)[source] = read(span, position);
    }
};

/* 32 channels of one head, with their S in registers, as a MambaState or a DeltaState. Rows come
 * through shared memory, a chunk at a time. Each updates S by itself, in float32, so neither a
 * chunk's bounds nor a span's change a bit. */
template <class State, int CHUNK>
struct ScanBlock {
    static constexpr int SIZE = State::SIZE, QUADS = State::QUADS, TEAMS = SCAN_THREADS / TEAM;
    static_assert(SCAN_CHANNELS == TEAM && CHUNK % TEAMS == 0, "a team finishes a row");
    using Row = ScanRow<SIZE>;
    static constexpr int ROW_FLOATS = sizeof(Row) / sizeof(float);

    struct alignas(16) Sums {
        typename State::Parts of_rows[CHUNK];
    };

    const MixerSpan &span;
    int head, group;
    int output; /* the column that this thread finishes, or -1 */
    float skip;
    State state;

    /* It reads nothing that this step writes. */
    DEVICE_FN explicit ScanBlock(const MixerSpan &of)
        : span(of), head(blockIdx.x / of.args.shape.head_blocks)
    {
        const ps_mixer_op &op = of.args.shape.op;
        const int channel = blockIdx.x % of.args.shape.head_blocks * SCAN_CHANNELS + team_lane();
#pragma unroll
        for (int i = 0; i < State::CHANNELS * QUADS; i++)
            state.values[i / QUADS][i % QUADS] =
                of.start ? load_once(stored(of.slot, i)) : make_float4(0, 0, 0, 0);
        group = groups_cycle() ? head % op.n_groups : head / (op.n_heads / op.n_groups);
        output = channel < op.head_size ? head * op.head_size + channel : -1;
        skip = State::IS_DELTA ? 0 : of.args.skip[head];
    }

    DEVICE_FN bool groups_cycle() const
    {
        return State::IS_DELTA && span.args.shape.op.groups_cycle;
    }

    DEVICE_FN float4 *stored(int which, int quad) const
    {
        return reinterpret_cast<float4 *>(span.state(which)) +
               (blockIdx.x * State::CHANNELS * QUADS + quad) * SCAN_THREADS + thread_here();
    }

    DEVICE_FN void store(int which) const
    {
#pragma unroll
        for (int i = 0; i < State::CHANNELS * QUADS; i++)
            *stored(which, i) = state.values[i / QUADS][i % QUADS];
    }

    /* Where a float of a Row is in a convolved row; past a Row's end, past that row's. */
    DEVICE_FN int column_of(int index) const
    {
        const ps_gpu_mixer_shape &shape = span.args.shape;
        if (index < 2 * SIZE)
            return first_group_column(shape) + group * 2 * SIZE + index;
        if (index < 2 * SIZE + SCAN_CHANNELS)
            return blockIdx.x * SCAN_CHANNELS + index - 2 * SIZE;
        return index < ROW_FLOATS
                   ? first_step_column(shape) + head * STEP_FLOATS + index % STEP_FLOATS
                   : shape.convolved_width;
    }

    /* Whether no earlier block has that column too. */
    DEVICE_FN bool owns(int index) const
    {
        const ps_gpu_mixer_shape &shape = span.args.shape;
        const bool starts_head = (int)blockIdx.x == head * shape.head_blocks;
        const int group_stride = groups_cycle() ? 1 : shape.op.n_heads / shape.op.n_groups;
        if (index < 2 * SIZE)
            return starts_head && head == group * group_stride;
        return starts_head || index < 2 * SIZE + SCAN_CHANNELS;
    }

    DEVICE_FN void update_chunk(const Row *rows, int first, Sums &sums)
    {
        const int committed = span.end - span.n_tentative;
        const bool saves = span.save_position > first && span.save_position <= first + CHUNK;
        const bool would_spill = is_rdna() && SIZE > 128;
        if (first + CHUNK < committed && !saves && !would_spill) {
            state.template update<CHUNK>(rows, sums.of_rows);
            return;
        }
#pragma unroll 1
        for (int i = 0; i < min(CHUNK, span.end - first); i++) {
            state.template update<1>(rows + i, sums.of_rows + i);
            if (first + i + 1 == committed)
                store(span.slot);
            if (first + i + 1 == span.save_position)
                store(span.save_to);
        }
    }

    DEVICE_FN bool has_output(int position) const
    {
        return output >= 0 && position >= span.first_position && position < span.end;
    }

    /* Apart from `scan`, so that a caller can hide the time that the loads take. */
    DEVICE_FN void load_gates(int first, float (&z)[CHUNK / TEAMS]) const
    {
#pragma unroll
        for (int i = 0; i < CHUNK / TEAMS; i++) {
            const int position = first + i * TEAMS + team_index();
            z[i] = has_output(position) ? span.row_of(span.args.input, position)[output] : 0;
        }
    }

    /* The chunk from position `first` on. A barrier must come between two calls. */
    DEVICE_FN void scan(Row *rows, int first, Sums &sums, const float (&z)[CHUNK / TEAMS],
                        bool gates)
    {
        if constexpr (State::IS_DELTA) {
            State::template scale_keys_and_queries<CHUNK>(rows, span.args.shape.op.state_size);
            __syncthreads();
        }
        update_chunk(rows, first, sums);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < CHUNK / TEAMS; i++) {
            const int row = i * TEAMS + team_index();
            if (!has_output(first + row))
                continue;
            float quarters[4] = {};
#pragma unroll
            for (int part = 0; part < State::PARTS; part++)
                quarters[part % 4] += sums.of_rows[row][part][team_lane()];
            const float y = fmaf(skip, rows[row].x[team_lane()],
                                 (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]));
            span.row_of(span.args.scanned, first + row)[output] =
                gates ? y * activate(PS_ACTIVATION_SILU, z[i]) : y;
        }
    }
};

#endif
