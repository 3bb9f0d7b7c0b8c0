/* Building the JSON that commands print. */
#ifndef PS_CLI_OUTPUT_H
#define PS_CLI_OUTPUT_H

#include "base/json.h"

/* A number with nine digits: enough to give a float32 back exactly, without a double's tail. */
json_object *ps_output_real(double value);
/* Prints the value as one line of standard output, and releases it. */
void ps_output_print(json_object *value);

#endif
