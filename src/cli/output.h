/* The JSON that commands print. */
#ifndef PS_CLI_OUTPUT_H
#define PS_CLI_OUTPUT_H

#include "base/json.h"

/* Prints the value as one line of standard output, and releases it. */
void ps_output_print(json_object *value);

#endif
