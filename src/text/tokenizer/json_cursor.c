#include "text/tokenizer/json_cursor.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/json_reader.h"

char ps_cursor_peek(ps_json_cursor *cursor)
{
    for (;; cursor->at++) {
        const char next = cursor->text.data[cursor->at];
        if (next != ' ' && next != '\n' && next != '\r' && next != '\t')
            return next;
    }
}

ps_status ps_cursor_fail(const ps_json_cursor *cursor, const char *what)
{
    size_t line = 1;
    for (size_t i = 0; i < cursor->at; i++)
        line += cursor->text.data[i] == '\n';
    return PS_FAIL(cursor->error, PS_ERROR_FORMAT, "line %zu: expected %s%s", line, what,
                   cursor->at < cursor->text.size ? "" : ", but the file ends");
}

static bool accept(ps_json_cursor *cursor, char symbol)
{
    const bool is_next = ps_cursor_peek(cursor) == symbol;
    cursor->at += is_next;
    return is_next;
}

ps_status ps_cursor_expect(ps_json_cursor *cursor, char symbol)
{
    const char quoted[] = {'\'', symbol, '\'', '\0'};
    return accept(cursor, symbol) ? PS_OK : ps_cursor_fail(cursor, quoted);
}

ps_status ps_cursor_each(ps_json_cursor *cursor, const char *brackets, ps_status (*read)(void *),
                         void *context)
{
    PS_TRY(ps_cursor_expect(cursor, brackets[0]));
    if (accept(cursor, brackets[1]))
        return PS_OK;
    do
        PS_TRY(read(context));
    while (accept(cursor, ','));
    return ps_cursor_expect(cursor, brackets[1]);
}

ps_status ps_cursor_value(ps_json_cursor *cursor, json_object **value)
{
    const ps_status status =
        ps_json_read_value(cursor->text.data, cursor->text.size, &cursor->at, value, cursor->error);
    return status == PS_ERROR_FORMAT ? ps_cursor_fail(cursor, "valid JSON") : status;
}

ps_status ps_cursor_string(ps_json_cursor *cursor, ps_buffer *string)
{
    if (ps_cursor_peek(cursor) != '"')
        return ps_cursor_fail(cursor, "a string");
    const char *content = cursor->text.data + cursor->at + 1;
    const size_t size = strcspn(content, "\"\\");
    if (content[size] == '"') {
        ps_buffer_append(string, content, size);
        cursor->at += size + 2;
    } else { /* this undoes escapes, and keeps a \u0000 in a value */
        json_object *value;
        PS_TRY(ps_cursor_value(cursor, &value));
        ps_buffer_append(string, json_object_get_string(value), json_object_get_string_len(value));
        json_object_put(value);
    }
    return string->failed ? PS_FAIL_MEMORY(cursor->error) : PS_OK;
}

ps_status ps_cursor_key(ps_json_cursor *cursor, ps_buffer *key)
{
    ps_buffer_truncate(key, 0);
    PS_TRY(ps_cursor_string(cursor, key));
    return ps_cursor_expect(cursor, ':');
}

/* Rounds twice, as tokenizers does: the digits, then their quotient by a power of ten. Unigram
 * scores that were one bit more exact would break ties between two cuts another way. */
ps_status ps_cursor_number(ps_json_cursor *cursor, double *number)
{
    const bool is_negative = accept(cursor, '-');
    const char *at = cursor->text.data + cursor->at;
    if (!isdigit((unsigned char)*at))
        return ps_cursor_fail(cursor, "a number");
    uint64_t digits = 0;
    double exponent = 0;
    bool in_fraction = false, is_full = false;
    for (; isdigit((unsigned char)*at) || (*at == '.' && !in_fraction); at++) {
        if (*at == '.') {
            in_fraction = true;
            continue;
        }
        is_full |= digits > (UINT64_MAX - (*at - '0')) / 10;
        if (!is_full)
            digits = digits * 10 + (*at - '0');
        exponent += (int)is_full - (int)in_fraction;
    }
    if (*at == 'e' || *at == 'E') {
        char *end;
        exponent += (double)strtol(at + 1, &end, 10);
        at = end > at + 1 ? end : at;
    }
    const double scale = exponent ? pow(10, fabs(exponent)) : 1;
    const double size = exponent < 0 ? (double)digits / scale : (double)digits * scale;
    if (!isfinite(size))
        return ps_cursor_fail(cursor, "a finite number");
    *number = is_negative ? -size : size;
    cursor->at = at - cursor->text.data;
    return PS_OK;
}
