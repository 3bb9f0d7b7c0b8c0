#include "text/jinja/unicode.h"

#include <utf8proc.h>

enum {
    DOTTED_CAPITAL_I = 0x130,
    COMBINING_DOT = 0x307,
    COMBINING_IOTA = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2,
    REPLACEMENT = 0xFFFD,
};

int32_t ps_jinja_next_character(jinja_value string, size_t *at)
{
    const size_t start = (*at)++;
    while (*at < string.size && is_continuation(string.text[*at]))
        ++*at;
    const uint8_t *bytes = (const uint8_t *)string.text + start;
    const utf8proc_ssize_t size = *at - start;
    int32_t code = *bytes;
    if (size == 1 && code < 0x80)
        return code;
    return utf8proc_iterate(bytes, size, &code) == size ? code : REPLACEMENT;
}

int32_t ps_jinja_previous_character(jinja_value string, size_t *at)
{
    string.size = *at;
    do
        --*at;
    while (*at && is_continuation(string.text[*at]));
    size_t start = *at;
    return ps_jinja_next_character(string, &start);
}

void ps_jinja_put_character(jinja_context *c, int32_t code)
{
    if (!utf8proc_codepoint_valid(code))
        ps_jinja_fail(c, "U+%04X is not a character", (unsigned)code);
    uint8_t bytes[4];
    ps_jinja_put(c, (const char *)bytes, (size_t)utf8proc_encode_char(code, bytes));
}

size_t ps_jinja_count_characters(jinja_context *c, jinja_value string)
{
    if (string.length || !string.size)
        return string.length;
    spend(c, string.size / 8);
    size_t length = 1;
    for (size_t i = 1; i < string.size; i++)
        length += !is_continuation(string.text[i]);
    return length;
}

size_t ps_jinja_character_offset(jinja_context *c, jinja_value string, size_t length, size_t index)
{
    if (length == string.size)
        return index;
    const bool from_start = index < length - index;
    size_t at = from_start ? 0 : string.size;
    const size_t distance = from_start ? index : length - index;
    spend(c, distance);
    for (size_t i = 0; i < distance; i++)
        (from_start ? ps_jinja_next_character : ps_jinja_previous_character)(string, &at);
    return at;
}

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

