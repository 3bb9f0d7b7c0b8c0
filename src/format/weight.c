#include "format/weight.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "format/block_types.h"
#include "format/checkpoint.h"
#include "format/fp8_blocks.h"
#include "format/random.h"

enum { STAGING_ELEMENTS = 1 << 18 };

/* Consecutive rows of one part. */
typedef struct {
    const ps_weight_part *part;
    int32_t columns, first_row, n_rows;
} slice;

size_t ps_weight_row_bytes(const ps_weight *weight)
{
    return ps_format_value_bytes(weight->format, weight->columns);
}

size_t ps_weight_bytes(const ps_weight *weight)
{
    const ps_weight_format format = weight->format;
    const size_t count = (size_t)weight->rows * weight->columns;
    const size_t n_kinds = format.levels == PS_LEVELS_UNSIGNED ? 2 : 1; /* scales, and biases */
    const size_t scale_bytes =
        format.type == PS_E4M3 ? sizeof(float) : n_kinds * ps_float_type_bytes(format.type);
    return ps_format_value_bytes(format, count) + ps_format_scales(format, count) * scale_bytes +
           ps_format_factors(format, count) * n_kinds;
}

int32_t ps_weight_column_unit(const ps_weight *weight)
{
    int32_t unit = 1; /* all are powers of two */
    for (int32_t i = 0; i <= weight->n_parts; i++) {
        const ps_weight_format format =
            i < weight->n_parts ? weight->parts[i].format : weight->format;
        unit = PS_MAX(unit, format.nested ? PS_WEIGHT_NEST : format.group_size);
    }
    return unit;
}

ps_weight_part ps_weight_part_rows(ps_weight_part part, int32_t first_row, int32_t n_rows)
{
    part.first_row += first_row;
    part.rows = n_rows;
    return part;
}

ps_weight_part ps_weight_part_turned(ps_weight_part part, int32_t columns)
{
    part.turned = true;
    part.stored_format = part.format;
    part.rows = columns;
    if (part.format.bits)
        part.format = (ps_weight_format){.type = PS_F32};
    return part;
}

/* The file has [columns, rows]: each stored row gives one element of every row that is wanted. They
 * all lie in one matrix. */
static ps_status read_transposed(slice from, char *values, ps_error *error)
{
    const size_t size = ps_float_type_bytes(from.part->format.type);
    const int32_t matrix_rows = from.part->transposed_rows;
    const size_t stride = matrix_rows * size, run = from.n_rows * size;
    const size_t stored_columns = PS_MAX(from.part->stored_columns, from.columns);
    const size_t start =
        (from.first_row / matrix_rows * stored_columns + from.part->first_column) * stride +
        from.first_row % matrix_rows * size;
    /* Neighbouring runs are read in one call, with what lies between them, while that is short. */
    const int32_t per_read = stride <= 16384 ? (int32_t)(STAGING_ELEMENTS / stride) : 1;
    char *staged = malloc((per_read - 1) * stride + run);
    if (!staged)
        return PS_FAIL_MEMORY(error);
    ps_status status = PS_OK;
    for (int32_t first = 0; first < from.columns && status == PS_OK; first += per_read) {
        const int32_t n_columns = PS_MIN(per_read, from.columns - first);
        status = ps_tensor_read(from.part->values, start + first * stride,
                                (n_columns - 1) * stride + run, staged, error);
        for (int32_t row = 0; row < from.n_rows && status == PS_OK; row++) {
            char *out = values + ((size_t)row * from.columns + first) * size;
            const char *in = staged + row * size;
            for (int32_t i = 0; i < n_columns; i++, out += size, in += stride)
                if (size == sizeof(float))
                    memcpy(out, in, sizeof(float));
                else
                    memcpy(out, in, sizeof(uint16_t));
        }
    }
    free(staged);
    return status;
}

/* Every call reads the whole rectangle, which is small: one head's. */
static ps_status read_turned(slice from, char *values, ps_error *error)
{
    ps_weight_part upright = *from.part;
    upright.turned = false;
    upright.format = upright.stored_format;
    upright.rows = from.columns;
    const ps_weight stored = {upright.rows, from.part->rows, upright.format, 1, .parts = {upright}};
    float *row = calloc((size_t)stored.rows * (stored.columns + 1), sizeof *row);
    if (!row)
        return PS_FAIL_MEMORY(error);
    float *floats = row + from.columns;
    const ps_status status = ps_weight_read_floats(&stored, 0, stored.rows, floats, error);
    for (int32_t i = 0; i < from.n_rows && status == PS_OK; i++) {
        for (int32_t j = 0; j < from.columns; j++)
            row[j] = floats[(size_t)j * stored.columns + from.first_row + i];
        ps_floats_narrow(from.part->format.type, row, from.columns,
                         values +
                             ps_format_value_bytes(from.part->format, (size_t)i * from.columns));
    }
    free(row);
    return status;
}

