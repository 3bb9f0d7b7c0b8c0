/* Random weights, for benchmarks and tests. */
#ifndef PS_FORMAT_RANDOM_H
#define PS_FORMAT_RANDOM_H

#include "format/weight.h"

/* Rows of a part that has no tensors, in the part's format. */
void ps_random_rows(const ps_weight_part *part, int32_t columns, int32_t first_row, int32_t n_rows,
                    const ps_weight_rows *rows);
/* Values spread evenly within `spread` of `centre`. */
void ps_random_vector(uint64_t seed, float centre, float spread, int32_t size, float *values);

#endif
