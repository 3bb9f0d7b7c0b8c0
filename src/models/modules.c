#include "models/modules.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "plan/builder.h"

#define LIST_FILE "modules.json"
#define GENERAL_FILE "config_sentence_transformers.json"

static bool failed(const ps_modules *modules)
{
    return modules->error->code != PS_OK;
}

/* A file that isn't there reads as an empty one. The config borrows `path`, and the caller releases
 * its object. */
static ps_config read_config(const ps_modules *modules, const char *folder, const char *name,
                             ps_path *path)
{
    *path = ps_path_join(folder ? folder : "", name);
    ps_config config = {.path = path->text, .error = modules->error};
    if (folder && !failed(modules))
        ps_json_read_optional(folder, name, &config.object, modules->error);
    return config;
}

static ps_config general_config(const ps_modules *modules, ps_path *path)
{
    *path = ps_path_join(modules->folder ? modules->folder : "", GENERAL_FILE);
    return (ps_config){modules->general, path->text, .error = modules->error};
}

static ps_status read_list(const char *path, json_object **list, ps_error *error)
{
    ps_buffer text = {0};
    ps_status status = ps_file_read_text(path, &text, error);
    if (status == PS_OK && ps_json_parse(text.data, text.size, list, error) != PS_OK)
        status = ps_error_prefix(error, "%s", path);
    if (status == PS_OK && !json_object_is_type(*list, json_type_array))
        status = PS_FAIL(error, PS_ERROR_FORMAT, "%s: expected a JSON list", path);
    ps_buffer_free(&text);
    return status;
}

ps_modules ps_modules_open(const char *folder, ps_error *error)
{
    ps_modules modules = {.folder = folder, .error = error};
    ps_path path = ps_path_join(folder ? folder : "", LIST_FILE);
    if (folder && !failed(&modules) && ps_path_exists(path.text))
        read_list(path.text, &modules.list, error);
    modules.general = read_config(&modules, folder, GENERAL_FILE, &path).object;
    return modules;
}

void ps_modules_close(ps_modules *modules)
{
    json_object_put(modules->list);
    json_object_put(modules->general);
}

/* ---- The list ---- */

/* A module's class, without the packages, which differ from release to release. */
static const char *class_of(const ps_modules *modules, size_t index)
{
    const char *type = ps_json_get_string(json_object_array_get_idx(modules->list, index), "type");
    const char *dot = type ? strrchr(type, '.') : NULL;
    return dot ? dot + 1 : "unnamed";
}

/* The list's length if it has none. */
static size_t find_pooling(const ps_modules *modules)
{
    size_t index = 0;
    while (index < ps_json_length(modules->list) &&
           strcmp(class_of(modules, index), "Pooling") != 0)
        index++;
    return index;
}

static ps_path folder_of(const ps_modules *modules, size_t index)
{
    const char *name = ps_json_get_string(json_object_array_get_idx(modules->list, index), "path");
    if (!failed(modules) && (!name || !*name || *name == '.' || strchr(name, '/')))
        ps_error_set(modules->error, PS_ERROR_FORMAT,
                     "%s/" LIST_FILE ": the path of module %zu must name a folder beside it",
                     modules->folder, index);
    return ps_path_join(modules->folder, name ? name : "");
}

/* As read_config, but the file must be there. */
static ps_config read_module(const ps_modules *modules, size_t index, ps_path *path)
{
    *path = ps_path_join(folder_of(modules, index).text, "config.json");
    ps_config config = {.path = path->text, .error = modules->error};
    if (!failed(modules))
        ps_json_read_file(path->text, &config.object, modules->error);
    return config;
}

bool ps_modules_have_pooling(const ps_modules *modules)
{
    return find_pooling(modules) < ps_json_length(modules->list);
}

bool ps_modules_are_cross_encoder(const ps_modules *modules)
{
    const char *type = ps_json_get_string(modules->general, "model_type");
    return type && strcmp(type, "CrossEncoder") == 0;
}

/* ---- Pooling ---- */

#define OTHER_POOLING "only one of cls, mean and lasttoken is implemented; --pooling chooses one"

