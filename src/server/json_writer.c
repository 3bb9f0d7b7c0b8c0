#include "server/json_writer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "text/tokenizer/unicode.h"

static void separate(ps_buffer *out)
{
    if (out->size > 0 && !strchr("{[: ", out->data[out->size - 1]))
        ps_buffer_append_text(out, ",");
}

/* Names given as `key` are the program's own, and need no escapes. */
static void start_value(ps_buffer *out, const char *key)
{
    separate(out);
    if (!key)
        return;
    ps_buffer_append_text(out, "\"");
    ps_buffer_append_text(out, key);
    ps_buffer_append_text(out, "\":");
}

void ps_write_raw(ps_buffer *out, const char *key, const char *json)
{
    start_value(out, key);
    ps_buffer_append_text(out, json);
}

void ps_write_object(ps_buffer *out, const char *key)
{
    ps_write_raw(out, key, "{");
}

void ps_write_object_end(ps_buffer *out)
{
    ps_buffer_append_text(out, "}");
}

void ps_write_array(ps_buffer *out, const char *key)
{
    ps_write_raw(out, key, "[");
}

void ps_write_array_end(ps_buffer *out)
{
    ps_buffer_append_text(out, "]");
}

static void append_escaped(ps_buffer *out, ps_slice valid)
{
    size_t written = 0;
    for (size_t i = 0; i < valid.size; i++) {
        const unsigned char byte = valid.data[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        ps_buffer_append(out, valid.data + written, i - written);
        written = i + 1;
        if (byte == '\n')
            ps_buffer_append_text(out, "\\n");
        else
            ps_buffer_printf(out, byte < ' ' ? "\\u%04x" : "\\%c", byte);
    }
    ps_buffer_append(out, valid.data + written, valid.size - written);
}

void ps_write_text(ps_buffer *out, const char *key, const char *text, size_t size)
{
    ps_write_raw(out, key, "\"");
    for (ps_slice rest = {text, size}; rest.size > 0;) {
        const size_t n_valid = ps_utf8_valid_size(rest);
        append_escaped(out, ps_slice_cut(rest, 0, n_valid));
        if (n_valid == rest.size)
            break;
        ps_buffer_append_text(out, PS_REPLACEMENT_CHARACTER);
        rest = ps_slice_cut(rest, n_valid + 1, rest.size);
    }
    ps_buffer_append_text(out, "\"");
}

void ps_write_string(ps_buffer *out, const char *key, const char *string)
{
    if (string)
        ps_write_text(out, key, string, strlen(string));
    else
        ps_write_raw(out, key, "null");
}

void ps_write_integer(ps_buffer *out, const char *key, int64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    ps_write_raw(out, key, digits);
}

void ps_write_real(ps_buffer *out, const char *key, double value)
{
    char digits[24] = "null";
    if (isfinite(value))
        snprintf(digits, sizeof digits, "%.9g", value);
    ps_write_raw(out, key, digits);
}

void ps_write_boolean(ps_buffer *out, const char *key, bool value)
{
    ps_write_raw(out, key, value ? "true" : "false");
}

void ps_write_key(ps_buffer *out, const char *text, size_t size)
{
    ps_write_text(out, NULL, text, size);
    ps_buffer_append_text(out, ":");
}

void ps_write_frame(ps_buffer *out, const char *type)
{
    if (type)
        ps_buffer_printf(out, "event: %s\n", type);
    ps_buffer_append_text(out, "data: {");
    if (type)
        ps_write_string(out, "type", type);
}

void ps_write_frame_end(ps_buffer *out)
{
    ps_buffer_append_text(out, "}\n\n");
}
