/* Filters, tests, methods and global functions: each is one row of a table. */
#ifndef PS_TEXT_JINJA_BUILTINS_H
#define PS_TEXT_JINJA_BUILTINS_H

#include "text/jinja/value.h"

/* Starts as {0}. */
typedef struct {
    jinja_list positional;
    jinja_dict keywords;
} jinja_arguments;

typedef struct {
    jinja_value self;  /* what is filtered or tested, or a method's object */
    jinja_value at[4]; /* the arguments in the order of the row's parameters, or J_MISSING */
    const jinja_arguments *arguments;
    int variant;
} jinja_call;

typedef jinja_value jinja_builtin_fn(jinja_context *c, const jinja_call *call);

/* A table ends with a row that has no name. */
typedef struct jinja_builtin {
    const char *name;
    jinja_builtin_fn *function; /* NULL: Python has it, and calling it is refused */
    const char *parameters;     /* "old new count?", or "*" for one that reads `arguments` */
    int variant;                /* tells apart the rows that share a function */
} jinja_builtin;

/* The variant of a method that the sandbox hides because it changes its object. */
enum { METHOD_MUTATES = -1 };

/* A global function, or a method with its object. */
typedef struct jinja_function {
    const jinja_builtin *builtin;
    jinja_value self;
} jinja_function;

/* These give NULL for an unknown name. */
const jinja_builtin *ps_jinja_find_builtin(const jinja_builtin *table, jinja_value name);
const jinja_builtin *ps_jinja_find_filter(jinja_value name);
const jinja_builtin *ps_jinja_find_sequence_filter(jinja_value name);
const jinja_builtin *ps_jinja_find_test(jinja_value name);
const jinja_builtin *ps_jinja_find_global(jinja_value name);
const jinja_builtin *ps_jinja_find_method(jinja_type type, jinja_value name);
const jinja_builtin *ps_jinja_find_string_method(jinja_value name);

jinja_value ps_jinja_bind(jinja_context *c, const jinja_builtin *builtin, jinja_value self);
jinja_value ps_jinja_call_builtin(jinja_context *c, const jinja_builtin *builtin, jinja_value self,
                                  const jinja_arguments *arguments);

/* Shared by several tables. */
jinja_builtin_fn ps_jinja_tojson, ps_jinja_format_method, ps_jinja_pad, ps_jinja_replace;
jinja_value ps_jinja_range(jinja_context *c, jinja_int start, jinja_int stop, jinja_int step);
jinja_list ps_jinja_split_lines(jinja_context *c, jinja_value string, bool keep_ends);
/* A string as it is, or that many spaces. */
jinja_value ps_jinja_indentation(jinja_context *c, jinja_value width);
/* Python's float() of a string, or J_MISSING. */
jinja_value ps_jinja_read_float(jinja_context *c, jinja_value string);
/* Python's int() of a string, or J_MISSING. */
jinja_value ps_jinja_read_int(jinja_context *c, jinja_value string, int64_t base);

#endif
