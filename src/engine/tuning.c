#include "engine/tuning.h"

#include <stdlib.h>

#include "base/json_edit.h"
#include "format/config.h"
#include "format/hub/disk.h"

const int32_t ps_tuning_vocabularies[] = {32768, 65536, 128256, 152064};

/* "cuda (NVIDIA L4)" is in cuda-nvidia-l4.json. */
static ps_path file_name(const char *device)
{
    enum { MAX_STEM = 200 };
    ps_path name;
    size_t size = 0;
    for (; *device && size < MAX_STEM; device++) {
        const char c = (char)(*device >= 'A' && *device <= 'Z' ? *device - 'A' + 'a' : *device);
        if ((c >= 'a' && c <= 'z') || (c >= '0' && c <= '9'))
            name.text[size++] = c;
        else if (size && name.text[size - 1] != '-')
            name.text[size++] = '-';
    }
    size -= size && name.text[size - 1] == '-';
    memcpy(name.text + size, ".json", sizeof ".json");
    return name;
}

ps_status ps_tuning_path(const ps_settings *settings, const char *device, ps_path *path,
                         ps_error *error)
{
    const ps_path usual =
        ps_path_join(settings->user_cache ? settings->user_cache : "~/.cache", "penstock/tuning");
    const char *folder = settings->tuning_dir ? settings->tuning_dir : usual.text;
    return ps_path_expand_home(settings->user_home,
                               ps_path_join(folder, file_name(device).text).text, path, error);
}

static bool is_possible_cap(int32_t cap)
{
    for (int32_t i = 0; i < PS_TUNING_N_VOCABULARIES; i++)
        if (cap == ps_tuning_vocabularies[i])
            return true;
    return cap == 0;
}

ps_status ps_tuning_read(const char *path, const char *device, int32_t *cap, ps_error *error)
{
    ps_config file = {.path = path, .error = error};
    PS_TRY(ps_json_read_file(path, &file.object, error));
    error->code = PS_OK;
    if (ps_config_integer(&file, "version", PS_REQUIRED, 1, INT32_MAX) != PS_TUNING_VERSION)
        ps_config_fail(&file, PS_ERROR_UNSUPPORTED, "version", "this Penstock reads version %d",
                       PS_TUNING_VERSION);
    if (strcmp(ps_config_text(&file, "device", NULL), device) != 0)
        ps_config_fail(&file, PS_ERROR_FORMAT, "device", "this is %s", device);
    *cap = ps_config_integer(&file, "cap", PS_REQUIRED, 0, INT32_MAX);
    if (!is_possible_cap(*cap))
        ps_config_fail(&file, PS_ERROR_FORMAT, "cap", "must be 0 or a measured vocabulary");
    json_object_put(file.object);
    return error->code;
}

ps_status ps_tuning_write(const char *path, const char *device, int32_t cap, const char *idle,
                          json_object *cells, ps_error *error)
{
    PS_TRY(ps_disk_make_parents(path, error));
    json_object *name = json_object_new_string(device);
    ps_buffer text = {0};
    ps_buffer_printf(&text, "{\"version\": %d, \"device\": ", PS_TUNING_VERSION);
    ps_json_append(&text, name);
    ps_buffer_printf(&text, ", \"cap\": %d, \"idle\": \"%s\", \"cells\": [", cap, idle);
    for (size_t i = 0; i < ps_json_length(cells); i++) {
        ps_buffer_append_text(&text, i ? ",\n" : "\n");
        ps_json_append(&text, json_object_array_get_idx(cells, i));
    }
    ps_buffer_append_text(&text, "\n]}\n");
    const ps_status status =
        text.failed ? PS_FAIL_MEMORY(error) : ps_file_replace(path, text.data, error);
    ps_buffer_free(&text);
    json_object_put(name);
    return status;
}
