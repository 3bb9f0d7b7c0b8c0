#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

/* The columns of the tables below, whose rows are ranges of code points in order. */
enum { FIRST, LAST, STAND_IN, N_COLUMNS };

/* The patterns of tokenizers 0.23 know Unicode 16, and PCRE2 10.42 knows Unicode 14. These are the
 * characters that are new or changed, each with the nearest older one of its category. U+180E is
 * here because PCRE2 alone takes it for white space. */
static const int32_t stand_ins[][N_COLUMNS] = {
    {0x897, 0x897, 0x898},       {0xCF3, 0xCF3, 0xD02},       {0xECE, 0xECE, 0xECD},
    {0x180E, 0x180E, 0x200B},    {0x1B4E, 0x1B4F, 0x1B5A},    {0x1B7F, 0x1B7F, 0x1B7E},
    {0x1C89, 0x1C89, 0x1C90},    {0x1C8A, 0x1C8A, 0x1C88},    {0x2427, 0x2429, 0x2426},
    {0x2FFC, 0x2FFF, 0x2FFB},    {0x31E4, 0x31E5, 0x31E3},    {0x31EF, 0x31EF, 0x31E3},
    {0xA7CB, 0xA7CC, 0xA7C9},    {0xA7CD, 0xA7CD, 0xA7CA},    {0xA7DA, 0xA7DA, 0xA7D8},
    {0xA7DB, 0xA7DB, 0xA7D9},    {0xA7DC, 0xA7DC, 0xA7D8},    {0x105C0, 0x105F3, 0x10600},
    {0x10D40, 0x10D49, 0x10D39}, {0x10D4A, 0x10D4D, 0x10D23}, {0x10D4E, 0x10D4E, 0x107BA},
    {0x10D4F, 0x10D4F, 0x10D23}, {0x10D50, 0x10D65, 0x10CB2}, {0x10D69, 0x10D6D, 0x10D27},
    {0x10D6E, 0x10D6E, 0x10EAD}, {0x10D6F, 0x10D6F, 0x107BA}, {0x10D70, 0x10D85, 0x10CF2},
    {0x10D8E, 0x10D8F, 0x1D6C1}, {0x10EC2, 0x10EC4, 0x10EB1}, {0x10EFC, 0x10EFF, 0x10F46},
    {0x1123F, 0x11240, 0x1122B}, {0x11241, 0x11241, 0x1123E}, {0x11380, 0x11389, 0x11361},
    {0x1138B, 0x1138B, 0x11361}, {0x1138E, 0x1138E, 0x11361}, {0x11390, 0x113B5, 0x11361},
    {0x113B7, 0x113B7, 0x11400}, {0x113B8, 0x113BA, 0x11363}, {0x113BB, 0x113C0, 0x11374},
    {0x113C2, 0x113C2, 0x11363}, {0x113C5, 0x113C5, 0x11363}, {0x113C7, 0x113CA, 0x11363},
    {0x113CC, 0x113CD, 0x11363}, {0x113CE, 0x113CE, 0x11374}, {0x113CF, 0x113CF, 0x11435},
    {0x113D0, 0x113D0, 0x11374}, {0x113D1, 0x113D1, 0x11400}, {0x113D2, 0x113D2, 0x11374},
    {0x113D3, 0x113D3, 0x11400}, {0x113D4, 0x113D5, 0x1144B}, {0x113D7, 0x113D8, 0x1144B},
    {0x113E1, 0x113E2, 0x11438}, {0x116D0, 0x116E3, 0x116C9}, {0x1171E, 0x1171E, 0x11720},
    {0x11B00, 0x11B09, 0x11AA2}, {0x11BC0, 0x11BE0, 0x11C00}, {0x11BE1, 0x11BE1, 0x11C41},
    {0x11BF0, 0x11BF9, 0x11C50}, {0x11F00, 0x11F01, 0x11EF4}, {0x11F02, 0x11F02, 0x11EF2},
    {0x11F03, 0x11F03, 0x11EF6}, {0x11F04, 0x11F10, 0x11EF2}, {0x11F12, 0x11F33, 0x11EF2},
    {0x11F34, 0x11F35, 0x11EF6}, {0x11F36, 0x11F3A, 0x11EF4}, {0x11F3E, 0x11F3F, 0x11EF6},
    {0x11F40, 0x11F40, 0x11EF4}, {0x11F41, 0x11F41, 0x11EF6}, {0x11F42, 0x11F42, 0x11EF4},
    {0x11F43, 0x11F4F, 0x11EF8}, {0x11F50, 0x11F59, 0x11DA9}, {0x11F5A, 0x11F5A, 0x11EF4},
    {0x1342F, 0x1342F, 0x1342E}, {0x13439, 0x1343F, 0x13438}, {0x13440, 0x13440, 0x11EF4},
    {0x13441, 0x13446, 0x1342E}, {0x13447, 0x13455, 0x11EF4}, {0x13460, 0x143FA, 0x1342E},
    {0x16100, 0x1611D, 0x16800}, {0x1611E, 0x16129, 0x16AF0}, {0x1612A, 0x1612C, 0x16F51},
    {0x1612D, 0x1612F, 0x16AF0}, {0x16130, 0x16139, 0x16A60}, {0x16D40, 0x16D42, 0x16B43},
    {0x16D43, 0x16D6A, 0x16B8F}, {0x16D6B, 0x16D6C, 0x16B43}, {0x16D6D, 0x16D6F, 0x16E97},
    {0x16D70, 0x16D79, 0x16B59}, {0x18CFF, 0x18CFF, 0x18D00}, {0x1B132, 0x1B132, 0x1B122},
    {0x1B155, 0x1B155, 0x1B152}, {0x1CC00, 0x1CCEF, 0x1CF50}, {0x1CCF0, 0x1CCF9, 0x1D7CE},
    {0x1CD00, 0x1CEB3, 0x1CF50}, {0x1D2C0, 0x1D2D3, 0x1D2E0}, {0x1DF25, 0x1DF2A, 0x1DF1E},
    {0x1E030, 0x1E06D, 0x1E137}, {0x1E08F, 0x1E08F, 0x1E02A}, {0x1E4D0, 0x1E4EA, 0x1E2EB},
    {0x1E4EB, 0x1E4EB, 0x1E13D}, {0x1E4EC, 0x1E4EF, 0x1E2EF}, {0x1E4F0, 0x1E4F9, 0x1E2F9},
    {0x1E5D0, 0x1E5ED, 0x1E7E0}, {0x1E5EE, 0x1E5EF, 0x1E8D0}, {0x1E5F0, 0x1E5F0, 0x1E7E0},
    {0x1E5F1, 0x1E5FA, 0x1E2F9}, {0x1E5FF, 0x1E5FF, 0x1E95E}, {0x1F6DC, 0x1F6DC, 0x1F6DD},
    {0x1F774, 0x1F776, 0x1F773}, {0x1F77B, 0x1F77F, 0x1F780}, {0x1F7D9, 0x1F7D9, 0x1F7D8},
    {0x1F8B2, 0x1F8BB, 0x1F8B1}, {0x1F8C0, 0x1F8C1, 0x1F8B1}, {0x1FA75, 0x1FA77, 0x1FA74},
    {0x1FA87, 0x1FA89, 0x1FA86}, {0x1FA8F, 0x1FA8F, 0x1FA90}, {0x1FAAD, 0x1FAAF, 0x1FAAC},
    {0x1FABB, 0x1FABF, 0x1FABA}, {0x1FAC6, 0x1FAC6, 0x1FAC5}, {0x1FACE, 0x1FACF, 0x1FAD0},
    {0x1FADA, 0x1FADC, 0x1FAD9}, {0x1FADF, 0x1FADF, 0x1FAE0}, {0x1FAE8, 0x1FAE9, 0x1FAE7},
    {0x1FAF7, 0x1FAF8, 0x1FAF6}, {0x1FBCB, 0x1FBEF, 0x1FBCA}, {0x2B739, 0x2B739, 0x2B738},
    {0x2EBF0, 0x2EE5D, 0x2EBE0}, {0x31350, 0x323AF, 0x3134A},
};

