/* The rule for each type of value. A function that returns an int returns a rule's number. */
#ifndef PS_TEXT_SCHEMA_TRANSLATE_H
#define PS_TEXT_SCHEMA_TRANSLATE_H

#include "text/schema/branches.h"
#include "text/schema/rules.h"

/* A branch whose rule has a number but no alternatives yet. */
typedef struct ps_schema_pending {
    ps_schema_branch branch;
    int rule;
} ps_schema_pending;

/* schema.c */
int ps_translate_choice(ps_schema_context *context, ps_schema_choice choice);
/* The same as ps_branch_counts, but refuses a minimum that a grammar can't count to. */
ps_schema_counts ps_translate_counts(ps_schema_context *context, const ps_schema_branch *branch,
                                     const char *min_keyword, const char *max_keyword);

/* containers.c */
int ps_translate_array(ps_schema_context *context, const ps_schema_branch *branch);
int ps_translate_object(ps_schema_context *context, const ps_schema_branch *branch);
void ps_branch_add_required(ps_schema_context *context, const ps_schema_branch *branch,
                            ps_schema_table *names);

/* strings.c. The string is none of the `excluded`. */
int ps_translate_string(ps_schema_context *context, const ps_schema_branch *branch,
                        const ps_slice *excluded, size_t n_excluded);
bool ps_branch_accepts_string(ps_schema_context *context, const ps_schema_branch *branch,
                              ps_slice text);
/* Appends to the context's text the GBNF for exactly this string, quotes included. */
void ps_translate_literal_string(ps_schema_context *context, ps_slice text);

/* formats.c. The regular expression of a string format: "" if any string will do, and NULL if the
 * format is unknown. */
const char *ps_schema_format_pattern(const char *format);

/* numbers.c */
int ps_translate_number(ps_schema_context *context, const ps_schema_branch *branch,
                        bool has_fraction);
bool ps_branch_accepts_number(const ps_schema_branch *branch, json_object *number);
/* Exact for every integer and every double. */
bool ps_schema_numbers_are_equal(json_object *a, json_object *b);

#endif