static const struct {
    const char *name, *older_flag;
    int pooling; /* or PS_NONE */
} MODES[] = {
    {"cls", "pooling_mode_cls_token", PS_POOLING_FIRST},
    {"mean", "pooling_mode_mean_tokens", PS_POOLING_MEAN},
    {"lasttoken", "pooling_mode_lasttoken", PS_POOLING_LAST},
    {"max", "pooling_mode_max_tokens", PS_NONE},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", PS_NONE},
    {"weightedmean", "pooling_mode_weightedmean_tokens", PS_NONE},
};

static ps_pooling read_named_mode(const ps_config *config)
{
    json_object *mode = ps_json_get(config->object, "pooling_mode");
    if (ps_json_length(mode) == 1)
        mode = json_object_array_get_idx(mode, 0);
    const char *name =
        json_object_is_type(mode, json_type_string) ? json_object_get_string(mode) : "";
    for (size_t i = 0; i < PS_COUNT(MODES); i++)
        if (MODES[i].pooling != PS_NONE && strcmp(name, MODES[i].name) == 0)
            return (ps_pooling)MODES[i].pooling;
    ps_config_fail(config, PS_ERROR_UNSUPPORTED, "pooling_mode", OTHER_POOLING);
    return PS_POOLING_MEAN;
}

static ps_pooling read_flagged_mode(const ps_config *config)
{
    int pooling = PS_NONE;
    for (size_t i = 0; i < PS_COUNT(MODES); i++) {
        if (!ps_config_flag(config, MODES[i].older_flag, false))
            continue;
        if (pooling != PS_NONE || MODES[i].pooling == PS_NONE)
            ps_config_fail(config, PS_ERROR_UNSUPPORTED, MODES[i].older_flag, OTHER_POOLING);
        pooling = MODES[i].pooling;
    }
    return pooling == PS_NONE ? PS_POOLING_MEAN : (ps_pooling)pooling;
}

ps_pooling ps_modules_pooling(const ps_modules *modules)
{
    ps_path path;
    const ps_config config = read_module(modules, find_pooling(modules), &path);
    const ps_pooling pooling = ps_config_has(&config, "pooling_mode") ? read_named_mode(&config)
                                                                      : read_flagged_mode(&config);
    json_object_put(config.object);
    return pooling;
}

/* ---- What follows it ---- */

static void read_dense_weights(const ps_config *config, const char *folder,
                               const ps_checkpoint *checkpoint, ps_readout *readout)
{
    size_t n_tensors;
    ps_checkpoint_tensors(checkpoint, &n_tensors);
    ps_tensor_source source = {config, folder, checkpoint,
                               .used = calloc(n_tensors + 1, sizeof *source.used)};
    if (!source.used) {
        (void)PS_FAIL_MEMORY(config->error);
        return;
    }
    const int32_t rows = ps_config_integer(config, "out_features", PS_REQUIRED, 1, PS_MAX_WIDTH);
    const ps_readout_function function =
        ps_readout_read_function(config, "activation_function", PS_READOUT_TANH);
    ps_readout_add_dense(readout, &source, "linear", rows, ps_config_flag(config, "bias", true),
                         function);
    ps_source_check_all_used(&source);
    free(source.used);
}

static void add_dense(const ps_modules *modules, size_t index, ps_readout *readout)
{
    static const char pooled[] = "sentence_embedding";
    ps_path path;
    const ps_config config = read_module(modules, index, &path);
    if (ps_config_flag(&config, "use_residual", false))
        ps_config_refuse(&config, "use_residual");
    if (strcmp(ps_config_text(&config, "module_input_name", pooled), pooled) != 0)
        ps_config_refuse(&config, "module_input_name");
    const ps_path folder = folder_of(modules, index);
    ps_checkpoint *checkpoint = NULL;
    if (!failed(modules) && ps_checkpoint_open(folder.text, &checkpoint, modules->error) == PS_OK)
        read_dense_weights(&config, folder.text, checkpoint, readout);
    ps_checkpoint_destroy(checkpoint);
    json_object_put(config.object);
}