/* Normalisation in tokenizers knows Unicode 9, so it leaves alone these later characters, which
 * would otherwise be reordered, composed or decomposed. U+11A7 is older: no form changes it, but
 * utf8proc 2.8 drops it after a Hangul syllable. */
static const ps_unicode_range never_normalized[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},
    {0xA7F2, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x10781, 0x107BA},
    {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47},
    {0x11A99, 0x11A99}, {0x11D42, 0x11D45}, {0x11D97, 0x11D97}, {0x16FF0, 0x16FF1},
    {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1F16C, 0x1F16C},
    {0x1FBF0, 0x1FBF9},
};

size_t ps_utf8_previous(ps_slice text, size_t end)
{
    do
        end--;
    while (ps_utf8_is_continuation(text.data[end]));
    return end;
}

bool ps_utf8_is_one_character(ps_slice text)
{
    return text.size && ps_utf8_previous(text, text.size) == 0;
}

void ps_utf8_append(ps_buffer *text, int32_t code)
{
    utf8proc_uint8_t bytes[4];
    ps_buffer_append(text, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

size_t ps_utf8_valid_size(ps_slice bytes)
{
    const utf8proc_uint8_t *data = (const utf8proc_uint8_t *)bytes.data;
    size_t at = 0;
    while (at < bytes.size) {
        int32_t code;
        const utf8proc_ssize_t size =
            data[at] < 0x80 ? 1 : utf8proc_iterate(data + at, bytes.size - at, &code);
        if (size < 0)
            break;
        at += size;
    }
    return at;
}

/* How many bytes at the start of invalid UTF-8 could still begin a character. */
static size_t unfinished_size(ps_slice bytes)
{
    const unsigned char *data = (const unsigned char *)bytes.data;
    if (data[0] < 0xC2 || data[0] > 0xF4)
        return 0;
    const int low = data[0] == 0xE0 ? 0xA0 : data[0] == 0xF0 ? 0x90 : 0x80;
    const int high = data[0] == 0xED ? 0x9F : data[0] == 0xF4 ? 0x8F : 0xBF;
    if (bytes.size < 2 || data[1] < low || data[1] > high)
        return 1;
    return bytes.size > 2 && ps_utf8_is_continuation(bytes.data[2]) ? 3 : 2;
}

size_t ps_utf8_append_repaired(ps_buffer *text, ps_slice bytes)
{
    for (;;) {
        const size_t valid = ps_utf8_valid_size(bytes);
        ps_buffer_append(text, bytes.data, valid);
        bytes = ps_slice_cut(bytes, valid, bytes.size);
        const size_t unfinished = bytes.size ? unfinished_size(bytes) : 0;
        if (unfinished == bytes.size)
            return unfinished;
        ps_buffer_append_text(text, PS_REPLACEMENT_CHARACTER);
        bytes = ps_slice_cut(bytes, PS_MAX(unfinished, 1), bytes.size);
    }
}

bool ps_unicode_is_space(int32_t code)
{
    const utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

size_t ps_unicode_skip_space(ps_slice text, size_t start)
{
    for (size_t next = start; next < text.size && ps_unicode_is_space(ps_utf8_next(text, &next));)
        start = next;
    return start;
}

size_t ps_unicode_trim_space(ps_slice text)
{
    while (text.size) {
        const size_t last = ps_utf8_previous(text, text.size);
        if (ps_unicode_skip_space(text, last) == last)
            break;
        text.size = last;
    }
    return text.size;
}

static int compare_with_range(const void *key, const void *row)
{
    const int32_t code = *(const int32_t *)key, *range = row;
    return (code > range[LAST]) - (code < range[FIRST]);
}

bool ps_unicode_in_ranges(int32_t code, const ps_unicode_range *ranges, size_t n_ranges)
{
    return code >= ranges[0][FIRST] &&
           bsearch(&code, ranges, n_ranges, sizeof *ranges, compare_with_range);
}

int32_t ps_unicode_stand_in(int32_t code)
{
    if (code < stand_ins[0][FIRST])
        return code;
    const int32_t *row =
        bsearch(&code, stand_ins, PS_COUNT(stand_ins), sizeof *stand_ins, compare_with_range);
    return row ? row[STAND_IN] : code;
}

static bool is_never_normalized(int32_t code)
{
    return ps_unicode_stand_in(code) != code ||
           ps_unicode_in_ranges(code, never_normalized, PS_COUNT(never_normalized));
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    const uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class. utf8proc's own takes quadratic time on a long run of marks. */
static bool sort_marks(int32_t *marks, size_t count)
{
    enum { CODE_BITS = 21, CLASS_SHIFT = 56 };
    uint64_t *keys = calloc(count, sizeof *keys);
    if (!keys)
        return false;
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << CLASS_SHIFT | i << CODE_BITS | marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1 << CODE_BITS) - 1));
    free(keys);
    return true;
}

/* Orders and composes the int32_t code points in `decomposed`, and moves them to `out`. */
static void flush_decomposed(ps_buffer *decomposed, bool compose, ps_buffer *out)
{
    int32_t *codes = (int32_t *)decomposed->data;
    size_t count = decomposed->size / sizeof *codes;
    for (size_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && combining_class(codes[end]);)
            end++;
        if (end - start > 1 && !sort_marks(codes + start, end - start))
            out->failed = true;
    }
    if (compose && count > 1)
        count = utf8proc_normalize_utf32(codes, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++)
        ps_utf8_append(out, codes[i]);
    ps_buffer_truncate(decomposed, 0);
}

