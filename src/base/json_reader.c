#include "base/json_reader.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/encoding.h"
#include "base/json_edit.h"
#include "base/numbers.h"

typedef struct {
    const char *start, *at, *end;
    ps_buffer scratch; /* the keys of the members that are open, then the latest string or number */
    ps_error *error;
} reader;

static ps_status fail(const reader *self, const char *fault)
{
    size_t line = 1, column = 1; /* in characters; a request's body is usually one line */
    for (const char *c = self->start; c < self->at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xC0) != 0x80);
    }
    return PS_FAIL(self->error, PS_ERROR_FORMAT, "invalid JSON at line %zu, column %zu: %s", line,
                   column, self->at < self->end ? fault : "unexpected end of data");
}

static ps_status made(const reader *self, json_object *created, json_object **value)
{
    *value = created;
    return created ? PS_OK : PS_FAIL_MEMORY(self->error);
}

static bool is_at_one_of(const reader *self, const char *letters)
{
    return self->at < self->end && *self->at && strchr(letters, *self->at);
}

static void skip_space(reader *self)
{
    while (is_at_one_of(self, " \n\r\t"))
        self->at++;
}

static bool accept(reader *self, const char *word)
{
    const size_t size = strlen(word);
    const bool is_next = (size_t)(self->end - self->at) >= size && !memcmp(self->at, word, size);
    self->at += is_next ? size : 0;
    return is_next;
}

/* ---- Strings ---- */

/* Takes a \uXXXX whose code unit is from `least` to `most`, and returns that. Else -1. */
static int32_t accept_unit(reader *self, int32_t least, int32_t most)
{
    char digits[5] = "";
    if (self->end - self->at >= 6 && !memcmp(self->at, "\\u", 2))
        memcpy(digits, self->at + 2, 4);
    const int32_t unit = (int32_t)strtol(digits, NULL, 16);
    if (strspn(digits, "0123456789abcdefABCDEF") < 4 || unit < least || unit > most)
        return -1;
    self->at += 6;
    return unit;
}

static ps_status read_escape(reader *self)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    int32_t code = accept_unit(self, 0, 0xFFFF);
    if (code < 0) {
        self->at++;
        if (!is_at_one_of(self, letters))
            return fail(self, "a string has an invalid escape");
        code = (unsigned char)meanings[strchr(letters, *self->at++) - letters];
    } else if (code >= 0xD800 && code <= 0xDFFF) {
        const int32_t low = code < 0xDC00 ? accept_unit(self, 0xDC00, 0xDFFF) : -1;
        code = low < 0 ? 0xFFFD : 0x10000 + (code - 0xD800) * 0x400 + (low - 0xDC00);
    }
    utf8proc_uint8_t bytes[4];
    ps_buffer_append(&self->scratch, bytes, (size_t)utf8proc_encode_char(code, bytes));
    return PS_OK;
}

/* From after the opening quote. Appends the text to the scratch. */
static ps_status read_string(reader *self)
{
    for (;;) {
        const char *plain = self->at;
        while (self->at < self->end && *self->at && *self->at != '"' && *self->at != '\\')
            self->at++;
        ps_buffer_append(&self->scratch, plain, (size_t)(self->at - plain));
        if (accept(self, "\""))
            return self->scratch.failed ? PS_FAIL_MEMORY(self->error) : PS_OK;
        if (!is_at_one_of(self, "\\"))
            return fail(self, "a string has a zero byte");
        PS_TRY(read_escape(self));
    }
}

/* ---- Numbers ---- */

static json_object *new_integer(const char *text)
{
    if (*text == '-')
        return json_object_new_int64(strtoll(text, NULL, 10));
    const uint64_t number = strtoull(text, NULL, 10);
    return number > INT64_MAX ? json_object_new_uint64(number)
                              : json_object_new_int64((int64_t)number);
}

/* One with a fraction or an exponent keeps its spelling. */
static ps_status read_number(reader *self, json_object **value)
{
    const char *first = self->at;
    while (is_at_one_of(self, "0123456789+-.eE"))
        self->at++;
    const size_t mark = self->scratch.size;
    ps_buffer_append(&self->scratch, first, (size_t)(self->at - first));
    if (self->scratch.failed)
        return PS_FAIL_MEMORY(self->error);
    const char *text = self->scratch.data + mark, *digits = text + (*text == '-');
    const size_t n_digits = strspn(digits, "0123456789");
    if (n_digits > 0 && !digits[n_digits] && (*digits != '0' || n_digits == 1))
        return made(self, new_integer(text), value);
    double number;
    if (n_digits > 0 && digits[n_digits] && ps_number_parse(text, &number))
        return made(self, json_object_new_double_s(number, text), value);
    self->at = first;
    return fail(self, "invalid number");
}

