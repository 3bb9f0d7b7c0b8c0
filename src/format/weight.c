#include "format/weight.h"

#include <stdlib.h>
#include <string.h>

#include "base/fp8.h"
#include "base/memory.h"
#include "format/blocks.h"
#include "format/random.h"
#include "format/safetensors.h"

enum { MAX_GROUP_SIZE = 128, STAGING_ELEMENTS = 1 << 18 };

/* Consecutive rows of one part. */
typedef struct {
    const ps_weight_part *part;
    int32_t columns, first_row, n_rows;
} slice;

static size_t row_bytes(ps_weight_format format, int32_t columns)
{
    return format.bits ? (size_t)columns * format.bits / 8
                       : columns * ps_float_type_bytes(format.type);
}

static size_t row_groups(ps_weight_format format, int32_t columns)
{
    return format.bits ? columns / format.group_size : 0;
}

size_t ps_weight_row_bytes(const ps_weight *weight)
{
    return row_bytes(weight->format, weight->columns);
}

size_t ps_weight_bytes(const ps_weight *weight)
{
    const ps_float_type type = weight->format.type;
    const size_t group_bytes = type == PS_E4M3 ? sizeof(float) : 2 * ps_float_type_bytes(type);
    return weight->rows * (ps_weight_row_bytes(weight) +
                           row_groups(weight->format, weight->columns) * group_bytes);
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

static ps_weight_rows skip_rows(ps_weight_rows rows, ps_weight_format format, int32_t columns,
                                int32_t n_rows)
{
    rows.values = (char *)rows.values + n_rows * row_bytes(format, columns);
    if (format.bits) {
        rows.scales += n_rows * row_groups(format, columns);
        rows.biases += n_rows * row_groups(format, columns);
    }
    return rows;
}

/* The file has [columns, rows]: each stored row gives one element of every row that is wanted. */
static ps_status read_transposed(slice from, char *values, ps_error *error)
{
    const size_t size = ps_float_type_bytes(from.part->format.type);
    const size_t stride = from.part->rows * size, run = from.n_rows * size;
    /* Neighbouring runs are read in one call, with what lies between them, while that is short. */
    const int32_t per_read = stride <= 16384 ? (int32_t)(STAGING_ELEMENTS / stride) : 1;
    char *staged = malloc((per_read - 1) * stride + run);
    if (!staged)
        return PS_FAIL_MEMORY(error);
    ps_status status = PS_OK;
    for (int32_t first = 0; first < from.columns && status == PS_OK; first += per_read) {
        const int32_t n_columns = PS_MIN(per_read, from.columns - first);
        status = ps_tensor_read(from.part->values, first * stride + from.first_row * size,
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
                         values + i * row_bytes(from.part->format, from.columns));
    }
    free(row);
    return status;
}

/* `count` weights that follow each other in the part's tensors, from `first` on. */
static ps_status read_run(const ps_weight_part *part, size_t first, size_t count,
                          const ps_weight_rows *to, ps_error *error)
{
    const ps_weight_format format = part->format;
    const size_t bits = format.bits ? (size_t)format.bits : 8 * ps_float_type_bytes(format.type);
    PS_TRY(ps_tensor_read(part->values, first * bits / 8, count * bits / 8, to->values, error));
    if (!format.bits)
        return PS_OK;
    const size_t group = first / format.group_size, n_groups = count / format.group_size;
    PS_TRY(ps_tensor_read_floats(part->scales, group, n_groups, to->scales, error));
    return ps_tensor_read_floats(part->biases, group, n_groups, to->biases, error);
}

/* In the part's own format. */
static ps_status read_stored(slice from, const ps_weight_rows *rows, ps_error *error)
{
    const ps_weight_part *part = from.part;
    const size_t first_row = (size_t)part->first_row + from.first_row;
    if (part->turned)
        return read_turned(from, rows->values, error);
    if (!part->values) {
        ps_random_rows(part, from.columns, (int32_t)first_row, from.n_rows, rows);
        return PS_OK;
    }
    if (part->block.rows)
        return ps_blocks_read(part, from.columns, first_row, from.n_rows, rows, error);
    if (part->transposed)
        return read_transposed(from, rows->values, error);
    if (!part->stored_columns)
        return read_run(part, first_row * from.columns, (size_t)from.n_rows * from.columns, rows,
                        error);
    for (int32_t i = 0; i < from.n_rows; i++) {
        const ps_weight_rows row = skip_rows(*rows, part->format, from.columns, i);
        PS_TRY(read_run(part, (first_row + i) * part->stored_columns + part->first_column,
                        from.columns, &row, error));
    }
    return PS_OK;
}

static void dequantize(ps_weight_format format, const ps_weight_rows *in, size_t count, float *out)
{
    uint8_t codes[MAX_GROUP_SIZE];
    for (size_t group = 0; group < count / format.group_size; group++) {
        const size_t first = group * format.group_size;
        ps_codes_unpack(format.bits, (const uint8_t *)in->values + first * format.bits / 8,
                        format.group_size, codes);
        const float scale = in->scales[group], bias = in->biases[group];
        for (int32_t i = 0; i < format.group_size; i++)
            out[first + i] = format.type == PS_E4M3 ? scale * ps_fp8_to_float(codes[i])
                                                    : scale * (float)codes[i] + bias;
    }
}

/* The same codes in more bits, and the same scales over smaller groups. */
static void widen_codes(ps_weight_format from, const ps_weight_rows *in, size_t count,
                        ps_weight_format to, const ps_weight_rows *out)
{
    uint8_t codes[MAX_GROUP_SIZE];
    for (size_t group = 0; group < count / to.group_size; group++) {
        const size_t first = group * to.group_size;
        ps_codes_unpack(from.bits, (const uint8_t *)in->values + first * from.bits / 8,
                        to.group_size, codes);
        ps_codes_pack(to.bits, codes, to.group_size, (uint8_t *)out->values + first * to.bits / 8);
        out->scales[group] = in->scales[first / from.group_size];
        out->biases[group] = in->biases[first / from.group_size];
    }
}

/* `format` is float32, or codes at least as wide as the part's. */
static ps_status read_widened(slice from, ps_weight_format format, const ps_weight_rows *rows,
                              ps_error *error)
{
    const ps_weight_format stored = from.part->format;
    const int32_t batch = PS_MIN(from.n_rows, STAGING_ELEMENTS / from.columns + 1);
    const size_t n_groups = batch * row_groups(stored, from.columns);
    float *memory =
        calloc(1, 2 * n_groups * sizeof *memory + batch * row_bytes(stored, from.columns));
    if (!memory)
        return PS_FAIL_MEMORY(error);
    const ps_weight_rows staged = {memory + 2 * n_groups, memory, memory + n_groups};
    ps_status status = PS_OK;
    for (int32_t done = 0; done < from.n_rows; done += batch) {
        const slice some = {from.part, from.columns, from.first_row + done,
                            PS_MIN(batch, from.n_rows - done)};
        status = read_stored(some, &staged, error);
        if (status != PS_OK)
            break;
        const size_t count = (size_t)some.n_rows * from.columns;
        const ps_weight_rows out = skip_rows(*rows, format, from.columns, done);
        if (format.bits)
            widen_codes(stored, &staged, count, format, &out);
        else if (stored.bits)
            dequantize(stored, &staged, count, out.values);
        else
            ps_floats_widen(stored.type, staged.values, count, out.values);
    }
    free(memory);
    return status;
}

static ps_status read_as(const ps_weight *weight, ps_weight_format format, int32_t first_row,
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
        const ps_weight_rows out = skip_rows(*rows, format, weight->columns, begin - first_row);
        PS_TRY(ps_weight_formats_equal(part->format, format)
                   ? read_stored(from, &out, error)
                   : read_widened(from, format, &out, error));
    }
    return PS_OK;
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
