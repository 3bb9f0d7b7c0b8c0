#include "format/gguf/header.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json_edit.h"
#include "format/remote.h"

/* The types of values, as the file numbers them. */
enum { U8, I8, U16, I16, U32, I32, F32, FLAG, STRING, LIST, U64, I64, F64, N_TYPES };
/* Of a string, its length alone. */
static const uint8_t TYPE_BYTES[N_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

enum {
    FIRST_READ_BYTES = 256 << 10,
    MAX_KEYS = 1 << 16,
    MAX_KEY_BYTES = 1024,
    /* What becomes JSON: lists with an item for each layer, and only so many items in all. */
    SHORT_LIST_ITEMS = 1024,
    MAX_JSON_ITEMS = 1 << 16,
};

/* ---- Bytes ---- */

/* Reads on until `bytes` has at least `size`, or the whole file. */
static ps_status read_up_to(ps_gguf *gguf, size_t size, ps_error *error)
{
    size = PS_MAX(size, PS_MAX(FIRST_READ_BYTES, gguf->n_read + gguf->n_read / 2));
    const char *fetched = NULL;
    if (gguf->remote)
        PS_TRY(gguf->remote->read_start(gguf->remote, gguf->name, size, &fetched, &gguf->file_size,
                                        error));
    size = PS_MIN(size, gguf->file_size);
    if (size <= gguf->n_read)
        return size == 0 ? PS_OK : PS_FAIL(error, PS_ERROR_FORMAT, "the file has shrunk");
    uint8_t *bytes = realloc(gguf->bytes, size);
    if (!bytes)
        return PS_FAIL_MEMORY(error);
    gguf->bytes = bytes;
    if (fetched)
        memcpy(bytes + gguf->n_read, fetched + gguf->n_read, size - gguf->n_read);
    else
        PS_TRY(ps_file_read_at(gguf->file, gguf->n_read, size - gguf->n_read, bytes + gguf->n_read,
                               error));
    gguf->n_read = size;
    return PS_OK;
}

/* Whether so many items can follow, without reading them. */
static ps_status check_room(const ps_gguf *gguf, uint64_t count, size_t item_size, ps_error *error)
{
    if (count > (gguf->file_size - gguf->n_parsed) / item_size)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "the file is truncated or damaged: %" PRIu64
                       " %s at byte %zu would pass its end, at %" PRIu64,
                       count, item_size == 1 ? "bytes" : "items", gguf->n_parsed, gguf->file_size);
    if (count > (PS_GGUF_MAX_HEADER_BYTES - gguf->n_parsed) / item_size)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%" PRIu64 " %s at byte %zu would take the header past its limit of %d MiB",
                       count, item_size == 1 ? "bytes" : "items", gguf->n_parsed,
                       PS_GGUF_MAX_HEADER_BYTES >> 20);
    return PS_OK;
}

/* Passes over bytes, which are then in memory. */
static inline ps_status skip(ps_gguf *gguf, uint64_t size, ps_error *error)
{
    while (size > PS_MIN(gguf->n_read, PS_GGUF_MAX_HEADER_BYTES) - gguf->n_parsed) {
        PS_TRY(check_room(gguf, size, 1, error));
        PS_TRY(read_up_to(gguf, gguf->n_parsed + size, error));
    }
    gguf->n_parsed += size;
    return PS_OK;
}

ps_status ps_gguf_take(ps_gguf *gguf, void *bytes, size_t size, ps_error *error)
{
    PS_TRY(skip(gguf, size, error));
    memcpy(bytes, gguf->bytes + gguf->n_parsed - size, size);
    return PS_OK;
}

