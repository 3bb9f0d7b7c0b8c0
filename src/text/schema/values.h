/* Which given values a schema accepts, and whether two schemas can accept the same one. */
#ifndef PS_TEXT_SCHEMA_VALUES_H
#define PS_TEXT_SCHEMA_VALUES_H

#include "text/schema/branches.h"

typedef PS_SCHEMA_LIST(json_object *) ps_schema_values;

/* True when the branch has an "enum" or a "const". Gives the values that it accepts. */
bool ps_branch_values(ps_schema_context *context, const ps_schema_branch *branch,
                      ps_schema_values *values);
/* Never true of an invalid value. Like the grammar, it may be false of a valid one. */
bool ps_choice_accepts(ps_schema_context *context, const ps_schema_choice *choice,
                       json_object *value);
bool ps_choice_accepts_name(ps_schema_context *context, const ps_schema_choice *choice,
                            const char *name);
/* Refuses the branch unless nothing that it generates can match one of its rivals. */
void ps_branch_check_rivals(ps_schema_context *context, const ps_schema_branch *branch);

#endif
