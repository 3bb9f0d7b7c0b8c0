/* The AMX set's products of 4-bit weights. amx_inputs.h says why its two kernels agree. In both, an
 * output goes through the parts in order, adding each one's sum times its scale, then its bias. */
#ifndef PS_BACKENDS_CPU_SIMD_AMX_H
#define PS_BACKENDS_CPU_SIMD_AMX_H

#include "backends/cpu/simd/amx_inputs.h"
#include "backends/cpu/simd/product.h"

/* GCC's intrinsics don't tell it which memory they read. */
#define AMX(...) __asm__ volatile(__VA_ARGS__ : "memory")
#define AMX_CONFIGURE(shapes) AMX("ldtilecfg (%0)" : : "r"(shapes))
#define AMX_READ_SHAPES(shapes) AMX("sttilecfg (%0)" : : "r"(shapes))
#define AMX_ZERO(sums) AMX("tilezero %%tmm" #sums : :)
#define AMX_LOAD(to, from)                                                                         \
    AMX("tileloadd (%0,%1,1), %%tmm" #to : : "r"(from), "r"((size_t)VECTOR_BYTES))
/* For what shouldn't push the codes out of the first-level cache. */
#define AMX_LOAD_ONCE(to, from)                                                                    \
    AMX("tileloaddt1 (%0,%1,1), %%tmm" #to : : "r"(from), "r"((size_t)VECTOR_BYTES))
#define AMX_STORE(from, to)                                                                        \
    AMX("tilestored %%tmm" #from ", (%0,%1,1)" : : "r"(to), "r"((size_t)VECTOR_BYTES))
#define AMX_ADD(sums, inputs, codes)                                                               \
    AMX("tdpbf16ps %%tmm" #codes ", %%tmm" #inputs ", %%tmm" #sums : :)

/* ---- Weights ---- */

typedef struct {
    vfloat scales[2], biases[2];
} part_factors;

/* Goes through a tile's columns. */
typedef struct {
    vfloat pairs[2][2]; /* each strip's scales and biases, of the group or the nest */
    ps_weight_format format;
    const uint8_t *next, *factors; /* in the first strip */
    size_t half;
    uint32_t column;
} tile_reader;

INLINE tile_reader read_tile(const ps_cpu_matrix *matrix, int32_t tile)
{
    const uint8_t *strip = matrix->strips + tile * matrix->strip_bytes;
    return (tile_reader){.format = matrix->format,
                         .next = strip,
                         .factors = strip,
                         .half = ps_cpu_half_bytes(matrix)};
}

/* At the start of a part. */
INLINE part_factors read_factors(int n_blocks, tile_reader *reader)
{
    const ps_weight_format format = reader->format;
    const bool has_units = n_blocks == 1 && ps_cpu_has_units(format);
    const uint32_t pair_columns = has_units ? PS_WEIGHT_NEST : format.group_size;
    if ((format.nested || !has_units) && !(reader->column & (pair_columns - 1))) {
        const ps_float_type type = has_units ? PS_F16 : format.type;
        v_load_pair(type, reader->next, reader->pairs[0]);
        v_load_pair(type, reader->next + reader->half, reader->pairs[1]);
        reader->next += ps_cpu_pair_bytes(type, LANES);
    }
    if (has_units && reader->column % PS_CPU_UNIT == 0) {
        reader->factors = reader->next;
        reader->next += VECTOR_BYTES;
    }
    part_factors part = {{reader->pairs[0][0], reader->pairs[1][0]},
                         {reader->pairs[0][1], reader->pairs[1][1]}};
    UNROLL
    for (int v = 0; v < 2; v++)
        if (has_units)
            load_group(WHOLE_BLOCKS, format, 8, reader->pairs[v],
                       reader->factors + v * reader->half, reader->column, &part.scales[v],
                       &part.biases[v]);
    return part;
}

/* Returns the first strip's codes. */
INLINE const uint8_t *read_block(bool prefetches, tile_reader *reader)
{
    const uint8_t *codes = reader->next;
    if (prefetches) /* and the factors that may lie before them */
        prefetch_tile(codes - VECTOR_BYTES, reader->half, 5 * VECTOR_BYTES);
    reader->next += 4 * VECTOR_BYTES;
    reader->column += PS_CPU_BLOCK;
    return codes;
}

INLINE void add_part(const part_factors *part, vfloat first, vfloat second, float input_sum,
                     tile_sums sums)
{
    const vfloat splat = v_splat(input_sum);
    sums[0] = v_fma(part->biases[0], splat, v_fma(first, part->scales[0], sums[0]));
    sums[1] = v_fma(part->biases[1], splat, v_fma(second, part->scales[1], sums[1]));
}

/* ---- A few rows, with VNNI ---- */

INLINE void multiply_bytes(int n_blocks, int n_rows, const ps_cpu_product *product, int32_t tile,
                           int32_t first_row, tile_sums *result)
{
    const uint32_t columns = product->matrix->columns;
    const size_t stride = ps_cpu_input_row_bytes(PS_CPU_BF16, (int32_t)columns);
    const uint8_t *inputs = inputs_from(product, first_row);
    const uint8_t *headers = inputs + columns * sizeof(uint16_t);
    tile_sums sums[MOST_VNNI_ROWS];
    copy_sums(n_rows, sums, NULL);
    for (tile_reader reader = read_tile(product->matrix, tile); reader.column < columns;
         headers += sizeof(ps_cpu_block_header)) {
        const part_factors part = read_factors(n_blocks, &reader);
        vword dots[MOST_VNNI_ROWS][2][2] = {0}; /* [row, high or low bytes, strip] */
        UNROLL
        for (int block = 0; block < n_blocks; block++, inputs += VECTOR_BYTES) {
            const uint8_t *codes = read_block(true, &reader);
            UNROLL
            for (int quad = 0; quad < PS_CPU_QUADS; quad++) {
                const vword first = load_quad(4, quad, codes);
                const vword second = load_quad(4, quad, codes + reader.half);
                UNROLL
                for (int i = 0; i < 2 * n_rows; i++)
                    add_dots(PS_CPU_INT8, 1, first, second,
                             inputs + i / 2 * stride + i % 2 * PS_CPU_BLOCK + 4 * quad,
                             &dots[i / 2][i % 2]);
            }
        }
        UNROLL
        for (int r = 0; r < n_rows; r++) {
            const ps_cpu_block_header *header = (const void *)(headers + r * stride);
            add_part(&part, v_from_int((dots[r][0][0] << 8) + dots[r][1][0]) * header->scale,
                     v_from_int((dots[r][0][1] << 8) + dots[r][1][1]) * header->scale, header->sum,
                     sums[r]);
        }
    }
    copy_sums(n_rows, result, sums);
}

#define WITH_PART(matrix, body, ...)                                                               \
    (part_blocks(matrix) == 2 ? body(2, __VA_ARGS__) : body(1, __VA_ARGS__))

KERNEL void multiply_few(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                         int32_t n_rows)
{
    tile_sums sums[MOST_VNNI_ROWS];
    prefetch_outputs(product, tile, first_row, n_rows);
    if (n_rows == 1)
        WITH_PART(product->matrix, multiply_bytes, 1, product, tile, first_row, sums);
    else if (n_rows == 2)
        WITH_PART(product->matrix, multiply_bytes, 2, product, tile, first_row, sums);
    else if (n_rows == 3)
        WITH_PART(product->matrix, multiply_bytes, 3, product, tile, first_row, sums);
    else
        WITH_PART(product->matrix, multiply_bytes, 4, product, tile, first_row, sums);
    finish_tile(product, tile, first_row, n_rows, sums);
}

/* ---- More rows, with AMX. A beat is one part times one run. Its products are started, their sums
 * are stored during the next beat, and those are scaled during the one after. ---- */

/* Registers 0 to 3 are two pairs of sums, 4 and 5 have inputs, and 6 and 7 the strips' codes. To
 * change their shapes takes 70 ns, so they are left as they are for the next product. */
KERNEL void shape_registers(int32_t n_rows)
{
    typedef struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t n_rows[16];
    } shapes;
    _Alignas(64) shapes held, wanted = {.palette = 1};
    UNROLL
    for (int i = 0; i < 8; i++) {
        wanted.row_bytes[i] = VECTOR_BYTES;
        wanted.n_rows[i] = (uint8_t)(i < 6 ? n_rows : AMX_ROWS);
    }
    AMX_READ_SHAPES(&held);
    if (_mm512_cmpneq_epi32_mask(_mm512_load_si512(&held), _mm512_load_si512(&wanted)))
        AMX_CONFIGURE(&wanted);
}

typedef struct {
    vword codes[2][2][AMX_ROWS]; /* bfloat16s: [block, strip, pair of columns] */
    part_factors factors;
} unpacked_part;

typedef vfloat beat_sums[2][AMX_ROWS]; /* [strip, row] */

INLINE void unpack_block(int n_blocks, int block, bool prefetches, tile_reader *reader,
                         unpacked_part *to)
{
    /* The bfloat16s of 0 to 15, twice: an index's fifth bit is another code's. */
#define SIXTEEN                                                                                    \
    0, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120, 0x4130,     \
        0x4140, 0x4150, 0x4160, 0x4170
    const vhalves levels = {SIXTEEN, SIXTEEN};
#undef SIXTEEN
    if (block == 0)
        to->factors = read_factors(n_blocks, reader);
    const uint8_t *codes = read_block(prefetches, reader);
    UNROLL
    for (int i = 0; i < 8; i++) {
        const vword words = v_load_words(codes + i / 4 * reader->half + i % 4 * VECTOR_BYTES);
        UNROLL
        for (int k = 0; k < 4; k++)
            to->codes[block][i / 4][i % 4 * 4 + k] =
                (vword)_mm512_permutexvar_epi16((__m512i)(words >> 4 * k), (__m512i)levels);
    }
}

INLINE void unpack_part(int n_blocks, bool prefetches, tile_reader *reader, unpacked_part *to)
{
    UNROLL
    for (int block = 0; block < n_blocks; block++)
        unpack_block(n_blocks, block, prefetches, reader, to);
}

/* Beats take the two pairs of sums in turns. */
#define ON_SUMS(is_odd, strip, action, ...)                                                        \
    do {                                                                                           \
        if ((is_odd) && (strip))                                                                   \
            action(3, __VA_ARGS__);                                                                \
        else if (is_odd)                                                                           \
            action(2, __VA_ARGS__);                                                                \
        else if (strip)                                                                            \
            action(1, __VA_ARGS__);                                                                \
        else                                                                                       \
            action(0, __VA_ARGS__);                                                                \
    } while (0)
#define AMX_START(sums, inputs, codes)                                                             \
    do {                                                                                           \
        AMX_ZERO(sums);                                                                            \
        AMX_ADD(sums, inputs, codes);                                                              \
    } while (0)

/* A beat's matrix products are these, in order: each block with each strip. */
INLINE void start_product(bool is_odd, int index, const unpacked_part *part, const uint8_t *inputs,
                          size_t block_stride)
{
    if (index == 0) {
        AMX_LOAD_ONCE(4, inputs);
        AMX_LOAD(6, part->codes[0][0]);
        ON_SUMS(is_odd, 0, AMX_START, 4, 6);
    } else if (index == 1) {
        AMX_LOAD(7, part->codes[0][1]);
        ON_SUMS(is_odd, 1, AMX_START, 4, 7);
    } else if (index == 2) {
        AMX_LOAD_ONCE(5, inputs + block_stride);
        AMX_LOAD(6, part->codes[1][0]);
        ON_SUMS(is_odd, 0, AMX_ADD, 5, 6);
    } else {
        AMX_LOAD(7, part->codes[1][1]);
        ON_SUMS(is_odd, 1, AMX_ADD, 5, 7);
    }
}

/* What the matrix units do during a beat. */
typedef struct {
    bool is_odd, stores, starts;
    const unpacked_part *part; /* these three are of the beat that starts */
    const uint8_t *inputs;
    size_t block_stride;
} matrix_work;

/* Does one of its 2 * n_blocks shares. */
INLINE void do_matrix_work(int n_blocks, int index, matrix_work work, beat_sums dots[2])
{
    if (work.starts)
        start_product(work.is_odd, index, work.part, work.inputs, work.block_stride);
    if (work.stores && index % n_blocks == 0)
        ON_SUMS(!work.is_odd, index / n_blocks, AMX_STORE, dots[!work.is_odd][index / n_blocks]);
}

INLINE void do_all_matrix_work(int n_blocks, matrix_work work, beat_sums dots[2])
{
    UNROLL
    for (int index = 0; index < 2 * n_blocks; index++)
        do_matrix_work(n_blocks, index, work, dots);
}

/* Scales the same share of a beat's rows. */
INLINE void scale_rows(int n_blocks, int n_rows, int index, const part_factors *factors,
                       beat_sums dots, const float *input_sums, tile_sums *sums)
{
    const int count = n_rows / (2 * n_blocks);
    UNROLL
    for (int r = index * count; r < (index + 1) * count; r++)
        add_part(factors, dots[0][r], dots[1][r], input_sums[r], sums[r]);
}

/* A product's only run, of up to half a register's rows. The weights come from memory, and each
 * part is unpacked a beat before it starts. */
INLINE void multiply_short_run(int n_blocks, const ps_cpu_product *product, int32_t tile,
                               tile_sums *result)
{
    enum { N_ROWS = AMX_ROWS / 2, LAG = 3, RING = 4 };
    const int32_t n_parts = product->matrix->columns / (n_blocks * PS_CPU_BLOCK);
    const part_place run = find_amx_row(product, 0);
    const float *input_sums = (const float *)run.sums;
    tile_reader reader = read_tile(product->matrix, tile);
    unpacked_part ring[RING];
    beat_sums dots[2];
    tile_sums sums[N_ROWS];
    copy_sums(N_ROWS, sums, NULL);
    prefetch_outputs(product, tile, 0, product->n_rows);
    matrix_work work = {.inputs = run.blocks, .block_stride = run.run_rows * VECTOR_BYTES};
    for (int32_t i = -LAG; i < n_parts; i++) {
        work.is_odd = i & 1;
        work.stores = i + 1 >= 0 && i + 1 < n_parts;
        work.starts = i + 2 >= 0 && i + 2 < n_parts;
        work.part = &ring[(uint32_t)(i + 2) % RING];
        const part_factors factors = i >= 0 ? ring[i % RING].factors : (part_factors){0};
        UNROLL
        for (int index = 0; index < 2 * n_blocks; index++) {
            do_matrix_work(n_blocks, index, work, dots);
            if (index % 2 == 0 && i + LAG < n_parts)
                unpack_block(n_blocks, index / 2, true, &reader, &ring[(i + LAG) % RING]);
            if (i >= 0)
                scale_rows(n_blocks, N_ROWS, index, &factors, dots[i & 1],
                           input_sums + i * run.run_rows, sums);
        }
        work.inputs += work.starts ? n_blocks * work.block_stride : 0;
    }
    copy_sums(N_ROWS, result, sums);
}

enum { STRETCH_BLOCKS = 8, MOST_ROWS = 256 };

/* Some parts of a tile, which stay in the first-level cache while the runs pass. */
typedef struct {
    unpacked_part parts[STRETCH_BLOCKS];
    int32_t first_part, n_parts;
    bool is_last;
    const uint8_t *fetched; /* where the next stretch's weights start, in the first strip */
    size_t packed_bytes, half;
} stretch;

/* The runs of one call. */
typedef struct {
    const uint8_t *inputs;
    size_t run_bytes, sum_offset; /* the offset is for each row */
    const ps_cpu_product *product;
    int32_t tile, first_row, n_rows;
} run_list;

/* Walks through a stretch's beats, ahead of the floats. */
typedef struct {
    matrix_work work;
    const uint8_t *run;
    int32_t n_rows_left;
} beat_cursor;

INLINE void enter_run(int n_blocks, const stretch *codes, beat_cursor *at)
{
    at->work.starts = at->n_rows_left > 0;
    at->work.part = codes->parts;
    at->work.block_stride = (size_t)PS_MIN(at->n_rows_left, AMX_ROWS) * VECTOR_BYTES;
    if (at->work.starts)
        at->work.inputs = at->run + codes->first_part * n_blocks * at->work.block_stride;
}

INLINE void next_beat(int n_blocks, const stretch *codes, size_t run_bytes, beat_cursor *at)
{
    at->work.is_odd = !at->work.is_odd;
    at->work.stores = at->work.starts;
    if (!at->work.starts)
        return;
    at->work.inputs += n_blocks * at->work.block_stride;
    if (++at->work.part == codes->parts + codes->n_parts) {
        at->run += run_bytes;
        at->n_rows_left -= AMX_ROWS;
        enter_run(n_blocks, codes, at);
    }
}

/* A short last run is multiplied as a whole one, with whatever follows it. */
INLINE void multiply_stretch(int n_blocks, const stretch *codes, run_list runs, tile_sums *results)
{
    const int32_t n_beats = PS_CEIL_DIV(runs.n_rows, AMX_ROWS) * codes->n_parts;
    const size_t beat_bytes = PS_CEIL_DIV(codes->packed_bytes, n_beats), half = codes->half;
    const uint8_t *fetched = codes->fetched + codes->packed_bytes, *wanted = fetched;
    beat_sums dots[2];
    beat_cursor at = {.run = runs.inputs, .n_rows_left = runs.n_rows};
    enter_run(n_blocks, codes, &at);
    for (int i = 0; i < 2; i++) {
        do_all_matrix_work(n_blocks, at.work, dots);
        next_beat(n_blocks, codes, runs.run_bytes, &at);
    }
    for (int32_t row = 0; row < runs.n_rows; row += AMX_ROWS, runs.inputs += runs.run_bytes) {
        const size_t n_rows = PS_MIN(AMX_ROWS, runs.n_rows - row);
        const float *input_sums =
            (const float *)(runs.inputs + n_rows * runs.sum_offset) + codes->first_part * n_rows;
        if (codes->is_last)
            prefetch_outputs(runs.product, runs.tile, runs.first_row + row, (int32_t)n_rows);
        tile_sums sums[AMX_ROWS];
        copy_sums(AMX_ROWS, sums, results + row);
        for (int32_t i = 0; i < codes->n_parts; i++, input_sums += n_rows) {
            for (wanted += beat_bytes; fetched < wanted; fetched += CACHE_LINE_BYTES) {
                __builtin_prefetch(fetched, 0, 2);
                __builtin_prefetch(fetched + half, 0, 2);
            }
            const part_factors factors = codes->parts[i].factors;
            UNROLL
            for (int index = 0; index < 2 * n_blocks; index++) {
                do_matrix_work(n_blocks, index, at.work, dots);
                scale_rows(n_blocks, AMX_ROWS, index, &factors, dots[at.work.is_odd], input_sums,
                           sums);
            }
            next_beat(n_blocks, codes, runs.run_bytes, &at);
        }
        copy_sums(AMX_ROWS, results + row, sums);
    }
}

INLINE void multiply_runs(int n_blocks, const ps_cpu_product *product, int32_t tile,
                          int32_t first_row, int32_t n_rows, tile_sums *sums)
{
    const int32_t columns = product->matrix->columns, n_parts = columns / (n_blocks * PS_CPU_BLOCK);
    const run_list runs = {inputs_from(product, first_row),
                           AMX_ROWS * ps_cpu_input_row_bytes(PS_CPU_BF16, columns),
                           columns * sizeof(uint16_t),
                           product,
                           tile,
                           first_row,
                           n_rows};
    tile_reader reader = read_tile(product->matrix, tile);
    stretch codes;
    codes.half = reader.half;
    memset(sums, 0, PS_ROUND_UP(n_rows, AMX_ROWS) * sizeof *sums);
    for (codes.first_part = 0; codes.first_part < n_parts; codes.first_part += codes.n_parts) {
        const uint8_t *start = reader.next;
        codes.n_parts = PS_MIN(STRETCH_BLOCKS / n_blocks, n_parts - codes.first_part);
        for (int32_t i = 0; i < codes.n_parts; i++)
            unpack_part(n_blocks, false, &reader, &codes.parts[i]);
        codes.is_last = codes.first_part + codes.n_parts == n_parts;
        codes.fetched = reader.next;
        codes.packed_bytes = reader.next - start;
        multiply_stretch(n_blocks, &codes, runs, sums);
    }
}

KERNEL void multiply_many(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                          int32_t n_rows)
{
    tile_sums sums[MOST_ROWS];
    const bool is_short = product->n_rows <= AMX_ROWS / 2;
    shape_registers(is_short ? AMX_ROWS / 2 : AMX_ROWS);
    if (is_short)
        WITH_PART(product->matrix, multiply_short_run, product, tile, sums);
    else
        WITH_PART(product->matrix, multiply_runs, product, tile, first_row, n_rows, sums);
    finish_tile(product, tile, first_row, n_rows, sums);
}

KERNEL void amx_multiply(const ps_cpu_product *product, int32_t tile, int32_t first_row,
                         int32_t end_row)
{
    if (product->input_type != PS_CPU_BF16) {
        multiply(product, tile, first_row, end_row);
        return;
    }
    const int32_t end = PS_MIN(end_row, end_of_amx_rows(product));
    for (int32_t row = first_row; row < end; row += MOST_ROWS)
        multiply_many(product, tile, row, PS_MIN(MOST_ROWS, end - row));
    if (end < end_row)
        multiply_few(product, tile, end, end_row - end);
}

#endif
