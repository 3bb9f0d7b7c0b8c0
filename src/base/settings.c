/* The settings object. This is the one file that reads the environment. */
#include "base/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/setting.h"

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
            status = ps_setting_read(row, row->name, row->default_value, settings, &error);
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
    setting = ps_setting_nearest(name, NULL);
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

const char *ps_settings_variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value && *value ? value : NULL;
}

static ps_status read_variable(const ps_setting *setting, const char *variable,
                               ps_settings *settings, ps_error *error)
{
    const char *value = ps_settings_variable(variable);
    if (!value)
        return PS_OK;
    const ps_status status = ps_setting_read(setting, variable, value, settings, error);
    if (status != PS_ERROR_ARGUMENT)
        return status;
    if (setting->default_value)
        ps_log(settings, "ignoring %s; using the default %s", error->message,
               setting->default_value);
    else
        ps_log(settings, "ignoring %s; using the default (%s)", error->message,
               setting->default_words);
    return PS_OK;
}

ps_status ps_settings_read_environment(ps_settings *settings, ps_error *error)
{
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        PS_TRY(read_variable(setting, setting->older_variable, settings, error));
        PS_TRY(read_variable(setting, setting->variable, settings, error));
    }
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
