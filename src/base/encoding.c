#include "base/encoding.h"

#include <string.h>
#include <utf8proc.h>

typedef struct {
    const char *mark; /* one unit */
    size_t unit_bytes;
    bool is_big_endian;
} wide_encoding;

size_t ps_encoding_mark_size(const char *text, size_t size)
{
    return size >= 3 && !memcmp(text, "\xEF\xBB\xBF", 3) ? 3 : 0;
}

/* Moves `at` past one unit. Beyond the text's end, gives what no code point is. */
static uint32_t take_unit(const wide_encoding *encoding, const ps_buffer *text, size_t *at)
{
    const size_t size = encoding->unit_bytes;
    if (text->size - *at < size)
        return UINT32_MAX;
    uint32_t unit = 0;
    for (size_t i = 0; i < size; i++)
        unit = unit << 8 | (uint8_t)text->data[*at + (encoding->is_big_endian ? i : size - 1 - i)];
    *at += size;
    return unit;
}

static ps_status convert(const wide_encoding *encoding, const char *name, const ps_buffer *text,
                         ps_buffer *utf8, ps_error *error)
{
    enum { HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, N_SURROGATES = 0x400 };
    ps_buffer_append_text(utf8, "");
    for (size_t at = encoding->unit_bytes; at < text->size;) {
        const size_t start = at;
        uint32_t code = take_unit(encoding, text, &at);
        if (encoding->unit_bytes == 2 && code - HIGH_SURROGATES < N_SURROGATES) {
            const uint32_t low = take_unit(encoding, text, &at) - LOW_SURROGATES;
            if (low < N_SURROGATES)
                code = 0x10000 + (code - HIGH_SURROGATES) * N_SURROGATES + low;
        }
        if (!utf8proc_codepoint_valid((int32_t)code))
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s: invalid UTF-%zu at byte %zu", name,
                           8 * encoding->unit_bytes, start);
        uint8_t bytes[4];
        ps_buffer_append(utf8, bytes, (size_t)utf8proc_encode_char((int32_t)code, bytes));
    }
    return utf8->failed ? PS_FAIL_MEMORY(error) : PS_OK;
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
    static const wide_encoding encodings[] = {
        {"\xFF\xFE\0\0", 4, false},
        {"\0\0\xFE\xFF", 4, true},
        {"\xFF\xFE", 2, false},
        {"\xFE\xFF", 2, true},
    };
    for (size_t i = 0; i < PS_COUNT(encodings); i++) {
        const size_t size = encodings[i].unit_bytes;
        if (text->size < size || memcmp(text->data, encodings[i].mark, size) != 0)
            continue;
        ps_buffer utf8 = {0};
        const ps_status status = convert(&encodings[i], name, text, &utf8, error);
        ps_buffer_free(text);
        *text = utf8;
        return status;
    }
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
