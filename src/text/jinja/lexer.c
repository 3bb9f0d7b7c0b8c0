/* Source text to tokens, with Jinja's trim_blocks and lstrip_blocks both on. */
#include <ctype.h>
#include <utf8proc.h>

#include "text/jinja/syntax.h"
#include "text/jinja/unicode.h"

typedef struct {
    jinja_context *c;
    jinja_value source; /* zero-terminated */
    size_t at;
    jinja_token **end; /* where the next token is linked in */
    jinja_dict names;
} lexer;

/* Jinja turns every line ending into \n and drops the last one. */
static jinja_value normalize(jinja_context *c, const char *source, size_t size)
{
    const size_t mark = c->text.size;
    for (size_t i = 0; i < size;) {
        int32_t code;
        const utf8proc_ssize_t n_bytes =
            utf8proc_iterate((const uint8_t *)source + i, (utf8proc_ssize_t)(size - i), &code);
        if (n_bytes < 0)
            ps_jinja_fail(c, "the template is not valid UTF-8");
        i += (size_t)n_bytes;
        if (code == '\r' && i < size && source[i] == '\n')
            i++;
        const bool ends_line = code == '\r' || code == '\n';
        if (!ends_line || i < size)
            ps_jinja_put_character(c, ends_line ? '\n' : code);
        c->line += ends_line;
    }
    return ps_jinja_take(c, mark);
}

static bool looking_at(const lexer *l, size_t at, const char *text)
{
    return !strncmp(l->source.text + at, text, strlen(text));
}

static void move_to(lexer *l, size_t at)
{
    for (; l->at < at; l->at++)
        l->c->line += l->source.text[l->at] == '\n';
}

static size_t after_space(const lexer *l, size_t at)
{
    const jinja_value rest = j_substring(l->source, at, l->source.size);
    return l->source.size - ps_jinja_strip(l->c, rest, j_none(), SIDE_LEFT).size;
}

/* Adds a token that begins at the current position and ends before byte `end`. */
static jinja_token *emit(lexer *l, jinja_token_kind kind, jinja_value value, size_t end)
{
    jinja_token *token = ps_jinja_alloc(l->c, 1, sizeof *token);
    *token = (jinja_token){.kind = kind, .line = l->c->line, .value = value};
    *l->end = token;
    l->end = &token->next;
    move_to(l, end);
    return token;
}

/* ---- Inside a tag ---- */

static int32_t read_code(lexer *l, size_t *at, int base, int max_digits)
{
    uint32_t code = 0;
    for (int i = 0; i < max_digits; i++, ++*at) {
        const int byte = tolower((unsigned char)l->source.text[*at]);
        const int digit = isdigit(byte) ? byte - '0' : isxdigit(byte) ? byte - 'a' + 10 : base;
        if (digit >= base && base == 8)
            break;
        if (digit >= base)
            ps_jinja_fail(l->c, "an escape needs %d hexadecimal digits", max_digits);
        code = code * base + digit;
    }
    return (int32_t)code;
}

/* Appends the meaning of the escape whose backslash lies before byte `*at`. */
static void read_escape(lexer *l, size_t *at)
{
    static const char letters[] = {'\\', '\'', '"', 'a', 'b', 'f', 'n', 'r', 't', 'v'};
    const char letter = l->source.text[*at];
    const char *known = memchr(letters, letter, sizeof letters);
    if (letter >= '0' && letter <= '7') {
        ps_jinja_put_character(l->c, read_code(l, at, 8, 3));
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
        ++*at;
        ps_jinja_put_character(l->c, read_code(l, at, 16,
                                               letter == 'x'   ? 2
                                               : letter == 'u' ? 4
                                                               : 8));
    } else if (letter == 'N') {
        ps_jinja_refuse(l->c, "the escape \\N");
    } else if (known || letter == '\n') {
        ++*at;
        if (known)
            ps_jinja_put(l->c, &"\\'\"\a\b\f\n\r\t\v"[known - letters], 1);
    } else if (letter & 0x80) {
        /* Jinja spells the character as an escape first, whose backslash this one then cancels. */
        ps_jinja_print_code(l->c, ps_jinja_next_character(l->source, at));
    } else {
        ps_jinja_put_text(l->c, "\\");
    }
}

