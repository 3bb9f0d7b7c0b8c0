/* JSON Schema to GBNF. */
#ifndef PS_TEXT_SCHEMA_H
#define PS_TEXT_SCHEMA_H

#include "base/json.h"
#include "base/memory.h"

/* Appends rules to `gbnf`. The one called `name` matches only JSON texts that `schema` accepts,
 * without white space around them, and the other rules' names start with "NAME-". A "$ref" points
 * into `document`, which is the schema or holds it. A keyword that wouldn't be enforced is
 * PS_ERROR_ARGUMENT, with its name and place. */
ps_status ps_schema_to_gbnf(json_object *schema, json_object *document, const char *name,
                            ps_buffer *gbnf, ps_error *error);

#endif
