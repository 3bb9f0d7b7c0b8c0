/* The methods of Python's str. Those of markup give markup, and escape what they insert. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

/* Takes the string built since `mark`, as markup if `model` is. */
static jinja_value take_like(jinja_context *c, size_t mark, jinja_value model)
{
    jinja_value string = ps_jinja_take(c, mark);
    string.is_markup = model.is_markup;
    return string;
}

static jinja_value insertion(jinja_context *c, jinja_value string, jinja_value part)
{
    return string.is_markup ? ps_jinja_escape(c, part) : ps_jinja_need_string(c, part);
}

static jinja_value change_case(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_change_case(c, call->self, call->variant);
}

static jinja_value has_case(jinja_context *c, const jinja_call *call)
{
    return j_bool(ps_jinja_has_case(c, call->self, call->variant));
}

static jinja_value strip(jinja_context *c, const jinja_call *call)
{
    return ps_jinja_strip(c, call->self, call->at[0], call->variant);
}

static bool is_ascii(int32_t code)
{
    return code < 0x80;
}

enum { ALL_SPACE, ALL_LETTERS, ALL_DECIMAL, ALL_ALPHANUMERIC, ALL_ASCII, ALL_PRINTABLE };

static jinja_value all_characters(jinja_context *c, const jinja_call *call)
{
    static bool (*const classes[])(int32_t) = {
        ps_jinja_is_space,        ps_jinja_is_letter, ps_jinja_is_decimal,
        ps_jinja_is_alphanumeric, is_ascii,           ps_jinja_is_printable};
    for (size_t at = 0; at < call->self.size; spend(c, 1))
        if (!classes[call->variant](ps_jinja_next_character(call->self, &at)))
            return j_bool(false);
    return j_bool(call->self.size || call->variant >= ALL_ASCII);
}

/* ---- Searching ---- */

/* The part that the arguments start and end select, or J_MISSING when it ends before it starts. */
static jinja_value window(jinja_context *c, const jinja_call *call)
{
    const jinja_value start = call->at[1], end = call->at[2];
    if (!is_given(start) && !is_given(end))
        return call->self;
    const jinja_value head = ps_jinja_slice(c, call->self, j_none(), end, j_none());
    int64_t first = is_given(start) ? ps_jinja_need_int(c, start) : 0;
    if (first < 0)
        first = PS_MAX(first + (int64_t)ps_jinja_length(c, call->self), 0);
    if (first > (int64_t)ps_jinja_length(c, head))
        return (jinja_value){0};
    return ps_jinja_slice(c, head, j_int(first), j_none(), j_none());
}

static bool has_affix(jinja_context *c, jinja_value string, jinja_value affix, jinja_side side)
{
    spend_bytes(c, ps_jinja_need_string(c, affix).size);
    return string.type == J_STRING && affix.size <= string.size &&
           !memcmp(string.text + (side == SIDE_LEFT ? 0 : string.size - affix.size), affix.text,
                   affix.size);
}

static jinja_value test_affix(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = window(c, call), affixes = call->at[0];
    if (affixes.type != J_TUPLE)
        return j_bool(has_affix(c, string, affixes, call->variant));
    for (size_t i = 0; i < affixes.size; i++)
        if (has_affix(c, string, affixes.items[i], call->variant))
            return j_bool(true);
    return j_bool(false);
}

static jinja_value remove_affix(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = call->self, affix = call->at[0];
    if (!has_affix(c, string, affix, call->variant))
        return string;
    return call->variant == SIDE_LEFT ? j_substring(string, affix.size, string.size)
                                      : j_substring(string, 0, string.size - affix.size);
}

static jinja_value find(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = window(c, call), part = ps_jinja_need_string(c, call->at[0]);
    const int64_t at =
        string.type == J_STRING ? ps_jinja_search(c, string, part, call->variant) : -1;
    if (at < 0)
        return j_int(-1);
    return j_int(
        ps_jinja_length(c, j_substring(call->self, 0, string.text - call->self.text + at)));
}

static jinja_value find_or_fail(jinja_context *c, const jinja_call *call)
{
    const jinja_value position = find(c, call);
    if (position.integer < 0)
        ps_jinja_fail(c, "index: '%.*s' isn't in the string", J_TEXT(call->at[0]));
    return position;
}

static jinja_value count(jinja_context *c, const jinja_call *call)
{
    const jinja_value part = ps_jinja_need_string(c, call->at[0]);
    jinja_value rest = window(c, call);
    if (rest.type == J_MISSING)
        return j_int(0);
    if (!part.size)
        return j_int(ps_jinja_length(c, rest) + 1);
    size_t n_found = 0;
    for (int64_t at; (at = ps_jinja_search(c, rest, part, SIDE_LEFT)) >= 0; n_found++)
        rest = j_substring(rest, at + part.size, rest.size);
    return j_int(n_found);
}

