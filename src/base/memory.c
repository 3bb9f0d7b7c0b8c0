#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool ps_array_reserve(void *items, size_t *capacity, size_t count, size_t item_size)
{
    if (count <= *capacity)
        return true;
    const size_t wanted = PS_MAX(count, *capacity + *capacity / 2 + 16);
    void *array;
    memcpy(&array, items, sizeof array);
    size_t size;
    array = __builtin_mul_overflow(wanted, item_size, &size) ? NULL : realloc(array, size);
    if (!array)
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = wanted;
    return true;
}

/* Lengthens the buffer and returns its new, unwritten end. */
static char *buffer_extend(ps_buffer *buffer, size_t size)
{
    buffer->failed =
        buffer->failed || size >= SIZE_MAX - buffer->size ||
        !ps_array_reserve(&buffer->data, &buffer->capacity, buffer->size + size + 1, 1);
    if (buffer->failed)
        return NULL;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return buffer->data + buffer->size - size;
}

void ps_buffer_append(ps_buffer *buffer, const void *bytes, size_t size)
{
    char *end = buffer_extend(buffer, size);
    if (end && size)
        memcpy(end, bytes, size);
}

void ps_buffer_append_text(ps_buffer *buffer, const char *text)
{
    ps_buffer_append(buffer, text, strlen(text));
}

void ps_buffer_printf(ps_buffer *buffer, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0) {
        buffer->failed = true;
        return;
    }
    ps_buffer_append(buffer, text, (size_t)size);
    free(text);
}

void ps_buffer_truncate(ps_buffer *buffer, size_t size)
{
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void ps_buffer_free(ps_buffer *buffer)
{
    free(buffer->data);
    *buffer = (ps_buffer){0};
}

char *ps_format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    return size < 0 ? NULL : text;
}

enum { ARENA_ALIGNMENT = 16, ARENA_BLOCK_BYTES = 64 << 10 };

struct ps_arena_block {
    struct ps_arena_block *next;
    size_t used, capacity;
    _Alignas(ARENA_ALIGNMENT) char bytes[];
};

void *ps_arena_alloc(ps_arena *arena, size_t count, size_t item_size)
{
    size_t size;
    if (__builtin_mul_overflow(count, item_size, &size) || size > SIZE_MAX / 2)
        return NULL;
    size = PS_ROUND_UP(size, ARENA_ALIGNMENT);
    struct ps_arena_block *block = arena->blocks;
    if (!block || block->capacity - block->used < size) {
        const size_t capacity = PS_MAX(size, ARENA_BLOCK_BYTES);
        block = calloc(1, sizeof *block + capacity);
        if (!block)
            return NULL;
        block->capacity = capacity;
        /* A block that is full at once goes behind the current one, which still has room. */
        struct ps_arena_block **link =
            arena->blocks && capacity == size ? &arena->blocks->next : &arena->blocks;
        block->next = *link;
        *link = block;
        arena->total_bytes += capacity;
    }
    block->used += size;
    return block->bytes + block->used - size;
}

char *ps_arena_copy(ps_arena *arena, const char *bytes, size_t size)
{
    char *copy = ps_arena_alloc(arena, size + 1, 1);
    if (copy && size)
        memcpy(copy, bytes, size);
    return copy;
}

void ps_arena_free(ps_arena *arena)
{
    while (arena->blocks) {
        struct ps_arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
    arena->total_bytes = 0;
}