bool ps_jinja_is_space(int32_t code)
{
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool ps_jinja_is_letter(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool ps_jinja_is_decimal(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
}

bool ps_jinja_is_alphanumeric(int32_t code)
{
    return ps_jinja_is_letter(code) ||
           in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool ps_jinja_is_printable(int32_t code)
{
    return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

/* ---- Case ---- */

static bool is_title(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

static bool is_lower(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LL ||
           (utf8proc_toupper(code) != code && !is_title(code));
}

static bool is_upper(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LU ||
           (utf8proc_tolower(code) != code && !is_title(code));
}

static bool is_cased(int32_t code)
{
    return is_lower(code) || is_upper(code) || is_title(code);
}

static bool is_case_ignorable(int32_t code)
{
    const utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || code == '\'' || code == '.' || code == ':' ||
           code == 0xB7 || code == 0x2018 || code == 0x2019;
}

/* Whether a word goes on beyond byte `at`, on the given side. */
static bool word_continues(jinja_value string, size_t at, jinja_side side)
{
    while (side == SIDE_LEFT ? at > 0 : at < string.size) {
        const int32_t code = side == SIDE_LEFT ? ps_jinja_previous_character(string, &at)
                                               : ps_jinja_next_character(string, &at);
        if (!is_case_ignorable(code))
            return is_cased(code);
    }
    return false;
}

/* utf8proc maps case one to one. Letters that become several (ß, ﬁ) follow their case folding. */
static void put_in_case(jinja_context *c, int32_t code, jinja_case change)
{
    if (change == CASE_LOWER) {
        ps_jinja_put_character(c, utf8proc_tolower(code));
        if (code == DOTTED_CAPITAL_I)
            ps_jinja_put_character(c, COMBINING_DOT);
        return;
    }
    int32_t (*const map)(int32_t) = change == CASE_UPPER ? utf8proc_toupper : utf8proc_totitle;
    int32_t folded[4];
    const utf8proc_ssize_t n_folded =
        utf8proc_decompose_char(code, folded, PS_COUNT(folded), UTF8PROC_CASEFOLD, NULL);
    const bool has_title = is_title(utf8proc_totitle(code));
    if (change != CASE_FOLD &&
        (n_folded == 1 || is_upper(code) || (change == CASE_TITLE && has_title))) {
        ps_jinja_put_character(c, map(code));
        return;
    }
    if (change == CASE_TITLE && folded[n_folded - 1] == IOTA)
        folded[n_folded - 1] = COMBINING_IOTA;
    bool is_raising = change != CASE_FOLD;
    for (utf8proc_ssize_t i = 0; i < n_folded; i++) {
        ps_jinja_put_character(c, is_raising ? map(folded[i]) : folded[i]);
        is_raising = is_raising && (change == CASE_UPPER || !is_cased(folded[i]));
    }
}

jinja_value ps_jinja_change_case(jinja_context *c, jinja_value string, jinja_case change)
{
    const size_t mark = c->text.size;
    bool after_cased = false;
    for (size_t at = 0; at < string.size;) {
        const size_t start = at;
        const int32_t code = ps_jinja_next_character(string, &at);
        jinja_case wanted = change;
        if (change == CASE_CAPITALIZE || change == CASE_TITLE)
            wanted = (change == CASE_TITLE ? after_cased : start > 0) ? CASE_LOWER : CASE_TITLE;
        else if (change == CASE_SWAP)
            wanted = is_lower(code) ? CASE_UPPER : CASE_LOWER;
        after_cased = is_cased(code);
        spend(c, 4);
        if (!after_cased || (change == CASE_SWAP && is_title(code)))
            ps_jinja_put(c, string.text + start, at - start);
        else if (code == CAPITAL_SIGMA && wanted == CASE_LOWER &&
                 word_continues(string, start, SIDE_LEFT) &&
                 !word_continues(string, at, SIDE_RIGHT))
            ps_jinja_put_character(c, FINAL_SIGMA);
        else
            put_in_case(c, code, wanted);
    }
    jinja_value changed = ps_jinja_take(c, mark);
    changed.is_markup = string.is_markup;
    return changed;
}

bool ps_jinja_has_case(jinja_context *c, jinja_value string, jinja_case wanted)
{
    bool any_cased = false, after_cased = false;
    for (size_t at = 0; at < string.size;) {
        const int32_t code = ps_jinja_next_character(string, &at);
        const bool wants_lower = wanted == CASE_TITLE ? after_cased : wanted == CASE_LOWER;
        after_cased = is_cased(code);
        any_cased |= after_cased;
        spend(c, 4);
        if (after_cased &&
            (is_lower(code) != wants_lower || (wanted == CASE_UPPER && is_title(code))))
            return false;
    }
    return any_cased;
}

/* ---- Searching ---- */

static bool is_stripped(jinja_context *c, int32_t code, jinja_value characters)
{
    spend(c, 1);
    if (!is_given(characters))
        return ps_jinja_is_space(code);
    spend(c, characters.size);
    for (size_t at = 0; at < characters.size;)
        if (ps_jinja_next_character(characters, &at) == code)
            return true;
    return false;
}

jinja_value ps_jinja_strip(jinja_context *c, jinja_value string, jinja_value characters,
                           jinja_side sides)
{
    if (is_given(characters))
        ps_jinja_need_string(c, characters);
    size_t start = 0, end = string.size;
    for (size_t at = 0; (sides & SIDE_LEFT) && at < end; start = at)
        if (!is_stripped(c, ps_jinja_next_character(string, &at), characters))
            break;
    for (size_t at = end; (sides & SIDE_RIGHT) && at > start; end = at)
        if (!is_stripped(c, ps_jinja_previous_character(string, &at), characters))
            break;
    return j_substring(string, start, end);
}

int64_t ps_jinja_search(jinja_context *c, jinja_value string, jinja_value part, jinja_side from)
{
    if (from == SIDE_RIGHT) {
        for (int64_t at = (int64_t)string.size - part.size; at >= 0; at--) {
            spend_bytes(c, part.size);
            if (!memcmp(string.text + at, part.text, part.size))
                return at;
        }
        return -1;
    }
    const char *found = memmem(string.text, string.size, part.text, part.size);
    spend(c, 1 + (found ? (size_t)(found - string.text) + part.size : string.size) / 4);
    return found ? found - string.text : -1;
}
