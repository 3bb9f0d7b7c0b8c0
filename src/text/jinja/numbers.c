/* Reading numbers as Python writes them, for literals and for the int and float filters. */
#include <ctype.h>
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

enum { MAX_BASE = 36 };

/* MAX_BASE when there is no digit at byte `at`. */
static int digit_at(jinja_value string, size_t at)
{
    const int byte = at < string.size ? tolower((unsigned char)string.text[at]) : 0;
    return isdigit(byte) ? byte - '0' : islower(byte) ? byte - 'a' + 10 : MAX_BASE;
}

/* Reads digits, and single underscores between them, from byte `*at`. */
static jinja_int read_digits(jinja_context *c, jinja_value string, size_t *at, int base)
{
    jinja_int number = 0;
    while (digit_at(string, *at) < base) {
        spend(c, 1);
        if (__builtin_mul_overflow(number, base, &number) ||
            __builtin_add_overflow(number, digit_at(string, *at), &number))
            ps_jinja_refuse(c, "an integer of more than 128 bits");
        ++*at;
        if (digit_at(string, *at + 1) < base && string.text[*at] == '_')
            ++*at;
    }
    return number;
}

jinja_value ps_jinja_read_int(jinja_context *c, jinja_value string, int64_t base)
{
    string = ps_jinja_strip(c, string, j_none(), SIDE_BOTH);
    const bool is_negative = string.size && string.text[0] == '-';
    size_t at = is_negative || (string.size && string.text[0] == '+');
    if (at + 2 < string.size && string.text[at] == '0') {
        const int letter = tolower((unsigned char)string.text[at + 1]);
        const int named = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 0;
        if (named && (!base || base == named)) {
            base = named;
            at += string.text[at + 2] == '_' ? 3 : 2;
        }
    }
    base = base ? base : 10;
    if (base < 2 || base > MAX_BASE || digit_at(string, at) >= base)
        return (jinja_value){0};
    const jinja_int number = read_digits(c, string, &at, base);
    return at == string.size ? j_int(is_negative ? -number : number) : (jinja_value){0};
}

jinja_value ps_jinja_read_float(jinja_context *c, jinja_value string)
{
    string = ps_jinja_strip(c, string, j_none(), SIDE_BOTH);
    const size_t mark = c->text.size;
    for (size_t i = 0; i < string.size; i++)
        if (string.text[i] != '_' || !i || digit_at(string, i - 1) > 9 ||
            digit_at(string, i + 1) > 9)
            ps_jinja_put(c, string.text + i, 1);
    const jinja_value plain = ps_jinja_take(c, mark);
    char *end;
    const double real = strtod(plain.text, &end);
    /* strtod also reads hexadecimal and "nan(...)". */
    const bool is_valid =
        plain.size && end == plain.text + plain.size && !strpbrk(plain.text, "xX(");
    return is_valid ? j_float(real) : (jinja_value){0};
}
