#include "format/hub/snapshot.h"

#include <stdlib.h>

#include "base/json_edit.h"
#include "format/hub/disk.h"
#include "format/hub/quants.h"

#define MODULES "modules.json"
#define OWN_RECORDS ".listings"

/* ---- A model's files ---- */

const ps_hub_small_file ps_hub_small_files[] = {
    {"config.json", PS_HUB_REQUIRED},
    {"generation_config.json", PS_HUB_OPTIONAL},
    {"tokenizer.json", PS_HUB_REQUIRED},
    {"tokenizer_config.json", PS_HUB_OPTIONAL},
    {"special_tokens_map.json", PS_HUB_OPTIONAL},
    {"chat_template.jinja", PS_HUB_OPTIONAL},
    {"additional_chat_templates/default.jinja", PS_HUB_OPTIONAL},
    {"additional_chat_templates/tool_use.jinja", PS_HUB_OPTIONAL},
    {"chat_template.json", PS_HUB_EXTRA},
    {"sentence_bert_config.json", PS_HUB_EXTRA},
    {"config_sentence_transformers.json", PS_HUB_EXTRA},
    {MODULES, PS_HUB_EXTRA},
    {0},
};

bool ps_hub_is_listed(json_object *files, const char *name)
{
    return json_object_object_get_ex(files, name, NULL);
}

static ps_status check_is_checkpoint(json_object *files, ps_error *error)
{
    if (!ps_hub_is_listed(files, PS_HUB_WEIGHTS) && !ps_hub_is_listed(files, PS_HUB_WEIGHTS_INDEX))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the model has no " PS_HUB_WEIGHTS ", " PS_HUB_WEIGHTS_INDEX
                       " or GGUF file");
    for (const ps_hub_small_file *file = ps_hub_small_files; file->name; file++)
        if (file->need == PS_HUB_REQUIRED && !ps_hub_is_listed(files, file->name))
            return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no %s", file->name);
    return PS_OK;
}

ps_status ps_hub_choose(const ps_hub_repository *repository, json_object *files, const char **gguf,
                        ps_error *error)
{
    *gguf = NULL;
    if (*repository->quant)
        return ps_hub_choose_gguf(files, repository->quant, gguf, error);
    ps_error no_checkpoint;
    if (check_is_checkpoint(files, &no_checkpoint) == PS_OK ||
        ps_hub_choose_gguf(files, "", gguf, error) == PS_OK)
        return PS_OK;
    if (!*gguf)
        *error = no_checkpoint;
    return error->code;
}

static ps_status collect_shards(json_object *weight_map, json_object *shards, ps_error *error)
{
    if (!json_object_is_type(weight_map, json_type_object) ||
        json_object_object_length(weight_map) == 0)
        return PS_FAIL(error, PS_ERROR_FORMAT, PS_HUB_WEIGHTS_INDEX " has no weight_map");
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry)
    {
        const char *file = ps_json_get_string(weight_map, entry.key);
        if (!file || ps_hub_count_safe_parts(file) != 1)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           PS_HUB_WEIGHTS_INDEX " names %s, which is not a plain file name",
                           ps_json_text(entry.val));
        if (!ps_json_add_or_null(shards, file, NULL))
            return PS_FAIL_MEMORY(error);
    }
    return PS_OK;
}

ps_status ps_hub_name_shards(const json_object *index, json_object **shards, ps_error *error)
{
    *shards = json_object_new_object();
    const ps_status status = *shards
                                 ? collect_shards(ps_json_get(index, "weight_map"), *shards, error)
                                 : PS_FAIL_MEMORY(error);
    if (status != PS_OK)
        json_object_put(*shards);
    return status;
}

ps_status ps_hub_read_shards(const char *snapshot, json_object **shards, ps_error *error)
{
    json_object *index;
    PS_TRY(ps_json_read_file(ps_path_join(snapshot, PS_HUB_WEIGHTS_INDEX).text, &index, error));
    const ps_status status = ps_hub_name_shards(index, shards, error);
    json_object_put(index);
    return status;
}

