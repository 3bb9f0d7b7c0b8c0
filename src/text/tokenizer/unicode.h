/* UTF-8 and Unicode as the `tokenizers` library sees them. Text is valid UTF-8 unless stated. */
#ifndef PS_TEXT_TOKENIZER_UNICODE_H
#define PS_TEXT_TOKENIZER_UNICODE_H

#include <string.h>

#include "base/memory.h"

/* Borrowed bytes, which may include zeros. */
typedef struct {
    const char *data;
    size_t size;
} ps_slice;

static inline ps_slice ps_slice_of(const char *text)
{
    return (ps_slice){text, strlen(text)};
}

static inline ps_slice ps_slice_of_buffer(const ps_buffer *buffer)
{
    return (ps_slice){buffer->data ? buffer->data : "", buffer->size};
}

static inline ps_slice ps_slice_cut(ps_slice text, size_t start, size_t end)
{
    return (ps_slice){text.data + start, end - start};
}

static inline bool ps_slice_starts_with(ps_slice text, ps_slice prefix)
{
    return text.size >= prefix.size && !memcmp(text.data, prefix.data, prefix.size);
}

static inline void ps_slice_append(ps_buffer *buffer, ps_slice text)
{
    ps_buffer_append(buffer, text.data, text.size);
}

/* The arguments of "%.*s", for a message. */
#define PS_SLICE_SHOWN(text) (int)PS_MIN((text).size, 80), (text).data

#define PS_REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

static inline bool ps_utf8_is_continuation(char byte)
{
    return (byte & 0xC0) == 0x80;
}

/* The code point that starts at `*at`, which moves past it. */
static inline int32_t ps_utf8_next(ps_slice text, size_t *at)
{
    const unsigned char lead = text.data[(*at)++];
    if (lead < 0x80)
        return lead;
    const int n_more = 1 + (lead >= 0xE0) + (lead >= 0xF0);
    int32_t code = lead & (0x3F >> n_more);
    for (int i = 0; i < n_more; i++)
        code = code << 6 | (text.data[(*at)++] & 0x3F);
    return code;
}

/* Where the character that ends at `end` starts. */
size_t ps_utf8_previous(ps_slice text, size_t end);
bool ps_utf8_is_one_character(ps_slice text);
void ps_utf8_append(ps_buffer *text, int32_t code);
/* How many of any bytes, from the first, are valid UTF-8. */
size_t ps_utf8_valid_size(ps_slice bytes);
/* Appends any bytes with U+FFFD for each fault, up to an unfinished character at their end.
 * Returns how many bytes that character has so far. */
size_t ps_utf8_append_repaired(ps_buffer *text, ps_slice bytes);

/* Copies as much as fits of any bytes as one line that is safe to print: a control character
 * becomes a space, and a byte that isn't UTF-8 a question mark. */
void ps_utf8_copy_line(char *line, size_t size, const char *bytes);

/* A first and a last code point. */
typedef int32_t ps_unicode_range[2];
/* The ranges are in order. */
bool ps_unicode_in_ranges(int32_t code, const ps_unicode_range *ranges, size_t n_ranges);

bool ps_unicode_is_space(int32_t code);
/* Where the white space that starts at `start` ends, and where that which ends `text` starts. */
size_t ps_unicode_skip_space(ps_slice text, size_t start);
size_t ps_unicode_trim_space(ps_slice text);

/* A code point of the same UTF-8 size to which PCRE2 and utf8proc give the category that
 * `tokenizers` gives to `code`. Nearly always `code` itself. */
int32_t ps_unicode_stand_in(int32_t code);

void ps_unicode_lowercase(ps_slice text, ps_buffer *out);
/* Appends NFD, NFC (`compose`), NFKD (`compatible`) or NFKC (both). */
void ps_unicode_normalize(ps_slice text, bool compose, bool compatible, ps_buffer *out);

/* Byte-level vocabularies spell each byte as a printable code point below this limit. */
enum { PS_BYTE_LEVEL_CODES = 0x144 };
int32_t ps_byte_level_code(unsigned char byte);
/* The inverse, or -1. */
int ps_byte_level_byte(int32_t code);

#endif