ps_status ps_gguf_take_name(ps_gguf *gguf, char *name, size_t capacity, ps_error *error)
{
    uint64_t size;
    PS_TRY(ps_gguf_take(gguf, &size, sizeof size, error));
    if (size == 0 || size >= capacity)
        return PS_FAIL(error, PS_ERROR_FORMAT, "its name has %" PRIu64 " bytes, not 1 to %zu", size,
                       capacity - 1);
    PS_TRY(ps_gguf_take(gguf, name, size, error));
    name[size] = 0;
    for (size_t i = 0; i < size; i++)
        if (name[i] < ' ' || name[i] > '~')
            return PS_FAIL(error, PS_ERROR_FORMAT, "its name is not printable ASCII");
    return PS_OK;
}

/* ---- Values ---- */

ps_gguf_string ps_gguf_next_string(ps_gguf_list *list)
{
    uint64_t size;
    memcpy(&size, list->next, sizeof size);
    const ps_gguf_string string = {(const char *)list->next + sizeof size, size};
    list->next += sizeof size + size;
    return string;
}

/* A number's bytes, zero-extended. */
static uint64_t next_bits(ps_gguf_list *list)
{
    uint64_t bits = 0;
    memcpy(&bits, list->next, TYPE_BYTES[list->type]);
    list->next += TYPE_BYTES[list->type];
    return bits;
}

static int64_t next_integer(ps_gguf_list *list)
{
    const uint64_t bits = next_bits(list);
    switch (list->type) {
    case I8:
        return (int8_t)bits;
    case I16:
        return (int16_t)bits;
    case I32:
        return (int32_t)bits;
    case U64:
        return (int64_t)PS_MIN(bits, (uint64_t)INT64_MAX);
    default:
        return (int64_t)bits;
    }
}

double ps_gguf_next_number(ps_gguf_list *list)
{
    if (list->type != F32 && list->type != F64)
        return (double)next_integer(list);
    const union {
        uint64_t bits;
        float single;
        double whole;
    } number = {next_bits(list)};
    return list->type == F32 ? number.single : number.whole;
}

/* The decimal that a float32 was written as: 0.6 and not 0.60000002. */
static double as_written(double single)
{
    char text[32];
    snprintf(text, sizeof text, "%.7g", single);
    const double decimal = strtod(text, NULL);
    return (float)decimal == (float)single ? decimal : single;
}

static json_object *next_as_json(ps_gguf_list *list)
{
    if (list->type == STRING) {
        const ps_gguf_string string = ps_gguf_next_string(list);
        return json_object_new_string_len(string.bytes, (int)string.size);
    }
    if (list->type == FLAG)
        return json_object_new_boolean(next_bits(list) != 0);
    if (list->type != F32 && list->type != F64)
        return json_object_new_int64(next_integer(list));
    const double number = ps_gguf_next_number(list);
    return list->type == F32 && isfinite(number) ? ps_json_new_real(as_written(number))
                                                 : json_object_new_double(number);
}

/* NULL without memory. */
static json_object *list_as_json(ps_gguf_list list, size_t *items_left)
{
    const bool is_long = list.count > PS_MIN(SHORT_LIST_ITEMS, *items_left);
    json_object *result = is_long ? json_object_new_object() : json_object_new_array();
    bool is_whole =
        !is_long || ps_json_add(result, "items", json_object_new_int64((int64_t)list.count));
    *items_left -= is_long ? 0 : list.count;
    for (size_t i = 0; !is_long && is_whole && i < list.count; i++)
        is_whole = ps_json_add(result, NULL, next_as_json(&list));
    if (is_whole)
        return result;
    json_object_put(result);
    return NULL;
}

static ps_status skip_values(ps_gguf *gguf, uint32_t type, uint64_t count, ps_error *error)
{
    if (type == LIST)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "lists of lists are not supported");
    if (type >= N_TYPES)
        return PS_FAIL(error, PS_ERROR_FORMAT, "GGUF has no value type %" PRIu32, type);
    PS_TRY(check_room(gguf, count, TYPE_BYTES[type], error));
    if (type != STRING)
        return skip(gguf, count * TYPE_BYTES[type], error);
    for (uint64_t i = 0, size; i < count; i++) {
        PS_TRY(ps_gguf_take(gguf, &size, sizeof size, error));
        PS_TRY(skip(gguf, size, error));
    }
    return PS_OK;
}

