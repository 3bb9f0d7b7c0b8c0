/* The plain scan of one block. A row gets the same bits from both of mixer.cu's scans because they
 * use this. */
#ifndef PS_BACKENDS_GPU_MIXER_CUH
#define PS_BACKENDS_GPU_MIXER_CUH

#include "backends/gpu/kernels/mixer_span.cuh"

DEVICE_FN int first_group_column(const ps_gpu_mixer_shape &shape)
{
    return shape.op.n_heads * shape.head_blocks * SCAN_CHANNELS;
}

DEVICE_FN int first_step_column(const ps_gpu_mixer_shape &shape)
{
    return shape.convolved_width - shape.op.n_heads * STEP_FLOATS;
}

/* Of the convolved rows. */
DEVICE_FN ConvolvedColumn column_at(const ps_gpu_mixer_args &args, int column)
{
    const ps_gpu_mixer_shape &shape = args.shape;
    if (column < first_group_column(shape)) {
        const int padded_size = shape.head_blocks * SCAN_CHANNELS;
        return ConvolvedColumn::of_x(args, column / padded_size, column % padded_size);
    }
    if (column < first_step_column(shape)) {
        const int index = column - first_group_column(shape);
        const int vector = index / shape.padded_state_size;
        return ConvolvedColumn::of_b_or_c(args, vector / 2, vector % 2,
                                          index % shape.padded_state_size);
    }
    const int index = column - first_step_column(shape);
    return column < shape.convolved_width
               ? ConvolvedColumn::of_step(args, index / STEP_FLOATS, index % STEP_FLOATS)
               : ConvolvedColumn();
}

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

    MixerSpan &span;
    int head, group, channel;
    int output;                     /* the column that this thread finishes, or -1 */
    bool starts_head, starts_group; /* no earlier block has them */
    float skip;
    State state;

    /* It reads nothing that this step writes. */
    DEVICE_FN explicit ScanBlock(MixerSpan &of)
        : span(of), head(small_quotient(blockIdx.x, of.args.shape.head_blocks))
    {
        const ps_mixer_op &op = of.args.shape.op;
        channel = (blockIdx.x - head * of.args.shape.head_blocks) * SCAN_CHANNELS + team_lane();
#pragma unroll
        for (int i = 0; i < State::CHANNELS * QUADS; i++)
            state.values[i / QUADS][i % QUADS] = load_once(stored(of.slot, i));
        const int group_heads = small_quotient(op.n_heads, op.n_groups);
        const int quotient = small_quotient(head, groups_cycle() ? op.n_groups : group_heads);
        group = groups_cycle() ? head - quotient * op.n_groups : quotient;
        starts_head = channel < SCAN_CHANNELS;
        starts_group = starts_head && head == (groups_cycle() ? group : group * group_heads);
        output = channel < op.head_size ? head * op.head_size + channel : -1;
    }

    /* Apart from the constructor, since a load that all threads share is waited for at once. */
    DEVICE_FN void finish_loading()
    {
        skip = State::IS_DELTA ? 0 : span.args.skip[head];
        span.include_lag(blockIdx.x);
    }

    DEVICE_FN void clear_at_start()
    {
        if (span.start == 0)
            state = {};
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

    /* This scan leaves none. It comes after a barrier, before which all have read the slot's. */
    DEVICE_FN void clear_lags() const
    {
        if (threadIdx.x > 0)
            return;
        *span.lag(span.slot, blockIdx.x) = 0;
        if (span.save_position)
            *span.lag(span.save_to, blockIdx.x) = 0;
    }

    /* Where a float of a Row is in a convolved row. */
    DEVICE_FN int column_of(int index) const
    {
        const ps_gpu_mixer_shape &shape = span.args.shape;
        if (index < 2 * SIZE)
            return first_group_column(shape) + group * 2 * SIZE + index;
        if (index < 2 * SIZE + SCAN_CHANNELS)
            return blockIdx.x * SCAN_CHANNELS + index - 2 * SIZE;
        return first_step_column(shape) + head * STEP_FLOATS + index % STEP_FLOATS;
    }

    /* The floats of a Row from `first` on, one for each thread. */
    DEVICE_FN ConvolvedColumn own_column(int first) const
    {
        const ps_gpu_mixer_args &args = span.args;
        const int own = threadIdx.x;
        if (first < 2 * SIZE)
            return ConvolvedColumn::of_b_or_c(args, group, first >= SIZE, first % SIZE + own);
        if (own < SCAN_CHANNELS)
            return ConvolvedColumn::of_x(args, head, channel);
        return ConvolvedColumn::of_step(args, head, own - SCAN_CHANNELS);
    }

    /* Whether no earlier block has that float of a Row too. */
    DEVICE_FN bool owns(int index) const
    {
        return index < 2 * SIZE ? starts_group : starts_head || index < 2 * SIZE + SCAN_CHANNELS;
    }

    DEVICE_FN void update_chunk(const Row *rows, int first, int end, Sums &sums)
    {
        const bool saves = span.save_position > first && span.save_position <= end;
        const bool would_spill = is_rdna() && SIZE > 128;
        if (CHUNK > TEAMS && end < span.committed && !saves && !would_spill) {
            state.template update<CHUNK>(rows, sums.of_rows);
            return;
        }
#pragma unroll 1
        for (int i = 0; i < end - first; i++) {
            state.template update<1>(rows + i, sums.of_rows + i);
            if (first + i + 1 == span.committed)
                store(span.slot);
            if (first + i + 1 == span.save_position)
                store(span.save_to);
        }
    }

    DEVICE_FN bool has_output(int position, int end) const
    {
        return output >= 0 && position >= span.first_position && position < end;
    }

    /* Apart from `scan`, so that a caller can hide the time that the loads take. */
    DEVICE_FN void load_gates(int first, int end, float (&z)[CHUNK / TEAMS]) const
    {
#pragma unroll
        for (int i = 0; i < CHUNK / TEAMS; i++) {
            const int position = first + i * TEAMS + team_index();
            z[i] = has_output(position, end) ? span.row_of(span.args.input, position)[output] : 0;
        }
    }

    /* Of this lane's channel. */
    DEVICE_FN float y_of(const Row &row, const typename State::Parts &parts) const
    {
        float quarters[4] = {};
#pragma unroll
        for (int part = 0; part < State::PARTS; part++)
            quarters[part % 4] += parts[part][team_lane()];
        return fmaf(skip, row.x[team_lane()],
                    (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]));
    }

    /* The positions from `first` up to `end`. A barrier must come between two calls. */
    DEVICE_FN void scan(Row *rows, int first, int end, Sums &sums, const float (&z)[CHUNK / TEAMS],
                        bool gates)
    {
        if constexpr (State::IS_DELTA) {
            State::template scale_keys_and_queries<CHUNK>(rows, span.args.shape.op.state_size);
            __syncthreads();
        }
        update_chunk(rows, first, end, sums);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < CHUNK / TEAMS; i++) {
            const int row = i * TEAMS + team_index();
            if (has_output(first + row, end))
                span.row_of(span.args.scanned, first + row)[output] =
                    y_of(rows[row], sums.of_rows[row]) * (gates ? silu(z[i]) : 1);
        }
    }
};

#endif