void ps_modules_add_layers(const ps_modules *modules, ps_readout *readout)
{
    if (!modules->list)
        return;
    const ps_path path = ps_path_join(modules->folder, LIST_FILE);
    const ps_config list = {.path = path.text, .error = modules->error};
    const size_t pooling = find_pooling(modules);
    for (size_t i = 0; i < ps_json_length(modules->list) && !failed(modules); i++) {
        const char *name = class_of(modules, i);
        const bool is_plain = strcmp(name, i == 0 ? "Transformer" : "Dropout") == 0;
        if (i > pooling && strcmp(name, "Dense") == 0)
            add_dense(modules, i, readout);
        else if (i > pooling && strcmp(name, "Normalize") == 0)
            ps_readout_add_function(readout, &list, PS_READOUT_NORMALISE);
        else if (i != pooling && !is_plain)
            ps_error_set(modules->error, PS_ERROR_UNSUPPORTED,
                         "%s: module %zu is %.60s, but only Transformer, Pooling, and then Dense "
                         "and Normalize are implemented",
                         path.text, i, name);
    }
}

/* Each release has kept it in another place, and the newest counts. */
void ps_modules_add_scoring(const ps_modules *modules, const ps_config *config, ps_readout *readout)
{
    ps_path path;
    const ps_config nested = ps_config_child(config, "sentence_transformers");
    const ps_config general = general_config(modules, &path);
    ps_readout_function function = ps_readout_read_function(
        config, "sbert_ce_default_activation_function", PS_READOUT_SIGMOID);
    function = ps_readout_read_function(&nested, "activation_fn", function);
    function = ps_readout_read_function(&general, "activation_fn", function);
    ps_readout_add_function(readout, config, function);
}

/* ---- Inputs and results ---- */

static void read_prompts(const ps_config *general, ps_readout *readout)
{
    const ps_config prompts = ps_config_child(general, "prompts");
    if (!prompts.object)
        return;
    readout->prompts = json_object_get(prompts.object);
    const char *chosen = ps_config_text(general, "default_prompt_name", "");
    json_object_object_foreach(prompts.object, name, text)
    {
        if (text)
            ps_config_text(&prompts, name, NULL);
        if (strcmp(name, chosen) == 0)
            readout->default_prompt = name;
    }
    if (*chosen && !readout->default_prompt)
        ps_config_fail(general, PS_ERROR_FORMAT, "default_prompt_name", "no prompt has that name");
}

/* A tokenizer without a limit says 1e30. */
static int32_t read_length(const ps_config *config, const char *key)
{
    const double length = ps_json_get_real(config->object, key);
    return length >= 1 && length < PS_MAX_POSITIONS ? (int32_t)length : PS_MAX_POSITIONS;
}

static int32_t read_transformer(const ps_modules *modules, ps_readout *readout)
{
    ps_path path;
    ps_config config = read_config(modules, modules->folder, "sentence_bert_config.json", &path);
    readout->lowers_case = ps_config_flag(&config, "do_lower_case", false);
    if (ps_json_get(ps_json_get(config.object, "modality_config"), "message"))
        ps_config_fail(&config, PS_ERROR_UNSUPPORTED, "modality_config",
                       "passing inputs through a chat template is not implemented");
    int32_t length = read_length(&config, "max_seq_length");
    if (!ps_config_has(&config, "max_seq_length")) {
        json_object_put(config.object);
        config = read_config(modules, modules->folder, "tokenizer_config.json", &path);
        length = read_length(&config, "model_max_length");
    }
    json_object_put(config.object);
    return length;
}

int32_t ps_modules_read_usage(const ps_modules *modules, ps_readout *readout)
{
    ps_path path;
    const ps_config general = general_config(modules, &path);
    read_prompts(&general, readout);
    const int32_t size = ps_config_integer(&general, "truncate_dim", readout->size, 1, INT32_MAX);
    readout->size = PS_MIN(readout->size, size);
    if (ps_modules_have_pooling(modules)) {
        const ps_config pooling = read_module(modules, find_pooling(modules), &path);
        readout->skips_prompts = !ps_config_flag(&pooling, "include_prompt", true);
        json_object_put(pooling.object);
    }
    return read_transformer(modules, readout);
}
