#include "text/tokenizer/pattern.h"

#include <ctype.h>
#include <utf8proc.h>

static bool is_one_of(char character, const char *set)
{
    return character && strchr(set, character);
}

/* Whether the braces that start `text` name a script, for which PCRE2 also takes the punctuation
 * that scripts share, or any other property that isn't known to be the same in both dialects. */
static bool is_foreign_property(ps_slice text)
{
    return !memchr(text.data, '}', PS_MIN(text.size, strlen("{Lu}"))) &&
           !ps_slice_starts_with(text, ps_slice_of("{Alphabetic}"));
}

/* The first two bytes of the first construct that the two dialects read differently, or NULL. */
static const char *find_foreign_syntax(ps_slice expression)
{
    bool in_class = false, in_property = false;
    for (size_t i = 0; i + 1 < expression.size; i++) {
        const char *at = expression.data + i;
        if (at[0] == '\\') {
            if (is_one_of(at[1], "wWbBhHvVKQ") ||
                (is_one_of(at[1], "pP") &&
                 is_foreign_property(ps_slice_cut(expression, i + 2, expression.size))))
                return at;
            i++;
            in_property = is_one_of(at[1], "pPx") && i + 1 < expression.size && at[2] == '{';
        } else if (in_property) {
            in_property = at[0] != '}';
        } else if (in_class) {
            if (at[0] == '[' || !memcmp(at, "&&", 2))
                return at;
            in_class = at[0] != ']';
        } else if (!memcmp(at, "}+", 2) || !memcmp(at, "{,", 2) ||
                   (i && at[-1] == '(' && !memcmp(at, "?m", 2))) {
            return at;
        } else {
            in_class = at[0] == '[';
        }
    }
    return NULL;
}

/* The largest n of any {n} or {n,m}. */
static size_t largest_count(ps_slice expression)
{
    size_t largest = 0;
    for (size_t i = 1; i < expression.size; i++) {
        if (expression.data[i] != '{' ||
            (i > 1 && expression.data[i - 2] == '\\' && expression.data[i - 1] == 'x'))
            continue;
        size_t count = 0;
        for (; i + 1 < expression.size && isdigit((unsigned char)expression.data[i + 1]); i++)
            count = PS_MIN(10 * count + (expression.data[i + 1] - '0'), UINT16_MAX);
        largest = PS_MAX(largest, count);
    }
    return largest;
}

/* An item that fails may have read much without moving: a long class or count, or a group's text
 * again. So many bytes of that are one step more. */
enum { CLASS_BYTES_PER_STEP = 1024, UNSEEN_BYTES_PER_STEP = 32 };

ps_status ps_pattern_compile(ps_pattern *pattern, ps_slice expression, ps_error *error)
{
    const char *foreign = find_foreign_syntax(expression);
    if (foreign)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the pattern's \"%.2s\" at byte %td is not supported", foreign,
                       foreign - expression.data);
    int fault;
    size_t offset;
    const uint32_t options =
        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    pattern->regex =
        pcre2_compile((PCRE2_SPTR)expression.data, expression.size, options, &fault, &offset, NULL);
    if (!pattern->regex && fault == PCRE2_ERROR_HEAP_FAILED)
        return PS_FAIL_MEMORY(error);
    if (!pattern->regex) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(fault, reason, sizeof reason);
        return PS_FAIL(error, PS_ERROR_FORMAT, "invalid pattern at byte %zu: %s", offset, reason);
    }
    uint32_t last_referenced = 0;
    pcre2_pattern_info(pattern->regex, PCRE2_INFO_BACKREFMAX, &last_referenced);
    pattern->has_back_references = last_referenced;
    pattern->step_cost = 1 + expression.size / CLASS_BYTES_PER_STEP +
                         largest_count(expression) / UNSEEN_BYTES_PER_STEP;
    pcre2_jit_compile(pattern->regex, PCRE2_JIT_COMPLETE); /* without it, PCRE2 interprets */
    return PS_OK;
}

void ps_pattern_free(ps_pattern *pattern)
{
    pcre2_code_free(pattern->regex);
    pattern->regex = NULL;
}

/* `text`, or a copy with stand-ins for the characters that PCRE2 would classify wrongly. */
static ps_slice with_stand_ins(ps_slice text, ps_buffer *copy)
{
    ps_buffer_truncate(copy, 0);
    for (size_t at = 0; at < text.size;) {
        const size_t start = at;
        const int32_t code = ps_utf8_next(text, &at);
        if (code < 0x80 || ps_unicode_stand_in(code) == code)
            continue;
        if (!copy->size)
            ps_slice_append(copy, text);
        if (copy->failed)
            break;
        utf8proc_encode_char(ps_unicode_stand_in(code), (utf8proc_uint8_t *)copy->data + start);
    }
    return copy->size ? ps_slice_of_buffer(copy) : text;
}

