/* Runs the tokenizer for test_tokenizer.py. Each line of input is a JSON request, and gets one
 * line of JSON in reply, which is {"error": MESSAGE} on a failure. Text travels as hex.
 *
 *   {"load": FOLDER}                                             the tokenizer's size
 *   {"find": TOKEN}                                              its id
 *   {"encode": TEXT, "add_special": B}                           the ids
 *   {"segments": TEXT, "second": TEXT, "max_ids": N}             [ids, second_at, n_dropped]
 *   {"defaults": FOLDER}                                         stop ids and some of the sampling
 *   {"bytes": ID}                                                what grammars see of the token
 *   {"decode": IDS, "continues_text": B, "skip_special": B}      the text of each id, then the rest
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "engine/defaults.h"

static bool flag(const json_object *request, const char *key)
{
    return json_object_get_boolean(ps_json_get(request, key));
}

/* NULL for an absent member. It has no terminator, so that the sanitizers see overreads. */
static char *read_hex(const json_object *request, const char *key, size_t *size)
{
    const char *hex = ps_json_get_string(request, key);
    *size = hex ? strlen(hex) / 2 : 0;
    char *text = hex ? malloc(PS_MAX(*size, 1)) : NULL;
    for (size_t i = 0; text && i < *size; i++)
        text[i] = (char)strtol((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    return text;
}

static void print_ids(const int32_t *ids, size_t n_ids)
{
    printf("[");
    for (size_t i = 0; i < n_ids; i++)
        printf("%s%d", i ? "," : "", ids[i]);
    printf("]");
}

static ps_status encode(const ps_tokenizer *tokenizer, const json_object *request, ps_error *error)
{
    size_t size, n_ids;
    char *text = read_hex(request, "encode", &size);
    if (!text)
        return PS_FAIL_MEMORY(error);
    int32_t *ids;
    const ps_status status = ps_tokenizer_encode(tokenizer, text, size,
                                                 flag(request, "add_special"), &ids, &n_ids, error);
    free(text);
    PS_TRY(status);
    print_ids(ids, n_ids);
    puts("");
    free(ids);
    return PS_OK;
}

static ps_status encode_segments(const ps_tokenizer *tokenizer, const json_object *request,
                                 ps_error *error)
{
    size_t first_size, second_size;
    char *first = read_hex(request, "segments", &first_size);
    char *second = read_hex(request, "second", &second_size);
    const size_t max_ids = json_object_get_int(ps_json_get(request, "max_ids"));
    ps_segments segments;
    const ps_status status = ps_tokenizer_encode_segments(tokenizer, first, first_size, second,
                                                          second_size, max_ids, &segments, error);
    free(first);
    free(second);
    PS_TRY(status);
    printf("[");
    print_ids(segments.ids, segments.n_ids);
    printf(",%zu,%zu]\n", segments.second_at, segments.n_dropped);
    free(segments.ids);
    return PS_OK;
}

static void print_bytes(const ps_tokenizer *tokenizer, int32_t id)
{
    ps_buffer bytes = {0};
    ps_tokenizer_token_bytes(tokenizer, id, &bytes);
    printf("\"");
    for (size_t i = 0; i < bytes.size; i++)
        printf("%02x", (unsigned char)bytes.data[i]);
    puts("\"");
    ps_buffer_free(&bytes);
}

static ps_status decode(const ps_tokenizer *tokenizer, const json_object *request, ps_error *error)
{
    ps_detokenizer *detokenizer = ps_detokenizer_create(tokenizer, flag(request, "continues_text"),
                                                        flag(request, "skip_special"));
    if (!detokenizer)
        return PS_FAIL_MEMORY(error);
    const json_object *ids = ps_json_get(request, "decode");
    ps_buffer text = {0};
    for (size_t i = 0, shown = 0; i <= ps_json_length(ids); i++) {
        if (i < ps_json_length(ids))
            ps_detokenizer_push(detokenizer, json_object_get_int(json_object_array_get_idx(ids, i)),
                                &text);
        else
            ps_detokenizer_finish(detokenizer, &text);
        printf(i ? "\",\"" : "[\"");
        for (; shown < text.size; shown++)
            printf("%02x", (unsigned char)text.data[shown]);
    }
    puts("\"]");
    ps_buffer_free(&text);
    ps_detokenizer_destroy(detokenizer);
    return PS_OK;
}

static ps_status print_defaults(const ps_tokenizer *tokenizer, const char *folder, ps_error *error)
{
    ps_settings *settings = ps_settings_create();
    ps_defaults defaults = {0};
    const ps_status status = settings
                                 ? ps_defaults_read(settings, folder, tokenizer,
                                                    ps_tokenizer_size(tokenizer), &defaults, error)
                                 : PS_FAIL_MEMORY(error);
    if (status == PS_OK) {
        const ps_sampling *s = &defaults.request.sampling;
        printf("{\"stop_ids\": ");
        print_ids(defaults.stop_ids.ids, defaults.stop_ids.count);
        printf(
            ", \"temp\": %g, \"top_k\": %d, \"top_p\": %g, \"min_p\": %g, \"xtc_probability\": %g, "
            "\"xtc_threshold\": %g, \"penalty_repeat\": %g, \"penalty_last_n\": %d, "
            "\"n_banned\": %zu}\n",
            s->temperature, s->top_k, s->top_p, s->min_p, s->xtc_probability, s->xtc_threshold,
            s->repeat_penalty, s->repeat_last_n, defaults.request.n_biases);
    }
    ps_defaults_free(&defaults);
    ps_settings_destroy(settings);
    return status;
}

static ps_status answer(ps_tokenizer **tokenizer, const json_object *request, ps_error *error)
{
    if (ps_json_get(request, "load")) {
        ps_tokenizer_destroy(*tokenizer);
        PS_TRY(ps_tokenizer_load(ps_json_get_string(request, "load"), tokenizer, error));
        printf("%d\n", ps_tokenizer_size(*tokenizer));
        return PS_OK;
    }
    if (!*tokenizer)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no tokenizer is loaded");
    if (ps_json_get(request, "encode"))
        return encode(*tokenizer, request, error);
    if (ps_json_get(request, "segments"))
        return encode_segments(*tokenizer, request, error);
    if (ps_json_get(request, "defaults"))
        return print_defaults(*tokenizer, ps_json_get_string(request, "defaults"), error);
    if (ps_json_get(request, "bytes")) {
        print_bytes(*tokenizer, json_object_get_int(ps_json_get(request, "bytes")));
        return PS_OK;
    }
    if (ps_json_get(request, "decode"))
        return decode(*tokenizer, request, error);
    printf("%d\n", ps_tokenizer_find(*tokenizer, ps_json_get_string(request, "find")));
    return PS_OK;
}

int main(void)
{
    ps_tokenizer *tokenizer = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        ps_error error;
        json_object *request;
        if (ps_json_parse(line, size, &request, &error) != PS_OK ||
            answer(&tokenizer, request, &error) != PS_OK) {
            json_object *message = json_object_new_string(error.message);
            printf("{\"error\": %s}\n", ps_json_text(message));
            json_object_put(message);
        }
        json_object_put(request);
    }
    free(line);
    ps_tokenizer_destroy(tokenizer);
    return 0;
}
