/* Takes a team's sums in product_prompt.cu to the output. They are finished in registers, 32 rows
 * at a time, and left in shared memory, from where the copy engine stores them while the team goes
 * on. The arithmetic is OutputColumn's, but that the L2 cache, which adds to a residual, takes
 * subnormals as zeros. */
#ifndef PS_BACKENDS_GPU_PROMPT_OUTPUT_CUH
#define PS_BACKENDS_GPU_PROMPT_OUTPUT_CUH

#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/tensor_map.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

constexpr int PART_OCTETS = 4, PART_ROWS = PART_OCTETS * 8;

template <int TILES>
constexpr int PART_BYTES = PART_ROWS *TILES *TILE_ROWS * sizeof(float); /* at most */

/* A box must stop at its group's last row. So plane p of the map is the PART_ROWS rows before row
 * p of the output, and a box of fewer rows starts late in its plane. */
template <int TILES>
bool make_output_map(const ps_gpu_product_args &product, CUtensorMap *map)
{
    const ps_gpu_buffer &output = product.output;
    const uint32_t element_bytes = output.is_half ? sizeof(uint16_t) : sizeof(float);
    const size_t pitch_bytes = (size_t)output.pitch * element_bytes;
    const MapLayout array = {
        static_cast<char *>(output.data) - PART_ROWS * pitch_bytes,
        element_bytes,
        {(size_t)product.output_column + product.matrix.n_outputs, PART_ROWS, INT32_MAX},
        {pitch_bytes, pitch_bytes},
        {uint32_t{TILES * TILE_ROWS} >> product.matrix.gated, PART_ROWS},
        true};
    return encode_map(array, map);
}

#if HAS_WARPGROUP_PRODUCTS

DEVICE_FN BoxPlace part_place(int column, int first_row, int end_row)
{
    const int n_rows = min(PART_ROWS, end_row - first_row);
    return {column, PART_ROWS - n_rows, first_row + n_rows};
}

/* The reverse of load_matrices_transposed. Lane l gives the address of row l % 8 of matrix l / 8.
 */
DEVICE_FN void store_matrices_transposed(char *row, const uint32_t (&pairs)[4])
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     shared_address(row)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

/* Of a team that has TILES tiles, and room for SLOTS parts on their way out. */
template <int TILES, int SLOTS>
struct TeamOutput {
    /* A lane's results of a part, for its tiles' upper or lower rows. */
    using Results = float[TILES][PART_OCTETS * 2];
    const ps_gpu_product_args &product;
    const CUtensorMap &map;
    char *slots;
    int slot = 0;
    int first_output = 0;
    float factors[TILES][2] = {}, biases[TILES][2] = {}; /* without the gain */

    /* It only starts loads, whose time the products hide. */
    DEVICE_FN void begin(int first_tile, int expert)
    {
        const ps_gpu_matrix &matrix = product.matrix;
        const float *all_factors = factors_at(matrix, offset_of(product, expert));
        first_output = first_tile * TILE_ROWS >> matrix.gated;
#pragma unroll
        for (int i = 0; i < TILES * 2; i++) {
            const int output = first_output + (i >> matrix.gated) * 8 + team_lane() / 4;
            const int matrix_row = first_tile * TILE_ROWS + i * 8 + team_lane() / 4;
            const int n_before = ((expert << matrix.gated) + (i & matrix.gated)) * matrix.n_outputs;
            const bool exists = output < matrix.n_outputs;
            factors[i / 2][i % 2] = exists ? all_factors[matrix_row] : 0;
            biases[i / 2][i % 2] = exists && product.bias ? product.bias[n_before + output] : 0;
        }
    }

    template <class Use>
    static DEVICE_FN void for_each_result(Use use)
    {
#pragma unroll
        for (int i = 0; i < TILES * PART_OCTETS * 2; i++)
            use(i % TILES, i / TILES);
    }

    /* The choice is made once for all results. */
    template <ps_activation... KINDS>
    DEVICE_FN void activate_as_one_of(Results &results) const
    {
        const auto apply = [&](ps_activation kind) {
            for_each_result([&](int tile, int i) {
                results[tile][i] = activate(kind, results[tile][i], product.limit);
            });
            return true;
        };
        (void)((product.activation == KINDS && apply(KINDS)) || ...);
    }

