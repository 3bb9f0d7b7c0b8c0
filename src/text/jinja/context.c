#include "text/jinja/context.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>

/* What one call of printf costs, in steps. */
enum { PRINTF_STEPS = 32 };

static ps_status catch_failure(jinja_context *c, void (*work)(jinja_context *, void *), void *data)
{
    if (setjmp(c->on_failure))
        return c->error->code;
    work(c, data);
    return PS_OK;
}

ps_status ps_jinja_guard(jinja_context *c, void (*work)(jinja_context *, void *), void *data)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return PS_FAIL_MEMORY(c->error);
    locale_t before = uselocale(plain);
    const ps_status status = catch_failure(c, work, data);
    uselocale(before);
    freelocale(plain);
    return status;
}

static _Noreturn void leave(jinja_context *c, ps_status code, const char *cause, const char *ending)
{
    ps_error_set(c->error, code, "%s%s", cause, ending);
    if (c->line)
        ps_error_prefix(c->error, "line %d", c->line);
    longjmp(c->on_failure, 1);
}

void ps_jinja_fail(jinja_context *c, const char *format, ...)
{
    char cause[sizeof c->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    leave(c, c->fault_code, cause, "");
}

void ps_jinja_refuse(jinja_context *c, const char *format, ...)
{
    char feature[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(feature, sizeof feature, format, arguments);
    va_end(arguments);
    leave(c, PS_ERROR_UNSUPPORTED, feature, " is not supported");
}

void *ps_jinja_alloc(jinja_context *c, size_t count, size_t item_size)
{
    if (count > PS_JINJA_MAX_MEMORY_BYTES ||
        c->arena.total_bytes + count * item_size > PS_JINJA_MAX_MEMORY_BYTES)
        ps_jinja_fail(c, "past the limit of %d MiB of memory", PS_JINJA_MAX_MEMORY_BYTES >> 20);
    void *memory = ps_arena_alloc(&c->arena, count, item_size);
    if (!memory)
        leave(c, PS_ERROR_MEMORY, "out of memory", "");
    return memory;
}

void ps_jinja_check_size(jinja_context *c, size_t size_bytes)
{
    if (size_bytes > PS_JINJA_MAX_TEXT_BYTES)
        ps_jinja_fail(c, "past the limit of %d MiB for a text or list",
                      PS_JINJA_MAX_TEXT_BYTES >> 20);
}

void ps_jinja_put(jinja_context *c, const char *bytes, size_t size)
{
    spend_bytes(c, size);
    ps_jinja_check_size(c, c->text.size + size);
    ps_buffer_append(&c->text, bytes, size);
    if (c->text.failed)
        leave(c, PS_ERROR_MEMORY, "out of memory", "");
}

void ps_jinja_put_text(jinja_context *c, const char *text)
{
    ps_jinja_put(c, text, strlen(text));
}

void ps_jinja_printf(jinja_context *c, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    const int size = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (size < 0 || size >= (int)sizeof text)
        ps_jinja_refuse(c, "a number of more than %zu digits", sizeof text - 1);
    spend(c, PRINTF_STEPS + 4 * (size_t)size);
    ps_jinja_put(c, text, (size_t)size);
}
