/* Turns rows as a checkpoint stores them into the tiles of tiles.cuh. */
#include "backends/gpu/kernels/code_tile.cuh"

namespace
{

constexpr int THREADS = 256;

/* Slices give a matrix with few outputs enough teams to keep a large card's memory busy. An H100
 * holds 2,112 at once, and decodes 6 to 9% slower with twice this many. */
constexpr int WANTED_TEAMS = 1500;

/* A scale and a bias, or their factors. */
struct Scaling {
    float scale, bias;
};

/* One row of a tile in the source. A row of padding, like a column of it, reads as zeros. */
struct SourceRow {
    const ps_gpu_repack_args &args;
    int index; /* -1 for padding */
    int shift; /* a level of 1, as its fragments hold it, is 2 to the minus this */

    DEVICE_FN SourceRow(const ps_gpu_repack_args &of, int row) : args(of)
    {
        const int output = of.matrix.gated ? blockIdx.x * 8 + row % 8 : blockIdx.x * 16 + row;
        const bool is_up = of.matrix.gated && row >= 8;
        index = output < of.n_outputs ? output + is_up * of.n_outputs : -1;
        shift = of.matrix.is_fp8 ? 8 : level_shift(of.matrix.bits, of.matrix.levels, row >= 8);
    }

    DEVICE_FN const uint8_t *bytes() const
    {
        return static_cast<const uint8_t *>(args.source.values) + index * args.row_bytes;
    }

    DEVICE_FN float value(int column) const
    {
        if (index < 0 || column >= args.matrix.n_inputs)
            return 0;
        if (args.format.type == PS_F32)
            return reinterpret_cast<const float *>(bytes())[column];
        const uint16_t bits = reinterpret_cast<const uint16_t *>(bytes())[column];
        return args.format.type == PS_F16 ? from_half(bits) : __uint_as_float((uint32_t)bits << 16);
    }

    DEVICE_FN uint32_t code(int column) const
    {
        if (index < 0 || column >= args.matrix.n_inputs)
            return 0;
        const int bits = args.matrix.bits, byte = column * bits / 8, bit = column * bits % 8;
        const uint32_t window = bytes()[byte] | (bit + bits > 8 ? bytes()[byte + 1] << 8 : 0);
        return window >> bit & ((1u << bits) - 1);
    }

    /* Of a group, or in a nested format of a nest. The bias is for levels as fragments hold them,
     * which are never negative. */
    DEVICE_FN Scaling scaling(int which) const
    {
        const ps_weight_format format = args.format;
        const int count =
            args.matrix.n_inputs / (format.nested ? PS_WEIGHT_NEST : format.group_size);
        if (index < 0 || which >= count)
            return {0, 0};
        const float scale = args.source.scales[index * count + which];
        return {scale, args.source.biases[index * count + which] -
                           scale * level_centre(format.bits, format.levels)};
    }

    DEVICE_FN Scaling factors(int group) const
    {
        if (index < 0)
            return {0, 0};
        const ps_group_factors both =
            args.source.factors[index * (args.matrix.n_inputs / args.format.group_size) + group];
        const bool has_bias = args.format.levels == PS_LEVELS_UNSIGNED;
        return {(float)both.of_scale, (float)(has_bias ? both.of_bias : both.of_scale)};
    }