static ps_status take_value(ps_gguf *gguf, const char *key, size_t *items_left, ps_error *error)
{
    if (json_object_object_get_ex(gguf->metadata, key, NULL))
        return PS_FAIL(error, PS_ERROR_FORMAT, "the file has it twice");
    uint32_t type;
    uint64_t count = 1;
    PS_TRY(ps_gguf_take(gguf, &type, sizeof type, error));
    const bool is_list = type == LIST;
    if (is_list) {
        if (!ps_json_add(gguf->list_offsets, key, json_object_new_int64((int64_t)gguf->n_parsed)))
            return PS_FAIL_MEMORY(error);
        PS_TRY(ps_gguf_take(gguf, &type, sizeof type, error));
        PS_TRY(ps_gguf_take(gguf, &count, sizeof count, error));
    }
    const size_t start = gguf->n_parsed;
    PS_TRY(skip_values(gguf, type, count, error));
    ps_gguf_list list = {count, type, gguf->bytes + start};
    json_object *value = is_list ? list_as_json(list, items_left) : next_as_json(&list);
    return ps_json_add(gguf->metadata, key, value) ? PS_OK : PS_FAIL_MEMORY(error);
}

static ps_status find_list(const ps_gguf *gguf, const char *key, bool of_strings,
                           ps_gguf_list *list, ps_error *error)
{
    *list = (ps_gguf_list){0};
    if (!ps_json_get(gguf->metadata, key))
        return PS_OK;
    json_object *offset = ps_json_get(gguf->list_offsets, key);
    if (offset) {
        const uint8_t *start = gguf->bytes + json_object_get_int64(offset);
        ps_gguf_list found = {.next = start + sizeof(uint32_t) + sizeof(uint64_t)};
        memcpy(&found.type, start, sizeof found.type);
        memcpy(&found.count, start + sizeof found.type, sizeof found.count);
        if ((found.type == STRING) == of_strings) {
            *list = found;
            return PS_OK;
        }
    }
    return PS_FAIL(error, PS_ERROR_FORMAT, "%s: %s must be a list of %s", gguf->path.text, key,
                   of_strings ? "strings" : "numbers");
}

ps_status ps_gguf_strings(const ps_gguf *gguf, const char *key, ps_gguf_list *list, ps_error *error)
{
    return find_list(gguf, key, true, list, error);
}

ps_status ps_gguf_numbers(const ps_gguf *gguf, const char *key, ps_gguf_list *list, ps_error *error)
{
    return find_list(gguf, key, false, list, error);
}

ps_config ps_gguf_config(const ps_gguf *gguf, ps_error *error)
{
    error->code = PS_OK;
    return (ps_config){.object = gguf->metadata, .path = gguf->path.text, .error = error};
}

/* ---- The file ---- */

static ps_status open_file(ps_gguf *gguf, ps_error *error)
{
    struct stat facts;
    gguf->file = open(gguf->path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe can't hang */
    if (gguf->file < 0 || fstat(gguf->file, &facts) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s", strerror(errno));
    if (!S_ISREG(facts.st_mode))
        return PS_FAIL(error, PS_ERROR_FILE, "not a regular file");
    gguf->file_size = (uint64_t)facts.st_size;
    return PS_OK;
}

static bool starts_with(const ps_gguf *gguf, const char *text)
{
    return gguf->n_read >= strlen(text) && memcmp(gguf->bytes, text, strlen(text)) == 0;
}

static ps_status check_kind_of_file(ps_gguf *gguf, ps_error *error)
{
    if (gguf->n_read == 0)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the file is empty");
    if (starts_with(gguf, "version "))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "a Git LFS pointer, not the weights; run git lfs pull");
    if (!starts_with(gguf, "GGUF"))
        return PS_FAIL(error, PS_ERROR_FORMAT, "not a GGUF file%s",
                       starts_with(gguf, "<") ? ", but a web page" : "");
    uint32_t start[2]; /* the magic and the version */
    PS_TRY(ps_gguf_take(gguf, start, sizeof start, error));
    const uint32_t version = start[1];
    if (version && !(version & 0xFFFF))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "big-endian GGUF files are not supported");
    if (version != 2 && version != 3)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "GGUF version %" PRIu32 " is not supported, only 2 and 3", version);
    return PS_OK;
}

