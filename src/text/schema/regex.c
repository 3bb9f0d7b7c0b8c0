#include "text/schema/regex.h"

#include <stdlib.h>

typedef struct {
    ps_schema_context *context;
    const ps_schema_node *place;
    ps_slice text;
    size_t at;
    int depth;
} parser;

/* The characters that every dialect puts in a class, and those that some dialect does. */
typedef struct {
    ps_char_set sure, possible;
} char_class;

static _Noreturn void refuse(const parser *p, const char *what)
{
    ps_schema_refuse(p->context, p->place, "\"pattern\" has %s, near byte %zu", what, p->at);
}

static ps_regex *create(ps_schema_context *context, ps_regex_kind kind)
{
    ps_regex *regex = ps_schema_alloc(context, 1, sizeof *regex);
    regex->kind = kind;
    return regex;
}

static bool sees(const parser *p, const char *word)
{
    return ps_slice_starts_with(ps_slice_cut(p->text, p->at, p->text.size), ps_slice_of(word));
}

static bool take(parser *p, const char *word)
{
    const bool found = sees(p, word);
    p->at += found ? strlen(word) : 0;
    return found;
}

static int32_t next(parser *p)
{
    if (p->at == p->text.size)
        refuse(p, "an unfinished group, class or escape");
    return ps_utf8_next(p->text, &p->at);
}

static int compare_ranges(const void *a, const void *b)
{
    return ((const ps_char_range *)a)->first - ((const ps_char_range *)b)->first;
}

static ps_char_set complement(ps_schema_context *context, ps_char_set set)
{
    if (set.count)
        qsort(set.items, set.count, sizeof *set.items, compare_ranges);
    ps_char_set rest = {0};
    int32_t first = 0;
    for (size_t i = 0; i < set.count; i++) {
        if (set.items[i].first > first)
            PS_SCHEMA_PUSH(context, rest, {first, set.items[i].first - 1});
        first = PS_MAX(first, set.items[i].last + 1);
    }
    if (first <= PS_LAST_CODE_POINT)
        PS_SCHEMA_PUSH(context, rest, {first, PS_LAST_CODE_POINT});
    return rest;
}

/* `ends` has the first and last character of each range. */
static ps_char_set set_of(ps_schema_context *context, const char *ends)
{
    ps_char_set set = {0};
    const ps_slice text = ps_slice_of(ends);
    for (size_t at = 0; at < text.size;) {
        const int32_t first = ps_utf8_next(text, &at);
        PS_SCHEMA_PUSH(context, set, {first, ps_utf8_next(text, &at)});
    }
    return set;
}

static void unite(ps_schema_context *context, ps_char_set *set, ps_char_set more)
{
    for (size_t i = 0; i < more.count; i++)
        PS_SCHEMA_PUSH(context, *set, more.items[i]);
}

static bool take_shorthand(parser *p, char_class *class)
{
    static const struct {
        const char *name, *opposite, *sure, *possible;
    } shorthands[] = {
        {"\\d", "\\D", "09", "09\u0660\U0010FFFF"},
        {"\\w", "\\W", "09AZ__az", "09AZ__az\u00AA\U0010FFFF"},
        {"\\s", "\\S", "\t\r  ",
         "\t\r\x1C \xC2\x85\xC2\x85\u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029\u202F\u202F"
         "\u205F\u205F\u3000\u3000\uFEFF\uFEFF"},
    };
    for (size_t i = 0; i < PS_COUNT(shorthands); i++) {
        const bool is_opposite = take(p, shorthands[i].opposite);
        if (!is_opposite && !take(p, shorthands[i].name))
            continue;
        const ps_char_set sure = set_of(p->context, shorthands[i].sure);
        const ps_char_set possible = set_of(p->context, shorthands[i].possible);
        unite(p->context, &class->sure, is_opposite ? complement(p->context, possible) : sure);
        unite(p->context, &class->possible, is_opposite ? complement(p->context, sure) : possible);
        return true;
    }
    return false;
}

