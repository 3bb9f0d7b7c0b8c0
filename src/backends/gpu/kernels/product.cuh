/* What the product kernels share: the norm before the sum, its slices, and what follows it.
 * A generated row gets the same bits from every kernel because they all use these. */
#ifndef PS_BACKENDS_GPU_PRODUCT_CUH
#define PS_BACKENDS_GPU_PRODUCT_CUH

#include "backends/gpu/kernels/tile_types.cuh"

constexpr int NORM_THREADS = 256;

/* The narrow kernel norms a single row of up to this many quads a thread by itself. Every block
 * repeats that work, which from two rows on costs an H100 more than a launch of its own. */
constexpr int FUSED_NORM_QUADS = 4;

/* Neither takes any other input that needs a norm. */
void launch_narrow_product(ps_gpu_device *device, const ps_gpu_product_args &args);
void launch_wide_product(ps_gpu_device *device, const ps_gpu_product_args &args);
/* Hopper's kernels in their places. False if one doesn't suit the device or the product. */
bool launch_ring_product(ps_gpu_device *device, const ps_gpu_product_args &args);
bool launch_batch_product(ps_gpu_device *device, const ps_gpu_product_args &args);

/* A good size for the wide one's groups, when an expert gets `mean_rows`. */
int wide_group_rows(const ps_gpu_device *device, const ps_gpu_product_args &args, int mean_rows);

inline bool is_short_row(const ps_gpu_buffer &input)
{
    return input.pitch <= NORM_THREADS * FUSED_NORM_QUADS * 4;
}

constexpr int LONG_NORM_QUADS = PS_GPU_MAX_NORM_WIDTH / NORM_THREADS / 4;

/* Norms rows of up to NORM_THREADS * QUADS * 4 floats with a block's first NORM_THREADS, whose
 * barrier is Sync. QUADS changes no bit. */
template <int QUADS, class Sync = SyncBlock>
struct RowNorm {
    const ps_gpu_product_args &args;
    float4 weight[QUADS];

    static DEVICE_FN int column_of(int quad)
    {
        return (quad * NORM_THREADS + threadIdx.x) * 4;
    }

    DEVICE_FN float4 load_quad(const float *values, int quad) const
    {
        return values && column_of(quad) < args.input.pitch
                   ? *reinterpret_cast<const float4 *>(values + column_of(quad))
                   : make_float4(0, 0, 0, 0);
    }

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN explicit RowNorm(const ps_gpu_product_args &of) : args(of)
    {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
            weight[quad] = load_quad(of.norm.weight, quad);
    }

    DEVICE_FN void subtract_mean(float4 (&x)[QUADS]) const
    {
        const int width = args.matrix.n_inputs;
        float sum = 0;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
            sum += (x[quad].x + x[quad].y) + (x[quad].z + x[quad].w);
        const float mean = reduce_block<NORM_THREADS>(sum, Sum(), Sync()) / width;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const int n_real = width - column_of(quad); /* the padding stays zero */
            x[quad].x -= n_real > 0 ? mean : 0;
            x[quad].y -= n_real > 1 ? mean : 0;
            x[quad].z -= n_real > 2 ? mean : 0;
            x[quad].w -= n_real > 3 ? mean : 0;
        }
    }

    DEVICE_FN void scale_whole(float4 (&x)[QUADS]) const
    {
        float squares = 0;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const float4 v = x[quad];
            squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
        }
        squares = reduce_block<NORM_THREADS>(squares, Sum(), Sync());
        const float gain = rsqrtf(squares / args.matrix.n_inputs + args.norm.epsilon);
