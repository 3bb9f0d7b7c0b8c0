/* The memory, the budget and the failure of one translation. A failure jumps back to
 * ps_schema_to_gbnf, which frees everything, so no function here returns a status. */
#ifndef PS_TEXT_SCHEMA_CONTEXT_H
#define PS_TEXT_SCHEMA_CONTEXT_H

#include <setjmp.h>

#include "text/schema.h"
#include "text/tokenizer/unicode.h"

/* docs/schemas.md states these. */
enum {
    PS_SCHEMA_MAX_MEMORY_BYTES = 64 << 20,
    PS_SCHEMA_MAX_GRAMMAR_BYTES = 3 << 20,
    PS_SCHEMA_MAX_DEPTH = 128,
    PS_SCHEMA_MAX_REPEAT = 1000 * 1000,
};

#define PS_SCHEMA_UNBOUNDED INT32_MAX

/* A place in the document, usually that of a schema. */
typedef struct ps_schema_node {
    json_object *json;
    const struct ps_schema_node *parent;
    const char *key; /* in the parent */
    const struct ps_schema_choice *choice;
    bool is_expanding;
} ps_schema_node;

/* A growing array in the context's memory. Starts as {0}. */
#define PS_SCHEMA_LIST(type)                                                                       \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

#define PS_SCHEMA_PUSH(context, list, ...)                                                         \
    do {                                                                                           \
        const __typeof__(*(list).items) pushed = __VA_ARGS__;                                      \
        (list).items = ps_schema_grow(context, (list).items, (list).count, &(list).capacity,       \
                                      sizeof(__typeof__(pushed)));                                 \
        (list).items[(list).count++] = pushed;                                                     \
    } while (0)

/* Numbers distinct keys from 0, in the order that they were first seen. Starts as {0}. */
typedef struct {
    PS_SCHEMA_LIST(ps_slice) keys;
    uint32_t *slots; /* [n_slots]: a key's number + 1 */
    size_t n_slots;
} ps_schema_table;

/* One thread uses it. */
typedef struct {
    jmp_buf escape;
    ps_error *error;
    ps_arena arena;
    size_t n_steps;
    const ps_schema_node *place; /* what is being translated, for a message about a limit */
    ps_buffer text;              /* see ps_schema_take_text */

    json_object *name; /* a key, while it is checked as a value */

    ps_schema_node *document;
    ps_schema_table node_table, pattern_table, rule_table;
    PS_SCHEMA_LIST(ps_schema_node *) nodes;
    PS_SCHEMA_LIST(const struct ps_dfa *) patterns;
    PS_SCHEMA_LIST(struct ps_schema_rule) rules;
    PS_SCHEMA_LIST(struct ps_schema_pending) pending;
    int depth;
} ps_schema_context;

/* Fails with "schema at PLACE: MESSAGE". */
_Noreturn void ps_schema_refuse(ps_schema_context *context, const ps_schema_node *place,
                                const char *format, ...) PS_PRINTF(3);
_Noreturn void ps_schema_fail_memory(ps_schema_context *context);
/* Every loop whose length the schema decides pays here. */
void ps_schema_spend(ps_schema_context *context, size_t n_steps);

/* Zeroed. */
void *ps_schema_alloc(ps_schema_context *context, size_t count, size_t item_size);
/* `items`, or a copy of them, with room for one more. */
void *ps_schema_grow(ps_schema_context *context, void *items, size_t count, size_t *capacity,
                     size_t item_size);
/* A copy of what has been appended to the context's `text`, which is emptied. */
const char *ps_schema_take_text(ps_schema_context *context);
const char *ps_schema_format(ps_schema_context *context, const char *format, ...) PS_PRINTF(2);

/* The key's number. A new key is copied, and gets the table's former count. */
size_t ps_schema_intern(ps_schema_context *context, ps_schema_table *table, const void *key,
                        size_t size);

#endif
