/* penstock settings: each setting's value, its default, and where the value comes from. */
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "base/setting.h"
#include "cli/cli.h"

#define HIDDEN "(hidden)"

/* An address may hold a password. */
static json_object *text_value(const char *text)
{
    if (!text)
        return NULL;
    const char *scheme_end = strstr(text, "://");
    const char *at = NULL;
    for (const char *next = scheme_end ? scheme_end + 3 : ""; *next && *next != '/'; next++)
        at = *next == '@' ? next : at;
    if (!at)
        return json_object_new_string(text);
    ps_buffer shown = {0};
    ps_buffer_printf(&shown, "%.*s://" HIDDEN "%s", (int)(scheme_end - text), text, at);
    json_object *value = json_object_new_string(shown.failed ? HIDDEN : shown.data);
    ps_buffer_free(&shown);
    return value;
}

static json_object *choice_value(const ps_setting *setting, unsigned set)
{
    return json_object_new_string(ps_setting_set_words(setting, set).text);
}

static json_object *integers_value(const ps_integer_list *list)
{
    json_object *array = json_object_new_array();
    for (int32_t i = 0; i < list->count; i++)
        json_object_array_add(array, json_object_new_int(list->values[i]));
    return array;
}

/* The lists hold the last value first, and are shown in the order given. */
static json_object *texts_value(const ps_text_list *list)
{
    size_t count = 0;
    for (const ps_text_list *item = list; item; item = item->earlier)
        count++;
    json_object *array = list ? json_object_new_array() : NULL;
    for (; list; list = list->earlier)
        json_object_array_put_idx(array, --count, json_object_new_string(list->text));
    return array;
}

static json_object *biases_value(const ps_bias_list *list)
{
    size_t count = 0;
    for (const ps_bias_list *item = list; item; item = item->earlier)
        count++;
    json_object *array = list ? json_object_new_array() : NULL;
    for (; list; list = list->earlier) {
        char text[48];
        snprintf(text, sizeof text, "%d%+g", list->bias.token, list->bias.bias);
        json_object_array_put_idx(array, --count, json_object_new_string(text));
    }
    return array;
}

static json_object *pair_value(const ps_text_pair *pair)
{
    const ps_text_list first = {pair->first, NULL}, second = {pair->second, &first};
    return pair->first ? texts_value(&second) : NULL;
}

/* NULL for a setting that has no value. */
static json_object *plain_value(const ps_setting *setting, const ps_settings *settings)
{
    const void *member = (const char *)settings + setting->offset;
    const ps_optional_integer *integer = member;
    const ps_optional_real *real = member;
    switch (setting->type) {
    case PS_SETTING_TEXT:
    case PS_SETTING_ANY_TEXT:
        return text_value(*(const char *const *)member);
    case PS_SETTING_BOOLEAN:
        return json_object_new_boolean(*(const bool *)member);
    case PS_SETTING_CHOICE:
        return choice_value(setting, 1u << *(const int *)member);
    case PS_SETTING_CHOICE_SET:
        return choice_value(setting, *(const unsigned *)member);
    case PS_SETTING_INTEGER:
    case PS_SETTING_SIZE:
        return json_object_new_int64(*(const int64_t *)member);
    case PS_SETTING_INTEGER_LIST:
        return integers_value(member);
    case PS_SETTING_OPTIONAL_INTEGER:
        return integer->is_set ? json_object_new_int64(integer->value) : NULL;
    case PS_SETTING_SEED:
        return integer->is_set ? json_object_new_uint64((uint64_t)integer->value) : NULL;
    case PS_SETTING_OPTIONAL_REAL:
        return real->is_set ? ps_json_new_real(real->value) : NULL;
    case PS_SETTING_TEXT_LIST:
    case PS_SETTING_KEY_LIST:
        return texts_value(*(const ps_text_list *const *)member);
    case PS_SETTING_TEXT_PAIR:
        return pair_value(member);
    case PS_SETTING_BIAS_LIST:
        return biases_value(*(const ps_bias_list *const *)member);
    }
    return NULL;
}

static json_object *value_of(const ps_setting *setting, const ps_settings *settings)
{
    json_object *value = plain_value(setting, settings);
    if (!value || !setting->is_secret)
        return value;
    json_object_put(value);
    return json_object_new_string(HIDDEN);
}

static json_object *describe(const ps_setting *setting, const ps_settings *settings,
                             const ps_settings *defaults)
{
    static const char *const sources[] = {
        [PS_SOURCE_DEFAULT] = "default", [PS_SOURCE_VARIABLE] = "env", [PS_SOURCE_FLAG] = "flag"};
    json_object *row = json_object_new_object();
    ps_json_set_string(row, "name", setting->name);
    ps_json_set_string(row, "env", setting->variable);
    json_object_object_add(row, "value", value_of(setting, settings));
    json_object_object_add(row, "default", value_of(setting, defaults));
    ps_json_set_string(row, "source",
                       sources[settings->origins[setting - ps_setting_table].source]);
    return row;
}

/* A text that would break its line is shown as in JSON. */
static const char *cell(json_object *row, const char *key, const char *absent)
{
    json_object *value = ps_json_get(row, key);
    const char *text = ps_json_get_string(row, key);
    if (text && *text && !strpbrk(text, "\r\n\t"))
        return text;
    return value ? ps_json_text(value) : absent;
}

static void print_table(json_object *rows)
{
#define LINE "%-26s %-35s %-8s %-12s %s\n"
    printf(LINE, "NAME", "ENV", "SOURCE", "VALUE", "DEFAULT");
    for (size_t i = 0; i < ps_json_length(rows); i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        const char *words = ps_setting_table[i].default_words;
        printf(LINE, cell(row, "name", "-"), cell(row, "env", "-"), cell(row, "source", "-"),
               cell(row, "value", "-"), cell(row, "default", words ? words : "-"));
    }
}

ps_status ps_cli_settings(const ps_settings *settings, ps_error *error)
{
    ps_settings *defaults = ps_settings_create();
    ps_status status = defaults ? PS_OK : PS_FAIL_MEMORY(error);
    json_object *rows = json_object_new_array();
    for (const ps_setting *row = ps_setting_table; row->name && status == PS_OK; row++) {
        if (row->flag_default)
            status = ps_setting_read_default(row, row->flag_default, defaults, error);
        json_object_array_add(rows, describe(row, settings, defaults));
    }
    if (status == PS_OK && settings->json)
        puts(ps_json_text(rows));
    else if (status == PS_OK)
        print_table(rows);
    json_object_put(rows);
    ps_settings_destroy(defaults);
    return status;
}
