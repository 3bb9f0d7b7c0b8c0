#include "engine/defaults.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/request.h"
#include "format/gguf.h"
#include "plan/builder.h"

/* What the readers of each file share. */
typedef struct {
    const ps_tokenizer *tokenizer;
    int32_t vocab_size;
    ps_defaults *defaults;
} defaults_reader;

/* ---- Stop ids ---- */

bool ps_stop_ids_contain(const ps_stop_ids *stop_ids, int32_t id)
{
    for (size_t i = 0; i < stop_ids->count; i++)
        if (stop_ids->ids[i] == id)
            return true;
    return false;
}

static ps_status add_stop_id(ps_stop_ids *stop_ids, int32_t id, ps_error *error)
{
    if (id < 0 || ps_stop_ids_contain(stop_ids, id))
        return PS_OK;
    if (!ps_array_reserve(&stop_ids->ids, &stop_ids->capacity, stop_ids->count + 1, sizeof id))
        return PS_FAIL_MEMORY(error);
    stop_ids->ids[stop_ids->count++] = id;
    return PS_OK;
}

static ps_status read_eos_ids(const defaults_reader *reader, json_object *file, ps_error *error)
{
    enum { MAX_IDS = 4096 };
    json_object *value = ps_json_get(file, "eos_token_id");
    const bool is_list = json_object_is_type(value, json_type_array);
    const size_t count = is_list ? ps_json_length(value) : value != NULL;
    if (count > MAX_IDS)
        return PS_FAIL(error, PS_ERROR_FORMAT, "eos_token_id lists more than %d ids", MAX_IDS);
    for (size_t i = 0; i < count; i++) {
        json_object *id = is_list ? json_object_array_get_idx(value, i) : value;
        if (!json_object_is_type(id, json_type_int))
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "eos_token_id must be an integer or a list of them, not %.100s",
                           ps_json_text(value));
        PS_TRY(add_stop_id(&reader->defaults->stop_ids, json_object_get_int(id), error));
    }
    return PS_OK;
}

/* A multimodal checkpoint may have them only in the part for its text model. */
static ps_status read_config(const defaults_reader *reader, json_object *file, ps_error *error)
{
    PS_TRY(read_eos_ids(reader, file, error));
    if (read_eos_ids(reader, ps_json_get(file, "text_config"), error) != PS_OK)
        return ps_error_prefix(error, "text_config");
    return PS_OK;
}

/* In gpt-oss's format, <|end|> closes one message of a reply, and these two close the reply. A
 * checkpoint may lack one of them, and other models end their turn with <|end|>. */
static ps_status settle_channel_tokens(const defaults_reader *reader, ps_error *error)
{
    const ps_tokenizer *tokenizer = reader->tokenizer;
    const int32_t answer = ps_tokenizer_find(tokenizer, "<|return|>");
    const int32_t call = ps_tokenizer_find(tokenizer, "<|call|>");
    const int32_t message = ps_tokenizer_find(tokenizer, "<|end|>");
    if (answer < 0 || call < 0 || ps_tokenizer_find(tokenizer, "<|channel|>") < 0)
        return PS_OK;
    ps_stop_ids *stop_ids = &reader->defaults->stop_ids;
    size_t n_kept = 0;
    for (size_t i = 0; i < stop_ids->count; i++)
        if (stop_ids->ids[i] != message)
            stop_ids->ids[n_kept++] = stop_ids->ids[i];
    stop_ids->count = n_kept;
    PS_TRY(add_stop_id(stop_ids, answer, error));
    return add_stop_id(stop_ids, call, error);
}

/* The token's spelling stands alone, or is the "content" of an object. */
static ps_status read_eos_token(const defaults_reader *reader, json_object *file, ps_error *error)
{
    const char *token = ps_json_get_string(file, "eos_token");
    if (!token)
        token = ps_json_get_string(ps_json_get(file, "eos_token"), "content");
    if (!token)
        return PS_OK;
    return add_stop_id(&reader->defaults->stop_ids, ps_tokenizer_find(reader->tokenizer, token),
                       error);
}

/* ---- Sampling ---- */

/* The values of llama.cpp, which most people's expectations come from. */
static ps_request usual_request(void)
{
    static const char *const breakers[] = {"\n", ":", "\"", "*"};
    ps_request request = {.use_prefix_cache = true,
                          .sampling = ps_sampling_neutral(),
                          .dry_breakers = breakers,
                          .n_dry_breakers = PS_COUNT(breakers)};
    request.sampling.top_k = 40;
    request.sampling.top_p = 0.95f;
    request.sampling.min_p = 0.05f;
    request.sampling.temperature = 0.8f;
    return request;
}

