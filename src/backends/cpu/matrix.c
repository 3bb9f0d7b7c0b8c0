#include "backends/cpu/matrix.h"

#include "base/fp8.h"
#include "base/half.h"
#include "base/memory.h"

/* Floats are packed in runs of columns that stay in the first-level cache while each row of the
 * strip visits them. */
enum { PACK_COLUMNS = 128 };

/* Where one row of the weight lies. */
typedef struct {
    uint8_t *strip;
    int32_t lane;
} row_place;

static row_place place_output(const ps_cpu_matrix *matrix, int32_t output, int32_t gated_half)
{
    const int32_t outputs = ps_cpu_tile_outputs(matrix), index = output % outputs;
    const int32_t strip = (gated_half + index / matrix->lanes) * matrix->n_tiles + output / outputs;
    return (row_place){matrix->strips + strip * matrix->strip_bytes, index % matrix->lanes};
}

/* Where a pair has a lane's first (0) or second (1) float. Two bfloat16s share the lane: a shift
 * and a mask are the cheapest way to widen them. */
static size_t offset_in_pair(const ps_cpu_matrix *matrix, int32_t lane, int32_t which)
{
    if (matrix->format.type == PS_BF16)
        return 4 * lane + 2 * which;
    return (which * matrix->lanes + lane) * (matrix->format.type == PS_F32 ? 4 : 2);
}

static size_t pair_bytes(const ps_cpu_matrix *matrix)
{
    return ps_cpu_pair_bytes(matrix->format.type, matrix->lanes);
}

static uint8_t *column_float(const ps_cpu_matrix *matrix, row_place place, int32_t column)
{
    return place.strip + column / 2 * pair_bytes(matrix) +
           offset_in_pair(matrix, place.lane, column % 2);
}

/* A group is its scales and biases, then its blocks. */
static size_t group_bytes(const ps_cpu_matrix *matrix)
{
    return pair_bytes(matrix) + matrix->lanes * matrix->format.group_size * matrix->format.bits / 8;
}

/* A row's codes in a block are its lane of `bits` vectors. */
static uint32_t *block_words(const ps_cpu_matrix *matrix, uint8_t *group, int32_t block,
                             int32_t lane)
{
    uint32_t *words = (uint32_t *)(group + pair_bytes(matrix));
    return words + block * matrix->format.bits * matrix->lanes + lane;
}

/* In a group of FP8 each lane has two columns in 16 bits. */
static uint8_t *fp8_pair(const ps_cpu_matrix *matrix, uint8_t *group, int32_t pair, int32_t lane)
{
    return group + pair_bytes(matrix) + 2 * (pair * matrix->lanes + lane);
}

/* Where a block of a strip of units lies, and what scales it. */
typedef struct {
    uint8_t *nest, *factors; /* the nest's scales and biases, and the unit's vectors */
    uint32_t *words;
} block_place;

static size_t vector_bytes(const ps_cpu_matrix *matrix)
{
    return matrix->lanes * sizeof(uint32_t);
}

static size_t unit_bytes(const ps_cpu_matrix *matrix)
{
    return (ps_cpu_factor_vectors(matrix->format) + 2 * matrix->format.bits) * vector_bytes(matrix);
}

static size_t bytes_of_units(const ps_cpu_matrix *matrix, int32_t columns)
{
    const size_t n_nests = matrix->format.nested ? PS_CEIL_DIV(columns, PS_WEIGHT_NEST) : 0;
    return n_nests * vector_bytes(matrix) + PS_CEIL_DIV(columns, PS_CPU_UNIT) * unit_bytes(matrix);
}

static block_place place_block(const ps_cpu_matrix *matrix, row_place place, int32_t column)
{
    uint8_t *unit = place.strip + bytes_of_units(matrix, column + 1) - unit_bytes(matrix);
    const int32_t vector = ps_cpu_factor_vectors(matrix->format) +
                           column % PS_CPU_UNIT / PS_CPU_BLOCK * matrix->format.bits;
    return (block_place){place.strip + bytes_of_units(matrix, column - column % PS_WEIGHT_NEST),
                         unit, (uint32_t *)unit + vector * matrix->lanes + place.lane};
}

/* Of the group that starts at `column`: the factor of its scale (0) or of its bias (1). */
static int8_t *factor_at(const ps_cpu_matrix *matrix, block_place block, int32_t lane,
                         int32_t column, int32_t which)
{
    int8_t *word = (int8_t *)block.factors + lane * sizeof(uint32_t) + column % PS_CPU_UNIT / 16;
    return word + which * (matrix->format.group_size == 16 ? vector_bytes(matrix) : 1);
}