/* MXFP4's scales in safetensors, a byte each. */
static ps_status read_exponents(const ps_tensor *tensor, size_t first, size_t count,
                                const ps_weight_rows *to, ps_error *error)
{
    PS_TRY(ps_tensor_read(tensor, first, count, to->biases, error));
    for (size_t i = 0; i < count; i++)
        to->scales[i] = ps_e2m1_scale(((const uint8_t *)to->biases)[i]);
    memset(to->biases, 0, count * sizeof *to->biases);
    return PS_OK;
}

/* `count` weights that follow each other in the part's tensors, from `first` on. */
static ps_status read_run(const ps_weight_part *part, size_t first, size_t count,
                          const ps_weight_rows *to, ps_error *error)
{
    const ps_weight_format format = part->format;
    if (part->values->blocks)
        return ps_block_type_read(part->values, first, count, *to, error);
    PS_TRY(ps_tensor_read(part->values, ps_format_value_bytes(format, first),
                          ps_format_value_bytes(format, count), to->values, error));
    if (!format.bits)
        return PS_OK;
    const size_t group = first / format.group_size, n_groups = count / format.group_size;
    if (format.levels == PS_LEVELS_E2M1)
        return read_exponents(part->scales, group, n_groups, to, error);
    PS_TRY(ps_tensor_read_floats(part->scales, group, n_groups, to->scales, error));
    return ps_tensor_read_floats(part->biases, group, n_groups, to->biases, error);
}

/* Here `first_row` counts the rows of the part's tensors. */
static ps_status read_consecutive(slice from, const ps_weight_rows *rows, ps_error *error)
{
    const ps_weight_part *part = from.part;
    const size_t first_row = from.first_row, columns = from.columns;
    if (!part->values) {
        ps_random_rows(part, from.columns, from.first_row, from.n_rows, rows);
        return PS_OK;
    }
    if (part->block.rows)
        return ps_fp8_blocks_read(part, from.columns, first_row, from.n_rows, rows, error);
    if (part->transposed_rows)
        return read_transposed(from, rows->values, error);
    if (!part->stored_columns)
        return read_run(part, first_row * columns, from.n_rows * columns, rows, error);
    for (int32_t i = 0; i < from.n_rows; i++) {
        const ps_weight_rows row = ps_rows_skip(part->format, *rows, i * columns);
        PS_TRY(read_run(part, (first_row + i) * part->stored_columns + part->first_column, columns,
                        &row, error));
    }
    return PS_OK;
}

/* A transposed tensor costs a pass over its matrix for each read, so this reads all rows between
 * the walk's first and last, which rise. */
static ps_status gather_transposed(slice from, char *values, ps_error *error)
{
    const ps_row_walk *walk = &from.part->walk;
    const size_t size = ps_format_value_bytes(from.part->format, from.columns);
    slice between = from;
    between.first_row = (int32_t)ps_walk_row(walk, from.first_row);
    between.n_rows =
        (int32_t)ps_walk_row(walk, from.first_row + from.n_rows - 1) - between.first_row + 1;
    char *staged = calloc(between.n_rows, size);
    const ps_status status =
        staged ? read_transposed(between, staged, error) : PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < from.n_rows && status == PS_OK; i++)
        memcpy(values + i * size,
               staged + (ps_walk_row(walk, from.first_row + i) - between.first_row) * size, size);
    free(staged);
    return status;
}

/* In the part's own format. */
static ps_status read_stored(slice from, const ps_weight_rows *rows, ps_error *error)
{
    const ps_weight_part *part = from.part;
    if (part->turned)
        return read_turned(from, rows->values, error);
    from.first_row += part->first_row;
    if (!part->walk.counts[0])
        return read_consecutive(from, rows, error);
    if (part->transposed_rows && part->values)
        return gather_transposed(from, rows->values, error);
    for (int32_t done = 0; done < from.n_rows;) {
        slice run = {part, from.columns, (int32_t)ps_walk_row(&part->walk, from.first_row + done),
                     1};
        while (done + run.n_rows < from.n_rows &&
               ps_walk_row(&part->walk, from.first_row + done + run.n_rows) ==
                   run.first_row + run.n_rows)
            run.n_rows++;
        const ps_weight_rows to = ps_rows_skip(part->format, *rows, (size_t)done * from.columns);
        PS_TRY(read_consecutive(run, &to, error));
        done += run.n_rows;
    }
    return PS_OK;
}

