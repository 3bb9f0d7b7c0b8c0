/* penstock list: the models in the cache. */
#include <string.h>

#include "cli/cli.h"
#include "format/hub.h"

static void print_words(json_object *words)
{
    for (size_t i = 0; i < ps_json_length(words); i++)
        printf("%s%s", i ? ", " : "", json_object_get_string(json_object_array_get_idx(words, i)));
}

static void print_model(json_object *model, int name_width)
{
    json_object *revisions = ps_json_get(model, "revisions");
    json_object *quants = ps_json_get(model, "quants");
    const uint64_t size_bytes = json_object_get_int64(ps_json_get(model, "size_bytes"));
    printf("%-*s  %8s  ", name_width, ps_json_get_string(model, "name"),
           ps_hub_size_words(size_bytes).text);
    print_words(revisions);
    if (ps_json_length(quants)) {
        printf(" (");
        print_words(quants);
        printf(")");
    }
    puts(ps_json_length(revisions) ? "" : "(incomplete)");
}

static void print_table(json_object *models)
{
    int name_width = 0;
    for (size_t i = 0; i < ps_json_length(models); i++) {
        const char *name = ps_json_get_string(json_object_array_get_idx(models, i), "name");
        name_width = PS_MAX(name_width, (int)strlen(name));
    }
    printf("%-*s  %8s  %s\n", name_width, "MODEL", "SIZE", "REVISIONS");
    for (size_t i = 0; i < ps_json_length(models); i++)
        print_model(json_object_array_get_idx(models, i), name_width);
}

ps_status ps_cli_list(const ps_settings *settings, ps_error *error)
{
    json_object *models;
    const ps_status status = ps_hub_list(settings, &models, error);
    if (status == PS_OK && settings->json)
        puts(ps_json_text(models));
    else if (status == PS_OK && ps_json_length(models) > 0)
        print_table(models);
    else if (status == PS_OK)
        ps_log(settings, "no models yet; 'penstock download OWNER/NAME' fetches one");
    json_object_put(models);
    return status;
}