static void store_float(uint8_t *to, ps_float_type type, float value)
{
    if (type == PS_F32)
        *(float *)to = value;
    else
        *(uint16_t *)to = type == PS_F16 ? ps_float_to_f16(value) : ps_float_to_bf16(value);
}

static float load_float(const uint8_t *from, ps_float_type type)
{
    if (type == PS_F32)
        return *(const float *)from;
    const uint16_t half = *(const uint16_t *)from;
    return type == PS_F16 ? ps_f16_to_float(half) : ps_bf16_to_float(half);
}

ps_cpu_matrix ps_cpu_matrix_shape(const ps_weight *weight, int32_t lanes)
{
    ps_cpu_matrix matrix = {.format = weight->format,
                            .n_outputs = weight->gated ? weight->rows / 2 : weight->rows,
                            .columns = weight->columns,
                            .lanes = lanes,
                            .gated = weight->gated};
    matrix.n_tiles = PS_CEIL_DIV(matrix.n_outputs, ps_cpu_tile_outputs(&matrix));
    if (ps_cpu_has_units(matrix.format))
        matrix.strip_bytes = bytes_of_units(&matrix, matrix.columns);
    else if (matrix.format.bits)
        matrix.strip_bytes = matrix.columns / matrix.format.group_size * group_bytes(&matrix);
    else
        matrix.strip_bytes = PS_CEIL_DIV(matrix.columns, 2) * pair_bytes(&matrix);
    return matrix;
}

static int32_t groups_in_row(const ps_cpu_matrix *matrix)
{
    return matrix->format.bits ? matrix->columns / matrix->format.group_size : 0;
}

size_t ps_cpu_matrix_staging_bytes(const ps_cpu_matrix *matrix, const ps_weight *weight)
{
    return ps_rows_bytes(weight->format, (size_t)ps_cpu_tile_outputs(matrix) * weight->columns);
}

/* Eight codes from a stream of bits, each in a byte of its own. */
static inline uint64_t spread_codes(const uint8_t *stream, int bits)
{
    uint64_t codes = 0;
#pragma GCC unroll 8
    for (int i = 0; i < bits; i++)
        codes |= (uint64_t)stream[i] << 8 * i;
    const uint64_t four = (1ull << 4 * bits) - 1;
    const uint64_t twos = ((1ull << 2 * bits) - 1) * 0x0000000100000001;
    const uint64_t ones = ((1ull << bits) - 1) * 0x0001000100010001;
    codes = (codes & four) | (codes >> 4 * bits & four) << 32;
    codes = (codes & twos) | (codes >> 2 * bits & twos) << 16;
    return (codes & ones) | (codes >> bits & ones) << 8;
}

/* A plane of `width` bits a code is `width` words. Quad q starts at bit q * width of a run of
 * bytes that goes through the same byte of each word. */
static inline void put_quad(uint32_t *plane, int width, int quad, uint32_t codes)
{
    if (width)
        plane[quad * width / 8] |= (codes & 0x01010101u * ((1u << width) - 1)) << quad * width % 8;
}

static uint32_t get_quad(const uint32_t *plane, size_t stride, int width, int quad)
{
    if (!width)
        return 0;
    return plane[quad * width / 8 * stride] >> quad * width % 8 & 0x01010101u * ((1u << width) - 1);
}

static inline __attribute__((always_inline)) void pack_block_of(int bits, const uint8_t *stream,
                                                                uint32_t *to, size_t stride)
{
    const int low = ps_cpu_low_bits(bits);
    uint32_t words[8] = {0};
#pragma GCC unroll 8
    for (int quad = 0; quad < PS_CPU_QUADS; quad++) {
        const uint32_t codes = spread_codes(stream + quad / 2 * bits, bits) >> quad % 2 * 32;
        put_quad(words, low, quad, codes);
        put_quad(words + low, bits - low, quad, codes >> low);
    }
#pragma GCC unroll 8
    for (int i = 0; i < bits; i++)
        to[i * stride] = words[i];
}

/* The common widths get copies with constant shifts. */
static void pack_block(int bits, const uint8_t *stream, uint32_t *to, size_t stride)
{
    if (bits == 4)
        pack_block_of(4, stream, to, stride);
    else if (bits == 6)
        pack_block_of(6, stream, to, stride);
    else if (bits == 8)
        pack_block_of(8, stream, to, stride);
    else
        pack_block_of(bits, stream, to, stride);
}