    /* A bound on the float16 numbers that a weight or a group is made from, before the gain. */
    DEVICE_FN float magnitude(int i) const
    {
        if (!args.format.bits)
            return fabsf(value(i));
        const bool nested = args.format.nested;
        const Scaling own = scaling(nested ? i * args.format.group_size / PS_WEIGHT_NEST : i);
        const float scale = ldexpf(own.scale, shift) * (nested ? fabsf(factors(i).scale) + 1 : 1);
        const float bias = ldexpf(own.bias, nested ? NEST_BIAS_SHIFT : 0);
        return fabsf(scale) + fabsf(bias);
    }
};

/* The power of two that takes the row's largest stored number to just below 2^15. */
DEVICE_FN float row_gain(const ps_gpu_repack_args &args, int row)
{
    const SourceRow source(args, row);
    const int count = args.matrix.n_inputs / (args.format.bits ? args.format.group_size : 1);
    float largest = 0x1p-60f;
    for (int i = team_lane(); i < count; i += TEAM) {
        const float magnitude = source.magnitude(i);
        if (magnitude < INFINITY)
            largest = fmaxf(largest, magnitude);
        else
            *args.not_finite = 1;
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

DEVICE_FN uint32_t affine_word(const SourceRow &source, float gain, int group)
{
    const ps_gpu_matrix &matrix = source.args.matrix;
    const Scaling own = source.scaling(group);
    const float scale = ldexpf(own.scale * gain, source.shift);
    /* A float32 scale loses bits. The bias makes up for them at the middle code, so that the
     * group's weights don't all err in one direction. */
    const float lost = ldexpf(scale - from_half(to_half(scale)), -source.shift);
    const float middle_code = matrix.is_fp8 ? 0 : 0.5f * ((1 << matrix.bits) - 1);
    return round_pair(scale, own.bias * gain + lost * middle_code);
}

DEVICE_FN uint32_t record_word(const SourceRow &source, float gain, int record)
{
    const ps_gpu_matrix &matrix = source.args.matrix;
    const auto stored = [&](float scale) { return ldexpf(scale * gain, source.shift); };
    const int nest = record - (matrix.column_tiles * TILE_COLUMNS >> matrix.record_shift);
    if (nest >= 0) {
        const Scaling own = source.scaling(nest);
        return round_pair(stored(own.scale), ldexpf(own.bias * gain, NEST_BIAS_SHIFT));
    }
    if (matrix.records == PS_GPU_RECORDS_AFFINE)
        return affine_word(source, gain, record);
    if (matrix.records == PS_GPU_RECORDS_SCALES)
        return round_pair(stored(source.scaling(2 * record).scale),
                          stored(source.scaling(2 * record + 1).scale));
    const bool are_pairs = matrix.records == PS_GPU_RECORDS_FACTOR_PAIRS;
    uint32_t word = 0;
    for (int byte = 0; byte < 4; byte++) {
        const Scaling both = source.factors(are_pairs ? 2 * record + byte % 2 : 4 * record + byte);
        word |= (uint32_t)(BYTE_CENTRE + (are_pairs && byte >= 2 ? both.bias : both.scale))
                << 8 * byte;
    }
    return word;
}

DEVICE_FN void write_records(const ps_gpu_repack_args &args, const float *gains, char *records)
{
    for (int i = threadIdx.x; i < args.matrix.n_records * TILE_ROWS; i += THREADS) {
        const int row = i % TILE_ROWS / 2 + i % 2 * 8;
        reinterpret_cast<uint32_t *>(records)[i] =
            record_word(SourceRow(args, row), gains[row], i / TILE_ROWS);
    }
}

/* A block for each 16 rows. */
KERNEL(THREADS, 1) void repack(ps_gpu_repack_args args)
{
    SHARED(float[TILE_ROWS], gains);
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
            const int n_low = low_plane_bits(matrix.bits);
            write_plane(args, tile * TILE_COLUMNS, 0, n_low, codes);
            write_plane(args, tile * TILE_COLUMNS, n_low, matrix.bits - n_low, codes + 128 * n_low);
        }
    }
    write_records(args, gains, matrix.scales + row_tile * matrix.n_records * RECORD_BYTES);
}

int count_row_tiles(int n_outputs, bool gated)
{
    return PS_CEIL_DIV(n_outputs, gated ? TILE_ROWS / 2 : TILE_ROWS);
}

/* Nested groups of 32 have room for a bias, so they store their levels' centre as one. */
void choose_records(ps_weight_format format, ps_gpu_matrix &matrix)
{
    const bool has_biases = format.levels == PS_LEVELS_UNSIGNED;
    if (!format.nested)
        matrix.records = has_biases ? PS_GPU_RECORDS_AFFINE : PS_GPU_RECORDS_SCALES;
    else if (has_biases || format.group_size == 32)
        matrix.records = PS_GPU_RECORDS_FACTOR_PAIRS;
    else
        matrix.records = PS_GPU_RECORDS_FACTORS;
    const int n_groups = matrix.records == PS_GPU_RECORDS_AFFINE    ? 1
                         : matrix.records == PS_GPU_RECORDS_FACTORS ? 4
                                                                    : 2;
    matrix.record_shift = __builtin_ctz(n_groups * format.group_size);
    matrix.n_records = (matrix.column_tiles * TILE_COLUMNS >> matrix.record_shift) +
                       (format.nested ? matrix.column_tiles / NEST_TILES : 0);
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
    matrix.levels = weight->format.levels;
    if (weight->format.bits)
        choose_records(weight->format, matrix);
    matrix.n_slices = ps_gpu_count_slices(&matrix, 1);
    return matrix;
}

size_t ps_gpu_code_bytes(const ps_gpu_matrix *matrix)
{
    return (size_t)matrix->row_tiles * matrix->column_tiles * 128 * matrix->bits;
}

size_t ps_gpu_scale_bytes(const ps_gpu_matrix *matrix)
{
    return (size_t)matrix->row_tiles * matrix->n_records * RECORD_BYTES;
}

void ps_gpu_repack(ps_gpu_device *device, const ps_gpu_repack_args *args)
{
    launch(device, repack, dim3(count_row_tiles(args->n_outputs, args->matrix.gated)), THREADS, 0,
           *args);
}
