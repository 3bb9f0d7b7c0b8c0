/* Prints the tables at the end of docs/settings.md. */
#include <stdio.h>

#include "base/setting.h"
#include "base/setting_llama.h"

static void print_variable(const ps_setting *setting)
{
    if (setting->variable)
        printf(" `%s`", setting->variable);
    if (setting->older_variable)
        printf(" (or `%s`)", setting->older_variable);
    printf(" |");
}

static void print_value(const ps_setting *setting)
{
    printf(" %s | %s |", setting->help, ps_setting_expected(setting).text);
    if (setting->flag_default)
        printf(" `%s`; from C, `%s`", setting->flag_default, setting->default_value);
    else if (setting->default_value)
        printf(" `%s`", setting->default_value);
    else if (setting->default_words)
        printf(" %s", setting->default_words);
    printf(" |\n");
}

static void print_flag(const ps_setting *setting)
{
    printf("| ");
    if (setting->short_flag)
        printf("`-%c`, ", setting->short_flag);
    printf("`--%s", setting->name);
    if (setting->placeholder)
        printf(" %s", setting->placeholder);
    if (setting->alias)
        printf("`, `--%s", setting->alias);
    printf("` | %s |", setting->commands);
}

static void print_llama_flags(void)
{
    printf(
        "\n## llama-server's flags\n\n`serve` also takes these, and alone reads their variables. "
        "A flag with a † is for every command that\nhas its setting. A value such as `*:*` is a "
        "shell pattern.\n\n| Flags | Variable | Effect |\n| --- | --- | --- |\n");
    for (const ps_llama_flag *row = ps_llama_table; row->flags; row++) {
        ps_buffer effect = {0};
        ps_llama_flag_describe(row, &effect);
        printf("| `%s`%s |", row->flags, row->shared_with ? " †" : "");
        print_variable(&(ps_setting){.variable = row->variable});
        printf(" %s |\n", effect.data);
        ps_buffer_free(&effect);
    }
}

int main(void)
{
    printf("\n## Flags\n\n| Flag | Commands | Variable | Meaning | Values | Default |\n"
           "| --- | --- | --- | --- | --- | --- |\n");
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        if (!setting->commands)
            continue;
        print_flag(setting);
        print_variable(setting);
        print_value(setting);
    }
    printf("\n## Settings without a flag\n\n| Name | Variable | Meaning | Values | Default |\n"
           "| --- | --- | --- | --- | --- |\n");
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        if (setting->commands)
            continue;
        printf("| `%s` |", setting->name);
        print_variable(setting);
        print_value(setting);
    }
    print_llama_flags();
    return 0;
}