static void pack_codes(const ps_cpu_matrix *matrix, row_place place, const uint8_t *stream,
                       const float *scales, const float *biases)
{
    const ps_weight_format format = matrix->format;
    const size_t size = group_bytes(matrix);
    uint8_t *group = place.strip;
    for (int32_t i = 0, n_groups = groups_in_row(matrix); i < n_groups; i++, group += size) {
        store_float(group + offset_in_pair(matrix, place.lane, 0), format.type, scales[i]);
        store_float(group + offset_in_pair(matrix, place.lane, 1), format.type, biases[i]);
        for (int32_t block = 0; block < format.group_size / PS_CPU_BLOCK; block++) {
            pack_block(format.bits, stream, block_words(matrix, group, block, place.lane),
                       matrix->lanes);
            stream += PS_CPU_BLOCK * format.bits / 8;
        }
    }
}

static void pack_units(const ps_cpu_matrix *matrix, row_place place, ps_weight_rows row)
{
    const ps_weight_format format = matrix->format;
    const uint8_t *stream = row.values;
    for (int32_t column = 0; column < matrix->columns; column += PS_CPU_BLOCK) {
        const block_place block = place_block(matrix, place, column);
        pack_block(format.bits, stream, block.words, matrix->lanes);
        stream += PS_CPU_BLOCK * format.bits / 8;
        if (!format.nested) {
            const size_t offset = offset_in_pair(matrix, place.lane, column / PS_CPU_BLOCK % 2);
            store_float(block.factors + offset, format.type, *row.scales++);
            continue;
        }
        if (column % PS_WEIGHT_NEST == 0) {
            store_float(block.nest + offset_in_pair(matrix, place.lane, 0), PS_F16, *row.scales++);
            store_float(block.nest + offset_in_pair(matrix, place.lane, 1), PS_F16, *row.biases++);
        }
        for (int32_t i = column; i < column + PS_CPU_BLOCK; i += format.group_size, row.factors++) {
            *factor_at(matrix, block, place.lane, i, 0) = row.factors->of_scale;
            if (format.levels == PS_LEVELS_UNSIGNED)
                *factor_at(matrix, block, place.lane, i, 1) = row.factors->of_bias;
        }
    }
}

static void pack_fp8(const ps_cpu_matrix *matrix, row_place place, const uint8_t *codes,
                     const float *scales)
{
    const int32_t n_pairs = matrix->format.group_size / 2, stride = 2 * matrix->lanes;
    for (int32_t i = 0, n_groups = groups_in_row(matrix); i < n_groups; i++) {
        uint8_t *group = place.strip + i * group_bytes(matrix);
        uint8_t *to = fp8_pair(matrix, group, 0, place.lane);
        ((float *)group)[place.lane] = scales[i];
        for (int32_t pair = 0; pair < n_pairs; pair++, to += stride, codes += 2)
            memcpy(to, codes, 2);
    }
}

static void pack_floats(const ps_cpu_matrix *matrix, row_place place, const void *row,
                        int32_t first, int32_t end)
{
    const size_t stride = pair_bytes(matrix);
    for (int32_t start = first; start < first + 2; start++) {
        uint8_t *to = column_float(matrix, place, start);
        if (matrix->format.type == PS_F32)
            for (int32_t i = start; i < end; i += 2, to += stride)
                memcpy(to, (const float *)row + i, sizeof(float));
        else
            for (int32_t i = start; i < end; i += 2, to += stride)
                memcpy(to, (const uint16_t *)row + i, sizeof(uint16_t));
    }
}

