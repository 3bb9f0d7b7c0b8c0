/* Growable buffers and arrays, an arena, and size arithmetic. */
#ifndef PS_BASE_MEMORY_H
#define PS_BASE_MEMORY_H

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PS_COUNT(array) (sizeof(array) / sizeof(__typeof__(*(array))))
#define PS_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PS_MAX(a, b) ((a) > (b) ? (a) : (b))
#define PS_CEIL_DIV(n, step) (((n) + (step)-1) / (step))
#define PS_ROUND_UP(n, step) (PS_CEIL_DIV(n, step) * (step))

/* Bytes, kept zero-terminated once anything is appended. Starts as {0}. A failed allocation sets
 * `failed` and makes later appends do nothing, so a writer checks once, at the end. */
typedef struct {
    char *data;
    size_t size, capacity;
    bool failed;
} ps_buffer;

void ps_buffer_append(ps_buffer *buffer, const void *bytes, size_t size);
void ps_buffer_append_text(ps_buffer *buffer, const char *text);
void ps_buffer_printf(ps_buffer *buffer, const char *format, ...) PS_PRINTF(2);
/* Keeps the first `size` bytes, at most as many as there are. */
void ps_buffer_truncate(ps_buffer *buffer, size_t size);
void ps_buffer_free(ps_buffer *buffer);

/* A formatted string to free(), or NULL without memory. */
char *ps_format(const char *format, ...) PS_PRINTF(1);

/* Makes room for `count` items in the malloc'ed array whose pointer is at `items`. */
bool ps_array_reserve(void *items, size_t *capacity, size_t count, size_t item_size);

/* Allocations that are freed together. Starts as {0}. */
typedef struct {
    struct ps_arena_block *blocks;
    size_t total_bytes;
} ps_arena;

/* Zeroed and aligned to 16 bytes, or NULL without memory. */
void *ps_arena_alloc(ps_arena *arena, size_t count, size_t item_size);
/* A zero-terminated copy, or NULL without memory. */
char *ps_arena_copy(ps_arena *arena, const char *bytes, size_t size);
void ps_arena_free(ps_arena *arena);

#ifdef __cplusplus
}
#endif

#endif
