/* JSON Schema to GBNF. */
#ifndef PS_TEXT_SCHEMA_H
#define PS_TEXT_SCHEMA_H

#include "base/json.h"
#include "base/memory.h"

enum { PS_SCHEMA_MAX_STEPS = 20 * 1000 * 1000 };

/* Appends rules to `gbnf`. The one called `name` matches only JSON texts that `schema` accepts,
 * without white space around them, and the other rules' names start with "NAME-". A "$ref" points
 * into `document`, which is the schema or holds it. A keyword that wouldn't be enforced is
 * PS_ERROR_ARGUMENT, with its name and place. */
ps_status ps_schema_to_gbnf(json_object *schema, json_object *document, const char *name,
                            ps_buffer *gbnf, ps_error *error);
/* The same for one of many schemas that share a limit. Adds its work to `n_steps`, whatever the
 * result. */
ps_status ps_schema_to_gbnf_counting(json_object *schema, json_object *document, const char *name,
                                     size_t *n_steps, ps_buffer *gbnf, ps_error *error);

/* Copies the step of a "$ref" that follows the slash at `*pointer`, without its escapes, and moves
 * past it. False if it doesn't fit in `size` bytes, with its terminator. */
bool ps_schema_read_step(const char **pointer, char *step, size_t size);
/* The index that such a step names, or SIZE_MAX if `container` has no items or the step isn't one.
 */
size_t ps_schema_step_index(const json_object *container, const char *step);

#endif
