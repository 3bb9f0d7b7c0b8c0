#include "text/schema/context.h"

#include <stdarg.h>
#include <stdio.h>

/* The JSON pointer of `place`, written backwards so that a long one loses its start. */
static const char *write_place(const ps_schema_node *place, char *text, size_t size)
{
    char *at = text + size - 1;
    *at = '\0';
    for (; place && place->parent; place = place->parent) {
        const size_t key_size = strlen(place->key);
        if (2 * key_size + sizeof "/#/..." > (size_t)(at - text))
            return memcpy(at - 5, "#/...", 5);
        for (size_t i = key_size; i-- > 0;) {
            const char c = place->key[i];
            *--at = c == '/' ? '1' : c == '~' ? '0' : c;
            if (c == '/' || c == '~')
                *--at = '~';
        }
        *--at = '/';
    }
    *--at = '#';
    return at;
}

void ps_schema_refuse(ps_schema_context *context, const ps_schema_node *place, const char *format,
                      ...)
{
    char pointer[400], reason[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    ps_error_set(context->error, PS_ERROR_ARGUMENT, "schema at %s: %s",
                 write_place(place, pointer, sizeof pointer), reason);
    longjmp(context->escape, 1);
}

void ps_schema_fail_memory(ps_schema_context *context)
{
    (void)PS_FAIL_MEMORY(context->error);
    longjmp(context->escape, 1);
}

void ps_schema_spend(ps_schema_context *context, size_t n_steps)
{
    context->n_steps += n_steps;
    if (context->n_steps > PS_SCHEMA_MAX_STEPS)
        ps_schema_refuse(context, context->place, "too complex: the limit is %d steps",
                         PS_SCHEMA_MAX_STEPS);
}

void *ps_schema_alloc(ps_schema_context *context, size_t count, size_t item_size)
{
    if (count > PS_SCHEMA_MAX_MEMORY_BYTES / item_size ||
        context->arena.total_bytes + count * item_size > PS_SCHEMA_MAX_MEMORY_BYTES)
        ps_schema_refuse(context, context->place, "too complex: the limit is %d MiB of memory",
                         PS_SCHEMA_MAX_MEMORY_BYTES >> 20);
    void *memory = ps_arena_alloc(&context->arena, count, item_size);
    if (!memory)
        ps_schema_fail_memory(context);
    return memory;
}

void *ps_schema_grow(ps_schema_context *context, void *items, size_t count, size_t *capacity,
                     size_t item_size)
{
    if (count < *capacity)
        return items;
    *capacity = 2 * count + 2;
    void *larger = ps_schema_alloc(context, *capacity, item_size);
    return count ? memcpy(larger, items, count * item_size) : larger;
}

static const char *copy(ps_schema_context *context, ps_slice bytes)
{
    return memcpy(ps_schema_alloc(context, bytes.size + 1, 1), bytes.data, bytes.size);
}

const char *ps_schema_take_text(ps_schema_context *context)
{
    if (context->text.failed)
        ps_schema_fail_memory(context);
    const char *text = copy(context, ps_slice_of_buffer(&context->text));
    ps_buffer_truncate(&context->text, 0);
    return text;
}

const char *ps_schema_format(ps_schema_context *context, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = ps_schema_alloc(context, size, 1);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

/* The slot that holds the key, or the empty one where it belongs. */
static uint32_t *find_slot(ps_schema_context *context, const ps_schema_table *table, ps_slice key)
{
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < key.size; i++)
        hash = (hash ^ (unsigned char)key.data[i]) * 0x100000001b3;
    for (hash ^= hash >> 32;; hash++) {
        ps_schema_spend(context, 1 + key.size / 8);
        uint32_t *slot = &table->slots[hash & (table->n_slots - 1)];
        if (!*slot)
            return slot;
        const ps_slice held = table->keys.items[*slot - 1];
        if (held.size == key.size && ps_slice_starts_with(held, key))
            return slot;
    }
}

size_t ps_schema_intern(ps_schema_context *context, ps_schema_table *table, const void *key,
                        size_t size)
{
    if (2 * table->keys.count >= table->n_slots) {
        table->n_slots = PS_MAX(16, 4 * table->n_slots);
        table->slots = ps_schema_alloc(context, table->n_slots, sizeof *table->slots);
        for (size_t i = 0; i < table->keys.count; i++)
            *find_slot(context, table, table->keys.items[i]) = i + 1;
    }
    const ps_slice bytes = {size ? key : "", size};
    uint32_t *slot = find_slot(context, table, bytes);
    if (!*slot) {
        PS_SCHEMA_PUSH(context, table->keys, {copy(context, bytes), size});
        *slot = table->keys.count;
    }
    return *slot - 1;
}