static void read_string(lexer *l)
{
    const char *text = l->source.text;
    const size_t mark = l->c->text.size;
    size_t at = l->at + 1;
    while (text[at] != text[l->at]) {
        if (at == l->source.size)
            ps_jinja_fail(l->c, "a string isn't closed");
        if (text[at++] == '\\')
            read_escape(l, &at);
        else
            ps_jinja_put(l->c, text + at - 1, 1);
    }
    emit(l, TOKEN_LITERAL, ps_jinja_take(l->c, mark), at + 1);
}

static size_t after_digits(const char *text, size_t at)
{
    while (isdigit((unsigned char)text[at]) ||
           (text[at] == '_' && isdigit((unsigned char)text[at + 1])))
        at++;
    return at;
}

static void read_number(lexer *l)
{
    const char *text = l->source.text;
    size_t end = after_digits(text, l->at);
    const size_t integer_end = end;
    if (text[l->at - 1] != '.') { /* a.0.1 is two subscripts */
        if (text[end] == '.' && isdigit((unsigned char)text[end + 1]))
            end = after_digits(text, end + 1);
        if (text[end] == 'e' || text[end] == 'E') {
            const size_t exponent = end + 1 + (text[end + 1] == '+' || text[end + 1] == '-');
            if (isdigit((unsigned char)text[exponent]))
                end = after_digits(text, exponent);
        }
    }
    const bool is_float = end > integer_end;
    if (text[l->at] == '0' && end == l->at + 1 && text[end] && strchr("xXoObB", text[end]))
        end += 1 + strspn(text + end + 1, "0123456789abcdefABCDEF_");
    const jinja_value spelling = j_substring(l->source, l->at, end);
    const jinja_value number =
        is_float ? ps_jinja_read_float(l->c, spelling) : ps_jinja_read_int(l->c, spelling, 0);
    if (number.type == J_MISSING)
        ps_jinja_fail(l->c, "'%.*s' is not a number", J_TEXT(spelling));
    emit(l, TOKEN_LITERAL, number, end);
}

static bool read_name(lexer *l)
{
    size_t end = l->at;
    for (size_t at = end; at < l->source.size; end = at) {
        const int32_t code = ps_jinja_next_character(l->source, &at);
        if (code != '_' && !ps_jinja_is_alphanumeric(code))
            break;
    }
    if (end == l->at)
        return false;
    const jinja_value name = j_substring(l->source, l->at, end);
    const jinja_value *first = ps_jinja_find(l->c, &l->names, name);
    if (!first)
        ps_jinja_set(l->c, &l->names, name, name);
    emit(l, TOKEN_NAME, first ? *first : name, end);
    return true;
}

static void read_symbol(lexer *l, int *n_open_brackets)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    const char symbol = l->source.text[l->at];
    size_t end = l->at;
    ps_jinja_next_character(l->source, &end);
    bool is_known = symbol && strchr("+-*/%~<>=.,:|()[]{}", symbol);
    for (size_t i = 0; i < PS_COUNT(pairs); i++) {
        if (looking_at(l, l->at, pairs[i])) {
            is_known = true;
            end++;
        }
    }
    const jinja_value spelling = j_substring(l->source, l->at, end);
    if (!is_known)
        ps_jinja_fail(l->c, "unexpected character '%.*s'", J_TEXT(spelling));
    *n_open_brackets += (strchr("([{", symbol) != NULL) - (strchr(")]}", symbol) != NULL);
    emit(l, TOKEN_SYMBOL, spelling, end);
}

/* If a tag closes at byte `at`, where the text resumes after the tag's trimming; otherwise 0. */
static size_t after_close(const lexer *l, size_t at, const char *close)
{
    const char *text = l->source.text;
    const bool is_block = *close != '}';
    if (text[at] == '-' && looking_at(l, at + 1, close))
        return after_space(l, at + 3);
    if (text[at] == '+' && is_block && looking_at(l, at + 1, close))
        return at + 3;
    if (looking_at(l, at, close))
        return at + 2 + (is_block && text[at + 2] == '\n');
    return 0;
}