/* A number that has one name in ps_sampling, in ps_settings and in generation_config.json. */
typedef struct {
    const char *name;
    size_t sampling_offset, settings_offset;
    bool is_whole; /* int32_t and ps_optional_integer; else float and ps_optional_real */
} sampling_field;

#define FIELD(member)                                                                              \
    .name = #member, .sampling_offset = offsetof(ps_sampling, member),                             \
    .settings_offset = offsetof(ps_settings, member)

static const sampling_field sampling_fields[] = {
    {FIELD(repeat_penalty)},
    {FIELD(frequency_penalty)},
    {FIELD(presence_penalty)},
    {FIELD(repeat_last_n), .is_whole = true},
    {FIELD(dry_multiplier)},
    {FIELD(dry_base)},
    {FIELD(dry_allowed_length), .is_whole = true},
    {FIELD(dry_penalty_last_n), .is_whole = true},
    {FIELD(top_n_sigma)},
    {FIELD(top_k), .is_whole = true},
    {FIELD(typical_p)},
    {FIELD(top_p)},
    {FIELD(min_p)},
    {FIELD(xtc_probability)},
    {FIELD(xtc_threshold)},
    {FIELD(temperature)},
};

/* A whole number saturates, which changes the meaning of none. */
static void set_field(ps_sampling *sampling, const sampling_field *field, double value)
{
    void *member = (char *)sampling + field->sampling_offset;
    if (field->is_whole)
        *(int32_t *)member = (int32_t)fmax(fmin(value, INT32_MAX), INT32_MIN);
    else
        *(float *)member = (float)value;
}

/* Leaves the field alone when the file doesn't have its name. */
static ps_status read_field(json_object *file, const sampling_field *field, ps_sampling *sampling,
                            ps_error *error)
{
    json_object *member = ps_json_get(file, field->name);
    if (!member)
        return PS_OK;
    const bool is_number =
        json_object_is_type(member, json_type_double) || json_object_is_type(member, json_type_int);
    const double value = json_object_get_double(member);
    if (!is_number || (field->is_whole && value != floor(value)))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s must be a %snumber, not %.100s", field->name,
                       field->is_whole ? "whole " : "", ps_json_text(member));
    set_field(sampling, field, value);
    return PS_OK;
}

/* The repeat penalty of transformers, which looks at the whole context. */
static ps_status read_repetition_penalty(json_object *file, ps_sampling *sampling, ps_error *error)
{
    static const sampling_field field = {.name = "repetition_penalty",
                                         .sampling_offset = offsetof(ps_sampling, repeat_penalty)};
    PS_TRY(read_field(file, &field, sampling, error));
    if (sampling->repeat_penalty != 1)
        sampling->repeat_last_n = -1;
    return ps_sampling_check(sampling, error) ? ps_error_prefix(error, "%s", field.name) : PS_OK;
}

/* Makes room for ban_token. NULL without memory. */
static ps_logit_bias *start_bans(const defaults_reader *reader, size_t most)
{
    ps_logit_bias *bans = ps_arena_alloc(&reader->defaults->memory, most, sizeof *bans);
    reader->defaults->request.biases = bans;
    return bans;
}

/* As in transformers, an id that the model doesn't have bans nothing. */
static void ban_token(const defaults_reader *reader, ps_logit_bias *bans, double id)
{
    if (id >= 0 && id < reader->vocab_size)
        bans[reader->defaults->request.n_biases++] = (ps_logit_bias){(int32_t)id, -INFINITY};
}

static ps_status read_suppressed(const defaults_reader *reader, json_object *list, ps_error *error)
{
    if (!list)
        return PS_OK;
    ps_logit_bias *bans = start_bans(reader, ps_json_length(list));
    if (!bans)
        return PS_FAIL_MEMORY(error);
    bool is_valid = json_object_is_type(list, json_type_array);
    for (size_t i = 0; i < ps_json_length(list) && is_valid; i++) {
        json_object *id = json_object_array_get_idx(list, i);
        is_valid = json_object_is_type(id, json_type_int);
        ban_token(reader, bans, json_object_get_int(id));
    }
    if (!is_valid)
        return PS_FAIL(error, PS_ERROR_FORMAT, "suppress_tokens must be a list of ids, not %.100s",
                       ps_json_text(list));
    return PS_OK;
}

