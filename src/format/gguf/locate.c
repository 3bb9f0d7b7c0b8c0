/* From a path that a user gave to the file that a GGUF model is opened by. */
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "format/gguf.h"
#include "format/safetensors.h"

const char *ps_gguf_other_kind(const ps_gguf *gguf)
{
    static const char projector[] =
        "a projector for images or sound (mmproj); name the text model's file";
    static const struct {
        const char *key, *value, *what;
    } kinds[] = {
        {"general.type", "adapter", "a LoRA adapter; merge it into its model first"},
        {"general.type", "imatrix", "an importance matrix, not a model"},
        {"general.type", "mmproj", projector},
        {"general.architecture", "clip", projector},
    };
    ps_error unused;
    const ps_config metadata = ps_gguf_config(gguf, &unused);
    for (size_t i = 0; i < PS_COUNT(kinds); i++)
        if (strcmp(ps_config_text(&metadata, kinds[i].key, ""), kinds[i].value) == 0)
            return kinds[i].what;
    return NULL;
}

/* A damaged file counts, so that opening it reports the fault. */
static ps_status check_kind(const char *path, bool *may_be_model, ps_error *error)
{
    ps_gguf *gguf;
    ps_error fault;
    const ps_status status = ps_gguf_open(path, &gguf, &fault);
    *may_be_model = status == PS_OK ? !ps_gguf_other_kind(gguf) : !ps_path_is_folder(path);
    ps_gguf_destroy(gguf);
    return status == PS_ERROR_MEMORY ? PS_FAIL_MEMORY(error) : PS_OK;
}

/* macOS leaves a ._NAME beside each file, and llama.cpp's converter an mtp-NAME with one layer. */
static int is_candidate(const struct dirent *entry)
{
    const char *name = entry->d_name;
    return ps_gguf_has_extension(name) && name[0] != '.' && strncmp(name, "mtp-", 4) != 0;
}

/* Leaves `model` as it is if the folder has none. */
static ps_status find_only_model(const char *folder, ps_path *model, ps_error *error)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_candidate, alphasort);
    ps_path found = {""};
    ps_status status = count < 0 && errno == ENOMEM ? PS_FAIL_MEMORY(error) : PS_OK;
    for (int i = 0; i < count && status == PS_OK; i++) {
        const ps_path name = ps_gguf_part_name(entries[i]->d_name, 1);
        const ps_path path = ps_path_join(folder, name.text);
        bool may_be_model = false;
        if (strcmp(name.text, found.text) != 0)
            status = check_kind(path.text, &may_be_model, error);
        if (status != PS_OK || !may_be_model)
            continue;
        if (*found.text)
            status = PS_FAIL(error, PS_ERROR_ARGUMENT,
                             "%s: holds several GGUF models, such as %s and %s; name one's file",
                             folder, found.text, name.text);
        found = name;
        *model = path;
    }
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
}

ps_status ps_gguf_locate(const char *path, ps_path *model, ps_error *error)
{
    if (ps_path_is_gguf(path)) {
        *model = ps_gguf_part_name(path, 1);
        return PS_OK;
    }
    if (!ps_path_is_folder(path))
        return PS_FAIL(
            error, PS_ERROR_FILE,
            "%s: is a file; a model is the folder that holds config.json, or a GGUF file", path);
    snprintf(model->text, sizeof model->text, "%s", path);
    return ps_folder_has_safetensors(path) ? PS_OK : find_only_model(path, model, error);
}
