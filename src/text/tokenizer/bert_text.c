#include "text/tokenizer/bert_text.h"

#include <ctype.h>
#include <utf8proc.h>

/* These steps of tokenizers know Unicode 8. Each range holds marks, punctuation or format
 * characters that came later, and no older one. */
static const ps_unicode_range later_characters[] = {
    {0x61D, 0x61D},     {0x7FD, 0x7FD},     {0x890, 0x891},     {0x898, 0x89F},
    {0x8CA, 0x8E2},     {0x9FD, 0x9FE},     {0xA76, 0xA76},     {0xAFA, 0xAFF},
    {0xB55, 0xB55},     {0xC04, 0xC04},     {0xC3C, 0xC3C},     {0xC77, 0xC77},
    {0xC84, 0xC84},     {0xD00, 0xD00},     {0xD3B, 0xD3C},     {0xD81, 0xD81},
    {0xEBA, 0xEBA},     {0xECE, 0xECE},     {0x180F, 0x180F},   {0x1885, 0x1886},
    {0x1ABF, 0x1ACE},   {0x1B7D, 0x1B7E},   {0x1DF6, 0x1DFB},   {0x2E43, 0x2E5D},
    {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},
    {0x10D24, 0x10D27}, {0x10EAB, 0x10EAD}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50},
    {0x10F55, 0x10F59}, {0x10F82, 0x10F89}, {0x11070, 0x11070}, {0x11073, 0x11074},
    {0x110C2, 0x110C2}, {0x110CD, 0x110CD}, {0x111CF, 0x111CF}, {0x1123E, 0x1123E},
    {0x11241, 0x11241}, {0x1133B, 0x1133B}, {0x11438, 0x1145E}, {0x11660, 0x1166C},
    {0x116B9, 0x116B9}, {0x1182F, 0x1183B}, {0x1193B, 0x11946}, {0x119D4, 0x119E0},
    {0x119E2, 0x119E2}, {0x11A01, 0x11AA2}, {0x11B00, 0x11B09}, {0x11C30, 0x11D97},
    {0x11EF3, 0x11F4F}, {0x11FFF, 0x11FFF}, {0x12FF1, 0x12FF2}, {0x13430, 0x13455},
    {0x16E97, 0x16E9A}, {0x16F4F, 0x16F4F}, {0x16FE2, 0x16FE2}, {0x16FE4, 0x16FE4},
    {0x1CF00, 0x1CF46}, {0x1E000, 0x1E4EF}, {0x1E944, 0x1E94A}, {0x1E95E, 0x1E95F},
};

/* The blocks that BERT's authors listed, where one starts at U+2B920 in place of U+2B820. */
static const ps_unicode_range ideographs[] = {
    {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},   {0x20000, 0x2A6DF},
    {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F},
};

static utf8proc_category_t category_of(int32_t code)
{
    if (code == 0x166D || code == 0x111C9) /* these three have changed their category since */
        return UTF8PROC_CATEGORY_PO;
    if (code == 0x1734)
        return UTF8PROC_CATEGORY_MN;
    const bool is_later =
        ps_unicode_in_ranges(code, later_characters, PS_COUNT(later_characters)) ||
        (ps_unicode_stand_in(code) != code && code != 0x180E && code != 0x1171E);
    return is_later ? UTF8PROC_CATEGORY_CN : utf8proc_category(code);
}

bool ps_bert_is_punctuation(int32_t code)
{
    if (code < 0x80)
        return ispunct(code);
    const utf8proc_category_t category = category_of(code);
    return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}

bool ps_bert_is_accent(int32_t code)
{
    return code >= 0x300 && category_of(code) == UTF8PROC_CATEGORY_MN;
}

static bool is_control(int32_t code)
{
    const utf8proc_category_t category = category_of(code);
    if (category == UTF8PROC_CATEGORY_CC)
        return code != '\t' && code != '\n' && code != '\r';
    return category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO || code == 0xFFFD;
}

void ps_bert_clean(ps_slice text, ps_buffer *out)
{
    for (size_t at = 0; at < text.size;) {
        const int32_t code = ps_utf8_next(text, &at);
        if (!is_control(code))
            ps_utf8_append(out, ps_unicode_is_space(code) ? ' ' : code);
    }
}

void ps_bert_space_ideographs(ps_slice text, ps_buffer *out)
{
    for (size_t at = 0; at < text.size;) {
        const int32_t code = ps_utf8_next(text, &at);
        const bool is_ideograph = ps_unicode_in_ranges(code, ideographs, PS_COUNT(ideographs));
        if (is_ideograph)
            ps_buffer_append_text(out, " ");
        ps_utf8_append(out, code);
        if (is_ideograph)
            ps_buffer_append_text(out, " ");
    }
}
