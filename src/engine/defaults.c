#include "engine/defaults.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "engine/request.h"

/* Those of llama.cpp, which most people's expectations come from. */
static const ps_sampling usual_sampling = {
    .temperature = 0.8f, .top_k = 40, .top_p = 0.95f, .min_p = 0.05f};

/* What the readers of each file share. */
typedef struct {
    const ps_settings *settings;
    const ps_tokenizer *tokenizer;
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

static int32_t saturate(int64_t value)
{
    return (int32_t)PS_MAX(PS_MIN(value, INT32_MAX), INT32_MIN);
}

/* Leaves `value` alone when the file doesn't have the key. */
static ps_status read_real(json_object *file, const char *key, float *value, ps_error *error)
{
    json_object *member = ps_json_get(file, key);
    if (!member)
        return PS_OK;
    if (!json_object_is_type(member, json_type_double) &&
        !json_object_is_type(member, json_type_int))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s must be a number, not %.100s", key,
                       ps_json_text(member));
    *value = (float)json_object_get_double(member);
    return PS_OK;
}

static ps_status read_sampling(const defaults_reader *reader, json_object *file, ps_error *error)
{
    ps_sampling *sampling = &reader->defaults->request.sampling;
    float top_k = (float)sampling->top_k, repetition_penalty = 1;
    PS_TRY(read_real(file, "temperature", &sampling->temperature, error));
    PS_TRY(read_real(file, "top_k", &top_k, error));
    PS_TRY(read_real(file, "top_p", &sampling->top_p, error));
    PS_TRY(read_real(file, "min_p", &sampling->min_p, error));
    PS_TRY(read_real(file, "repetition_penalty", &repetition_penalty, error));
    sampling->top_k = top_k > 0 && top_k < 0x1p31f ? (int32_t)top_k : 0;

    json_object *do_sample = ps_json_get(file, "do_sample");
    if (do_sample && !json_object_get_boolean(do_sample))
        sampling->temperature = 0;
    if (repetition_penalty != 1)
        ps_log(reader->settings, "the model's repetition_penalty of %g is not applied",
               repetition_penalty);
    return ps_sampling_check(sampling, error);
}

static ps_status read_generation_config(const defaults_reader *reader, json_object *file,
                                        ps_error *error)
{
    PS_TRY(read_eos_ids(reader, file, error));
    return read_sampling(reader, file, error);
}

static void apply_settings(const ps_settings *settings, ps_defaults *defaults)
{
    ps_sampling *sampling = &defaults->request.sampling;
    if (settings->temperature.is_set)
        sampling->temperature = (float)settings->temperature.value;
    if (settings->top_k.is_set)
        sampling->top_k = saturate(settings->top_k.value);
    if (settings->top_p.is_set)
        sampling->top_p = (float)settings->top_p.value;
    if (settings->min_p.is_set)
        sampling->min_p = (float)settings->min_p.value;
    defaults->has_seed = settings->seed.is_set;
    sampling->seed = (uint64_t)settings->seed.value;
    defaults->request.max_tokens = saturate(settings->max_tokens);
    defaults->request.ignore_eos = settings->ignore_eos;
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
        {"config.json", read_eos_ids},
        {"generation_config.json", read_generation_config},
        {"tokenizer_config.json", read_eos_token},
        {"special_tokens_map.json", read_eos_token},
    };
    for (size_t i = 0; i < PS_COUNT(files); i++)
        PS_TRY(read_file(reader, ps_path_join(folder, files[i].name).text, files[i].read, error));
    return PS_OK;
}

ps_status ps_defaults_read(const ps_settings *settings, const char *folder,
                           const ps_tokenizer *tokenizer, ps_defaults *defaults, ps_error *error)
{
    const defaults_reader reader = {settings, tokenizer, defaults};
    defaults->request = (ps_request){.use_prefix_cache = true, .sampling = usual_sampling};
    PS_TRY(folder ? read_folder(&reader, folder, error)
                  : read_file(&reader, settings->config, read_eos_ids, error));
    apply_settings(settings, defaults);
    return PS_OK;
}

void ps_defaults_free(ps_defaults *defaults)
{
    free(defaults->stop_ids.ids);
    *defaults = (ps_defaults){0};
}