#pragma unroll
        for (float4 &v : x)
            v = make_float4(v.x * gain, v.y * gain, v.z * gain, v.w * gain);
    }

    /* A team reads each group again for its sum, since groups may start anywhere. */
    DEVICE_FN void scale_groups(const float *input, float4 (&x)[QUADS]) const
    {
        SHARED(float[PS_MAX_NORM_GROUPS], gains);
        const int n_groups = args.norm.n_groups, size = args.matrix.n_inputs / n_groups;
        for (int group = team_index(); group < n_groups; group += NORM_THREADS / TEAM) {
            float squares = 0;
#pragma unroll 16
            for (int i = group * size + team_lane(); i < (group + 1) * size; i += TEAM)
                squares = fmaf(input[i], input[i], squares);
            squares = reduce_lanes(squares, TEAM, Sum());
            if (team_lane() == 0)
                gains[group] = rsqrtf(squares / size + args.norm.epsilon);
        }
        Sync()();
        const float reciprocal = 1.f / size; /* exact enough below PS_GPU_MAX_NORM_WIDTH */
        const auto gain = [&](int column) {
            return gains[min((int)((column + 0.5f) * reciprocal), n_groups - 1)];
        };
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const int column = column_of(quad);
            const float4 v = x[quad];
            x[quad] = make_float4(v.x * gain(column), v.y * gain(column + 1),
                                  v.z * gain(column + 2), v.w * gain(column + 3));
        }
    }

    DEVICE_FN void weigh(float4 (&x)[QUADS], const float *biases) const
    {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const float4 v = x[quad], w = weight[quad], bias = load_quad(biases, quad);
            x[quad] = make_float4(fmaf(v.x, w.x, bias.x), fmaf(v.y, w.y, bias.y),
                                  fmaf(v.z, w.z, bias.z), fmaf(v.w, w.w, bias.w));
        }
    }

    DEVICE_FN const float *input_of(int row) const
    {
        const size_t input_row = args.input_rows ? args.input_rows[row] : row;
        return static_cast<float *>(args.input.data) + input_row * args.input.pitch;
    }

    /* Apart from `finish`, so that a caller can hide the time that the loads take. */
    DEVICE_FN void load(int row, float4 (&x)[QUADS]) const
    {
        const float *input = input_of(row);
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
            x[quad] = load_quad(input, quad);
    }

    DEVICE_FN void apply(int row, uint16_t *normed, bool for_narrow) const
    {
        float4 x[QUADS];
        load(row, x);
        finish(row, x, normed, for_narrow);
    }

    DEVICE_FN void finish(int row, float4 (&x)[QUADS], uint16_t *normed, bool for_narrow) const
    {
        if (args.norm.kind == PS_NORM_LAYER)
            subtract_mean(x);
        if (args.norm.n_groups > 1)
            scale_groups(input_of(row), x);
        else
            scale_whole(x);
        if (args.norm.bias) /* one branch, and not one for each load */
            weigh(x, args.norm.bias);
        else
            weigh(x, nullptr);
        store(x, normed, for_narrow);
    }

    DEVICE_FN void store(const float4 (&x)[QUADS], uint16_t *normed, bool for_narrow) const
    {
        const int slot = for_narrow ? fragment_slot(column_of(0)) : column_of(0);
        const int next = (for_narrow ? fragment_slot(2) : 2) / 2; /* pairs to a quad's second */
        uint32_t *to = reinterpret_cast<uint32_t *>(normed + slot);
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            if (column_of(quad) < args.input.pitch) {
                to[quad * NORM_THREADS * 2] = to_half_pair(x[quad].x, x[quad].y);
                to[quad * NORM_THREADS * 2 + next] = to_half_pair(x[quad].z, x[quad].w);
            }
        }
    }
};

/* Adds a tile's steps to the sums of octets of rows, whose inputs are in fragment_slot's order. */
template <class Tile, int OCTETS>
DEVICE_FN void multiply_steps_of(const Tile &tile, const ps_gpu_matrix &matrix,
                                 const uint4 (&inputs)[OCTETS][2], float (&sums)[OCTETS][4])
{
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++) {
        uint32_t a[4];
        tile.decode(matrix, step, a);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint4 &b = inputs[octet][step / 2];
            multiply_tile(sums[octet], a, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
        }
    }
}

/* The first column tile of a slice. */
DEVICE_FN int slice_start(const ps_gpu_matrix &matrix, int slice, int n_slices)
{
    return matrix.column_tiles * slice >> exponent_of(n_slices);
}

DEVICE_FN float times_sigmoid(float height, float logit)
{
    return __fdividef(height, 1 + fast_exp2(-LOG2_E * logit));
}

DEVICE_FN float activate(ps_activation activation, float x, float limit)
{
    if (activation == PS_ACTIVATION_NONE)
        return x;
    if (activation == PS_ACTIVATION_SILU)
        return times_sigmoid(x, x) + 0; /* as below, -0 becomes 0 */
    if (activation == PS_ACTIVATION_RELU_SQUARED)
        return x < 0 ? 0 : x * x;
    if (activation == PS_ACTIVATION_GELU_ERF)
        return 0.5f * x * (1 + erff(x * 0.707106781f));
    /* The others are height * sigmoid(logit) + base. */
    float height = x, logit = x, base = 0;
    if (activation == PS_ACTIVATION_GELU_TANH) {
        logit = 1.59576912f * x * fmaf(0.044715f * x, x, 1); /* 2 * sqrt(2 / pi) */
    } else if (activation == PS_ACTIVATION_CLAMPED_SWIGLU) {
        height = x > limit ? limit : x;
        logit = 1.702f * height;
    } else if (activation == PS_ACTIVATION_SOFTCAP) {
        height = 2 * limit;
        logit = __fdividef(2 * x, limit);
        base = -limit;
    }
    return times_sigmoid(height, logit) + base;
}

