/* Turns rows as a checkpoint stores them into the tiles of tiles.cuh. */
#include "backends/gpu/kernels/tiles.cuh"

namespace
{

constexpr int THREADS = 256;

/* Slices give a matrix with few outputs enough teams to keep a large card's memory busy. An H100
 * holds 2,112 at once, and decodes 6 to 9% slower with twice this many. */
constexpr int WANTED_TEAMS = 1500;

/* One row of a tile in the source. A row of padding, like a column of it, reads as zeros. */
struct SourceRow {
    const ps_gpu_repack_args &args;
    int index; /* -1 for padding */

    DEVICE_FN SourceRow(const ps_gpu_repack_args &of, int row) : args(of)
    {
        const int output = of.matrix.gated ? blockIdx.x * 8 + row % 8 : blockIdx.x * 16 + row;
        const bool is_up = of.matrix.gated && row >= 8;
        index = output < of.n_outputs ? output + is_up * of.n_outputs : -1;
    }

    DEVICE_FN const uint8_t *bytes() const
    {
        return static_cast<const uint8_t *>(args.source.values) + index * args.row_bytes;
    }

    DEVICE_FN float value(int column) const
    {
        if (index < 0 || column >= args.matrix.n_inputs)
            return 0;
        if (args.type == PS_F32)
            return reinterpret_cast<const float *>(bytes())[column];
        const uint16_t bits = reinterpret_cast<const uint16_t *>(bytes())[column];
        return args.type == PS_F16 ? from_half(bits) : __uint_as_float((uint32_t)bits << 16);
    }

    DEVICE_FN uint32_t code(int column) const
    {
        if (index < 0 || column >= args.matrix.n_inputs)
            return 0;
        const int bits = args.matrix.bits, byte = column * bits / 8, shift = column * bits % 8;
        const uint32_t window = bytes()[byte] | (shift + bits > 8 ? bytes()[byte + 1] << 8 : 0);
        return window >> shift & ((1u << bits) - 1);
    }

    DEVICE_FN float of_group(const float *scales_or_biases, int group) const
    {
        const int n_groups = args.matrix.n_inputs >> args.matrix.group_shift;
        return index < 0 || group >= n_groups ? 0 : scales_or_biases[index * n_groups + group];
    }
};

/* A code of 1, as the row's fragments hold it, is 2 to the minus this. */
DEVICE_FN int code_shift(const ps_gpu_matrix &matrix, int row)
{
    return matrix.is_fp8 ? 8 : has_nibble_tiles(matrix) && row >= 8 ? 20 : 24;
}

/* The power of two that takes the row's largest stored number to just below 2^15. */
DEVICE_FN float row_gain(const ps_gpu_repack_args &args, int row)
{
    const SourceRow source(args, row);
    const bool is_float = args.matrix.bits == 16;
    float largest = 0x1p-60f;
    for (int i = team_lane(); i < (is_float ? args.matrix.n_inputs : args.matrix.n_groups);
         i += TEAM) {
        const float value = is_float ? source.value(i) : source.of_group(args.source.biases, i);
        const float scale = is_float ? 0 : source.of_group(args.source.scales, i);
        const float stored_scale = ldexpf(scale, code_shift(args.matrix, row));
        if (!(fabsf(value) < INFINITY && fabsf(stored_scale) < INFINITY))
            *args.not_finite = 1;
        else
            largest = fmaxf(largest, fmaxf(fabsf(value), fabsf(stored_scale)));
    }
    const int exponent = (int)(__float_as_uint(reduce_lanes(largest, TEAM, Max())) >> 23) - 127;
    return ldexpf(1, 14 - exponent);
}

DEVICE_FN void write_halves(const ps_gpu_repack_args &args, const float *gains, int first_column,
                            char *codes)
{
    const int lane = team_lane();
    for (int i = 0; i < TILE_STEPS * 4; i++) {
        const int step = i / 4, fragment = i % 4, row = lane / 4 + fragment % 2 * 8;
        const int column = first_column + step * 16 + fragment / 2 * 8 + lane % 4 * 2;
        const SourceRow source(args, row);
        reinterpret_cast<uint32_t *>(codes)[(step * TEAM + lane) * 4 + fragment] =
            round_pair(source.value(column) * gains[row], source.value(column + 1) * gains[row]);
    }
}

DEVICE_FN void write_fp8(const ps_gpu_repack_args &args, int first_column, char *codes)
{
    const int lane = team_lane();
    const SourceRow upper(args, lane / 4), lower(args, lane / 4 + 8);
    for (int word = 0; word < TILE_STEPS * 2; word++) {
        const int column = first_column + word * 8 + lane % 4 * 2;
        reinterpret_cast<uint32_t *>(codes)[(word / 4 * TEAM + lane) * 4 + word % 4] =
            Fp8Tile::join(upper.code(column), lower.code(column)) |
            Fp8Tile::join(upper.code(column + 1), lower.code(column + 1)) << 16;
    }
}

/* Bits `first_bit` and up of the tile's codes, `bits` of them. */
DEVICE_FN void write_plane(const ps_gpu_repack_args &args, int first_column, int first_bit,
                           int bits, char *plane)
{
    const int lane = team_lane();
    uint32_t word = 0;
    for (int step = 0; step < TILE_STEPS && bits > 0; step++) {
        for (int nibble = 0; nibble < 8; nibble++) {
            const int fragment = nibble % 4, row = lane / 4 + fragment % 2 * 8;
            const int column = step * 16 + fragment / 2 * 8 + lane % 4 * 2 + nibble / 4;
            const uint32_t code = SourceRow(args, row).code(first_column + column);
            word |= (code >> first_bit & ((1u << bits) - 1)) << (nibble * 4 + step * bits % 4);
        }
        if ((step + 1) * bits % 4 == 0) {
            reinterpret_cast<uint32_t *>(plane)[lane * bits + step * bits / 4] = word;
            word = 0;
        }
    }
}

DEVICE_FN void write_scales(const ps_gpu_repack_args &args, const float *gains, char *records)
{
    for (int i = threadIdx.x; i < args.matrix.n_groups * TILE_ROWS; i += THREADS) {
        const int group = i / TILE_ROWS, row = i % TILE_ROWS / 2 + i % 2 * 8;
        const SourceRow source(args, row);
        const int shift = code_shift(args.matrix, row);
        const float scale = ldexpf(source.of_group(args.source.scales, group) * gains[row], shift);
        const float bias = source.of_group(args.source.biases, group) * gains[row];
        /* A float32 scale loses bits. The bias makes up for them at the middle code, so that the
         * group's weights don't all err in one direction. */
        const float lost = ldexpf(scale - from_half(to_half(scale)), -shift);
        const float middle_code = args.matrix.is_fp8 ? 0 : 0.5f * ((1 << args.matrix.bits) - 1);
        reinterpret_cast<uint32_t *>(records)[i] = round_pair(scale, bias + lost * middle_code);
    }
}

/* A block for each 16 rows. */
KERNEL(THREADS, 1) void repack(ps_gpu_repack_args args)
{
    __shared__ float gains[TILE_ROWS];
    const ps_gpu_matrix &matrix = args.matrix;
    const size_t row_tile = args.first_tile + blockIdx.x;
    await_earlier_kernels();
    for (int row = team_index(); row < TILE_ROWS; row += THREADS / TEAM) {
        const float gain = row_gain(args, row);
        if (team_lane() == 0) {
            gains[row] = gain;
            matrix.factors[row_tile * TILE_ROWS + row] = 1 / gain;
        }
    }
    __syncthreads();
    for (int tile = team_index(); tile < matrix.column_tiles; tile += THREADS / TEAM) {
        char *codes = matrix.codes + (row_tile * matrix.column_tiles + tile) * 128 * matrix.bits;
        if (matrix.bits == 16) {
            write_halves(args, gains, tile * TILE_COLUMNS, codes);
        } else if (matrix.is_fp8) {
            write_fp8(args, tile * TILE_COLUMNS, codes);
        } else {
            const int n_low = PlaneTile::low_bits(matrix.bits);
            write_plane(args, tile * TILE_COLUMNS, 0, n_low, codes);
            write_plane(args, tile * TILE_COLUMNS, n_low, matrix.bits - n_low, codes + 128 * n_low);
        }
    }
    write_scales(args, gains, matrix.scales + row_tile * matrix.n_groups * RECORD_BYTES);
}

int count_row_tiles(int n_outputs, bool gated)
{
    return PS_CEIL_DIV(n_outputs, gated ? TILE_ROWS / 2 : TILE_ROWS);
}

} // namespace

