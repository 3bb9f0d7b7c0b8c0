/* Reads block FP8: a tensor of E4M3 codes, and a scale that multiplies each block of it. The blocks
 * at a matrix's edges may be partial. */
#ifndef PS_FORMAT_FP8_BLOCKS_H
#define PS_FORMAT_FP8_BLOCKS_H

#include "format/weight.h"

/* FP8 in the largest groups that divide both a row and a block, or float32 if none does. */
ps_weight_format ps_fp8_blocks_format(ps_block_shape block, int32_t columns);
/* Rows of a part that has blocks, in the part's format. `first_row` counts through its tensor. NaN
 * and scales that aren't finite are refused. */
ps_status ps_fp8_blocks_read(const ps_weight_part *part, int32_t columns, size_t first_row,
                             int32_t n_rows, const ps_weight_rows *rows, ps_error *error);

#endif
