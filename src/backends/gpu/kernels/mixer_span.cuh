/* What all the mixer's kernels share: a span's rows and states, and the convolution of a column.
 *
 * Here a state's S may lag behind the rows that it has committed. The ring keeps those that it
 * lacks, and the next span scans them again, as it does accepted rows. A state is S, the ring, and
 * for each block of channels the lag in rows. */
#ifndef PS_BACKENDS_GPU_MIXER_SPAN_CUH
#define PS_BACKENDS_GPU_MIXER_SPAN_CUH

#include "backends/gpu/kernels/mixer_states.cuh"
#include "backends/gpu/kernels/rows.cuh"

constexpr int HISTORY = PS_CONV_TAPS - 1;
/* The matrix units take the positions from one multiple of this to the next. */
constexpr int CHUNK_ROWS = 16;

/* Whether its prompts are scanned by mixer_prompt.cu. */
__host__ DEVICE_FN bool takes_chunks(const ps_gpu_mixer_shape &shape)
{
    return !is_amd() && shape.op.kind == PS_MIXER_MAMBA && shape.padded_state_size == 128 &&
           shape.op.head_size % 4 == 0;
}

__host__ DEVICE_FN int most_lag(const ps_gpu_mixer_shape &shape)
{
    return takes_chunks(shape) ? CHUNK_ROWS - 1 : 0;
}

__host__ DEVICE_FN int ring_rows(const ps_gpu_mixer_shape &shape)
{
    return PS_RING_ROWS + most_lag(shape);
}

/* The most rows that a span scans before its own. */
__host__ DEVICE_FN int most_replayed(const ps_gpu_mixer_shape &shape)
{
    return most_lag(shape) + PS_MAX_TENTATIVE_ROWS;
}

/* Of 1 or more. CUDA's division would spend three instructions on subnormals. */
DEVICE_FN float reciprocal(float x)
{
#ifdef __CUDACC__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return __fdividef(1, x);
#endif
}

DEVICE_FN float silu(float x)
{
    return x * reciprocal(1 + fast_exp2(-LOG2_E * x));
}

/* log(1 + exp(x)) without a branch, by the series of 2 atanh(t) for t up to 1/3. */
DEVICE_FN float softplus(float x)
{
    const float small = fast_exp2(-LOG2_E * fabsf(x)), t = small * reciprocal(2 + small);
    float sum = 2.f / 13;
#pragma unroll
    for (int power = 11; power > 0; power -= 2)
        sum = fmaf(sum, t * t, 2.f / power);
    return fmaf(sum, t, fmaxf(x, 0));
}

/* For numbers below a million. It takes a fifth of an integer division's instructions. */
DEVICE_FN int small_quotient(int dividend, int divisor)
{
    return (int)((dividend + 0.5f) * reciprocal(divisor));
}

/* A span's positions, and where its rows are. */
struct MixerSpan : ps_gpu_span {
    const ps_gpu_mixer_args &args;
    int index;
    int start;          /* the first position that the slot's S lacks, after include_lag */
    int committed, end; /* tentative rows lie between them */

    DEVICE_FN MixerSpan(const ps_gpu_mixer_args &of, int at)
        : ps_gpu_span(of.spans[at]), args(of), index(at), start(first_position - n_accepted),
          committed(first_position + n_rows - n_tentative), end(first_position + n_rows)
    {
    }

    /* A scan's block reads its own lag, which it will replace. A kernel before it reads any. */
    DEVICE_FN void include_lag(int block)
    {
        if (n_rows > 0) /* a new sequence finds anything there */
            start -= min(*lag(slot, block), (uint32_t)min(start, most_lag(args.shape)));
    }

    DEVICE_FN float *state(int which) const
    {
        return args.states + which * args.state_stride;
    }

    DEVICE_FN uint32_t *lag(int which, int block) const
    {
        return reinterpret_cast<uint32_t *>(state(which) + args.shape.state_floats) - 1 - block;
    }

    DEVICE_FN unsigned ring_index(unsigned position) const
    {
        return takes_chunks(args.shape) ? position % (PS_RING_ROWS + CHUNK_ROWS - 1)
                                        : position % PS_RING_ROWS;
    }

    DEVICE_FN float *ring(int which) const
    {
        return state(which) + args.shape.scan_floats;
    }

    DEVICE_FN float *ring_row(int which, int position) const
    {
        return ring(which) + ring_index(position) * args.shape.ring_width;
    }

    DEVICE_FN ptrdiff_t offset_of(const ps_gpu_buffer &buffer, int position) const
    {
        return (ptrdiff_t)(first_row + position - first_position) * buffer.pitch;
    }

    DEVICE_FN float *row_of(const ps_gpu_buffer &buffer, int position) const
    {
        return static_cast<float *>(buffer.data) + offset_of(buffer, position);
    }

