/* A schema with its "$ref", "allOf", "anyOf" and "oneOf" multiplied out: a choice of branches, each
 * of which is some plain schemas that all apply. They are never merged into one, so that
 * "additionalProperties" and "items" keep the siblings that they were written beside. */
#ifndef PS_TEXT_SCHEMA_BRANCHES_H
#define PS_TEXT_SCHEMA_BRANCHES_H

#include "text/schema/keywords.h"

typedef PS_SCHEMA_LIST(ps_schema_node *) ps_schema_nodes;

typedef struct {
    ps_schema_nodes parts;
    ps_schema_nodes rivals; /* the options of a "oneOf" that weren't taken, and must not match */
    ps_schema_types types;
} ps_schema_branch;

typedef struct ps_schema_choice {
    PS_SCHEMA_LIST(ps_schema_branch) branches;
    const ps_schema_node *place;
} ps_schema_choice;

const ps_schema_choice *ps_schema_expand(ps_schema_context *context, ps_schema_node *schema);

/* What the branch asks of a member's value (with NULL, of any undeclared one), of members' names,
 * and of an item. */
ps_schema_choice ps_branch_member(ps_schema_context *context, const ps_schema_branch *branch,
                                  const char *name);
ps_schema_choice ps_branch_names(ps_schema_context *context, const ps_schema_branch *branch);
ps_schema_choice ps_branch_item(ps_schema_context *context, const ps_schema_branch *branch,
                                size_t index);
/* How many items have schemas of their own. */
size_t ps_branch_n_prefix_items(const ps_schema_branch *branch);

/* The types that are generated. Unless the branch states some, those its keywords are about. */
unsigned ps_branch_types(const ps_schema_branch *branch);

typedef struct {
    int32_t min, max;
} ps_schema_counts;

/* The bounds of "minLength" and "maxLength", or of another such pair. */
ps_schema_counts ps_branch_counts(const ps_schema_branch *branch, const char *min_keyword,
                                  const char *max_keyword);

#endif
