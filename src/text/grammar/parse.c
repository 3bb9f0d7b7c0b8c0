/* Reads GBNF into a network. The first fault is kept and moves the parser to the end of the text,
 * so that every loop stops. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/grammar/network.h"

typedef struct {
    ps_network *network;
    const ps_lexicon *lexicon;
    ps_slice text;
    size_t at;
    uint32_t line;
    uint32_t name;         /* of the rule being read */
    ps_code_range *ranges; /* of the class being read */
    size_t ranges_capacity;
    ps_status status;
    ps_error *error;
} parser;

/* Part of a rule. What follows it becomes the `next` of its last node. */
typedef struct {
    uint32_t first, last;
} fragment;

enum { END = -1 };

PS_PRINTF(2) static void fail(parser *p, const char *format, ...)
{
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (p->status == PS_OK)
        p->status = PS_FAIL(p->error, PS_ERROR_ARGUMENT, "line %u: %s", p->line, cause);
    p->at = p->text.size;
}

static void check_network(parser *p)
{
    if (p->network->lacks_memory && p->status == PS_OK)
        p->status = PS_FAIL_MEMORY(p->error);
    if (p->network->lacks_memory || p->network->is_too_large)
        fail(p, "the grammar needs more than %d nodes", PS_GRAMMAR_MAX_NODES);
}

static int peek(const parser *p, size_t ahead)
{
    return p->at + ahead < p->text.size ? (unsigned char)p->text.data[p->at + ahead] : END;
}

static bool take(parser *p, const char *symbol)
{
    const bool found =
        ps_slice_starts_with(ps_slice_cut(p->text, p->at, p->text.size), ps_slice_of(symbol));
    p->at += found ? strlen(symbol) : 0;
    return found;
}

static void fail_expecting(parser *p, const char *what)
{
    size_t end = p->at;
    if (peek(p, 0) == END) {
        fail(p, "expected %s, but the grammar ends", what);
        return;
    }
    for (int n = 0; n < 20 && end < p->text.size && !strchr("\r\n", p->text.data[end]); n++)
        ps_utf8_next(p->text, &end);
    fail(p, "expected %s at '%.*s'", what, (int)(end - p->at), p->text.data + p->at);
}

static void expect(parser *p, const char *symbol)
{
    if (!take(p, symbol))
        fail_expecting(p, symbol);
}

static void skip_space(parser *p)
{
    bool in_comment = false;
    for (int c; (c = peek(p, 0)) != END; p->at++) {
        in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
        if (!in_comment && c != ' ' && c != '\t' && c != '\r' && c != '\n')
            break;
        p->line += c == '\n';
    }
}

static ps_slice read_name(parser *p)
{
    const size_t start = p->at;
    for (int c; (c = peek(p, 0)) < 0x80 && (isalnum(c) || c == '-' || c == '_');)
        p->at++;
    return ps_slice_cut(p->text, start, p->at);
}

static uint32_t read_number(parser *p)
{
    if (!isdigit(peek(p, 0)))
        fail_expecting(p, "a number");
    uint64_t number = 0;
    while (isdigit(peek(p, 0))) {
        number = number * 10 + (p->text.data[p->at++] - '0');
        if (number > PS_GRAMMAR_MAX_COUNT)
            fail(p, "a number is above %d", PS_GRAMMAR_MAX_COUNT);
    }
    return number;
}