/* What a gated product's activation multiplies. NaN stays NaN. */
DEVICE_FN float gated_value(ps_activation activation, float x, float limit)
{
    if (activation != PS_ACTIVATION_CLAMPED_SWIGLU)
        return x;
    return (fabsf(x) > limit ? copysignf(limit, x) : x) + 1;
}

/* Of an expert's matrix, in bytes. */
DEVICE_FN size_t offset_of(const ps_gpu_product_args &product, int expert)
{
    return expert * product.expert_stride;
}

/* Of one row of an expert's weight. When that is gated, its up rows follow its gate rows. */
DEVICE_FN float bias_of(const ps_gpu_product_args &product, int expert, int row)
{
    const int n_rows = product.matrix.n_outputs << product.matrix.gated;
    return product.bias ? product.bias[expert * n_rows + row] * product.gain : 0;
}

DEVICE_FN const float *factors_at(const ps_gpu_matrix &matrix, size_t offset)
{
    return matrix.factors + offset / sizeof(float);
}

/* A block's share of a product. */
struct BlockWork {
    int index; /* among the blocks that share its rows */
    int expert;
    int first_row, end_row;

    /* The blocks of a group follow each other, so that they find its rows in the cache. It comes
     * after await_earlier_kernels. */
    static DEVICE_FN BlockWork of_group(const ps_gpu_product_args &product, int block_tiles)
    {
        const int n_blocks = PS_CEIL_DIV(product.matrix.row_tiles, block_tiles);
        const ps_gpu_group group = product.groups[blockIdx.x / n_blocks];
        return {(int)blockIdx.x % n_blocks, group.expert, group.first_row,
                group.first_row + group.n_rows};
    }
};

/* In order. All loads come first, without a branch: adding -0 changes no bit. */
DEVICE_FN float add_slices(const float *sums, size_t slice_stride, int n_slices)
{
    float of_slices[MAX_SLICES];
#pragma unroll
    for (int slice = 0; slice < MAX_SLICES; slice++)
        of_slices[slice] = slice < n_slices ? sums[slice * slice_stride] : -0.f;
    float sum = of_slices[0];
#pragma unroll
    for (int slice = 1; slice < MAX_SLICES; slice++)
        sum += of_slices[slice];
    return sum;
}

/* One output of a product: which of the matrix's rows it comes from, and how it is finished. */
struct OutputColumn {
    const ps_gpu_product_args &args;
    bool exists;
    int matrix_row; /* when gated, the up row is 8 further on */
    int slot;       /* in a row of the output */
    float factor, bias, up_factor, up_bias;

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN OutputColumn(const ps_gpu_product_args &of, int output, bool for_narrow,
                           int expert = 0)
        : args(of), exists(output < of.matrix.n_outputs),
          matrix_row(of.matrix.gated ? output / 8 * TILE_ROWS + output % 8 : output),
          slot(of.output_column + output), factor(0), bias(0), up_factor(0), up_bias(0)
    {
        if (for_narrow && of.output.is_half)
            slot = fragment_slot(slot);
        const float *factors = factors_at(of.matrix, offset_of(of, expert));
        if (exists) {
            factor = factors[matrix_row] * of.gain;
            bias = bias_of(of, expert, output);
        }
        if (exists && of.matrix.gated) {
            up_factor = factors[matrix_row + 8] * of.gain;
            up_bias = bias_of(of, expert, of.matrix.n_outputs + output);
        }
    }

    DEVICE_FN size_t index(int row) const
    {
        return (size_t)row * args.output.pitch + slot;
    }

    /* Apart from `store`, so that a caller can hide the time that the load takes. */
    DEVICE_FN float residual(int row) const
    {
        return args.accumulate ? static_cast<float *>(args.output.data)[index(row)] : 0;
    }

    /* `sums` points at this output's sum in the first slice. */
    DEVICE_FN void store(int row, float residual, const float *sums, size_t slice_stride,
                         int n_slices) const
    {
        const float sum = add_slices(sums, slice_stride, n_slices);
        const float up_sum = add_slices(sums + 8, slice_stride, args.matrix.gated ? n_slices : 0);
        float result = activate(args.activation, fmaf(sum, factor, bias), args.limit);
        if (args.matrix.gated)
            result *= gated_value(args.activation, fmaf(up_sum, up_factor, up_bias), args.limit);
        if (args.output.is_half)
            static_cast<uint16_t *>(args.output.data)[index(row)] = to_half(result);
        else
            static_cast<float *>(args.output.data)[index(row)] = residual + result;
    }
};

#endif
