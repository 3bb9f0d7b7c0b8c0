#include "base/setting_llama.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "base/setting.h"

enum { MAX_WORD = 80 };

/* Copies the first word of a list, and returns the rest. */
static const char *take_word(const char *list, const char *separators, char word[MAX_WORD])
{
    const size_t size = strcspn(list, separators);
    snprintf(word, MAX_WORD, "%.*s", (int)size, list);
    return list + size + strspn(list + size, separators);
}

const ps_llama_flag *ps_llama_flag_find(const char *label)
{
    for (const ps_llama_flag *flag = ps_llama_table; flag->flags; flag++)
        for (const char *list = flag->flags; *list;) {
            char word[MAX_WORD];
            list = take_word(list, ", ", word);
            if (ps_name_is_same(label, word))
                return flag;
        }
    return NULL;
}

static bool matches(const char *patterns, const char *value)
{
    while (*patterns) {
        char pattern[MAX_WORD];
        patterns = take_word(patterns, "|", pattern);
        if (!fnmatch(pattern, value, FNM_CASEFOLD))
            return true;
    }
    return false;
}

/* "on" or "off", or NULL for a word that is neither. */
static const char *read_switch(const char *label, const char *value)
{
    const bool is_on = !value || matches("on|1|true|yes|enabled", value);
    if (!is_on && !matches("off|0|false|no|disabled", value))
        return NULL;
    return is_on != matches("--no[-_]*|-no*", label) ? "on" : "off";
}

static ps_status read_value(const ps_llama_flag *flag, const char *label, const char *typed,
                            ps_settings *settings, bool *is_refused, ps_error *error)
{
    const bool is_word = flag->form == PS_LLAMA_VALUE ||
                         (flag->form == PS_LLAMA_SWITCH_OR_AUTO && typed && matches("auto", typed));
    const char *value = is_word ? typed : read_switch(label, typed);
    if (!value)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "invalid %s=\"%.200s\" (expected on or off)",
                       label, typed);
    const ps_llama_rule *rule = flag->rules;
    while (rule->values && !matches(rule->values, value))
        rule++;
    *is_refused = rule->effect == PS_LLAMA_REFUSED;
    if (*is_refused)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s%s%.200s is not supported: %s", label,
                       typed ? "=" : "", typed ? typed : "", rule->text);
    if (rule->effect == PS_LLAMA_IGNORED)
        ps_log(settings, "ignoring %s: %s", label, rule->text);
    if (rule->effect != PS_LLAMA_SETS)
        return PS_OK;
    return ps_setting_read(ps_setting_find(rule->setting), label, rule->text ? rule->text : value,
                           settings, error);
}

ps_status ps_llama_flag_read(const ps_llama_flag *flag, const char *label, const char *value,
                             ps_settings *settings, ps_error *error)
{
    bool is_refused;
    return read_value(flag, label, value, settings, &is_refused, error);
}

ps_status ps_llama_flag_read_variable(const ps_llama_flag *flag, ps_settings *settings,
                                      ps_error *error)
{
    const char *value = ps_settings_variable(flag->variable);
    bool is_refused = false;
    const ps_status status =
        value ? read_value(flag, flag->variable, value, settings, &is_refused, error) : PS_OK;
    if (status != PS_ERROR_ARGUMENT || is_refused)
        return status;
    ps_log(settings, "ignoring %s; using the default", error->message);
    return PS_OK;
}

void ps_llama_flag_describe(const ps_llama_flag *flag, ps_buffer *text)
{
    for (const ps_llama_rule *rule = flag->rules;; rule++) {
        for (const char *patterns = rule->values; patterns && *patterns;) {
            char pattern[MAX_WORD];
            patterns = take_word(patterns, "|", pattern);
            ps_buffer_printf(text, "`%s`%s ", pattern, *patterns ? "," : ":");
        }
        if (!rule->values && rule != flag->rules)
            ps_buffer_append_text(text, "otherwise ");
        if (rule->effect == PS_LLAMA_SETS)
            ps_buffer_printf(text, "sets `%s`%s%s", rule->setting, rule->text ? " to " : "",
                             rule->text ? rule->text : "");
        else if (rule->effect == PS_LLAMA_ACCEPTED)
            ps_buffer_append_text(text, "accepted");
        else
            ps_buffer_printf(text, "%s (%s)",
                             rule->effect == PS_LLAMA_IGNORED ? "ignored" : "refused", rule->text);
        if (!rule->values)
            return;
        ps_buffer_append_text(text, "; ");
    }
}
