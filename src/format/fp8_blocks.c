#include "format/fp8_blocks.h"

#include <stdlib.h>
#include <string.h>

#include "base/fp8.h"
#include "base/memory.h"
#include "format/checkpoint.h"

ps_weight_format ps_fp8_blocks_format(ps_block_shape block, int32_t columns)
{
    for (int32_t size = 128; ps_weight_group_is_valid(size); size /= 2)
        if (columns % size == 0 && block.columns % size == 0)
            return (ps_weight_format){8, size, .type = PS_E4M3};
    return (ps_weight_format){.type = PS_F32};
}

static ps_status refuse_values(const ps_tensor *tensor, ps_error *error)
{
    return PS_FAIL(error, PS_ERROR_FORMAT, "%s: tensor %s has values that aren't finite",
                   tensor->path, tensor->name);
}

/* Eight at a time: only NaN's magnitude carries into the sign's place when 1 is added. */
static bool has_nan(const uint8_t *codes, size_t count)
{
    const uint64_t ones = 0x0101010101010101;
    uint64_t carries = 0, word;
    for (; count >= 8; count -= 8, codes += 8) {
        memcpy(&word, codes, 8);
        carries |= (word & 0x7f * ones) + ones;
    }
    for (size_t i = 0; i < count; i++)
        carries |= (codes[i] & 0x7fu) + 1;
    return carries & 0x80 * ones;
}

static ps_status read_codes(const ps_weight_part *part, size_t columns, size_t first_row,
                            size_t n_rows, uint8_t *codes, ps_error *error)
{
    const size_t pitch = part->values->shape[part->values->rank - 1];
    const size_t rows_at_once = pitch == columns ? n_rows : 1;
    for (size_t i = 0; i < n_rows; i += rows_at_once)
        PS_TRY(ps_tensor_read(part->values, (first_row + i) * pitch + part->first_column,
                              rows_at_once * columns, codes + i * columns, error));
    return has_nan(codes, n_rows * columns) ? refuse_values(part->values, error) : PS_OK;
}

/* The row of the scales that a row of the codes has. Each stacked matrix starts a new one. */
static size_t block_row(const ps_weight_part *part, size_t row)
{
    const int32_t axis = part->values->rank - 2;
    const size_t height = part->values->shape[axis];
    return row / height * part->scales->shape[axis] + row % height / part->block.rows;
}

/* A byte of E8M0 is an exponent alone. Its NaN, 255, becomes infinity here. */
static ps_status read_powers(const ps_tensor *tensor, size_t first, size_t count, float *scales,
                             ps_error *error)
{
    const uint8_t *exponents = (const uint8_t *)scales;
    PS_TRY(ps_tensor_read(tensor, first, count, scales, error));
    for (size_t i = count; i-- > 0;) /* from the end, since it widens in place */
        scales[i] = ldexpf(1, exponents[i] - 127);
    return PS_OK;
}

static ps_status read_scales(const ps_tensor *tensor, size_t row, float *scales, ps_error *error)
{
    const size_t count = tensor->shape[tensor->rank - 1];
    PS_TRY(strcmp(tensor->dtype, "F8_E8M0") == 0
               ? read_powers(tensor, row * count, count, scales, error)
               : ps_tensor_read_floats(tensor, row * count, count, scales, error));
    for (size_t i = 0; i < count; i++)
        if (!isfinite(scales[i] * PS_FP8_MAX))
            return refuse_values(tensor, error);
    return PS_OK;
}

/* Gives row `index` its groups' scales, or else its floats. */
static void scale_row(const ps_weight_part *part, int32_t columns, const float *scales,
                      const uint8_t *codes, size_t index, const ps_weight_rows *rows)
{
    const int32_t step = part->format.bits ? part->format.group_size : 1;
    for (int32_t i = 0; i < columns; i += step) {
        const float scale = scales[(part->first_column + i) / part->block.columns];
        const size_t at = index * columns + i;
        if (part->format.bits) {
            rows->scales[at / step] = scale;
            rows->biases[at / step] = 0;
        } else {
            ((float *)rows->values)[at] = scale * ps_fp8_to_float(codes[at]);
        }
    }
}

ps_status ps_fp8_blocks_read(const ps_weight_part *part, int32_t columns, size_t first_row,
                             int32_t n_rows, const ps_weight_rows *rows, ps_error *error)
{
    const size_t n_scales = part->scales->shape[part->scales->rank - 1];
    const size_t staged_bytes = part->format.bits ? 0 : (size_t)n_rows * columns;
    float *scales = calloc(1, n_scales * sizeof *scales + staged_bytes);
    if (!scales)
        return PS_FAIL_MEMORY(error);
    uint8_t *codes = part->format.bits ? rows->values : (uint8_t *)(scales + n_scales);
    ps_status status = read_codes(part, columns, first_row, n_rows, codes, error);
    for (int32_t i = 0; i < n_rows && status == PS_OK; i++) {
        const size_t row = block_row(part, first_row + i);
        if (i == 0 || row != block_row(part, first_row + i - 1))
            status = read_scales(part->scales, row, scales, error);
        scale_row(part, columns, scales, codes, i, rows);
    }
    free(scales);
    return status;
}
