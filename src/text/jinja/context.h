/* The state of one parse or one render, used by one thread.
 *
 * Nearly any operation on a value can fail, so a failure jumps straight back to ps_jinja_guard.
 * That leaks nothing as long as the code in this folder takes memory from the context alone. */
#ifndef PS_TEXT_JINJA_CONTEXT_H
#define PS_TEXT_JINJA_CONTEXT_H

#include <setjmp.h>
#include <string.h>

#include "text/jinja/jinja.h"

typedef struct {
    ps_arena arena;
    /* The output so far. Strings are built at its end and then moved off it, like a stack. */
    ps_buffer text;
    uint64_t n_steps;
    int depth;
    int line;             /* for messages; 0 outside the template */
    ps_status fault_code; /* what ps_jinja_fail reports */
    ps_error *error;
    jmp_buf on_failure;
    struct jinja_dict *variables;
    struct jinja_scope *spare_scopes;
} jinja_context;

/* Calls `work` in the C locale and returns the failure that ended it, if any. */
ps_status ps_jinja_guard(jinja_context *c, void (*work)(jinja_context *, void *), void *data);

_Noreturn void ps_jinja_fail(jinja_context *c, const char *format, ...) PS_PRINTF(2);
/* Fails with "WHAT is not supported". */
_Noreturn void ps_jinja_refuse(jinja_context *c, const char *format, ...) PS_PRINTF(2);

/* Zeroed memory that lasts as long as the arena. */
void *ps_jinja_alloc(jinja_context *c, size_t count, size_t item_size);
/* Fails when a string or a list of this size is past the limit. */
void ps_jinja_check_size(jinja_context *c, size_t size_bytes);

/* These append to c->text, into which their arguments must not point. */
void ps_jinja_put(jinja_context *c, const char *bytes, size_t size);
void ps_jinja_put_text(jinja_context *c, const char *text);
void ps_jinja_printf(jinja_context *c, const char *format, ...) PS_PRINTF(2);

/* A fuzzer reaches the limit sooner, so that it is slow only where work goes unpaid. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { JINJA_STEP_COST = 1000 };
#else
enum { JINJA_STEP_COST = 1 };
#endif

/* Work that grows with the data pays in proportion, so the step limit bounds the time. */
static inline void spend(jinja_context *c, size_t n_steps)
{
    c->n_steps += n_steps * JINJA_STEP_COST;
    if (c->n_steps > PS_JINJA_MAX_STEPS)
        ps_jinja_fail(c, "past the limit of %d steps", PS_JINJA_MAX_STEPS);
}

/* For bytes that the C library copies, compares or searches. */
static inline void spend_bytes(jinja_context *c, size_t size)
{
    spend(c, 1 + size / 16);
}

/* Every cycle of recursive calls passes through this pair. */
static inline void descend(jinja_context *c)
{
    spend(c, 1);
    if (++c->depth > PS_JINJA_MAX_DEPTH)
        ps_jinja_fail(c, "past the limit of %d levels of nesting", PS_JINJA_MAX_DEPTH);
}

static inline void ascend(jinja_context *c)
{
    c->depth--;
}

#endif
