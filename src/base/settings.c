/* The settings object. This is the one file that reads the environment. */
#include "base/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/setting.h"

extern char **environ; // NOLINT(readability-redundant-declaration): macOS's headers lack it

#define PREFIX "PENSTOCK_"
/* The Python package reads this one, and its server inherits it. */
#define BINARY_VARIABLE "PENSTOCK_BINARY"

ps_settings *ps_settings_create(void)
{
    ps_settings *settings = calloc(1, sizeof *settings);
    if (!settings)
        return NULL;
    settings->text = calloc(1, sizeof *settings->text);
    ps_error error;
    ps_status status = settings->text ? PS_OK : PS_ERROR_MEMORY;
    for (const ps_setting *row = ps_setting_table; row->name && status == PS_OK; row++)
        if (row->default_value)
            status = ps_setting_read_default(row, row->default_value, settings, &error);
    if (status == PS_OK)
        return settings;
    ps_settings_destroy(settings);
    return NULL;
}

void ps_settings_destroy(ps_settings *settings)
{
    if (settings && settings->text) {
        ps_arena_free(settings->text);
        free(settings->text);
    }
    free(settings);
}

ps_status ps_settings_set(ps_settings *settings, const char *name, const char *value,
                          ps_error *error)
{
    if (!name || !value)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "a setting needs a name and a value");
    const ps_setting *setting = ps_setting_find(name);
    if (setting)
        return ps_setting_read(setting, name, value, settings, error);
    setting = ps_setting_nearest(name);
    if (setting)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown setting %s; did you mean %s?", name,
                       setting->name);
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown setting %s", name);
}

void ps_settings_set_log(ps_settings *settings, ps_log_fn *log, void *user)
{
    settings->log = log;
    settings->log_user = user;
}

ps_status ps_settings_variable(const ps_settings *settings, const char *name, const char **value,
                               ps_error *error)
{
    *value = NULL;
    const char *text = name ? getenv(name) : NULL;
    if (!text)
        return PS_OK;
    text = ps_setting_trim(settings, text);
    if (!text)
        return PS_FAIL_MEMORY(error);
    *value = *text ? text : NULL;
    return PS_OK;
}

char *const *ps_settings_environment(void)
{
    static char *const empty[] = {NULL};
    return environ ? environ : empty;
}

static ps_status read_variable(const ps_setting *setting, const char *variable,
                               ps_settings *settings, ps_error *error)
{
    const char *value;
    PS_TRY(ps_settings_variable(settings, variable, &value, error));
    return value ? ps_setting_read_variable(setting, variable, value, settings, error) : PS_OK;
}

/* `entry` is NAME=VALUE. The value isn't shown, since it may be a key under a misspelt name. */
static void notice_if_unknown(const ps_settings *settings, const char *entry)
{
    const char *equals = strchr(entry, '=');
    if (strncasecmp(entry, PREFIX, strlen(PREFIX)) != 0 || !equals || !equals[1])
        return;
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)(equals - entry), entry);
    if (ps_setting_find_variable(name) || !strcmp(name, BINARY_VARIABLE))
        return;
    const ps_setting *nearest = ps_setting_nearest(name + strlen(PREFIX));
    if (!nearest)
        ps_log(settings, "ignoring unknown variable %s; see 'penstock settings'", name);
    else if (nearest->variable)
        ps_log(settings, "ignoring unknown variable %s; did you mean %s?", name, nearest->variable);
    else
        ps_log(settings, "ignoring unknown variable %s; did you mean the flag --%s?", name,
               nearest->name);
}

ps_status ps_settings_read_environment(ps_settings *settings, ps_error *error)
{
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        PS_TRY(read_variable(setting, setting->older_variable, settings, error));
        PS_TRY(read_variable(setting, setting->variable, settings, error));
    }
    for (char *const *entry = ps_settings_environment(); *entry; entry++)
        notice_if_unknown(settings, *entry);
    return PS_OK;
}

void ps_log(const ps_settings *settings, const char *format, ...)
{
    if (!settings->log)
        return;
    ps_error line; /* for its size, and its way of keeping text on one line */
    char text[sizeof line.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ps_error_set(&line, PS_OK, "%s", text);
    settings->log(settings->log_user, line.message);
}