/* `format` is float32, or codes at least as wide as the part's. */
static ps_status read_widened(slice from, ps_weight_format format, const ps_weight_rows *rows,
                              ps_error *error)
{
    const ps_weight_format stored = from.part->format;
    const size_t columns = from.columns;
    const int32_t batch = PS_MIN(from.n_rows, STAGING_ELEMENTS / from.columns + 1);
    void *memory = calloc(1, ps_rows_bytes(stored, batch * columns));
    if (!memory)
        return PS_FAIL_MEMORY(error);
    const ps_weight_rows staged = ps_rows_place(stored, batch * columns, memory);
    ps_status status = PS_OK;
    for (int32_t done = 0; done < from.n_rows; done += batch) {
        const slice some = {from.part, from.columns, from.first_row + done,
                            PS_MIN(batch, from.n_rows - done)};
        status = read_stored(some, &staged, error);
        if (status != PS_OK)
            break;
        const size_t count = some.n_rows * columns;
        const ps_weight_rows out = ps_rows_skip(format, *rows, done * columns);
        if (format.bits)
            ps_rows_widen(stored, &staged, count, format, &out);
        else if (stored.bits)
            ps_rows_dequantise(stored, &staged, count, out.values);
        else
            ps_floats_widen(stored.type, staged.values, count, out.values);
    }
    free(memory);
    return status;
}

static ps_status read_parts(const ps_weight *weight, ps_weight_format format, int32_t first_row,
                            int32_t n_rows, const ps_weight_rows *rows, ps_error *error)
{
    int32_t part_start = 0;
    for (int32_t i = 0; i < weight->n_parts; part_start += weight->parts[i++].rows) {
        const ps_weight_part *part = &weight->parts[i];
        const int32_t begin = PS_MAX(first_row, part_start);
        const int32_t end = PS_MIN(first_row + n_rows, part_start + part->rows);
        if (begin >= end)
            continue;
        const slice from = {part, weight->columns, begin - part_start, end - begin};
        const ps_weight_rows out =
            ps_rows_skip(format, *rows, (size_t)(begin - first_row) * weight->columns);
        PS_TRY(ps_weight_formats_equal(part->format, format)
                   ? read_stored(from, &out, error)
                   : read_widened(from, format, &out, error));
    }
    return PS_OK;
}

static void copy_run(ps_weight_format format, ps_weight_rows from, size_t count, ps_weight_rows to)
{
    memcpy(to.values, from.values, ps_format_value_bytes(format, count));
    if (format.bits) {
        memcpy(to.scales, from.scales, ps_format_scales(format, count) * sizeof *to.scales);
        memcpy(to.biases, from.biases, ps_format_scales(format, count) * sizeof *to.biases);
    }
    if (format.nested)
        memcpy(to.factors, from.factors, ps_format_factors(format, count) * sizeof *to.factors);
}

/* Takes the weight's columns out of whole rows. */
static ps_status read_sections(const ps_weight *weight, ps_weight_format format, int32_t first_row,
                               int32_t n_rows, const ps_weight_rows *rows, ps_error *error)
{
    ps_weight whole = *weight;
    whole.columns = weight->whole_columns;
    const size_t section = whole.columns / weight->n_sections;
    const size_t run = weight->columns / weight->n_sections;
    const int32_t batch = PS_MIN(n_rows, STAGING_ELEMENTS / whole.columns + 1);
    void *memory = calloc(1, ps_rows_bytes(format, (size_t)batch * whole.columns));
    if (!memory)
        return PS_FAIL_MEMORY(error);
    const ps_weight_rows staged = ps_rows_place(format, (size_t)batch * whole.columns, memory);
    ps_status status = PS_OK;
    for (int32_t done = 0; done < n_rows && status == PS_OK; done += batch) {
        const int32_t count = PS_MIN(batch, n_rows - done);
        status = read_parts(&whole, format, first_row + done, count, &staged, error);
        for (int32_t i = 0; i < count * weight->n_sections; i++)
            copy_run(format, ps_rows_skip(format, staged, i * section + weight->first_column), run,
                     ps_rows_skip(format, *rows, (size_t)done * weight->columns + i * run));
    }
    free(memory);
    return status;
}

static ps_status read_as(const ps_weight *weight, ps_weight_format format, int32_t first_row,
                         int32_t n_rows, const ps_weight_rows *rows, ps_error *error)
{
    if (!weight->whole_columns)
        return read_parts(weight, format, first_row, n_rows, rows, error);
    /* A random row is made as a whole, and several sections' runs are shorter than a disk's page.
     */
    if (ps_weight_is_random(weight) || weight->n_sections > 1)
        return read_sections(weight, format, first_row, n_rows, rows, error);
    ps_weight rectangle = *weight;
    for (ps_weight_part *part = rectangle.parts; part < rectangle.parts + weight->n_parts; part++) {
        part->stored_columns = PS_MAX(part->stored_columns, weight->whole_columns);
        part->first_column += weight->first_column;
    }
    return read_parts(&rectangle, format, first_row, n_rows, rows, error);
}

ps_status ps_weight_read(const ps_weight *weight, int32_t first_row, int32_t n_rows,
                         const ps_weight_rows *rows, ps_error *error)
{
    return read_as(weight, weight->format, first_row, n_rows, rows, error);
}

ps_status ps_weight_read_floats(const ps_weight *weight, int32_t first_row, int32_t n_rows,
                                float *floats, ps_error *error)
{
    const ps_weight_rows rows = {.values = floats};
    return read_as(weight, (ps_weight_format){.type = PS_F32}, first_row, n_rows, &rows, error);
}