static void read_tag(lexer *l, const char *close)
{
    const int first_line = l->c->line;
    for (int n_open_brackets = 0;;) {
        move_to(l, after_space(l, l->at));
        const size_t end = n_open_brackets > 0 ? 0 : after_close(l, l->at, close);
        const unsigned char first = l->source.text[l->at];
        if (end) {
            emit(l, TOKEN_CLOSE, j_text(close), end);
            return;
        }
        if (l->at == l->source.size) {
            l->c->line = first_line;
            ps_jinja_fail(l->c, "a tag or a bracket in it isn't closed");
        }
        if (first == '"' || first == '\'')
            read_string(l);
        else if (isdigit(first))
            read_number(l);
        else if (!read_name(l))
            read_symbol(l, &n_open_brackets);
    }
}

/* ---- Between tags ---- */

/* Emits the text up to the tag at byte `tag`, less the white space that the tag removes. */
static void read_text(lexer *l, size_t tag)
{
    const char *source = l->source.text;
    jinja_value text = j_substring(l->source, l->at, tag);
    if (tag < l->source.size && source[tag + 2] == '-') {
        text = ps_jinja_strip(l->c, text, j_none(), SIDE_RIGHT);
    } else if (tag < l->source.size && source[tag + 1] != '{' && source[tag + 2] != '+') {
        size_t line = tag;
        while (line > l->at && source[line - 1] != '\n')
            line--;
        if ((!line || source[line - 1] == '\n') && after_space(l, line) == tag)
            text = j_substring(l->source, l->at, line);
    }
    if (text.size)
        emit(l, TOKEN_TEXT, text, tag);
    move_to(l, tag);
}

/* The next "{" that one of `kinds` follows, or the end of the source. */
static size_t find_tag(const lexer *l, size_t at, const char *kinds)
{
    const char *text = l->source.text;
    while (at < l->source.size && !(text[at] == '{' && text[at + 1] && strchr(kinds, text[at + 1])))
        at++;
    return at;
}

static size_t after_open(const lexer *l, size_t tag)
{
    return tag + 2 + (l->source.text[tag + 2] == '-' || l->source.text[tag + 2] == '+');
}

/* If the statement at byte `tag` is just this word, where its closing mark begins; otherwise 0. */
static size_t bare_statement(const lexer *l, size_t tag, const char *word)
{
    const size_t start = after_space(l, after_open(l, tag));
    if (!looking_at(l, start, word))
        return 0;
    const size_t close = after_space(l, start + strlen(word));
    return after_close(l, close, "%}") ? close : 0;
}

static bool read_raw(lexer *l)
{
    const size_t close = bare_statement(l, l->at, "raw");
    if (!close)
        return false;
    /* trim_blocks doesn't apply to the opening tag. */
    move_to(l, l->source.text[close] == '%' ? close + 2 : after_close(l, close, "%}"));
    size_t tag = find_tag(l, l->at, "%");
    for (; tag < l->source.size; tag = find_tag(l, tag + 2, "%")) {
        const size_t end = bare_statement(l, tag, "endraw");
        if (end) {
            read_text(l, tag);
            move_to(l, after_close(l, end, "%}"));
            return true;
        }
    }
    ps_jinja_fail(l->c, "'raw' has no 'endraw'");
}

static void skip_comment(lexer *l)
{
    for (size_t at = after_open(l, l->at); at < l->source.size; at++) {
        const size_t end = after_close(l, at, "#}");
        if (end) {
            move_to(l, end);
            return;
        }
    }
    ps_jinja_fail(l->c, "a comment isn't closed");
}

const jinja_token *ps_jinja_tokenize(jinja_context *c, const char *source, size_t size)
{
    jinja_token *first = NULL;
    c->line = 1;
    lexer l = {.c = c, .source = normalize(c, source, size), .end = &first};
    c->line = 1;
    for (;;) {
        read_text(&l, find_tag(&l, l.at, "{%#"));
        if (l.at == l.source.size)
            break;
        const char kind = l.source.text[l.at + 1];
        if (kind == '#') {
            skip_comment(&l);
        } else if (kind == '{' || !read_raw(&l)) {
            emit(&l, kind == '{' ? TOKEN_PRINT : TOKEN_STATEMENT,
                 j_substring(l.source, l.at, l.at + 2), after_open(&l, l.at));
            read_tag(&l, kind == '{' ? "}}" : "%}");
        }
    }
    jinja_token *last = emit(&l, TOKEN_END_OF_FILE, j_text("the end of the template"), l.at);
    last->next = last;
    return first;
}