jinja_value ps_jinja_replace(jinja_context *c, const jinja_call *call)
{
    const jinja_value old = ps_jinja_need_string(c, call->at[0]);
    const jinja_value new = insertion(c, call->self, call->at[1]);
    const int64_t most = ps_jinja_int_or(c, call->at[2], -1);
    const size_t mark = c->text.size;
    jinja_value rest = call->self;
    int64_t n_replaced = 0;
    for (; n_replaced != most; n_replaced++) {
        const int64_t found = ps_jinja_search(c, rest, old, SIDE_LEFT);
        if (found < 0 || (n_replaced && !rest.size))
            break;
        size_t at = found;
        if (n_replaced && !old.size) /* the empty string occurs once between characters */
            ps_jinja_next_character(rest, &at);
        ps_jinja_put(c, rest.text, at);
        ps_jinja_print(c, new);
        rest = j_substring(rest, at + old.size, rest.size);
    }
    if (!n_replaced)
        return call->self;
    ps_jinja_print(c, rest);
    return take_like(c, mark, call->self);
}

/* ---- Splitting and joining ---- */

static jinja_value need_separator(jinja_context *c, jinja_value separator)
{
    if (!ps_jinja_need_string(c, separator).size)
        ps_jinja_fail(c, "the separator is empty");
    return separator;
}

/* The byte at which a scan from one side meets white space, or -1. */
static int64_t find_space(jinja_context *c, jinja_value string, jinja_side from)
{
    for (size_t at = from == SIDE_LEFT ? 0 : string.size;
         at != (from == SIDE_LEFT) * string.size;) {
        const size_t before = at;
        spend(c, 1);
        if (ps_jinja_is_space(from == SIDE_LEFT ? ps_jinja_next_character(string, &at)
                                                : ps_jinja_previous_character(string, &at)))
            return (int64_t)before;
    }
    return -1;
}

static jinja_value split(jinja_context *c, const jinja_call *call)
{
    const jinja_side from = call->variant;
    const bool on_space = !is_given(call->at[0]);
    const jinja_value separator = on_space ? j_text("") : need_separator(c, call->at[0]);
    const int64_t most = ps_jinja_int_or(c, call->at[1], -1);
    jinja_list parts = {0};
    jinja_value rest = call->self;
    for (;;) {
        if (on_space)
            rest = ps_jinja_strip(c, rest, j_none(), from);
        if ((int64_t)parts.size == most)
            break;
        const int64_t at =
            on_space ? find_space(c, rest, from) : ps_jinja_search(c, rest, separator, from);
        if (at < 0)
            break;
        const jinja_value before = j_substring(rest, 0, at);
        const jinja_value after = j_substring(rest, at + separator.size, rest.size);
        ps_jinja_push(c, &parts, from == SIDE_LEFT ? before : after);
        rest = from == SIDE_LEFT ? after : before;
    }
    if (rest.size || !on_space)
        ps_jinja_push(c, &parts, rest);
    const jinja_value list = j_sequence(J_LIST, parts);
    return from == SIDE_LEFT ? list : ps_jinja_slice(c, list, j_none(), j_none(), j_int(-1));
}

static jinja_value partition(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = call->self, separator = need_separator(c, call->at[0]);
    const int64_t at = ps_jinja_search(c, string, separator, call->variant);
    const size_t start = at >= 0 ? (size_t)at : call->variant == SIDE_LEFT ? string.size : 0;
    const size_t end = at >= 0 ? start + separator.size : start;
    jinja_list parts = {0};
    ps_jinja_push(c, &parts, j_substring(string, 0, start));
    jinja_value middle = j_substring(string, start, end);
    middle.is_markup |= at >= 0 && separator.is_markup;
    ps_jinja_push(c, &parts, middle);
    ps_jinja_push(c, &parts, j_substring(string, end, string.size));
    return j_sequence(J_TUPLE, parts);
}