static int32_t read_hex(parser *p, int n_digits)
{
    uint32_t code = 0;
    for (int i = 0; i < n_digits; i++, p->at++) {
        const int digit = peek(p, 0);
        if (!isxdigit(digit)) {
            fail(p, "an escape needs %d hexadecimal digits", n_digits);
            return 0;
        }
        code = code << 4 | (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    }
    if (code > 0x10FFFF)
        fail(p, "U+%X is beyond Unicode", code);
    return PS_MIN(code, 0x10FFFF);
}

/* One character of a literal or class, before the end of the text. */
static int32_t read_character(parser *p)
{
    if (take(p, "\r\n") || take(p, "\n")) {
        p->line++;
        return '\n';
    }
    if (!take(p, "\\"))
        return ps_utf8_next(p->text, &p->at);
    const int c = peek(p, 0);
    if (c == END || c >= 0x80 || !(ispunct(c) || memchr("xuUtrn", c, 6))) {
        p->at--;
        fail_expecting(p, "a known escape");
        return 0;
    }
    p->at++;
    if (c == 'x' || c == 'u' || c == 'U')
        return read_hex(p, c == 'x' ? 2 : c == 'u' ? 4 : 8);
    return c == 't' ? '\t' : c == 'r' ? '\r' : c == 'n' ? '\n' : c;
}

/* Whether a literal or class goes on. An unclosed one is blamed on the line that opens it. */
static bool is_open(parser *p, const char *closer, uint32_t first_line)
{
    check_network(p);
    if (peek(p, 0) != END)
        return !take(p, closer);
    p->line = first_line;
    fail(p, "the closing %s is missing", closer);
    return false;
}

static fragment single(parser *p, ps_node_kind kind, uint32_t argument)
{
    const uint32_t node = ps_network_add(p->network, kind, argument, PS_RETURN_NODE);
    return (fragment){node, node};
}

static fragment join(parser *p, fragment before, fragment after)
{
    p->network->nodes[before.last].next = after.first;
    return (fragment){before.first, after.last};
}

static uint32_t add_rule(parser *p, uint32_t name, uint32_t start)
{
    ps_network *network = p->network;
    network->lacks_memory |= !ps_array_reserve(&network->rules, &network->rules_capacity,
                                               network->n_rules + 1, sizeof *network->rules);
    if (network->lacks_memory)
        return PS_NO_ID;
    network->rules[network->n_rules] = (ps_rule){.start = start, .name = name, .line = p->line};
    return network->n_rules++;
}

/* PS_NO_ID without memory. */
static uint32_t rule_named(parser *p, ps_slice name)
{
    ps_interner *names = &p->network->names;
    const uint32_t id = ps_intern(names, name.data, name.size);
    if (id == PS_NO_ID) {
        p->network->lacks_memory = true;
        return PS_NO_ID;
    }
    if (names->entries[id].note == PS_NO_ID)
        names->entries[id].note = add_rule(p, id, PS_NO_ID);
    return names->entries[id].note;
}

static fragment read_literal(parser *p)
{
    ps_buffer bytes = {0};
    for (const uint32_t line = p->line; is_open(p, "\"", line);) {
        const int32_t code = read_character(p);
        if (code >= 0xD800 && code <= 0xDFFF)
            fail(p, "U+%X is a surrogate, which UTF-8 can't hold", code);
        else
            ps_utf8_append(&bytes, code);
    }
    p->network->lacks_memory |= bytes.failed;
    fragment literal = single(p, PS_NODE_EMPTY, 0);
    for (size_t i = bytes.size; i--;) {
        ps_byte_set byte = {0};
        ps_byte_set_add(&byte, bytes.data[i]);
        literal.first = ps_network_add_bytes(p->network, &byte, literal.first);
    }
    ps_buffer_free(&bytes);
    return literal;
}

static fragment add_class(parser *p, size_t n_ranges, bool negated)
{
    fragment class = single(p, PS_NODE_EMPTY, 0);
    class.first = ps_network_add_class(p->network, p->ranges, n_ranges, negated, class.last);
    check_network(p);
    if (class.first == PS_NO_ID)
        fail(p, "a class has no characters");
    return class;
}

static fragment read_class(parser *p)
{
    const bool negated = take(p, "^");
    size_t n_ranges = 0;
    for (const uint32_t line = p->line; is_open(p, "]", line);) {
        ps_code_range range;
        range.low = range.high = read_character(p);
        if (peek(p, 1) != ']' && peek(p, 1) != END && take(p, "-"))
            range.high = read_character(p);
        if (range.high < range.low)
            fail(p, "the range from U+%04X to U+%04X runs backwards", range.low, range.high);
        if (ps_array_reserve(&p->ranges, &p->ranges_capacity, n_ranges + 1, sizeof range))
            p->ranges[n_ranges++] = range;
        else
            p->network->lacks_memory = true;
    }
    return add_class(p, n_ranges, negated);
}

static fragment read_token(parser *p, ps_node_kind kind)
{
    const ps_lexicon *lexicon = p->lexicon;
    const size_t start = p->at;
    int32_t id = -1;
    if (take(p, "<[")) {
        id = read_number(p);
        expect(p, "]>");
    } else {
        expect(p, "<");
        while (peek(p, 0) > 0 && peek(p, 0) != '>' && peek(p, 0) != '\n')
            p->at++;
        expect(p, ">");
        char *spelling = strndup(p->text.data + start, p->at - start);
        p->network->lacks_memory |= !spelling;
        id = spelling ? ps_tokenizer_find(lexicon->tokenizer, spelling) : -1;
        free(spelling);
    }
    check_network(p);
    if (id < 0 || id >= lexicon->vocab_size ||
        !(ps_tokens_have(lexicon->ordinary, id) || ps_tokens_have(lexicon->ends, id)))
        fail(p, "the model has no token %.*s", PS_SLICE_SHOWN(ps_slice_cut(p->text, start, p->at)));
    return single(p, kind, id);
}

static fragment repeat(parser *p, fragment body, uint32_t min, uint32_t max)
{
    if (min > 1 || (max != 1 && max != PS_UNBOUNDED)) {
        const fragment counted = single(p, PS_NODE_REPEAT, add_rule(p, p->name, body.first));
        p->network->nodes[counted.first].min = min;
        p->network->nodes[counted.first].max = max;
        return counted;
    }
    if (max == PS_UNBOUNDED) {
        const fragment loop = join(p, body, single(p, PS_NODE_FORK, body.first));
        return (fragment){min ? loop.first : loop.last, loop.last};
    }
    if (!min) {
        body = join(p, body, single(p, PS_NODE_EMPTY, 0));
        body.first = ps_network_add(p->network, PS_NODE_FORK, body.first, body.last);
    }
    return body;
}

static fragment read_counts(parser *p, fragment body)
{
    skip_space(p);
    const uint32_t min = peek(p, 0) == ',' ? 0 : read_number(p);
    uint32_t max = min;
    skip_space(p);
    if (take(p, ",")) {
        skip_space(p);
        max = peek(p, 0) == '}' ? PS_UNBOUNDED : read_number(p);
        skip_space(p);
    }
    expect(p, "}");
    if (max < min)
        fail(p, "the counts {%u,%u} run backwards", min, max);
    return repeat(p, body, min, max);
}

static fragment read_repetitions(parser *p, fragment body)
{
    for (;;) {
        check_network(p);
        skip_space(p);
        if (take(p, "*"))
            body = repeat(p, body, 0, PS_UNBOUNDED);
        else if (take(p, "+"))
            body = repeat(p, body, 1, PS_UNBOUNDED);
        else if (take(p, "?"))
            body = repeat(p, body, 0, 1);
        else if (take(p, "{"))
            body = read_counts(p, body);
        else
            return body;
    }
}

static fragment read_alternatives(parser *p, int depth);

static fragment read_element(parser *p, int depth)
{
    if (take(p, "\""))
        return read_literal(p);
    if (take(p, "["))
        return read_class(p);
    if (take(p, "."))
        return add_class(p, 0, true);
    if (take(p, "!"))
        return read_token(p, PS_NODE_NOT_TOKEN);
    if (peek(p, 0) == '<')
        return read_token(p, PS_NODE_TOKEN);
    if (take(p, "(")) {
        if (depth == PS_GRAMMAR_MAX_DEPTH)
            fail(p, "parentheses are nested more than %d deep", PS_GRAMMAR_MAX_DEPTH);
        const fragment group = read_alternatives(p, depth + 1);
        expect(p, ")");
        return group;
    }
    const ps_slice name = read_name(p);
    if (!name.size)
        fail_expecting(p, "a literal, class, token, group or rule");
    return single(p, PS_NODE_CALL, rule_named(p, name));
}

static bool sequence_ends(const parser *p)
{
    if (peek(p, 0) == END || peek(p, 0) == '|' || peek(p, 0) == ')')
        return true;
    parser ahead = *p;
    if (!read_name(&ahead).size)
        return false;
    skip_space(&ahead);
    return take(&ahead, "::=");
}

static fragment read_sequence(parser *p, int depth)
{
    skip_space(p);
    if (sequence_ends(p))
        return single(p, PS_NODE_EMPTY, 0);
    fragment sequence = read_repetitions(p, read_element(p, depth));
    while (!sequence_ends(p))
        sequence = join(p, sequence, read_repetitions(p, read_element(p, depth)));
    return sequence;
}

static fragment read_alternatives(parser *p, int depth)
{
    fragment all = read_sequence(p, depth);
    if (peek(p, 0) == '|')
        all = join(p, all, single(p, PS_NODE_EMPTY, 0));
    while (take(p, "|")) {
        const fragment one = join(p, read_sequence(p, depth), (fragment){all.last, all.last});
        all.first = ps_network_add(p->network, PS_NODE_FORK, all.first, one.first);
    }
    return all;
}

static void read_rule(parser *p)
{
    const ps_slice name = read_name(p);
    if (!name.size)
        fail_expecting(p, "a rule's name");
    const uint32_t rule = rule_named(p, name);
    if (rule == PS_NO_ID)
        return;
    p->name = p->network->rules[rule].name;
    p->network->rules[rule].line = p->line;
    skip_space(p);
    expect(p, "::=");
    const fragment body = read_alternatives(p, 0);
    p->network->rules[rule].start = body.first;
}

static void check_encoding(parser *p)
{
    const size_t n_valid = ps_utf8_valid_size(p->text);
    if (n_valid == p->text.size)
        return;
    for (size_t i = 0; i < n_valid; i++)
        p->line += p->text.data[i] == '\n';
    fail(p, "the text is not valid UTF-8");
}

ps_status ps_network_parse(ps_network *network, const ps_lexicon *lexicon, ps_slice gbnf,
                           const char *start, ps_error *error)
{
    parser p = {.network = network, .lexicon = lexicon, .text = gbnf, .line = 1, .error = error};
    single(&p, PS_NODE_RETURN, 0);
    single(&p, PS_NODE_ACCEPT, 0);
    network->start_rule = rule_named(&p, ps_slice_of(start));
    check_encoding(&p);
    take(&p, "\xEF\xBB\xBF");
    skip_space(&p);
    for (check_network(&p); peek(&p, 0) != END; check_network(&p))
        read_rule(&p);
    free(p.ranges);
    PS_TRY(p.status);
    if (network->rules[network->start_rule].start == PS_NO_ID)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the start rule '%.80s' is not defined", start);
    return ps_network_finish(network, error);
}
