/* create_watched CONFIG: creates an engine twice through the C API, and prints what it logs and
 * each one's device. */
#include <stdio.h>

#include "penstock.h"

static void print_line(void *user, const char *line)
{
    (void)user;
    printf("log: %s\n", line);
}

int main(int argc, char **argv)
{
    ps_error error = {.message = "usage: create_watched CONFIG"};
    ps_settings *settings = ps_settings_create();
    ps_settings_set_log(settings, print_line, NULL);
    bool failed = argc != 2 || ps_settings_read_environment(settings, &error) ||
                  ps_settings_set(settings, "config", argv[1], &error);
    for (int i = 0; i < 2 && !failed; i++) {
        ps_engine *engine;
        failed = ps_engine_create(settings, &engine, &error);
        if (!failed)
            printf("engine: %s\n", ps_engine_device(engine));
        ps_engine_destroy(engine);
    }
    if (failed)
        printf("error: %s\n", error.message);
    ps_settings_destroy(settings);
    return failed;
}