static bool ends_line(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

jinja_list ps_jinja_split_lines(jinja_context *c, jinja_value string, bool keep_ends)
{
    jinja_list lines = {0};
    size_t start = 0;
    spend(c, string.size);
    for (size_t at = 0; at < string.size;) {
        const size_t end = at;
        const int32_t code = ps_jinja_next_character(string, &at);
        if (!ends_line(code))
            continue;
        at += code == '\r' && at < string.size && string.text[at] == '\n';
        ps_jinja_push(c, &lines, j_substring(string, start, keep_ends ? at : end));
        start = at;
    }
    if (start < string.size)
        ps_jinja_push(c, &lines, j_substring(string, start, string.size));
    return lines;
}

static jinja_value splitlines(jinja_context *c, const jinja_call *call)
{
    return j_sequence(J_LIST, ps_jinja_split_lines(c, call->self, ps_jinja_truth(call->at[0])));
}

static jinja_value join(jinja_context *c, const jinja_call *call)
{
    const jinja_value parts = ps_jinja_iterate(c, call->at[0]);
    const size_t mark = c->text.size;
    for (size_t i = 0; i < parts.size; i++) {
        if (i)
            ps_jinja_print(c, call->self);
        ps_jinja_print(c, insertion(c, call->self, j_at(parts, i)));
    }
    return take_like(c, mark, call->self);
}

/* ---- Padding ---- */

/* The variant is the side that is filled. */
jinja_value ps_jinja_pad(jinja_context *c, const jinja_call *call)
{
    const jinja_value fill =
        call->at[1].type == J_MISSING ? j_text(" ") : insertion(c, call->self, call->at[1]);
    if (ps_jinja_length(c, fill) != 1)
        ps_jinja_fail(c, "the fill must be one character");
    const int64_t width = ps_jinja_need_int(c, call->at[0]);
    const int64_t margin = PS_MAX(width - (int64_t)ps_jinja_length(c, call->self), 0);
    int64_t left = call->variant == SIDE_LEFT ? margin : 0;
    if (call->variant == SIDE_BOTH)
        left = margin / 2 + (margin & width & 1);
    const size_t mark = c->text.size;
    ps_jinja_print_repeated(c, fill, left);
    ps_jinja_print(c, call->self);
    ps_jinja_print_repeated(c, fill, margin - left);
    return take_like(c, mark, call->self);
}

static jinja_value zfill(jinja_context *c, const jinja_call *call)
{
    const jinja_value string = call->self;
    const int64_t margin = ps_jinja_need_int(c, call->at[0]) - (int64_t)ps_jinja_length(c, string);
    const size_t n_signs = string.size && (*string.text == '+' || *string.text == '-');
    const size_t mark = c->text.size;
    ps_jinja_put(c, string.text, n_signs);
    ps_jinja_print_repeated(c, j_text("0"), margin);
    ps_jinja_print(c, j_substring(string, n_signs, string.size));
    return take_like(c, mark, string);
}

const jinja_builtin *ps_jinja_find_string_method(jinja_value name)
{
    static const jinja_builtin methods[] = {
        {"strip", strip, "chars?", SIDE_BOTH},
        {"lstrip", strip, "chars?", SIDE_LEFT},
        {"rstrip", strip, "chars?", SIDE_RIGHT},
        {"startswith", test_affix, "prefix start? end?", SIDE_LEFT},
        {"endswith", test_affix, "suffix start? end?", SIDE_RIGHT},
        {"removeprefix", remove_affix, "prefix", SIDE_LEFT},
        {"removesuffix", remove_affix, "suffix", SIDE_RIGHT},
        {"split", split, "sep? maxsplit?", SIDE_LEFT},
        {"rsplit", split, "sep? maxsplit?", SIDE_RIGHT},
        {"splitlines", splitlines, "keepends?", 0},
        {"partition", partition, "sep", SIDE_LEFT},
        {"rpartition", partition, "sep", SIDE_RIGHT},
        {"join", join, "iterable", 0},
        {"replace", ps_jinja_replace, "old new count?", 0},
        {"format", ps_jinja_format_method, "*", 0},
        {"find", find, "sub start? end?", SIDE_LEFT},
        {"rfind", find, "sub start? end?", SIDE_RIGHT},
        {"index", find_or_fail, "sub start? end?", SIDE_LEFT},
        {"rindex", find_or_fail, "sub start? end?", SIDE_RIGHT},
        {"count", count, "sub start? end?", 0},
        {"lower", change_case, "", CASE_LOWER},
        {"upper", change_case, "", CASE_UPPER},
        {"capitalize", change_case, "", CASE_CAPITALIZE},
        {"title", change_case, "", CASE_TITLE},
        {"swapcase", change_case, "", CASE_SWAP},
        {"casefold", change_case, "", CASE_FOLD},
        {"islower", has_case, "", CASE_LOWER},
        {"isupper", has_case, "", CASE_UPPER},
        {"istitle", has_case, "", CASE_TITLE},
        {"isspace", all_characters, "", ALL_SPACE},
        {"isalpha", all_characters, "", ALL_LETTERS},
        {"isdecimal", all_characters, "", ALL_DECIMAL},
        {"isdigit", all_characters, "", ALL_DECIMAL},
        {"isnumeric", all_characters, "", ALL_DECIMAL},
        {"isalnum", all_characters, "", ALL_ALPHANUMERIC},
        {"isascii", all_characters, "", ALL_ASCII},
        {"isprintable", all_characters, "", ALL_PRINTABLE},
        {"ljust", ps_jinja_pad, "width fillchar?", SIDE_RIGHT},
        {"rjust", ps_jinja_pad, "width fillchar?", SIDE_LEFT},
        {"center", ps_jinja_pad, "width fillchar?", SIDE_BOTH},
        {"zfill", zfill, "width", 0},
        {"encode", NULL, "", 0},
        {"expandtabs", NULL, "", 0},
        {"format_map", NULL, "", 0},
        {"isidentifier", NULL, "", 0},
        {"maketrans", NULL, "", 0},
        {"translate", NULL, "", 0},
        {0},
    };
    return ps_jinja_find_builtin(methods, name);
}
