#include "models/gguf/translation.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_edit.h"
#include "models/gguf/architecture.h"

/* ---- Opening ---- */

static void refuse_other_kinds(const ps_gguf *gguf, const ps_config *file)
{
    const char *kind = ps_gguf_other_kind(gguf);
    if (kind)
        ps_error_set(file->error, PS_ERROR_UNSUPPORTED, "%s: the file is %s", file->path, kind);
    if (ps_config_integer(file, "split.no", 0, 0, INT32_MAX) > 0)
        ps_config_fail(file, PS_ERROR_FORMAT, "split.no",
                       "a split model is opened by its first part, which has 0");
    if (ps_config_has(file, "prism.hadamard.version")) /* its weights need turned inputs */
        ps_config_refuse(file, "prism.hadamard.version");
}

/* NULL after an error. */
static const ps_gguf_architecture *find_architecture(const ps_config *file)
{
    const char *key = "general.architecture", *name = ps_config_text(file, key, NULL);
    const ps_gguf_architecture *tables[] = {ps_gguf_decoders, ps_gguf_hybrids, ps_gguf_latents};
    const ps_gguf_architecture *found = NULL;
    ps_buffer names = {0};
    for (size_t i = 0; i < PS_COUNT(tables); i++)
        for (const ps_gguf_architecture *known = tables[i]; known->name; known++) {
            found = strcmp(name, known->name) == 0 ? known : found;
            ps_buffer_printf(&names, " %s", known->name);
        }
    if (!found)
        ps_config_fail(file, PS_ERROR_UNSUPPORTED, key, "those supported are%s",
                       names.failed ? " others" : names.data);
    ps_buffer_free(&names);
    return found;
}

/* The members whose keys start with NAME and a dot, without that. NULL without memory. */
static json_object *members_under(json_object *object, const char *name)
{
    json_object *members = json_object_new_object();
    json_object_iter entry;
    json_object_object_foreachC(object, entry)
    {
        const char *rest = ps_name_below(entry.key, name);
        if (rest && *rest == '.' &&
            !ps_json_add_or_null(members, rest + 1, json_object_get(entry.val))) {
            json_object_put(members);
            return NULL;
        }
    }
    return members;
}

ps_status ps_translation_open(const char *path, struct ps_remote_model *remote,
                              ps_translation *model, ps_error *error)
{
    *model = (ps_translation){0};
    PS_TRY(remote ? ps_gguf_open_remote(remote, &model->gguf, error)
                  : ps_gguf_open(path, &model->gguf, error));
    const ps_config file = ps_gguf_config(model->gguf, error);
    refuse_other_kinds(model->gguf, &file);
    model->architecture = find_architecture(&file);
    if (!model->architecture || error->code != PS_OK)
        return error->code;
    PS_TRY(ps_gguf_open_tensors(model->gguf, &model->checkpoint, error));

    const char *name = model->architecture->name;
    model->metadata = (ps_config){.object = members_under(file.object, name),
                                  .path = file.path,
                                  .name = name,
                                  .error = error};
    model->config = json_object_new_object();
    model->own_names = json_object_new_object();
    model->dropped = calloc(model->checkpoint->n_tensors, sizeof *model->dropped);
    if (!model->metadata.object || !model->config || !model->own_names || !model->dropped)
        return PS_FAIL_MEMORY(error);
    ps_translate_common(model);
    model->architecture->describe(model);
    ps_translate_tensors(model);
    return error->code;
}

void ps_translation_free(ps_translation *translation)
{
    json_object_put(translation->metadata.object);
    json_object_put(translation->config);
    json_object_put(translation->own_names);
    free(translation->dropped);
    ps_checkpoint_destroy(translation->checkpoint);
    ps_gguf_destroy(translation->gguf);
}

/* ---- Messages ---- */

/* `word` may name a key, a key inside "rope_scaling", or a tensor. */
static ps_name own_name(const ps_translation *model, ps_name word)
{
    static const char inside[] = "rope_scaling.";
    const bool is_inside = strncmp(word.text, inside, strlen(inside)) == 0;
    const char *known =
        ps_json_get_string(model->own_names, word.text + (is_inside ? strlen(inside) : 0));
    ps_name own;
    if (strcmp(word.text, "config") == 0)
        return (ps_name){"metadata"};
    if (known && strpbrk(word.text, "._")) /* "factor" alone is a word of the sentence */
        return ps_family_name("%s", known);
    return ps_translate_back(model, word.text, &own) ? own : word;
}

void ps_translation_reword(const ps_translation *translation, ps_error *error)
{
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._";
    const char *text = error->message;
    /* It starts with the path of one of the parts, which all have the same length. */
    const size_t path_size = strlen(translation->metadata.path);
    if (strlen(text) <= path_size || text[path_size] != ':')
        return;
    ps_buffer reworded = {0};
    ps_buffer_append(&reworded, text, path_size);
    for (text += path_size; *text;) {
        const int size = (int)PS_MIN(PS_MAX(strspn(text, letters), 1), sizeof(ps_name) - 1);
        ps_buffer_append_text(&reworded,
                              own_name(translation, ps_family_name("%.*s", size, text)).text);
        text += size;
    }
    if (!reworded.failed)
        ps_error_set(error, error->code, "%s", reworded.data);
    ps_buffer_free(&reworded);
}
