/* Takes a team's sums in product_prompt.cu to the output. They pass through shared memory, 32 rows
 * at a time, so that a lane finishes and stores four neighbouring outputs at once. */
#ifndef PS_BACKENDS_GPU_PROMPT_OUTPUT_CUH
#define PS_BACKENDS_GPU_PROMPT_OUTPUT_CUH

#include "backends/gpu/kernels/product.cuh"

constexpr int PART_OCTETS = 4, PART_ROWS = PART_OCTETS * 8;

/* The L2 cache adds, so that nobody waits for the old values. */
DEVICE_FN void add_quad(float *global, float4 quad)
{
#if HAS_WARPGROUP_PRODUCTS
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(quad.x),
                 "f"(quad.y), "f"(quad.z), "f"(quad.w)
                 : "memory");
#endif
}

/* A lane's four outputs, of a team that has TILES tiles. The arithmetic is OutputColumn's. */
template <int TILES>
struct OutputQuad {
    static constexpr int PITCH = TILES * TILE_ROWS + 4; /* spreads writes over the banks */
    static constexpr int TEAM_FLOATS = PART_ROWS * PITCH;
    const ps_gpu_product_args &product;
    float *part; /* the team's shared memory: [PART_ROWS, PITCH] */
    int output, team_row;
    float4 factors[2] = {}, biases[2] = {}; /* the second are the up rows' */

    /* It only starts loads, whose time the products hide. */
    DEVICE_FN OutputQuad(const ps_gpu_product_args &of, float *shared, int first_tile, int expert)
        : product(of), part(shared)
    {
        const ps_gpu_matrix &matrix = of.matrix;
        const int own = team_lane() * 4 & ((TILES * TILE_ROWS >> matrix.gated) - 1);
        output = (first_tile * TILE_ROWS >> matrix.gated) + own;
        team_row = matrix.gated ? own / 8 * TILE_ROWS + own % 8 : own;
        const float *own_factors =
            factors_at(matrix, offset_of(of, expert)) + first_tile * TILE_ROWS + team_row;
#pragma unroll
        for (int is_up = 0; is_up < 2; is_up++) {
            if (is_up > matrix.gated || output >= matrix.n_outputs)
                continue;
            factors[is_up] = *reinterpret_cast<const float4 *>(own_factors + is_up * 8);
            const int bias_row = ((expert << matrix.gated) + is_up) * matrix.n_outputs + output;
            if (of.bias)
                biases[is_up] = *reinterpret_cast<const float4 *>(of.bias + bias_row);
        }
    }

    DEVICE_FN float4 scaled_sums(int row, int is_up) const
    {
        const float4 x =
            *reinterpret_cast<const float4 *>(part + row * PITCH + team_row + is_up * 8);
        const float4 f = factors[is_up], b = biases[is_up];
        const float gain = product.gain;
        return make_float4(fmaf(x.x, f.x * gain, b.x * gain), fmaf(x.y, f.y * gain, b.y * gain),
                           fmaf(x.z, f.z * gain, b.z * gain), fmaf(x.w, f.w * gain, b.w * gain));
    }

    DEVICE_FN float4 results(int row, bool gated, ps_activation activation) const
    {
        const float4 x = scaled_sums(row, 0), up = gated ? scaled_sums(row, 1) : x;
        const auto result = [&](float value, float of_up) {
            value = activate(activation, value, product.limit);
            return gated ? value * gated_value(activation, of_up, product.limit) : value;
        };
        return make_float4(result(x.x, up.x), result(x.y, up.y), result(x.z, up.z),
                           result(x.w, up.w));
    }

    /* Stores a part, of which a lane takes BATCH rows at once. */
    template <int BATCH>
    DEVICE_FN void drain(int first_row, int end_row, bool gated, ps_activation activation,
                         bool is_half, bool accumulate) const
    {
        const int row_lanes = TILES * 4 >> gated, stride = TEAM / row_lanes;
        const int n_rows = output < product.matrix.n_outputs ? end_row - first_row : 0;
        const int pitch = product.output.pitch;
        const size_t start = (size_t)first_row * pitch + product.output_column + output;
        uint16_t *halves = static_cast<uint16_t *>(product.output.data) + start;
        float *floats = static_cast<float *>(product.output.data) + start;
#pragma unroll 1
        for (int first = 0; first < PART_ROWS; first += BATCH * stride) {
            const int own = first + team_lane() / row_lanes;
            float4 quads[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                quads[i] = results(own + i * stride, gated, activation);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const int row = own + i * stride;
                const float4 y = quads[i];
                const uint2 pairs = {to_half_pair(y.x, y.y), to_half_pair(y.z, y.w)};
                if (row >= n_rows)
                    continue;
                if (is_half)
                    *reinterpret_cast<uint2 *>(halves + row * pitch) = pairs;
                else if (accumulate)
                    add_quad(floats + row * pitch, y);
                else /* as onto a residual of 0, which leaves no -0 */
                    *reinterpret_cast<float4 *>(floats + row * pitch) =
                        make_float4(0 + y.x, 0 + y.y, 0 + y.z, 0 + y.w);
            }
        }
    }

    /* The common ends of a product get code without branches. */
    DEVICE_FN void drain_part(int first_row, int end_row) const
    {
        const bool gated = product.matrix.gated, is_half = product.output.is_half;
        const ps_activation activation = product.activation;
        const bool is_plain = !gated && !is_half && activation == PS_ACTIVATION_NONE;
        if (gated && is_half && activation == PS_ACTIVATION_SILU)
            drain<2 * TILES>(first_row, end_row, true, PS_ACTIVATION_SILU, true, false);
        else if (!gated && is_half && activation == PS_ACTIVATION_RELU_SQUARED)
            drain<4>(first_row, end_row, false, PS_ACTIVATION_RELU_SQUARED, true, false);
        else if (is_plain && product.accumulate)
            drain<4>(first_row, end_row, false, PS_ACTIVATION_NONE, false, true);
        else if (is_plain)
            drain<4>(first_row, end_row, false, PS_ACTIVATION_NONE, false, false);
        else
            drain<1>(first_row, end_row, gated, activation, is_half, product.accumulate);
    }

    template <int OCTETS>
    DEVICE_FN void finish(const float (&sums)[TILES][OCTETS][4], const BlockWork &work) const
    {
        float *own = part + team_lane() % 4 * 2 * PITCH + team_lane() / 4;
#pragma unroll 1
        for (int done = 0; work.first_row + done < work.end_row; done += PART_ROWS) {
#pragma unroll
            for (int first = 0; first < OCTETS; first += PART_OCTETS) {
                if (first * 8 != done)
                    continue;
#pragma unroll
                for (int octet = 0; octet < PART_OCTETS; octet++)
#pragma unroll
                    for (int i = 0; i < TILES * 4; i++)
                        own[(octet * 8 + i % 2) * PITCH + i / 2 * 8] =
                            sums[i / 4][first + octet][i % 4];
            }
            sync_team();
            drain_part(work.first_row + done, work.end_row);
            sync_team();
        }
    }
};

#endif