    /* All of a row but z, as the product gave them, in this step or an earlier one. */
    DEVICE_FN const float *raw_row(int position) const
    {
        return position < first_position ? ring_row(slot, position)
                                         : row_of(args.input, position) + args.shape.inner_width;
    }

    /* Whether the convolution needs that row, and it exists. */
    DEVICE_FN bool reads(int position) const
    {
        return position >= max(start - HISTORY, 0) && position < end;
    }

    DEVICE_FN float *convolved_row(int position) const
    {
        const size_t row =
            first_row + (index + 1) * most_replayed(args.shape) + position - first_position;
        return args.convolved + row * args.shape.convolved_width;
    }
};

/* One convolved value, position after position. */
struct ConvolvedColumn {
    enum Kind { PADDING, CONVOLVED, STEP, DECAY, STRENGTH };
    Kind kind = PADDING;
    unsigned source = 0;                     /* in a raw row; padding may read the first */
    float bias = 0, taps[PS_CONV_TAPS] = {}; /* a decay has the rate as its first tap */
    float window[HISTORY] = {};

    static DEVICE_FN ConvolvedColumn of_x(const ps_gpu_mixer_args &args, int head, int channel)
    {
        const int head_size = args.shape.op.head_size;
        return of_taps(args, channel < head_size, head * head_size + channel);
    }

    static DEVICE_FN ConvolvedColumn of_b_or_c(const ps_gpu_mixer_args &args, int group, bool is_c,
                                               int element)
    {
        const ps_mixer_op &op = args.shape.op;
        const int vector = is_c ? op.n_groups + group : group;
        return of_taps(args, element < op.state_size,
                       args.shape.inner_width + vector * op.state_size + element);
    }

    /* One of a head's STEP_FLOATS. */
    static DEVICE_FN ConvolvedColumn of_step(const ps_gpu_mixer_args &args, int head, int which)
    {
        const ps_gpu_mixer_shape &shape = args.shape;
        if (which < 2)
            return {which ? DECAY : STEP,
                    unsigned(shape.conv_width + head),
                    args.step_bias[head],
                    {args.rate[head]}};
        if (which == 2 && shape.op.kind == PS_MIXER_DELTA)
            return {STRENGTH, unsigned(shape.conv_width + shape.op.n_heads + head)};
        return {};
    }

    static DEVICE_FN ConvolvedColumn of_taps(const ps_gpu_mixer_args &args, bool exists, int source)
    {
        const unsigned at = exists ? source : 0, width = args.shape.conv_width;
        ConvolvedColumn column = {exists ? CONVOLVED : PADDING, at, args.conv_bias[at]};
#pragma unroll
        for (int tap = 0; tap < PS_CONV_TAPS; tap++)
            column.taps[tap] = args.taps[tap * width + at];
        return column;
    }

    /* At the span's start it reads nothing that this step writes. */
    DEVICE_FN void begin(const MixerSpan &span, int position)
    {
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            window[i] = read(span, position - HISTORY + i);
    }

    DEVICE_FN float read(const MixerSpan &span, int position) const
    {
        return span.reads(position) ? span.raw_row(position)[source] : 0;
    }

    /* For x, B, C and their padding. */
    DEVICE_FN float convolve(float raw)
    {
        float sum = fmaf(taps[HISTORY], raw, bias);
#pragma unroll
        for (int i = 0; i < HISTORY; i++) {
            sum = fmaf(taps[i], window[i], sum);
            window[i] = i + 1 < HISTORY ? window[i + 1] : raw;
        }
        const float value = silu(sum);
        return kind == PADDING ? 0 : value;
    }

    DEVICE_FN float step_of(const ps_mixer_op &op, float raw) const
    {
        return fminf(op.max_step, fmaxf(op.min_step, softplus(raw + bias)));
    }

    DEVICE_FN float decay_of(float step) const
    {
        return fast_exp2(LOG2_E * taps[0] * step);
    }

    DEVICE_FN float next(const ps_mixer_op &op, float raw)
    {
        if (kind == STEP || kind == DECAY) {
            const float step = step_of(op, raw);
            return kind == STEP ? step : decay_of(step);
        }
        return kind == STRENGTH ? sigmoid_of(raw) : convolve(raw);
    }

    /* Of the columns that have the same source, it is the one that writes the rings. */
    DEVICE_FN bool is_kept() const
    {
        return kind != PADDING && kind != DECAY;
    }

    /* Copies the positions from `first` up to `end` into a state's ring. */
    DEVICE_FN void keep(const MixerSpan &span, int which, int first, int end) const
    {
#pragma unroll 1
        for (int position = max(first, 0); position < end; position++)
            span.ring_row(which, position)[source] = span.raw_row(position)[source];
    }

    DEVICE_FN void keep_for_snapshot(const MixerSpan &span) const
    {
        keep(span, span.save_to, span.save_position - HISTORY, span.save_position);
    }
};

#endif
