#include "cli/output.h"

#include <math.h>
#include <stdio.h>

json_object *ps_output_real(double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.9g", value);
    return isfinite(value) ? json_object_new_double_s(value, text) : NULL;
}

void ps_output_print(json_object *value)
{
    puts(ps_json_text(value));
    json_object_put(value);
}