/* ---- Values. After a failure, *value is what there is to release. ---- */

static ps_status read_value(reader *self, int depth, json_object **value);

static ps_status read_key(reader *self)
{
    skip_space(self);
    if (!accept(self, "\""))
        return fail(self, "expected a key in double quotes");
    PS_TRY(read_string(self));
    ps_buffer_append(&self->scratch, "", 1);
    skip_space(self);
    return accept(self, ":") ? PS_OK : fail(self, "expected ':'");
}

static ps_status read_item(reader *self, int depth, json_object *container, bool has_key)
{
    const size_t mark = self->scratch.size;
    if (has_key)
        PS_TRY(read_key(self));
    json_object *item = NULL;
    const ps_status status = read_value(self, depth, &item);
    if (status != PS_OK) {
        json_object_put(item);
        return status;
    }
    const bool is_added =
        ps_json_add_or_null(container, has_key ? self->scratch.data + mark : NULL, item);
    ps_buffer_truncate(&self->scratch, mark);
    return is_added && !self->scratch.failed ? PS_OK : PS_FAIL_MEMORY(self->error);
}

/* From after the opening bracket. */
static ps_status read_container(reader *self, int depth, bool is_object, json_object **value)
{
    const char *closing = is_object ? "}" : "]";
    PS_TRY(made(self, is_object ? json_object_new_object() : json_object_new_array_ext(1), value));
    skip_space(self);
    if (accept(self, closing))
        return PS_OK;
    do
        PS_TRY(read_item(self, depth + 1, *value, is_object));
    while (accept(self, ","));
    return accept(self, closing)
               ? PS_OK
               : fail(self, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
}

static ps_status read_bare_value(reader *self, int depth, json_object **value)
{
    const char *first = self->at;
    if (accept(self, "\"")) {
        const size_t mark = self->scratch.size;
        PS_TRY(read_string(self));
        const int size = (int)(self->scratch.size - mark);
        return made(self, json_object_new_string_len(self->scratch.data + mark, size), value);
    }
    if (accept(self, "{") || accept(self, "["))
        return read_container(self, depth, *first == '{', value);
    if (accept(self, "Infinity") || accept(self, "-Infinity"))
        return made(self, json_object_new_double(*first == '-' ? -INFINITY : INFINITY), value);
    if (is_at_one_of(self, "-0123456789"))
        return read_number(self, value);
    if (accept(self, "true") || accept(self, "false"))
        return made(self, json_object_new_boolean(*first == 't'), value);
    if (accept(self, "NaN"))
        return made(self, json_object_new_double(NAN), value);
    return accept(self, "null") ? PS_OK : fail(self, "unexpected character");
}

static ps_status read_value(reader *self, int depth, json_object **value)
{
    skip_space(self);
    if (depth >= PS_JSON_MAX_DEPTH)
        return fail(self, "nesting too deep");
    const size_t mark = self->scratch.size;
    PS_TRY(read_bare_value(self, depth, value));
    ps_buffer_truncate(&self->scratch, mark);
    skip_space(self);
    return PS_OK;
}

/* ---- Texts ---- */

static ps_status read_text(reader *self, bool is_whole, json_object **value)
{
    *value = NULL;
    if (self->end - self->start >= INT_MAX)
        return PS_FAIL(self->error, PS_ERROR_FORMAT, "JSON text of 2 GiB or more");
    ps_status status = read_value(self, 0, value);
    if (status == PS_OK && is_whole && self->at < self->end)
        status = fail(self, "unexpected character");
    ps_buffer_free(&self->scratch);
    if (status != PS_OK) {
        json_object_put(*value);
        *value = NULL;
    }
    return status;
}

ps_status ps_json_read_value(const char *text, size_t size, size_t *at, json_object **value,
                             ps_error *error)
{
    reader self = {text, text + *at, text + size, .error = error};
    const ps_status status = read_text(&self, false, value);
    *at = (size_t)(self.at - text);
    return status;
}

ps_status ps_json_parse(const char *text, size_t size, json_object **value, ps_error *error)
{
    text = size ? text : "";
    reader self = {text, text + ps_encoding_mark_size(text, size), text + size, .error = error};
    return read_text(&self, true, value);
}