static ps_status read_metadata(ps_gguf *gguf, ps_error *error)
{
    if (!gguf->remote)
        PS_TRY(open_file(gguf, error));
    PS_TRY(read_up_to(gguf, 0, error));
    PS_TRY(check_kind_of_file(gguf, error));
    uint64_t n_keys;
    PS_TRY(ps_gguf_take(gguf, &gguf->n_tensors, sizeof gguf->n_tensors, error));
    PS_TRY(ps_gguf_take(gguf, &n_keys, sizeof n_keys, error));
    if (n_keys > MAX_KEYS)
        return PS_FAIL(error, PS_ERROR_FORMAT, "counts %" PRIu64 " keys, and the limit is %d",
                       n_keys, MAX_KEYS);
    size_t items_left = MAX_JSON_ITEMS;
    for (uint64_t i = 0; i < n_keys; i++) {
        char key[MAX_KEY_BYTES];
        if (ps_gguf_take_name(gguf, key, sizeof key, error) != PS_OK)
            return ps_error_prefix(error, "key %" PRIu64 " of %" PRIu64, i + 1, n_keys);
        if (take_value(gguf, key, &items_left, error) != PS_OK)
            return ps_error_prefix(error, "key %.100s", key);
    }
    return PS_OK;
}

ps_status ps_gguf_open_part(const char *name, ps_remote_model *remote, ps_gguf **gguf,
                            ps_error *error)
{
    *gguf = NULL;
    if (strlen(name) + (remote ? strlen(remote->name) + 1 : 0) >= PATH_MAX)
        return PS_FAIL(error, PS_ERROR_FILE, "%.100s...: the path is too long", name);
    ps_gguf *opened = calloc(1, sizeof *opened);
    if (!opened)
        return PS_FAIL_MEMORY(error);
    snprintf(opened->path.text, PATH_MAX, "%s%s%s", remote ? remote->name : "", remote ? "/" : "",
             name);
    opened->remote = remote;
    opened->name = opened->path.text + strlen(opened->path.text) - strlen(name);
    opened->file = -1;
    opened->metadata = json_object_new_object();
    opened->list_offsets = json_object_new_object();
    const ps_status status = opened->metadata && opened->list_offsets ? read_metadata(opened, error)
                                                                      : PS_FAIL_MEMORY(error);
    if (status == PS_OK) {
        *gguf = opened;
        return PS_OK;
    }
    if (status != PS_ERROR_NETWORK) /* which names the file already */
        ps_error_prefix(error, "%s", opened->path.text);
    ps_gguf_destroy(opened);
    return status;
}

ps_status ps_gguf_open(const char *path, ps_gguf **gguf, ps_error *error)
{
    return ps_gguf_open_part(path, NULL, gguf, error);
}

ps_status ps_gguf_open_remote(ps_remote_model *remote, ps_gguf **gguf, ps_error *error)
{
    return ps_gguf_open_part(remote->gguf, remote, gguf, error);
}

void ps_gguf_destroy(ps_gguf *gguf)
{
    if (!gguf)
        return;
    if (gguf->file >= 0)
        close(gguf->file);
    json_object_put(gguf->metadata);
    json_object_put(gguf->list_offsets);
    free(gguf->bytes);
    free(gguf);
}
