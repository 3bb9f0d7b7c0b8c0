#include "measure/statistics.h"

#include <stdlib.h>

static int compare_reals(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double ps_quantile(double *values, int32_t count, double share)
{
    qsort(values, count, sizeof *values, compare_reals);
    const double place = share * (count - 1);
    const int32_t below = (int32_t)place, above = below + (place > below);
    return values[below] + (place - below) * (values[above] - values[below]);
}
