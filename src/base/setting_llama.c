#include "base/setting_llama.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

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

int ps_llama_flag_distance(const ps_llama_flag *flag, const char *name, ps_setting_words *spelling)
{
    int least = INT_MAX;
    for (const char *list = flag->flags; *list;) {
        char word[MAX_WORD];
        list = take_word(list, ", ", word);
        const int distance = ps_name_distance(name, word + strspn(word, "-"));
        /* A spelling of three or four letters is near to too much. */
        if (distance < least && (word[1] == '-' || distance == 0)) {
            least = distance;
            snprintf(spelling->text, sizeof spelling->text, "%s", word);
        }
    }
    return least;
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
    bool is_on = true;
    if (value && !ps_setting_read_boolean(value, &is_on))
        return NULL;
    return is_on != matches("--no[-_]*|-no*", label) ? "on" : "off";
}

/* The inverse as text, or NULL when that isn't within the setting's range. */
static const char *invert(const ps_setting *setting, const char *value, char inverse[MAX_WORD])
{
    double number;
    if (!ps_setting_read_real(value, &number) || number * (double)setting->min > 1 ||
        number * (double)setting->max < 1)
        return NULL;
    snprintf(inverse, MAX_WORD, "%.17g", 1 / number);
    return inverse;
}

/* The setting that the flag is for, or NULL. */
static const ps_setting *setting_of(const ps_llama_flag *flag)
{
    const ps_llama_rule *rule = flag->rules;
    while (!rule->setting && rule->values)
        rule++;
    return rule->setting ? ps_setting_find(rule->setting) : NULL;
}

/* `label` is the flag's variable itself when that is what is read. */
static ps_status read_value(const ps_llama_flag *flag, const char *label, const char *typed,
                            ps_settings *settings, bool *is_refused, ps_error *error)
{
    const char *value = typed ? ps_setting_trim(settings, typed) : NULL;
    if (typed && !value)
        return PS_FAIL_MEMORY(error);
    if (!value || flag->form == PS_LLAMA_SWITCH ||
        (flag->form == PS_LLAMA_SWITCH_OR_AUTO && !matches("auto", value)))
        value = read_switch(label, value);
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
    if (!rule->setting)
        return PS_OK;

    const ps_setting *setting = ps_setting_find(rule->setting);
    char inverse[MAX_WORD];
    if (rule->effect == PS_LLAMA_INVERTS)
        value = invert(setting, value, inverse);
    else if (rule->text)
        value = rule->text;
    else if (flag->form == PS_LLAMA_VALUE)
        value = typed; /* a template keeps its white space */
    if (!value)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "invalid %s=\"%.200s\" (expected 1 over %s)",
                       label, typed, ps_setting_expected(setting).text);
    return label == flag->variable
               ? ps_setting_read_variable(setting, label, value, settings, error)
               : ps_setting_read(setting, label, value, settings, error);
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
    const char *value;
    PS_TRY(ps_settings_variable(settings, flag->variable, &value, error));
    bool is_refused = false;
    const ps_status status =
        value ? read_value(flag, flag->variable, value, settings, &is_refused, error) : PS_OK;
    if (status != PS_ERROR_ARGUMENT || is_refused)
        return status;
    const ps_setting *setting = setting_of(flag);
    if (setting)
        ps_setting_log_ignored(setting, settings, error);
    else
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
        else if (rule->effect == PS_LLAMA_INVERTS)
            ps_buffer_printf(text, "sets `%s` to 1 over the value", rule->setting);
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
