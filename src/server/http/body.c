#include "server/http/body.h"

#include <string.h>

#include "text/tokenizer/unicode.h"

enum {
    /* What json-c 0.16 allocates on a 64-bit machine, rounded up. */
    OBJECT_BYTES = 832,
    ARRAY_BYTES = 160,
    ITEM_BYTES = 112, /* of a value, or of a key */
    /* Text is there as it came, in its string, in the rendered prompt and as tokens. */
    TEXT_COPIES = 4,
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

/* From after a string's opening quote to its closing one, or to `end`. */
static const char *skip_string(const char *at, const char *end, bool *has_zero)
{
    *has_zero = false;
    for (; at < end && *at != '"'; at++) {
        if (*at != '\\' || at + 1 == end)
            continue;
        at++;
        *has_zero |= end - at >= 5 && !memcmp(at, "u0000", 5);
    }
    return at;
}

/* Adds what the values will take besides their text. Whether it is JSON is left to the parser. */
static ps_status add_structure_bytes(const char *text, size_t size, size_t *bytes, ps_error *error)
{
    bool has_zero = false; /* the last string holds U+0000 */
    for (const char *at = text, *end = text + size; at < end; at += at < end) {
        if (*at == '"')
            at = skip_string(at + 1, end, &has_zero);
        else if (*at == ':' && has_zero) /* json-c would cut the key there */
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "a key in the body holds U+0000");
        else if (*at == ',' || *at == ':')
            *bytes += ITEM_BYTES;
        else if (*at == '{' || *at == '[')
            *bytes += ITEM_BYTES + (*at == '{' ? OBJECT_BYTES : ARRAY_BYTES);
    }
    return PS_OK;
}

ps_status ps_body_parse(const char *text, size_t size, ps_body_budget *budget, size_t *held_bytes,
                        json_object **object, ps_fault *fault)
{
    ps_error *error = &fault->error;
    if (!size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body is empty; it must be a JSON object");
    const size_t n_valid = ps_utf8_valid_size((ps_slice){text, size});
    if (n_valid < size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body is not UTF-8 at byte %zu", n_valid);
    size_t bytes = TEXT_COPIES * size;
    PS_TRY(add_structure_bytes(text, size, &bytes, error));
    PS_TRY(ps_body_reserve(budget, bytes, held_bytes, fault));
    if (ps_json_parse(text, size, object, error) != PS_OK) {
        if (error->code == PS_ERROR_FORMAT)
            error->code = PS_ERROR_ARGUMENT;
        return error->code;
    }
    if (!json_object_is_type(*object, json_type_object))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the body must be a JSON object");
    return PS_OK;
}
