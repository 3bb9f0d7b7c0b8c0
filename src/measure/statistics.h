/* Summing up repeated measurements. */
#ifndef PS_MEASURE_STATISTICS_H
#define PS_MEASURE_STATISTICS_H

#include <stdint.h>

/* Sorts at least one value, and interpolates: a `share` of 0 is the least, and 0.5 the median. */
double ps_quantile(double *values, int32_t count, double share);

#endif