/* PCRE2 calls this before each item of the pattern. Its own limit starts anew at each place in the
 * text, and doesn't count the characters that a repeat runs over. */
static int pay_for_item(pcre2_callout_block *item, void *data)
{
    ps_search *search = data;
    const size_t at = item->current_position, n_read = at - PS_MIN(at, search->last_position);
    search->last_position = at;
    return ps_budget_take(search->budget, (1 + n_read) * search->step_cost) ? 0
                                                                            : PCRE2_ERROR_CALLOUT;
}

ps_status ps_search_start(ps_search *search, const ps_pattern *pattern, ps_slice text,
                          ps_budget *budget, ps_error *error)
{
    search->found = false;
    search->start = search->end = 0;
    search->pattern = pattern;
    search->subject = text;
    search->budget = budget;
    if (!pattern->regex)
        return PS_OK;
    search->last_position = 0;
    search->step_cost =
        pattern->step_cost + (pattern->has_back_references ? text.size / UNSEEN_BYTES_PER_STEP : 0);
    search->subject = with_stand_ins(text, &search->with_stand_ins);
    if (!search->match)
        search->match = pcre2_match_data_create(1, NULL);
    if (!search->limits)
        search->limits = pcre2_match_context_create(NULL);
    if (!search->match || !search->limits || search->with_stand_ins.failed)
        return PS_FAIL_MEMORY(error);
    pcre2_set_callout(search->limits, pay_for_item, search);
    /* Room to backtrack over a long text a few times, but not for a pattern that runs away. */
    pcre2_set_match_limit(search->limits, PS_MIN(1000000 + 16 * text.size, UINT32_MAX));
    /* In KiB: 64 MiB and 1 KiB for each byte, up to 1 GiB. PCRE2's own limit is 20 GB. */
    pcre2_set_heap_limit(search->limits, PS_MIN((64 << 10) + text.size, 1 << 20));
    return PS_OK;
}

static ps_status find_regex(ps_search *search, size_t from, ps_error *error)
{
    const pcre2_code *regex = search->pattern->regex;
    const PCRE2_SPTR subject = (PCRE2_SPTR)search->subject.data;
    const size_t size = search->subject.size;
    int result =
        pcre2_match(regex, subject, size, from, PCRE2_NO_UTF_CHECK, search->match, search->limits);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) /* a group repeated thousands of times */
        result = pcre2_match(regex, subject, size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                             search->match, search->limits);
    PS_TRY(ps_budget_spend(search->budget, 0, error)); /* reports what stopped the match */
    if (result == PCRE2_ERROR_NOMEMORY)
        return PS_FAIL_MEMORY(error);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(result, reason, sizeof reason);
        return PS_FAIL(error, PS_ERROR_FORMAT, "the tokenizer's pattern fails on this text: %s",
                       reason);
    }
    const size_t *bounds = pcre2_get_ovector_pointer(search->match);
    search->found = result >= 0;
    search->start = search->found ? bounds[0] : size;
    search->end = search->found ? bounds[1] : size;
    return PS_OK;
}

static void find_character(ps_search *search)
{
    search->found = false;
    while (!search->found && search->end < search->subject.size) {
        search->start = search->end;
        search->found = search->pattern->has(ps_utf8_next(search->subject, &search->end));
    }
    if (!search->found)
        search->start = search->end;
}

ps_status ps_search_next(ps_search *search, ps_error *error)
{
    const ps_slice text = search->subject, literal = search->pattern->literal;
    size_t from = search->end;
    if (search->pattern->has) {
        find_character(search);
        return PS_OK;
    }
    if (!search->pattern->regex) {
        const char *at = memmem(text.data + from, text.size - from, literal.data, literal.size);
        search->found = at != NULL;
        search->start = at ? (size_t)(at - text.data) : text.size;
        search->end = at ? search->start + literal.size : text.size;
        return PS_OK;
    }
    const bool follows_match = search->found;
    PS_TRY(find_regex(search, from, error));
    if (!follows_match || search->end > from)
        return PS_OK;
    /* An empty match doesn't count where the last match ended. */
    search->found = false;
    if (from == text.size)
        return PS_OK;
    ps_utf8_next(text, &from);
    return find_regex(search, from, error);
}

void ps_search_free(ps_search *search)
{
    ps_buffer_free(&search->with_stand_ins);
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    *search = (ps_search){0};
}