/* The list may be too long for the metadata's JSON. Messages name the file. */
static ps_status read_gguf_suppressed(const defaults_reader *reader, const ps_gguf *gguf,
                                      ps_error *error)
{
    static const char key[] = "tokenizer.ggml.suppress_tokens";
    ps_gguf_list list;
    PS_TRY(ps_gguf_numbers(gguf, key, &list, error));
    if (list.count == 0)
        return PS_OK;
    const char *path = ps_gguf_config(gguf, error).path;
    if (list.count > PS_MAX_VOCAB)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: %s lists more than %d ids", path, key,
                       PS_MAX_VOCAB);
    ps_logit_bias *bans = start_bans(reader, list.count);
    if (!bans)
        return PS_FAIL_MEMORY(error);
    for (size_t i = 0; i < list.count; i++) {
        const double id = ps_gguf_next_number(&list);
        if (id != floor(id))
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s: %s must be a list of ids, but has %g", path,
                           key, id);
        ban_token(reader, bans, id);
    }
    return PS_OK;
}

static ps_status read_generation_config(const defaults_reader *reader, json_object *file,
                                        ps_error *error)
{
    ps_sampling *sampling = &reader->defaults->request.sampling;
    PS_TRY(read_eos_ids(reader, file, error));
    PS_TRY(read_suppressed(reader, ps_json_get(file, "suppress_tokens"), error));
    PS_TRY(read_repetition_penalty(file, sampling, error));
    for (size_t i = 0; i < PS_COUNT(sampling_fields); i++)
        PS_TRY(read_field(file, &sampling_fields[i], sampling, error));
    json_object *do_sample = ps_json_get(file, "do_sample");
    if (do_sample && !json_object_get_boolean(do_sample)) {
        sampling->temperature = 0;
        sampling->typical_p = 1; /* which could else remove the likeliest token */
    }
    return ps_sampling_check(sampling, error);
}

#define KEY(key, member)                                                                           \
    .name = "general.sampling." key, .sampling_offset = offsetof(ps_sampling, member)

static ps_status read_gguf_sampling(const defaults_reader *reader, json_object *metadata,
                                    ps_error *error)
{
    static const sampling_field fields[] = {
        {KEY("temp", temperature)},
        {KEY("top_k", top_k), .is_whole = true},
        {KEY("top_p", top_p)},
        {KEY("min_p", min_p)},
        {KEY("xtc_probability", xtc_probability)},
        {KEY("xtc_threshold", xtc_threshold)},
        {KEY("penalty_repeat", repeat_penalty)},
        {KEY("penalty_last_n", repeat_last_n), .is_whole = true},
    };
    ps_sampling *sampling = &reader->defaults->request.sampling;
    for (size_t i = 0; i < PS_COUNT(fields); i++) {
        PS_TRY(read_field(metadata, &fields[i], sampling, error));
        if (ps_sampling_check(sampling, error) != PS_OK)
            return ps_error_prefix(error, "%s", fields[i].name);
    }
    return PS_OK;
}

/* ---- The settings ---- */

static void apply_field(const ps_settings *settings, const sampling_field *field,
                        ps_sampling *sampling)
{
    const void *member = (const char *)settings + field->settings_offset;
    const ps_optional_integer *whole = member;
    const ps_optional_real *real = member;
    if (field->is_whole ? whole->is_set : real->is_set)
        set_field(sampling, field, field->is_whole ? (double)whole->value : real->value);
}

static ps_status apply_biases(const ps_bias_list *list, ps_defaults *defaults, ps_error *error)
{
    size_t count = 0;
    for (const ps_bias_list *item = list; item; item = item->earlier)
        count++;
    ps_logit_bias *biases = ps_arena_alloc(&defaults->memory, count, sizeof *biases);
    if (!biases)
        return PS_FAIL_MEMORY(error);
    defaults->request.biases = biases;
    defaults->request.n_biases = count;
    for (const ps_bias_list *item = list; item; item = item->earlier)
        biases[--count] = item->bias;
    return PS_OK;
}

