#include "cli/output.h"

#include <stdio.h>

void ps_output_print(json_object *value)
{
    puts(ps_json_text(value));
    json_object_put(value);
}
