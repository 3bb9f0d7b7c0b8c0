/* hub_resolve MODEL: prints the folder that the engine would load. */
#include "format/hub.h"

static void print_notice(void *user, const char *line)
{
    (void)user;
    fprintf(stderr, "%s\n", line);
}

int main(int argc, char **argv)
{
    ps_settings *settings = argc == 2 ? ps_settings_create() : NULL;
    if (!settings)
        return 2;
    ps_settings_set_log(settings, print_notice, NULL);
    ps_error error;
    ps_path folder;
    const bool found = ps_settings_read_environment(settings, &error) == PS_OK &&
                       ps_hub_resolve(settings, argv[1], &folder, &error) == PS_OK;
    if (found)
        puts(folder.text);
    else
        fprintf(stderr, "penstock: %s\n", error.message);
    ps_settings_destroy(settings);
    return !found;
}
