/* Jinja as transformers sets it up for chat templates. docs/templates.md describes the language. */
#ifndef PS_TEXT_JINJA_H
#define PS_TEXT_JINJA_H

#include "base/json.h"
#include "base/memory.h"

enum {
    PS_JINJA_MAX_SOURCE_BYTES = 1 << 20,
    PS_JINJA_MAX_DEPTH = 2000,           /* statements, expressions, calls and data, together */
    PS_JINJA_MAX_STEPS = 500 * 1000000,  /* a step is about one node evaluated or item visited */
    PS_JINJA_MAX_RANGE = 100000,         /* as in Jinja's sandbox */
    PS_JINJA_MAX_TEXT_BYTES = 256 << 20, /* the output, and any one string or list */
    PS_JINJA_MAX_MEMORY_BYTES = 1 << 30,
};

/* A parsed template. Immutable: any number of threads may render one. */
typedef struct ps_jinja ps_jinja;

/* Messages of both functions begin with the template's line, except those of raise_exception. */
ps_status ps_jinja_create(const char *source, size_t size, ps_jinja **jinja, ps_error *error);
void ps_jinja_destroy(ps_jinja *jinja);

/* The members of two objects are the template's variables, and `variables` wins over `defaults`.
 * Appends to `output`, or adds nothing if the template fails. */
ps_status ps_jinja_render(const ps_jinja *jinja, json_object *defaults, json_object *variables,
                          ps_buffer *output, ps_error *error);

#endif