int32_t ps_gpu_count_slices(const ps_gpu_matrix *matrix, int32_t n_at_once)
{
    int32_t n_slices = 1;
    while (n_slices < MAX_SLICES && n_slices * 2 <= matrix->column_tiles &&
           n_slices * matrix->row_tiles * n_at_once < WANTED_TEAMS)
        n_slices *= 2;
    return n_slices;
}

ps_gpu_matrix ps_gpu_matrix_shape(const ps_weight *weight)
{
    const bool gated = weight->gated;
    ps_gpu_matrix matrix = {};
    matrix.gated = gated;
    matrix.n_outputs = gated ? weight->rows / 2 : weight->rows;
    matrix.n_inputs = weight->columns;
    matrix.row_tiles = count_row_tiles(matrix.n_outputs, gated);
    matrix.column_tiles = PS_CEIL_DIV(weight->columns, TILE_COLUMNS);
    matrix.bits = weight->format.bits ? weight->format.bits : 16;
    matrix.is_fp8 = weight->format.type == PS_E4M3;
    matrix.group_shift = 30;
    if (weight->format.bits) {
        matrix.group_shift = __builtin_ctz(weight->format.group_size);
        matrix.n_groups = matrix.column_tiles * TILE_COLUMNS >> matrix.group_shift;
    }
    matrix.n_slices = ps_gpu_count_slices(&matrix, 1);
    return matrix;
}

size_t ps_gpu_code_bytes(const ps_gpu_matrix *matrix)
{
    return (size_t)matrix->row_tiles * matrix->column_tiles * 128 * matrix->bits;
}

size_t ps_gpu_scale_bytes(const ps_gpu_matrix *matrix)
{
    return (size_t)matrix->row_tiles * matrix->n_groups * RECORD_BYTES;
}

void ps_gpu_repack(ps_gpu_device *device, const ps_gpu_repack_args *args)
{
    launch(device, repack, dim3(count_row_tiles(args->n_outputs, args->matrix.gated)), THREADS, 0,
           *args);
}