/* As in llama.cpp, "none" drops the breakers before it. */
static ps_status apply_breakers(const ps_text_list *list, ps_defaults *defaults, ps_error *error)
{
    size_t count = 0;
    for (const ps_text_list *item = list; item && strcmp(item->text, "none") != 0;
         item = item->earlier)
        count++;
    const char **breakers = ps_arena_alloc(&defaults->memory, count, sizeof *breakers);
    if (!breakers)
        return PS_FAIL_MEMORY(error);
    defaults->request.dry_breakers = breakers;
    defaults->request.n_dry_breakers = count;
    for (const ps_text_list *item = list; count > 0; item = item->earlier) {
        breakers[--count] = ps_arena_copy(&defaults->memory, item->text, strlen(item->text));
        if (!breakers[count])
            return PS_FAIL_MEMORY(error);
    }
    return PS_OK;
}

static ps_status apply_settings(const ps_settings *settings, ps_defaults *defaults, ps_error *error)
{
    ps_request *request = &defaults->request;
    for (size_t i = 0; i < PS_COUNT(sampling_fields); i++)
        apply_field(settings, &sampling_fields[i], &request->sampling);
    request->sampling.temperature_first = settings->temperature_first;
    request->sampling.seed = (uint64_t)settings->seed.value;
    defaults->has_seed = settings->seed.is_set;
    request->max_tokens = (int32_t)settings->max_tokens;
    request->ignore_eos = settings->ignore_eos;
    request->n_top = request->n_prompt_top = (int32_t)settings->top_logprobs;
    request->prompt_logprobs = settings->prompt_logprobs;
    if (settings->logit_biases)
        PS_TRY(apply_biases(settings->logit_biases, defaults, error));
    return settings->dry_breakers ? apply_breakers(settings->dry_breakers, defaults, error) : PS_OK;
}

/* ---- The files ---- */

typedef ps_status file_reader(const defaults_reader *reader, json_object *file, ps_error *error);

/* A file that isn't there says nothing. */
static ps_status read_file(const defaults_reader *reader, const char *path, file_reader *read,
                           ps_error *error)
{
    if (!ps_path_exists(path))
        return PS_OK;
    json_object *file;
    PS_TRY(ps_json_read_file(path, &file, error));
    const ps_status status = read(reader, file, error);
    json_object_put(file);
    return status == PS_OK ? PS_OK : ps_error_prefix(error, "%s", path);
}

static ps_status read_folder(const defaults_reader *reader, const char *folder, ps_error *error)
{
    static const struct {
        const char *name;
        file_reader *read;
    } files[] = {
        {"config.json", read_config},
        {"generation_config.json", read_generation_config},
        {"tokenizer_config.json", read_eos_token},
        {"special_tokens_map.json", read_eos_token},
    };
    for (size_t i = 0; i < PS_COUNT(files); i++)
        PS_TRY(read_file(reader, ps_path_join(folder, files[i].name).text, files[i].read, error));
    return PS_OK;
}

static ps_status read_gguf(const defaults_reader *reader, const char *path, ps_error *error)
{
    size_t count = 0;
    const int32_t *ids =
        reader->tokenizer ? ps_tokenizer_stop_ids(reader->tokenizer, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        PS_TRY(add_stop_id(&reader->defaults->stop_ids, ids[i], error));
    ps_gguf *gguf;
    PS_TRY(ps_gguf_open(path, &gguf, error));
    const ps_status status =
        read_gguf_sampling(reader, ps_gguf_config(gguf, error).object, error) == PS_OK
            ? read_gguf_suppressed(reader, gguf, error)
            : ps_error_prefix(error, "%s", path);
    ps_gguf_destroy(gguf);
    return status;
}

ps_status ps_defaults_read(const ps_settings *settings, const char *folder,
                           const ps_tokenizer *tokenizer, int32_t vocab_size, ps_defaults *defaults,
                           ps_error *error)
{
    const defaults_reader reader = {tokenizer, vocab_size, defaults};
    defaults->request = usual_request();
    if (folder)
        PS_TRY((ps_path_is_gguf(folder) ? read_gguf : read_folder)(&reader, folder, error));
    else if (settings->config)
        PS_TRY(read_file(&reader, settings->config, read_config, error));
    if (folder && tokenizer)
        PS_TRY(settle_channel_tokens(&reader, error));
    PS_TRY(apply_settings(settings, defaults, error));
    return ps_request_check_options(&defaults->request, vocab_size, error);
}

void ps_defaults_free(ps_defaults *defaults)
{
    free(defaults->stop_ids.ids);
    ps_arena_free(&defaults->memory);
    *defaults = (ps_defaults){0};
}