ps_status ps_hub_check_shards(json_object *files, json_object *shards, ps_error *error)
{
    json_object_iter shard;
    json_object_object_foreachC(shards, shard)
    {
        if (!ps_hub_is_listed(files, shard.key))
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           PS_HUB_WEIGHTS_INDEX " names %s, which the hub doesn't have", shard.key);
    }
    return PS_OK;
}

json_object *ps_hub_module_files(const char *snapshot)
{
    enum { MAX_MODULES = 64 };
    static const char *const names[] = {"config.json", PS_HUB_WEIGHTS};
    json_object *files = json_object_new_object(), *modules = NULL;
    ps_buffer text = {0};
    ps_error fault = {0}; /* loading the model reports any other than a lack of memory */
    if (ps_file_read_text(ps_path_join(snapshot, MODULES).text, &text, &fault) == PS_OK)
        ps_json_parse(text.data, text.size, &modules, &fault);
    bool is_whole = fault.code != PS_ERROR_MEMORY;
    for (size_t i = 0; i < PS_MIN(ps_json_length(modules), MAX_MODULES); i++) {
        const char *folder = ps_json_get_string(json_object_array_get_idx(modules, i), "path");
        for (size_t n = 0; folder && ps_hub_count_safe_parts(folder) && n < PS_COUNT(names); n++)
            is_whole &= ps_json_add_or_null(files, ps_path_join(folder, names[n]).text, NULL);
    }
    json_object_put(modules);
    ps_buffer_free(&text);
    if (is_whole)
        return files;
    json_object_put(files);
    return NULL;
}

/* ---- Records of a commit's files ---- */

static ps_path record_path(const ps_hub_repository *repository, const char *area,
                           const char *commit)
{
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%s.json", commit);
    return ps_hub_path(repository, area, name);
}

void ps_hub_record_files(const ps_hub_repository *repository, const char *commit,
                         json_object *files)
{
    const ps_path path = record_path(repository, OWN_RECORDS, commit);
    const char *list = ps_json_text(files);
    char *text = *list ? ps_format("{\"files\": %s}", list) : NULL;
    ps_error ignored; /* a read-only cache still serves; it only costs a question each time */
    if (text && ps_disk_make_parents(path.text, &ignored) == PS_OK)
        ps_file_replace(path.text, text, &ignored);
    free(text);
}

/* `files`, which the caller releases, is NULL when neither huggingface_hub nor Penstock has left a
 * record. False without memory. */
static bool read_record(const ps_hub_repository *repository, const char *commit,
                        json_object **files)
{
    static const char *const areas[] = {"trees", OWN_RECORDS};
    *files = NULL;
    for (size_t i = 0; i < PS_COUNT(areas) && !*files; i++) {
        json_object *record;
        ps_error fault;
        if (ps_json_read_file(record_path(repository, areas[i], commit).text, &record, &fault) ==
            PS_ERROR_MEMORY)
            return false;
        if (json_object_is_type(ps_json_get(record, "files"), json_type_object))
            *files = json_object_get(ps_json_get(record, "files"));
        json_object_put(record);
    }
    return true;
}

/* ---- What a snapshot holds ---- */

static bool has_file(const char *folder, const char *name)
{
    return ps_disk_file_size(ps_path_join(folder, name).text) >= 0;
}

/* As in the loader, a single file comes before an index. */
static ps_snapshot_state state_of_weights(const char *snapshot)
{
    if (ps_path_exists(ps_path_join(snapshot, PS_HUB_WEIGHTS).text))
        return has_file(snapshot, PS_HUB_WEIGHTS) ? PS_SNAPSHOT_COMPLETE : PS_SNAPSHOT_INCOMPLETE;
    json_object *shards;
    ps_error fault;
    if (ps_hub_read_shards(snapshot, &shards, &fault) != PS_OK)
        return fault.code == PS_ERROR_MEMORY ? PS_SNAPSHOT_UNKNOWN : PS_SNAPSHOT_INCOMPLETE;
    bool has_all = true;
    json_object_iter shard;
    json_object_object_foreachC(shards, shard)
    {
        has_all = has_all && has_file(snapshot, shard.key);
    }
    json_object_put(shards);
    return has_all ? PS_SNAPSHOT_COMPLETE : PS_SNAPSHOT_INCOMPLETE;
}