void ps_unicode_normalize(ps_slice text, bool compose, bool compatible, ps_buffer *out)
{
    enum { MAX_PARTS = 18 }; /* of U+FDFA, the longest decomposition */
    const utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    ps_buffer decomposed = {0};
    for (size_t at = 0; at < text.size;) {
        const int32_t code = ps_utf8_next(text, &at);
        if (code < 0x80) /* never joins what is before it, which keeps the buffer short */
            flush_decomposed(&decomposed, compose, out);
        if (is_never_normalized(code)) {
            flush_decomposed(&decomposed, compose, out);
            ps_utf8_append(out, code);
            continue;
        }
        int32_t parts[MAX_PARTS];
        const size_t n_parts = utf8proc_decompose_char(code, parts, MAX_PARTS, options, NULL);
        ps_buffer_append(&decomposed, parts, PS_MIN(n_parts, MAX_PARTS) * sizeof *parts);
    }
    flush_decomposed(&decomposed, compose, out);
    out->failed |= decomposed.failed;
    ps_buffer_free(&decomposed);
}

void ps_unicode_lowercase(ps_slice text, ps_buffer *out)
{
    for (size_t at = 0; at < text.size;) {
        const int32_t code = ps_utf8_next(text, &at);
        ps_utf8_append(out, utf8proc_tolower(code));
        if (code == 0x130) /* the one letter whose lower case is two characters */
            ps_utf8_append(out, 0x307);
    }
}

/* Bytes 0 to 32, 127 to 160 and 173 aren't printable in Latin-1, and move in order to U+0100. */
int32_t ps_byte_level_code(unsigned char byte)
{
    if (byte <= 32)
        return 0x100 + byte;
    if (byte >= 127 && byte <= 160)
        return 0x121 + byte - 127;
    return byte == 173 ? 0x143 : byte;
}

int ps_byte_level_byte(int32_t code)
{
    if (code < 0x100)
        return ps_byte_level_code(code) == code ? code : -1;
    if (code < 0x121)
        return code - 0x100;
    if (code < 0x143)
        return code - 0x121 + 127;
    return code == 0x143 ? 173 : -1;
}

void ps_utf8_copy_line(char *line, size_t size, const char *bytes)
{
    const size_t length = strnlen(bytes, size - 1);
    memcpy(line, bytes, length);
    line[length] = '\0';
    for (size_t at = 0; (at += ps_utf8_valid_size((ps_slice){line + at, length - at})) < length;)
        line[at] = '?';
    for (size_t at = 0; at < length; at++)
        if ((unsigned char)line[at] < ' ' || line[at] == 0x7F)
            line[at] = ' ';
}
