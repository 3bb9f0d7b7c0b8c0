#include "cli/manual.h"

#include <stdio.h>
#include <string.h>

/* Prints `before` as roff, and `text` so that it stands for itself. Without a text, nothing. */
static void print_roff(const char *before, const char *text)
{
    if (!text)
        return;
    printf("%s\\&", before);
    for (; *text; text++) {
        if (*text == '\\')
            printf("\\e");
        else if (*text == '-')
            printf("\\-");
        else if (*text == '\'')
            printf("\\(aq");
        else
            putchar(*text);
    }
}

static void print_meaning(const ps_setting *setting)
{
    print_roff("\\fR\n", setting->help);
    print_roff(".\nTakes ", ps_setting_expected(setting).text);
    print_roff(".\nDefault: ", ps_flags_default_words(setting));
    if (setting->commands)
        print_roff(".\nVariable: ", setting->variable);
    print_roff(".\nFor: ", setting->commands);
    puts(".");
}

static void print_flag(const ps_setting *setting)
{
    printf(".TP\n\\fB");
    if (setting->short_flag)
        printf("\\-%c, ", setting->short_flag);
    print_roff("\\-\\-", setting->name);
    print_roff(", \\-\\-", setting->alias);
    print_roff(" \\fI", setting->placeholder);
    print_meaning(setting);
}

static void print_man_page(const ps_command *commands)
{
    puts(".TH PENSTOCK 1 \"\" \"penstock " PS_VERSION "\"\n"
         ".nh\n.ad l\n"
         ".SH NAME\npenstock \\- run language models on CPUs and GPUs\n"
         ".SH SYNOPSIS\n\\fBpenstock\\fR \\fICOMMAND\\fR [\\fIFLAGS\\fR]\n.br\n"
         "\\fBpenstock\\fR [\\fICOMMAND\\fR] \\fB\\-\\-help\\fR\n.br\n"
         "\\fBpenstock \\-\\-version\\fR\n"
         ".SH DESCRIPTION\n"
         "Penstock takes a Hugging Face, MLX or GGUF checkpoint as it is published.\n"
         "MODEL is a folder, a GGUF file, or a hub name that is downloaded on first use.\n"
         ".SH COMMANDS");
    for (const ps_command *command = commands; command->name; command++) {
        print_roff(".TP\n\\fBpenstock ", command->name);
        print_roff("\\fR ", command->usage);
        print_roff("\n", command->summary);
        puts(".");
    }
    puts(".SH FLAGS\nA flag goes over its variable.\n"
         "\\fBpenstock serve \\-\\-help\\fR also lists the flags taken from llama\\-server.");
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++)
        if (setting->commands)
            print_flag(setting);
    puts(".SH ENVIRONMENT\nBeside the flags\\(aq variables:");
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        if (setting->commands || !setting->variable)
            continue;
        print_roff(".TP\n\\fB", setting->variable);
        print_meaning(setting);
    }
    puts(".SH EXIT STATUS\n0 on success, 2 for a bad argument, and 1 for any other failure.\n"
         ".SH SEE ALSO\nThe manual, in \\fIshare/doc/penstock\\fR under the same prefix.");
}

ps_status ps_manual_print(const ps_command *commands, const char *format, ps_error *error)
{
    if (!strcmp(format, "man"))
        print_man_page(commands);
    else if (!strcmp(format, "bash"))
        ps_completions_print_bash(commands);
    else if (!strcmp(format, "zsh"))
        ps_completions_print_zsh(commands);
    else if (!strcmp(format, "fish"))
        ps_completions_print_fish(commands);
    else
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "invalid %s=\"%.200s\" (expected one of man, bash, zsh, fish)",
                       PS_MANUAL_ARGUMENT, format);
    return PS_OK;
}
