/* The grammar while it is built. A rule is a list of alternatives in GBNF, which name other rules
 * by number. An alternative that names a rule which matches nothing is dropped when the grammar is
 * written, so such a rule must not be under a `?` or `*` unless the alternative also needs it. */
#ifndef PS_TEXT_SCHEMA_RULES_H
#define PS_TEXT_SCHEMA_RULES_H

#include "text/schema/context.h"

/* In a format, a reference to the rule whose number is the argument. */
#define PS_RULE " \001%d "

typedef struct ps_schema_rule {
    PS_SCHEMA_LIST(const char *) alternatives;
    const ps_schema_node *place;
} ps_schema_rule;

/* Without alternatives, so far. */
int ps_rules_create(ps_schema_context *context);
/* Gives the rule that was made for this key, or else makes it and returns true. Keys of different
 * kinds start with different bytes. */
bool ps_rules_create_once(ps_schema_context *context, const void *key, size_t size, int *rule);
#define PS_RULE_ADD(context, rule, ...)                                                            \
    ps_rules_add(context, rule, ps_schema_format(context, __VA_ARGS__))
void ps_rules_add(ps_schema_context *context, int rule, const char *alternative);
/* The one rule that has this text. */
int ps_rules_shared(ps_schema_context *context, const char *text);

/* The white space inside brackets and after a comma. */
int ps_rules_space(ps_schema_context *context);
/* The suffix for `min` to `max` repeats. A bound past PS_SCHEMA_MAX_REPEAT is lowered to it. */
const char *ps_rules_repeat(ps_schema_context *context, int32_t min, int32_t max);

/* Appends the rules that `root` needs. Fails if it matches nothing. */
void ps_rules_write(ps_schema_context *context, int root, const char *name, ps_buffer *gbnf);

#endif