typedef struct {
    ps_path snapshot, absences;
    json_object *listed; /* or NULL */
} commit_facts;

static ps_snapshot_state state_of_file(const commit_facts *facts, ps_hub_small_file file)
{
    if (has_file(facts->snapshot.text, file.name))
        return PS_SNAPSHOT_COMPLETE;
    const bool is_broken_link = ps_path_exists(ps_path_join(facts->snapshot.text, file.name).text);
    if (file.need == PS_HUB_REQUIRED || is_broken_link ||
        ps_hub_is_listed(facts->listed, file.name))
        return file.need == PS_HUB_EXTRA ? PS_SNAPSHOT_UNCONFIRMED : PS_SNAPSHOT_INCOMPLETE;
    return facts->listed || has_file(facts->absences.text, file.name) ? PS_SNAPSHOT_COMPLETE
                                                                      : PS_SNAPSHOT_UNCONFIRMED;
}

static void lower(ps_snapshot_state *state, ps_snapshot_state limit)
{
    *state = PS_MIN(*state, limit);
}

ps_snapshot_state ps_hub_checkpoint_state(const ps_hub_repository *repository, const char *commit)
{
    commit_facts facts = {.snapshot = ps_hub_path(repository, "snapshots", commit),
                          .absences = ps_hub_path(repository, ".no_exist", commit)};
    ps_snapshot_state state = state_of_weights(facts.snapshot.text);
    if (state != PS_SNAPSHOT_COMPLETE)
        return state;
    json_object *of_modules = ps_hub_module_files(facts.snapshot.text);
    if (!of_modules || !read_record(repository, commit, &facts.listed)) {
        json_object_put(of_modules);
        return PS_SNAPSHOT_UNKNOWN;
    }
    /* Earlier versions left no record of the extra files, which a model that generates seldom has.
     * Their downloads must still need no network. */
    const bool skips_extras =
        !facts.listed && has_file(facts.snapshot.text, "generation_config.json");
    for (const ps_hub_small_file *file = ps_hub_small_files; file->name; file++)
        if (file->need != PS_HUB_EXTRA || !skips_extras)
            lower(&state, state_of_file(&facts, *file));
    json_object_iter file;
    json_object_object_foreachC(of_modules, file)
    {
        lower(&state, state_of_file(&facts, (ps_hub_small_file){file.key, PS_HUB_EXTRA}));
    }
    json_object_put(of_modules);
    json_object_put(facts.listed);
    return state;
}

ps_cached_model ps_hub_find_cached(const ps_hub_repository *repository, const char *commit)
{
    ps_cached_model cached = {PS_SNAPSHOT_INCOMPLETE,
                              .path = ps_hub_path(repository, "snapshots", commit)};
    if (!*repository->quant)
        cached.state = ps_hub_checkpoint_state(repository, commit);
    if (cached.state != PS_SNAPSHOT_INCOMPLETE)
        return cached;
    json_object *listed;
    json_object *present =
        read_record(repository, commit, &listed) ? ps_disk_list_files(cached.path.text) : NULL;
    if (!present)
        cached.state = PS_SNAPSHOT_UNKNOWN;
    const char *gguf;
    ps_error ignored;
    if (present && ps_hub_choose(repository, listed ? listed : present, &gguf, &ignored) == PS_OK &&
        gguf) {
        cached.is_offered = listed || ps_hub_names_exactly(repository->quant, gguf);
        if (!ps_hub_missing_part(present, gguf))
            cached.state = cached.is_offered ? PS_SNAPSHOT_COMPLETE : PS_SNAPSHOT_UNCONFIRMED;
        cached.path = ps_path_join(cached.path.text, gguf);
    }
    json_object_put(present);
    json_object_put(listed);
    return cached;
}
