#include "base/encoding.h"

#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

size_t ps_encoding_mark_size(const char *text, size_t size)
{
    return size >= 3 && !memcmp(text, "\xEF\xBB\xBF", 3) ? 3 : 0;
}

/* iconv takes the byte order from the mark, and drops it. */
static ps_status convert(const char *encoding, const char *name, ps_buffer *text, ps_error *error)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1 && errno == ENOMEM)
        return PS_FAIL_MEMORY(error);
    if ((intptr_t)converter == -1)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "%s: this system can't read %s", name,
                       encoding);
    size_t n_left = text->size, room = 2 * text->size; /* two bytes become at most three */
    char *utf8 = malloc(room), *from = text->data, *to = utf8;
    if (utf8)
        iconv(converter, &from, &n_left, &to, &room);
    iconv_close(converter);
    if (!utf8)
        return PS_FAIL_MEMORY(error);
    const size_t n_read = text->size - n_left;
    ps_buffer_truncate(text, 0);
    ps_buffer_append(text, utf8, (size_t)(to - utf8));
    free(utf8);
    if (n_left > 0)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: invalid %s at byte %zu", name, encoding,
                       n_read);
    return text->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}

static bool starts_with(const ps_buffer *text, const char *mark, size_t size)
{
    return text->size >= size && !memcmp(text->data, mark, size);
}

/* Every other one of the first bytes is zero, as in Latin letters. */
static bool looks_like_utf16(const ps_buffer *text)
{
    const char *c = text->data;
    return text->size >= 4 && !c[0] != !c[1] && !c[0] == !c[2] && !c[1] == !c[3];
}

ps_status ps_encoding_to_utf8(const char *name, ps_buffer *text, ps_error *error)
{
    /* UTF-32 comes first, since one of its marks starts as UTF-16's does. */
    if (starts_with(text, "\xFF\xFE\0\0", 4) || starts_with(text, "\0\0\xFE\xFF", 4))
        return convert("UTF-32", name, text, error);
    if (starts_with(text, "\xFF\xFE", 2) || starts_with(text, "\xFE\xFF", 2))
        return convert("UTF-16", name, text, error);
    if (looks_like_utf16(text))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: looks like UTF-16 without a byte-order mark; save it as UTF-8", name);
    const size_t mark_size = ps_encoding_mark_size(text->data, text->size);
    if (mark_size) {
        memmove(text->data, text->data + mark_size, text->size - mark_size);
        ps_buffer_truncate(text, text->size - mark_size);
    }
    return PS_OK;
}
