#include "server/http/body.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/encoding.h"
#include "text/tokenizer/unicode.h"

enum {
    /* What json-c 0.16 allocates on a 64-bit machine, rounded up. */
    OBJECT_BYTES = 832,
    ARRAY_BYTES = 160,
    ITEM_BYTES = 112, /* of a value, or of a key */
    /* Text is there as it came, in its string, in the rendered prompt and as tokens. */
    TEXT_COPIES = 4,
    ESCAPE_SIZE = 6, /* of \uXXXX */
};

ps_status ps_body_reserve(ps_body_budget *budget, size_t bytes, size_t *held_bytes, ps_fault *fault)
{
    if (bytes > budget->limit_bytes) {
        fault->status = 413;
        return PS_FAIL(&fault->error, PS_ERROR_ARGUMENT,
                       "the body would take %zu MiB of memory, and the limit is %zu "
                       "(--body-memory-mib)",
                       PS_CEIL_DIV(bytes, 1 << 20), budget->limit_bytes >> 20);
    }
    const size_t more = bytes - *held_bytes;
    if (atomic_fetch_add(&budget->used_bytes, more) + more > budget->limit_bytes) {
        ps_body_release(budget, more);
        return PS_FAIL(&fault->error, PS_ERROR_MEMORY,
                       "other requests fill the %zu MiB for bodies (--body-memory-mib)",
                       budget->limit_bytes >> 20);
    }
    *held_bytes = bytes;
    return PS_OK;
}

void ps_body_release(ps_body_budget *budget, size_t held_bytes)
{
    atomic_fetch_sub(&budget->used_bytes, held_bytes);
}

/* One pass over the text, which it rewrites in place and never lengthens. */
typedef struct {
    const char *from, *end;
    char *to;
    size_t structure_bytes; /* what the values will take, besides their text */
    bool has_zero;          /* the last string holds U+0000 */
} scan;

/* The code unit of the \uXXXX at `text`, or -1. */
static int32_t read_unit(const char *text, const char *end)
{
    if (end - text < ESCAPE_SIZE || text[0] != '\\' || text[1] != 'u')
        return -1;
    char digits[5] = {0};
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : -1;
}

/* Surrogates become UTF-8, since json-c misreads some pairs. One that is alone, as when a client
 * has cut a string inside an emoji, becomes U+FFFD. */
static void copy_escape(scan *pass)
{
    const int32_t unit = read_unit(pass->from, pass->end);
    pass->has_zero |= unit == 0;
    if (unit < 0xD800 || unit > 0xDFFF) {
        for (int i = 0; i < 2 && pass->from < pass->end; i++)
            *pass->to++ = *pass->from++;
        return;
    }
    pass->from += ESCAPE_SIZE;
    const int32_t low = read_unit(pass->from, pass->end);
    const bool is_pair = unit < 0xDC00 && low >= 0xDC00 && low <= 0xDFFF;
    pass->from += is_pair ? ESCAPE_SIZE : 0;
    const int32_t code = is_pair ? 0x10000 + (unit - 0xD800) * 0x400 + (low - 0xDC00) : 0xFFFD;
    pass->to += utf8proc_encode_char(code, (utf8proc_uint8_t *)pass->to);
}

/* From after the opening quote, through the closing one. */
static void copy_string(scan *pass)
{
    pass->has_zero = false;
    while (pass->from < pass->end) {
        const char byte = *pass->from;
        if (byte == '\\') {
            copy_escape(pass);
            continue;
        }
        *pass->to++ = *pass->from++;
        if (byte == '"')
            return;
    }
}

static ps_status copy_text(scan *pass, ps_error *error)
{
    while (pass->from < pass->end) {
        const char byte = *pass->to++ = *pass->from++;
        if (byte == '"')
            copy_string(pass);
        else if (byte == '\'') /* json-c would take it for a quote, and this pass would be lost */
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "invalid JSON: a string needs double quotes");
        else if (byte == ':' && pass->has_zero) /* json-c would cut the key there */
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "a key in the body holds U+0000");
        else if (byte == ',' || byte == ':')
            pass->structure_bytes += ITEM_BYTES;
        else if (byte == '{' || byte == '[')
            pass->structure_bytes += ITEM_BYTES + (byte == '{' ? OBJECT_BYTES : ARRAY_BYTES);
    }
    return PS_OK;
}

ps_status ps_body_parse(char *text, size_t size, ps_body_budget *budget, size_t *held_bytes,
                        json_object **object, ps_fault *fault)
{
    ps_error *error = &fault->error;
    if (!size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body is empty; it must be a JSON object");
    const size_t n_valid = ps_utf8_valid_size((ps_slice){text, size});
    if (n_valid < size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body is not UTF-8 at byte %zu", n_valid);
    scan pass = {.from = text + ps_encoding_mark_size(text, size), .end = text + size, .to = text};
    PS_TRY(copy_text(&pass, error));
    PS_TRY(ps_body_reserve(budget, TEXT_COPIES * size + pass.structure_bytes, held_bytes, fault));
    if (ps_json_parse(text, (size_t)(pass.to - text), object, error) != PS_OK) {
        if (error->code == PS_ERROR_FORMAT)
            error->code = PS_ERROR_ARGUMENT;
        return error->code;
    }
    if (!json_object_is_type(*object, json_type_object))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body must be a JSON object");
    return PS_OK;
}
