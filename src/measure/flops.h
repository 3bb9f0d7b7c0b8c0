/* The arithmetic that a plan asks for, from which a benchmark's limit follows. */
#ifndef PS_MEASURE_FLOPS_H
#define PS_MEASURE_FLOPS_H

#include "plan/plan.h"

/* Two for each multiply-add of the target's products, attention and scans, in a row that sees
 * `n_positions`. A row without an output stops after the last op that leaves something for later
 * rows, unless the plan pools. */
double ps_row_flops(const ps_plan *plan, int32_t n_positions, bool has_output);

#endif