    /* A gated product's results replace the upper ones. */
    DEVICE_FN void activate_part(Results &upper, Results &lower) const
    {
        const bool gated = product.matrix.gated;
        /* A loop, so that the activations are compiled once. */
#pragma unroll 1
        for (int turn = 0; turn < 2 && product.activation != PS_ACTIVATION_NONE; turn++) {
            activate_as_one_of<PS_ACTIVATION_SILU, PS_ACTIVATION_RELU_SQUARED,
                               PS_ACTIVATION_GELU_TANH, PS_ACTIVATION_CLAMPED_SWIGLU,
                               PS_ACTIVATION_GELU_ERF>(upper);
            if (gated)
                break;
            for_each_result([&](int tile, int i) {
                const float activated = upper[tile][i];
                upper[tile][i] = lower[tile][i];
                lower[tile][i] = activated;
            });
        }
        if (gated && product.activation == PS_ACTIVATION_CLAMPED_SWIGLU)
            for_each_result([&](int tile, int i) {
                upper[tile][i] *=
                    gated_value(PS_ACTIVATION_CLAMPED_SWIGLU, lower[tile][i], product.limit);
            });
        else if (gated)
            for_each_result([&](int tile, int i) { upper[tile][i] *= lower[tile][i]; });
    }

    /* A tile's 8 outputs lie `column` outputs into a row of the part. */
    static DEVICE_FN void put_halves(char *part, int row_bytes, int column,
                                     const float (&results)[PART_OCTETS * 2])
    {
        uint32_t pairs[PART_OCTETS];
#pragma unroll
        for (int octet = 0; octet < PART_OCTETS; octet++)
            pairs[octet] = to_half_pair(results[2 * octet], results[2 * octet + 1]);
        store_matrices_transposed(part + swizzle(team_lane(), column * 2, row_bytes), pairs);
    }

    static DEVICE_FN void put_floats(char *part, int column,
                                     const float (&results)[PART_OCTETS * 2])
    {
        constexpr int ROW_BYTES = PART_BYTES<TILES> / PART_ROWS;
#pragma unroll
        for (int i = 0; i < PART_OCTETS * 2; i++) {
            const int in_octet =
                swizzle(team_lane() % 4 * 2 + i % 2, (column + team_lane() / 4) * 4, ROW_BYTES);
            *reinterpret_cast<float *>(part + i / 2 * 8 * ROW_BYTES + in_octet) = results[i];
        }
    }

    DEVICE_FN void put_part(char *part, const Results &upper, const Results &lower) const
    {
        if (product.matrix.gated) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                put_halves(part, TILES * TILE_ROWS, tile * 8, upper[tile]);
        } else if (product.output.is_half) {
#pragma unroll
            for (int i = 0; i < TILES * 2; i++)
                put_halves(part, TILES * TILE_ROWS * 2, i * 8, (i % 2 ? lower : upper)[i / 2]);
        } else {
#pragma unroll
            for (int i = 0; i < TILES * 2; i++)
                put_floats(part, i * 8, (i % 2 ? lower : upper)[i / 2]);
        }
    }

    DEVICE_FN void store_part(const Results &upper, const Results &lower, BoxPlace place)
    {
        char *part = slots + slot * PART_BYTES<TILES>;
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
        await_stores_read<SLOTS - 1>();
        sync_team();
        put_part(part, upper, lower);
        publish_shared();
        sync_team();
        if (!is_elected())
            return;
        if (product.accumulate && !product.output.is_half)
            add_box(map, place, part);
        else
            store_box(map, place, part);
        end_store_batch();
    }

    template <int OCTETS>
    DEVICE_FN void finish(const float (&sums)[TILES][OCTETS][4], const BlockWork &work)
    {
#pragma unroll 1
        for (int done = 0; work.first_row + done < work.end_row; done += PART_ROWS) {
            Results upper, lower;
#pragma unroll
            for (int first = 0; first < OCTETS; first += PART_OCTETS) {
                if (first * 8 != done)
                    continue;
                hold_registers(factors); /* or all parts would be scaled ahead of the loop */
                for_each_result([&](int tile, int i) {
                    const auto scaled = [&](int is_lower) {
                        return fmaf(sums[tile][first + i / 2][is_lower * 2 + i % 2],
                                    factors[tile][is_lower] * product.gain,
                                    biases[tile][is_lower] * product.gain);
                    };
                    upper[tile][i] = scaled(0);
                    lower[tile][i] = scaled(1);
                });
            }
            activate_part(upper, lower);
            store_part(upper, lower,
                       part_place(product.output_column + first_output, work.first_row + done,
                                  work.end_row));
        }
    }
};

#endif

#endif
