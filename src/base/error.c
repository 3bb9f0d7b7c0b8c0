#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void ps_error_set(ps_error *error, ps_status code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    for (char *c = error->message; *c; c++)
        if ((unsigned char)*c < ' ')
            *c = ' ';
    error->code = code;
}

ps_status ps_error_prefix(ps_error *error, const char *format, ...)
{
    const ps_error cause = *error;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    return PS_FAIL(error, cause.code, "%s: %s", context, cause.message);
}