ps_status ps_cpu_matrix_pack(const ps_cpu_matrix *matrix, const ps_weight *weight,
                             int32_t first_tile, int32_t n_tiles, void *staging, ps_error *error)
{
    const int32_t first = first_tile * ps_cpu_tile_outputs(matrix);
    const int32_t n_rows = PS_MIN(n_tiles * ps_cpu_tile_outputs(matrix), matrix->n_outputs - first);
    const size_t columns = matrix->columns, row_bytes = ps_weight_row_bytes(weight);
    const ps_weight_rows rows = ps_rows_place(matrix->format, n_rows * columns, staging);

    for (int32_t half = 0; half <= matrix->gated; half++) {
        PS_TRY(ps_weight_read(weight, half * matrix->n_outputs + first, n_rows, &rows, error));
        if (matrix->format.bits) {
            for (int32_t i = 0; i < n_rows; i++) {
                const row_place place = place_output(matrix, first + i, half);
                const ps_weight_rows row = ps_rows_skip(matrix->format, rows, i * columns);
                if (matrix->format.type == PS_E4M3)
                    pack_fp8(matrix, place, row.values, row.scales);
                else if (ps_cpu_has_units(matrix->format))
                    pack_units(matrix, place, row);
                else
                    pack_codes(matrix, place, row.values, row.scales, row.biases);
            }
            continue;
        }
        for (int32_t column = 0; column < matrix->columns; column += PACK_COLUMNS)
            for (int32_t i = 0; i < n_rows; i++)
                pack_floats(matrix, place_output(matrix, first + i, half),
                            (const char *)rows.values + i * row_bytes, column,
                            PS_MIN(column + PACK_COLUMNS, matrix->columns));
    }
    return PS_OK;
}

/* The columns of a block from `first` up to `end`. */
static void add_codes(const ps_cpu_matrix *matrix, const uint32_t *words, int32_t first,
                      int32_t end, float scale, float bias, float *sums)
{
    const int bits = matrix->format.bits, low = ps_cpu_low_bits(bits);
    const size_t stride = matrix->lanes;
    const int8_t *table = ps_levels_table(matrix->format.levels);
    const int32_t lowest = ps_format_level(matrix->format, 0);
    for (int quad = first / 4; quad < end / 4; quad++) {
        const uint32_t codes = get_quad(words, stride, low, quad) |
                               get_quad(words + low * stride, stride, bits - low, quad) << low;
        for (int i = 0; i < 4; i++) {
            const int32_t code = (int32_t)(codes >> 8 * i & 0xff);
            sums[4 * quad + i] += scale * (float)(table ? table[code] : lowest + code) + bias;
        }
    }
}

static void add_units(const ps_cpu_matrix *matrix, row_place place, float *sums)
{
    const ps_weight_format format = matrix->format;
    for (int32_t column = 0; column < matrix->columns; column += format.group_size) {
        const block_place block = place_block(matrix, place, column);
        float pair[2] = {0}; /* its scale and bias */
        if (!format.nested) {
            const size_t offset = offset_in_pair(matrix, place.lane, column / PS_CPU_BLOCK % 2);
            pair[0] = load_float(block.factors + offset, format.type);
        }
        for (int32_t i = 0; format.nested && i <= (format.levels == PS_LEVELS_UNSIGNED); i++)
            pair[i] = load_float(block.nest + offset_in_pair(matrix, place.lane, i), PS_F16) *
                      (float)*factor_at(matrix, block, place.lane, column, i);
        const int32_t first = column % PS_CPU_BLOCK;
        add_codes(matrix, block.words, first, first + format.group_size, pair[0], pair[1],
                  sums + column - first);
    }
}

static void add_fp8_group(const ps_cpu_matrix *matrix, uint8_t *group, int32_t lane, float *sums)
{
    const float scale = ((const float *)group)[lane];
    for (int32_t i = 0; i < matrix->format.group_size; i++)
        sums[i] += scale * ps_fp8_to_float(fp8_pair(matrix, group, i / 2, lane)[i % 2]);
}

void ps_cpu_matrix_add_row(const ps_cpu_matrix *matrix, int32_t row, float *sums)
{
    const ps_weight_format format = matrix->format;
    const row_place place = place_output(matrix, row, 0);
    if (!format.bits) {
        for (int32_t i = 0; i < matrix->columns; i++)
            sums[i] += load_float(column_float(matrix, place, i), format.type);
        return;
    }
    if (ps_cpu_has_units(format)) {
        add_units(matrix, place, sums);
        return;
    }
    for (int32_t i = 0; i < groups_in_row(matrix); i++) {
        uint8_t *group = place.strip + i * group_bytes(matrix);
        if (format.type == PS_E4M3) {
            add_fp8_group(matrix, group, place.lane, sums + i * format.group_size);
            continue;
        }
        const float scale = load_float(group + offset_in_pair(matrix, place.lane, 0), format.type);
        const float bias = load_float(group + offset_in_pair(matrix, place.lane, 1), format.type);
        for (int32_t block = 0; block < format.group_size / PS_CPU_BLOCK; block++)
            add_codes(matrix, block_words(matrix, group, block, place.lane), 0, PS_CPU_BLOCK, scale,
                      bias, sums + i * format.group_size + block * PS_CPU_BLOCK);
    }
}
