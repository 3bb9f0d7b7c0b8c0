/* Affine quantisation, with MLX's rounding. */
#ifndef PS_FORMAT_AFFINE_H
#define PS_FORMAT_AFFINE_H

#include "format/weight.h"

/* Quantises `count` floats, a whole number of groups. The scales and biases are left for the caller
 * to round to the format's type. False when a value isn't finite. */
bool ps_affine_quantize(ps_weight_format format, const float *floats, size_t count,
                        const ps_weight_rows *rows);

#endif