static bool is_digit(int32_t code)
{
    return code >= '0' && code <= '9';
}

static bool is_letter(int32_t code)
{
    return (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
}

static int32_t read_hex(parser *p, int n_digits)
{
    int32_t code = 0;
    while (n_digits--) {
        const int32_t digit = next(p);
        if (!is_digit(digit) && !(is_letter(digit) && (digit | 0x20) <= 'f'))
            refuse(p, "a malformed \\x or \\u escape");
        code = code * 16 + (is_digit(digit) ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (code >= 0xD800 && code <= 0xDFFF)
        refuse(p, "a surrogate escape, which is not supported");
    return code;
}

static int32_t read_character(parser *p)
{
    if (!take(p, "\\"))
        return next(p);
    const int32_t code = next(p);
    if (!is_letter(code) && !is_digit(code))
        return code;
    static const char controls[] = "tnvfr";
    if (strchr(controls, code))
        return '\t' + (int32_t)(strchr(controls, code) - controls);
    if (code == 'x' || code == 'u')
        return read_hex(p, code == 'x' ? 2 : 4);
    if (code == '0' && (p->at == p->text.size || !is_digit(p->text.data[p->at])))
        return 0;
    if ((is_digit(code) && code != '0') || code == 'k')
        refuse(p, "a back-reference, which is not supported");
    refuse(p, ps_schema_format(p->context, "\\%c, which is not supported", code));
}

/* After the "[". */
static ps_char_set read_class(parser *p)
{
    const bool is_negated = take(p, "^");
    if (sees(p, "]"))
        refuse(p, "a class that starts with ], on which dialects differ");
    char_class class = {0};
    while (!take(p, "]")) {
        if (sees(p, "[:"))
            refuse(p, "a POSIX class, which is not supported");
        if (take_shorthand(p, &class))
            continue;
        ps_char_range range;
        range.first = range.last = read_character(p);
        if (!sees(p, "-]") && take(p, "-"))
            range.last = read_character(p);
        if (range.last < range.first)
            refuse(p, "a range out of order");
        PS_SCHEMA_PUSH(p->context, class.sure, range);
        PS_SCHEMA_PUSH(p->context, class.possible, range);
    }
    return is_negated ? complement(p->context, class.possible) : class.sure;
}

static const ps_regex *read_either(parser *p);

/* After the "(". */
static const ps_regex *read_group(parser *p)
{
    if (sees(p, "?=") || sees(p, "?!") || sees(p, "?<=") || sees(p, "?<!"))
        refuse(p, "a look-around, which is not supported");
    if (take(p, "?<") || take(p, "?P<")) {
        while (next(p) != '>')
            continue;
    } else if (!take(p, "?:") && sees(p, "?")) {
        refuse(p, "flags or a kind of group that is not supported");
    }
    if (++p->depth > PS_SCHEMA_MAX_DEPTH)
        refuse(p, ps_schema_format(p->context, "groups nested more than %d deep",
                                   PS_SCHEMA_MAX_DEPTH));
    const ps_regex *group = read_either(p);
    p->depth--;
    next(p); /* the ")" */
    return group;
}

/* -1 without a digit. */
static int32_t read_count(parser *p)
{
    int32_t count = -1;
    while (p->at < p->text.size && is_digit(p->text.data[p->at])) {
        count = PS_MAX(count, 0) * 10 + next(p) - '0';
        if (count > PS_SCHEMA_MAX_REPEAT)
            refuse(p, ps_schema_format(p->context, "a count above %d", PS_SCHEMA_MAX_REPEAT));
    }
    return count;
}

static bool take_quantifier(parser *p, int32_t *min, int32_t *max)
{
    *min = sees(p, "+");
    *max = sees(p, "?") ? 1 : PS_SCHEMA_UNBOUNDED;
    if (take(p, "*") || take(p, "+") || take(p, "?"))
        return true;
    const size_t start = p->at;
    if (!take(p, "{"))
        return false;
    *min = read_count(p);
    const bool has_comma = take(p, ",");
    const int32_t written_max = has_comma ? read_count(p) : *min;
    if (!take(p, "}") || (*min < 0 && !has_comma)) {
        p->at = start; /* a literal brace */
        return false;
    }
    *max = written_max < 0 ? PS_SCHEMA_UNBOUNDED : written_max;
    if (*min < 0 || *max < *min)
        refuse(p, "a malformed count");
    return true;
}

static const ps_regex *read_atom(parser *p)
{
    int32_t min, max;
    if (take_quantifier(p, &min, &max))
        refuse(p, "a quantifier with nothing to repeat");
    if (take(p, "("))
        return read_group(p);
    if (take(p, "^") || take(p, "\\A"))
        return create(p->context, PS_REGEX_BEGIN);
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z"))
        return create(p->context, PS_REGEX_END);
    ps_regex *atom = create(p->context, PS_REGEX_SET);
    char_class class = {0};
    if (take(p, "[")) {
        atom->set = read_class(p);
    } else if (take(p, ".")) {
        atom->set = complement(p->context, set_of(p->context, "\n\n\r\r\u2028\u2029"));
    } else if (take_shorthand(p, &class)) {
        atom->set = class.sure;
    } else {
        const int32_t code = read_character(p);
        PS_SCHEMA_PUSH(p->context, atom->set, {code, code});
    }
    return atom;
}

static const ps_regex *read_piece(parser *p)
{
    const ps_regex *atom = read_atom(p);
    int32_t min, max;
    if (!take_quantifier(p, &min, &max))
        return atom;
    take(p, "?"); /* a lazy quantifier matches the same texts */
    ps_regex *repeat = create(p->context, PS_REGEX_REPEAT);
    repeat->min = min;
    repeat->max = max;
    PS_SCHEMA_PUSH(p->context, repeat->parts, atom);
    return repeat;
}

/* Up to a ")" or the end. */
static const ps_regex *read_either(parser *p)
{
    ps_regex *either = create(p->context, PS_REGEX_EITHER);
    do {
        ps_regex *sequence = create(p->context, PS_REGEX_SEQUENCE);
        while (p->at < p->text.size && !sees(p, "|") && !sees(p, ")"))
            PS_SCHEMA_PUSH(p->context, sequence->parts, read_piece(p));
        PS_SCHEMA_PUSH(p->context, either->parts, sequence);
    } while (take(p, "|"));
    return either;
}

const ps_regex *ps_regex_parse(ps_schema_context *context, ps_slice pattern,
                               const ps_schema_node *place)
{
    parser p = {.context = context, .place = place, .text = pattern};
    const ps_regex *regex = read_either(&p);
    if (p.at < pattern.size)
        refuse(&p, "a ) that closes nothing");
    return regex;
}

const ps_regex *ps_regex_of_words(ps_schema_context *context, const ps_slice *words, size_t count)
{
    ps_regex *either = create(context, PS_REGEX_EITHER);
    for (size_t i = 0; i < count; i++) {
        ps_regex *word = create(context, PS_REGEX_SEQUENCE);
        for (size_t at = 0; at < words[i].size;) {
            ps_regex *letter = create(context, PS_REGEX_SET);
            const int32_t code = ps_utf8_next(words[i], &at);
            PS_SCHEMA_PUSH(context, letter->set, {code, code});
            PS_SCHEMA_PUSH(context, word->parts, letter);
        }
        PS_SCHEMA_PUSH(context, word->parts, create(context, PS_REGEX_END));
        PS_SCHEMA_PUSH(context, either->parts, word);
    }
    /* One anchor for all, so that a search passes over the words at once in other places. */
    ps_regex *anchored = create(context, PS_REGEX_SEQUENCE);
    PS_SCHEMA_PUSH(context, anchored->parts, create(context, PS_REGEX_BEGIN));
    PS_SCHEMA_PUSH(context, anchored->parts, either);
    return anchored;
}
